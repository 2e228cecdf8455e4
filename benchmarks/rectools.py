"""Compares EASE, and the whole command `limner evaluate`, with RecTools. Building its Dataset is not timed for EASE."""

import pickle
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import sparse

from benchmarks.common import get_dataset_path
from benchmarks.matrices import DATASET_PATHS, MATRIX_FACTORIES, generate_warmup_matrix
from benchmarks.measurement import BenchmarkResult, measure_command, measure_fit_and_recommend, run_in_subprocess
from benchmarks.neighborhood_models import TOP_N, format_overlap

_REGULARIZATION = 500
_SMALL_CATALOG_DATASETS = ("ml-1m", "tall", "dense")  # On these, both libraries invert the whole Gram matrix.
_PEER_MODULE = "benchmarks.rectools_peer"
_EASE_TARGET_SPEEDUP = 2
_EVALUATE_TARGET_SPEEDUP = 5


def run_limner(matrix):
    import limner

    model = yield lambda: limner.models.EASE(_REGULARIZATION).fit(matrix)
    table = yield partial(model.recommend, n=TOP_N)
    yield table["user"].to_numpy(), table["item"].to_numpy()


def measure_rectools_ease(python_path, matrix, runs):
    """Return the `RecommenderMeasurement` of RecTools, from its separate Python environment."""
    with TemporaryDirectory() as input_directory:
        sparse.save_npz(Path(input_directory, "warmup.npz"), generate_warmup_matrix())
        sparse.save_npz(Path(input_directory, "matrix.npz"), matrix)
        command = [python_path, "-m", _PEER_MODULE, "ease", input_directory, str(_REGULARIZATION), str(runs)]
        return pickle.loads(subprocess.check_output(command))


def compare_ease(dataset, options):
    matrix = MATRIX_FACTORIES[dataset]()
    measurement = run_in_subprocess(
        partial(measure_fit_and_recommend, run_limner, generate_warmup_matrix(), matrix, options.runs)
    )
    peer_measurement = measure_rectools_ease(options.rectools, matrix, options.runs)
    fit_usages = {"limner": measurement.fit_usage, "RecTools": peer_measurement.fit_usage}
    yield BenchmarkResult.from_usages("ease: fit", dataset, "Python", fit_usages, _EASE_TARGET_SPEEDUP)

    usages = {"limner": measurement.recommend_usage, "RecTools": peer_measurement.recommend_usage}
    note = format_overlap(measurement.recommendations, np.array(peer_measurement.recommendations))
    yield BenchmarkResult.from_usages("ease: top 10 for all", dataset, "Python", usages, _EASE_TARGET_SPEEDUP, note)


def compare_evaluate_command(options):
    log_path = get_dataset_path(DATASET_PATHS["ml-1m"])
    limner_arguments = ["evaluate", log_path, "--model", "item-cf", "--feedback", "any"]
    usages = {
        "limner": measure_command("-m", "limner", *limner_arguments, runs=options.runs),
        "RecTools": measure_command("-m", _PEER_MODULE, "evaluate", log_path, python=options.rectools, runs=2),
    }
    job = "evaluate item-cf, 8 folds"
    return BenchmarkResult.from_usages(job, "ml-1m", "command", usages, _EVALUATE_TARGET_SPEEDUP)


def run_benchmarks(options):
    for dataset in options.shapes:
        if dataset in _SMALL_CATALOG_DATASETS:
            yield from compare_ease(dataset, options)
    yield compare_evaluate_command(options)
