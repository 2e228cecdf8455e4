"""Computes a candidate index from a fitted model and the tables of a snapshot.

Ineligible items do not count toward the length of a list, so pages stay full. They stay in the list, because an update
can make them eligible before the next build, and each request filters them out.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common import engines
from limner.common.engines.spill_buffer import SpillBuffer
from limner.common.i18n import Message
from limner.data.interactions.vocabulary import CodeArray
from limner.kernels.compilation import UInt32Array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.models import Auto, BuyAgain, ByLabels, Model
from limner.models.base import FitResult
from limner.models.query import ScoringQuery
from limner.models.similarity import find_item_neighbors
from limner.models.user_blocks import map_user_blocks
from limner.serving.candidate_index import CANDIDATES_PER_USER, CandidateIndex, RankedLists, hash_key

_NEIGHBORS_PER_ITEM = 30
_MAX_EXTRA_ATTRIBUTE_CANDIDATES = 1000
_KEYS_PER_BATCH = 65_536


class _ListKind(Enum):
    """The lists of a candidate index that come from a model."""

    MODEL = auto()
    DISCOVERY = auto()
    REPURCHASE = auto()
    POSITIVE = auto()
    NEGATIVE = auto()
    SIMILAR = auto()
    ATTRIBUTE = auto()


class _BroadcastRanker(NamedTuple):
    """A model that the engine's tasks can fetch, and whether it may rank a user's own items."""

    get_model: Callable[[], Model[Any]]
    allows_repeats: bool


class _RankedListsBuffer:
    """Concatenates the rows of consecutive blocks of users, spilling to disk if the engine has a scratch directory."""

    def __init__(self) -> None:
        self._row_lengths = SpillBuffer(np.int64)
        self._indices = SpillBuffer(np.uint32)
        self._scores = SpillBuffer(np.float32)

    def append_rows(self, lists: RankedLists) -> None:
        self._row_lengths.append_block(np.diff(lists.indptr))
        self._indices.append_block(lists.indices)
        self._scores.append_block(lists.scores)

    def to_ranked_lists(self) -> RankedLists:
        indptr = np.append(0, self._row_lengths.to_array().cumsum())
        return RankedLists(indptr, self._indices.to_array(), self._scores.to_array())


def build_candidate_index(
    model: Model[Any] | None,
    user_ids: pa.Array,
    item_ids: pa.Array,
    identity_table: pa.Table,
    rules: pa.Table,
    ineligible_ids: Sequence[str] = (),
) -> CandidateIndex:
    """Compute the candidate index of a snapshot.

    Args:
        model: The fitted model, or None if the log supports none.
        user_ids: The users of the snapshot, in row order.
        item_ids: The items of the snapshot, in row order.
        identity_table: One row per identity `key`, with its canonical user id in the column `person`.
        rules: The association rules. Only those with one antecedent item are used.
        ineligible_ids: The items of the snapshot that are ineligible at the time of the build.
    """
    linked_user_ids = identity_table["person"]
    all_user_ids = pa.concat_arrays([user_ids, linked_user_ids.drop_null().combine_chunks()]).unique()
    key_user_indices = _find_row_indices(all_user_ids, linked_user_ids)
    key_hashes = _hash_identity_keys(identity_table)
    hash_order = np.argsort(key_hashes)

    allows_repeats = bool(model and model.allows_repeats(model.fit_result.state))
    blocked_ids = pa.array(ineligible_ids, pa.string()).unique()
    model_lists = _compute_model_lists(model, user_ids, item_ids, blocked_ids, allows_repeats) if model else {}
    empty_lists = _normalize_rows(CsrMatrix.create_empty(row_count=0, column_count=0))
    return CandidateIndex(
        model_candidates=model_lists.get(_ListKind.MODEL, empty_lists),
        discovery_candidates=model_lists.get(_ListKind.DISCOVERY, empty_lists),
        repurchase_candidates=model_lists.get(_ListKind.REPURCHASE, empty_lists),
        positive_items=model_lists.get(_ListKind.POSITIVE, empty_lists),
        negative_items=model_lists.get(_ListKind.NEGATIVE, empty_lists),
        similar_items=model_lists.get(_ListKind.SIMILAR, empty_lists),
        attribute_candidates=model_lists.get(_ListKind.ATTRIBUTE, empty_lists),
        user_key_row_indices=_normalize_rows(
            CsrMatrix.from_one_hot(key_user_indices, len(all_user_ids)).to_transposed()
        ),
        associated_items=_compute_associated_items(item_ids, rules, blocked_ids),
        attribute_terms=model.fit_result.interactions.attributes.ids if model else pa.array([], pa.string()),
        key_hashes=key_hashes[hash_order],
        key_user_indices=key_user_indices[hash_order].astype(np.int64),
        repeats_flag=np.array([allows_repeats], np.int64),
    )


def _hash_identity_keys(identity_table: pa.Table) -> NDArray[np.int64]:
    keys = (key for batch in identity_table.to_batches(_KEYS_PER_BATCH) for key in batch["key"].to_pylist())
    return np.fromiter(map(hash_key, keys), np.int64, len(identity_table))


def _compute_model_lists(
    model: Model[Any], user_ids: pa.Array, item_ids: pa.Array, blocked_ids: pa.Array, allows_repeats: bool
) -> dict[_ListKind, RankedLists]:
    """Compute the lists that apply to `model`, with users and items indexed by their rows in the snapshot."""
    interactions = model.fit_result.interactions
    user_codes = _find_row_indices(interactions.users.ids, user_ids)
    item_indices_by_code = _find_row_indices(item_ids, interactions.items.ids).astype(np.uint32)

    get_model = model.broadcast_to_tasks()
    rankers = {_ListKind.MODEL: _BroadcastRanker(get_model, allows_repeats)}
    if allows_repeats:
        rankers[_ListKind.DISCOVERY] = _BroadcastRanker(get_model, allows_repeats=False)
    has_repurchases = BuyAgain.is_applicable(interactions) and interactions.scale.has_repeatable_actions
    if has_repurchases and model != BuyAgain():
        get_repurchase_model = _fit_repurchase_model(model).broadcast_to_tasks()
        rankers[_ListKind.REPURCHASE] = _BroadcastRanker(get_repurchase_model, allows_repeats=True)

    buffers: dict[_ListKind, _RankedListsBuffer] = defaultdict(_RankedListsBuffer)
    blocked_codes = np.flatnonzero(_find_row_indices(blocked_ids, interactions.items.ids) >= 0).astype(np.int32)
    engine = engines.get_current_engine()
    rank_block = partial(
        _rank_user_block, rankers, engine.broadcast_value(item_indices_by_code), engine.broadcast_value(blocked_codes)
    )
    title = Message("Precomputing candidates")
    for block_lists in map_user_blocks(rank_block, interactions, user_codes, user_ids, CANDIDATES_PER_USER, title):
        for kind, lists in block_lists.items():
            buffers[kind].append_rows(lists)
    model_lists = {kind: buffer.to_ranked_lists() for kind, buffer in buffers.items()}
    if has_repurchases:
        # If `model` is itself `buy-again`, its lists were not computed a second time.
        model_lists.setdefault(_ListKind.REPURCHASE, model_lists[_ListKind.MODEL])

    find_neighbors = partial(find_item_neighbors, interactions, _find_row_indices(interactions.items.ids, item_ids))
    neighbors = _rank_with_ineligible_items(find_neighbors, _NEIGHBORS_PER_ITEM, blocked_codes)
    model_lists[_ListKind.SIMILAR] = _reindex_items(neighbors, item_indices_by_code)
    if attribute_count := len(interactions.attributes):
        list_length = CANDIDATES_PER_USER + min(len(blocked_codes), _MAX_EXTRA_ATTRIBUTE_CANDIDATES)
        top_items = ByLabels(k=list_length).learn(interactions).top_items.slice_rows(0, attribute_count)
        model_lists[_ListKind.ATTRIBUTE] = _reindex_items(top_items.sort_by_value(), item_indices_by_code)
    return model_lists


def _rank_user_block(
    rankers: dict[_ListKind, _BroadcastRanker],
    get_item_indices_by_code: Callable[[], UInt32Array],
    get_blocked_codes: Callable[[], CodeArray],
    user_codes: CodeArray,
    user_ids: pa.Array,
) -> dict[_ListKind, RankedLists]:
    """Compute the lists of one block of users. Cold-start users get no candidates, so a scene's fallbacks apply."""
    interactions = rankers[_ListKind.MODEL].get_model().fit_result.interactions
    query = ScoringQuery.from_user_indices(interactions, user_codes, user_ids)
    matrices = {
        _ListKind.POSITIVE: query.histories.positive_items.with_values(IMPLICIT_ONES),
        _ListKind.NEGATIVE: query.histories.get_negative_items().with_values(IMPLICIT_ONES),
    }

    def rank_items(ranker: _BroadcastRanker, n: int, blocked_codes: CodeArray) -> CsrMatrix:
        blocked_ids = interactions.items.ids.take(blocked_codes) if len(blocked_codes) else None
        ranking = ranker.get_model().rank_items(query, n, {"repeats": ranker.allows_repeats, "block": blocked_ids})
        is_personalized = np.repeat(~ranking.is_fallback, ranking.item_scores.get_row_lengths())
        return ranking.item_scores.filter_entries(is_personalized)

    for kind, ranker in rankers.items():
        rank = partial(rank_items, ranker)
        matrices[kind] = _rank_with_ineligible_items(rank, CANDIDATES_PER_USER, get_blocked_codes())
    return {kind: _reindex_items(matrix, get_item_indices_by_code()) for kind, matrix in matrices.items()}


