"""Collects the data that the HTML report shows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.retention.analysis import RetentionAnalysis
from limner.analytics.retention.history import InsufficientHistoryError
from limner.analytics.retention.overview import RetentionOverview
from limner.analytics.summaries import SalesTotals, compute_sales_totals
from limner.data.events.audit import ImportAudit
from limner.data.events.record import Events
from limner.errors import LimnerError
from limner.evaluation import evaluate
from limner.evaluation.statistics import LogStatistics, compute_log_statistics
from limner.models import Model
from limner.models.auto.sampling import LARGE_LOG_EVENT_COUNT
from limner.storage.backtest_reports import BacktestReport
from limner.storage.catalog import ImportRecord
from limner.storage.inference_reports import InferenceReport
from limner.storage.label_entries import LabelEntry
from limner.storage.snapshots import Manifest

HISTOGRAM_LABELS = (
    "events",
    "days_since_active",
    "orders",
    "spend",
    "order_value",
    "purchase_interval",
    "expected_spend",
)

_SAMPLE_ACTIVITY_QUANTILES = (0.5, 0.8, 0.97)
_RECOMMENDATIONS_PER_SAMPLE_USER = 5
_MAX_ASSOCIATION_RULES = 10


class ReportSource(Protocol):
    """The queries that the report needs. `Workspace` implements and documents them."""

    path: Path

    def imports(self) -> list[ImportRecord]: ...
    def events(self) -> Events: ...
    def labels(self, *, names: list[str]) -> pa.Table: ...
    def catalogue(self) -> pa.Table: ...
    def distribution(self, label: str) -> pa.Table: ...
    def profile(self, user: object) -> dict[str, Any]: ...
    def hot(self, *, topics: bool) -> pa.Table: ...
    def titles(self) -> Callable[[str], str | None]: ...
    def rules(self) -> pa.Table: ...
    def cards(self) -> list[BacktestReport | InferenceReport]: ...
    def retention(self) -> RetentionAnalysis: ...
    def model(self) -> Model[Any]: ...
    def recommend(self, users: pa.ChunkedArray, n: int, *, explain: bool) -> pa.Table: ...


@dataclass(frozen=True)
class ReportContents:
    """All data of one report. A field is None if the log cannot support that section.

    Attributes:
        coverage_by_label: The fraction of users for whom each label is known.
        users: `user` and the labels of `HISTOGRAM_LABELS`, for all users.
        distributions_by_title: The distribution of each categorical label.
        sample_profiles: The profiles of a few users, from the least to the most active.
        sample_recommendations: The recommendations for those users, with explanations.
        evaluation: The accuracy of the built model and of the popularity baseline.
    """

    workspace_name: str
    manifest: Manifest
    sales: SalesTotals
    audits: list[ImportAudit]
    label_entries: list[LabelEntry]
    coverage_by_label: dict[str, float]
    users: pa.Table
    distributions_by_title: dict[str, pa.Table]
    popular_items: pa.Table
    popular_topics: pa.Table
    association_rules: pa.Table
    model_cards: list[BacktestReport | InferenceReport]
    get_item_title: Callable[[str], str | None]
    sample_profiles: list[dict[str, Any]]
    sample_recommendations: pa.Table | None
    log_statistics: LogStatistics | None
    evaluation: pa.Table | None
    retention: RetentionOverview | None


def collect_report_contents(source: ReportSource, profiles: ProfileReader) -> ReportContents:
    """Run the queries of the report. `profiles` must read the snapshot that `source` answers from."""
    manifest = profiles.manifest
    label_entries = list(profiles.label_entries.values())
    label_catalog = source.catalogue().to_pydict()
    coverage_by_label = dict(zip(label_catalog["name"], label_catalog["coverage"], strict=True))
    users = source.labels(names=["user", *(name for name in HISTOGRAM_LABELS if name in coverage_by_label)])
    sample_users = _select_sample_users(users)
    retention = _compute_retention_overview(source)

    sample_recommendations = None
    log_statistics = None
    evaluation = None
    if manifest.model:
        sample_recommendations = source.recommend(sample_users["user"], _RECOMMENDATIONS_PER_SAMPLE_USER, explain=True)
        log_statistics, evaluation = _analyze_interactions(source, profiles, source.model())

    return ReportContents(
        workspace_name=source.path.resolve().name,
        manifest=manifest,
        sales=compute_sales_totals(profiles),
        audits=[record.audit for record in source.imports() if record.import_id in manifest.import_ids],
        label_entries=label_entries,
        coverage_by_label=coverage_by_label,
        users=users,
        distributions_by_title={
            entry.title: source.distribution(entry.name)
            for entry in label_entries
            if entry.kind in ("text", "flag") and coverage_by_label[entry.name]
        },
        popular_items=source.hot(topics=False),
        popular_topics=source.hot(topics=True),
        association_rules=source.rules()[:_MAX_ASSOCIATION_RULES],
        model_cards=source.cards(),
        get_item_title=source.titles(),
        sample_profiles=[source.profile(user) for user in sample_users.sort_by("events")["user"].to_pylist()],
        sample_recommendations=sample_recommendations,
        log_statistics=log_statistics,
        evaluation=evaluation,
        retention=retention,
    )


def _select_sample_users(users: pa.Table) -> pa.Table:
    """Return the rows of the users at `_SAMPLE_ACTIVITY_QUANTILES` of the event count."""
    if len(users) == 0:
        return users
    indices_by_activity = np.argsort(np.asarray(users["events"]), kind="stable")
    user_indices = {indices_by_activity[int(quantile * len(users))] for quantile in _SAMPLE_ACTIVITY_QUANTILES}
    return users.take(sorted(user_indices))


def _compute_retention_overview(source: ReportSource) -> RetentionOverview | None:
    try:
        return source.retention().overview()
    except InsufficientHistoryError:
        return None


def _analyze_interactions(
    source: ReportSource, profiles: ProfileReader, model: Model[Any]
) -> tuple[LogStatistics | None, pa.Table | None]:
    """Return the log's statistics and the model's evaluation, or None for one that the log is too small for."""
    try:
        event_columns = (partition.columns for partition in profiles.timelines.partitions)
        log_statistics = compute_log_statistics(model.fit_result.interactions, event_columns)
    except LimnerError:
        return None, None
    # Automatic model selection has already measured its accuracy, and a large log would take too long.
    if profiles.manifest.selection_summary or profiles.manifest.event_count > LARGE_LOG_EVENT_COUNT:
        return log_statistics, None
    try:
        evaluation = evaluate(source.events(), ["popular", model], split="time" if model.repeats else "holdout")
    except LimnerError:
        return log_statistics, None
    return log_statistics, evaluation
