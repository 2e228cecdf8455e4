"""Finds the items that are bought together, in one basket or by one user."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix, compute_inverse_power
from limner.kernels.sparse_product import multiply_top_n
from limner.models.association.baskets import Baskets

_NEIGHBOR_COUNT = 50
_MAX_BASKET_SIZE = 128  # A larger basket says little about a pair of its items, and costs quadratic time.


def encode_basket_texts(
    basket_sets: list[Baskets], item_ids: pa.ChunkedArray, item_texts: NDArray[np.int64], text_count: int
) -> CsrMatrix:
    """Return a binary matrix of all baskets by distinct texts.

    Args:
        basket_sets: The baskets of each kind.
        item_ids: The items. Those of the baskets that are not among them are ignored.
        item_texts: The index of each item's text.
        text_count: The number of distinct texts.
    """
    matrices = [CsrMatrix.create_empty(0, text_count)]
    for baskets in basket_sets:
        item_indices = np.asarray(pc.index_in(baskets.item_ids, item_ids).fill_null(-1))
        basket_items = baskets.basket_items
        texts = np.append(item_texts, -1)[item_indices][basket_items.column_indices]
        basket_indices = basket_items.get_row_indices()[texts >= 0]
        matrix = CsrMatrix.from_pair_counts(basket_indices, texts[texts >= 0], basket_items.row_count, text_count)
        matrices.append(matrix.with_values(IMPLICIT_ONES))
    return CsrMatrix.stack_rows(matrices)


def find_co_purchases(basket_texts: CsrMatrix) -> sparse.csr_array:
    """Return, for each text, the texts with the highest cosine similarity over baskets, with weights that sum to 1.

    A basket counts in inverse proportion to its size.
    """
    text_count = basket_texts.column_count
    sizes = basket_texts.get_row_lengths()
    basket_texts = basket_texts.take_rows(np.flatnonzero((sizes > 1) & (sizes <= _MAX_BASKET_SIZE)))

    # Sums of whole numbers are exact, so the result does not depend on the order of the baskets.
    sizes = basket_texts.get_row_lengths()
    weighted_texts = basket_texts.with_values(np.repeat(np.rint(_MAX_BASKET_SIZE / sizes), sizes)).to_transposed()
    scales = compute_inverse_power(weighted_texts.sum_rows(), power=0.5)
    neighbors = multiply_top_n(
        weighted_texts,
        basket_texts,
        _NEIGHBOR_COUNT,
        CsrMatrix.from_one_hot(np.arange(text_count), text_count),
        row_scales=scales,
        column_scales=scales,
    )
    neighbors = neighbors.scale_values(compute_inverse_power(neighbors.sum_rows()))
    arrays = (neighbors.values, neighbors.column_indices.view(np.int32), neighbors.offsets.astype(np.int32))
    return sparse.csr_array(arrays, shape=(text_count, text_count))
