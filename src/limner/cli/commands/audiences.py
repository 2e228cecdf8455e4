"""The command that selects, describes and saves audiences."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from limner.cli.arguments import split_commas, validate_row_limit
from limner.cli.options import DEFAULT_COMMON_FLAGS, CommonFlags, OutputOption, RevealOption
from limner.cli.output import (
    RightAligned,
    align_right,
    export_if_requested,
    print_arrow_table,
    print_first_rows,
    print_json,
    print_line,
    print_table,
    validate_output_path,
    write_table,
)
from limner.common.formatting import format_value
from limner.errors import InvalidParameterError

if TYPE_CHECKING:
    import pyarrow as pa

    from limner.analytics.audiences.audience import Audience
    from limner.workspace import Workspace

_DEFAULT_PRINTED_USER_COUNT = 10
_DEFAULT_RANKED_USER_COUNT = 1000


def show_audience(
    rule: str | None = None,
    /,
    *,
    portrait: bool = False,
    lookalikes: bool = False,
    without: list[str] | None = None,
    among: str | None = None,
    item: str | None = None,
    category: list[str] | None = None,
    tag: list[str] | None = None,
    brand: list[str] | None = None,
    topic: list[str] | None = None,
    keyword: list[str] | None = None,
    save: str | None = None,
    delete: str | None = None,
    labels: list[str] | None = None,
    n: Annotated[int | None, Parameter(name="-n")] = None,
    reveal: RevealOption = False,
    output: OutputOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Count, list and export the users who match a rule. Without a rule, list the saved audiences.

    For example: limner audience "spend > 500 and interests has 'coffee' and did not purchase in 60 days"

    Args:
        rule: Conditions on labels and events, combined with and, or and not. @NAME is a saved audience.
        portrait: Show how the audience differs from all users, instead of listing its members.
        lookalikes: List the most similar users outside the audience.
        without: Labels, tags or items to exclude from the lookalike features, besides those in the rule.
        among: Select only among the user ids in this file.
        item: Instead of a rule: list the best users to offer this item to.
        category: A category of a new item to find users for. Repeatable.
        tag: A tag of a new item to find users for. Repeatable.
        brand: A brand of a new item to find users for. Repeatable.
        topic: The topic of a new item to find users for.
        keyword: A keyword of a new item to find users for. Repeatable.
        save: Save the rule under this name.
        delete: Delete this saved audience.
        labels: The labels to list, comma-separated, or all. Default: those in the rule.
        n: The maximum number of users. Default for lookalikes and items: 1,000.
    """
    validate_output_path(output, among)
    has_item = bool(item or category or tag or brand or topic or keyword)
    has_selection = rule is not None or bool(among)
    mode_count = [has_item, has_selection, bool(delete)].count(True)
    has_conflicting_views = portrait and lookalikes
    if mode_count > 1 or has_conflicting_views:
        raise InvalidParameterError("Give only one of: a rule (with --portrait or --lookalikes), --item, --delete.")
    exports_audience = bool(output) and not has_item
    needs_selection = portrait or lookalikes or bool(save) or exports_audience
    if needs_selection and not has_selection:
        raise InvalidParameterError('A rule is required, such as "spend > 500".')
    if without and not lookalikes:
        raise InvalidParameterError("--without requires --lookalikes.", hint='To exclude users, add "and not …".')
    validate_row_limit(n)

    workspace = common.open_and_require_users()
    label_names = split_commas(labels)
    ranked_user_count = n or _DEFAULT_RANKED_USER_COUNT
    if has_item:
        ranked_users = workspace.audience_for(
            item,
            ranked_user_count,
            category=category or (),
            tag=tag or (),
            brand=brand or (),
            topic=topic or (),
            keyword=keyword or (),
            labels=label_names,
            reveal=reveal,
        )
        _show_ranked_users(ranked_users, n, output, common.json)
        return
    if not has_selection:
        if delete:
            workspace.save_audience(delete, rule=None)
        _show_saved_audiences(workspace, common.json)
        return
    if save and among:
        raise InvalidParameterError("--save cannot be combined with --among, because a saved audience is only a rule.")

    audience = workspace.audience("everyone" if rule is None else rule, read_id_file(among))
    if save:
        workspace.save_audience(save, rule)
    if lookalikes:
        ranked_users = audience.lookalikes(ranked_user_count, without=without or (), labels=label_names, reveal=reveal)
        _show_ranked_users(ranked_users, n, output, common.json)
        return
    default_member_limit = None if output or common.json else _DEFAULT_PRINTED_USER_COUNT
    member_limit = n or default_member_limit
    table = audience.portrait(label_names) if portrait else audience.members(label_names, reveal, member_limit)
    if output:
        write_table(table, output)
    if common.json:
        counts = {"count": len(audience), "everyone": audience.everyone, "unknown": audience.unknown}
        table_key = "portrait" if portrait else "members"
        result = {"output": output} if output else {table_key: table}
        print_json({"rule": audience.rule} | counts | result)
        return
    _print_audience_size(audience)
    if len(audience) and not output:
        print_line()
        if portrait:
            _print_portrait(table, show_all_traits=bool(label_names))
        else:
            _print_members(table, len(audience))


