"""Samples the training users of a large log, so that features at each cutoff are computed for them only."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from limner.data.timelines.aggregates import ACTIVITY_EVENTS, ALL_EVENTS, PURCHASE_EVENTS, EventFilter, ScalarAggregate
from limner.labels.evaluator import LabelEvaluator

MAX_SAMPLED_EVENTS = 8_000_000
"""The limit on the events of all sampled users, whose timelines are held in memory."""

# Users above both limits are outliers, and are never sampled.
_OUTLIER_EVENT_COUNT = 10_000
_OUTLIER_QUANTILE = 0.999

_LIMIT_REDUCTION_FACTOR = 0.75


def sample_users(
    evaluator: LabelEvaluator, target: EventFilter, cutoff_days: Sequence[int], max_users_per_stratum: int
) -> list[NDArray[np.intp]]:
    """Return a stratified sample for each cutoff, as ascending user indices.

    The strata are the users who had a target event before the cutoff, the other buyers, and the other active users.
    So a rare target event keeps all its users, and nothing after a cutoff affects the choice. All cutoffs draw in the
    same seeded order, so their samples mostly overlap.

    Args:
        evaluator: Provides the users' events.
        target: The event to predict.
        cutoff_days: The cutoffs, in days since the Unix epoch.
        max_users_per_stratum: The initial limit. It is lowered until the sample fits `MAX_SAMPLED_EVENTS`.
    """
    first_day_aggregates = [
        ScalarAggregate("min", event_filter, "day") for event_filter in (ACTIVITY_EVENTS, PURCHASE_EVENTS, target)
    ]
    count_aggregate = ScalarAggregate("count", ALL_EVENTS)
    evaluator.precompute_aggregates([*first_day_aggregates, count_aggregate])
    event_counts = evaluator[count_aggregate]
    order = np.random.default_rng(0).permutation(len(event_counts))
    max_event_count = max(_OUTLIER_EVENT_COUNT, np.quantile(event_counts, _OUTLIER_QUANTILE))
    order = order[event_counts[order] <= max_event_count]
    first_active, first_purchase, first_target = (evaluator[aggregate][order] for aggregate in first_day_aggregates)

    strata_per_cutoff = []
    for cutoff_day in cutoff_days:
        is_active = first_active < cutoff_day
        is_buyer = first_purchase < cutoff_day
        has_target = (first_target < cutoff_day) & (target != ACTIVITY_EVENTS)
        masks = (~has_target & ~is_buyer, ~has_target & is_buyer, has_target)
        strata_per_cutoff.append([order[np.flatnonzero(is_active & mask)[:max_users_per_stratum]] for mask in masks])

    limit = max_users_per_stratum
    while True:
        samples = [_merge_strata(strata, limit) for strata in strata_per_cutoff]
        sampled_event_count = event_counts[np.unique(np.concatenate(samples))].sum()
        if limit == 1 or sampled_event_count <= MAX_SAMPLED_EVENTS:
            return samples
        limit = int(limit * _LIMIT_REDUCTION_FACTOR)


def _merge_strata(strata: Sequence[NDArray[np.intp]], max_users_per_stratum: int) -> NDArray[np.intp]:
    return np.sort(np.concatenate([stratum[:max_users_per_stratum] for stratum in strata]))
