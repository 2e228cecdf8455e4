"""`limner.analyze`: the analysis of another system's exposures against a log."""

from datetime import datetime, timedelta

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

import limner
from limner.common import sql
from limner.common.i18n import Interface, Renderer
from limner.common.time_units import SECONDS_PER_DAY
from limner.errors import LimnerError
from limner.experiments.ab.metrics import resolve_metrics
from limner.experiments.ab.outcomes import OutcomeLog
from limner.experiments.ab.result import format_arm_result
from limner.labels.base import LogMetadata
from tests.support.reference_experiments import METRICS, compute_reference_statistics, extract_statistics

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

START_TIME = datetime(2025, 3, 10, 12)


def make_time(days):
    return START_TIME + timedelta(days)


def make_log(*rows):
    """Build a log from tuples of a user, an action, the days since `START_TIME`, and optionally an amount."""
    records = [(user, action, make_time(days), amount[0] if amount else np.nan) for user, action, days, *amount in rows]
    return pd.DataFrame(records, columns=["user", "action", "time", "amount"])


def make_exposures(*rows):
    """Build exposures from tuples of a user, an arm and the days since `START_TIME`."""
    return pd.DataFrame([(user, arm, make_time(days)) for user, arm, days in rows], columns=["user", "arm", "time"])


def make_experiment(**amounts_by_arm):
    """Return a log and exposures in which each user has a view before the exposure, and spends one amount after it."""
    events = [("unexposed", "purchase", 2, 1)]
    exposures = []
    for arm, amounts in amounts_by_arm.items():
        for index, amount in enumerate(amounts):
            user = f"{arm}{index}"
            exposures.append((user, arm, 0))
            events.append((user, "view", -1))
            if amount:
                events.append((user, "purchase", 1, amount))
    return make_log(*events), make_exposures(*exposures)


def draw_amounts(mean, user_count=200):
    return np.random.default_rng(0).normal(mean, 1, user_count).round(2)


def run_analysis(*arguments, **options):
    return limner.analyze(*arguments, **{"timezone": "UTC"} | options)


def get_values(result):
    """Return, for each metric, the value of each arm."""
    return [get_arm_values(metric_result) for metric_result in result.metrics]


def get_arm_values(metric_result):
    return [row.value for row in metric_result.rows]


def get_arm_sizes(result):
    return [size.user_count for size in result.arm_sizes]


TWO_USERS = make_exposures(("ann", "control", 0), ("bob", "new", 0))


@pytest.fixture(scope="module")
def random_experiment():
    """A log and exposures with repeated exposures, crossovers and an exposed user without events."""
    rng = np.random.default_rng(0)
    event_count = 20_000
    exposure_count = 1200
    users = np.array([f"u{index}" for index in range(700)])
    activity_levels = rng.gamma(1, size=len(users))
    actions = rng.choice(["impression", "click", "purchase"], event_count, p=[0.7, 0.2, 0.1])
    events = {
        "user": rng.choice(users, event_count, p=activity_levels / activity_levels.sum()),
        "action": actions,
        "time": START_TIME
        + pd.to_timedelta(rng.integers(-70 * SECONDS_PER_DAY, 20 * SECONDS_PER_DAY, event_count), "s"),
        "amount": np.where(actions == "purchase", rng.lognormal(3, 1, event_count).round(2), np.nan),
    }
    exposures = {
        "user": rng.choice([*users[:600], "absent"], exposure_count),
        "arm": rng.choice(["control", "new"], exposure_count),
        "time": START_TIME + pd.to_timedelta(rng.choice(10 * SECONDS_PER_DAY, exposure_count, replace=False), "s"),
    }
    return pd.DataFrame(events), pd.DataFrame(exposures)


@pytest.mark.parametrize("cuped", [True, False])
def test_statistics_match_pandas_and_scipy(random_experiment, cuped):
    events, exposures = random_experiment
    result = run_analysis(events, exposures, METRICS, cuped=cuped)
    assert extract_statistics(result) == pytest.approx(compute_reference_statistics(events, exposures, cuped))
    assert result.crossed == (exposures.groupby("user").arm.nunique() > 1).sum()
    assert (result.metrics[0].variance_removed > 0) == cuped


def test_result_is_independent_of_row_order(random_experiment):
    shuffled_frames = [frame.sample(frac=1, random_state=0) for frame in random_experiment]
    result = run_analysis(*shuffled_frames, METRICS)
    assert extract_statistics(result) == pytest.approx(compute_reference_statistics(*random_experiment))


