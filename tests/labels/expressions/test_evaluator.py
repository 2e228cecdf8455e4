"""Compares the evaluation of rules with plain Python and pandas."""

import math
import operator
import random
from collections.abc import Callable
from datetime import date
from functools import partial
from itertools import product
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pytest

from limner import LimnerError
from limner.common.i18n import Renderer
from limner.labels.expressions import event_counts
from limner.labels.expressions.formatting import format_condition
from limner.labels.titles import get_value_title
from tests.support.label_checks import build_workspace, set_partition_size
from tests.support.sample_shop import generate_events, generate_users, get_member_ids, select_events

# In this encoding of Kleene's three-valued logic, "and" is the minimum and "or" is the maximum.
FALSE = 0
UNKNOWN = 0.5
TRUE = 1

COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
NUMERIC_THRESHOLDS = [("spend", 150.0), ("orders", 3), ("orders", 2.5), ("days_since_purchase", 20)]


class ReferenceCondition(NamedTuple):
    label_name: str
    text: str
    predicate: Callable[[object], bool]


def compare_with_threshold(symbol, threshold, value):
    return COMPARISONS[symbol](value, threshold)


CONDITIONS = [
    *(
        ReferenceCondition(name, f"{symbol} {threshold}", partial(compare_with_threshold, symbol, threshold))
        for symbol, (name, threshold) in product(COMPARISONS, NUMERIC_THRESHOLDS)
    ),
    ReferenceCondition("height", "> 160", lambda value: float(value) > 160),
    ReferenceCondition("last_purchase", ">= 2024-04-01", lambda value: value >= date(2024, 4, 1)),
    ReferenceCondition("orders", "in (1, 4)", lambda value: value in (1, 4)),
    ReferenceCondition("order_value", "not between 30 and 60", lambda value: not 30 <= value <= 60),
    ReferenceCondition("gender", "= 'FEMALE'", lambda value: value == "female"),
    ReferenceCondition("gender", "!= 'female'", lambda value: value != "female"),
    ReferenceCondition("pets", "has 'dog'", lambda value: "dog" in value.split("|")),
    ReferenceCondition("pets", "not in ('cat', 'dog')", lambda value: value not in ("cat", "dog")),
    ReferenceCondition("pets", "contains 'OSS'", lambda value: "oss" in value),
    ReferenceCondition("interests", "has 'coffee'", lambda terms: "Coffee" in terms),
    ReferenceCondition("interests", "has all ('母婴', 'eco')", lambda terms: {"母婴", "eco"} <= set(terms)),
    ReferenceCondition(
        "top_categories", "not has ('Garden', 'Coffee')", lambda terms: not {"Garden", "Coffee"} & set(terms)
    ),
    ReferenceCondition("wanted_items", "contains 'i1'", lambda items: any("i1" in item for item in items)),
]

ACTION_CLAUSES = {"view": ["view"], "return": ["return"], "anything": ["view", "click", "cart", "purchase"]}
FILTER_CLAUSES = {
    "": {},
    "of category 'coffee'": {"category": ["Coffee"]},
    "of tag 'SALE'": {"tag": ["sale"]},
    "of item ('i1', 'i25', 'fresh')": {"item": ["i1", "i25"]},
}
COUNT_CLAUSES = {"": (1, math.inf), "3 times": (3, math.inf), "0 times": (0, 0), "between 1 and 2 times": (1, 2)}
WINDOW_CLAUSES = {"": None, "in 1 days": 1, "in 30 days": 30}


def generate_rule(generator, users, depth):
    """Return a random rule, and its truth value for each user."""
    if not depth or generator.random() < 0.2:
        name, text, predicate = generator.choice(CONDITIONS)
        if generator.random() < 0.1:
            return f"{name} is unknown", [user[name] is None for user in users]
        return f"{name} {text}", [UNKNOWN if user[name] is None else predicate(user[name]) for user in users]
    logical_operator = generator.choice(["and", "or", "not"])
    operands = [generate_rule(generator, users, depth - 1) for _ in range(generator.randint(2, 3))]
    rules, truth_lists = zip(*operands, strict=True)
    if logical_operator == "not":
        return f"not ({rules[0]})", [TRUE - truth for truth in truth_lists[0]]
    combined_rule = f" {logical_operator} ".join(rules)
    return f"({combined_rule})", list(map(min if logical_operator == "and" else max, *truth_lists))


