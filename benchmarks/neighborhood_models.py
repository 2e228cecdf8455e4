"""Compares item-cf, user-cf and rp3beta with implicit, similaripy, sparse_dot_topn and rusket.

Each library keeps 100 neighbors and recommends 10 unseen items to every user, through its public API. Scaling or
transposing the input for a peer is not timed. Limner's time includes building its table of ids.

The `run_*` generators are the adapters that `measure_fit_and_recommend` describes. Each imports its library itself, so
that a measured process loads only that one.
"""

from functools import partial

import numpy as np
from scipy import sparse

from benchmarks.matrices import MATRIX_FACTORIES, compute_strengths, generate_warmup_matrix
from benchmarks.measurement import THREAD_COUNT, BenchmarkResult, measure_fit_and_recommend, run_in_subprocess

NEIGHBOR_COUNT = 100
TOP_N = 10
RP3BETA_ALPHA = 0.8
RP3BETA_BETA = 0.4

_PEER_NEIGHBOR_COUNT = NEIGHBOR_COUNT + 1  # The peers count a row as its own neighbor.
_EXCLUSION_PENALTY = -1e9


def run_limner(model_name, matrix):
    import limner

    params = {"k": NEIGHBOR_COUNT}
    if model_name == "rp3beta":
        params |= {"alpha": RP3BETA_ALPHA, "beta": RP3BETA_BETA}
    model = yield lambda: limner.models.create_model(model_name, weighted=matrix.data.max() > 1, **params).fit(matrix)
    table = yield partial(model.recommend, n=TOP_N)
    yield table["user"].to_numpy(), table["item"].to_numpy()


def scale_for_peer(model_name, matrix):
    """Return a matrix Y and row scales s such that diag(s) @ Y.T @ Y holds the model's similarities."""
    if model_name == "rp3beta":
        user_degrees = np.ravel(matrix.sum(axis=1))
        item_degrees = np.ravel(matrix.sum(axis=0))
        scaled = sparse.diags(user_degrees ** (-RP3BETA_ALPHA / 2)) @ matrix @ sparse.diags(item_degrees**-RP3BETA_BETA)
        return sparse.csr_matrix(scaled, dtype=np.float32), item_degrees ** (RP3BETA_BETA - RP3BETA_ALPHA)
    if model_name == "user-cf":
        matrix = matrix.T
    norms = np.ravel(matrix.power(2).sum(axis=0)) ** 0.5
    return sparse.csr_matrix(matrix @ sparse.diags(1 / norms), dtype=np.float32), np.ones_like(norms)


def get_score_operands(model_name, matrix, neighbors):
    """Return the left and the right matrix whose product is the model's scores."""
    return (neighbors, matrix) if model_name == "user-cf" else (matrix, neighbors)


def create_similaripy_recommend_job(left, right, seen_items):
    """Return a job that computes the top unseen entries in each row of `left @ right`."""
    import similaripy

    options = {"verbose": False, "num_threads": THREAD_COUNT, "format_output": "csr"}
    return partial(similaripy.dot_product, left, right, k=TOP_N, filter_cols=seen_items, **options)


def create_sparse_dot_topn_recommend_job(left, right, seen_items):
    """Return a job that computes the top unseen entries in each row of `left @ right`.

    The library cannot exclude items, so a large negative term pushes the seen items below its threshold.
    """
    from sparse_dot_topn import sp_matmul_topn

    if left is seen_items:
        right = right + _EXCLUSION_PENALTY * sparse.identity(right.shape[0], np.float32)
    else:
        left = sparse.hstack([left, sparse.identity(left.shape[0], np.float32)])
        right = sparse.vstack([right, _EXCLUSION_PENALTY * seen_items.sign()])
    return partial(sp_matmul_topn, left.tocsr(), right.tocsr(), TOP_N, threshold=0.0, sort=True, n_threads=THREAD_COUNT)


def run_similaripy(model_name, matrix):
    import similaripy

    vectors = matrix if model_name == "user-cf" else matrix.T.tocsr()
    compute_similarities = similaripy.cosine
    if model_name == "rp3beta":
        compute_similarities = partial(similaripy.rp3beta, alpha=RP3BETA_ALPHA, beta=RP3BETA_BETA)
    options = {"verbose": False, "num_threads": THREAD_COUNT, "format_output": "csr"}
    neighbors = yield partial(compute_similarities, vectors, k=_PEER_NEIGHBOR_COUNT, **options)
    scores = yield create_similaripy_recommend_job(*get_score_operands(model_name, matrix, neighbors), matrix)
    yield scores.nonzero()