def test_outcomes_from_sql_equal_outcomes_from_memory(random_experiment):
    events, _ = random_experiment
    table = limner.read_events(events, timezone="UTC").table
    users = table["user"].unique()
    exposures = pa.table({"user": users, "time": table["time"][: len(users)]})
    metadata = LogMetadata(None, "UTC", frozenset([*table.column_names, "clock"]), frozenset(events.action))
    metrics = [metric.numerator for metric in resolve_metrics(["revenue", "orders", "retention_7"], {})]
    with sql.connect_duckdb() as connection:
        connection.register("events", table)
        sql_log = OutcomeLog(connection, "FROM events", metadata)
        memory_log = OutcomeLog(connection, "FROM events", metadata, table=table)
        np.testing.assert_array_equal(
            sql_log.compute_outcomes(exposures, metrics, None), memory_log.compute_outcomes(exposures, metrics, None)
        )


def test_only_events_from_first_exposure_until_end_time_count():
    log = make_log(*(("ann", "purchase", days, amount) for days, amount in [(-1e-5, 1), (0, 2), (1, 4), (3, 8)]))
    exposures = make_exposures(("ann", "control", 2), ("ann", "control", 0), ("bob", "new", 0), ("cy", "control", 4))
    assert get_values(run_analysis(log, exposures, "revenue")) == [[7, 0]]
    result = run_analysis(log, exposures, "revenue", until=make_time(3))
    assert (get_values(result), result.days, get_arm_sizes(result)) == ([[6, 0]], 3, [1, 1])


def test_crossover_user_counts_in_first_arm_and_is_reported():
    exposures = make_exposures(("ann", "control", 1), ("ann", "new", 0), ("bob", "control", 0))
    result = run_analysis(make_log(("ann", "purchase", 2, 5)), exposures, "revenue")
    assert (get_values(result), result.crossed) == ([[0, 5]], 1)
    assert "several arms" in result.notes[0]


def test_user_who_logs_in_later_keeps_the_arm_of_the_device():
    devices = ["d1", "d2", "d3"]
    log = make_log(("ann", "view", 1), ("ann", "purchase", 2, 5), ("bob", "view", 1))
    exposures = make_exposures((None, "new", 0), ("ann", "control", 1), ("bob", "control", 0))
    result = run_analysis(log.assign(device=devices), exposures.assign(device=devices), "revenue")
    assert (get_values(result), result.crossed, get_arm_sizes(result)) == ([[0, 5]], 1, [1, 1])


def test_exposure_with_placeholder_id_is_excluded():
    exposures = pd.concat([TWO_USERS, make_exposures(("guest", "new", 0))])
    result = run_analysis(make_log(("guest", "purchase", 1, 9), ("bob", "purchase", 1, 2)), exposures, "revenue")
    assert get_values(result) == [[0, 2]]
    assert "placeholder" in result.notes[0]


def test_sample_ratio_mismatch_invalidates_the_result():
    log, exposures = make_experiment(control=draw_amounts(10, 300), new=draw_amounts(20, 100))
    result = run_analysis(log, exposures, "revenue")
    assert result.verdict == result.metrics[0].rows[1].verdict == "invalid"
    assert result.conclusion.startswith("Sample ratio mismatch")
    assert result.sample_ratio_p == pytest.approx(stats.chisquare([300, 100]).pvalue)
    assert run_analysis(log, exposures, "revenue", split={"control": 75, "new": 25}).verdict == "better"


def test_several_arms_report_the_best_arm_with_wider_intervals():
    amounts = {"control": draw_amounts(10), "bad": draw_amounts(9), "good": draw_amounts(11), "best": draw_amounts(12)}
    result = run_analysis(*make_experiment(**amounts), "revenue")
    rows = {row.arm: row for row in result.metrics[0].rows}
    assert (result.verdict, result.arm, rows["bad"].verdict) == ("better", "best", "worse")
    two_arm_result = run_analysis(*make_experiment(control=amounts["control"], bad=amounts["bad"]), "revenue")
    assert two_arm_result.conclusion.startswith("Not shown to be causal: revenue differs by -10.0%")
    assert rows["bad"].margin > 1.05 * two_arm_result.metrics[0].rows[1].margin


