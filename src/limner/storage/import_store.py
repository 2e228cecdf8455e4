"""The import store: the Parquet files of a workspace's imports, and SQL queries over them.

Each import stores all of its rows, including those that overlap another import, so that any import can be undone.
An *export* is one dump of the source system. An import has several if its source was a directory of separate dumps.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from limner.common import sql
from limner.data.events.deduplication import build_role_select_list, build_status_select_item
from limner.data.events.exports import Export
from limner.data.events.record import ImportKind
from limner.storage.catalog import ImportHeader, ImportRecord

MAX_EXPORTS_PER_IMPORT = 2**20
"""A workspace-wide export id is the import id multiplied by this, plus the index of the export within the import."""
_MAX_PARTS_PER_SLICE = 20  # A part has up to about 500,000 rows.


def format_part_name(file_index: int, batch_index: int) -> str:
    """Return the name of the Parquet file that holds one batch of one source file."""
    return f"{file_index:06}-{batch_index:06}.parquet"


def append_export_column(events: pa.Table, export_index: int) -> pa.Table:
    """Add the column `export`, which every stored event has, with the index of the export within its import."""
    return events.append_column("export", pa.repeat(pa.scalar(export_index, pa.int32()), len(events)))


def write_part(table: pa.Table, path: Path) -> None:
    """Write a Parquet file with statistics for `time` only, which let a time-bounded query skip the file."""
    pq.write_table(table, path, write_statistics=["time"])


def list_exports(event_imports: Iterable[ImportHeader]) -> list[Export]:
    """Return the exports of `event_imports`, in order."""
    return [
        Export(
            export_id=header.import_id * MAX_EXPORTS_PER_IMPORT + export_index,
            roles=frozenset(header.roles),
            actions=frozenset(header.actions),
            end_us=end_us,
            summary=header.export_summaries.get(export_index),
            is_live=header.last_sequence > 0,
        )
        for header in event_imports
        for export_index, end_us in header.export_end_times_us.items()
    ]


@dataclass(frozen=True)
class ImportStore:
    """A read-only view of a list of imports.

    Attributes:
        directory: The `imports` directory of the workspace.
        imports: The imports in the view, oldest first.
        selected_paths: For a slice, the only event parts to read. None selects all of them.
    """

    directory: Path
    imports: list[ImportRecord]
    selected_paths: frozenset[Path] | None = None

    @property
    def roles(self) -> set[str]:
        """The roles for which at least one event has a value."""
        return {role for record in self.get_imports("events") for role in record.roles}

    @cached_property
    def exports(self) -> list[Export]:
        """The exports of the event imports."""
        return list_exports(self.get_imports("events"))

    def select_exports(self, export_ids: Collection[int]) -> "ImportStore":
        """Return a view of the imports that have any of `export_ids`."""
        import_ids = {export_id // MAX_EXPORTS_PER_IMPORT for export_id in export_ids}
        return ImportStore(self.directory, [record for record in self.imports if record.import_id in import_ids])

    def get_imports(self, kind: ImportKind) -> list[ImportRecord]:
        """Return the imports of one kind, oldest first."""
        return [record for record in self.imports if record.kind == kind]

    def read_table(self, record: ImportRecord, column_names: Sequence[str] | None = None) -> pa.Table:
        """Read all rows of one import, with those of `column_names` that it has, or by default all columns."""
        paths = sorted((self.directory / record.directory_name).glob("*.parquet"))
        return pa.concat_tables(pq.ParquetFile(path).read(column_names) for path in paths)

    def read_tables(self, kind: ImportKind, column_names: Sequence[str] | None = None) -> list[pa.Table]:
        """Read each import of one kind, oldest first."""
        return [self.read_table(record, column_names) for record in self.get_imports(kind)]

    def list_event_files(self, include_duplicates: bool = False) -> list[tuple[ImportRecord, list[Path]]]:
        """Return each event import that has parts to read, newest first, with the paths of those parts.

        Args:
            include_duplicates: Whether to read all source files with the same content, or only the newest import's.
        """
        event_files = []
        seen_digests: set[str] = set()
        for record in reversed(self.get_imports("events")):
            file_indices = set()
            for file_index, digest in enumerate(record.file_digests):
                if include_duplicates or digest not in seen_digests:
                    file_indices.add(file_index)
                seen_digests.add(digest)
            part_paths = self._part_paths.get(Path(record.directory_name).name, [])
            paths = [path for path in part_paths if _parse_file_index(path) in file_indices]
            if paths:
                event_files.append((record, paths))
        return event_files

    def split_into_slices(self, min_slice_count: int) -> list["ImportStore"]:
        """Split the event parts into views for one task each: at least `min_slice_count`, if there are enough parts."""
        paths = [path for _, import_paths in self.list_event_files() for path in import_paths]
        parts_per_slice = max(min(len(paths) // min_slice_count, _MAX_PARTS_PER_SLICE), 1)
        return [
            replace(self, selected_paths=frozenset(paths[start : start + parts_per_slice]))
            for start in range(0, len(paths), parts_per_slice)
        ]

    def build_raw_events_query(self, condition: str = "true", include_duplicates: bool = False) -> str:
        """Return SQL for the stored events that satisfy `condition`, without deduplication across exports.

        The result has a column for every role, `export` (an id that is unique in the workspace) and `status_text`.
        Imports with the same roles share one scan, so that planning stays fast with many imports.
        """
        first_export_ids: defaultdict[tuple[frozenset[str], tuple[str, ...]], dict[Path, int]] = defaultdict(dict)
        for record, paths in self.list_event_files(include_duplicates):
            status_columns = next((summary.status_columns for summary in record.export_summaries.values()), ())
            first_export_id = record.import_id * MAX_EXPORTS_PER_IMPORT
            first_export_ids[frozenset(record.roles), status_columns] |= dict.fromkeys(paths, first_export_id)
        selects = []
        for (roles, status_columns), ids_by_path in first_export_ids.items():
            # DuckDB list indices start at 1.
            export_id = f"({list(ids_by_path.values())}::BIGINT[])[file_index::BIGINT + 1] + export"
            columns = (
                build_role_select_list(roles),
                build_status_select_item(status_columns),
                f"{export_id} AS export",
            )
            scan = sql.build_parquet_scan(ids_by_path, unify_types=bool(status_columns))
            selects.append(f"SELECT {', '.join(columns)} FROM {scan}")
        return f"FROM ({' UNION ALL '.join(selects)}) WHERE {condition}"

    @cached_property
    def _part_paths(self) -> dict[str, list[Path]]:
        """The selected parts of each event import in order, without temporary files, by the name of its directory."""
        paths = self.selected_paths or [
            path
            for record in self.get_imports("events")
            for path in (self.directory / record.directory_name).glob("[!.]*.parquet")
        ]
        part_paths = defaultdict(list)
        for path in sorted(paths, key=str):
            part_paths[path.parent.name].append(path)
        return part_paths


def _parse_file_index(part_path: Path) -> int:
    return int(part_path.name.partition("-")[0])
