"""Step 2: selects one version of each line of `current_order_rows`, as `winning_rows`."""

from limner.common import sql
from limner.data.events.orders.expressions import (
    BUYER_ID,
    CANCELED,
    HALF_CENT,
    INHERITED_ROLES,
    IS_SHORT_ORDER_ID,
    PAID,
    PARTLY_REFUNDED,
    UNPAID,
)
from limner.data.events.record import IDENTITY_ROLES

_BUYER_STRUCT = "{" + ", ".join(f"'{role}': {sql.quote_identifier(role)}" for role in IDENTITY_ROLES) + "}"

VERSION_TABLES = f"""
    -- Each row gets its stage, its line (`line_key`), and its entry in a status history (`entry_key`).
    -- In an export with items, a row without one is a fee, unless it is too large for that and stands for the order.
    -- An order report may summarize its items. Its rows are headers if a table without buyers has the actual lines.
    -- A canceled row of an import that was stored without `unpaid` may be either, so it ties with a paid one.
    staged_rows AS (
        SELECT *, action = 'return' AS is_return,
            min(time) FILTER (action = 'purchase') OVER in_export AS first_purchase_time,
            (has_buyers AND item_column != '' AND NOT is_return AND NOT {IS_SHORT_ORDER_ID}
                AND max(item_column) FILTER (NOT has_buyers AND action = 'purchase' AND item IS NOT NULL)
                    OVER (PARTITION BY order_key) NOT IN (item_column, '')) IS true AS is_summary,
            is_summary OR item IS NULL AND NOT is_return AND (NOT has_items OR (
                (action = 'cancelled' OR count(item) FILTER (NOT is_return) OVER in_export = 0)
                AND coalesce(if(action = 'cancelled', nullif(amount, 0), amount) * 2
                    >= max(amount) FILTER (item IS NOT NULL) OVER (PARTITION BY order_key), true)
            )) AS is_header,
            CASE WHEN action != 'cancelled' THEN if(refunded > 0, {PARTLY_REFUNDED}, {PAID})
                WHEN unpaid OR time < first_purchase_time THEN {UNPAID}
                WHEN time > first_purchase_time OR NOT is_unpaid_ambiguous THEN {CANCELED}
                ELSE {PAID} END AS stage,
            hash(order_key, is_header, is_return, item, if(is_return, local_day, NULL)) AS line_key,
            NOT is_return AND (
                is_status_history
                OR min(time) FILTER (NOT is_return) OVER in_export < max(time) FILTER (NOT is_return) OVER in_export
                OR (is_header AND min(nullif(amount, 0)) FILTER (NOT is_return) OVER in_export
                    IS NOT DISTINCT FROM max(nullif(amount, 0)) FILTER (NOT is_return) OVER in_export)
            ) AS is_history,
            if(is_history, hash(status_text, action = 'cancelled'), 0) AS entry_key,
            coalesce(amount, 0) + coalesce(refunded, 0) AS gross_amount
        FROM current_order_rows WINDOW in_export AS (PARTITION BY order_key, export)
    ),
    -- Each row gets the stage, the row count and the amounts of its version.
    versioned_rows AS MATERIALIZED (
        SELECT *, max(stage) OVER w AS version_stage, coalesce(sum(refunded) OVER w, 0) AS version_refunded,
            count(*) OVER w AS copy_count, min(time) OVER w AS version_time,
            CASE WHEN count(amount) OVER w > 0 THEN sum(gross_amount) OVER w END AS version_amount
        FROM staged_rows WINDOW w AS (PARTITION BY line_key, export, entry_key)
    ),
    -- What any version says about the whole order: its buyer, time, payment method, campaign and store.
    order_facts AS (
        SELECT order_key, bool_or(NOT is_header AND action = 'purchase') AS has_paid_lines,
            {{
                'buyer': arg_min({_BUYER_STRUCT}, (is_return, NOT is_header, -export, {BUYER_ID})) FILTER (has_buyer),
                'time': arg_min(time, (action != 'purchase', stage, is_date_only, NOT is_header, time)),
                {", ".join(f"'{role}': min({role})" for role in INHERITED_ROLES)}
            }} AS facts
        FROM versioned_rows GROUP BY order_key
    ),
    -- The items and the total that each export gives an order.
    line_sets AS MATERIALIZED (
        SELECT order_key, export, item_column, sum(gross_amount) AS total, list(DISTINCT item) AS items,
            (min(stage), len(items), export) AS precedence
        FROM versioned_rows WHERE NOT is_header AND NOT is_return GROUP BY 1, 2, 3 HAVING total > 0
    ),
    -- With the same total, but fewer lines or another item column, two exports each state the whole order.
    restated_line_sets AS (
        SELECT order_key AS restated_key, a.export AS restated_export
        FROM line_sets AS a JOIN line_sets AS b USING (order_key)
        WHERE a.precedence < b.precedence AND abs(a.total - b.total) < {HALF_CENT} AND if(
            list_has_any(a.items, b.items),
            list_has_all(a.items, b.items) != list_has_all(b.items, a.items),
            a.item_column != b.item_column AND '' NOT IN (a.item_column, b.item_column)
        )
    ),
    -- The best version of each line. If it has no amount, it takes that of another version.
    winning_rows AS MATERIALIZED (
        SELECT *, CASE WHEN version_amount IS NOT NULL THEN amount
            WHEN is_return THEN min(version_amount) OVER w / copy_count
            WHEN max(version_amount) OVER w IS NOT NULL
                THEN greatest(max(version_amount) OVER w - version_refunded, 0) / copy_count END AS net_amount,
            CASE WHEN action = 'cancelled' THEN greatest(gross_amount, max(version_amount) OVER w / copy_count
                * (version_amount IS NULL)::INT) ELSE coalesce(net_amount, 0) + coalesce(refunded, 0) END AS full_amount
        FROM versioned_rows ANTI JOIN restated_line_sets
            ON restated_key = order_key AND restated_export = if(is_header OR is_return, NULL, export)
        WINDOW w AS (PARTITION BY line_key)
        QUALIFY rank() OVER (PARTITION BY line_key ORDER BY
            version_stage DESC, version_refunded DESC, copy_count DESC, is_live, export_end_us DESC, export DESC,
            version_time, entry_key
        ) = 1
    )
"""