def test_metric_expressions_and_declarations_aggregate_as_defined():
    log = make_log(
        ("ann", "purchase", 1, 10),
        ("ann", "purchase", 1, 20),
        ("ann", "purchase", 1, 60),
        ("ann", "return", 2, 6),
        ("bob", "cart", 1),
        ("bob", "cart", 2),
        ("bob", "purchase", 3, 5),
    ).assign(order=["o1", "o1", "o2", "o2", None, None, None], category=["Tea", "Cups", "tea|Gifts", *["Cups"] * 4])
    declared = {
        "tea": {"action": "purchase", "category": "TEA", "aggregate": "sum"},
        "capped": {"action": "purchase", "aggregate": "sum", "cap": 50},
        "late": {"action": "cart", "after": 2},
        "carts": {"action": "cart", "per": "orders"},
    }
    expected_values = {
        "收入": [84, 5],
        "orders": [2, 1],
        "revenue/orders": [42, 5],
        "cart": [0, 2],
        "any cart": [0, 1],
        "tea": [70, 0],
        "capped": [50, 5],
        "late": [0, 1],
        "carts": [0, 2],
    }
    result = run_analysis(log, TWO_USERS, list(expected_values), declared=declared)
    assert get_values(result) == list(expected_values.values())


@pytest.mark.parametrize(
    ("metric", "expected_message"), [("revenu", "revenue"), ("ctr/orders", "ratio"), ("cart", "needs cart")]
)
def test_unavailable_metric_is_rejected_with_the_cause(metric, expected_message):
    with pytest.raises(LimnerError, match=expected_message):
        run_analysis(make_log(("ann", "purchase", 1, 5)), TWO_USERS, metric)


def test_lower_is_better_for_returns_and_when_declared():
    log, exposures = make_experiment(control=[-5] * 60 + [1] * 40, new=[-5] * 10 + [1] * 90)
    declared = {"cost": {"action": "purchase", "better": "lower"}}
    result = run_analysis(log, exposures, ["return", "cost"], declared=declared)
    assert [metric_result.rows[1].verdict for metric_result in result.metrics] == ["better", "worse"]


def test_retention_excludes_users_whose_delay_has_not_passed():
    log = make_log(("ann", "view", 0.1), ("bob", "view", 0.6), ("cy", "view", 3))
    exposures = pd.concat([TWO_USERS, make_exposures(("cy", "new", 3))])
    result = run_analysis(log, exposures, ["retention", "retention_7"])
    assert get_values(result) == [[0, 1], [None, None]]
    assert "too recently to count in retention: 1." in result.notes[0]
    ended_result = run_analysis(log, TWO_USERS, "retention", timezone="Asia/Shanghai", until="2025-03-11")
    assert get_values(ended_result) == [[None, None]]


def test_log_with_dates_only_counts_the_whole_day_of_the_exposure():
    log = make_log(("ann", "purchase", -1, 1), ("ann", "purchase", 0, 2))
    result = run_analysis(log.assign(time=log.time.dt.date), TWO_USERS, "revenue", timezone="Asia/Shanghai")
    assert get_values(result) == [[2, 0]]
    assert "dates without times" in result.notes[0]
    assert "log ends" not in result.conclusion


def test_breakdown_uses_label_values_from_the_start():
    log, exposures = make_experiment(control=[0] * 40, new=[7] * 40)
    earlier_buyers = [*exposures.user[:10], *exposures.user[40:50]]
    earlier_orders = make_log(*((user, "purchase", -3, 5) for user in earlier_buyers))
    rows = run_analysis(pd.concat([log, earlier_orders]), exposures, "revenue", by="orders").breakdown
    expected_rows = [("0", 30, 0), ("0", 30, 7), ("1", 10, 0), ("1", 10, 7)]
    assert [(row.group, row.user_count, row.value) for row in rows] == expected_rows


def test_breakdown_by_exposure_column_finds_the_group_with_the_lift():
    log, exposures = make_experiment(control=draw_amounts(10), new=draw_amounts(10) + np.arange(200) % 2 * 3)
    rows = run_analysis(log, exposures.assign(Platform=["ios", "web"] * 200), "revenue", by="platform").breakdown
    assert {row.group: row.verdict for row in rows if row.verdict} == {"ios": "undecided", "web": "better"}


