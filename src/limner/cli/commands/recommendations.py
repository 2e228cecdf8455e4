"""Commands for recommendations and for similar items and users."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import limner
from limner.cli.arguments import parse_item_ids, parse_model_params
from limner.cli.options import (
    DEFAULT_COMMON_FLAGS,
    DEFAULT_ENGINE_FLAGS,
    DEFAULT_INPUT_FLAGS,
    CommonFlags,
    EffortOption,
    EngineFlags,
    InputFlags,
    ModelOption,
    OutputOption,
    ParamOption,
    RevealOption,
)
from limner.cli.output import (
    RightAligned,
    align_right,
    export_if_requested,
    log_truncation,
    print_table,
    validate_output_path,
)
from limner.errors import InvalidParameterError
from limner.models.reasons import format_reasons

if TYPE_CHECKING:
    import pyarrow as pa

    from limner.models.ranker import RecommendOptions

logger = logging.getLogger(__name__)

_MAX_PRINTED_ROWS = 500
_MAX_NAMED_USERS = 3


def recommend_items(
    *ids: str,
    all: bool = False,
    log: Annotated[str | None, Parameter(name="--from")] = None,
    history: list[str] | None = None,
    n: Annotated[int, Parameter(name="-n")] = 10,
    model: ModelOption = None,
    param: ParamOption = None,
    effort: EffortOption = None,
    discover: bool = False,
    allow: list[str] | None = None,
    block: list[str] | None = None,
    diversity: float = 0,
    explain: bool = False,
    reveal: RevealOption = False,
    output: OutputOption = None,
    input_flags: InputFlags = DEFAULT_INPUT_FLAGS,
    engine_flags: EngineFlags = DEFAULT_ENGINE_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Recommend items to some users, or to all.

    Args:
        ids: The user ids.
        all: Recommend to all users.
        log: Fit the model on this log, without a workspace.
        history: The items of an anonymous user, comma-separated, oldest first.
        n: The number of items per user.
        discover: Recommend only items that are new to the user, even if the log has many repeats.
        allow: Recommend only these items: comma-separated ids, or @FILE with one id per line.
        block: Never recommend these items: comma-separated ids, or @FILE with one id per line.
        diversity: From 0 to 1: the weight of diversity against the score.
        explain: Add the components of each score to the file or the JSON.
    """
    mode_count = [bool(ids), all, bool(history)].count(True)
    if mode_count != 1:
        raise InvalidParameterError("Give exactly one of: user ids, --all, --history ITEM.")
    validate_output_path(output, log)
    history_items = parse_item_ids(history)
    options: RecommendOptions = {
        "allow": parse_item_ids(allow),
        "block": parse_item_ids(block),
        "diversity": diversity,
        "repeats": False if discover else None,
    }
    params = parse_model_params(param, effort)
    is_piping_all_users = all and not sys.stdout.isatty()
    exceeds_row_limit = len(ids) * n > _MAX_PRINTED_ROWS
    prints_table = not (output or common.json or is_piping_all_users or exceeds_row_limit)
    explain = explain or (prints_table and not all)

    if log:
        from limner.common.engines import use_engine
        from limner.data.events.availability import find_log_fee_items
        from limner.data.identity.masking import mask_user_column

        events = limner.read_events(log, **input_flags.to_keywords())
        if fee_items := find_log_fee_items(events):
            options["block"] = [*fee_items, *(parse_item_ids(block) or ())]
        with engine_flags.start_engine() as engine, use_engine(engine):
            fitted_model = limner.models.fit(events, model, params)
            recommendations = fitted_model.recommend(ids or None, n, history=history_items, explain=explain, **options)
        if all and not reveal:
            recommendations = mask_user_column(recommendations)
        get_title: Callable[[str], str | None] = dict[str, str]().get  # Only a workspace has titles.
        has_live_events = False
    else:
        input_flags.require_unset()
        workspace = common.open_and_warn_if_stale(engine_flags)
        recommendations = workspace.recommend(
            ids or None, n, history=history_items, model=model, params=params, explain=explain, reveal=reveal, **options
        )
        get_title = workspace.titles()
        has_live_events = bool(ids) and workspace.has_unbuilt_changes and not workspace.is_stale

    _log_cold_start_users(recommendations, has_live_events)
    _log_users_without_recommendations(recommendations, ids)
    if export_if_requested(recommendations, output, common.json):
        return
    if prints_table:
        _print_recommendations(recommendations, get_title)
    else:
        from limner.io.export import write_csv

        write_csv(recommendations, sys.stdout.buffer)


