"""The hash index of user ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.experiments.ab.user_index import UserIdIndex


def test_indices_match_arrow_index_in():
    rng = np.random.default_rng(0)
    user_ids = ["".join(rng.choice(list("\0ab中"), length)) for length in rng.integers(12, size=6000)]
    indexed_ids = pa.array(user_ids[:3000])
    queried_ids = pa.array([*user_ids, None])[7:]  # A slice has a nonzero buffer offset.
    expected = pc.index_in(queried_ids, indexed_ids).fill_null(-1).to_pylist()
    assert UserIdIndex(pa.chunked_array([indexed_ids])).find_indices(queried_ids).tolist() == expected
