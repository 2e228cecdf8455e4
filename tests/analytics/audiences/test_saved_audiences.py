"""Saving audiences in `limner.toml`, and referring to them from rules."""

import json
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest

from limner import LimnerError
from tests.support.sample_shop import get_member_ids

CONFIG_PATH = Path("shop/limner.toml")


def append_saved_audiences(rules_by_name):
    """Write audiences directly into the configuration file, bypassing validation."""
    lines = "".join(f"{name} = {json.dumps(rule)}\n" for name, rule in rules_by_name.items())
    CONFIG_PATH.write_text(f"{CONFIG_PATH.read_text()}\n[audiences]\n{lines}")


def test_saved_audience_reflects_a_change_to_an_audience_that_it_refers_to(workspace_copy):
    workspace_copy.save_audience("高价值", "spend > 200")
    workspace_copy.save_audience("@win-back", "@高价值 and did not purchase in 20 days")
    workspace_copy.save_audience("高价值", "spend > 100")
    expected_audience = workspace_copy.audience("spend > 100 and did not purchase in 20 days")
    assert get_member_ids(workspace_copy.audience("@win-back")) == get_member_ids(expected_audience)


def test_saving_and_deleting_an_audience_preserves_comments(workspace_copy):
    original_config = CONFIG_PATH.read_text() + '\n# Ours\n[audiences]\n# Spring\nbig = "spend > 9" # agreed\n'
    CONFIG_PATH.write_text(original_config)
    multiline_rule = 'pets = "o\'possum"\nor @big'

    workspace_copy.save_audience("multiline", multiline_rule)
    assert CONFIG_PATH.read_text().startswith(original_config)
    assert workspace_copy.saved_audiences()["multiline"] == multiline_rule

    workspace_copy.save_audience("multiline", None)
    workspace_copy.save_audience("big", "spend > 99")
    assert CONFIG_PATH.read_text() == original_config.replace("> 9", "> 99")


@pytest.mark.parametrize(
    ("name", "rule", "expected_error"),
    [("a", "@b", "refers to itself"), ("c", "spnd > 1", "spend"), ("c d", "everyone", "name"), ("bb", None, '"b"')],
)
def test_rejected_save_leaves_the_configuration_unchanged(workspace_copy, name, rule, expected_error):
    append_saved_audiences({"a": "orders > 1", "b": "not @a"})
    original_config = CONFIG_PATH.read_text()
    with pytest.raises(LimnerError, match=expected_error):
        workspace_copy.save_audience(name, rule)
    assert CONFIG_PATH.read_text() == original_config


@pytest.mark.parametrize(
    ("rules_by_name", "expected_error"),
    [
        ({"a0": "@a1", "a1": "everyone and @a0"}, "refers to itself"),
        ({f"a{index}": f"@a{index + 1}" for index in range(20)}, "more than 8 levels"),
        (
            {f"a{index}": "not " * 48 + f"@a{index + 1}" for index in range(7)} | {"a7": "everyone"},
            "more than 50 levels",
        ),
        (
            {"a0": "@a1 or @a2"} | dict.fromkeys(("a1", "a2"), " or ".join(["orders > 1"] * 300)),
            "more than 500 conditions",
        ),
        ({"a0": "@a1", "a1": "orders > 1 and spnd > 1"}, "the audience a1, at position 16"),
    ],
    ids=["cycle", "reference depth", "nesting depth", "condition count", "unknown label"],
)
def test_invalid_audiences_in_the_configuration_are_rejected(workspace_copy, rules_by_name, expected_error):
    append_saved_audiences(rules_by_name)
    with pytest.raises(LimnerError, match=expected_error):
        workspace_copy.audience("@a0")


def test_repeatedly_referenced_audience_is_evaluated_once(workspace_copy):
    """Without memoization, this chain would take 100 ** 7 evaluations."""
    rules_by_name = {f"a{index}": " or ".join([f"@a{index + 1}"] * 100) for index in range(7)}
    append_saved_audiences(rules_by_name | {"a7": "orders > 1"})
    assert len(workspace_copy.audience("@a0")) == len(workspace_copy.audience("orders > 1"))


def test_audience_in_use_is_kept_when_a_label_has_the_name_of_its_dependent(workspace_copy):
    workspace_copy.save_audience("big", "spend > 200")
    workspace_copy.save_audience("vip", "@big and orders > 2")
    workspace_copy.declare("vip", rule="plan != 'x@big'")
    with pytest.raises(LimnerError, match=r"@big is used by vip\."):
        workspace_copy.save_audience("big", None)


def test_unknown_value_is_rejected_on_saving_but_not_in_an_existing_audience(workspace_copy, caplog):
    append_saved_audiences({"former": "plan = 'golden'"})
    assert len(workspace_copy.audience("@former")) == 0
    with pytest.raises(LimnerError, match='Did you mean "gold"'):
        workspace_copy.save_audience("former", "plan = 'golt'")
    workspace_copy.save_audience("former", "plan = 'gold'")
    assert "Its previous rule was: plan = 'golden'" in caplog.text


def test_listing_reads_the_configuration_a_constant_number_of_times(workspace_copy, run_cli, monkeypatch):
    audience_count = 50
    append_saved_audiences({f"a{index}": f"events > {index}" for index in range(audience_count)})
    event_counts = workspace_copy.labels().to_pandas().events
    parse_toml = Mock(wraps=tomllib.loads)
    monkeypatch.setattr(tomllib, "loads", parse_toml)
    _, output, _ = run_cli("audience", "-w", "shop", "--json")
    expected_counts = [(event_counts > index).sum() for index in range(audience_count)]
    assert [row["count"] for row in json.loads(output)] == expected_counts
    assert parse_toml.call_count < audience_count / 2
