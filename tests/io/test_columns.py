"""The fast path of id parsing agrees with full normalization."""

import numpy as np
import pyarrow as pa

from limner.data.identity.in_memory import are_canonical_user_ids, find_placeholder_candidates
from limner.data.identity.keys import build_identity_keys
from limner.io.columns import parse_ids

TOKENS = "0 1 7 - _ : ? u N/A null NaN undefined anonymous unknown \\N <NA> guest 00 . @ ` abcdefabcdefab"
ID_FRAGMENTS = ["", *TOKENS.split()]


def generate_ids():
    """Return random concatenations of one to three fragments."""
    rng = np.random.default_rng(0)
    ids = set()
    for fragment_count in (1, 2, 3):
        ids.update("".join(rng.choice(ID_FRAGMENTS, fragment_count)) for _ in range(120))
    return ids


def test_parse_ids_fast_path_matches_full_normalization():
    fast_path_count = 0
    for raw_id in generate_ids():
        column = pa.array(["skipped", "u1", raw_id, None, "u2", "u3"])[1:]  # A slice has a nonzero buffer offset.
        # An id with padding disables the fast path.
        expected = parse_ids(pa.concat_arrays([column, pa.array([" padded "])])).values[:-1]
        assert parse_ids(column).values == expected
        is_canonical = build_identity_keys("user", pa.array([raw_id]))[0].as_py() == f"user:{raw_id}"
        assert are_canonical_user_ids(column) == is_canonical
        fast_path_count += find_placeholder_candidates(column) is not None
    assert fast_path_count > 100
