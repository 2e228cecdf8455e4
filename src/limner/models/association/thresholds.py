"""Parses the minimum support and confidence as exact decimals, so that comparisons have no rounding error."""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.errors import InvalidParameterError


def parse_min_support(min_support: float, basket_count: int) -> int:
    """Return the minimum number of baskets for `min_support`, which is a fraction or, above 1, a count.

    Raises:
        InvalidParameterError: If it is not positive, or is above 1 and not an integer.
    """
    support = _parse_decimal(min_support)
    if support <= 0 or (support > 1 and support.denominator > 1):
        raise InvalidParameterError(
            Message(
                "The minimum support is {value}, which is neither a fraction nor a number of baskets.",
                value=str(min_support),
            ),
            hint=Message("Specify a fraction above 0 and up to 1, such as 0.01, or an integer above 1, such as 20."),
            parameter="min_support",
            value=min_support,
        )
    return int(support) if support > 1 else max(1, math.ceil(support * basket_count))


def parse_min_confidence(min_confidence: float) -> Fraction:
    """Return `min_confidence` as an exact fraction.

    Raises:
        InvalidParameterError: If it is not above 0 and at most 1.
    """
    confidence = _parse_decimal(min_confidence)
    if not 0 < confidence <= 1:
        raise InvalidParameterError(
            Message(
                "The minimum confidence is {value}, which is not a fraction above 0 and up to 1.",
                value=str(min_confidence),
            ),
            hint=Message("For 50%, specify 0.5."),
            parameter="min_confidence",
            value=min_confidence,
        )
    return confidence


def meets_min_ratio(
    numerators: NDArray[np.int64], denominators: NDArray[np.int64], min_ratio: Fraction
) -> NDArray[np.bool_]:
    """Return whether `numerators / denominators ≥ min_ratio`, in exact integer arithmetic."""
    # None of the ratios lies between `min_ratio` and this approximation, whose terms are too small to overflow.
    approximation = min_ratio.limit_denominator(int(denominators.max(initial=1)))
    actual = numerators * approximation.denominator
    required = denominators * approximation.numerator
    return actual >= required if approximation >= min_ratio else actual > required


def _parse_decimal(number: float) -> Fraction:
    """Return the exact value of the decimal that `number` prints as, or 0 if it is not finite."""
    try:
        return Fraction(str(number))
    except ValueError:
        return Fraction(0)
