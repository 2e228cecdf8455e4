"""Cohorts, survival curves, churn points and early indicators, compared with reference computations."""

from collections import Counter
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from limner.analytics.retention.churn_points import MAX_POINTS_PER_KIND, compute_churn_points
from limner.analytics.retention.cohorts import compute_cohorts
from limner.analytics.retention.early_indicators import compute_early_indicators
from limner.analytics.retention.survival import compute_survival_curve
from limner.common.statistics import compute_newcombe_interval, compute_wilson_interval
from tests.support.retention_logs import (
    HORIZON_DAYS,
    START_DATE,
    TODAY,
    RetentionEvent,
    build_history,
    compute_occasion_days,
    generate_logs,
)

AS_OF_HOURS = st.sampled_from([0, 12])
EARLY_DAYS = 3


def compute_lifetime(days):
    """Return one user's lifetime and follow-up, given the days of their occasions."""
    last_day = next(day for day in days if not any(day < other <= day + HORIZON_DAYS for other in days))
    return last_day - days[0], TODAY - 1 - HORIZON_DAYS - days[0]


def compute_days_to_second(days):
    """Return one user's days to their second occasion and their follow-up."""
    duration = days[1] - days[0] if len(days) > 1 else np.inf
    return duration, TODAY - 1 - days[0]


REFERENCE_DURATIONS = {"lifetime": compute_lifetime, "second-order": compute_days_to_second}


@given(generate_logs(), st.sampled_from(["day", "week", "month"]), st.booleans(), AS_OF_HOURS)
def test_cohorts_match_reference_and_incomplete_period_is_unknown(events, period, use_any_activity, as_of_hour):
    def get_period_start(day):
        date = START_DATE + timedelta(day)
        return {"day": date, "week": date - timedelta(date.weekday()), "month": date.replace(day=1)}[period]

    days_by_user = compute_occasion_days(events, use_any_activity, as_of_hour)
    periods_by_user = [sorted(set(map(get_period_start, days))) for days in days_by_user]
    all_periods = sorted({*map(get_period_start, range(TODAY)), *(periods[-1] for periods in periods_by_user)})
    expected_rows = []
    for cohort, size in sorted(Counter(periods[0] for periods in periods_by_user).items()):
        for age, period_start in enumerate(all_periods[all_periods.index(cohort) :]):
            if period_start < get_period_start(TODAY):
                active_count = sum(periods[0] == cohort and period_start in periods for periods in periods_by_user)
                expected_rows.append((cohort, size, age, active_count, active_count / size))
            else:
                expected_rows.append((cohort, size, age, None, None))

    table = compute_cohorts(*build_history(events, use_any_activity=use_any_activity, as_of_hour=as_of_hour), period)
    assert [tuple(row.values()) for row in table.to_pylist()] == expected_rows


@pytest.mark.parametrize(("day_count", "period"), [(20, "day"), (100, "week"), (400, "month")])
def test_default_cohort_period_follows_log_length_and_ignores_outliers(day_count, period):
    events = [RetentionEvent("outlier", -9000)]
    for user in "ab":
        events += [RetentionEvent(user, day) for day in range(day_count)]
    first_row = compute_cohorts(*build_history(events, day_count)).to_pylist()[0]
    assert (first_row[period], first_row["people"]) == (0, 3)


@pytest.mark.filterwarnings("ignore:The confidence interval is undefined")
@given(generate_logs(), st.sampled_from(list(REFERENCE_DURATIONS)), st.booleans(), AS_OF_HOURS)
def test_survival_curve_matches_scipy(events, curve, use_any_activity, as_of_hour):
    durations = map(REFERENCE_DURATIONS[curve], compute_occasion_days(events, use_any_activity, as_of_hour))
    observed = [(days, follow_up_days) for days, follow_up_days in durations if follow_up_days >= 0]
    is_censored = [days > follow_up_days for days, follow_up_days in observed]
    expected = stats.ecdf(stats.CensoredData.right_censored(list(map(min, observed)), is_censored)).sf
    low, high = expected.confidence_interval(method="log-log")

    history, groups = build_history(events, use_any_activity=use_any_activity, as_of_hour=as_of_hour)
    table = compute_survival_curve(history, groups, curve)
    assert table["day"].to_pylist() == expected.quantiles.tolist()
    for name, function in {"share": expected, "low": low, "high": high}.items():
        np.testing.assert_allclose(np.asarray(table[name], float), function.probabilities, atol=1e-12)


def test_lifetime_curve_is_unbiased_under_heavy_censoring():
    rng = np.random.default_rng(0)
    user_count = 12_000
    today = 60
    horizon_days = 14
    max_repeat_count = 40
    gap_days = rng.integers(1, horizon_days + 1, (user_count, max_repeat_count))
    repeat_counts = rng.geometric(0.2, (user_count, 1)) - 1
    gap_days[np.arange(max_repeat_count) >= repeat_counts] = 0
    true_lifetimes = gap_days.sum(axis=1)
    first_days = rng.integers(0, today, user_count)
    order_days = first_days[:, None] + np.column_stack([np.zeros(user_count, int), gap_days.cumsum(axis=1)])
    events = []
    for user, days in enumerate(order_days.tolist()):
        events += [RetentionEvent(str(user), day) for day in set(days) if day < today]

    curve = compute_survival_curve(*build_history(events, today, horizon_days)).to_pydict()
    errors = np.array(curve["share"]) - [(true_lifetimes > day).mean() for day in curve["day"]]
    assert sum(curve["censored"]) > 0.4 * curve["at_risk"][0]
    assert np.abs(errors[:40]).max() < 0.015
    assert abs(errors.mean()) < 0.007


