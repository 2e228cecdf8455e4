"""Chains the steps of order resolution, and turns their result back into events."""

from collections.abc import Sequence
from datetime import datetime

from limner.common import sql
from limner.data.events.orders.expressions import INHERITED_ROLES, IS_ORDER_ROW, PAID
from limner.data.events.orders.identification import build_identification_tables
from limner.data.events.orders.lines import LINE_TABLES
from limner.data.events.orders.returns import RETURN_TABLES
from limner.data.events.orders.versions import VERSION_TABLES
from limner.data.events.record import IDENTITY_ROLES, ROLE_TYPES


def build_order_resolution_tables(
    source: str, target: str, has_returns: bool, cutoff: datetime | None, extra_columns: Sequence[str]
) -> str:
    """Return common table expressions that define `target` as the rows of `source` with their orders resolved.

    Args:
        source: A table with the roles, `status_text` and the attributes of each row's export.
        target: The name of the result, which has the same columns.
        has_returns: Whether `source` may have returns.
        cutoff: If given, an order that began before this time is resolved without its later rows.
        extra_columns: Other columns of `source` that resolved rows keep.
    """
    cutoff_clause = ""
    if cutoff:
        cutoff_clause = f"""QUALIFY coalesce(
            time < {sql.quote_literal(cutoff.isoformat())}
            OR min(time) OVER (PARTITION BY order_key) >= {sql.quote_literal(cutoff.isoformat())}, true)"""
    tables = [
        build_identification_tables(source),
        f"current_order_rows AS (FROM identified_order_rows {cutoff_clause})",
        VERSION_TABLES,
        LINE_TABLES,
    ]
    resolved_rows = "SELECT *, false AS is_fully_refunded FROM resolved_lines"
    if has_returns:  # Planning these tables takes longer than running them on a small log.
        tables.append(RETURN_TABLES)
        resolved_rows = """
            FROM (FROM resolved_lines UNION ALL BY NAME FROM resolved_returns)
            LEFT JOIN refunded_orders USING (order_key) WHERE (is_fully_refunded AND is_return) IS NOT true
        """
    return f"""
        {", ".join(tables)},
        {target} AS NOT MATERIALIZED (
            SELECT * FROM {source} AS e
            ANTI JOIN revised_orders AS r ON r.revised_order = CASE WHEN {IS_ORDER_ROW} THEN e."order" END
            UNION ALL BY NAME
            SELECT {_build_resolved_select_list(extra_columns)} FROM ({resolved_rows})
        )
    """


def _build_resolved_select_list(extra_columns: Sequence[str]) -> str:
    """Return the columns of a resolved row. It takes the buyer, and the time if it has none, from its order."""
    expressions = {
        role: f'if(has_buyer AND (has_header AND has_lines) IS NOT true, "{role}", facts.buyer."{role}")'
        for role in IDENTITY_ROLES
    }
    expressions |= {role: f"coalesce({role}, facts.{role})" for role in INHERITED_ROLES}
    expressions |= {
        # A suffix keeps the receipts of different stores or files apart in order counts and baskets.
        "order": """concat_ws('@', "order", numbering_store, distinct_store, if(spans_exports, distinct_day, NULL))""",
        "action": "if(is_fully_refunded, 'cancelled', new_action)",
        "amount": "new_amount",
        "discount": "coalesce(discount, header_discount)",
        "subsidy": "coalesce(subsidy, header_subsidy)",
        # A later version may be dated by its refund, or lack the time of day.
        "time": f"""if(
            time IS NULL OR (new_action = 'purchase' AND (
                has_header OR stage > {PAID} OR (is_date_only AND facts.time::DATE = local_day)
            )), facts.time, time)""",
    }
    columns = [
        f"{expressions.get(role, sql.quote_identifier(role))} AS {sql.quote_identifier(role)}" for role in ROLE_TYPES
    ]
    return ", ".join(
        [*columns, *extra_columns, "export, export_end_us, is_live, is_date_only, is_compared_by_day, series_id"]
    )
