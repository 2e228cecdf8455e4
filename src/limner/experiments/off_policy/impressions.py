"""Reads logged impressions: one row per item shown, with its propensity and whether it was clicked."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Option, Text, join_list, join_sentences
from limner.data.events.actions import ACTIONS
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import TRUE_VALUES
from limner.data.identity.keys import build_identity_keys
from limner.errors import InsufficientDataError, InvalidInputError, InvalidParameterError, create_unknown_name_error
from limner.experiments.off_policy.estimators import Codes
from limner.io.columns import combine_chunks, parse_ids, to_bool_array
from limner.io.parsing.parser import ColumnsByRole
from limner.io.parsing.rejects import RejectCollector
from limner.io.records import RecordParser, parse_records
from limner.io.schema.action_names import build_action_mapping, normalize_action_value
from limner.io.sources.source import RowSource

ClusterUnit = Literal["user", "request", "row"]

_BOOLEAN_VALUES = {
    **dict.fromkeys((*TRUE_VALUES, "t", "wahr", "vrai"), True),
    **dict.fromkeys(("no", "false", "n", "0", "否", "f", "falsch", "faux"), False),
}
_MIN_PROPENSITY = 1e-100  # Keeps the square of an importance weight finite.
_MAX_LISTED_NAMES = 30
_MAX_QUOTED_VALUE_LENGTH = 60

_BOOLEAN_HINT = Message("Use 1 or 0.")
_CLICK_HINT = join_sentences(
    _BOOLEAN_HINT,
    Message(
        "Alternatively, map the value with {as_click} or {as_impression}.",
        as_click=Option("actions", {"VALUE": "click"}),
        as_impression=Option("actions", {"VALUE": "impression"}),
    ),
)


@dataclass(frozen=True)
class ImpressionLog:
    """The randomized impressions of a log.

    Attributes:
        name: The source's name, for messages.
        table: `item`, `propensity` and `click`, the log's other roles, and its context columns.
        notes: Caveats for the reader.
    """

    name: str
    table: pa.Table
    notes: list[Text]


class _ImpressionParser(RecordParser):
    """Validates the probabilities of each batch, and converts `click` and `explored` to booleans."""

    def __init__(self, source: RowSource, options: ReadOptions, target_column: str | None) -> None:
        super().__init__(source, options, "UTC", "impressions", ("item", "propensity"), ("propensity", "target"))
        if target_column:  # Assigned last, because it may be the same column as the propensity.
            self.roles["target"] = [target_column]
        if not self.roles.keys() & {"click", "action"}:
            raise InvalidInputError(
                Message(
                    "{source}: no column indicates which impressions were clicked. The columns are {columns}.",
                    source=source.name,
                    columns=join_list(source.columns[:_MAX_LISTED_NAMES], "and", quoted=True),
                ),
                hint=Message("Specify it with {option}.", option=Option("columns", {"click": "NAME"})),
                parameter="columns",
            )
        action_mapping = build_action_mapping(options.actions)
        is_positive_action = {value: ACTIONS[action].sign > 0 for value, action in action_mapping.items()}
        self._click_values = _BOOLEAN_VALUES | is_positive_action

    def finalize_columns(self, columns: ColumnsByRole, rejects: RejectCollector) -> None:
        super().finalize_columns(columns, rejects)
        propensities = np.asarray(columns["propensity"])
        is_valid = (propensities > _MIN_PROPENSITY) & (propensities <= 1)
        rejects.reject_rows(~is_valid, Message('the propensity "{value}" is not in (0, 1]'), columns["propensity"])
        if (target := columns.get("target")) is not None:
            rejects.reject_rows(to_bool_array(target.is_null()), Message("no probability for the target policy"))
            probabilities = np.asarray(target)
            is_out_of_range = (probabilities < 0) | (probabilities > 1)
            rejects.reject_rows(is_out_of_range, Message('the target probability "{value}" is not in [0, 1]'), target)
        for role in ("position", "request"):
            if role in columns:
                columns[role] = parse_ids(columns[role]).values
        click_role = "click" if "click" in columns else "action"
        columns["click"] = self._parse_booleans(click_role, columns, self._click_values, rejects, _CLICK_HINT)
        columns.pop("action", None)
        if "explored" in columns:
            columns["explored"] = self._parse_booleans("explored", columns, _BOOLEAN_VALUES, rejects, _BOOLEAN_HINT)

    def _parse_booleans(
        self, role: str, columns: ColumnsByRole, known_values: dict[str, bool], rejects: RejectCollector, hint: Text
    ) -> pa.Array:
        """Convert the column of `role`. An unknown value is an error: dropping rows by outcome would bias the rate."""
        raw_values = columns[role]
        encoded = pc.dictionary_encode(parse_ids(raw_values).values)
        dictionary = [known_values.get(normalize_action_value(value)) for value in encoded.dictionary.to_pylist()]
        booleans = pa.array(dictionary, pa.bool_()).take(encoded.indices)
        is_unknown = to_bool_array(encoded.is_valid()) & to_bool_array(booleans.is_null()) & ~rejects.is_rejected
        if is_unknown.any():
            row_index = np.argmax(is_unknown)
            value = raw_values[row_index].as_py()[:_MAX_QUOTED_VALUE_LENGTH]
            message = Message(
                '{source}, line {line}: the column "{column}" contains "{value}", which is neither true nor false.',
                source=self.source.name,
                line=rejects.batch.line_numbers[row_index],
                column=self.roles[role][0],
                value=value,
            )
            raise InvalidInputError(message, hint=hint, value=value)
        return booleans


def read_impressions(
    source: RowSource, options: ReadOptions, scene: str | None, target_column: str | None
) -> ImpressionLog:
    """Read the impressions whose items were drawn at random: if the log marks explored slots, only those.

    Args:
        source: The log.
        options: The reading options.
        scene: The scene to keep, or None for all.
        target_column: The column that holds the target policy's probabilities, if any. It gets the role `target`.
    """
    table, rejected_count = parse_records(_ImpressionParser(source, options, target_column))
    notes: list[Text] = []
    if rejected_count:
        notes.append(Message("Rows excluded because they could not be read: {count:,}.", count=rejected_count))
    if scene is not None:
        table = _select_scene(source.name, table, scene)
    if "explored" in table.column_names:
        total_count = len(table)
        table = table.filter(table["explored"])
        if not len(table):
            raise InsufficientDataError(
                Message(
                    "{source}: no slot was explored, so no item was drawn at random and other policies cannot be "
                    "evaluated.",
                    source=source.name,
                ),
                hint=Message("Set an exploration rate for the scene in limner.toml, such as explore = 0.1."),
            )
        notes.append(
            Message(
                "Only explored slots are randomized, so the estimate covers only those: {count:,} of {total:,}.",
                count=len(table),
                total=total_count,
            )
        )
    scene_count = pc.count_distinct(table["scene"]).as_py() if "scene" in table.column_names else 0
    if scene_count > 1:
        hint = Message("Choose one with {option}.", option=Option("scene"))
        notes.append(join_sentences(Message("{count:,} scenes are pooled.", count=scene_count), hint))
    clicks = combine_chunks(table["click"])
    if clicks.null_count and clicks.false_count:
        notes.append(Message("Rows with an empty click, counted as not clicked: {count:,}.", count=clicks.null_count))
    table = table.drop_columns("click").append_column("click", clicks.fill_null(False))
    return ImpressionLog(source.name, table, notes)


def encode_sorted(column: pa.Array | pa.ChunkedArray) -> Codes:
    """Encode each value as its rank among the distinct values, so codes do not depend on row order. Null ranks last."""
    encoded = pc.dictionary_encode(combine_chunks(column), null_encoding="encode")
    ranks = np.argsort(np.asarray(pc.sort_indices(encoded.dictionary)))
    return np.asarray(ranks[np.asarray(encoded.indices)])


def assign_clusters(impressions: pa.Table) -> tuple[Codes, ClusterUnit]:
    """Cluster each impression by its user if it has one, else by its request, else by itself.

    Returns:
        Each impression's cluster, and the coarsest unit that was used.
    """
    clusters = np.arange(len(impressions))
    unit: ClusterUnit = "row"
    for role in ("request", "user"):
        if role not in impressions.column_names:
            continue
        encoded = pc.dictionary_encode(combine_chunks(impressions[role]))
        keys = build_identity_keys("user", encoded.dictionary).take(encoded.indices)  # Null for placeholders: "guest".
        has_key = to_bool_array(keys.is_valid())
        if has_key.any():  # The offset keeps the new codes distinct from those of the finer unit.
            clusters = np.where(has_key, clusters.max() + 1 + encode_sorted(keys), clusters)
            unit = role
    _, cluster_codes = np.unique(clusters, return_inverse=True)
    return cluster_codes, unit


def _select_scene(source_name: str, impressions: pa.Table, scene: str) -> pa.Table:
    if "scene" not in impressions.column_names:
        raise InvalidParameterError(
            Message("{source} has no scene column.", source=source_name),
            hint=Message(
                "Omit {scene_option}, or specify the column with {column_option}.",
                scene_option=Option("scene"),
                column_option=Option("columns", {"scene": "NAME"}),
            ),
            parameter="scene",
            value=scene,
        )
    scenes = impressions["scene"].unique().drop_null().to_pylist()
    if scene not in scenes:
        error = create_unknown_name_error(Message("scene"), scene, scenes[:_MAX_LISTED_NAMES])
        message = Message("{source}: {problem}", source=source_name, problem=error.message)
        raise InvalidParameterError(message, hint=error.hint, parameter="scene", value=scene)
    return impressions.filter(pc.equal(impressions["scene"], scene))
