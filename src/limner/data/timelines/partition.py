"""One partition of a log as columnar arrays, sorted by user and then by time."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.array_files import read_table_file
from limner.common.threads import map_in_threads
from limner.common.time_units import MICROSECONDS_PER_SECOND
from limner.data.events.actions import ACTIONS
from limner.data.events.feedback import compute_feedback_signs, encode_actions, get_numeric_column
from limner.data.events.record import DERIVED_ROLES, MULTI_VALUE_SEPARATOR, ROLE_TYPES, TOPIC_ROLES, FeedbackMode
from limner.data.events.spelling import match_terms
from limner.data.timelines.item_terms import ItemTermTable
from limner.kernels.compilation import Int64Array, UInt32Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.kernels.event_ranges import NO_TIME

TEXT_ROLES = ("item", "order", "payment", "campaign", "title", *TOPIC_ROLES)
NUMERIC_ROLES = ("amount", "discount", "subsidy", "quantity", "rating", "weight", "duration")


@dataclass(frozen=True)
class TextDictionary:
    """The dictionary of a dictionary-encoded text column.

    Attributes:
        values: The value of each code. A missing value has a code too, whose value is null.
        is_multi_valued: Whether a value may consist of several terms. Otherwise each value is one term.
    """

    values: pa.Array
    is_multi_valued: bool = False
    # Holds the result of split_terms. In Python 3.11, cached_property would make all threads share one lock.
    _split_cache: list[tuple[pa.Array, CsrMatrix]] = field(default_factory=list, repr=False, compare=False)
    _derived_cache: dict[str, TextDictionary] = field(default_factory=dict, repr=False, compare=False)

    def derive_dictionary(self, role: str, item_terms: ItemTermTable) -> TextDictionary:
        """Return the dictionary that maps the codes of this item dictionary to their `role`. The result is cached."""
        if role not in self._derived_cache:
            dictionary = TextDictionary(item_terms.get_values(role, self.values), is_multi_valued=True)
            self._derived_cache.setdefault(role, dictionary)
        return self._derived_cache[role]

    def split_terms(self) -> tuple[pa.Array, CsrMatrix]:
        """Return the distinct terms and a value-by-term matrix. The result is cached."""
        if not self._split_cache:
            self._split_cache.append(self._build_term_matrix())
        return self._split_cache[0]

    def match_values(self, query_terms: tuple[str, ...], exact_match: bool) -> NDArray[np.bool_]:
        """Return whether each value has any of `query_terms`. Unless `exact_match`, case and width are ignored."""
        terms, value_terms = self.split_terms()
        if exact_match:
            is_matching_term = pc.is_in(terms, pa.array(query_terms, pa.string()))
        else:
            is_matching_term = match_terms(terms, query_terms)
        matches = value_terms.filter_entries(np.asarray(is_matching_term)[value_terms.column_indices])
        return np.asarray(matches.get_row_lengths() > 0)

    def _build_term_matrix(self) -> tuple[pa.Array, CsrMatrix]:
        if not self.is_multi_valued:
            is_valid = np.asarray(self.values.is_valid())
            term_codes = np.where(is_valid, is_valid.cumsum() - 1, -1)
            return self.values.drop_null(), CsrMatrix.from_one_hot(term_codes, int(is_valid.sum()))
        term_lists = pc.split_pattern(self.values, MULTI_VALUE_SEPARATOR)
        encoded_terms = term_lists.flatten().dictionary_encode()
        terms = encoded_terms.dictionary
        value_codes = np.asarray(pc.list_parent_indices(term_lists))
        term_codes = np.asarray(encoded_terms.indices)
        return terms, CsrMatrix.from_pair_counts(value_codes, term_codes, len(term_lists), len(terms))


TextColumn = tuple[UInt32Array, TextDictionary]
"""The code of each event, and the dictionary of the codes."""


@dataclass(frozen=True)
class Timelines:
    """The time-ordered events of a group of users.

    Attributes:
        users: The user ids, in no particular order. A null id groups all anonymous events.
        offsets: User `u` has the events from `offsets[u]` up to `offsets[u + 1]`.
        columns: One array per column, under the names that timeline files store. `action` is an index into `ACTIONS`,
            and `sign` the feedback sign. If the events have timestamps, `time` is UTC microseconds and `local` is
            wall-clock seconds, both since the epoch. The rest are those of `NUMERIC_ROLES` and, as codes, of
            `TEXT_ROLES` that the events have.
        dictionaries: The dictionary of each text column.
        path: The file that has exactly these timelines, if any. Only the path is then sent to remote tasks.
        item_terms: Provides the columns of `DERIVED_ROLES`, which are not stored per event.
    """

    users: pa.Array
    offsets: Int64Array
    columns: dict[str, NDArray[Any]]
    dictionaries: dict[str, TextDictionary]
    path: Path | None = None
    item_terms: ItemTermTable | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path:
            return Timelines.load, (self.path, self.item_terms)
        return Timelines, (self.users, self.offsets, self.columns, self.dictionaries, None, self.item_terms)

    @classmethod
    def from_events(
        cls, events: pa.Table, timezone: str, rating_midpoint: float | None, feedback: FeedbackMode
    ) -> Timelines:
        """Encode an event table, and sort it by user and time. Columns that are entirely null are omitted."""
        populated_roles = {role for role in events.column_names if events[role].null_count < len(events)}
        dictionaries: dict[str, TextDictionary] = {}

        def convert_role(role: str) -> dict[str, NDArray[Any]]:
            if role == "action":
                action_codes = encode_actions(events)
                ratings = get_numeric_column(events, "rating")
                weights = get_numeric_column(events, "weight")
                signs = compute_feedback_signs(action_codes, ratings, rating_midpoint, feedback, weights)
                return {"action": action_codes, "sign": signs}
            if role == "time":
                return _convert_times(events["time"], timezone)
            if role in NUMERIC_ROLES:
                return {role: np.asarray(events[role])}
            column = events[role] if role in populated_roles else pa.chunked_array([pa.nulls(len(events), pa.string())])
            encoded = _dictionary_encode_with_nulls(column)
            dictionaries[role] = TextDictionary(encoded.dictionary, is_multi_valued=role in TOPIC_ROLES)
            return {role: np.asarray(encoded.indices).view(np.uint32)}

        included_roles = populated_roles | {"user", "action"}
        roles = [role for role in ("time", "user", "action", *TEXT_ROLES, *NUMERIC_ROLES) if role in included_roles]
        columns = {name: array for arrays in map_in_threads(convert_role, roles) for name, array in arrays.items()}
        users = dictionaries.pop("user").values
        offsets, event_order = _group_by_user(columns.pop("user"), len(users), columns.pop("time_order", None))
        names = list(columns)
        # Popping frees each unsorted column as soon as its sorted copy exists.
        sorted_columns = map_in_threads(lambda name: columns.pop(name).take(event_order, mode="clip"), names)
        return cls(users, offsets, dict(zip(names, sorted_columns, strict=True)), dictionaries)

    @classmethod
    def from_inactive_users(cls, users: pa.Array) -> Timelines:
        """Return timelines in which `users` have no events."""
        empty_columns = {"action": np.empty(0, np.uint8), "sign": np.empty(0, np.int8)}
        return cls(users, np.zeros(len(users) + 1, np.int64), empty_columns, {})

    @classmethod
    def load(cls, path: Path, item_terms: ItemTermTable | None = None) -> Timelines:
        """Memory-map an Arrow file that holds the result of `to_storage_table`."""
        table = read_table_file(path)
        event_lists = table["events"].chunk(0)
        columns = {}
        dictionaries = {}
        for name in event_lists.type.value_type.names:
            array = event_lists.values.field(name)
            if name in TEXT_ROLES:
                dictionaries[name] = TextDictionary(array.dictionary, is_multi_valued=name in TOPIC_ROLES)
                array = array.indices
            columns[name] = np.asarray(array)
        return cls(table["user"].chunk(0), np.asarray(event_lists.offsets), columns, dictionaries, path, item_terms)

    @property
    def event_count(self) -> int:
        return int(self.offsets[-1])

    def get_text_column(self, role: str) -> TextColumn | None:
        """Return a stored text column or one of `DERIVED_ROLES`, or None if the events lack it."""
        if role in self.dictionaries:
            return self.columns[role], self.dictionaries[role]
        if role in DERIVED_ROLES and self.item_terms and "item" in self.dictionaries:
            return self.columns["item"], self.dictionaries["item"].derive_dictionary(role, self.item_terms)
        return None

    def to_storage_table(self) -> pa.Table:
        """Return the format that `load` reads: one row per user, with a list of event structs."""
        arrays = [self._to_arrow_array(name) for name in self.columns]
        events = pa.StructArray.from_arrays(arrays, list(self.columns))
        return pa.table({"user": self.users, "events": pa.LargeListArray.from_arrays(self.offsets, events)})

    def to_event_table(self, roles: Collection[str]) -> pa.Table:
        """Decode to one row per event, with `user`, `action` and the time, text and numeric columns in `roles`."""
        columns = {
            "user": self.users.take(self.get_event_user_indices()),
            "action": pa.array(ACTIONS).take(self.columns["action"]),
        }
        for role in ("time", *TEXT_ROLES, *NUMERIC_ROLES):
            if role in roles:
                columns[role] = self._decode_column(role)
        return pa.table(columns)

    def get_event_user_indices(self) -> NDArray[np.uint32]:
        """Return the index in `users` of each event's user."""
        return np.repeat(np.arange(len(self.users), dtype=np.uint32), np.diff(self.offsets))

    def iter_chunks(self, events_per_chunk: int) -> Iterator[Timelines]:
        """Yield consecutive zero-copy slices of whole users, with about `events_per_chunk` events each."""
        target_offsets = np.arange(events_per_chunk, self.event_count, events_per_chunk)
        boundaries = sorted({0, *np.searchsorted(self.offsets, target_offsets).tolist(), len(self.users)})
        return (self.slice_users(start, stop) for start, stop in pairwise(boundaries))

    def slice_users(self, start: int, stop: int) -> Timelines:
        """Return the users from index `start` up to `stop`, without copying their events."""
        start_event, stop_event = self.offsets[[start, stop]]
        columns = {name: array[start_event:stop_event] for name, array in self.columns.items()}
        offsets = self.offsets[start : stop + 1] - start_event
        return Timelines(self.users[start:stop], offsets, columns, self.dictionaries, item_terms=self.item_terms)

    def select_users(self, user_ids: pa.Array) -> Timelines:
        """Return the users who are in `user_ids`, with dictionaries reduced to the values that they use."""
        user_indices = np.flatnonzero(np.asarray(pc.is_in(self.users, user_ids)))
        # `locate_entries` uses only the offsets, so any per-event array can serve as the column indices.
        event_layout = CsrMatrix(self.offsets, self.columns["action"], IMPLICIT_ONES, column_count=0)
        offsets, event_indices = event_layout.locate_entries(user_indices)
        columns = {name: array[event_indices] for name, array in self.columns.items()}
        dictionaries = {}
        for name, dictionary in self.dictionaries.items():
            used_codes, new_codes = np.unique(columns[name], return_inverse=True)
            columns[name] = new_codes.astype(np.uint32)
            dictionaries[name] = TextDictionary(dictionary.values.take(used_codes), dictionary.is_multi_valued)
        return Timelines(self.users.take(user_indices), offsets, columns, dictionaries, item_terms=self.item_terms)

    def without_caches(self) -> Timelines:
        """Return a shallow copy whose dictionaries have their own, empty caches, which are freed with the copy."""
        dictionaries = {
            name: TextDictionary(dictionary.values, dictionary.is_multi_valued)
            for name, dictionary in self.dictionaries.items()
        }
        return replace(self, dictionaries=dictionaries)

    def _to_arrow_array(self, name: str) -> pa.Array:
        if name in self.dictionaries:
            return pa.DictionaryArray.from_arrays(self.columns[name], self.dictionaries[name].values, safe=False)
        return pa.array(self.columns[name])

    def _decode_column(self, role: str) -> pa.Array:
        array = self.columns.get(role)
        if array is None:
            return pa.nulls(self.event_count, ROLE_TYPES[role])
        if role in TEXT_ROLES:
            return self.dictionaries[role].values.take(array)
        return pa.array(array, ROLE_TYPES[role], mask=np.isnan(array) | (array == NO_TIME))


