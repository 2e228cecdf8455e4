"""Step 1: finds the rows that describe one order, although order ids may restart."""

from limner.data.events.orders.expressions import (
    BUYER_ID,
    IS_COUNTER_ORDER_ID,
    IS_ORDER_ROW,
    IS_REFUND,
    IS_SHORT_ORDER_ID,
)
from limner.data.events.record import PERSONAL_ID_ROLES


def build_revised_orders_query(source: str) -> str:
    """Return SQL for the order ids in `source` whose rows may change each other, each with its `last_export`."""
    return f"""
        SELECT "order" AS revised_order, max(export) AS last_export FROM {source} WHERE {IS_ORDER_ROW} GROUP BY 1
        HAVING min(export) < max(export) OR (bool_or(has_revisions) AND (
            min(status_text) < max(status_text)
            OR (bool_or(action = 'cancelled') AND bool_or(action != 'cancelled'))
            OR (bool_or({IS_REFUND}) AND bool_or(action != 'return'))
            OR (bool_or(action = 'return') AND bool_or(refunded > 0))
        ))
    """


def build_identification_tables(source: str) -> str:
    """Select the rows of the order ids that need resolution, and add `order_key`, which is unique per real order.

    The store, the buyer and the day become part of the key only if they tell rows with one id apart. So a row that
    lacks them still finds its order.
    """
    has_several_buyers = " OR ".join(
        f"""(min({role}) OVER w < max({role}) OVER w AND count("user") OVER w = 0)""" for role in PERSONAL_ID_ROLES[1:]
    )
    return f"""
        -- The order ids that need resolution. The rows of all others pass through unchanged.
        revised_orders AS MATERIALIZED ({build_revised_orders_query(source)}),
        -- Stores that number their orders independently split an id, if every row names its store.
        order_rows_by_store AS (
            SELECT *, time::DATE AS local_day, {BUYER_ID} IS NOT NULL AS has_buyer,
                action = 'purchase' AND has_buyers AND NOT has_buyer AND {IS_COUNTER_ORDER_ID} AS is_walk_in,
                if(bool_and(store IS NOT NULL) OVER w AND min(store) OVER w < max(store) OVER w, store, NULL)
                    AS numbering_store,
                hash("order", numbering_store) AS store_key
            FROM {source} SEMI JOIN revised_orders ON revised_order = "order" WHERE {IS_ORDER_ROW}
            WINDOW w AS (PARTITION BY "order")
        ),
        -- Different buyers split an id, except at one time of day, where two exports name one buyer differently.
        order_rows_by_buyer AS (
            SELECT *, (min("user") OVER w < max("user") OVER w OR {has_several_buyers})
                    AND (min(time) OVER w = max(time) OVER w AND NOT bool_or(is_date_only) OVER w) IS NOT true
                    AS has_several_buyers,
                hash(store_key, is_walk_in, if(has_several_buyers, {BUYER_ID}, NULL)) AS buyer_key
            FROM order_rows_by_store WINDOW w AS (PARTITION BY store_key)
        ),
        -- The remaining store conflicts, and the day or till of ids that restart, complete the key.
        identified_order_rows AS (
            SELECT *,
                if(min(store) OVER w < max(store) OVER w, store, NULL) AS distinct_store,
                CASE WHEN {IS_SHORT_ORDER_ID} AND min(local_day) OVER w < max(local_day) OVER w AND (
                    bool_or(order_id_scope != 'global') OVER w
                    OR min(local_day) FILTER (order_id_scope IS NULL AND action = 'purchase') OVER w
                        < max(local_day) FILTER (order_id_scope IS NULL AND action = 'purchase') OVER w
                ) THEN local_day END AS distinct_day,
                min(export) OVER w < max(export) OVER w AS spans_exports,
                CASE WHEN bool_or(order_id_scope = 'export') OVER w AND (is_walk_in OR NOT bool_or(has_buyer) OVER w)
                    THEN hash(time, if(is_date_only OR time IS NULL, series_id, 0)) END AS distinct_till,
                hash(buyer_key, distinct_store, distinct_day, distinct_till) AS order_key
            FROM order_rows_by_buyer WINDOW w AS (PARTITION BY buyer_key)
        )
    """
