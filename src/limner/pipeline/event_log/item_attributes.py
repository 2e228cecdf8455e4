"""Loads the imported item attributes, and applies the item exclusion rules."""

import pyarrow as pa

from limner.common import sql
from limner.common.i18n import Text
from limner.data.events.exclusion import find_excluded_items, find_rule_columns
from limner.data.events.record import TOPIC_ROLES
from limner.pipeline.event_log.attribute_tables import merge_attribute_tables
from limner.pipeline.event_log.scan import QueryBuilder, scan_imports
from limner.storage.import_store import ImportStore


def load_item_attributes(store: ImportStore) -> pa.Table:
    """Return one row per item in the item files. The columns `title`, `category`, `tag` and `brand` always exist."""
    table = merge_attribute_tables(map(store.read_table, store.get_imports("items")), "item")
    for role in ("title", *TOPIC_ROLES):
        if role not in table.column_names:
            table = table.append_column(role, pa.nulls(len(table), pa.string()))
    return table


def build_item_inclusion_condition(
    connection: sql.Connection, store: ImportStore, exclusion_rules: list[str]
) -> tuple[str, list[Text]]:
    """Evaluate the exclusion rules against the items of the events and of the item files.

    Returns:
        A SQL condition that is true for rows whose item no rule excludes, and a note on what each rule matched.
        The condition refers to a table that this function registers on `connection`.
    """
    if not exclusion_rules:
        return "true", []

    item_tables = [
        _select_distinct(connection, store, "item, title, category", ImportStore.build_raw_events_query),
        load_item_attributes(store),
    ]
    # A rule may also name any column of an event file by its original header.
    for record in store.get_imports("events"):
        if "item" not in record.roles:
            continue
        single_import = ImportStore(store.directory, [record])
        for header, stored_name in find_rule_columns(exclusion_rules, record.audit).items():
            alias = f"{header} "  # The trailing space keeps a header named "item" distinct from the role.
            columns = f"item, {sql.quote_identifier(stored_name)} AS {sql.quote_identifier(alias)}"
            item_tables.append(_select_distinct(connection, single_import, columns, _build_all_columns_query))

    excluded_items, notes = find_excluded_items(exclusion_rules, item_tables)
    connection.register("excluded_items", pa.table({"item": excluded_items}))
    return "(item IS NULL OR item NOT IN (SELECT item FROM excluded_items))", notes


def list_excluded_items(connection: sql.Connection) -> list[str]:
    """Return the sorted ids that `build_item_inclusion_condition` registered on `connection`, given any rule."""
    return [item_id for (item_id,) in connection.sql("SELECT item FROM excluded_items ORDER BY item").fetchall()]


def _select_distinct(
    connection: sql.Connection, store: ImportStore, columns: str, build_events_query: QueryBuilder
) -> pa.Table:
    return scan_imports(
        connection,
        store,
        lambda store_slice: f"SELECT DISTINCT {columns} FROM ({build_events_query(store_slice)})",
        "SELECT DISTINCT * FROM slice_results",
    )


def _build_all_columns_query(single_import: ImportStore) -> str:
    """Return SQL for the rows of one import, including its context columns."""
    _, paths = single_import.list_event_files()[0]
    return f"FROM {sql.build_parquet_scan(paths)}"
