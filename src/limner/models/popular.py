"""Non-personalized baselines that rank items by popularity."""

from dataclasses import dataclass

from limner.common.i18n import Message
from limner.data.interactions.dataset import Interactions
from limner.kernels.csr import CsrMatrix
from limner.models.base import REQUIRES_TIMESTAMPS, HalfLifeDays, Model
from limner.models.query import ScoringQuery
from limner.models.ranker import sort_items_by_score
from limner.models.scores import SharedOrderScores


@dataclass(frozen=True)
class Popular(Model[CsrMatrix]):
    """Scores items by their number of users.

    score(u, i) = |N(i)|
    """

    name = "popular"
    display_name = Message("Most popular")
    description = Message("Recommends the items with the most users, as a non-personalized baseline.")
    has_named_contributions = False

    def learn(self, interactions: Interactions) -> CsrMatrix:
        return sort_items_by_score(interactions.histories.positive_items.sum_columns())

    def score(self, interactions: Interactions, state: CsrMatrix, query: ScoringQuery) -> SharedOrderScores:
        return SharedOrderScores.from_ranking(state, len(query.user_ids), "trending" if self.half_life else "popular")


@dataclass(frozen=True, kw_only=True)
class Trending(Popular):
    """Scores items by their number of users, with exponential time decay.

    score(u, i) = Σ over v in N(i) of 2 ** -(days since the latest event of v on i / half_life)
    """

    name = "trending"
    display_name = Message("Trending")
    description = Message("Recommends the items with the most users recently, using time decay.")
    requirement = REQUIRES_TIMESTAMPS

    half_life: HalfLifeDays | None = 14
