"""Deterministic assignment of users to experiment arms.

Running experiments depend on the exact hash: any change here would move users between arms.
"""

from bisect import bisect
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import accumulate

from limner.data.events.record import IDENTITY_ROLES

_BYTES_PER_DRAW = 8
_DRAW_VALUE_COUNT: int = 256**_BYTES_PER_DRAW


def assign_arm_index(experiment: str, key: str, weights: Sequence[float], traffic_fraction: float = 1) -> int | None:
    """Return the index of the user's arm, or None if the user does not enter the experiment.

    One half of a hash decides entry and the other half the arm, so raising `traffic_fraction` moves no user to
    another arm. The experiment's name is part of the hash, so experiments are independent of each other.

    Args:
        experiment: The name of the experiment.
        key: The user's identity key, from `select_assignment_key`.
        weights: The relative size of each arm.
        traffic_fraction: The fraction of users who enter the experiment.
    """
    digest = blake2b(f"{experiment}\0{key}".encode(errors="replace"), digest_size=2 * _BYTES_PER_DRAW).digest()
    entry_draw = _convert_to_unit_interval(digest[:_BYTES_PER_DRAW])
    arm_draw = _convert_to_unit_interval(digest[_BYTES_PER_DRAW:])
    arm_boundaries = list(accumulate(weights[:-1]))
    return bisect(arm_boundaries, arm_draw * sum(weights)) if entry_draw < traffic_fraction else None


def select_assignment_key(keys: Iterable[str]) -> str:
    """Return the identity key that represents a user, so that all of the user's ids get the same arm."""
    # The role that comes first in `IDENTITY_ROLES` takes precedence, and the key itself breaks ties.
    return min(keys, key=lambda key: (IDENTITY_ROLES.index(key.partition(":")[0]), key))


def _convert_to_unit_interval(hash_bytes: bytes) -> float:
    return int.from_bytes(hash_bytes, "big") / _DRAW_VALUE_COUNT
