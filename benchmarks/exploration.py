"""A seeded simulation of whether exploration finds one good new item among many poor ones, and what that earns.

A shop has 20 established items with a click rate of 5%, and 30 new items: one with 30% and the others with 1%. Each
visitor sees 5 items and clicks each independently. Every policy except `exploit` uses one of the 5 slots for
exploration. Pages, impressions and clicks pass through the service's own code and event queue.
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow as pa

import limner
from benchmarks.common import print_table
from limner.serving.service import RecommendationService, get_current_time_us

ESTABLISHED_CLICK_RATE = 0.05
BEST_NEW_CLICK_RATE = 0.3
OTHER_NEW_CLICK_RATE = 0.01
ESTABLISHED_ITEM_COUNT = 20
NEW_ITEM_COUNT = 30
USER_COUNT = 60
ITEMS_PER_USER = 4
PAGE_SIZE = 5
VISITS_PER_COMMIT = 10
"""The impressions and clicks of this many visits are stored together, as in the service under load."""
SCENES_BY_POLICY = {
    "exploit": "explore = 0",
    "random": 'explore = 0.2\npolicy = "epsilon"\nepsilon = 1',
    "epsilon": 'explore = 0.2\npolicy = "epsilon"',
    "ucb": 'explore = 0.2\npolicy = "ucb"',
    "thompson": "explore = 0.2",
}


class SimulationResult(NamedTuple):
    """The total number of clicks in a simulation, and how often the best new item was shown."""

    click_count: int
    best_item_impression_count: int


def build_simulation_workspace(path, new_item_count):
    """Build a workspace with one scene per policy.

    The established items are equally popular, so they all count as long-tail items and are explored too.
    """
    events = [
        {"user": f"p{user_index}", "item": f"old{(user_index + offset) % ESTABLISHED_ITEM_COUNT}"}
        for user_index in range(USER_COUNT)
        for offset in range(ITEMS_PER_USER)
    ]
    new_items = [{"item": f"new{index}", "category": "new"} for index in range(new_item_count)]
    workspace = limner.Workspace(path)
    workspace.ingest(pa.Table.from_pylist(new_items), "items")
    workspace.ingest(pa.Table.from_pylist(events))
    workspace.build(model="popular")
    with (path / "limner.toml").open("a") as file:
        file.writelines(f"\n[scenes.{policy}]\n{scene_toml}\n" for policy, scene_toml in SCENES_BY_POLICY.items())


def simulate_visits(workspace_path, policy, seed, visit_count, new_item_count):
    """Serve `visit_count` pages with `policy` from a copy of the workspace, and return a `SimulationResult`."""
    random_generator = np.random.default_rng([seed, 1])
    best_item = f"new{random_generator.integers(new_item_count)}"

    def get_click_rate(item):
        if item == best_item:
            return BEST_NEW_CLICK_RATE
        return OTHER_NEW_CLICK_RATE if item.startswith("new") else ESTABLISHED_CLICK_RATE

    click_count = 0
    best_item_impression_count = 0
    with TemporaryDirectory() as scratch_directory, patch("limner.serving.state.EXPLORATION_POOL_TTL_SECONDS", 0):
        workspace = limner.Workspace(shutil.copytree(workspace_path, Path(scratch_directory, "shop")))
        service = RecommendationService(workspace._directory, workspace._get_profiles, seed)
        event_queue = workspace._directory.event_queue
        for _ in range(visit_count // VISITS_PER_COMMIT):
            served_pages = []
            clicks = []
            for uniform_draws in random_generator.random((VISITS_PER_COMMIT, PAGE_SIZE)):
                page = service.recommend(None, PAGE_SIZE, scene=policy, shown=served_pages.append)
                items = [result["item"] for result in page["items"]]
                clicks += [
                    {"user": "visitor", "action": "click", "request_id": page["request_id"], "item": item}
                    for item, draw in zip(items, uniform_draws, strict=True)
                    if draw < get_click_rate(item)
                ]
                best_item_impression_count += items.count(best_item)
            records = service.prepare_events(clicks).records
            click_count += event_queue.append_batches([records], served_pages, get_current_time_us())[0]
    return SimulationResult(click_count, best_item_impression_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--visits", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    rows = []
    with TemporaryDirectory() as scratch_directory:
        workspace_path = Path(scratch_directory, "shop")
        build_simulation_workspace(workspace_path, NEW_ITEM_COUNT)
        for policy in SCENES_BY_POLICY:
            results = [
                simulate_visits(workspace_path, policy, seed, options.visits, NEW_ITEM_COUNT)
                for seed in range(options.seeds)
            ]
            click_counts, impression_counts = np.transpose(results)
            clicks_by_seed = ", ".join(map(str, click_counts))
            rows.append([policy, clicks_by_seed, f"{click_counts.mean():.0f}", f"{impression_counts.mean():.0f}"])
    print_table(["policy", "clicks by seed", "mean clicks", "impressions of the best item"], rows)


if __name__ == "__main__":
    main()
