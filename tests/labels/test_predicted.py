"""Predicted labels, on simulated customers whose true purchase probabilities are known."""

from datetime import date, timedelta
from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import limner
from limner.analytics.predictions import create_label_evaluator
from limner.common import engines
from limner.data.timelines.aggregates import PURCHASE_EVENTS, EventFilter, ScalarAggregate
from limner.labels.predicted.backtest import MIN_EXAMPLES
from limner.labels.predicted.learners import TreeLearner
from limner.labels.predicted.training_windows import TrainingWindows
from limner.labels.registry import BUILTIN_LABELS
from tests.support.label_checks import build_workspace, get_label_frame, set_partition_size

START = pd.Timestamp("2024-01-01")
LOG_DAYS = 240
HORIZON_DAYS = 28
WARMUP_DAYS = 7
PURCHASE_FORECAST_LABELS = ["purchase_propensity", "expected_orders", "expected_spend"]
PREDICTED_LABELS = ["churn_risk", *PURCHASE_FORECAST_LABELS, "value_at_risk"]
TRAINING_WINDOWS_MODULE = "limner.labels.predicted.training_windows"


class SimulatedShop(NamedTuple):
    """A built workspace, its log, and each user's labels joined with their true parameters."""

    workspace: limner.Workspace
    log: pd.DataFrame
    users: pd.DataFrame


def simulate_customers(user_count=800, seed=0, identical_rates=False):
    """Return a log and the true parameters of users who each buy at a constant daily rate and a constant price."""
    generator = np.random.default_rng(seed)
    if identical_rates:
        rates = np.full(user_count, 0.03)
    else:
        rates = generator.lognormal(np.log(0.03), 1.1, user_count).clip(max=0.6)
    prices = generator.lognormal(3, 0.6, user_count).round(2)
    coffee_fractions = generator.beta(0.4, 0.8, user_count)
    user_indices, days = np.nonzero(generator.random((user_count, LOG_DAYS)) < rates[:, None])
    categories = np.where(generator.random(len(user_indices)) < coffee_fractions[user_indices], "coffee", "tea")
    log = pd.DataFrame(
        {
            "user": user_indices.astype(str),
            "date": START + pd.to_timedelta(days, "D"),
            "amount": prices[user_indices],
            "category": categories,
            "item": categories + (days % 5).astype(str),
        }
    )
    parameters = pd.DataFrame({"rate": rates, "price": prices, "coffee_fraction": coffee_fractions})
    return log, parameters.set_axis(parameters.index.astype(str))


def simulate_log(user_count=800, seed=0, identical_rates=False):
    log, _ = simulate_customers(user_count, seed, identical_rates)
    return log


def build_predictions(log, horizon=HORIZON_DAYS, **options):
    return build_workspace(log, horizon=horizon, timezone="UTC", **options)


def build_examples(workspace, target=PURCHASE_EVENTS, horizon_days=HORIZON_DAYS):
    windows = TrainingWindows(create_label_evaluator(workspace._get_profiles()))
    return windows.build_examples({"event_count": ScalarAggregate("count", target)}, target, horizon_days)


def compute_true_churn_risk(users):
    return (1 - users.rate) ** HORIZON_DAYS


def rank_for_win_back(users):
    """Return `users` in the order of the win-back list, with the columns `overdue` and `recoverable_value`."""
    first_purchase_age = users.days_since_purchase + users.purchase_interval * (users.orders - 1)
    is_established = (users.orders >= 3) & (first_purchase_age.round() > HORIZON_DAYS)
    is_late = (users.days_since_purchase > 1.5 * users.purchase_interval) & (
        users.days_since_purchase >= HORIZON_DAYS / 3
    )
    doubled_odds = 2 * (1 - users.churn_risk) / users.churn_risk
    probability_gain = doubled_odds / (1 + doubled_odds) - (1 - users.churn_risk)
    users = users.assign(
        overdue=is_established & is_late, recoverable_value=probability_gain * users.value_at_risk / users.churn_risk
    )
    return users.sort_values(["overdue", "recoverable_value"], ascending=False, kind="stable")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    log, parameters = simulate_customers()
    workspace = build_predictions(log, parent_directory=tmp_path_factory.mktemp("predictions"))
    return SimulatedShop(workspace, log, get_label_frame(workspace).join(parameters))


