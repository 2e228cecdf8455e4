"""The event filter that declared labels and experiment metrics share: actions, and terms for an item or topic role."""

from collections.abc import Mapping, Sequence

from limner.common.formatting import to_string_list
from limner.common.i18n import ContextMessage, Text, join_list
from limner.data.events.actions import ACTION_TITLES
from limner.data.events.record import DERIVED_ROLES, ROLE_TITLES, TOPIC_ROLES

FILTER_ROLES = ("item", *TOPIC_ROLES)
"""The roles by which an experiment's metric can filter its events."""

LABEL_FILTER_ROLES = (*FILTER_ROLES, *DERIVED_ROLES)
"""The roles by which a label can filter its events."""


def get_filter_terms(declaration: object, roles: Sequence[str] = FILTER_ROLES) -> dict[str, tuple[str, ...]]:
    """Return the terms of each of `roles` by which `declaration` filters.

    `declaration` has an attribute for each role, with one term or a list of terms. An empty value does not filter.
    """
    return {role: tuple(to_string_list(value)) for role in roles if (value := getattr(declaration, role))}


def requires_exact_match(role: str) -> bool:
    """Return whether filter terms for `role` are ids. Other terms match regardless of case and character width."""
    return role == "item"


def describe_events(actions: Sequence[str], terms_by_role: Mapping[str, Sequence[str]] | None = None) -> Text:
    """Return a noun phrase such as "purchase events with category tea or coffee". No `actions` means all activity."""
    if actions:
        action_titles = join_list((ACTION_TITLES[action] for action in actions), "and")
        description = ContextMessage("event filter", "{actions} events", actions=action_titles)
    else:
        description = ContextMessage("event filter", "activity events")
    for role, terms in (terms_by_role or {}).items():
        description = ContextMessage(
            "event filter",
            "{events} with {role} {terms}",
            events=description,
            role=ROLE_TITLES[role],
            terms=join_list(terms, "or"),
        )
    return description