@pytest.mark.parametrize(
    ("control", "treatment", "expected_verdict"),
    [
        ([9.99] * 50, [9.99] * 61, "undecided"),
        ([0] * 50, [0] * 50, "undecided"),
        ([0] * 50, draw_amounts(10, 50), "better"),
        (draw_amounts(10, 50), [0] * 50, "worse"),
        ([0] * 50, [5] * 50, "better"),
        (draw_amounts(-10, 50), draw_amounts(-5, 50), "better"),
        (draw_amounts(10, 50), draw_amounts(-5, 50), "worse"),
        ([3], [4], "undecided"),
    ],
)
def test_degenerate_outcomes_give_the_right_verdict_and_no_nan(control, treatment, expected_verdict):
    metrics = ["revenue", "conversion", "revenue/orders", "retention"]
    result = run_analysis(*make_experiment(control=control, new=treatment), metrics)
    assert result.verdict == expected_verdict
    assert "nan" not in str(msgspec.to_builtins(result, enc_hook=str))
    for metric_result in result.metrics:
        assert "nan" not in str([format_arm_result(row, metric_result.is_proportion) for row in metric_result.rows])
    assert result.lift is None or np.mean(control) > 0


@pytest.mark.parametrize(("until_days", "expected_sizes"), [(0.5, [1, 0]), (-1, [0, 0])])
def test_empty_arm_is_reported_as_too_few_users(until_days, expected_sizes):
    log = make_log(("ann", "purchase", 0.2, 1))
    exposures = make_exposures(("ann", "control", 0), ("bob", "new", 1))
    result = run_analysis(log, exposures, ["revenue", "revenue/orders"], until=make_time(until_days))
    assert get_arm_sizes(result) == expected_sizes
    assert result.conclusion.startswith("Too few users")


def test_log_that_ends_before_the_exposures_is_reported():
    assert "log ends before" in run_analysis(make_log(("ann", "view", -3)), TWO_USERS).conclusion


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("用户ID,实验分组,曝光时间\nann,对照组,2025年3月10日 12:00\nbob,实验组,2025年3月10日 12:00\n", "gbk"),
        (
            "Export\r\n\r\nUser ID;Variant;Exposed At\r\n ann ;Control;2025/3/10 12:00\r\nbob;B;2025/3/10 12:00\r\n",
            "utf-8-sig",
        ),
        ("id\tgroup\ttimestamp\nann\t0\t1741608000\nbob\t1\t1741608000\nTotal\t\t\n", "utf-16"),
        (
            "user,arm,time\nann,control,2025-03-10T20:00+08:00\nbob,New,2025-03-10T12:00Z\nbob,new,2025-03-11T12:00Z\n",
            "ascii",
        ),
    ],
)
def test_exposure_files_in_various_dialects_give_the_same_result(write_file, text, encoding):
    log = make_log(("ann", "purchase", -0.01, 1), ("ann", "purchase", 0.01, 2), ("bob", "purchase", 2, 4))
    assert get_values(run_analysis(log, write_file(text, "exposures.csv", encoding), "revenue")) == [[2, 4]]


@pytest.mark.parametrize(
    ("exposures", "expected_message"),
    [
        (TWO_USERS.assign(arm="new"), "nothing to compare"),
        (TWO_USERS.assign(arm=["red", "blue"]), "--control NAME"),
        (TWO_USERS.drop(columns="time"), "--since TIME"),
        (TWO_USERS.drop(columns="time"), "--column exposures.time=NAME"),
        (TWO_USERS.assign(user=["x1", "x2"]), "different kinds"),
        (TWO_USERS.assign(user=["guest", "unknown"]), "different kinds"),
        (TWO_USERS.assign(experiment=["one", "two"]), "--experiment NAME"),
    ],
)
def test_unusable_exposures_are_rejected_with_a_hint(exposures, expected_message):
    with pytest.raises(LimnerError) as error_info:
        run_analysis(make_log(("ann", "view", 1)), exposures)
    assert expected_message in Renderer(interface=Interface.CLI).render(error_info.value.description)


def test_rows_in_overlapping_exports_count_once(tmp_path):
    log = make_log(("ann", "purchase", 1, 2), ("ann", "purchase", 1, 2), ("bob", "purchase", 1, 3))
    log["item"] = ["tea", "cup", "tea"]
    log[:1].to_csv(tmp_path / "monday.csv", index=False)
    log[1:].to_csv(tmp_path / "tuesday.csv", index=False)
    log[2:].to_csv(tmp_path / "overlap.csv", index=False)
    assert get_values(run_analysis(tmp_path, TWO_USERS, "revenue")) == [[4, 3]]


def add_earlier_purchases(log, exposures, days, **amounts_by_arm):
    purchases = [
        (user, "purchase", days, amounts_by_arm[arm])
        for user, arm in exposures[["user", "arm"]].itertuples(index=False)
    ]
    return pd.concat([log, make_log(*purchases)])


