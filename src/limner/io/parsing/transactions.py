"""Classifies order lines as purchases, returns, adjustments or cancellations, and sums their amounts."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.actions import TRANSACTION_ACTIONS
from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT, RowTotals
from limner.io.columns import BoolArray, build_dictionary_array, match_values
from limner.io.parsing.numbers import ROUNDING_DECIMALS, Float64Array


def normalize_transactions(columns: dict[str, pa.Array]) -> None:
    """Set the `action` and the signed `amount` of each purchase or return line, modifying `columns` in place.

    A negative quantity or amount makes a line a return, whose amount is negative. A zero quantity or amount makes it
    an adjustment. The `refund` column reduces the amount of a purchase, and a full refund cancels it. It is replaced by
    `refunded`, the amount that was deducted.
    """
    actions = columns["action"]
    refund_column = columns.pop("refund", None)
    is_purchase = match_values(actions, ["purchase"])
    row_indices = np.flatnonzero(is_purchase | match_values(actions, ["return"]))
    if refund_column is not None:
        columns["refunded"] = pa.nulls(len(actions), pa.float64())
    if not len(row_indices) or not {"quantity", "price", "amount", "refunded"} & columns.keys():
        return

    def take_values(role: str, default: float) -> Float64Array:
        return np.asarray(columns[role].take(row_indices)) if role in columns else np.full(len(row_indices), default)

    quantities = take_values("quantity", default=1.0)
    if "amount" in columns:
        raw_amounts = take_values("amount", default=np.nan)
    else:
        raw_amounts = (quantities * take_values("price", default=np.nan)).round(ROUNDING_DECIMALS)
    is_adjustment = (quantities == 0) | (raw_amounts == 0)
    is_return = ~is_adjustment & (~is_purchase[row_indices] | (quantities < 0) | (raw_amounts < 0))

    refunds: Float64Array | float = 0.0
    if refund_column is not None:
        refunds = np.abs(np.nan_to_num(np.asarray(refund_column.take(row_indices))))
        refunds = np.where(is_return | is_adjustment, 0.0, refunds)
    is_fully_refunded = (refunds > 0) & (refunds >= raw_amounts)
    refunds = np.where(is_fully_refunded, 0.0, refunds)  # A canceled line keeps its amount, which the audit shows.
    amounts = (raw_amounts - refunds).round(ROUNDING_DECIMALS)
    if refund_column is not None:
        all_refunds = np.zeros(len(actions))
        all_refunds[row_indices] = refunds
        columns["refunded"] = pa.array(all_refunds)
    amounts = np.where(is_return, -np.abs(amounts), amounts) + 0.0  # Adding 0.0 turns -0.0 into 0.0.

    has_changed_amounts = "amount" in columns and not (amounts == raw_amounts).all()
    has_derived_amounts = "amount" not in columns and "price" in columns
    if has_changed_amounts or has_derived_amounts:
        all_amounts = np.array(columns["amount"]) if "amount" in columns else np.full(len(actions), np.nan)
        all_amounts[row_indices] = amounts
        columns["amount"] = pa.array(all_amounts, mask=np.isnan(all_amounts))
    actions = replace_actions(actions, row_indices[is_adjustment], "adjustment")
    actions = replace_actions(actions, row_indices[is_return], "return")
    columns["action"] = replace_actions(actions, row_indices[is_fully_refunded], "cancelled")


def replace_actions(actions: pa.Array, row_indices: np.ndarray, new_action: str) -> pa.Array:
    """Return `actions` with `new_action` at `row_indices`. A dictionary-encoded array stays encoded."""
    if not len(row_indices):
        return actions
    if not isinstance(actions, pa.DictionaryArray):
        return replace_actions(actions.dictionary_encode(), row_indices, new_action).dictionary_decode()
    codes = np.array(actions.indices)
    codes[row_indices] = len(actions.dictionary)
    return build_dictionary_array(pa.array(codes), pa.concat_arrays([actions.dictionary, pa.array([new_action])]))


def compute_amount_micros(table: pa.Table) -> np.ndarray:
    """Return the amount of each order line in millionths of the currency unit, and 0 for all other rows."""
    if "amount" not in table.column_names:
        return np.zeros(len(table))
    is_order_line = np.asarray(pc.is_in(table["action"], pa.array([*TRANSACTION_ACTIONS, "cancelled"])))
    return np.where(is_order_line, np.rint(np.nan_to_num(np.asarray(table["amount"])) * MICROS_PER_CURRENCY_UNIT), 0)


def compute_row_totals(amount_micros: np.ndarray, is_selected: BoolArray) -> RowTotals:
    """Return the count and the net amount of the selected rows, given the result of `compute_amount_micros`."""
    return RowTotals(int(is_selected.sum()), float(amount_micros.sum(where=is_selected)) / MICROS_PER_CURRENCY_UNIT)
