"""Grouping of ids into users, on a graph whose nodes are ids and whose links are co-occurrences.

Linked personal ids (accounts, email addresses, phone numbers and open ids) belong to one user. Devices and cookies are
attached to a user, but never merge two users. The result does not depend on the order of the links.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from limner.data.events.record import DEVICE_ID_ROLES, IDENTITY_ROLES, PERSONAL_ID_ROLES

if TYPE_CHECKING:
    from scipy.sparse import csr_array

NodeArray = NDArray[np.int32]
_Mask = NDArray[np.bool_]

NO_NODE = -1

MAX_LINKS_BY_ROLE = dict.fromkeys(PERSONAL_ID_ROLES, 5) | dict.fromkeys(("user", *DEVICE_ID_ROLES), 20)
"""An id with more links to personal ids of one role is overlinked: probably a store's, an employee's or a fake id."""

MAX_PERSONAL_IDS_PER_USER = 100
"""The links of a connected component with more personal ids are rejected."""

# A user may have any number of cookies, but a device id with hundreds of them is not a real device.
_DEVICE_LINK_LIMIT_FACTOR = 10
_ACCOUNT_ROLE_CODE = IDENTITY_ROLES.index("user")


class IdStatus(IntEnum):
    """How an id relates to users. The values are stored in snapshots."""

    EXCLUSIVE = 0
    """The id belongs to one user."""
    SHARED = 1
    """A device or cookie of several users."""
    OVERLINKED = 2
    """The id has implausibly many links, all of which are rejected."""


@dataclass(frozen=True)
class NodeOverride:
    """A manual merge or split of two nodes. A split whose `second` is `NO_NODE` detaches `first` from all nodes."""

    is_merge: bool
    first: int
    second: int


@dataclass(frozen=True)
class NodeGrouping:
    """The result of `group_nodes`.

    Attributes:
        user_groups: For each node, a number below twice the node count that all nodes of its user share, or `NO_NODE`.
        status: The `IdStatus` of each node.
        accepted_links: Whether each input link was accepted.
    """

    user_groups: NodeArray
    status: NDArray[np.int8]
    accepted_links: _Mask


class _Links(NamedTuple):
    """Parallel arrays with the two nodes of each link, and whether the link is currently accepted."""

    first: NodeArray
    second: NodeArray
    is_accepted: _Mask


def group_nodes(
    role_codes: NDArray[np.int8],
    first_nodes: NodeArray,
    second_nodes: NodeArray,
    is_shared: _Mask,
    overrides: list[NodeOverride],
) -> NodeGrouping:
    """Group the nodes of an identity graph into users.

    Args:
        role_codes: The index in `IDENTITY_ROLES` of each node's role.
        first_nodes: One node of each link. Links are distinct, and none connects a node to itself.
        second_nodes: The other node of each link.
        is_shared: Whether each node is a personal id that stands for several customers. It gets no user.
        overrides: Manual merges and splits, applied in order.
    """
    is_personal = role_codes < len(PERSONAL_ID_ROLES)
    is_account = role_codes == _ACCOUNT_ROLE_CODE
    is_overlinked = is_shared | _find_overlinked_nodes(role_codes, is_personal, first_nodes, second_nodes)
    is_accepted = ~(is_overlinked[first_nodes] | is_overlinked[second_nodes])
    links = _Links(first_nodes, second_nodes, is_accepted)
    personal_groups = _group_personal_nodes(is_personal, links)

    is_in_oversized_group = np.bincount(personal_groups, minlength=1)[personal_groups] > MAX_PERSONAL_IDS_PER_USER
    has_oversized_groups = is_in_oversized_group.any()
    if has_oversized_groups:
        is_overlinked |= is_in_oversized_group & ~is_account
        is_personal_link = is_personal[first_nodes] & is_personal[second_nodes]
        is_rejected = is_overlinked[first_nodes] | is_overlinked[second_nodes]
        is_rejected |= is_personal_link & is_in_oversized_group[first_nodes]
        links = links._replace(is_accepted=is_accepted & ~is_rejected)

    for override in overrides:
        links = _apply_override(override, is_personal, links)
    if overrides or has_oversized_groups:
        personal_groups = _group_personal_nodes(is_personal, links)

    device_groups = _group_device_nodes(is_personal, personal_groups, links)
    user_groups = np.where(is_personal, personal_groups, device_groups).astype(np.int32)
    status = np.where(user_groups == NO_NODE, IdStatus.SHARED, IdStatus.EXCLUSIVE).astype(np.int8)
    for override in overrides:
        if override.is_merge:
            is_overlinked[[override.first, override.second]] = False
    status[is_overlinked] = IdStatus.OVERLINKED
    user_groups[is_overlinked & (is_shared | ~is_account)] = NO_NODE  # any other account remains a user of its own
    return NodeGrouping(user_groups, status, links.is_accepted[: len(first_nodes)])


def find_connected_components(node_count: int, first_nodes: NodeArray, second_nodes: NodeArray) -> NodeArray:
    """Return the component number of each node of the undirected graph with the given links."""
    if not len(first_nodes):
        return np.arange(node_count, dtype=np.int32)

    from scipy.sparse.csgraph import connected_components  # deferred to keep start-up fast

    adjacency = _build_adjacency_matrix(node_count, first_nodes, second_nodes)
    _, component_numbers = connected_components(adjacency, directed=False)
    return np.asarray(component_numbers)


def _find_overlinked_nodes(
    role_codes: NDArray[np.int8], is_personal: _Mask, first_nodes: NodeArray, second_nodes: NodeArray
) -> _Mask:
    node_count = len(role_codes)
    link_limits = np.array([MAX_LINKS_BY_ROLE[role] for role in IDENTITY_ROLES])[role_codes]
    nodes = np.concatenate((first_nodes, second_nodes))
    neighbors = np.concatenate((second_nodes, first_nodes))
    has_high_degree = (np.bincount(nodes, minlength=node_count) > link_limits)[nodes]
    nodes = nodes[has_high_degree]
    neighbor_roles = role_codes[neighbors[has_high_degree]]
    is_overlinked = np.zeros(node_count, bool)
    for role_code, role in enumerate(IDENTITY_ROLES):
        link_counts = np.bincount(nodes[neighbor_roles == role_code], minlength=node_count)
        if role in PERSONAL_ID_ROLES:
            is_overlinked |= link_counts > link_limits
        else:
            is_overlinked |= ~is_personal & (link_counts > _DEVICE_LINK_LIMIT_FACTOR * link_limits)
    return is_overlinked


def _match_personal_links(is_personal: _Mask, links: _Links) -> _Mask:
    """Return whether each link is accepted and connects two personal ids."""
    return np.asarray(links.is_accepted & is_personal[links.first] & is_personal[links.second])


def _group_personal_nodes(is_personal: _Mask, links: _Links) -> NodeArray:
    is_personal_link = _match_personal_links(is_personal, links)
    return find_connected_components(len(is_personal), links.first[is_personal_link], links.second[is_personal_link])


def _group_device_nodes(is_personal: _Mask, personal_groups: NodeArray, links: _Links) -> NodeArray:
    """Return the user group of each device or cookie, or `NO_NODE` if it is shared.

    Linked devices and cookies form a cluster. A node belongs to the only user of its cluster, or else to the only user
    that it is linked to directly. A cluster without any user becomes an anonymous user.
    """
    node_count = len(is_personal)
    is_device_link = links.is_accepted & ~is_personal[links.first] & ~is_personal[links.second]
    clusters = find_connected_components(node_count, links.first[is_device_link], links.second[is_device_link])

    is_ownership_link = links.is_accepted & (is_personal[links.first] != is_personal[links.second])
    first_nodes = links.first[is_ownership_link]
    second_nodes = links.second[is_ownership_link]
    is_first_personal = is_personal[first_nodes]
    devices = np.where(is_first_personal, second_nodes, first_nodes)
    owners = personal_groups[np.where(is_first_personal, first_nodes, second_nodes)]

    cluster_owners, cluster_has_owner = _find_unique_owners(node_count, clusters[devices], owners)
    direct_owners, _ = _find_unique_owners(node_count, devices, owners)
    unique_owners = np.maximum(cluster_owners[clusters], direct_owners)  # equal, unless one is NO_NODE
    anonymous_groups = node_count + clusters  # the offset keeps them distinct from the personal groups
    return np.where(cluster_has_owner[clusters], unique_owners, anonymous_groups)


def _find_unique_owners(node_count: int, owned_nodes: NodeArray, owners: NodeArray) -> tuple[NodeArray, _Mask]:
    """Return each node's owner, or `NO_NODE` unless it has exactly one; and whether it has any owner."""
    owner_by_node = np.full(node_count, NO_NODE, np.int32)
    owner_by_node[owned_nodes] = owners
    has_owner = owner_by_node != NO_NODE
    has_conflict = owner_by_node[owned_nodes] != owners
    owner_by_node[owned_nodes[has_conflict]] = NO_NODE
    return owner_by_node, has_owner


