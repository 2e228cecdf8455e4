"""Reads a Spark DataFrame or a table of the Spark catalog."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from limner.common.engines import get_current_engine
from limner.common.i18n import Message, Option
from limner.errors import InvalidInputError, InvalidParameterError
from limner.io.sources.source import RowSource
from limner.io.sources.tables import DATA_FRAME_NAME, create_parquet_source, create_table_source

SPARK_TABLE_PREFIX = "spark:"

_LAYOUT = Message("Spark table")
_TIMESTAMP_TYPE_SETTING = "spark.sql.parquet.outputTimestampType"


def is_spark_input(log: object) -> bool:
    """Return whether `log` is a Spark DataFrame or a "spark:TABLE" name, without importing PySpark."""
    if isinstance(log, str):
        return log.startswith(SPARK_TABLE_PREFIX)
    return type(log).__module__.startswith("pyspark.sql") and hasattr(log, "sparkSession")


def open_spark_sample(log: Any, row_count: int) -> RowSource:
    """Collect the first `row_count` rows of a Spark input on the driver."""
    with _open_data_frame(log) as (name, frame):
        return create_table_source(name, _LAYOUT, frame.limit(row_count).toArrow())


def stage_spark_table(log: Any, scratch_directory: Path) -> RowSource:
    """Have the executors write a Spark input to Parquet, so that every later pass sees the same rows.

    The result has the same batches and digest as the same rows in an in-memory table.
    """
    output_directory = scratch_directory.absolute() / uuid.uuid4().hex
    # Any task fails on an executor that cannot reach the workspace, which would otherwise write to its local disk.
    list(get_current_engine().map_tasks(bool, [0]))
    with _open_data_frame(log) as (name, frame):
        configuration = frame.sparkSession.conf
        previous_timestamp_type = configuration.get(_TIMESTAMP_TYPE_SETTING)
        configuration.set(_TIMESTAMP_TYPE_SETTING, "TIMESTAMP_MICROS")  # The default, INT96, is not marked as UTC.
        try:
            frame.write.parquet(f"file://{output_directory}")
        finally:
            configuration.set(_TIMESTAMP_TYPE_SETTING, previous_timestamp_type)
    paths = sorted(output_directory.glob("part-*"), key=_get_part_sort_key)
    return create_parquet_source(name, _LAYOUT, [partial(pa.OSFile, str(path)) for path in paths], is_shardable=True)


def _get_part_sort_key(path: Path) -> tuple[int, int, str]:
    """Order "part-PARTITION-UUID-cCOUNTER" files by partition, then by counter."""
    _prefix, partition_text, *_ = path.name.split("-")
    return int(partition_text), len(path.name), path.name  # A longer name has a larger counter.


@contextmanager
def _open_data_frame(log: Any) -> Iterator[tuple[str, Any]]:
    """Yield the source name and the DataFrame, converting Spark's exceptions in the block to `InvalidInputError`."""
    name = log if isinstance(log, str) else DATA_FRAME_NAME
    session: Any = getattr(get_current_engine(), "session", None)
    if session is None:
        raise InvalidParameterError(
            Message("{source} is a Spark table, which requires the Spark engine.", source=name),
            hint=Message("Open the workspace with {option}.", option=Option("engine", "spark")),
            parameter="engine",
        )
    from pyspark.errors import PySparkException  # PySpark is an optional dependency.

    try:
        frame = session.table(log.removeprefix(SPARK_TABLE_PREFIX)) if isinstance(log, str) else log
        for column, type_name in frame.dtypes:
            if type_name == "void":  # Parquet has no such type.
                frame = frame.withColumn(column, frame[f"`{column}`"].cast("string"))
        yield name, frame
    except PySparkException as error:
        cause = str(error).strip().splitlines()[0]
        raise InvalidInputError(Message("{source} cannot be read: {cause}", source=name, cause=cause)) from None
