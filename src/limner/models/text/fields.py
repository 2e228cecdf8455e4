"""Selects the item attributes that are text, and the role of each."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SAMPLE_SIZE = 200
_MIN_TEXT_FRACTION = 0.5
_MIN_TITLE_LIKE_ID_FRACTION = 0.8
_MIN_PHRASE_ID_FRACTION = 0.2
_MIN_DISTINCT_VALUES = 3  # An attribute with fewer values is a flag, such as "Private" or "National".
_MIN_DESCRIPTION_LENGTH = 80
_MAX_ATTRIBUTE_COUNT = 12
_WORD_PATTERN = r"(^|[^\pL\pN])\pL{2,}($|[^\pL\pN])|\p{Han}"
_PHRASE_PATTERN = r"\pL\pL \pL\pL|\p{Han}|^[a-z]{3,}([-_][a-z]{3,})+$"
_NON_TEXT_NAME_PATTERN = (
    r"(?i)(^|[^a-z])(ids?|sku|url|link|image|img|handle|slug|barcode|status|state|available|availability|stock|currency"
    r"|size|unit|weight|date|time|created|updated|price)($|[^a-z])"
    r"|编[号码]|货号|条码|链接|图片|状态|库存|币种|尺[码寸]|规格|单位|重量|日期|时间|价"
)
_BRAND_NAME_PATTERN = r"(?i)brand|vendor|manufacturer|supplier|seller|品牌|厂[家商]|供应商|店铺"


class FieldRole(IntEnum):
    """How an attribute is used. The values are stored in text models.

    Attributes:
        TITLE: Names the item. Of several such fields, an item uses the first that has a value.
        ATTRIBUTE: A short value, such as a material or a product type.
        DESCRIPTION: Running text.
        CATEGORY: A supplied category or tag, which yields no keywords because it is a label already.
        BRAND: Counts for text neighbors only.
    """

    TITLE = 0
    ATTRIBUTE = 1
    DESCRIPTION = 2
    CATEGORY = 3
    BRAND = 4


class TextField(NamedTuple):
    """A column of the item table that is read as text."""

    name: str
    role: FieldRole


def select_text_fields(items: pa.Table) -> list[TextField]:
    """Return the text columns of `items`, or an empty list if it has only ids, categories, tags and brands.

    Without titles, the ids are the titles if they are phrases, such as "whole milk". Otherwise the text attribute
    with the most distinct values is.
    """
    distinct_counts = {}
    for name in items.column_names:
        if name not in ("item", "title") and _is_text_attribute(name, items[name]):
            distinct_counts[name] = pc.count_distinct(items[name]).as_py()
    names = sorted(distinct_counts, key=lambda name: (-distinct_counts[name], name))
    min_distinct_count = min(_MIN_DISTINCT_VALUES, len(items))
    attributes = [
        TextField(name, _infer_role(name, items[name]))
        for name in names[:_MAX_ATTRIBUTE_COUNT]
        if distinct_counts[name] >= min_distinct_count
    ]

    title_names = []
    if "title" in items.column_names and _compute_match_fraction(items["title"], _WORD_PATTERN) > 0:
        title_names.append("title")
    if are_ids_titles(items["item"]):
        title_names.append("item")
    if not title_names:
        candidates = [field for field in attributes if field.role <= FieldRole.DESCRIPTION]
        if not candidates:
            return []
        title_field = min(candidates, key=lambda field: field.role)
        attributes.remove(title_field)
        title_names.append(title_field.name)
    return [TextField(name, FieldRole.TITLE) for name in title_names] + attributes


def _is_text_attribute(name: str, values: pa.ChunkedArray) -> bool:
    if not pa.types.is_string(values.type) or _matches_pattern(name, _NON_TEXT_NAME_PATTERN):
        return False
    if _compute_match_fraction(values, _WORD_PATTERN) < _MIN_TEXT_FRACTION:
        return False
    from limner.models.text.words import split_words  # A build without text does not compile its patterns.

    has_words = [bool(split_words(value)) for value in _sample_values(values).to_pylist()]
    return bool(np.mean(has_words) >= _MIN_TEXT_FRACTION)


def _infer_role(name: str, values: pa.ChunkedArray) -> FieldRole:
    if name in ("category", "tag"):
        return FieldRole.CATEGORY
    if _matches_pattern(name, _BRAND_NAME_PATTERN):
        return FieldRole.BRAND
    is_long = pc.mean(pc.binary_length(values)).as_py() >= _MIN_DESCRIPTION_LENGTH
    return FieldRole.DESCRIPTION if is_long else FieldRole.ATTRIBUTE


def are_ids_titles(item_ids: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether `item_ids` are phrases, such as "whole milk", rather than codes."""
    return (
        _compute_match_fraction(item_ids, _PHRASE_PATTERN) >= _MIN_PHRASE_ID_FRACTION
        and _compute_match_fraction(item_ids, _WORD_PATTERN) >= _MIN_TITLE_LIKE_ID_FRACTION
    )


def _matches_pattern(name: str, pattern: str) -> bool:
    return bool(pc.match_substring_regex(pa.scalar(name), pattern).as_py())


def _compute_match_fraction(values: pa.ChunkedArray, pattern: str) -> float:
    sample = _sample_values(values)
    return float(pc.mean(pc.match_substring_regex(sample, pattern)).as_py()) if len(sample) else 0.0


def _sample_values(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return up to `_SAMPLE_SIZE` evenly spaced non-null values."""
    indices = np.flatnonzero(np.asarray(values.is_valid()))
    return values.take(indices[:: len(indices) // _SAMPLE_SIZE + 1])
