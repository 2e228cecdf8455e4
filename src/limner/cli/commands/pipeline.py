"""Commands that create and modify a workspace."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from limner.cli.arguments import parse_model_params
from limner.cli.commands.service import DEFAULT_PORT, serve_workspace
from limner.cli.options import (
    DEFAULT_BUILD_FLAGS,
    DEFAULT_COMMON_FLAGS,
    DEFAULT_ENGINE_FLAGS,
    DEFAULT_INPUT_FLAGS,
    BuildFlags,
    CommonFlags,
    EngineFlags,
    InputFlags,
)
from limner.cli.output import RightAligned, align_right, print_json, print_line, print_result, print_table, render_text
from limner.common.formatting import format_value
from limner.common.terminal import quote_shell_argument
from limner.errors import NO_USERS_MESSAGE

if TYPE_CHECKING:
    from limner.data.events.audit import ImportAudit
    from limner.storage.snapshots import Manifest
    from limner.workspace import Workspace

logger = logging.getLogger(__name__)


def run_demo(
    *,
    events: int = 200_000,
    seed: int = 0,
    serve: Annotated[bool | None, Parameter(negative="--no-serve")] = None,
    build_flags: BuildFlags = DEFAULT_BUILD_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Generate a synthetic shop, build it, and serve its console.

    Args:
        events: The number of events to generate.
        seed: The random seed of the shop.
        serve: Whether to serve the console afterward. Default: yes at a terminal, no in a script.
    """
    from limner.cli.demo_workspace import add_sample_activity, ingest_synthetic_shop
    from limner.workspace import Workspace

    workspace = Workspace(common.workspace or "limner-demo")
    audit = ingest_synthetic_shop(workspace, events, seed)
    _build_and_report(workspace, [audit], build_flags, common.json)
    add_sample_activity(workspace)
    if serve is None:
        serve = sys.stdout.isatty() and not common.json
    if not serve:
        logger.info(f"To open the console: limner serve {_format_workspace_flag(workspace)}")
        return
    from limner.server.runner import find_free_port

    print_line()
    serve_workspace(port=find_free_port(DEFAULT_PORT), common=CommonFlags(workspace=workspace.path, json=common.json))