def read_id_file(path: str | None) -> list[str] | None:
    """Return the user ids in the file that `--among` names, or None if it names none."""
    if not path:
        return None
    from limner.io.reader import read_user_ids

    return read_user_ids(path)


def print_traits(traits: list[dict[str, Any]]) -> None:
    """Print the rows of an audience portrait."""
    rows = [
        (
            trait["label"],
            trait["value"],
            f"{trait['people']:,} of {trait['known']:,}",
            f"{trait['share']:.1%}",
            f"{trait['overall_people']:,} of {trait['overall_known']:,}",
            f"{trait['overall']:.1%}",
            f"{trait['tgi']:,.0f}",
        )
        for trait in traits
    ]
    print_table(["label", "value", *align_right("members", "share", "all users", "share", "TGI")], rows)
    print_line("TGI (target group index) = 100 × share in the audience / share in all users")
    print_line("Each share counts only the users whose label is known.")


def _print_audience_size(audience: Audience) -> None:
    fraction = len(audience) / max(audience.everyone, 1)
    summary = f"{len(audience):,} of {audience.everyone:,} users ({fraction:.1%})."
    if audience.unknown:
        summary += f" {audience.unknown:,} more are left out because a label in the rule is unknown for them."
    print_line(summary)


def _print_members(members: pa.Table, audience_size: int) -> None:
    print_arrow_table(members)
    if len(members) < audience_size:
        print_line(f"and {audience_size - len(members):,} more. Export all with -o FILE.")


def _print_portrait(portrait: pa.Table, show_all_traits: bool) -> None:
    from limner.analytics.audiences.portrait import select_top_traits

    traits = (portrait if show_all_traits else select_top_traits(portrait)).to_pylist()
    if traits:
        print_traits(traits)
    else:
        print_line("The audience does not differ significantly from all users.")


def _show_ranked_users(users: pa.Table, row_limit: int | None, output_path: Path | None, as_json: bool) -> None:
    if not export_if_requested(users, output_path, as_json):
        print_first_rows(users, row_limit or _DEFAULT_PRINTED_USER_COUNT)


def _show_saved_audiences(workspace: Workspace, as_json: bool) -> None:
    counts = workspace.count_saved_audiences()
    audiences = [
        {"name": name, "count": counts.get(name), "rule": rule} for name, rule in workspace.saved_audiences().items()
    ]
    if as_json:
        print_json(audiences)
    elif audiences:
        rows = [(f"@{audience['name']}", format_value(audience["count"]), audience["rule"]) for audience in audiences]
        print_table(["audience", RightAligned("users"), "rule"], rows)
    else:
        print_line('There are no saved audiences. Save one with: limner audience "spend > 500" --save big-spenders')