@given(generate_logs(), st.booleans(), AS_OF_HOURS)
def test_churn_points_count_only_observable_outcomes(events, use_any_activity, as_of_hour):
    days_by_user = compute_occasion_days(events, use_any_activity, as_of_hour)
    expected_points = []
    for rank in range(MAX_POINTS_PER_KIND):
        observable = [days[rank:] for days in days_by_user if len(days) > rank and days[rank] + HORIZON_DAYS < TODAY]
        lost_count = sum(len(days) < 2 or days[1] - days[0] > HORIZON_DAYS for days in observable)
        expected_points.append(("order", len(observable), lost_count))
    for day in range(MAX_POINTS_PER_KIND):
        durations = map(compute_lifetime, days_by_user)
        lifetimes = [lifetime for lifetime, follow_up_days in durations if min(lifetime, follow_up_days) >= day]
        expected_points.append(("day", len(lifetimes), lifetimes.count(day)))

    table = compute_churn_points(*build_history(events, use_any_activity=use_any_activity, as_of_hour=as_of_hour))
    rows = [row for row in table.to_pylist() if row["kind"] != "step"]
    actual_points = [(row["kind"], row["people"], row["lost"]) for row in rows]
    assert actual_points == [(kind, user_count, lost) for kind, user_count, lost in expected_points if user_count]
    for kind in ("order", "day"):
        max_lost = max(lost for point_kind, _, lost in expected_points if point_kind == kind)
        marked_counts = [row["lost"] for row in rows if row["most"] and row["kind"] == kind]
        assert marked_counts == ([max_lost] if max_lost else [])


def generate_payment_log(user_count=300):
    """Return a log in which only paying by card is associated with ordering again after the early period."""
    rng = np.random.default_rng(0)
    events = []
    for user in map(str, range(user_count)):
        first_day = int(rng.integers(TODAY))
        payment = rng.choice(["card", "cash", None])
        for age in range(12):
            order_probability = 0.5 if payment == "card" and age >= EARLY_DAYS else 0.1
            if age == 0 or rng.random() < order_probability:
                item = str(rng.integers(5))
                amount = float(rng.integers(1, 9))
                events.append(RetentionEvent(user, first_day + age, item=item, amount=amount, payment=payment))
            if rng.random() < 0.2:
                events.append(RetentionEvent(user, first_day + age - 1, "view"))
    return events


def compute_reference_indicators(events):
    """Return each observable user's indicators by name (None if unknown), and whether each user was retained."""
    indicators_by_user = []
    order_values = []
    retained_flags = []
    for user in {event.user for event in events}:
        orders = [event for event in events if event.user == user and event.action == "purchase"]
        views = [event for event in events if event.user == user and event.action == "view"]
        first_day = min(order.day for order in orders)
        early_end = first_day + EARLY_DAYS
        if early_end + HORIZON_DAYS > TODAY:
            continue
        early_orders = [order for order in orders if order.day < early_end]
        payment = early_orders[0].payment
        indicators_by_user.append(
            {
                "2 or more orders": len(early_orders) > 1,
                "over 1 item": len({order.item for order in early_orders}) > 1,
                "any view": any(first_day <= view.day < early_end for view in views),
                "payment: card": payment and payment == "card",
                "payment: cash": payment and payment == "cash",
            }
        )
        order_values.append(np.mean([order.amount for order in early_orders]))
        retained_flags.append(any(early_end <= order.day < early_end + HORIZON_DAYS for order in orders))
    median_value = sorted(order_values)[(len(order_values) - 1) // 2]
    for indicators, order_value in zip(indicators_by_user, order_values, strict=True):
        indicators[f"order value over {median_value:.2f}"] = order_value > median_value
    return indicators_by_user, np.array(retained_flags)


def test_early_indicators_use_the_early_period_and_retention_uses_the_following_horizon():
    events = generate_payment_log()
    indicators_by_user, is_retained = compute_reference_indicators(events)
    rows = {row["sign"]: row for row in compute_early_indicators(*build_history(events), EARLY_DAYS).to_pylist()}
    assert rows.keys() == indicators_by_user[0].keys()
    z = stats.norm.isf(0.025 / len(rows))
    for name, row in rows.items():
        values = np.array([indicators[name] for indicators in indicators_by_user], float)  # None becomes NaN.
        retained_with = is_retained[values == 1]
        retained_without = is_retained[values == 0]
        assert (row["people"], row["others"]) == (len(retained_with), len(retained_without))
        assert (row["stayed"], row["others_stayed"]) == pytest.approx((retained_with.mean(), retained_without.mean()))
        expected = compute_newcombe_interval(
            compute_wilson_interval(retained_with.sum(), len(retained_with), z),
            compute_wilson_interval(retained_without.sum(), len(retained_without), z),
        )
        assert row["low"] == pytest.approx(expected.low)
    assert [name for name, row in rows.items() if row["clear"]] == ["payment: card", "payment: cash"]
