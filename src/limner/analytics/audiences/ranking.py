"""Lists the users with the highest scores."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.user_groups import UserMask
from limner.common.i18n import Message
from limner.errors import InvalidParameterError

_SCORE_DECIMALS = 6


def select_top_scoring_users(
    profiles: ProfileReader,
    scores: NDArray[np.float64],
    n: int,
    labels: list[str],
    reveal: bool,
    priority_mask: UserMask | None = None,
) -> pa.Table:
    """Return up to `n` users with positive scores, highest first. Ties are ordered by user id.

    Args:
        profiles: The snapshot.
        scores: One score per row of the snapshot.
        n: The maximum number of users.
        labels: The label columns to include after `user` and `score`.
        reveal: Whether to unmask email addresses and phone numbers.
        priority_mask: The users who precede all others, whatever their scores.
    """
    validate_user_count(n)
    visible_scores = np.where(profiles.visible_mask, scores, 0).round(_SCORE_DECIMALS)
    user_indices = rank_users(visible_scores > 0, visible_scores, priority_mask)[:n]
    users = profiles.get_user_rows(user_indices, labels, reveal)
    return users.add_column(1, "score", [visible_scores[user_indices]])


def rank_users(
    candidate_mask: UserMask, scores: NDArray[np.float64], priority_mask: UserMask | None = None
) -> NDArray[np.intp]:
    """Return the row indices of the candidates: those in `priority_mask` first, then by descending score, NaN last."""
    user_indices = np.flatnonzero(candidate_mask)
    sort_keys: list[np.ndarray] = [-scores[user_indices]]
    if priority_mask is not None:
        sort_keys.append(~priority_mask[user_indices])
    return user_indices[np.lexsort(sort_keys)]


def validate_user_count(n: int) -> None:
    """Raise `InvalidParameterError` unless the length `n` of a list of users is positive."""
    if n < 1:
        raise InvalidParameterError(
            Message("The number of users must be at least 1, but is {value}.", value=n), parameter="n", value=n
        )
