"""Converts ranked recommendations to an Arrow table with the original user and item ids."""

import numpy as np
import pyarrow as pa

from limner.data.interactions.dataset import Interactions
from limner.models.query import ScoringQuery
from limner.models.ranker import RankedRecommendations
from limner.models.scores import CONTRIBUTION_KINDS, MAX_NAMED_CONTRIBUTIONS, ScoreContributions


def build_recommendation_table(
    interactions: Interactions, query: ScoringQuery, recommendations: RankedRecommendations, explain: bool
) -> pa.Table:
    """Return a table with the columns user, item, rank, score and fallback, plus `because` if `explain` is set."""
    item_scores = recommendations.item_scores
    row_indices = item_scores.get_row_indices()
    columns = {
        "user": query.user_ids.take(row_indices),
        "item": interactions.items.ids.take(item_scores.column_indices),
        "rank": item_scores.get_positions_in_row() + 1,
        "score": item_scores.values,
        "fallback": recommendations.is_fallback[row_indices],
    }
    if explain:
        columns["because"] = _build_explanation_column(interactions, recommendations.explain_scores())
    return pa.table(columns)


def _build_explanation_column(interactions: Interactions, contributions: ScoreContributions) -> pa.Array:
    """Return a list of (kind, id, count, share) per recommendation: the named contributions, then the remainder."""
    is_present = contributions.term_counts > 0
    kind_codes = contributions.kind_codes[is_present]
    _, contribution_positions = np.nonzero(is_present)
    is_remainder = contribution_positions == MAX_NAMED_CONTRIBUTIONS

    # These vocabularies are in the order of the first `CONTRIBUTION_KINDS`. The later kinds have no ids.
    vocabularies = interactions.items, interactions.tags, interactions.attributes, interactions.topics
    ids_by_kind = [vocabulary.ids.cast(pa.string()) for vocabulary in vocabularies]
    kind_offsets = np.cumsum([0, *map(len, ids_by_kind)])
    id_indices = kind_offsets[kind_codes.clip(max=len(ids_by_kind))] + contributions.source_indices[is_present]

    fields = {
        "kind": pa.array(CONTRIBUTION_KINDS).take(kind_codes),
        "id": pa.concat_arrays(ids_by_kind).take(pa.array(id_indices, mask=is_remainder)),
        "count": contributions.term_counts[is_present],
        "share": contributions.values[is_present],
    }
    list_offsets = np.concatenate(([0], np.cumsum(is_present.sum(axis=1))))
    return pa.LargeListArray.from_arrays(list_offsets, pa.record_batch(fields).to_struct_array())
