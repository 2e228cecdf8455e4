"""Labels for how much a user buys, how often, and at what prices."""

from typing import Annotated

import numpy as np
import pyarrow as pa

from limner.common.i18n import ContextMessage, Message, join_words
from limner.common.time_units import SECONDS_PER_DAY
from limner.data.events.audit import MICROS_PER_CURRENCY_UNIT
from limner.data.timelines.aggregates import (
    PURCHASE_EVENTS,
    RETURN_EVENTS,
    TRANSACTION_EVENTS,
    EventFilter,
    GroupedAggregate,
    ScalarAggregate,
)
from limner.data.timelines.columns import LOG_PRICE_SCALE
from limner.data.timelines.term_matrix import UserTermMatrix
from limner.labels.base import Float64Array, LabelGroup, LabelResult, MetadataInput, Requirement
from limner.labels.binning import (
    TERCILE_EDGES,
    assign_bins,
    compute_percentile_ranks,
    describe_bin_ranges,
    keep_where,
    to_categorical,
)
from limner.labels.cadence import PurchaseCadence
from limner.labels.facts.counts import WINDOW_DEFINITION
from limner.labels.requirements import DISCOUNTS, ITEMS, MONEY, ORDERS, PURCHASES, TIMES
from limner.labels.titles import get_value_title

consumption_labels = LabelGroup("fact", "consumption")

PurchaseLineCount = Annotated[Float64Array, ScalarAggregate("count", PURCHASE_EVENTS)]

PRICE_TIERS = ("low", "middle", "high")

_PURCHASE_RHYTHMS = ("regular", "varying", "in bursts")
_SENSITIVITY_LEVELS = ("low", "medium", "high")

_RETURNS = Requirement(ContextMessage("requirement", "returns"), actions=("return",))
_INTENT_ACTIONS = Requirement(ContextMessage("requirement", "carts or favorites"), actions=("cart", "favorite"))

# The definitions state these thresholds.
_WINDOWS_DAYS = (30, 90)
_MIN_GAPS_FOR_RHYTHM = 4
_VARIATION_EDGES = (0.5, 1.2)
_MIN_LINES_FOR_PRICE_TIER = 3
_PRICE_LEVEL_EDGES = (0.9, 1.1)
_INTENT_WINDOW_DAYS = 30
_MAX_INTENT_ITEMS = 5
_MIN_ORDERS_FOR_SENSITIVITY = 5

_VARIATION_DECIMALS = 9  # Rounding keeps a value that is exactly on a bin edge from falling below it.
_ORIGIN_MARGIN_DAYS = 2  # More than any offset between local time and UTC.


def _compute_orders(order_count: Float64Array, line_count: Float64Array) -> LabelResult:
    is_known = (order_count > 0) | (line_count == 0)  # It is unknown if all lines lack both an order id and a date.
    return LabelResult(keep_where(is_known, order_count), evidence={"lines": line_count})


def _compute_spend(amount_micros: Float64Array, line_count: Float64Array) -> LabelResult:
    spend = np.where(line_count == 0, 0, amount_micros / MICROS_PER_CURRENCY_UNIT)
    return LabelResult(keep_where(~np.isnan(line_count), spend), evidence={"lines": line_count})


