"""`limner.estimate`: off-policy estimates, their diagnostics, and the reading of logs and policies."""

import csv
import gzip
import re
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import binomtest

from limner.common.i18n import Interface, Renderer
from limner.common.i18n.serialization import decode_document, encode_document
from limner.errors import LimnerError
from limner.experiments.off_policy.estimators import PolicyDistribution, predict_click_rates
from limner.experiments.off_policy.evaluation import OffPolicyResult, estimate
from limner.serving.service import RecommendationService
from tests.support.simulated_impressions import SCENARIOS, ImpressionScenario, get_estimates, simulate_impressions
from tests.support.storefront import append_configuration, get_item_ids, make_click

HEADER = "item,position,propensity,click\n"
ROWS = "a,1,0.5,1\nb,1,0.25,0\nc,2,0.25,1\na,2,0.5,0\n"
LOG = HEADER + ROWS


def get_intervals(result):
    """Return a matrix with one row per estimator, and the columns rate, low and high."""
    return np.array([(value.rate, value.low, value.high) for value in get_estimates(result).values()])


def simulate_log(row_count):
    return simulate_impressions(ImpressionScenario(row_count)).log


def test_estimates_standard_error_and_effective_size_follow_their_formulas():
    row_count = 600
    user_count = 40
    log, policy, _ = simulate_impressions(
        ImpressionScenario(row_count, click_rate=0.1, by_segment=True, user_count=user_count)
    )
    probabilities = {(row["segment"], row["item"]): row["probability"] for row in policy.to_pylist()}
    rows = log.to_pylist()
    weights = [probabilities[row["segment"], row["item"]] / row["propensity"] for row in rows]
    total_weight = sum(weights)
    clicked_weight = sum(weight for weight, row in zip(weights, rows, strict=True) if row["click"])
    residuals_by_user = defaultdict(float)
    for weight, row in zip(weights, rows, strict=True):
        residuals_by_user[row["user"]] += weight * (row["click"] - clicked_weight / total_weight)
    sum_of_squares = sum(residual**2 for residual in residuals_by_user.values())

    result = estimate(log, policy)
    assert result.ipw.rate == pytest.approx(clicked_weight / row_count)
    assert result.self_normalized.rate == pytest.approx(clicked_weight / total_weight)
    expected_error = (sum_of_squares * user_count / (user_count - 1)) ** 0.5 / total_weight
    assert result.self_normalized.standard_error == pytest.approx(expected_error)
    assert result.effective_sample_size == pytest.approx(total_weight**2 / sum(weight**2 for weight in weights))
    assert result.mean_weight == pytest.approx(total_weight / row_count)
    assert result.clustered_by == "user"
    reversed_log = log.take(np.arange(row_count)[::-1])
    assert get_intervals(estimate(reversed_log, policy)) == pytest.approx(get_intervals(result))


def test_predicted_policy_rate_is_the_expectation_over_items_and_ignores_the_rows_own_click():
    rng = np.random.default_rng(0)
    probabilities = np.array([[0.2, 0.8], [0.6, 0.4]])  # Keys by items.
    keys, items, positions = rng.integers(2, size=(3, 400))
    clicks = (rng.random(400) < 0.1 + 0.3 * items + 0.2 * keys).astype(float)

    def predict_first_row(item, click):
        items[0] = item
        clicks[0] = click
        entry_keys, entry_items = np.indices(probabilities.shape).reshape(2, -1)
        policy = PolicyDistribution(entry_keys, entry_items, probabilities.ravel(), keys, items, 2 * keys + items)
        item_rates, policy_rates = predict_click_rates(clicks, policy, positions, np.arange(400))
        return item_rates[0], policy_rates[0]

    poor_item_rate, first_policy_rate = predict_first_row(item=0, click=0)
    good_item_rate, second_policy_rate = predict_first_row(item=1, click=1)
    assert first_policy_rate == second_policy_rate
    assert first_policy_rate == pytest.approx(probabilities[keys[0]] @ [poor_item_rate, good_item_rate])
    assert good_item_rate - poor_item_rate == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize("name", ["target by segment", "200 heterogeneous users", "rare clicks, heavy weights"])
def test_estimates_are_unbiased_and_intervals_cover_the_true_rate(name):
    run_count = 60
    intervals = []
    for seed in range(run_count):
        log, policy, true_rate = simulate_impressions(SCENARIOS[name], seed)
        intervals.append(get_intervals(estimate(log, policy)))
    rates, lows, highs = np.moveaxis(intervals, -1, 0)  # Each is runs by estimators.
    assert (abs(rates.mean(axis=0) - true_rate) < 3 * rates.std(axis=0) / run_count**0.5).all()
    assert (((lows <= true_rate) & (true_rate <= highs)).mean(axis=0) >= 0.9).all()
    assert (np.median(highs - lows, axis=0) < 6 * rates.std(axis=0)).all()


