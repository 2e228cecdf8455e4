"""The command for predictions and their backtests."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from limner.cli.options import DEFAULT_COMMON_FLAGS, CommonFlags, OutputOption, RevealOption
from limner.cli.output import (
    align_right,
    print_first_rows,
    print_json,
    print_line,
    print_table,
    render_text,
    validate_output_path,
    write_table,
)
from limner.errors import InvalidParameterError

if TYPE_CHECKING:
    from limner.storage.backtest_reports import BacktestReport
    from limner.storage.inference_reports import InferenceReport
    from limner.workspace import Workspace

_PRINTED_USER_COUNT = 10
_TEXT_COLUMN_COUNT = 2  # A backtest table starts with the cutoff and the model.


def show_predictions(
    action: str | None = None,
    /,
    *,
    item: list[str] | None = None,
    category: list[str] | None = None,
    tag: list[str] | None = None,
    brand: list[str] | None = None,
    topic: list[str] | None = None,
    keyword: list[str] | None = None,
    horizon: int | None = None,
    reveal: RevealOption = False,
    output: OutputOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Show the model cards of the predicted labels, or predict who will perform an action.

    For example: limner predict purchase --category coffee -o coffee.xlsx

    Args:
        action: The action to predict, such as cart. Default with a filter such as --item: purchase.
        item: Count only events on this item. Repeatable.
        category: Count only events in this category. Repeatable.
        tag: Count only events with this tag. Repeatable.
        brand: Count only events on this brand. Repeatable.
        topic: Count only events on items of this topic. Repeatable.
        keyword: Count only events on items with this keyword. Repeatable.
        horizon: The number of days to predict. Default: the horizon of the build.
    """
    validate_output_path(output)
    workspace = common.open_and_require_users()
    has_target_event = bool(action or item or category or tag or brand or topic or keyword)
    if not has_target_event:
        if output or horizon is not None:
            raise InvalidParameterError(
                "-o and --horizon require an action to predict, as in: limner predict purchase.",
                hint="To export the predicted labels of the build: limner labels -o FILE",
            )
        _show_backtests(workspace, common.json)
        return
    users, report = workspace.predict(
        action or "purchase",
        horizon=horizon,
        reveal=reveal,
        item=item or [],
        category=category or [],
        tag=tag or [],
        brand=brand or [],
        topic=topic or [],
        keyword=keyword or [],
    )
    if output:
        write_table(users, output)
    if common.json:
        result = {"output": output} if output else {"people": users}
        print_json({"card": report, **result})
        return
    _print_backtest(report)
    if not output:
        print_first_rows(users.select(["user", "chance", "reasons"]), _PRINTED_USER_COUNT)


def _show_backtests(workspace: Workspace, as_json: bool) -> None:
    from limner.storage.inference_reports import InferenceReport

    reports = workspace.cards()
    missing_inputs = {
        entry.name: entry.missing_inputs
        for entry in workspace.entries()
        if entry.tier == "predicted" and entry.missing_inputs
    }
    if as_json:
        print_json({"cards": reports, "unavailable": missing_inputs})
        return
    for report in reports:
        if isinstance(report, InferenceReport):
            _print_inference_report(report)
        else:
            _print_backtest(report)
    labels_by_missing_input = defaultdict(list)
    for label_name, missing_input in missing_inputs.items():
        labels_by_missing_input[render_text(missing_input)].append(label_name)
    for requirement, label_names in labels_by_missing_input.items():
        print_line(f"Unavailable: {', '.join(label_names)}. Needs {requirement}.")


def _print_backtest(report: BacktestReport) -> None:
    print_line(f"{report.label}, next {report.horizon_days} days. Selected model: {report.model or 'none'}. Backtest:")
    _print_report_table(*report.format_table())
    if report.calibration:
        print_line(f"Calibration of {report.label} by frequency and recency, over all cutoffs:")
        _print_report_table(*report.format_calibration_table())


def _print_inference_report(report: InferenceReport) -> None:
    print_line(f"{report.label}. {report.summary}")
    if report.warning:
        print_line(report.warning)
    for table in report.format_tables():
        _print_report_table(*table, text_column_count=1)


def _print_report_table(titles: list[str], rows: list[list[str]], text_column_count: int = _TEXT_COLUMN_COUNT) -> None:
    print_table([*titles[:text_column_count], *align_right(*titles[text_column_count:])], rows)
    print_line()