def _apply_override(override: NodeOverride, is_personal: _Mask, links: _Links) -> _Links:
    """Return `links` after one manual merge or split. A merge appends a link."""
    if override.second == NO_NODE:
        is_incident = (links.first == override.first) | (links.second == override.first)
        return links._replace(is_accepted=links.is_accepted & ~is_incident)

    # If either node is a device, it becomes the target.
    if is_personal[override.first]:
        source, target = override.first, override.second
    else:
        source, target = override.second, override.first
    touches_target = (links.first == target) | (links.second == target)
    neighbors = np.where(links.first == target, links.second, links.first)

    if override.is_merge:
        is_accepted = links.is_accepted
        if not is_personal[target]:  # the device loses its other users
            is_accepted = is_accepted & ~(touches_target & is_personal[neighbors])
        return _Links(
            np.append(links.first, np.int32(source)),
            np.append(links.second, np.int32(target)),
            np.append(is_accepted, True),
        )

    if is_personal[target]:
        is_cut = _find_separating_links(source, target, is_personal, links)
    else:
        personal_groups = _group_personal_nodes(is_personal, links)
        is_source_user = personal_groups[neighbors] == personal_groups[source]
        is_cut = touches_target & (is_source_user | ~is_personal[neighbors])
    return links._replace(is_accepted=links.is_accepted & ~is_cut)


