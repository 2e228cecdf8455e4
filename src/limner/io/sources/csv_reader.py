"""Reads CSV with Arrow, tracking the line number of every row, including the malformed ones."""

import codecs
import csv
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from limner.common.i18n import Message
from limner.errors import InvalidInputError, LimitExceededError
from limner.io.columns import combine_chunks, contains_byte
from limner.io.reject_reasons import RejectCategory, RejectReason
from limner.io.sources.source import MalformedLine, RowBatch
from limner.io.sources.stray_quotes import has_consecutive_rows, merges_rows
from limner.io.sources.text import TextFile, translate_decoding_errors

BLOCK_BYTES = 16 * 2**20
MAX_ROW_BYTES = 16 * 2**20

_UNUSED_SEPARATOR = "\x1f"  # Makes the CSV reader return each line as one field.
_UTF8_COMPATIBLE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig")
_MAX_REPAIRED_ROW_LENGTH = 100_000
_READ_AHEAD_BLOCKS = 3
_WRONG_FIELD_COUNT = Message("expected {expected_count:,} fields, found {field_count:,}")


def read_line_batches(file: TextFile, skip_line_count: int = 0) -> Iterator[RowBatch]:
    """Read whole lines as the single column `line`."""
    return read_csv_batches(file, _UNUSED_SEPARATOR, skip_line_count, ["line"])


def read_csv_batches(
    file: TextFile, separator: str, skip_line_count: int, column_names: list[str]
) -> Iterator[RowBatch]:
    """Read the rows after the first `skip_line_count` lines as string columns, in blocks of `BLOCK_BYTES`."""
    if len(file.get_head_lines(skip_line_count + 1)) <= skip_line_count and not file.is_head_truncated:
        return
    builder = _BatchBuilder(file.name, separator, column_names, skip_line_count)
    allows_quotes = separator != _UNUSED_SEPARATOR
    read_options = arrow_csv.ReadOptions(
        use_threads=False,  # Arrow reports the numbers of invalid rows only when it parses on one thread.
        block_size=BLOCK_BYTES,
        skip_rows=skip_line_count,
        column_names=column_names,
        encoding="utf8" if file.encoding in _UTF8_COMPATIBLE_ENCODINGS else file.encoding,
    )
    parse_options = arrow_csv.ParseOptions(
        delimiter=separator,
        quote_char='"' if allows_quotes else False,
        newlines_in_values=allows_quotes,
        ignore_empty_lines=False,
        invalid_row_handler=builder.record_invalid_row,
    )
    convert_options = arrow_csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.string()))
    with translate_decoding_errors(file.name, file.encoding), file.open_stream() as stream:
        block_count = 0
        try:
            for record_batch in arrow_csv.open_csv(stream, read_options, parse_options, convert_options):
                block_count += 1
                yield builder.build_batch(pa.Table.from_batches([record_batch]))
        except pa.ArrowInvalid:
            # With string columns and a handler for invalid rows, only bad bytes and an overlong row remain as causes.
            _decode_blocks(file, block_count + _READ_AHEAD_BLOCKS)
            raise _create_row_size_error(file.name) from None
    if builder.pending_invalid_rows:
        yield builder.build_batch(pa.table([pa.array([], pa.string())] * len(column_names), column_names))


def _decode_blocks(file: TextFile, block_count: int) -> None:
    """Raise `UnicodeError` if the first `block_count` blocks of `file` are not valid in its encoding."""
    decoder = codecs.getincrementaldecoder(file.encoding)()
    with file.open_stream() as stream:
        for _ in range(block_count):
            block = stream.read(BLOCK_BYTES)
            decoder.decode(block, final=not block)


def _create_row_size_error(source_name: str) -> LimitExceededError:
    return LimitExceededError(
        Message("{source} has a row larger than 16 MB, or an unclosed quote.", source=source_name)
    )


def build_field_count_reject(line_number: int, text: str, field_count: int, expected_count: int) -> MalformedLine:
    """Describe a line with the wrong number of fields. A line with a single field may be a footnote."""
    category = RejectCategory.FOOTNOTE if field_count == 1 else RejectCategory.INVALID
    arguments = {"field_count": field_count, "expected_count": expected_count}
    return MalformedLine(line_number, RejectReason(_WRONG_FIELD_COUNT, arguments, category), text)


