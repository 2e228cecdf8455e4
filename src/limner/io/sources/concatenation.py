"""Combines several files or sheets into one source, so that formats are inferred from all of them together."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial

import pyarrow as pa

from limner.common.i18n import Message, PluralMessage
from limner.common.timezones import split_header_timezone
from limner.errors import InvalidInputError
from limner.io.columns import combine_chunks, flatten_to_text
from limner.io.schema.column_names import EVENT_COLUMN_NAMES, normalize_name
from limner.io.schema.roles import find_candidate_columns
from limner.io.sources.source import BatchReader, RowBatch, RowSource, SourceShard, translate_read_errors

_MIN_SHARED_COLUMN_FRACTION = Fraction(2, 3)
_AFTER_SALES_PATTERN = r"(?i)refund|return|shipment|review|退款|退货|售后|发货|评价"
_UNIT_PATTERN = r"[(\[【]\s*([^)\]】]*?)\s*[)\]】]$"
_SELECT_FILES_HINT = Message('Specify one file, or select files of one kind with a pattern such as "orders-*.csv".')

_ColumnsByKey = dict[str, str]
"""The column names of a file, keyed by their normalized form."""


@dataclass(frozen=True)
class FileSource:
    """One file, or one sheet of a workbook.

    Attributes:
        source: Its rows.
        compute_digest: Computes the digest of its content.
        partition_values: The constant columns that its Hive-style directory names define.
        is_part_file: Whether it is one part of a table, rather than an independent export.
    """

    source: RowSource
    compute_digest: Callable[[], str]
    partition_values: dict[str, str | None]
    is_part_file: bool

    @cached_property
    def arrow_schema(self) -> pa.Schema | None:
        """The schema of its batches, or None if it has no rows."""
        with translate_read_errors(self.source.name):
            return self.source.schema or next((batch.table.schema for batch in self.source.read()), None)

    @cached_property
    def columns(self) -> _ColumnsByKey:
        """Its columns. Of two names with one normalized form, the second is its own key."""
        columns: _ColumnsByKey = {}
        for name in dict.fromkeys([*self.partition_values, *(self.arrow_schema.names if self.arrow_schema else [])]):
            key = normalize_name(name)
            columns[key if key and key not in columns else f" {name}"] = name
        return columns


def group_by_columns(files: list[FileSource]) -> list[list[FileSource]]:
    """Group the files that have rows by their columns. The first file of each group is its widest.

    A file needs only most of those columns, since later exports may have gained a few. JSON logs of events
    need not be subsets, since the keys depend on the types of event in each file.
    """
    groups: list[list[FileSource]] = []
    for file in sorted(files, key=lambda file: -len(file.columns)):  # Roles are inferred from the first batch.
        if not file.columns:
            continue
        if group := next((group for group in groups if _is_same_table(file, group[0])), None):
            group.append(file)
        else:
            groups.append([file])
    return groups


def _is_same_table(file: FileSource, widest: FileSource) -> bool:
    if has_most_columns(file.columns, widest.columns):
        return True
    shared_keys = file.columns.keys() & widest.columns.keys()
    are_json_logs = file.source.is_json and widest.source.is_json and has_role_column(shared_keys, "action")
    return are_json_logs and len(shared_keys) >= _MIN_SHARED_COLUMN_FRACTION * len(file.columns)


def has_most_columns(columns: Collection[str], all_columns: Collection[str]) -> bool:
    """Return whether `columns` are a large enough subset of `all_columns` to be an earlier form of the same table."""
    return set(columns) <= set(all_columns) and len(columns) >= _MIN_SHARED_COLUMN_FRACTION * len(all_columns)


def has_role_column(columns: Collection[str], *roles: str) -> bool:
    """Return whether one of `columns` has a name that is recognized for one of `roles`."""
    return any(find_candidate_columns(columns, EVENT_COLUMN_NAMES[role]) for role in roles)


def is_after_sales_name(name: str) -> bool:
    """Return whether the name of a file or sheet says that it lists refunds, shipments or reviews, not orders."""
    return bool(re.search(_AFTER_SALES_PATTERN, name))


def create_different_columns_error(name: str, groups: list[list[FileSource]]) -> InvalidInputError:
    """Return the error for files that cannot be combined, naming one of each of the first two `groups`."""
    return InvalidInputError(
        Message(
            "{source}: {file} and {other_file} have different columns.",
            source=name,
            file=groups[1][0].source.name,
            other_file=groups[0][0].source.name,
        ),
        hint=_SELECT_FILES_HINT,
    )


def concatenate_sources(name: str, files: list[FileSource]) -> RowSource:
    """Return one source with the rows of `files`, which are a group from `group_by_columns`.

    Raises:
        InvalidInputError: If the header of a column states different units or time zones in two files.
    """
    widest = files[0]
    if len(files) == 1 and not widest.partition_values:
        return replace(widest.source, file_digesters=[widest.compute_digest])
    _check_equal_units(name, files)
    typed_columns = _find_typed_columns(files)
    columns = widest.columns.copy()
    for file in files:
        columns |= {key: column for key, column in file.columns.items() if key not in columns}

    readers: list[BatchReader] = []
    shards: list[SourceShard] = []
    for file_index, file in enumerate(files):
        source = file.source
        aligner = _BatchAligner(
            file_index=file_index,
            file_name=source.name,
            export_index=0 if file.is_part_file else file_index + 1,  # All part files share export 0.
            column_mapping={column: file.columns.get(key) for key, column in columns.items()},
            partition_values=file.partition_values,
            typed_columns=typed_columns,
        )
        readers.append(partial(aligner.read_batches, source.read))
        shards += [SourceShard(partial(aligner.read_batches, shard.read), shard.batch_count) for shard in source.shards]

    def read_all_batches() -> Iterator[RowBatch]:
        for read_batches in readers:
            yield from read_batches()

    sources = [file.source for file in files]
    widest_source = widest.source
    return replace(
        widest_source,
        name=name,
        layout=PluralMessage(
            "{count:,} file or sheet; {layout}",
            "{count:,} files or sheets; {layout}",
            count=len(sources),
            layout=widest_source.layout,
        ),
        read=read_all_batches,
        has_typed_numbers=widest_source.separator is None,
        batch_count=sum(source.batch_count or 1 for source in sources),
        file_digesters=[file.compute_digest for file in files],
        notes=list(dict.fromkeys(note for source in sources for note in source.notes)),
        schema=None,
        shards=shards if all(source.shards for source in sources) else [],
        casts_context_to_text=True,
    )


def _check_equal_units(name: str, files: list[FileSource]) -> None:
    """Raise for headers such as "Time (UTC)" and "Time (PST)", since the first file's header applies to all rows."""
    for file in files[1:]:
        for key, column in file.columns.items():
            first_column = files[0].columns.get(key, column)
            if column != first_column and _have_different_units(column, first_column):
                raise InvalidInputError(
                    Message(
                        '{source}: column "{column}" of {file} is "{other_column}" in {other_file}, '
                        "so its unit or time zone differs.",
                        source=name,
                        column=first_column,
                        file=files[0].source.name,
                        other_column=column,
                        other_file=file.source.name,
                    ),
                    hint=_SELECT_FILES_HINT,
                )


