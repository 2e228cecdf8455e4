"""Finds the personal ids that other evidence shows to stand for several customers.

These are a guest account, such as the customer id 0, and a shared address, such as the store's own email address.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.data.events.record import DEVICE_ID_ROLES, IDENTITY_ROLES
from limner.data.identity.graph import MAX_LINKS_BY_ROLE, NodeArray, find_connected_components

_Mask = NDArray[np.bool_]

ZERO_USER_KEY = "user:0"
"""The id of guests in many shop systems, and of the first user in many data sets."""

MAX_CONTACTS_PER_CUSTOMER = 3
"""An id that stands with more email addresses or phone numbers in the log belongs to several customers."""

MAX_OWNERS_PER_CONTACT = 2
"""An email address or a phone number of more customers is shared."""

_MAX_GUEST_IDS = 5
"""If more ids exceed `MAX_CONTACTS_PER_CUSTOMER`, the contacts are those of recipients, and a higher limit applies."""

_ROLE_MAILBOX_PATTERN = (
    r"^email:(info|shop|store|sales?|orders?|admin|office|contact|hello|support|(customer.?)?service|pos|till|cashier|"
    r"reception|front.?desk|counter|walk.?in|customers?|kefu)\d*@"
)
_ACCOUNT, _EMAIL, _PHONE = map(IDENTITY_ROLES.index, ("user", "email", "phone"))
_DEVICE_CODES = list(map(IDENTITY_ROLES.index, DEVICE_ID_ROLES))


@dataclass(frozen=True)
class _DirectedLinks:
    """Each link of a graph in both directions, with the role code of each node."""

    role_codes: NDArray[np.int8]
    nodes: NodeArray
    neighbors: NodeArray

    def filter_links(self, mask: _Mask) -> "_DirectedLinks":
        return _DirectedLinks(self.role_codes, self.nodes[mask], self.neighbors[mask])

    def drop_nodes(self, is_dropped: _Mask) -> "_DirectedLinks":
        return self.filter_links(~(is_dropped[self.nodes] | is_dropped[self.neighbors]))

    def select_roles(self, node_roles: list[int], neighbor_roles: list[int]) -> "_DirectedLinks":
        has_node_role = np.isin(self.role_codes, node_roles)[self.nodes]
        return self.filter_links(has_node_role & np.isin(self.role_codes, neighbor_roles)[self.neighbors])

    def count_neighbors(self) -> NDArray[np.intp]:
        return np.bincount(self.nodes, minlength=len(self.role_codes))

    def find_components(self) -> NodeArray:
        return find_connected_components(len(self.role_codes), self.nodes, self.neighbors)

    def group_neighbors(self, groups: NodeArray) -> "_DirectedLinks":
        """Return the distinct links from each node to the `groups` of its neighbors, sorted by node."""
        node_count = len(self.role_codes)
        nodes, neighbors = np.divmod(
            np.unique(self.nodes.astype(np.int64) * node_count + groups[self.neighbors]), node_count
        )
        return _DirectedLinks(self.role_codes, nodes.astype(np.int32), neighbors.astype(np.int32))


def find_shared_ids(
    keys: pa.Array, role_codes: NDArray[np.int8], first_nodes: NodeArray, second_nodes: NodeArray, is_in_log: _Mask
) -> _Mask:
    """Return whether each node is an account, email address or phone number that stands for several customers.

    Args:
        keys: The identity key of each node.
        role_codes: The index in `IDENTITY_ROLES` of each node's role.
        first_nodes: One node of each distinct link.
        second_nodes: The other node of each link.
        is_in_log: Whether each link occurs in the events, rather than only in a file that asserts it.
    """
    is_shared = np.zeros(len(keys), bool)
    if not len(first_nodes):
        return is_shared
    links = _DirectedLinks(role_codes, np.append(first_nodes, second_nodes), np.append(second_nodes, first_nodes))
    if (zero_node := pc.index(keys, ZERO_USER_KEY).as_py()) >= 0:
        neighbor_counts = np.bincount(
            role_codes[links.neighbors[links.nodes == zero_node]], minlength=len(IDENTITY_ROLES)
        )
        has_many_devices = neighbor_counts[_DEVICE_CODES].max() > MAX_LINKS_BY_ROLE["user"]
        is_shared[zero_node] = has_many_devices or neighbor_counts[[_EMAIL, _PHONE]].max() > 1
    if not np.isin(role_codes, [_EMAIL, _PHONE]).any():
        return is_shared

    log_links = links.filter_links(np.tile(is_in_log, 2))
    email_counts = log_links.select_roles([_ACCOUNT], [_EMAIL]).count_neighbors()
    phone_counts = log_links.select_roles([_ACCOUNT, _EMAIL], [_PHONE]).count_neighbors()
    # An account with a single email address is one customer, whatever its phone numbers.
    account_contact_counts = np.where(email_counts == 1, 1, np.maximum(email_counts, phone_counts))
    is_shared |= _exceeds_contact_limit(np.where(role_codes == _ACCOUNT, account_contact_counts, 0))

    links = links.drop_nodes(is_shared).select_roles([_ACCOUNT, _EMAIL, _PHONE], [_ACCOUNT, _EMAIL, _PHONE])
    account_groups = links.select_roles([_ACCOUNT], [_ACCOUNT]).find_components()
    owner_links = links.select_roles([_EMAIL, _PHONE], [_ACCOUNT]).group_neighbors(account_groups)
    account_counts = owner_links.count_neighbors()
    is_shared |= (account_counts > MAX_OWNERS_PER_CONTACT) | _find_contacts_of_distinct_owners(owner_links)

    guest_phone_counts = np.where((role_codes == _EMAIL) & (account_counts == 0), phone_counts, 0)
    is_shared |= _exceeds_contact_limit(guest_phone_counts)
    suspects = np.flatnonzero((account_counts > 1) | (guest_phone_counts > MAX_OWNERS_PER_CONTACT))
    is_shared[suspects] |= np.asarray(pc.match_substring_regex(keys.take(suspects), _ROLE_MAILBOX_PATTERN))

    links = links.drop_nodes(is_shared)
    customer_groups = links.select_roles([_ACCOUNT, _EMAIL], [_ACCOUNT, _EMAIL]).find_components()
    phone_links = links.select_roles([_PHONE], [_ACCOUNT, _EMAIL]).group_neighbors(customer_groups)
    # Without an account, a phone number in the log is no proof that two email addresses are one customer.
    guest_links = log_links.drop_nodes(is_shared | (account_counts > 0)).select_roles([_PHONE], [_EMAIL])
    is_shared |= guest_links.group_neighbors(customer_groups).count_neighbors() > 1
    return is_shared | (phone_links.count_neighbors() > MAX_OWNERS_PER_CONTACT)


def _exceeds_contact_limit(contact_counts: NDArray[np.intp]) -> _Mask:
    exceeds_limit = contact_counts > MAX_CONTACTS_PER_CUSTOMER
    return exceeds_limit if exceeds_limit.sum() <= _MAX_GUEST_IDS else contact_counts > MAX_LINKS_BY_ROLE["user"]


def _find_contacts_of_distinct_owners(owner_links: _DirectedLinks) -> _Mask:
    """Return the contacts of two accounts that each have another email address, or phone number, of their own."""
    contacts = owner_links.nodes
    owners = owner_links.neighbors
    node_count = len(owner_links.role_codes)
    owner_counts = owner_links.count_neighbors()[contacts]
    paired_contacts = contacts[owner_counts == 2][::2]
    owner_pairs = owners[owner_counts == 2].reshape(-1, 2)
    is_shared = np.zeros(node_count, bool)
    for role_code in (_EMAIL, _PHONE):
        has_own_contact = np.zeros(node_count, bool)
        has_own_contact[owners[(owner_counts == 1) & (owner_links.role_codes[contacts] == role_code)]] = True
        is_shared[paired_contacts] |= has_own_contact[owner_pairs].all(axis=1)
    return is_shared
