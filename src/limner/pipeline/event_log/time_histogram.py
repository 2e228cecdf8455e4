"""A histogram of event times, from which a build derives its as-of time, data gaps and export overlaps.

Every time zone offset is a multiple of the bucket width, `_BUCKET_MINUTES`, so no bucket spans two local days.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from limner.common import sql
from limner.common.i18n import Message, Text
from limner.common.time_units import MICROSECONDS_PER_MINUTE
from limner.data.events.as_of import (
    find_data_gaps,
    find_last_traffic_day,
    find_main_date_range,
    infer_as_of,
    to_local_dates,
)
from limner.data.events.record import IDENTITY_ROLES
from limner.data.timelines.partition import to_epoch_microseconds
from limner.labels.base import LogMetadata
from limner.pipeline.event_log.scan import scan_imports
from limner.storage.import_store import ImportStore

_BUCKET_MINUTES = 15
_BUCKET_US = _BUCKET_MINUTES * MICROSECONDS_PER_MINUTE
_BUCKET_INDEX_SQL = f"floor(epoch_us({{column}}) / {_BUCKET_US}::DOUBLE)"
"""A SQL template for the index of the bucket that contains a timestamp column."""

_VISITOR_SQL = f"coalesce({', '.join(map(sql.quote_identifier, (*IDENTITY_ROLES, 'order')))}, uuid()::VARCHAR)"
"""An event's first id. An anonymous order counts as one visitor, and so does each other anonymous event."""

# A daily export may stamp all rows with one constant time, which daylight saving time turns into two.
_MAX_CONSTANT_TIMES_OF_DAY = 2
_MIN_DAYS_TO_DETECT_CONSTANT_TIME = 10

_MAX_REPORTED_DATA_GAPS = 3
_MAX_UNREPORTED_TRAILING_DAYS = 30


