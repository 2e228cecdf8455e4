"""Target policies: uniform, given as a column of the log, or given as a table of items and probabilities."""

import string
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import ContextMessage, Message, Option, Text, join_list, join_sentences
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import CONTEXT_PREFIX
from limner.errors import InvalidInputError
from limner.experiments.off_policy.estimators import Codes, PolicyDistribution
from limner.experiments.off_policy.impressions import ImpressionLog, encode_sorted
from limner.io.columns import combine_chunks, parse_ids, to_bool_array
from limner.io.parsing.parser import ColumnsByRole
from limner.io.records import read_records
from limner.io.schema.column_names import normalize_name
from limner.kernels.compilation import Float64Array

POLICY_ROLE_PREFIX = "policy."
"""In the option `columns`, marks a role of the policy's table rather than of the log."""

_KEY_ROLES = ("user", "request", "scene", "position")
_SUM_TOLERANCE = 0.0101  # Accepts probabilities that were rounded to two digits.
_UNNAMED_HEADERS = ("", "column", "unnamed")


@dataclass(frozen=True)
class TargetPolicy:
    """The policy to evaluate, joined to a log.

    Attributes:
        impressions: The impressions for whose key the policy is defined.
        probabilities: The policy's probability of each impression's item.
        distribution: Its probabilities of all items, or None if they are unknown.
        notes: How the policy was interpreted.
        excluded_row_count: The number of impressions for whose key the policy is undefined.
    """

    impressions: pa.Table
    probabilities: Float64Array
    distribution: PolicyDistribution | None
    notes: list[Text]
    excluded_row_count: int = 0


def build_uniform_policy(log: ImpressionLog) -> TargetPolicy:
    """Return the policy that draws each item of the log with equal probability."""
    item_codes = encode_sorted(log.table["item"])
    item_count = item_codes.max() + 1
    distribution = PolicyDistribution(
        keys=np.zeros(item_count, np.int64),
        items=np.arange(item_count),
        probabilities=np.full(item_count, 1 / item_count),
        row_keys=np.zeros(len(item_codes), np.int64),
        row_items=item_codes,
        row_entries=item_codes,
    )
    note = Message("The policy gives equal probability to each item in the log ({count:,} in all).", count=item_count)
    return TargetPolicy(log.table, distribution.probabilities[item_codes], distribution, [note])


def build_column_policy(log: ImpressionLog) -> TargetPolicy:
    """Return the policy whose probability of each logged item is in the log's column `target`."""
    note = Message(
        "There is no doubly robust estimate: it needs the policy's probabilities of the items that were not shown, "
        "which a column cannot provide. To get one, give the policy as a table."
    )
    return TargetPolicy(log.table, np.asarray(log.table["target"]), distribution=None, notes=[note])


def read_policy_table(log: ImpressionLog, file: object, name: str, options: ReadOptions) -> TargetPolicy:
    """Read a policy from a table of items and probabilities. Its keys are the other columns that the log also has.

    Args:
        log: The impressions.
        file: A file or a data frame. Without a probability column, the items of each key are equally likely.
        name: The table's name, for messages.
        options: The table's reading options.

    Raises:
        InvalidInputError: If the table is not a probability distribution for each key, or matches no impression.
    """
    policy = read_records(file, "policies", options, "UTC", ("item",), ("probability",), role_prefix=POLICY_ROLE_PREFIX)
    entry_count = len(policy)
    has_probabilities = "probability" in policy.column_names
    probabilities = np.asarray(policy["probability"]) if has_probabilities else np.ones(entry_count)

    # To share one encoding, items and keys are stacked: first the policy's entries, then the log's impressions.
    items = encode_sorted(_stack_as_text(policy["item"], log.table["item"]))
    key_columns = _stack_role_keys(name, policy, log)
    context_keys, item_attributes = _stack_context_columns(policy, log.table, items[entry_count:])
    key_columns |= context_keys
    keys = _encode_keys(key_columns, len(items))
    if has_probabilities and item_attributes and _has_excess_probability(keys[:entry_count], probabilities):
        key_columns |= item_attributes  # They are keys after all, as when each country has its own items.
        keys = _encode_keys(key_columns, len(items))
    entry_keys = keys[:entry_count]

    _, pair_codes = np.unique(_combine_codes(keys, items), return_inverse=True)
    entry_by_pair = np.full(pair_codes.max() + 1, -1)
    entry_by_pair[pair_codes[:entry_count]] = np.arange(entry_count)
    validator = _PolicyValidator(name, policy["item"], key_columns)
    validator.check_duplicates(entry_by_pair[pair_codes[:entry_count]] != np.arange(entry_count))
    validator.check_probabilities(probabilities)
    key_totals = np.bincount(entry_keys, probabilities).astype(float)[entry_keys]
    if has_probabilities:
        validator.check_totals(key_totals)
    is_covered = np.isin(keys[entry_count:], entry_keys)
    validator.check_coverage(is_covered)

    covered_row_indices = entry_count + np.flatnonzero(is_covered)
    distribution = PolicyDistribution(
        keys=entry_keys,
        items=items[:entry_count],
        probabilities=probabilities / key_totals,
        row_keys=keys[covered_row_indices],
        row_items=items[covered_row_indices],
        row_entries=entry_by_pair[pair_codes[covered_row_indices]],
    )
    row_entries = distribution.row_entries
    return TargetPolicy(
        impressions=log.table.filter(is_covered),
        probabilities=np.where(row_entries >= 0, distribution.probabilities[row_entries], 0),
        distribution=distribution,
        notes=_describe_policy_table(list(key_columns), has_probabilities, is_covered),
        excluded_row_count=len(is_covered) - len(covered_row_indices),
    )


