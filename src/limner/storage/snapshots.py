"""Snapshots: immutable directories with everything that a build derives, and their atomic publication."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import pyarrow as pa

from limner.common import memory
from limner.common.array_files import read_table_file, write_table_file
from limner.common.filesystem import clear_directory, replace_atomically, sync_to_disk
from limner.common.i18n import Command, Message, Text, join_sentences
from limner.common.i18n.serialization import decode_document, encode_document
from limner.common.permissions import create_private_directory, get_forbidden_bits, remove_permission_bits
from limner.common.terminal import quote_shell_argument
from limner.errors import NotBuiltError
from limner.storage.checksums import FileChecksum, read_checksums, write_checksums
from limner.storage.label_entries import RetentionBasis
from limner.storage.snapshot_files import OPTIONAL_TABLES, SnapshotDocument, SnapshotTable

T = TypeVar("T")
HorizonSource = Literal["configured", "pinned", "provisional"]

_POINTER_FILE_NAME = "current"
_CHECKSUM_SUFFIX = ".crc"
_CHECKSUM_FILE_NAME = f"build{_CHECKSUM_SUFFIX}"
_CANDIDATE_INDEX_PREFIX = "shelf"
_DIRECTORY_NAME_LENGTH = 12


class Manifest(msgspec.Struct, frozen=True):
    """The inputs and results of a build. Each `name=` is the field's name in `manifest.json` and in JSON output.

    Attributes:
        built_at: When the build finished.
        as_of: The build saw only events before this time. It is None if the log has no timestamps.
        is_as_of_explicit: Whether the caller specified `as_of`, as opposed to it being inferred from the log.
        timezone: The time zone of the workspace.
        import_ids: The imports that the build read.
        last_sequence: The sequence number of the last event queue record that the build read.
        erasure_count: The number of erasures that had been applied to the imports.
        event_count: The number of events before `as_of`.
        later_event_count: The number of events that were left out because they are at or after `as_of`.
        user_count: The number of profiles.
        item_count: The number of items that have events.
        roles: The column roles that have values in the log.
        actions: The actions that occur in the log.
        rating_midpoint: The rating that separates positive from negative feedback, if the log has ratings.
        first_day: The first day of the log, ignoring outlier events.
        last_day: The last day of the log, ignoring outlier events.
        data_gaps: The first and last day of each unusually long period without events.
        horizon: The prediction horizon in days.
        recent_window_days: The window of the recent popularity of items.
        model: The name of the fitted model, or None if the log lacks users or items.
        params: The parameters of the model.
        selection_summary: A description of what the `auto` model selected.
        labels: The names of all labels.
        unavailable_labels: For each label that cannot be computed, the inputs that the log lacks.
        baseline_time: The as-of time, or else the build time, of the snapshot that profile changes are relative to.
        notes: Warnings about the data.
        fee_items: The items that were detected as fees, which are never recommended.
        retention_basis: The events that define the lifecycle and churn.
        horizon_source: Whether `horizon` is configured, pinned by a build, or provisional because the log is small.
        suggested_horizon: The horizon that this log would get if it were the first build.
    """

    built_at: datetime = msgspec.field(name="built_at")
    as_of: datetime | None = msgspec.field(name="as_of")
    is_as_of_explicit: bool = msgspec.field(name="as_of_given")
    timezone: str = msgspec.field(name="timezone")
    import_ids: list[int] = msgspec.field(name="imports")
    last_sequence: int = msgspec.field(name="inbox")
    erasure_count: int = msgspec.field(name="erasures")
    event_count: int = msgspec.field(name="events")
    later_event_count: int = msgspec.field(name="later_events")
    user_count: int = msgspec.field(name="people")
    item_count: int = msgspec.field(name="items")
    roles: list[str] = msgspec.field(name="roles")
    actions: list[str] = msgspec.field(name="actions")
    rating_midpoint: float | None = msgspec.field(name="rating_middle")
    first_day: date | None = msgspec.field(name="first_day")
    last_day: date | None = msgspec.field(name="last_day")
    data_gaps: tuple[tuple[date, date], ...] = msgspec.field(name="silences")
    horizon: int | None = msgspec.field(name="horizon")
    recent_window_days: int | None = msgspec.field(name="lately")
    model: str | None = msgspec.field(name="model")
    params: dict[str, Any] = msgspec.field(name="params")
    selection_summary: Text | None = msgspec.field(name="choice")
    labels: list[str] = msgspec.field(name="labels")
    unavailable_labels: dict[str, Text] = msgspec.field(name="unavailable")
    baseline_time: datetime | None = msgspec.field(name="compared_with")
    notes: list[Text] = msgspec.field(name="notes")
    fee_items: list[str] = msgspec.field(name="fees", default_factory=list)
    retention_basis: RetentionBasis = msgspec.field(name="retention_basis", default="purchases")
    horizon_source: HorizonSource | None = msgspec.field(name="horizon_source", default=None)
    suggested_horizon: int | None = msgspec.field(name="suggested_horizon", default=None)

    @property
    def is_purchase_based(self) -> bool:
        """Whether the lifecycle and churn are measured by purchases rather than by any activity."""
        return self.retention_basis == "purchases" and "purchase" in self.actions

    def describe_later_events(self) -> Text | None:
        """Return how many events the build left out and why, or None if it left out none."""
        if not self.later_event_count:
            return None
        summary = Message(
            "Later events left out: {count:,}, from {as_of:%Y-%m-%d %H:%M} on.",
            count=self.later_event_count,
            as_of=self.as_of,
        )
        if self.is_as_of_explicit:
            return summary
        reason = Message(
            "They are dated in the future, or come from too few users to be real traffic. A build includes them once "
            "real traffic resumes."
        )
        return join_sentences(summary, reason)

    def describe_horizon(self) -> Text | None:
        """Return the horizon and whether a rebuild can change it, or None if the log has no timestamps."""
        if self.horizon is None:
            return None
        if self.horizon_source == "provisional":
            return Message(
                "The horizon is {days} days for now, until the log is large enough to pin it.", days=self.horizon
            )
        description = Message("The horizon is {days} days, and stays so until you change it.", days=self.horizon)
        if self.horizon_source != "pinned" or self.suggested_horizon == self.horizon:
            return description
        return join_sentences(description, Message("This log suggests {days} days.", days=self.suggested_horizon))


class DamagedSnapshotError(NotBuiltError):
    """A file of the snapshot is missing or has changed. A build replaces the snapshot, and no data is lost."""


@dataclass(frozen=True)
class Snapshot:
    """The directory of one build: Arrow tables, JSON documents, the model and the candidate indexes.

    Each method that reads a file, or returns the path of one to read, first verifies its checksum, and raises
    `DamagedSnapshotError` on a mismatch. A snapshot has no checksums until it is published.
    """

    directory: Path

    @property
    def manifest(self) -> Manifest:
        """The manifest, read from disk on every access."""
        manifest = self.read_document(SnapshotDocument.MANIFEST, Manifest)
        if manifest is None:
            raise self._create_damage_error(f"{SnapshotDocument.MANIFEST}.json")
        return manifest

    @property
    def model_path(self) -> Path:
        """The file of the fitted model, which does not exist if the log supports no model."""
        return self._verify_file("model.arrow")

    @property
    def text_model_path(self) -> Path:
        """The file of the text model, which does not exist if no item has text."""
        return self._verify_file("text_model.arrow")

    def is_intact(self, force_read: bool = True) -> bool:
        """Return whether all files of the build are undamaged. See `FileChecksum.matches_file` for `force_read`."""
        try:
            checksums = self._read_checksums()
            for file_name in checksums:
                self._verify_file(file_name, force_read)
            if not checksums:
                self._validate_structure()
        except DamagedSnapshotError:
            return False
        return True

    def verify_mapped_files(self) -> None:
        """Verify the files that are large enough to be memory-mapped, whose damage also affects earlier readers."""
        for file_name, checksum in self._read_checksums().items():
            if checksum.version.size_bytes >= memory.MIN_MAPPED_FILE_BYTES:
                self._verify_file(file_name)

    def get_candidate_index_path(self, suffix: str = "") -> Path:
        """Return the file of a candidate index. Call `has_candidate_index` before reading it.

        Args:
            suffix: Identifies the model of an experiment arm. It is empty for the snapshot's own model.
        """
        return self.directory / f"{_CANDIDATE_INDEX_PREFIX}{suffix}.arrow"

    def has_candidate_index(self, suffix: str = "") -> bool:
        """Return whether a candidate index was computed, which happens on demand, and is undamaged."""
        path = self.get_candidate_index_path(suffix)
        try:
            if checksum := read_checksums(path.with_suffix(_CHECKSUM_SUFFIX)).get(path.name):
                return checksum.matches_file(path, force_read=False)
            return not self._read_checksums() and self._verify_file(path.name).exists()
        except ValueError:
            return False

    def seal_candidate_index(self, suffix: str = "") -> None:
        """Store the checksum of a candidate index that was just written."""
        path = self.get_candidate_index_path(suffix)
        self._seal_files(path.with_suffix(_CHECKSUM_SUFFIX), [path])

    def write_checksums(self) -> None:
        """Store the checksums of all files that the build wrote."""
        paths = [path for path in self.directory.iterdir() if not path.name.startswith(_CANDIDATE_INDEX_PREFIX)]
        self._seal_files(self.directory / _CHECKSUM_FILE_NAME, paths)

    def read_document(self, name: SnapshotDocument, document_type: type[T]) -> T | None:
        """Decode `<name>.json` as `document_type`, or return None if the build wrote no such file."""
        path = self._verify_file(f"{name}.json")
        with self._translate_read_errors(path.name):
            return decode_document(path.read_bytes(), document_type) if path.exists() else None

    def write_document(self, name: SnapshotDocument, document: object) -> None:
        """Write a record, or a list of records, as `<name>.json`."""
        (self.directory / f"{name}.json").write_bytes(msgspec.json.format(encode_document(document)))

    def has_table(self, name: SnapshotTable) -> bool:
        """Return whether the build wrote a table, which is always so unless it is one of `OPTIONAL_TABLES`."""
        return self.get_table_path(name).exists()

    def get_table_path(self, name: SnapshotTable) -> Path:
        """Return the file of a table, for tasks that read it themselves."""
        return self._verify_file(f"{name}.arrow")

    def read_table(self, name: SnapshotTable) -> pa.Table:
        """Return the memory-mapped table `<name>.arrow`."""
        path = self.get_table_path(name)
        with self._translate_read_errors(path.name):
            return read_table_file(path)

    def write_table(self, name: str, table: pa.Table) -> Path:
        """Write `<name>.arrow` and return its path. The file appears atomically, because a task may run twice."""
        temporary_path = self.directory / f".draft-{uuid.uuid4().hex}"
        write_table_file(temporary_path, table)
        return temporary_path.replace(self.directory / f"{name}.arrow")

    def list_timeline_paths(self) -> list[Path]:
        """Return the files of the timeline partitions, ordered by partition index."""
        file_names = self._read_checksums() or [path.name for path in self.directory.glob("*")]
        paths = [self._verify_file(name) for name in file_names if name.startswith("timelines-")]
        return sorted(paths, key=lambda path: int(path.stem.removeprefix("timelines-")))

    def _seal_files(self, checksum_path: Path, paths: list[Path]) -> None:
        forbidden_bits = get_forbidden_bits(self.directory.parent.parent)
        for path in paths:  # Changing the permissions later would change the version of the file.
            remove_permission_bits(path, forbidden_bits)
        write_checksums(checksum_path, paths)

    def _read_checksums(self) -> dict[str, FileChecksum]:
        with self._translate_read_errors(_CHECKSUM_FILE_NAME):
            return read_checksums(self.directory / _CHECKSUM_FILE_NAME)

    def _verify_file(self, file_name: str, force_read: bool = False) -> Path:
        """Return the path of a file, which need not exist if it has no checksum."""
        path = self.directory / file_name
        if checksum := self._read_checksums().get(file_name):
            if not checksum.matches_file(path, force_read):
                raise self._create_damage_error(file_name)
        elif not self.directory.is_dir():
            raise self._create_damage_error(file_name)
        elif path.suffix == ".arrow" and path.exists():
            with self._translate_read_errors(file_name):
                memory.open_arrow_file(path)  # Reads the footer, which a truncated file lacks.
        return path

    def _validate_structure(self) -> None:
        """Raise unless a snapshot without checksums has all required files, and each file is well-formed."""
        required_names = {f"{name}.arrow" for name in SnapshotTable if name not in OPTIONAL_TABLES}
        required_names.add(f"{SnapshotDocument.LABEL_ENTRIES}.json")
        if self.manifest.model:
            required_names.add(self.model_path.name)
        for file_name in required_names.union(path.name for path in self.directory.glob("[!.]*")):
            path = self.directory / file_name
            with self._translate_read_errors(file_name):
                if path.suffix == ".json":
                    msgspec.json.decode(path.read_bytes())
                elif path.suffix == ".arrow":
                    read_table_file(path).validate(full=True)

    @contextmanager
    def _translate_read_errors(self, file_name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, FileNotFoundError, msgspec.DecodeError) as error:
            raise self._create_damage_error(file_name) from error

    def _create_damage_error(self, file_name: str) -> DamagedSnapshotError:
        message = Message(
            "The latest build cannot be read, because {path} is damaged or missing. No imported data is lost.",
            path=self.directory / file_name,
        )
        return DamagedSnapshotError(message, hint=create_build_hint(self.directory.parent.parent))


class SnapshotStore:
    """The snapshots of a workspace.

    Attributes:
        directory: Has one subdirectory per snapshot.
        pointer_path: The file that holds the directory name of the current snapshot.
    """

    def __init__(self, workspace_path: Path) -> None:
        self.directory = workspace_path / "snapshots"
        self.pointer_path = self.directory / _POINTER_FILE_NAME

    def get_current(self) -> Snapshot | None:
        """Return the latest published snapshot, or None if there is none."""
        try:
            directory_name = self.pointer_path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        # A damaged pointer yields a snapshot without files, which every reader reports as damaged.
        is_valid_name = directory_name.isalnum() and len(directory_name) == _DIRECTORY_NAME_LENGTH
        return Snapshot(self.directory / (directory_name.decode() if is_valid_name else "unknown"))

    def read_current_manifest(self) -> Manifest | None:
        """Return the manifest of the current snapshot, or None if there is none or it is damaged."""
        snapshot = self.get_current()
        try:
            return snapshot.manifest if snapshot else None
        except DamagedSnapshotError:
            return None

    def delete_snapshots(self) -> None:
        """Delete all snapshots. The pointer goes last, because its removal makes the workers reload."""
        clear_directory(self.directory, {self.pointer_path})
        self.pointer_path.unlink(missing_ok=True)

    @contextmanager
    def publish_snapshot(self) -> Iterator[Snapshot]:
        """Yield an empty snapshot to fill, and make it current if the block succeeds.

        The previous snapshot is retained for readers that have just resolved the pointer. All others are deleted.
        """
        previous_snapshot = self.get_current()
        snapshot = Snapshot(self.directory / generate_directory_name())
        create_private_directory(self.directory)
        snapshot.directory.mkdir()
        try:
            yield snapshot
            finished_paths = set(snapshot.directory.glob("[!.]*"))
            clear_directory(snapshot.directory, finished_paths)  # Deletes the temporary files of failed tasks.
            sync_to_disk(*snapshot.directory.iterdir())
            snapshot.write_checksums()  # This also flushes the entries of the directory.
            with replace_atomically(self.pointer_path) as temporary_path:
                temporary_path.write_text(snapshot.directory.name)
        finally:
            self.prune_snapshots(previous_snapshot)

    def prune_snapshots(self, retained_snapshot: Snapshot | None = None) -> None:
        """Delete all snapshots except the current one and `retained_snapshot`."""
        retained_directories = {snapshot.directory for snapshot in (self.get_current(), retained_snapshot) if snapshot}
        clear_directory(self.directory, {self.pointer_path, *retained_directories})


def generate_directory_name() -> str:
    """Return a random name for the directory of a new snapshot or import."""
    return uuid.uuid4().hex[:_DIRECTORY_NAME_LENGTH]


def create_build_hint(workspace_path: Path) -> Message:
    """Return the hint for an error that a new build of the workspace fixes."""
    command_line = f"limner build -w {quote_shell_argument(str(workspace_path))}"
    return Message("Run {command}.", command=Command("build", cli=command_line, python="Workspace.build()"))
