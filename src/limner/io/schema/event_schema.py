"""Works out what the columns of an event log mean, from the options, a source profile, the header and the values."""

from dataclasses import dataclass, replace

from limner.data.events.read_options import ReadOptions
from limner.io.schema.column_names import EVENT_ROLES
from limner.io.schema.discount_columns import DiscountColumns
from limner.io.schema.event_roles import infer_event_roles
from limner.io.schema.joined_roles import assign_joined_amounts
from limner.io.schema.order_layout import OrderLayout, infer_order_layout
from limner.io.schema.order_sample import OrderSample
from limner.io.schema.roles import RoleMapping, resolve_explicit_roles
from limner.io.schema.summary_rows import has_summary_rows, separate_order_totals
from limner.io.source_profiles.matching import ProfileMatch, match_source_profile
from limner.io.sources.source import RowSource


@dataclass(frozen=True)
class EventRoles:
    """The roles of a log's columns, before the layout of its orders is examined.

    Attributes:
        profile: The source profile. If none matches, it has no title and declares nothing.
        declared_roles: The roles that the `columns` option or the profile assigns.
        fixed_columns: The columns whose roles the profile assigns.
        roles: The declared and the inferred roles.
    """

    profile: ProfileMatch
    declared_roles: RoleMapping
    fixed_columns: frozenset[str]
    roles: RoleMapping


@dataclass(frozen=True)
class EventSchema:
    """All that is inferred about the columns of a log. See `EventRoles` for `profile` and `declared_roles`."""

    profile: ProfileMatch
    declared_roles: RoleMapping
    discount_columns: DiscountColumns
    sample: OrderSample
    layout: OrderLayout


def resolve_event_roles(source: RowSource, options: ReadOptions) -> EventRoles:
    """Assign roles by the `columns` option, else by a source profile, else by inference.

    Raises:
        LimnerError: If a role is invalid, missing or ambiguous.
    """
    profile = match_source_profile(source, options) or ProfileMatch(source)
    explicit_roles = resolve_explicit_roles(profile.source, options.columns, EVENT_ROLES)
    profile_roles = assign_joined_amounts(profile.source, profile.roles, explicit_roles, profile.ignored_columns)
    declared_roles = profile_roles | explicit_roles
    return EventRoles(
        profile=profile,
        declared_roles=declared_roles,
        fixed_columns=frozenset().union(*profile_roles.values()),
        roles=infer_event_roles(profile.source, declared_roles, profile.ignored_columns),
    )


def infer_event_schema(source: RowSource, options: ReadOptions) -> EventSchema:
    """Infer the roles, the discounts and the order layout of a log.

    Raises:
        LimnerError: If any of them is invalid or ambiguous.
    """
    resolved = resolve_event_roles(source, options)
    profile = resolved.profile
    roles = resolved.roles
    sample = OrderSample(profile.source, roles, options.decimal)
    if "amount" not in resolved.declared_roles and has_summary_rows(sample, roles):
        source, roles = separate_order_totals(profile.source, roles)
        profile = replace(profile, source=source)
        sample = OrderSample(source, roles, options.decimal)
    discount_columns = DiscountColumns(profile.source, roles, profile.ignored_columns, options.decimal)
    layout = infer_order_layout(
        sample,
        discount_columns.roles,
        resolved.declared_roles,
        resolved.fixed_columns,
        amount_includes_charges=profile.amount_includes_charges,
    )
    return EventSchema(profile, resolved.declared_roles, discount_columns, sample, layout)
