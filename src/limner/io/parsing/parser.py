"""`BatchParser`, the base class that converts batches of raw rows to typed records."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import ContextMessage, Message, Text
from limner.data.events.audit import ColumnInterpretation, RowTotals
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import CONTEXT_PREFIX, IDENTITY_ROLES, ROLE_TYPES
from limner.io.columns import (
    ParsedColumn,
    combine_chunks,
    flatten_to_text,
    parse_multi_valued,
    parse_text,
    sample_values,
    to_bool_array,
)
from limner.io.parsing.consent import is_consent_column
from limner.io.parsing.id_columns import IdColumnParser
from limner.io.parsing.numbers import (
    CHARGE_ROLES,
    MONEY_ROLES,
    NUMERIC_ROLES,
    REFUND_ROLES,
    infer_decimal_mark,
    parse_numbers,
    scale_numbers,
    sum_columns,
)
from limner.io.parsing.rejects import Anomaly, AnomalyCounts, RejectCollector, RejectedRow, remove_blank_rows
from limner.io.parsing.time_columns import TIME_COMPONENT_ROLES, TimeColumnParser
from limner.io.parsing.transactions import compute_amount_micros, compute_row_totals
from limner.io.schema.money_headers import parse_money_header
from limner.io.schema.plausible_values import FREE_SHIPPING_PATTERN
from limner.io.schema.roles import RoleMapping, get_roles_by_column, get_unassigned_columns
from limner.io.sources.source import RowBatch, RowSource

ID_ROLES = (*IDENTITY_ROLES, "item", "order", "event_id", "alias", "contact")

ColumnsByRole = dict[str, pa.Array]

_MULTI_VALUED_ROLES = ("tag", "category", "brand")
_CONSENT_DESCRIPTION = Message("marketing consent, for the label marketing_consent")
_NOT_A_NUMBER = Message('column "{column}" contains "{value}", which is not a number')


@dataclass(frozen=True)
class ParsedBatch:
    """The result of parsing one batch.

    Attributes:
        table: The accepted rows, with one column per role followed by the context columns.
        rejected_rows: The other rows, except blank ones.
        rejected_totals: Their count and net amount.
        blank_row_count: The number of rows without any value.
        anomaly_counts: The unexpected values that did not reject a row.
    """

    table: pa.Table
    rejected_rows: list[RejectedRow]
    rejected_totals: RowTotals
    blank_row_count: int
    anomaly_counts: AnomalyCounts


class BatchParser(ABC):
    """Parses the columns that have roles, and keeps the other columns as context.

    A format that one batch leaves ambiguous, such as the decimal mark, is inferred by reading the source from its
    start. So all threads and executors infer the same format, whichever batch they parse.

    Attributes:
        numeric_roles: The roles that are parsed as numbers.
        deferred_roles: The roles that `finalize_columns` parses, because they depend on other columns.
        context_roles: The roles whose raw values are stored as context.
        source: The input.
        roles: The columns of each role.
        profile_title: The name of the source profile that describes the input, if any.
        anomaly_counts: The sum of `ParsedBatch.anomaly_counts`, which the caller of `parse_batch` must maintain.
    """

    numeric_roles: tuple[str, ...] = NUMERIC_ROLES
    deferred_roles: tuple[str, ...] = ()
    context_roles: tuple[str, ...] = ()
    profile_title: str | None = None

    def __init__(
        self,
        source: RowSource,
        roles: RoleMapping,
        options: ReadOptions,
        timezone: str,
        source_timezone: str | None = None,
    ) -> None:
        self.source = source
        self.roles = roles
        self.anomaly_counts: AnomalyCounts = Counter()
        self._options = options
        self._samples = {role: sample_values(source.first_table[columns[0]]) for role, columns in roles.items()}
        self._id_parser = IdColumnParser(source, {role: roles[role][0] for role in ID_ROLES if role in roles}, options)
        self._decimal_marks_by_column: dict[str, str] = {}
        has_time = "time" in roles or "year" in roles
        self._time_parser = TimeColumnParser(source, roles, options, timezone, source_timezone) if has_time else None

    @property
    def currency(self) -> str | None:
        """The currency of the parsed amounts, if it is known."""
        return None

    @abstractmethod
    def finalize_columns(self, columns: ColumnsByRole, rejects: RejectCollector) -> None:
        """Apply the rules of this kind of input: modify `columns` in place, and reject invalid rows."""

    def complete_rows(self, batch: RowBatch) -> RowBatch:
        """Return `batch` with the raw values that its rows take from other rows."""
        return batch

    def parse_batch(self, batch: RowBatch) -> ParsedBatch:
        """Parse one batch. It is safe to call from several threads."""
        row_count = len(batch.table)
        batch = self.complete_rows(remove_blank_rows(batch))
        rejects = RejectCollector(self.source.name, batch)
        columns = self._parse_columns(batch.table, rejects)
        self.finalize_columns(columns, rejects)

        standard_columns = {role: columns[role] for role in ROLE_TYPES if role in columns}  # In standard order.
        records = pa.table(standard_columns | columns | self._get_context_columns(batch.table))
        rejected_totals = RowTotals(len(batch.malformed_lines))
        if rejects.is_rejected.any():
            amount_micros = np.where(rejects.is_not_data, 0, compute_amount_micros(records))
            rejected_totals += compute_row_totals(amount_micros, rejects.is_rejected)
            records = records.filter(~rejects.is_rejected)
        return ParsedBatch(
            table=records,
            rejected_rows=rejects.get_rejected_rows(),
            rejected_totals=rejected_totals,
            blank_row_count=row_count - len(batch.table),
            anomaly_counts=rejects.anomaly_counts,
        )

    def describe_columns(self) -> list[ColumnInterpretation]:
        """Return the role and the interpretation of every column, for the audit."""
        roles_by_column = get_roles_by_column(self.roles)
        interpretations = []
        for column in self.source.columns:
            role = roles_by_column.get(column)
            states_consent = role is None and is_consent_column(self.source, column)
            description = _CONSENT_DESCRIPTION if states_consent else self.describe_column(column, role)
            interpretations.append(ColumnInterpretation(column, role, description))
        return interpretations

    def describe_column(self, column: str, role: str | None) -> Text:
        """Describe how one column is interpreted."""
        return self.describe_role(role)

    def describe_role(self, role: str | None) -> Text:
        """Describe how the columns of `role` are interpreted. None stands for the columns without a role."""
        if role is None:
            return Message("kept as context")
        if self._time_parser and role in ("time", "year"):
            return self._time_parser.describe_format()
        if role in TIME_COMPONENT_ROLES:
            return Message("component of the timestamp")
        if role in self.numeric_roles:
            if len(self.roles[role]) > 1:
                return Message("numbers, summed across columns")
            return ContextMessage("column format", "numbers")
        return Message("ids, as text") if role in ID_ROLES else ContextMessage("column format", "text")

    def get_notes(self) -> list[Text]:
        """Return the audit notes of the source and of this parser."""
        return [*self.source.notes, *self._id_parser.get_notes()]

    def _parse_columns(self, table: pa.Table, rejects: RejectCollector) -> ColumnsByRole:
        """Parse all roles except the deferred ones, and reject non-data rows and rows with invalid values."""
        skipped_roles = ("time", *TIME_COMPONENT_ROLES, *self.deferred_roles)
        parsed_columns = {role: self._parse_role(role, table) for role in self.roles if role not in skipped_roles}
        self._reject_non_data_rows(table, parsed_columns, rejects)
        for role, parsed in parsed_columns.items():
            column = self.roles[role][0]
            if role in CHARGE_ROLES:
                rejects.anomaly_counts[Anomaly.INVALID_CHARGE, column] += int(parsed.is_invalid.sum())
            elif role not in REFUND_ROLES:  # Text in a refund column is a status.
                rejects.reject_rows(parsed.is_invalid, _NOT_A_NUMBER, combine_chunks(table[column]), column=column)
        columns = {role: parsed.values for role, parsed in parsed_columns.items()}
        if self._time_parser:
            columns["time"] = self._time_parser.parse_times(table, rejects)
        return columns

    def _reject_non_data_rows(
        self, table: pa.Table, parsed_columns: dict[str, ParsedColumn], rejects: RejectCollector
    ) -> None:
        is_missing = {role: to_bool_array(parsed.values.is_null()) for role, parsed in parsed_columns.items()}
        if self._time_parser:
            is_missing["time"] = self._time_parser.find_missing_times(table)
        non_numeric_masks = [mask for role, mask in is_missing.items() if role not in self.numeric_roles]
        # With a single non-numeric role, a row that has only an amount may be an anonymous purchase.
        amount_masks = [is_missing[role] for role in ("order_total", "amount") if role in is_missing]
        no_rows = np.zeros(len(table), bool)
        has_only_numbers = no_rows
        if len(non_numeric_masks) > 1 and amount_masks:
            has_only_numbers = np.all(non_numeric_masks, axis=0) & ~np.all(amount_masks, axis=0)
        is_incomplete = np.any(list(is_missing.values()), axis=0)
        rejects.reject_non_data_rows(is_incomplete, is_missing.get("time", no_rows), has_only_numbers)

    def _parse_role(self, role: str, table: pa.Table) -> ParsedColumn:
        names = self.roles[role]
        if role in self.numeric_roles:
            return sum_columns([self._parse_numbers(role, name, combine_chunks(table[name])) for name in names])
        column = combine_chunks(table[names[0]])
        if role not in ID_ROLES:
            return parse_multi_valued(column) if role in _MULTI_VALUED_ROLES else parse_text(column)
        return self._id_parser.parse_column(role, column)

    def _parse_numbers(self, role: str, name: str, column: pa.Array) -> ParsedColumn:
        if role in CHARGE_ROLES and column.type == pa.string():
            column = pc.replace_substring_regex(column, FREE_SHIPPING_PATTERN, "0")
        parsed = parse_numbers(column, partial(self._resolve_decimal_mark, name))
        scale = parse_money_header(name).scale if role in MONEY_ROLES else 1
        return parsed if scale == 1 else ParsedColumn(scale_numbers(parsed.values, scale), parsed.is_invalid)

    def _get_context_columns(self, table: pa.Table) -> dict[str, pa.Array]:
        stored_roles = {role: names for role, names in self.roles.items() if role not in self.context_roles}
        columns = {CONTEXT_PREFIX + name: table[name] for name in get_unassigned_columns(self.source, stored_roles)}
        if self.source.casts_context_to_text:
            return {name: flatten_to_text(combine_chunks(column)) for name, column in columns.items()}
        return columns

    def _resolve_decimal_mark(self, column: str, example: str) -> str:
        if column not in self._decimal_marks_by_column:
            numeric_columns = list(chain.from_iterable(self.roles.get(role, []) for role in self.numeric_roles))
            mark = self._options.decimal or infer_decimal_mark(self.source, numeric_columns, column, example)
            self._decimal_marks_by_column[column] = mark
        return self._decimal_marks_by_column[column]
