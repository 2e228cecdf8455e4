"""Assigns the amount roles of a source that joins orders with their lines, where each column's level is known."""

from collections.abc import Set

from limner.io.schema.column_names import ORDER_LEVEL_ROLES
from limner.io.schema.event_roles import find_plausible_columns
from limner.io.schema.order_layout import is_paid_amount_name
from limner.io.schema.roles import RoleMapping, select_unique_column
from limner.io.sources.source import RENAMED_LINE_PREFIX, RowSource


def assign_joined_amounts(
    source: RowSource, profile_roles: RoleMapping, explicit_roles: RoleMapping, ignored_columns: Set[str]
) -> RoleMapping:
    """Return `profile_roles` with the order table's amounts under order-level roles, and the line table's under others.

    A profile describes only one of the two tables, so it would count an order's total once for each line.

    Args:
        source: The log. If it is no join, `profile_roles` is returned unchanged.
        profile_roles: The roles that a source profile assigns.
        explicit_roles: The roles that the `columns` option assigns. They take precedence.
        ignored_columns: The columns that get no inferred role.
    """
    order_level_columns = source.order_level_columns
    if not order_level_columns or source.has_nested_lines:
        return profile_roles
    roles = profile_roles.copy()
    # A profile of the line table ignores the charges of the order, which its total includes.
    unavailable_columns = set(ignored_columns) - set(find_plausible_columns(source, source.columns, "shipping"))
    unavailable_columns.update(*explicit_roles.values(), *profile_roles.values())
    free_columns = [column for column in source.columns if column not in unavailable_columns]
    for role in ("amount", "refund", "shipping", "tax"):
        order_role = ORDER_LEVEL_ROLES[role]
        if explicit_roles.keys() & {role, order_role}:
            continue
        declared_columns = [*roles.get(role, []), *roles.get(order_role, [])]
        order_columns, line_columns = (
            [column for column in declared_columns if (column in order_level_columns) == is_order_level]
            or _infer_column(source, free_columns, role, is_order_level)
            for is_order_level in (True, False)
        )
        if not order_columns:
            continue
        renamed_columns = [RENAMED_LINE_PREFIX + column for column in order_columns]
        line_columns = line_columns or [column for column in renamed_columns if column in source.columns]
        if role == "refund" and line_columns and set(line_columns) <= set(renamed_columns):
            order_columns = []  # The same refunds per line also show which items were refunded.
        if (
            role == "amount"
            and any(map(is_paid_amount_name, line_columns))
            and not any(map(is_paid_amount_name, order_columns))
        ):
            order_columns = []  # What was paid wins over a total that may be before discounts.
        roles |= {order_role: order_columns, role: line_columns}
    return roles


def _infer_column(source: RowSource, columns: list[str], role: str, is_order_level: bool) -> list[str]:
    level_columns = [column for column in columns if (column in source.order_level_columns) == is_order_level]
    asked_role = ORDER_LEVEL_ROLES[role] if is_order_level else role
    return select_unique_column(source, asked_role, find_plausible_columns(source, level_columns, role))
