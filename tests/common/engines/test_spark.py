"""Tests that the Spark engine gives the results of the local engine, on a local two-executor cluster."""

import gc
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import limner
from limner.common.engines import Engine, open_engine
from limner.common.threads import get_thread_count
from limner.errors import ConfigurationError, LimnerError, NotFoundError
from limner.io.datasets.synthetic import synthetic_shop
from limner.io.sources import tables

pytest.importorskip("pyspark")
pytestmark = pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")


class StoredImport(NamedTuple):
    """The parts of an import that must not depend on the engine."""

    file_digests: list
    totals_by_outcome: dict
    columns: list
    notes: list
    contents_by_file_name: dict


@pytest.fixture(scope="module")
def spark_session():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")  # reduces start-up time
        with open_engine("spark", None, "local-cluster[2,1,1024]") as engine:
            yield engine.session


def read_stored_imports(workspace):
    def read_contents(path):
        return pq.read_table(path) if path.suffix == ".parquet" else path.read_text()

    stored_imports = []
    for record in workspace.imports():
        import_directory = workspace.path / "imports" / record.directory_name
        stored_imports.append(
            StoredImport(
                file_digests=record.file_digests,
                totals_by_outcome=record.audit.get_totals_by_outcome(),
                columns=record.audit.columns,
                notes=[note.replace(record.directory_name, "") for note in record.audit.notes],
                contents_by_file_name={path.name: read_contents(path) for path in import_directory.iterdir()},
            )
        )
    return stored_imports


def test_missing_java_or_pyspark_error_names_install_command(monkeypatch, tmp_path):
    from limner.common.engines.spark import _start_session  # requires PySpark, so it must follow importorskip

    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(ConfigurationError, match=r"needs Java 17.*apt install"):
        _start_session(None)
    monkeypatch.setitem(sys.modules, "pyspark", None)
    with pytest.raises(ConfigurationError, match=r"pip install .pyspark"), open_engine("spark", None):
        pass


@pytest.mark.parametrize("arguments", [("spark:orders",), ("orders.csv", "--master", "local")])
def test_spark_arguments_with_local_engine_suggest_engine_flag(run_cli, arguments):
    result = run_cli("ingest", *arguments)
    assert result.exit_code == 2
    assert "--engine spark" in result.stderr


def test_hive_directory_gives_same_imports_labels_and_recommendations_as_local(spark_session, tmp_path, monkeypatch):
    events = synthetic_shop(4_000)
    months = pc.month(events["time"])
    for month in months.unique().to_pylist()[:3]:
        partition_directory = tmp_path / "log" / f"batch={month:02}"
        partition_directory.mkdir(parents=True)
        pq.write_table(events.filter(pc.equal(months, month)), partition_directory / "part-0.parquet")
    monkeypatch.chdir(tmp_path)
    local_workspace = limner.Workspace("local")
    spark_workspace = limner.Workspace("distributed", engine=spark_session)
    for workspace in (local_workspace, spark_workspace):
        workspace.ingest("log", timezone="Asia/Shanghai")
        workspace.build(model="item-cf")
    assert read_stored_imports(spark_workspace) == read_stored_imports(local_workspace)
    assert spark_workspace.labels().equals(local_workspace.labels())
    assert spark_workspace.recommend().equals(local_workspace.recommend())


def test_spark_dataframe_imports_like_arrow_table(spark_session, tmp_path):
    row_indices = range(60)
    amounts = ["1.250"] * len(row_indices)
    amounts[40] = "oops"
    amounts[59] = "2,50"
    table = pa.table(
        {
            "user": [f"u{index % 7}" for index in row_indices],
            "item": [f"i{index % 5}" for index in row_indices],
            "time": pa.array([(1_700_000 + 9 * index) * 10**9 for index in row_indices], pa.timestamp("us", "UTC")),
            "amount": amounts,
            "discount_amount": ["some" if index % 20 == 1 else "1" for index in row_indices],
        }
    )
    dataframe = spark_session.createDataFrame(table)
    local_workspace = limner.Workspace(tmp_path / "local")
    spark_workspace = limner.Workspace(tmp_path / "distributed", engine="spark")
    for workspace, source in ((local_workspace, table), (spark_workspace, dataframe)):
        workspace.create("Asia/Shanghai")
        limner.Workspace(workspace.path).ingest(table[-3:])
        limner.Workspace(workspace.path).forget("u1")
        audit = workspace.ingest(source)
        assert audit.excluded.row_count == table["user"].to_pylist().count("u1")
        assert audit.rejected.row_count == 1
    assert read_stored_imports(spark_workspace)[-1] == read_stored_imports(local_workspace)[-1]

    dataframe.createOrReplaceTempView("orders")
    assert spark_workspace.ingest("spark:orders").used.row_count == 0
    with pytest.raises(LimnerError, match=r"spark:absent cannot be read.*absent"):
        spark_workspace.ingest("spark:absent")


