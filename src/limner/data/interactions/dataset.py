"""The training set of every model: user histories and item metadata as sparse matrices."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.common.stored_names import StoredAs
from limner.data.interactions.event_matrix import EventMatrix, compute_time_decay
from limner.data.interactions.vocabulary import CodeArray, Vocabulary
from limner.errors import InvalidInputError
from limner.kernels.compilation import Float64Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, concatenate_lazily, encode_pairs, is_in_sorted

EMPTY_VOCABULARY = Vocabulary(pa.array([], pa.string()))


@dataclass(frozen=True)
class UserHistories:
    """Sparse matrices with one row per user. Column indices ascend within each row.

    Attributes:
        positive_items: The items with positive feedback, N(u). Binary, unless `apply_weights` has set its values.
        seen_items: The items with positive or negative feedback.
        tag_counts: How often the user used each tag, uses(u, t).
        attributes: The user's attribute terms, such as gender=F.
        item_events: The individual events behind `positive_items`.
        tag_events: The individual events behind `tag_counts`.
    """

    positive_items: Annotated[CsrMatrix, StoredAs("liked")]
    seen_items: Annotated[CsrMatrix, StoredAs("seen")]
    tag_counts: Annotated[CsrMatrix, StoredAs("tags")]
    attributes: Annotated[CsrMatrix, StoredAs("labels")]
    item_events: Annotated[EventMatrix, StoredAs("item_trail")]
    tag_events: Annotated[EventMatrix, StoredAs("tag_trail")]

    def take_users(self, user_codes: CodeArray) -> UserHistories:
        """Return the histories of `user_codes`, in that order. The code -1 gives an empty history."""
        positive_items = self.positive_items.take_rows(user_codes)
        shares_matrix = self.seen_items is self.positive_items
        return UserHistories(
            positive_items=positive_items,
            seen_items=positive_items if shares_matrix else self.seen_items.take_rows(user_codes),
            tag_counts=self.tag_counts.take_rows(user_codes),
            attributes=self.attributes.take_rows(user_codes),
            item_events=self.item_events.take_rows(user_codes),
            tag_events=self.tag_events.take_rows(user_codes),
        )

    def get_negative_items(self) -> CsrMatrix:
        """Return the entries of `seen_items` that are not in `positive_items`."""
        if self.seen_items.entry_count == self.positive_items.entry_count:
            return CsrMatrix.create_empty(self.seen_items.row_count, self.seen_items.column_count)
        blocks = []
        for start, stop in self.seen_items.get_block_ranges():
            seen_block = self.seen_items.slice_rows(start, stop)
            positive_keys = self.positive_items.slice_rows(start, stop).get_pair_keys()
            blocks.append(seen_block.filter_entries(~is_in_sorted(seen_block.get_pair_keys(), positive_keys)))
        return CsrMatrix.stack_rows(blocks)

    def apply_weights(self, weighted: bool, half_life_days: float | None, include_tags: bool = False) -> UserHistories:
        """Return histories in which the values of `positive_items` are preference strengths.

        Args:
            weighted: If True, the strength of an item is log2(1 + the sum of its decayed event weights). If False, it
                is the decay factor of its latest event.
            half_life_days: The half-life of time decay, or None for no decay. It is ignored without timestamps.
            include_tags: Whether to also apply the weights and the decay to `tag_counts`.
        """
        if not len(self.item_events.ages_days):
            half_life_days = None
        if not (weighted or half_life_days):
            return self

        def compute_strengths(block: EventMatrix) -> NDArray[np.floating]:
            if weighted:
                weight_sums = block.sum_events(weighted=True, half_life_days=half_life_days).values
                return np.asarray(np.log1p(weight_sums) / np.log(2))
            assert half_life_days is not None
            latest_ages_days = np.minimum.reduceat(block.ages_days, np.flatnonzero(block.get_first_event_mask()))
            return compute_time_decay(latest_ages_days, half_life_days)

        block_strengths = map(compute_strengths, self.item_events.iter_blocks())
        strengths = concatenate_lazily(block_strengths, self.positive_items.entry_count, np.float32)
        tag_counts = self.tag_events.sum_events(weighted, half_life_days) if include_tags else self.tag_counts
        return replace(self, positive_items=self.positive_items.with_values(strengths), tag_counts=tag_counts)


@dataclass(frozen=True)
class FeedbackScale:
    """The normalization parameters of a training log, so that later histories can be normalized the same way.

    Attributes:
        rating_midpoint: Ratings below this value are negative feedback.
        unit_weight: The weight of the weakest action in the log. Event weights are divided by it.
        end_time_us: The time of the last event, in microseconds since the epoch.
        has_varied_weights: Whether the log has actions of different weights, or a weight column.
        has_repeatable_actions: Whether the log has implicit feedback. Explicit feedback, such as a rating, is not
            normally repeated for the same item.
    """

    rating_midpoint: Annotated[float | None, StoredAs("rating_middle")] = None
    unit_weight: Annotated[float, StoredAs("unit")] = 1.0
    end_time_us: Annotated[int | None, StoredAs("end")] = None
    has_varied_weights: Annotated[bool, StoredAs("varied")] = False
    has_repeatable_actions: Annotated[bool, StoredAs("repeatable")] = False


@dataclass(frozen=True)
class Interactions:
    """The training set of a model. All matrices are indexed by codes of its vocabularies.

    Attributes:
        users: The user ids.
        items: The item ids, including new items without events.
        tags: The tags that users applied.
        attributes: The user attribute terms, such as gender=F.
        topics: The item categories, and the tags from item files.
        histories: The history of each user.
        tag_items: How often each tag was applied to each item, uses(t, i).
        item_topics: A binary item-by-topic matrix.
        scale: The normalization parameters of the log.
        item_titles: The title of each item, or null. It is empty if no item has one, or if the log has tags.
        has_keyword_tags: Whether the tags are keywords of `item_titles`, which the tag models substitute.
    """

    users: Annotated[Vocabulary, StoredAs("users")]
    items: Annotated[Vocabulary, StoredAs("items")]
    tags: Annotated[Vocabulary, StoredAs("tags")]
    attributes: Annotated[Vocabulary, StoredAs("labels")]
    topics: Annotated[Vocabulary, StoredAs("topics")]
    histories: Annotated[UserHistories, StoredAs("histories")]
    tag_items: Annotated[CsrMatrix, StoredAs("tag_items")]
    item_topics: Annotated[CsrMatrix, StoredAs("item_topics")]
    scale: Annotated[FeedbackScale, StoredAs("scale")]
    item_titles: Annotated[pa.Array, StoredAs("titles", is_optional=True)] = field(
        default_factory=lambda: EMPTY_VOCABULARY.ids
    )
    has_keyword_tags: Annotated[bool, StoredAs("keyword_tags", is_optional=True)] = False

    @classmethod
    def from_matrix(cls, matrix: Any) -> Interactions:
        """Build a training set from a SciPy sparse user-by-item matrix.

        A positive entry is positive feedback with that weight, and a negative entry is negative feedback.

        Raises:
            InvalidInputError: If `matrix` is not two-dimensional, or contains NaN or infinity.
        """
        if matrix.ndim != 2:
            raise InvalidInputError(
                Message("The matrix must have two dimensions, users by items, but it has {count}.", count=matrix.ndim)
            )
        matrix = matrix.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        user_count, item_count = map(int, matrix.shape)
        pattern = CsrMatrix(matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), IMPLICIT_ONES, item_count)
        is_binary = not matrix.nnz or matrix.data.min() == matrix.data.max() == 1
        if is_binary:
            positive_items = seen_items = positive_weights = pattern
        else:
            if not np.isfinite(matrix.data).all():
                raise InvalidInputError(
                    Message("The matrix contains NaN or infinity."),
                    hint=Message("Remove the entries that have no value."),
                )
            positive_weights = pattern.with_values(matrix.data.astype(np.float32)).filter_entries(matrix.data > 0)
            positive_items = positive_weights.with_values(IMPLICIT_ONES)
            seen_items = pattern.filter_entries(matrix.data != 0)
        no_columns = CsrMatrix.create_empty(user_count, 0)
        histories = UserHistories(
            positive_items=positive_items,
            seen_items=seen_items,
            tag_counts=no_columns,
            attributes=no_columns,
            item_events=EventMatrix(positive_weights),
            tag_events=EventMatrix(no_columns),
        )
        return cls(
            users=Vocabulary.from_range(user_count),
            items=Vocabulary.from_range(item_count),
            tags=EMPTY_VOCABULARY,
            attributes=EMPTY_VOCABULARY,
            topics=EMPTY_VOCABULARY,
            histories=histories,
            tag_items=CsrMatrix.create_empty(0, item_count),
            item_topics=CsrMatrix.create_empty(item_count, 0),
            scale=FeedbackScale(),
        )

    @property
    def has_timestamps(self) -> bool:
        return len(self.histories.item_events.ages_days) > 0

    @cached_property
    def popularity(self) -> Float64Array:
        """The number of users with positive feedback on each item."""
        return self.histories.positive_items.sum_columns()

    def remap_histories(self, other: Interactions) -> UserHistories:
        """Translate the histories of `other` to this dataset's codes, dropping unknown items, tags and attributes."""
        item_mapping = self.encode_items(other)
        tag_mapping = self.tags.encode_ids(other.tags.ids)
        attribute_mapping = self.attributes.encode_ids(other.attributes.ids)
        histories = other.histories
        return UserHistories(
            positive_items=histories.positive_items.remap_columns(item_mapping, len(self.items)),
            seen_items=histories.seen_items.remap_columns(item_mapping, len(self.items)),
            tag_counts=histories.tag_counts.remap_columns(tag_mapping, len(self.tags)),
            attributes=histories.attributes.remap_columns(attribute_mapping, len(self.attributes)),
            item_events=histories.item_events.remap_columns(item_mapping, len(self.items)),
            tag_events=histories.tag_events.remap_columns(tag_mapping, len(self.tags)),
        )

    def encode_items(self, other: Interactions) -> CodeArray:
        """Return the code in this dataset of each item of `other`, or -1."""
        return self.items.encode_ids(self.items.coerce_ids(other.items.ids))

    def filter_events(self, event_mask: NDArray[np.bool_], cutoff_age_days: float = 0) -> Interactions:
        """Return the training part of a validation split, with unchanged vocabularies.

        Args:
            event_mask: Whether to keep each entry of `histories.item_events`. Tags on removed items are dropped too.
            cutoff_age_days: The age that becomes the new end of the log. More recent tag events are dropped.
        """
        histories = self.histories
        item_events = histories.item_events.filter_entries(event_mask)
        positive_items = item_events.sum_events().with_values(IMPLICIT_ONES)
        positive_keys = positive_items.get_pair_keys()

        tag_events = histories.tag_events
        tagged_keys = encode_pairs(tag_events.events.get_row_indices(), tag_events.tagged_items)
        tag_mask = is_in_sorted(tagged_keys, positive_keys) | (tag_events.tagged_items < 0)
        if len(tag_events.ages_days):
            tag_mask &= tag_events.ages_days >= cutoff_age_days
        tag_events = tag_events.filter_entries(tag_mask)

        item_events = replace(item_events, ages_days=item_events.ages_days - np.float32(cutoff_age_days))
        tag_events = replace(tag_events, ages_days=tag_events.ages_days - np.float32(cutoff_age_days))

        seen_keys = histories.seen_items.get_pair_keys()
        is_negative = ~is_in_sorted(seen_keys, histories.positive_items.get_pair_keys())
        filtered_histories = UserHistories(
            positive_items=positive_items,
            seen_items=histories.seen_items.filter_entries(is_in_sorted(seen_keys, positive_keys) | is_negative),
            tag_counts=tag_events.sum_events(),
            attributes=histories.attributes,
            item_events=item_events,
            tag_events=tag_events,
        )
        return replace(self, histories=filtered_histories, tag_items=count_tag_items(tag_events, len(self.items)))


def count_tag_items(tag_events: EventMatrix, item_count: int) -> CsrMatrix:
    """Return a tag-by-item matrix of how often each tag was applied to each item."""
    has_item = tag_events.tagged_items >= 0
    tag_codes = tag_events.events.column_indices[has_item]
    item_codes = tag_events.tagged_items[has_item]
    return CsrMatrix.from_pair_counts(tag_codes, item_codes, tag_events.events.column_count, item_count)
