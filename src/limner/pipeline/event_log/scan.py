"""Runs SQL over the stored events on the current engine, so that only aggregated results reach the driver."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import pyarrow as pa

from limner.common import engines, sql
from limner.common.i18n import Message
from limner.storage.import_store import ImportStore

QueryBuilder = Callable[[ImportStore], str]
"""Returns the SQL to run on one slice of an import store."""


def scan_imports(
    connection: sql.Connection, store: ImportStore, build_query: QueryBuilder, merge_query: str
) -> pa.Table:
    """Run a query over all events of `store`, in parallel slices if the engine has several workers.

    Args:
        connection: The driver's connection, with the tables that the query refers to.
        store: The imports to scan.
        build_query: Returns the query for one slice.
        merge_query: Combines the results of several slices, which it reads from the table `slice_results`.
    """
    worker_count = engines.get_current_engine().worker_count
    slices = store.split_into_slices(worker_count) if worker_count > 1 else [store]
    slice_results = run_queries(connection, [build_query(store_slice) for store_slice in slices])
    if len(slices) == 1:
        return slice_results
    return connection.cursor().register("slice_results", slice_results).sql(merge_query).to_arrow_table()


def run_queries(connection: sql.Connection, queries: Sequence[str]) -> pa.Table:
    """Run each query as one task of the current engine, and concatenate the results."""
    open_connection = create_connection_factory(connection, queries)

    def run_query(query: str) -> pa.Table:
        with open_connection() as task_connection:
            return task_connection.sql(query).to_arrow_table()

    return pa.concat_tables(engines.get_current_engine().map_tasks(run_query, queries, Message("Reading events")))


def create_connection_factory(
    connection: sql.Connection, queries: Sequence[str]
) -> Callable[[], AbstractContextManager[sql.Connection]]:
    """Return a function that gives a task a connection on which it can run any of `queries`.

    A local task reuses `connection`. A remote task gets a new one, with broadcast copies of the registered tables
    that the queries mention.
    """
    engine = engines.get_current_engine()
    if engine.worker_count == 1:
        return lambda: nullcontext(connection)

    view_rows = connection.sql("SELECT view_name FROM duckdb_views() WHERE NOT internal").fetchall()
    referenced_names = [name for (name,) in view_rows if _is_referenced(name, queries)]
    get_tables = engine.broadcast_value({name: connection.table(name).to_arrow_table() for name in referenced_names})
    [(timezone,)] = connection.sql("SELECT current_setting('TimeZone')").fetchall()
    scratch_directory = engine.scratch_directory

    def open_remote_connection() -> sql.Connection:
        spill_directory = scratch_directory / uuid.uuid4().hex if scratch_directory else None
        remote_connection = sql.connect_duckdb(timezone, spill_directory)
        for name, table in get_tables().items():
            remote_connection.register(name, table)
        return remote_connection

    return open_remote_connection


def _is_referenced(table_name: str, queries: Sequence[str]) -> bool:
    return any(f" {table_name}" in query for query in queries)
