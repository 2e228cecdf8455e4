"""The stored and derived per-event columns that aggregates refer to by name. None depends on a later event."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.time_units import DAYS_PER_WEEK, MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, SECONDS_PER_MINUTE
from limner.data.events.actions import ACTIONS
from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT
from limner.data.events.feedback import IS_EXPLICIT_BY_ACTION_CODE, clip_event_weights
from limner.data.events.filters import requires_exact_match
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, PURCHASE_EVENTS, EventFilter
from limner.data.timelines.partition import NUMERIC_ROLES, TextColumn, TextDictionary, Timelines
from limner.kernels import event_ranges
from limner.kernels.compilation import Float64Array, UInt8Array
from limner.kernels.event_ranges import NO_TIME

T = TypeVar("T")

VISIT_GAP_MINUTES = 30
HALF_LIFE_DAYS = 90
DAY_PARTS = TextDictionary(pa.array(["night", "morning", "afternoon", "evening"]))
LOG_PRICE_SCALE = 1e6
"""The column `log_price` holds ln(price) in millionths, so that its sums are exact."""

_VISIT_GAP_SECONDS = VISIT_GAP_MINUTES * SECONDS_PER_MINUTE
_DISTANT_PAST_DAY = -1e6
_MAX_INTEREST_EXPONENT = 900  # keeps sums of interest finite in float64
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday
_WEEKDAY_OFFSET_DAYS = 7e6  # a whole number of weeks that makes days before 1970 positive
_SATURDAY = 5

_NULL_DICTIONARY = TextDictionary(pa.nulls(1, pa.string()))
_WEIGHT_BY_ACTION_CODE = np.array([semantics.weight for semantics in ACTIONS.values()], float)

# The derived columns, by the name that aggregates use for them.
_NUMERIC_COLUMNS: dict[str, cached_property[Float64Array]] = {}
_TEXT_COLUMNS: dict[str, cached_property[TextColumn]] = {}


def _register_column(
    registry: dict[str, cached_property[T]], name: str
) -> Callable[[Callable[[Any], T]], cached_property[T]]:
    """Return a decorator that makes a method a cached property and adds it to `registry` under `name`."""

    def register_method(method: Callable[[Any], T]) -> cached_property[T]:
        registry[name] = cached_property(method)
        return registry[name]

    return register_method


class EventColumns:
    """The columns of one chunk of timelines. A derived column is computed on first use.

    Numeric values are NaN where they are unknown or do not apply. Summed columns hold integers where possible, so that
    their sums do not depend on row order.
    """

    def __init__(self, timelines: Timelines) -> None:
        self.timelines = timelines
        self._mask_cache: dict[EventFilter, UInt8Array] = {}

    def get_numeric_column(self, name: str) -> Float64Array:
        """Return a derived numeric column, or one of `NUMERIC_ROLES`, which is all NaN if the events lack it."""
        if name not in NUMERIC_ROLES:
            return _NUMERIC_COLUMNS[name].__get__(self)
        if name in self.timelines.columns:
            return self.timelines.columns[name]
        return np.full(self.timelines.event_count, np.nan)

    def get_text_column(self, name: str) -> TextColumn:
        """Return a stored or derived text column. A column that the events lack is all null."""
        if column := self.timelines.get_text_column(name):
            return column
        if name in _TEXT_COLUMNS:
            return _TEXT_COLUMNS[name].__get__(self)
        return np.zeros(self.timelines.event_count, np.uint32), _NULL_DICTIONARY

    def get_filter_mask(self, event_filter: EventFilter) -> UInt8Array:
        """Return 1 for each event that matches `event_filter` and 0 for the others, ignoring its time window."""
        event_filter = event_filter.with_window(None)
        if event_filter not in self._mask_cache:
            self._mask_cache[event_filter] = self._build_filter_mask(event_filter)
        return self._mask_cache[event_filter]

    def compute_differences(self, event_filter: EventFilter, values: Float64Array) -> Float64Array:
        """Return each matching event's value minus that of the user's previous matching event.

        The result is infinite for a user's first value, and NaN for an event that does not match or has no value.
        """
        differences = np.empty(len(values))
        mask = self.get_filter_mask(event_filter)
        event_ranges.compute_differences(self.timelines.offsets, mask, values, differences)
        return differences

    @_register_column(_NUMERIC_COLUMNS, "epoch_seconds")
    def epoch_seconds(self) -> Float64Array:
        """The time in seconds since the epoch."""
        return self._derive_from_times(lambda columns: columns["time"] / MICROSECONDS_PER_SECOND)

    @_register_column(_NUMERIC_COLUMNS, "day")
    def epoch_day(self) -> Float64Array:
        """The local date in days since the epoch."""
        return self._derive_from_times(lambda columns: (columns["local"] // SECONDS_PER_DAY).astype(float))

    @_register_column(_NUMERIC_COLUMNS, "filled_epoch_day")
    def filled_epoch_day(self) -> Float64Array:
        """`epoch_day`, with a day in the distant past for events without a timestamp."""
        return np.fmax(self.epoch_day, _DISTANT_PAST_DAY)

    @_register_column(_NUMERIC_COLUMNS, "seconds_of_day")
    def seconds_of_day(self) -> Float64Array:
        """Seconds since local midnight. Exactly midnight is treated as a date without a time of day, and is NaN."""
        seconds = self._derive_from_times(lambda columns: columns["local"] - self.epoch_day * SECONDS_PER_DAY)
        return _keep_positive(seconds)

    @_register_column(_TEXT_COLUMNS, "date")
    def date(self) -> TextColumn:
        """The local date in ISO format. Code 0 is null, and the other codes are consecutive days."""
        has_date = ~np.isnan(self.epoch_day)
        known_days = self.epoch_day[has_date]
        first_day = int(known_days.min()) if len(known_days) else 0
        last_day = int(known_days.max()) if len(known_days) else 0
        dates = pa.array(np.arange(first_day, last_day + 1, dtype=np.int32), pa.date32()).cast(pa.string())
        codes = np.where(has_date, self.epoch_day - first_day + 1, 0).astype(np.uint32)
        return codes, TextDictionary(pa.concat_arrays([_NULL_DICTIONARY.values, dates]))

    @_register_column(_TEXT_COLUMNS, "week")
    def week(self) -> TextColumn:
        """The date of the week's Monday, or the first date of the chunk if that is later."""
        date_codes, dates = self.date
        monday_codes = date_codes - self._compute_weekdays().astype(np.int64)
        return np.where(date_codes > 0, np.maximum(monday_codes, 1), 0).astype(np.uint32), dates

    @_register_column(_TEXT_COLUMNS, "order_or_date")
    def order_or_date(self) -> TextColumn:
        """The order id, or the date for purchases without one."""
        order_codes, orders = self.get_text_column("order")
        null_code = pc.index(orders.values.is_null(), True).as_py()
        lacks_order = order_codes == null_code
        is_purchase = self.get_filter_mask(PURCHASE_EVENTS).view(bool)
        if not (lacks_order & is_purchase).any():
            return order_codes, orders
        date_codes, dates = self.date
        codes = np.where(lacks_order, date_codes + np.uint32(len(orders.values)), order_codes)
        return codes, TextDictionary(pa.concat_arrays([orders.values, dates.values]))

    @_register_column(_TEXT_COLUMNS, "day_part")
    def day_part(self) -> TextColumn:
        """The quarter of the local day, as one of `DAY_PARTS`."""
        seconds_per_part = SECONDS_PER_DAY / len(DAY_PARTS.values)
        return (np.fmax(self.seconds_of_day, 0) / seconds_per_part).astype(np.uint32), DAY_PARTS

    @_register_column(_TEXT_COLUMNS, "unsplit_category")
    def unsplit_category(self) -> TextColumn:
        """The whole category value as a single term, or an empty string if it is missing."""
        codes, categories = self.get_text_column("category")
        return codes, TextDictionary(categories.values.fill_null(""))

    @_register_column(_NUMERIC_COLUMNS, "amount_micros")
    def amount_micros(self) -> Float64Array:
        """The amount in millionths of the currency unit."""
        return np.rint(self.get_numeric_column("amount") * MICROS_PER_CURRENCY_UNIT)

    @_register_column(_NUMERIC_COLUMNS, "list_value_micros")
    def list_value_micros(self) -> Float64Array:
        """The amount plus the discount."""
        return self.amount_micros + self._get_reduction_micros("discount")

    @_register_column(_NUMERIC_COLUMNS, "savings_micros")
    def savings_micros(self) -> Float64Array:
        """The discount plus the subsidy, or NaN if the amount is unknown."""
        return self.list_value_micros - self.amount_micros + self._get_reduction_micros("subsidy")

    @_register_column(_NUMERIC_COLUMNS, "discount_indicator")
    def discount_indicator(self) -> Float64Array:
        """1 if the event has a discount or a subsidy, and otherwise 0, even if the amount is unknown."""
        reductions = self._get_reduction_micros("discount") + self._get_reduction_micros("subsidy")
        return np.sign(np.zeros(self.timelines.event_count) + reductions)

    @_register_column(_NUMERIC_COLUMNS, "log_price")
    def log_price(self) -> Float64Array:
        """The natural logarithm of the unit list price, in millionths, for purchases with a positive amount."""
        is_purchase = self.get_filter_mask(PURCHASE_EVENTS).view(bool)
        priced_indices = np.flatnonzero(is_purchase & (self.amount_micros > 0))
        quantities = np.nan_to_num(self.get_numeric_column("quantity")[priced_indices], nan=1)
        unit_prices = self.list_value_micros[priced_indices] / MICROS_PER_CURRENCY_UNIT / quantities
        log_prices = np.full(self.timelines.event_count, np.nan)
        log_prices[priced_indices] = np.rint(np.log(unit_prices) * LOG_PRICE_SCALE)
        return log_prices

    @_register_column(_NUMERIC_COLUMNS, "price_indicator")
    def price_indicator(self) -> Float64Array:
        """1 where `log_price` is finite."""
        return keep_where(np.isfinite(self.log_price), 1.0)

    @_register_column(_NUMERIC_COLUMNS, "priced_quantity")
    def priced_quantity(self) -> Float64Array:
        """The quantity, by default 1, of purchases that have a unit price."""
        return np.nan_to_num(self.get_numeric_column("quantity"), nan=1) * self.price_indicator

    @_register_column(_NUMERIC_COLUMNS, "priced_list_value_micros")
    def priced_list_value_micros(self) -> Float64Array:
        """The list value of purchases that have a unit price."""
        return self.list_value_micros * self.price_indicator

    @_register_column(_NUMERIC_COLUMNS, "positive_indicator")
    def positive_indicator(self) -> Float64Array:
        """1 for positive feedback."""
        return keep_where(self.timelines.columns["sign"] > 0, 1.0)

    @_register_column(_NUMERIC_COLUMNS, "negative_indicator")
    def negative_indicator(self) -> Float64Array:
        """1 for negative feedback."""
        return keep_where(self.timelines.columns["sign"] < 0, 1.0)

    @_register_column(_NUMERIC_COLUMNS, "interest")
    def interest(self) -> Float64Array:
        """The weight of positive feedback, doubled for each half-life since the epoch.

        This is forward decay: ratios of its sums equal those under exponential decay, for any as-of time.
        """
        exponents = np.minimum(np.fmax(self.epoch_day, 0) / HALF_LIFE_DAYS, _MAX_INTEREST_EXPONENT)
        weights = _WEIGHT_BY_ACTION_CODE[self.timelines.columns["action"]] * self.positive_indicator
        if "weight" in self.timelines.columns:
            weights *= clip_event_weights(self.get_numeric_column("weight"))
        return np.asarray(weights * np.exp2(exponents))

    @_register_column(_NUMERIC_COLUMNS, "explicit_indicator")
    def explicit_indicator(self) -> Float64Array:
        """1 if the action is explicit feedback or the event has a rating, and otherwise 0."""
        has_rating = ~np.isnan(self.get_numeric_column("rating"))
        return np.asarray(IS_EXPLICIT_BY_ACTION_CODE[self.timelines.columns["action"]] | has_rating, float)

    @_register_column(_NUMERIC_COLUMNS, "seconds_since_previous_activity")
    def seconds_since_previous_activity(self) -> Float64Array:
        """The time since the user's previous activity, among the events that have a time of day."""
        return self.compute_differences(ACTIVITY_EVENTS, keep_where(self.seconds_of_day > 0, self.epoch_seconds))

    @_register_column(_NUMERIC_COLUMNS, "visit_start_indicator")
    def visit_start_indicator(self) -> Float64Array:
        """1 for the first event of a visit."""
        return keep_where(self.seconds_since_previous_activity > _VISIT_GAP_SECONDS, 1.0)

    @_register_column(_NUMERIC_COLUMNS, "visit_seconds")
    def visit_seconds(self) -> Float64Array:
        """The time that the event adds to the duration of its visit."""
        gap_seconds = self.seconds_since_previous_activity
        return np.where(gap_seconds > _VISIT_GAP_SECONDS, 0, gap_seconds)

    @_register_column(_NUMERIC_COLUMNS, "days_since_previous_activity")
    def days_since_previous_activity(self) -> Float64Array:
        """For the first activity of a day, the days since the user's previous active day, or infinity if none."""
        return _keep_positive(self.compute_differences(ACTIVITY_EVENTS, self.epoch_day))

    @_register_column(_NUMERIC_COLUMNS, "days_since_previous_purchase")
    def days_since_previous_purchase(self) -> Float64Array:
        """For the first purchase of a day, the days since the user's previous purchase day, or infinity if none."""
        return _keep_positive(self.compute_differences(PURCHASE_EVENTS, self.epoch_day))

    @_register_column(_NUMERIC_COLUMNS, "purchase_gap_squared")
    def purchase_gap_squared(self) -> Float64Array:
        """The square of `days_since_previous_purchase`, where that is finite."""
        gap_days = self.days_since_previous_purchase
        return keep_where(gap_days < np.inf, gap_days**2)

    @_register_column(_NUMERIC_COLUMNS, "weekend_indicator")
    def weekend_indicator(self) -> Float64Array:
        """For the first activity of a day, 1 on a Saturday or Sunday, and otherwise 0."""
        return keep_where(self.days_since_previous_activity > 0, self._compute_weekdays() >= _SATURDAY)

    def _build_filter_mask(self, event_filter: EventFilter) -> UInt8Array:
        value_codes = np.empty(0, np.uint32)
        is_allowed = np.empty(0, bool)
        if event_filter.column:
            value_codes, dictionary = self.get_text_column(event_filter.column)
            is_allowed = dictionary.match_values(event_filter.terms, requires_exact_match(event_filter.column))
        mask = np.empty(self.timelines.event_count, np.uint8)
        event_ranges.build_event_mask(
            self.timelines.columns["action"], event_filter.action_bits, value_codes, is_allowed.view(np.uint8), mask
        )
        return mask

    def _compute_weekdays(self) -> NDArray[np.uint32]:
        """Return the local day of the week, with 0 for Monday and for events without a timestamp."""
        shifted_days = np.fmax(self.epoch_day + _EPOCH_WEEKDAY + _WEEKDAY_OFFSET_DAYS, 0)  # fmax maps NaN to 0
        return shifted_days.astype(np.uint32) % DAYS_PER_WEEK

    def _get_reduction_micros(self, role: str) -> Float64Array | float:
        """Return the `discount` or `subsidy` in millionths. A missing value or column counts as 0."""
        if role not in self.timelines.columns:
            return 0.0
        return np.asarray(np.rint(np.fmax(self.get_numeric_column(role), 0) * MICROS_PER_CURRENCY_UNIT))

    def _derive_from_times(self, derive_values: Callable[[dict[str, NDArray[Any]]], Float64Array]) -> Float64Array:
        """Apply `derive_values` to the stored columns, and set the result to NaN for events without a timestamp."""
        columns = self.timelines.columns
        if "time" not in columns:
            return np.full(self.timelines.event_count, np.nan)
        values = derive_values(columns)
        values[columns["time"] == NO_TIME] = np.nan
        return values


def keep_where(condition: NDArray[np.bool_], values: NDArray[Any] | float) -> Float64Array:
    """Return `values` where `condition` is True, and NaN elsewhere."""
    return np.where(condition, values, np.nan)


def _keep_positive(values: Float64Array) -> Float64Array:
    return keep_where(values > 0, values)
