"""Stratified random sampling, with balanced assignment to arms."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from limner.analytics.user_groups import UserMask

T = TypeVar("T")

MIN_USERS_PER_STRATUM_ARM = 20
# Limits the search for eligible users. A stratum that exhausts it gets fewer users than its allocation.
_ATTEMPTS_PER_ALLOCATED_USER = 20
_MIN_ATTEMPTS = 1000


class SampledUser(NamedTuple, Generic[T]):
    """One user of a stratified sample.

    Attributes:
        stratum: The stratum's name.
        stratum_size: The estimated number of eligible users in the stratum.
        row_index: The user's index in the strata's masks.
        arm_index: The assigned arm.
        payload: What `prepare_user` returned for the user.
    """

    stratum: str
    stratum_size: int
    row_index: int
    arm_index: int
    payload: T


def make_disjoint(groups: Iterable[tuple[str, UserMask]]) -> dict[str, UserMask]:
    """Keep each user only in the first group that contains them. Empty groups are dropped, and equal names merged."""
    strata: dict[str, UserMask] = {}
    is_assigned: UserMask | np.bool_ = np.False_
    for name, members in groups:
        new_members = members & ~is_assigned
        if new_members.any():
            strata[name] = new_members | strata.get(name, False)
            is_assigned = is_assigned | new_members
    return strata


def allocate_sample(stratum_sizes: Sequence[int], sample_size: int, arm_count: int) -> list[int]:
    """Return the number of users to draw from each stratum.

    Each stratum first gets a minimum. The minimums take at most half of the sample, unless that would leave an arm of a
    stratum empty. The remainder is allocated proportionally, by the Sainte-Laguë method.
    """
    stratum_count = len(stratum_sizes)
    minimum = min(MIN_USERS_PER_STRATUM_ARM * arm_count, sample_size // (2 * stratum_count))
    minimum = min(max(minimum, arm_count), sample_size // stratum_count)
    counts = [min(minimum, size) for size in stratum_sizes]

    def get_heap_entry(index: int) -> tuple[float, int]:
        sainte_lague_quotient = stratum_sizes[index] / (2 * counts[index] + 1)
        return -sainte_lague_quotient, index  # Negated, because `heapq` pops the smallest entry.

    heap = [get_heap_entry(index) for index, size in enumerate(stratum_sizes) if size > minimum]
    heapq.heapify(heap)
    for _ in range(min(sample_size, sum(stratum_sizes)) - sum(counts)):
        _, index = heapq.heappop(heap)
        counts[index] += 1
        if counts[index] < stratum_sizes[index]:
            heapq.heappush(heap, get_heap_entry(index))
    return counts


def draw_stratified_sample(
    strata: Mapping[str, UserMask],
    sample_size: int,
    arm_count: int,
    rng: np.random.Generator,
    prepare_user: Callable[[int], T | None],
) -> Iterator[SampledUser[T]]:
    """Draw users at random from each stratum.

    Arms are assigned round-robin, so their sizes differ by at most one, both within each stratum and overall.

    Args:
        strata: Disjoint groups of users, by name.
        sample_size: The total number of users to draw.
        arm_count: The number of arms.
        rng: The source of randomness.
        prepare_user: Given a row index, returns the user's payload, or None if the user is ineligible. Such a user is
            skipped, and the stratum's size is scaled down by the fraction of skipped users.
    """
    stratum_sizes = [int(members.sum()) for members in strata.values()]
    allocations = allocate_sample(stratum_sizes, sample_size, arm_count)
    arm_index = int(rng.integers(arm_count))
    for (name, members), stratum_size, allocation in zip(strata.items(), stratum_sizes, allocations, strict=True):
        max_attempts = max(_ATTEMPTS_PER_ALLOCATED_USER * allocation, _MIN_ATTEMPTS)
        payloads_by_row_index: dict[int, T] = {}
        attempt_count = 0
        for row_index in rng.permutation(np.flatnonzero(members))[:max_attempts].tolist():
            if len(payloads_by_row_index) == allocation:
                break
            attempt_count += 1
            if (payload := prepare_user(row_index)) is not None:
                payloads_by_row_index[row_index] = payload
        for row_index, payload in payloads_by_row_index.items():
            arm_index = (arm_index + 1) % arm_count
            eligible_count = round(stratum_size * len(payloads_by_row_index) / attempt_count)
            yield SampledUser(name, eligible_count, row_index, arm_index, payload)
