"""Assigns exposed users to arms: a user belongs to the arm of their first exposure, under any of their ids."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common import sql
from limner.common.i18n import Message, Option, join_list
from limner.data.events.record import CONTEXT_PREFIX
from limner.data.events.spelling import fold_case
from limner.errors import InvalidInputError, InvalidParameterError, LimitExceededError, create_unknown_name_error
from limner.experiments.ab.outcomes import RECORDED_TIME_COLUMN
from limner.experiments.ab.user_index import UserIdIndex
from limner.io.schema.column_names import normalize_name
from limner.storage.experiments import CONTROL_ARM, MAX_ARMS

# Normalized arm names that identify the control group, in order of preference.
_CONTROL_NAMES = (
    CONTROL_ARM,
    "controlgroup",
    "ctrl",
    "holdout",
    "baseline",
    "对照组",
    "对照",
    "控制组",
    "a",
    "a组",
    "0",
)
_COUNTER_COLUMNS = ("shown", "clicks")


@dataclass(frozen=True)
class ExposedUsers:
    """The users of an experiment, with their arms.

    Attributes:
        first_exposures: One row per user, with `user`, `time` and the context columns of their first exposure. A live
            experiment also has `shown` and `clicks`, summed over all of the user's exposures.
        arm_indices: Each user's arm, as an index into `weights`.
        weights: Each arm's planned fraction of the users, the control first.
        crossover_count: The number of users who were exposed to several arms.
        unattributed_count: The number of excluded exposures that belong to no single user, as on a shared device.
        user_index: An index of `first_exposures["user"]`.
    """

    first_exposures: pa.Table
    arm_indices: NDArray[np.intp]
    weights: dict[str, float]
    crossover_count: int
    unattributed_count: int
    user_index: UserIdIndex

    @classmethod
    def from_exposures(
        cls, connection: sql.Connection, exposures: pa.Table, weights: Mapping[str, float]
    ) -> ExposedUsers:
        """Reduce exposures to one row per user.

        Args:
            connection: A DuckDB connection for the grouping.
            exposures: A canonical `user` id, a `time`, and an `arm` that is a key of `weights` in any letter case.
            weights: Each arm's relative weight, the control first.
        """
        unattributed_count = exposures["user"].null_count
        if unattributed_count:
            exposures = exposures.filter(exposures["user"].is_valid())
        arm_names = pc.dictionary_encode(exposures["arm"].combine_chunks())
        arm_index_by_code = np.asarray(pc.index_in(fold_case(arm_names.dictionary), fold_case(pa.array(weights))))
        arm_indices = arm_index_by_code[np.asarray(arm_names.indices)]
        user_index = UserIdIndex(exposures["user"])
        crossover_count = 0
        if user_index.has_duplicates:
            exposures, arm_indices, crossover_count = _select_first_exposures(connection, exposures, arm_indices)
            user_index = UserIdIndex(exposures["user"])
        total_weight = sum(weights.values())
        fractions = {name: weight / total_weight for name, weight in weights.items()}
        return cls(exposures, arm_indices.astype(np.intp), fractions, crossover_count, unattributed_count, user_index)

    @property
    def is_live(self) -> bool:
        """Whether the service recorded these exposures, with their impression and click counts."""
        return "shown" in self.first_exposures.column_names

    def filter_before(self, until: datetime | None) -> ExposedUsers:
        """Drop the users first exposed at or after `until`. They have no outcomes, and would dilute the arms."""
        if until is None:
            return self
        is_included = np.asarray(pc.less(self.first_exposures["time"], until))
        if is_included.all():
            return self
        first_exposures = self.first_exposures.filter(is_included)
        return replace(
            self,
            first_exposures=first_exposures,
            arm_indices=self.arm_indices[is_included],
            user_index=UserIdIndex(first_exposures["user"]),
        )

    def find_context_column(self, header: str) -> pa.Array | None:
        """Return, as text, the extra column of the exposures that has this header, or None."""
        for column_name in self.first_exposures.column_names:
            if normalize_name(column_name) == normalize_name(CONTEXT_PREFIX + header):
                return self.first_exposures[column_name].combine_chunks().cast(pa.string())
        return None


def resolve_arm_weights(
    arm_column: pa.ChunkedArray, control: str | None, split: Mapping[str, float] | None
) -> dict[str, float]:
    """Return the weight of each arm of an external experiment, the control first.

    Args:
        arm_column: The arm of each exposure. Letter case is ignored.
        control: The control group. By default it is recognized by its name.
        split: Each arm's planned weight. By default they are equal.
    """
    raw_names = arm_column.unique()
    if len(fold_case(raw_names).unique()) > MAX_ARMS:
        raise LimitExceededError(
            Message(
                "The exposures have {count:,} arms, and the limit is {limit}.", count=len(raw_names), limit=MAX_ARMS
            ),
            hint=Message("Check that the right column is used as the arm."),
        )
    names_by_folded_name = dict(sorted(zip(fold_case(raw_names).to_pylist(), raw_names.to_pylist(), strict=True)))
    arm_names = list(names_by_folded_name.values())
    quoted_names = join_list(arm_names, "and", quoted=True)
    if len(arm_names) < 2:
        raise InvalidInputError(
            Message("The exposures have only the arm {arms}, so there is nothing to compare.", arms=quoted_names)
        )

    def resolve_arm_name(raw_name: str, parameter: str) -> str:
        name = names_by_folded_name.get(fold_case(pa.array([str(raw_name)]))[0].as_py())
        if name is None:
            raise create_unknown_name_error(Message("arm"), raw_name, arm_names, parameter=parameter)
        return str(name)

    control_name = resolve_arm_name(control, "control") if control else _find_control_name(arm_names)
    if control_name is None:
        raise InvalidInputError(
            Message("None of the arms {arms} is recognized as the control group.", arms=quoted_names),
            hint=Message("Specify it with {option}.", option=Option("control", "NAME")),
            parameter="control",
        )
    if split:
        weights = {resolve_arm_name(name, "split"): weight for name, weight in split.items()}
    else:
        weights = dict.fromkeys(arm_names, 1.0)
    if len(weights) < len(arm_names) or not all(0 < weight < np.inf for weight in weights.values()):
        raise InvalidParameterError(
            Message("{option} needs a weight above 0 for each of {arms}.", option=Option("split"), arms=quoted_names),
            parameter="split",
            value=split,
        )
    return {control_name: weights[control_name]} | weights


def _find_control_name(arm_names: Iterable[str]) -> str | None:
    candidates = [name for name in arm_names if normalize_name(name) in _CONTROL_NAMES]
    return min(candidates, key=lambda name: _CONTROL_NAMES.index(normalize_name(name)), default=None)


def _select_first_exposures(
    connection: sql.Connection, exposures: pa.Table, arm_indices: NDArray[np.intp]
) -> tuple[pa.Table, NDArray[np.intp], int]:
    """Return each user's first exposure with their counters summed, its arm index, and the number of crossovers."""
    counter_names = [name for name in _COUNTER_COLUMNS if name in exposures.column_names]
    row_indices = np.arange(len(arm_indices))
    columns = {"user": exposures["user"], "time": exposures["time"], "arm": arm_indices, "row_index": row_indices}
    has_recorded_times = RECORDED_TIME_COLUMN in exposures.column_names
    columns["recorded_time"] = exposures[RECORDED_TIME_COLUMN if has_recorded_times else "time"]
    connection.register("exposures", pa.table(columns))
    connection.register("counters", exposures.select(["user", *counter_names]))
    counter_sums = "".join(f", sum({name})::BIGINT AS {name}" for name in counter_names)
    # A hash breaks ties between simultaneous exposures, so that no arm gains users from its position.
    user_summaries = connection.sql(f"""
        SELECT * EXCLUDE ("user") FROM (
            SELECT "user", arg_min(row_index, (time, recorded_time, hash("user", arm), row_index)) AS row_index,
                min(arm) < max(arm) AS crossed
            FROM exposures GROUP BY "user"
        ) JOIN (
            SELECT "user" {counter_sums}
            FROM counters GROUP BY "user"
        ) USING ("user") ORDER BY row_index
    """).to_arrow_table()
    first_exposures = exposures.drop_columns(counter_names).take(user_summaries["row_index"])
    for name in counter_names:
        first_exposures = first_exposures.append_column(name, user_summaries[name])
    return (
        first_exposures,
        arm_indices[np.asarray(user_summaries["row_index"])],
        pc.sum(user_summaries["crossed"]).as_py(),
    )
