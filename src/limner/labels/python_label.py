"""Labels that a user's own Python function computes."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.data.events.ids import normalize_id
from limner.errors import ConfigurationError
from limner.labels.base import Label, LabelResult, get_docstring_text, get_input_sources
from limner.labels.evaluator import ARROW_TYPES, EvaluatorInput
from limner.storage.column_encoding import dictionary_decode_table
from limner.storage.label_entries import NUMERIC_KINDS, LabelKind

_INFERRED_KINDS: dict[pa.DataType, LabelKind] = {
    pa.int64(): "count",
    pa.float64(): "number",
    pa.date32(): "date",
    pa.bool_(): "flag",
    pa.string(): "text",
    pa.null(): "text",
    pa.list_(pa.string()): "list",
    pa.list_(pa.null()): "list",
}


def build_python_label(base_label: Label, import_path: str, previous_label_names: list[str]) -> Label:
    """Return a label whose values come from the function at `import_path`.

    The function is called once per partition with two Arrow tables: the users with their labels, and their events. It
    returns one value per user in order, or a mapping from user ids to values.

    Args:
        base_label: Provides the name and titles.
        import_path: MODULE:FUNCTION.
        previous_label_names: The labels that the function receives.

    Raises:
        ConfigurationError: If the function cannot be imported.
    """
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(import_path)
    except Exception as error:
        raise ConfigurationError(
            Message("{path} cannot be imported: {error}.", path=import_path, error=str(error)),
            hint=Message("Add its directory to PYTHONPATH."),
            parameter="python",
            value=import_path,
        ) from error
    source = f"[labels.{base_label.name}]: {import_path}"

    def compute_values(evaluator: EvaluatorInput) -> LabelResult:
        timelines = evaluator.timelines
        label_columns = {name: evaluator.get_array(name) for name in previous_label_names}
        users = pa.table({"user": timelines.users} | label_columns)
        user_indices = timelines.get_user_indices()
        values: list[object] = []
        for partition in timelines.partitions:
            partition_indices = user_indices[len(values) : len(values) + len(partition.users)]
            is_identified = partition_indices < len(users)  # A partition's anonymous events have a row of their own.
            partition_users = dictionary_decode_table(users.take(partition_indices[is_identified]))
            events = partition.to_event_table(evaluator.metadata.roles)
            events = events.filter(events["user"].is_valid())
            results = iter(_call_function(function, source, partition_users, events) if len(partition_users) else ())
            values += [next(results) if has_result else None for has_result in is_identified]
        return _convert_values(values, timelines.row_indices, source)

    return replace(
        base_label,
        definition=get_docstring_text(function) or Message("The return value of {path}.", path=import_path),
        compute=compute_values,
        inputs=get_input_sources(compute_values),
    )


def _call_function(function: Callable[..., Any], source: str, users: pa.Table, events: pa.Table) -> list[object]:
    """Call the user's function, and return one value per row of `users`."""
    try:
        output = function(users, events)
        is_table = hasattr(output, "columns")
        values = [] if is_table else _align_output(output, users)
    except Exception as error:
        message = Message(
            "{source} failed: {type}: {error}", source=source, type=type(error).__name__, error=str(error)
        )
        raise ConfigurationError(message) from error
    if is_table:
        raise ConfigurationError(Message("{source} must return one column, not a table.", source=source))
    if len(values) != len(users):
        raise ConfigurationError(
            Message(
                "{source} returned {value_count:,} values for {user_count:,} users.",
                source=source,
                value_count=len(values),
                user_count=len(users),
            )
        )
    return values


def _align_output(output: Any, users: pa.Table) -> list[object]:
    is_series = hasattr(output, "to_dict")
    is_indexed_by_user_id = is_series and (output.index.name == "user" or output.index.dtype.kind not in "iu")
    if is_indexed_by_user_id:
        output = output.astype(object).where(output.notna(), None).to_dict()
    if isinstance(output, Mapping):
        values_by_id = {normalize_id(user_id): value for user_id, value in output.items()}
        return [values_by_id.get(user_id) for user_id in users["user"].to_pylist()]
    values: list[object] = pa.array(output, from_pandas=True).to_pylist()
    return values


def _convert_values(values: list[object], row_indices: NDArray[np.int64], source: str) -> LabelResult:
    """Reorder `values` from partition order to user order, and infer the kind of the label from their type."""
    try:
        array = pa.array(values, from_pandas=True).take(row_indices)
        kind = _INFERRED_KINDS[array.type]
    except (KeyError, OverflowError, pa.ArrowException):
        message = Message(
            "{source} must return values of one type: numbers, dates, booleans, strings or lists of strings.",
            source=source,
        )
        raise ConfigurationError(message) from None
    array = array.cast(pa.int32() if kind == "date" else ARROW_TYPES[kind])
    return LabelResult(np.asarray(array).astype(float) if kind in NUMERIC_KINDS else array, kind=kind)