def test_predictions_approximate_true_probabilities_and_amounts(shop):
    users = shop.users
    true_risk = compute_true_churn_risk(users)
    true_spend = users.rate * HORIZON_DAYS * users.price
    assert users[PREDICTED_LABELS].notna().all().all()
    assert (users.orders == 1).any()
    assert users.churn_risk.mean() == pytest.approx(true_risk.mean(), abs=0.04)
    assert (users.churn_risk - true_risk).abs().mean() < 0.11
    assert users.expected_orders.sum() == pytest.approx(HORIZON_DAYS * users.rate.sum(), rel=0.1)
    assert users.expected_spend.sum() == pytest.approx(true_spend.sum(), rel=0.1)
    assert users.expected_spend.corr(true_spend) > 0.95


def test_predicted_labels_are_mutually_consistent(shop):
    users = shop.users
    spend_given_purchase = users.expected_spend / users.purchase_propensity
    assert np.allclose(users.churn_risk + users.purchase_propensity, 1, atol=2e-4)
    assert np.allclose(users.value_at_risk, users.churn_risk * spend_given_purchase, rtol=0.02, atol=0.05)
    assert (users.expected_orders >= users.purchase_propensity - 0.006).all()


def test_backtest_report_has_baselines_and_actual_outcomes(shop):
    log = shop.log
    report = next(report for report in shop.workspace.cards() if report.label == "churn_risk")
    baselines = {"logistic RFM", "recency alone", "BG/NBD", "base rate"}
    assert {result.model for result in report.results} == {report.model, *baselines}
    for result in (result for result in report.results if result.model == "recency alone"):
        cutoff = pd.Timestamp(result.cutoff)
        last_purchases = log[log.date < cutoff].groupby("user").date.max()
        window = log[log.date.between(cutoff, cutoff + pd.Timedelta(days=HORIZON_DAYS - 1))]
        has_churned = ~last_purchases.index.isin(window.user)
        assert cutoff + pd.Timedelta(days=HORIZON_DAYS) <= log.date.max() + pd.Timedelta(days=1)
        assert result.user_count == len(last_purchases)
        assert result.actual == round(has_churned.mean(), 4)
        assert result.auc == pytest.approx(roc_auc_score(has_churned, (cutoff - last_purchases).dt.days), abs=1e-4)


def test_reasons_state_the_users_actual_values(shop):
    order_reason_count = 0
    for user in shop.users.itertuples():
        for reason in user.churn_reasons:
            if reason.endswith(("order in total", "orders in total")):
                assert reason.startswith(f"{user.orders} order")
                order_reason_count += 1
            if reason.startswith("last purchase"):
                assert reason.startswith(f"last purchase {user.days_since_purchase} day")
    assert order_reason_count
    evidence = shop.workspace.profile("7")["evidence"]
    assert all("main reasons: " in evidence[name] for name in PURCHASE_FORECAST_LABELS)


def test_audience_rules_can_use_predicted_labels(shop):
    expected_count = len(shop.users.query("churn_risk > 0.5 and value_at_risk >= 10"))
    assert len(shop.workspace.audience("churn_risk > 50% and value_at_risk >= 10")) == expected_count > 0


def test_ad_hoc_prediction_is_accurate_and_equals_declared_label(shop):
    prediction = shop.workspace.predict(category="Coffee", horizon=14)
    probabilities = prediction.users.to_pandas().set_index("user").chance
    true_probabilities = 1 - (1 - shop.users.rate * shop.users.coffee_fraction) ** 14
    assert probabilities.is_monotonic_decreasing
    assert (probabilities - true_probabilities).abs().mean() < 0.07
    workspace = build_predictions(shop.log)
    workspace.declare("buys_coffee", predict="purchase", category="coffee", days=14)
    workspace.build()
    assert get_label_frame(workspace).buys_coffee.equals(probabilities.sort_index().rename("buys_coffee"))


