"""Lists the data files that a path denotes: a single file, or the files of a directory, glob pattern or zip archive."""

import glob
import hashlib
import os
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from limner.common.i18n import Message
from limner.errors import InvalidInputError, LimitExceededError
from limner.io.sources.source import create_missing_file_error
from limner.io.sources.table_formats import DELTA_LAKE, TableLocator, create_table_files_error, detect_table_format

MAX_FILE_COUNT = 100_000

_NON_DATA_DIRECTORY_PATTERN = re.compile(r"\.[^=]*|__MACOSX|_temporary|_spark_metadata")
_MARKER_FILE_PATTERN = re.compile(
    r"(?i)\._.*|\.ds_store|.*\.crc|~\$.*|thumbs\.db|_(success|(common_)?metadata|(started|committed)_\w+)"
)
_DOCUMENT_FILE_PATTERN = re.compile(
    r"(?i)\..*|(readme[^.]*|licen[cs]e)(\.txt|\.rst)?|.*\.(md|pdf|png|jpe?g|docx?|html?|ini)"
)
_TABLE_DATA_SUFFIXES = (".parquet", ".orc", ".avro")
_SUPPORTED_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_PART_FILE_NAME_PATTERN = re.compile(r"^(part|data|chunk)[-_.]\d|^\d{5,}_\d|^[0-9a-f]{32}")
_HIVE_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_ZIP_ENCRYPTED_FLAG = 0x1


@dataclass(frozen=True)
class InputFile:
    """A data file on disk or in a zip archive.

    Attributes:
        path: The path relative to the input directory, or the file name for a single file.
        open_raw: Opens the file without gzip decompression.
        size_bytes: The size of what `open_raw` reads.
        is_in_archive: Whether it is an entry of a zip archive.
    """

    path: PurePath
    open_raw: Callable[[], IO[bytes]]
    size_bytes: int
    is_in_archive: bool = False

    @property
    def is_gzipped(self) -> bool:
        """Whether the name ends in `.gz`."""
        return self.path.suffix.lower() == ".gz"

    @property
    def format_suffix(self) -> str:
        """The lowercase extension, ignoring `.gz`."""
        return PurePath(self.path.stem if self.is_gzipped else self.path).suffix.lower()

    @property
    def partition_values(self) -> dict[str, str | None]:
        """The constant columns that Hive-style directory names such as `day=2024-01-31` define."""
        assignments = (directory.split("=", 1) for directory in self.path.parts[:-1] if "=" in directory)
        return {column: None if value == _HIVE_NULL_VALUE else unquote(value) for column, value in assignments}

    @property
    def is_part_file(self) -> bool:
        """Whether it is one part of a table, as data warehouses write them, rather than an independent export."""
        return bool(self.partition_values or _PART_FILE_NAME_PATTERN.match(self.path.name))

    def open_stream(self) -> pa.NativeFile:
        """Open the file, decompressing gzip."""
        stream = pa.PythonFile(self.open_raw(), "r")
        return pa.CompressedInputStream(stream, "gzip") if self.is_gzipped else stream

    def compute_digest(self, prefix: str = "") -> str:
        """Return the SHA-256 of `prefix` and the content.

        The path of a part file is included, because two parts with equal content are still different rows.
        """
        if self.is_part_file:
            prefix += self.path.as_posix()
        file: Any
        with self.open_raw() as file:
            return hashlib.file_digest(file, partial(hashlib.sha256, prefix.encode(errors="replace"))).hexdigest()


@dataclass(frozen=True)
class InputListing:
    """What a path denotes.

    Attributes:
        files: The data files, in path order.
        delta_tables: The directory of each Delta Lake table, by its name in messages.
        skipped_paths: The relative paths of the other files, and of the directories that were not searched.
    """

    files: list[InputFile] = field(default_factory=list)
    delta_tables: dict[str, Path] = field(default_factory=dict)
    skipped_paths: list[PurePath] = field(default_factory=list)


def list_inputs(location: str) -> InputListing:
    """List the data at `location`. Zip archives are expanded; documents, hidden files and markers are skipped.

    Raises:
        InvalidInputError: If there is no data, an archive cannot be read, or files belong to a transactional table.
        LimitExceededError: If there are more than `MAX_FILE_COUNT` files.
    """
    lister = _InputLister(location)
    path = Path(location).expanduser()
    if path.is_file():
        lister.add_file(path, PurePath(path.name))
    elif path.is_dir():
        lister.add_directory(path, _get_partition_path(path))
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise create_missing_file_error(location)
        root = Path(os.path.commonpath([match.parent for match in matches]))
        match_set = set(matches)
        for match in matches:
            if match_set.isdisjoint(match.parents):  # "**" matches a directory and also its content.
                lister.add_entry(match, _get_partition_path(root) / match.relative_to(root))

    listing = lister.listing
    if not listing.files and not listing.delta_tables:
        raise InvalidInputError(Message("{source} contains no data files.", source=location))
    if len(listing.files) > MAX_FILE_COUNT:
        raise LimitExceededError(
            Message(
                "{source} contains {count:,} files; the limit is {limit:,}.",
                source=location,
                count=len(listing.files),
                limit=MAX_FILE_COUNT,
            ),
            hint=Message("Split it into several imports."),
        )
    return listing


