"""Reads the bills of WeChat Pay, which prefix every value with a backtick so that spreadsheets keep it as text."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from limner.io.reject_reasons import RejectCategory
from limner.io.sources.source import RowBatch, RowSource

_SUMMARY_HEADER_PREFIX = "总交易单数"


def strip_backticks(source: RowSource) -> RowSource:
    """Return `source` without the prefixes, if most values of its first row have one."""
    first_row = source.first_table[:1]
    text_columns = [column for column in first_row.columns if pa.types.is_string(column.type)]
    prefix_count = sum(value.startswith("`") for column in text_columns for value in column.drop_null().to_pylist())
    return source.map_batches(_strip_batch) if prefix_count * 2 > first_row.num_columns else source


def _strip_batch(batch: RowBatch) -> RowBatch:
    """Remove the prefixes, and classify the summary, a header line and a line of totals, as a footer."""
    columns = [
        pc.replace_substring_regex(column, r"^\s*`", "") if pa.types.is_string(column.type) else column
        for column in batch.table.columns
    ]
    header_lines = {line.line_number for line in batch.malformed_lines if line.text.startswith(_SUMMARY_HEADER_PREFIX)}
    malformed_lines = [
        replace(line, reason=replace(line.reason, category=RejectCategory.FOOTNOTE))
        if header_lines & {line.line_number, line.line_number - 1}
        else line
        for line in batch.malformed_lines
    ]
    return replace(batch, table=pa.table(columns, batch.table.column_names), malformed_lines=malformed_lines)
