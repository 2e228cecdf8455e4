"""Reads a table or a query result from a database, through SQLAlchemy."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from limner.common.i18n import ContextMessage, Message, Option, join_list
from limner.errors import ConfigurationError, InvalidInputError, InvalidParameterError, LimnerError
from limner.io.columns import cast_to_text
from limner.io.sources.database_url import DatabaseUrl
from limner.io.sources.source import (
    RowSource,
    create_missing_file_error,
    create_unknown_name_in_source_error,
    make_unique_column_names,
)
from limner.io.sources.tables import create_spilled_source, encode_nested_value, is_nested_value

_FETCH_BATCH_ROWS = 100_000
_PACKAGES_BY_MODULE = {
    "MySQLdb": "mysqlclient",
    "mysql": "mysql-connector-python",
    "psycopg2": "psycopg2-binary",
}
"""The drivers whose package is not named as their module."""

_POSTGRESQL_TIME_TYPES = ("date", "timestamp", "timestamptz", "time", "timetz", "interval")


def open_database(url: DatabaseUrl, table: str | None, query: str | None) -> RowSource:
    """Fetch the rows of `table` or `query` into a temporary file, so that every later pass sees the same rows.

    Args:
        url: A SQLAlchemy connection URL. Its credentials are never shown or stored.
        table: A table or view, optionally as `schema.name`. It may be omitted if the database has only one.
        query: A SQL query to run instead.
    """
    redacted_url = url.redacted
    if table and query:
        raise InvalidParameterError(
            Message("Specify {table} or {query}, not both.", table=Option("table"), query=Option("query")),
            parameter="query",
        )
    try:
        with _create_engine(url.escaped).connect() as connection:
            if connection.dialect.driver == "psycopg":
                _register_time_loaders(connection.connection.driver_connection)
            connection = connection.execution_options(stream_results=True, no_parameters=True)
            if query:
                return _fetch_rows(connection, query, Message("{database}, query", database=redacted_url))
            table = _resolve_table(connection, redacted_url, table)
            return _fetch_rows(connection, _build_select_all(connection, table), f"{redacted_url}, {table}")
    except ModuleNotFoundError as error:
        package = _PACKAGES_BY_MODULE.get(str(error.name), error.name)
        raise ConfigurationError(
            Message("{database} requires the driver {driver}.", database=redacted_url, driver=package),
            hint=Message("Install it with: pip install {package}", package=package),
        ) from None
    except LimnerError:
        raise
    except (sa.exc.SQLAlchemyError, ValueError, TypeError) as error:  # A driver may reject a parameter.
        cause = url.redact_text(str(getattr(error, "orig", error))).partition("\n")[0]
        raise InvalidInputError(Message("{source} cannot be read: {cause}", source=redacted_url, cause=cause)) from None


def _create_engine(url: str) -> sa.Engine:
    parsed_url = sa.make_url(re.sub(r"^postgres://", "postgresql://", url))
    # SQLite would create a missing file.
    if parsed_url.get_backend_name() == "sqlite" and not Path(parsed_url.database or "").is_file():
        raise create_missing_file_error(str(parsed_url.database))
    return sa.create_engine(parsed_url, poolclass=sa.NullPool)


def _register_time_loaders(connection: Any) -> None:
    """Make psycopg return the text of the times that Python cannot represent, such as infinity, instead of raising."""
    import psycopg
    from psycopg.adapt import Buffer, Loader
    from psycopg.pq import Format

    class TimeOrTextLoader(Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            loader_class: Any = psycopg.adapters.get_loader(oid, Format.TEXT)
            self._default_loader = loader_class(oid, context)

        def load(self, data: Buffer) -> Any:
            try:
                return self._default_loader.load(data)
            except psycopg.DataError:
                return bytes(data).decode()

    for type_name in _POSTGRESQL_TIME_TYPES:
        connection.adapters.register_loader(type_name, TimeOrTextLoader)


def _resolve_table(connection: sa.Connection, redacted_url: str, table: str | None) -> str:
    if table and "." in table:
        return table
    inspector = sa.inspect(connection.engine)
    table_names = inspector.get_table_names() + inspector.get_view_names()
    with suppress(NotImplementedError):  # The dialect has no materialized views.
        table_names += inspector.get_materialized_view_names()
    if table is not None:
        if table not in table_names and not inspector.has_table(table):  # Foreign tables are not listed.
            kind = ContextMessage("database", "table")
            raise create_unknown_name_in_source_error(redacted_url, kind, table, table_names, parameter="table")
        return table
    if not table_names:
        raise InvalidInputError(Message("{database} has no tables.", database=redacted_url))
    if len(table_names) > 1:
        raise InvalidParameterError(
            Message("{database} has several tables: {tables}.", database=redacted_url, tables=join_list(table_names)),
            hint=Message("Select one with {option}.", option=Option("table", "NAME")),
            parameter="table",
        )
    return table_names[0]


def _build_select_all(connection: sa.Connection, table: str) -> str:
    schema, _, table_name = table.rpartition(".")
    statement = sa.select(sa.text("*")).select_from(sa.table(table_name, schema=schema or None))
    return str(statement.compile(connection))


def _fetch_rows(connection: sa.Connection, query: str, source_name: str) -> RowSource:
    result = connection.exec_driver_sql(query)
    column_names = make_unique_column_names(source_name, list(result.keys()))
    batches = (
        pa.record_batch([_convert_to_text(values) for values in zip(*rows, strict=True)], column_names)
        for rows in result.partitions(_FETCH_BATCH_ROWS)
    )
    schema = pa.schema(dict.fromkeys(column_names, pa.string()))
    source = create_spilled_source(source_name, ContextMessage("layout", "Database"), schema, batches)
    return replace(source, has_typed_numbers=True)


def _convert_to_text(values: Sequence[Any]) -> pa.Array:
    """Convert one column to strings, since a SQLite column may mix types."""
    value_types = set(map(type, values)) - {type(None)}
    if len(value_types) == 1 and value_types <= {str, int, float}:
        return cast_to_text(pa.array(values))
    return pa.array([None if value is None else _format_value(value) for value in values], pa.string())


def _format_value(value: object) -> str:
    if is_nested_value(value):
        return encode_nested_value(value)
    return value.hex() if isinstance(value, bytes) else str(value)
