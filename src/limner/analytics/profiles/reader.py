"""Reads user profiles from a snapshot, hiding the users who were erased after it was built."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.analytics.privacy import list_opted_out_users, match_stored_opt_outs, merge_opt_out_update
from limner.analytics.profiles.identities import format_keys, list_links, select_overrides
from limner.common.i18n import Command, Message
from limner.common.time_units import MICROSECONDS_PER_SECOND
from limner.data.events.ids import find_sorted_index, normalize_id
from limner.data.events.record import OPT_OUT_ATTRIBUTE
from limner.data.identity.keys import build_candidate_keys, find_key_row_index
from limner.data.identity.tombstones import build_user_markers
from limner.data.item_table import get_display_names
from limner.errors import InsufficientDataError, InvalidParameterError, NotFoundError
from limner.labels.evidence import format_profile_evidence
from limner.storage.column_encoding import dictionary_decode_table
from limner.storage.directory import WorkspaceDirectory
from limner.storage.event_queue import RecordKind
from limner.storage.label_entries import LabelEntry
from limner.storage.queued_rows import apply_attribute_update
from limner.storage.snapshot_files import SnapshotDocument, SnapshotTable
from limner.storage.snapshots import Manifest, Snapshot

if TYPE_CHECKING:
    from limner.data.timelines.partitioned import PartitionedTimelines
    from limner.labels.base import LogMetadata

UNBOUNDED_AS_OF_US = 2**62
"""The as-of time of a snapshot whose log has no times. It is later than any event."""

_MAX_BINARY_SEARCHES = 200  # For more ids, one pass over all users is faster.
_SIMILARITY_DECIMALS = 4


@dataclass(frozen=True)
class ProfileReader:
    """Read access to the tables of one snapshot.

    In the snapshot's identity table, `ids`, the column `key` has an identity key such as `device:7`, and the column
    `person` has the canonical id of its user, or null if several users share the key.

    Attributes:
        directory: The workspace directory.
        snapshot: The snapshot to read.
        erasure_count: The number of erasures that were requested so far, including those after the build.
    """

    directory: WorkspaceDirectory
    snapshot: Snapshot
    erasure_count: int
    _table_cache: dict[str, pa.Table] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest of the snapshot."""
        return self.snapshot.manifest

    @cached_property
    def as_of(self) -> datetime | None:
        """The as-of time in the workspace's time zone, or None if the log has no times."""
        return self.manifest.as_of and self.manifest.as_of.astimezone(ZoneInfo(self.manifest.timezone))

    @cached_property
    def label_entries(self) -> dict[str, LabelEntry]:
        """The description of each label, by name."""
        return {
            entry.name: entry
            for entry in self.snapshot.read_document(SnapshotDocument.LABEL_ENTRIES, list[LabelEntry]) or ()
        }

    @cached_property
    def column_names_by_alias(self) -> dict[str, str]:
        """Maps each label's English and Chinese title, and each column name, to its column of `user_table`."""
        aliases: dict[str, str] = {}
        for name, entry in self.label_entries.items():
            aliases[entry.title] = name
            aliases[entry.title_zh] = name
        return aliases | {name: name for name in self.user_table.column_names}

    @cached_property
    def timelines(self) -> PartitionedTimelines:
        """The events of all users."""
        # Reading a profile does not need these modules, and they are slow to import.
        from limner.data.timelines.item_terms import ItemTermTable
        from limner.data.timelines.partition import Timelines
        from limner.data.timelines.partitioned import PartitionedTimelines

        has_terms = "topic" in self.manifest.roles
        item_terms = ItemTermTable(self.snapshot.get_table_path(SnapshotTable.ITEM_TERMS)) if has_terms else None
        partitions = [Timelines.load(path, item_terms) for path in self.snapshot.list_timeline_paths()]
        row_indices = self.get_table(SnapshotTable.TIMELINE_ROWS)["place"].to_numpy()
        return PartitionedTimelines(partitions, self.get_column("user"), row_indices)

    @property
    def log_metadata(self) -> LogMetadata:
        """The metadata for evaluating labels on `timelines`, whose feedback signs are already computed."""
        from limner.labels.base import LogMetadata  # Slow to import, and not needed to read a profile.

        manifest = self.manifest
        return LogMetadata(
            self.as_of,
            manifest.timezone,
            frozenset(manifest.roles),
            frozenset(manifest.actions),
            manifest.first_day,
            manifest.last_day,
            manifest.horizon,
            manifest.rating_midpoint,
            data_gaps=manifest.data_gaps,
            retention_basis=manifest.retention_basis,
        )

    @property
    def user_table(self) -> pa.Table:
        """The labels and attributes of all users as stored: sorted by id, dictionary-encoded, with erased users."""
        return self.get_table(SnapshotTable.USERS)

    @cached_property
    def erased_mask(self) -> pa.BooleanArray:
        """For each row of `user_table`, whether the user was erased after the build."""
        return self.compute_erased_mask(self.get_column("user"))

    @cached_property
    def visible_mask(self) -> NDArray[np.bool_]:
        """The negation of `erased_mask`."""
        return np.asarray(pc.invert(self.erased_mask).to_numpy(zero_copy_only=False))

    @cached_property
    def opted_out_mask(self) -> NDArray[np.bool_]:
        """For each row of `user_table`, whether the user had opted out of personalization at the time of the build."""
        if OPT_OUT_ATTRIBUTE not in self.user_table.column_names:
            return np.zeros(len(self.user_table), np.bool_)
        return match_stored_opt_outs(self.get_column(OPT_OUT_ATTRIBUTE))

    def get_opted_out_user_ids(self) -> pa.Array:
        """Return the users who have opted out of personalization, including the changes queued since the build."""
        queue = self.directory.event_queue
        values_by_key = {}
        for _, body in queue.read_records(RecordKind.USERS, self.manifest.last_sequence, queue.get_last_sequence()):
            if OPT_OUT_ATTRIBUTE in body:  # Avoids parsing most records.
                record = json.loads(body)
                attributes: dict[str, str] = {}
                apply_attribute_update(attributes, record["attributes"])
                if value := attributes.get(OPT_OUT_ATTRIBUTE):
                    values_by_key[record["key"]] = value
        updates: dict[str, bool] = {}
        if values_by_key:
            user_ids = self.resolve_user_ids(pa.array(list(values_by_key))).to_pylist()
            for user_id, value in zip(user_ids, values_by_key.values(), strict=True):
                if user_id is not None:
                    merge_opt_out_update(updates, user_id, value)
        return list_opted_out_users(self.get_column("user").filter(self.opted_out_mask), updates)

    def get_table(self, name: SnapshotTable) -> pa.Table:
        """Return a table of the snapshot, which is read once."""
        if name not in self._table_cache:
            self._table_cache[name] = self.snapshot.read_table(name)
        return self._table_cache[name]

    def get_column(self, name: str) -> pa.Array:
        """Return a column of `user_table` as one array, without copying it."""
        column = self.user_table[name]
        return column.chunk(0) if len(column) else column.combine_chunks()

    def compute_erased_mask(self, user_ids: pa.Array) -> pa.BooleanArray:
        """Return, for each canonical user id, whether the user was erased after the build and must be hidden."""
        if self.manifest.erasure_count >= self.erasure_count:
            return pa.repeat(False, len(user_ids))
        return pa.array(self.directory.load_tombstones().match_markers(build_user_markers(user_ids)))

    def drop_erased_users(self, table: pa.Table, column: str = "user") -> pa.Table:
        """Return `table` without the rows whose `column` is the id of an erased user."""
        is_erased = self.compute_erased_mask(table[column])
        return table.filter(pc.invert(is_erased)) if is_erased.true_count else table

    def get_label_table(self, reveal: bool = False, names: list[str] | None = None) -> pa.Table:
        """Return one row per visible user, with the columns `names` or all columns, masked unless `reveal` is set."""
        users = self._get_user_table(reveal)
        if names is not None:
            users = users.select(names)
        return dictionary_decode_table(users.filter(self.visible_mask) if self.erased_mask.true_count else users)

    def get_user_rows(self, row_indices: list[int] | NDArray[np.intp], labels: list[str], reveal: bool) -> pa.Table:
        """Return the id, `labels`, demographic text labels and attributes of the users at `row_indices`."""
        demographic_names = [
            name
            for name, entry in self.label_entries.items()
            if entry.dimension == "who" and entry.kind == "text" and not entry.missing_inputs
        ]
        attribute_names = [name for name in self.user_table.column_names if name not in self.label_entries]
        column_names = list(dict.fromkeys(["user", *labels, *demographic_names, *attribute_names]))
        return dictionary_decode_table(self._get_user_table(reveal).select(column_names).take(row_indices))

    def resolve_user_ids(self, raw_ids: pa.Array) -> pa.Array:
        """Return the canonical user id for each id of any kind, or null if it is unknown, shared or erased."""
        all_user_ids = self.user_table["user"]
        if len(raw_ids) <= _MAX_BINARY_SEARCHES:
            matches = [find_sorted_index(all_user_ids, raw_id) >= 0 for raw_id in raw_ids.to_pylist()]
            is_canonical = pa.array(matches, pa.bool_())
        else:
            is_canonical = pc.is_in(raw_ids, all_user_ids)
        user_ids = pc.if_else(is_canonical, raw_ids, None)
        if user_ids.null_count:
            identities = self.get_table(SnapshotTable.IDS)
            candidate_keys = build_candidate_keys(raw_ids, self.directory.config.default_calling_code)
            identities = identities.filter(pc.is_in(identities["key"], pa.concat_arrays(candidate_keys).drop_null()))
            row_indices = pc.coalesce(*(pc.index_in(keys, identities["key"]) for keys in candidate_keys))
            user_ids = pc.coalesce(user_ids, identities["person"].take(row_indices).combine_chunks())
        return pc.if_else(self.compute_erased_mask(user_ids), None, user_ids)

    def get_profile(self, user: object, reveal: bool) -> dict[str, Any]:
        """Return the profile of the user with the id `user`, as documented for `Workspace.profile`.

        Raises:
            NotFoundError: If the id is unknown or erased.
            InvalidParameterError: If several users share the id.
            InsufficientDataError: If the user has identity links only.
        """
        user_id = self._require_user_id(user)
        row_index = find_sorted_index(self.user_table["user"], user_id)
        if row_index < 0:
            raise InsufficientDataError(
                Message('"{user}" is linked to other ids, but has no profile: no events or attributes.', user=user),
                parameter="user",
                value=user,
            )
        attributes = _read_row(self._get_user_table(reveal), row_index)
        displayed_user_id = attributes.pop("user")
        labels = {name: attributes.pop(name) for name in self.label_entries}
        evidence_row = _read_row(self.get_table(SnapshotTable.EVIDENCE), row_index)
        relations = _read_row(self.get_table(SnapshotTable.RELATIONS), row_index)
        neighbors = zip(self._get_visible_ids(relations["neighbours"]), relations["likeness"] or (), strict=True)
        return {
            "user": displayed_user_id,
            "as_of": self.as_of,
            "labels": labels,
            "evidence": format_profile_evidence(self.label_entries.values(), labels, evidence_row),
            "unavailable": self.manifest.unavailable_labels,
            "attributes": attributes,
            "ids": format_keys(self._get_identity_keys(user_id), reveal),
            "neighbours": [
                {"user": neighbor_id, "likeness": round(similarity, _SIMILARITY_DECIMALS)}
                for neighbor_id, similarity in neighbors
                if neighbor_id
            ],
            "friends": [friend_id for friend_id in self._get_visible_ids(relations["friends"]) if friend_id],
            "changes": self._get_label_changes(row_index, labels),
        }

    def is_up_to_date(self, user: object) -> bool:
        """Return whether `user` is the account id of a stored profile that no queued record affects."""
        user_id = self._find_user_id(user)
        if user_id is None or find_sorted_index(self.user_table["user"], user_id) < 0:
            return False
        keys = self._get_identity_keys(user_id).to_pylist()
        if f"user:{normalize_id(user)}" not in keys:
            return False
        as_of_us = int(self.as_of.timestamp()) * MICROSECONDS_PER_SECOND if self.as_of else UNBOUNDED_AS_OF_US
        queue = self.directory.event_queue
        return not any(
            queue.read_user_records(key, self.manifest.last_sequence, as_of_us, max_events=1) for key in keys
        )

    def build_empty_profile(self, user_id: str) -> dict[str, Any]:
        """Return the profile of a user who is not in the snapshot, with every label unknown."""
        return {
            "user": user_id,
            "as_of": self.as_of,
            "labels": dict.fromkeys(self.label_entries),
            "evidence": {},
            "unavailable": self.manifest.unavailable_labels,
            "attributes": {},
            "ids": [],
            "neighbours": [],
            "friends": [],
            "changes": {"since": self.as_of or self.manifest.built_at, "new": True, "was": {}},
        }

    def get_identity(self, user: object, reveal: bool) -> dict[str, Any]:
        """Return the user of an id, all of that user's ids, their links with outcomes, and any manual overrides."""
        identities = self.get_table(SnapshotTable.IDS)
        row_index = self.find_key_row_index(user)
        user_id = identities["person"][row_index].as_py()
        if user_id is None:  # A shared id belongs to no user.
            key_row_indices = pa.array([row_index])
        else:
            key_row_indices = pc.indices_nonzero(pc.equal(identities["person"], user_id))
        keys = identities["key"].take(key_row_indices)
        overrides = select_overrides(self.directory.catalog.list_identity_overrides(), keys, reveal)
        links = list_links(
            identities,
            self.get_table(SnapshotTable.LINKS),
            key_row_indices.cast(pa.int32()),
            compute_erased_mask=self.compute_erased_mask,
            timezone=self.manifest.timezone,
            reveal=reveal,
        )
        return {"user": user_id, "ids": format_keys(keys, reveal), "links": links, "rulings": overrides}

    def find_key_row_index(self, user: object) -> int:
        """Return the row index of an id in the identity table, or raise `NotFoundError` if it is unknown or erased."""
        identities = self.get_table(SnapshotTable.IDS)
        row_index = find_key_row_index(identities, normalize_id(user) or "", self.directory.config.default_calling_code)
        if row_index < 0 or self.compute_erased_mask(identities["person"][row_index : row_index + 1]).true_count:
            raise NotFoundError(
                Message('No user has the id "{user}".', user=user),
                hint=self._create_example_id_hint(),
                parameter="user",
                value=user,
            )
        return row_index

    def get_label_catalog(self) -> pa.Table:
        """Return one row per label, with its definition, its missing inputs and the fraction of users who have it."""
        user_count = max(self.visible_mask.sum(), 1)
        rows = [
            {
                "name": entry.name,
                "title": entry.title,
                "title_zh": entry.title_zh,
                "tier": entry.tier,
                "dimension": entry.dimension,
                "kind": entry.kind,
                "definition": entry.definition,
                "coverage": pc.and_not(self.get_column(name).is_valid(), self.erased_mask).true_count / user_count,
                "needs": entry.missing_inputs,
            }
            for name, entry in self.label_entries.items()
        ]
        return pa.Table.from_pylist(rows)

    def _get_user_table(self, reveal: bool) -> pa.Table:
        """Return `user_table`, with the unmasked contact columns if `reveal` is set."""
        users = self.user_table
        if reveal:
            private_columns = self.get_table(SnapshotTable.UNMASKED_USER_COLUMNS)
            for name in private_columns.column_names:
                users = users.set_column(users.column_names.index(name), name, private_columns[name])
        return users

    def _get_label_changes(self, row_index: int, labels: dict[str, Any]) -> dict[str, Any]:
        """Compare a user's `labels` with their values in the baseline build."""
        previous_values = _read_row(self.get_table(SnapshotTable.BASELINE_LABELS), row_index)
        is_new_user = "user" in previous_values and previous_values.pop("user") is None
        changed_values = {name: value for name, value in previous_values.items() if value != labels[name]}
        return {"since": self.manifest.baseline_time, "new": is_new_user, "was": {} if is_new_user else changed_values}

    def _get_visible_ids(self, row_indices: list[int] | None) -> list[str | None]:
        """Return the ids of the users at `row_indices`, with None for erased users."""
        user_ids = self.get_column("user").take(pa.array(row_indices or [], pa.int64()))
        return cast("list[str | None]", pc.if_else(self.compute_erased_mask(user_ids), None, user_ids).to_pylist())

    def _find_user_id(self, user: object) -> str | None:
        return cast("str | None", self.resolve_user_ids(pa.array([normalize_id(user)], pa.string()))[0].as_py())

    def _require_user_id(self, user: object) -> str:
        user_id = self._find_user_id(user)
        if user_id is None:
            self.find_key_row_index(user)  # Raises if the id is unknown, so it is shared otherwise.
            command = Command("identity", cli=f"limner identity {user}", python=f'Workspace.identity("{user}")')
            raise InvalidParameterError(
                Message('The id "{user}" is shared by several users.', user=user),
                hint=Message("List them with {command}.", command=command),
                parameter="user",
                value=user,
            )
        return user_id

    def _get_identity_keys(self, user_id: str) -> pa.ChunkedArray:
        identities = self.get_table(SnapshotTable.IDS)
        return identities["key"].filter(pc.equal(identities["person"], user_id))

    def _create_example_id_hint(self) -> Message | None:
        user_ids = self.user_table["user"]
        middle_id = user_ids.slice(len(user_ids) // 2, length=1)
        examples = middle_id.filter(pc.invert(self.compute_erased_mask(middle_id))).to_pylist()
        return Message('Ids in this workspace look like "{example}".', example=examples[0]) if examples else None


def get_item_title(items: pa.Table, item_id: str) -> str | None:
    """Return the display name of an item in a snapshot's item table, or None if it is unknown or has no text."""
    row_index = find_sorted_index(items["item"], item_id)
    return None if row_index < 0 else cast("str | None", get_display_names(items)[row_index].as_py())


def _read_row(table: pa.Table, row_index: int) -> dict[str, Any]:
    return {name: column[row_index].as_py() for name, column in zip(table.column_names, table.columns, strict=True)}
