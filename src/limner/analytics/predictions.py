"""Predictions from a snapshot: an ad hoc prediction of any event, and the win-back list."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from limner.analytics.audiences.audience import Audience
from limner.analytics.audiences.ranking import rank_users, validate_user_count
from limner.analytics.profiles.reader import ProfileReader
from limner.common.formatting import to_string_list
from limner.common.i18n import Message
from limner.data.events.filters import LABEL_FILTER_ROLES, get_filter_terms
from limner.data.item_table import get_display_names
from limner.errors import NO_USERS_MESSAGE, InsufficientDataError
from limner.storage.backtest_reports import BacktestReport
from limner.storage.column_encoding import dictionary_decode_table
from limner.storage.label_declarations import LabelDeclaration
from limner.storage.snapshot_files import SnapshotTable

if TYPE_CHECKING:
    from limner.labels.evaluator import LabelEvaluator

_PROBABILITY_COLUMN = "chance"
_HIGH_CHURN_RISK = 0.5
_MIN_INACTIVE_HORIZON_FRACTION = 1 / 3  # A user who was active more recently does not need winning back yet.
_MIN_ESTABLISHED_OCCASIONS = 3  # Orders or, if retention is measured by activity, active days.
_OVERDUE_INTERVAL_MULTIPLE = 1.5
_AMOUNT_DECIMALS = 2
_WIN_BACK_LABELS = (
    "churn_risk",
    "value_at_risk",
    "churn_reasons",
    "days_since_purchase",
    "orders",
    "spend",
    "days_since_active",
)


class Prediction(NamedTuple):
    """The result of an ad hoc prediction.

    Attributes:
        users: The columns `user`, `chance` and `reasons`, then demographics and attributes, by descending probability.
        card: The backtest of the model.
    """

    users: pa.Table
    card: BacktestReport


class _WinBackRanking(NamedTuple):
    """The rows of the snapshot that are on the win-back list, in order, with two values for every row."""

    row_indices: np.ndarray
    recoverable_values: np.ndarray
    is_overdue: np.ndarray


def create_label_evaluator(profiles: ProfileReader) -> LabelEvaluator:
    """Return an evaluator for the labels that depend only on the snapshot's events."""
    # The label code loads Numba and SciPy, which the win-back list does not need.
    from limner.labels.evaluator import LabelEvaluator
    from limner.labels.registry import BUILTIN_LABELS

    return LabelEvaluator(BUILTIN_LABELS, profiles.timelines, profiles.log_metadata)


def predict_target_event(profiles: ProfileReader, declaration: LabelDeclaration, reveal: bool) -> Prediction:
    """Train a model for the event that `declaration` describes, and score all active users.

    Args:
        profiles: The snapshot.
        declaration: A declaration with `predict`.
        reveal: Whether to unmask personal data.

    Raises:
        InsufficientDataError: If the log does not support the prediction.
    """
    from limner.labels.declared import build_declared_label  # See create_label_evaluator.

    evaluator = create_label_evaluator(profiles)
    evaluator.add_label(build_declared_label(_PROBABILITY_COLUMN, declaration, {}))
    result = evaluator.get_result(_PROBABILITY_COLUMN)
    missing_inputs = evaluator.missing_inputs.get(_PROBABILITY_COLUMN)
    if missing_inputs or result.backtest_report is None:
        raise InsufficientDataError(
            Message("This event cannot be predicted: it needs {inputs}.", inputs=missing_inputs)
        )

    row_indices = np.argsort(-result.values, kind="stable")
    is_listed = profiles.visible_mask & np.isfinite(result.values)
    row_indices = row_indices[is_listed[row_indices]]
    users = profiles.get_user_rows(row_indices, labels=[], reveal=reveal)
    users = users.add_column(1, _PROBABILITY_COLUMN, [result.values[row_indices]])
    users = users.add_column(2, "reasons", result.evidence["reasons"].take(row_indices))
    report = replace(result.backtest_report, label=_describe_target(declaration))
    return Prediction(dictionary_decode_table(users), report)