@dataclass(frozen=True)
class _PolicyValidator:
    """Raises `InvalidInputError` for the first invalid entry of a policy table, naming its item and its key."""

    name: str
    items: pa.ChunkedArray
    key_columns: ColumnsByRole

    def check_duplicates(self, is_duplicate: NDArray[np.bool_]) -> None:
        if is_duplicate.any():
            index = int(np.argmax(is_duplicate))
            message = Message(
                '{source}: the item "{item}" is listed twice for {key}.',
                source=self.name,
                item=self.items[index].as_py(),
                key=self._describe_key(index),
            )
            hint = Message(
                "List it once, or add the column that distinguishes these rows to the log, with the same name."
            )
            raise InvalidInputError(message, hint=hint, parameter="policy")

    def check_probabilities(self, probabilities: Float64Array) -> None:
        is_invalid = ~((probabilities >= 0) & (probabilities <= 1))
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            message = Message(
                '{source}: the item "{item}" needs a probability from 0 to 1 for {key}.',
                source=self.name,
                item=self.items[index].as_py(),
                key=self._describe_key(index),
            )
            raise InvalidInputError(message, parameter="policy", value=float(probabilities[index]))

    def check_totals(self, key_totals: Float64Array) -> None:
        is_invalid = abs(key_totals - 1) > _SUM_TOLERANCE
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            message = Message(
                "{source}: the probabilities for {key} sum to {total:.4g}.",
                source=self.name,
                key=self._describe_key(index),
                total=key_totals[index],
            )
            raise InvalidInputError(message, hint=Message("Make them sum to 1."), parameter="policy")

    def check_coverage(self, is_covered: NDArray[np.bool_]) -> None:
        if not is_covered.any():
            message = Message(
                "{source} matches no impression: its first key is {policy_key}, and the log's is {log_key}.",
                source=self.name,
                policy_key=self._describe_key(0),
                log_key=self._describe_key(len(self.items)),
            )
            hint = Message("Use the same format in both, or remove the column from the policy.")
            raise InvalidInputError(message, hint=hint, parameter="policy")

    def _describe_key(self, stacked_index: int) -> Text:
        if not self.key_columns:
            return ContextMessage("policy key", "every slot")
        return join_list(f'{name} "{column[stacked_index].as_py() or ""}"' for name, column in self.key_columns.items())


def _describe_policy_table(key_names: list[str], has_probabilities: bool, is_covered: NDArray[np.bool_]) -> list[Text]:
    notes: list[Text] = []
    if key_names:
        notes.append(Message("The policy depends on {columns}.", columns=join_list(key_names, "and", quoted=True)))
    else:
        notes.append(Message("The policy is the same for every slot."))
    if not has_probabilities:
        option = Option("columns", {f"{POLICY_ROLE_PREFIX}probability": "NAME"})
        notes.append(
            join_sentences(
                Message("The policy has no probabilities, so the items listed for a slot are equally likely."),
                Message("If a column holds them, specify it with {option}.", option=option),
            )
        )
    if not is_covered.all():
        notes.append(
            Message(
                "Impressions excluded because the policy lists no item for them: {count:,} of {total:,}.",
                count=(~is_covered).sum(),
                total=len(is_covered),
            )
        )
    return notes