def test_win_back_command_exports_overdue_regulars_first_with_reasons_and_offers(shop, run_cli):
    users = shop.users
    options = ["-w", shop.workspace.path, "-n", 30, "--audience", "orders > 1", "-o", "list.xlsx"]
    assert run_cli("retention", "win-back", *options).exit_code == 0
    exported = pd.read_excel("list.xlsx", dtype={"user": str})
    assert exported.user.tolist() == rank_for_win_back(users.query("orders > 1")).index[:30].tolist()
    first_row = exported.iloc[0]
    assert first_row.reasons == "; ".join(users.churn_reasons[first_row.user])
    assert first_row.offer == "|".join(shop.workspace.recommend([first_row.user], 3)["item"].to_pylist())


def test_win_back_lists_overdue_regulars_then_other_users_at_risk(shop):
    users = rank_for_win_back(shop.users)
    is_at_risk = users.churn_risk >= min(0.5, users.churn_risk.mean())
    expected = users[users.overdue | (is_at_risk & (users.days_since_purchase >= HORIZON_DAYS / 3))]
    listed = shop.workspace.win_back(offers=0).to_pandas()
    assert (expected.overdue & ~is_at_risk).any()
    assert listed.user.tolist() == expected.index.tolist()
    assert listed.overdue.tolist() == expected.overdue.tolist()
    assert listed.recoverable_value.tolist() == pytest.approx(expected.recoverable_value.tolist(), abs=0.006)


@pytest.mark.parametrize("rule", ["orders >= 4 and days_since_purchase > 14", "days_since_purchase < 3", "orders > 0"])
def test_win_back_lists_a_given_audience_whole(shop, rule):
    assert set(shop.workspace.win_back(rule, offers=0)["user"].to_pylist()) == set(shop.users.query(rule).index)


def test_backtest_report_has_calibration_by_order_count_and_recency(shop, run_cli):
    reports = {report.label: report for report in shop.workspace.cards()}
    report = reports["churn_risk"]
    examples = []
    for cutoff in {pd.Timestamp(result.cutoff) for result in report.results}:
        history = shop.log[shop.log.date < cutoff].groupby("user").date.agg(["size", "max"])
        window = shop.log[shop.log.date.between(cutoff, cutoff + pd.Timedelta(days=HORIZON_DAYS - 1))]
        examples.append(history.assign(days=(cutoff - history["max"]).dt.days, churn=~history.index.isin(window.user)))
    examples = pd.concat(examples)
    assert sum(group.example_count for group in report.calibration) == len(examples)
    for group in report.calibration:
        has_count = examples["size"].between(group.min_count, group.max_count or np.inf)
        members = examples[has_count & examples.days.between(group.min_days, group.max_days or np.inf)]
        assert (group.example_count, group.actual) == (len(members), round(members.churn.mean(), 4))
    model_results = [result for result in report.results if result.model == report.model]
    predicted_total = sum(result.predicted * result.user_count for result in model_results)
    assert sum(group.predicted * group.example_count for group in report.calibration) == pytest.approx(
        predicted_total, abs=0.5
    )

    # The customers follow BG/NBD without dropout, so its totals are right.
    for label_name, baseline in (("expected_orders", "BG/NBD"), ("expected_spend", "BG/NBD + Gamma-Gamma")):
        result = next(result for result in reports[label_name].results if result.model == baseline)
        assert result.predicted == pytest.approx(result.actual, rel=0.1)
    output = run_cli("predict", "-w", shop.workspace.path).stdout
    assert "Calibration of churn_risk" in output
    assert "57+" in output


def test_regular_who_lapsed_before_every_training_cutoff_has_high_churn_risk():
    """Users may drop out after any order. No training example is silent for as long as the user "lapsed"."""
    generator = np.random.default_rng(0)
    user_count = 900
    is_order = generator.random((user_count, 200)) < generator.gamma(1, 0.03, user_count)[:, None]
    is_order &= is_order.cumsum(axis=1) <= 1 + generator.geometric(0.06, user_count)[:, None]
    user_indices, days = np.nonzero(is_order)
    log = pd.DataFrame({"user": [*user_indices.astype(str), *["lapsed"] * 12], "day": [*days, *range(12)]})
    log = pd.DataFrame({"user": log.user, "date": START + pd.to_timedelta(log.day, "D"), "amount": 10.0})
    user = get_label_frame(build_predictions(log, horizon=60)).loc["lapsed"]
    assert user.churn_risk > 0.85
    assert user.expected_orders < 0.5
    assert user.expected_spend < 5
    assert user.churn_reasons[0] == "last purchase 189 days ago"


