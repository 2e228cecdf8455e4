"""The actions that an event can have, and the feedback that each implies."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from limner.common.i18n import ContextMessage


@dataclass(frozen=True)
class ActionSemantics:
    """How an action is interpreted.

    Attributes:
        sign: 1 for positive feedback, -1 for negative feedback, 0 for neither.
        weight: The strength of the feedback, relative to a view.
        is_explicit: Whether the action is explicit feedback, such as a rating.
        is_decisive: Whether the action overrides the user's earlier feedback on the same item.
        is_active: Whether the action counts as user activity.
    """

    sign: int
    weight: float = 1
    is_explicit: bool = False
    is_decisive: bool = False
    is_active: bool = True


# Timeline files store an action as its index in this table, so new actions must be appended.
ACTIONS = {
    "interact": ActionSemantics(sign=1),
    "view": ActionSemantics(sign=1),
    "click": ActionSemantics(sign=1),
    "search": ActionSemantics(sign=1),
    "play": ActionSemantics(sign=1),
    "share": ActionSemantics(sign=1, weight=2),
    "comment": ActionSemantics(sign=1, weight=2),
    "cart": ActionSemantics(sign=1, weight=3),
    "purchase": ActionSemantics(sign=1, weight=5, is_decisive=True),
    "tag": ActionSemantics(sign=1, is_explicit=True),
    "favorite": ActionSemantics(sign=1, weight=3, is_explicit=True, is_decisive=True),
    "like": ActionSemantics(sign=1, weight=3, is_explicit=True, is_decisive=True),
    "rate": ActionSemantics(sign=1, is_explicit=True, is_decisive=True),
    "dislike": ActionSemantics(sign=-1, is_explicit=True, is_decisive=True),
    "return": ActionSemantics(sign=-1, is_decisive=True, is_active=False),
    "impression": ActionSemantics(sign=0, is_active=False),
    "adjustment": ActionSemantics(sign=0, is_active=False),  # an order line with zero quantity or amount
    "cancelled": ActionSemantics(sign=0),  # a line of a cancelled or unpaid order
    "other": ActionSemantics(sign=0),
    "uncart": ActionSemantics(sign=0),  # removal of an item from the cart
    "unfavorite": ActionSemantics(sign=0),
}

ACTION_TITLES = {
    "interact": ContextMessage("action", "interact"),
    "view": ContextMessage("action", "view"),
    "click": ContextMessage("action", "click"),
    "search": ContextMessage("action", "search"),
    "play": ContextMessage("action", "play"),
    "share": ContextMessage("action", "share"),
    "comment": ContextMessage("action", "comment"),
    "cart": ContextMessage("action", "cart"),
    "purchase": ContextMessage("action", "purchase"),
    "tag": ContextMessage("action", "tag"),
    "favorite": ContextMessage("action", "favorite"),
    "like": ContextMessage("action", "like"),
    "rate": ContextMessage("action", "rate"),
    "dislike": ContextMessage("action", "dislike"),
    "return": ContextMessage("action", "return"),
    "impression": ContextMessage("action", "impression"),
    "adjustment": ContextMessage("action", "adjustment"),
    "cancelled": ContextMessage("action", "cancelled"),
    "other": ContextMessage("action", "other"),
    "uncart": ContextMessage("action", "uncart"),
    "unfavorite": ContextMessage("action", "unfavorite"),
}
"""The translatable name of each action."""

TRANSACTION_ACTIONS = ("purchase", "return")
"""The actions whose amounts sum to a user's spend. The amount of a return is negative."""

# The action that each role implies, in order of precedence.
_DEFAULT_ACTION_BY_ROLE = {
    "order": "purchase",
    "quantity": "purchase",
    "price": "purchase",
    "amount": "purchase",
    "rating": "rate",
    "tag": "tag",
    "query": "search",
}


def infer_default_action(roles: Container[str]) -> str:
    """Return the action of events that specify none, based on the `roles` that they have.

    Args:
        roles: The roles of a file's columns, or the fields of one event.
    """
    for role, action in _DEFAULT_ACTION_BY_ROLE.items():
        if role in roles:
            return action
    return "interact"


def select_actions(predicate: Callable[[ActionSemantics], bool]) -> tuple[str, ...]:
    """Return the names of the actions that satisfy `predicate`."""
    return tuple(name for name, semantics in ACTIONS.items() if predicate(semantics))
