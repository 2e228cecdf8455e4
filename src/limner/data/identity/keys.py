"""Identity keys: normalized ids prefixed with their role, such as `email:ann@example.com` or `device:7`."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import IDENTITY_ROLES
from limner.data.identity.phone_numbers import (
    find_equivalent_numbers,
    normalize_for_tombstones,
    normalize_phone_numbers,
)

EMAIL_PATTERN = r"^[^@\s]+@[^@\s]+\.[^@\s]+$"
MASKED_ID_PATTERN = r".*[*＊]{2}.*|\p{Han}*[*＊]\p{Han}*"
"""Matches a whole masked value, such as t**1 or 张*."""

# Placeholders are values that systems write when the real id is missing or masked.
_USER_PLACEHOLDER_PATTERN = (
    r"null|\(null\)|none|nil|nan|n/?a|undefined|unknown|\(not set\)|not set|\[object object\]|"
    r"\((none|unknown|guest)\)|guest (user|customer|checkout)|walk[-_ ]?in( customer)?|(cash|no|default) customer|"
    r"散户|散客户|散客会员|零售客户|现金客户|匿名买家|匿名客户|未登录|"
    rf"anonymous|guest|true|false|游客|匿名|匿名用户|散客|非会员|未知|无|-1|[-_.?]+|{MASKED_ID_PATTERN}|0[-0:.]*0"
)
_DEVICE_PLACEHOLDER_PATTERN = (
    r"0|[f:-]{12,}|02:00:00:00:00:00|9774d56d682e549c|default|test|other|"
    r"(mobile|desktop|tablet|phone|pc|web|app|h5|wap|tv|ios|android|windows|mac(os)?|linux|iphone|ipad)( [\w .]+)?|"
    r"手机|电脑|平板|小程序|安卓|苹果|移动端|pc端"
)
_EMAIL_PLACEHOLDER_PATTERN = r"^(no-?reply|no-?e?mail|none|null|na|test|unknown|anonymous|guest|x+)@|\*"

_SERIAL_OR_UUID = re.compile(r"[A-Za-z_]*+[0-9]*[1-9][0-9]*+|[0-9a-f]{8}-(?=.*[1-9])[0-9a-f-]{27}")
"""Matches only ids that need no normalization and are no placeholders."""

_NULL_STRING = pa.scalar(None, pa.string())
_ROLE_PREFIX_LENGTH = 2  # the first two letters distinguish all of IDENTITY_ROLES


def build_identity_keys(role: str, ids: pa.Array, calling_code: int | None = None) -> pa.Array:
    """Return the key of each of `ids`, or null for a placeholder.

    Args:
        role: One of `IDENTITY_ROLES`. A `user` id that is an email address gets an `email` key.
        ids: The raw ids.
        calling_code: The country calling code of phone numbers in national format.
    """
    if role == "email":
        return _add_role_prefix("email", _normalize_emails(ids))
    if role == "phone":
        return _add_role_prefix("phone", normalize_phone_numbers(_normalize_width(ids), calling_code))
    placeholder_pattern = _USER_PLACEHOLDER_PATTERN
    if role != "user":  # "0" is a valid user id, but not a valid device id
        placeholder_pattern += f"|{_DEVICE_PLACEHOLDER_PATTERN}"
    is_placeholder = pc.match_substring_regex(ids, f"(?i)^({placeholder_pattern})$")
    keys = _add_role_prefix(role, pc.if_else(is_placeholder, _NULL_STRING, ids))
    if role == "user" and pc.match_substring(ids, "@").true_count:
        return pc.if_else(pc.match_substring_regex(ids, EMAIL_PATTERN), build_identity_keys("email", ids), keys)
    return keys


def build_identity_key_list(role: str, ids: list[str | None]) -> list[str | None]:
    """Like `build_identity_keys`, but faster for a few user or device ids.

    Arrow compiles its regular expressions on every call, which is skipped if all ids are serial numbers or UUIDs.
    """
    if all(raw_id is None or _SERIAL_OR_UUID.fullmatch(raw_id) for raw_id in ids):
        return [None if raw_id is None else f"{role}:{raw_id}" for raw_id in ids]
    keys: list[str | None] = build_identity_keys(role, pa.array(ids, pa.string())).to_pylist()
    return keys


def build_candidate_keys(ids: pa.Array, calling_code: int | None) -> list[pa.Array]:
    """Return the possible keys of ids whose role is unknown, as one array per interpretation, most likely first.

    The first array holds the keys of ids with an explicit role prefix, such as `device:7`, and is otherwise null. The
    others interpret the ids as each of `IDENTITY_ROLES`.
    """
    prefixed_keys = []
    for role in IDENTITY_ROLES:
        prefix = f"{role}:"
        without_prefix = pc.utf8_slice_codeunits(ids, len(prefix))
        role_ids = pc.if_else(pc.starts_with(ids, prefix), without_prefix, _NULL_STRING)
        prefixed_keys.append(build_identity_keys(role, role_ids, calling_code))
    return [pc.coalesce(*prefixed_keys), *(build_identity_keys(role, ids, calling_code) for role in IDENTITY_ROLES)]


def find_key_row_index(id_table: pa.Table, raw_id: str, calling_code: int | None) -> int:
    """Return the row index of `raw_id` in `id_table`, which is an `IdentityGraph.ids` table, or -1.

    `raw_id` is looked up as a canonical user id first, and then as an id of any role.
    """
    canonical_row_indices = pc.indices_nonzero(pc.and_(pc.equal(id_table["person"], raw_id), id_table["name"]))
    if len(canonical_row_indices):
        return int(canonical_row_indices[0].as_py())
    for (candidate_key,) in build_candidate_keys(pa.array([raw_id]), calling_code):
        if candidate_key.is_valid and (row_index := pc.index(id_table["key"], candidate_key).as_py()) >= 0:
            return int(row_index)
    return -1


def find_equivalent_phone_keys(ids: pa.Array, calling_code: int | None) -> list[pa.Array]:
    """Return two parallel arrays with the keys of national and international spellings of the same phone numbers."""
    equivalent_numbers = find_equivalent_numbers(_normalize_width(ids), calling_code)
    return [_add_role_prefix("phone", numbers) for numbers in equivalent_numbers]


def build_frozen_phone_keys(ids: pa.Array, calling_code: int | None) -> pa.Array:
    """Return phone keys that depend on no numbering plan, for tombstones."""
    return _add_role_prefix("phone", normalize_for_tombstones(_normalize_width(ids), calling_code))


def encode_key_roles(keys: pa.Array) -> pa.Array:
    """Return the index in `IDENTITY_ROLES` of each key's role."""
    role_prefixes = pa.array([role[:_ROLE_PREFIX_LENGTH].encode() for role in IDENTITY_ROLES])
    return pc.index_in(pc.binary_slice(keys.cast(pa.binary()), 0, _ROLE_PREFIX_LENGTH), role_prefixes)


def _add_role_prefix(role: str, ids: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(role, ids, ":")


def _normalize_emails(ids: pa.Array) -> pa.Array:
    """Return bare lowercase addresses, with null for invalid addresses and placeholders."""
    emails = pc.replace_substring_regex(pc.utf8_lower(_normalize_width(ids)), r"^mailto:|^.*<|>$|\s", "")
    is_placeholder = pc.match_substring_regex(emails, _EMAIL_PLACEHOLDER_PATTERN)
    is_valid = pc.and_not(pc.match_substring_regex(emails, EMAIL_PATTERN), is_placeholder)
    return pc.if_else(is_valid, emails, _NULL_STRING)


def _normalize_width(ids: pa.Array) -> pa.Array:
    """Convert full-width letters and digits, which Chinese input methods produce, to ASCII."""
    return pc.utf8_normalize(ids, "NFKC") if pc.string_is_ascii(ids).false_count else ids
