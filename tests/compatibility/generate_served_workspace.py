"""Generate the fixture `workspace-format-1-served` from synthetic data.

This script runs against commit f878413, not against the current code: the fixture exists to prove that later versions
read what that release wrote. With that commit checked out in RELEASE, run from the root of this repository:

    PYTHONPATH=RELEASE/src:. python -m tests.compatibility.generate_served_workspace
"""

import csv
import json
import random
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, closing, contextmanager
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from sqlite3 import connect
from tempfile import TemporaryDirectory
from unittest.mock import patch

import limner
from tests.compatibility import served_workspace_queries as queries

FIXTURE_DIRECTORY = Path(__file__).resolve().parent / "workspace-format-1-served"
USER_COUNT = 180
ITEMS_PER_CATEGORY = 10
CATEGORIES = ["Coffee", "Garden", "母婴"]
ACTION_CODES = {"0": "view", "1": "cart", "2": "purchase", "3": "return"}
ACTION_WEIGHTS = [35, 15, 47, 3]
LAST_LOG_DAY = date(2025, 6, 30)
LOG_DAYS = 240
SERVING_START = datetime(2025, 7, 1, 4, tzinfo=UTC)
MODULES_THAT_READ_THE_CLOCK = [
    "live.draining",
    "store.surveys",
    "workspace.building",
    "workspace.experiments",
    "workspace.ingesting",
    "workspace.surveys",
]

CONFIGURATION = """
[labels.coffee_spend]
aggregate = "sum"
of = "amount"
category = "Coffee"
days = 90
title = "Coffee spend"
title_zh = "咖啡消费"
definition = "Spend on coffee in 90 days."
dimension = "consumption"

[labels.eco_items]
aggregate = "distinct"
of = "item"
tag = ["eco"]

[labels.brand_mean]
aggregate = "mean"
of = "amount"
brand = ["Acme", "Bolt"]

[labels.days_since_cart]
aggregate = "days_since"
action = "cart"
item = ["p01", "p02", "p11", "p21"]

[labels.vip]
rule = "spend > 200 and did purchase in 60 days"

[labels.size]
buckets = "spend"
edges = [100, 300]
names = ["small", "medium", "large"]

[labels.wants_coffee]
predict = "purchase"
category = "Coffee"

[labels.event_row_count]
python = "tests.compatibility.served_workspace_queries:count_event_rows"

[audiences]
big = "spend > 200"
lapsed = "@big and did not purchase in 30 days"

[scenes.sale]
sources = { model = 1, hot = 0.2 }
fallbacks = ["attributes", "featured", "new", "hot"]
repeats = false
categories = ["Coffee", "Garden"]
exclude = ["p03"]
boosts = { p12 = 2, "category:Garden" = 1.5 }
pins = ["p07"]
most_a_category = 4

[scenes.routed]
sources = ["discover"]
audiences = { "@big" = "win-back" }

[scenes.basket]
sources = ["related", "together", "again"]
personal = 0.5

[scenes.trial]
explore = 0.4
policy = "epsilon"
epsilon = 0.5

[metrics.coffee_revenue]
action = ["purchase", "return"]
category = "Coffee"
aggregate = "sum"
of = "amount"
cap = 80

[metrics.any_cart]
action = "cart"
aggregate = "any"
tag = "eco"

[metrics.late_orders]
action = "purchase"
aggregate = "orders"
after = 7
brand = "Acme"

[metrics.units_per_order]
action = "purchase"
aggregate = "sum"
of = "quantity"
per = "orders"

[metrics.return_count]
action = "return"
better = "lower"
"""


