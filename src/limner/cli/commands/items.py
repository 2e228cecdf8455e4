"""Commands for item profiles and association rules."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import limner
from limner.cli.arguments import validate_row_limit
from limner.cli.commands.audiences import print_traits
from limner.cli.options import DEFAULT_COMMON_FLAGS, DEFAULT_INPUT_FLAGS, CommonFlags, InputFlags, OutputOption
from limner.cli.output import (
    align_right,
    export_if_requested,
    log_truncation,
    print_arrow_table,
    print_json,
    print_line,
    print_table,
    validate_output_path,
)
from limner.common.formatting import format_label_value, format_value
from limner.errors import InvalidParameterError

if TYPE_CHECKING:
    import pyarrow as pa

    from limner.workspace import Workspace

logger = logging.getLogger(__name__)

_RANKING_COLUMNS = ("kind", "topic", "item", "title", "category", "recent_people", "people", "events", "trend")
_PERCENTAGE_FIELDS = ("popularity", "repeat_rate")
_FIELD_NOTES = {
    "popularity": "of all items have fewer users",
    "repeat_rate": "of the buyers bought it on more than one day",
    "price": "average per unit sold, before discounts",
    "trend": "recent share of users / share in the period before",
}
_DEFAULT_PRINTED_ROW_COUNT = 20
_UNLIMITED_ROW_COUNT = 2**31


def show_items(
    id: str | None = None,
    /,
    *,
    topics: bool = False,
    rising: bool = False,
    search: str = "",
    n: Annotated[int | None, Parameter(name="-n")] = None,
    output: OutputOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """List the most popular items, or show the profile of one item. With -o, export the profiles of all items.

    Args:
        id: The item to show.
        topics: List categories, tags and brands instead of items, or topics and keywords if the log has none.
        rising: Rank by trend instead of by the number of users.
        search: List only what has all of these words, in any order.
        n: The number of rows to list.
    """
    validate_output_path(output)
    workspace = common.open_and_warn_if_stale()
    if id is not None:
        _show_item_profile(workspace, id, output, common.json)
        return
    exports_all_items = bool(output) and n is None
    if n is None:
        n = _UNLIMITED_ROW_COUNT if output else _DEFAULT_PRINTED_ROW_COUNT
    ranking = workspace.hot(n, topics=topics, rising=rising, containing=search, include_ineligible=exports_all_items)
    if export_if_requested(ranking, output, common.json):
        return
    if len(ranking):
        _print_ranking(ranking, workspace.manifest.recent_window_days)
    elif search:
        print_line("Nothing matches this search.")
    elif rising:
        print_line("Nothing is trending.")
    else:
        print_line("The log has no categories, tags, brands or item titles." if topics else "The log has no items.")


def _print_ranking(ranking: pa.Table, window_days: int | None) -> None:
    if window_days and ranking["trend"].null_count < len(ranking):
        print_line(f"trend = share in the last {window_days} days / share in the {window_days} days before\n")
    if "item" in ranking.column_names:
        from limner.data.item_table import get_display_names

        ranking = ranking.set_column(ranking.column_names.index("title"), "title", get_display_names(ranking))
        ranking = ranking.drop_columns([name for name in ("topic",) if name in ranking.column_names])
    print_arrow_table(ranking.select([name for name in _RANKING_COLUMNS if name in ranking.column_names]))


def _show_item_profile(workspace: Workspace, item_id: str, output_path: Path | None, as_json: bool) -> None:
    if output_path:
        raise InvalidParameterError("-o exports the profiles of all items.", hint="Omit the id, or use --json.")
    profile = workspace.item(item_id)
    if as_json:
        print_json(profile)
        return
    audience_traits = profile.pop("who")
    associated_items = profile.pop("together")
    field_rows = [
        (name, format_label_value(value, "share" if name in _PERCENTAGE_FIELDS else ""), _FIELD_NOTES.get(name, ""))
        for name, value in profile.items()
        if value is not None
    ]
    print_table(["", "", ""], field_rows)
    if audience_traits:
        print_line("\nIts users, compared with all users:")
        print_traits(audience_traits)
    if associated_items:
        get_title = workspace.titles()
        rule_rows = [
            (rule["item"], get_title(rule["item"]) or "", f"{rule['confidence']:.1%}", format_value(rule["lift"]))
            for rule in associated_items
        ]
        print_line("\nOften in the same basket:")
        print_table(["item", "title", *align_right("confidence", "lift")], rule_rows)


def show_association_rules(
    log: str | None = None,
    /,
    *,
    min_support: float | None = None,
    min_confidence: float | None = None,
    all_rules: bool = False,
    n: Annotated[int | None, Parameter(name="-n")] = None,
    output: OutputOption = None,
    input_flags: InputFlags = DEFAULT_INPUT_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Mine association rules: which items occur in the same basket.

    Args:
        log: A log, or a file of baskets. Default: the events of the workspace.
        min_support: The minimum support, as a fraction or a number of baskets.
        min_confidence: The minimum confidence, from 0 to 1.
        all_rules: List every rule that meets the thresholds, without pruning, sorted by lift.
        n: The number of rules. Default: 20 on screen, all in a file.
    """
    validate_output_path(output, log)
    validate_row_limit(n)
    get_title = None
    if log:
        rules = limner.rules(log, min_support, min_confidence, all_rules, **input_flags.to_keywords())
    else:
        input_flags.require_unset()
        workspace = common.open_and_warn_if_stale()
        rules = workspace.rules(min_support, min_confidence, all_rules)
        get_title = workspace.titles()
    logger.info(f"{len(rules):,} rules. {rules.schema.metadata[b'method'].decode()}")
    if export_if_requested(rules[:n], output, common.json):
        return

    def format_items(item_ids: list[str]) -> str:
        return ", ".join((get_title and get_title(item_id)) or item_id for item_id in item_ids)

    printed_row_count = n or _DEFAULT_PRINTED_ROW_COUNT
    rows = [
        (
            format_items(rule["left"]),
            format_items([rule["right"]]),
            f"{rule['count']:,}",
            f"{rule['support']:.2%}",
            f"{rule['confidence']:.1%}",
            format_value(rule["lift"]),
        )
        for rule in rules[:printed_row_count].to_pylist()
    ]
    print_table(["antecedent", "consequent", *align_right("baskets", "support", "confidence", "lift")], rows)
    log_truncation(rules, printed_row_count)
