"""Analysis of an experiment that another system ran, from an event log and a file of exposures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from functools import partial
from typing import Any, NotRequired, TypedDict, Unpack, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from limner.common import sql
from limner.common.i18n import Message, Option, join_list, join_sentences
from limner.data.events.read_options import ReadKeywords, ReadOptions, convert_and_validate, parse_read_options
from limner.data.events.record import IDENTITY_ROLES, ROLE_TYPES, TIMESTAMP_TYPE, Events
from limner.data.identity.in_memory import are_canonical_user_ids, resolve_event_users
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.errors import (
    InsufficientDataError,
    InvalidInputError,
    InvalidParameterError,
    create_unknown_name_error,
    suggest_nearest_name,
)
from limner.experiments.ab.analysis import AnalysisSpec, analyze_experiment
from limner.experiments.ab.exposures import ExposedUsers, resolve_arm_weights
from limner.experiments.ab.historical_labels import compute_historical_label, rewind_log_metadata
from limner.experiments.ab.metrics import BUILT_IN_METRICS, resolve_metrics
from limner.experiments.ab.outcomes import RECORDED_TIME_COLUMN, OutcomeLog, get_required_roles
from limner.experiments.ab.result import ExperimentResult
from limner.experiments.ab.validity import GENERAL_BALANCE_METRICS
from limner.io.parsing.timestamps import parse_timestamp
from limner.io.reader import LogInput, read_unresolved_events
from limner.io.records import read_records
from limner.io.schema.column_names import EVENT_COLUMN_NAMES, TABLE_COLUMN_NAMES
from limner.io.schema.roles import MissingRolesError
from limner.labels.base import LogMetadata
from limner.labels.evaluator import LabelEvaluator
from limner.storage.experiments import MetricDeclaration
from limner.storage.label_entries import LabelEntry

_EXPOSURE_ROLE_PREFIX = "exposures."
_EXPOSURE_ONLY_ROLES = TABLE_COLUMN_NAMES["exposures"].keys() - EVENT_COLUMN_NAMES.keys()
_MAX_LISTED_EXPERIMENTS = 30
_CLOCK_SAMPLE_SIZE = 5000


class ExperimentDesign(TypedDict):
    """Facts about an experiment that its file of exposures may not contain. `analyze` describes them."""

    control: NotRequired[str | None]
    split: NotRequired[Mapping[str, float] | None]
    experiment: NotRequired[str | None]
    since: NotRequired[str | date | None]


class AnalyzeOptions(ReadKeywords, ExperimentDesign):
    """The keyword options of `analyze`."""


def analyze(
    log: LogInput,
    exposures: LogInput,
    metric: str | Sequence[str] = (),
    *,
    declared: Mapping[str, Mapping[str, object]] | None = None,
    by: str | None = None,
    cuped: bool = True,
    until: str | date | None = None,
    **options: Unpack[AnalyzeOptions],
) -> ExperimentResult:
    """Analyze an experiment that another system ran. No workspace is needed.

    Args:
        log: The events before and after the exposures, as a file or a data frame.
        exposures: A file or a data frame with `user`, `arm` and `time`. A user may have several rows.
        metric: Metric expressions, the primary one first. By default, the built-in metrics that the log supports.
        declared: Custom metrics by name, with the keys that `limner.toml` uses.
        by: A fact label or a column of the exposures to break the primary metric down by.
        cuped: Whether to adjust for pre-exposure behavior.
        until: Exposures and events from this time on are ignored.
        **options: The reading options of `read_events`, and the following. In `columns`, the role `arm` and roles with
            the prefix "exposures." refer to the exposures.

            - `control`: The control group, if it is not recognized by its name.
            - `split`: Each arm's planned weight. By default they are equal.
            - `experiment`: The experiment to analyze, if the file holds several.
            - `since`: The time at which all users were exposed, for a file without times.
    """
    design, log_options, exposure_options = split_options(options)
    declared_metrics = {
        name: convert_and_validate(fields, MetricDeclaration, Message("The metric {name}", name=name))
        for name, fields in (declared or {}).items()
    }
    required_roles = set(IDENTITY_ROLES)
    for resolved_metric in (
        *resolve_metrics(metric or list(BUILT_IN_METRICS), declared_metrics),
        *GENERAL_BALANCE_METRICS,
    ):
        required_roles |= get_required_roles(resolved_metric.components)
    events = read_unresolved_events(log, log_options, None if by else required_roles)  # A label may use any column.
    if not events.has_role("time") or not any(map(events.has_role, IDENTITY_ROLES)):
        raise InsufficientDataError(
            Message("The log needs a user and a time for each event, to find the events that followed an exposure."),
            parameter="log",
        )
    exposure_table, weights = read_exposures(exposures, exposure_options, events.timezone, design)
    event_table, exposure_table = _resolve_identities(events.table, exposure_table)
    end_time = None if until is None else parse_timestamp(until, Option("until"), events.timezone)
    spec = AnalysisSpec(metric, declared_metrics, by, cuped, end_time)
    metadata = _infer_log_metadata(event_table, events.timezone)
    load_label = partial(_compute_fact_label, replace(events, table=event_table), metadata)
    with sql.connect_duckdb(events.timezone) as connection:
        role_columns = [name for name in event_table.column_names if name in ROLE_TYPES]
        connection.register("events", event_table.select(role_columns))
        outcome_log = OutcomeLog(connection, "FROM events", metadata, table=event_table)
        exposed = ExposedUsers.from_exposures(connection, exposure_table, weights)
        check_exposures_match_log(outcome_log, exposed)
        return analyze_experiment(outcome_log, exposed, spec, load_label)


def split_options(options: AnalyzeOptions) -> tuple[ExperimentDesign, ReadOptions, ReadOptions]:
    """Split the options of `analyze` into the design, the log's reading options and the exposures' reading options."""
    design: dict[str, Any] = {key: value for key, value in options.items() if key in ExperimentDesign.__annotations__}
    read_keywords: dict[str, Any] = {key: value for key, value in options.items() if key not in design}
    read_options = parse_read_options(cast(ReadKeywords, read_keywords))
    log_columns = {}
    exposure_columns = {}
    for role, column_name in read_options.columns.items():
        if role in _EXPOSURE_ONLY_ROLES or role.startswith(_EXPOSURE_ROLE_PREFIX):
            exposure_columns[role.removeprefix(_EXPOSURE_ROLE_PREFIX)] = column_name
        else:
            log_columns[role] = column_name
    # A strptime pattern describes one file, whereas a date order such as "day-first" applies to both.
    is_pattern = "%" in (read_options.time_format or "")
    time_format = None if is_pattern else read_options.time_format
    log_options = structs.replace(read_options, columns=log_columns)
    exposure_options = ReadOptions(exposure_columns, time_format=time_format, year=read_options.year)
    return cast(ExperimentDesign, design), log_options, exposure_options


def read_exposures(
    file: LogInput, options: ReadOptions, timezone: str, design: ExperimentDesign
) -> tuple[pa.Table, dict[str, float]]:
    """Read the exposures of one experiment, and return them with each arm's weight."""
    since = design.get("since")
    required_roles = ["user", "arm", "time"] if since is None else ["user", "arm"]
    try:
        exposures = read_records(
            file, "exposures", options, timezone, required_roles, role_prefix=_EXPOSURE_ROLE_PREFIX
        )
    except MissingRolesError as error:
        if "time" not in cast(list[str], error.value):
            raise
        since_hint = Message("If all users were exposed at once, use {option}.", option=Option("since", "TIME"))
        hint = join_sentences(error.hint, since_hint)
        raise MissingRolesError(error.message, hint=hint, parameter=error.parameter, value=error.value) from None
    if since is not None:
        exposure_time = pa.scalar(parse_timestamp(since, Option("since"), timezone), TIMESTAMP_TYPE)
        if "time" in exposures.column_names:
            exposures = exposures.rename_columns({"time": RECORDED_TIME_COLUMN})
        exposures = exposures.append_column("time", pa.repeat(exposure_time, len(exposures)))
    exposures = _select_experiment(exposures, design.get("experiment"))
    return exposures, resolve_arm_weights(exposures["arm"], design.get("control"), design.get("split"))


