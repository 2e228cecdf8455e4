"""`RowSource`, the common interface of all inputs: batches of raw rows whose columns have no roles yet."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from operator import call
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.engines import get_current_engine
from limner.common.i18n import Message, Text
from limner.errors import InvalidInputError, InvalidParameterError, LimitExceededError, create_unknown_name_error
from limner.io.columns import cast_to_text, combine_chunks
from limner.io.reject_reasons import RejectReason

BATCH_ROWS = 500_000
MAX_COLUMN_COUNT = 2_000
RENAMED_LINE_PREFIX = "line "
"""Starts the name of a line table's column, if the order table that it is joined with has that name too."""


class AmbiguousLinesError(InvalidInputError):
    """Several arrays could be the order lines. Its `value` lists the item column that selects each of them."""


class NoRowsError(InvalidInputError):
    """A source has no data rows. Among several files or sheets, such a source is skipped."""

    @classmethod
    def from_source_name(cls, source_name: str) -> "NoRowsError":
        """Create the error with its standard message."""
        return cls(Message("{source} has no rows.", source=source_name))


@dataclass(frozen=True)
class MalformedLine:
    """A line of text that cannot be split into the columns of its source."""

    line_number: int
    reason: RejectReason
    text: str


@dataclass(frozen=True)
class RowBatch:
    """Consecutive rows of one file.

    Attributes:
        table: The raw values.
        line_numbers: The 1-based line or row number of each row in its file.
        malformed_lines: The lines in this range that could not be split into columns.
        file_index: The index of the file among those of the source.
        file_name: The name of that file, if the source combines several.
        export_index: Identifies the export that the rows belong to; the part files of one table are one export.
            Equal rows within an export are repeated events, and equal rows in two exports are duplicates.
    """

    table: pa.Table
    line_numbers: NDArray[np.int64]
    malformed_lines: list[MalformedLine] = field(default_factory=list)
    file_index: int = 0
    file_name: str | None = None
    export_index: int = 0


BatchReader = Callable[[], Iterator[RowBatch]]
"""Reads batches, from the first one on every call."""


@dataclass(frozen=True)
class SourceShard:
    """Consecutive batches that any process with access to the files can read independently."""

    read: BatchReader
    batch_count: int


class _StartedRead(NamedTuple):
    """The first batch, and an iterator that yields the reader positioned after it exactly once."""

    first_batch: RowBatch
    unclaimed_reader: Iterator[Iterator[RowBatch]]


