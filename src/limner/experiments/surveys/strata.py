"""Defines the strata of a survey, by the values of a label or by a list of rules."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from limner.analytics.audiences.audience import Audience
from limner.analytics.audiences.label_names import resolve_breakdown_label
from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.user_groups import UserGroups, UserMask
from limner.common.i18n import Message
from limner.errors import InsufficientDataError, InvalidParameterError, LimitExceededError
from limner.experiments.surveys.sampling import make_disjoint

logger = logging.getLogger(__name__)

EVERYONE = "everyone"
UNKNOWN_STRATUM = Message("(unknown)")
MAX_STRATUM_RULES = 20


def build_strata(profiles: ProfileReader, audience: str, by: str | None, rules: Sequence[str]) -> dict[str, UserMask]:
    """Partition an audience, without the users who opted out, into non-empty strata.

    Args:
        profiles: The snapshot.
        audience: The rule that defines the population.
        by: A label or attribute whose values are the strata.
        rules: Instead of `by`, one rule per stratum. A user belongs to the first rule that they match.

    Raises:
        InsufficientDataError: If all strata are empty.
    """
    if by is not None and rules:
        raise InvalidParameterError(
            Message("Strata are defined either by a label or by rules, not both."), parameter="strata", value=rules
        )
    if len(rules) > MAX_STRATUM_RULES:
        raise LimitExceededError(
            Message(
                "A survey can have at most {limit} strata, not {count}.", limit=MAX_STRATUM_RULES, count=len(rules)
            ),
            parameter="strata",
        )
    audience_mask = Audience.from_rule(profiles, audience).member_mask
    has_opted_out = np.asarray(pc.is_in(profiles.get_column("user"), profiles.get_opted_out_user_ids()))
    population = audience_mask & ~has_opted_out
    if by is None:
        strata = make_disjoint(
            (rule, population & Audience.from_rule(profiles, rule).member_mask) for rule in rules or [EVERYONE]
        )
    else:
        strata = _stratify_by_label(profiles, by, population)
    if not strata:
        raise InsufficientDataError(
            Message("There are no users to invite: no user matches the rules, or all who do have opted out."),
            parameter="audience",
            value=audience,
        )
    for rule in rules:
        if rule not in strata:
            logger.warning(Message("The stratum {rule} is omitted: it has no users outside earlier strata.", rule=rule))
    return strata


def _stratify_by_label(profiles: ProfileReader, by: str, population: UserMask) -> dict[str, UserMask]:
    """Assign a user with several values to the rarest one, because the most frequent would absorb almost everyone."""
    name = resolve_breakdown_label(profiles, by)
    if not population.any():
        return {}
    user_groups = UserGroups.from_label(profiles.get_column(name), profiles.label_entries.get(name), population)
    groups = [(value or UNKNOWN_STRATUM, members) for value, members in user_groups.named_masks or ()]
    strata = make_disjoint(sorted(groups, key=_count_group_members))
    return {value: strata[value] for value, _ in groups if value in strata}


def _count_group_members(group: tuple[str, UserMask]) -> int:
    _, members = group
    return int(members.sum())
