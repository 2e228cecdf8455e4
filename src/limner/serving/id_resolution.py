"""Resolves the user ids in requests to identity keys."""

from limner.data.events.ids import find_sorted_index
from limner.serving.state import ServingState
from limner.serving.user_state import parse_lookup_key, parse_user_key

_MASK_MARKER = "**"  # Occurs in a masked email address or phone number.


def resolve_read_key(state: ServingState, raw_id: str) -> str | None:
    """Return the identity key to look up for an id. A masked id, as found in exports, stands for its user."""
    if _MASK_MARKER in raw_id and (user_index := find_sorted_index(state.profiles.get_column("user"), raw_id)) >= 0:
        return state.user_state_reader.get_user_keys(user_index)[0]
    return parse_lookup_key(raw_id.strip(), state.config.default_calling_code)


def resolve_write_key(state: ServingState, raw_id: str) -> str | None:
    """Return the identity key to store records under, or None for a placeholder, an erased id or an unknown mask."""
    if _MASK_MARKER in raw_id:
        key = resolve_read_key(state, raw_id)
    else:
        key = parse_user_key(raw_id, state.config.default_calling_code)
    return None if key is None or _MASK_MARKER in key or state.is_erased(key) else key
