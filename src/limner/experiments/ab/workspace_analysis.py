"""Analyzes and plans experiments on all current events of a workspace, including those that no build has seen."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from limner.analytics.audiences.audience import Audience
from limner.analytics.audiences.label_names import resolve_breakdown_label
from limner.analytics.profiles.reader import ProfileReader
from limner.common import sql
from limner.common.formatting import StringOrStrings
from limner.common.i18n import Message, Option
from limner.data.events.record import IDENTITY_ROLES
from limner.data.identity.keys import build_candidate_keys, build_identity_keys
from limner.data.identity.masking import build_canonical_user_ids
from limner.errors import LimnerError
from limner.experiments.ab.analysis import AnalysisSpec, analyze_experiment
from limner.experiments.ab.exposures import ExposedUsers
from limner.experiments.ab.external import AnalyzeOptions, check_exposures_match_log, read_exposures, split_options
from limner.experiments.ab.files import is_user_provided, load_exposures, load_initial_attribute
from limner.experiments.ab.historical_labels import compute_historical_label, rewind_log_metadata
from limner.experiments.ab.metrics import adapt_metrics_to_log, resolve_metrics
from limner.experiments.ab.notes import describe_counted_period
from limner.experiments.ab.outcomes import OutcomeLog
from limner.experiments.ab.planning import ExperimentPlan, PowerAnalysisSpec, plan_from_log
from limner.experiments.ab.result import ExperimentResult
from limner.io.parsing.timestamps import parse_timestamp
from limner.io.reader import LogInput
from limner.pipeline.compaction import open_imports_with_queue
from limner.pipeline.event_log.resolved_log import ResolvedLog
from limner.serving.arms import format_pause_warning, validate_experiment_scenes
from limner.serving.pauses import record_pause_state
from limner.storage.config import CONFIG_FILE_NAME
from limner.storage.directory import WorkspaceDirectory
from limner.storage.experiments import CONTROL_ARM, Experiment
from limner.storage.label_entries import LabelEntry
from limner.storage.snapshot_files import SnapshotTable

_FILE_TIME_RESOLUTION = timedelta(milliseconds=10)  # A file's time may lag behind the clock by one kernel tick.


def analyze_stored_experiment(
    directory: WorkspaceDirectory,
    get_profiles: Callable[[], ProfileReader],
    experiment: Experiment,
    metrics: StringOrStrings,
    *,
    by: str | None,
    cuped: bool,
) -> ExperimentResult:
    """Analyze one of the workspace's own experiments. `ExperimentManager.result` describes the arguments."""
    notes: list[str] = []
    if pause_warning := _find_pause_warning(directory, get_profiles, experiment):
        notes.append(pause_warning)
        # The service records a pause at its next request, which may not have come yet.
        experiment = record_pause_state(directory, experiment, True, _get_last_change_time(directory))
    notes += describe_counted_period(experiment, directory.config.timezone)
    # A campaign acts through a message that was already sent, so stopping it does not end its effect.
    until = experiment.stopped_at if experiment.scene else None
    if experiment.pauses and experiment.is_paused:
        until = experiment.pauses[-1].started_at
    spec = AnalysisSpec(metrics or experiment.metrics, directory.config.metrics, by, cuped, until, experiment)
    exposures = load_exposures(directory, experiment)
    result = _analyze_exposures(directory, get_profiles, exposures, experiment.weights_by_arm, spec)
    return structs.replace(result, notes=[*notes, *result.notes])


def analyze_external_exposures(
    directory: WorkspaceDirectory,
    get_profiles: Callable[[], ProfileReader],
    exposures: LogInput,
    metrics: StringOrStrings,
    *,
    by: str | None,
    cuped: bool,
    until: str | date | None,
    options: AnalyzeOptions,
) -> ExperimentResult:
    """Analyze the exposures that another system recorded. `limner.analyze` describes the arguments."""
    config = directory.config
    design, _, exposure_options = split_options(options)
    exposure_timezone = options.get("timezone") or config.timezone
    exposure_table, weights = read_exposures(exposures, exposure_options, exposure_timezone, design)
    end_time = None if until is None else parse_timestamp(until, Option("until"), config.timezone)
    spec = AnalysisSpec(metrics, config.metrics, by, cuped, end_time)
    exposure_table = _add_user_keys(exposure_table, config.default_calling_code)
    return _analyze_exposures(directory, get_profiles, exposure_table, weights, spec)