def test_random_rules_match_three_valued_logic(shared_workspace):
    generator = random.Random(0)
    users = shared_workspace.labels().to_pylist()
    total_unknown_count = 0
    for _ in range(200):
        rule, truths = generate_rule(generator, users, depth=3)
        audience = shared_workspace.audience(rule)
        for selection, expected_truth in ((audience, TRUE), (~audience, FALSE)):
            expected_ids = [user["user"] for user, truth in zip(users, truths, strict=True) if truth == expected_truth]
            assert get_member_ids(selection) == expected_ids, rule
        assert audience.unknown == truths.count(UNKNOWN), rule
        total_unknown_count += audience.unknown
    assert total_unknown_count


@pytest.mark.parametrize("is_partitioned", [False, True])
def test_event_conditions_match_pandas(workspace_copy, monkeypatch, is_partitioned):
    if is_partitioned:
        set_partition_size(monkeypatch, 1500)
        monkeypatch.setattr(event_counts, "_USERS_PER_TASK", 17)
        monkeypatch.setattr(event_counts, "_EVENTS_PER_BLOCK", 7)
        workspace_copy.build(model="popular")
    log = generate_events()
    user_ids = generate_users().user
    for action, filter_clause, window_clause in product(ACTION_CLAUSES, FILTER_CLAUSES, WINDOW_CLAUSES):
        events, unknown_user_ids = select_events(
            log, ACTION_CLAUSES[action], WINDOW_CLAUSES[window_clause], **FILTER_CLAUSES[filter_clause]
        )
        counts = events.user.value_counts().reindex(user_ids, fill_value=0).drop(unknown_user_ids)
        for count_clause, bounds in COUNT_CLAUSES.items():
            condition = f"{action} {filter_clause} {count_clause} {window_clause}"
            is_match = counts.between(*bounds)
            matching_ids = get_member_ids(workspace_copy.audience(f"did {condition}"))
            other_ids = get_member_ids(workspace_copy.audience(f"did not {condition}"))
            assert matching_ids == list(counts.index[is_match]), condition
            assert other_ids == list(counts.index[~is_match]), condition


def test_event_window_ends_at_as_of_time(workspace_copy):
    workspace_copy.build(as_of="2024-03-01", model="popular")
    views = generate_events().query("action == 'view'")
    february_viewers = set(views.user[views.time.dt.month == 2]) - set(views.user[views.time.isna()])
    assert get_member_ids(workspace_copy.audience("did view in 29 days")) == sorted(february_viewers)


def test_log_without_timestamps_supports_counts_but_not_windows():
    workspace = build_workspace(pd.DataFrame({"user": ["a", "a", "b"], "item": ["x", "y", "x"]}))
    assert get_member_ids(workspace.audience("did anything twice")) == ["a"]
    with pytest.raises(LimnerError, match="the log has no timestamps"):
        workspace.audience("did anything in 3 days")


def test_rule_compares_two_labels(shared_workspace):
    users = shared_workspace.labels().to_pandas()
    expected_ids = list(users.user[users.spend_30d > users.order_value])
    assert get_member_ids(shared_workspace.audience("spend_30d > order_value")) == expected_ids


def test_among_resolves_any_id_type_and_warns_about_unknown_ids(shared_workspace, caplog):
    audience = shared_workspace.audience(among=["u001", "PERSON2@example.com", "+8613955500003", "x"])
    assert get_member_ids(audience) == ["u001", "u002", "u003"]
    assert "1 of the 4 ids" in caplog.text


@pytest.mark.parametrize(
    ("rule", "expected_hint"),
    [
        ("interests has 'cofee'", 'mean "Coffee"'),
        ("interests contains 'cofee'", 'mean "Coffee"'),
        ("spend > 0 or did view of category 'gardn'", 'mean "Garden"'),
        ("plan != 'golt'", 'mean "gold"'),
        ("plan = 'platinum'", "include: (free, gold|gold, free)"),
        ("did view of item ('i1', 'I2')", 'mean "i2"'),
        ("lifecycle = 'lots'", 'mean "lost"'),
        ("生命周期阶段 = '已流失了'", 'mean "流失"'),
    ],
)
def test_unknown_value_is_rejected_with_the_nearest_match(shared_workspace, rule, expected_hint):
    with pytest.raises(LimnerError, match=expected_hint):
        shared_workspace.audience(rule)


