import pyarrow as pa
import pytest

from limner.analytics.item_search import MAX_QUERY_CHARACTERS, build_search_text, find_matches
from limner.errors import LimitExceededError

TITLES = {
    "85099B": "JUMBO BAG RED RETROSPOT",
    "2": "Red lunch boxes",
    "3": "COLOURED GLASS TEAPOT",
    "4": "Set of 3 cake knives",
    "5": "Strawberry candle",
    "6": "Women's running shoe",
    "7": "红色雪纺连衣裙",
    "8": "牛肉奶油浓汤",
    "9": "ＵＳＢ数据线",
    "10": "Green tea (100%)",
    "11": "Hanging tape",
    "12": None,
}
TEXTS = build_search_text(pa.table({"item": list(TITLES), "title": list(TITLES.values())}))


@pytest.mark.parametrize(
    ("query", "word_matches", "partial_matches"),
    [
        ("red bags", ["85099B"], []),
        ("BOX, red", ["2"], []),
        ("red", ["85099B", "2"], ["3"]),
        ("glasses", ["3"], []),
        ("knife for cakes", ["4"], []),
        ("candles strawberries", ["5"], []),
        ("shoes run women's", ["6"], []),
        ("tea", ["10"], ["3"]),
        ("retro jumbo", [], ["85099B"]),
        ("taps", [], []),
        ("red candle", [], []),
        ("85099b", ["85099B"], []),
        ("连衣裙红色", ["7"], []),
        ("红色的 连衣裙", ["7"], []),
        ("红连衣裙", [], ["7"]),
        ("牛奶", [], []),
        ("数据线usb", ["9"], []),
        ("%)", ["10"], []),
        (".*", [], []),
    ],
)
def test_search_matches_inflected_words_in_any_order(query, word_matches, partial_matches):
    indices, is_partial = find_matches(TEXTS, query)
    item_ids = pa.array(TITLES)
    assert item_ids.take(indices[~is_partial]).to_pylist() == word_matches
    assert item_ids.take(indices[is_partial]).to_pylist() == partial_matches


def test_search_rejects_long_query():
    with pytest.raises(LimitExceededError, match="201 characters"):
        find_matches(TEXTS, "a" * (MAX_QUERY_CHARACTERS + 1))