def write_csv(path, header, rows, encoding="utf-8", delimiter=","):
    with Path(path).open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def write_input_files():
    """Write a log that needs read options: an unknown user column, action codes, day-first dates, decimal commas."""
    generator = random.Random(0)
    event_rows = []
    for user_index in range(USER_COUNT):
        last_active_age_days = generator.choice([0, 0, 0, 60, 120])
        for _ in range(generator.randint(4, 24)):
            category_index = user_index % 3 if generator.random() < 0.85 else generator.randrange(3)
            item_index = category_index * ITEMS_PER_CATEGORY + generator.randrange(ITEMS_PER_CATEGORY)
            (code,) = generator.choices(list(ACTION_CODES), ACTION_WEIGHTS)
            day = LAST_LOG_DAY - timedelta(generator.randint(last_active_age_days, LOG_DAYS))
            quantity, amount = "", ""
            if ACTION_CODES[code] in ("purchase", "return"):
                quantity = generator.randint(1, 3)
                amount = f"{quantity * (5.25 + item_index):.2f}".replace(".", ",")
            timestamp = f"{day:%d/%m/%Y} {generator.randint(8, 22):02}:{generator.randrange(60):02}"
            user, item = f"u{user_index:03}", f"p{item_index:02}"
            event_rows.append([user, item, CATEGORIES[category_index], code, timestamp, quantity, amount])
    header = ["holder", "sku", "category", "kind", "time", "quantity", "amount"]
    write_csv("events.csv", header, event_rows, "gbk", ";")

    user_rows = [[f"u{index:03}", "FM"[index % 2], f"user{index}@example.com"] for index in range(USER_COUNT)]
    write_csv("users.csv", ["user", "gender", "email"], user_rows)
    item_rows = [
        [f"p{index:02}", f"Product {index}", ["eco", "sale"][index % 2], ["Acme", "Bolt", "Core"][index % 3]]
        for index in range(ITEMS_PER_CATEGORY * len(CATEGORIES))
    ]
    write_csv("items.csv", ["item", "title", "tag", "brand"], item_rows)


@contextmanager
def shift_clock_to(start):
    """Make the release see a clock that runs from `start`, so that every stored time is in the past."""
    offset = start - datetime.now(UTC)
    offset_ns = int(offset.total_seconds() * 1e9)
    read_time_ns = time.time_ns

    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + offset

    with ExitStack() as patches:
        for module in MODULES_THAT_READ_THE_CLOCK:
            patches.enter_context(patch(f"limner.{module}.datetime", ShiftedDatetime))
        patches.enter_context(patch("time.time_ns", lambda: read_time_ns() + offset_ns))
        yield


def record_live_data(service, prefix, user, item):
    """Send one record of each kind: events, user attributes, an item and a link."""
    new_user = f"{prefix}-user"
    service.record(
        [
            {"user": new_user, "item": item, "action": "click", "event_id": f"{prefix}-click"},
            {"user": new_user, "item": "p11", "amount": 12.5, "order": f"{prefix}-order", "quantity": 2},
            {"user": user, "item": item, "amount": 40},
            {"user": queries.ERASED_USER, "item": item, "action": "click"},
        ]
    )
    service.update_users([{"user": new_user, "attributes": {"gender": "F"}}])
    service.update_items([{"item": f"{prefix}-item", "title": "New", "category": "Coffee", "featured": True}])
    service.link([new_user, f"device:{prefix}-device"])


def serve_pages(service, scene, user_indices):
    """Log a page for each user. Every third user clicks its first item."""
    for index in user_indices:
        user = f"u{index:03}"
        page = service.recommend(user, 3, scene=scene, shown=service.log)
        if index % 3 == 0:
            item = page["items"][0]["item"]
            service.record([{"user": user, "item": item, "action": "click", "request_id": page["request_id"]}])


def answer_survey(surveys):
    links = surveys.draw("spring", 12, by="gender", arms=["sale", "popular"], items=3, seed=1)
    for index, link in enumerate(links["link"].to_pylist()[:9]):
        ratings = {"relevance": 1 + index % 5, "novelty": 3, "satisfaction": 5 - index % 3}
        surveys.answer(link.rpartition("/")[2], ratings, likes={0: True, 1: False})