def find_similar(
    *ids: str,
    people: bool = False,
    n: Annotated[int, Parameter(name="-n")] = 10,
    output: OutputOption = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """List the most similar items to some items, or the most similar users to some users.

    Args:
        ids: The item or user ids. Default: all.
        people: The ids are user ids.
        n: The number of neighbors per id.
    """
    validate_output_path(output)
    workspace = common.open_and_warn_if_stale()
    find_neighbors = workspace.similar_people if people else workspace.similar_items
    neighbors = find_neighbors(ids or None, n)
    id_column = "user" if people else "item"
    # Users are returned under their canonical ids, so a requested alias is only known to be missing if all are.
    if not people or not len(neighbors):
        missing_ids = set(ids) - set(neighbors[id_column].to_pylist())
        if missing_ids:
            logger.info(f"These ids are unknown or have no neighbors: {', '.join(sorted(missing_ids))}.")
    if export_if_requested(neighbors, output, common.json):
        return
    get_title = workspace.titles()
    columns = neighbors[:_MAX_PRINTED_ROWS].to_pydict().values()
    rows = [
        (source_id, neighbor_id, rank, f"{score:.4f}", "" if people else get_title(neighbor_id) or "")
        for source_id, neighbor_id, rank, score in zip(*columns, strict=True)
    ]
    print_table([id_column, "similar", *align_right("rank", "score"), ""], rows)
    log_truncation(neighbors, _MAX_PRINTED_ROWS)


def _log_cold_start_users(recommendations: pa.Table, has_live_events: bool) -> None:
    user_ids = recommendations["user"].filter(recommendations["fallback"]).unique().to_pylist()
    if not user_ids:
        return
    names = ", ".join(user_id or "this user" for user_id in user_ids[:_MAX_NAMED_USERS])
    if len(user_ids) > _MAX_NAMED_USERS:
        names += f" and {len(user_ids) - _MAX_NAMED_USERS:,} more"
    logger.info(f"Cold start: the model has no positive feedback from {names}, so popular items are the fallback.")
    if has_live_events:
        logger.info("The model does not see live events since the last build. To include them: limner scene home ID")


def _log_users_without_recommendations(recommendations: pa.Table, requested_ids: tuple[str, ...]) -> None:
    if not requested_ids:
        return
    missing_ids = {user_id.strip() for user_id in requested_ids} - set(recommendations["user"].unique().to_pylist())
    if missing_ids:
        logger.info(f"The model has no recommendations for {', '.join(sorted(missing_ids))}.")


def _print_recommendations(recommendations: pa.Table, get_title: Callable[[str], str | None]) -> None:
    rows = recommendations[:_MAX_PRINTED_ROWS].to_pylist()
    columns: dict[str | RightAligned, list[Any]] = {
        "user": [row["user"] or "" for row in rows],
        "item": [row["item"] for row in rows],
        RightAligned("rank"): [row["rank"] for row in rows],
        RightAligned("score"): [f"{row['score']:.4f}" for row in rows],
        "title": [get_title(row["item"]) or "" for row in rows],
        "reason": [_format_reason(row, get_title) for row in rows],
    }
    non_empty_columns = {heading: values for heading, values in columns.items() if any(values)}
    if rows:
        print_table(list(non_empty_columns), zip(*non_empty_columns.values(), strict=True))
    log_truncation(recommendations, _MAX_PRINTED_ROWS)


def _format_reason(row: dict[str, Any], get_title: Callable[[str], str | None]) -> str:
    if row["fallback"]:
        return "popular (fallback)"
    return format_reasons(row, get_title) if "because" in row else ""
