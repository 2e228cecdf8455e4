"""Detects the source profile of an event log, and resolves the profile to the log's columns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from limner.common.i18n import Message
from limner.data.events.read_options import ReadOptions
from limner.data.events.source_profile import NO_PROFILE, SourceProfile, StatusEffect
from limner.errors import create_unknown_name_error
from limner.io.schema.column_names import EVENT_ROLES
from limner.io.schema.roles import RoleMapping, resolve_explicit_roles
from limner.io.source_profiles.derived_columns import ColumnDeriver, is_arithmetic
from limner.io.source_profiles.header_index import Expression, HeaderIndex
from limner.io.source_profiles.order_events import assign_order_event_ids
from limner.io.source_profiles.registry import apply_inheritance, get_named_profile, load_builtin_profiles
from limner.io.sources.source import RowSource

_AMOUNT_ROLES = {"amount", "list_amount", "order_total"}
_COMPETING_ROLES = (
    _AMOUNT_ROLES,
    {"price", "list_price"},
    {"refund", "order_refund"},
    {"shipping", "order_shipping"},
    {"tax", "order_tax"},
    {"discount", "discount_amount", "discount_rate", "paid_rate", "order_discount"},
)
"""Roles that state one thing in different ways. If the user assigns one, the profile's others do not apply."""


@dataclass(frozen=True)
class ProfileMatch:
    """A source profile, resolved to the columns of one source. See `SourceProfile` for the other attributes.

    Attributes:
        source: The source to parse: the original one, plus the columns that the profile derives.
        roles: The columns of each role, except those that the `columns` option overrides. An empty list means that
            the role has no column and must not be inferred.
        ignored_columns: Known columns, which get no inferred role and raise no question.
        amount_includes_charges: None if the profile does not assign the amount, so that this must be inferred.
    """

    source: RowSource
    title: str = ""
    roles: RoleMapping = field(default_factory=dict)
    ignored_columns: frozenset[str] = frozenset()
    actions: dict[str, str] = field(default_factory=dict)
    unknown_action: str | None = None
    statuses: dict[str, StatusEffect] = field(default_factory=dict)
    timezone: str | None = None
    time_format: str | None = None
    currency: str | None = None
    minor_units: bool = False
    amount_includes_charges: bool | None = None


def match_source_profile(source: RowSource, options: ReadOptions) -> ProfileMatch | None:
    """Return the profile that `options` specifies, or else the built-in one that matches the header best, if any.

    Raises:
        InvalidParameterError: If the specified profile does not exist, or names an unknown role.
    """
    header = HeaderIndex(source)
    profile = options.source_profile
    if profile is None:
        profile = _detect_profile(header, load_builtin_profiles())
    if profile is None or profile == NO_PROFILE:
        return None
    if isinstance(profile, str):
        profile = get_named_profile(profile, {})
    else:
        source = replace(source, notes=[*source.notes, *_describe_missing_columns(header, profile)])
    return _resolve_profile(source, header, apply_inheritance(profile), options)


def select_declared_profile(
    source: RowSource, name: str | SourceProfile | None, declared_profiles: Mapping[str, SourceProfile]
) -> str | SourceProfile | None:
    """Return the declared profile that has `name`, or that matches the header if `name` is None. Else return `name`.

    Raises:
        InvalidParameterError: If no profile has `name`.
    """
    if name is None and declared_profiles:
        name = _detect_profile(HeaderIndex(source), declared_profiles)
    if not isinstance(name, str) or name == NO_PROFILE:
        return name
    profile = get_named_profile(name, declared_profiles)
    return profile if name in declared_profiles else name


def _detect_profile(header: HeaderIndex, profiles: Mapping[str, SourceProfile]) -> str | None:
    """Return the name of the profile with the most signature columns and markers, among those that match."""
    scores = {}
    for name, profile in profiles.items():
        if not all(header.resolve_expression(condition, ()) for condition in profile.signature):
            continue
        marker_count = sum(bool(header.resolve_expression(marker, ())) for marker in profile.markers)
        if marker_count >= profile.min_markers and (score := len(profile.signature) + marker_count):
            scores[name] = score
    return max(scores, key=scores.__getitem__, default=None)


def _resolve_role(header: HeaderIndex, profile: SourceProfile, role: str) -> Expression | None:
    """Return the first specification of `role` that the header has. It is empty if the role has no column."""
    if role not in EVENT_ROLES:
        raise create_unknown_name_error(Message("role"), role, EVENT_ROLES, parameter="source_profile")
    specifications = profile.columns[role]
    for specification in [specifications] if isinstance(specifications, str) else specifications:
        if not specification:
            return []
        if expression := header.resolve_expression(specification, profile.path_prefixes):
            return expression
    return None


