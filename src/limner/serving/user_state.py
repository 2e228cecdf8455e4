"""The state of the requesting user: their row in the snapshot, plus the records that were queued since."""

from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import msgspec
import pyarrow as pa

from limner.analytics.privacy import merge_opt_out_update
from limner.data.events.record import DEVICE_ID_ROLES, IDENTITY_ROLES, OPT_OUT_ATTRIBUTE
from limner.data.identity.keys import build_identity_keys
from limner.data.identity.shared_ids import MAX_OWNERS_PER_CONTACT
from limner.serving.candidate_index import NO_USER_INDEX, CandidateIndex
from limner.storage.event_queue import EventQueue, RecordKind
from limner.storage.queued_rows import apply_attribute_update

_MAX_LINKED_KEYS = 20
_LINK_KINDS = (RecordKind.LINKS, RecordKind.LOGINS)
_decode_body = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(slots=True)
class UserState:
    """What is known about one user at request time. The default instance is an anonymous user.

    Attributes:
        key: The identity key in the request, such as `user:7`.
        user_index: The user's row in the snapshot, or `NO_USER_INDEX`.
        linked_user_indices: Other rows of the snapshot that were linked to this user after it was built.
        linked_keys: All identity keys of the user, beginning with `key`.
        recent_events: The bodies of the queued events that the snapshot lacks, in time order.
        attributes: The attribute values that were queued since the snapshot.
        opt_out_updates: The opt-out choices that were queued since the snapshot, by user index.
    """

    key: str | None = None
    user_index: int = NO_USER_INDEX
    linked_user_indices: list[int] = field(default_factory=list)
    linked_keys: list[str] = field(default_factory=list)
    recent_events: list[dict[str, Any]] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    opt_out_updates: dict[int, bool] = field(default_factory=dict)


def parse_user_key(raw_id: str, calling_code: int | None) -> str | None:
    """Convert an id from a request to an identity key, or to None if it is empty or a placeholder such as "guest".

    The id is a user id or an email address, unless it has a role prefix, as in `device:7`.

    Args:
        raw_id: The id as the caller sent it.
        calling_code: The country calling code for phone numbers that have none.
    """
    role, separator, value = raw_id.partition(":")
    if not separator or role not in IDENTITY_ROLES:
        role = "user"
        value = raw_id
    value = value.strip()
    if not value:
        return None
    key: str | None = build_identity_keys(role, pa.array([value]), calling_code)[0].as_py()
    return key


def parse_lookup_key(raw_id: str, calling_code: int | None) -> str | None:
    """A faster `parse_user_key` for reads. A placeholder may get a key too, under which nothing is ever stored."""
    needs_normalization = "@" in raw_id or (":" in raw_id and not raw_id.startswith(("user:", "device:")))
    if needs_normalization:
        return parse_user_key(raw_id, calling_code)
    return raw_id if ":" in raw_id else f"user:{raw_id}"


