"""Regenerates the label tables of labels.md from the registry: python -m docs.label_table"""

import re
from itertools import groupby
from pathlib import Path

from limner.labels.registry import BUILTIN_LABELS
from limner.labels.titles import DIMENSION_TITLES

PAGE_PATH = Path(__file__).with_name("labels.md")
HEADING = "## Every label\n"
LEGEND = (
    "A label marked † also exists with the suffixes `_7d`, `_30d` and `_90d`, "
    "and one marked ‡ with `_30d` and `_90d`.\n"
    "These variants cover only that many days before the as-of date."
)


def get_section_title(label):
    return f"Facts: {DIMENSION_TITLES[label.dimension]}" if label.tier == "fact" else label.tier.title()


def get_window_marker(label):
    if f"{label.name}_7d" in BUILTIN_LABELS:
        return " †"
    return " ‡" if f"{label.name}_30d" in BUILTIN_LABELS else ""


def render_label_tables():
    """Return the last section of labels.md, with one Markdown table per tier or fact dimension."""
    lines = [HEADING, LEGEND]
    all_time_labels = [label for name, label in BUILTIN_LABELS.items() if not re.search(r"_\d+d$", name)]
    for title, labels in groupby(all_time_labels, get_section_title):
        lines += ["", f"### {title}", "", "| name | 名称 | definition |", "|---|---|---|"]
        for label in labels:
            lines.append(f"| `{label.name}`{get_window_marker(label)} | {label.title_zh} | {label.definition} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    introduction, _, _ = PAGE_PATH.read_text("utf-8").partition(HEADING)
    PAGE_PATH.write_text(introduction + render_label_tables(), "utf-8")