def test_predict_command_shows_reports_and_explains_missing_inputs(shop, run_cli):
    def run_predict(*arguments):
        return run_cli("predict", *arguments, "-w", shop.workspace.path)

    assert [report["label"] for report in run_predict("--json").json["cards"]] == [
        "churn_risk",
        *PURCHASE_FORECAST_LABELS,
    ]
    assert "own frequency" in run_predict("--category", "tea").stdout
    assert "needs cart events" in run_predict("cart").stderr
    assert 'the nearest is "coffee"' in run_predict("--category", "cofee").stderr


def test_churn_risk_uses_activity_in_log_without_purchases():
    log, parameters = simulate_customers()
    workspace = build_predictions(log.drop(columns="amount"))
    users = get_label_frame(workspace).join(parameters)
    first_listed = workspace.win_back(n=1, offers=0).to_pylist()[0]
    assert first_listed["overdue"]
    assert users.active_days[first_listed["user"]] >= 3
    assert (users.churn_risk - compute_true_churn_risk(users)).abs().mean() < 0.11
    assert users[[*PURCHASE_FORECAST_LABELS, "value_at_risk"]].isna().all().all()


def test_user_without_purchases_has_propensity_but_no_churn_risk():
    users = get_label_frame(build_predictions(limner.datasets.synthetic_shop(30_000)))
    prospects = users[(users.orders == 0) & (users.events > 0)]
    assert prospects.purchase_propensity.notna().all()
    assert prospects.churn_risk.isna().all()
    assert users[users.orders > 0].churn_risk.notna().all()


@pytest.mark.parametrize(
    ("create_log", "expected_cause"),
    [
        (lambda: simulate_log(identical_rates=True), "no model beat the base rate"),
        (lambda: simulate_log(user_count=12), f"{MIN_EXAMPLES} past examples"),
        (lambda: simulate_log().query("date < '2024-02-20'"), f"{WARMUP_DAYS + 2 * HORIZON_DAYS} days of history"),
    ],
)
def test_predictions_are_unavailable_without_signal_or_history(create_log, expected_cause):
    workspace = build_predictions(create_log())
    assert get_label_frame(workspace)[PREDICTED_LABELS].isna().all().all()
    assert all(expected_cause in workspace.manifest.unavailable_labels[name] for name in PREDICTED_LABELS)
    with pytest.raises(limner.LimnerError, match=expected_cause):
        workspace.win_back()


def test_backtest_windows_end_with_the_log_not_the_as_of_date():
    workspace = build_predictions(simulate_log(), as_of=(START + pd.Timedelta(days=LOG_DAYS + 10)).date())
    last_cutoff = max(report.results[-1].cutoff for report in workspace.cards())
    assert last_cutoff == (START + pd.Timedelta(days=LOG_DAYS - HORIZON_DAYS)).date()


def test_predictions_are_unavailable_long_after_the_log_ends():
    manifest = build_predictions(simulate_log(), as_of="2025-06-01").manifest
    assert "it ends on 2024-08-27" in manifest.unavailable_labels["churn_risk"]
    assert "all users appear inactive" in manifest.notes[0]


def test_data_gap_is_reported_and_not_counted_as_churn():
    log, parameters = simulate_customers()
    workspace = build_predictions(log[log.date.dt.month != 5])
    users = get_label_frame(workspace).join(parameters)
    assert "no events from 2024-05-01 to 2024-05-31" in workspace.manifest.notes[0]
    assert users.churn_risk.mean() == pytest.approx(compute_true_churn_risk(users).mean(), abs=0.05)
    cohorts = workspace.retention().cohorts("month").to_pandas()
    assert cohorts.share[:8].isna().tolist() == [month in (5, 8) for month in range(1, 9)]