def _declare_orders_and_spend(window_days: int | None) -> None:
    """Declare the labels `orders` and `spend`, over all time or with a suffix such as `_30d`."""
    name_suffix = f"_{window_days}d" if window_days else ""
    title_suffix = f" in {window_days} days" if window_days else ""
    title_prefix_zh = f"近{window_days}天" if window_days else ""
    window_definition = WINDOW_DEFINITION.with_arguments(days=window_days) if window_days else None
    order_requirements = (PURCHASES, TIMES) if window_days else (PURCHASES, ORDERS)
    spend_requirements = (PURCHASES, MONEY, TIMES) if window_days else (PURCHASES, MONEY)
    purchases = PURCHASE_EVENTS.with_window(window_days)
    transactions = TRANSACTION_EVENTS.with_window(window_days)
    consumption_labels(
        f"Orders{title_suffix}",
        f"{title_prefix_zh}订单数",
        "count",
        *order_requirements,
        name=f"orders{name_suffix}",
        definition=join_words(
            Message("Number of distinct order ids or, without them, of days with a purchase. Returns do not count."),
            window_definition,
        ),
        evidence=Message("{lines:# order line}"),
        order_count=ScalarAggregate("distinct", purchases, "order_or_date"),
        line_count=ScalarAggregate("count", purchases),
    )(_compute_orders)
    consumption_labels(
        f"Spend{title_suffix}",
        f"{title_prefix_zh}消费金额",
        "number",
        *spend_requirements,
        name=f"spend{name_suffix}",
        definition=join_words(Message("Net spend: value of purchases − value of returns."), window_definition),
        evidence=Message("{lines:# order line}, including returns"),
        amount_micros=ScalarAggregate("sum", transactions, "amount_micros"),
        line_count=ScalarAggregate("count", transactions),
    )(_compute_spend)


for days in (None, *_WINDOWS_DAYS):
    _declare_orders_and_spend(days)


@consumption_labels(
    "Order value",
    "客单价",
    "number",
    PURCHASES,
    ORDERS,
    MONEY,
    definition=Message("Average order value: spend / orders."),
    evidence=Message("{spend} across {orders:# order}"),
)
def order_value(spend: Float64Array, orders: Float64Array) -> Float64Array:
    return keep_where(orders > 0, spend / orders)


@consumption_labels(
    "First purchase",
    "首次购买日期",
    "date",
    PURCHASES,
    TIMES,
    definition=Message("Local date of the first purchase."),
    evidence=Message("first of {orders:# order}"),
)
def first_purchase(purchases: PurchaseCadence) -> Float64Array:
    return purchases.first_day


@consumption_labels(
    "Last purchase",
    "最近购买日期",
    "date",
    PURCHASES,
    TIMES,
    definition=Message("Local date of the last purchase."),
    evidence=Message("last of {orders:# order}"),
)
def last_purchase(purchases: PurchaseCadence) -> Float64Array:
    return purchases.last_day


@consumption_labels(
    "Days since purchase",
    "距上次购买天数",
    "count",
    PURCHASES,
    TIMES,
    definition=Message("Calendar days from the last purchase to the as-of date. Unknown for users without a purchase."),
    evidence=Message("last on {last_purchase}"),
)
def days_since_purchase(metadata: MetadataInput, purchases: PurchaseCadence) -> Float64Array:
    return metadata.as_of_day - purchases.last_day


@consumption_labels(
    "Purchase interval",
    "购买间隔天数",
    "number",
    PURCHASES,
    TIMES,
    definition=Message("Mean number of days between consecutive purchase days. Requires 2 purchase days."),
    evidence=Message("{days:# purchase day} from {first_purchase} to {last_purchase}"),
)
def purchase_interval(purchases: PurchaseCadence) -> LabelResult:
    return LabelResult(purchases.mean_interval_days, evidence={"days": purchases.day_count})


@consumption_labels(
    "Purchase rhythm",
    "购买节奏",
    _PURCHASE_RHYTHMS,
    PURCHASES,
    TIMES,
    definition=Message(
        "Coefficient of variation (standard deviation / mean) of the intervals between purchase days: regular below "
        "0.5, in bursts from 1.2, otherwise varying. Requires 4 intervals."
    ),
    evidence=Message("intervals of {purchase_interval:.0f} ± {spread:.0f} days"),
)
def purchase_rhythm(
    purchases: PurchaseCadence,
    squared_gap_sum: Annotated[Float64Array, ScalarAggregate("sum", PURCHASE_EVENTS, "purchase_gap_squared")],
) -> LabelResult:
    gap_count = purchases.day_count - 1
    mean_gap = purchases.mean_interval_days
    standard_deviation = np.sqrt(np.maximum(squared_gap_sum / gap_count - mean_gap**2, 0))
    variation = keep_where(gap_count >= _MIN_GAPS_FOR_RHYTHM, standard_deviation / mean_gap)
    bin_indices = assign_bins(variation.round(_VARIATION_DECIMALS), _VARIATION_EDGES)
    return LabelResult(to_categorical(bin_indices, _PURCHASE_RHYTHMS), evidence={"spread": standard_deviation})


