"""Regular expressions in exclusion rules support lookahead, and cannot backtrack without bound."""

import pyarrow as pa
import pytest

from limner.data.events.exclusion import find_excluded_items
from limner.errors import LimitExceededError

ITEMS = [pa.table({"item": ["85123A", "aaa", "a" * 60 + "!"]})]


def test_lookahead_and_nested_quantifier_are_evaluated():
    assert find_excluded_items([r"^(?!\d{5})"], ITEMS)[0].to_pylist() == ["aaa", "a" * 60 + "!"]
    assert find_excluded_items(["^(a+)+$"], ITEMS)[0].to_pylist() == ["aaa"]


def test_exponential_backtracking_is_refused(monkeypatch):
    monkeypatch.setattr("limner.data.events.exclusion.MAX_REGEX_SECONDS", 0.02)
    with pytest.raises(LimitExceededError, match="backtracks"):
        find_excluded_items(["^(a|a)+$"], ITEMS)
