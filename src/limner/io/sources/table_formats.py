"""Recognizes the directories of transactional tables, whose data files include deleted and uncommitted rows."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from limner.common.i18n import Message
from limner.errors import InvalidInputError

DELTA_LAKE = "Delta Lake"

_METADATA_PATTERNS = {
    DELTA_LAKE: r"_delta_log/",
    "Apache Hudi": r"\.hoodie/",
    "Apache Iceberg": r"metadata/[^/]*\.metadata\.json",
}
"""For each format, a pattern for the start of a metadata file's path, relative to the table's directory."""
_METADATA_DIRECTORY_NAMES = ("_delta_log", ".hoodie", "metadata")


class TableDirectory(NamedTuple):
    """The root directory of a table, and the name of its format."""

    path: Path
    format_name: str


class TableLocator:
    """Finds the table that contains a directory, inspecting each directory once."""

    def __init__(self) -> None:
        self._tables_by_directory: dict[Path, TableDirectory | None] = {}

    def find_table(self, directory: Path) -> TableDirectory | None:
        """Return the table whose root is the absolute path `directory` or its nearest ancestor, or None."""
        if directory not in self._tables_by_directory:
            metadata_paths = (
                f"{name}/{path.name}" for name in _METADATA_DIRECTORY_NAMES for path in (directory / name).glob("*")
            )
            if format_name := detect_table_format(metadata_paths):
                table: TableDirectory | None = TableDirectory(directory, format_name)
            else:
                table = None if directory == directory.parent else self.find_table(directory.parent)
            self._tables_by_directory[directory] = table
        return self._tables_by_directory[directory]


def is_delta_table(path: Path) -> bool:
    """Return whether `path` is the root directory of a Delta Lake table."""
    return (path / "_delta_log").is_dir()


def detect_table_format(relative_paths: Iterable[str]) -> str | None:
    """Return the format of the first table metadata file among the POSIX paths, at any depth, or None."""
    for path in relative_paths:
        for format_name, pattern in _METADATA_PATTERNS.items():
            if re.search(f"(^|/){pattern}", path):
                return format_name
    return None


def create_table_files_error(source_name: str, format_name: str, table_path: Path | None) -> InvalidInputError:
    """Return the error for reading the files of a table directly. `table_path` is None for a table in an archive."""
    if format_name != DELTA_LAKE:
        hint = Message("Export the table as Parquet or CSV, or read it through Spark.")
    elif table_path:
        hint = Message("Specify the directory of the whole table: {path}", path=str(table_path))
    else:
        hint = Message("Extract it first.")
    message = Message(
        "{source} includes files of a table in the {format} format, which may hold deleted or outdated rows.",
        source=source_name,
        format=format_name,
    )
    return InvalidInputError(message, hint=hint, value=source_name)