def _rank_with_ineligible_items(
    rank: Callable[[int, CodeArray], CsrMatrix], n: int, ineligible_codes: CodeArray
) -> CsrMatrix:
    """Return at least the top `n` eligible items of each row, and the ineligible ones among the top `n` of all items.

    Args:
        rank: Given a list length and the codes of the items to block, returns each row's top items in order.
        n: The number of eligible items per row.
        ineligible_codes: The codes of the ineligible items.
    """
    no_codes = ineligible_codes[:0]
    if len(ineligible_codes) <= n:  # A longer list costs less than a second pass.
        return rank(n + len(ineligible_codes), no_codes)
    top_items = rank(n, no_codes)
    parts = [top_items.filter_entries(np.isin(top_items.column_indices, ineligible_codes)), rank(n, ineligible_codes)]
    return CsrMatrix.from_entries(
        np.concatenate([part.get_row_indices() for part in parts]),
        np.concatenate([part.column_indices for part in parts]),
        np.concatenate([part.values for part in parts]),
        top_items.row_count,
        top_items.column_count,
    ).sort_by_value()


def _fit_repurchase_model(model: Model[Any]) -> BuyAgain:
    """Return a fitted `buy-again` model. Its state depends on no parameter, so that of an `auto` model is reused."""
    fit_result = model.fit_result
    if isinstance(model, Auto) and BuyAgain.name in fit_result.state.model_states:
        state = fit_result.state.model_states[BuyAgain.name]
        return BuyAgain().set_fit_result(FitResult(fit_result.interactions, state, fit_result.feedback))
    return BuyAgain().fit_interactions(fit_result.interactions)