def check_exposures_match_log(log: OutcomeLog, exposed: ExposedUsers) -> None:
    """Check that at least one exposed user appears in the log. Otherwise every outcome would silently be 0.

    Raises:
        InvalidInputError: If none does.
    """
    for events in log.iter_batches(["user"]):
        if (exposed.user_index.find_indices(events["user"]) >= 0).any():
            return
    raise InvalidInputError(
        Message("No exposed user appears in the log, so the two seem to use different kinds of id."),
        hint=Message(
            "Specify the id columns with {option}.",
            option=Option("columns", {"user": "NAME", f"{_EXPOSURE_ROLE_PREFIX}user": "NAME"}),
        ),
        parameter="exposures",
    )


def _select_experiment(exposures: pa.Table, name: str | None) -> pa.Table:
    known_names = []
    if "experiment" in exposures.column_names:
        known_names = exposures["experiment"].drop_null().unique().to_pylist()
    listed_names = known_names[:_MAX_LISTED_EXPERIMENTS]
    if name:
        if name not in known_names:
            raise create_unknown_name_error(Message("experiment"), name, listed_names, parameter="experiment")
        return exposures.filter(pc.field("experiment") == name)
    if len(known_names) > 1:
        raise InvalidInputError(
            Message("The exposures belong to several experiments: {names}.", names=join_list(listed_names)),
            hint=Message("Choose one with {option}.", option=Option("experiment", "NAME")),
            parameter="experiment",
        )
    return exposures