def build_workspace():
    workspace = limner.Workspace("workspace")
    with shift_clock_to(SERVING_START):
        workspace.ingest("users.csv", "users", timezone="Asia/Shanghai")
        workspace.ingest("items.csv", "items")
        workspace.ingest(
            "events.csv",
            columns={"user": "holder", "action": "kind"},
            actions=ACTION_CODES,
            time_format="day-first",
            decimal=",",
            encoding="gbk",
        )
        with Path("workspace/limner.toml").open("a", encoding="utf-8") as file:
            file.write(CONFIGURATION)
        workspace.build(model="item-cf", params={"k": 10}, horizon=28)
        service = workspace.live()
        workspace.experiments.split("mail", "orders > 0", holdout=0.4, at="2025-05-01", metrics=["coffee_revenue"])
        workspace.experiments.start("stopped", ["sale"], scene="discover", metrics=["click_rate"])
        serve_pages(service, "discover", range(10, 40))
        workspace.experiments.stop("stopped")
        record_live_data(service, "compacted", "u001", "p05")
        service.opt_out(queries.OPTED_OUT_USER)

    with shift_clock_to(SERVING_START + timedelta(days=1)):
        workspace.forget(queries.ERASED_USER)
        workspace.build()
        workspace.build()  # A build prunes the queued records that the previous snapshot already holds.

    with shift_clock_to(SERVING_START + timedelta(days=2)):
        arms = {"promotion": "sale", "baseline-model": "popular"}
        split = {"control": 50, "promotion": 25, "baseline-model": 25}
        workspace.experiments.start("running", arms, share=0.8, split=split, audience="orders > 1")
        serve_pages(service, "home", range(20, 60))
        serve_pages(service, "trial", range(60, 66))
        answer_survey(workspace.surveys)
        record_live_data(service, "pending", "u002", "p15")
        service.update_items([{"item": "p04", "available": False}])


def run_command(*arguments):
    process = subprocess.run([sys.executable, "-m", "limner", *arguments], stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout)


def copy_workspace(source, destination):
    """Copy a workspace without its lock files, merging each SQLite write-ahead log into its database."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.sqlite*", "*.lock"))
    for path in source.glob("*.sqlite"):
        with closing(connect(path)) as database, closing(connect(destination / path.name)) as copy:
            database.backup(copy)


def remove_input_directory(catalog_path):
    """Reduce the absolute path that the catalog stores for each imported file to the file's name."""
    with closing(connect(catalog_path)) as catalog:
        catalog.execute("UPDATE imports SET record = replace(record, ?, '')", [f"{Path.cwd()}/"])
        catalog.commit()
        catalog.execute("VACUUM")


def write_expected_results(results):
    """Write one line per entry of each query's result, which keeps the file small and its differences readable."""
    sections = []
    for name, result in results.items():
        text = json.dumps(result, ensure_ascii=False)
        if isinstance(result, dict):
            lines = [f"  {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in result.items()]
            text = "{\n" + ",\n".join(lines) + "\n }"
        sections.append(f' "{name}": {text}')
    (FIXTURE_DIRECTORY / "expected.json").write_text("{\n" + ",\n".join(sections) + "\n}\n", "utf-8")


def main():
    shutil.rmtree(FIXTURE_DIRECTORY, ignore_errors=True)
    FIXTURE_DIRECTORY.mkdir()
    with TemporaryDirectory() as directory, chdir(directory):
        write_input_files()
        build_workspace()
        shutil.copy("events.csv", FIXTURE_DIRECTORY)
        copy_workspace(Path("workspace"), FIXTURE_DIRECTORY / "workspace")
        remove_input_directory(FIXTURE_DIRECTORY / "workspace" / "limner.sqlite")

        shutil.copytree(FIXTURE_DIRECTORY / "workspace", "copy")
        results = {name: queries.run_query(query, "copy", run_command) for name, query in queries.QUERIES.items()}
        limner.Workspace("copy").build()
        results["rebuilt"] = queries.run_query(queries.query_rebuilt_workspace, "copy", run_command)
    write_expected_results(results)


if __name__ == "__main__":
    main()
