"""DuckDB connections, and the quoting that keeps users' text from being interpreted as SQL."""

import glob
from collections.abc import Iterable
from pathlib import Path

import duckdb
import pyarrow as pa

from limner.common.memory import get_memory_limit
from limner.common.threads import get_thread_count

Connection = duckdb.DuckDBPyConnection

_MEMORY_LIMIT_DIVISOR = 3


def connect_duckdb(timezone: str = "UTC", spill_directory: Path | None = None) -> Connection:
    """Open an in-memory database that never downloads extensions.

    Args:
        timezone: The time zone in which SQL interprets timestamps.
        spill_directory: If given, the database uses a third of the memory limit, and spills the rest there.
    """
    connection = duckdb.connect(
        config={
            "threads": get_thread_count(),
            "autoinstall_known_extensions": False,
            "temp_directory": str(spill_directory or ""),
        }
    )
    if spill_directory:
        connection.execute(f"SET memory_limit = '{get_memory_limit() // _MEMORY_LIMIT_DIVISOR}B'")
    connection.execute(f"SET GLOBAL TimeZone = {quote_literal(timezone)}; SET enable_progress_bar = false")
    return connection


def quote_literal(text: str) -> str:
    """Return `text` as a SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def quote_literal_list(texts: Iterable[str]) -> str:
    """Return `texts` as a parenthesized list of string literals, for `IN`."""
    return "(" + ", ".join(map(quote_literal, texts)) + ")"


def build_parquet_scan(paths: Iterable[Path], unify_types: bool = False) -> str:
    """Return a table expression that reads `paths`, which are never treated as glob patterns or Hive partitions.

    A column has its type in the first file, or with `unify_types`, a type that fits all files.
    """
    quoted_paths = ", ".join(quote_literal(glob.escape(str(path))) for path in paths)
    return f"read_parquet([{quoted_paths}], hive_partitioning = false, union_by_name = {unify_types})"


def evaluate_expression(connection: Connection, values: pa.Array, expression: str) -> pa.Array:
    """Evaluate a SQL `expression` for each of `values`, which it refers to as the column `cell`."""
    return connection.from_arrow(pa.table({"cell": values})).select(expression).to_arrow_table()[0].combine_chunks()
