"""The syntax of rules: equivalent spellings, error messages and size limits."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from limner import LimnerError
from limner.labels.expressions.formatting import format_condition
from limner.labels.expressions.parser import (
    MAX_CONDITIONS,
    MAX_EXPRESSION_CHARACTERS,
    MAX_NESTING_DEPTH,
    parse_expression,
)
from tests.support.sample_shop import get_member_ids

# For each canonical rule: other spellings of it.
EQUIVALENT_RULES = {
    "spend > 150 and orders >= 3": [
        "SPEND>150 AND Orders≥3",
        "spend > 1.5e2 && not orders < 3",
        "消费金额＞１５０且订单数＞＝３",
        "（消费金额 ＞ 150） 并且 非 订单数 ≤ 2",
        "`Spend` > '150'\nand [orders > 2]",
    ],
    "orders = 1 or orders = 2": [
        "orders in (1, 2,)",
        "orders in [1、2]",
        "订单数 in （1，2）",
        "orders between 1 and 2",
        "orders == 1 || orders is 2",
        "订单数＝1或订单数＝2",
    ],
    "(orders = 1 and spend > 50) or ((not orders = 1) and spend < 99)": [
        "orders = 1 and spend > 50 or not orders = 1 and spend < 99"
    ],
    "gender != 'male'": [
        "gender <> male",
        'gender ≠ "male"',
        "性别！＝“ＭＡＬＥ”",
        "gender is not ‘male’",
        "gender not in ('male')",
        "gender contains 'fe'",
    ],
    "gender is known": ["gender is not unknown", "gender is not null", "gender != null", "gender contains ''"],
    "gender is unknown": ["gender = NULL", "gender is null", "gender is not known"],
    "return_rate > 0.1": ["return_rate > 10%", "退货率＞１０％", "return_rate > 1e1%", "return_rate > .1"],
    "last_purchase > 2024-04-01": ["last_purchase > '2024-04-01'", "last_purchase > 2024/4/1"],
    "pets = 'o''possum'": ['pets = "o\'possum"', "pets contains ('(', '''')"],
    "interests has 'eco' or interests has '母婴'": ["兴趣 has (eco, 母婴)", "interests has any of ('eco', '母婴')"],
    "top_tags has 'eco' and top_tags has 'sale'": ["top_tags has all ('eco', 'sale')"],
    "clicks >= 2": [
        "did click 2 times",
        "did clicked twice",
        "did 点击 at least 2 times",
        "did click 2+ times",
        "did click >= 2 times",
        "did click more than 1 time",
        "did not click at most once",
    ],
    "clicks = 0": ["did click 0 times", "didn't click", "did click fewer than 1 times", "did click < 1 times"],
    "clicks = 2": ["did click exactly 2 times", "did click = 2 times"],
    "did purchase of category 'Coffee' 2 times in 28 days": [
        "did buy in the last 4 weeks twice in category coffee",
        "DID bought CATEGORY = 'Coffee' within 28d 2 times",
        "did 购买 with category in ('Coffee') in the past 28 days 2 times",
    ],
    "did return": ["did refund", "did 退货"],
    "orders > 0": ["everyone and orders > 0", "did purchase"],
}

# For each invalid rule, in which ^ marks the position of the error: a part of the expected message.
INVALID_RULES = {
    "orders > 1 and ^spnd > 5": 'no label "spnd". Did you mean "spend"?',
    "订单数 > 1 且 ^消费金 > 5": 'Did you mean "消费金额"?',
    "spend > ^ordr_value": 'Did you mean "order_value"?',
    "^": "ends too early",
    "spend >^": "Expected: a value.",
    "(spend > 5^": "a closing bracket",
    "spend > 5 ^orders > 2": "Expected: and, or.",
    "spend > 5^;": "Expected: and, or.",
    "spend > 1^,000": "without commas",
    "spend > ^5k": "takes a number",
    "spend between ^9 and 1": "lower bound must come first",
    "last_purchase > ^2024-02-30": "takes a date",
    "last_purchase > ^spend": "cannot be compared",
    "^spend": "not a yes/no label",
    "^spend has 5": "cannot be tested with has",
    "^interests = 'eco'": "Test it with has",
    "^plan > 3": "has no order",
    "plan = ^'gold": "never closed",
    "plan = '^\ud800'": "not a valid character",
    "rfm_segment = big ^spender": "with spaces in 'quotes'",
    "lifecycle in ('new', ^'gone')": 'never "gone". Choose from: prospect, new',
    "^mean_rating > 3": "it needs ratings",
    "did ^purchse": 'Did you mean "purchase"?',
    "did ^login": "Choose from: view, click",
    "did view of ^brand 'x'": "has no brand",
    "did view of tag ^!= 'eco'": "use did not",
    "did view ^1.5 times": "whole number",
    "did view != ^2 times": "exactly 2 times",
    "did view between ^3 and 2 times": "lower bound must come first",
    "did view in ^0 days": "at least 1 day",
    "did view in 2 ^months": "Expected: days.",
    "did ^view of tag 'eco' of item 'i1'": "at most one",
    "orders > 1 or ^@vip": "Workspace.save_audience",
}

FUZZ_LABELS = [
    *("user", "spend", "orders", "last_purchase", "interests"),
    *("usual_items", "lifecycle", "height", "friends", "pets"),
]
FUZZ_OPERATORS = [
    *("=", "!=", "<", "≥", "in", "not in"),
    *("has", "has all", "contains", "is", "is not", "between 1 and", ""),
]
FUZZ_LITERALS = [
    *("1", "-.5", "1e99", "9" * 400, "5%", "٣", "2024-1-1", "0000-0-0"),
    *("''", "'\\'", "true", "null", "known", *FUZZ_LABELS),
]
FUZZ_KEYWORDS = ["and", "not", "did", "view", "of", "item", "tag", "times", "in", "days"]
FUZZ_TOKENS = [*"()@,'`且", *FUZZ_KEYWORDS, *FUZZ_OPERATORS, *FUZZ_LITERALS]


def generate_rule_texts():
    """Return a strategy for arbitrary text, random token sequences, and nearly valid conditions."""
    short_texts = st.text(st.characters(), max_size=12)
    literals = st.sampled_from(FUZZ_LITERALS) | short_texts.map("'{}'".format)
    operands = literals | literals.map("({})".format)
    counts = st.integers(-1, 10**10)
    return st.one_of(
        short_texts,
        st.lists(st.sampled_from(FUZZ_TOKENS) | short_texts, max_size=8).map(" ".join),
        st.builds("{} {} {}".format, st.sampled_from(FUZZ_LABELS), st.sampled_from(FUZZ_OPERATORS), operands),
        st.builds("did view of tag {} {} times in {} days".format, literals, counts, counts),
    )


@pytest.mark.parametrize("canonical_rule", EQUIVALENT_RULES)
def test_equivalent_spellings_select_same_users(shared_workspace, canonical_rule):
    expected = shared_workspace.audience(canonical_rule)
    assert 0 < len(expected) < expected.everyone
    for rule in EQUIVALENT_RULES[canonical_rule]:
        assert get_member_ids(shared_workspace.audience(rule)) == get_member_ids(expected), rule


@pytest.mark.parametrize("marked_rule", INVALID_RULES, ids=ascii)
def test_invalid_rule_error_has_position_and_cause(shared_workspace, marked_rule):
    with pytest.raises(LimnerError) as error_info:
        shared_workspace.audience(marked_rule.replace("^", ""))
    message = str(error_info.value)
    assert f"at position {marked_rule.index('^') + 1}:" in message
    assert INVALID_RULES[marked_rule] in message


def test_error_caret_accounts_for_wide_characters(shared_workspace):
    with pytest.raises(LimnerError) as error_info:
        shared_workspace.audience("订单数 > x")
    assert str(error_info.value).splitlines()[1:] == ["  订单数 > x", "           ^"]


@settings(max_examples=800)
@given(generate_rule_texts())
@example("pets contains '" + "ﷺ" * 90_000 + "'")
@example("did view of ıtem 'i1' at leaſt twıce in 999999999 weeks")
def test_any_text_yields_audience_or_error_with_position(shared_workspace, text):
    try:
        audience = shared_workspace.audience(text)
    except LimnerError as error:
        encoded_message = str(error).encode()  # This fails if the message contains a lone surrogate.
    else:
        assert len(audience) + len(~audience) + audience.unknown == audience.everyone
        return
    assert b"at position" in encoded_message


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        ("x" * (MAX_EXPRESSION_CHARACTERS + 1), "is longer than"),
        ("not " * MAX_NESTING_DEPTH + "orders > 1", "nested more than"),
        ("not " * 5000 + "orders > 1", "nested more than"),
        (" or ".join(["orders > 1"] * (MAX_CONDITIONS + 1)), f"more than {MAX_CONDITIONS} conditions"),
    ],
    ids=["too long", "too deep", "deeper than the recursion limit", "too many conditions"],
)
def test_rule_beyond_limits_is_rejected(shared_workspace, rule, expected_message):
    with pytest.raises(LimnerError, match=expected_message):
        shared_workspace.audience(rule)


def test_rule_at_limits_is_evaluated(shared_workspace):
    rule = "not " * (MAX_NESTING_DEPTH - 2) + "(" + " or ".join(["orders > 1"] * MAX_CONDITIONS) + ")"
    assert len(shared_workspace.audience(rule)) == len(shared_workspace.audience("orders > 1"))


@given(st.text("a` '名", min_size=1))
def test_format_condition_round_trips_any_label_name(name):
    assert parse_expression(format_condition(name, "=", 1)).label.text == name
