"""Identity resolution: from tables of co-occurring ids to users with canonical ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Message, Text
from limner.common.threads import map_in_threads
from limner.data.events.record import IDENTITY_ROLES, TIMESTAMP_TYPE
from limner.data.identity.graph import NO_NODE, IdStatus, NodeArray, NodeOverride, group_nodes
from limner.data.identity.keys import (
    build_candidate_keys,
    build_identity_keys,
    encode_key_roles,
    find_equivalent_phone_keys,
)
from limner.data.identity.masking import are_mobile_numbers, build_canonical_user_ids
from limner.data.identity.shared_ids import find_shared_ids

_INT64_MAX = np.iinfo(np.int64).max
_UNKNOWN_TIME_US = _INT64_MAX  # sorts last, so a minimum ignores it
_NODE_BITS = 32  # a pair of nodes is packed into one int64, so that one sort groups equal pairs
_GROUP_NUMBERS_PER_NODE = 2  # see `NodeGrouping.user_groups`

_NodesByRole = dict[str, NodeArray]
_OptionalTimes = NDArray[np.int64] | None


class IdentityOverride(msgspec.Struct, frozen=True):
    """A manual merge or split of two keys. A split without `second_key` detaches `first_key` from all other keys."""

    is_merge: bool
    first_key: str
    second_key: str | None


@dataclass(frozen=True)
class IdentityGraph:
    """The result of identity resolution. The column names of both tables are stored in snapshots.

    Attributes:
        ids: One row per node: its `key`, its canonical user id `person` or null, its `IdStatus` as `status`, and
            `name`, which is True for the canonical key of each user.
        links: One row per pair of co-occurring ids: the nodes `first` and `second`, the earliest time `since`, the
            index of the first `source` table, and `held`, which is True if the link was accepted.
        source_nodes: For each source table and each of its id columns, the node of each row, or -1.
    """

    ids: pa.Table
    links: pa.Table
    source_nodes: list[_NodesByRole]

    def get_notes(self) -> list[Text]:
        """Return notes on the ids that could not be assigned to a user."""
        counts = np.bincount(np.asarray(self.ids["status"]), minlength=len(IdStatus))
        templates = {
            IdStatus.SHARED: Message("Devices and cookies shared by several users, and so not merged: {count:,}."),
            IdStatus.OVERLINKED: Message("Ids with implausibly many links, which are ignored: {count:,}."),
        }
        return [
            template.with_arguments(count=int(counts[status]))
            for status, template in templates.items()
            if counts[status]
        ]


class _DistinctLinks(NamedTuple):
    first_nodes: NodeArray
    second_nodes: NodeArray
    earliest_times_us: NDArray[np.int64]
    source_indices: NDArray[np.int32]


class _EncodedColumn(NamedTuple):
    """The keys of the distinct raw ids of a role, and each row's index into them, or -1."""

    keys: pa.Array
    key_indices: NDArray[np.int32]


