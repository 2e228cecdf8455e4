"""The translatable names of all roles that an input column can have."""

from limner.common.i18n import ContextMessage
from limner.data.events.record import ROLE_TITLES

INPUT_ROLE_TITLES = ROLE_TITLES | {
    "year": ContextMessage("role", "year"),
    "month": ContextMessage("role", "month"),
    "day": ContextMessage("role", "day"),
    "hour": ContextMessage("role", "hour"),
    "minute": ContextMessage("role", "minute"),
    "second": ContextMessage("role", "second"),
    "clock": ContextMessage("role", "clock"),
    "refund": ContextMessage("role", "refund"),
    "status": ContextMessage("role", "status"),
    "discount_amount": ContextMessage("role", "discount_amount"),
    "discount_rate": ContextMessage("role", "discount_rate"),
    "paid_rate": ContextMessage("role", "paid_rate"),
    "order_total": ContextMessage("role", "order_total"),
    "order_refund": ContextMessage("role", "order_refund"),
    "order_shipping": ContextMessage("role", "order_shipping"),
    "order_tax": ContextMessage("role", "order_tax"),
    "order_discount": ContextMessage("role", "order_discount"),
    "list_amount": ContextMessage("role", "list_amount"),
    "list_price": ContextMessage("role", "list_price"),
    "returned_quantity": ContextMessage("role", "returned_quantity"),
    "shipping": ContextMessage("role", "shipping"),
    "tax": ContextMessage("role", "tax"),
    "currency": ContextMessage("role", "currency"),
    "refund_status": ContextMessage("role", "refund_status"),
    "cancelled": ContextMessage("role", "cancelled"),
    "paid": ContextMessage("role", "paid"),
    "contact": ContextMessage("role", "contact"),
    "alias": ContextMessage("role", "alias"),
    "alias_kind": ContextMessage("role", "alias_kind"),
    "request": ContextMessage("role", "request"),
    "scene": ContextMessage("role", "scene"),
    "position": ContextMessage("role", "position"),
    "propensity": ContextMessage("role", "propensity"),
    "click": ContextMessage("role", "click"),
    "explored": ContextMessage("role", "explored"),
    "probability": ContextMessage("role", "probability"),
    "score": ContextMessage("role", "score"),
    "arm": ContextMessage("role", "arm"),
    "experiment": ContextMessage("role", "experiment"),
}
"""`ROLE_TITLES`, plus the roles that parsing consumes and those of tables other than event logs."""


def get_role_title(role: str) -> str:
    """Return the translatable name of `role`, or `role` itself if it has none."""
    return INPUT_ROLE_TITLES.get(role, role)
