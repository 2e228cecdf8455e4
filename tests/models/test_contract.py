"""The guarantees that every registered model provides."""

import json
import math
import os
import subprocess
import sys
from datetime import date, timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import limner
from limner.common.i18n import Renderer
from limner.models import MODELS, create_model
from limner.models.reasons import format_reasons
from tests.support.reference_models import (
    build_table,
    generate_tagged_rows,
    group_recommendations,
    group_values,
    select_top_scores,
)

UNUSUAL_USER_IDS = ["007", "7", "0", "用户甲", "1e5", "a/b c", "O'Neil", '"q"', "=1+1", "9007199254740993"]
UNUSUAL_ITEM_IDS = ["0042", "42", "商品", "1.10", "1.1", "<b>", "-1"]
UNKNOWN_USER = "unknown-user"
POSITIVE_RATING = 5
NEGATIVE_RATING = 1

RANKER_VARIANT = "auto-ranker"
MODEL_VARIANTS = {name: (name, {}) for name in MODELS} | {
    "ease-sparse": ("ease", {"dense_items": 0}),
    "user-cf-weighted": ("user-cf", {"weighted": True, "half_life": 9}),
    RANKER_VARIANT: ("auto", {}),
}

# Arguments: "load" or "fit", then the file names or the model names. It fails if a model class is unpickled.
SUBPROCESS_SCRIPT = """
import json, sys, limner

def reject_unpickling(event, arguments):
    assert not (event == "pickle.find_class" and arguments[0].startswith("limner.models"))

sys.addaudithook(reject_unpickling)
mode, *names = sys.argv[1:]
results = {}
for name in names:
    model = limner.models.load(name) if mode == "load" else limner.models.create_model(name).fit("log.parquet")
    results[name] = [model.recommend(explain=True).to_pylist(), model.recommend(history=["42"]).to_pylist()]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def log():
    """A rating log with unusual ids, and with one user for each edge case."""
    renamed_ids = {f"u{index}": user for index, user in enumerate(UNUSUAL_USER_IDS)}
    renamed_ids |= {f"i{index}": item for index, item in enumerate(UNUSUAL_ITEM_IDS)}
    rows = [
        (renamed_ids.get(user, user), renamed_ids.get(item, item), tag, POSITIVE_RATING)
        for user, item, tag in generate_tagged_rows(1)
    ]
    all_items = {item for _, item, *_ in rows} | {"unshared"}
    rows += [
        ("mixed-feedback", "0042", "t0", NEGATIVE_RATING),
        ("mixed-feedback", "42", "t0", POSITIVE_RATING),
        ("negative-only", "0042", "t0", NEGATIVE_RATING),
        ("without-tags", "42", None, POSITIVE_RATING),
        ("without-neighbors", "unshared", "private", POSITIVE_RATING),
        ("without-items", None, "t1", POSITIVE_RATING),
    ]
    rows += [("dislikes-all", item, "t0", NEGATIVE_RATING) for item in sorted(all_items)]
    dates = [date(2024, 1, 1) + timedelta(days=index * 7 % 40) for index in range(len(rows))]
    return build_table(rows, ("user", "item", "tag", "rating")).append_column("date", [dates])


@pytest.fixture(scope="module")
def selection_with_ranker():
    selection = limner.models.Auto(repeats=False).fit(limner.datasets.synthetic_shop(30_000)).choice
    assert selection.ranker
    return selection


@pytest.fixture(scope="module")
def fit_variant(selection_with_ranker):
    def fit_variant(variant, log):
        name, params = MODEL_VARIANTS[variant]
        with pytest.MonkeyPatch.context() as patch:
            if variant == RANKER_VARIANT:  # The test log is too small to train a ranker.
                patch.setattr("limner.models.auto.model.select_models", lambda *_: selection_with_ranker)
            return create_model(name, **params).fit(log)

    return fit_variant


@pytest.fixture(scope="module", params=MODEL_VARIANTS)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def model(variant, fit_variant, log):
    return fit_variant(variant, log)


def filter_by_user(table, user):
    return table.filter(pc.field("user") == user)


def get_item_set(table):
    return set(table["item"].to_pylist())


@pytest.mark.parametrize("name", MODELS)
def test_model_has_translated_display_name_and_description(name):
    for text in (MODELS[name].display_name, MODELS[name].description):
        assert Renderer("zh").render(text) != text
    other_classes = [model_class for model_class in MODELS.values() if model_class.name != name]
    assert MODELS[name].display_name not in {model_class.display_name for model_class in other_classes}


def test_recommend_preserves_ids(model, log):
    recommendations = model.recommend(n=100)
    assert recommendations.column_names == ["user", "item", "rank", "score", "fallback"]
    assert set(UNUSUAL_USER_IDS) <= set(recommendations["user"].to_pylist()) <= set(log["user"].to_pylist())
    assert set(UNUSUAL_ITEM_IDS) <= get_item_set(recommendations) <= get_item_set(log)


def test_recommend_gives_same_result_alone_and_in_any_batch(model, log):
    users = [*log["user"].unique().to_pylist(), UNKNOWN_USER, "", "x" * 10_000]
    batch = model.recommend([*reversed(users), None, float("nan"), "\ud800"], n=5)
    for user in users:
        assert model.recommend([user], n=5) == filter_by_user(batch, user)
    assert filter_by_user(model.recommend(n=5), "007") == filter_by_user(batch, "007")


def test_smaller_n_gives_prefix_of_larger_n(model):
    assert model.recommend(n=3) == model.recommend(n=10**12).filter(pc.field("rank") <= 3)


def test_recommend_sorts_by_descending_score_then_id(model):
    def get_sort_key(entry):
        item, score = entry
        return -score, item

    recommendations = model.recommend(n=100)
    for user, entries in group_recommendations(recommendations).items():
        assert entries == sorted(entries, key=get_sort_key)
        assert filter_by_user(recommendations, user)["rank"].to_pylist() == list(range(1, len(entries) + 1))


def test_recommend_omits_excluded_items_without_padding(model, log):
    excluded_rows = log.filter(pc.field("rating") == NEGATIVE_RATING) if model.repeats else log
    excluded_items = group_values((row["user"], row["item"]) for row in excluded_rows.to_pylist())
    recommendations = group_recommendations(model.recommend(n=1000))
    assert "dislikes-all" not in recommendations
    for user, entries in recommendations.items():
        items = [item for item, _ in entries]
        assert len(set(items)) == len(items)
        assert not excluded_items[user] & set(items)
        assert all(0 < score < math.inf for _, score in entries)


def test_unknown_user_gets_popular_items_marked_as_fallback(model, log):
    positive_rows = [row for row in log.to_pylist() if row["rating"] == POSITIVE_RATING and row["item"]]
    item_users = group_values((row["item"], row["user"]) for row in positive_rows)
    expected = select_top_scores({item: len(users) for item, users in item_users.items()}, 5)
    if model.name == "trending":
        expected = group_recommendations(model.recommend(["without-items"], n=5))["without-items"]
    recommendations = model.recommend([UNKNOWN_USER, "007"], n=5)
    assert group_recommendations(recommendations)[UNKNOWN_USER] == expected
    assert all(row["fallback"] == (row["user"] == UNKNOWN_USER) for row in recommendations.to_pylist())


def test_recommend_scores_history_without_refitting(model, log):
    assert model.recommend(history=filter_by_user(log, "007"))["item"] == model.recommend(["007"])["item"]
    recommendations = model.recommend(history=["0042", "商品", "unknown-item"]).to_pydict()
    assert recommendations["item"]
    assert not any(recommendations["fallback"])
    assert model.repeats or not {"0042", "商品"} & set(recommendations["item"])


def test_contributions_sum_to_score_and_name_no_other_user(model, log):
    recommendations = model.recommend([*log["user"].unique().to_pylist(), UNKNOWN_USER], explain=True)
    for row in recommendations.to_pylist():
        history_items = get_item_set(filter_by_user(log, row["user"]))
        assert sum(contribution["share"] for contribution in row["because"]) == pytest.approx(row["score"], rel=1e-4)
        for contribution in row["because"]:
            assert contribution["count"] >= 1
            if contribution["id"] is not None:
                assert contribution["id"] in log[contribution["kind"]].to_pylist()
                assert contribution["kind"] != "item" or contribution["id"] in history_items


def test_formatted_reasons_are_translated(model):
    for row in model.recommend(["007", UNKNOWN_USER], explain=True).to_pylist():
        reason = format_reasons(row, lambda item: None)
        assert Renderer("zh").render(reason) != reason


def test_allow_and_block_filter_items_and_ignore_unknown_ids(model):
    def recommend_items(**options):
        return get_item_set(model.recommend(["007", "7", "0", UNKNOWN_USER], n=100, **options))

    subset = sorted(recommend_items())[::2]
    assert recommend_items(allow=[*subset, "unknown-item"], block=subset[:1]) == set(subset[1:])
    assert recommend_items(block=[*subset, "unknown-item"]) == recommend_items() - set(subset)
    assert recommend_items(allow=[]) == set()


def test_repeats_false_excludes_history(model, log):
    assert not get_item_set(model.recommend(["007"], 100, repeats=False)) & get_item_set(filter_by_user(log, "007"))


def test_repeats_true_still_excludes_negative_feedback(model):
    assert "0042" not in get_item_set(model.recommend(["mixed-feedback", "negative-only"], 100, repeats=True))


def test_diversity_keeps_top_item_and_selects_from_top_candidates(model):
    candidates = group_recommendations(model.recommend(n=15))
    for user, entries in group_recommendations(model.recommend(n=3, diversity=0.7)).items():
        assert entries[0] == candidates[user][0]
        assert len(set(entries) & set(candidates[user])) == min(3, len(candidates[user]))


def test_row_order_does_not_affect_recommendations(model, log, variant, fit_variant):
    reversed_log = log.take(list(reversed(range(len(log)))))
    assert fit_variant(variant, reversed_log).recommend() == model.recommend()


@pytest.mark.parametrize("name", MODELS)
def test_thread_count_does_not_affect_recommendations(name, monkeypatch):
    events = limner.read_events(limner.datasets.synthetic_shop(30_000))
    results = []
    for thread_count in ("1", "3"):
        monkeypatch.setenv("LIMNER_THREADS", thread_count)
        results.append(create_model(name).fit(events).recommend())
    assert results[0] == results[1]


@pytest.mark.parametrize(("mode", "hash_seed"), [("load", "1"), ("fit", "2"), ("fit", "3")])
def test_new_process_reproduces_recommendations_with_any_hash_seed(log, fit_variant, mode, hash_seed):
    expected = {}
    for name in MODEL_VARIANTS if mode == "load" else MODELS:
        model = fit_variant(name, log)
        expected[name] = [model.recommend(explain=True).to_pylist(), model.recommend(history=["42"]).to_pylist()]
        model.save(name)
        assert all(not pa.types.is_binary(field.type.value_type) for field in pa.ipc.open_file(name).schema)
    if mode == "fit":
        pq.write_table(log, "log.parquet")
    command = [sys.executable, "-c", SUBPROCESS_SCRIPT, mode, *expected]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": hash_seed})
    assert json.loads(output) == expected
