"""The payloads and results of the recommendation service, which are the same in Python and over HTTP."""

from datetime import datetime
from typing import Annotated, Any, NotRequired, Required

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StringConstraints, with_config
from typing_extensions import TypedDict

from limner.data.events.actions import ACTIONS
from limner.data.events.record import MULTI_VALUE_SEPARATOR
from limner.io.schema.action_names import build_action_mapping, normalize_action_value

MAX_BATCH_SIZE = 1000
MAX_PAGE_SIZE = 200
MAX_ATTRIBUTE_COUNT = 100
MAX_ID_LENGTH = 500
STRICT_VALIDATION = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

_MAX_TEXT_LENGTH = 2000
_MAX_ACTION_LENGTH = 100
_MAX_MAGNITUDE = 1e12
_NO_NUL_PATTERN = r"^[^\x00]*$"
_REQUEST_ID_PATTERN = r"^[0-7][0-9a-f]{15}$"  # A non-negative 64-bit integer, in hexadecimal.
_ACTIONS_BY_SYNONYM = build_action_mapping({})


def _parse_action(value: str) -> str:
    if value in ACTIONS:
        return value
    if action := _ACTIONS_BY_SYNONYM.get(normalize_action_value(value)):
        return action
    raise ValueError(f"unknown action. Choose from: {', '.join(ACTIONS)}")


def _join_string_list(value: object) -> object:
    if isinstance(value, list) and all(isinstance(element, str) for element in value):
        return MULTI_VALUE_SEPARATOR.join(value)
    return value


IdText = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_ID_LENGTH, pattern=_NO_NUL_PATTERN)
]
BoundedText = Annotated[str, StringConstraints(max_length=_MAX_TEXT_LENGTH, pattern=_NO_NUL_PATTERN)]
MultiValueText = Annotated[
    BoundedText, BeforeValidator(_join_string_list, json_schema_input_type=BoundedText | list[BoundedText])
]
BoundedNumber = Annotated[float, Field(ge=-_MAX_MAGNITUDE, le=_MAX_MAGNITUDE)]
AttributeValues = Annotated[dict[IdText, bool | BoundedText], Field(max_length=MAX_ATTRIBUTE_COUNT)]


@with_config(STRICT_VALIDATION)
class EventPayload(TypedDict, total=False):
    """One event. It needs a `user`, or a `device` for an anonymous visitor. An event with both links the two ids."""

    user: IdText | None
    device: IdText | None
    item: IdText | None
    action: (
        Annotated[str, AfterValidator(_parse_action), Field(max_length=_MAX_ACTION_LENGTH, examples=["click"])] | None
    )
    """Defaults to `purchase` with order fields, `rate` with a rating, `tag` with a tag, `search` with a query, or
    else `interact`."""
    time: datetime | None
    """Defaults to now. A time without a UTC offset is in the workspace's time zone."""
    event_id: IdText | None
    """An idempotency key, with which a retried event counts once."""
    request_id: Annotated[str, Field(pattern=_REQUEST_ID_PATTERN)] | None
    """The id of the recommendation page to which this event is attributed."""
    campaign: IdText | None
    category: MultiValueText | None
    tag: MultiValueText | None
    brand: MultiValueText | None
    query: BoundedText | None
    rating: BoundedNumber | None
    weight: BoundedNumber | None
    duration: BoundedNumber | None
    order: IdText | None
    quantity: BoundedNumber | None
    price: BoundedNumber | None
    amount: BoundedNumber | None
    discount: Annotated[BoundedNumber, Field(ge=0)] | None
    payment: IdText | None


@with_config(STRICT_VALIDATION)
class UserPayload(TypedDict, total=False):
    """A new user, or an update of a user's attributes. Omitted attributes are unchanged."""

    user: Required[IdText]
    attributes: AttributeValues


@with_config(STRICT_VALIDATION)
class ItemPayload(TypedDict, total=False):
    """A new item, or an update of an item. Omitted fields are unchanged."""

    item: Required[IdText]
    title: BoundedText
    category: MultiValueText
    tag: MultiValueText
    brand: MultiValueText
    available: bool
    featured: bool
    attributes: AttributeValues


class WriteReceipt(TypedDict):
    """The number of submitted records that were stored, were duplicates, or were ignored."""

    accepted: int
    duplicates: int
    """Events whose `event_id` was already stored."""
    ignored: int
    """Records of an erased user, or of a placeholder id such as "guest"."""


class RecommendedItem(TypedDict):
    """One item of a recommendation list."""

    item: str
    score: float
    source: NotRequired[str]
    title: NotRequired[str]
    reason: NotRequired[str]


class RecommendationPage(TypedDict):
    """One page of recommendations."""

    request_id: str
    scene: str
    personal: bool
    """Whether any item comes from a personalized source."""
    items: list[RecommendedItem]
    next: str | None
    """The cursor of the next page, or None on the last page."""
    experiment: NotRequired[str]
    """Present, with `arm`, if the user is in an experiment."""
    arm: NotRequired[str]


UserProfile = dict[str, Any]