def plan_from_workspace(
    directory: WorkspaceDirectory, metric_name: str, *, lift: float, arm_count: int, traffic_fraction: float
) -> ExperimentPlan:
    """Run a power analysis on the last weeks of the workspace's events. `PowerAnalysisSpec` has the arguments."""
    spec = PowerAnalysisSpec(lift, arm_count, traffic_fraction)
    metrics = resolve_metrics([metric_name], directory.config.metrics)
    with _open_outcome_log(directory, as_of=None) as (log, _):
        (metric,) = adapt_metrics_to_log(metrics, log.metadata)
        return plan_from_log(spec, log, metric)


def list_members(profiles: ProfileReader, experiment: Experiment, include_control: bool, reveal: bool) -> pa.Table:
    """Return the exposed users of the snapshot, with their `arm` and attributes.

    An attribute that is itself named "arm" becomes `arm_attribute`.
    """
    directory = profiles.directory
    exposures = _resolve_user_keys(
        directory, profiles.get_table(SnapshotTable.IDS), load_exposures(directory, experiment)
    )
    with sql.connect_duckdb() as connection:
        first_exposures = ExposedUsers.from_exposures(connection, exposures, experiment.weights_by_arm).first_exposures
    arms = first_exposures["arm"].take(pc.index_in(profiles.get_column("user"), first_exposures["user"]))
    is_member = arms.is_valid() if include_control else pc.not_equal(arms, CONTROL_ARM).fill_null(False)
    row_indices = np.flatnonzero(np.asarray(is_member) & profiles.visible_mask)
    members = profiles.get_user_rows(row_indices, labels=[], reveal=reveal)
    column_names = ["arm_attribute" if name == "arm" else name for name in members.column_names]
    return members.rename_columns(column_names).add_column(1, "arm", arms.take(row_indices))


def _analyze_exposures(
    directory: WorkspaceDirectory,
    get_profiles: Callable[[], ProfileReader],
    exposures: pa.Table,
    weights: Mapping[str, float],
    spec: AnalysisSpec,
) -> ExperimentResult:
    """Analyze exposures against the events of a workspace.

    Args:
        directory: The workspace.
        get_profiles: Returns the latest snapshot. It is called only for a breakdown.
        exposures: An identity `key`, an `arm` and a `time` per row.
        weights: Each arm's weight, the control first.
        spec: The metrics and options.
    """
    with _open_outcome_log(directory, datetime.now(UTC) + timedelta(days=1)) as (log, resolved_log):
        user_exposures = _resolve_user_keys(directory, resolved_log.population.identity.ids, exposures)
        exposed = ExposedUsers.from_exposures(log.connection, user_exposures, weights)
        if spec.experiment is None:
            check_exposures_match_log(log, exposed)
        label_loader = _WorkspaceLabelLoader(get_profiles, resolved_log, spec.experiment)
        result = analyze_experiment(log, exposed, spec, label_loader.load_label)
        return structs.replace(result, notes=result.notes + label_loader.notes)


def _find_pause_warning(
    directory: WorkspaceDirectory, get_profiles: Callable[[], ProfileReader], experiment: Experiment
) -> str | None:
    """Return why the service cannot currently run a live experiment, or None if it can."""
    if not experiment.scene or experiment.stopped_at:
        return None
    try:
        validate_experiment_scenes(experiment, directory.config.all_scenes)
        Audience.from_rule(get_profiles(), experiment.audience or "everyone", is_stored=True)
    except LimnerError as error:
        return format_pause_warning(experiment, error)
    return None


def _get_last_change_time(directory: WorkspaceDirectory) -> datetime:
    """Return when the configuration or the current snapshot last changed, either of which can cause a pause."""
    paths = (directory.path / CONFIG_FILE_NAME, directory.snapshots.pointer_path)
    changed_at = datetime.fromtimestamp(max(path.stat().st_ctime for path in paths if path.exists()), UTC)
    return min(changed_at + _FILE_TIME_RESOLUTION, datetime.now(UTC))


def _add_user_keys(exposures: pa.Table, calling_code: int | None) -> pa.Table:
    """Add the column `key`, with each row's highest-priority identity key, and drop the id columns except `user`.

    A `user` value may state its own kind, such as "device:d42", as it does in exports.
    """
    roles = [role for role in IDENTITY_ROLES if role in exposures.column_names]
    key_columns = [build_identity_keys(role, exposures[role].combine_chunks(), calling_code) for role in roles]
    if "user" in roles and pc.any(pc.match_substring(exposures["user"], ":")).as_py():
        explicit_keys, *_ = build_candidate_keys(exposures["user"].combine_chunks(), calling_code)
        key_columns.insert(0, explicit_keys)
    exposures = exposures.drop_columns([role for role in roles if role != "user"])
    return exposures.append_column("key", pc.coalesce(*key_columns))


