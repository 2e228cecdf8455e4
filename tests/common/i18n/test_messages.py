import copy
import pickle
from datetime import date

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from limner.common.i18n import (
    Command,
    Interface,
    Message,
    Option,
    PluralMessage,
    Renderer,
    Text,
    Verbatim,
    join_list,
    join_sentences,
)
from limner.common.i18n.catalogs import negotiate_locale
from limner.common.i18n.serialization import decode_document, encode_document

CHINESE = Renderer("zh")
CLI = Renderer(interface=Interface.CLI)
CONSOLE = Renderer(interface=Interface.CONSOLE, controls={"year": "Year"})


class Record(msgspec.Struct):
    notes: list[Text]


def test_message_is_english_text_and_renders_in_chinese():
    message = Message('Did you mean "{name}"?', name="spend")
    assert message == 'Did you mean "spend"?'
    assert CHINESE.render(message) == "是否想输入“spend”？"


@pytest.mark.parametrize(("count", "expected"), [(0, "0 boxes"), (1, "1 box"), (1200, "1,200 boxes")])
def test_plural_form_follows_the_count(count, expected):
    assert PluralMessage("{count:,} box", "{count:,} boxes", count=count) == expected


@given(st.lists(st.sampled_from(["unknown", "yes", "{name}", "{", "%s", ", ", "茶", "\n"])).map("".join))
def test_user_text_is_never_translated_or_formatted(user_text):
    assert CHINESE.render(user_text) == user_text
    assert CHINESE.render(Message('Did you mean "{name}"?', name=user_text)) == f"是否想输入“{user_text}”？"


@pytest.mark.parametrize(
    ("option", "python", "cli"),
    [
        (Option("as_of"), "`as_of`", "--as-of"),
        (Option("time_format", "day-first"), 'time_format="day-first"', "--time-format day-first"),
        (Option("columns", {"user": "a b"}), 'columns={"user": "a b"}', "--column 'user=a b'"),
        (Option("actions", {"0": "x", "1": "y"}), 'actions={"0": "x", "1": "y"}', "--action 0=x --action 1=y"),
        (Option("repeats", False), "repeats=False", "--no-repeats"),
        (Option("metrics", flag="--metric"), "`metrics`", "--metric"),
        (Command("build", cli="limner build", python="build()"), "`build()`", "`limner build`"),
    ],
)
def test_option_is_spelled_for_each_interface(option, python, cli):
    assert option == python
    assert CLI.render(option) == cli


def test_console_names_controls_and_omits_hints_without_one():
    text = join_sentences(
        "No year.",
        Message("Set {option}.", option=Option("year", 2024)),
        Message("Or use {option}.", option=Option("sheet")),
    )
    assert CONSOLE.render(text) == 'No year. Set "Year".'
    assert CLI.render(text) == "No year. Set --year 2024. Or use --sheet."


def test_console_shows_the_value_of_an_example_with_its_control():
    hint = Message("For example: {option}.", option=Option("year", 2024, is_example=True))
    assert CONSOLE.render(hint) == 'For example: 2024 in "Year".'
    assert CLI.render(hint) == "For example: --year 2024."


def test_joined_text_uses_the_punctuation_of_the_locale():
    names = join_list(["a", "b", "c"], "and", quoted=True)
    assert (names, CHINESE.render(names)) == ('"a", "b" and "c"', "“a”、“b”和“c”")
    choices = Message("Choose from: {choices}.", choices="a")
    assert CHINESE.render(join_sentences(choices, None, choices)) == "可选：a。可选：a。"


@pytest.mark.parametrize(
    "round_trip",
    [
        copy.deepcopy,
        lambda record: pickle.loads(pickle.dumps(record)),
        lambda record: decode_document(encode_document(record), Record),
    ],
    ids=["deepcopy", "pickle", "json"],
)
def test_text_renders_the_same_after_a_round_trip(round_trip):
    record = Record(
        [
            Message("Choose from: {choices}.", choices=join_list([Option("columns", {"user": "a"}), Message("yes")])),
            Message("{day:%m/%d} {rate:.1%} {count:,}", day=date(2024, 1, 31), rate=np.float32(0.5), count=np.int64(9)),
            Verbatim("no"),
        ]
    )
    restored = round_trip(record)
    for renderer in (Renderer(), CHINESE, CLI):
        assert list(map(renderer.render, restored.notes)) == list(map(renderer.render, record.notes))


def test_stored_fields_are_plain_english_and_plain_documents_open():
    assert msgspec.json.decode(encode_document(Record([Message("yes")])))["notes"] == ["yes"]
    assert CHINESE.render(decode_document('{"notes": ["yes"]}', Record).notes[0]) == "yes"


@pytest.mark.parametrize(
    ("header", "choices", "expected"),
    [
        ("fr, zh-CN;q=0.9, en;q=0.8", (), "zh"),
        ("en, zh", (), "en"),
        ("zh;q=0", (), "en"),
        ("", (), "en"),
        ("en", (None, "klingon", "zh"), "zh"),
    ],
)
def test_negotiate_locale_prefers_an_explicit_choice_then_the_highest_quality(header, choices, expected):
    assert negotiate_locale(header, *choices) == expected
