"""The RecTools side of `benchmarks.rectools`. It needs an older NumPy, so it runs in a separate Python environment."""

import pickle
import sys
from functools import partial
from pathlib import Path

import pandas as pd
from implicit.nearest_neighbours import CosineRecommender
from rectools import metrics
from rectools.dataset import Dataset
from rectools.model_selection import RandomSplitter, cross_validate
from rectools.models import EASEModel, ImplicitItemKNNWrapperModel
from scipy import sparse

from benchmarks.measurement import THREAD_COUNT, measure_fit_and_recommend

_TOP_N = 10
_NEIGHBOR_COUNT = 21  # Limner's default of 20, plus the item itself.
_COMMON_METRICS = (
    metrics.Precision,
    metrics.Recall,
    metrics.NDCG,
    metrics.MAP,
    metrics.HitRate,
    metrics.AvgRecPopularity,
)


def build_dataset(user_ids, item_ids):
    return Dataset.construct(pd.DataFrame({"user_id": user_ids, "item_id": item_ids, "weight": 1, "datetime": 0}))


def run_ease(regularization, matrix):
    dataset = build_dataset(*matrix.nonzero())
    model = yield lambda: EASEModel(regularization, recommend_n_threads=THREAD_COUNT).fit(dataset)
    frame = yield partial(model.recommend, dataset.user_id_map.external_ids, dataset, _TOP_N, filter_viewed=True)
    # Lists, because pickled arrays may not load in another version of NumPy.
    yield frame["user_id"].tolist(), frame["item_id"].tolist()


def measure_ease(input_directory, regularization, runs):
    """Write the pickled measurement to standard output. The arguments are command-line text."""
    warmup_matrix = sparse.load_npz(Path(input_directory, "warmup.npz"))
    matrix = sparse.load_npz(Path(input_directory, "matrix.npz"))
    measurement = measure_fit_and_recommend(partial(run_ease, float(regularization)), warmup_matrix, matrix, int(runs))
    sys.stdout.buffer.write(pickle.dumps(measurement))


def evaluate_item_cf(log_path):
    """Print the metrics that both libraries have, over 8 folds."""
    pairs = pd.read_csv(log_path, sep="\t")
    results = cross_validate(
        build_dataset(pairs.iloc[:, 0], pairs.iloc[:, 1]),
        RandomSplitter(test_fold_frac=0.124, n_splits=8, random_state=0),
        {metric_class.__name__: metric_class(k=_TOP_N) for metric_class in _COMMON_METRICS},
        {"item-cf": ImplicitItemKNNWrapperModel(CosineRecommender(K=_NEIGHBOR_COUNT, num_threads=THREAD_COUNT))},
        k=_TOP_N,
        filter_viewed=True,
    )
    print(pd.DataFrame(results["metrics"]).mean(numeric_only=True))


def main():
    commands = {"ease": measure_ease, "evaluate": evaluate_item_cf}
    command_name, *arguments = sys.argv[1:]
    commands[command_name](*arguments)


if __name__ == "__main__":
    main()
