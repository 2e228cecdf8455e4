"""The requirements that several labels share."""

from limner.common.i18n import ContextMessage
from limner.data.events.record import ROLE_TITLES, SUBJECT_ROLES
from limner.data.timelines.aggregates import ACTIVITY_EVENTS
from limner.labels.base import Requirement

TIMES = Requirement(ContextMessage("requirement", "timestamps"), roles=("time",))
TIME_OF_DAY = Requirement(ContextMessage("requirement", "times of day"), roles=("clock",))
ITEMS = Requirement(ContextMessage("requirement", "items"), roles=("item",))
PURCHASES = Requirement(ContextMessage("requirement", "purchases"), actions=("purchase",))
ORDERS = Requirement(ContextMessage("requirement", "order ids or timestamps"), roles=("order", "time"))
MONEY = Requirement(ContextMessage("requirement", "amounts or prices"), roles=("amount",))
DISCOUNTS = Requirement(ContextMessage("requirement", "discounts"), roles=("discount", "subsidy"))
RATINGS = Requirement(ContextMessage("requirement", "ratings"), roles=("rating",))
BROWSING = Requirement(
    ContextMessage("requirement", "events besides purchases"),
    actions=tuple(action for action in ACTIVITY_EVENTS.actions if action != "purchase"),
)
ANY_TOPIC = Requirement(ContextMessage("requirement", "categories, tags, brands or item titles"), roles=SUBJECT_ROLES)
TOPIC_REQUIREMENTS = {
    "category": Requirement(ContextMessage("requirement", "categories"), roles=("category",)),
    "tag": Requirement(ContextMessage("requirement", "tags"), roles=("tag",)),
    "brand": Requirement(ContextMessage("requirement", "brands"), roles=("brand",)),
    "topic": Requirement(ContextMessage("requirement", "item titles"), roles=("topic",)),
    "keyword": Requirement(ContextMessage("requirement", "item titles"), roles=("keyword",)),
}


def describe_event_role(role: str) -> str:
    """Return the noun phrase for a column of the events, such as "each event's brand"."""
    return ContextMessage("requirement", "each event's {role}", role=ROLE_TITLES.get(role, role))
