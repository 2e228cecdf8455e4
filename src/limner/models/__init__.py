"""Recommendation models. Each is a frozen set of parameters with `fit`, `recommend` and `save`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from limner.models.als import ALS
    from limner.models.auto import Auto
    from limner.models.base import Model
    from limner.models.buy_again import BuyAgain
    from limner.models.by_labels import ByLabels
    from limner.models.ease import EASE
    from limner.models.graph_filter import GraphFilter
    from limner.models.item_cf import ItemCF
    from limner.models.next_item import NextItem
    from limner.models.personal_rank import PersonalRank
    from limner.models.popular import Popular, Trending
    from limner.models.random import Random
    from limner.models.registry import MODELS, create_model, fit, load
    from limner.models.rp3beta import RP3beta
    from limner.models.tags import TagNorm, TagSimple, TagTfidf
    from limner.models.user_cf import UserCF

__all__ = [
    "ALS",
    "EASE",
    "MODELS",
    "Auto",
    "BuyAgain",
    "ByLabels",
    "GraphFilter",
    "ItemCF",
    "Model",
    "NextItem",
    "PersonalRank",
    "Popular",
    "RP3beta",
    "Random",
    "TagNorm",
    "TagSimple",
    "TagTfidf",
    "Trending",
    "UserCF",
    "create_model",
    "fit",
    "load",
]


def __getattr__(name: str) -> object:
    # The models load on first use, so that short commands can import a light submodule without NumPy and Numba.
    if name in __all__:
        return getattr(import_module("limner.models.registry"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