def _find_separating_links(source: int, target: int, is_personal: _Mask, links: _Links) -> _Mask:
    """Return the links to cut to separate two personal ids.

    Every other personal id stays with the nearer of the two. An equidistant id, such as a shared phone number, stays
    with neither.
    """
    from scipy.sparse.csgraph import dijkstra  # deferred to keep start-up fast

    is_personal_link = _match_personal_links(is_personal, links)
    adjacency = _build_adjacency_matrix(len(is_personal), links.first[is_personal_link], links.second[is_personal_link])
    source_distances, target_distances = dijkstra(adjacency, directed=False, indices=[source, target], unweighted=True)
    if not np.isfinite(source_distances[target]):
        return np.zeros(len(links.first), bool)
    # 1 if a node is nearer to `source`, -1 if it is nearer to `target`, and 0 if it is equidistant.
    sides = (source_distances < target_distances).astype(int) - (source_distances > target_distances)
    return np.asarray(is_personal_link & (sides[links.first] != sides[links.second]))


def _build_adjacency_matrix(node_count: int, first_nodes: NodeArray, second_nodes: NodeArray) -> "csr_array":
    from scipy.sparse import csr_array  # deferred to keep start-up fast

    return csr_array((np.ones(len(first_nodes)), (first_nodes, second_nodes)), shape=(node_count, node_count))
