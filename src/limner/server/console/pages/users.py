"""The Users page: searching for a user, and their profile."""

from http import HTTPStatus
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from starlette.responses import Response

from limner.analytics.profiles.formatting import build_profile_sections
from limner.common.time_units import DAYS_PER_WEEK, HOURS_PER_DAY
from limner.errors import NotFoundError
from limner.server.console.page_request import PageRequest, register_page
from limner.workspace import Workspace

_SUMMARY_LABELS = ("lifecycle", "rfm_segment", "orders", "spend", "events", "items", "days_since_active", "churn_risk")
_MAX_SUMMARY_CARDS = 6
_TOP_USER_COUNT = 20
_EVENTS_PER_PAGE = 15
_RECOMMENDATION_COUNT = 8
_MAX_IDENTITY_LINKS = 20


@register_page("/people")
def show_users(request: PageRequest) -> Response:
    """Show the profile of the user who has the id `id`, of any kind, or else the search page."""
    user_id = request.get_text("id")
    if not user_id:
        return _show_search_page(request, HTTPStatus.OK, error=None)
    profile_section = request.load_section(lambda: request.workspace.profile(user_id))
    if profile_section.value is None:
        return _show_search_page(request, HTTPStatus.NOT_FOUND, profile_section.error)
    return _show_profile(request, profile_section.value)


def _show_search_page(request: PageRequest, status_code: int, error: str | None) -> Response:
    top_users_section = request.load_cached_section("top users", lambda: _select_top_users(request.workspace))
    return request.render_page("users.html", status_code, error=error, top_users_section=top_users_section)


def _show_profile(request: PageRequest, profile: dict[str, Any]) -> Response:
    workspace = request.workspace
    service = workspace.live()
    user_id = profile["user"]
    offset = request.get_integer("from")
    events = service.get_timeline(user_id)
    known_summary_labels = [name for name in _SUMMARY_LABELS if profile["labels"].get(name) is not None]
    links_section = None
    if len(profile["ids"]) > 1:
        links_section = request.load_cached_section(
            ("identity", user_id), lambda: _list_identity_links(workspace, user_id)
        )
    return request.render_page(
        "user.html",
        profile=profile,
        summary_labels=known_summary_labels[:_MAX_SUMMARY_CARDS],
        profile_sections=build_profile_sections(profile, workspace.entries(), workspace.titles()),
        event_counts_by_weekday=_count_events_by_weekday_and_hour(events),
        events=events[offset : offset + _EVENTS_PER_PAGE].to_pylist(),
        offset=offset,
        page_size=_EVENTS_PER_PAGE,
        total_event_count=len(events),
        links_section=links_section,
        recommendations_section=request.load_section(
            lambda: service.recommend(user_id, _RECOMMENDATION_COUNT, explain=True)["items"]
        ),
    )


def _select_top_users(workspace: Workspace) -> pa.Table:
    """Return the users with the highest spend or, in a log without amounts, with the most events."""
    labels = [entry.name for entry in workspace.entries() if entry.name in _SUMMARY_LABELS and not entry.missing_inputs]
    users = workspace.labels(names=["user", *labels])
    sort_label = "spend" if "spend" in labels else "events"
    return users.take(pc.select_k_unstable(users, _TOP_USER_COUNT, [(sort_label, "descending")]))


def _list_identity_links(workspace: Workspace, user_id: str) -> list[dict[str, object]]:
    """Return the links between a user's ids as of the last build, which a newer user is not part of."""
    try:
        return list(workspace.identity(user_id)["links"][:_MAX_IDENTITY_LINKS])
    except NotFoundError:
        return []


def _count_events_by_weekday_and_hour(events: pa.Table) -> list[list[int]] | None:
    """Return event counts with one row per weekday and one column per hour, or None if no event has a time.

    If every event is in the first hour of its day, the log is taken to have only dates, and there is one column.
    """
    times = events["time"].drop_null()
    if len(times) == 0:
        return None
    hours_of_week = np.asarray(pc.day_of_week(times)) * HOURS_PER_DAY + np.asarray(pc.hour(times))
    counts = np.bincount(hours_of_week, minlength=DAYS_PER_WEEK * HOURS_PER_DAY).reshape(DAYS_PER_WEEK, HOURS_PER_DAY)
    has_clock_times = counts[:, 1:].any()
    rows: list[list[int]] = (counts if has_clock_times else counts[:, :1]).tolist()
    return rows
