"""The item catalog of the synthetic shop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Int64Array = NDArray[np.int64]
Float64Array = NDArray[np.float64]

# The typical price and the product types of each category. A product type is also a tag.
_CATEGORIES = {
    "Coffee & tea": (14, "espresso,filter coffee,green tea,oolong,matcha"),
    "Pantry": (6, "noodles,olive oil,chilli sauce,rice,granola"),
    "Drinks": (11, "craft beer,red wine,cider,juice,sparkling water"),
    "Baby": (19, "nappies,baby wipes,formula,bibs,rattles"),
    "Beauty": (24, "face cream,sunscreen,shampoo,lipstick,perfume"),
    "Home": (32, "candles,towels,bed linen,lamps,vases"),
    "Kitchen": (38, "knives,pans,mugs,kettles,baking tins"),
    "Outdoors": (65, "tents,boots,rucksacks,flasks,torches"),
    "Sport": (42, "running shoes,yoga mats,weights,swimwear,bike lights"),
    "Books": (15, "crime novels,science fiction,cookbooks,history,comics"),
    "Gadgets": (75, "headphones,keyboards,chargers,speakers,cameras"),
    "Pets": (17, "cat food,dog treats,leads,cat litter,bird seed"),
}
_STYLES = ["classic", "organic", "compact", "premium", "everyday", "handmade", "travel", "seasonal"]

PRODUCT_TYPES_PER_CATEGORY = 5

_TYPE_POPULARITY_SIGMA = 0.6
_PRICE_SIGMA = 0.4
_CENT = 0.01
_BOUNDARY_MARGIN = 1e-9  # Keeps a sample strictly inside the interval of its product type.


class _ProductType(NamedTuple):
    category: str
    name: str
    typical_price: int


def _list_product_types() -> list[_ProductType]:
    product_types = []
    for category, (typical_price, names) in _CATEGORIES.items():
        product_types += [_ProductType(category, name, typical_price) for name in names.split(",")]
    return product_types


PRODUCT_TYPES = _list_product_types()


@dataclass(frozen=True)
class SyntheticCatalog:
    """Items sorted by product type. Within a type, the popularity of the item at rank r is proportional to 1 / r.

    Attributes:
        table: The columns `item`, `title`, `category` and `tag`.
        prices: The unit price of each item.
        complementary_items: For each item, the index of the item that is often bought with it.
        cumulative_popularity: For each item, its type index plus the cumulative distribution within the type, so that
            one binary search samples an item of any type.
        type_probabilities: The popularity of each product type, summing to 1.
    """

    table: pa.Table
    prices: Float64Array
    complementary_items: Int64Array
    cumulative_popularity: Float64Array
    type_probabilities: Float64Array

    @classmethod
    def generate(cls, item_count: int, rng: np.random.Generator) -> SyntheticCatalog:
        """Generate `item_count` items, divided evenly among the product types."""
        type_count = len(PRODUCT_TYPES)
        item_types = np.arange(item_count) * type_count // item_count
        type_offsets = np.searchsorted(item_types, np.arange(type_count))
        ranks = np.arange(item_count) - type_offsets[item_types]
        popularity = 1 / (ranks + 1.0)
        popularity_before_type = np.append(0, popularity.cumsum())[type_offsets]
        cumulative_within_type = popularity.cumsum() - popularity_before_type[item_types]

        table = _generate_item_table(item_types, ranks, rng)
        complementary_types = rng.permutation(type_count)[item_types]
        # The complement has the same rank, wrapped around if its product type has fewer items.
        complementary_ranks = ranks % np.bincount(item_types)[complementary_types]
        type_popularity = rng.lognormal(0, _TYPE_POPULARITY_SIGMA, type_count)
        typical_prices = np.array([product_type.typical_price for product_type in PRODUCT_TYPES])[item_types]
        return cls(
            table=table,
            prices=np.ceil(typical_prices * rng.lognormal(0, _PRICE_SIGMA, item_count)) - _CENT,
            complementary_items=type_offsets[complementary_types] + complementary_ranks,
            cumulative_popularity=item_types + cumulative_within_type / np.bincount(item_types, popularity)[item_types],
            type_probabilities=type_popularity / type_popularity.sum(),
        )

    def sample_items(self, product_types: Int64Array, rng: np.random.Generator) -> Int64Array:
        """Sample the index of one item of each of `product_types`, by popularity."""
        quantiles = rng.uniform(_BOUNDARY_MARGIN, 1 - _BOUNDARY_MARGIN, len(product_types))
        return np.searchsorted(self.cumulative_popularity, product_types + quantiles)


def _generate_item_table(item_types: Int64Array, ranks: Int64Array, rng: np.random.Generator) -> pa.Table:
    styles = pa.array(_STYLES).take(rng.integers(len(_STYLES), size=len(item_types)))
    type_names = pa.array([product_type.name for product_type in PRODUCT_TYPES]).take(item_types)
    model_numbers = pa.array(ranks + 1).cast(pa.string())
    return pa.table(
        {
            "item": format_ids("p", rng.permutation(len(item_types))),
            "title": pc.binary_join_element_wise(pc.utf8_capitalize(styles), type_names, model_numbers, " "),
            "category": pa.array([product_type.category for product_type in PRODUCT_TYPES]).take(item_types),
            "tag": pc.binary_join_element_wise(type_names, styles, "|"),
        }
    )


def format_ids(prefix: str, indices: Int64Array) -> pa.Array:
    """Convert 0-based indices to 1-based ids with a prefix: 0 becomes "u1"."""
    return pc.binary_join_element_wise(prefix, pa.array(indices + 1).cast(pa.string()), "")
