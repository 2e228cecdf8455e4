"""Audience portraits and comparisons, against pandas and SciPy."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from msgspec.structs import replace
from scipy.stats import chi2_contingency, hypergeom

from limner.analytics.audiences.portrait import select_default_portrait_columns, select_top_traits
from limner.analytics.table_messages import read_translatable_rows
from limner.analytics.user_groups import UserGroups
from limner.common.i18n import Renderer
from tests.support.label_checks import build_workspace
from tests.support.sample_shop import generate_users, get_member_ids

COFFEE_VIEWERS_RULE = "did view of category 'Coffee' 3 times"


def get_known_values(workspace, label):
    return workspace.labels().to_pandas().set_index("user")[label].dropna()


@pytest.mark.parametrize("label", ["plan", "gender", "interests"])
def test_portrait_matches_the_tgi_formula_among_users_with_a_known_value(shared_workspace, label):
    audience = shared_workspace.audience(COFFEE_VIEWERS_RULE)
    population_values = get_known_values(shared_workspace, label)
    member_values = population_values[population_values.index.isin(get_member_ids(audience))]
    population_counts = population_values.explode().value_counts()
    member_counts = member_values.explode().value_counts()

    rows = audience.portrait(label).to_pylist()
    assert {row["value"] for row in rows} == set(population_counts.index)
    for row in rows:
        member_count = member_counts.get(row["value"], 0)
        population_count = population_counts[row["value"]]
        null_distribution = hypergeom(len(population_values), population_count, len(member_values))
        expected_z_score = (member_count - null_distribution.mean()) / null_distribution.std()
        expected_tgi = 100 * (member_count / len(member_values)) / (population_count / len(population_values))
        assert row["people"] == member_count
        assert row["clear"] == (abs(expected_z_score) >= 3)
        assert row["tgi"] == pytest.approx(expected_tgi, abs=0.051)
        assert row["z"] == pytest.approx(expected_z_score, abs=0.0051)


def test_portrait_of_a_numeric_label_has_its_top_and_bottom_quintiles(shared_workspace):
    audience = shared_workspace.audience("orders > 3")
    spend = get_known_values(shared_workspace, "spend")
    low_bound = spend.quantile(0.2, "lower")
    high_bound = spend.quantile(0.8, "higher")
    member_spend = spend[get_member_ids(audience)]
    assert {row["value"]: row["people"] for row in audience.portrait("spend").to_pylist()} == {
        f"{high_bound:.2f} or more": (member_spend >= high_bound).sum(),
        f"{low_bound:.2f} or less": (member_spend <= low_bound).sum(),
    }


def test_top_traits_keep_their_ranges_translatable(shared_workspace):
    traits = select_top_traits(shared_workspace.audience("orders > 3").portrait("spend"))
    chinese_values = [Renderer("zh").render(row["value"]) for row in read_translatable_rows(traits)]
    assert [value.split()[-1] for value in chinese_values] == ["及以上", "及以下"]


def test_default_portrait_finds_the_planted_trait_and_omits_the_labels_of_the_rule(shared_workspace):
    rows = shared_workspace.audience("plan = 'gold'").portrait().to_pylist()
    overrepresented = {(row["label"], row["value"]) for row in rows if row["clear"] and row["tgi"] > 100}
    assert ("category_interests", "Coffee") in overrepresented
    assert {"plan", "email", "phone"}.isdisjoint(row["label"] for row in rows)
    assert {"gender", "pets", "height"}.isdisjoint(label for label, _ in overrepresented)


@pytest.mark.parametrize(("member_count", "expected_values"), [(0, []), (9, []), (10, ["gold"])])
def test_portrait_lists_a_value_only_from_ten_members(shared_workspace, member_count, expected_values):
    gold_users = get_member_ids(shared_workspace.audience("plan = 'gold'"))
    audience = shared_workspace.audience(among=gold_users[:member_count])
    assert audience.portrait("plan")["value"].to_pylist() == expected_values


def test_portrait_of_all_users_has_a_tgi_of_100(shared_workspace):
    assert set(shared_workspace.audience().portrait("all")["tgi"].to_pylist()) == {100}


def test_portrait_keeps_requested_labels_with_identical_counts(shared_workspace):
    portrait = shared_workspace.audience(COFFEE_VIEWERS_RULE).portrait(["兴趣", "category_interests", "Interests"])
    coffee_labels = [row["label"] for row in portrait.to_pylist() if row["value"] == "Coffee"]
    assert sorted(coffee_labels) == ["category_interests", "interests"]


def test_comparison_matches_the_two_proportion_z_test(shared_workspace):
    users = generate_users()
    is_member = users.index % 3 == 0
    is_gold = (users.plan == "gold").to_numpy()
    member_rate = is_gold[is_member].mean()
    baseline_rate = is_gold[~is_member].mean()
    expected_z_score = np.sqrt(chi2_contingency(pd.crosstab(is_member, is_gold), correction=False).statistic)

    audience = shared_workspace.audience(f"user in ({', '.join(users.user[is_member])})")
    row = audience.compared(~audience).to_pandas().query("label == 'plan' and value == 'gold'").iloc[0]
    assert (row.known, row.share, row.overall) == pytest.approx((is_member.sum(), member_rate, baseline_rate))
    assert row.tgi == round(100 * member_rate / baseline_rate, 1)
    assert row.z == round(expected_z_score, 2)
    assert row.clear


def test_comparison_keeps_a_value_that_is_rare_on_one_side_and_states_both_bases():
    users = pd.DataFrame(
        {
            "user": [f"u{index}" for index in range(127)],
            "side": ["a"] * 65 + ["b"] * 62,
            "credit_score": ["high"] * 19 + ["low"] * 46 + ["high"] * 4 + ["low"] * 58,
        }
    )
    workspace = build_workspace(users[["user"]].assign(item="x"), other_sources={"users": users})
    audience = workspace.audience("side = 'a'")
    expected_z_score = np.sqrt(chi2_contingency([[19, 46], [4, 58]], correction=False).statistic)
    for first, second, expected_counts, sign in (
        (audience, ~audience, (19, 65, 4, 62), 1),
        (~audience, audience, (4, 62, 19, 65), -1),
    ):
        (row,) = first.compared(second).to_pandas().query("label == 'credit_score' and value == 'high'").itertuples()
        assert (row.people, row.known, row.overall_people, row.overall_known) == expected_counts
        assert (row.z, row.clear) == (round(sign * expected_z_score, 2), True)


def test_clusters_and_scores_are_not_merged_into_ranges(shared_workspace):
    clusters = pa.array([1, 2, 3, 4, 5, 6, 7] * 3)
    (entry,) = (entry for entry in shared_workspace.entries() if entry.name == "cluster")
    groups = UserGroups.from_label(clusters, entry, np.ones(len(clusters), bool))
    assert [name for name, _ in groups.named_masks] == list("1234567")

    portrait = shared_workspace.audience().portrait("monetary_score").to_pydict()
    expected_counts = get_known_values(shared_workspace, "monetary_score").astype(int).astype(str).value_counts()
    assert dict(zip(portrait["value"], portrait["people"], strict=True)) == expected_counts.to_dict()


def test_default_portrait_omits_the_reasons_for_churn_risk(shared_workspace):
    (entry,) = (entry for entry in shared_workspace.entries() if entry.name == "spend")
    entries = [replace(entry, name=name) for name in ("churn_risk", "churn_reasons")]
    assert select_default_portrait_columns(entries, ["churn_risk", "churn_reasons"]) == ["churn_risk"]