def run_pipeline(
    log: str,
    /,
    *,
    users: str | None = None,
    items: str | None = None,
    tags: str | None = None,
    links: str | None = None,
    build_flags: BuildFlags = DEFAULT_BUILD_FLAGS,
    input_flags: InputFlags = DEFAULT_INPUT_FLAGS,
    engine_flags: EngineFlags = DEFAULT_ENGINE_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Import a log, build profiles and recommendations, and write a report.

    Without -w, each log gets its own workspace, limner-NAME.

    Args:
        log: A file (CSV, xlsx, JSON Lines, Parquet; also gzip and zip), a directory, a glob pattern or a database URL.
        users: A file of user attributes.
        items: A file of item titles, categories and other attributes.
        tags: A file of tag names.
        links: A file of ids that belong to the same user.
    """
    from limner.cli.workspace_discovery import choose_workspace_for_log
    from limner.workspace import Workspace

    workspace = Workspace(common.workspace or choose_workspace_for_log(log), engine_flags.engine)
    with engine_flags.start_engine():
        audits = workspace.ingest_all(
            log, {"users": users, "items": items, "tags": tags, "links": links}, **input_flags.to_keywords()
        )
        _build_and_report(workspace, audits, build_flags, common.json)


def ingest_file(
    file: str,
    /,
    *,
    kind: Literal["events", "users", "items", "tags", "contacts", "links"] = "events",
    input_flags: InputFlags = DEFAULT_INPUT_FLAGS,
    engine_flags: EngineFlags = DEFAULT_ENGINE_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Import a file into a workspace. Rows that were imported before are not counted twice.

    Args:
        file: A file (CSV, xlsx, JSON Lines, Parquet; also gzip and zip), a directory, a glob pattern or a database URL.
        kind: What the rows of the file are.
    """
    from limner.cli.workspace_discovery import choose_workspace_for_log, find_default_workspace
    from limner.workspace import Workspace

    path = common.workspace or find_default_workspace() or choose_workspace_for_log(file)
    workspace = Workspace(path, engine_flags.engine, engine_flags.master)
    audit = workspace.ingest(file, kind, **input_flags.to_keywords())
    if common.json:
        print_json({"workspace": workspace.path, "import": audit})
    else:
        _print_audit(audit)
        print_line(f"Next: limner build {_format_workspace_flag(workspace)}")


def build_workspace(
    *,
    build_flags: BuildFlags = DEFAULT_BUILD_FLAGS,
    engine_flags: EngineFlags = DEFAULT_ENGINE_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Build profiles and recommendations from all imports and live events."""
    workspace = common.open_workspace(engine_flags)
    manifest = _run_build(workspace, build_flags)
    if common.json:
        print_json(manifest)
    else:
        _print_build_summary(workspace, manifest)


def write_report(
    *, output: Annotated[Path | None, Parameter(alias="-o")] = None, common: CommonFlags = DEFAULT_COMMON_FLAGS
) -> None:
    """Write the HTML report of the latest build.

    Args:
        output: The file to write. Default: report.html in the workspace.
    """
    path = common.open_workspace().report(output)
    print_result({"report": path}, str(path), common.json)


def manage_imports(*, undo: int | None = None, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """List the imports of a workspace, or undo one.

    Args:
        undo: The number of the import to remove.
    """
    workspace = common.open_workspace()
    removed_import = None if undo is None else workspace.undo(undo)
    remaining_imports = workspace.imports()
    if common.json:
        print_json({"imports": remaining_imports, "undone": removed_import, "build_failure": workspace.build_failure})
        return
    rows = [
        (
            record.import_id,
            format_value(record.imported_at.astimezone()),
            record.kind,
            record.audit.source,
            format_value(record.audit.read.row_count),
            format_value(record.audit.rejected.row_count),
        )
        for record in remaining_imports
    ]
    print_table([RightAligned("import"), "imported at", "kind", "source", *align_right("rows", "rejected")], rows)
    if removed_import:
        next_command = "build" if workspace.has_unbuilt_changes else "ingest LOG"
        print_line(
            f"\nRemoved import {removed_import.import_id} ({removed_import.audit.source}). "
            f"Next: limner {next_command} {_format_workspace_flag(workspace)}"
        )
    if failure := workspace.build_failure:
        logger.warning(failure.describe())


def remove_live_events(
    *,
    user: str | None = None,
    since: str | None = None,
    until: str | None = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Delete live events, such as test traffic, by user or time range, and rebuild. Imported files are unchanged.

    Args:
        user: Any id of the user whose events to delete. Later events of this user are accepted.
        since: The earliest event time to delete.
        until: The time before which to delete. A date means midnight at its start.
    """
    removed_count = common.open_workspace().remove_live_events(user, since=since, until=until)
    print_result({"removed": removed_count}, f"Live events removed: {removed_count:,}.", common.json)


def back_up_workspace(file: Path, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Copy a workspace into a zip file, even while it is served. To restore it, extract the file into a new directory.

    Args:
        file: The .zip file to write.
    """
    from limner.pipeline.backup import create_backup

    backup_path = file.expanduser()
    create_backup(common.open_workspace().path, backup_path)
    print_result({"backup": backup_path}, str(backup_path), common.json)


def _run_build(workspace: Workspace, flags: BuildFlags) -> Manifest:
    return workspace.build(
        as_of=flags.as_of,
        horizon=flags.horizon,
        model=flags.model,
        params=parse_model_params(flags.param, flags.effort),
        memory=flags.memory,
    )


def _build_and_report(workspace: Workspace, audits: list[ImportAudit], flags: BuildFlags, as_json: bool) -> None:
    """Build, write the report and print a summary. The last of `audits` is that of the log."""
    if not as_json:
        for audit in audits:
            _print_audit(audit)
    manifest = _run_build(workspace, flags)
    report_path = workspace.report()
    if as_json:
        *related_audits, log_audit = audits
        imports = {"import": log_audit, "beside": related_audits}
        print_json({"workspace": workspace.path, **imports, "build": manifest, "report": report_path})
        return
    _print_build_summary(workspace, manifest)
    print_line(f"\nReport: {report_path}")
    if manifest.user_count:
        _print_next_commands(workspace, manifest)


def _print_next_commands(workspace: Workspace, manifest: Manifest) -> None:
    middle_user_index = manifest.user_count // 2
    sample_user = quote_shell_argument(workspace.labels()["user"][middle_user_index].as_py())
    commands = [f"profile {sample_user}"]
    if manifest.model:
        commands.append(f"recommend {sample_user}")
    commands.append("labels -o labels.xlsx")
    if "churn_risk" not in manifest.unavailable_labels:
        commands.append("retention win-back -o win-back.xlsx")
    print_line("Next:")
    for command in commands:
        print_line(f"  limner {command} {_format_workspace_flag(workspace)}")


def _format_workspace_flag(workspace: Workspace) -> str:
    return f"-w {quote_shell_argument(str(workspace.path))}"


def _print_audit(audit: ImportAudit) -> None:
    print_line(f"{audit.source}: {audit.layout}\n")
    column_rows = [(column.column, column.role or "", column.description) for column in audit.columns]
    print_table(["column", "role", "read as"], column_rows)
    print_line()
    totals_by_outcome = audit.get_totals_by_outcome()
    total_rows = [["rows", *(format_value(totals.row_count) for totals in totals_by_outcome.values())]]
    if any(totals.net_amount for totals in totals_by_outcome.values()):
        total_rows.append(["net amount", *(format_value(totals.net_amount) for totals in totals_by_outcome.values())])
    print_table(["", *align_right(*totals_by_outcome)], total_rows)
    print_line()
    for note in audit.notes:
        print_line(note)
    if audit.notes:
        print_line()


def _print_build_summary(workspace: Workspace, manifest: Manifest) -> None:
    import_count = len(manifest.import_ids)
    sources = f" in {import_count} imports" if import_count > 1 else ""
    print_line(
        f"Built {manifest.user_count:,} profiles from {manifest.event_count:,} events "
        f"on {manifest.item_count:,} items{sources}."
    )
    sales = workspace.compute_sales_totals()
    for title, total, anonymous_total in (
        ("Orders", sales.order_count, sales.anonymous_order_count),
        ("Net spend", sales.net_amount, sales.anonymous_net_amount),
    ):
        if total is not None:
            anonymous_part = f", including {format_value(anonymous_total)} without a user id" if anonymous_total else ""
            print_line(f"{title}: {format_value(total)}{anonymous_part}.")
    if manifest.as_of:
        print_line(f"As of {format_value(manifest.as_of)} ({manifest.timezone}).")
    if later_events_notice := manifest.describe_later_events():
        print_line(f"{render_text(later_events_notice)} To include them now, give a later --as-of.")
    if horizon_notice := manifest.describe_horizon():
        print_line(horizon_notice)
    for note in manifest.notes:
        print_line(note)
    if not manifest.user_count:
        print_line(NO_USERS_MESSAGE)
    elif manifest.as_of and (missing_input := manifest.unavailable_labels.get("churn_risk")):
        print_line(f"No predictions: they need {render_text(missing_input)}.")
    model_name = manifest.model or "none, because the log lacks users or items"
    print_line(manifest.selection_summary or f"Recommender: {model_name}.")
