"""Queries on the items of a snapshot: an item's profile, popular items, and an item's target audience."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.audiences.audience import Audience
from limner.analytics.audiences.ranking import select_top_scoring_users
from limner.analytics.eligibility import drop_items, find_ineligible_items
from limner.analytics.item_search import MAX_QUERY_CHARACTERS, build_search_text, find_matches, get_search_text
from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.table_messages import read_translatable_rows
from limner.analytics.user_groups import UserMask
from limner.common.i18n import Command, Message, Option, join_list
from limner.data.events.ids import find_sorted_index
from limner.data.events.record import DERIVED_ROLES, MULTI_VALUE_SEPARATOR, TOPIC_ROLES
from limner.data.events.spelling import match_terms
from limner.data.item_table import get_display_names
from limner.data.timelines.aggregates import ALL_EVENTS, PURCHASE_EVENTS, EventFilter, ScalarAggregate
from limner.errors import InsufficientDataError, InvalidParameterError, NotFoundError
from limner.labels.expressions.formatting import format_literal
from limner.models.association.bought_together import find_bought_together
from limner.storage.snapshot_files import UNIVERSAL_SHARE, SnapshotTable

_MAX_AUDIENCE_TRAITS = 8
_MAX_ASSOCIATED_ITEMS = 5
_MAX_SUGGESTED_ITEMS = 5
_POPULARITY_COLUMNS = ("recent_people", "people", "events")
# Heavy users are overrepresented for every item, so labels that measure volume say nothing about a particular one.
_VOLUME_LABEL_KINDS = ("count", "number", "items")


def get_item_profile(profiles: ProfileReader, item: str, include_traits: bool) -> dict[str, Any]:
    """Return the row of `item` in the item table, with two more keys.

    `who` holds the portrait rows that are overrepresented among the item's users, or nothing unless `include_traits`.
    `together` holds the items that association rules link to it.

    Raises:
        NotFoundError: If `item` is neither the id of an item nor the title of exactly one.
    """
    item_row = _find_item_row(profiles, item)
    if item_row is None:
        raise _create_unknown_item_error(profiles, item)
    item = item_row["item"]
    traits = _compute_user_traits(profiles, item_row) if include_traits and item_row["people"] else []
    associated_items = find_associated_items(profiles, [item], _MAX_ASSOCIATED_ITEMS)
    return item_row | {"who": traits, "together": associated_items.to_pylist()}


def find_associated_items(profiles: ProfileReader, item_ids: list[str], n: int) -> pa.Table:
    """Return up to `n` eligible items that the association rules add to a basket, whose own items may be ineligible."""
    rules = drop_items(profiles.get_table(SnapshotTable.ASSOCIATION_RULES), "right", find_ineligible_items(profiles))
    return find_bought_together(rules, item_ids, n)


def select_popular_rows(
    profiles: ProfileReader, n: int, *, topics: bool, rising: bool, containing: str, include_ineligible: bool
) -> pa.Table:
    """Return the `n` items or topics with the most recent users, or with the most users if the log has no times.

    Args:
        profiles: The snapshot.
        n: The maximum number of rows.
        topics: Whether to rank the topic table instead of the item table.
        rising: Whether to rank by the `rise` column instead.
        containing: If not empty, only the rows that match this search text. Matches of whole words come first.
        include_ineligible: Whether to keep unavailable items and fees, which a search with `containing` always does.
    """
    table_name = SnapshotTable.TOPICS if topics else SnapshotTable.ITEMS
    table = profiles.get_table(table_name)
    if not (topics or containing or include_ineligible):
        table = drop_items(table, "item", find_ineligible_items(profiles))
    if n < 1:
        raise InvalidParameterError(
            Message("The number of rows must be at least 1, but is {value}.", value=n), parameter="n", value=n
        )
    if rising and "rise" not in table.column_names:
        raise InsufficientDataError(
            Message("Trends cannot be computed, because the log has no timestamps."), parameter="rising", value=rising
        )
    sort_columns = {}
    if containing:
        row_indices, is_partial = find_matches(get_search_text(profiles, table_name), containing)
        if not topics:
            sort_columns["has_id"] = row_indices == find_sorted_index(table["item"], containing.strip())
        sort_columns["has_words"] = ~is_partial
    else:
        row_indices = np.flatnonzero(np.asarray(pc.greater(table["rise" if rising else "events"], 0).fill_null(False)))
    if topics:
        sort_columns["is_informative"] = _is_informative_term(profiles, table.take(row_indices))
    for name in ("rise", *_POPULARITY_COLUMNS) if rising else _POPULARITY_COLUMNS:
        if name in table.column_names:
            sort_columns[name] = table[name].take(row_indices)
    order = pc.sort_indices(pa.table(sort_columns), [(name, "descending") for name in sort_columns])
    return table.take(row_indices[np.asarray(order[:n])])


def find_item_audience(
    profiles: ProfileReader, item: str | None, topics: Mapping[str, list[str]], n: int, labels: list[str], reveal: bool
) -> pa.Table:
    """Return the `n` best users to offer an item to, with their `score`.

    An item with enough buyers gets their lookalikes. A cold-start item gets the users with the highest affinity for its
    topics. Users who already bought, returned or disliked the item are excluded.

    Args:
        profiles: The snapshot.
        item: The item's id, or None for an item that only `topics` describe.
        topics: Terms by role, such as categories. If not empty, they replace the item's own topics and buyers.
        n: The maximum number of users.
        labels: The label columns to include.
        reveal: Whether to unmask email addresses and phone numbers.
    """
    from limner.analytics.audiences import lookalikes  # Loads SciPy, which listing items does not need.

    item_row = _find_item_row(profiles, item) if item else None
    item_id = item_row["item"] if item_row else item or ""
    if item_row is None and not topics:
        raise _create_unknown_item_error(profiles, item_id)

    if "purchase" in profiles.manifest.actions:
        seed_mask = _find_users_with_event(profiles, item_id, PURCHASE_EVENTS)
    else:
        seed_mask = _find_users_with_event(profiles, item_id, ALL_EVENTS, flag_column="positive_indicator")
    excluded_mask = seed_mask | _find_users_with_event(profiles, item_id, ALL_EVENTS, flag_column="negative_indicator")

    can_train_lookalike_model = seed_mask.sum() >= lookalikes.MIN_SEED_USERS and not seed_mask.all()
    if not topics and can_train_lookalike_model:
        feedback_counts = lookalikes.count_positive_feedback(profiles)
        scores = lookalikes.compute_lookalike_scores(profiles, feedback_counts, seed_mask, [item_id])
    else:
        topics = topics or _get_item_topics(item_row or {}, profiles.manifest.roles)
        if not topics:
            raise _create_cold_start_error(item_id, lookalikes.MIN_SEED_USERS)
        scores = lookalikes.compute_topic_affinity(lookalikes.count_positive_feedback(profiles, topics), topics)
        if not scores.any():
            terms = [term for role_terms in topics.values() for term in role_terms]
            raise InsufficientDataError(Message("No user has a positive event for {topics}.", topics=join_list(terms)))
    return select_top_scoring_users(profiles, np.where(excluded_mask, 0, scores), n, labels, reveal)


def _is_informative_term(profiles: ProfileReader, terms: pa.Table) -> pa.ChunkedArray:
    """Return false for the rows of the topic table that would fill the top of any ranking.

    They are keywords, of which each item has several, and brands that nearly every user has, such as "National".
    """
    is_universal_brand = (pc.field("topic") == "brand") & (pc.field("share") == UNIVERSAL_SHARE)
    universal_brands = profiles.get_table(SnapshotTable.MEAN_TOPIC_SHARES).filter(is_universal_brand)["word"]
    is_universal = pc.and_(pc.equal(terms["kind"], "brand"), pc.is_in(terms["topic"], universal_brands))
    return pc.and_not(pc.not_equal(terms["kind"], "keyword"), is_universal)


def _find_item_row(profiles: ProfileReader, item: str) -> dict[str, Any] | None:
    """Return the row of the item with the id `item` or else of the only item with that title, if there is one."""
    items = profiles.get_table(SnapshotTable.ITEMS)
    row_index = find_sorted_index(items["item"], item)
    rows = items.slice(row_index, 1) if row_index >= 0 else items.filter(match_terms(get_display_names(items), [item]))
    return rows.to_pylist()[0] if len(rows) == 1 else None


def _compute_user_traits(profiles: ProfileReader, item_row: Mapping[str, Any]) -> list[dict[str, Any]]:
    action = "purchase" if item_row.get("buyers") else "anything"
    portrait = Audience.from_rule(profiles, f"did {action} of item {format_literal(item_row['item'])}").portrait()
    volume_labels = {name for name, entry in profiles.label_entries.items() if entry.kind in _VOLUME_LABEL_KINDS}
    significant_rows = read_translatable_rows(portrait.filter(portrait["clear"]))
    traits = [row for row in significant_rows if row["z"] > 0 and row["label"] not in volume_labels]
    return traits[:_MAX_AUDIENCE_TRAITS]


def _find_users_with_event(
    profiles: ProfileReader, item: str, event_filter: EventFilter, flag_column: str | None = None
) -> UserMask:
    """Return whether each user has an event of `item` that has an action of `event_filter` and a set `flag_column`."""
    item_filter = EventFilter(event_filter.actions, None, "item", (item,))
    return profiles.timelines.compute_scalar(ScalarAggregate("count", item_filter, flag_column), profiles.as_of) > 0


def _get_item_topics(item_row: Mapping[str, Any], log_roles: Collection[str]) -> dict[str, list[str]]:
    """Return the terms of an item by role. Its topic and keywords count only if it has no category and no tag."""
    topics = {role: item_row[role].split(MULTI_VALUE_SEPARATOR) for role in TOPIC_ROLES if item_row.get(role)}
    if item_row["tags"]:
        topics["tag"] = item_row["tags"]
    if "topic" in log_roles and "category" not in topics and "tag" not in topics:
        derived_terms = ([item_row["topic"]] if item_row["topic"] else [], item_row["keywords"])
        topics |= {role: terms for role, terms in zip(DERIVED_ROLES, derived_terms, strict=True) if terms}
    return topics


def _create_cold_start_error(item: str, min_user_count: int) -> InsufficientDataError:
    return InsufficientDataError(
        Message(
            'The item "{item}" has fewer than {minimum} users and no category, tag or brand.',
            item=item,
            minimum=min_user_count,
        ),
        hint=Message("Describe it with {options}.", options=join_list([Option(role) for role in TOPIC_ROLES], "or")),
        parameter="item",
        value=item,
    )


def _create_unknown_item_error(profiles: ProfileReader, item: str) -> NotFoundError:
    items = profiles.get_table(SnapshotTable.ITEMS)
    names = build_search_text(pa.table({"title": get_display_names(items)}))
    row_indices, _ = find_matches(names, item[:MAX_QUERY_CHARACTERS])
    suggested_ids = items["item"].take(row_indices[:_MAX_SUGGESTED_ITEMS]).to_pylist()
    if suggested_ids:
        hint = Message("The titles of these items contain it: {ids}.", ids=join_list(suggested_ids))
    else:
        list_items = Command("items", cli="limner items", python="Workspace.hot()")
        hint = Message("To list popular items, use {command}.", command=list_items)
    return NotFoundError(Message('No item has the id "{item}".', item=item), hint=hint, parameter="item", value=item)
