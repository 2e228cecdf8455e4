"""Events as integer-encoded arrays, from which any subset of a log quickly becomes a training set."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Message, Option
from limner.common.threads import map_in_threads
from limner.common.time_units import MICROSECONDS_PER_DAY
from limner.data.events.actions import ACTIONS
from limner.data.events.feedback import (
    IS_EXPLICIT_BY_ACTION_CODE,
    clip_event_weights,
    compute_feedback_signs,
    encode_actions,
    get_numeric_column,
    infer_rating_midpoint,
)
from limner.data.events.record import Events, FeedbackMode
from limner.data.interactions.dataset import (
    EMPTY_VOCABULARY,
    FeedbackScale,
    Interactions,
    UserHistories,
    count_tag_items,
)
from limner.data.interactions.event_matrix import NO_AGES, EventMatrix, take_unless_empty
from limner.data.interactions.multi_value import EntityAttributes, MultiValueDictionary
from limner.data.interactions.vocabulary import CodeArray, Vocabulary
from limner.errors import InsufficientDataError
from limner.kernels.compilation import Float32Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, encode_pairs, is_in_sorted
from limner.kernels.event_ranges import NO_TIME

MODEL_INPUT_ROLES = ("user", "item", "action", "time", "tag", "rating", "weight", "category", "title")
"""The event columns that models use."""

_IS_DECISIVE_BY_ACTION_CODE = np.array([semantics.is_decisive for semantics in ACTIONS.values()])
_WEIGHT_BY_ACTION_CODE = np.array([semantics.weight for semantics in ACTIONS.values()], np.float32)
_MAX_TIME_US = np.iinfo(np.int64).max


class _EncodedEntities(NamedTuple):
    """The users or the items of a training set, with their attributes or topics as terms.

    Attributes:
        vocabulary: The user or item ids.
        event_codes: The code in `vocabulary` of each event.
        terms: The attribute terms or the topics.
        term_matrix: A binary entity-by-term matrix.
    """

    vocabulary: Vocabulary
    event_codes: CodeArray
    terms: Vocabulary
    term_matrix: CsrMatrix


@dataclass(frozen=True)
class EncodedEvents:
    """The events of a log that have a user. Each array has one element per event, and is None if the log lacks it.

    Attributes:
        users: The users of the events and of the user files.
        items: The items of the events and of the item files.
        tags: The dictionary of `tag_codes`.
        user_attributes: The attributes from the user files.
        item_topics: The categories and tags from the item files. Its dictionary also decodes `category_codes`.
        titles: The dictionary of `title_codes`.
        file_titles: The rows of the item files that have a title, with the columns `item` and `title`.
        feedback: How events are classified as positive or negative feedback.
        user_codes: Codes in `users`.
        item_codes: Codes in `items`, or -1.
        action_codes: Indices into `ACTIONS`.
        tag_codes: Value codes in `tags`, or -1.
        category_codes: Value codes in `item_topics.dictionary`, or -1.
        title_codes: Codes in `titles`, or -1. A log with tags needs no titles.
        ratings: The rating, or NaN.
        weights: The user-provided weight, or NaN.
        times_us: Microseconds since the epoch, or `NO_TIME`.
    """

    users: Vocabulary
    items: Vocabulary
    tags: MultiValueDictionary
    user_attributes: EntityAttributes
    item_topics: EntityAttributes
    titles: Vocabulary
    file_titles: pa.Table | None
    feedback: FeedbackMode
    user_codes: CodeArray
    item_codes: CodeArray
    action_codes: NDArray[np.uint8]
    tag_codes: CodeArray | None
    category_codes: CodeArray | None
    title_codes: CodeArray | None
    ratings: NDArray[np.float64] | None
    weights: NDArray[np.float64] | None
    times_us: NDArray[np.int64] | None

    @classmethod
    def from_events(cls, events: Events) -> EncodedEvents:
        """Encode a log, dropping its anonymous events.

        Raises:
            InsufficientDataError: If the log has no users or no items.
        """
        _require_users_and_items(events)
        table = events.table.select([role for role in MODEL_INPUT_ROLES if events.has_role(role)])
        if table["user"].null_count:
            table = table.filter(table["user"].is_valid())
        event_count = len(table)
        user_table = pa.table({"user": table["user"][:0]}) if events.users is None else events.users
        item_table = pa.table({"item": table["item"][:0]}) if events.items is None else events.items

        # The ids of the events come first, followed by those of the user or item table.
        user_ids = pa.chunked_array(table["user"].chunks + user_table["user"].chunks, pa.string())
        item_ids = pa.chunked_array(table["item"].chunks + item_table["item"].chunks, pa.string())
        (users, user_codes), (items, item_codes) = map_in_threads(Vocabulary.encode_column, [user_ids, item_ids])

        tags, tag_codes = MultiValueDictionary.encode_columns(_select_columns(table, "tag"))

        attribute_table = user_table.drop_columns("user")
        attribute_prefixes = [f"{name}=" for name in attribute_table.column_names]
        attributes, attribute_codes = MultiValueDictionary.encode_columns(attribute_table.columns, attribute_prefixes)
        attribute_users = np.tile(user_codes[event_count:], attribute_table.num_columns)

        item_topic_columns = _select_columns(item_table, "category", "tag")
        topic_columns = item_topic_columns + _select_columns(table, "category")
        topics, topic_codes = MultiValueDictionary.encode_columns(topic_columns)
        topic_items = np.tile(item_codes[event_count:], len(item_topic_columns))

        roles = table.column_names
        title_columns = [] if "tag" in roles else _select_columns(table, "title")
        titles, title_codes = Vocabulary.encode_column(title_columns[0]) if title_columns else (EMPTY_VOCABULARY, None)
        has_file_titles = "title" in item_table.column_names and "tag" not in roles
        return cls(
            users=users,
            items=items,
            tags=tags,
            user_attributes=EntityAttributes(attribute_users, attribute_codes, attributes),
            item_topics=EntityAttributes(topic_items, topic_codes[: len(topic_items)], topics),
            titles=titles,
            file_titles=item_table.select(["item", "title"]).drop_null() if has_file_titles else None,
            feedback=events.feedback,
            user_codes=user_codes[:event_count],
            item_codes=item_codes[:event_count],
            action_codes=encode_actions(table),
            tag_codes=tag_codes if "tag" in roles else None,
            category_codes=topic_codes[len(topic_items) :] if "category" in roles else None,
            title_codes=title_codes,
            ratings=get_numeric_column(table, "rating"),
            weights=get_numeric_column(table, "weight"),
            times_us=np.asarray(table["time"]).astype("M8[us]").view(np.int64) if "time" in roles else None,
        )

    def filter_events(self, mask: NDArray[np.bool_]) -> EncodedEvents:
        """Return the events for which `mask` is True, with unchanged vocabularies."""

        def filter_optional(values: NDArray[Any] | None) -> NDArray[Any] | None:
            return None if values is None else values[mask]

        return replace(
            self,
            user_codes=self.user_codes[mask],
            item_codes=self.item_codes[mask],
            action_codes=self.action_codes[mask],
            tag_codes=filter_optional(self.tag_codes),
            category_codes=filter_optional(self.category_codes),
            title_codes=filter_optional(self.title_codes),
            ratings=filter_optional(self.ratings),
            weights=filter_optional(self.weights),
            times_us=filter_optional(self.times_us),
        )

    def to_interactions(self, reference_scale: FeedbackScale | None = None) -> Interactions:
        """Build a training set. Events that `filter_events` removed affect nothing in it, not even its vocabularies.

        Args:
            reference_scale: The scale of a training log, by which ratings, weights and ages are normalized. By default
                the scale is inferred from these events.
        """
        rating_midpoint = reference_scale.rating_midpoint if reference_scale else None
        if rating_midpoint is None:
            rating_midpoint = infer_rating_midpoint(self.ratings)
        signs = compute_feedback_signs(self.action_codes, self.ratings, rating_midpoint, self.feedback, self.weights)
        has_feedback = signs != 0
        events = self if has_feedback.all() else self.filter_events(has_feedback)
        return events._build_interactions(signs[has_feedback] > 0, rating_midpoint, reference_scale)

    def _build_interactions(
        self, is_positive: NDArray[np.bool_], rating_midpoint: float | None, reference_scale: FeedbackScale | None
    ) -> Interactions:
        """Build a training set from events that are all either positive or negative feedback."""
        users, user_codes, attributes, user_attributes = self._encode_users()
        items, item_codes, topics, item_topics = self._encode_items()
        shape = (len(users), len(items))

        has_item = item_codes >= 0
        pair_counts = CsrMatrix.from_pair_counts(user_codes[has_item], item_codes[has_item], *shape)
        positive_items = seen_items = pair_counts.with_values(IMPLICIT_ONES)
        if not is_positive.all():
            pair_keys = encode_pairs(user_codes, item_codes)
            negative_keys = self._find_negative_pairs(pair_keys, is_positive, has_item)
            positive_items = seen_items.filter_entries(~is_in_sorted(seen_items.get_pair_keys(), negative_keys))
            is_positive = is_positive & ~is_in_sorted(pair_keys, negative_keys)

        scale, weights = self._compute_weights(is_positive, rating_midpoint, reference_scale)
        end_time_us, ages_days = self._compute_ages(reference_scale)

        if len(weights) or len(ages_days) or not is_positive.all():
            event_indices = np.flatnonzero(is_positive & has_item)
            item_events = EventMatrix.from_events(
                user_codes[event_indices],
                item_codes[event_indices],
                shape,
                take_unless_empty(weights, event_indices),
                take_unless_empty(ages_days, event_indices),
            )
        else:  # the events of a pair are indistinguishable, so one entry with their count represents them
            may_have_repeats = pair_counts.entry_count < len(user_codes)
            item_events = EventMatrix(pair_counts if may_have_repeats else positive_items)

        positive_tag_values = np.empty(0, np.int32) if self.tag_codes is None else self.tag_codes[is_positive]
        tags, source_indices, tag_codes = self.tags.explode_values(positive_tag_values)
        tag_event_indices = np.flatnonzero(is_positive)[source_indices]
        tag_events = EventMatrix.from_events(
            user_codes[tag_event_indices],
            tag_codes,
            (len(users), len(tags)),
            take_unless_empty(weights, tag_event_indices),
            take_unless_empty(ages_days, tag_event_indices),
            item_codes[tag_event_indices],
        )

        histories = UserHistories(
            positive_items=positive_items,
            seen_items=seen_items,
            tag_counts=tag_events.sum_events(),
            attributes=user_attributes,
            item_events=item_events,
            tag_events=tag_events,
        )
        return Interactions(
            users=users,
            items=items,
            tags=tags,
            attributes=attributes,
            topics=topics,
            histories=histories,
            tag_items=count_tag_items(tag_events, len(items)),
            item_topics=item_topics,
            scale=replace(scale, end_time_us=end_time_us),
            item_titles=self._find_item_titles(items, item_codes),
        )

    def _find_item_titles(self, items: Vocabulary, item_codes: CodeArray) -> pa.Array:
        """Return each item's title in the item files, or else its most frequent one in these events."""
        titles = pa.nulls(len(items), pa.string())
        if self.title_codes is not None:
            has_title = (item_codes >= 0) & (self.title_codes >= 0)
            counts = CsrMatrix.from_pair_counts(
                item_codes[has_title], self.title_codes[has_title], len(items), len(self.titles)
            )
            sorted_counts = counts.with_values(counts.get_explicit_values()).sort_by_value()
            first_entries = pa.array(sorted_counts.offsets[:-1], mask=sorted_counts.get_row_lengths() == 0)
            titles = self.titles.ids.take(pa.array(sorted_counts.column_indices).take(first_entries))
        if self.file_titles is not None:
            file_titles = self.file_titles["title"].take(pc.index_in(items.ids, self.file_titles["item"]))
            titles = pc.coalesce(file_titles.combine_chunks(), titles)
        return titles if titles.null_count < len(titles) else EMPTY_VOCABULARY.ids

    def _encode_users(self) -> _EncodedEntities:
        """Restrict the users to those with an event or an attribute."""
        event_count = len(self.user_codes)
        has_value = self.user_attributes.value_codes >= 0
        used_codes = np.append(self.user_codes, self.user_attributes.entity_codes[has_value])
        users, user_codes = self.users.restrict_to_codes(used_codes)
        attributes, user_attributes = self.user_attributes.build_term_matrix(
            user_codes[event_count:], self.user_attributes.value_codes[has_value], len(users)
        )
        return _EncodedEntities(users, user_codes[:event_count], attributes, user_attributes)

    def _encode_items(self) -> _EncodedEntities:
        """Restrict the items to those with an event or a topic."""
        event_count = len(self.item_codes)
        described_items = np.where(self.item_topics.value_codes >= 0, self.item_topics.entity_codes, -1)
        items, item_codes = self.items.restrict_to_codes(np.append(self.item_codes, described_items))
        if self.category_codes is None:
            topic_items = item_codes[event_count:]
            topic_values = self.item_topics.value_codes
        else:
            topic_items = item_codes
            topic_values = np.append(self.category_codes, self.item_topics.value_codes)
        topics, item_topics = self.item_topics.build_term_matrix(topic_items, topic_values, len(items))
        return _EncodedEntities(items, item_codes[:event_count], topics, item_topics)

    def _compute_weights(
        self, is_positive: NDArray[np.bool_], rating_midpoint: float | None, reference_scale: FeedbackScale | None
    ) -> tuple[FeedbackScale, Float32Array]:
        """Return the scale without its end time, and the weight of each event, which is empty if all weights are 1."""
        positive_actions = np.flatnonzero(np.bincount(self.action_codes[is_positive], minlength=1))
        action_weights = _WEIGHT_BY_ACTION_CODE[positive_actions]
        uses_weights = self.feedback == "signed" and len(action_weights) > 0
        has_varied_weights = uses_weights and bool(
            action_weights.min() < action_weights.max() or self.weights is not None
        )
        if reference_scale:
            unit_weight = reference_scale.unit_weight
        else:
            unit_weight = float(action_weights.min()) if uses_weights else 1.0

        weights = IMPLICIT_ONES
        if has_varied_weights or (uses_weights and action_weights[0] != unit_weight):
            weights = _WEIGHT_BY_ACTION_CODE[self.action_codes] / np.float32(unit_weight)
            if self.weights is not None:
                weights *= clip_event_weights(self.weights)
        scale = FeedbackScale(
            rating_midpoint=rating_midpoint,
            unit_weight=unit_weight,
            has_varied_weights=has_varied_weights,
            has_repeatable_actions=not IS_EXPLICIT_BY_ACTION_CODE[positive_actions].all(),
        )
        return scale, weights

    def _compute_ages(self, reference_scale: FeedbackScale | None) -> tuple[int | None, Float32Array]:
        """Return the end time of the log, and the age of each event in days, which is empty without timestamps.

        An event without a timestamp gets the age of the oldest event.
        """
        reference_end_us = reference_scale.end_time_us if reference_scale else None
        if self.times_us is None:
            return reference_end_us, NO_AGES
        known_times_us = self.times_us[self.times_us != NO_TIME]
        if not len(known_times_us):
            return reference_end_us, NO_AGES
        end_time_us = max(int(known_times_us.max()), reference_end_us or NO_TIME)
        ages_us = end_time_us - np.maximum(self.times_us, known_times_us.min())
        return end_time_us, (ages_us / MICROSECONDS_PER_DAY).astype(np.float32)

    def _find_negative_pairs(
        self, pair_keys: NDArray[np.int64], is_positive: NDArray[np.bool_], has_item: NDArray[np.bool_]
    ) -> NDArray[np.int64]:
        """Return the sorted keys of the pairs with a negative event that no later decisive positive event overrides."""
        is_negative = ~is_positive & has_item
        negative_keys, key_indices = np.unique(pair_keys[is_negative], return_inverse=True)
        if self.times_us is None or not len(negative_keys):
            return negative_keys

        # A negative event without a timestamp may be the most recent one, so nothing overrides it.
        negative_times_us = self.times_us[is_negative]
        negative_times_us = np.where(negative_times_us == NO_TIME, _MAX_TIME_US, negative_times_us)
        latest_negative_us = np.full(len(negative_keys), NO_TIME)
        np.maximum.at(latest_negative_us, key_indices, negative_times_us)

        is_decisive = is_positive & _IS_DECISIVE_BY_ACTION_CODE[self.action_codes]
        decisive_keys = pair_keys[is_decisive]
        match_indices = np.searchsorted(negative_keys, decisive_keys).clip(max=len(negative_keys) - 1)
        is_same_pair = negative_keys[match_indices] == decisive_keys
        is_later = self.times_us[is_decisive] > latest_negative_us[match_indices]
        return np.delete(negative_keys, match_indices[is_same_pair & is_later])


def _require_users_and_items(events: Events) -> None:
    if not events.has_role("user"):
        missing_role = "user"
        message = Message("Recommendations need users and items, and this log has no users.")
    elif not events.has_role("item"):
        missing_role = "item"
        message = Message("Recommendations need users and items, and this log has no items.")
    else:
        return
    option = Option("columns", {missing_role: "NAME"})
    hint = Message("If a column has their ids, specify it with {option}.", option=option)
    raise InsufficientDataError(message, hint=hint, parameter="columns")


def _select_columns(table: pa.Table, *roles: str) -> list[pa.ChunkedArray]:
    """Return the columns for those of `roles` that `table` has."""
    return [table[role] for role in roles if role in table.column_names]
