"""Samples the users of a large log for the search of `auto`."""

from dataclasses import replace
from zlib import crc32

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.data.interactions.dataset import Interactions
from limner.data.interactions.vocabulary import Vocabulary
from limner.models.neighbors import MAX_HISTORY_ITEMS

LARGE_LOG_EVENT_COUNT = 5_000_000
"""A log with more positive events than this is sampled."""
TUNING_SAMPLE_EVENT_COUNT = 3_000_000
FINAL_SAMPLE_EVENT_COUNT = 15_000_000

_OUTLIER_MEDIAN_MULTIPLE = 20
_SAMPLING_RANDOM_STREAM = 2  # The validation splits use the streams 0 and 1 of the same seed.
_HASH_MIXING_ROUNDS = 2
_HASH_MIXING_SHIFT = np.uint64(29)


def is_large_log(interactions: Interactions) -> bool:
    """Return whether `interactions` has more than `LARGE_LOG_EVENT_COUNT` positive events."""
    return interactions.histories.item_events.events.entry_count > LARGE_LOG_EVENT_COUNT


def sample_users(interactions: Interactions, event_count: int, seed: int) -> Interactions:
    """Return a sample of whole histories with about `event_count` events, or `interactions` if it is not large.

    Users with extremely long histories, such as bots, are never sampled. The others are taken in the order of a hash
    of their id and `seed`, so the sample stays mostly the same as the log grows. Item statistics remain those of the
    whole log until a validation split recounts them.
    """
    if not is_large_log(interactions):
        return interactions
    event_counts = interactions.histories.item_events.events.get_row_lengths()
    is_active = event_counts > 0
    max_event_count = max(MAX_HISTORY_ITEMS, _OUTLIER_MEDIAN_MULTIPLE * np.median(event_counts[is_active]))
    eligible_users = np.flatnonzero(is_active & (event_counts <= max_event_count))
    hashes = _hash_ids(interactions.users.ids.take(eligible_users), seed)
    shuffled_users = eligible_users[np.argsort(hashes, kind="stable")]
    sample_size = np.searchsorted(event_counts[shuffled_users].cumsum(), event_count) + 1
    user_indices = np.sort(shuffled_users[:sample_size]).astype(np.int32)
    return replace(
        interactions,
        users=Vocabulary(interactions.users.ids.take(user_indices)),
        histories=interactions.histories.take_users(user_indices),
    )


def _hash_ids(ids: pa.Array, seed: int) -> NDArray[np.uint64]:
    hashes = np.array([crc32(str(user_id).encode()) for user_id in ids.to_pylist()], np.uint64)
    # Similar ids have correlated CRC-32 checksums, so these are mixed by xorshift and a random odd multiplier.
    generator = np.random.default_rng([seed, _SAMPLING_RANDOM_STREAM])
    for multiplier in generator.integers(2**64, size=_HASH_MIXING_ROUNDS, dtype=np.uint64) | np.uint64(1):
        hashes = (hashes ^ (hashes >> _HASH_MIXING_SHIFT)) * multiplier
    return hashes
