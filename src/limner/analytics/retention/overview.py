"""Runs every retention analysis with its default parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from limner.analytics.retention.churn_points import compute_churn_points
from limner.analytics.retention.cohorts import compute_cohorts
from limner.analytics.retention.early_indicators import compute_early_indicators
from limner.analytics.retention.funnel import compute_funnel
from limner.analytics.retention.history import InsufficientHistoryError, RetentionHistory
from limner.analytics.retention.stages import compute_stage_transitions
from limner.analytics.retention.survival import compute_survival_curve
from limner.analytics.user_groups import UserGroups
from limner.common.i18n import ContextMessage, Text

OVERVIEW_ANALYSES: dict[str, Callable[[RetentionHistory, UserGroups], pa.Table]] = {
    "cohorts": compute_cohorts,
    "funnel": compute_funnel,
    "lifetime": compute_survival_curve,
    "second_order": partial(compute_survival_curve, curve="second-order"),
    "stages": compute_stage_transitions,
    "losses": compute_churn_points,
    "signs": compute_early_indicators,
}


@dataclass(frozen=True)
class RetentionOverview:
    """The results of all retention analyses that the log supports.

    Attributes:
        user_count: The size of the audience.
        unit: What retention is measured by: "order" or "active day".
        horizon: The longest gap, in days, that does not count as churn.
        tables: The results, keyed as in `OVERVIEW_ANALYSES`.
        skip_reasons: For each analysis without a table, why the log is insufficient.
    """

    user_count: int
    unit: Text
    horizon: int
    tables: dict[str, pa.Table]
    skip_reasons: dict[str, Text]


def compute_overview(history: RetentionHistory, groups: UserGroups) -> RetentionOverview:
    """Run all of `OVERVIEW_ANALYSES`, skipping those for which the log is insufficient.

    Raises:
        InsufficientHistoryError: If the log is not longer than the horizon.
    """
    history.require_days(history.horizon_days, ContextMessage("analysis name", "retention"))
    tables = {}
    skip_reasons = {}
    for name, compute_table in OVERVIEW_ANALYSES.items():
        try:
            tables[name] = compute_table(history, groups)
        except InsufficientHistoryError as error:
            skip_reasons[name] = error.description
    return RetentionOverview(int(groups.population.sum()), history.unit, history.horizon_days, tables, skip_reasons)
