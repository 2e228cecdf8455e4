"""Relations between users: contacts from a contacts file, and nearest neighbors by shared items."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import ContextMessage, Message
from limner.data.interactions.dataset import Interactions
from limner.data.timelines.term_matrix import USERS_PER_BLOCK, to_list_array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.labels.base import Float64Array, LabelGroup, Requirement
from limner.labels.evaluator import EvaluatorInput
from limner.models.neighbors import create_self_indices, find_nearest_neighbors

relation_labels = LabelGroup("mined", "behaviour")

NEIGHBOR_COUNT = 5

# The budget of the neighbor search, in additions.
_MIN_OPERATIONS = 2_000_000_000
_OPERATIONS_PER_INTERACTION = 150
_MAX_OPERATIONS = 5_000_000_000


@relation_labels(
    "Friends",
    "好友数",
    "count",
    Requirement(ContextMessage("requirement", "a contacts file"), roles=("contact",)),
    definition=Message("Number of the user's contacts in a contacts file, counting only other users with a profile."),
    evidence=Message("as imported"),
)
def friends(evaluator: EvaluatorInput) -> Float64Array:
    contacts: CsrMatrix = evaluator.contacts
    return contacts.get_row_lengths().astype(float)


def build_contact_matrix(users: pa.Array, owner_ids: pa.ChunkedArray, contact_ids: pa.ChunkedArray) -> CsrMatrix:
    """Return a binary user-by-user matrix of the given id pairs, without unknown ids and self-references."""
    owner_indices = _find_id_indices(owner_ids, users)
    contact_indices = _find_id_indices(contact_ids, users)
    is_valid = (owner_indices >= 0) & (contact_indices >= 0) & (owner_indices != contact_indices)
    pair_counts = CsrMatrix.from_pair_counts(owner_indices[is_valid], contact_indices[is_valid], len(users), len(users))
    return pair_counts.with_values(IMPLICIT_ONES)


def build_relation_table(users: pa.Array, interactions: Interactions | None, contacts: CsrMatrix) -> pa.Table:
    """Return one row per user, with three list columns.

    `friends` and `neighbours` hold indices into `users`, and `likeness` holds the cosine similarity of each neighbor.
    """
    neighbors = CsrMatrix.create_empty(len(users), len(users))
    if interactions is not None:
        # The interactions have their own user codes, so both rows and columns are mapped to `users`.
        user_codes = _find_id_indices(users, interactions.users.ids)
        encoded_neighbors = _find_neighbors(interactions.histories.positive_items).take_rows(user_codes)
        user_indices = np.asarray(pc.index_in(interactions.users.ids, users)).astype(np.uint32)
        neighbor_indices = user_indices[encoded_neighbors.column_indices]
        neighbors = CsrMatrix(encoded_neighbors.offsets, neighbor_indices, encoded_neighbors.values, len(users))
    return pa.table(
        {
            "friends": to_list_array(contacts, contacts.column_indices),
            "neighbours": to_list_array(neighbors, neighbors.column_indices),
            "likeness": to_list_array(neighbors, neighbors.values),
        }
    )


def _find_id_indices(ids: pa.Array | pa.ChunkedArray, known_ids: pa.Array) -> NDArray[np.int32]:
    """Return the index of each of `ids` in `known_ids`, or -1."""
    return np.asarray(pc.index_in(ids, known_ids).fill_null(-1))


def _find_neighbors(user_items: CsrMatrix) -> CsrMatrix:
    """Return each user's nearest neighbors by cosine similarity.

    An item with n users takes n * n operations. To stay within the budget in a large log, the most popular items,
    which are the least informative, do not count as shared.
    """
    users_per_item = user_items.count_column_entries()
    ascending_counts = np.sort(users_per_item)
    budget = np.clip(_OPERATIONS_PER_INTERACTION * user_items.entry_count, _MIN_OPERATIONS, _MAX_OPERATIONS)
    max_users_per_item = ascending_counts[np.cumsum(ascending_counts**2) <= budget].max(initial=0)
    is_within_budget = users_per_item <= max_users_per_item

    def filter_block(start: int) -> CsrMatrix:
        block = user_items.slice_rows(start, start + USERS_PER_BLOCK)
        return block.filter_entries(is_within_budget[block.column_indices])

    block_starts = range(0, max(user_items.row_count, 1), USERS_PER_BLOCK)
    item_users = CsrMatrix.stack_rows(list(map(filter_block, block_starts))).to_transposed()
    return find_nearest_neighbors(
        user_items, create_self_indices(user_items), item_users, user_items.sum_rows(), NEIGHBOR_COUNT, ordered=True
    )
