"""The Labels page: label distributions, clusters, the RFM matrix and the label catalog."""

from typing import Any

import pyarrow as pa
from starlette.responses import Response

from limner.common.i18n import Message
from limner.errors import InsufficientDataError, NotFoundError, suggest_nearest_name
from limner.labels.expressions.evaluator import resolve_label_name
from limner.server.console.page_request import PageRequest, PageSection, register_page

_CLUSTER_MEAN_LABELS = ("events", "orders", "spend", "days_since_active", "churn_risk")
_MAX_CLUSTER_MEANS = 4
# In order of preference. The page shows the first that are available.
_FEATURED_LABELS = (
    "lifecycle",
    "rfm_segment",
    "frequency",
    "price_tier",
    "promotion_sensitivity",
    "time_of_day",
    "gender",
    "age_band",
)
_MAX_FEATURED_LABELS = 6
_MAX_QUOTED_NAME_LENGTH = 100


@register_page("/labels")
def show_labels(request: PageRequest) -> Response:
    """Show the distribution of the label `name` or, without that parameter, the overview of all labels."""
    if name := request.get_text("name"):
        return _show_label(request, name)
    entries = request.names.label_entries
    available_labels = {name for name, entry in entries.items() if not entry.missing_inputs}
    cluster_mean_labels = [name for name in _CLUSTER_MEAN_LABELS if name in available_labels][-_MAX_CLUSTER_MEANS:]
    rfm_mean_labels = ["spend"] if "spend" in available_labels else []
    featured_labels = [name for name in _FEATURED_LABELS if name in available_labels][:_MAX_FEATURED_LABELS]
    return request.render_page(
        "labels.html",
        coverage_section=request.load_cached_section("coverage", lambda: _compute_coverage(request)),
        clusters_section=request.load_cached_section(
            "clusters", lambda: _group_users(request, ["cluster", "cluster_name"], cluster_mean_labels)
        ),
        cluster_mean_labels=cluster_mean_labels,
        rfm_section=request.load_cached_section(
            "rfm", lambda: _group_users(request, ["recency_score", "frequency_score"], rfm_mean_labels)
        ),
        distribution_sections={name: load_distribution(request, name) for name in featured_labels},
        attributes=request.workspace.attributes(),
    )


def load_distribution(request: PageRequest, name: str) -> PageSection[pa.Table]:
    """Load the distribution of a label or attribute, with a cache entry that all pages share."""
    return request.load_cached_section(("distribution", name), lambda: request.workspace.distribution(name))


def _show_label(request: PageRequest, alias: str) -> Response:
    entries = request.names.label_entries
    names_by_alias = {title: entry.name for entry in entries.values() for title in (entry.title, entry.title_zh)}
    names_by_alias |= {name: name for name in (*entries, *request.workspace.attributes())}
    name = resolve_label_name(names_by_alias, alias)
    if name is None:
        raise NotFoundError(
            Message('There is no label "{name}".', name=alias[:_MAX_QUOTED_NAME_LENGTH]),
            hint=suggest_nearest_name(alias, names_by_alias),
            parameter="name",
            value=alias,
        )
    return request.render_page(
        "label.html", name=name, entry=entries.get(name), distribution_section=load_distribution(request, name)
    )


def _compute_coverage(request: PageRequest) -> dict[str, float]:
    """Return the fraction of users for whom each label is known."""
    label_catalog = request.workspace.catalogue().to_pydict()
    return dict(zip(label_catalog["name"], label_catalog["coverage"], strict=True))


def _group_users(request: PageRequest, group_labels: list[str], mean_labels: list[str]) -> list[dict[str, Any]]:
    for name in group_labels:
        if missing_inputs := request.names.label_entries[name].missing_inputs:
            raise InsufficientDataError(Message("This needs {inputs}.", inputs=missing_inputs))
    groups: list[dict[str, Any]] = request.workspace.groups(group_labels, mean_labels).to_pylist()
    return groups
