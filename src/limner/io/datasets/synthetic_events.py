"""Simulates the sessions and events of one chunk of the synthetic shop. The order of the random draws is fixed."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.time_units import SECONDS_PER_DAY, SECONDS_PER_HOUR
from limner.io.datasets.synthetic_catalog import (
    PRODUCT_TYPES,
    PRODUCT_TYPES_PER_CATEGORY,
    Int64Array,
    SyntheticCatalog,
    format_ids,
)

_START_TIME = np.datetime64("2025-01-01", "s")
_DURATION_DAYS = 365

_ACTIONS = ["view", "favorite", "cart", "purchase", "return"]
_VIEW, _FAVORITE, _CART, _PURCHASE, _RETURN = range(len(_ACTIONS))

# A session has about five events. More sessions than needed are simulated, and the surplus events are dropped.
_MIN_MEAN_EVENTS_PER_SESSION = 4
_EXTRA_SESSION_COUNT = 200

# Users. One whose join day is negative is active from the first day.
_JOIN_DAY_RANGE = (-200, _DURATION_DAYS - 10)
_CHURN_PROBABILITY = 0.4
_MEAN_CHURNED_LIFETIME_DAYS = 90
_VISIT_RATE_SIGMA = 0.9
_PEAK_HOUR_PROBABILITIES = {9.0: 0.2, 13.0: 0.3, 21.0: 0.5}
_HOUR_SIGMA = 1.8
_LAST_START_HOUR = 23
_TWO_DEVICES_PROBABILITY = 0.4
_SECOND_DEVICE_USE_PROBABILITY = 0.4
_LOGIN_PROBABILITY = 0.9
_MAX_DEVICES_PER_USER = 2

# Views. A user has three preferred product types, and a session focuses on one of them.
_PREFERENCE_RANK_PROBABILITIES = [0.55, 0.3, 0.15]
_SESSION_END_PROBABILITY = 0.3
_SAME_TYPE_PROBABILITY = 0.65
_SAME_CATEGORY_CUMULATIVE_PROBABILITY = 0.85

# The funnel. Each probability is conditional on the step before it.
_FAVORITE_PROBABILITY = 0.05
_CART_PROBABILITY = 0.25
_CHECKOUT_PROBABILITY = 0.6
_COMPLEMENT_PROBABILITY = 0.35
_RETURN_PROBABILITY = 0.04

_SECONDS_PER_VIEW = 60
_VIEW_JITTER_SECONDS = 30
_FAVORITE_DELAY_SECONDS = 10
_CART_DELAY_SECONDS = 20
_CHECKOUT_DELAY_SECONDS = 45
_RETURN_DELAY_DAY_RANGE = (2, 15)

# Orders.
_DISCOUNT_AFFINITY_BETA = (0.8, 2.5)
_DISCOUNT_RATES = [0.1, 0.2, 0.3]
_PAYMENT_PROBABILITIES = {"card": 0.4, "alipay": 0.25, "wechat": 0.2, "paypal": 0.1, "cash on delivery": 0.05}
_PREFERRED_PAYMENT_PROBABILITY = 0.85
_CENT_DECIMALS = 2
_LINES_PER_SECOND_UNIT = 9
_LINES_PER_THIRD_UNIT = 23


class _SimulatedEvents(NamedTuple):
    """Parallel arrays with one element per event: indices of sessions, items and `_ACTIONS`, and times in seconds."""

    sessions: Int64Array
    items: Int64Array
    actions: Int64Array
    seconds: Int64Array


def generate_event_chunk(
    catalog: SyntheticCatalog, event_offset: int, event_count: int, events_per_user: int, rng: np.random.Generator
) -> pa.Table:
    """Generate `event_count` events in time order. `event_offset` makes user and order ids unique across chunks."""
    user_count = max(1, event_count // events_per_user)
    session_count = min(event_count, event_count // _MIN_MEAN_EVENTS_PER_SESSION + _EXTRA_SESSION_COUNT)
    session_users, session_start_seconds = _simulate_sessions(user_count, session_count, rng)
    discount_affinities = rng.beta(*_DISCOUNT_AFFINITY_BETA, user_count)
    session_has_discount = rng.random(session_count) < discount_affinities[session_users]
    events = _select_events(_simulate_events(catalog, session_users, rng), session_start_seconds, event_count)
    sessions = events.sessions
    is_order_line = np.isin(events.actions, [_PURCHASE, _RETURN])

    quantities = _compute_quantities(events)
    list_amounts = quantities * catalog.prices[events.items]
    session_discount_rates = np.where(session_has_discount, rng.choice(_DISCOUNT_RATES, session_count), 0.0)
    discounts = (list_amounts * session_discount_rates[sessions]).round(_CENT_DECIMALS)
    session_payments = _sample_payment_methods(user_count, session_users, rng)
    session_devices = _sample_devices(user_count, session_users, rng)
    session_has_order = np.bincount(sessions, is_order_line, session_count) > 0
    session_is_logged_in = (rng.random(session_count) < _LOGIN_PROBABILITY) | session_has_order

    users = event_offset // events_per_user + session_users[sessions]
    items = catalog.table.take(events.items)
    columns = {
        "user_id": pc.if_else(session_is_logged_in[sessions], format_ids("u", users), None),
        "device_id": format_ids("d", _MAX_DEVICES_PER_USER * users + session_devices[sessions]),
        "time": _START_TIME + events.seconds.astype("m8[s]"),
        "action": pa.array(_ACTIONS).take(events.actions),
        "item_id": items["item"],
        "title": items["title"],
        "category": items["category"],
        "tags": items["tag"],
    }
    order_columns = {
        "order_id": format_ids("o", event_offset + sessions),
        "quantity": pa.array(quantities),
        "unit_price": pa.array(catalog.prices[events.items].round(_CENT_DECIMALS)),
        "discount": pa.array(discounts + 0.0),  # Adding 0.0 turns -0.0 into 0.0.
        "amount": pa.array((list_amounts - discounts).round(_CENT_DECIMALS)),
        "payment_method": pa.array(list(_PAYMENT_PROBABILITIES)).take(session_payments[sessions]),
    }
    return pa.table(columns | {name: pc.if_else(is_order_line, values, None) for name, values in order_columns.items()})


def _simulate_sessions(user_count: int, session_count: int, rng: np.random.Generator) -> tuple[Int64Array, Int64Array]:
    """Return the user index of each session, and its start in seconds since the start of the year."""
    join_days = np.maximum(0, rng.uniform(*_JOIN_DAY_RANGE, user_count))
    will_churn = rng.random(user_count) < _CHURN_PROBABILITY
    lifetime_days = np.where(will_churn, rng.exponential(_MEAN_CHURNED_LIFETIME_DAYS, user_count) + 1, np.inf)
    active_days = np.minimum(lifetime_days, _DURATION_DAYS - join_days)
    session_weights = rng.lognormal(0, _VISIT_RATE_SIGMA, user_count) * active_days
    users = rng.choice(user_count, session_count, p=session_weights / session_weights.sum())
    days = (join_days[users] + rng.random(session_count) * active_days[users]).astype(np.int64)
    peak_hours = rng.choice(list(_PEAK_HOUR_PROBABILITIES), user_count, p=list(_PEAK_HOUR_PROBABILITIES.values()))
    hours = rng.normal(peak_hours[users], _HOUR_SIGMA) % _LAST_START_HOUR  # A later start wraps to early morning.
    return users, days * SECONDS_PER_DAY + (hours * SECONDS_PER_HOUR).astype(np.int64)


def _simulate_events(
    catalog: SyntheticCatalog, session_users: Int64Array, rng: np.random.Generator
) -> _SimulatedEvents:
    """Simulate the views of all sessions and the actions that follow them, timed from the start of each session."""
    session_count = len(session_users)
    preferences_shape = (session_users.max() + 1, len(_PREFERENCE_RANK_PROBABILITIES))
    preferred_types = rng.choice(len(PRODUCT_TYPES), preferences_shape, p=catalog.type_probabilities)
    views_per_session = rng.geometric(_SESSION_END_PROBABILITY, session_count)
    sessions = np.repeat(np.arange(session_count), views_per_session)
    view_count = len(sessions)
    positions = np.arange(view_count) - (views_per_session.cumsum() - views_per_session)[sessions]
    view_seconds = positions * _SECONDS_PER_VIEW + rng.integers(_VIEW_JITTER_SECONDS, size=view_count)

    preference_ranks = rng.choice(len(_PREFERENCE_RANK_PROBABILITIES), session_count, p=_PREFERENCE_RANK_PROBABILITIES)
    session_types = preferred_types[session_users, preference_ranks]
    items = _sample_viewed_items(catalog, session_types[sessions], rng)

    is_favorited = rng.random(view_count) < _FAVORITE_PROBABILITY
    is_in_cart = rng.random(view_count) < _CART_PROBABILITY
    is_purchased = is_in_cart & (rng.random(session_count) < _CHECKOUT_PROBABILITY)[sessions]
    adds_complement = is_purchased & (rng.random(view_count) < _COMPLEMENT_PROBABILITY)
    is_returned = is_purchased & (rng.random(view_count) < _RETURN_PROBABILITY)
    checkout_seconds = views_per_session[sessions] * _SECONDS_PER_VIEW + _CHECKOUT_DELAY_SECONDS
    return_seconds = checkout_seconds + rng.integers(*_RETURN_DELAY_DAY_RANGE, view_count) * SECONDS_PER_DAY

    def create_events(action: int, occurs: np.ndarray, items: Int64Array, seconds: Int64Array) -> _SimulatedEvents:
        return _SimulatedEvents(sessions[occurs], items[occurs], np.full(occurs.sum(), action), seconds[occurs])

    event_groups = [
        create_events(_VIEW, np.ones(view_count, bool), items, view_seconds),
        create_events(_FAVORITE, is_favorited, items, view_seconds + _FAVORITE_DELAY_SECONDS),
        create_events(_CART, is_in_cart, items, view_seconds + _CART_DELAY_SECONDS),
        create_events(_PURCHASE, is_purchased, items, checkout_seconds),
        create_events(_PURCHASE, adds_complement, catalog.complementary_items[items], checkout_seconds),
        create_events(_RETURN, is_returned, items, return_seconds),
    ]
    return _SimulatedEvents(*(np.concatenate(arrays) for arrays in zip(*event_groups, strict=True)))


def _sample_viewed_items(catalog: SyntheticCatalog, focus_types: Int64Array, rng: np.random.Generator) -> Int64Array:
    """Sample one item per view: of the session's product type, of another type in its category, or of any type."""
    view_count = len(focus_types)
    draws = rng.random(view_count)
    # The product types of a category are consecutive, so rounding down gives the first type of the category.
    category_offsets = focus_types - focus_types % PRODUCT_TYPES_PER_CATEGORY
    same_category_types = category_offsets + rng.integers(PRODUCT_TYPES_PER_CATEGORY, size=view_count)
    random_types = rng.choice(len(PRODUCT_TYPES), view_count, p=catalog.type_probabilities)
    viewed_types = np.select(
        [draws < _SAME_TYPE_PROBABILITY, draws < _SAME_CATEGORY_CUMULATIVE_PROBABILITY],
        [focus_types, same_category_types],
        default=random_types,
    )
    return catalog.sample_items(viewed_types, rng)


