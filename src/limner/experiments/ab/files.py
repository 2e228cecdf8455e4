"""The Parquet files of an experiment: a campaign's assignments, and the users' attributes at the start.

Both store identity keys in the column `alias`, which is where an erasure looks for them.
"""

import hashlib
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.user_groups import UserMask
from limner.common.filesystem import replace_atomically
from limner.common.i18n import Message
from limner.data.events.record import CONTEXT_PREFIX, TIMESTAMP_TYPE
from limner.errors import InsufficientDataError
from limner.pipeline.erasure import erase_from_file
from limner.serving.assignment import assign_arm_index
from limner.storage.column_encoding import dictionary_decode_table
from limner.storage.directory import WorkspaceDirectory
from limner.storage.experiments import Experiment
from limner.storage.import_store import write_part
from limner.storage.snapshot_files import SnapshotTable

_LIVE_EXPOSURE_SCHEMA = pa.schema(
    {"key": pa.string(), "arm": pa.string(), "time": TIMESTAMP_TYPE, "shown": pa.int64(), "clicks": pa.int64()}
)
_FILE_NAME_HEX_DIGITS = 12


def write_campaign_assignments(profiles: ProfileReader, campaign: Experiment, members: UserMask) -> None:
    """Assign each of `members` to an arm of `campaign`, and store the assignments.

    Raises:
        InsufficientDataError: If `members` is empty.
    """
    if not members.any():
        raise InsufficientDataError(
            Message("The audience has no users, so there is nothing to split."),
            parameter="audience",
            value=campaign.audience,
        )
    user_keys = _get_primary_keys(profiles).filter(members)
    arm_indices = [assign_arm_index(campaign.name, key, campaign.weights) for key in user_keys.to_pylist()]
    assignments = pa.table({"alias": user_keys, "arm": pa.array(campaign.arms).take(arm_indices)})
    with replace_atomically(_get_assignment_path(profiles.directory, campaign), is_private=True) as temporary_path:
        write_part(assignments, temporary_path)


def load_exposures(directory: WorkspaceDirectory, experiment: Experiment) -> pa.Table:
    """Return the exposures as `key`, `arm` and `time`; for a live experiment, also `shown` and `clicks`."""
    if not experiment.scene:
        assignments = pq.ParquetFile(_get_assignment_path(directory, experiment)).read().rename_columns(["key", "arm"])
        exposure_time = pa.scalar(experiment.started_at, TIMESTAMP_TYPE)
        return assignments.append_column("time", pa.repeat(exposure_time, len(assignments)))
    schema = _LIVE_EXPOSURE_SCHEMA
    rows = directory.event_queue.read_exposures(experiment.name)
    columns = list(zip(*rows, strict=True)) or [()] * len(schema)
    return pa.table(list(map(pa.array, columns, schema.types)), schema=schema)


def is_user_provided(profiles: ProfileReader, name: str) -> bool:
    """Return whether the column is an attribute, or a label that restates one.

    Earlier values of such a column cannot be recomputed from events.
    """
    entry = profiles.label_entries.get(name)
    if entry is None:
        return name != "user"
    return entry.dimension == "who" and entry.kind == "text" and name not in profiles.directory.config.labels


def save_initial_attributes(profiles: ProfileReader, experiment: Experiment) -> None:
    """Store the user-provided columns before any arm can change them.

    Nothing is stored for a campaign that is dated before the latest build, whose values may already be affected.
    """
    users = profiles.user_table
    directory = profiles.directory
    names = [
        name for name in users.column_names if is_user_provided(profiles, name) and users[name].null_count < len(users)
    ]
    if not names or profiles.manifest.built_at > experiment.started_at:
        return
    attributes = dictionary_decode_table(users.select(names)).rename_columns([CONTEXT_PREFIX + name for name in names])
    path = _get_attribute_path(directory, experiment)
    with replace_atomically(path, is_private=True) as temporary_path:
        write_part(attributes.add_column(0, "alias", _get_primary_keys(profiles)), temporary_path)
    # A concurrent erasure may have processed this directory before the file existed.
    started_erasure_count = directory.catalog.count_erasures().started
    if started_erasure_count > profiles.manifest.erasure_count:
        erase_from_file(path, directory.load_tombstones())


def load_initial_attribute(directory: WorkspaceDirectory, experiment: Experiment, name: str) -> pa.Table | None:
    """Return each `key` with its `value` of the attribute `name` at the start, or None if it was not stored."""
    path = _get_attribute_path(directory, experiment)
    if not path.exists():
        return None
    with pq.ParquetFile(path) as file:
        if CONTEXT_PREFIX + name not in file.schema_arrow.names:
            return None
        return file.read(["alias", CONTEXT_PREFIX + name]).rename_columns(["key", "value"])


def remove_experiment_files(directory: WorkspaceDirectory, experiment: Experiment) -> None:
    """Delete the files of `experiment`, if it has any."""
    _get_assignment_path(directory, experiment).unlink(missing_ok=True)
    _get_attribute_path(directory, experiment).unlink(missing_ok=True)


def _get_primary_keys(profiles: ProfileReader) -> pa.ChunkedArray:
    """Return, for each user of the snapshot, the identity key from which their canonical id is derived."""
    id_table = profiles.get_table(SnapshotTable.IDS)
    primary_ids = id_table.filter(id_table["name"])
    return primary_ids["key"].take(pc.index_in(profiles.get_column("user"), primary_ids["person"]))


def _get_assignment_path(directory: WorkspaceDirectory, campaign: Experiment) -> Path:
    return _get_hashed_path(directory, campaign.name)


def _get_attribute_path(directory: WorkspaceDirectory, experiment: Experiment) -> Path:
    # With the start time in the name, a concurrent start that is then rejected as a duplicate overwrites nothing.
    return _get_hashed_path(directory, f"{experiment.name} {experiment.started_at.timestamp()}")


def _get_hashed_path(directory: WorkspaceDirectory, identifier: str) -> Path:
    digest = hashlib.sha256(identifier.encode()).hexdigest()
    return directory.campaigns_directory / f"{digest[:_FILE_NAME_HEX_DIGITS]}.parquet"