class _BatchBuilder:
    """Merges Arrow's valid and invalid rows into batches with line numbers.

    Arrow counts records, not lines, and a record spans several lines if a quoted field contains newlines.
    """

    def __init__(self, source_name: str, separator: str, column_names: list[str], skip_line_count: int) -> None:
        self.pending_invalid_rows: list[arrow_csv.InvalidRow] = []
        self._source_name = source_name
        self._separator = separator
        self._column_names = column_names
        self._consumed_record_count = skip_line_count
        self._consumed_line_count = skip_line_count

    def record_invalid_row(self, row: arrow_csv.InvalidRow) -> str:
        """Handle Arrow's callback for a row with the wrong number of fields."""
        self.pending_invalid_rows.append(row)
        return "skip"

    def build_batch(self, table: pa.Table) -> RowBatch:
        """Build a batch from the next valid rows and the invalid rows among or directly after them."""
        invalid_rows = self._pop_invalid_rows(len(table))
        # Only the first record of a batch can have started in the previous block, and so be longer than a block.
        row_sizes = [table.slice(0, 1).nbytes, *(len(row.text) for row in invalid_rows[:1])]
        if max(row_sizes) > MAX_ROW_BYTES:
            raise _create_row_size_error(self._source_name)
        is_valid = np.ones(len(table) + len(invalid_rows), bool)
        invalid_indices = [row.number - self._consumed_record_count - 1 for row in invalid_rows]  # Numbers are 1-based.
        is_valid[invalid_indices] = False

        lines_per_record = np.ones(len(is_valid), np.int64)
        lines_per_record[~is_valid] += np.array([row.text.count("\n") for row in invalid_rows], np.int64)
        newline_counts_by_column = {
            column_index: np.asarray(pc.count_substring(column, "\n"))
            for column_index, column in enumerate(table.columns)
            if contains_byte(combine_chunks(column), "\n")
        }
        for newline_counts in newline_counts_by_column.values():
            lines_per_record[is_valid] += newline_counts
        line_numbers = self._consumed_line_count + 1 + np.cumsum(lines_per_record) - lines_per_record
        self._consumed_record_count += len(is_valid)
        self._consumed_line_count += int(lines_per_record.sum())

        for column_index, newline_counts in newline_counts_by_column.items():
            self._check_merged_rows(table, column_index, newline_counts > 0, line_numbers[is_valid])
        if not invalid_rows:
            return RowBatch(table, line_numbers)
        invalid_rows_by_line = dict(zip(line_numbers[~is_valid].tolist(), invalid_rows, strict=True))
        for line_number, row in invalid_rows_by_line.items():
            if has_consecutive_rows(row.text, self._separator, len(self._column_names)):
                raise self._create_stray_quote_error(line_number)
        return self._repair_invalid_rows(table, line_numbers[is_valid], invalid_rows_by_line)

    def _pop_invalid_rows(self, valid_row_count: int) -> list[arrow_csv.InvalidRow]:
        """Remove the pending rows of the current batch. Arrow reads ahead, so later ones may be pending too."""
        pending_rows = self.pending_invalid_rows
        next_record_number = self._consumed_record_count + valid_row_count + 1
        popped_count = 0
        for row in pending_rows:
            if row.number > next_record_number + popped_count:
                break
            popped_count += 1
        popped_rows = pending_rows[:popped_count]
        del pending_rows[:popped_count]
        return popped_rows

    def _repair_invalid_rows(
        self, table: pa.Table, line_numbers: np.ndarray, invalid_rows_by_line: dict[int, arrow_csv.InvalidRow]
    ) -> RowBatch:
        """Append the rows whose extra fields are all empty, drop blank rows, and report the others as malformed."""
        column_count = len(self._column_names)
        repaired_rows_by_line = {}
        malformed_lines = []
        for line_number, row in invalid_rows_by_line.items():
            reader = csv.reader([row.text[:_MAX_REPAIRED_ROW_LENGTH]], delimiter=self._separator, skipinitialspace=True)
            fields = next(reader, [])
            has_only_empty_extras = len(fields) >= column_count and not "".join(fields[column_count:]).strip()
            if has_only_empty_extras and len(row.text) < _MAX_REPAIRED_ROW_LENGTH:
                repaired_rows_by_line[line_number] = fields[:column_count]
            elif "".join(fields).strip():
                malformed_lines.append(
                    build_field_count_reject(line_number, row.text, row.actual_columns, column_count)
                )
        if repaired_rows_by_line:
            repaired_columns = [list(values) for values in zip(*repaired_rows_by_line.values(), strict=True)]
            table = pa.concat_tables([table, pa.table(repaired_columns, self._column_names)])
            line_numbers = np.append(line_numbers, list(repaired_rows_by_line))
        return RowBatch(table, line_numbers, malformed_lines)

    def _check_merged_rows(
        self, table: pa.Table, column_index: int, is_multiline: np.ndarray, line_numbers: np.ndarray
    ) -> None:
        """Raise if a multi-line value of a column consists of rows. Those have as many separators as one row."""
        separator_counts = np.asarray(pc.count_substring(table.column(column_index), self._separator))
        row_indices = np.flatnonzero(is_multiline & (separator_counts >= max(table.num_columns - 1, 1)))
        records = zip(*(column.to_pylist() for column in table.take(row_indices).columns), strict=True)
        for row_index, fields in zip(row_indices, records, strict=True):
            if merges_rows(fields, column_index, self._separator):
                raise self._create_stray_quote_error(int(line_numbers[row_index]))

    def _create_stray_quote_error(self, line_number: int) -> InvalidInputError:
        return InvalidInputError(
            Message(
                "{source}: line {line} has an unclosed quote, so the following rows are read as one value.",
                source=self._source_name,
                line=line_number,
            ),
            hint=Message("Close or remove the quote."),
        )