def is_marker_file(path: PurePath) -> bool:
    """Return whether `path` is a checksum, lock or commit marker that a program wrote beside the data."""
    return bool(_MARKER_FILE_PATTERN.fullmatch(path.name))


def check_zip_entries(archive_name: str, entries: Sequence[zipfile.ZipInfo]) -> None:
    """Raise `InvalidInputError` if `zipfile` cannot extract one of `entries`."""
    if any(entry.flag_bits & _ZIP_ENCRYPTED_FLAG for entry in entries):
        message = Message("{source} is password-protected.", source=archive_name)
    elif any(entry.compress_type not in _SUPPORTED_ZIP_METHODS for entry in entries):
        message = Message("{source} uses an unsupported compression method, such as Deflate64.", source=archive_name)
    else:
        return
    raise InvalidInputError(message, hint=Message("Extract it first."))


class _InputLister:
    """Builds an `InputListing`. Each method takes a path, and its relative form for messages and partition values."""

    def __init__(self, location: str) -> None:
        self.listing = InputListing()
        self._location = location
        self._table_locator = TableLocator()

    def add_entry(self, path: Path, relative_path: PurePath) -> None:
        """Add an entry of a directory, or a match of a pattern."""
        if path.is_file() and _is_data_path(relative_path):
            self.add_file(path, relative_path)
        elif path.is_dir() and not _NON_DATA_DIRECTORY_PATTERN.fullmatch(path.name) and not _is_cyclic_link(path):
            self.add_directory(path, relative_path)
        else:
            self.listing.skipped_paths.append(relative_path)

    def add_directory(self, path: Path, relative_path: PurePath) -> None:
        """Add a Delta Lake table, or the entries of a directory."""
        resolved_path = path.resolve()
        table = self._table_locator.find_table(resolved_path)
        if table is None:
            for entry in sorted(path.iterdir()):
                self.add_entry(entry, relative_path / entry.name)
        elif table == (resolved_path, DELTA_LAKE):
            self.listing.delta_tables[str(relative_path) if relative_path.name else resolved_path.name] = resolved_path
        else:
            raise create_table_files_error(self._location, table.format_name, table.path)

    def add_file(self, path: Path, relative_path: PurePath) -> None:
        """Add a data file, or the files of a zip archive."""
        suffix = path.suffix.lower()
        if suffix in _TABLE_DATA_SUFFIXES and (table := self._table_locator.find_table(path.resolve().parent)):
            raise create_table_files_error(self._location, table.format_name, table.path)
        if suffix == ".zip":
            self._add_archive(path, relative_path)
        else:
            absolute_path = path.absolute()  # An executor has another working directory.
            self.listing.files.append(InputFile(relative_path, lambda: absolute_path.open("rb"), path.stat().st_size))

    def _add_archive(self, path: Path, relative_path: PurePath) -> None:
        archive = zipfile.ZipFile(path)
        entries = sorted(
            (entry for entry in archive.infolist() if not entry.is_dir()), key=lambda entry: entry.filename
        )
        if format_name := detect_table_format(entry.filename.replace("\\", "/") for entry in entries):
            raise create_table_files_error(str(relative_path), format_name, table_path=None)
        for entry in entries:
            entry_path = relative_path / entry.filename
            if _is_data_path(PurePath(entry.filename)):
                check_zip_entries(str(relative_path), [entry])
                file = InputFile(entry_path, partial(archive.open, entry), entry.file_size, is_in_archive=True)
                self.listing.files.append(file)
            else:
                self.listing.skipped_paths.append(entry_path)


def _get_partition_path(directory: Path) -> PurePath:
    """Return the trailing partition directories of `directory`, such as `day=2024-01-31`."""
    root = directory
    while "=" in root.name:
        root = root.parent
    return directory.relative_to(root)


def _is_cyclic_link(directory: Path) -> bool:
    return directory.is_symlink() and any(
        parent.resolve().is_relative_to(directory.resolve()) for parent in directory.parents
    )


def _is_data_path(path: PurePath) -> bool:
    if is_marker_file(path) or _DOCUMENT_FILE_PATTERN.fullmatch(path.name):
        return False
    return not any(map(_NON_DATA_DIRECTORY_PATTERN.fullmatch, path.parts[:-1]))
