"""Converts validated payloads to the records of the event queue."""

from collections.abc import Callable, Container, Mapping, Sequence
from datetime import datetime
from hashlib import blake2b
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.common.time_units import MICROSECONDS_PER_MINUTE
from limner.data.events.actions import infer_default_action
from limner.data.events.feedback import compute_feedback_signs, encode_actions
from limner.data.events.record import OPT_OUT_ATTRIBUTE, FeedbackMode
from limner.data.identity.keys import build_identity_key_list, build_identity_keys
from limner.data.timelines.partition import to_epoch_microseconds
from limner.errors import InvalidInputError
from limner.io.parsing.numbers import MAX_NUMERIC_VALUE
from limner.io.parsing.transactions import normalize_transactions
from limner.io.schema.column_names import normalize_name
from limner.io.schema.identity_names import ID_COLUMN_NAMES
from limner.serving.schemas import EventPayload, ItemPayload, WriteReceipt
from limner.storage.event_queue import QueueRecord, RecordKind

MAX_CLOCK_SKEW_US = 10 * MICROSECONDS_PER_MINUTE

_TRANSACTION_ROLES = ("quantity", "price", "amount")
_CONTACT_ROLES_BY_NAME = {name: role for role in ("email", "phone") for name in " ".join(ID_COLUMN_NAMES[role]).split()}
_DEFAULT_RATING_MIDPOINT = 3.0
_AMOUNT_DECIMALS = 9  # Removes the floating-point error of quantity * price.
_DEDUPLICATION_ID_BYTES = 12
_NO_TIME_US = 0  # The `time_us` of a record that is not an event.

_EventBody = dict[str, Any]


class WriteBatch(NamedTuple):
    """The records of one write request, validated and ready for the event queue.

    Attributes:
        submitted_count: The number of payloads that the caller sent.
        records: One record per payload that was not ignored.
        auxiliary_records: Derived records, such as identity links, which the receipt does not count.
    """

    submitted_count: int
    records: list[QueueRecord]
    auxiliary_records: Sequence[QueueRecord] = ()

    def build_receipt(self, stored_count: int) -> WriteReceipt:
        """Return the receipt, given the number of `records` that were not duplicates."""
        return {
            "accepted": stored_count,
            "duplicates": len(self.records) - stored_count,
            "ignored": self.submitted_count - len(self.records),
        }


def build_event_batch(
    events: Sequence[EventPayload],
    now_us: int,
    timezone: str,
    rating_midpoint: float | None,
    feedback: FeedbackMode,
    is_erased: Callable[[str], bool],
) -> WriteBatch:
    """Normalize events in the same way as an imported log, and derive the logins among them.

    Args:
        events: The validated payloads.
        now_us: The time of an event that has none.
        timezone: The time zone of a time without a UTC offset.
        rating_midpoint: The rating that separates positive from negative feedback, if the log has ratings.
        feedback: The workspace's feedback mode.
        is_erased: Returns whether an identity key is erased. Events of such keys are ignored.

    Raises:
        InvalidInputError: If an event has no user and no device, or a time or amount that is out of range.
    """
    bodies = [_build_event_body(index, event, now_us, timezone) for index, event in enumerate(events)]
    present_roles: set[str] = set().union(*bodies)
    columns = {"action": pa.array([body["action"] for body in bodies], pa.string())}
    if not present_roles.isdisjoint(_TRANSACTION_ROLES):
        _resolve_transactions(bodies, columns)
    feedback_signs = compute_feedback_signs(
        encode_actions(pa.table(columns)),
        _collect_numbers(bodies, "rating") if "rating" in present_roles else None,
        _DEFAULT_RATING_MIDPOINT if rating_midpoint is None else rating_midpoint,
        feedback,
        _collect_numbers(bodies, "weight") if "weight" in present_roles else None,
    )
    user_keys = build_identity_key_list("user", [body.get("user") for body in bodies])
    device_keys = build_identity_key_list("device", [body.get("device") for body in bodies])

    event_records = []
    login_pairs = set()
    for body, sign, user_key, device_key in zip(bodies, feedback_signs.tolist(), user_keys, device_keys, strict=True):
        key = user_key or device_key
        if key is None or is_erased(key):
            continue
        if user_key and device_key:
            if is_erased(device_key):
                del body["device"]
            else:
                login_pairs |= {(user_key, device_key), (device_key, user_key)}
        body["sign"] = 0 if body["action"] == "impression" else sign
        deduplication_id = None
        if "event_id" in body:
            deduplication_id = _compute_deduplication_id(body["event_id"], key, body.get("item"), body["action"])
        event_records.append(QueueRecord(RecordKind.EVENTS, key, deduplication_id, body["time"], body))
    login_records = [
        QueueRecord(
            RecordKind.LOGINS, key, _compute_deduplication_id(key, other_key), _NO_TIME_US, {"other": other_key}
        )
        for key, other_key in sorted(login_pairs)
    ]
    return WriteBatch(len(events), event_records, login_records)


def build_user_record(key: str, attributes: Mapping[str, object]) -> QueueRecord:
    """Return the record that sets `attributes` for the user with the identity key `key`."""
    body = {"key": key, "attributes": _convert_to_strings(_normalize_names(attributes, (OPT_OUT_ATTRIBUTE,)))}
    return QueueRecord(RecordKind.USERS, key, deduplication_id=None, time_us=_NO_TIME_US, body=body)


