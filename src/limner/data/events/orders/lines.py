"""Step 3: applies the status and the amount of each header in `winning_rows` to its lines, as `resolved_lines`."""

from limner.data.events.orders.expressions import HALF_CENT, MONEY_TYPE, UNPAID

LINE_TABLES = f"""
    -- The status of a header applies to its lines: it cancels them, or marks unpaid lines as paid.
    rows_with_header AS (
        SELECT *, bool_or(is_header) OVER w AS has_header, NOT bool_and(is_header) OVER w AS has_lines,
            bool_and(action = 'cancelled') FILTER (is_header) OVER w AS is_header_canceled,
            max(stage) FILTER (is_header) OVER w AS header_stage,
            CASE WHEN is_header OR NOT has_header THEN action
                WHEN is_header_canceled THEN if(header_stage > {UNPAID} OR NOT has_statuses, 'cancelled', action)
                WHEN stage = {UNPAID} AND bool_or(is_header AND has_statuses) OVER w THEN 'purchase'
                ELSE action END AS line_action,
            NOT is_header AND line_action != 'cancelled' AS is_active_line,
            is_header AND action != 'cancelled' AS is_active_header
        FROM winning_rows WHERE NOT is_return WINDOW w AS (PARTITION BY order_key)
    ),
    -- `paid_amount` is the header's amount less the refunds and cancellations that only the lines state.
    -- Those are already deducted if that amount is closer to the net sum of the lines than to their gross sum.
    rows_with_totals AS (
        SELECT *, bool_or(is_active_line) OVER w AS has_active_lines,
            sum(net_amount) FILTER (is_active_header) OVER w AS header_amount,
            coalesce(sum(refunded) FILTER (is_active_header) OVER w, 0) AS header_refunded,
            sum(discount) FILTER (is_active_header) OVER w AS total_discount,
            sum(subsidy) FILTER (is_active_header) OVER w AS total_subsidy,
            coalesce(sum(net_amount) FILTER (is_active_line) OVER w, 0) AS lines_net,
            coalesce(sum(refunded) FILTER (is_active_line) OVER w, 0) AS lines_refunded,
            coalesce(sum(full_amount) FILTER (NOT is_header AND NOT is_active_line) OVER w, 0) AS lines_canceled,
            lines_net + lines_refunded + lines_canceled AS lines_gross,
            coalesce(header_amount + header_refunded, if(header_refunded > 0, lines_gross, NULL)) AS header_gross,
            if(abs(header_gross - lines_gross) < abs(header_gross - lines_net),
                lines_refunded + round(lines_canceled * least(header_gross / lines_gross, 1), 2), 0) AS lines_deduction,
            if(header_gross IS NULL, NULL,
                greatest(round(header_gross - greatest(header_refunded, lines_deduction), 6), 0)) AS paid_amount,
            CASE WHEN NOT is_active_line THEN 0 WHEN lines_net > 0 THEN coalesce(net_amount, 0)
                ELSE coalesce(nullif(abs(quantity), 0), 1) END::{MONEY_TYPE} AS line_weight
        FROM rows_with_header WINDOW w AS (PARTITION BY order_key)
    ),
    -- The lines share `paid_amount`. Cumulative amounts are rounded, so that the shares sum to it exactly.
    resolved_lines AS MATERIALIZED (
        SELECT *, sum(line_weight) OVER w AS total_weight,
            sum(line_weight) OVER (
                PARTITION BY order_key ORDER BY line_weight, item, quantity ROWS UNBOUNDED PRECEDING
            ) AS end_weight,
            is_active_line AND paid_amount IS NOT NULL AS is_allocated,
            CASE WHEN is_allocated THEN round(
                    if(end_weight = total_weight, paid_amount, round(paid_amount * end_weight / total_weight, 2))
                    - round(paid_amount * (end_weight - line_weight) / total_weight, 2), 6)
                WHEN is_header AND has_lines THEN round(paid_amount * net_amount / nullif(header_amount, 0), 6)
                ELSE net_amount END AS new_amount,
            CASE WHEN line_action = 'cancelled' OR NOT is_allocated THEN line_action
                WHEN new_amount = 0 THEN 'adjustment' ELSE 'purchase' END AS new_action,
            round(total_discount * line_weight / nullif(total_weight, 0), 6) AS header_discount,
            round(total_subsidy * line_weight / nullif(total_weight, 0), 6) AS header_subsidy
        FROM rows_with_totals JOIN order_facts USING (order_key)
        -- Lines replace their header, unless they are only the canceled part of the order.
        WHERE NOT is_header OR NOT has_lines OR (
            is_active_header AND NOT has_active_lines AND NOT has_paid_lines AND lines_canceled > 0
            AND paid_amount > {HALF_CENT}
        )
        WINDOW w AS (PARTITION BY order_key)
    )
"""