def _have_different_units(*headers: str) -> bool:
    folded_headers = [unicodedata.normalize("NFKC", header).upper() for header in headers]
    timezone_labels = {split_header_timezone(header)[1] for header in folded_headers}
    units = {unit for header in folded_headers for unit in re.findall(_UNIT_PATTERN, header)}
    return len(timezone_labels) > 1 or len(units) > 1


def _find_typed_columns(files: list[FileSource]) -> set[str]:
    """Return the columns that need no cast to text: they have the same type in all files, and parse like their text."""
    common_fields = set.intersection(*(set(file.arrow_schema or []) for file in files))
    return {field.name for field in common_fields if _is_equivalent_to_text(field.type)}


def _is_equivalent_to_text(data_type: pa.DataType) -> bool:
    if pa.types.is_signed_integer(data_type) or pa.types.is_timestamp(data_type):
        return True
    return data_type in (pa.float64(), pa.date32())


@dataclass(frozen=True)
class _BatchAligner:
    """Converts the batches of one file to the columns of the combined source.

    Attributes:
        column_mapping: For each combined column, its name in this file, or None if the file lacks it.
        typed_columns: The columns that keep their type. All others are cast to text, since types may differ by file.
    """

    file_index: int
    file_name: str
    export_index: int
    column_mapping: dict[str, str | None]
    partition_values: dict[str, str | None]
    typed_columns: set[str]

    def read_batches(self, read_file_batches: BatchReader) -> Iterator[RowBatch]:
        with translate_read_errors(self.file_name):
            for batch in read_file_batches():
                columns = {
                    column: self._get_column(batch.table, file_column)
                    for column, file_column in self.column_mapping.items()
                }
                yield replace(
                    batch,
                    table=pa.table(columns),
                    file_index=self.file_index,
                    file_name=self.file_name,
                    export_index=self.export_index,
                )

    def _get_column(self, table: pa.Table, name: str | None) -> pa.Array:
        if name not in table.column_names:
            constant = self.partition_values.get(name or "")
            return pa.repeat(pa.scalar(constant, pa.string()), len(table))
        column = combine_chunks(table[name])
        return column if name in self.typed_columns else flatten_to_text(column)
