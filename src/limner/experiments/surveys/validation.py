"""Validates the parameters of a new survey."""

import re

from limner.common.i18n import Message
from limner.errors import InvalidParameterError

MAX_NAME_LENGTH = 100
MAX_INVITATIONS = 20_000
MAX_ITEMS = 10
MAX_SURVEY_ARMS = 6
MAX_DURATION_DAYS = 365

_ADDRESS_PATTERN = r"https?://[^\s/?#@]+(/[^\s?#]*)?"

# For each keyword of `SurveyManager.draw` that is a count: its limit, and the error message.
_COUNT_LIMITS = {
    "n": (MAX_INVITATIONS, Message("A survey must have 1 to {limit:,} users, not {count}.")),
    "items": (MAX_ITEMS, Message("A survey must have 1 to {limit:,} items per list, not {count}.")),
    "arms": (MAX_SURVEY_ARMS, Message("A survey must have 1 to {limit:,} arms, not {count}.")),
}


def validate_survey_parameters(
    name: str,
    *,
    address: str,
    seed: int | None,
    sample_size: int,
    item_count: int,
    arm_count: int,
    duration_days: float,
) -> None:
    """Check the arguments of `SurveyManager.draw` that do not depend on the workspace.

    Raises:
        InvalidParameterError: For the first invalid argument.
    """
    if not re.fullmatch(rf"[\w-]{{1,{MAX_NAME_LENGTH}}}", name):
        message = Message(
            'A survey name must have 1 to {limit} letters, digits, _ or -, not "{name}".',
            limit=MAX_NAME_LENGTH,
            name=name[:MAX_NAME_LENGTH],
        )
        raise InvalidParameterError(message, parameter="name", value=name)
    validate_address(address)
    if seed is not None and seed < 0:
        message = Message("The seed must be 0 or more, not {seed}.", seed=seed)
        raise InvalidParameterError(message, parameter="seed", value=seed)
    for parameter, count in {"n": sample_size, "items": item_count, "arms": arm_count}.items():
        limit, template = _COUNT_LIMITS[parameter]
        if not 1 <= count <= limit:
            message = template.with_arguments(limit=limit, count=count)
            raise InvalidParameterError(message, parameter=parameter, value=count)
    if not 0 < duration_days <= MAX_DURATION_DAYS:
        message = Message(
            "Links must be valid for more than 0 and at most {limit} days, not {days}.",
            limit=MAX_DURATION_DAYS,
            days=duration_days,
        )
        raise InvalidParameterError(message, parameter="days", value=duration_days)


def validate_address(address: str) -> None:
    """Raise `InvalidParameterError` unless `address` is a base URL for survey links."""
    if not re.fullmatch(_ADDRESS_PATTERN, address):
        message = Message(
            "The address must be the URL at which respondents reach the service, such as https://shop.example, not "
            '"{address}".',
            address=address,
        )
        raise InvalidParameterError(message, parameter="address", value=address)