def resolve_identities(
    sources: Sequence[pa.Table],
    overrides: Sequence[IdentityOverride] = (),
    *,
    previous_canonical_keys: pa.Array | None = None,
    secret: bytes | None = None,
    calling_code: int | None = None,
) -> IdentityGraph:
    """Group ids into users, and choose the canonical id of each user.

    The canonical key is the one whose role comes first in `IDENTITY_ROLES`. Ties go to the key that the latest merge
    kept, then to one of `previous_canonical_keys`, then to the first seen, then to the first in sort order.

    Args:
        sources: Tables in which each row links its ids. The columns are any of `IDENTITY_ROLES`, `alias` for ids of
            unknown role, and `time`. The first table holds the events.
        overrides: Manual merges and splits, applied in order. Those with unknown keys are ignored.
        previous_canonical_keys: The canonical keys of the previous build, which keeps user ids stable.
        secret: The key of the hash in masked user ids. Without it, no id is masked.
        calling_code: The country calling code of phone numbers in national format.
    """
    keys, source_nodes = _encode_nodes(sources, calling_code)
    source_times_us = [_get_times_us(table) for table in sources]
    links = _add_phone_links(_find_distinct_links(source_nodes, source_times_us), sources, keys, calling_code)
    node_overrides = _encode_overrides(overrides, keys, calling_code)
    role_codes = np.asarray(encode_key_roles(keys)).astype(np.int8)
    is_shared = find_shared_ids(keys, role_codes, links.first_nodes, links.second_nodes, links.source_indices == 0)
    grouping = group_nodes(role_codes, links.first_nodes, links.second_nodes, is_shared, node_overrides)

    sort_keys = [
        role_codes.astype(np.int64),
        _rank_preferred_keys(keys, previous_canonical_keys, node_overrides),
        _find_first_seen_times(len(keys), source_nodes, source_times_us),
    ]
    is_canonical = _choose_canonical_keys(keys, grouping.user_groups, sort_keys)
    mask_mobile_user_ids = secret is not None and are_mobile_numbers(keys)
    canonical_user_ids = build_canonical_user_ids(keys.filter(is_canonical), secret, mask_mobile_user_ids)
    user_index_by_group = np.full(_GROUP_NUMBERS_PER_NODE * len(keys) + 1, -1)  # the extra element maps NO_NODE to -1
    user_index_by_group[grouping.user_groups[is_canonical]] = np.arange(is_canonical.sum())
    user_indices = user_index_by_group[grouping.user_groups]

    id_columns = {
        "key": keys,
        "person": canonical_user_ids.take(pa.array(user_indices, mask=user_indices < 0)),
        "status": grouping.status,
        "name": is_canonical,
    }
    link_times = pa.array(links.earliest_times_us, mask=links.earliest_times_us == _UNKNOWN_TIME_US)
    link_columns = {
        "first": links.first_nodes,
        "second": links.second_nodes,
        "since": link_times.cast(TIMESTAMP_TYPE),
        "source": links.source_indices,
        "held": grouping.accepted_links,
    }
    return IdentityGraph(pa.table(id_columns), pa.table(link_columns), source_nodes)


def _encode_nodes(sources: Sequence[pa.Table], calling_code: int | None) -> tuple[pa.Array, list[_NodesByRole]]:
    """Return the distinct keys, which are the nodes, and `IdentityGraph.source_nodes`."""
    roles = [role for role in (*IDENTITY_ROLES, "alias") if any(role in table.column_names for table in sources)]
    encoded_columns = map_in_threads(partial(_encode_role, sources, calling_code), roles)
    columns = dict(zip(roles, encoded_columns, strict=True))
    if "alias" in columns:
        known_keys = pa.chunked_array([columns[role].keys for role in roles if role != "alias"], pa.string())
        alias_keys = _infer_alias_keys(columns["alias"].keys, known_keys, calling_code)
        columns["alias"] = columns["alias"]._replace(keys=alias_keys)

    # Distinct raw ids can have equal keys only in some roles, so only those roles are deduplicated again.
    colliding_roles = [role for role in roles if "alias" in roles or _may_have_duplicate_keys(role, columns[role].keys)]
    colliding_keys = pa.chunked_array([columns[role].keys for role in colliding_roles], pa.string())
    deduplicated = pc.dictionary_encode(colliding_keys).combine_chunks()
    remaining_colliding_nodes = np.asarray(deduplicated.indices.fill_null(-1))
    key_chunks = [deduplicated.dictionary]

    source_nodes: list[_NodesByRole] = [{} for _ in sources]
    for role, (keys, key_indices) in columns.items():
        if role in colliding_roles:
            key_nodes, remaining_colliding_nodes = np.split(remaining_colliding_nodes, [len(keys)])
        else:
            is_valid = np.asarray(keys.is_valid())
            first_node = sum(map(len, key_chunks))
            key_nodes = np.where(is_valid, first_node + is_valid.cumsum() - 1, NO_NODE)
            key_chunks.append(keys.drop_null())
        remaining_row_nodes = np.append(key_nodes, NO_NODE).astype(np.int32)[key_indices]
        for nodes_by_role, table in zip(source_nodes, sources, strict=True):
            if role in table.column_names:
                nodes_by_role[role], remaining_row_nodes = np.split(remaining_row_nodes, [len(table)])
    return pa.concat_arrays(key_chunks), source_nodes


