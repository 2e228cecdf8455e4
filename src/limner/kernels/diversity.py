"""Diversity reranking by maximal marginal relevance (Carbonell and Goldstein, 1998)."""

import numpy as np

from limner.kernels.compilation import Float32Array, Float32Output, Int64Array, UInt32Array, UInt32Output, jit_kernel
from limner.kernels.csr import CsrMatrix

_ALREADY_SELECTED = -1


def rerank_for_diversity(candidates: CsrMatrix, item_features: CsrMatrix, n: int, diversity: float) -> CsrMatrix:
    """Greedily select `n` items from each row of `candidates`, whose entries are sorted by descending score.

    Each step selects the item that maximizes (1 - diversity) * score / top_score - diversity * similarity, where
    similarity is the highest cosine between its row of `item_features` and that of an item already selected.
    """
    unit_features = item_features.normalize_rows()
    result = CsrMatrix.allocate_rows(np.minimum(candidates.get_row_lengths(), n), candidates.column_count)
    dense_features = np.zeros(unit_features.column_count, np.float32)
    max_similarities = np.zeros(candidates.entry_count, np.float32)
    _select_diverse_items(
        candidates.offsets, candidates.column_indices, candidates.values,
        unit_features.offsets, unit_features.column_indices, unit_features.values,
        diversity, dense_features, max_similarities,
        result.offsets, result.column_indices, result.values,
    )  # fmt: skip
    return result


@jit_kernel
def _select_diverse_items(
    offsets: Int64Array,
    items: UInt32Array,
    scores: Float32Array,
    feature_offsets: Int64Array,
    feature_indices: UInt32Array,
    feature_values: Float32Array,
    diversity: float,
    dense_features: Float32Output,
    max_similarities: Float32Output,
    out_offsets: Int64Array,
    out_items: UInt32Output,
    out_scores: Float32Output,
) -> None:
    """Fill the output rows.

    `dense_features` holds the features of the last selected item, and is all zeros between selections.
    `max_similarities` holds each candidate's highest cosine with a selected item, or `_ALREADY_SELECTED`.
    """
    for row_index in range(len(offsets) - 1):
        for out_entry in range(out_offsets[row_index], out_offsets[row_index + 1]):
            best_entry = 0
            best_gain = -np.inf
            for entry in range(offsets[row_index], offsets[row_index + 1]):
                gain = (1 - diversity) * scores[entry] / scores[offsets[row_index]] - diversity * max_similarities[
                    entry
                ]
                if max_similarities[entry] >= 0 and gain > best_gain:
                    best_entry = entry
                    best_gain = gain
            selected_item = items[best_entry]
            out_items[out_entry] = selected_item
            out_scores[out_entry] = scores[best_entry]
            max_similarities[best_entry] = _ALREADY_SELECTED
            for feature in range(feature_offsets[selected_item], feature_offsets[selected_item + 1]):
                dense_features[feature_indices[feature]] = feature_values[feature]
            for entry in range(offsets[row_index], offsets[row_index + 1]):
                if max_similarities[entry] >= 0:
                    item = items[entry]
                    cosine = np.float32(0)
                    for feature in range(np.uint64(feature_offsets[item]), np.uint64(feature_offsets[item + 1])):
                        cosine += dense_features[feature_indices[feature]] * feature_values[feature]
                    max_similarities[entry] = max(max_similarities[entry], cosine)
            for feature in range(feature_offsets[selected_item], feature_offsets[selected_item + 1]):
                dense_features[feature_indices[feature]] = 0
