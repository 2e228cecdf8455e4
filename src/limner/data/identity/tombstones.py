"""Tombstones: keyed hashes that identify erased users without storing their ids.

A *marker* is a string whose hash can be a tombstone: an identity key, or the result of a `build_*_markers` function.
Their formats must not change, because the hashes are stored.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.data.events.record import CONTEXT_PREFIX, DEVICE_ID_ROLES, IDENTITY_ROLES
from limner.data.identity.keys import build_candidate_keys, build_frozen_phone_keys, build_identity_keys
from limner.data.identity.masking import compute_fingerprints, create_fingerprinter
from limner.data.identity.phone_numbers import format_national_numbers
from limner.data.identity.shared_ids import ZERO_USER_KEY

_Mask = NDArray[np.bool_]

_LINE_SEPARATOR_PATTERNS = (r"""[\s,;|"'{}\[\]=<>]+|::""", r"""\s*(?:[,;|"\t]|::)\s*""", r"""[\s,;|"'{}\[\]=<>:]+""")
"""A raw line is tokenized with each of these, because an id may contain a colon or a space."""

# An email address, at least nine digits, or letters mixed with digits.
_DISTINCTIVE_ID_PATTERN = r"@|(\d\D*){9}|[A-Za-z].*\d|\d.*[A-Za-z]"
_MIN_DISTINCTIVE_ID_BYTES = 5
_UNICODE_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")


def build_user_markers(canonical_user_ids: pa.Array) -> pa.Array:
    """Return the markers that identify users in snapshots."""
    return pc.binary_join_element_wise("person", canonical_user_ids, ":")


def build_visit_markers(device_keys: pa.Array, times: pa.Array) -> pa.Array:
    """Return the markers of single timestamps on shared devices, whose other events belong to other users."""
    return pc.binary_join_element_wise(device_keys, times.cast(pa.int64()).cast(pa.string()), "@")


def build_visit_marker(device_key: str, time_us: int) -> str:
    """Return one marker of `build_visit_markers`."""
    return f"{device_key}@{time_us}"


def build_shared_device_markers(device_keys: pa.Array) -> pa.Array:
    """Return the markers of devices that have visit markers."""
    return pc.binary_join_element_wise("shared", device_keys, ":")


def build_context_markers(erased_keys: pa.Array, ids: pa.Table) -> pa.Array:
    """Return the markers that let an import recognize `erased_keys` without the rest of the workspace.

    They are the national format of each phone number, which stays valid if the default region changes, and the guest
    accounts in `ids`, an `IdentityGraph.ids` table, whose rows belong to their email address or phone number.
    """
    numbers = [key.removeprefix("phone:") for key in erased_keys.to_pylist() if key.startswith("phone:+")]
    national_keys = build_frozen_phone_keys(pa.array(format_national_numbers(numbers), pa.string()), None)
    unowned_keys = ids["key"].filter(ids["person"].is_null()).combine_chunks()
    guest_markers = _build_guest_markers(unowned_keys.filter(pc.starts_with(unowned_keys, "user:")))
    return pa.concat_arrays([national_keys.drop_null(), guest_markers])


