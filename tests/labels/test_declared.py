"""Labels declared in `limner.toml`: aggregates, buckets, rules and Python functions."""

import shutil
from datetime import date

import numpy as np
import pandas as pd
import pytest

from limner import LimnerError, Workspace
from tests.support.label_checks import get_label_frame, set_partition_size
from tests.support.sample_shop import AS_OF, generate_events, generate_users, get_member_ids, select_events

THIS_MODULE = "tests.labels.test_declared"
ACTIVITY_ACTIONS = ["view", "click", "cart", "purchase"]


def return_series_by_user(users, events):
    """The largest amount."""
    return events.to_pandas().groupby("user").amount.max()


def return_series_with_unnamed_index(users, events):
    return return_series_by_user(users, events).rename_axis(None)[::-1]


def return_doubled_orders(users, events):
    return users["orders"].to_numpy() * 2


def return_date_mapping(users, events):
    return {"u001": date(2024, 1, 2)}


def return_empty_lists(users, events):
    return [[] for _ in range(len(users))]


def raise_division_error(users, events):
    return 1 / 0


def return_too_few_values(users, events):
    return [1]


def return_table(users, events):
    return events.to_pandas().groupby("user").max(numeric_only=True)


def return_mixed_types(users, events):
    return {"u001": 1, "u002": "two"}


DECLARATIONS = {
    "coffee_views": {"aggregate": "count", "action": "view", "category": "coffee", "days": 30},
    "eco_spend": {"aggregate": "sum", "of": "amount", "tag": "eco", "title_zh": "环保消费"},
    "mean_paid": {"aggregate": "mean", "of": "amount", "action": "purchase"},
    "min_paid": {"aggregate": "min", "of": "amount", "action": "purchase"},
    "max_paid": {"aggregate": "max", "of": "amount", "action": "purchase"},
    "category_count": {"aggregate": "distinct", "of": "category"},
    "days_since_cart": {"aggregate": "days_since", "action": ["cart", "click"]},
    "size": {"buckets": "mean_paid", "edges": [40, 60], "names": ["S", "M", "L"]},
    "loyal": {"rule": "环保消费 > 50 and gender = 'male'"},
    "compound": {"rule": "loyal or size = 'L' or pets has 'dog' or interests has 'eco' and did return in 60 days"},
    "critic": {"rule": "mean_rating < 3"},
    "like_count": {"aggregate": "count", "action": "like"},
    "max_amount": {"python": f"{THIS_MODULE}:return_series_by_user"},
    "max_amount_unnamed": {"python": f"{THIS_MODULE}:return_series_with_unnamed_index"},
    "doubled_orders": {"python": f"{THIS_MODULE}:return_doubled_orders"},
    "special_date": {"python": f"{THIS_MODULE}:return_date_mapping"},
    "empty_lists": {"python": f"{THIS_MODULE}:return_empty_lists"},
}


@pytest.fixture(scope="module")
def workspace(shared_workspace, tmp_path_factory):
    workspace = Workspace(shutil.copytree(shared_workspace.path, tmp_path_factory.mktemp("declared") / "shop"))
    for name, declaration in DECLARATIONS.items():
        workspace.declare(name, **declaration)
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_partition_size(monkeypatch, 1500)
        workspace.build(model="popular")
    return workspace


@pytest.fixture(scope="module")
def labels(workspace):
    return get_label_frame(workspace)


def assert_values_match(actual, expected, fill_value=np.nan):
    expected_for_all_users = expected.reindex(generate_users().user, fill_value=fill_value)
    np.testing.assert_allclose(actual.astype(float), expected_for_all_users, atol=1e-6)


def test_aggregate_labels_match_pandas(labels):
    log = generate_events()

    def group_events(actions, **filters):
        events, _ = select_events(log, actions, **filters)
        return events.groupby("user")

    coffee_views, unknown_user_ids = select_events(log, ["view"], 30, category=["Coffee"])
    view_counts = coffee_views.user.value_counts().reindex(generate_users().user, fill_value=0)
    assert_values_match(labels.coffee_views, view_counts.drop(unknown_user_ids))
    assert_values_match(labels.eco_spend, group_events(["purchase", "return"], tag=["eco"]).amount.sum(), fill_value=0)
    for function in ("mean", "min", "max"):
        assert_values_match(labels[f"{function}_paid"], group_events(["purchase"]).amount.agg(function))
    assert_values_match(labels.category_count, group_events(ACTIVITY_ACTIONS).category.nunique(), fill_value=0)
    last_times = group_events(["cart", "click"]).time.max()
    assert_values_match(labels.days_since_cart, (AS_OF - last_times.dt.normalize()).dt.days)


def test_buckets_include_lower_edge_and_preserve_unknown(labels):
    expected = pd.cut(labels.mean_paid, [-np.inf, 40, 60, np.inf], right=False, labels=["S", "M", "L"])
    assert labels["size"].dropna().to_dict() == expected.dropna().to_dict()


