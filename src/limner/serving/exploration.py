"""Bandit policies that fill exploration slots with new and long-tail items.

Every policy is expressed as one sampling weight per item, so every draw has a known propensity.
"""

from bisect import bisect
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import accumulate, chain, islice

import numpy as np
from numpy.typing import NDArray

from limner.serving.item_catalog import ItemCatalog
from limner.storage.scenes import Scene

_MAX_CLICKED_ITEMS = 50
_MAX_UNTESTED_ITEMS = 100
_IMPRESSIONS_PER_TEST = 200
"""After this many impressions an item leaves the pool, unless it is among the `_MAX_CLICKED_ITEMS` best."""
_POSTERIOR_SAMPLE_COUNT = 200
_WIN_PSEUDOCOUNT = 0.02
"""Added to every item's number of winning samples, so that no propensity is 0."""
_INITIAL_NON_CLICKS_PER_CLICK = 19
"""Sets the prior click rate to 5% until there are impressions."""
_NO_FEEDBACK = (0, 0)
"""The impression count and click count of an item that was never explored."""


class ExplorationPool:
    """The items to explore, with a beta posterior of each item's click rate at one point in time.

    The prior is worth one click at the overall click rate of exploration slots.

    Args:
        item_catalog: The current items.
        feedback_counts: The id, impression count and click count of each item that was explored.
        random_generator: The source of all draws.

    Attributes:
        item_indices: The items in the pool: those with the best click rates, then new and long-tail items.
        positions: Maps an item index to its position in `item_indices`.
    """

    def __init__(
        self,
        item_catalog: ItemCatalog,
        feedback_counts: Iterable[tuple[str, int, int]],
        random_generator: np.random.Generator,
    ) -> None:
        self._random_generator = random_generator
        self._counts_by_item = {
            item_catalog.index_by_id[item_id]: (impression_count, min(click_count, impression_count))
            for item_id, impression_count, click_count in feedback_counts
            if item_id in item_catalog.index_by_id
        }
        self._total_impressions = sum(impression_count for impression_count, _ in self._counts_by_item.values())
        total_clicks = sum(click_count for _, click_count in self._counts_by_item.values())
        # The prior is Beta(1, `_prior_beta`): the number of impressions without a click per click.
        self._prior_beta = (self._total_impressions - total_clicks + _INITIAL_NON_CLICKS_PER_CLICK) / (total_clicks + 1)
        self.item_indices = self._select_items(item_catalog)
        self.positions: Mapping[int, int] = {item: position for position, item in enumerate(self.item_indices)}
        self._pool_posteriors = self._compute_posteriors(self.item_indices)
        self._win_probability_by_counts: dict[tuple[int, int], float] = {}

    def sample_items(
        self, scene: Scene, extra_items: list[int], excluded_positions: list[int], slot_count: int
    ) -> list[tuple[int, float]]:
        """Draw up to `slot_count` items without replacement, using the policy of `scene`.

        Args:
            scene: Supplies the policy and its `epsilon`.
            extra_items: Indices of items outside the pool that are candidates for this request.
            excluded_positions: Positions in `item_indices` that must not be drawn.
            slot_count: The number of slots to fill.

        Returns:
            The index of each drawn item, with its propensity given the earlier draws.
        """
        candidates = self.item_indices + extra_items
        if scene.policy == "thompson" and slot_count == 1 and self.item_indices:
            draw = self._sample_single_position(extra_items, excluded_positions)
            if draw is not None:
                position, propensity = draw
                return [(candidates[position], propensity)]

        scores = self._compute_policy_scores(scene.policy, extra_items)
        scores[excluded_positions] = 0
        epsilon = scene.epsilon if scene.policy == "epsilon" else 0.0
        draws = []
        for _ in range(min(slot_count, len(candidates) - len(excluded_positions))):
            weights = scores if scene.policy == "thompson" else _compute_epsilon_greedy_weights(scores, epsilon)
            cumulative_weights = weights.cumsum()
            total_weight = cumulative_weights[-1]
            threshold = self._random_generator.random() * total_weight
            position = int(cumulative_weights.searchsorted(threshold, "right"))
            draws.append((candidates[position], float(weights[position] / total_weight)))
            scores[position] = 0
        return draws

    def _select_items(self, item_catalog: ItemCatalog) -> list[int]:
        smoothed_click_rates = {
            item: click_count / (impression_count + self._prior_beta)
            for item, (impression_count, click_count) in self._counts_by_item.items()
            if click_count and item not in item_catalog.ineligible_items
        }
        clicked_items = sorted(smoothed_click_rates, key=lambda item: -smoothed_click_rates[item])
        untested_items = (
            item
            for item in chain(item_catalog.new_items, item_catalog.long_tail_items)
            if item not in item_catalog.ineligible_items
            and self._counts_by_item.get(item, _NO_FEEDBACK)[0] < _IMPRESSIONS_PER_TEST
        )
        selected_items = [*clicked_items[:_MAX_CLICKED_ITEMS], *islice(untested_items, _MAX_UNTESTED_ITEMS)]
        return list(dict.fromkeys(selected_items))

    def _sample_single_position(
        self, extra_items: list[int], excluded_positions: list[int]
    ) -> tuple[int, float] | None:
        """Make one Thompson draw without allocating an array, which is the common case.

        Returns:
            The position and its propensity. None if the position is excluded, so that the caller draws among the rest.
        """
        weights, cumulative_weights = self._pool_weight_lists
        if extra_items:
            extra_weights = list(map(self._estimate_win_probability, extra_items))
            weights = weights + extra_weights
            cumulative_weights = [*cumulative_weights[:-1], *accumulate(extra_weights, initial=cumulative_weights[-1])]
        total_weight = cumulative_weights[-1]
        position = bisect(cumulative_weights, self._random_generator.random() * total_weight)
        if position in excluded_positions:
            return None
        eligible_weight = total_weight - sum(weights[excluded] for excluded in excluded_positions)
        return position, min(weights[position] / eligible_weight, 1)

    def _compute_policy_scores(self, policy: str, extra_items: list[int]) -> NDArray[np.float64]:
        """Score the pool, then `extra_items`, by win probability, upper confidence bound or posterior mean."""
        if policy == "thompson":
            return np.concatenate(
                (self._pool_win_probabilities, list(map(self._estimate_win_probability, extra_items)))
            )
        alpha, beta = np.concatenate((self._pool_posteriors, self._compute_posteriors(extra_items)), axis=1)
        scores: NDArray[np.float64] = alpha / (alpha + beta)
        if policy == "ucb":
            # A UCB1 bonus scaled by the posterior mean. Adding 2 keeps the logarithm positive without impressions.
            scores += np.sqrt(2 * scores * np.log(self._total_impressions + 2) / (alpha + beta))
        return scores

    @cached_property
    def _click_rate_samples(self) -> NDArray[np.float64]:
        """Posterior samples, with one row per sample and one column per pool item."""
        alpha, beta = self._pool_posteriors
        return np.asarray(self._random_generator.beta(alpha, beta, (_POSTERIOR_SAMPLE_COUNT, len(self.item_indices))))

    @cached_property
    def _max_click_rate_samples(self) -> NDArray[np.float64]:
        return np.asarray(self._click_rate_samples.max(axis=1, initial=0))

    @cached_property
    def _pool_win_probabilities(self) -> NDArray[np.float64]:
        """For each pool item, the fraction of samples in which its click rate is the highest."""
        if not self.item_indices:
            return np.empty(0)
        win_counts = np.bincount(self._click_rate_samples.argmax(axis=1), minlength=len(self.item_indices))
        return np.asarray((win_counts + _WIN_PSEUDOCOUNT) / _POSTERIOR_SAMPLE_COUNT)

    @cached_property
    def _pool_weight_lists(self) -> tuple[list[float], list[float]]:
        """`_pool_win_probabilities` and its cumulative sums, as lists."""
        return self._pool_win_probabilities.tolist(), self._pool_win_probabilities.cumsum().tolist()

    def _estimate_win_probability(self, item: int) -> float:
        """Return the win probability that an item outside the pool would have if it alone were added."""
        counts = self._counts_by_item.get(item, _NO_FEEDBACK)
        if counts not in self._win_probability_by_counts:
            alpha, beta = self._compute_posteriors([item])
            samples = self._random_generator.beta(alpha, beta, _POSTERIOR_SAMPLE_COUNT)
            win_count = int(np.count_nonzero(samples > self._max_click_rate_samples))
            self._win_probability_by_counts[counts] = (win_count + _WIN_PSEUDOCOUNT) / _POSTERIOR_SAMPLE_COUNT
        return self._win_probability_by_counts[counts]

    def _compute_posteriors(self, items: list[int]) -> NDArray[np.float64]:
        """Return the beta parameters of `items`, with alpha in row 0 and beta in row 1."""
        counts = np.array([self._counts_by_item.get(item, _NO_FEEDBACK) for item in items], float)
        impression_counts, click_counts = counts.reshape(-1, 2).T
        return np.array([click_counts + 1, impression_counts - click_counts + self._prior_beta])


def _compute_epsilon_greedy_weights(scores: NDArray[np.float64], epsilon: float) -> NDArray[np.float64]:
    """Divide 1 - `epsilon` among the highest scores, and `epsilon` among all positive scores."""
    is_best = scores == scores.max()
    is_eligible = scores > 0
    return np.asarray((1 - epsilon) * is_best / is_best.sum() + epsilon * is_eligible / is_eligible.sum())
