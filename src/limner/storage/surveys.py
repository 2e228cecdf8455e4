"""The SQLite store of surveys, invitations and answers."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from itertools import compress
from pathlib import Path
from typing import Literal

import msgspec

from limner.common.i18n import Text
from limner.common.i18n.serialization import decode_document, encode_document
from limner.storage.database import WalDatabase, encode_json

SURVEY_QUESTIONS = ("relevance", "novelty", "satisfaction")
RATING_SCALE = range(1, 6)
"""A Likert scale, from "strongly disagree" to "strongly agree"."""

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS surveys (name TEXT PRIMARY KEY, body TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS invitations (
        number INTEGER PRIMARY KEY, digest TEXT NOT NULL UNIQUE, survey TEXT NOT NULL, body TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS invitations_by_survey ON invitations (survey);
"""


class Survey(msgspec.Struct, frozen=True):
    """The design and the lifetime of a survey.

    Attributes:
        name: The unique name.
        audience: The rule that defines the population.
        by: The label that defines the strata, if any.
        scene: The scene in which model arms were ranked.
        arms: The arm names. The first is the baseline for comparisons.
        drawn_at: When the sample was drawn.
        expires_at: When the links stop working.
        closed_at: When the survey was closed manually, if it was.
    """

    name: str = msgspec.field(name="name")
    audience: str = msgspec.field(name="audience")
    by: str | None = msgspec.field(name="by")
    scene: str = msgspec.field(name="scene")
    arms: list[str] = msgspec.field(name="arms")
    drawn_at: datetime = msgspec.field(name="drawn")
    expires_at: datetime = msgspec.field(name="expires")
    closed_at: datetime | None = msgspec.field(default=None, name="closed")

    def get_status(self) -> Literal["open", "closed", "expired"]:
        """Return the status at the current time."""
        if self.closed_at:
            return "closed"
        return "expired" if datetime.now(UTC) >= self.expires_at else "open"


class SurveyAnswer(msgspec.Struct, frozen=True):
    """One respondent's rating for each of `SURVEY_QUESTIONS`, and their feedback on single items."""

    answered_at: datetime = msgspec.field(name="at")
    ratings: dict[str, int] = msgspec.field(name="ratings")
    liked_items: list[str] = msgspec.field(name="liked")
    disliked_items: list[str] = msgspec.field(name="disliked")


class SurveyInvitation(msgspec.Struct, frozen=True):
    """One sampled user, with their frozen recommendations and their answer.

    Attributes:
        token_digest: The SHA-256 of the link's token. The token itself is never stored.
        survey_name: The survey.
        user_key: The user's identity key, such as "user:u7".
        stratum: The stratum's name. It may be one user's attribute, so it is stored here and erased with the user.
        stratum_size: The number of users in the stratum's population.
        arm: The arm that produced the recommendations.
        items: The recommended item ids.
        titles: The text that the survey page shows for each of `items`.
        answer: None until the user answers.
        token_seed: A random value from which the token is derived with the catalog's secret. Without it, the link
            cannot be listed again.
        address: The base URL of the link.
    """

    token_digest: str = msgspec.field(name="digest")
    survey_name: str = msgspec.field(name="survey")
    user_key: str = msgspec.field(name="key")
    stratum: Text = msgspec.field(name="stratum")
    stratum_size: int = msgspec.field(name="population")
    arm: str = msgspec.field(name="arm")
    items: list[str] = msgspec.field(name="items")
    titles: list[str] = msgspec.field(name="titles")
    answer: SurveyAnswer | None = msgspec.field(default=None, name="answer")
    token_seed: str | None = msgspec.field(default=None, name="seed")
    address: str = msgspec.field(default="", name="address")


