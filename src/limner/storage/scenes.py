"""The configuration of a scene in `limner.toml`, and the built-in scenes."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

CATEGORY_BOOST_PREFIX = "category:"

CandidateSourceName = Literal[
    "model", "discover", "again", "related", "together", "attributes", "hot", "featured", "new"
]
ScoreMultiplier = Annotated[float, Meta(gt=0, le=1000)]
_UnitInterval = Annotated[float, Meta(ge=0, le=1)]


class Scene(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How the recommendations for one placement, such as the home page, are built.

    The field names are the keys of a `[scenes.NAME]` table.

    Attributes:
        sources: The candidate sources, optionally with weights. An item's score is the weighted sum of its scores in
            these sources, each of which is at most about 1.
        fallbacks: The sources that fill the remaining slots, in order.
        repeats: Whether the user's own items may be recommended. By default they may if the model allows repeats or
            the source `again` has candidates.
        categories: If not empty, only items in one of these categories are recommended.
        exclude: Ids of items that are never recommended.
        boosts: Score multipliers, keyed by item id or by `category:NAME`.
        pins: Ids of items that take the first slots.
        most_a_category: The maximum number of items per category on a page.
        explore: The fraction of slots that are used for exploration.
        policy: The bandit policy that fills the exploration slots.
        epsilon: The probability of a uniform draw under the `epsilon` policy.
        personal: In reranking, the weight of the personal score against that of the search engine.
        audiences: Maps audience rules to scene names. A user gets the scene of the first rule that they match.
    """

    sources: list[CandidateSourceName] | dict[CandidateSourceName, ScoreMultiplier] = msgspec.field(
        default_factory=lambda: list[CandidateSourceName](["model"])
    )
    fallbacks: list[CandidateSourceName] = msgspec.field(default_factory=lambda: ["attributes", "hot"])
    repeats: bool | None = None
    categories: list[str] = []
    exclude: list[str] = []
    boosts: dict[str, ScoreMultiplier] = {}
    pins: list[str] = []
    most_a_category: Annotated[int, Meta(ge=1)] | None = None
    explore: _UnitInterval = 0
    policy: Literal["thompson", "ucb", "epsilon"] = "thompson"
    epsilon: _UnitInterval = 0.1
    personal: _UnitInterval = 0.3
    audiences: dict[str, str] = {}


DEFAULT_SCENES = {
    "home": Scene(fallbacks=["attributes", "featured", "hot"], explore=0.1),
    "hot": Scene(sources=["hot"], fallbacks=[], repeats=True),
    "new": Scene(sources=["featured"], fallbacks=["new"], repeats=False),
    "welcome": Scene(sources=["attributes"], fallbacks=["featured", "hot"], explore=0.2),
    "buy-again": Scene(sources=["again"], fallbacks=[], repeats=True),
    "discover": Scene(sources=["discover"], repeats=False, explore=0.2),
    "item": Scene(sources={"related": 1, "together": 0.5}, fallbacks=["hot"], repeats=True),
    "cart": Scene(sources=["together"], fallbacks=["related", "hot"], repeats=True),
    "search": Scene(repeats=True),
    "win-back": Scene(sources={"again": 1, "model": 1}),
}


def add_default_keys(scene_name: str, declaration: dict[str, Any]) -> dict[str, Any]:
    """Return a `[scenes.NAME]` table with the keys that it omits taken from the built-in scene of the same name."""
    default_keys: dict[str, Any] = msgspec.to_builtins(DEFAULT_SCENES.get(scene_name, Scene()))
    return default_keys | declaration
