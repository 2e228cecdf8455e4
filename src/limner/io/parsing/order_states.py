"""Applies the state of each order line to its action and amount."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.io.columns import BoolArray, match_values, to_bool_array
from limner.io.parsing.rejects import Anomaly, RejectCollector
from limner.io.parsing.statuses import StateArray, has_state
from limner.io.parsing.transactions import normalize_transactions, replace_actions
from limner.io.schema.order_statuses import OrderState


def apply_order_states(columns: dict[str, pa.Array], states: StateArray, rejects: RejectCollector) -> BoolArray:
    """Normalize the transactions in `columns`, and mark unpaid, canceled and fully refunded lines as "cancelled".

    Returns:
        The accepted rows whose outcome depends on an unknown status.
    """
    is_logged_purchase = match_values(columns["action"], ["purchase"])
    is_logged_return = match_values(columns["action"], ["return"])
    is_canceled = has_state(states, OrderState.CANCELED)
    is_unpaid = has_state(states, OrderState.UNPAID)
    is_refunded = has_state(states, OrderState.REFUNDED)
    is_partly_refunded = has_state(states, OrderState.PARTLY_REFUNDED)
    is_refund_open = has_state(states, OrderState.REFUND_NOT_PAID) & ~is_refunded & ~is_partly_refunded

    has_refund_amount = np.zeros(len(states), bool)
    if "refund" in columns:
        refunds = np.where(is_refund_open, 0, np.nan_to_num(np.asarray(columns["refund"])))
        columns["refund"] = pa.array(refunds)
        has_refund_amount = _select_whole_orders(refunds != 0, columns)
    normalize_transactions(columns)

    # A negative line with the status "cancelled" stays a return, because it reverses a separate purchase line.
    is_return = match_values(columns["action"], ["return"])
    is_failed_return = is_return & (is_unpaid | is_refund_open | (is_logged_return & is_canceled))
    is_order_line = is_logged_purchase & ~is_return
    is_voided = is_canceled | (is_refunded & ~is_partly_refunded & ~has_refund_amount)
    is_excluded = is_order_line & (is_voided | is_unpaid)
    actions = replace_actions(columns["action"], np.flatnonzero(is_failed_return), "other")
    columns["action"] = replace_actions(actions, np.flatnonzero(is_excluded), "cancelled")
    columns["unpaid"] = pa.array(is_unpaid & ~is_voided, mask=~match_values(columns["action"], ["cancelled"]))

    is_counted = (is_order_line | is_logged_return) & ~is_excluded & ~is_failed_return & ~rejects.is_rejected
    lacks_refund_amount = is_counted & is_order_line & is_partly_refunded & ~has_refund_amount
    rejects.anomaly_counts[Anomaly.UNSTATED_REFUND, ""] += int(lacks_refund_amount.sum())
    rejects.anomaly_counts[Anomaly.FAILED_REFUND, ""] += int(is_failed_return.sum())
    return is_counted & has_state(states, OrderState.UNKNOWN)


def _select_whole_orders(is_selected: BoolArray, columns: dict[str, pa.Array]) -> BoolArray:
    """Select all lines of the orders that have a selected line."""
    if "order" not in columns:
        return is_selected
    selected_orders = columns["order"].filter(is_selected).drop_null()
    return is_selected | to_bool_array(pc.is_in(columns["order"], selected_orders))