def split_contact_attributes(
    attributes: Mapping[str, object], calling_code: int | None
) -> tuple[dict[str, object], list[str]]:
    """Separate email addresses and phone numbers from a user's attributes.

    Returns:
        The remaining attributes, and the identity keys of the valid addresses and numbers.
    """
    remaining_attributes = {}
    contact_keys = []
    for name, value in attributes.items():
        role = _CONTACT_ROLES_BY_NAME.get(normalize_name(name))
        if role is None:
            remaining_attributes[name] = value
        elif key := build_identity_keys(role, pa.array([str(value)]), calling_code)[0].as_py():
            contact_keys.append(key)
    return remaining_attributes, contact_keys


def build_item_record(item: ItemPayload) -> QueueRecord:
    """Return the record of an item update. A standard field overrides a custom attribute of the same name."""
    standard_fields = {name: value for name, value in item.items() if name != "attributes"}
    body = _convert_to_strings(
        _normalize_names(item.get("attributes", {}), ItemPayload.__annotations__) | standard_fields
    )
    return QueueRecord(RecordKind.ITEMS, key="", deduplication_id=None, time_us=_NO_TIME_US, body=body)


def build_link_records(keys: Sequence[str], now_us: int) -> list[QueueRecord]:
    """Link the first of `keys` to each of the others.

    Each link is a `LINKS` record, followed by a `LOGINS` record with which serving follows it in reverse.
    """
    first_key, *other_keys = keys
    records = []
    for other_key in other_keys:
        forward_body = {"key": first_key, "other": other_key, "time": now_us}
        reverse_body = {"key": other_key, "other": first_key, "time": now_us}
        records.append(
            QueueRecord(RecordKind.LINKS, first_key, deduplication_id=None, time_us=_NO_TIME_US, body=forward_body)
        )
        records.append(
            QueueRecord(RecordKind.LOGINS, other_key, deduplication_id=None, time_us=_NO_TIME_US, body=reverse_body)
        )
    return records


def _build_event_body(index: int, event: EventPayload, now_us: int, timezone: str) -> _EventBody:
    """Return the stored form of an event, with a default action and time. `index` is its position in the batch."""
    body: _EventBody = {name: value for name, value in event.items() if value is not None}
    if "user" not in body and "device" not in body:
        raise InvalidInputError(
            Message('Event {index} has neither a "user" nor a "device".', index=index), parameter="events"
        )
    if "action" not in body:
        body["action"] = infer_default_action(body)

    event_time: datetime | None = body.get("time")
    if event_time is None:
        body["time"] = now_us
    else:
        aware_time = event_time if event_time.tzinfo else event_time.replace(tzinfo=ZoneInfo(timezone))
        body["time"] = to_epoch_microseconds(aware_time)
        if not 0 <= body["time"] <= now_us + MAX_CLOCK_SKEW_US:
            raise InvalidInputError(
                Message(
                    "The time of event {index}, {time}, is before 1970 or in the future.",
                    index=index,
                    time=event_time.isoformat(),
                ),
                hint=Message("A time without a UTC offset is read in the time zone {timezone}.", timezone=timezone),
                parameter="events",
                value=event_time,
            )
    if "request_id" in body:
        body["list"] = int(body.pop("request_id"), 16)  # "list" is the stored name of the hexadecimal request id.
    return body


def _resolve_transactions(bodies: list[_EventBody], columns: dict[str, pa.Array]) -> None:
    """Set the action and amount of each order line, in `bodies` and in `columns`.

    The amount is the line's own, or else its quantity times its price.
    """
    quantities = np.nan_to_num(_collect_numbers(bodies, "quantity"), nan=1)
    stated_amounts = _collect_numbers(bodies, "amount")
    computed_amounts = (quantities * _collect_numbers(bodies, "price")).round(_AMOUNT_DECIMALS)
    amounts = np.where(np.isnan(stated_amounts), computed_amounts, stated_amounts)
    if (np.abs(amounts) > MAX_NUMERIC_VALUE).any():
        index = int(np.nanargmax(np.abs(amounts)))
        raise InvalidInputError(
            Message("The amount of event {index} exceeds {limit:,.0f}.", index=index, limit=MAX_NUMERIC_VALUE),
            parameter="events",
            value=float(amounts[index]),
        )
    columns |= {"quantity": pa.array(quantities), "amount": pa.array(amounts)}
    normalize_transactions(columns)
    for body, action, amount in zip(bodies, columns["action"].to_pylist(), columns["amount"].to_pylist(), strict=True):
        body["action"] = action
        if amount is not None:
            body["amount"] = amount


def _collect_numbers(bodies: list[_EventBody], role: str) -> NDArray[np.float64]:
    """Return the field `role` of each event, with NaN where it is missing."""
    return np.array([body.get(role, np.nan) for body in bodies], float)


def _normalize_names(attributes: Mapping[str, object], reserved_names: Container[str]) -> dict[str, object]:
    """Return `attributes` with each of the lowercase `reserved_names` spelled in lowercase."""
    return {name.casefold() if name.casefold() in reserved_names else name: value for name, value in attributes.items()}


def _convert_to_strings(values: Mapping[str, object]) -> dict[str, str]:
    return {name: _format_attribute_value(value) for name, value in values.items()}


def _format_attribute_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value)


def _compute_deduplication_id(*components: object) -> str:
    return blake2b(repr(components).encode(), digest_size=_DEDUPLICATION_ID_BYTES).hexdigest()