def _select_events(events: _SimulatedEvents, session_start_seconds: Int64Array, event_count: int) -> _SimulatedEvents:
    """Keep `event_count` events within the year, from the first sessions, sorted and timed from the year's start."""
    seconds = events.seconds + session_start_seconds[events.sessions]
    row_indices = np.flatnonzero(seconds < _DURATION_DAYS * SECONDS_PER_DAY)
    row_indices = row_indices[np.argsort(events.sessions[row_indices], kind="stable")][:event_count]
    row_indices = row_indices[np.argsort(seconds[row_indices], kind="stable")]
    return _SimulatedEvents(
        events.sessions[row_indices], events.items[row_indices], events.actions[row_indices], seconds[row_indices]
    )


def _compute_quantities(events: _SimulatedEvents) -> Int64Array:
    """Return quantities from 1 to 3, negated for returns.

    They are hashes of the session and the item, rather than random draws, so that a return matches its purchase.
    """
    # The multipliers are arbitrary, but coprime to the moduli, so that each residue is equally frequent.
    has_second_unit = (events.sessions * 7 + events.items) % _LINES_PER_SECOND_UNIT == 0
    has_third_unit = (events.sessions * 5 + events.items) % _LINES_PER_THIRD_UNIT == 0
    quantities = 1 + has_second_unit + has_third_unit
    return np.asarray(np.where(events.actions == _RETURN, -quantities, quantities))


def _sample_payment_methods(user_count: int, session_users: Int64Array, rng: np.random.Generator) -> Int64Array:
    """Return the index in `_PAYMENT_PROBABILITIES` for each session, which is usually its user's preferred one."""
    method_count = len(_PAYMENT_PROBABILITIES)
    preferred_methods = rng.choice(method_count, user_count, p=list(_PAYMENT_PROBABILITIES.values()))
    uses_preferred = rng.random(len(session_users)) < _PREFERRED_PAYMENT_PROBABILITY
    random_methods = rng.integers(method_count, size=len(session_users))
    return np.where(uses_preferred, preferred_methods[session_users], random_methods)


def _sample_devices(user_count: int, session_users: Int64Array, rng: np.random.Generator) -> Int64Array:
    """Return 0 for each session on its user's first device, and 1 for the second."""
    prefers_second_device = rng.random(len(session_users)) < _SECOND_DEVICE_USE_PROBABILITY
    has_two_devices = rng.random(user_count) < _TWO_DEVICES_PROBABILITY
    return np.asarray(prefers_second_device & has_two_devices[session_users], np.int64)
