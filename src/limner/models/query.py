"""The users to score. A query carries their histories, so a model can also score users that it was not trained on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message, Option
from limner.common.time_units import SECONDS_PER_DAY, SECONDS_PER_MINUTE
from limner.data.interactions.dataset import Interactions, UserHistories
from limner.data.interactions.event_matrix import EventMatrix
from limner.data.interactions.vocabulary import CodeArray
from limner.errors import InvalidParameterError
from limner.kernels.csr import IMPLICIT_ONES

_MINUTES_PER_DAY = SECONDS_PER_DAY // SECONDS_PER_MINUTE
_NO_AGES = np.empty(0, np.float32)


@dataclass(frozen=True)
class ScoringQuery:
    """A batch of users with the histories to score them from.

    Attributes:
        user_ids: The id to report for each user.
        user_indices: Each user's index in the training data, or -1.
        histories: One row per user, encoded with the vocabularies of the training data.
        uses_training_histories: Whether `histories` come from the training data, in which case a model may reuse
            what it precomputed for these users.
    """

    user_ids: pa.Array
    user_indices: CodeArray
    histories: UserHistories
    uses_training_histories: bool

    @classmethod
    def from_user_indices(
        cls, interactions: Interactions, user_indices: CodeArray, user_ids: pa.Array | None = None
    ) -> ScoringQuery:
        """Create a query from training histories. `user_ids` is required if `user_indices` contains -1."""
        if user_ids is None:
            user_ids = interactions.users.ids.take(user_indices)
        histories = interactions.histories.take_users(user_indices)
        return cls(user_ids, user_indices, histories, uses_training_histories=True)

    @classmethod
    def from_log(
        cls, interactions: Interactions, users: Iterable[object] | None, history_log: Interactions
    ) -> ScoringQuery:
        """Create a query from the histories in `history_log`, for the given `users` or all of its users.

        If the log has no user attributes, those in the training data `interactions` are used.
        """
        user_ids = history_log.users.ids if users is None else history_log.users.coerce_ids(users).unique()
        histories = interactions.remap_histories(history_log).take_users(history_log.users.encode_ids(user_ids))
        user_indices = interactions.users.encode_ids(interactions.users.coerce_ids(user_ids))
        if not len(history_log.attributes):
            histories = replace(histories, attributes=interactions.histories.attributes.take_rows(user_indices))
        return cls(user_ids, user_indices, histories, uses_training_histories=False)

    @classmethod
    def from_item_history(
        cls,
        interactions: Interactions,
        users: Iterable[object] | None,
        items: Iterable[object],
        tags: Iterable[object] | None,
    ) -> ScoringQuery:
        """Create a query for one user from a list of items. Unknown items and tags are ignored.

        Args:
            interactions: The training data.
            users: The id of the user as a list of one, or None for an anonymous user.
            items: The item ids, with the latest last.
            tags: The user's tags. By default, the tags of `items`.

        Raises:
            InvalidParameterError: If `users` does not have exactly one element.
        """
        user_ids = interactions.users.coerce_ids([None] if users is None else users)
        if len(user_ids) != 1:
            raise InvalidParameterError(
                Message(
                    "A list of items is the history of one user, but {count:,} users were given.", count=len(user_ids)
                ),
                hint=Message("For several users, pass a log as {option}.", option=Option("history")),
                parameter="history",
            )
        item_indices = interactions.items.encode_ids(interactions.items.coerce_ids(items))
        item_indices = item_indices[item_indices >= 0]
        # The events are spaced one minute apart, which preserves their order with almost no time decay.
        ages_days = (np.arange(len(item_indices))[::-1] / _MINUTES_PER_DAY).astype(np.float32)
        item_events = EventMatrix.from_events(
            np.zeros_like(item_indices),
            item_indices,
            shape=(1, len(interactions.items)),
            weights=IMPLICIT_ONES,
            ages_days=ages_days if interactions.has_timestamps else _NO_AGES,
        )
        user_items = item_events.sum_events().with_values(IMPLICIT_ONES)

        if tags is None:
            tag_entries = np.flatnonzero(np.isin(interactions.tag_items.column_indices, user_items.column_indices))
            # The tag of an entry is its row, which a binary search finds without expanding all row indices.
            tag_indices = (
                np.searchsorted(interactions.tag_items.offsets, tag_entries, side="right").astype(np.int32) - 1
            )
        else:
            tag_indices = interactions.tags.encode_ids(interactions.tags.coerce_ids(tags))
        tag_indices = tag_indices[tag_indices >= 0]
        tag_events = EventMatrix.from_events(
            np.zeros_like(tag_indices),
            tag_indices,
            shape=(1, len(interactions.tags)),
            weights=IMPLICIT_ONES,
            ages_days=_NO_AGES,
        )

        user_indices = interactions.users.encode_ids(user_ids)
        histories = UserHistories(
            positive_items=user_items,
            seen_items=user_items,
            tag_counts=tag_events.sum_events(),
            attributes=interactions.histories.attributes.take_rows(user_indices),
            item_events=item_events,
            tag_events=tag_events,
        )
        return cls(user_ids, user_indices, histories, uses_training_histories=False)

    def take_users(self, row_indices: CodeArray) -> ScoringQuery:
        """Return the query of the given rows of this query."""
        return ScoringQuery(
            self.user_ids.take(row_indices),
            self.user_indices[row_indices],
            self.histories.take_users(row_indices),
            self.uses_training_histories,
        )

    def slice_users(self, start: int, stop: int) -> ScoringQuery:
        """Return the query of a range of rows. `stop` may exceed the row count."""
        return self.take_users(np.arange(start, min(stop, len(self.user_indices)), dtype=np.int32))