def test_outlier_customer_barely_affects_other_predictions(shop):
    dates = START + pd.to_timedelta(np.arange(0, LOG_DAYS, 3), "D")
    amounts = 100.0 * np.arange(1, len(dates) + 1) ** 2
    outlier_log = pd.DataFrame({"user": "outlier", "date": dates, "amount": amounts, "item": "tea0"})
    other_users = get_label_frame(build_predictions(pd.concat([shop.log, outlier_log]))).drop("outlier")
    assert other_users.value_at_risk.sum() == pytest.approx(shop.users.value_at_risk.sum(), rel=0.1)


@settings(max_examples=3)
@given(st.integers(0, 99), st.dates(date(2024, 6, 1), date(2024, 8, 1)))
def test_events_after_as_of_time_affect_no_prediction(seed, as_of):
    full_log = simulate_log(400, seed)
    past_log = full_log[full_log.date.dt.date < as_of]
    other_log = simulate_log(500, seed + 1)
    altered_future = other_log[other_log.date.dt.date >= as_of].assign(amount=999.0, category="new")
    expected = build_predictions(past_log, as_of=as_of, horizon=0)
    assert expected.labels()["churn_risk"].null_count == 0
    for log in (full_log, pd.concat([past_log, altered_future])):
        actual = build_predictions(log, as_of=as_of, horizon=0)
        assert actual.labels() == expected.labels()
        assert actual.cards() == expected.cards()
        assert actual.items() == expected.items()


@settings(max_examples=6)
@given(st.integers(1, 30), st.sampled_from(["UTC", "Asia/Shanghai", "Europe/London"]))
def test_outcome_window_includes_cutoff_and_excludes_its_end(horizon_days, timezone):
    log_end = pd.Timestamp("2024-04-20", tz=timezone)
    cutoff = pd.Timestamp(log_end.date() - timedelta(horizon_days + 7), tz=timezone)
    window_end = pd.Timestamp(cutoff.date() + timedelta(horizon_days), tz=timezone)
    first_time = pd.Timestamp(cutoff.date() - timedelta(45), tz=timezone)
    second = pd.Timedelta(seconds=1)
    last_times = [cutoff - second, cutoff, window_end - second, window_end, log_end - second]
    log = pd.DataFrame({"user": [*"abcde"] * 2, "time": [first_time] * 5 + last_times, "amount": 1.0})
    workspace = build_workspace(log, horizon=horizon_days, timezone=timezone)
    examples = build_examples(workspace, horizon_days=horizon_days)
    cutoff_examples = examples.filter_rows(examples.cutoffs == np.datetime64(cutoff.date()))
    assert cutoff_examples.outcomes["event_count"].tolist() == [0, 1, 1, 0, 0]
    assert cutoff_examples.features["events"].tolist() == [2, 1, 1, 1, 1]


def test_predictions_are_independent_of_threads_partitions_and_row_order(shop, monkeypatch):
    monkeypatch.setenv("LIMNER_THREADS", "3")
    set_partition_size(monkeypatch, 3000)
    assert build_predictions(shop.log.sample(frac=1, random_state=0)).labels() == shop.workspace.labels()


def test_tree_contributions_sum_to_score_up_to_a_constant():
    generator = np.random.default_rng(0)
    features = {name: generator.random(2000) for name in ("orders", "spend", "tenure_days")}
    targets = (generator.random(2000) < features["orders"]).astype(float)
    learner = TreeLearner.fit(features, targets, np.ones(2000), is_amount=False)
    contributions = learner.compute_contributions(features)
    assert np.ptp(learner.compute_scores(features) - sum(contributions.values())) < 1e-3
    assert contributions["orders"].std() > 5 * contributions["spend"].std()


