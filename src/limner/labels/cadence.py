"""How often users return, and the prediction horizon that follows from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from limner.data.timelines.aggregates import ACTIVITY_EVENTS, PURCHASE_EVENTS, EventFilter, ScalarAggregate
from limner.labels.base import Float64Array, LogMetadata, MetadataInput

HORIZON_CHOICES_DAYS = (7, 14, 28, 60, 90, 180)
_INTERVAL_QUANTILE = 0.75
_MIN_HORIZONS_PER_LOG = 4  # This leaves enough history to train on.


@dataclass(frozen=True)
class Cadence:
    """Per-user statistics of the days with an event that matches `event_filter`.

    Attributes:
        event_count: The number of matching events, with or without a timestamp.
        day_count: The number of distinct days.
        first_day: The first such day, in days since the Unix epoch.
        last_day: The last such day, in days since the Unix epoch.
        last_gap_days: The gap between the last two such days, or infinity if there is only one.
    """

    event_filter: EventFilter
    event_count: Float64Array
    day_count: Float64Array
    first_day: Float64Array
    last_day: Float64Array
    last_gap_days: Float64Array

    @property
    def mean_interval_days(self) -> Float64Array:
        """The mean gap between consecutive days, or NaN with fewer than two days."""
        gap_count = np.where(self.day_count > 1, self.day_count - 1, np.nan)
        return (self.last_day - self.first_day) / gap_count


def _create_cadence_source(event_filter: EventFilter, gap_column: str) -> Callable[..., Cadence]:
    """Return an input source for a `Cadence`. `gap_column` has a value on the first matching event of each day."""

    def build_cadence(
        event_count: Annotated[Float64Array, ScalarAggregate("count", event_filter)],
        day_count: Annotated[Float64Array, ScalarAggregate("count", event_filter, gap_column)],
        first_day: Annotated[Float64Array, ScalarAggregate("min", event_filter, "day")],
        last_day: Annotated[Float64Array, ScalarAggregate("max", event_filter, "day")],
        last_gap_days: Annotated[Float64Array, ScalarAggregate("last", event_filter, gap_column)],
    ) -> Cadence:
        return Cadence(event_filter, event_count, day_count, first_day, last_day, last_gap_days)

    return build_cadence


build_purchase_cadence = _create_cadence_source(PURCHASE_EVENTS, "days_since_previous_purchase")
build_activity_cadence = _create_cadence_source(ACTIVITY_EVENTS, "days_since_previous_activity")

PurchaseCadence = Annotated[Cadence, build_purchase_cadence]
ActivityCadence = Annotated[Cadence, build_activity_cadence]


def select_retention_cadence(metadata: MetadataInput, purchases: PurchaseCadence, activity: ActivityCadence) -> Cadence:
    """Return the cadence that defines retention: of purchases, or of any activity."""
    return purchases if metadata.is_purchase_based else activity


RetentionCadence = Annotated[Cadence, select_retention_cadence]


def infer_horizon_days(metadata: MetadataInput, cadence: RetentionCadence) -> int:
    """Return the horizon H: the fixed one, or else the one that the log suggests."""
    return metadata.horizon_days or suggest_horizon_days(metadata, cadence)


def suggest_horizon_days(metadata: LogMetadata, cadence: Cadence) -> int:
    """Return the period within which most returning users return.

    It is the first of `HORIZON_CHOICES_DAYS` that covers the 75th percentile of the users' mean intervals, but at most
    a quarter of the log's time span.
    """
    assert metadata.as_of is not None
    as_of_date = metadata.as_of.date()
    span_days = (as_of_date - (metadata.first_day or as_of_date)).days
    choices = [days for days in HORIZON_CHOICES_DAYS if _MIN_HORIZONS_PER_LOG * days <= span_days]
    choices = choices or [HORIZON_CHOICES_DAYS[0]]
    intervals = cadence.mean_interval_days[cadence.day_count > 1]
    typical_interval_days = np.quantile(intervals, _INTERVAL_QUANTILE) if len(intervals) else np.inf
    return next((days for days in choices if days >= typical_interval_days), choices[-1])


HorizonDays = Annotated[int, infer_horizon_days]
