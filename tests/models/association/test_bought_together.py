"""The lookup of items that are frequently bought together."""

import subprocess
import sys

import pyarrow as pa
import pytest

from limner.models.association.bought_together import find_bought_together

RULES = pa.table(
    {
        "left": [["beer"], ["beer", "milk"], ["beer"], ["milk"], ["beer"], ["beer", "wine"]],
        "right": ["salt", "diapers", "diapers", "beer", "chips", "cheese"],
        "count": [2, 400, 500, 900, 300, 900],
        "confidence": [1.0, 0.8, 0.5, 0.9, 0.3, 0.9],
        "lift": [50.0, 8.0, 5.0, 3.0, 3.0, 9.0],
    }
)


def test_each_item_appears_once_with_its_strongest_rule():
    table = find_bought_together(RULES, ["milk", "beer", "unknown"], 10)
    assert table["item"].to_pylist() == ["diapers", "chips", "salt"]
    expected_first = {"item": "diapers", "confidence": 0.8, "lift": 8.0, "count": 400, "because": ["beer", "milk"]}
    assert table.to_pylist()[0] == expected_first


def test_rule_applies_only_if_whole_antecedent_is_present():
    assert find_bought_together(RULES, ["beer"], 1)["because"].to_pylist() == [["beer"]]


def test_chunked_table_gives_same_result():
    chunked_rules = pa.concat_tables([RULES[1:3], RULES[3:], RULES[:1]])
    assert find_bought_together(chunked_rules, ["beer"], 5) == find_bought_together(RULES, ["beer"], 5)


@pytest.mark.parametrize(
    ("rules", "items"), [(RULES, []), (RULES, ["unknown"]), (RULES.schema.empty_table(), ["beer"])]
)
def test_no_applicable_rule_gives_empty_table(rules, items):
    assert find_bought_together(rules, items, 5) == find_bought_together(RULES, ["beer"], 5)[:0]


def test_import_does_not_load_numba():
    script = "import sys, limner.models.association.bought_together; assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
