"""Splits the title cell of an order report, which lists all items of the order, into one line per item."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.io.columns import cast_to_text, combine_chunks, normalize_text, to_bool_array
from limner.io.schema.column_names import EVENT_COLUMN_NAMES
from limner.io.schema.roles import find_candidate_columns
from limner.io.sources.repetition import repeat_rows
from limner.io.sources.source import RowBatch, RowSource

_TITLE_NAMES = ("全部商品名称", EVENT_COLUMN_NAMES["title"][0])
_ITEM_COUNT_NAMES = ("宝贝种类 商品种类 商品种类数 商品种数",)
_QUANTITY_NAME = "商品数量"
_SEPARATOR_PATTERNS = (";", "；", "，", ",", "、", "[;；，,]")
_UNIT_COUNT_PATTERN = r"\s*[(（](?P<count>\d{1,6})\s*[件个份盒]?[)）]$"  # Youzan writes "茶杯(2件)".
_NUMBER_PATTERN = r"^\d{1,9}(\.0*)?$"


def split_title_lists(source: RowSource) -> RowSource:
    """Return `source` with one row per item, if it has one row per order and identifies items only by their titles.

    A cell is split only into as many parts as a count column states. Without such a column, it is split only if each
    part is also the whole title of another row. So a title that merely contains a comma stays whole.
    """

    def find_column(names: tuple[str, ...]) -> str | None:
        return next(iter(find_candidate_columns(source.columns, names)), None)

    title_column = find_column(_TITLE_NAMES)
    order_column = find_column(EVENT_COLUMN_NAMES["order"])
    count_column = find_column(_ITEM_COUNT_NAMES)
    has_line_columns = find_column((*EVENT_COLUMN_NAMES["item"], *EVENT_COLUMN_NAMES["price"]))
    if title_column is None or order_column is None or (has_line_columns and count_column is None):
        return source
    order_ids = normalize_text(combine_chunks(source.first_table[order_column])).drop_null()
    if len(order_ids.unique()) < len(order_ids):
        return source

    batch_titles = (normalize_text(combine_chunks(batch.table[title_column])) for batch in source.iter_batches())
    distinct_titles = pa.chunked_array(titles.unique() for titles in batch_titles).unique().drop_null()
    lacks_unit_counts = pc.match_substring_regex(distinct_titles, _UNIT_COUNT_PATTERN).false_count
    has_unit_counts = title_column == _TITLE_NAMES[0] and not lacks_unit_counts
    quantity_column = find_column(EVENT_COLUMN_NAMES["quantity"]) or (_QUANTITY_NAME if has_unit_counts else None)
    splitter = _TitleSplitter(
        source_name=source.name,
        title_column=title_column,
        count_column=count_column,
        quantity_column=quantity_column,
        known_titles=distinct_titles,
        has_unit_counts=has_unit_counts,
    )
    has_lists = len(splitter.split_titles(distinct_titles, None).flatten()) > len(distinct_titles)
    if not (count_column or has_unit_counts or has_lists):
        return source
    return replace(
        source.map_batches(splitter.split_batch),
        has_nested_lines=True,
        order_level_columns=frozenset(source.columns) - {title_column, quantity_column},
    )


@dataclass(frozen=True)
class _TitleSplitter:
    """See `split_title_lists`. With `has_unit_counts`, each item ends with its quantity in parentheses."""

    source_name: str
    title_column: str
    count_column: str | None
    quantity_column: str | None
    known_titles: pa.Array
    has_unit_counts: bool

    def split_batch(self, batch: RowBatch) -> RowBatch:
        columns = {name: combine_chunks(batch.table[name]) for name in batch.table.column_names}
        item_counts = _parse_counts(columns[self.count_column]) if self.count_column else None
        title_lists = self.split_titles(normalize_text(columns.pop(self.title_column)).fill_null(""), item_counts)
        row_counts = np.asarray(pc.list_value_length(title_lists), np.int64)
        columns = repeat_rows(self.source_name, columns, row_counts)
        titles = pc.utf8_trim_whitespace(title_lists.flatten())
        columns[self.title_column] = titles
        if self.quantity_column and self.has_unit_counts:
            columns[self.title_column] = pc.replace_substring_regex(titles, _UNIT_COUNT_PATTERN, "")
            columns[self.quantity_column] = pc.struct_field(pc.extract_regex(titles, _UNIT_COUNT_PATTERN), "count")
        elif self.quantity_column:
            # The report has only the quantity of the whole order, which is divided evenly to keep its sum.
            line_counts = np.repeat(row_counts, row_counts)
            quantities = cast_to_text(columns[self.quantity_column])
            even_shares = cast_to_text(pa.array(_parse_counts(quantities) / line_counts, from_pandas=True))
            columns[self.quantity_column] = pc.if_else(line_counts > 1, even_shares, quantities)
        table = pa.table(dict.fromkeys(batch.table.column_names) | columns)  # In the original order.
        return replace(batch, table=table, line_numbers=np.repeat(batch.line_numbers, row_counts))

    def split_titles(self, titles: pa.Array, item_counts: np.ndarray | None) -> pa.Array:
        """Return the list of items in each title."""
        title_lists = pa.ListArray.from_arrays(np.arange(len(titles) + 1, dtype=np.int32), titles)
        for pattern in reversed(_SEPARATOR_PATTERNS):  # The first separator that fits is applied last, and wins.
            parts = pc.split_pattern_regex(titles, pattern)
            part_counts = np.asarray(pc.list_value_length(parts))
            if item_counts is not None:
                is_list = part_counts == item_counts
            else:
                part_titles = pc.utf8_trim_whitespace(parts.flatten())
                is_item = pc.is_in(part_titles, self.known_titles)
                if self.has_unit_counts:
                    is_item = pc.match_substring_regex(part_titles, _UNIT_COUNT_PATTERN)
                is_list = part_counts == np.bincount(pc.list_parent_indices(parts), to_bool_array(is_item), len(titles))
            title_lists = pc.if_else(is_list & (part_counts > 1), parts, title_lists)
        return title_lists


def _parse_counts(column: pa.Array) -> np.ndarray:
    """Parse whole numbers as floats, with NaN for any other value."""
    text = normalize_text(column)
    return np.asarray(pc.if_else(pc.match_substring_regex(text, _NUMBER_PATTERN), text, None).cast(pa.float64()))
