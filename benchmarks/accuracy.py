"""Evaluate `auto` on the test set of each public dataset, and compare it with the best known result."""

import argparse
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

import limner
from benchmarks.common import get_dataset_path, print_table
from benchmarks.reference_split import write_reference_split
from limner.evaluation.splitters import split_kfold

MODEL_NAMES = ["popular", "auto"]
HEADER = ["dataset", "metric", "popular", "best known", "auto", "fit s", "recommend s"]


class AccuracyBenchmark(NamedTuple):
    """`evaluate` takes a scratch directory and returns the table of `limner.evaluate` for `MODEL_NAMES`."""

    evaluate: Callable[[Path], pa.Table]
    metric: str
    best_known_result: str


def evaluate_gowalla(scratch_directory):
    train_path = get_dataset_path("gowalla/train.tsv.gz")
    test_path = get_dataset_path("gowalla/test.tsv.gz")
    return limner.evaluate(train_path, MODEL_NAMES, test=test_path, n=20, params={"effort": "high"})


def evaluate_movielens(scratch_directory):
    events = limner.read_events(get_dataset_path("ml-1m/ratings.tsv.gz"), feedback="any")
    is_test = split_kfold(events, 8, seed=0).fold_indices == 0
    train = events.table.filter(~is_test)
    return limner.evaluate(train, MODEL_NAMES, test=events.table.filter(is_test), feedback="any")


def evaluate_tag_log(log_path, scratch_directory):
    train_path, test_path = write_reference_split(get_dataset_path(log_path), scratch_directory)
    return limner.evaluate(train_path, MODEL_NAMES, test=test_path)


def evaluate_complete_journey(scratch_directory):
    workspace = limner.Workspace(scratch_directory / "shop")
    log_path = get_dataset_path("complete-journey/transactions.parquet")
    side_files = {"items": get_dataset_path("complete-journey/products.parquet")}
    workspace.ingest_all(log_path, side_files, exclude_items="product_type=GASOLINE-REG UNLEADED", timezone="UTC")
    workspace.build(model="popular")
    return limner.evaluate(workspace.events(), MODEL_NAMES, cutoff="2017-12-04", horizon=28)


def evaluate_online_retail(scratch_directory):
    log_path = get_dataset_path("online-retail/online_retail.csv.gz")
    read_options = {"exclude_items": r"^(?!\d{5})", "timezone": "UTC"}
    return limner.evaluate(log_path, MODEL_NAMES, cutoff="2011-11-11", horizon=28, **read_options)


BENCHMARKS = {
    "gowalla": AccuracyBenchmark(evaluate_gowalla, "mean_recall", ".1941, ChebyCF"),
    "ml-1m": AccuracyBenchmark(evaluate_movielens, "precision", ".290, EASE"),
    "lastfm-2k": AccuracyBenchmark(
        partial(evaluate_tag_log, "lastfm-2k/user_taggedartists.dat"), "precision", ".088, a hybrid"
    ),
    "delicious-2k-part": AccuracyBenchmark(
        partial(evaluate_tag_log, "delicious-2k-part/user_taggedbookmarks.dat"), "precision", ".067, user-CF"
    ),
    "complete-journey": AccuracyBenchmark(evaluate_complete_journey, "precision", ".354, purchase history"),
    "online-retail": AccuracyBenchmark(evaluate_online_retail, "precision", ".295, purchase history"),
}


def compute_table_row(dataset):
    benchmark = BENCHMARKS[dataset]
    with tempfile.TemporaryDirectory() as scratch_directory:
        popular_result, auto_result = benchmark.evaluate(Path(scratch_directory)).to_pylist()
    return [
        dataset,
        f"{benchmark.metric}@{auto_result['n']}",
        f"{popular_result[benchmark.metric]:.4f}",
        benchmark.best_known_result,
        f"{auto_result[benchmark.metric]:.4f}",
        f"{auto_result['fit_seconds']:.0f}",
        f"{auto_result['recommend_seconds']:.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    print_table(HEADER, [compute_table_row(dataset) for dataset in parser.parse_args().datasets])


if __name__ == "__main__":
    main()
