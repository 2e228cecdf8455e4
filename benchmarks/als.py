"""Compares ALS with implicit and rusket, using 64 factors, 15 iterations and the same loss.

Positive feedback has confidence 5, and the regularization is 10. Recall@10 is measured on a held-out eighth of the
pairs. The `run_*` generators are the adapters that `measure_fit_and_recommend` describes.
"""

from functools import partial

import numpy as np
from scipy import sparse

from benchmarks.matrices import MATRIX_FACTORIES, compute_strengths, generate_warmup_matrix
from benchmarks.measurement import THREAD_COUNT
from benchmarks.neighborhood_models import TOP_N, compare_fit_and_recommend

FACTOR_COUNT = 64
ITERATION_COUNT = 15
CONFIDENCE = 5.0
REGULARIZATION = 10.0
COMMON_PARAMS = {"factors": FACTOR_COUNT, "iterations": ITERATION_COUNT, "regularization": REGULARIZATION}

_TEST_FRACTION = 1 / 8
_TARGET_SPEEDUPS = 3, 2.5


def split_train_test(matrix):
    """Split the entries of `matrix` at random into a training matrix and a test matrix."""
    entries = matrix.tocoo()
    is_test = np.random.default_rng(0).random(entries.nnz) < _TEST_FRACTION

    def select_entries(mask):
        return sparse.csr_matrix((entries.data[mask], (entries.row[mask], entries.col[mask])), matrix.shape)

    return select_entries(~is_test), select_entries(is_test)


def run_limner(train):
    import limner

    def fit():
        return limner.models.ALS(**COMMON_PARAMS, alpha=CONFIDENCE - 1, weighted=train.data.max() > 1).fit(train)

    model = yield fit
    table = yield partial(model.recommend, n=TOP_N)
    yield table["user"].to_numpy(), table["item"].to_numpy()


def run_implicit(train):
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    confidences = compute_strengths(train) * (CONFIDENCE - 1) + train.sign()
    user_indices = np.arange(train.shape[0])

    def fit():
        with threadpool_limits(1, "blas"):  # As implicit's documentation recommends.
            model = AlternatingLeastSquares(**COMMON_PARAMS, num_threads=THREAD_COUNT, random_state=0)
            model.fit(confidences, show_progress=False)
        return model

    model = yield fit
    item_indices, _ = yield partial(model.recommend, user_indices, train, N=TOP_N)
    yield user_indices.repeat(TOP_N), item_indices.ravel()


def run_rusket(train):
    import rusket

    strengths = compute_strengths(train)
    model = yield lambda: rusket.ALS(**COMMON_PARAMS, alpha=CONFIDENCE - 1).fit(strengths)
    frame = yield partial(model.batch_recommend, TOP_N, format="pandas")
    yield frame.iloc[:, 0].to_numpy(), frame.iloc[:, 1].to_numpy()


def compute_recall(test, user_indices, item_indices):
    return test.sign()[np.array(user_indices), np.array(item_indices)].sum() / test.nnz


def format_recalls(test, limner_recommendations, peer_recommendations):
    limner_recall = compute_recall(test, *limner_recommendations)
    peer_recall = compute_recall(test, *peer_recommendations)
    return f"recall@10 {limner_recall:.4f} and {peer_recall:.4f}"


def run_benchmarks(options):
    adapters = {"limner": run_limner, "implicit": run_implicit, "rusket": run_rusket}
    for dataset in options.shapes:
        train, test = split_train_test(MATRIX_FACTORIES[dataset]())
        yield from compare_fit_and_recommend(
            "als",
            dataset,
            adapters,
            generate_warmup_matrix(),
            train,
            options.runs,
            _TARGET_SPEEDUPS,
            partial(format_recalls, test),
        )