def run_sparse_dot_topn(model_name, matrix):
    from sparse_dot_topn import sp_matmul_topn

    right, row_scales = scale_for_peer(model_name, matrix)
    left = sparse.csr_matrix(sparse.diags(row_scales) @ right.T, dtype=np.float32)
    neighbors = yield partial(sp_matmul_topn, left, right, _PEER_NEIGHBOR_COUNT, n_threads=THREAD_COUNT)
    del left, right
    scores = yield create_sparse_dot_topn_recommend_job(*get_score_operands(model_name, matrix, neighbors), matrix)
    yield scores.nonzero()


def run_implicit(model_name, matrix):
    """For user-cf, implicit can only find the neighbors, so its recommendations are None."""
    from implicit.nearest_neighbours import ItemItemRecommender

    scaled_matrix, row_scales = scale_for_peer(model_name, matrix)
    scaled_matrix = scaled_matrix.astype(float)
    model = ItemItemRecommender(K=_PEER_NEIGHBOR_COUNT, num_threads=THREAD_COUNT)
    yield partial(model.fit, scaled_matrix, show_progress=False)
    if model_name == "user-cf":
        yield lambda: None
        yield None
        return
    user_indices = np.arange(matrix.shape[0])
    histories = sparse.csr_matrix(matrix @ sparse.diags(row_scales)) if model_name == "rp3beta" else matrix
    item_indices, _ = yield partial(model.recommend, user_indices, histories, N=TOP_N)
    yield user_indices.repeat(TOP_N), item_indices.ravel()


def run_rusket(model_name, matrix):
    """rusket weights a user's items by the scaled input, so it does the same work but recommends other items."""
    import rusket

    scaled_matrix, _ = scale_for_peer(model_name, matrix)
    model_class = rusket.ItemKNN
    if model_name == "user-cf":
        model_class = rusket.UserKNN
        scaled_matrix = scaled_matrix.T.tocsr()
    model = yield lambda: model_class(method="count", k=_PEER_NEIGHBOR_COUNT).fit(scaled_matrix)
    items_by_user = yield lambda: [model.recommend_items(user, TOP_N)[0] for user in range(matrix.shape[0])]
    item_counts = [len(items) for items in items_by_user]
    yield np.arange(len(items_by_user)).repeat(item_counts), np.concatenate(items_by_user)


def run_peer_on_strengths(adapter, model_name, matrix):
    return adapter(model_name, compute_strengths(matrix))


def format_overlap(limner_recommendations, peer_recommendations):
    """Format the fraction of Limner's (user, item) pairs that the peer also recommends. Ties explain the rest."""

    def encode_pairs(user_indices, item_indices):
        return user_indices.astype(np.int64) << 32 | item_indices.astype(np.int64)

    overlap = np.isin(encode_pairs(*limner_recommendations), encode_pairs(*peer_recommendations)).mean()
    return f"{overlap:.1%} overlap"


def compare_fit_and_recommend(
    model_name, dataset, adapters, warmup_data, data, runs, target_speedups=(3, 5), compare=format_overlap
):
    """Measure each adapter in its own process, and yield the result for fitting, then the one for recommending.

    Args:
        model_name: The prefix of the job names.
        dataset: The name of `data`.
        adapters: The adapters by library name, starting with "limner".
        warmup_data: A small input that loads the code.
        data: The measured input.
        runs: The number of repetitions after the first run.
        target_speedups: The targets for fitting and for recommending.
        compare: Takes the recommendations of Limner and of the fastest peer, and returns a note.
    """
    fit_target, recommend_target = target_speedups
    measurements = {
        name: run_in_subprocess(partial(measure_fit_and_recommend, adapter, warmup_data, data, runs))
        for name, adapter in adapters.items()
    }
    fit_usages = {name: measurement.fit_usage for name, measurement in measurements.items()}
    yield BenchmarkResult.from_usages(f"{model_name}: fit", dataset, "Python", fit_usages, fit_target)

    recommend_usages = {
        name: measurement.recommend_usage
        for name, measurement in measurements.items()
        if measurement.recommendations is not None
    }
    job = f"{model_name}: top 10 for all"
    result = BenchmarkResult.from_usages(job, dataset, "Python", recommend_usages, recommend_target)
    note = compare(measurements["limner"].recommendations, measurements[result.baseline_name].recommendations)
    yield result._replace(note=note)


def run_benchmarks(options):
    peer_adapters = {
        "implicit": run_implicit,
        "similaripy": run_similaripy,
        "sparse_dot_topn": run_sparse_dot_topn,
        "rusket": run_rusket,
    }
    for dataset in options.shapes:
        matrix = MATRIX_FACTORIES[dataset]()
        for model_name in ("item-cf", "user-cf", "rp3beta"):
            adapters = {"limner": partial(run_limner, model_name)}
            for name, adapter in peer_adapters.items():
                adapters[name] = partial(run_peer_on_strengths, adapter, model_name)
            warmup_matrix = generate_warmup_matrix()
            yield from compare_fit_and_recommend(model_name, dataset, adapters, warmup_matrix, matrix, options.runs)
