"""Commands that show a user's profile or the labels."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from limner.cli.options import DEFAULT_COMMON_FLAGS, CommonFlags, OutputOption, RevealOption
from limner.cli.output import (
    RightAligned,
    align_right,
    export_if_requested,
    log_truncation,
    print_json,
    print_line,
    print_table,
    render_text,
    validate_output_path,
    write_table,
)
from limner.common.formatting import format_value

if TYPE_CHECKING:
    from limner.workspace import Workspace

_MAX_PRINTED_VALUES = 40
_PROFILE_COLUMN_WIDTH = 48
_UNAVAILABLE_COLUMN_WIDTH = 70


def show_profile(id: str, /, *, reveal: RevealOption = False, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Show one user's labels, the evidence for each, and the changes since the previous build.

    Args:
        id: Any of the user's ids.
    """
    from limner.analytics.profiles.formatting import SECTION_TITLES, build_profile_sections

    workspace = common.open_and_warn_if_stale()
    profile = workspace.profile(id, reveal)
    if common.json:
        print_json(profile)
        return
    as_of = profile["as_of"]
    print_line(f"{profile['user']}, as of {format_value(as_of)}" if as_of else profile["user"])
    changes = profile["changes"]
    if changes["new"]:
        print_line(f"New user since the build as of {format_value(changes['since'])}.")
    elif changes["was"]:
        print_line(f"Changes are relative to the build as of {format_value(changes['since'])}.")
    rows: list[tuple[str, str, str]] = []
    for section, lines in build_profile_sections(profile, workspace.entries(), workspace.titles()).items():
        rows += [("", "", ""), (SECTION_TITLES[section].upper(), "", "")]
        rows += [(line.name, line.value, line.remark) for line in lines]
    print_table(["", "", ""], rows, max_column_width=_PROFILE_COLUMN_WIDTH)
    missing_inputs = profile["unavailable"]
    unknown_labels = [name for name, value in profile["labels"].items() if value is None and name not in missing_inputs]
    if unknown_labels:
        print_line(f"\nUnknown, because this user has too little data: {', '.join(unknown_labels)}.")
    _print_unavailable_labels(missing_inputs)


def show_labels(
    label: str | None = None,
    /,
    *,
    output: OutputOption = None,
    reveal: RevealOption = False,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """List the labels, or show the distribution of one. With -o, export all labels, one row per user.

    Args:
        label: The label or attribute whose distribution to show.
    """
    validate_output_path(output)
    workspace = common.open_and_require_users()
    if label:
        _show_distribution(workspace, label, output, common.json)
    elif output:
        write_table(workspace.labels(reveal), output, common.json)
    else:
        _show_label_catalog(workspace, common.json)


def _show_label_catalog(workspace: Workspace, as_json: bool) -> None:
    catalog = workspace.catalogue().to_pylist()
    # An Arrow table holds plain strings, and the entries hold the messages that can name a flag.
    missing_inputs = {entry.name: entry.missing_inputs for entry in workspace.entries() if entry.missing_inputs}
    if as_json:
        print_json([row | {"needs": missing_inputs.get(row["name"])} for row in catalog])
        return
    rows = [
        (row["name"], row["title_zh"], row["tier"], row["dimension"], f"{row['coverage']:.1%}", row["definition"])
        for row in catalog
        if row["name"] not in missing_inputs
    ]
    print_table(["label", "", "tier", "dimension", RightAligned("coverage"), "definition"], rows)
    _print_unavailable_labels(missing_inputs)


def _show_distribution(workspace: Workspace, label: str, output_path: Path | None, as_json: bool) -> None:
    distribution = workspace.distribution(label)
    if export_if_requested(distribution, output_path, as_json):
        return
    for entry in workspace.entries():
        if label in (entry.name, entry.title, entry.title_zh):
            print_line(f"{entry.name}: {entry.title}, {entry.title_zh}\n{entry.definition}")
            print_line(f"Unavailable: it needs {render_text(entry.missing_inputs)}.\n" if entry.missing_inputs else "")
    rows = [
        (format_value(row["value"]), f"{row['people']:,}", f"{row['share']:.1%}")
        for row in distribution[:_MAX_PRINTED_VALUES].to_pylist()
    ]
    print_table(["value", *align_right("users", f"share of {workspace.audience().everyone:,} users")], rows)
    log_truncation(distribution, _MAX_PRINTED_VALUES)


def _print_unavailable_labels(missing_inputs: Mapping[str, str]) -> None:
    """Print the labels grouped by what they need. `spend_30d` is omitted if `spend` is listed."""
    labels_by_missing_input = defaultdict(list)
    for name, missing_input in missing_inputs.items():
        base_name = re.sub(r"_\d+d$", "", name)
        if base_name == name or base_name not in missing_inputs:
            labels_by_missing_input[render_text(missing_input)].append(name)
    if labels_by_missing_input:
        rows = [
            (f"  {', '.join(names)}", f"needs {requirement}") for requirement, names in labels_by_missing_input.items()
        ]
        print_line("\nUnavailable:")
        print_table(["", ""], rows, max_column_width=_UNAVAILABLE_COLUMN_WIDTH)