@dataclass(frozen=True)
class TimeHistogram:
    """The number of stored events per bucket of `_BUCKET_MINUTES` minutes.

    Attributes:
        buckets: One row per non-empty bucket: `first_time`, the local `day` and `time_of_day` of that time,
            `event_count`, and `min_export` and `max_export`, the range of the ids of the exports with events in it.
        connection: The connection on which visitors are counted.
        store: The imports that the histogram describes.
    """

    buckets: pa.Table
    connection: sql.Connection
    store: ImportStore

    @classmethod
    def from_imports(cls, connection: sql.Connection, store: ImportStore) -> TimeHistogram:
        """Scan the events that have a timestamp. Local days are in the time zone of `connection`."""

        def build_query(store_slice: ImportStore) -> str:
            return f"""
                SELECT min(time) AS first_time, count(*) AS event_count,
                    min(export) AS min_export, max(export) AS max_export
                FROM ({store_slice.build_raw_events_query("time IS NOT NULL")})
                GROUP BY {_BUCKET_INDEX_SQL.format(column="time")}
            """

        merge_query = f"""
            SELECT min(first_time) AS first_time, sum(event_count)::BIGINT AS event_count,
                min(min_export) AS min_export, max(max_export) AS max_export
            FROM slice_results GROUP BY {_BUCKET_INDEX_SQL.format(column="first_time")}
        """
        buckets = connection.from_arrow(scan_imports(connection, store, build_query, merge_query))
        columns = "*, first_time::DATE AS day, first_time::TIMESTAMP::TIME AS time_of_day"
        return cls(buckets.select(columns).to_arrow_table(), connection, store)

    def build_overlap_condition(self) -> str | None:
        """Return a SQL condition for the events in the buckets that several exports share, or None if none is."""
        first_times = self.buckets.filter(pc.field("min_export") < pc.field("max_export"))["first_time"]
        if not len(first_times):
            return None
        indices = [time_us // _BUCKET_US for time_us in first_times.cast(pa.int64()).to_pylist()]
        # The redundant bounds let DuckDB skip Parquet files by their statistics.
        return f"""(
            time >= make_timestamptz({min(indices) * _BUCKET_US}::BIGINT)
            AND time < make_timestamptz({(max(indices) + 1) * _BUCKET_US}::BIGINT)
            AND {_BUCKET_INDEX_SQL.format(column="time")}::BIGINT IN ({", ".join(map(str, indices))})
        )"""

    def find_first_time(self, export_id: int) -> datetime | None:
        """Return a lower bound on the event times of an export, or None if it has none."""
        may_have_export = (pc.field("min_export") <= export_id) & (pc.field("max_export") >= export_id)
        first_time: datetime | None = pc.min(self.buckets.filter(may_have_export)["first_time"]).as_py()
        return first_time

    def may_have_events_since(self, cutoff: datetime) -> bool:
        """Return False only if no event is at or after `cutoff`."""
        last_bucket_time: datetime = pc.max(self.buckets["first_time"]).as_py() or cutoff
        return last_bucket_time >= cutoff - timedelta(minutes=_BUCKET_MINUTES)

    def infer_as_of(self, timezone: str) -> datetime:
        """Return the default as-of time of the log, or the current time if the histogram is empty."""
        daily_counts = _count_events_by_day(self.buckets)
        if not daily_counts:
            return datetime.now(ZoneInfo(timezone))
        return infer_as_of(daily_counts, timezone, partial(self._list_last_visits, ZoneInfo(timezone), None))

    def add_time_metadata(self, metadata: LogMetadata) -> LogMetadata:
        """Return `metadata` with the date range and the data gaps of the events before its as-of time.

        The role `clock` is added if the timestamps have real times of day, as opposed to midnight or one constant time.
        """
        buckets = self.buckets.filter(pc.field("first_time") < metadata.as_of)
        daily_counts = _count_events_by_day(buckets)
        if not daily_counts:
            return metadata
        list_last_visits = partial(self._list_last_visits, ZoneInfo(metadata.timezone), metadata.as_of)
        last_day = find_last_traffic_day(daily_counts, list_last_visits)
        first_day, _ = find_main_date_range({day: count for day, count in daily_counts.items() if day <= last_day})
        data_gaps = tuple(find_data_gaps(daily_counts, first_day, last_day))
        roles = metadata.roles
        if _has_times_of_day(buckets, len(daily_counts)):
            roles |= {"clock"}
        return replace(metadata, first_day=first_day, last_day=last_day, data_gaps=data_gaps, roles=roles)

    def _list_last_visits(
        self, zone: ZoneInfo, cutoff: datetime | None, first_day: date, last_day: date, limit: int
    ) -> list[date]:
        """Implement `LastVisitLister` for the events before `cutoff`, with days in the time zone `zone`."""
        start_time = datetime.combine(first_day, time(), zone)
        end_time = datetime.combine(last_day + timedelta(days=1), time(), zone)
        condition = (
            f"time >= make_timestamptz({to_epoch_microseconds(start_time)}::BIGINT) "
            f"AND time < make_timestamptz({to_epoch_microseconds(min(end_time, cutoff or end_time))}::BIGINT)"
        )
        latest_visitors = f"GROUP BY visitor ORDER BY last_time DESC LIMIT {limit}"

        def build_query(store_slice: ImportStore) -> str:
            events_query = store_slice.build_raw_events_query(condition)
            visits_query = f"SELECT {_VISITOR_SQL} AS visitor, time FROM ({events_query})"
            return f"SELECT visitor, max(time) AS last_time FROM ({visits_query}) {latest_visitors}"

        merge_query = f"SELECT visitor, max(last_time) AS last_time FROM slice_results {latest_visitors}"
        visitors = scan_imports(self.connection, self.store, build_query, merge_query)
        last_days: list[date] = to_local_dates(visitors["last_time"], zone.key).to_pylist()
        return last_days


def describe_time_coverage(metadata: LogMetadata) -> list[Text]:
    """Return notes on the latest data gaps, and on a log that ends long before the as-of time."""
    notes: list[Text] = [
        Message(
            "The log has no events from {first_day} to {last_day}. Predictions and cohorts skip this gap, but "
            "per-user counts may be too low. If an export is missing, import it.",
            first_day=first_day,
            last_day=last_day,
        )
        for first_day, last_day in metadata.data_gaps[-_MAX_REPORTED_DATA_GAPS:]
    ]
    if metadata.as_of and metadata.last_day:
        trailing_days = (metadata.as_of.date() - metadata.last_day).days
        if trailing_days > _MAX_UNREPORTED_TRAILING_DAYS:
            notes.append(
                Message(
                    "The log ends on {last_day}, {count:,} days before the as-of time, so all users appear inactive.",
                    last_day=metadata.last_day,
                    count=trailing_days,
                )
            )
    return notes


def _count_events_by_day(buckets: pa.Table) -> dict[date, int]:
    totals = buckets.group_by("day").aggregate([("event_count", "sum")])
    return dict(zip(totals["day"].to_pylist(), totals["event_count_sum"].to_pylist(), strict=True))


def _has_times_of_day(buckets: pa.Table, day_count: int) -> bool:
    sample_size = _MAX_CONSTANT_TIMES_OF_DAY + 2  # Enough to exceed the maximum after midnight is removed.
    distinct_times = set(buckets["time_of_day"].unique()[:sample_size].to_pylist()) - {time.min}
    if day_count < _MIN_DAYS_TO_DETECT_CONSTANT_TIME:
        return bool(distinct_times)
    return len(distinct_times) > _MAX_CONSTANT_TIMES_OF_DAY
