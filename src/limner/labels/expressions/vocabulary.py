"""The values that the literals of a rule may name, and the titles under which pages show them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Renderer, join_list, join_sentences
from limner.data.events.record import DERIVED_ROLES
from limner.data.item_table import get_display_names
from limner.errors import suggest_nearest_name
from limner.labels.expressions.nodes import ExpressionSyntaxError, LabelCondition
from limner.labels.expressions.value_matcher import ValueMatcher
from limner.labels.titles import get_value_title, list_titled_values
from limner.storage.label_entries import LabelEntry

if TYPE_CHECKING:
    from limner.data.timelines.partitioned import PartitionedTimelines

TitleLookup = Callable[[pa.Array], pa.Array]

CHINESE_RENDERER = Renderer("zh")

ITEM_BASED_ROLES = ("title", *DERIVED_ROLES)
"""The roles of event filters whose value is that of the event's item, so that they share the item's codes."""


def get_item_titles(items: pa.Table, item_ids: pa.Array) -> pa.Array:
    """Return the title of each of `item_ids`, or null."""
    return get_display_names(items).take(pc.index_in(item_ids, items["item"])).combine_chunks().cast(pa.string())


def get_item_titles_or_ids(items: pa.Table, item_ids: pa.Array) -> pa.Array:
    """Return the title of each of `item_ids`. An item without one is known by its id, which may be its name."""
    return pc.coalesce(get_item_titles(items, item_ids), item_ids)


def list_catalog_terms(items: pa.Table, timelines: PartitionedTimelines, role: str) -> pa.Array:
    """Return the distinct values of `role` in the item table and in the events."""
    arrays = [dictionary.values for dictionary in timelines.list_dictionaries(role)]
    if role in ("tag", "keyword"):
        arrays += pc.list_flatten(items[f"{role}s"]).chunks
    elif role == "title":
        arrays += pc.coalesce(get_display_names(items), items["item"]).chunks
    elif role in ("item", "category", "brand", "topic"):
        arrays += items[role].chunks
    return pa.chunked_array([array.cast(pa.string()) for array in arrays], pa.string()).drop_null().unique()


def create_value_title_lookup(entry: LabelEntry | None) -> TitleLookup | None:
    """Return a function from the values of a label to their Chinese titles, or None if they have no titles."""
    has_titles = entry is not None and (entry.generated_values or list_titled_values(entry.name))
    return partial(_translate_values, entry) if entry and has_titles else None


def check_classes(condition: LabelCondition, entry: LabelEntry) -> None:
    """Raise `ExpressionSyntaxError` unless each literal of `condition` is a class of `entry`, or the title of one."""
    matcher = ValueMatcher(pa.array(entry.classes), get_titles=create_value_title_lookup(entry))
    _, is_class = matcher.match_literals(condition.values, is_substring=condition.operator == "contains")
    if is_class.all():
        return
    literal = condition.values[is_class.argmin()]
    titles = [] if matcher.titles is None else matcher.titles.to_pylist()
    choices = join_list(get_value_title(entry, value) for value in entry.classes)
    raise ExpressionSyntaxError(
        literal.position,
        Message('{name} is never "{value}".', name=condition.label.text, value=literal.text),
        join_sentences(
            suggest_nearest_name(literal.text, [*entry.classes, *titles]),
            Message("Choose from: {choices}.", choices=choices),
        ),
    )


def _translate_values(entry: LabelEntry, values: pa.Array) -> pa.Array:
    titles = [value and CHINESE_RENDERER.render(get_value_title(entry, value)) for value in values.to_pylist()]
    return pa.array(titles, pa.string())