def _describe_missing_columns(header: HeaderIndex, profile: SourceProfile) -> list[Message]:
    return [
        Message(
            'The source profile assigns the role {role} to "{column}", but there is no such column.',
            role=role,
            column=str(specifications),
        )
        for role, specifications in profile.columns.items()
        if _resolve_role(header, apply_inheritance(profile), role) is None
    ]


def _resolve_profile(
    source: RowSource, header: HeaderIndex, profile: SourceProfile, options: ReadOptions
) -> ProfileMatch:
    resolved = {role: _resolve_role(header, profile, role) for role in profile.columns}
    expressions = {role: expression for role, expression in resolved.items() if expression is not None}
    ignored_columns = set().union(*map(header.find_matching_columns, profile.ignored_columns))
    ignored_columns.update(*map(_list_input_columns, expressions.values()))
    if "title" in expressions and expressions["title"] == expressions.get("item"):
        expressions["title"] = []

    roles = {role: _list_output_columns(expression) for role, expression in expressions.items()}
    explicit_roles = _resolve_user_roles(source, options.columns, roles)
    roles = _remove_overridden_roles(roles, explicit_roles)
    derived_expressions = {
        columns[0]: expressions[role] for role, columns in roles.items() if columns and _is_derived(expressions[role])
    }
    effective_roles = roles | explicit_roles
    missing_values = {
        column: values
        for name, values in profile.missing_values.items()
        if (column := header.find_column(name, profile.path_prefixes))
    }
    user_columns, cookie_columns = effective_roles.get("user"), effective_roles.get("cookie")
    user_and_cookie = (user_columns[0], cookie_columns[0]) if user_columns and cookie_columns else None
    if missing_values or derived_expressions or user_and_cookie:
        deriver = ColumnDeriver(source.name, missing_values, derived_expressions, user_and_cookie)
        order_level_columns = _find_order_level_columns(source, derived_expressions)
        source = replace(source.map_batches(deriver.derive_columns), order_level_columns=order_level_columns)

    if effective_roles.get("action") and effective_roles.get("order") and effective_roles.get("event_id") != []:
        if "event_id" not in effective_roles:
            roles["event_id"] = ["event_id"]
        actions = profile.actions | options.actions
        source = assign_order_event_ids(source, roles | explicit_roles, actions, profile.repeats_purchases)

    return ProfileMatch(
        title=profile.title,
        source=source,
        roles=roles,
        ignored_columns=frozenset(ignored_columns.difference(*roles.values())),
        actions=profile.actions,
        unknown_action=profile.unknown_action,
        statuses=profile.statuses,
        timezone=profile.timezone,
        time_format=profile.time_format,
        currency=profile.currency,
        minor_units=profile.minor_units,
        amount_includes_charges=profile.amount_includes_charges if any(map(roles.get, _AMOUNT_ROLES)) else None,
    )


def _is_derived(expression: Expression) -> bool:
    return len(expression) > 1 or any(term.array_path for terms in expression for term in terms)


def _list_input_columns(expression: Expression) -> list[str]:
    return [term.column for terms in expression for term in terms]


def _list_output_columns(expression: Expression) -> list[str]:
    """Return the columns that hold the result. A choice among columns fills the gaps of the first, in place."""
    if not _is_derived(expression):
        return _list_input_columns(expression)
    if not is_arithmetic(expression):
        return [expression[0][0].column]
    return [" + ".join(term.column + (term.array_path or "$")[1:] for term in expression[0]) + " (computed)"]


def _resolve_user_roles(source: RowSource, columns: Mapping[str, str], roles: RoleMapping) -> RoleMapping:
    """Resolve the `columns` option, except where it only repeats the profile's `roles`."""
    changes = {role: name for role, name in columns.items() if [name] != roles.get(role.lower())}
    return resolve_explicit_roles(source, changes, EVENT_ROLES)


def _remove_overridden_roles(roles: RoleMapping, explicit_roles: RoleMapping) -> RoleMapping:
    assigned_roles = {role for role, columns in explicit_roles.items() if columns}
    overridden_roles = set(explicit_roles).union(*(group for group in _COMPETING_ROLES if group & assigned_roles))
    explicit_columns = set().union(*explicit_roles.values())
    return {
        role: columns
        for role, columns in roles.items()
        if role not in overridden_roles and explicit_columns.isdisjoint(columns)
    }


def _find_order_level_columns(source: RowSource, expressions: Mapping[str, Expression]) -> frozenset[str]:
    """A derived column belongs to the order if all of its inputs do."""
    derived_columns = (
        name for name in expressions if source.order_level_columns.issuperset(_list_input_columns(expressions[name]))
    )
    return source.order_level_columns.difference(expressions).union(derived_columns)
