"""Manual merges and splits of user identities."""

from limner.analytics.profiles.reader import ProfileReader
from limner.common.i18n import Message
from limner.errors import InvalidParameterError
from limner.pipeline.build import rebuild_snapshot
from limner.storage.directory import WorkspaceDirectory
from limner.storage.snapshot_files import SnapshotTable
from limner.storage.snapshots import Manifest


def apply_identity_override(
    directory: WorkspaceDirectory, profiles: ProfileReader, first_id: object, second_id: object, *, is_merge: bool
) -> Manifest:
    """Store a merge or a split of two ids, and rebuild the snapshot. The caller must hold the write lock.

    Args:
        directory: The workspace.
        profiles: The current snapshot, in which the ids are looked up.
        first_id: An id of any role. In a merge, its user's canonical id is retained.
        second_id: Another id. In a split, None separates `first_id` from all other ids.
        is_merge: True to merge, False to split.

    Raises:
        NotFoundError: If an id is unknown.
        InvalidParameterError: If a required id is missing, or both ids are the same.
    """
    keys = profiles.snapshot.read_table(SnapshotTable.IDS)["key"]

    def find_identity_key(raw_id: object) -> str | None:
        key: str | None = None if raw_id is None else keys[profiles.find_key_row_index(raw_id)].as_py()
        return key

    first_key = find_identity_key(first_id)
    second_key = find_identity_key(second_id)
    if first_key is None or first_key == second_key or (is_merge and second_key is None):
        raise InvalidParameterError(Message("Specify two different ids."))
    directory.catalog.add_identity_override(is_merge, first_key, second_key)
    return rebuild_snapshot(directory, directory.config)