@dataclass(frozen=True)
class RowSource:
    """A table of raw values that can be read in batches, any number of times.

    Attributes:
        name: The name in messages.
        layout: A description of the format for users, such as "CSV, UTF-8, comma-separated".
        read: Reads all batches.
        separator: The field separator, for delimited text.
        has_header: Whether the columns have names. Otherwise they are named by their 1-based positions.
        batch_count: An estimate for the progress bar. Inference treats 1 as "the first batch is the whole source".
        file_digesters: For each file, a function that computes the digest of its content.
        has_typed_numbers: Whether Limner itself converted numbers to text, so that their decimal mark is a point.
        notes: Notes for the import audit.
        schema: The schema, if the source has rows and it is known without reading them.
        shards: The same batches as `read` yields, if the source can be read by several processes.
        casts_context_to_text: Whether columns without a role are stored as text, whatever their type.
        is_workbook: Whether it is an Excel sheet, in which cells may be merged.
        is_json: Whether it is JSON, whose columns are the keys that happen to occur.
        digest_prefix: Distinguishes the sheets of one workbook in the file digest, which workspaces store.
        column_paths: The dotted path of each column that was extracted from nested data, by column name.
        has_nested_lines: Whether each record was expanded to one row per order line. Its rows share a line number.
        order_level_columns: The columns whose value belongs to the record, and is repeated on each of its lines.
        is_table_version: Whether it is one version of a table, and so repeats the rows of the earlier versions.
    """

    name: str
    layout: Text
    read: BatchReader
    separator: str | None = None
    has_header: bool = True
    batch_count: int | None = None
    file_digesters: list[Callable[[], str]] = field(default_factory=list)
    has_typed_numbers: bool = False
    notes: list[Text] = field(default_factory=list)
    schema: pa.Schema | None = None
    shards: list[SourceShard] = field(default_factory=list)
    casts_context_to_text: bool = False
    is_workbook: bool = False
    is_json: bool = False
    digest_prefix: str = ""
    column_paths: dict[str, str] = field(default_factory=dict)
    has_nested_lines: bool = False
    order_level_columns: frozenset[str] = frozenset()
    is_table_version: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached first batch and its open reader out when the source is sent to an executor."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, _StartedRead)}

    @property
    def is_distributed(self) -> bool:
        """Whether the executors of the current engine read the shards."""
        return bool(self.shards) and get_current_engine().worker_count > 1

    @property
    def first_table(self) -> pa.Table:
        """The rows of the first batch, from which roles and formats are inferred."""
        return self._started_read.first_batch.table

    @cached_property
    def columns(self) -> list[str]:
        """The column names."""
        return list(self.first_table.column_names)

    def iter_batches(self) -> Iterator[RowBatch]:
        """Yield all batches. The first batch is cached, and the first full pass continues the reader that read it."""
        first_batch, unclaimed_reader = self._started_read
        yield first_batch
        remaining_batches = next(unclaimed_reader, None)
        if remaining_batches is None:
            remaining_batches = islice(self._read_batches(), 1, None)  # Reads again, skipping the first batch.
        yield from remaining_batches

    def rename_columns(self, names: list[str]) -> "RowSource":
        """Return this source with `names` as its header."""

        def read_renamed_batches() -> Iterator[RowBatch]:
            return (replace(batch, table=batch.table.rename_columns(names)) for batch in self.read())

        return replace(self, read=read_renamed_batches, has_header=True, schema=None, shards=[])

    def map_batches(self, convert: Callable[[RowBatch], RowBatch]) -> "RowSource":
        """Return this source with `convert` applied to each batch, also in its shards."""
        shards = [replace(shard, read=partial(_convert_batches, convert, shard.read)) for shard in self.shards]
        return replace(self, read=partial(_convert_batches, convert, self.iter_batches), schema=None, shards=shards)

    def compute_digests(self) -> list[str]:
        """Return a SHA-256 digest of each file, or one digest of all rows if the source has no files."""
        digesters = self.file_digesters or [self._compute_row_digest]
        if not self.shards:
            return [compute_digest() for compute_digest in digesters]
        title = Message("Checking {source}", source=self.name)
        try:
            return list(get_current_engine().map_tasks(call, digesters, title, single_threaded=True))
        except FileNotFoundError as error:
            hint = Message("Keep the log on storage that every executor mounts at the same path.")
            raise create_missing_file_error(str(error.filename), hint if self.is_distributed else None) from None

    def _compute_row_digest(self) -> str:
        digest = hashlib.sha256(repr(self.columns).encode())
        for batch in self.iter_batches():
            for column in batch.table.columns:
                text = cast_to_text(combine_chunks(column)).fill_null("\0")
                single_list = pa.ListArray.from_arrays([0, len(text)], text)
                digest.update(pc.binary_join(single_list, "\x1f")[0].as_buffer())
        return digest.hexdigest()

    @cached_property
    def _started_read(self) -> _StartedRead:
        batches = self._read_batches()
        first_batch = next(batches, None)
        if first_batch is None:
            raise NoRowsError.from_source_name(self.name)
        return _StartedRead(first_batch, iter([batches]))

    def _read_batches(self) -> Iterator[RowBatch]:
        with translate_read_errors(self.name):
            yield from self.read()


def _convert_batches(convert: Callable[[RowBatch], RowBatch], read: BatchReader) -> Iterator[RowBatch]:
    return map(convert, read())


def create_missing_file_error(path: str, hint: str | None = None) -> InvalidInputError:
    """Return the error for an input file that does not exist."""
    return InvalidInputError(Message("{path}: no such file.", path=path), hint=hint, value=path)


def create_unknown_name_in_source_error(
    source_name: str, kind: str, name: str, known_names: Iterable[str], *, parameter: str
) -> InvalidParameterError:
    """Return the error for a column, sheet or table that a source does not have. See `create_unknown_name_error`."""
    return InvalidParameterError(
        Message('{source} has no {kind} "{name}".', source=source_name, kind=kind, name=name),
        hint=create_unknown_name_error(kind, name, known_names).hint,
        parameter=parameter,
        value=name,
    )


@contextmanager
def translate_read_errors(source_name: str) -> Iterator[None]:
    """Convert the exceptions that readers raise for a damaged file to `InvalidInputError`."""
    try:
        yield
    except (OSError, EOFError, BadZipFile, zlib.error, pa.ArrowInvalid) as error:
        raise InvalidInputError(
            Message(
                "{source} cannot be read; it may be damaged or truncated. {cause}", source=source_name, cause=str(error)
            )
        ) from None


def make_unique_column_names(source_name: str, header: list[str]) -> list[str]:
    """Return column names that are unique ignoring case. An unnamed column is named by its 1-based position.

    Raises:
        LimitExceededError: If there are more than `MAX_COLUMN_COUNT` columns.
    """
    if len(header) > MAX_COLUMN_COUNT:
        raise LimitExceededError(
            Message(
                "{source} has {count:,} columns; the limit is {limit:,}.",
                source=source_name,
                count=len(header),
                limit=MAX_COLUMN_COUNT,
            )
        )
    names_by_key: dict[str, str] = {}
    for position, raw_name in enumerate(header, start=1):
        name = " ".join(raw_name.split()) or str(position)
        while name.casefold() in names_by_key:
            name = f"{name} ({position})"
        names_by_key[name.casefold()] = name
    return list(names_by_key.values())
