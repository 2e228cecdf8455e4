"""A small synthetic shop with known preferences and missing values, for tests of rules, audiences and labels."""

import numpy as np
import pandas as pd

import limner

USER_COUNT = 240
INACTIVE_USER_COUNT = 10
TIMEZONE = "Asia/Shanghai"
AS_OF = pd.Timestamp("2024-05-01", tz=TIMEZONE)
CATEGORIES = ("Coffee", "Garden", "母婴")
ACTION_PROBABILITIES = {"view": 0.5, "click": 0.15, "cart": 0.1, "purchase": 0.22, "return": 0.03}

_ITEMS_PER_CATEGORY = 20
_HISTORY_HOURS = 120 * 24
_PREFERRED_CATEGORY_PROBABILITY = 0.9
_MISSING_TIME_PROBABILITY = 0.005
_TAGS = ("eco", "sale", "eco|sale", None)


def generate_events():
    """Return the events as a data frame. User n prefers category n % 3, and a few events have no timestamp."""
    generator = np.random.default_rng(0)
    user_indices = np.repeat(np.arange(USER_COUNT), generator.integers(4, 30, USER_COUNT))
    event_count = len(user_indices)

    is_preferred = generator.random(event_count) < _PREFERRED_CATEGORY_PROBABILITY
    random_categories = generator.integers(0, len(CATEGORIES), event_count)
    category_indices = np.where(is_preferred, user_indices % len(CATEGORIES), random_categories)
    item_indices = category_indices * _ITEMS_PER_CATEGORY + generator.integers(0, _ITEMS_PER_CATEGORY, event_count)
    actions = generator.choice(list(ACTION_PROBABILITIES), event_count, p=list(ACTION_PROBABILITIES.values()))

    ages = pd.to_timedelta(generator.integers(1, _HISTORY_HOURS, event_count), "h")
    has_time = generator.random(event_count) > _MISSING_TIME_PROBABILITY
    amount_signs = pd.Series(actions).map({"purchase": 1, "return": -1})  # Other actions have no amount.
    return pd.DataFrame(
        {
            "user": [f"u{index:03}" for index in user_indices],
            "item": [f"i{index}" for index in item_indices],
            "category": np.array(CATEGORIES)[category_indices],
            "tag": np.array(_TAGS)[item_indices % len(_TAGS)],
            "action": actions,
            "time": pd.Series(AS_OF - ages).where(has_time),
            "amount": generator.integers(1, 100, event_count) * amount_signs,
        }
    )


def generate_users():
    """Return the user attributes. The last ten users have no events, and most who prefer coffee have the gold plan."""
    generator = np.random.default_rng(1)
    user_count = USER_COUNT + INACTIVE_USER_COUNT
    user_indices = np.arange(user_count)
    gold_probabilities = np.where(user_indices % len(CATEGORIES) == 0, 0.8, 0.1)
    return pd.DataFrame(
        {
            "user": [f"u{index:03}" for index in user_indices],
            "gender": generator.choice(["female", "male", None], user_count),
            "plan": np.where(generator.random(user_count) < gold_probabilities, "gold", "free"),
            "pets": generator.choice(["cat", "dog", "cat|dog", "o'possum", None], user_count),
            "height": generator.choice(["150", "165.5", "180", None], user_count),
            "email": [f"person{index}@example.com" for index in user_indices],
            "phone": [f"+86139555{index:05}" for index in user_indices],
        }
    )


def build_sample_workspace(path):
    """Import the shop, with two items that have no events, into a new workspace, and build it."""
    workspace = limner.Workspace(path)
    events = generate_events()
    workspace.ingest(events[events.time.notna()], timezone=TIMEZONE)
    workspace.ingest(events[events.time.isna()].drop(columns="time"))
    workspace.ingest(generate_users(), "users")
    items = pd.DataFrame({"item": ["fresh", "bare"], "category": ["Garden", None], "size": ["S", "M"]})
    workspace.ingest(items, "items")
    workspace.build(model="popular")
    return workspace


def get_member_ids(audience):
    return audience.members()["user"].to_pylist()


def select_events(events, actions, days=None, **filters):
    """Filter events with pandas, as a reference for rules and declared labels.

    Args:
        events: The result of `generate_events`.
        actions: The actions to select.
        days: The length of the window that ends at `AS_OF`, or None for no window.
        **filters: For each column, the values of which an event must have at least one.

    Returns:
        The matching events, and the users whose result is unknown because a matching event has no timestamp.
    """
    events = events[events.action.isin(actions)]
    for column, accepted_values in filters.items():
        is_match = [not set(accepted_values).isdisjoint(str(raw_value).split("|")) for raw_value in events[column]]
        events = events[np.array(is_match, bool)]
    if days is None:
        return events, set()
    return events[events.time >= AS_OF - pd.Timedelta(days=days)], set(events.user[events.time.isna()])