def _compute_associated_items(item_ids: pa.Array, rules: pa.Table, blocked_ids: pa.Array) -> RankedLists:
    pair_rules = rules.filter(pc.equal(pc.list_value_length(rules["left"]), 1))
    antecedent_indices = _find_row_indices(item_ids, pc.list_flatten(pair_rules["left"]))
    consequent_indices = _find_row_indices(item_ids, pair_rules["right"])
    confidences = CsrMatrix.from_entries(
        antecedent_indices, consequent_indices, np.asarray(pair_rules["confidence"]), len(item_ids), len(item_ids)
    ).sort_by_value()

    def select_top_items(n: int, blocked_indices: CodeArray) -> CsrMatrix:
        unblocked = confidences.filter_entries(~np.isin(confidences.column_indices, blocked_indices))
        return unblocked.filter_entries(unblocked.get_positions_in_row() < n)

    ineligible_indices = _find_row_indices(item_ids, blocked_ids)
    return _normalize_rows(_rank_with_ineligible_items(select_top_items, _NEIGHBORS_PER_ITEM, ineligible_indices))


def _find_row_indices(all_ids: pa.Array, ids: pa.Array | pa.ChunkedArray) -> NDArray[np.int32]:
    """Return the position of each of `ids` in `all_ids`, or -1 where it is absent."""
    return np.asarray(pc.index_in(ids, all_ids).fill_null(-1))


def _reindex_items(matrix: CsrMatrix, item_indices_by_code: UInt32Array) -> RankedLists:
    """Convert the model's item codes to the snapshot's item indices, and normalize the scores."""
    return _normalize_rows(replace(matrix, column_indices=item_indices_by_code[matrix.column_indices]))


def _normalize_rows(matrix: CsrMatrix) -> RankedLists:
    """Divide the values of each row, which are in descending order, by the magnitude of the first."""
    if len(matrix.values):
        row_starts = matrix.offsets[matrix.get_row_indices()]  # One per entry.
        top_scores = np.abs(matrix.values[row_starts])
    else:
        top_scores = IMPLICIT_ONES
    scores = np.divide(matrix.values, np.where(top_scores > 0, top_scores, 1), dtype=np.float32)
    return RankedLists(matrix.offsets, matrix.column_indices, scores)