def test_rule_label_preserves_unknown_and_is_usable_in_audiences(workspace, labels):
    expected = (labels.eco_spend > 50) & (labels.gender.astype("string") == "male")
    assert labels.loyal.dropna().to_dict() == expected.dropna().to_dict()
    for rule in ("loyal", "loyal = yes", "not loyal is false"):
        assert get_member_ids(workspace.audience(rule)) == list(labels.index[expected.fillna(False)])
    label_audience = workspace.audience("compound")
    rule_audience = workspace.audience(DECLARATIONS["compound"]["rule"])
    assert get_member_ids(label_audience) == get_member_ids(rule_audience)
    assert label_audience.unknown == rule_audience.unknown


def test_python_label_accepts_values_by_id_or_by_position(workspace, labels):
    for name in ("max_amount", "max_amount_unnamed"):
        assert_values_match(labels[name], generate_events().groupby("user").amount.max())
    assert_values_match(labels.doubled_orders, labels.orders * 2)
    assert labels.special_date.dropna().to_dict() == {"u001": date(2024, 1, 2)}
    entries = {entry.name: entry for entry in workspace.entries()}
    kinds = [entries[name].kind for name in ("max_amount", "doubled_orders", "empty_lists")]
    assert kinds == ["number", "count", "list"]
    assert entries["max_amount"].definition == "The largest amount."


def test_unavailable_declared_label_reports_missing_inputs(workspace):
    assert workspace.manifest.unavailable_labels["critic"] == "ratings"
    assert workspace.manifest.unavailable_labels["like_count"] == "like events"


def test_declare_stores_function_path_and_removes_label(workspace_copy):
    config_path = workspace_copy.path / "limner.toml"
    workspace_copy.declare("top", python=return_series_by_user)
    assert f'{return_series_by_user.__module__}:return_series_by_user"' in config_path.read_text()
    workspace_copy.declare("top")
    assert "top" not in config_path.read_text()


@pytest.mark.parametrize(
    ("name", "declaration", "expected_message"),
    [
        ("Spend", {"rule": "everyone"}, "must be unique"),
        ("x", {"rule": "everyone", "aggregate": "count"}, "exactly one of"),
        ("x", {"rule": "everyone", "days": 3}, '"days" cannot be combined with "rule"'),
        ("x", {"agregate": "count"}, "agregate"),
        ("x", {"aggregate": "sum"}, 'requires "of"'),
        ("x", {"aggregate": "count", "action": "veiw"}, 'Did you mean "view"'),
        ("x", {"aggregate": "count", "tag": "a", "item": "b"}, "only one of"),
        ("x", {"buckets": "spnd", "edges": [1]}, 'Did you mean "spend"'),
        ("x", {"buckets": "spend", "edges": [2, 1]}, "ascending order"),
        ("x", {"buckets": "spend", "edges": [1], "names": ["a"]}, "needs 2 different names"),
        ("x", {"python": "nowhere:f"}, "cannot be imported"),
    ],
)
def test_invalid_declaration_is_rejected_and_not_written(workspace_copy, name, declaration, expected_message):
    config_path = workspace_copy.path / "limner.toml"
    original_config = config_path.read_text()
    with pytest.raises(LimnerError, match=expected_message):
        workspace_copy.declare(name, **declaration)
    assert config_path.read_text() == original_config


@pytest.mark.parametrize(
    ("declaration", "expected_message"),
    [
        ({"rule": "orders > 1 and x"}, 'position 16: there is no label "x"'),
        ({"python": f"{THIS_MODULE}:raise_division_error"}, "failed: ZeroDivisionError"),
        ({"python": f"{THIS_MODULE}:return_too_few_values"}, "returned 1 values for 240 users"),
        ({"python": f"{THIS_MODULE}:return_table"}, "one column"),
        ({"python": f"{THIS_MODULE}:return_mixed_types"}, "must return values of one type"),
    ],
)
def test_failing_label_is_named_and_keeps_previous_snapshot(workspace_copy, declaration, expected_message):
    original_manifest = workspace_copy.manifest
    workspace_copy.declare("x", **declaration)
    with pytest.raises(LimnerError, match=rf"\[labels\.x\].*{expected_message}"):
        workspace_copy.build(model="popular")
    assert workspace_copy.manifest == original_manifest


def test_misspelled_category_makes_label_unknown_instead_of_zero(write_file):
    workspace = Workspace("other")
    workspace.ingest(write_file("user,category,amount\na,美妆,1\nb,食品,2\n"))
    workspace.declare("beauty", aggregate="sum", of="amount", category="美装")
    assert workspace.build().notes[0].endswith('it needs events with the category "美装"; the nearest is "美妆".')
    assert workspace.labels()["beauty"].null_count == 2


def test_rules_accept_original_demographic_column_names_and_spellings(write_file):
    workspace = Workspace("other")
    workspace.ingest(write_file("用户ID,金额,性别,年龄,省份\na,1,女,34,浙江\nb,2,男,25,江苏\n"))
    workspace.build()
    for rule in ("性别 = 女", "gender = 女", "gender = F", "年龄 > 30", "省份 = 浙江", "region = 浙江"):
        assert workspace.audience(rule).list_user_ids() == ["a"], rule
