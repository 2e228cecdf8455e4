"""The SQL expressions and constants that the steps of order resolution share."""

from limner.common import sql
from limner.data.events.exports import ORDER_ACTIONS
from limner.data.events.record import IDENTITY_ROLES

IS_ORDER_ROW = f"""("order" IS NOT NULL AND action IN {sql.quote_literal_list(ORDER_ACTIONS)})"""
BUYER_ID = f"coalesce({', '.join(map(sql.quote_identifier, IDENTITY_ROLES))})"
IS_SHORT_ORDER_ID = r"""regexp_full_match("order", '[\D0]*(\d\D*){0,5}')"""
"""True for an id with at most five significant digits. A longer id is never taken to restart."""
IS_COUNTER_ORDER_ID = r"""regexp_full_match("order", '\d{1,3}|\D*0\d{1,7}')"""
"""True for an id that looks like a receipt counter, such as 17 or R0017."""

UNPAID, PAID, PARTLY_REFUNDED, CANCELED = range(4)
IS_REFUND = "action = 'return' AND (amount IS NULL OR event_id IS NOT NULL OR (item IS NULL AND has_items))"
"""True for a return that is a notice about its order, rather than a self-contained line of a sales ledger."""
INHERITED_ROLES = ("payment", "campaign", "store")
HALF_CENT = 0.005
MONEY_TYPE = "DECIMAL(38, 6)"  # Unlike sums of doubles, its sums do not depend on the order of the rows.
