"""Handles logs in which each order has a row of its own, with its total in the same column as the line amounts."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.io.columns import BoolArray, combine_chunks, flatten_to_text, normalize_text, to_bool_array
from limner.io.parsing.rejects import TOTALS_LABEL_PATTERN
from limner.io.schema.order_sample import OrderSample
from limner.io.schema.roles import RoleMapping
from limner.io.sources.source import RowBatch, RowSource

_MIN_TOTAL_TO_LINES_RATIO = 0.5
"""A row without an item that is worth less than this fraction of the other lines is a fee, not the order's total."""


def has_summary_rows(sample: OrderSample, roles: RoleMapping) -> bool:
    """Return whether most orders with several rows have one row without an item that amounts to the others."""
    if not {"order", "item", "amount"} <= roles.keys() or "order_total" in roles or sample.source.order_level_columns:
        return False
    is_summary = _find_rows_without_items(sample.table, roles["item"][0])
    if not is_summary.any():
        return False
    amounts = np.abs(sample.parse_numbers(roles["amount"], default=0))
    summary_counts = np.bincount(sample.order_codes, is_summary)
    summary_totals = np.bincount(sample.order_codes, np.where(is_summary, amounts, 0))
    line_totals = np.bincount(sample.order_codes, np.where(is_summary, 0, amounts))
    has_several_rows = np.bincount(sample.order_codes) > 1
    is_summarized = (
        (summary_counts == 1) & (line_totals > 0) & (summary_totals > _MIN_TOTAL_TO_LINES_RATIO * line_totals)
    )
    return bool((is_summarized & has_several_rows).sum() * 2 > has_several_rows.sum())


def separate_order_totals(source: RowSource, roles: RoleMapping) -> tuple[RowSource, RoleMapping]:
    """Move the amounts of the summary rows to a column of their own, which gets the role "order_total"."""
    amount_column = roles["amount"][0]
    total_column = f"{amount_column} (summary rows)"
    move_totals = partial(_move_totals, roles["item"][0], amount_column, total_column)
    return source.map_batches(move_totals), roles | {"order_total": [total_column]}


def _find_rows_without_items(table: pa.Table, item_column: str) -> BoolArray:
    items = pc.dictionary_encode(flatten_to_text(combine_chunks(table[item_column])))
    is_label = pc.match_substring_regex(normalize_text(items.dictionary), TOTALS_LABEL_PATTERN)
    return ~to_bool_array(pc.invert(is_label).take(items.indices))


def _move_totals(item_column: str, amount_column: str, total_column: str, batch: RowBatch) -> RowBatch:
    table = batch.table
    is_summary = _find_rows_without_items(table, item_column)
    columns = {name: table[name] for name in table.column_names}
    columns[total_column] = pc.if_else(is_summary, table[amount_column], None)
    columns[amount_column] = pc.if_else(is_summary, None, table[amount_column])
    columns[item_column] = pc.if_else(is_summary, None, table[item_column])
    return replace(batch, table=pa.table(columns))
