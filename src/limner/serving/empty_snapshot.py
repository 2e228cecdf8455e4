"""A snapshot without users or items, from which a workspace is served until its first build."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from limner.storage.snapshot_files import SnapshotDocument, SnapshotTable
from limner.storage.snapshots import Manifest, Snapshot

T = TypeVar("T")

_TEXT = pa.string()
_COLUMN_TYPES = {
    SnapshotTable.USERS: {"user": _TEXT},
    SnapshotTable.IDS: {"key": _TEXT, "person": _TEXT, "name": pa.bool_()},
    SnapshotTable.TIMELINE_ROWS: {"place": pa.int64()},
    SnapshotTable.MEAN_TOPIC_SHARES: {"topic": _TEXT, "word": _TEXT, "share": pa.float64()},
    SnapshotTable.ITEMS: {
        "item": _TEXT,
        "title": _TEXT,
        "category": _TEXT,
        "brand": _TEXT,
        "tags": pa.list_(_TEXT),
        "events": pa.int64(),
        "people": pa.int64(),
    },
}


@dataclass(frozen=True)
class EmptySnapshot(Snapshot):
    """Has no files. Its tables have no rows, and only the columns that serving reads.

    Attributes:
        timezone: The time zone of the workspace.
    """

    timezone: str

    @property
    def manifest(self) -> Manifest:
        """A manifest that includes no import and no queued record."""
        return Manifest(
            built_at=datetime.fromtimestamp(0, UTC),
            as_of=None,
            is_as_of_explicit=False,
            timezone=self.timezone,
            import_ids=[],
            last_sequence=0,
            erasure_count=0,
            event_count=0,
            later_event_count=0,
            user_count=0,
            item_count=0,
            roles=[],
            actions=[],
            rating_midpoint=None,
            first_day=None,
            last_day=None,
            data_gaps=(),
            horizon=None,
            recent_window_days=None,
            model=None,
            params={},
            selection_summary=None,
            labels=[],
            unavailable_labels={},
            baseline_time=None,
            notes=[],
        )

    def read_document(self, name: SnapshotDocument, document_type: type[T]) -> T | None:
        """Return None."""
        return None

    def read_table(self, name: SnapshotTable) -> pa.Table:
        """Return a table without rows."""
        return pa.schema(_COLUMN_TYPES.get(name, {})).empty_table()

    def list_timeline_paths(self) -> list[Path]:
        """Return no paths."""
        return []
