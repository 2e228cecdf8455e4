"""The schema of an event, and the in-memory event log."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from limner.common.i18n import ContextMessage
from limner.data.events.audit import ImportAudit

TIMESTAMP_TYPE = pa.timestamp("us", "UTC")

PERSONAL_ID_ROLES = ("user", "email", "phone", "union_id", "open_id")
"""The roles of ids that belong to a single user, in descending order of precedence."""

DEVICE_ID_ROLES = ("cookie", "device")
"""The roles of ids that several users may share."""

IDENTITY_ROLES = (*PERSONAL_ID_ROLES, *DEVICE_ID_ROLES)

ROLE_TYPES: dict[str, pa.DataType] = {
    **dict.fromkeys(IDENTITY_ROLES, pa.string()),
    "item": pa.string(),
    "action": pa.string(),
    "time": TIMESTAMP_TYPE,
    "tag": pa.string(),
    "rating": pa.float64(),
    "query": pa.string(),
    "weight": pa.float64(),
    "order": pa.string(),
    "quantity": pa.float64(),
    "price": pa.float64(),
    "amount": pa.float64(),
    "discount": pa.float64(),
    "subsidy": pa.float64(),
    "payment": pa.string(),
    "campaign": pa.string(),
    "store": pa.string(),
    "duration": pa.float64(),
    "category": pa.string(),
    "brand": pa.string(),
    "title": pa.string(),
    "event_id": pa.string(),
    "unpaid": pa.bool_(),
    "refunded": pa.float64(),
}
"""The Arrow type of each role that a column can have. A log has `action`, and the other roles that its source provides.

`discount` and `subsidy` are non-negative amounts of money, also on a return. `amount` is net of the discount, so the
list value is abs(amount) + discount. The subsidy is the part of `amount` that a third party paid.

`unpaid` is true for a "cancelled" line that is merely not paid yet, and false for one that is canceled or refunded.
`refunded` is the non-negative refund that is already deducted from `amount`.
"""

ROLE_TITLES = {
    "user": ContextMessage("role", "user"),
    "email": ContextMessage("role", "email"),
    "phone": ContextMessage("role", "phone"),
    "union_id": ContextMessage("role", "union_id"),
    "open_id": ContextMessage("role", "open_id"),
    "cookie": ContextMessage("role", "cookie"),
    "device": ContextMessage("role", "device"),
    "item": ContextMessage("role", "item"),
    "action": ContextMessage("role", "action"),
    "time": ContextMessage("role", "time"),
    "tag": ContextMessage("role", "tag"),
    "rating": ContextMessage("role", "rating"),
    "query": ContextMessage("role", "query"),
    "weight": ContextMessage("role", "weight"),
    "order": ContextMessage("role", "order"),
    "quantity": ContextMessage("role", "quantity"),
    "price": ContextMessage("role", "price"),
    "amount": ContextMessage("role", "amount"),
    "discount": ContextMessage("role", "discount"),
    "subsidy": ContextMessage("role", "subsidy"),
    "payment": ContextMessage("role", "payment"),
    "campaign": ContextMessage("role", "campaign"),
    "store": ContextMessage("role", "store"),
    "duration": ContextMessage("role", "duration"),
    "category": ContextMessage("role", "category"),
    "brand": ContextMessage("role", "brand"),
    "title": ContextMessage("role", "title"),
    "event_id": ContextMessage("role", "event_id"),
    "unpaid": ContextMessage("role", "unpaid"),
    "refunded": ContextMessage("role", "refunded"),
    "topic": ContextMessage("role", "topic"),
    "keyword": ContextMessage("role", "keyword"),
}
"""The translatable name of each role in `ROLE_TYPES` and `DERIVED_ROLES`."""

TOPIC_ROLES = ("category", "tag", "brand")
"""The roles that describe the subject of an event."""

DERIVED_ROLES = ("topic", "keyword")
"""The roles whose values a build derives from the text of each event's item. No import has them."""

SUBJECT_ROLES = (*TOPIC_ROLES, *DERIVED_ROLES)

OPT_OUT_ATTRIBUTE = "opted_out"
"""The user attribute that disables personalized recommendations if its value is in `TRUE_VALUES`."""

TRUE_VALUES = ("yes", "true", "y", "1", "是")

MULTI_VALUE_SEPARATOR = "|"
"""Separates the terms of a `tag`, `category` or `brand` value that has more than one."""

CONTEXT_PREFIX = "context."
"""The name prefix of a retained column that has no role. It prevents collisions with role names."""

ImportKind = Literal["events", "users", "items", "tags", "contacts", "links"]
"""What the rows of an imported file represent."""

FeedbackMode = Literal["signed", "any"]
"""`signed` distinguishes positive from negative feedback. `any` treats every event as positive, as many papers do."""


def select_subject_roles(log_roles: Collection[str]) -> tuple[str, ...]:
    """Return the roles that summaries of interests use: `DERIVED_ROLES` only stand in for categories and tags."""
    has_supplied_terms = "category" in log_roles or "tag" in log_roles
    return tuple(role for role in (TOPIC_ROLES if has_supplied_terms else SUBJECT_ROLES) if role in log_roles)


@dataclass(frozen=True)
class Events:
    """A behavior log in memory.

    Attributes:
        table: One row per event: the columns of `ROLE_TYPES` that the source provides, then the context columns.
        timezone: The IANA time zone that defines local dates.
        feedback: How events are classified as positive or negative feedback.
        audit: The audit of the import that produced the log.
        users: The column `user`, and user attributes as text. It may include users without events.
        items: The columns `item`, `category`, `tag` and `title`. It may include items without events.
    """

    table: pa.Table = field(repr=False)
    timezone: str = "UTC"
    feedback: FeedbackMode = "signed"
    audit: ImportAudit | None = None
    users: pa.Table | None = field(default=None, repr=False)
    items: pa.Table | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.table)

    def has_role(self, role: str) -> bool:
        """Return whether any event has a non-null value for `role`."""
        return role in self.table.column_names and self.table[role].null_count < len(self.table)
