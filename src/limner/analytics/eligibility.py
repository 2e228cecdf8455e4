"""The eligibility filter, which batch queries and online serving share.

An item is ineligible if it is unavailable, is a fee, or matches an exclusion rule of the workspace. The rule for users
is in `limner.analytics.privacy`.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.profiles.reader import ProfileReader
from limner.data.events.availability import AVAILABILITY_ATTRIBUTE, find_fee_items, find_unavailable_items
from limner.data.events.exclusion import find_excluded_items
from limner.data.events.ids import find_sorted_index
from limner.errors import LimnerError
from limner.storage.queued_rows import apply_attribute_update
from limner.storage.snapshot_files import SnapshotDocument, SnapshotTable

_MAX_BINARY_SEARCHES = 200  # For more ids, one pass over all items is faster.


class ItemEligibility:
    """The ineligible items of a snapshot, kept up to date with the item updates that were queued since.

    Args:
        profiles: The snapshot.
        exclusion_rules: The exclusion rules of the workspace.

    Attributes:
        ineligible_ids: The ids of the items that no list may contain. An excluded item is not in the item table.
        updated_fields: The fields that were changed since the snapshot, by item id.
    """

    def __init__(self, profiles: ProfileReader, exclusion_rules: list[str]) -> None:
        self._items = profiles.get_table(SnapshotTable.ITEMS)
        self._can_have_fees = "purchase" in profiles.manifest.actions
        self._exclusion_rules = exclusion_rules
        self._excluded_ids = set(profiles.snapshot.read_document(SnapshotDocument.EXCLUDED_ITEMS, list[str]) or ())
        self.ineligible_ids = self._excluded_ids.union(profiles.manifest.fee_items, find_unavailable_items(self._items))
        self.updated_fields: dict[str, dict[str, str]] = {}

    def apply_updates(self, encoded_bodies: Iterable[str]) -> list[str]:
        """Apply the JSON bodies of queued item records, oldest first, and return the distinct ids of their items."""
        updated_ids: dict[str, None] = {}
        for body in encoded_bodies:
            fields = msgspec.json.decode(body)
            item_id = fields.pop("item")
            # Other threads read without a lock, so a published dictionary is never modified.
            merged_fields = dict(self.updated_fields.get(item_id, {}))
            apply_attribute_update(merged_fields, {name.casefold(): value for name, value in fields.items()})
            self.updated_fields[item_id] = merged_fields
            updated_ids[item_id] = None
        if not updated_ids:
            return []

        items = self._build_current_rows(list(updated_ids))
        ineligible_ids = {*find_unavailable_items(items), *self._find_excluded_ids(items)}
        ineligible_ids |= self._excluded_ids & updated_ids.keys()
        if self._can_have_fees:
            ineligible_ids.update(find_fee_items(items))
        self.ineligible_ids |= ineligible_ids
        self.ineligible_ids -= updated_ids.keys() - ineligible_ids
        return list(updated_ids)

    def find_ineligible_unknown_ids(self, item_ids: list[str]) -> set[str]:
        """Return the ineligible ones among ids that are neither in the item table nor in an update."""
        ineligible_ids = self._excluded_ids.intersection(item_ids)
        if item_ids and self._exclusion_rules:
            ineligible_ids.update(self._find_excluded_ids(pa.table({"item": item_ids})))
        return ineligible_ids

    def _find_excluded_ids(self, items: pa.Table) -> list[str]:
        with suppress(LimnerError):  # An invalid rule fails the next build, and must not fail every request.
            excluded_ids: list[str] = find_excluded_items(self._exclusion_rules, [items])[0].to_pylist()
            return excluded_ids
        return []

    def _build_current_rows(self, item_ids: list[str]) -> pa.Table:
        """Return the current value of each field of `item_ids` that eligibility can depend on."""
        rows = [self.updated_fields[item_id] for item_id in item_ids]
        columns = {"item": pa.array(item_ids, pa.string())}
        stored_ids = self._items["item"]
        if len(item_ids) <= _MAX_BINARY_SEARCHES:
            positions = np.array([find_sorted_index(stored_ids, item_id) for item_id in item_ids])
            row_indices = pa.array(positions, mask=positions < 0)
        else:
            row_indices = pc.index_in(columns["item"], stored_ids)
        stored_names = {name.casefold(): name for name in self._items.column_names}
        for name in ("title", AVAILABILITY_ATTRIBUTE):
            columns[name] = pa.array([row.get(name) for row in rows], pa.string())
            if name in stored_names:
                columns[name] = pc.coalesce(
                    columns[name], self._items[stored_names[name]].take(row_indices).cast(pa.string())
                )
        if self._exclusion_rules:
            for name in set().union(*rows) - columns.keys():
                columns[name] = pa.array([row.get(name) for row in rows], pa.string())
        return pa.table(columns)


def find_ineligible_items(profiles: ProfileReader) -> list[str]:
    """Return the sorted ids of the items that are ineligible now, after every update that the service acknowledged."""
    directory = profiles.directory
    eligibility = ItemEligibility(profiles, directory.config.exclude_items)
    updates = directory.event_queue.read_item_updates(profiles.manifest.last_sequence)
    eligibility.apply_updates(body for _, body in updates)
    return sorted(eligibility.ineligible_ids)


def drop_items(table: pa.Table, column_name: str, item_ids: Collection[str]) -> pa.Table:
    """Return `table` without the rows whose value in `column_name` is one of `item_ids`."""
    if not item_ids:
        return table
    return table.filter(pc.invert(pc.is_in(table[column_name], pa.array(item_ids, pa.string()))))
