"""The opt-out rule, which batch recommendations, surveys and online serving share.

A user opts out of personalization with the attribute `opted_out`. A value that was queued since the snapshot
overrides the stored one. If the user's ids have conflicting values, the opt-out wins.
"""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.data.events.record import TRUE_VALUES

UserT = TypeVar("UserT")

_ANY_TRUE_VALUE_PATTERN = rf"(^|\|)({'|'.join(TRUE_VALUES)})($|\|)"


def match_stored_opt_outs(attribute_values: pa.Array) -> NDArray[np.bool_]:
    """Return, for each user's multi-value `opted_out` attribute in a snapshot, whether any of its values is true."""
    lowercase_values = pc.utf8_lower(attribute_values.cast(pa.string()))
    is_opted_out = pc.match_substring_regex(lowercase_values, _ANY_TRUE_VALUE_PATTERN).fill_null(False)
    return np.asarray(is_opted_out.to_numpy(zero_copy_only=False))


def merge_opt_out_update(updates: dict[UserT, bool], user: UserT, attribute_value: str) -> None:
    """Merge the latest queued `opted_out` value of one of a user's ids into `updates[user]`."""
    updates[user] = updates.get(user, False) or attribute_value.lower() in TRUE_VALUES


def has_opted_out(user_indices: Iterable[int], updates: Mapping[int, bool], stored_mask: NDArray[np.bool_]) -> bool:
    """Return whether one user has opted out.

    Args:
        user_indices: The user's rows in the snapshot. Negative values are ignored.
        updates: The user's queued choices, from `merge_opt_out_update`.
        stored_mask: The result of `match_stored_opt_outs` for the snapshot.
    """
    if any(updates.values()):
        return True
    return any(stored_mask[index] for index in user_indices if index >= 0 and index not in updates)


def list_opted_out_users(stored_user_ids: pa.Array, updates: Mapping[str, bool]) -> pa.Array:
    """Return the ids of all users who have opted out.

    Args:
        stored_user_ids: The users who have opted out in the snapshot.
        updates: The queued choices of all users, from `merge_opt_out_update`.
    """
    if not updates:
        return stored_user_ids
    updated_user_ids = pa.array(list(updates), stored_user_ids.type)
    unchanged_user_ids = stored_user_ids.filter(pc.invert(pc.is_in(stored_user_ids, updated_user_ids)))
    return pa.concat_arrays([unchanged_user_ids, updated_user_ids.filter(pa.array(list(updates.values())))])