@dataclass(frozen=True)
class UserStateReader:
    """Reads user states by combining one snapshot with the event queue.

    Attributes:
        event_queue: The queue of the workspace.
        candidate_index: Maps identity keys to the snapshot's users and back.
        snapshot_keys: The `key` column of the snapshot's identity table.
        user_count: The number of users with a profile. Higher user indices have identity links only.
        last_compacted_sequence: The last queue sequence number that was compacted for the snapshot.
        as_of_us: The as-of time of the snapshot.
    """

    event_queue: EventQueue
    candidate_index: CandidateIndex
    snapshot_keys: pa.Array
    user_count: int
    last_compacted_sequence: int
    as_of_us: int

    def read_user_state(self, key: str, max_events: int) -> UserState:
        """Return the state of the user with `key`, with up to `max_events` recent events per linked key.

        Identity links are followed breadth first. An id that several users share is linked to none of them.
        """
        user_state = UserState(key)
        keys_by_user_index: dict[int, list[str]] = {}
        keys_to_visit = [key]
        for current_key in keys_to_visit:  # The list grows during the loop.
            records = self.event_queue.read_user_records(
                current_key, self.last_compacted_sequence, self.as_of_us, max_events
            )
            user_index = self.candidate_index.find_user_index(current_key)
            neighbor_keys = [_decode_body(body)["other"] for kind, body in records if kind in _LINK_KINDS]
            if self._is_shared_key(current_key, user_index, neighbor_keys):
                if current_key != key:
                    continue
                user_index = None
                neighbor_keys = []
            if user_index is not None and user_index >= 0 and user_index not in keys_by_user_index:
                has_single_key = len(self.candidate_index.user_key_row_indices.get_indices(user_index)) == 1
                keys_by_user_index[user_index] = [current_key] if has_single_key else self.get_user_keys(user_index)
                neighbor_keys += keys_by_user_index[user_index]
            user_state.linked_keys.append(current_key)
            new_keys = [other for other in dict.fromkeys(neighbor_keys) if other not in keys_to_visit]
            keys_to_visit += new_keys[: _MAX_LINKED_KEYS - len(keys_to_visit)]
            if records:
                _apply_records(user_state, records, NO_USER_INDEX if user_index is None else user_index)

        if user_indices := [index for index in keys_by_user_index if index < self.user_count]:
            # A user with an account takes precedence over one known only by devices.
            user_indices.sort(key=lambda index: _are_all_device_keys(keys_by_user_index[index]))
            user_state.user_index, *user_state.linked_user_indices = user_indices
        if user_state.attributes and len(user_state.linked_keys) > 1:  # The latest write under any key wins.
            for body in self.event_queue.read_user_updates(user_state.linked_keys, self.last_compacted_sequence):
                apply_attribute_update(user_state.attributes, _decode_body(body)["attributes"])
        user_state.recent_events.sort(key=itemgetter("time"))
        return user_state

    def get_user_keys(self, user_index: int) -> list[str]:
        """Return the identity keys of a user in the snapshot, up to the limit of linked keys."""
        row_indices = self.candidate_index.user_key_row_indices.get_indices(user_index)[:_MAX_LINKED_KEYS]
        return [self.snapshot_keys[row_index].as_py() for row_index in row_indices]

    def _is_shared_key(self, key: str, user_index: int | None, neighbor_keys: list[str]) -> bool:
        """Return whether `key` stands for several users, in the snapshot or by the links that were queued since."""
        if user_index == NO_USER_INDEX:
            return True
        if key.startswith(DEVICE_ID_ROLES):
            return self._is_shared_device(user_index, neighbor_keys)
        if not key.startswith(("email:", "phone:")):
            return False
        known_keys = [] if user_index is None else self.get_user_keys(user_index)
        accounts = {other for other in neighbor_keys if other.startswith("user:") and other not in known_keys}
        return len(accounts) + bool(known_keys) > MAX_OWNERS_PER_CONTACT

    def _is_shared_device(self, user_index: int | None, login_keys: list[str]) -> bool:
        """Return whether several users have used a device, counting its user in the snapshot and later logins.

        A snapshot user who is known only by devices does not count as a separate user.
        """
        users: set[int | str] = set()
        for login_key in login_keys:
            login_user_index = self.candidate_index.find_user_index(login_key)
            users.add(login_key if login_user_index is None else login_user_index)
        if user_index is not None and not _are_all_device_keys(self.get_user_keys(user_index)):
            users.add(user_index)
        return len(users) > 1


def _apply_records(user_state: UserState, records: list[tuple[str, str]], user_index: int) -> None:
    """Add the events and attribute updates in `records`, the (kind, JSON body) pairs of one identity key."""
    user_state.recent_events += [_decode_body(body) for kind, body in reversed(records) if kind == RecordKind.EVENTS]
    attributes: dict[str, str] = {}
    for kind, body in records:
        if kind == RecordKind.USERS:
            apply_attribute_update(attributes, _decode_body(body)["attributes"])
    if attributes:
        apply_attribute_update(user_state.attributes, attributes)
    if OPT_OUT_ATTRIBUTE in attributes:
        merge_opt_out_update(user_state.opt_out_updates, user_index, attributes[OPT_OUT_ATTRIBUTE])


def _are_all_device_keys(keys: list[str]) -> bool:
    return all(key.startswith(DEVICE_ID_ROLES) for key in keys)
