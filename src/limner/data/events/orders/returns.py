"""Step 4: sets the amount of each return in `winning_rows` from `resolved_lines`, as `resolved_returns`."""

from limner.data.events.orders.expressions import HALF_CENT, IS_REFUND, MONEY_TYPE

RETURN_TABLES = f"""
    -- What was paid for each item, and what its order has already deducted.
    item_totals AS (
        SELECT order_key, item, sum(new_amount) FILTER (new_action != 'cancelled') AS item_amount,
            sum(abs(quantity)) FILTER (new_action != 'cancelled') AS item_quantity,
            bool_and(new_action = 'cancelled') AS is_item_canceled,
            max(greatest(header_refunded, lines_refunded)) AS order_refunded, max(lines_canceled) AS order_canceled
        FROM resolved_lines GROUP BY order_key, item
    ),
    -- The same for each order.
    order_totals AS (
        SELECT order_key, sum(item_amount) AS order_amount, bool_and(is_item_canceled) AS is_order_canceled,
            max(order_refunded) AS deducted_refunds, max(order_canceled) AS deducted_cancellations
        FROM item_totals GROUP BY order_key
    ),
    -- What each return asks for. One without an amount asks for its item or its order.
    -- A return of something that is canceled is dropped, because it is already deducted.
    requested_returns AS (
        SELECT r.*, facts, order_amount,
            CASE WHEN r.net_amount IS NOT NULL THEN -r.net_amount
                WHEN r.item IS NULL THEN order_amount + deducted_refunds + deducted_cancellations
                ELSE round(item_amount * least(coalesce(abs(r.quantity) / item_quantity, 1), 1), 2)
            END::{MONEY_TYPE} AS requested_amount,
            coalesce(deducted_refunds + if(bool_and(r.item IS NULL) OVER w, deducted_cancellations, 0), 0)
                AS deducted_amount
        FROM winning_rows AS r JOIN order_facts USING (order_key) LEFT JOIN order_totals USING (order_key)
            LEFT JOIN item_totals AS i ON i.order_key = r.order_key AND i.item = r.item
        WHERE is_return AND is_item_canceled IS NOT true AND is_order_canceled IS NOT true
        WINDOW w AS (PARTITION BY r.order_key)
    ),
    -- Returns first offset the refund that the lines already deduct, and never exceed what was paid.
    resolved_returns AS MATERIALIZED (
        SELECT *, sum(requested_amount) OVER (
                PARTITION BY order_key ORDER BY net_amount IS NULL, time, item, requested_amount
                ROWS UNBOUNDED PRECEDING
            ) - deducted_amount AS end_amount,
            CASE WHEN requested_amount IS NOT NULL THEN round(
                least(greatest(end_amount - requested_amount, 0), order_amount)
                - least(greatest(end_amount, 0), order_amount), 6) END AS new_amount,
            action AS new_action
        FROM requested_returns QUALIFY new_amount IS DISTINCT FROM 0
    ),
    -- Refunds of the whole amount cancel the order, as a refund column does.
    refunded_orders AS (
        SELECT order_key, true AS is_fully_refunded FROM resolved_returns
        GROUP BY order_key HAVING bool_or({IS_REFUND}) AND max(order_amount) + sum(new_amount) < {HALF_CENT}
    )
"""
