"""Descriptive statistics of a log: its size, its type of feedback and its long tail."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from limner.common.i18n import Message, Option
from limner.data.events.actions import ACTIONS
from limner.data.events.feedback import (
    IS_EXPLICIT_BY_ACTION_CODE,
    compute_feedback_signs,
    encode_actions,
    get_numeric_column,
)
from limner.data.events.read_options import ReadKeywords
from limner.data.interactions.dataset import Interactions
from limner.data.interactions.encoded_events import EncodedEvents
from limner.errors import InsufficientDataError
from limner.evaluation.long_tail import DegreeDistribution, compute_degree_distribution
from limner.io.reader import LogInput, read_events
from limner.kernels.csr import CsrMatrix

FeedbackType = Literal["explicit", "implicit", "mixed"]
EventColumnArrays = Mapping[str, NDArray[Any]]


class FeedbackSummary(Struct, frozen=True):
    """The kinds of feedback in a log.

    Attributes:
        type: Whether all, none or some of the events are explicit feedback, such as a rating or a like.
        explicit: The number of events with explicit feedback.
        negative: The number of events with negative feedback.
        actions: The number of events of each action, with the most frequent first.
        rating_middle: The rating below which feedback is negative, if the log has ratings.
    """

    type: FeedbackType
    explicit: int
    negative: int
    actions: dict[str, int]
    rating_middle: float | None


class ActivityBin(Struct, frozen=True):
    """The users whose number of items lies in an inclusive range.

    Attributes:
        min_item_count: The lower bound.
        max_item_count: The upper bound.
        users: The number of users.
        popularity: The mean, over these users, of the mean popularity of their items.
    """

    min_item_count: int = field(name="fewest")
    max_item_count: int = field(name="most")
    users: int
    popularity: float


class LogStatistics(Struct, frozen=True):
    """The result of `stats`. Its field names are those of `limner stats --json`.

    Attributes:
        events: The number of events.
        users: The number of users with a pair.
        items: The number of items with a pair.
        tags: The number of distinct tags.
        pairs: The number of user-item pairs with positive or negative feedback.
        sparsity: The fraction of all possible pairs that have no feedback.
        feedback: The kinds of feedback.
        activity: The distribution of the number of items per user.
        popularity: The distribution of the number of users per item.
        activity_against_popularity: Users binned by activity, with the mean popularity of their items.
        correlation: Spearman's rank correlation between a user's activity and the mean popularity of the user's items,
            or None if either is constant.
    """

    events: int
    users: int
    items: int
    tags: int
    pairs: int
    sparsity: float
    feedback: FeedbackSummary
    activity: DegreeDistribution
    popularity: DegreeDistribution
    activity_against_popularity: list[ActivityBin]
    correlation: float | None


def stats(log: LogInput, **options: Unpack[ReadKeywords]) -> LogStatistics:
    """Describe the size, the feedback and the long tail of a log.

    Args:
        log: Events, a file or a data frame.
        **options: The options of `read_events`.

    Raises:
        InsufficientDataError: If no event is positive or negative feedback of a user on an item.
    """
    events = read_events(log, **options)
    interactions = EncodedEvents.from_events(events).to_interactions()
    action_codes = encode_actions(events.table)
    ratings = get_numeric_column(events.table, "rating")
    weights = get_numeric_column(events.table, "weight")
    signs = compute_feedback_signs(action_codes, ratings, interactions.scale.rating_midpoint, events.feedback, weights)
    columns: dict[str, NDArray[Any]] = {"action": action_codes, "sign": signs}
    if ratings is not None:
        columns["rating"] = ratings
    return compute_log_statistics(interactions, [columns])


def compute_log_statistics(interactions: Interactions, partitions: Iterable[EventColumnArrays]) -> LogStatistics:
    """Compute the result of `stats` from encoded data.

    Args:
        interactions: The training set of the log.
        partitions: The log's events in any number of chunks, each with the arrays "action" (indices into `ACTIONS`),
            "sign" and optionally "rating".
    """
    user_items = interactions.histories.seen_items
    if not user_items.entry_count:
        raise InsufficientDataError(
            Message("No event in this log is positive or negative feedback of a user on an item."),
            hint=Message("To count every row as positive feedback, use {option}.", option=Option("feedback", "any")),
        )
    feedback = _summarize_feedback(partitions, interactions.scale.rating_midpoint)
    user_activity = user_items.get_row_lengths()
    item_popularity = user_items.count_column_entries()
    user_count = int(np.count_nonzero(user_activity))
    item_count = int(np.count_nonzero(item_popularity))
    activity_bins, correlation = _compare_activity_with_popularity(user_items)
    return LogStatistics(
        events=sum(feedback.actions.values()),
        users=user_count,
        items=item_count,
        tags=len(interactions.tags),
        pairs=user_items.entry_count,
        sparsity=1 - user_items.entry_count / (user_count * item_count),
        feedback=feedback,
        activity=compute_degree_distribution(user_activity),
        popularity=compute_degree_distribution(item_popularity),
        activity_against_popularity=activity_bins,
        correlation=correlation,
    )


def _summarize_feedback(partitions: Iterable[EventColumnArrays], rating_midpoint: float | None) -> FeedbackSummary:
    action_counts = np.zeros(len(ACTIONS), np.int64)
    explicit_count = 0
    negative_count = 0
    for columns in partitions:
        has_rating = ~np.isnan(columns.get("rating", np.nan))
        action_counts += np.bincount(columns["action"], minlength=len(ACTIONS))
        explicit_count += int(np.count_nonzero(IS_EXPLICIT_BY_ACTION_CODE[columns["action"]] | has_rating))
        negative_count += int(np.count_nonzero(columns["sign"] < 0))

    feedback_type: FeedbackType = "mixed"
    if explicit_count == action_counts.sum():
        feedback_type = "explicit"
    elif not explicit_count:
        feedback_type = "implicit"
    counts_by_action = dict(zip(ACTIONS, action_counts.tolist(), strict=True))
    sorted_actions = sorted(counts_by_action, key=lambda action: -counts_by_action[action])
    return FeedbackSummary(
        type=feedback_type,
        explicit=explicit_count,
        negative=negative_count,
        actions={action: counts_by_action[action] for action in sorted_actions if counts_by_action[action]},
        rating_middle=rating_midpoint,
    )


def _compare_activity_with_popularity(user_items: CsrMatrix) -> tuple[list[ActivityBin], float | None]:
    """Return bins of users with 1, 2 to 3, 4 to 7 items and so on, and the rank correlation."""
    is_active = user_items.get_row_lengths() > 0
    activity = user_items.get_row_lengths()[is_active]
    entry_popularity = user_items.count_column_entries()[user_items.column_indices]
    mean_popularity = np.add.reduceat(entry_popularity, user_items.offsets[:-1][is_active]) / activity
    bin_indices = np.log2(activity).astype(int)
    bins = []
    for bin_index in np.unique(bin_indices).tolist():
        is_in_bin = bin_indices == bin_index
        activity_bin = ActivityBin(
            min_item_count=2**bin_index,
            max_item_count=2 ** (bin_index + 1) - 1,
            users=int(is_in_bin.sum()),
            popularity=float(mean_popularity[is_in_bin].mean()),
        )
        bins.append(activity_bin)
    has_constant_variable = np.ptp(activity) == 0 or np.ptp(mean_popularity) == 0
    if has_constant_variable:
        return bins, None
    return bins, float(np.corrcoef(_compute_ranks(activity), _compute_ranks(mean_popularity))[0, 1])


def _compute_ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return ranks with ties averaged, up to a constant offset. SciPy's `rankdata` takes half a second to import."""
    _, value_groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    group_ranks: NDArray[np.float64] = counts.cumsum() - counts / 2
    return group_ranks[value_groups]
