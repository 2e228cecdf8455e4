"""The Audiences page: building a rule from menus, and inspecting, saving and exporting its audience."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from starlette.responses import Response

from limner.analytics.audiences.portrait import select_top_traits
from limner.analytics.table_messages import read_translatable_rows
from limner.common.i18n import Message
from limner.data.events.record import ROLE_TITLES, SUBJECT_ROLES
from limner.errors import ConflictError
from limner.labels.expressions.formatting import format_condition, format_literal, join_expressions, quote_name
from limner.server.console.display_names import CONJUNCTION_TITLES, OPERATOR_TITLES, describe_filter
from limner.server.console.page_request import PageRequest, PageSection, redirect_to, register_action, register_page
from limner.server.console.pages.labels import load_distribution
from limner.storage.label_entries import NUMERIC_KINDS

_USERS_PER_PAGE = 20
_DEFAULT_LOOKALIKE_COUNT = 1000
_MAX_SUGGESTED_VALUES = 200
_MAX_TRAITS_PER_DIRECTION = 14
_SUMMARY_LABELS = ("lifecycle", "orders", "spend", "events")

# The field of a condition is a label, an attribute, an action with this prefix, or a saved audience with "@".
_ACTION_FIELD_PREFIX = "did:"
_NULL_OPERATORS = ("is known", "is unknown")
OPERATORS_BY_FIELD_KIND = {
    **dict.fromkeys(NUMERIC_KINDS, (">=", "<=", ">", "<", "=", *_NULL_OPERATORS)),
    **dict.fromkeys(("list", "items"), ("has", "not has", *_NULL_OPERATORS)),
    **dict.fromkeys(("text", "flag"), ("=", "!=", *_NULL_OPERATORS)),
    "attribute": ("=", "!=", ">=", "<=", "has", *_NULL_OPERATORS),
    "action": ("did", "did not"),
    "saved": ("in it", "not in it"),
}
_CATEGORICAL_FIELD_KINDS = ("text", "list", "items", "attribute")
_NUMBER_OR_DATE_PATTERN = re.compile(r"-?[\d.]+%?|\d{4}-\d\d-\d\d")


@register_page("/audiences")
def show_audiences(request: PageRequest) -> Response:
    """Show the audience of the `rule` parameters, which the parameter `joint` combines with "and" or "or".

    The parameters `label`, `test`, `value`, `of` and `term` are a draft condition from the menus. The count, the tabs
    and the buttons all include it, and `add` appends it to the rules. With `draft`, the browser polls for the selected
    tab later.
    """
    workspace = request.workspace
    conjunction = _get_conjunction(request)
    conditions = _get_conditions(request)
    view = request.get_text("view", "members")

    default_field = "events" if request.names.label_entries["spend"].missing_inputs else "spend"
    field = request.get_text("label", default_field)
    field_kind = _get_field_kind(request, field)
    operators = OPERATORS_BY_FIELD_KIND[field_kind]
    operator = request.get_text("test") if request.get_text("test") in operators else operators[0]
    filter_roles = _list_filter_roles(request)
    draft_condition = None
    if request.get_text("label"):
        event_filter = _build_event_filter(request.get_text("of"), request.get_text("term"), filter_roles)
        draft_condition = _build_condition(field, field_kind, operator, request.get_text("value"), event_filter)
    all_conditions = [*conditions, draft_condition] if draft_condition else conditions
    if draft_condition and request.get_flag("add"):
        return redirect_to(
            "/audiences",
            rule=all_conditions,
            joint=request.get_text("joint"),
            view=request.get_text("view"),
            other=request.get_text("other"),
        )

    rule = join_expressions(all_conditions, conjunction)
    count_section = request.load_section(lambda: workspace.audience(rule))
    suggested_values = _suggest_values(request, field, field_kind)
    is_preview = request.get_flag("draft")
    needs_details = not is_preview and not count_section.error
    return request.render_page(
        "audiences.html",
        conditions=conditions,
        conjunction=conjunction,
        conjunction_title=CONJUNCTION_TITLES[conjunction],
        all_conditions=all_conditions,
        rule=rule,
        rule_text=join_expressions(conditions, conjunction),
        is_preview=is_preview,
        field=field,
        field_kind=field_kind,
        action_field_prefix=_ACTION_FIELD_PREFIX,
        operator=operator,
        operator_choices=[(name, OPERATOR_TITLES[name]) for name in operators],
        suggested_values=suggested_values,
        filter_choices=[(role, describe_filter(role, role == "title")) for role in filter_roles],
        has_draft_condition=bool(draft_condition),
        count_section=count_section,
        details_section=_load_details(request, rule, view) if needs_details else PageSection(),
        attributes=workspace.attributes(),
        saved_audiences=workspace.saved_audiences(),
        view=view,
        page_size=_USERS_PER_PAGE,
        default_lookalike_count=_DEFAULT_LOOKALIKE_COUNT,
    )


@register_action("/audiences/save")
def save_audience(request: PageRequest) -> Response:
    """Save the rule under a new name. An existing audience is never overwritten."""
    name = request.get_text("name").removeprefix("@")
    if name in request.workspace.saved_audiences():
        raise ConflictError(
            Message('A saved audience named "{name}" already exists.', name=name),
            hint=Message("Choose another name, or delete the existing audience."),
            parameter="name",
            value=name,
        )
    request.workspace.save_audience(name, request.get_text("rule", "everyone"))
    return redirect_to("/audiences", rule=f"@{name}")


@register_action("/audiences/delete")
def delete_audience(request: PageRequest) -> Response:
    """Delete a saved audience, and return to the conditions on the page, in which its rule replaces it."""
    name = request.get_text("name")
    rule = request.workspace.saved_audiences().get(name)
    request.workspace.save_audience(name, rule=None)
    conditions = [rule if condition == f"@{name}" else condition for condition in _get_conditions(request)]
    state = {key: request.get_text(key) for key in ("joint", "view", "other", "label", "test", "value", "of", "term")}
    if state["label"] == f"@{name}":
        del state["label"]
    return redirect_to("/audiences", rule=conditions, **state)


@register_action("/audiences/export")
def export_audience(request: PageRequest) -> Response:
    """Download the members of an audience or, if the form has a count `n`, that many lookalikes."""
    audience = request.workspace.audience(request.get_text("rule", "everyone"))
    reveal = request.get_flag("reveal")
    labels = "all" if request.get_flag("labels") else None
    if request.get_text("n"):
        lookalikes = audience.lookalikes(request.get_integer("n"), labels=labels, reveal=reveal)
        return request.create_download(lookalikes, "lookalikes")
    return request.create_download(audience.members(labels, reveal=reveal), "audience")


def _get_conjunction(request: PageRequest) -> str:
    return "or" if request.get_text("joint") == "or" else "and"


def _get_conditions(request: PageRequest) -> list[str]:
    """Return the `rule` parameters or, if they are the unedited text of the `condition` parameters, the latter."""
    rules = request.get_list("rule")
    conditions = request.get_list("condition")
    return conditions if rules == [join_expressions(conditions, _get_conjunction(request))] else rules


def _load_details(request: PageRequest, rule: str, view: str) -> PageSection[Any]:
    """Load the selected tab: portrait rows for "portrait" and "compare", and otherwise a table of users."""
    workspace = request.workspace
    baseline_rule = request.get_text("other") or f"not ({rule})"
    lookalike_count = request.get_integer("n", _DEFAULT_LOOKALIKE_COUNT)
    summary_labels = [name for name in _SUMMARY_LABELS if not request.names.label_entries[name].missing_inputs]

    def compute_traits() -> list[dict[str, Any]]:
        return _select_displayed_traits(workspace.audience(rule).portrait())

    def compare_audiences() -> list[dict[str, Any]]:
        return _select_displayed_traits(workspace.audience(rule).compared(workspace.audience(baseline_rule)))

    def find_lookalikes() -> pa.Table:
        return workspace.audience(rule).lookalikes(lookalike_count, labels=summary_labels)[:_USERS_PER_PAGE]

    if view == "portrait":
        return request.load_cached_section((view, rule), compute_traits)
    if view == "compare":
        return request.load_cached_section((view, rule, baseline_rule), compare_audiences)
    if view == "lookalikes":
        return request.load_cached_section((view, rule, lookalike_count), find_lookalikes)
    audience = workspace.audience(rule)
    offset = request.get_integer("from")
    labels = [*audience.labels, *summary_labels]
    return request.load_section(lambda: audience.members(labels, limit=_USERS_PER_PAGE, offset=offset))


def _select_displayed_traits(portrait: pa.Table) -> list[dict[str, Any]]:
    """Select overrepresented and underrepresented traits separately.

    The values that a rule excludes are the most significant, and would otherwise displace all positive traits.
    """
    overrepresented = select_top_traits(portrait.filter(pc.field("z") > 0))
    underrepresented = select_top_traits(portrait.filter(pc.field("z") < 0)).sort_by("z")
    return [
        *read_translatable_rows(overrepresented[:_MAX_TRAITS_PER_DIRECTION]),
        *read_translatable_rows(underrepresented[:_MAX_TRAITS_PER_DIRECTION]),
    ]


def _get_field_kind(request: PageRequest, field: str) -> str:
    """Return the key of `field` in `OPERATORS_BY_FIELD_KIND`."""
    if field.startswith("@"):
        return "saved"
    if field.startswith(_ACTION_FIELD_PREFIX):
        return "action"
    entry = request.names.label_entries.get(field)
    return entry.kind if entry else "attribute"


def _list_filter_roles(request: PageRequest) -> list[str]:
    """Return the roles by which an action can be filtered."""
    log_roles = request.workspace.manifest.roles
    item_roles = ["title", "item"] if "item" in log_roles else []
    return item_roles + [role for role in SUBJECT_ROLES if role in log_roles]


def _build_event_filter(role: str, term: str, filter_roles: list[str]) -> str:
    """Return the filter clause of an event condition with a leading space, or "" if the menus specify none."""
    if role not in filter_roles or not term:
        return ""
    return f" of {'title contains' if role == 'title' else role} {format_literal(term)}"


def _build_condition(field: str, field_kind: str, operator: str, value: str, event_filter: str) -> str | None:
    """Translate the menu selections to the rule language. Returns None if a required `value` is empty."""
    if field_kind == "saved":
        return field if operator == "in it" else f"not {field}"
    if field_kind == "action":
        condition = f"{operator} {field.removeprefix(_ACTION_FIELD_PREFIX)}{event_filter}"
        return f"{condition} in {value} days" if value else condition
    if operator in _NULL_OPERATORS:
        return f"{quote_name(field)} {operator}"
    if not value:
        return None
    if field_kind in NUMERIC_KINDS and _NUMBER_OR_DATE_PATTERN.fullmatch(value):
        if field_kind == "share" and not value.endswith("%"):
            value += "%"
        return f"{quote_name(field)} {operator} {value}"
    return format_condition(field, operator, value)


def _list_popular_terms(request: PageRequest) -> list[tuple[str, str]]:
    topics = request.workspace.hot(_MAX_SUGGESTED_VALUES, topics=True)
    return [(row["topic"], ROLE_TITLES[row["kind"]]) for row in topics.to_pylist()]


def _suggest_values(request: PageRequest, field: str, field_kind: str) -> list[tuple[str, str]]:
    """Return the values to offer for `field`, each with its title."""
    names = request.names
    if field_kind == "flag":
        return [("yes", names.format_label_value(field, True)), ("no", names.format_label_value(field, False))]
    if field_kind == "action":
        topics = request.load_cached_section("suggested terms", lambda: _list_popular_terms(request)).value
        return topics or []
    if field_kind not in _CATEGORICAL_FIELD_KINDS:
        return []
    entry = names.label_entries.get(field)
    if entry and entry.classes:
        values = list(entry.classes)
    else:
        distribution = load_distribution(request, field).value
        values = distribution["value"].drop_null()[:_MAX_SUGGESTED_VALUES].to_pylist() if distribution else []
    return [(value, names.format_label_value(field, value)) for value in values]
