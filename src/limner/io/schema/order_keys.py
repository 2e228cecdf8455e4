"""Determines which rows of a log are the lines of one order."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.data.events.record import IDENTITY_ROLES
from limner.io.columns import (
    BoolArray,
    cast_to_text,
    combine_chunks,
    find_present_values,
    normalize_text,
    parse_ids,
    to_bool_array,
)
from limner.io.parsing.rejects import TOTALS_LABEL_PATTERN
from limner.io.schema.roles import RoleMapping
from limner.io.sources.source import RowBatch, RowSource

OrderCodes = NDArray[np.int64]
"""For each line, the index of its order. The indices are consecutive from 0."""

ORDER_FIELD_ROLES = (*IDENTITY_ROLES, "order", "time", "clock", "status", "currency", "payment", "store")
"""The roles, other than amounts, whose values are the same for all lines of an order."""

_SCOPE_ROLES = ("action", "store")
"""An order and its refund share an order id, and two stores may use the same receipt number."""

_KEY_SEPARATOR = "\x1f"  # The ASCII unit separator.
_SCOPE_SAMPLE_LINES = 2_000


class OrderKeyBuilder:
    """Computes a key that is equal for the lines of one order within one export.

    A line that has an item but no order fields at all continues the order above it. Spreadsheets save cells that are
    merged across the lines of an order in that way. In a log without order ids, an order is what one user did at one
    time.
    """

    def __init__(self, source: RowSource, roles: RoleMapping) -> None:
        self._roles = roles
        self._has_nested_lines = source.has_nested_lines
        # In a text file without times, such a line could also be an anonymous sale.
        self._has_continuation_lines = "item" in roles and (source.is_workbook or "time" in roles)
        self._scope_columns: list[str] = []
        self._key_columns = find_order_key_columns(roles)
        if self._key_columns:
            sample = source.first_table[:_SCOPE_SAMPLE_LINES]
            sample = sample.filter(find_present_values(sample[self._key_columns[0]]))
            scope_columns = [roles[role][0] for role in _SCOPE_ROLES if role in roles]
            self._scope_columns = [column for column in scope_columns if find_present_values(sample[column]).all()]

    def compute_keys(self, batch: RowBatch, previous_key: str | None = None) -> pa.Array:
        """Return the key of each line, or null for a line without an order.

        Args:
            batch: The lines.
            previous_key: The key of the line before the batch.
        """
        table = batch.table
        if self._has_nested_lines:
            return cast_to_text(pa.array(batch.line_numbers))
        if not self._key_columns:
            return pa.nulls(len(table), pa.string())
        key_values = [parse_ids(combine_chunks(table[column])).values for column in self._key_columns]
        scopes = [normalize_text(combine_chunks(table[column])).fill_null("") for column in self._scope_columns]
        keys = pc.binary_join_element_wise(str(batch.export_index), *key_values, *scopes, _KEY_SEPARATOR)
        if not (self._has_continuation_lines and keys.null_count):
            return keys
        is_continuation = self._find_continuation_lines(table, to_bool_array(keys.is_null()))
        positions = np.arange(1, len(keys) + 1)  # Position 0 holds `previous_key`.
        first_line_positions = np.maximum.accumulate(np.where(is_continuation, 0, positions))
        return pa.concat_arrays([pa.array([previous_key], pa.string()), keys]).take(first_line_positions)

    def _find_continuation_lines(self, table: pa.Table, lacks_order: BoolArray) -> BoolArray:
        is_continuation = lacks_order.copy()
        for role in ORDER_FIELD_ROLES:
            for column in self._roles.get(role, []):
                is_continuation[is_continuation] = ~find_present_values(table[column].filter(is_continuation))
        items = normalize_text(combine_chunks(table[self._roles["item"][0]].filter(is_continuation)))
        is_continuation[is_continuation] = to_bool_array(
            pc.invert(pc.match_substring_regex(items, TOTALS_LABEL_PATTERN))
        )
        return is_continuation


def find_order_key_columns(roles: RoleMapping) -> list[str]:
    """Return the columns that identify an order: its id, or else the user and the time. It is empty without them."""
    if "order" in roles:
        return roles["order"]
    user_columns = [roles[role][0] for role in IDENTITY_ROLES if role in roles]
    if not user_columns or "time" not in roles:
        return []
    return [user_columns[0], *roles["time"], *roles.get("clock", [])]


def encode_keys(keys: pa.Array) -> OrderCodes:
    """Return consecutive codes for `keys`. Each null gets a code of its own."""
    encoded = pc.dictionary_encode(keys)
    codes = np.array(encoded.indices.fill_null(-1), np.int64)
    codes[codes < 0] = len(encoded.dictionary) + np.arange(keys.null_count)
    return codes


def subdivide_groups(codes: OrderCodes, values: pa.Array) -> OrderCodes:
    """Return codes that are equal for the lines that have equal `codes` and equal `values`. Nulls are equal."""
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    return encode_keys(pa.array(codes * len(encoded.dictionary) + np.asarray(encoded.indices)))


def compute_positions(codes: OrderCodes) -> NDArray[np.int64]:
    """Return the 0-based position of each line among the lines with the same code."""
    sort_order = np.argsort(codes, kind="stable")
    line_counts = np.bincount(codes)
    positions = np.empty(len(codes), np.int64)
    positions[sort_order] = np.arange(len(codes)) - np.repeat(line_counts.cumsum() - line_counts, line_counts)
    return positions