def test_worse_policy_is_reported_as_lower_than_the_logged_rate():
    log, policy, true_rate = simulate_impressions(ImpressionScenario(50_000, by_segment=True))
    result = estimate(log, policy)
    assert get_intervals(result)[:, 0] == pytest.approx(true_rate, rel=0.06)
    assert result.can_tell
    assert "lower than the logged" in result.conclusion


def test_open_bandit_thompson_log_covers_the_random_policys_observed_rate(data_directory):
    thompson_path = data_directory / "open-bandit/bts.csv.gz"
    row_count = 10_000
    item_count = 80
    observed_clicks = 38
    observed_rate = observed_clicks / row_count
    with gzip.open(thompson_path, "rt") as file:
        terms = [int(row["click"]) / item_count / float(row["propensity_score"]) for row in csv.DictReader(file)]
    thompson_result = estimate(thompson_path, "random")
    assert thompson_result.ipw.rate == pytest.approx(sum(terms) / row_count)
    assert all(low < observed_rate < high for _, low, high in get_intervals(thompson_result))
    logged = estimate(data_directory / "open-bandit/random.csv.gz", "random").logged
    wilson_interval = binomtest(observed_clicks, row_count).proportion_ci(method="wilson")
    assert (logged.rate, logged.low, logged.high) == pytest.approx((observed_rate, *wilson_interval), rel=1e-3)


def test_policy_column_gives_weights_but_no_doubly_robust_estimate():
    log = simulate_log(1000)
    result = estimate(log.append_column("New Policy", pa.array([1 / 20] * 1000)), "new_policy")
    assert result.ipw == estimate(log).ipw
    assert result.doubly_robust is None
    assert "no doubly robust" in result.notes[0]
    assert estimate(log, "propensity").ipw == result.logged


def test_recommendation_export_is_a_policy_whose_title_and_score_are_not_keys(write_file):
    log = write_file(
        "user,item,title,score,position,propensity,click\n"
        "u,a,A,1,1,.5,1\nu,b,B,2,1,.5,1\nv,b,B,2,1,.25,1\nw,a,A,1,1,.5,0\n"
    )
    policy = write_file("user,rank,item,title,score\nu,1,a,A,.9\nu,2,b,B,.8\nv,1,b,B,.7\n", "lists.csv")
    result = estimate(log, policy)
    assert (result.row_count, result.ipw.rate) == (3, (2 + 0 + 4) / 3)
    assert "the 3 of 4 slots that the policy covers" in result.conclusion
    assert estimate(log, write_file("user,item\nu,a\nu,b\n", "sets.csv")).ipw.rate == 1


@pytest.mark.parametrize(("probabilities", "expected_weight"), [((0.8, 0.2, 1), 1.6), ((0.3, 0.2, 0.5), 0.6)])
def test_item_attribute_is_a_key_only_if_probabilities_require_it(write_file, probabilities, expected_weight):
    log = write_file("item,country,propensity,click\na,uk,.5,1\nb,uk,.5,0\nc,cn,1,0\n")
    policy = pa.table({"item": list("abc"), "Country": ["UK", "UK", "CN"], "probability": probabilities})
    assert estimate(log, policy).ipw.rate == pytest.approx(expected_weight / 3)