def test_all_executors_use_date_order_inferred_from_later_file(spark_session, tmp_path):
    log_directory = tmp_path / "log"
    log_directory.mkdir()
    for index, date_text in enumerate(["01/02/2024", "03/02/2024", "25/02/2024"]):
        table = pa.table({"user": ["a"], "item": ["b"], "time": [date_text]})
        pq.write_table(table, log_directory / f"part-{index}.parquet")
    workspace = limner.Workspace(tmp_path / "distributed", engine=spark_session)
    workspace.ingest(log_directory, timezone="UTC")
    tables_by_name = read_stored_imports(workspace)[0].contents_by_file_name
    times = [tables_by_name[name]["time"][0].as_py() for name in sorted(tables_by_name)]
    assert [f"{time:%m-%d}" for time in times] == ["02-01", "02-03", "02-25"]


@pytest.mark.parametrize("row_group_size", [1, 3, 7, 10, 50])
def test_shards_cover_every_batch_once_for_any_row_group_size(tmp_path, monkeypatch, row_group_size):
    batch_size = 5
    row_count = 42
    monkeypatch.setattr(tables, "BATCH_ROWS", batch_size)
    file_openers = []
    for name, values in (("a", range(23)), ("b", range(0)), ("c", range(23, row_count))):
        table = pa.table({"value": pa.array(values, pa.int64())})
        pq.write_table(table, tmp_path / name, row_group_size=row_group_size)
        file_openers.append(partial(pa.OSFile, str(tmp_path / name)))
    source = tables.create_parquet_source("log", "", file_openers, is_shardable=True)
    batches_by_shard = [list(shard.read()) for shard in source.shards]
    shard_batches = [batch for batches in batches_by_shard for batch in batches]

    all_values = list(range(row_count))
    expected = [(all_values[start : start + batch_size], start + 1) for start in range(0, row_count, batch_size)]
    for batches in (source.read(), shard_batches):
        assert [(batch.table["value"].to_pylist(), batch.line_numbers[0]) for batch in batches] == expected
    assert [shard.batch_count for shard in source.shards] == list(map(len, batches_by_shard))


def test_tasks_run_remotely_in_order_and_propagate_errors(spark_session, tmp_path):
    def split_task(task):
        if task < 0:
            raise NotFoundError("no such task")
        return [(partition_index, pa.table({"value": [task, partition_index]})) for partition_index in (3, 0)]

    def process_partition(partition_index, table):
        return partition_index, table["value"].to_pylist()

    def inspect_executor(get_function, task):
        return get_function()(task), get_thread_count(), os.getpid()

    with open_engine(spark_session, tmp_path / "scratch") as engine:
        get_increment = engine.broadcast_value(lambda value: value + 1)
        results = engine.map_tasks(partial(inspect_executor, get_increment), range(5))
        values, thread_counts, process_ids = zip(*results, strict=True)
        assert values == (1, 2, 3, 4, 5)
        assert set(thread_counts) == {1}
        assert os.getpid() not in process_ids

        broadcast_path = Path(get_increment._broadcast._path)
        del get_increment, results
        gc.collect()
        expected = list(Engine().shuffle_tables(split_task, [1, 2], process_partition, 4))
        assert list(engine.shuffle_tables(split_task, [1, 2], process_partition, 4)) == expected
        assert not broadcast_path.exists()

        failing_map = engine.map_tasks(split_task, [1, -1])
        failing_shuffle = engine.shuffle_tables(split_task, [1, -1], process_partition, 4)
        for failing_results in (failing_map, failing_shuffle):
            with pytest.raises(NotFoundError, match=r"^no such task$"):
                list(failing_results)
    assert not list(tmp_path.iterdir())


def test_executor_without_shared_storage_or_same_version_raises_error(spark_session, tmp_path, monkeypatch):
    with open_engine(spark_session, tmp_path / "scratch") as engine:
        with monkeypatch.context() as patch:
            patch.setattr("pathlib.Path.touch", lambda _: None)  # the executors do not see the driver's probe file
            with pytest.raises(ConfigurationError, match="executors cannot access"):
                list(engine.map_tasks(abs, [1]))
        monkeypatch.setattr(limner, "__version__", "0.0.0")
        with pytest.raises(ConfigurationError, match=r"Install limner==0\.0\.0 there"):
            list(engine.map_tasks(abs, [1]))
