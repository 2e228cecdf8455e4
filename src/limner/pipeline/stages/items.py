"""Builds the item table and the topic table of a snapshot. Anonymous events are included in their statistics."""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from limner.common import sql
from limner.data.events.record import MULTI_VALUE_SEPARATOR, TOPIC_ROLES, select_subject_roles
from limner.data.item_table import DISPLAY_NAME_COLUMN
from limner.data.timelines.partition import Timelines
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.kernels.csr import CsrMatrix
from limner.labels.base import LogMetadata
from limner.labels.mined.items import compute_popularity, compute_price_tiers
from limner.pipeline.event_log.attribute_tables import disambiguate_attribute_name
from limner.pipeline.event_log.display_names import compute_display_names

_MAX_TAGS_PER_ITEM = 5
_MAX_UNAGGREGATED_ROWS = 6_000_000
_ZERO_FILLED_COLUMNS = ("events", "people", "recent_people", "buyers", "revenue", "popularity")
_RESERVED_PROFILE_KEYS = ("who", "together", DISPLAY_NAME_COLUMN)  # An item profile has these keys, or may have them.


def build_item_table(
    timelines: PartitionedTimelines, metadata: LogMetadata, recent_window_days: int | None, item_attributes: pa.Table
) -> pa.Table:
    """Return one row per item of the log or the item files, sorted by id: title, topics, statistics and attributes.

    The title, category, brand and tags in `item_attributes` take precedence over the most frequent ones in the events.
    """
    statistics = compute_popularity(timelines, metadata, "item", recent_window_days)
    id_arrays = [statistics["item"].combine_chunks(), item_attributes["item"].combine_chunks()]
    item_ids = pa.concat_arrays(id_arrays).unique().sort()
    statistics = statistics.take(pc.index_in(item_ids, statistics["item"]))
    attributes = item_attributes.take(pc.index_in(item_ids, item_attributes["item"]))

    def find_mode(role: str) -> pa.ChunkedArray:
        return pc.list_element(find_most_frequent_values(timelines, item_ids, role, limit=1), 0)

    columns = {
        "item": item_ids,
        "title": pc.coalesce(attributes["title"], find_mode("title")),
        "category": pc.coalesce(attributes["category"], find_mode("category")),
        "brand": pc.coalesce(attributes["brand"], find_mode("brand")),
        "tags": pc.coalesce(
            pc.split_pattern(attributes["tag"], MULTI_VALUE_SEPARATOR),
            find_most_frequent_values(timelines, item_ids, "tag", _MAX_TAGS_PER_ITEM),
        ),
    }
    known_text = {name: attributes[name] for name in attributes.column_names}
    known_text |= {name: columns[name] for name in ("item", "title", "category")}
    display_names = compute_display_names(pa.table(known_text))
    if display_names.null_count < columns["title"].null_count:
        columns[DISPLAY_NAME_COLUMN] = display_names
    if timelines.item_terms:
        terms = timelines.item_terms.get_rows(item_ids)
        columns |= {"topic": terms["topic"], "keywords": terms["keywords"]}
    for name in statistics.drop_columns("item").column_names:
        columns[name] = statistics[name].fill_null(0) if name in _ZERO_FILLED_COLUMNS else statistics[name]
    if "price" in columns:
        columns["price_tier"] = compute_price_tiers(columns["price"], columns["category"])

    for name in attributes.column_names:
        if name in ("item", "title", *TOPIC_ROLES) or attributes[name].null_count == len(item_ids):
            continue
        is_name_taken = name.casefold() in (*columns, *_RESERVED_PROFILE_KEYS)
        columns[disambiguate_attribute_name(name) if is_name_taken else name] = attributes[name]
    return pa.table(columns)


def build_topic_table(
    timelines: PartitionedTimelines, metadata: LogMetadata, recent_window_days: int | None
) -> pa.Table:
    """Return the popularity statistics of every term of the log's subject roles, keyed by `kind` and `topic`."""
    tables = []
    for role in select_subject_roles(metadata.roles) or TOPIC_ROLES:  # Without any, the table still has its columns.
        table = compute_popularity(timelines, metadata, role, recent_window_days).rename_columns({role: "topic"})
        tables.append(table.add_column(0, "kind", pa.repeat(role, len(table))))
    return pa.concat_tables(tables)


def find_most_frequent_values(
    timelines: PartitionedTimelines, item_ids: pa.Array, role: str, limit: int
) -> pa.ChunkedArray:
    """Return, per item, a list of the `limit` most frequent values of `role` in its events. Ties sort by value.

    If `limit` is above 1, multi-valued entries are split and their values are counted separately.
    """
    if not any(_has_item_and_role(partition, role) for partition in timelines.partitions):
        return pa.chunked_array([pa.nulls(len(item_ids), pa.list_(pa.string()))])

    pair_counts = _count_item_value_pairs(timelines, role)
    value = f"unnest(string_split(raw_value, '{MULTI_VALUE_SEPARATOR}'))" if limit > 1 else "raw_value"
    with sql.connect_duckdb() as connection:
        connection.register("pair_counts", pair_counts.drop_null())
        ranking = connection.sql(f"""
            SELECT item, min_by(value, (-event_count, value), {limit}) AS top_values
            FROM (
                SELECT item, value, sum(event_count) AS event_count
                FROM (SELECT *, {value} AS value FROM pair_counts) GROUP BY ALL
            )
            GROUP BY item
        """).to_arrow_table()
    return ranking["top_values"].cast(pa.list_(pa.string())).take(pc.index_in(item_ids, ranking["item"]))


def _count_item_value_pairs(timelines: PartitionedTimelines, role: str) -> pa.Table:
    """Return the columns `item`, `raw_value` and `event_count`. A pair may occur in several rows."""
    tables: list[pa.Table] = []
    for table in timelines.map_partitions(partial(_count_partition_pairs, role)):
        if not table:
            continue
        tables.append(table)
        # Partitions mostly repeat the same pairs, so aggregating periodically bounds the memory.
        aggregated_table, *unaggregated_tables = tables
        unaggregated_row_count = sum(map(len, unaggregated_tables))
        if unaggregated_row_count > max(_MAX_UNAGGREGATED_ROWS, len(aggregated_table)):
            with sql.connect_duckdb() as connection:
                connection.register("pair_counts", pa.concat_tables(tables))
                query = "SELECT item, raw_value, sum(event_count) AS event_count FROM pair_counts GROUP BY ALL"
                tables = [connection.sql(query).to_arrow_table()]
    return pa.concat_tables(tables)


def _count_partition_pairs(role: str, partition: Timelines) -> pa.Table | None:
    if not _has_item_and_role(partition, role):
        return None
    items = partition.dictionaries["item"].values
    raw_values = partition.dictionaries[role].values
    counts = CsrMatrix.from_pair_counts(partition.columns["item"], partition.columns[role], len(items), len(raw_values))
    return pa.table(
        {
            "item": items.take(counts.get_row_indices()),
            "raw_value": raw_values.take(counts.column_indices),
            "event_count": counts.values.astype(float),
        }
    )


def _has_item_and_role(partition: Timelines, role: str) -> bool:
    return {"item", role} <= partition.dictionaries.keys()
