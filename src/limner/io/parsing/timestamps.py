"""Parses a column of times in any common notation into UTC timestamps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import ContextMessage, Message, Option, Text, join_list
from limner.common.timezones import AMBIGUOUS_ABBREVIATIONS, resolve_timezone_label
from limner.data.events.record import TIMESTAMP_TYPE
from limner.errors import InvalidInputError, InvalidParameterError
from limner.io.columns import BoolArray, ParsedColumn, map_distinct_values, normalize_text, to_bool_array
from limner.io.parsing.dates import DATE_ORDERS, NOT_A_TIME, DateComponents, DateOrder, DatetimeArray, Int64Array
from limner.io.parsing.numeric_times import MICROSECONDS_PER_EPOCH_UNIT, convert_numeric_times

NAIVE_TIMESTAMP = pa.timestamp("us")

_NAMED_FORMATS = (*DATE_ORDERS, *MICROSECONDS_PER_EPOCH_UNIT)
_YEAR_DIRECTIVES = ("%Y", "%y", "%G", "%c", "%x")
_MIN_INFERRED_NUMBER_DIGITS = 5  # A shorter number, such as 6.4, is more likely a month and a day.
_DATE_ORDER_EVIDENCE_RATIO = 20

_MONTH_NAMES = (
    ContextMessage("month", "January"),
    ContextMessage("month", "February"),
    ContextMessage("month", "March"),
    ContextMessage("month", "April"),
    ContextMessage("month", "May"),
    ContextMessage("month", "June"),
    ContextMessage("month", "July"),
    ContextMessage("month", "August"),
    ContextMessage("month", "September"),
    ContextMessage("month", "October"),
    ContextMessage("month", "November"),
    ContextMessage("month", "December"),
)


@dataclass(frozen=True)
class TimestampParser:
    """Parses the values of one time column.

    Attributes:
        subject: Names the column or parameter in error messages.
        timezone: The time zone of the workspace, and by default of values that state none.
        time_format: A strptime pattern, a date order, a unit of Unix time, or None to infer the format.
        default_year: The year of dates that have none.
        read_chunks: Yields the whole column in chunks. It is called only to infer the order of dates like 01/02/2024.
        source_timezone: The IANA zone that the user specified for the source. It resolves abbreviations such as CST.
    """

    subject: str
    timezone: str
    time_format: str | None = None
    default_year: int | None = None
    read_chunks: Callable[[], Iterable[pa.Array]] = field(default=tuple)
    source_timezone: str | None = None

    def __post_init__(self) -> None:
        if self.time_format and "%" not in self.time_format and self.time_format not in _NAMED_FORMATS:
            raise self._create_invalid_format_error(
                Message(
                    'Use a pattern such as "%d/%m/%Y %H:%M", or one of: {formats}.', formats=join_list(_NAMED_FORMATS)
                )
            )

    def parse_column(self, column: pa.Array, timezone_label: str | None = None) -> ParsedColumn:
        """Parse a column of any type to `TIMESTAMP_TYPE`.

        Args:
            column: The raw values.
            timezone_label: Names the time zone of values that state none. By default, it is `timezone`.

        Raises:
            InvalidInputError: If the year is missing, or a time zone or the order of day and month is ambiguous.
        """
        if pa.types.is_timestamp(column.type) and column.type.tz:
            return ParsedColumn.from_valid_values(column.cast(TIMESTAMP_TYPE, safe=False))
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            naive_times = column.cast(NAIVE_TIMESTAMP, safe=False)
            return ParsedColumn.from_valid_values(self._localize_times(naive_times, timezone_label))
        if not self.time_format and len(column) and (parsed := self._parse_by_cast(column, timezone_label)):
            return parsed
        return map_distinct_values(column, partial(self._parse_text, timezone_label))

    def describe_format(self, example: pa.Array, timezone_label: str | None = None) -> Text:
        """Show how the one value of `example` is interpreted, so that a wrong date order or time zone is noticed."""
        timestamp = self.parse_column(example, timezone_label).values[0].as_py()
        if timestamp is None:
            return Message("dates and times")
        local_time = pa.scalar(timestamp, pa.timestamp("us", self.timezone)).as_py()
        return Message(
            "{example} is {day} {month} {year}, {clock} in {timezone}",
            example=example[0].as_py(),
            day=local_time.day,
            month=_MONTH_NAMES[local_time.month - 1],
            year=local_time.year,
            clock=local_time.strftime("%H:%M"),
            timezone=self.timezone,
        )

    def resolve_label(self, timezone_label: str) -> str | None:
        """Return the IANA name or the offset that `timezone_label` denotes, or None if it is unknown or ambiguous."""
        return resolve_timezone_label(timezone_label, self.source_timezone or self.timezone)

    @property
    def _epoch_unit(self) -> str | None:
        return self.time_format if self.time_format in MICROSECONDS_PER_EPOCH_UNIT else None

    def _parse_by_cast(self, column: pa.Array, timezone_label: str | None) -> ParsedColumn | None:
        """Parse integers or ISO 8601 text with an Arrow cast, or return None.

        These common cases are mostly distinct values, for which a cast is much faster than regular expressions.
        """
        target_types = [pa.int64(), NAIVE_TIMESTAMP, TIMESTAMP_TYPE] if column.type == pa.string() else [pa.int64()]
        for target_type in target_types:
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                column[:1].cast(target_type)  # Fails early; a failing cast would first process every value.
                values = column.cast(target_type)
                if target_type != pa.int64():
                    return self.parse_column(values, timezone_label)
                datetimes, is_utc = convert_numeric_times(
                    np.asarray(values.fill_null(0)), fractions=0.0, epoch_unit=None
                )
                timestamps = self._convert_to_timestamps(datetimes, is_utc, timezone_label)
                return ParsedColumn(timestamps, to_bool_array(pc.and_(timestamps.is_null(), values.is_valid())))
        return None

    def _parse_text(self, timezone_label: str | None, text: pa.Array) -> pa.Array:
        if self.time_format and "%" in self.time_format:
            text = self._convert_pattern_to_iso(text, self.time_format)
        datetimes = np.full(len(text), NOT_A_TIME)
        is_utc = np.zeros(len(text), bool)

        min_digits = 1 if self._epoch_unit else _MIN_INFERRED_NUMBER_DIGITS
        # Up to 18 digits fit in int64, as do 19 digits that start with 1, such as current Unix times in nanoseconds.
        numbers = pc.extract_regex(text, rf"^(?P<integer>-?(?:\d{{{min_digits},18}}|1\d{{18}}))(?P<fraction>\.\d+)?$")
        is_number = to_bool_array(numbers.is_valid())
        integer_text, fraction_text = numbers.filter(is_number).flatten()
        integers = np.asarray(integer_text.cast(pa.int64()))
        fractions = np.asarray(pc.binary_join_element_wise("0", fraction_text, "").cast(pa.float64()))
        datetimes[is_number], is_utc[is_number] = convert_numeric_times(integers, fractions, self._epoch_unit)
        datetimes[~is_number], is_utc[~is_number] = self._parse_dates(text.filter(~is_number))
        return self._convert_to_timestamps(datetimes, is_utc, timezone_label)

    def _parse_dates(self, text: pa.Array) -> tuple[DatetimeArray, BoolArray]:
        """Return the datetimes of non-numeric text, and whether each is in UTC."""
        components = DateComponents.from_text(text)
        if components.lacks_year.any() and self.default_year is None:
            example = text.filter(components.lacks_year)[0].as_py()
            raise InvalidInputError(
                Message(
                    "{subject} contains dates without a year, such as {example}.", subject=self.subject, example=example
                ),
                hint=_create_year_hint(),
                parameter="year",
            )
        order = self._date_order if components.is_ambiguous.any() else "year-first"
        datetimes = components.to_datetimes(order, self.default_year or 0)
        has_label = to_bool_array(pc.not_equal(components.timezone_labels, "")) & ~np.isnat(datetimes)
        if has_label.any():
            labels = components.timezone_labels.filter(has_label)
            datetimes[has_label] = self._apply_value_labels(datetimes[has_label], labels)
        return datetimes, components.has_offset | has_label

    def _apply_value_labels(self, datetimes: DatetimeArray, labels: pa.Array) -> DatetimeArray:
        """Convert each of `datetimes` to UTC from the zone in `labels`. A label that names no time zone gives NaT."""
        utc_datetimes = np.full(len(datetimes), NOT_A_TIME)
        for label, row_indices in group_row_indices(labels):
            if label in AMBIGUOUS_ABBREVIATIONS or self.resolve_label(label):
                timestamps = self._localize_times(pa.array(datetimes[row_indices]), label)
                utc_datetimes[row_indices] = np.asarray(timestamps.cast(NAIVE_TIMESTAMP))
        return utc_datetimes

    def _convert_pattern_to_iso(self, text: pa.Array, pattern: str) -> pa.Array:
        """Rewrite text in a strptime `pattern` as ISO 8601, with null where it does not match."""
        import duckdb  # Slow to import, and rarely needed.

        from limner.common import sql

        if not any(directive in pattern for directive in _YEAR_DIRECTIVES):
            if self.default_year is None:
                raise InvalidParameterError(
                    Message('The time format "{format}" has no year.', format=pattern),
                    hint=_create_year_hint(),
                    parameter="time_format",
                    value=pattern,
                )
            text = pc.binary_join_element_wise(str(self.default_year), text, " ")
            pattern = f"%Y {pattern}"
        try:
            with sql.connect_duckdb() as connection:
                expression = f"try_strptime(cell, {sql.quote_literal(pattern)})::VARCHAR"
                return sql.evaluate_expression(connection, text, expression)
        except duckdb.Error as error:
            raise self._create_invalid_format_error(hint=str(error)) from None

    @cached_property
    def _date_order(self) -> DateOrder:
        """The order that `time_format` specifies, or else the only one in which the column's dates are valid."""
        if self.time_format in DATE_ORDERS:
            return self.time_format
        tomorrow = np.datetime64(datetime.now(UTC).replace(tzinfo=None)) + np.timedelta64(1, "D")
        candidates = list(DATE_ORDERS)
        example = None
        for chunk in self.read_chunks():
            text = normalize_text(chunk.unique())
            components = DateComponents.from_text(text)
            if not components.is_ambiguous.any():
                continue
            example = example or text.filter(components.is_ambiguous)[0].as_py()
            candidates = _eliminate_date_orders(candidates, components, self.default_year or 0, tomorrow)
            if len(candidates) == 1:
                return candidates[0]
        if example is None:
            raise InvalidInputError(
                Message("{subject} must start with the year, as in 2024-01-31.", subject=self.subject)
            )
        options = join_list([Option("time_format", order) for order in candidates], "or")
        raise InvalidInputError(
            Message(
                "{subject} contains dates such as {example}, in which the order of day and month is ambiguous.",
                subject=self.subject,
                example=example,
            ),
            hint=Message("Specify it with {option}", option=options),
            parameter="time_format",
        )

    def _convert_to_timestamps(
        self, datetimes: DatetimeArray, is_utc: BoolArray, timezone_label: str | None
    ) -> pa.Array:
        values = pa.array(datetimes, NAIVE_TIMESTAMP, mask=np.isnat(datetimes))
        if is_utc.all() or (is_utc | np.isnat(datetimes)).all():
            return values.cast(TIMESTAMP_TYPE)
        return pc.if_else(is_utc, values.cast(TIMESTAMP_TYPE), self._localize_times(values, timezone_label))

    def _localize_times(self, naive_times: pa.Array, timezone_label: str | None) -> pa.Array:
        """Interpret naive times in the zone that `timezone_label` names, or else in `timezone`."""
        timezone = self._require_timezone(timezone_label) if timezone_label else self.timezone
        if timezone in ("UTC", "Etc/UTC"):
            return naive_times.cast(TIMESTAMP_TYPE)
        local_times = pc.assume_timezone(naive_times, timezone, ambiguous="earliest", nonexistent="latest")
        return local_times.cast(TIMESTAMP_TYPE)

    def _require_timezone(self, label: str) -> str:
        if timezone := self.resolve_label(label):
            return timezone
        candidates = AMBIGUOUS_ABBREVIATIONS.get(label.casefold())
        if candidates and self.source_timezone:
            return self.source_timezone
        options = [Option("source_timezone", name, is_example=True) for name in candidates or ["America/New_York"]]
        raise InvalidInputError(
            Message(
                '{subject} has times in the time zone "{label}", which is ambiguous or unknown.',
                subject=self.subject,
                label=label.upper() if candidates else label,
            ),
            hint=Message("Specify the time zone of the file, for example: {option}", option=join_list(options, "or")),
            parameter="source_timezone",
            value=label,
        )

    def _create_invalid_format_error(self, hint: str) -> InvalidParameterError:
        return InvalidParameterError(
            Message('"{format}" is not a valid time format.', format=self.time_format),
            hint=hint,
            parameter="time_format",
            value=self.time_format,
        )


