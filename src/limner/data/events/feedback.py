"""Classification of events as positive, negative or neutral feedback."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.data.events.actions import ACTIONS
from limner.data.events.record import FeedbackMode

IS_EXPLICIT_BY_ACTION_CODE = np.array([semantics.is_explicit for semantics in ACTIONS.values()])

_COMMON_SCALE_MAXIMA = (1, 5, 7, 10, 20, 100)
_MIN_EVENT_WEIGHT = 1e-3
_MAX_EVENT_WEIGHT = 1e9
_SIGN_BY_ACTION_CODE = np.array([semantics.sign for semantics in ACTIONS.values()], np.int8)


def compute_rating_midpoint(min_rating: float, max_rating: float) -> float:
    """Return the midpoint of the smallest common rating scale that contains the observed range.

    For example, ratings from 4 to 5 imply the scale 1 to 5. A scale with negative ratings has the midpoint 0.
    """
    if min_rating < 0:
        return 0.0
    scale_minimum = min(min_rating, 1)
    scale_maximum = next((maximum for maximum in _COMMON_SCALE_MAXIMA if maximum >= max_rating), max_rating)
    return (scale_minimum + scale_maximum) / 2


def infer_rating_midpoint(ratings: NDArray[np.float64] | None) -> float | None:
    """Return the midpoint of the scale of `ratings`, or None if there are no ratings."""
    if ratings is None or np.isnan(ratings).all():
        return None
    return compute_rating_midpoint(float(np.nanmin(ratings)), float(np.nanmax(ratings)))


def encode_actions(table: pa.Table) -> NDArray[np.uint8]:
    """Return the index in `ACTIONS` of each event's action."""
    return np.asarray(pc.index_in(table["action"], pa.array(ACTIONS))).astype(np.uint8)


def get_numeric_column(table: pa.Table, role: str) -> NDArray[np.float64] | None:
    """Return the column `role` with NaN for nulls, or None if `table` has no such column."""
    return np.asarray(table[role]) if role in table.column_names else None


def compute_feedback_signs(
    action_codes: NDArray[np.uint8],
    ratings: NDArray[np.float64] | None,
    rating_midpoint: float | None,
    feedback: FeedbackMode,
    weights: NDArray[np.float64] | None,
) -> NDArray[np.int8]:
    """Return 1 for each event that is positive feedback, -1 for negative feedback, and 0 for neither.

    The action gives the default sign. A rating below `rating_midpoint` or a negative weight makes an event negative,
    and a weight of 0 makes a positive event neutral.
    """
    if feedback == "any":
        return np.ones(len(action_codes), np.int8)
    signs: NDArray[np.int8] = _SIGN_BY_ACTION_CODE[action_codes]
    if ratings is not None and rating_midpoint is not None:
        signs[ratings < rating_midpoint] = -1
    if weights is not None:
        signs[weights < 0] = -1
        signs[(weights == 0) & (signs > 0)] = 0
    return signs


def clip_event_weights(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return user-provided event weights with NaN replaced by 1, clipped to a positive, finite range."""
    return np.nan_to_num(weights, nan=1).clip(_MIN_EVENT_WEIGHT, _MAX_EVENT_WEIGHT)
