"""Small snapshot queries that validate a caller's arguments and combine other modules.

Each function imports what it needs, so that a short command loads only the code of its own query.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import pyarrow as pa

from limner.analytics.profiles.reader import ProfileReader
from limner.common.formatting import StringOrStrings, to_string_list
from limner.common.i18n import Message
from limner.data.events.ids import normalize_id, normalize_ids
from limner.data.events.read_options import convert_and_validate
from limner.data.events.record import Events
from limner.errors import InvalidParameterError
from limner.storage.label_declarations import LabelDeclaration
from limner.storage.snapshot_files import SnapshotTable

if TYPE_CHECKING:
    from limner.analytics.predictions import Prediction
    from limner.evaluation.long_tail import DegreeDistribution


def drop_erased_events(profiles: ProfileReader, events: Events) -> Events:
    """Return `events` without the events and attributes of users whose erasure is pending."""
    if not events.has_role("user"):
        return events
    return replace(
        events, table=profiles.drop_erased_users(events.table), users=profiles.drop_erased_users(events.users)
    )


def list_attribute_names(profiles: ProfileReader) -> list[str]:
    """Return the columns of the user table that are neither `user` nor a label."""
    return [name for name in profiles.user_table.column_names[1:] if name not in profiles.label_entries]


def compute_distribution(profiles: ProfileReader, label: str) -> pa.Table:
    """Return the number of users per value, or per bin, of one label or attribute. Erased users are not counted.

    Raises:
        LimnerError: If `label` does not name exactly one label or attribute.
    """
    from limner.analytics.audiences.distribution import compute_label_distribution
    from limner.analytics.audiences.label_names import resolve_label_names

    name, *other_names = resolve_label_names(profiles, [label])
    if other_names:
        raise InvalidParameterError(Message("Specify only one label or attribute."), parameter="label", value=label)
    column = profiles.get_column(name)
    if profiles.erased_mask.true_count:
        column = column.filter(profiles.visible_mask)
    return compute_label_distribution(name, column, profiles.label_entries.get(name))


def group_users(profiles: ProfileReader, key_labels: list[str], mean_labels: Iterable[str]) -> pa.Table:
    """Return the user count, and the mean of each of `mean_labels`, per combination of values of `key_labels`."""
    from limner.analytics.audiences.label_names import resolve_label_names
    from limner.analytics.summaries import aggregate_users_by_labels

    key_names = resolve_label_names(profiles, key_labels)
    mean_names = resolve_label_names(profiles, list(mean_labels))
    return aggregate_users_by_labels(profiles, key_names, mean_names)


def compute_long_tails(profiles: ProfileReader) -> list[DegreeDistribution]:
    """Return the distributions of items per user and of users per item, or nothing if the log lacks either."""
    from limner.evaluation.long_tail import compute_degree_distribution

    items_per_user = profiles.get_label_table(names=["items"])["items"].drop_null().to_numpy()
    users_per_item = profiles.get_table(SnapshotTable.ITEMS)["people"].drop_null().to_numpy()
    if not (items_per_user.any() and users_per_item.any()):
        return []
    return [compute_degree_distribution(items_per_user), compute_degree_distribution(users_per_item)]


def rank_users_for_item(
    profiles: ProfileReader,
    item: object,
    topics: Mapping[str, StringOrStrings],
    n: int,
    labels: StringOrStrings | None,
    reveal: bool,
) -> pa.Table:
    """Return the `n` best users to offer an item to. `topics` describes, by role, an item that is not imported yet."""
    from limner.analytics.audiences.label_names import resolve_label_names
    from limner.analytics.items import find_item_audience

    topic_lists = {role: to_string_list(values) for role, values in topics.items() if values}
    label_names = resolve_label_names(profiles, labels)
    return find_item_audience(profiles, normalize_id(item), topic_lists, n, label_names, reveal)


def get_association_rules(
    profiles: ProfileReader, min_support: float | None, min_confidence: float | None, all_rules: bool
) -> pa.Table:
    """Return the snapshot's association rules or, if any argument differs from its default, mine new ones.

    Rules with an ineligible item are left out.
    """
    from limner.analytics.eligibility import find_ineligible_items
    from limner.models.association.filtering import drop_rules_with_items

    if min_support is None and min_confidence is None and not all_rules:
        rules = profiles.get_table(SnapshotTable.ASSOCIATION_RULES)
    else:
        from limner.models.association.basket_builder import build_baskets
        from limner.models.association.mining import mine_rules

        baskets = build_baskets(profiles.timelines, "purchase" in profiles.manifest.actions)
        rules = mine_rules(baskets, min_support, min_confidence, all_rules)
    return drop_rules_with_items(rules, find_ineligible_items(profiles))


def complete_basket(profiles: ProfileReader, items: object, n: int) -> pa.Table:
    """Return up to `n` items that the snapshot's association rules add to a basket of one or several item ids."""
    from limner.analytics.items import find_associated_items

    item_ids = [item_id or "" for item_id in normalize_ids(items)]
    return find_associated_items(profiles, item_ids, n)


def predict_action(
    profiles: ProfileReader,
    action: StringOrStrings,
    horizon_days: int | None,
    filters: Mapping[str, StringOrStrings],
    reveal: bool,
) -> Prediction:
    """Train a classifier for whether each user performs `action` within the horizon, on items that match `filters`."""
    from limner.analytics.predictions import predict_target_event

    fields = {"predict": action, "days": horizon_days, **filters}
    target = convert_and_validate(fields, LabelDeclaration, Message("The prediction"))
    return predict_target_event(profiles, target, reveal)
