"""Runs Limner on a Spark cluster of two executors on this machine.

parity: labels and recommendations equal those of the local engine, even if an executor is killed during the build.
speed: compares fact labels with Spark SQL, and ALS with MLlib at the same factor count, iteration count and loss.
"""

import argparse
import itertools
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow as pa

import limner
from benchmarks.als import CONFIDENCE, FACTOR_COUNT, ITERATION_COUNT, REGULARIZATION, split_train_test
from benchmarks.common import get_dataset_path, print_table
from benchmarks.matrices import DATASET_PATHS, read_interaction_matrix
from benchmarks.measurement import measure_interleaved
from benchmarks.neighborhood_models import TOP_N
from limner.common.engines import open_engine, use_engine
from limner.common.engines.spark import SparkEngine
from limner.io.datasets.synthetic import synthetic_shop, write_synthetic_shop

TIMEZONE = "Asia/Shanghai"
TINY_EVENT_COUNT = 3_000
FIRST_JOB_WITH_KILL = 3
USERS_PER_SCORING_BLOCK = 1_000
LABEL_TOLERANCE = 0.006  # Limner rounds amounts to two decimals.

IS_ACTIVITY = "action NOT IN ('impression', 'return', 'adjustment')"
IS_PURCHASE = "action = 'purchase'"
SQL_LABELS = {
    "events": f"count_if({IS_ACTIVITY})",
    "events_30d": f"count_if({IS_ACTIVITY} AND age <= 30)",
    "views": "count_if(action = 'view')",
    "items": f"count(DISTINCT if({IS_ACTIVITY}, item, NULL))",
    "active_days": f"count(DISTINCT if({IS_ACTIVITY}, age, NULL))",
    "days_since_active": f"min(if({IS_ACTIVITY}, age, NULL))",
    "orders": f"count(DISTINCT if({IS_PURCHASE}, `order`, NULL))",
    "orders_90d": f"count(DISTINCT if({IS_PURCHASE} AND age <= 90, `order`, NULL))",
    "spend": f"sum(if({IS_PURCHASE} OR action = 'return', amount, 0))",
    "spend_30d": f"sum(if(({IS_PURCHASE} OR action = 'return') AND age <= 30, amount, 0))",
    "order_value": "spend / nullif(orders, 0)",
    "days_since_purchase": f"min(if({IS_PURCHASE}, age, NULL))",
}


class ParityCase(NamedTuple):
    """A log, its related sources by import kind, and the models to compare. The build fits the first model."""

    name: str
    log_path: Path
    related_sources: dict
    models: tuple


