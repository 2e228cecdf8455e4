"""The public interface of a workspace's surveys, which `Workspace.surveys` returns."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.user_groups import UserMask
from limner.common.formatting import StringOrStrings, to_string_list
from limner.common.i18n import Command, Message, join_list, join_sentences
from limner.data.identity.masking import create_fingerprinter
from limner.errors import (
    ConflictError,
    InsufficientDataError,
    InvalidParameterError,
    NotFoundError,
    suggest_nearest_name,
)
from limner.experiments.surveys.analysis import SurveyResults, analyze_survey
from limner.experiments.surveys.invitations import (
    Invitee,
    build_link_table,
    create_invitation,
    hash_token,
    warn_about_untitled_items,
)
from limner.experiments.surveys.sampling import draw_stratified_sample
from limner.experiments.surveys.strata import EVERYONE, build_strata
from limner.experiments.surveys.validation import MAX_NAME_LENGTH, validate_address, validate_survey_parameters
from limner.serving.arms import parse_arm, validate_arms_differ
from limner.serving.assignment import select_assignment_key
from limner.serving.schemas import EventPayload
from limner.storage.directory import WorkspaceDirectory
from limner.storage.experiments import Arm
from limner.storage.surveys import RATING_SCALE, SURVEY_QUESTIONS, Survey, SurveyAnswer, SurveyInvitation

if TYPE_CHECKING:
    from limner.serving.service import RecommendationService

logger = logging.getLogger(__name__)

_EVENT_ID_HEX_DIGITS = 16
_PSEUDONYM_BYTES = 8
_ANSWER_SCHEMA = pa.schema(
    {"user": pa.string(), "stratum": pa.string(), "arm": pa.string(), "at": pa.timestamp("us", "UTC")}
    | dict.fromkeys(SURVEY_QUESTIONS, pa.int64())
    | dict.fromkeys(("items", "liked", "disliked"), pa.list_(pa.string()))
)


class SurveySummary(Survey, frozen=True, kw_only=True):
    """A survey with its current status and its numbers of invitations and answers."""

    status: str
    invited_count: int = msgspec.field(name="invited")
    answered_count: int = msgspec.field(name="answered")


class Questionnaire(NamedTuple):
    """Everything that a survey link reveals: the item titles, and whether the link has been answered."""

    titles: list[str]
    answered: bool


class SurveyManager:
    """Draws surveys, accepts their answers and analyzes them.

    A method that takes the `name` of an existing survey raises `NotFoundError` if there is none.

    Args:
        directory: The workspace.
        get_service: Returns the workspace's recommendation service.
    """

    def __init__(self, directory: WorkspaceDirectory, get_service: Callable[[], RecommendationService]) -> None:
        self._directory = directory
        self._get_service = get_service
        self._store = directory.surveys

    def draw(
        self,
        name: str,
        n: int = 200,
        *,
        by: str | None = None,
        strata: StringOrStrings = (),
        audience: str = EVERYONE,
        arms: StringOrStrings = (),
        scene: str = "home",
        items: int = 8,
        days: float = 14,
        address: str = "http://127.0.0.1:8000",
        seed: int | None = None,
        reveal: bool = True,
    ) -> pa.Table:
        """Create a survey: draw a stratified sample, and freeze a list of recommendations for each sampled user.

        Args:
            name: A new survey name.
            n: The sample size.
            by: A label or attribute whose values are the strata.
            strata: Instead of `by`, one rule per stratum. A user belongs to the first rule that they match.
            audience: The rule that defines the population.
            arms: Scenes, or models such as "als factors=32", to compare. By default, only `scene`.
            scene: The scene in which a model arm replaces the built model.
            items: The length of each list.
            days: How long the links are valid.
            address: The URL at which respondents reach the service.
            seed: Makes the sample and the arm assignment reproducible. The links are always random.
            reveal: Whether to unmask email addresses and phone numbers, which sending the links requires.

        Returns:
            `user`, `stratum`, `link` and any contact columns. `links` returns them again.

        Raises:
            ConflictError: If `name` is in use.
            InsufficientDataError: If no user can be invited.
        """
        arm_specs = to_string_list(arms or scene)
        validate_survey_parameters(
            name,
            address=address,
            seed=seed,
            sample_size=n,
            item_count=items,
            arm_count=len(arm_specs),
            duration_days=days,
        )
        if name in self._load_surveys():
            raise _create_name_conflict_error(name)
        service = self._get_service()
        state = service.state
        profiles = state.profiles
        state.resolve_scene(scene, state.read_user_state(key=None, max_events=0))  # Raises if the scene is unknown.
        arms_by_name = _index_arms([parse_arm(arm_spec, scene, state.scenes) for arm_spec in arm_specs])
        validate_arms_differ(arms_by_name, scene, state.scenes, profiles.manifest)
        stratum_masks = build_strata(profiles, audience, by, to_string_list(strata))
        _validate_sample_size(n, stratum_masks.values(), len(arms_by_name))

        def prepare_invitee(row_index: int) -> Invitee | None:
            user_key = select_assignment_key(state.user_state_reader.get_user_keys(row_index))
            items_by_arm = [
                service.recommend(user_key, items, scene=scene, arm=arm)["items"] for arm in arms_by_name.values()
            ]
            # A user needs recommendations in every arm, or the arms would sample different populations.
            return Invitee(user_key, items_by_arm) if all(items_by_arm) and self._can_invite(user_key) else None

        rng = np.random.default_rng(seed)
        sample = list(draw_stratified_sample(stratum_masks, n, len(arms_by_name), rng, prepare_invitee))
        if not sample:
            command = Command("scene", cli="limner scene", python="Workspace.live().recommend()")
            raise InsufficientDataError(
                Message("No user of this audience has recommendations in every arm."),
                hint=Message("Inspect a user's recommendations with {command}.", command=command),
            )
        arm_names = list(arms_by_name)
        secret = self._directory.catalog.get_secret()
        invitations = [create_invitation(profiles, name, arm_names, user, address, secret) for user in sample]

        now = datetime.now(UTC)
        survey = Survey(name, audience, by, scene, arm_names, now, now + timedelta(days=days))
        if not self._store.add_survey(survey, invitations):
            raise _create_name_conflict_error(name)
        # A concurrent erasure may have processed the store before these invitations were in it.
        started_erasure_count = self._directory.catalog.count_erasures().started
        if started_erasure_count != profiles.erasure_count:
            self._store.erase_users(self._match_erased_keys)
            invitations = self._load_invitations(name)
        links = build_link_table(profiles, invitations, address, reveal)
        if len(links) < n:
            logger.warning(
                Message("Only {count:,} users could be invited, not {requested:,}.", count=len(links), requested=n)
            )
        warn_about_untitled_items(sample)
        return links

    def links(self, name: str, *, address: str | None = None, reveal: bool = True) -> pa.Table:
        """Return the table of `draw` again, without users who have since opted out or been erased.

        Args:
            name: The survey.
            address: The URL at which respondents reach the service. By default, the one given to `draw`.
            reveal: Whether to unmask email addresses and phone numbers.

        Raises:
            ConflictError: If the survey is closed or expired, or was drawn by a version that kept no links.
        """
        if self._get_survey(name).get_status() != "open":
            message = Message("The survey {name} is closed or expired, so its links no longer work.", name=name)
            raise ConflictError(message, parameter="name", value=name)
        if address is not None:
            validate_address(address)
        invitations = self._load_invitations(name)
        if not all(invitation.token_seed for invitation in invitations):
            message = Message("The survey {name} was drawn by an earlier version, which kept no links.", name=name)
            raise ConflictError(message, hint=Message("Draw a new survey."), parameter="name", value=name)
        invitations = [invitation for invitation in invitations if self._can_invite(invitation.user_key)]
        return build_link_table(self._get_service().state.profiles, invitations, address, reveal)

    def get(self, name: str) -> SurveySummary:
        """Return one survey."""
        return self._summarize_survey(self._get_survey(name))

    def all(self) -> list[SurveySummary]:
        """Return all surveys, oldest first."""
        return [self._summarize_survey(survey) for survey in self._load_surveys().values()]

    def results(self, name: str) -> SurveyResults:
        """Return estimates by arm, by stratum and by both, weighted to the population, with 95% intervals."""
        return analyze_survey(self._get_survey(name), self._load_invitations(name))

    def answers(self, name: str) -> pa.Table:
        """Return one row per answer, with the items that it rates. `user` is the canonical id in the latest build."""
        survey = self._get_survey(name)
        rows = []
        user_keys = []
        for invitation in self._load_invitations(survey.name):
            if answer := invitation.answer:
                user_keys.append(invitation.user_key)
                rows.append(
                    {
                        "stratum": invitation.stratum,
                        "arm": invitation.arm,
                        "at": answer.answered_at,
                        "items": invitation.items,
                        "liked": answer.liked_items,
                        "disliked": answer.disliked_items,
                        **answer.ratings,
                    }
                )
        keys = pa.array(user_keys, pa.string())
        state = self._get_service().state
        user_ids = pc.coalesce(state.profiles.resolve_user_ids(keys), state.get_canonical_user_ids(keys))
        for row, user_id in zip(rows, user_ids.to_pylist(), strict=True):
            row["user"] = user_id
        return pa.Table.from_pylist(rows, _ANSWER_SCHEMA)

    def close(self, name: str) -> SurveySummary:
        """Invalidate a survey's links, and keep its answers."""
        self._store.close_survey(self._get_survey(name).name, datetime.now(UTC))
        return self.get(name)

    def remove(self, name: str) -> None:
        """Delete a survey with its links and answers. The like and dislike events that it recorded remain."""
        self._store.remove_survey(self._get_survey(name).name)

    def sheet(self, token: str) -> Questionnaire | None:
        """Return the questionnaire of a link.

        The result is None, without saying why, if the link is unknown, expired or closed, or if its user has opted out
        or been erased.
        """
        invitation = self._find_open_invitation(token)
        return Questionnaire(invitation.titles, invitation.answer is not None) if invitation else None

    def answer(self, token: str, ratings: Mapping[str, int], likes: Mapping[int, bool] | None = None) -> None:
        """Store the answer to a link, and record its likes and dislikes as events. Later answers are ignored.

        Args:
            token: The last path segment of the link.
            ratings: A rating from 1 to 5 for each of "relevance", "novelty" and "satisfaction".
            likes: True for a like and False for a dislike, by zero-based position in the list.

        Raises:
            NotFoundError: If `sheet` returns None for this token.
        """
        invitation = self._find_open_invitation(token)
        if invitation is None:
            raise NotFoundError(Message("This survey link is invalid or has expired."), parameter="token")
        if set(ratings) != set(SURVEY_QUESTIONS) or not all(rating in RATING_SCALE for rating in ratings.values()):
            message = Message(
                "An answer must rate each of {questions} from {minimum} to {maximum}.",
                questions=join_list(SURVEY_QUESTIONS),
                minimum=RATING_SCALE[0],
                maximum=RATING_SCALE[-1],
            )
            raise InvalidParameterError(message, parameter="ratings", value=ratings)
        likes = likes or {}
        feedback = {item: likes[position] for position, item in enumerate(invitation.items) if position in likes}
        answer = SurveyAnswer(
            answered_at=datetime.now(UTC),
            ratings={question: int(ratings[question]) for question in SURVEY_QUESTIONS},
            liked_items=[item for item, is_liked in feedback.items() if is_liked],
            disliked_items=[item for item, is_liked in feedback.items() if not is_liked],
        )
        self._store.save_answer(invitation.token_digest, answer, lambda: self._record_feedback(invitation, feedback))

    def _record_feedback(self, invitation: SurveyInvitation, feedback: Mapping[str, bool]) -> None:
        """Record a like or a dislike event for each item in `feedback`."""
        if not feedback:
            return
        service = self._get_service()
        role, _, user_id = invitation.user_key.partition(":")
        if role not in ("user", "email", "device"):  # An event cannot carry this kind of id, so link a device id to it.
            fingerprint = create_fingerprinter(self._directory.catalog.get_secret(), _PSEUDONYM_BYTES)
            user_id = f"survey-{fingerprint(invitation.user_key)}"
            service.link([invitation.user_key, f"device:{user_id}"])
        identity: EventPayload = {"user": user_id} if role in ("user", "email") else {"device": user_id}
        events = []
        for item, is_liked in feedback.items():
            event_id = f"survey-{invitation.token_digest[:_EVENT_ID_HEX_DIGITS]}-{invitation.items.index(item)}"
            events.append(identity | {"item": item, "action": "like" if is_liked else "dislike", "event_id": event_id})
        service.record(events)

    def _find_open_invitation(self, token: str) -> SurveyInvitation | None:
        invitation = self._store.find_invitation(hash_token(token))
        if invitation is None:
            return None
        survey = self._store.list_surveys().get(invitation.survey_name)
        is_open = survey is not None and survey.get_status() == "open"
        return invitation if is_open and self._can_invite(invitation.user_key) else None

    def _can_invite(self, user_key: str) -> bool:
        """Return whether the user has neither been erased nor opted out."""
        state = self._get_service().state
        user_state = state.read_user_state(user_key, max_events=0)
        return user_state.key is not None and not state.has_opted_out(user_state)

    def _load_surveys(self) -> dict[str, Survey]:
        self._directory.require_workspace()
        return self._store.list_surveys()

    def _get_survey(self, name: str) -> Survey:
        surveys = self._load_surveys()
        if name not in surveys:
            command = Command("surveys", cli="limner survey", python="surveys.all()")
            raise NotFoundError(
                Message('There is no survey "{name}".', name=name[:MAX_NAME_LENGTH]),
                hint=join_sentences(
                    suggest_nearest_name(name, surveys), Message("List the surveys with {command}.", command=command)
                ),
                parameter="name",
                value=name,
            )
        return surveys[name]

    def _summarize_survey(self, survey: Survey) -> SurveySummary:
        invitations = self._load_invitations(survey.name)
        return SurveySummary(
            **msgspec.structs.asdict(survey),
            status=survey.get_status(),
            invited_count=len(invitations),
            answered_count=sum(invitation.answer is not None for invitation in invitations),
        )

    def _load_invitations(self, name: str) -> list[SurveyInvitation]:
        """Return the invitations of a survey, without those of users whose erasure is pending."""
        invitations = self._store.list_invitations(name)
        erased_mask = self._match_erased_keys(invitation.user_key for invitation in invitations)
        return [invitation for invitation, is_erased in zip(invitations, erased_mask, strict=True) if not is_erased]

    def _match_erased_keys(self, user_keys: Iterable[str]) -> UserMask:
        return self._directory.load_tombstones().match_markers(pa.array(user_keys, pa.string()))


def _index_arms(arms: Sequence[Arm]) -> dict[str, Arm]:
    arms_by_name = {arm.format_name(): arm for arm in arms}
    if len(arms_by_name) < len(arms):
        raise InvalidParameterError(
            Message("An arm is listed twice."), hint=Message("List each arm once."), parameter="arms"
        )
    return arms_by_name


def _validate_sample_size(sample_size: int, strata: Iterable[UserMask], arm_count: int) -> None:
    minimum = sum(min(arm_count, int(members.sum())) for members in strata)
    if sample_size < minimum:
        raise InvalidParameterError(
            Message("{count} users are too few to have one in each arm of each stratum.", count=sample_size),
            hint=Message("Invite at least {minimum}.", minimum=minimum),
            parameter="n",
            value=sample_size,
        )


def _create_name_conflict_error(name: str) -> ConflictError:
    command = Command("remove_survey", cli=f"limner survey remove {name}", python=f'surveys.remove("{name}")')
    return ConflictError(
        Message("The survey {name} already exists.", name=name),
        hint=join_sentences(Message("Choose another name."), Message("To delete it, use {command}.", command=command)),
        parameter="name",
        value=name,
    )