def _encode_role(sources: Sequence[pa.Table], calling_code: int | None, role: str) -> _EncodedColumn:
    """Encode the column `role` of all `sources`, normalizing each distinct id once. Aliases stay raw."""
    chunks = [chunk for table in sources if role in table.column_names for chunk in table[role].chunks]
    encoded = pc.dictionary_encode(pa.chunked_array(chunks, pa.string())).combine_chunks()
    keys = encoded.dictionary if role == "alias" else build_identity_keys(role, encoded.dictionary, calling_code)
    return _EncodedColumn(keys, np.asarray(encoded.indices.fill_null(-1)))


def _infer_alias_keys(aliases: pa.Array, known_keys: pa.ChunkedArray, calling_code: int | None) -> pa.Array:
    """Return each alias's key: by its role prefix, else its first candidate in `known_keys`, else as a user id."""
    prefixed_keys, *candidate_keys = build_candidate_keys(aliases, calling_code)
    known_candidates = (pc.if_else(pc.is_in(keys, known_keys), keys, None) for keys in candidate_keys)
    return pc.coalesce(prefixed_keys, *known_candidates, candidate_keys[0])


def _may_have_duplicate_keys(role: str, keys: pa.Array) -> bool:
    return role in ("email", "phone") or (role == "user" and pc.starts_with(keys, "email:").true_count > 0)


def _get_times_us(table: pa.Table) -> _OptionalTimes:
    if "time" not in table.column_names:
        return None
    return np.asarray(table["time"].cast(pa.int64()).fill_null(_UNKNOWN_TIME_US))


def _find_distinct_links(source_nodes: list[_NodesByRole], source_times_us: list[_OptionalTimes]) -> _DistinctLinks:
    """Return each pair of nodes that share a row, with the pair's earliest time and first source."""
    pair_chunks = [np.empty(0, np.int64)]
    time_chunks = [np.empty(0, np.int64)]
    source_chunks = [np.empty(0, np.int32)]
    for source_index, (nodes_by_role, times_us) in enumerate(zip(source_nodes, source_times_us, strict=True)):
        for left_nodes, right_nodes in combinations(nodes_by_role.values(), 2):
            is_link = (left_nodes >= 0) & (right_nodes >= 0) & (left_nodes != right_nodes)
            lower_nodes = np.minimum(left_nodes, right_nodes)[is_link]
            upper_nodes = np.maximum(left_nodes, right_nodes)[is_link]
            link_count = len(lower_nodes)
            pair_chunks.append((lower_nodes.astype(np.int64) << _NODE_BITS) | upper_nodes)
            time_chunks.append(np.full(link_count, _UNKNOWN_TIME_US) if times_us is None else times_us[is_link])
            source_chunks.append(np.full(link_count, source_index, np.int32))
    pair_keys = np.concatenate(pair_chunks)
    order = np.argsort(pair_keys)
    pair_keys = pair_keys[order]
    run_starts = np.flatnonzero(np.diff(pair_keys, prepend=-1))
    distinct_keys = pair_keys[run_starts]
    return _DistinctLinks(
        first_nodes=(distinct_keys >> _NODE_BITS).astype(np.int32),
        second_nodes=distinct_keys.astype(np.int32),  # the cast keeps the low bits
        earliest_times_us=np.minimum.reduceat(np.concatenate(time_chunks)[order], run_starts),
        source_indices=np.minimum.reduceat(np.concatenate(source_chunks)[order], run_starts),
    )


