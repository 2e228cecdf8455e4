"""One order book gives the same buyers, orders and spend in the layout of every built-in profile."""

import csv
import json
from datetime import datetime
from pathlib import Path

import pytest

from limner import read_events
from limner.io.source_profiles.registry import load_builtin_profiles
from tests.io.source_profiles.layouts import RENDERERS
from tests.io.source_profiles.order_book import Order, compute_purchases_by_buyer, generate_orders


def write_export(profile: str, orders: list[Order], directory: Path) -> Path:
    suffix, render = RENDERERS[profile]
    records = [record for order in orders for record in render(order)]
    path = directory / f"export.{suffix}"
    with path.open("w", encoding="utf-8", newline="") as file:
        if suffix == "json":
            json.dump({"data": records}, file, indent=1)
        elif suffix == "jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records)
        else:
            header = list(dict.fromkeys(name for record in records for name in record))
            writer = csv.DictWriter(file, header, delimiter="\t" if suffix == "tsv" else ",")
            writer.writeheader()
            writer.writerows(records)
    return path


def summarize_buyers(rows: list[dict]) -> list[tuple[int, int, datetime]]:
    summaries = []
    for user in {row["user"] for row in rows if row["action"] in ("purchase", "return")}:
        purchases = [row for row in rows if row["user"] == user and row["action"] == "purchase"]
        returns = [row for row in rows if row["user"] == user and row["action"] == "return"]
        spend = sum(row["amount"] for row in purchases) - sum(abs(row["amount"]) for row in returns)
        first_time = min((row["time"] for row in purchases), default=None)
        summaries.append((round(spend * 100), len({row["order"] for row in purchases}), first_time))
    return sorted(summary for summary in summaries if summary[:2] != (0, 0))


@pytest.mark.parametrize("profile", load_builtin_profiles())
def test_every_layout_gives_the_totals_of_the_order_book(profile, tmp_path):
    orders = generate_orders(seed=0)
    events = read_events(write_export(profile, orders, tmp_path), timezone="UTC")
    assert events.audit.source_profile == load_builtin_profiles()[profile].title
    assert events.audit.rejected.row_count == 0
    assert summarize_buyers(events.table.to_pylist()) == compute_purchases_by_buyer(orders)
