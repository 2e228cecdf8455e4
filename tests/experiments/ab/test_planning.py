"""Power analysis, from known values and from a log."""

import math
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

import limner
from limner.common import sql
from limner.errors import InvalidParameterError
from limner.experiments.ab.inference import compute_sequential_boundary
from limner.experiments.ab.metrics import resolve_metrics
from limner.experiments.ab.outcomes import OutcomeLog
from limner.experiments.ab.planning import PowerAnalysisSpec, plan_from_log
from limner.labels.base import LogMetadata


def compute_textbook_arm_size(variance_sum, difference, significance_level=0.05):
    z_sum = stats.norm.isf(significance_level / 2) + stats.norm.ppf(0.8)
    return math.ceil(z_sum**2 * variance_sum / difference**2)


@pytest.mark.parametrize(("rate", "lift"), [(0.03, 0.05), (0.5, 0.1), (0.2, -0.1)])
def test_fixed_horizon_sample_size_of_a_rate_matches_the_textbook(rate, lift):
    lifted_rate = rate * (1 + lift)
    variance_sum = rate * (1 - rate) + lifted_rate * (1 - lifted_rate)
    (estimate,) = limner.plan(rate, lift).windows
    assert estimate.fixed_horizon_user_count == 2 * compute_textbook_arm_size(variance_sum, lifted_rate - rate)
    assert 1.5 < estimate.required_user_count / estimate.fixed_horizon_user_count < 2


def test_sample_size_is_bonferroni_corrected_for_several_arms():
    (estimate,) = limner.plan(20, 0.05, deviation=60, arms=4).windows
    assert estimate.fixed_horizon_user_count == 4 * compute_textbook_arm_size(
        variance_sum=2 * 60**2, difference=1, significance_level=0.05 / 3
    )


def test_planned_users_and_days_give_80_percent_power():
    plan = limner.plan(20, 0.05, deviation=60, daily=20_000, share=0.5)
    enrolled_per_day = 20_000 * 0.5
    assert enrolled_per_day * (plan.days - 1) < plan.required_user_count * 1.01
    assert plan.required_user_count <= enrolled_per_day * plan.days
    standard_error = 60 * math.sqrt(4 / plan.required_user_count)
    power = stats.norm.sf(compute_sequential_boundary(plan.days, 0.05) - 1 / standard_error)
    assert power == pytest.approx(0.8, rel=1e-3)


def test_low_traffic_gives_the_minimum_detectable_lift():
    plan = limner.plan(0.01, 0.01, daily=3)
    assert plan.days is None
    assert "bring only 10,950 users, for a minimum detectable lift" in plan.conclusion


@pytest.mark.parametrize(
    "overrides",
    [
        *({"baseline": value} for value in (0, 1, -1, math.nan, 0.99)),
        *({"lift": value} for value in (0, -1, math.inf, math.nan)),
        *({name: 0} for name in ("deviation", "daily", "arms", "share")),
    ],
)
def test_plan_rejects_out_of_range_values(overrides):
    with pytest.raises(InvalidParameterError):
        limner.plan(**{"baseline": 0.1, "lift": 0.05} | overrides)


def test_plan_from_log_counts_only_events_after_each_users_first():
    views = pd.DataFrame({"user": np.arange(4000).astype(str), "action": "view", "time": datetime(2025, 3, 28, 9)})
    later_orders = views[:1000].assign(action="purchase", time=datetime(2025, 3, 29, 9))
    simultaneous_orders = views[1000:1500].assign(action="purchase")
    events = pd.concat([views, later_orders, simultaneous_orders])
    roles = frozenset([*events, "clock"])
    metadata = LogMetadata(datetime(2025, 4, 1, tzinfo=UTC), "UTC", roles, frozenset(events.action), date(2025, 3, 20))
    (metric,) = resolve_metrics("conversion", {})
    with sql.connect_duckdb() as connection:
        connection.register("events", pa.table(events.assign(time=events.time.dt.tz_localize(UTC))))
        plan = plan_from_log(PowerAnalysisSpec(0.3), OutcomeLog(connection, "FROM events", metadata), metric)
    (estimate,) = plan.windows
    assert (estimate.days, estimate.expected_user_count, estimate.baseline) == (
        2,
        len(views),
        len(later_orders) / len(views),
    )


def test_plan_from_log_skips_days_without_data():
    days = [*range(1, 12), *range(25, 28)]
    times = [datetime(2025, 3, day, 9, tzinfo=UTC) for day in days for _ in range(100)]
    views = pd.DataFrame({"user": np.arange(len(times)).astype(str), "action": "view", "time": times})
    events = pd.concat([views, views[::4].assign(action="purchase", time=views.time[::4] + pd.Timedelta(hours=1))])
    metadata = LogMetadata(
        datetime(2025, 4, 9, tzinfo=UTC), "UTC", frozenset([*events, "clock"]), frozenset(events.action)
    )
    (metric,) = resolve_metrics("conversion", {})
    with sql.connect_duckdb() as connection:
        connection.register("events", pa.table(events))
        plan = plan_from_log(PowerAnalysisSpec(0.01), OutcomeLog(connection, "FROM events", metadata), metric)
    assert [(window.days, window.expected_user_count) for window in plan.windows] == [(7, 700), (14, 1400)]