def group_row_indices(keys: pa.Array) -> Iterable[tuple[str, Int64Array]]:
    """Return each distinct value of `keys`, which has no nulls, with the indices of its rows."""
    encoded = keys.dictionary_encode()
    codes = np.asarray(encoded.indices)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return zip(encoded.dictionary.to_pylist(), groups, strict=False)


def _eliminate_date_orders(
    orders: list[DateOrder], components: DateComponents, default_year: int, tomorrow: np.datetime64
) -> list[DateOrder]:
    """Return the `orders` that remain plausible, given the ambiguous dates among `components`.

    An order is eliminated if the dates that only the best order makes valid outnumber the dates that only this order
    makes valid by more than `_DATE_ORDER_EVIDENCE_RATIO` to 1.
    """
    datetimes = {order: components.to_datetimes(order, default_year)[components.is_ambiguous] for order in orders}
    is_valid = {order: ~np.isnat(values) for order, values in datetimes.items()}
    if "year-first" in is_valid and is_valid["year-first"].any():
        # Two-digit years fit more orders, so dates in the future are treated as invalid too.
        is_valid = {order: values < tomorrow for order, values in datetimes.items()}
    is_valid_in_best = max(is_valid.values(), key=lambda flags: int(flags.sum()))
    plausible_orders = []
    for order in orders:
        supporting_count = (is_valid[order] & ~is_valid_in_best).sum()
        opposing_count = (is_valid_in_best & ~is_valid[order]).sum()
        if supporting_count * _DATE_ORDER_EVIDENCE_RATIO >= opposing_count:
            plausible_orders.append(order)
    return plausible_orders


def _create_year_hint() -> Message:
    return Message(
        "Specify the year, for example: {option}", option=Option("year", date.today().year - 1, is_example=True)
    )


def parse_timestamp(value: str | date, name: str, timezone: str) -> datetime:
    """Parse one time that the user specified, such as a cutoff. A date means midnight at its start.

    Args:
        value: The time, as text or as a date or datetime.
        name: Names the parameter in error messages; usually an `Option`.
        timezone: The time zone of a value without a UTC offset.

    Raises:
        InvalidParameterError: If `value` is not a time.
        InvalidInputError: If it lacks a year or its day and month are ambiguous.
    """
    text = value if isinstance(value, str) else value.isoformat()
    timestamp: datetime | None = TimestampParser(name, timezone).parse_column(pa.array([text])).values[0].as_py()
    if timestamp is None:
        raise InvalidParameterError(
            Message('{name}: "{value}" is not a time.', name=name, value=text),
            hint=Message('Use a format such as 2024-01-31 or "2024-01-31 18:00".'),
            parameter=name.keyword if isinstance(name, Option) else None,
            value=value,
        )
    return timestamp