@dataclass(frozen=True)
class _WorkspaceLabelLoader:
    """Provides the label of a breakdown, and collects caveats on it in `notes`."""

    get_profiles: Callable[[], ProfileReader]
    resolved_log: ResolvedLog
    experiment: Experiment | None
    notes: list[str] = field(default_factory=list)

    def load_label(self, raw_name: str, user_ids: pa.Array, as_of: datetime) -> tuple[pa.Array, LabelEntry | None]:
        """Implement `HistoricalLabelLoader` for any label or attribute of the workspace."""
        profiles = self.get_profiles()
        name = resolve_breakdown_label(profiles, raw_name)
        entry = profiles.label_entries.get(name)
        if is_user_provided(profiles, name):
            initial_values = self._load_initial_values(profiles.directory, name, user_ids)
            if initial_values is not None:
                return initial_values, entry
            if profiles.manifest.built_at > as_of:
                self.notes.append(
                    Message(
                        "{name} is from the latest build. If an arm can change it, the breakdown is biased.", name=name
                    )
                )
        elif profiles.as_of is not None and profiles.as_of > as_of:
            return self._recompute_label(profiles, name, user_ids, as_of)
        return profiles.get_column(name).take(pc.index_in(user_ids, profiles.get_column("user"))), entry

    def _load_initial_values(self, directory: WorkspaceDirectory, name: str, user_ids: pa.Array) -> pa.Array | None:
        attribute = load_initial_attribute(directory, self.experiment, name) if self.experiment else None
        if attribute is None:
            return None
        attribute = _resolve_user_keys(directory, self.resolved_log.population.identity.ids, attribute).drop_null()
        return attribute["value"].take(pc.index_in(user_ids, attribute["user"])).combine_chunks()

    def _recompute_label(
        self, profiles: ProfileReader, name: str, user_ids: pa.Array, as_of: datetime
    ) -> tuple[pa.Array, LabelEntry]:
        from limner.pipeline.stages.labeling import UserLabeling  # Slow to import, and needed only here.

        config = profiles.directory.config
        # A provisional horizon depends on later events, so only a configured or pinned one is kept.
        horizon_days = config.horizon or (config.pinned.horizon if config.pinned else None)
        metadata = replace(rewind_log_metadata(profiles.log_metadata, as_of), horizon_days=horizon_days)
        earlier_log = replace(self.resolved_log, metadata=metadata)
        labeling = UserLabeling.from_log(profiles.timelines, earlier_log, config, profiles.snapshot)
        return compute_historical_label(labeling.evaluator, name, user_ids)


@contextmanager
def _open_outcome_log(
    directory: WorkspaceDirectory, as_of: datetime | None
) -> Iterator[tuple[OutcomeLog, ResolvedLog]]:
    """Open the imported and the queued events before `as_of`, with identities resolved."""
    config = directory.config
    with (
        open_imports_with_queue(directory) as imports,
        TemporaryDirectory() as spill_directory,
        sql.connect_duckdb(config.timezone, Path(spill_directory)) as connection,
    ):
        as_of = as_of if "time" in imports.roles else None
        resolved_log = ResolvedLog.from_imports(connection, directory, imports, config, as_of)
        metadata = resolved_log.metadata
        columns = "*" if "time" in metadata.roles else "*, NULL::TIMESTAMPTZ AS time"
        if directory.event_queue.get_last_sequence():  # Live events have times of day, even in a log of dates.
            metadata = replace(metadata, roles=metadata.roles | {"clock"})
        query = f"SELECT {columns} FROM ({resolved_log.query})"
        yield OutcomeLog(connection, query, metadata, resolved_log.spelling_maps), resolved_log


def _resolve_user_keys(directory: WorkspaceDirectory, id_table: pa.Table, table: pa.Table) -> pa.Table:
    """Replace the column `key` of `table` by canonical ids in `user`, and drop the rows of erased users.

    A key that is not in `id_table` stands for a separate user without events.
    """
    started_erasure_count = directory.catalog.count_erasures().started
    if started_erasure_count:
        table = table.filter(~directory.load_tombstones().match_markers(table["key"].combine_chunks()))
    keys = table["key"].combine_chunks()
    id_row_indices = pc.index_in(keys, id_table["key"])
    user_ids = pc.if_else(
        id_row_indices.is_valid(), id_table["person"].take(id_row_indices), build_canonical_user_ids(keys, None)
    )
    if "user" in table.column_names:  # A masked id from an export has no key, but is already a canonical id.
        is_canonical = pc.is_in(table["user"], id_table["person"].drop_null())
        user_ids = pc.coalesce(user_ids, pc.if_else(is_canonical, table["user"], None))
        table = table.drop_columns("user")
    return table.drop_columns("key").append_column("user", user_ids)