def _build_guest_markers(user_keys: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("guest", user_keys, ":")


@dataclass(frozen=True)
class Tombstones:
    """The tombstones of a workspace. An instance is falsy if it has none.

    Attributes:
        secret: The key of the hashes.
        hashes: The fingerprints of the erased markers.
        calling_code: The country calling code of phone numbers in national format.
    """

    secret: bytes
    hashes: pa.Array
    calling_code: int | None

    def __bool__(self) -> bool:
        return len(self.hashes) > 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Tombstones, (self.secret, self.hashes, self.calling_code)  # the cached hasher cannot be pickled

    def contains_marker(self, marker: str) -> bool:
        """Return whether one `marker` has a tombstone. It is fast enough to call on every request."""
        return bool(self._hash_set) and self._fingerprinter(marker) in self._hash_set

    def match_markers(self, markers: pa.Array) -> _Mask:
        """Return whether each of `markers` has a tombstone."""
        return np.asarray(pc.is_in(compute_fingerprints(self.secret, markers), self.hashes))

    def scrub_table(self, table: pa.Table) -> tuple[pa.Table, _Mask]:
        """Return `table` with erased ids set to null, and a mask of the rows to delete.

        A row is deleted if it has an erased id, unless a personal id of higher precedence attributes it to another
        user. A context value that contains an erased id is also set to null.
        """
        should_delete = np.zeros(len(table), bool)
        if not self:
            return table, should_delete
        has_personal_id = np.zeros(len(table), bool)  # in the roles processed so far
        for role in (*IDENTITY_ROLES, "alias", "contact"):
            if role not in table.column_names:
                continue
            encoded = pc.dictionary_encode(table[role]).combine_chunks()
            key_indices = np.asarray(encoded.indices.fill_null(-1))
            key_role = role if role in IDENTITY_ROLES else "user"
            keys = build_identity_keys(key_role, encoded.dictionary, self.calling_code)
            is_erased_key = self._match_any_role(encoded.dictionary) if role == "alias" else self.match_markers(keys)
            if role == "phone":
                is_erased_key = is_erased_key | self._match_frozen_phone_keys(encoded.dictionary)
            elif role == "user":
                key_indices = np.where(self._find_guest_rows(table, keys, key_indices), -1, key_indices)
            is_erased = _expand_to_rows(is_erased_key, key_indices)
            if role in IDENTITY_ROLES:
                should_delete |= is_erased & ~has_personal_id
            else:
                should_delete |= is_erased

            if role not in DEVICE_ID_ROLES:
                has_personal_id |= _expand_to_rows(np.asarray(keys.is_valid()), key_indices)
            elif "time" in table.column_names:
                has_erased_visits = _expand_to_rows(self.match_markers(build_shared_device_markers(keys)), key_indices)
                row_indices = np.flatnonzero(has_erased_visits & ~has_personal_id)
                visit_times = table["time"].take(row_indices).combine_chunks()
                visit_markers = build_visit_markers(keys.take(key_indices[row_indices]), visit_times)
                should_delete[row_indices] |= self.match_markers(visit_markers)
            table = table.set_column(table.column_names.index(role), role, pc.if_else(is_erased, None, table[role]))
        return self._scrub_context_columns(table), should_delete

    def match_lines(self, lines: pa.Array) -> _Mask:
        """Return whether each raw line, such as a rejected row, has a token that may be an erased id."""
        is_match = np.zeros(len(lines), bool)
        if not self:
            return is_match
        if pc.match_substring(lines, "\\u").true_count:  # JSON escapes non-ASCII characters
            lines = pa.array([_UNICODE_ESCAPES.sub(_decode_unicode_escapes, line) for line in lines.to_pylist()])
        for separator_pattern in _LINE_SEPARATOR_PATTERNS:
            token_lists = pc.split_pattern_regex(lines, separator_pattern)
            # An export may write the id 17850 as "17850.0".
            tokens = pc.replace_substring_regex(token_lists.flatten(), r"^(\d+)\.0+$", r"\1")
            encoded = pc.dictionary_encode(tokens)
            is_erased_token = self._match_any_role(encoded.dictionary)[np.asarray(encoded.indices)]
            line_indices = np.asarray(pc.list_parent_indices(token_lists))
            is_match[line_indices[is_erased_token]] = True
        return is_match

    @cached_property
    def _hash_set(self) -> frozenset[str]:
        return frozenset(self.hashes.to_pylist())

    @cached_property
    def _fingerprinter(self) -> Callable[[str], str]:
        return create_fingerprinter(self.secret)

    def _find_guest_rows(self, table: pa.Table, user_keys: pa.Array, key_indices: NDArray[np.integer]) -> _Mask:
        """Return the rows of a guest account that have an email address or a phone number, which decides instead."""
        has_contact = np.zeros(len(table), bool)
        for role in {"email", "phone"}.intersection(table.column_names):
            has_contact |= np.asarray(table[role].is_valid())
        if not has_contact.any():
            return has_contact
        is_zero = np.asarray(pc.equal(user_keys, ZERO_USER_KEY).fill_null(False))
        return has_contact & _expand_to_rows(is_zero | self.match_markers(_build_guest_markers(user_keys)), key_indices)

    def _match_frozen_phone_keys(self, ids: pa.Array) -> _Mask:
        matches = [self.match_markers(build_frozen_phone_keys(ids, code)) for code in {None, self.calling_code}]
        return np.asarray(np.any(matches, axis=0))

    def _scrub_context_columns(self, table: pa.Table) -> pa.Table:
        for index, name in enumerate(table.column_names):
            if name.startswith(CONTEXT_PREFIX):
                erased_values = self._find_values_with_erased_ids(table[name])
                if len(erased_values):
                    scrubbed_column = pc.if_else(pc.is_in(table[name], erased_values), None, table[name])
                    table = table.set_column(index, name, scrubbed_column)
        return table

    def _find_values_with_erased_ids(self, column: pa.ChunkedArray) -> pa.Array:
        """Return the distinct values that equal or contain an erased user id, email address or phone number.

        Only distinctive ids are matched. An id such as 7 or "gold" is more likely another user's age or plan.
        """
        if column.type not in (pa.string(), pa.int64(), pa.float64()):
            return pa.nulls(0)
        values = column.unique().drop_null()
        texts = values if column.type == pa.string() else values.cast(pa.int64(), safe=False).cast(pa.string())
        token_lists = pc.split_pattern_regex(texts, r"[^\w@.+-]+")
        tokens = pc.utf8_trim(pa.concat_arrays([texts, token_lists.flatten()]), " .-")
        value_indices = np.append(np.arange(len(texts)), pc.list_parent_indices(token_lists))
        is_long = pc.greater_equal(pc.binary_length(tokens), _MIN_DISTINCTIVE_ID_BYTES)
        is_distinctive = np.asarray(pc.and_(is_long, pc.match_substring_regex(tokens, _DISTINCTIVE_ID_PATTERN)))
        encoded = tokens.filter(is_distinctive).dictionary_encode()
        user_keys = build_identity_keys("user", encoded.dictionary, self.calling_code)
        phone_keys = build_identity_keys("phone", encoded.dictionary, self.calling_code)
        is_erased_phone = self.match_markers(phone_keys) | self._match_frozen_phone_keys(encoded.dictionary)
        is_erased = (self.match_markers(user_keys) | is_erased_phone)[np.asarray(encoded.indices)]
        return values.take(np.unique(value_indices[is_distinctive][is_erased]))

    def _match_any_role(self, ids: pa.Array) -> _Mask:
        """Return whether each of `ids` is erased under any interpretation of its role."""
        matches = [self.match_markers(keys) for keys in build_candidate_keys(ids, self.calling_code)]
        matches.append(self._match_frozen_phone_keys(pc.replace_substring_regex(ids, "^phone:", "")))
        return np.asarray(np.any(matches, axis=0))


def _expand_to_rows(key_mask: _Mask, key_indices: NDArray[np.integer]) -> _Mask:
    """Return `key_mask[key_indices]`, with False for the index -1."""
    return np.asarray(np.append(key_mask, False)[key_indices])


def _decode_unicode_escapes(match: re.Match[str]) -> str:
    return bytes.fromhex(match[0].replace("\\u", "")).decode("utf-16-be", "replace")