def to_epoch_microseconds(timestamp: datetime) -> int:
    """Convert a timezone-aware `timestamp` to microseconds since the epoch, without rounding errors."""
    return (timestamp - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def _convert_times(times: pa.ChunkedArray, timezone: str) -> dict[str, NDArray[Any]]:
    """Return the columns `time` and `local`, and the sort permutation `time_order` unless `times` already ascend."""
    times_us = np.asarray(times.cast(pa.int64()).fill_null(NO_TIME))
    local_times_us = pc.local_timestamp(times.cast(pa.timestamp("us", timezone))).cast(pa.int64()).fill_null(0)
    arrays = {"time": times_us, "local": np.asarray(local_times_us, np.int64) // np.int64(MICROSECONDS_PER_SECOND)}
    if not np.all(times_us[1:] >= times_us[:-1]):
        arrays["time_order"] = np.argsort(times_us)
    return arrays


def _group_by_user(
    user_codes: NDArray[np.uint32], user_count: int, time_order: NDArray[np.intp] | None
) -> tuple[Int64Array, NDArray[np.intp]]:
    """Return the offsets of the users, and the permutation that sorts events by user and then by `time_order`."""
    if time_order is not None:
        user_codes = user_codes[time_order]
    user_events = CsrMatrix.from_one_hot(user_codes, user_count).to_transposed()  # a stable counting sort
    if time_order is None:
        return user_events.offsets, user_events.column_indices.astype(np.intp)
    return user_events.offsets, time_order[user_events.column_indices]


def _dictionary_encode_with_nulls(column: pa.ChunkedArray) -> pa.DictionaryArray:
    chunks = pc.dictionary_encode(column, null_encoding="encode").chunks
    codes = pa.concat_arrays([chunk.indices for chunk in chunks])
    dictionary = chunks[-1].dictionary  # the last dictionary has the values of all chunks
    return pa.DictionaryArray.from_arrays(codes, dictionary, safe=False)