def _stack_role_keys(name: str, policy: pa.Table, log: ImpressionLog) -> ColumnsByRole:
    """Return the stacked values of each of `_KEY_ROLES` that both tables have."""
    for role in ("user", "request"):
        if role in policy.column_names and role not in log.table.column_names:
            raise InvalidInputError(
                Message(
                    '{source} depends on "{role}", and {log} has no such column.', source=name, role=role, log=log.name
                ),
                hint=Message("Specify it with {option}.", option=Option("columns", {role: "NAME"})),
                parameter="policy",
            )
    key_columns = {
        role: _stack_as_text(policy[role], log.table[role])
        for role in _KEY_ROLES
        if role in policy.column_names and role in log.table.column_names
    }
    if "position" in key_columns:
        policy_positions = key_columns["position"][: len(policy)]
        log_positions = key_columns["position"][len(policy) :]
        is_log_zero_based = _contains_value(log_positions, "0")
        # A log of explored slots may start further down the list, and then does not reveal its first position.
        is_log_base_known = is_log_zero_based or _contains_value(log_positions, "1")
        if is_log_base_known and _contains_value(policy_positions, "0") != is_log_zero_based:
            raise InvalidInputError(
                Message("Only one of {source} and {log} counts positions from 0.", source=name, log=log.name),
                hint=Message("Count them the same way in both."),
                parameter="policy",
            )
    return key_columns


def _stack_context_columns(
    policy: pa.Table, impressions: pa.Table, logged_items: Codes
) -> tuple[ColumnsByRole, ColumnsByRole]:
    """Stack the context columns that both tables have, and return the keys and the likely item attributes."""
    key_columns = {}
    item_attributes = {}
    log_columns = _index_context_columns(impressions)
    for normalized_name, column_name in _index_context_columns(policy).items():
        if normalized_name not in log_columns:
            continue
        values = pc.utf8_lower(_stack_as_text(policy[column_name], impressions[log_columns[normalized_name]]))
        header = column_name.removeprefix(CONTEXT_PREFIX)
        if _is_item_attribute(encode_sorted(values)[len(policy) :], logged_items):
            item_attributes[header] = values
        else:
            key_columns[header] = values
    return key_columns, item_attributes


def _index_context_columns(table: pa.Table) -> dict[str, str]:
    """Return the context columns by normalized name, without unnamed ones, which hold a data frame's row numbers."""
    columns = {}
    for column_name in table.column_names:
        normalized_name = normalize_name(column_name.removeprefix(CONTEXT_PREFIX))
        if column_name.startswith(CONTEXT_PREFIX) and normalized_name.rstrip(string.digits) not in _UNNAMED_HEADERS:
            columns[normalized_name] = column_name
    return columns


def _is_item_attribute(values: Codes, items: Codes) -> bool:
    """Return whether `values` vary and are determined by the item, like a title. The draw cannot depend on those."""
    return bool(np.ptp(values)) and len(np.unique(_combine_codes(values, items))) == len(np.unique(items))


def _has_excess_probability(entry_keys: Codes, probabilities: Float64Array) -> bool:
    """Return whether the probabilities of any key sum to more than 1."""
    return bool(np.bincount(entry_keys, probabilities).max() > 1 + _SUM_TOLERANCE)


def _encode_keys(key_columns: ColumnsByRole, row_count: int) -> Codes:
    """Return one code per distinct combination of the values in `key_columns`."""
    keys = np.zeros(row_count, np.int64)
    for column in key_columns.values():
        _, keys = np.unique(_combine_codes(keys, encode_sorted(column)), return_inverse=True)
    return keys


def _contains_value(column: pa.Array, value: str) -> bool:
    return bool(to_bool_array(pc.equal(column, value)).any())


def _stack_as_text(*columns: pa.ChunkedArray) -> pa.Array:
    """Concatenate columns as text, so that 3, 3.0 and "3" are one value."""
    return pa.concat_arrays([parse_ids(combine_chunks(column)).values for column in columns])


def _combine_codes(first: Codes, second: Codes) -> Codes:
    """Return one code per pair of `first` and `second`. The codes are not consecutive."""
    return np.asarray(first * (second.max() + 1) + second)
