"""Labels for what a user buys, how they pay, and whether they buy on discount."""

from typing import Annotated

import numpy as np
import pyarrow.compute as pc

from limner.common.i18n import ContextMessage, Message
from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT
from limner.data.timelines.aggregates import PURCHASE_EVENTS, TRANSACTION_EVENTS, GroupedAggregate, ScalarAggregate
from limner.data.timelines.term_matrix import UserTermMatrix, to_list_array
from limner.labels.base import Float64Array, LabelGroup, LabelResult, Requirement
from limner.labels.binning import assign_bins, keep_where, to_categorical
from limner.labels.evaluator import EvaluatorInput
from limner.labels.facts.consumption import PurchaseLineCount
from limner.labels.requirements import DISCOUNTS, ITEMS, MONEY, PURCHASES

preference_labels = LabelGroup("mined", "consumption")

_DISCOUNT_PREFERENCES = ("full price", "mixed", "on discount")
_PAYMENT_METHODS = Requirement(ContextMessage("requirement", "payment methods"), roles=("payment",))
_CATEGORIES_OR_TOPICS = Requirement(
    ContextMessage("requirement", "categories or item titles"), roles=("category", "topic")
)

# The definitions state these thresholds.
_MAX_PREFERRED_CATEGORIES = 3
_MAX_REPEAT_ITEMS = 5
_MIN_REPEAT_PURCHASES = 2
_MIN_LINES_FOR_DISCOUNT_PREFERENCE = 5
_DISCOUNTED_SHARE_EDGES = (0.25, 0.6)


@preference_labels(
    "Purchase preference",
    "购买偏好",
    "list",
    PURCHASES,
    MONEY,
    _CATEGORIES_OR_TOPICS,
    definition=Message("The 3 categories with the highest net spend, or the 3 topics if the log has no categories."),
    evidence=[Message("{shares:.0%} of spend"), Message("based on {lines:# order line}")],
)
def purchase_preference(
    category_micros: Annotated[UserTermMatrix, GroupedAggregate("category", TRANSACTION_EVENTS, "amount_micros")],
    spend: Float64Array,
    line_count: PurchaseLineCount,
    evaluator: EvaluatorInput,
) -> LabelResult:
    if "category" not in evaluator.metadata.roles:
        category_micros = evaluator[GroupedAggregate("topic", TRANSACTION_EVENTS, "amount_micros")]
    top_categories = category_micros.select_top_terms(_MAX_PREFERRED_CATEGORIES)
    shares = (1 / spend)[top_categories.get_row_indices()] * top_categories.values / MICROS_PER_CURRENCY_UNIT
    evidence = {"shares": pc.if_else(spend > 0, to_list_array(top_categories, shares), None), "lines": line_count}
    return LabelResult(category_micros.decode_terms(top_categories), evidence=evidence)


@preference_labels(
    "Usual items",
    "常购商品",
    "items",
    PURCHASES,
    ITEMS,
    definition=Message("The 5 most frequently purchased items, among those purchased at least twice."),
    evidence=Message("{times:,.0f} times"),
)
def usual_items(line_counts: Annotated[UserTermMatrix, GroupedAggregate("item", PURCHASE_EVENTS)]) -> LabelResult:
    is_repeat = line_counts.values >= _MIN_REPEAT_PURCHASES
    repeat_counts = line_counts.with_values(np.where(is_repeat, line_counts.values, 0))
    top_items = repeat_counts.select_top_terms(_MAX_REPEAT_ITEMS)
    evidence = {"times": to_list_array(top_items, top_items.values)}
    return LabelResult(line_counts.decode_terms(top_items), evidence=evidence)


@preference_labels(
    "Payment preference",
    "支付偏好",
    "text",
    PURCHASES,
    _PAYMENT_METHODS,
    definition=Message("The payment method of more than half of the purchased lines; otherwise mixed."),
    evidence=Message("the top method paid for {most:.0f} of {paid:# order line}"),
)
def payment_preference(
    lines_per_method: Annotated[UserTermMatrix, GroupedAggregate("payment", PURCHASE_EVENTS)],
) -> LabelResult:
    top_methods = lines_per_method.select_top_terms(n=1)
    line_count = lines_per_method.sum_by_user()
    has_payments = line_count > 0
    top_line_count = np.zeros(len(line_count))
    top_line_count[has_payments] = top_methods.values
    top_method_index = np.zeros(len(line_count))
    top_method_index[has_payments] = top_methods.column_indices
    classes = [*lines_per_method.terms.to_pylist(), "mixed"]
    mixed_index = len(classes) - 1
    has_majority = 2 * top_line_count > line_count
    class_indices = np.where(has_majority, top_method_index, mixed_index)
    values = to_categorical(keep_where(has_payments, class_indices), classes)
    return LabelResult(values, evidence={"most": top_line_count, "paid": line_count})


@preference_labels(
    "Discount preference",
    "折扣偏好",
    _DISCOUNT_PREFERENCES,
    PURCHASES,
    MONEY,
    DISCOUNTS,
    definition=Message(
        "Share of purchased lines with a discount: full price below 25%, on discount from 60%, otherwise mixed. "
        "Requires 5 purchased lines."
    ),
    evidence=Message("{discounted:.0f} of {lines:# order line} discounted"),
)
def discount_preference(
    discounted_count: Annotated[Float64Array, ScalarAggregate("sum", PURCHASE_EVENTS, "discount_indicator")],
    line_count: PurchaseLineCount,
) -> LabelResult:
    discounted_share = keep_where(line_count >= _MIN_LINES_FOR_DISCOUNT_PREFERENCE, discounted_count / line_count)
    values = to_categorical(assign_bins(discounted_share, _DISCOUNTED_SHARE_EDGES), _DISCOUNT_PREFERENCES)
    return LabelResult(values, evidence={"discounted": discounted_count, "lines": line_count})