@consumption_labels(
    "Price level",
    "价格水平",
    "number",
    PURCHASES,
    ITEMS,
    MONEY,
    definition=Message(
        "Geometric mean of p / c across the user's purchased lines, where p is the unit price before discounts and c "
        "is the geometric mean of p across all users' lines in the same category. Lines without a category form one "
        "group. 1 is average."
    ),
    evidence=Message("based on {lines:# order line}"),
    depends_on_population=True,
)
def price_level(
    log_prices: Annotated[UserTermMatrix, GroupedAggregate("unsplit_category", PURCHASE_EVENTS, "log_price")],
    priced_lines: Annotated[UserTermMatrix, GroupedAggregate("unsplit_category", PURCHASE_EVENTS, "price_indicator")],
) -> LabelResult:
    category_means = np.nan_to_num(log_prices.sum_by_term() / priced_lines.sum_by_term())
    line_count = priced_lines.sum_by_user()
    log_ratio_sum = log_prices.sum_by_user() - priced_lines.matrix @ category_means
    return LabelResult(np.exp(log_ratio_sum / line_count / LOG_PRICE_SCALE), evidence={"lines": line_count})


@consumption_labels(
    "Price tier",
    "消费档次",
    PRICE_TIERS,
    PURCHASES,
    ITEMS,
    MONEY,
    definition=Message(
        "Price level in bands: low below 0.9, high from 1.1, otherwise middle. Requires 3 purchased lines with a price."
    ),
    evidence=Message("pays {price_level} times the average price"),
    depends_on_population=True,
)
def price_tier(
    price_level: Float64Array,
    line_count: Annotated[Float64Array, ScalarAggregate("count", PURCHASE_EVENTS, "price_indicator")],
) -> pa.Array:
    reliable_levels = keep_where(line_count >= _MIN_LINES_FOR_PRICE_TIER, price_level)
    return to_categorical(assign_bins(reliable_levels, _PRICE_LEVEL_EDGES), PRICE_TIERS)


@consumption_labels(
    "Return rate",
    "退货率",
    "share",
    PURCHASES,
    _RETURNS,
    definition=Message(
        "Returned value / purchased value or, without amounts, returned lines / purchased lines. At most 1."
    ),
    evidence=Message("{returns:# order line} returned, {lines} purchased"),
)
def return_rate(
    purchased_micros: Annotated[Float64Array, ScalarAggregate("sum", PURCHASE_EVENTS, "amount_micros")],
    line_count: PurchaseLineCount,
    returned_micros: Annotated[Float64Array, ScalarAggregate("sum", RETURN_EVENTS, "amount_micros")],
    return_count: Annotated[Float64Array, ScalarAggregate("count", RETURN_EVENTS)],
) -> LabelResult:
    rate_by_value = -returned_micros / purchased_micros  # Returns have negative amounts.
    rate = np.where(np.isnan(rate_by_value), return_count / line_count, rate_by_value)
    evidence = {"returns": return_count, "lines": line_count}
    return LabelResult(keep_where(line_count > 0, np.minimum(rate, 1)), evidence=evidence)


def _declare_last_event_times(*actions: str) -> GroupedAggregate:
    """Return the aggregate of each user's latest time per item, among the recent events with one of `actions`."""
    return GroupedAggregate("item", EventFilter(actions, _INTENT_WINDOW_DAYS), "epoch_seconds", keep_latest=True)


_LAST_CART_TIMES = _declare_last_event_times("cart")
_LAST_CART_END_TIMES = _declare_last_event_times("uncart", "purchase")
_LAST_FAVORITE_TIMES = _declare_last_event_times("favorite")
_LAST_FAVORITE_END_TIMES = _declare_last_event_times("unfavorite", "purchase")