def _resolve_identities(events: pa.Table, exposures: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Replace the id columns of both tables by one column `user` of canonical user ids.

    Exposures are resolved together with the events, so a later login claims an anonymous exposure.
    """
    event_roles = [role for role in IDENTITY_ROLES if role in events.column_names]
    exposure_roles = [role for role in IDENTITY_ROLES if role in exposures.column_names]
    if event_roles == exposure_roles == ["user"] and are_canonical_user_ids(exposures["user"].combine_chunks()):
        return events, exposures
    id_tables = [events.select([*event_roles, "time"]), exposures.select([*exposure_roles, "time"])]
    user_ids = resolve_event_users(pa.concat_tables(id_tables, promote_options="default"))["user"]
    return (
        events.drop_columns(event_roles).append_column("user", user_ids[: len(events)]),
        exposures.drop_columns(exposure_roles).append_column("user", user_ids[len(events) :]),
    )


def _infer_log_metadata(events: pa.Table, timezone: str) -> LogMetadata:
    """Return the log's roles and actions. It has the role "clock" if any sampled event is not at local midnight."""
    roles = {name for name in events.column_names if events[name].null_count < len(events)}
    stride = len(events) // _CLOCK_SAMPLE_SIZE + 1
    sampled_times = pa.chunked_array(chunk.take(np.arange(0, len(chunk), stride)) for chunk in events["time"].chunks)
    local_times = pc.local_timestamp(sampled_times.cast(pa.timestamp("us", timezone)))
    times_of_day_us = local_times.cast(pa.time64("us")).cast(pa.int64())
    if pc.max(times_of_day_us).as_py():
        roles.add("clock")
    return LogMetadata(None, timezone, frozenset(roles), frozenset(events["action"].unique().to_pylist()))


def _compute_fact_label(
    events: Events, metadata: LogMetadata, raw_name: str, user_ids: pa.Array, as_of: datetime
) -> tuple[pa.Array, LabelEntry]:
    """Implement `HistoricalLabelLoader` for the fact labels that need nothing but events."""
    # These modules are slow to import, and only a breakdown needs them.
    from limner.labels.expressions.evaluator import resolve_label_name
    from limner.labels.registry import FACT_LABELS

    labels = {name: label for name, label in FACT_LABELS.items() if label.dimension != "who"}
    names_by_alias: dict[str, str] = {}
    for label_name, label in labels.items():
        names_by_alias |= dict.fromkeys((label_name, label.title, label.title_zh), label_name)
    name = resolve_label_name(names_by_alias, raw_name)
    if name is None:
        raise InvalidParameterError(
            Message('"{name}" is neither a column of the exposures nor a fact label.', name=raw_name),
            hint=join_sentences(
                suggest_nearest_name(raw_name, names_by_alias),
                Message("For other labels and attributes, import the log into a workspace and analyze it there."),
            ),
            parameter="by",
            value=raw_name,
        )
    evaluator = LabelEvaluator(labels, PartitionedTimelines.from_events(events), rewind_log_metadata(metadata, as_of))
    return compute_historical_label(evaluator, name, user_ids)