def test_tree_scores_match_lightgbm_including_missing_values(monkeypatch):
    boosters = []
    original_train = lightgbm.train

    def train_and_record(*arguments):
        boosters.append(original_train(*arguments))
        return boosters[-1]

    monkeypatch.setattr(lightgbm, "train", train_and_record)
    generator = np.random.default_rng(0)
    matrix = generator.normal(size=(2000, 3))
    targets = (matrix.sum(axis=1) > generator.normal(size=2000)).astype(float)
    matrix[:300, 0] = np.nan
    features = dict(zip(("orders", "spend", "tenure_days"), matrix.T, strict=True))  # These are views of `matrix`.
    learner = TreeLearner.fit(features, targets, np.ones(2000), is_amount=False)
    matrix[generator.random(matrix.shape) < 0.2] = np.nan
    assert learner.compute_scores(features) == pytest.approx(boosters[0].predict(matrix, raw_score=True), abs=1e-12)


def test_sampled_examples_equal_unsampled_examples_when_all_users_fit(shop, monkeypatch):
    expected = build_examples(shop.workspace)
    monkeypatch.setattr(f"{TRAINING_WINDOWS_MODULE}.MAX_USERS_WITHOUT_SAMPLING", 100)
    actual = build_examples(shop.workspace)
    pd.testing.assert_frame_equal(pd.DataFrame(actual.features), pd.DataFrame(expected.features))
    pd.testing.assert_frame_equal(pd.DataFrame(actual.outcomes), pd.DataFrame(expected.outcomes))
    pd.testing.assert_frame_equal(pd.DataFrame(actual.previous_outcomes), pd.DataFrame(expected.previous_outcomes))


def test_sample_is_stratified_by_target_history_before_each_cutoff(shop, monkeypatch):
    stratum_size = 400
    monkeypatch.setattr(f"{TRAINING_WINDOWS_MODULE}.MAX_USERS_WITHOUT_SAMPLING", 100)
    monkeypatch.setattr(f"{TRAINING_WINDOWS_MODULE}.MAX_USERS_PER_STRATUM", stratum_size)
    examples = build_examples(shop.workspace, EventFilter(("purchase",), column="item", terms=("coffee0",)))
    for cutoff in np.unique(examples.cutoffs):
        history = shop.log[shop.log.date < cutoff]
        target_user_count = history.user[history.item == "coffee0"].nunique()
        has_target = examples.features["target_days"][examples.cutoffs == cutoff] > 0
        assert has_target.sum() == min(target_user_count, stratum_size)
        assert (~has_target).sum() == min(history.user.nunique() - target_user_count, stratum_size)


def test_sampled_build_is_independent_of_partition_and_block_sizes(shop, monkeypatch):
    monkeypatch.setattr(f"{TRAINING_WINDOWS_MODULE}.MAX_USERS_WITHOUT_SAMPLING", 100)
    monkeypatch.setattr("limner.labels.predicted.sampling.MAX_SAMPLED_EVENTS", 6000)
    monkeypatch.setattr("limner.labels.predicted.reasons.MAX_USERS_FOR_MEAN", 300)
    expected = build_predictions(shop.log)
    assert expected.labels()["churn_risk"].null_count == 0
    assert expected.labels() != shop.workspace.labels()

    set_partition_size(monkeypatch, 1000)
    monkeypatch.setattr("limner.pipeline.stages.items._MAX_UNAGGREGATED_ROWS", 0)
    for module in ("labels.predicted.scoring", "data.timelines.term_matrix", "labels.mined.relations"):
        monkeypatch.setattr(f"limner.{module}.USERS_PER_BLOCK", 300)
    actual = build_predictions(shop.log)
    assert actual.labels() == expected.labels()
    for table_name in ("items", "topics", "relations"):
        assert actual._get_profiles().get_table(table_name) == expected._get_profiles().get_table(table_name)


def test_labels_are_unchanged_when_aggregates_spill_to_disk(shop, monkeypatch, tmp_path):
    names = [name for name, label in BUILTIN_LABELS.items() if label.tier != "predicted" and label.dimension != "who"]

    def compute_labels():
        evaluator = create_label_evaluator(shop.workspace._get_profiles())
        return [evaluator.get_array(name) for name in names]

    expected = compute_labels()
    monkeypatch.setattr("limner.common.engines.spill_buffer._MAX_IN_MEMORY_BYTES", 0)
    with engines.use_engine(engines.Engine(tmp_path)):
        assert compute_labels() == expected
