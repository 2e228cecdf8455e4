"""Splitting users into groups by the values of a label."""

import numpy as np
import pyarrow as pa
import pytest

from limner.analytics.user_groups import UserGroups
from limner.storage.label_entries import LabelEntry


@pytest.mark.parametrize(
    ("kind", "values", "expected_sizes"),
    [
        ("count", [*range(8), None], {"0 to 1": 2, "2 to 3": 2, "4 to 5": 2, "6 to 7": 2, None: 1}),
        ("count", [*range(5), *[9] * 30], {"0 to 4": 5, "9": 30}),
        ("flag", [True, False, False], {"no": 2, "yes": 1}),
        ("list", [["a", "b"], ["b"], None], {"b": 2, "a": 1, None: 1}),
        ("text", [*"zzabcdefghijklm"], {"z": 2} | dict.fromkeys("abcdefghijk", 1) | {"(others)": 2}),
    ],
)
def test_label_gives_a_bounded_number_of_groups_and_one_for_unknown(kind, values, expected_sizes):
    entry = LabelEntry(**dict.fromkeys(LabelEntry.__struct_fields__, ()) | {"kind": kind})
    groups = UserGroups.from_label(pa.array(values), entry, np.ones(len(values), bool))
    assert [(name, members.sum()) for name, members in groups.named_masks] == list(expected_sizes.items())
