"""Reads basket files, in which each line lists the items of one order."""

import csv
import hashlib
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message
from limner.io.sources.csv_reader import read_line_batches
from limner.io.sources.source import RowBatch, RowSource
from limner.io.sources.text import TextFile

_ITEM_SEPARATORS = (",", "\t", ";", "|", "，")
_MIN_DISTINCT_BASKET_SIZES = 3
_FILE_HASH_LENGTH = 8


def detect_basket_separator(lines: list[str]) -> str:
    """Return the first of the usual separators that occurs in `lines`, or a space if none does."""
    for separator in _ITEM_SEPARATORS:
        if any(separator in line for line in lines):
            return separator
    return " "


def is_basket_file(lines: list[str]) -> bool:
    """Return whether the number of fields per line varies too much for a table."""
    separator = detect_basket_separator(lines)
    if separator == " " and any(map(str.isalpha, "".join(lines))):
        return False  # Words separated by spaces are more likely prose or titles than item ids.
    line_counts_by_size = Counter(line.strip().strip(separator).count(separator) for line in lines if line.strip())
    if len(line_counts_by_size) < _MIN_DISTINCT_BASKET_SIZES:
        return False
    has_majority_size = max(line_counts_by_size.values()) * 2 > line_counts_by_size.total()
    return not has_majority_size


def open_baskets(file: TextFile, separator: str) -> RowSource:
    """Open a basket file as a source with the columns `basket` and `item`, and one row per item."""
    # A basket id is a hash of the file plus the line number, so that ids from different files do not collide.
    file_hash = hashlib.sha256(file.head.encode()).hexdigest()[:_FILE_HASH_LENGTH]

    def read_batches() -> Iterator[RowBatch]:
        for batch in read_line_batches(file):
            baskets = _split_lines(batch.table["line"].combine_chunks(), separator)
            items = pc.utf8_trim_whitespace(baskets.flatten())
            is_present = np.asarray(pc.not_equal(items, ""))
            basket_indices = np.asarray(pc.list_parent_indices(baskets))[is_present]
            line_numbers = batch.line_numbers[basket_indices]
            basket_ids = pc.binary_join_element_wise(file_hash, pa.array(line_numbers).cast(pa.string()), "-")
            table = pa.table({"basket": basket_ids, "item": items.filter(is_present)})
            yield RowBatch(table, line_numbers, batch.malformed_lines)

    layout = Message("Text, {encoding}, one basket per line; each item counts as a row", encoding=file.encoding_title)
    return RowSource(file.name, layout, read_batches)


def _split_lines(lines: pa.Array, separator: str) -> pa.Array:
    if not pc.match_substring(lines, '"').true_count:
        return pc.split_pattern(lines, separator)
    baskets = (next(csv.reader([line], delimiter=separator), []) for line in lines.to_pylist())
    return pa.array(baskets, pa.list_(pa.string()))
