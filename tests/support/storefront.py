"""A small shop whose log ends yesterday, for tests of online serving.

User p0 buys tea, p1 gear, p2 books, p3 tea again, and so on. The items are t0 to t11 (tea), g0 to g11 (gear) and b0 to
b11 (books). The items n0, n1 and n2 and the user "idle" have no events.
"""

import random
import shutil
from datetime import UTC, datetime, timedelta
from functools import cache

import pyarrow as pa
import pytest

import limner

CATEGORIES = ("tea", "gear", "books")
ITEMS_PER_CATEGORY = 12
NEW_ITEMS = ["n0", "n1", "n2"]
ITEMS = [f"{category[0]}{index}" for category in CATEGORIES for index in range(ITEMS_PER_CATEGORY)]

_USER_COUNT = 45
_ORDERS_PER_USER = 3
_CATEGORIES_BY_PREFIX = {"t": "tea", "g": "gear", "b": "books", "n": "books"}


def generate_events(days_ago=1):
    """Return the purchases of all users. Each has 3 orders of 2 items at 10 each, drawn from 4 preferred items."""
    random_generator = random.Random(0)
    last_noon = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0)
    events = []
    for user_index in range(_USER_COUNT):
        prefix = CATEGORIES[user_index % len(CATEGORIES)][0]
        preferred_items = random_generator.sample(range(ITEMS_PER_CATEGORY), 4)
        for order_index in range(_ORDERS_PER_USER):
            age = timedelta(days=days_ago + (user_index + 5 * order_index) % 20, minutes=user_index)
            events += [
                {
                    "user": f"p{user_index}",
                    "item": f"{prefix}{item_index}",
                    "action": "purchase",
                    "time": last_noon - age,
                    "order": f"o{user_index}-{order_index}",
                    "amount": 10.0,
                }
                for item_index in random_generator.sample(preferred_items, 2)
            ]
    return events


def build_storefront(path, rows=None, model="item-cf"):
    """Build a workspace that is ready to serve, from the events `rows` or else from `generate_events()`."""
    workspace = limner.Workspace(path)
    users = [{"user": f"p{index}", "gender": "FM?"[index % 3]} for index in range(_USER_COUNT)]
    users.append({"user": "idle", "gender": "F"})
    items = [
        {"item": item, "category": _CATEGORIES_BY_PREFIX[item[0]], "title": item.upper()} for item in ITEMS + NEW_ITEMS
    ]
    events = pa.Table.from_pylist(rows or generate_events())
    side_tables = {"users": pa.Table.from_pylist(users), "items": pa.Table.from_pylist(items)}
    workspace.ingest_all(events, side_tables, timezone="UTC", exclude_items=["postage"])
    workspace.build(model=model)
    workspace.live()
    return workspace


@cache
def _build_template(base_directory):
    return build_storefront(base_directory / "storefront").path


@pytest.fixture
def shop(tmp_path_factory):
    """A private copy of the storefront workspace, in the directory `shop`."""
    return limner.Workspace(shutil.copytree(_build_template(tmp_path_factory.getbasetemp()), "shop"))


@pytest.fixture
def live(shop):
    """The recommendation service of `shop`."""
    return shop.live()


def get_item_ids(page):
    """Return the item ids of a recommendation page, or of a list of recommended items."""
    results = page["items"] if isinstance(page, dict) else page
    return [result["item"] for result in results]


def get_item_prefixes(page):
    """Return the first letters of the item ids of a page, which identify their categories."""
    return {item_id[0] for item_id in get_item_ids(page)}


def get_purchased_items(user):
    """Return the items that `user` has in `generate_events()`."""
    return {event["item"] for event in generate_events() if event["user"] == user}


def make_click(user, item, **fields):
    """Return a click event."""
    return {"user": user, "item": item, "action": "click", **fields}


def make_purchase(user, item="t0", **fields):
    """Return a purchase event with an amount of 7."""
    return {"user": user, "item": item, "amount": 7, **fields}


def append_configuration(workspace, text):
    """Append TOML `text` to the workspace's `limner.toml`."""
    with (workspace.path / "limner.toml").open("a") as file:
        file.write(f"\n{text}\n")