def _add_phone_links(
    links: _DistinctLinks, sources: Sequence[pa.Table], keys: pa.Array, calling_code: int | None
) -> _DistinctLinks:
    """Link each phone number of uncertain country to its international spelling, if `sources` contain one."""
    chunks = [chunk for table in sources if "phone" in table.column_names for chunk in table["phone"].chunks]
    raw_numbers = pa.chunked_array(chunks, pa.string())
    if not pc.any(pc.match_substring_regex(raw_numbers, r"^\W*(\+|00)")).as_py():
        return links
    key_pairs = find_equivalent_phone_keys(raw_numbers.unique(), calling_code)
    if not len(key_pairs[0]):
        return links
    first_nodes, second_nodes = np.unique([np.asarray(pc.index_in(side, keys)) for side in key_pairs], axis=1)
    return _DistinctLinks(
        np.append(links.first_nodes, first_nodes),
        np.append(links.second_nodes, second_nodes),
        np.append(links.earliest_times_us, np.full(len(first_nodes), _UNKNOWN_TIME_US)),
        np.append(links.source_indices, np.zeros(len(first_nodes), np.int32)),
    )


def _encode_overrides(
    overrides: Sequence[IdentityOverride], keys: pa.Array, calling_code: int | None
) -> list[NodeOverride]:
    """Translate the keys of `overrides` to nodes, dropping the overrides that have an unknown key."""

    def find_node(key: str | None) -> int:
        if key is None:
            return NO_NODE
        node = int(pc.index(keys, key).as_py())
        if node < 0 and key.startswith("phone:"):  # It was stored when the number had no default region.
            (current_key,) = build_identity_keys("phone", pa.array([key.removeprefix("phone:")]), calling_code)
            node = int(pc.index(keys, current_key).as_py())
        return node

    node_overrides = []
    for override in overrides:
        first_node = find_node(override.first_key)
        second_node = find_node(override.second_key)
        if first_node >= 0 and (second_node >= 0 or not override.second_key):
            node_overrides.append(NodeOverride(override.is_merge, first_node, second_node))
    return node_overrides


def _rank_preferred_keys(
    keys: pa.Array, previous_canonical_keys: pa.Array | None, overrides: list[NodeOverride]
) -> NDArray[np.int64]:
    """Rank the keys, lowest first: those kept by merges, latest first, then previous canonical keys, then the rest."""
    ranks = np.ones(len(keys), np.int64)
    if previous_canonical_keys is not None:
        ranks[np.asarray(pc.is_in(keys, previous_canonical_keys))] = 0
    for position, override in enumerate(overrides, start=1):
        if override.is_merge:
            ranks[override.first] = -position
    return ranks


def _find_first_seen_times(
    node_count: int, source_nodes: list[_NodesByRole], source_times_us: list[_OptionalTimes]
) -> NDArray[np.int64]:
    first_seen_us = np.full(node_count, _UNKNOWN_TIME_US)
    for nodes_by_role, times_us in zip(source_nodes, source_times_us, strict=True):
        if times_us is not None:
            for nodes in nodes_by_role.values():
                has_node = nodes >= 0
                np.minimum.at(first_seen_us, nodes[has_node], times_us[has_node])
    return first_seen_us


def _choose_canonical_keys(
    keys: pa.Array, user_groups: NodeArray, sort_keys: list[NDArray[np.int64]]
) -> NDArray[np.bool_]:
    """Return a mask with one node per user: the lowest by each of `sort_keys` in turn, and finally by its key."""
    candidates = np.flatnonzero(user_groups >= 0)
    for sort_key in [*sort_keys, None]:
        groups = user_groups[candidates]
        is_tied = np.bincount(groups, minlength=1)[groups] > 1
        if not is_tied.any():
            break
        tied_nodes = candidates[is_tied]
        tied_groups = groups[is_tied]
        if sort_key is None:
            values = np.asarray(pc.rank(keys.take(tied_nodes))).astype(np.int64)
        else:
            values = sort_key[tied_nodes]
        minimum_by_group = np.full(_GROUP_NUMBERS_PER_NODE * len(keys), _INT64_MAX)
        np.minimum.at(minimum_by_group, tied_groups, values)
        candidates = np.concatenate((candidates[~is_tied], tied_nodes[values == minimum_by_group[tied_groups]]))
    is_canonical = np.zeros(len(keys), bool)
    is_canonical[candidates] = True
    return is_canonical
