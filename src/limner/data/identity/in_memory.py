"""Identity resolution for a log that is read without a workspace."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.data.events.record import IDENTITY_ROLES, PERSONAL_ID_ROLES, TIMESTAMP_TYPE
from limner.data.identity.keys import build_identity_keys
from limner.data.identity.phone_numbers import get_calling_code

_MAX_PLACEHOLDER_WORD_BYTES = 12
_BYTES_PER_OFFSET = 4


def get_string_buffers(strings: pa.Array) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
    """Return zero-copy views of the offset buffer and the data buffer of an Arrow string array."""
    if not len(strings):
        return np.zeros(1, np.uint32), np.zeros(0, np.uint8)
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.uint32, count=len(strings) + 1, offset=_BYTES_PER_OFFSET * strings.offset)
    return offsets, np.frombuffer(data_buffer or b"", np.uint8)


def find_placeholder_candidates(user_ids: pa.Array) -> NDArray[np.bool_] | None:
    """Return a mask of the ids that may be placeholders, or None if any id may need normalization.

    This is a fast prefilter that hashes nothing. ASCII text without spaces, quotes, periods or "@" needs no
    normalization. A placeholder in such text is empty, is a short word, or starts with a zero or a punctuation mark.
    """
    if user_ids.type != pa.string() or not len(user_ids):
        return None
    offsets, data = get_string_buffers(user_ids)
    if not _is_normalized_text(data[offsets[0] : offsets[-1]]):
        return None
    byte_indices = offsets.astype(np.intp)
    first_bytes = data.take(byte_indices[:-1], mode="clip")
    byte_indices -= 1  # an id ends one byte before the next one starts
    last_bytes = data.take(byte_indices[1:], mode="clip")
    lengths = np.diff(offsets)
    ends_with_non_digit = (last_bytes < ord("0")) | (last_bytes > ord("9"))
    is_short_word = ends_with_non_digit & (lengths <= _MAX_PLACEHOLDER_WORD_BYTES)
    starts_with_zero_or_punctuation = (first_bytes <= ord("0")) | (first_bytes == ord("_")) | (first_bytes == ord("?"))
    return np.asarray(is_short_word | (lengths == 0) | starts_with_zero_or_punctuation)


def are_canonical_user_ids(user_ids: pa.Array) -> bool:
    """Return whether all non-null `user_ids` can be used unchanged: none is a placeholder or an email address."""
    candidate_mask = find_placeholder_candidates(user_ids)
    if candidate_mask is not None:
        user_ids = user_ids.filter(candidate_mask)
    prefixed_ids = pc.binary_join_element_wise("user", user_ids, ":")
    is_unchanged = pc.equal(build_identity_keys("user", user_ids), prefixed_ids)
    return bool(is_unchanged.true_count == len(user_ids) - user_ids.null_count)


def find_identified_rows(events: pa.Table) -> NDArray[np.bool_]:
    """Return the rows that have an id other than a placeholder, a guest account or a shared address."""
    is_identified = np.zeros(len(events), bool)
    roles = [role for role in IDENTITY_ROLES if role in events.column_names and events[role].null_count < len(events)]
    personal_roles = [role for role in roles if role in PERSONAL_ID_ROLES]
    if len(personal_roles) > 1:
        from limner.data.identity.resolution import resolve_identities  # deferred, because most logs have one id

        identity = resolve_identities([events.select(personal_roles)])
        has_user = np.append(np.asarray(identity.ids["person"].is_valid()), False)  # The last value is for no node.
        for role, nodes in identity.source_nodes[0].items():
            is_identified |= has_user[nodes]
            roles.remove(role)
    for role in roles:
        if not is_identified.all():
            ids = events[role].filter(~is_identified) if is_identified.any() else events[role]
            is_identified[~is_identified] = _find_real_ids(
                role, ids.chunk(0) if ids.num_chunks == 1 else ids.combine_chunks()
            )
    return is_identified


def _find_real_ids(role: str, ids: pa.Array) -> NDArray[np.bool_]:
    """Return which ids are neither null nor placeholders such as "guest"."""
    is_candidate = find_placeholder_candidates(ids) if role == "user" else None
    candidates = (ids if is_candidate is None else ids.filter(is_candidate)).unique()
    placeholders = candidates.filter(build_identity_keys(role, candidates).is_null()).drop_null()
    if len(placeholders):
        return np.asarray(pc.and_not(ids.is_valid(), pc.is_in(ids, placeholders)))
    return np.asarray(ids.is_valid()) if ids.null_count else np.ones(len(ids), bool)


def resolve_event_users(events: pa.Table, timezone: str = "UTC") -> pa.Table:
    """Return `events` with the canonical user id of each event in the column `user`.

    The country of `timezone` is the default region of phone numbers.
    """
    roles = [role for role in IDENTITY_ROLES if role in events.column_names]
    if not roles or (roles == ["user"] and are_canonical_user_ids(events["user"].unique())):
        return events

    # Deferred, because importing DuckDB is slow and most logs take the path above.
    from limner.common import sql
    from limner.data.identity.attribution import EventAttribution, build_cooccurrence_query
    from limner.data.identity.resolution import resolve_identities

    times = events["time"] if "time" in events.column_names else pa.nulls(len(events), TIMESTAMP_TYPE)
    event_ids = events.select(roles).append_column("time", times).append_column("row_index", [np.arange(len(events))])
    with sql.connect_duckdb() as connection:
        connection.register("event_ids", event_ids)
        cooccurrences = connection.sql(build_cooccurrence_query("FROM event_ids", roles)).to_arrow_table()
        calling_code = get_calling_code(timezone) if "phone" in roles else None
        identity = resolve_identities([cooccurrences], calling_code=calling_code)
        attribution = EventAttribution.from_identity(identity, cooccurrences)
        attribution_query = attribution.build_attribution_query(connection, "FROM event_ids")
        user_query = f"SELECT person AS user_id FROM ({attribution_query}) ORDER BY row_index"
        user_ids = connection.sql(user_query).to_arrow_table()["user_id"]
    if "user" in roles:
        events = events.drop_columns("user")
    return events.add_column(0, "user", user_ids)


def _is_normalized_text(text_bytes: NDArray[np.uint8]) -> bool:
    """Return whether all bytes are from "-" to "z" in ASCII, and none is a period, "@" or a backtick."""
    if not len(text_bytes):
        return False
    min_byte = text_bytes.min()
    max_byte = text_bytes.max()
    if min_byte < ord("-") or max_byte > ord("z"):
        return False
    return not any((text_bytes == byte).any() for byte in b".@`" if min_byte <= byte <= max_byte)
