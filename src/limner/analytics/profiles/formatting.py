"""Formats a profile as sections of lines, identically for a terminal and for a page."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from limner.common.formatting import format_value
from limner.common.i18n import Message, join_clauses, join_list
from limner.labels.titles import DIMENSION_TITLES, TIER_TITLES, get_value_title
from limner.storage.label_entries import LabelEntry

SECTION_TITLES = {**DIMENSION_TITLES, **TIER_TITLES}
"""The heading of each key that `build_profile_sections` returns."""

_WINDOW_LABEL_PATTERN = re.compile(r"(?P<base_name>\w+)_(?P<days>\d+)d")
_MAX_LISTED_FRIENDS = 10


class ProfileLine(NamedTuple):
    """One formatted label, attribute or relation of a user.

    Attributes:
        name: The name of the label or attribute.
        title: Its display name.
        value: The formatted value.
        remark: The evidence, the values in recent windows, and the previous value, as far as they exist.
    """

    name: str
    title: str
    value: str
    remark: str


def build_profile_sections(
    profile: dict[str, Any], entries: Iterable[LabelEntry], get_item_title: Callable[[str], str | None]
) -> dict[str, list[ProfileLine]]:
    """Group the known values of a profile into sections.

    Fact labels are grouped by dimension, and other labels by tier. A window label such as `orders_30d` becomes a
    remark on the line of its base label.

    Args:
        profile: The result of `Workspace.profile`.
        entries: The descriptions of the labels, in display order.
        get_item_title: Returns the title of an item id, or None if the item has none.

    Returns:
        The lines of each non-empty section, keyed as in `SECTION_TITLES`.
    """
    labels = profile["labels"]
    previous_values = profile["changes"]["was"]
    visible_entries = {
        entry.name: entry for entry in entries if labels[entry.name] is not None or entry.name in previous_values
    }

    def format_entry_value(entry: LabelEntry, value: Any) -> str:
        if value and entry.kind == "items":
            value = [get_item_title(item_id) or item_id for item_id in value]
        return get_value_title(entry, value)

    window_remarks = defaultdict(list)
    for name in list(visible_entries):
        match = _WINDOW_LABEL_PATTERN.fullmatch(name)
        if match and match["base_name"] in visible_entries:
            window_value = format_entry_value(visible_entries.pop(name), labels[name])
            remark = Message("{value} in {days} days", value=window_value, days=match["days"])
            window_remarks[match["base_name"]].append(remark)

    sections: dict[str, list[ProfileLine]] = defaultdict(list)
    sections["who"] = _build_attribute_lines(profile)
    for name, entry in visible_entries.items():
        remarks = [profile["evidence"].get(name), join_list(window_remarks[name])]
        if name in previous_values:
            remarks.append(Message("was {value}", value=format_entry_value(entry, previous_values[name])))
        line = ProfileLine(name, entry.title, format_entry_value(entry, labels[name]), join_clauses(remarks))
        sections[entry.dimension if entry.tier == "fact" else entry.tier].append(line)
    sections["mined"] += _build_relation_lines(profile)
    return {key: lines for key, lines in sections.items() if lines}


def _build_attribute_lines(profile: dict[str, Any]) -> list[ProfileLine]:
    lines = [ProfileLine(name, name, format_value(value), "") for name, value in profile["attributes"].items() if value]
    if len(profile["ids"]) > 1:
        lines.append(ProfileLine("ids", Message("Linked ids"), format_value(profile["ids"]), ""))
    return lines


def _build_relation_lines(profile: dict[str, Any]) -> list[ProfileLine]:
    lines = []
    if neighbors := profile["neighbours"]:
        neighbor_ids = format_value([neighbor["user"] for neighbor in neighbors])
        similarities = join_list(f"{neighbor['likeness']:.2f}" for neighbor in neighbors)
        remark = Message("cosine similarity {similarities}", similarities=similarities)
        lines.append(ProfileLine("neighbours", Message("Similar users"), neighbor_ids, remark))
    if friends := profile["friends"]:
        friend_ids = format_value(friends[:_MAX_LISTED_FRIENDS])
        if len(friends) > _MAX_LISTED_FRIENDS:
            friend_ids = Message("{ids} and more", ids=friend_ids)
        lines.append(ProfileLine("friends with", Message("Friends with"), friend_ids, ""))
    return lines