@pytest.mark.parametrize(
    "rule", ["did view of item 'fresh'", "wanted_items has 'bare'", "tag_interests has 'Garden'", "height = 151"]
)
def test_valid_value_that_no_user_has_selects_nobody(shared_workspace, rule):
    assert len(shared_workspace.audience(rule)) == 0


def test_unknown_value_unlike_any_other_is_only_logged_if_users_match(shared_workspace, caplog):
    assert len(shared_workspace.audience("plan != 'banned' or return_rate > 1000")) == len(generate_users())
    for warning in ('No user has "banned"', "mean 1000%"):
        assert warning in caplog.text


def test_chinese_titles_select_the_same_users_as_stored_values(shared_workspace):
    for entry in shared_workspace.entries():
        if entry.kind == "text" and not entry.missing_inputs:
            for row in shared_workspace.distribution(entry.name).drop_null().to_pylist():
                title = Renderer("zh").render(get_value_title(entry, row["value"]))
                audience = shared_workspace.audience(format_condition(entry.title_zh, "=", title))
                assert len(audience) == row["people"], (entry.name, title)


def test_item_titles_work_in_rules_declared_labels_and_lookups():
    log = pd.DataFrame(
        {
            "user": ["a", "a", "b", "b"],
            "item": ["85123A", "85123A", "22423", "22423"],
            "title": ["HEART T-LIGHT HOLDER"] * 2 + ["CAKE STAND"] * 2,
            "amount": 1,
            "time": ["2024-01-01", "2024-01-05"] * 2,
        }
    )
    workspace = build_workspace(log)
    for rule in (
        "usual_items contains 't-light'",
        "usual_items contains '8512'",
        "usual_items has 'Heart T-Light Holder'",
        "did purchase of item 'HEART T-LIGHT HOLDER'",
    ):
        assert get_member_ids(workspace.audience(rule)) == ["a"], rule
    assert workspace.item("cake stand")["item"] == "22423"
    workspace.declare("candles", rule="usual_items contains 'T-LIGHT'")
    workspace.build(model="popular")
    assert get_member_ids(workspace.audience("candles")) == ["a"]


@pytest.mark.parametrize(
    "id_table",
    [
        pd.DataFrame({"id": ["u001", "u002"]}),
        pd.DataFrame({"id": ["u001", "u002"]}).to_numpy(),
        pd.DataFrame({"score": [2, 1], "user": ["u001", "u002"]}),
        pa.table({"user": ["u001", "u002"], "score": [2, 1]}),
        {"user": ["u001", "u002"]},
    ],
)
def test_table_of_ids_yields_its_values_and_not_its_column_names(shared_workspace, id_table):
    assert get_member_ids(shared_workspace.audience(among=id_table)) == ["u001", "u002"]
    assert shared_workspace.recommend(id_table, 1)["user"].to_pylist() == ["u001", "u002"]


def test_id_column_of_a_wide_table_is_detected_or_the_table_is_rejected(shared_workspace):
    id_table = pd.DataFrame({"note": ["x", "y"], "customer_id": ["u001", "u002"]})
    assert get_member_ids(shared_workspace.audience(among=id_table)) == ["u001", "u002"]
    with pytest.raises(LimnerError, match="several columns: note, customer_id"):
        shared_workspace.recommend(id_table)


def test_audience_operators_match_rule_operators(shared_workspace):
    first = shared_workspace.audience("gender = 'male'")
    second = shared_workspace.audience("order_value > 50")
    for combined, keyword in ((first & second, "and"), (first | second, "or"), (first - second, "and not")):
        expected_ids = get_member_ids(shared_workspace.audience(f"{first.rule} {keyword} {second.rule}"))
        assert get_member_ids(combined) == expected_ids
        assert get_member_ids(shared_workspace.audience(combined.rule)) == expected_ids