@contextmanager
def kill_one_executor():
    """Kill one of this script's executors during a task, in the block's third Spark job or a later one."""
    wrap_task = SparkEngine._wrap_for_executor
    script_pid = psutil.Process().pid
    job_numbers = itertools.count(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        marker_path = Path(temporary_directory, "killed")

        def create_marker_once():
            try:
                marker_path.touch(exist_ok=False)
            except FileExistsError:
                return False
            return True

        def wrap_task_with_kill(engine, function):
            def kill_executor_and_run(task):
                ancestors = psutil.Process().parents()
                jvm = next(process for process in ancestors if process.name() == "java")
                is_started_by_script = script_pid in [process.pid for process in ancestors]
                is_executor = "CoarseGrainedExecutorBackend" in " ".join(jvm.cmdline())
                if is_started_by_script and is_executor and create_marker_once():
                    jvm.kill()
                return function(task)

            return wrap_task(engine, kill_executor_and_run if next(job_numbers) >= FIRST_JOB_WITH_KILL else function)

        with patch.object(SparkEngine, "_wrap_for_executor", wrap_task_with_kill):
            yield
        assert marker_path.exists(), "No executor was killed, because the block ran too few jobs."


def list_parity_cases(directory, is_tiny):
    if is_tiny:
        log_path = write_synthetic_shop(directory / "shop.parquet", TINY_EVENT_COUNT)
        return [ParityCase("synthetic", log_path, {}, ("item-cf",))]
    return [
        ParityCase(
            "complete-journey",
            get_dataset_path("complete-journey/transactions.parquet"),
            {"items": get_dataset_path("complete-journey/products.parquet")},
            ("item-cf", "als"),  # It has no tags.
        ),
        ParityCase(
            "lastfm-2k", get_dataset_path("lastfm-2k/user_taggedartists.dat"), {}, ("item-cf", "tag-tfidf", "als")
        ),
    ]


def compute_parity_results(case, workspace_path, engine, kill_during=None):
    """Return the label table and each model's recommendations. `kill_during` is None, "ingest" or "build"."""
    workspace = limner.Workspace(workspace_path, engine=engine)
    with kill_one_executor() if kill_during == "ingest" else nullcontext():
        workspace.ingest_all(case.log_path, case.related_sources, timezone="UTC")
    built_model = case.models[0]
    with kill_one_executor() if kill_during == "build" else nullcontext():
        workspace.build(model=built_model)
    recommendations = {
        model: workspace.recommend(model=None if model == built_model else model) for model in case.models
    }
    return {"labels": workspace.labels(), **recommendations}


def check_parity(spark, directory, is_tiny):
    rows = []
    all_equal = True
    for case in list_parity_cases(directory, is_tiny):
        local_results = compute_parity_results(case, directory / f"{case.name}-local", "local")
        spark_results = compute_parity_results(case, directory / f"{case.name}-spark", spark)
        kill_during = "ingest" if is_tiny else "build"
        recovered_results = compute_parity_results(case, directory / f"{case.name}-killed", spark, kill_during)
        for name, table in local_results.items():
            comparisons = [table.equals(spark_results[name]), table.equals(recovered_results[name])]
            all_equal &= all(comparisons)
            rows.append([case.name, name, len(table), *comparisons])
    print_table(["data", "result", "rows", "equal on Spark", "with an executor killed"], rows)
    assert all_equal


def format_speed_row(dataset, job, usages):
    limner_seconds = usages["limner"].seconds
    spark_seconds = usages["spark"].seconds
    return [dataset, job, f"{limner_seconds:.1f}", f"{spark_seconds:.1f}", f"{spark_seconds / limner_seconds:.1f}×"]


def benchmark_fact_labels(spark, directory, event_count, run_count):
    """Time both from Parquet. Limner's build also resolves identities, computes all other labels and fits a model."""
    events = synthetic_shop(event_count).drop_columns("device_id")
    workspace = limner.Workspace(directory / "facts", engine=spark)
    workspace.ingest(events.filter(events["user_id"].is_valid()), timezone=TIMEZONE)
    workspace.build(model="popular")

    spark.conf.set("spark.sql.session.timeZone", TIMEZONE)
    spark.conf.set("spark.sql.shuffle.partitions", 8)
    import_directory = workspace.path / "imports" / workspace.imports()[0].directory_name
    spark.read.parquet(str(import_directory)).createOrReplaceTempView("log")
    as_of = workspace.manifest.as_of
    query = f"""
        SELECT user, {", ".join(f"{expression} AS {name}" for name, expression in SQL_LABELS.items())}
        FROM (SELECT *, datediff(DATE '{as_of:%Y-%m-%d}', time) AS age FROM log WHERE time < '{as_of.isoformat()}')
        GROUP BY user
    """

    def compute_labels_with_limner():
        workspace.build(model="popular")
        return workspace.labels(reveal=True, names=["user", *SQL_LABELS])

    jobs = {"limner": compute_labels_with_limner, "spark": lambda: spark.sql(query).toArrow()}
    usages, results = measure_interleaved(jobs, run_count)
    actual = results["limner"].sort_by("user")
    expected = results["spark"].sort_by("user")
    assert actual["user"].to_pylist() == expected["user"].to_pylist()
    for name in SQL_LABELS:
        np.testing.assert_allclose(
            actual[name].cast(pa.float64()), expected[name].cast(pa.float64()), atol=LABEL_TOLERANCE, err_msg=name
        )
    job = f"full build, against {len(SQL_LABELS)} labels in SQL"
    return format_speed_row(f"{event_count:,} synthetic events", job, usages)


def collect_factors(factor_frame, row_count):
    """Convert an MLlib factor data frame to a dense matrix, with zeros for ids that it lacks."""
    table = factor_frame.toArrow()
    factors = np.zeros((row_count, FACTOR_COUNT), np.float32)
    factors[np.asarray(table["id"])] = table["features"].to_pylist()
    return factors


def compute_mllib_recall(model, train, test):
    user_count, item_count = train.shape
    user_factors = collect_factors(model.userFactors, user_count)
    item_factors = collect_factors(model.itemFactors, item_count)
    hit_count = 0
    for start in range(0, user_count, USERS_PER_SCORING_BLOCK):
        block = slice(start, start + USERS_PER_SCORING_BLOCK)
        scores = np.where(train[block].toarray(), -np.inf, user_factors[block] @ item_factors.T)
        top_items = np.argpartition(-scores, TOP_N)[:, :TOP_N]
        hit_count += np.take_along_axis(test[block].toarray(), top_items, 1).sum()
    return hit_count / test.nnz


def benchmark_als(spark, directory, dataset, matrix, iteration_count, run_count):
    """Return one table row for the fitting time, and one for the recall."""
    from pyspark.ml.recommendation import ALS

    train, test = split_train_test(matrix)
    pairs = train.tocoo()
    frame = spark.createDataFrame(pa.table({"user": pairs.row, "item": pairs.col, "rating": pairs.data})).cache()
    spark.sparkContext.setCheckpointDir(str(directory / "checkpoints"))
    # MLlib multiplies the regularization by each row's number of interactions, so divide by the mean number.
    mllib_regularization = REGULARIZATION * sum(train.shape) / (2 * train.nnz)
    estimator = ALS(
        rank=FACTOR_COUNT,
        maxIter=iteration_count,
        regParam=mllib_regularization,
        implicitPrefs=True,
        alpha=CONFIDENCE - 1,
        seed=0,
    )
    estimator.setNumBlocks(2)

    def fit_with_limner():
        with open_engine(spark, directory / "scratch") as engine, use_engine(engine):
            return limner.models.ALS(FACTOR_COUNT, iteration_count, REGULARIZATION, CONFIDENCE - 1).fit(train)

    usages, models = measure_interleaved({"limner": fit_with_limner, "spark": lambda: estimator.fit(frame)}, run_count)
    recommendations = models["limner"].recommend(n=TOP_N)
    limner_recall = test[recommendations["user"].to_numpy(), recommendations["item"].to_numpy()].sum() / test.nnz
    mllib_recall = compute_mllib_recall(models["spark"], train, test)
    return [
        format_speed_row(dataset, "fit ALS", usages),
        [dataset, "recall@10", f"{limner_recall:.4f}", f"{mllib_recall:.4f}", ""],
    ]


def benchmark_speed(spark, directory, options):
    event_count = TINY_EVENT_COUNT if options.tiny else options.events
    rows = [benchmark_fact_labels(spark, directory, event_count, options.runs)]
    for dataset, log_path in DATASET_PATHS.items():
        matrix = read_interaction_matrix(log_path)
        if options.tiny:
            rows += benchmark_als(spark, directory, dataset, matrix[:100, :500], 1, options.runs)
            break
        rows += benchmark_als(spark, directory, dataset, matrix, ITERATION_COUNT, options.runs)
    print_table(["data", "job", "Limner", "Spark", "speedup"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["parity", "speed"])
    parser.add_argument("--master", default="local-cluster[2,1,1024]")
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--tiny", action="store_true", help="run a quick smoke test on small inputs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, open_engine("spark", None, options.master) as engine:
        if options.job == "parity":
            check_parity(engine.session, Path(temporary_directory), options.tiny)
        else:
            benchmark_speed(engine.session, Path(temporary_directory), options)


if __name__ == "__main__":
    main()
