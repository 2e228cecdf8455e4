"""Topics and text neighbors of synthetic catalogs."""

from itertools import product

import numpy as np
import pyarrow as pa
import pytest

from limner.kernels.csr import CsrMatrix
from limner.models.association.baskets import Baskets
from limner.models.text.analysis import analyze_item_text
from limner.models.text.fields import select_text_fields

RARE_WORDS = ["".join(letters) + "ora" for letters in product("bcdfghjklm", repeat=3)]
KINDS = ["mug", "candle", "necklace", "pillow"]


def analyze_titles(titles, baskets=(), **options):
    """Analyze items whose ids are their indices. `baskets` are lists of indices."""
    items = pa.table({"item": [f"{index:04}" for index in range(len(titles))], "title": pa.array(titles, pa.string())})
    basket_indices = np.repeat(np.arange(len(baskets)), [len(basket) for basket in baskets] or 0)
    item_indices = np.array([index for basket in baskets for index in basket], int)
    matrix = CsrMatrix.from_pair_counts(basket_indices, item_indices, len(baskets), len(titles))
    basket_sets = [Baskets(items["item"].combine_chunks(), matrix)]
    return analyze_item_text(items, select_text_fields(items), basket_sets, **options)


def get_topics(analysis):
    return analysis.item_terms["topic"].to_pylist()


def create_large_catalog(kinds):
    """Return 100 titles per kind, whose rare words are unique."""
    return [f"{word} {kinds[index // 100]}" for index, word in enumerate(RARE_WORDS[: 100 * len(kinds)])]


@pytest.mark.parametrize("kind_count", [4, 7])
def test_topic_count_and_names_follow_the_kinds_of_product(kind_count):
    kinds = [*KINDS, "lamp", "连衣裙", "wallet"][:kind_count]
    assert (
        get_topics(analyze_titles(create_large_catalog(kinds))) == np.repeat([k.title() for k in kinds], 100).tolist()
    )


def test_co_purchase_decides_the_topic_of_an_uninformative_title():
    titles = [*create_large_catalog(KINDS), "Zephyr"]
    assert get_topics(analyze_titles(titles))[-1] is None
    assert get_topics(analyze_titles(titles, [[400, 100], [400, 101]]))[-1] == "Candle"
    assert get_topics(analyze_titles(titles, [[400, 200], [400, 201]]))[-1] == "Necklace"


def test_bestseller_that_no_name_describes_gets_its_own_topic():
    titles = [*create_large_catalog(KINDS), "Bananas"]
    assert get_topics(analyze_titles(titles, [[400, index] for index in range(200)]))[-1] == "Bananas"


def test_topics_depend_on_neither_ids_nor_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    titles = [" ".join(rng.choice(RARE_WORDS[:150], 4)) for _ in range(400)]
    baskets = rng.integers(len(titles), size=(500, 3))
    monkeypatch.setenv("LIMNER_THREADS", "1")
    expected_topics = get_topics(analyze_titles(titles, baskets))
    monkeypatch.setenv("LIMNER_THREADS", "3")
    assert get_topics(analyze_titles(titles[::-1], len(titles) - 1 - baskets[::-1])) == expected_topics[::-1]


def test_new_items_join_existing_topics_or_form_new_ones():
    titles = ["travel mug", "coffee mug", "tea mug", "vanilla candle", "pillar candle", "church candle"]
    history = analyze_titles(titles).history
    topics = get_topics(analyze_titles([*titles, "camping mug", "desk lamp", "floor lamp"], history=history))
    assert topics == ["Mug"] * 3 + ["Candle"] * 3 + ["Mug", "Lamp", "Lamp"]


def test_topic_keeps_its_name_when_the_catalog_is_clustered_anew():
    history = analyze_titles(["coffee mug", "travel mug", "vanilla candle", "pillar candle"]).history
    titles = ["coffee cup", "travel cup", "vanilla candle", "pillar candle", "tea cup"]
    assert get_topics(analyze_titles(titles))[0] == "Cup"
    assert get_topics(analyze_titles(titles, history=history)) == ["Mug", "Mug", "Candle", "Candle", "Mug"]


def test_empty_duplicate_long_and_mixed_script_titles_are_handled():
    titles = [None, "", "12345", "Mug", "Mug", "mug " * 50_000, "<b>кружка</b> 马克杯 MUG 🎉", "=1+1|@SUM(A1) mug"]
    analysis = analyze_titles(titles)
    assert get_topics(analysis) == [None] * 3 + ["Mug"] * 5
    assert [sorted(keywords) for keywords in analysis.item_terms["keywords"].to_pylist()] == [
        *[[]] * 3,
        *[["mug"]] * 3,
        ["mug", "кружка", "马克杯"],
        ["mug", "sum"],
    ]
    assert analyze_titles(["500 ml", "Set of 2"]) is None


def test_new_item_gets_topic_keywords_and_neighbors_that_share_a_word():
    titles = ["travel mug", "coffee mug", "tea mug", "vanilla candle", "pillar candle"]
    model = analyze_titles(titles, [[2, 3], [1, 3]]).model
    new_item = {"item": "new", "title": "Insulated Travel Mugs 350ml"}
    assert model.describe_item(new_item) == ("Mug", ["mug", "insulated", "travel"])
    neighbors = model.find_neighbors(new_item, 10)
    assert [neighbor.item for neighbor in neighbors] == ["0000", "0001", "0002"]
    assert neighbors[0].shared_keywords == ["travel", "mug"]
    assert model.describe_item({"title": "Zephyr"}) == (None, ["zephyr"])
    assert model.find_neighbors({"title": "Zephyr"}, 10) == []
    assert "0000" not in [neighbor.item for neighbor in model.find_neighbors({"item": "0000", "title": titles[0]}, 10)]


def test_neighbor_that_is_bought_with_the_nearest_text_ranks_higher():
    titles = ["travel mug", "coffee mug", "tea mug"]
    for bought_index in (1, 2):
        neighbors = analyze_titles(titles, [[0, bought_index]]).model.find_neighbors({"title": "travel mug"}, 2)
        assert [int(neighbor.item) for neighbor in neighbors] == [0, bought_index]
