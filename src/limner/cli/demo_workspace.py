"""Fills a workspace with the synthetic shop, so that every console page has content."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from limner.data.events.audit import ImportAudit
from limner.errors import ConflictError, LimnerError
from limner.io.datasets.synthetic import generate_shop_users, write_synthetic_shop
from limner.io.export import export
from limner.storage.surveys import SURVEY_QUESTIONS

if TYPE_CHECKING:
    from limner.workspace import Workspace

_LOG_FILE_NAME = "synthetic-shop.csv"
_USERS_FILE_NAME = "synthetic-users.csv"
_CAMPAIGN_NAME = "synthetic-mailing"
_SURVEY_NAME = "synthetic-survey"
_SURVEY_SAMPLE_SIZE = 120
_RATING_PROBABILITIES = {2: 0.1, 3: 0.25, 4: 0.4, 5: 0.25}
_AUDIENCES = {"big-spenders": "monetary_score = 5", "slipping": "orders >= 2 and did not purchase in 60 days"}


def ingest_synthetic_shop(workspace: Workspace, event_count: int, seed: int) -> ImportAudit:
    """Import a synthetic log and its users, replacing earlier synthetic imports, and return the log's audit.

    Raises:
        ConflictError: If `workspace` holds any other import.
    """
    workspace.create()
    previous_imports = workspace.imports()
    if any(record.audit.source not in (_LOG_FILE_NAME, _USERS_FILE_NAME) for record in previous_imports):
        raise ConflictError(
            f"{workspace.path} holds real data, which must not be mixed with the synthetic shop.",
            hint="Specify another workspace with -w.",
        )
    with TemporaryDirectory() as temporary_directory:
        log_path = write_synthetic_shop(Path(temporary_directory, _LOG_FILE_NAME), event_count, seed)
        users_path = Path(temporary_directory, _USERS_FILE_NAME)
        export(generate_shop_users(event_count, seed), users_path)
        for record in previous_imports:
            workspace.undo(record.import_id)
        *_, log_audit = workspace.ingest_all(log_path, {"users": users_path})
        return log_audit


def add_sample_activity(workspace: Workspace) -> None:
    """Add saved audiences, a campaign with no effect, and a survey with synthetic answers.

    A step is skipped if its result exists already, or if the shop is too small for it.
    """
    with suppress(LimnerError):
        for name in _AUDIENCES.keys() - workspace.saved_audiences().keys():
            workspace.save_audience(name, _AUDIENCES[name])
        workspace.experiments.split(_CAMPAIGN_NAME, holdout=0.5, at="2025-12-01", metrics=["revenue", "conversion"])
    with suppress(LimnerError):
        _add_survey(workspace)


def _add_survey(workspace: Workspace) -> None:
    """Draw a survey, and answer every second invitation."""
    rng = np.random.default_rng(seed=0)
    invitations = workspace.surveys.draw(
        _SURVEY_NAME, _SURVEY_SAMPLE_SIZE, by="lifecycle", audience="events > 0", arms=["home", "hot"], seed=0
    )
    for link in invitations["link"].to_pylist()[::2]:
        _, _, token = link.rpartition("/")
        ratings = rng.choice(list(_RATING_PROBABILITIES), len(SURVEY_QUESTIONS), p=list(_RATING_PROBABILITIES.values()))
        workspace.surveys.answer(token, dict(zip(SURVEY_QUESTIONS, ratings.tolist(), strict=True)))