class SurveyStore(WalDatabase):
    """The file `surveys.sqlite` of a workspace. Each record is a JSON document in the column `body`."""

    def __init__(self, workspace_path: Path) -> None:
        super().__init__(workspace_path / "surveys.sqlite", _SCHEMA)

    def add_survey(self, survey: Survey, invitations: Sequence[SurveyInvitation]) -> bool:
        """Store a survey with its invitations. Return False, and store nothing, if its name is in use."""
        rows = [
            (invitation.token_digest, invitation.survey_name, encode_document(invitation).decode())
            for invitation in invitations
        ]
        with self._begin_transaction() as connection:
            connection.execute("INSERT OR IGNORE INTO surveys VALUES (?, ?)", (survey.name, encode_json(survey)))
            if not connection.changes():
                return False
            connection.executemany("INSERT INTO invitations (digest, survey, body) VALUES (?, ?, ?)", rows)
        return True

    def list_surveys(self) -> dict[str, Survey]:
        """Return all surveys by name, oldest first."""
        rows = self._fetch_all("SELECT name, body FROM surveys ORDER BY body ->> 'drawn'")
        return {name: msgspec.json.decode(body, type=Survey) for name, body in rows}

    def list_invitations(self, survey_name: str) -> list[SurveyInvitation]:
        """Return the invitations of a survey, in the order in which they were drawn."""
        rows = self._fetch_all("SELECT body FROM invitations WHERE survey = ? ORDER BY number", survey_name)
        return [decode_document(body, SurveyInvitation) for (body,) in rows]

    def find_invitation(self, token_digest: str) -> SurveyInvitation | None:
        """Return the invitation with this token digest, or None."""
        rows = self._fetch_all("SELECT body FROM invitations WHERE digest = ?", token_digest)
        if not rows:
            return None
        [(body,)] = rows
        return decode_document(body, SurveyInvitation)

    def save_answer(self, token_digest: str, answer: SurveyAnswer, on_saved: Callable[[], object]) -> None:
        """Store `answer` and call `on_saved`, unless the invitation already has an answer.

        `on_saved` runs inside the transaction. If it raises, the answer is rolled back and can be submitted again.
        """
        with self._begin_transaction() as connection:
            connection.execute(
                "UPDATE invitations SET body = json_set(body, '$.answer', json(?)) "
                "WHERE digest = ? AND body ->> 'answer' IS NULL",
                (encode_json(answer), token_digest),
            )
            if connection.changes():
                on_saved()

    def close_survey(self, survey_name: str, closed_at: datetime) -> None:
        """Mark a survey as closed. A survey that is already closed keeps its earlier time."""
        with self._begin_transaction() as connection:
            connection.execute(
                "UPDATE surveys SET body = json_set(body, '$.closed', json(?)) "
                "WHERE name = ? AND body ->> 'closed' IS NULL",
                (encode_json(closed_at), survey_name),
            )

    def remove_survey(self, survey_name: str) -> None:
        """Delete a survey with its invitations and answers, leaving no copy on disk."""
        with self._begin_transaction() as connection:
            connection.execute("DELETE FROM invitations WHERE survey = ?", (survey_name,))
            connection.execute("DELETE FROM surveys WHERE name = ?", (survey_name,))
        self._purge_deleted_rows()

    def erase_users(self, match_erased_keys: Callable[[list[str]], Iterable[bool]]) -> None:
        """Delete the invitations of erased users, leaving no copy on disk.

        Args:
            match_erased_keys: Returns, for each identity key, whether it belongs to an erased user.
        """
        if not self.exists:
            return
        user_keys = [key for (key,) in self._fetch_all("SELECT DISTINCT body ->> 'key' FROM invitations")]
        erased_keys = list(compress(user_keys, match_erased_keys(user_keys)))
        with self._begin_transaction() as connection:
            connection.execute(
                "DELETE FROM invitations WHERE body ->> 'key' IN (SELECT value FROM json_each(?))",
                (encode_json(erased_keys),),
            )
        self._purge_deleted_rows()

    def _purge_deleted_rows(self) -> None:
        # Saving an answer makes its row grow and move, which can leave a copy in the unused space of a page.
        self._fetch_all("VACUUM")
        self._truncate_wal()
