"""Selects the reader for an input by its type, name and first bytes.

The database, Delta Lake, Excel and JSON readers are imported on demand, because their dependencies are slow to import.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING

from limner.common.i18n import Message, Option, Text, join_list
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import CONTEXT_PREFIX, Events
from limner.errors import InvalidInputError, InvalidParameterError
from limner.io.schema.column_names import get_known_column_names, normalize_name
from limner.io.sources.baskets import detect_basket_separator, open_baskets
from limner.io.sources.concatenation import (
    FileSource,
    concatenate_sources,
    create_different_columns_error,
    group_by_columns,
    has_role_column,
)
from limner.io.sources.database_url import DatabaseUrl, is_connection_string
from limner.io.sources.delimited import open_delimited
from limner.io.sources.header import HEADER_SEARCH_ROWS
from limner.io.sources.input_files import InputFile, is_marker_file, list_inputs
from limner.io.sources.reshaping import reshape_source
from limner.io.sources.source import NoRowsError, RowSource, translate_read_errors
from limner.io.sources.tables import open_frame, open_parquet
from limner.io.sources.text import open_text

if TYPE_CHECKING:
    from limner.io.sources.order_tables import OrderTables

_MAX_LISTED_FILES = 100

_SQLITE_SUFFIXES = (".sqlite", ".sqlite3", ".db")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_SIGNATURE_BYTES = 4
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .xls
_PARQUET_SIGNATURE = b"PAR1"

_REMOTE_FILE_PATTERN = r"(https?|s3|gs|hdfs|ftp)://"
_JSON_START_PATTERN = r'\s*(\[\s*)?\{\s*"'


def open_source(log: object, options: ReadOptions, kind: str = "events") -> RowSource:
    """Open any supported input.

    Args:
        log: A path, glob pattern, database URL, data frame or `Events`.
        options: The read options.
        kind: "events" or a key of `TABLE_COLUMN_NAMES`. It determines which names identify a header row.
    """
    if isinstance(log, Events):
        column_names = [name.removeprefix(CONTEXT_PREFIX) for name in log.table.column_names]
        return open_frame(log.table.rename_columns(column_names))
    return reshape_source(_open_input(log, options, kind), options.columns, kind)


def _open_input(log: object, options: ReadOptions, kind: str) -> RowSource:
    if not isinstance(log, str | os.PathLike):
        return open_frame(log)

    location = os.fspath(log)
    is_url = is_connection_string(location)
    if PurePath(location).suffix.lower() in _SQLITE_SUFFIXES and not is_url:
        is_url = True
        location = f"sqlite:///{location}"
    if re.match(_REMOTE_FILE_PATTERN, location):
        raise InvalidInputError(
            Message("Limner reads only local files and databases."), hint=Message("Download the file first.")
        )
    if is_url:
        from limner.io.sources.database import open_database

        return open_database(DatabaseUrl.from_text(location), options.table, options.query)
    if options.table or options.query:
        parameter = "table" if options.table else "query"
        raise InvalidParameterError(
            Message(
                "{option} requires a database URL such as sqlite:///shop.db, and {source} is not one.",
                option=Option(parameter),
                source=location,
            ),
            parameter=parameter,
            value=options.table or options.query,
        )
    return _open_files(location, options, kind)


def _open_files(location: str, options: ReadOptions, kind: str) -> RowSource:
    name = PurePath(location).name or location
    with translate_read_errors(name):
        listing = list_inputs(location)
    file_sources = []
    empty_names = []
    if listing.delta_tables:
        from limner.io.sources.delta import open_delta_table

        file_sources += [open_delta_table(*table) for table in listing.delta_tables.items()]
    for file in listing.files:
        try:
            with translate_read_errors(str(file.path)):
                file_sources += _create_file_sources(file, _open_file(file, options, kind))
        except NoRowsError:
            if len(listing.files) == 1 and not listing.delta_tables:
                raise
            empty_names.append(str(file.path))
    if len(file_sources) > 1:
        empty_names += [file.source.name for file in file_sources if not file.columns]

    source = _combine_files(name, file_sources, options, kind)
    notes = source.notes.copy()
    if skipped_paths := sorted(listing.skipped_paths, key=is_marker_file):
        notes.append(Message("Files not read, because they are not data: {files}.", files=_list_names(skipped_paths)))
    if empty_names:
        notes.append(Message("Files without rows: {files}.", files=_list_names(empty_names)))
    return replace(source, notes=notes)


def _create_file_sources(file: InputFile, sources: list[RowSource]) -> list[FileSource]:
    return [
        FileSource(source, partial(file.compute_digest, source.digest_prefix), file.partition_values, file.is_part_file)
        for source in sources
    ]


def _combine_files(name: str, files: list[FileSource], options: ReadOptions, kind: str) -> RowSource:
    """Concatenate files with the same columns, and join a table of orders with a table of their lines."""
    groups = [files] if len(files) == 1 else group_by_columns(files)
    if not groups:
        raise NoRowsError.from_source_name(name)
    if tables := _match_order_tables(groups, options, kind):
        from limner.io.sources.order_join import join_order_tables

        return join_order_tables(name, tables)
    if len(groups) > 1:
        raise create_different_columns_error(name, groups)
    return concatenate_sources(name, groups[0])


def _match_order_tables(groups: list[list[FileSource]], options: ReadOptions, kind: str) -> "OrderTables | None":
    if len(groups) == 1 and len(groups[0]) > 1:  # A line table may repeat all columns of its order table.
        files_by_has_items: dict[bool, list[FileSource]] = {}
        for file in groups[0]:
            files_by_has_items.setdefault(has_role_column(file.columns, "item", "title"), []).append(file)
        groups = list(files_by_has_items.values())
    if kind != "events" or len(groups) != 2:
        return None
    from limner.io.sources.order_tables import match_order_tables

    sources = [concatenate_sources(_list_names([file.source.name for file in group]), group) for group in groups]
    return match_order_tables(sources, options.columns)


def _list_names(names: Sequence[str | PurePath]) -> Text:
    listed_names = join_list(name if isinstance(name, str) else str(name) for name in names[:_MAX_LISTED_FILES])
    return Message("{values} and more", values=listed_names) if len(names) > _MAX_LISTED_FILES else listed_names


def _open_file(file: InputFile, options: ReadOptions, kind: str) -> list[RowSource]:
    """Open one file. A workbook yields one source per selected sheet."""

    def are_order_tables(first: list[RowSource], second: list[RowSource]) -> bool:
        groups = group_by_columns(_create_file_sources(file, first + second))
        return _match_order_tables(groups, options, kind) is not None

    name = str(file.path)
    is_shardable = not (file.is_gzipped or file.is_in_archive)
    if file.format_suffix in _PARQUET_SUFFIXES:
        return [open_parquet(name, file.open_stream, is_shardable)]

    specified_columns = _get_specified_columns(options)
    positions = set(filter(str.isdecimal, specified_columns))
    known_names = get_known_column_names(kind) | (specified_columns - positions)
    has_positional_roles = bool(positions)
    with file.open_stream() as stream:
        # Many systems give tab-separated exports the extension .xls, so workbooks are identified by signature.
        signature = stream.read(_SIGNATURE_BYTES)
        if signature in _WORKBOOK_SIGNATURES:
            from limner.io.sources.excel import open_sheets

            content = signature + stream.read()
            return open_sheets(name, content, options.sheet, known_names, has_positional_roles, are_order_tables)
    if signature == _PARQUET_SIGNATURE:
        return [open_parquet(name, file.open_stream, is_shardable)]

    text_file = open_text(name, file.open_stream, options.encoding)
    if options.baskets:
        return [open_baskets(text_file, detect_basket_separator(text_file.get_head_lines(HEADER_SEARCH_ROWS)))]
    if re.match(_JSON_START_PATTERN, text_file.head) or file.format_suffix in _JSON_SUFFIXES:
        from limner.io.sources.json_lines import open_json

        return [open_json(text_file)]
    size_bytes = None if file.is_gzipped else file.size_bytes
    return [open_delimited(text_file, known_names, has_positional_roles, size_bytes)]


def _get_specified_columns(options: ReadOptions) -> set[str]:
    """Return the normalized names and positions in `options.columns`. "a+b" may be one column or two."""
    names: set[str] = set()
    for specification in options.columns.values():
        names.update(map(normalize_name, [specification, *specification.split("+")]))
    return names - {""}