def test_placeholder_users_are_clustered_by_request():
    log = simulate_log(900).append_column("request_id", pa.array(np.arange(900) // 3))
    result = estimate(log)
    assert result.clustered_by == "request"
    assert estimate(log.append_column("user", pa.array(["guest"] * 900))) == result


@pytest.mark.parametrize(
    ("log_overrides", "policy_columns", "expected_message"),
    [
        ({}, {"item": ["0", "new"]}, "50% of its choices are items that the log never showed"),
        ({"propensity": np.ones(2000)}, None, "mean weight is 0.05"),
        ({"propensity": np.full(2000, 0.01)}, None, "mean weight is 5 "),
        ({}, {"item": [0]}, "effective sample size is"),
        ({"user": np.arange(2000) % 5}, None, "effective number of users is 4"),
        ({"click": np.ones(2000)}, None, "every row counts as clicked"),
        ({"click": np.zeros(2000)}, None, "no row counts as clicked"),
        ({}, {"item": ["new"]}, "effective sample size is 0"),
    ],
)
def test_failed_diagnostic_is_named_in_the_conclusion(log_overrides, policy_columns, expected_message):
    log = pa.table(simulate_log(2000).to_pydict() | log_overrides)
    result = estimate(log, pa.table(policy_columns) if policy_columns else "uniform")
    assert not result.can_tell
    assert result.conclusion.startswith("The log cannot support an estimate")
    assert expected_message in result.conclusion
    assert decode_document(encode_document(result), OffPolicyResult) == result  # JSON could not hold a NaN.


@pytest.mark.parametrize(
    "text",
    [
        "商品ID;坑位;倾向分;是否点击\r\na;1;0,5;是\r\nb;1;0,25;否\r\n\r\nc;2;0,25;是\r\na;2;0,5;否\r\n",
        "Shown in May\n\nItem ID,Slot,pscore,Clicked\n a ,1.0,5e-1,TRUE\nb,1,.25,False\nc,2,.25,1.0\na,2,.5,\n",
        "item,position,propensity,action\na,1,.5,purchase\nb,1,.25,\nc,2,.25,click\na,2,.5,dislike\n",
    ],
)
def test_logs_in_various_dialects_give_the_same_estimates(text, write_file):
    result = estimate(write_file(text, "messy.csv", "utf-8-sig"))
    np.testing.assert_array_equal(get_intervals(result), get_intervals(estimate(write_file(LOG))))


def test_row_with_invalid_propensity_is_excluded_and_reported(write_file):
    result = estimate(write_file(HEADER + ROWS * 10 + "a,1,0,1\n"))
    assert result.row_count == 40
    assert result.notes[0] == "Rows excluded because they could not be read: 1."


@pytest.mark.parametrize(
    ("log", "policy", "expected_message"),
    [
        (LOG.replace("0.25", "25"), "uniform", 'line 3: the propensity "25" is not in (0, 1]'),
        (LOG + "a,1,0.5,3\n", "uniform", 'line 6: the column "click" contains "3"'),
        (LOG.replace("click", "y"), "uniform", "--column click=NAME"),
        (LOG.replace("propensity", "x"), "uniform", "--column propensity=NAME"),
        ("item,propensity,click,explored\na,1,0,false\n", "uniform", "no slot was explored"),
        (LOG, "unifrom", 'Did you mean "uniform"'),
        (LOG, "position", "is not in [0, 1]"),
        (LOG, "item,position,prob\na,1,1\na,2,.5\nb,2,.3\n", 'for position "2" sum to 0.8'),
        (LOG, "item,prob\na,1.5\nb,-.5\n", "from 0 to 1"),
        (LOG, "item,country\na,uk\na,cn\n", "listed twice"),
        (LOG, "item,user\na,u\n", 'depends on "user"'),
        (LOG, "item,position\na,0\nb,1\n", "counts positions from 0"),
        (LOG, "item,position\na,7\n", "matches no impression"),
        (LOG, "thing,prob\na,1\n", "--column policy.item=NAME"),
    ],
)
def test_invalid_log_or_policy_is_rejected_with_the_cause(log, policy, expected_message, write_file):
    with pytest.raises(LimnerError) as error_info:
        estimate(write_file(log), write_file(policy, "policy.csv") if "\n" in policy else policy)
    assert expected_message in Renderer(interface=Interface.CLI).render(error_info.value.description)


def test_command_accepts_column_options_for_both_files(run_cli, write_file):
    log_file = write_file(LOG.replace("click", "y"))
    policy_file = write_file("thing,pi\na,0.5\nc,0.5\n", "policy.csv")
    column_options = ["--column=click=y", "--column=policy.item=thing", "--column=policy.probability=pi"]
    output = run_cli("experiment", "estimate", log_file, "--policy", policy_file, *column_options).stdout
    assert output.startswith("The log cannot support an estimate")
    assert re.search(r"^inverse propensity\D+75\.00%", output, re.MULTILINE)


def test_workspace_impressions_and_their_exports_give_the_same_estimate(shop, run_cli):
    assert "No recommendations have been served" in run_cli("experiment", "estimate", "-w", "shop").stderr
    append_configuration(shop, '[scenes.own]\nexplore = 0.2\npolicy = "epsilon"\nepsilon = 1')
    service = RecommendationService(shop._directory, shop._get_profiles, seed=0)
    service.recommend("p0", shown=service.log)
    for request_index in range(30):
        user = f"p{request_index % 9}"
        page = service.recommend(user, 5, scene="own", shown=service.log)
        if request_index % 5 == 0:
            service.record([make_click(user, item, request_id=page["request_id"]) for item in get_item_ids(page)[3:]])

    document = run_cli("experiment", "estimate", "-w", "shop", "--scene", "own", "--json").json
    assert (document["rows"], document["clicks"], document["clustered_by"]) == (30, 6, "user")
    assert "30 of 150" in document["notes"][0]
    for file_name in ("impressions.csv", "impressions.xlsx", "impressions.parquet"):
        run_cli("impressions", "-w", "shop", "-o", file_name)
        result = estimate(file_name, scene="own")
        for name, value in get_estimates(result).items():
            expected = [document[name][key] for key in ("rate", "low", "high")]
            assert [value.rate, value.low, value.high] == pytest.approx(expected)
        assert (result.conclusion, result.notes) == (document["conclusion"], document["notes"])

    run_cli("recommend", "--all", "-w", "shop", "-o", "lists.csv")
    notes = run_cli("experiment", "estimate", "-w", "shop", "--policy", "lists.csv", "--json").json["notes"]
    assert 'The policy depends on "user" and "position".' in notes
    assert 'Did you mean "own"' in run_cli("experiment", "estimate", "impressions.csv", "--scene", "owm").stderr