@pytest.mark.parametrize(("days", "expected_window_days"), [(-10, 56), (-200, 730)])
def test_arms_that_already_differed_are_invalid(days, expected_window_days):
    log, exposures = make_experiment(control=draw_amounts(10), new=draw_amounts(20))
    log = add_earlier_purchases(log[log.action != "view"], exposures, days, control=2, new=7)
    result = run_analysis(log, exposures, "conversion")
    assert result.verdict == result.metrics[0].rows[1].verdict == "invalid"
    expected_reason = f"{expected_window_days} days before the exposure: revenue averaged 7.00 per user in new and 2.00"
    assert expected_reason in result.conclusion


def test_verdict_without_earlier_events_states_that_balance_is_unchecked():
    result = run_analysis(*make_experiment(control=draw_amounts(10), new=draw_amounts(20)), "revenue")
    assert (result.verdict, result.balance) == ("better", None)
    assert result.conclusion.startswith("Not shown to be causal")
    assert "only if the arms were assigned at random" in result.conclusion


@pytest.mark.parametrize(
    ("active_user_count", "mean_amount", "expected_prefix"),
    [(19, 20, "Not shown to be causal"), (20, 20, "Choose new"), (20, 5, "Keep control")],
)
def test_causal_conclusion_needs_earlier_events_of_a_tenth_of_the_users(
    active_user_count, mean_amount, expected_prefix
):
    log, exposures = make_experiment(control=draw_amounts(10), new=draw_amounts(mean_amount))
    active_users = exposures.groupby("arm").head(active_user_count)
    log = add_earlier_purchases(log[log.action != "view"], active_users, -1, control=2, new=2)
    result = run_analysis(log, exposures, "revenue")
    assert result.balance.is_balanced
    assert result.conclusion.startswith(expected_prefix)


def test_effect_between_the_recorded_exposure_and_since_is_not_an_imbalance():
    log, exposures = make_experiment(control=draw_amounts(10), new=draw_amounts(20))
    log = add_earlier_purchases(log, exposures, 5, control=3, new=4)
    repeated_exposures = pd.concat([exposures.assign(time=make_time(2)), exposures])
    result = run_analysis(log, repeated_exposures, "revenue", since=make_time(3))
    assert (result.verdict, get_values(result)) == ("better", [[3, 4]])


def test_exposures_after_the_analyzed_period_get_no_verdict():
    log, exposures = make_experiment(control=draw_amounts(10), new=draw_amounts(20))
    later_exposures = exposures.assign(time=make_time(30))
    result = run_analysis(log, later_exposures, "revenue", since=make_time(0), until=make_time(5))
    assert result.verdict == "invalid"
    assert "begin on 2025-04-09, after the analyzed period" in result.conclusion
    notes = run_analysis(log, later_exposures, "revenue", until=make_time(5)).notes
    assert notes == ["Users first exposed after the analyzed period, and excluded: 400."]


def test_users_exposed_after_the_log_ends_are_reported():
    exposures = pd.concat([TWO_USERS, make_exposures(("cy", "new", 9))])
    notes = run_analysis(make_log(("ann", "purchase", 1, 5)), exposures, "revenue").notes
    assert notes == ["Users exposed after the log ends, who count as having no events: 1."]


def test_control_without_buyers_has_no_lift():
    earlier_amounts = np.linspace(1, 50, 60)
    log, exposures = make_experiment(control=[0] * 60, new=earlier_amounts)
    amounts = [*(earlier_amounts - 0.01), *earlier_amounts]  # CUPED then moves the control's value just above 0.
    purchases = [(user, "purchase", -5, amount) for user, amount in zip(exposures.user, amounts, strict=True)]
    result = run_analysis(pd.concat([log, make_log(*purchases)]), exposures, "revenue")
    assert (result.verdict, result.lift, result.low, result.high) == ("better", None, None, None)
    assert "by +25.5 (" in result.conclusion


@pytest.mark.parametrize("event_time", [datetime.now() + timedelta(days=20), make_time(200)])
def test_event_dated_long_after_the_log_does_not_add_days(event_time):
    log, exposures = make_experiment(control=[1] * 40, new=[2] * 40)
    later_event = make_log(("new0", "view", 0)).assign(time=event_time)
    assert run_analysis(pd.concat([log, later_event]), exposures, "revenue").days == 3


def test_click_rate_shows_its_base():
    log = make_log(*[("ann", "impression", 1)] * 4, ("ann", "click", 2), ("bob", "impression", 1))
    control_row, _ = run_analysis(log, TWO_USERS, "click_rate").metrics[0].rows
    assert format_arm_result(control_row, is_proportion=True)["value"] == "25.00% of 4"
