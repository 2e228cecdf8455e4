"""The features of predictions: fact labels, ratios of them, and each user's history of the target event."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from limner.common.i18n import Message, PluralMessage
from limner.common.time_units import DAYS_PER_WEEK
from limner.data.timelines.aggregates import PURCHASE_EVENTS, EventFilter, ScalarAggregate
from limner.labels.base import Float64Array
from limner.labels.binning import keep_where
from limner.labels.evaluator import LabelEvaluator

FeatureTable = Mapping[str, Float64Array]
"""For each feature name, one value per user or example."""

DAYS_PER_MONTH = 30
HORIZONS_PER_LONG_WINDOW = 3

# Priors that shrink the rates of new users, so that one order on the first day is not one order per day.
_PRIOR_TENURE_DAYS = 30
_PRIOR_TENURE_WEEKS = 2

_LAST_PURCHASE_GAP = ScalarAggregate("last", PURCHASE_EVENTS, "days_since_previous_purchase")
_SQUARED_PURCHASE_GAPS = ScalarAggregate("sum", PURCHASE_EVENTS, "purchase_gap_squared")


class FeatureSpec(NamedTuple):
    """How a feature is constrained in training and reported as a reason.

    Attributes:
        theme: Features with the same theme carry similar information, and together yield one reason.
        reason_template: The reason. `count` is the feature's value; `event` names the target event; `days` is the
            horizon and `long_days` the long window.
        monotone_constraint: 1 or -1 if a higher value can only raise, or only lower, the probability of the event.
        is_target_specific: Whether the feature describes the user's history of the target event.
    """

    theme: str
    reason_template: Message
    monotone_constraint: int = 0
    is_target_specific: bool = False

    @property
    def is_count(self) -> bool:
        """Whether the reason shows a whole number. Other values are shown with two significant digits."""
        return isinstance(self.reason_template, PluralMessage)


# Features that are fact labels.
_LABEL_FEATURES = {
    "days_since_purchase": FeatureSpec(
        "recency",
        PluralMessage("last purchase {count:,.0f} day ago", "last purchase {count:,.0f} days ago"),
        monotone_constraint=-1,
    ),
    "days_since_active": FeatureSpec(
        "recency",
        PluralMessage("last active {count:,.0f} day ago", "last active {count:,.0f} days ago"),
        monotone_constraint=-1,
    ),
    "orders": FeatureSpec(
        "frequency", PluralMessage("{count:,.0f} order in total", "{count:,.0f} orders in total"), monotone_constraint=1
    ),
    "active_days": FeatureSpec(
        "frequency", PluralMessage("active on {count:,.0f} day", "active on {count:,.0f} days"), monotone_constraint=1
    ),
    "purchase_interval": FeatureSpec(
        "frequency",
        PluralMessage("buys every {count:,.0f} day", "buys every {count:,.0f} days"),
        monotone_constraint=-1,
    ),
    "orders_30d": FeatureSpec(
        "recent frequency",
        PluralMessage("{count:,.0f} order in the last 30 days", "{count:,.0f} orders in the last 30 days"),
        monotone_constraint=1,
    ),
    "orders_90d": FeatureSpec(
        "recent frequency",
        PluralMessage("{count:,.0f} order in the last 90 days", "{count:,.0f} orders in the last 90 days"),
        monotone_constraint=1,
    ),
    "events_7d": FeatureSpec(
        "activity",
        PluralMessage("{count:,.0f} event in the last 7 days", "{count:,.0f} events in the last 7 days"),
        monotone_constraint=1,
    ),
    "events_30d": FeatureSpec(
        "activity",
        PluralMessage("{count:,.0f} event in the last 30 days", "{count:,.0f} events in the last 30 days"),
        monotone_constraint=1,
    ),
    "events_90d": FeatureSpec(
        "activity",
        PluralMessage("{count:,.0f} event in the last 90 days", "{count:,.0f} events in the last 90 days"),
        monotone_constraint=1,
    ),
    "events": FeatureSpec(
        "breadth", PluralMessage("{count:,.0f} event in total", "{count:,.0f} events in total"), monotone_constraint=1
    ),
    "items": FeatureSpec(
        "breadth", PluralMessage("{count:,.0f} distinct item", "{count:,.0f} distinct items"), monotone_constraint=1
    ),
    "spend": FeatureSpec("spend", Message("spent about {count:,.15g} in total"), monotone_constraint=1),
    "spend_30d": FeatureSpec("spend", Message("spent about {count:,.15g} in the last 30 days"), monotone_constraint=1),
    "spend_90d": FeatureSpec("spend", Message("spent about {count:,.15g} in the last 90 days"), monotone_constraint=1),
    "order_value": FeatureSpec("spend", Message("average order value of about {count:,.15g}")),
    "price_level": FeatureSpec("price", Message("pays {count:,.15g} times the average price")),
    "discount_depth": FeatureSpec("discounts", Message("average discount of {count:.0%}")),
    "return_rate": FeatureSpec("returns", Message("return rate of {count:.0%}")),
    "purchase_intent": FeatureSpec(
        "intent",
        PluralMessage(
            "{count:,.0f} unpurchased item in the cart or favorites",
            "{count:,.0f} unpurchased items in the cart or favorites",
        ),
        monotone_constraint=1,
    ),
    "carts_7d": FeatureSpec(
        "intent",
        PluralMessage(
            "{count:,.0f} item added to the cart in the last 7 days",
            "{count:,.0f} items added to the cart in the last 7 days",
        ),
        monotone_constraint=1,
    ),
    "favorites_30d": FeatureSpec(
        "intent",
        PluralMessage("{count:,.0f} favorite in the last 30 days", "{count:,.0f} favorites in the last 30 days"),
        monotone_constraint=1,
    ),
    "visit_minutes": FeatureSpec(
        "visits", PluralMessage("visits of about {count:,.0f} minute", "visits of about {count:,.0f} minutes")
    ),
    "mean_rating": FeatureSpec("ratings", Message("mean rating of {count:,.15g}")),
}
_DERIVED_FEATURES = {
    "tenure_days": FeatureSpec(
        "tenure", PluralMessage("first active {count:,.0f} day ago", "first active {count:,.0f} days ago")
    ),
    "overdue_ratio": FeatureSpec(
        "recency", Message("no purchase for {count:,.15g} times the usual interval"), monotone_constraint=-1
    ),
    "last_gap_days": FeatureSpec(
        "gaps",
        PluralMessage(
            "{count:,.0f} day between the last two purchases", "{count:,.0f} days between the last two purchases"
        ),
        monotone_constraint=-1,
    ),
    "typical_gap_days": FeatureSpec(
        "gaps",
        PluralMessage("typical gap of {count:,.0f} day", "typical gap of {count:,.0f} days"),
        monotone_constraint=-1,
    ),
    "orders_per_month": FeatureSpec("frequency", Message("{count:,.15g} orders per month"), monotone_constraint=1),
    "spend_per_month": FeatureSpec("spend", Message("spends about {count:,.15g} per month"), monotone_constraint=1),
}
_TARGET_FEATURES = {
    "days_since_target": FeatureSpec(
        "recency",
        PluralMessage("last {event} {count:,.0f} day ago", "last {event} {count:,.0f} days ago"),
        monotone_constraint=-1,
        is_target_specific=True,
    ),
    "days_since_first_target": FeatureSpec(
        "tenure",
        PluralMessage("first {event} {count:,.0f} day ago", "first {event} {count:,.0f} days ago"),
        is_target_specific=True,
    ),
    "target_days": FeatureSpec(
        "frequency",
        PluralMessage("{event} on {count:,.0f} day", "{event} on {count:,.0f} days"),
        monotone_constraint=1,
        is_target_specific=True,
    ),
    "target_days_per_month": FeatureSpec(
        "frequency", Message("{event} on {count:,.15g} days per month"), monotone_constraint=1, is_target_specific=True
    ),
    "target_day_fraction": FeatureSpec(
        "frequency", Message("{event} on {count:.0%} of active days"), monotone_constraint=1, is_target_specific=True
    ),
    "target_weeks": FeatureSpec(
        "recent frequency",
        Message("{event} in {count:,.0f} of the weeks of the last {long_days} days"),
        monotone_constraint=1,
        is_target_specific=True,
    ),
    "target_week_fraction": FeatureSpec(
        "frequency",
        Message("{event} in about {count:.0%} of recent weeks"),
        monotone_constraint=1,
        is_target_specific=True,
    ),
    "target_days_in_horizon": FeatureSpec(
        "recent frequency",
        PluralMessage(
            "{event} on {count:,.0f} day of the last {days}", "{event} on {count:,.0f} days of the last {days}"
        ),
        monotone_constraint=1,
        is_target_specific=True,
    ),
    "target_days_in_long_window": FeatureSpec(
        "recent frequency",
        PluralMessage(
            "{event} on {count:,.0f} day of the last {long_days}",
            "{event} on {count:,.0f} days of the last {long_days}",
        ),
        monotone_constraint=1,
        is_target_specific=True,
    ),
}
FEATURES = _LABEL_FEATURES | _DERIVED_FEATURES | _TARGET_FEATURES


def compute_general_features(evaluator: LabelEvaluator) -> dict[str, Float64Array]:
    """Return the features that do not depend on the target event, as far as the log supports them.

    The order of the features is part of the result, because the boosted trees sample features by index.
    """
    label_names = [name for name in _LABEL_FEATURES if name not in evaluator.missing_inputs]
    evaluator.precompute_aggregates(
        [*label_names, "first_active", "first_purchase", _LAST_PURCHASE_GAP, _SQUARED_PURCHASE_GAPS]
    )
    as_of_day = evaluator.metadata.as_of_day
    features = {name: evaluator[name] for name in label_names}
    # The label `tenure_days` also uses sign-up dates, but a users file has no as-of time and could leak the future.
    features["tenure_days"] = as_of_day - evaluator["first_active"]
    tenure_months = (features["tenure_days"] + _PRIOR_TENURE_DAYS) / DAYS_PER_MONTH
    if "orders" in features:
        days_since_purchase = features["days_since_purchase"]
        last_gap_days = evaluator[_LAST_PURCHASE_GAP]
        squared_gap_sum = np.nan_to_num(evaluator[_SQUARED_PURCHASE_GAPS]) + days_since_purchase**2
        features["overdue_ratio"] = days_since_purchase / features["purchase_interval"]
        features["last_gap_days"] = keep_where(last_gap_days < np.inf, last_gap_days)
        # The length-weighted mean gap, including the current one.
        features["typical_gap_days"] = squared_gap_sum / np.maximum(as_of_day - evaluator["first_purchase"], 1)
        features["orders_per_month"] = features["orders"] / tenure_months
    if "spend" in features:
        features["spend_per_month"] = features["spend"] / tenure_months
    return features


def get_target_aggregates(target: EventFilter, horizon_days: int) -> dict[str, ScalarAggregate]:
    """Return the aggregates that `compute_target_features` takes, keyed by the feature that each one yields."""
    long_window = target.with_window(HORIZONS_PER_LONG_WINDOW * horizon_days)
    return {
        "target_days": ScalarAggregate("distinct", target.with_window(None), "date"),
        "target_days_in_horizon": ScalarAggregate("distinct", target.with_window(horizon_days), "date"),
        "target_days_in_long_window": ScalarAggregate("distinct", long_window, "date"),
        "target_weeks": ScalarAggregate("distinct", long_window, "week"),
        "days_since_target": ScalarAggregate("max", target, "day"),
        "days_since_first_target": ScalarAggregate("min", target, "day"),
    }


def compute_target_features(
    aggregates: Mapping[str, Float64Array],
    general_features: Mapping[str, Float64Array],
    as_of_day: int,
    horizon_days: int,
) -> dict[str, Float64Array]:
    """Return the features of each user's history of the target event, from the values of `get_target_aggregates`."""
    tenure_days = general_features["tenure_days"]
    observed_weeks = np.minimum(tenure_days, HORIZONS_PER_LONG_WINDOW * horizon_days) / DAYS_PER_WEEK
    return {
        **aggregates,
        "days_since_target": as_of_day - aggregates["days_since_target"],
        "days_since_first_target": as_of_day - aggregates["days_since_first_target"],
        "target_days_per_month": aggregates["target_days"] / (tenure_days + _PRIOR_TENURE_DAYS) * DAYS_PER_MONTH,
        "target_week_fraction": aggregates["target_weeks"] / (observed_weeks + _PRIOR_TENURE_WEEKS),
        "target_day_fraction": aggregates["target_days"] / np.fmax(general_features["active_days"], 1),
    }
