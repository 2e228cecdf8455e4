"""Times models end to end, from a data frame of text ids to recommended text ids.

It covers tag-tfidf, and item-cf on long Chinese ids. No peer library has tag models or accepts text ids, so the
baseline encodes the ids with pandas and counts with SciPy, and that work is included in its time.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.common import get_dataset_path
from benchmarks.matrices import generate_interaction_matrix
from benchmarks.measurement import THREAD_COUNT
from benchmarks.neighborhood_models import (
    NEIGHBOR_COUNT,
    TOP_N,
    compare_fit_and_recommend,
    create_similaripy_recommend_job,
    create_sparse_dot_topn_recommend_job,
    scale_for_peer,
)

TAGGING_FILES = {"lastfm-2k": "user_taggedartists.dat", "delicious-2k-part": "user_taggedbookmarks.dat"}
CHINESE_IDS_DATASET = "long Chinese ids"
SYNTHETIC_TAG_COUNT = 5_000
WARMUP_ROW_COUNT = 3_000


def run_limner(model_name, params, frame):
    """Yield Limner's fit job, its recommend job and its result, as `measure_fit_and_recommend` expects."""
    import limner

    model = yield lambda: limner.models.create_model(model_name, **params).fit(frame)
    recommendations = yield partial(model.recommend, n=TOP_N)
    yield recommendations.select(["user", "item"]).to_pandas()


def run_peer(build_factors, create_recommend_job, frame):
    """Yield the same three steps as `run_limner` for a peer library that multiplies two sparse matrices."""

    def fit():
        code_arrays, id_arrays = zip(*(pd.factorize(frame[name]) for name in frame), strict=True)
        return build_factors(*code_arrays), id_arrays

    def recommend_items():
        user_codes, item_codes = compute_top_scores().nonzero()
        return pd.DataFrame({"user": user_ids.take(user_codes), "item": item_ids.take(item_codes)})

    factors, (user_ids, item_ids, *_) = yield fit
    compute_top_scores = create_recommend_job(*factors)
    recommendations = yield recommend_items
    yield recommendations


def count_pairs(row_codes, column_codes):
    return sparse.csr_matrix((np.ones(len(row_codes), np.float32), (row_codes, column_codes)))


def build_tag_tfidf_factors(user_codes, item_codes, tag_codes):
    """Return the two matrices whose product is the tag-tfidf score, and the matrix of seen items."""
    user_tags = count_pairs(user_codes, tag_codes)
    user_tags.data /= np.log1p(np.bincount(user_tags.indices))[user_tags.indices]
    return user_tags, count_pairs(tag_codes, item_codes), count_pairs(user_codes, item_codes)


def build_item_cf_factors(user_codes, item_codes):
    """Return the two matrices whose product is the item-cf score, and the matrix of seen items."""
    from sparse_dot_topn import sp_matmul_topn

    user_items = count_pairs(user_codes, item_codes)
    normalized, _ = scale_for_peer("item-cf", user_items)
    similarities = sp_matmul_topn(normalized.T.tocsr(), normalized, NEIGHBOR_COUNT + 1, n_threads=THREAD_COUNT)
    return user_items, similarities, user_items


def generate_chinese_id_frame(user_count, item_count, event_count):
    """Return shuffled synthetic events whose ids have about 60 bytes and differ only in their suffix."""
    user_codes, item_codes = generate_interaction_matrix(user_count, item_count, event_count).nonzero()
    row_order = np.random.default_rng(0).permutation(len(user_codes))
    user_ids = pd.Index([f"华东大区·上海市浦东新区会员中心·用户{index:08}" for index in range(user_count)])
    item_ids = pd.Index([f"天猫旗舰店·秋冬新款加厚保暖羽绒服·商品{index:08}" for index in range(item_count)])
    return pd.DataFrame({"user": user_ids.take(user_codes[row_order]), "item": item_ids.take(item_codes[row_order])})


def generate_tagging_frame():
    frame = generate_chinese_id_frame(50_000, 50_000, 2_000_000)
    item_codes, _ = pd.factorize(frame["item"])
    tag_codes = (item_codes + np.random.default_rng(0).geometric(0.3, len(frame))) % SYNTHETIC_TAG_COUNT
    tag_ids = pd.Index([f"标签{index}" for index in range(SYNTHETIC_TAG_COUNT)])
    return frame.assign(tag=tag_ids.take(tag_codes))


def read_tagging_frame(dataset):
    frame = pd.read_csv(get_dataset_path(f"{dataset}/{TAGGING_FILES[dataset]}"), sep="\t", usecols=range(3), dtype=str)
    return frame.set_axis(["user", "item", "tag"], axis=1)


def format_overlap(limner_recommendations, peer_recommendations):
    overlap = len(limner_recommendations.merge(peer_recommendations)) / len(limner_recommendations)
    return f"{overlap:.1%} item overlap"


def benchmark_model(model_name, params, build_factors, dataset, frame, run_count):
    """Return the results for fitting and for recommending."""
    implementations = {
        "limner": partial(run_limner, model_name, params),
        "pandas, sparse_dot_topn": partial(run_peer, build_factors, create_sparse_dot_topn_recommend_job),
        "pandas, similaripy": partial(run_peer, build_factors, create_similaripy_recommend_job),
    }
    fit_result, recommend_result = compare_fit_and_recommend(
        model_name, dataset, implementations, frame[:WARMUP_ROW_COUNT], frame, run_count, compare=format_overlap
    )
    # Both peers share one fit, so its baseline is named after the libraries that the fit uses.
    fit_baseline = "pandas, SciPy" if "tag" in frame else "pandas, sparse_dot_topn"
    return fit_result._replace(baseline_name=fit_baseline), recommend_result


def run_benchmarks(options):
    for dataset in (*TAGGING_FILES, CHINESE_IDS_DATASET):
        frame = read_tagging_frame(dataset) if dataset in TAGGING_FILES else generate_tagging_frame()
        yield from benchmark_model("tag-tfidf", {}, build_tag_tfidf_factors, dataset, frame, options.runs)
    frame = generate_chinese_id_frame(20_000, 10_000, 1_000_000)
    params = {"k": NEIGHBOR_COUNT}
    yield from benchmark_model("item-cf", params, build_item_cf_factors, CHINESE_IDS_DATASET, frame, options.runs)
