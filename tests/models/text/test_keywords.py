"""Keywords, and the choice of the attributes that they come from."""

import subprocess
import sys

import pyarrow as pa
import pytest

from limner.models.text.fields import FieldRole, select_text_fields
from limner.models.text.keywords import extract_keywords
from limner.models.text.words import split_words, stem_word


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        ("NEW! Premium Argan Oil, 3.4 fl oz (100ml) AB-1234 Free Shipping", ["argan", "oil"]),
        ("SET OF 3 T-LIGHT HOLDERS XL", ["t-light", "holders"]),
        ("<p>Sugar free caf&eacute; mints</p> https://example.com/a.jpg", ["sugar-free", "café", "mints"]),
        ("【官方正品】2024新款纯棉T恤 包邮", ["纯棉", "t恤"]),
        ("蒙牛纯牛奶250ml*24盒整箱", ["蒙牛", "纯牛奶"]),
        ("ｉＰｈｏｎｅ15手机壳 чехол 🎉", ["iphone", "手机壳", "чехол"]),
        ("现货速发成猫猫粮ins风", ["成猫", "猫粮"]),
        ("兔粮 图拉斯充电宝快充", ["兔粮", "图拉斯", "充电宝", "快充"]),
        ("不掉色口红 无糖可乐", ["不掉色", "口红", "无糖", "可乐"]),
        ("东北大米两袋 变速发动机", ["东北", "大米", "变速", "发动机"]),
        ("x" * 100_000 + " mug", []),
    ],
    ids=range(11),
)
def test_words_exclude_sizes_codes_and_filler(text, expected_words):
    assert split_words(text) == expected_words


def test_only_inflections_share_a_stem():
    groups = (
        "mug mugs,box boxes,battery batteries,cookie cookies,glass glasses,knife knives,cap caps,cape capes,toy toys"
    )
    stems = [set(map(stem_word, group.split())) for group in groups.split(",")]
    assert all(len(group_stems) == 1 for group_stems in stems)
    assert len(set.union(*stems)) == len(stems)


def test_keywords_merge_plurals_and_omit_words_of_nearly_all_items():
    items = pa.table({"item": list("0123456789"), "title": ["Acme mug", "Acme MUGS", None, *["Acme lamp"] * 7]})
    assert extract_keywords(items).to_pylist()[:4] == [["mug"], ["mug"], [], ["lamp"]]


@pytest.mark.parametrize(
    ("columns", "expected_title_fields"),
    [
        ({"item": ["whole milk", "yogurt", "rye bread"]}, ["item"]),
        ({"item": ["纯牛奶", "酸奶", "面包"]}, ["item"]),
        ({"item": ["sku-a1", "B00ABCDEFG", "item_3"]}, []),
        ({"item": list("123"), "category": ["Toys", "Pets", "Food"], "brand": ["Acme", "Bolt", "Core"]}, []),
        ({"item": list("123"), "label": ["Private", "National", "Private"], "cost": ["1.5", "2", "3 kg"]}, []),
        (
            {
                "item": list("1234"),
                "aisle": ["deli", "dairy", "dairy", "bakery"],
                "type": ["ham", "milk", "egg", "bun"],
            },
            ["type"],
        ),
    ],
)
def test_title_falls_back_to_phrase_ids_or_the_most_specific_attribute(columns, expected_title_fields):
    fields = select_text_fields(pa.table(columns))
    assert [field.name for field in fields if field.role == FieldRole.TITLE] == expected_title_fields


def test_text_model_imports_no_heavy_library_for_english():
    script = (
        "import sys, limner.models.text.model, limner.models.text.words as words; words.split_words('café mugs');"
        "print(*{'scipy', 'numba', 'sklearn', 'rjieba'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", script]).strip()
