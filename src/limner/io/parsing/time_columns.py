"""Parses the time of each row from a single column, or from separate date and time-of-day columns."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Text, Verbatim, join_list
from limner.common.timezones import split_header_timezone
from limner.data.events.read_options import ReadOptions, resolve_timezone
from limner.data.identity.in_memory import get_string_buffers
from limner.io.columns import (
    BoolArray,
    ParsedColumn,
    combine_chunks,
    normalize_text,
    parse_ids,
    sample_values,
    to_bool_array,
)
from limner.io.parsing.dates import Int64Array
from limner.io.parsing.rejects import RejectCollector
from limner.io.parsing.timestamps import TimestampParser, group_row_indices
from limner.io.schema.column_names import normalize_name
from limner.io.schema.roles import RoleMapping
from limner.io.sources.source import RowSource

DATE_COMPONENT_ROLES = ("year", "month", "day")
CLOCK_COMPONENT_ROLES = ("hour", "minute", "second")
TIME_COMPONENT_ROLES = (*DATE_COMPONENT_ROLES, *CLOCK_COMPONENT_ROLES, "clock")

_MAX_CLOCK_SKEW = timedelta(hours=26)  # The largest difference between two time zones.
_MIN_VALID_TIME = datetime(1900, 1, 2, tzinfo=UTC)  # Earlier times, such as 0001-01-01, are placeholders for null.
_DESCRIPTION_SAMPLE_ROWS = 2_000
_TIMEZONE_COLUMN_NAMES = ("timezone", "timezonename", "timezoneid", "tz", "时区")
_MIDNIGHT_PATTERN = r"[ T]0?0:00(:00(\.0+)?)?$"
# A clock time, a Unix or compact time, or an Excel serial date with a fraction.
_TIME_OF_DAY_PATTERN = r"(?i)\d[:：时点]|\d\s*[ap]\.?m|\dt\d|\d \d{6}|\d{9}|^\d+\.\d+$"

_NOT_A_TIME = Message('column "{column}" contains "{value}", which is not a time')
_FUTURE_TIME = Message('column "{column}" contains "{value}", which is in the future')
_PLACEHOLDER_TIME = Message('column "{column}" contains "{value}", which is a placeholder for a missing time')


class TimeColumnParser:
    """Parses the columns with the role "time" or one of `TIME_COMPONENT_ROLES` into one timestamp per row.

    The time zone of a value is the first that is stated by: the value, `options.source_timezone`, the header, a time
    zone column, the platform's `source_timezone`, and the workspace's `timezone`. A column of dates without times of
    day holds calendar days, which are the same in every zone.
    """

    def __init__(
        self,
        source: RowSource,
        roles: RoleMapping,
        options: ReadOptions,
        timezone: str,
        source_timezone: str | None = None,
    ) -> None:
        self._source = source
        self._columns_by_role = {role: roles[role][0] for role in ("time", *TIME_COMPONENT_ROLES) if role in roles}
        self._primary_column = next(iter(self._columns_by_role.values()))
        columns = join_list(self._columns_by_role.values(), "and", quoted=True)
        self._timestamp_parser = TimestampParser(
            subject=Message("{source}: column {columns}", source=source.name, columns=columns),
            timezone=timezone,
            time_format=options.time_format if "time" in roles else None,
            default_year=options.year,
            read_chunks=self._read_raw_times,
            source_timezone=options.source_timezone and resolve_timezone(options.source_timezone, "source_timezone"),
        )
        header_labels = (split_header_timezone(column)[1] for column in self._columns_by_role.values())
        column_label = options.source_timezone or next(filter(None, header_labels), None)
        # On a platform with a fixed time zone, a nested property describes the visitor's device.
        columns_to_search = [] if source_timezone and source.column_paths else source.columns
        timezone_columns = (name for name in columns_to_search if normalize_name(name) in _TIMEZONE_COLUMN_NAMES)
        self._timezone_column = None if column_label else next(timezone_columns, None)
        self._timezone_label = column_label or source_timezone
        if (self._timezone_column or self._timezone_label) and self._has_only_dates():
            self._timezone_column = self._timezone_label = None

    def describe_format(self) -> Text:
        """Show how one value is interpreted, for the audit."""
        table = self._source.first_table[:_DESCRIPTION_SAMPLE_ROWS]
        raw_times = normalize_text(self._combine_raw_times(table))
        row_indices = np.flatnonzero(to_bool_array(raw_times.is_valid()))
        if not len(row_indices):
            return Verbatim("")
        row_index = int(row_indices[len(row_indices) // 2])
        label = self._read_timezone_labels(table)[row_index].as_py() if self._timezone_column else self._timezone_label
        return self._timestamp_parser.describe_format(raw_times.slice(row_index, 1), label)

    def find_missing_times(self, table: pa.Table) -> BoolArray:
        """Return, without parsing, the rows whose time is empty or starts with a letter, as a totals label does."""
        column = combine_chunks(table[self._primary_column])
        is_null = to_bool_array(column.is_null())
        if column.type != pa.string():
            return is_null
        offsets, data = get_string_buffers(column)
        if not len(data):
            return np.ones(len(column), bool)
        is_empty = offsets[1:] == offsets[:-1]
        starts_with_letter = data.take(offsets[:-1], mode="clip") > ord("9")  # Letters follow digits in UTF-8.
        return np.asarray(is_null | is_empty | starts_with_letter)

    def parse_times(self, table: pa.Table, rejects: RejectCollector) -> pa.Array:
        """Return the timestamp of each row, and reject rows whose time is invalid, in the future or a placeholder."""
        raw_times = self._combine_raw_times(table)
        if self._timezone_column and len(table):
            times = self._parse_with_row_labels(raw_times, self._read_timezone_labels(table))
        else:
            times = self._timestamp_parser.parse_column(raw_times, self._timezone_label)
        is_future = to_bool_array(pc.greater(times.values, datetime.now(UTC) + _MAX_CLOCK_SKEW))
        is_placeholder = to_bool_array(pc.less(times.values, _MIN_VALID_TIME))
        rejects.reject_rows(times.is_invalid, _NOT_A_TIME, raw_times, column=self._primary_column)
        rejects.reject_rows(is_future, _FUTURE_TIME, raw_times, column=self._primary_column)
        rejects.reject_rows(is_placeholder, _PLACEHOLDER_TIME, raw_times, column=self._primary_column)
        return times.values

    def _has_only_dates(self) -> bool:
        sample = sample_values(self._combine_raw_times(self._source.first_table))
        sample = pc.replace_substring_regex(sample, _MIDNIGHT_PATTERN, "")
        return bool(len(sample)) and not pc.match_substring_regex(sample, _TIME_OF_DAY_PATTERN).true_count

    def _read_timezone_labels(self, table: pa.Table) -> pa.Array:
        """Return the label of each row's time zone, with "" for the time zone of the workspace."""
        return normalize_text(combine_chunks(table[self._timezone_column])).fill_null(self._timezone_label or "")

    def _parse_with_row_labels(self, raw_times: pa.Array, labels: pa.Array) -> ParsedColumn:
        """Parse the rows of each time zone together."""
        groups_by_timezone: dict[str | None, tuple[str, list[Int64Array]]] = {}
        for label, row_indices in group_row_indices(labels):
            # Unknown labels share one group, which is an error only if it has a time without an offset.
            timezone = label and self._timestamp_parser.resolve_label(label)
            groups_by_timezone.setdefault(timezone, (label, []))[1].append(row_indices)
        indices_by_label = {label: np.concatenate(groups) for label, groups in groups_by_timezone.values()}
        parsed_groups = [
            self._timestamp_parser.parse_column(raw_times.take(row_indices), label)
            for label, row_indices in indices_by_label.items()
        ]
        original_order = np.argsort(np.concatenate(list(indices_by_label.values())))
        return ParsedColumn(
            pa.concat_arrays([parsed.values for parsed in parsed_groups]).take(original_order),
            np.concatenate([parsed.is_invalid for parsed in parsed_groups])[original_order],
        )

    def _read_raw_times(self) -> Iterator[pa.Array]:
        return (self._combine_raw_times(batch.table) for batch in self._source.iter_batches())

    def _combine_raw_times(self, table: pa.Table) -> pa.Array:
        """Return the time column, or its component columns joined as "DATE TIME" text."""
        if len(self._columns_by_role) == 1:
            return combine_chunks(table[self._primary_column])
        # `parse_ids` turns 2024.0 into "2024".
        text = {role: parse_ids(combine_chunks(table[name])).values for role, name in self._columns_by_role.items()}
        if "time" in text:
            dates = pc.replace_substring_regex(text["time"], r"[ T]00:00:00(\.0+)?$", "")
        else:
            dates = pc.binary_join_element_wise(*(text[role] for role in DATE_COMPONENT_ROLES), "-")
        if "clock" in text:
            clocks = pc.replace_substring_regex(text["clock"], r"^\d{4}-\d\d-\d\d ", "")  # Excel adds its epoch date.
        elif "hour" in text:
            clocks = pc.binary_join_element_wise(*(text[role] for role in CLOCK_COMPONENT_ROLES if role in text), ":")
        else:
            return dates
        return pc.binary_join_element_wise(dates, clocks.fill_null("0:00"), " ")