def _find_open_intents(
    cart_times: Annotated[UserTermMatrix, _LAST_CART_TIMES],
    cart_end_times: Annotated[UserTermMatrix, _LAST_CART_END_TIMES],
    favorite_times: Annotated[UserTermMatrix, _LAST_FAVORITE_TIMES],
    favorite_end_times: Annotated[UserTermMatrix, _LAST_FAVORITE_END_TIMES],
) -> UserTermMatrix:
    """Return the time, in epoch seconds, of each item's last cart or favorite event that is still in effect."""
    open_carts = cart_times.matrix.multiply(cart_times.matrix > cart_end_times.matrix)
    open_favorites = favorite_times.matrix.multiply(favorite_times.matrix > favorite_end_times.matrix)
    return UserTermMatrix(cart_times.terms, open_carts.maximum(open_favorites).tocsr())


_OpenIntents = Annotated[UserTermMatrix, _find_open_intents]


@consumption_labels(
    "Purchase intent",
    "购买意向",
    "count",
    _INTENT_ACTIONS,
    ITEMS,
    TIMES,
    definition=Message(
        "Number of items added to the cart or favorites in the last 30 days and not purchased or removed since."
    ),
    evidence=[Message("based on {events:# event}"), Message("last active on {last_active}")],
)
def purchase_intent(open_intents: _OpenIntents) -> Float64Array:
    return np.diff(open_intents.matrix.indptr).astype(float)


@consumption_labels(
    "Wanted items",
    "意向商品",
    "items",
    _INTENT_ACTIONS,
    ITEMS,
    TIMES,
    definition=Message("The 5 most recent of the items counted by purchase intent."),
    evidence=Message("of {purchase_intent:# item}"),
)
def wanted_items(metadata: MetadataInput, open_intents: _OpenIntents) -> pa.Array:
    # Ranking uses 32-bit floats, so times are made relative to an origin before the window.
    origin_seconds = (metadata.as_of_day - _INTENT_WINDOW_DAYS - _ORIGIN_MARGIN_DAYS) * SECONDS_PER_DAY
    relative_times = open_intents.with_values(open_intents.values - origin_seconds)
    return relative_times.decode_terms(relative_times.select_top_terms(_MAX_INTENT_ITEMS))


@consumption_labels(
    "Discount depth",
    "折扣深度",
    "share",
    PURCHASES,
    MONEY,
    DISCOUNTS,
    definition=Message("(Discounts + subsidies) / value of the purchases before them."),
    evidence=Message("saved {saved} of {listed}"),
)
def discount_depth(
    saved_micros: Annotated[Float64Array, ScalarAggregate("sum", PURCHASE_EVENTS, "savings_micros")],
    list_value_micros: Annotated[Float64Array, ScalarAggregate("sum", PURCHASE_EVENTS, "list_value_micros")],
) -> LabelResult:
    evidence = {
        "saved": saved_micros / MICROS_PER_CURRENCY_UNIT,
        "listed": list_value_micros / MICROS_PER_CURRENCY_UNIT,
    }
    return LabelResult(saved_micros / list_value_micros, evidence=evidence)


@consumption_labels(
    "Promotion sensitivity",
    "促销敏感度",
    _SENSITIVITY_LEVELS,
    PURCHASES,
    ORDERS,
    MONEY,
    DISCOUNTS,
    definition=Message(
        "Tercile of discount depth among users with at least 5 orders. With fewer orders it is mostly noise."
    ),
    evidence=Message("{discount_depth:.1%} off across {orders:# order}"),
    depends_on_population=True,
)
def promotion_sensitivity(discount_depth: Float64Array, orders: Float64Array) -> LabelResult:
    ranks = compute_percentile_ranks(keep_where(orders >= _MIN_ORDERS_FOR_SENSITIVITY, discount_depth))
    terciles = assign_bins(ranks, TERCILE_EDGES)
    titles = [get_value_title("promotion_sensitivity", level) for level in _SENSITIVITY_LEVELS]
    note = describe_bin_ranges(discount_depth, terciles, titles, ".1%")
    return LabelResult(to_categorical(terciles, _SENSITIVITY_LEVELS), note)