def build_win_back_list(
    profiles: ProfileReader,
    audience: Audience,
    max_user_count: int | None,
    reveal: bool,
    recommend_offers: Callable[[pa.Array], pa.Table] | None,
) -> pa.Table:
    """Return the users to win back: first the overdue regulars, then the others, each by descending recoverable value.

    Args:
        profiles: The snapshot.
        audience: The users to list. For the rule "everyone", only those who are overdue or at risk are listed.
        max_user_count: The maximum number of rows, or None for no limit.
        reveal: Whether to unmask personal data.
        recommend_offers: Returns recommendations (`user`, `item`) for user ids. If None, the list has no offers.

    Raises:
        InsufficientDataError: If the snapshot has no users, or no churn risk.
    """
    entries = profiles.label_entries
    if not profiles.manifest.user_count:
        raise InsufficientDataError(NO_USERS_MESSAGE)
    if missing_inputs := entries["churn_risk"].missing_inputs:
        raise InsufficientDataError(
            Message("A win-back list is based on churn_risk, which needs {inputs}.", inputs=missing_inputs),
            hint=Message('Without predictions, select the audience "lifecycle = dormant" instead.'),
        )
    if max_user_count is not None:
        validate_user_count(max_user_count)
    ranking = _rank_win_back_users(profiles, audience)
    row_indices = ranking.row_indices[:max_user_count]
    label_names = [name for name in _WIN_BACK_LABELS if not entries[name].missing_inputs]
    users = profiles.get_user_rows(row_indices, label_names, reveal).rename_columns({"churn_reasons": "reasons"})
    ranking_columns = {"overdue": pa.array(ranking.is_overdue[row_indices])}
    if "value_at_risk" in label_names:
        recoverable_values = ranking.recoverable_values[row_indices].round(_AMOUNT_DECIMALS)
        ranking_columns["recoverable_value"] = pa.array(recoverable_values, mask=np.isnan(recoverable_values))
    column_index = 1 + len(label_names)  # After `user` and the labels.
    for name, column in ranking_columns.items():
        if name in users.column_names:  # An attribute has the same name.
            users = users.rename_columns({name: f"{name}_attribute"})
        users = users.add_column(column_index, name, column)
    if recommend_offers is None:
        return users
    recommendations = recommend_offers(users["user"].combine_chunks())
    offer_column_index = column_index + len(ranking_columns)
    return _add_offer_columns(users, offer_column_index, recommendations, profiles.get_table(SnapshotTable.ITEMS))


def _describe_target(declaration: LabelDeclaration) -> str:
    """Return the actions and filter values of a prediction, such as "purchase, Coffee"."""
    terms = []
    for values in (declaration.predict, *get_filter_terms(declaration, LABEL_FILTER_ROLES).values()):
        terms += to_string_list(values)
    return ", ".join(terms)


def _rank_win_back_users(profiles: ProfileReader, audience: Audience) -> _WinBackRanking:
    """Select and order the users. Without amounts, the value at risk is the churn risk * active days."""

    def is_available(name: str) -> bool:
        return not profiles.label_entries[name].missing_inputs

    def get_values(name: str) -> np.ndarray:
        column = profiles.get_column(name)
        return np.asarray(column.cast(pa.int32()) if pa.types.is_date(column.type) else column).astype(float)

    if profiles.manifest.is_purchase_based:
        occasion_counts = get_values("orders")
        inactive_days = get_values("days_since_purchase")
        span_days = get_values("last_purchase") - get_values("first_purchase")
        interval_days = get_values("purchase_interval")
    else:
        occasion_counts = get_values("active_days")
        inactive_days = get_values("days_since_active")
        span_days = get_values("last_active") - get_values("first_active")
        interval_days = span_days / np.maximum(occasion_counts - 1, 1)
    horizon_days = profiles.manifest.horizon or 0
    is_inactive = inactive_days >= _MIN_INACTIVE_HORIZON_FRACTION * horizon_days
    is_established = (occasion_counts >= _MIN_ESTABLISHED_OCCASIONS) & (span_days + inactive_days > horizon_days)
    is_overdue = is_established & is_inactive & (inactive_days > _OVERDUE_INTERVAL_MULTIPLE * interval_days)

    risk = get_values("churn_risk")
    value_at_risk = get_values("value_at_risk") if is_available("value_at_risk") else risk * get_values("active_days")
    # Doubling the odds of a purchase probability p adds p * (1 - p) / (1 + p) to it.
    purchase_probability = 1 - risk
    recoverable_values = value_at_risk * purchase_probability / (1 + purchase_probability)
    has_value = np.ones(len(risk), bool)
    if profiles.manifest.is_purchase_based and is_available("spend"):
        has_value = get_values("spend") > 0  # This excludes users who returned everything.

    is_listed = audience.member_mask
    if audience.rule.strip().casefold() == "everyone":
        is_at_risk = is_inactive & (risk >= min(_HIGH_CHURN_RISK, np.nanmean(risk)))
        is_listed = is_listed & has_value & (is_overdue | is_at_risk)
    row_indices = rank_users(is_listed, recoverable_values, priority_mask=is_overdue & has_value)
    return _WinBackRanking(row_indices, recoverable_values, is_overdue)


def _add_offer_columns(users: pa.Table, column_index: int, recommendations: pa.Table, items: pa.Table) -> pa.Table:
    """Insert the list column `offer` at `column_index`, followed by `offer_titles` if any item has a title."""
    display_names = pc.coalesce(get_display_names(items), items["item"])
    titles = display_names.take(pc.index_in(recommendations["item"], items["item"]))
    offers = (
        recommendations.append_column("title", titles)
        .group_by("user", use_threads=False)
        .aggregate([("item", "list"), ("title", "list")])
    )
    offers = offers.take(pc.index_in(users["user"], offers["user"]))
    if get_display_names(items).null_count < len(items):
        users = users.add_column(column_index, "offer_titles", offers["title_list"])
    return users.add_column(column_index, "offer", offers["item_list"])
