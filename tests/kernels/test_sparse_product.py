"""Tests of the CSR container and the top-N sparse product against dense NumPy references."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import limner
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.kernels.sparse_product import multiply_top_n

BYTES_PER_ENTRY = 8


def convert_to_csr(dense, is_binary=False):
    matrix = sparse.csr_array(dense)
    values = IMPLICIT_ONES if is_binary else matrix.data.astype(np.float32)
    return CsrMatrix(matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), values, dense.shape[1])


def convert_to_dense(matrix):
    dense = np.zeros((matrix.row_count, matrix.column_count))
    dense[matrix.get_row_indices(), matrix.column_indices] = matrix.get_explicit_values()
    return dense


@pytest.mark.parametrize("density", [0.01, 0.1, 0.9])
@given(st.integers(0, 999), st.sampled_from([1, 7, 64, 700]), st.sampled_from([1, 3, 40, 1000]), st.booleans())
def test_top_n_product_matches_sorted_dense_product(density, seed, column_count, n, is_binary):
    rng = np.random.default_rng(seed)

    def generate_matrix(*shape):
        """Small integer values make sums exact and ties frequent."""
        return (rng.random(shape) < density) * rng.integers(1, 2 if is_binary else 4, shape)

    left = generate_matrix(12, 30)
    right = generate_matrix(30, column_count)
    is_excluded = rng.random((12, column_count)) < 0.2
    row_scales = 2.0 ** rng.integers(-2, 3, 12)
    column_scales = 2.0 ** rng.integers(-2, 3, column_count)

    result = multiply_top_n(
        convert_to_csr(left, is_binary),
        convert_to_csr(right, is_binary),
        n,
        convert_to_csr(is_excluded),
        row_scales=row_scales,
        column_scales=column_scales,
    )

    dense_product = (left @ right) * ~is_excluded * np.outer(row_scales, column_scales)
    for row_index, scores in enumerate(dense_product):
        expected_columns = [column for column in np.argsort(-scores, kind="stable")[:n] if scores[column] > 0]
        actual_row = result.take_rows(np.array([row_index]))
        assert actual_row.column_indices.tolist() == expected_columns
        assert actual_row.values.tolist() == scores[expected_columns].tolist()


@given(st.integers(0, 999), st.sampled_from([255, 256, 257, 1500]))
def test_product_with_packed_rows_is_identical_in_batch_and_per_row(seed, column_count):
    rng = np.random.default_rng(seed)
    row_count = 9
    left = (rng.random((row_count, 60)) < rng.random((row_count, 1))) * rng.random((row_count, 60), np.float32)
    right = rng.random((60, column_count)) < rng.random((60, 1)) ** 4  # a mix of long and short rows

    def multiply_left_rows(left_rows):
        no_exclusions = CsrMatrix.create_empty(len(left_rows), column_count)
        right_matrix = convert_to_csr(right, is_binary=True)
        return convert_to_dense(multiply_top_n(convert_to_csr(left_rows), right_matrix, column_count, no_exclusions))

    batch_product = multiply_left_rows(left)
    assert batch_product == pytest.approx(left @ right, rel=1e-5)
    for row_index in range(row_count):
        assert (multiply_left_rows(left[[row_index]])[0] == batch_product[row_index]).all()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 8))))
def test_pair_counts_and_transpose_match_dense_matrix(pairs):
    row_indices, column_indices = np.array(pairs, np.int32).reshape(-1, 2).T
    shape = 6, 9
    expected = np.zeros(shape)
    np.add.at(expected, (row_indices, column_indices), 1)
    counts = CsrMatrix.from_pair_counts(row_indices, column_indices, *shape)
    assert (convert_to_dense(counts) == expected).all()
    assert (convert_to_dense(counts.to_transposed()) == expected.T).all()


def test_item_shared_by_all_users_does_not_materialize_similarity_matrix():
    user_count = 20_000
    neighbor_count = 10
    matrix = sparse.hstack([np.ones((user_count, 1)), sparse.identity(user_count)]).tocsr()
    limner.models.UserCF().fit(matrix[:5])  # loads the kernels before memory is traced
    tracemalloc.start()
    model = limner.models.UserCF(k=neighbor_count).fit(matrix)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10 * user_count * neighbor_count * BYTES_PER_ENTRY  # the full matrix needs 200 times this
    # Each user has the shared item 0 and one other item, so all cosines are 1 / 2 and the lowest users are nearest.
    assert model.recommend([0], n=3).select(["item", "score"]).to_pydict() == {"item": [2, 3, 4], "score": [0.5] * 3}
