"""The accuracy of topics and text neighbors on amazon-beauty, and the cost of the text stage on synthetic titles.

Usage: python -m benchmarks.item_text [accuracy] [scale]
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import adjusted_mutual_info_score

import limner
from benchmarks.common import get_dataset_path, print_table
from benchmarks.measurement import ResourceMeter, run_in_subprocess
from limner.pipeline.stages import registry

_COLD_FRACTION = 0.1
_LIST_LENGTH = 10
_NEIGHBOR_COUNT = 500
_CATEGORY_DEPTH = 3
_TITLE_COUNTS = (1_000, 50_000, 500_000)  # The first only loads the code.
_PRODUCT_TYPE_COUNT = 400
_WORDS_PER_TYPE = 20
_EVENTS_PER_TITLE = 2
_EVENTS_PER_USER = 5


def build_workspace(directory, items, events):
    workspace = limner.Workspace(directory)
    workspace.ingest(items, "items")
    workspace.ingest(events)
    workspace.build(model="popular")
    return workspace


def compute_cold_recall(user_items, is_cold, similarities):
    """Rank the cold items for each user by their summed similarity to the user's warm items; return the mean recall."""
    histories = user_items[:, ~is_cold]
    targets = user_items[:, is_cold]
    is_evaluated = (histories.sum(axis=1) > 0) & (targets.sum(axis=1) > 0)
    scores = (histories[is_evaluated] @ similarities).toarray()
    is_target = targets[is_evaluated].toarray() > 0
    top_items = np.argsort(-scores, axis=1, kind="stable")[:, :_LIST_LENGTH]
    return (np.take_along_axis(is_target, top_items, axis=1).sum(axis=1) / is_target.sum(axis=1)).mean()


def measure_accuracy(text_columns):
    """Return the topic count, the adjusted mutual information, and the cold recall of Limner and of TF-IDF."""
    items = pd.read_csv(get_dataset_path("amazon-beauty/items.tsv.gz"), sep="\t", dtype=str)
    events = pd.read_csv(get_dataset_path("amazon-beauty/events.tsv.gz"), sep="\t", dtype=str)
    events = events[["user", "item", "time"]]
    categories = items["categories"].str.split("|").str[:_CATEGORY_DEPTH].str.join("|")
    # The original ids follow the order of first appearance, so even breaking ties by them would leak.
    shuffled_ids = dict(zip(items["item"], np.random.default_rng(1).permutation(items["item"]), strict=True))
    items = items[text_columns].assign(item=items["item"].map(shuffled_ids))
    events["item"] = events["item"].map(shuffled_ids)
    is_cold = np.random.default_rng(0).random(len(items)) < _COLD_FRACTION
    warm_ids = pd.Index(items["item"][~is_cold])
    cold_ids = pd.Index(items["item"][is_cold])

    with tempfile.TemporaryDirectory() as directory:
        topics = build_workspace(Path(directory, "all"), items, events).items().to_pandas().set_index("item")["topic"]
        workspace = build_workspace(Path(directory, "warm"), items, events[events["item"].isin(warm_ids)])
        neighbors = workspace.similar_items(cold_ids, _NEIGHBOR_COUNT).to_pandas()
    neighbors = neighbors[neighbors["similar"].isin(warm_ids)]
    positions = (warm_ids.get_indexer(neighbors["similar"]), cold_ids.get_indexer(neighbors["item"]))
    similarities = sparse.csr_array((neighbors["score"], positions), shape=(len(warm_ids), len(cold_ids)))

    positions = (pd.factorize(events["user"])[0], pd.Index(items["item"]).get_indexer(events["item"]))
    user_items = sparse.csr_array((np.ones(len(events)), positions))
    title_vectors = TfidfVectorizer().fit_transform(items["title"].fillna(""))
    return (
        topics.nunique(),
        f"{adjusted_mutual_info_score(categories, topics[items['item']].fillna('')):.3f}",
        f"{compute_cold_recall(user_items, is_cold, similarities):.3f}",
        f"{compute_cold_recall(user_items, is_cold, title_vectors[~is_cold] @ title_vectors[is_cold].T):.3f}",
    )


def generate_shop(title_count):
    """Return synthetic items and purchases. A title has about 12 words, and one in ten is Chinese."""
    rng = np.random.default_rng(0)
    item_types = np.arange(title_count) % _PRODUCT_TYPE_COUNT
    vocabulary_size = _PRODUCT_TYPE_COUNT * _WORDS_PER_TYPE + title_count // 4
    word_indices = np.column_stack(
        [
            rng.integers(vocabulary_size, size=(title_count, 2)),
            rng.zipf(1.3, (title_count, 4)) % vocabulary_size,
            item_types[:, None] * _WORDS_PER_TYPE + rng.zipf(1.5, (title_count, 4)) % _WORDS_PER_TYPE,
        ]
    )
    english_words = rng.integers(ord("a"), ord("z") + 1, (vocabulary_size, 7), np.uint32).view("U7").ravel()
    chinese_words = rng.integers(ord("一"), ord("一") + 3000, (vocabulary_size, 2), np.uint32).view("U2").ravel()
    is_chinese = rng.random(title_count) < 0.1
    titles = [
        "".join(chinese_words[words]) + f"{index % 900}克 包邮"
        if is_chinese[index]
        else " ".join(english_words[words]) + f", {index % 900} ml (X{index})"
        for index, words in enumerate(word_indices)
    ]
    users = np.arange(_EVENTS_PER_TITLE * title_count) // _EVENTS_PER_USER
    bought_items = (rng.integers(title_count, size=len(users)) // _PRODUCT_TYPE_COUNT * _PRODUCT_TYPE_COUNT) + users % (
        _PRODUCT_TYPE_COUNT
    )
    events = pa.table({"user": users, "item": bought_items % title_count, "action": pa.repeat("purchase", len(users))})
    return pa.table({"item": np.arange(title_count), "title": titles}), events


class _StageFinishedError(Exception):
    """Ends a build after the text stage. Its argument is the stage's usage."""


def measure_text_stage(title_count):
    """Return the wall-clock seconds, the CPU seconds and the added peak megabytes of the text stage of a build."""
    write_item_terms = registry.write_item_terms

    def measure_stage(*arguments):
        meter = ResourceMeter()
        start_cpu_seconds = time.process_time()
        usage, _ = meter.measure_job(partial(write_item_terms, *arguments))
        raise _StageFinishedError((usage.seconds, time.process_time() - start_cpu_seconds, usage.megabytes))

    registry.write_item_terms = measure_stage
    try:
        with tempfile.TemporaryDirectory() as directory:
            build_workspace(directory, *generate_shop(title_count))
    except _StageFinishedError as finished:
        return finished.args[0]
    finally:
        registry.write_item_terms = write_item_terms


def measure_scale():
    rows = []
    for title_count in _TITLE_COUNTS:
        seconds, cpu_seconds, megabytes = measure_text_stage(title_count)
        rows.append((f"{title_count:,}", f"{seconds:.1f}", f"{cpu_seconds:.1f}", f"{megabytes:,.0f}"))
    return rows[1:]


def main():
    sections = sys.argv[1:] or ["accuracy", "scale"]
    if "scale" in sections:
        print_table(("synthetic titles", "seconds", "CPU seconds", "peak MB"), run_in_subprocess(measure_scale))
    if "accuracy" in sections:
        column_sets = (["title", "brand", "description"], ["title"])
        header = ("text", "topics", "adjusted mutual information", "cold recall@10", "TF-IDF of titles")
        print_table(header, [(", ".join(columns), *measure_accuracy(columns)) for columns in column_sets])


if __name__ == "__main__":
    main()
