"""The rule of each row of a distribution must select exactly the users that the row counts."""

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

import limner
from limner.labels.expressions.formatting import format_condition
from limner.labels.expressions.parser import parse_expression


def find_count_mismatches(workspace, label_names):
    """Return each distribution row whose rule selects another number of users, with that number."""
    mismatches = []
    for name in label_names:
        for row in workspace.distribution(name).to_pylist():
            member_count = len(workspace.audience(row["rule"]))
            if member_count != row["people"]:
                mismatches.append((row, member_count))
    return mismatches


def test_distribution_rules_select_the_counted_users(shared_workspace):
    label_names = [entry.name for entry in shared_workspace.entries()]
    assert find_count_mismatches(shared_workspace, label_names + shared_workspace.attributes()) == []


def test_distribution_rules_quote_keywords_and_special_characters():
    values = ["Gold", "gold", "ＧＯＬＤ", "o'k \\", "1", "1.0", "a|b", "a", "spend", "x*", "xy"]
    attribute_names = ["not", "会员 等级", "in", "2x"]
    users = [f"u{index}" for index in range(len(values))]
    workspace = limner.Workspace("shop")
    workspace.ingest(pd.DataFrame({"user": users, "item": values, "tag": values}))
    workspace.ingest(pd.DataFrame({"user": users} | dict.fromkeys(attribute_names, values)), "users")
    workspace.build(model="popular")
    assert len(workspace.attributes()) == len(attribute_names)
    assert find_count_mismatches(workspace, [*workspace.attributes(), "interests"]) == []


@given(st.text(min_size=1))
def test_formatted_condition_parses_back_to_its_value(value):
    condition = parse_expression(format_condition("plan", "=", value))
    assert [lexeme.text for lexeme in condition.values] == [value]
