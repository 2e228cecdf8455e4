"""Measure the accuracy of lookalike audiences on Last.fm, and the latency of counting an audience."""

import argparse
import os
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import average_precision_score

import limner
from benchmarks.common import get_dataset_path, print_table
from limner.common.time_units import SECONDS_PER_DAY

EVALUATED_TAG_COUNT = 5
TARGET_AUDIENCE_SIZE = 100
EVENTS_PER_USER = 10
USERS_PER_ITEM = 10
MIN_ITEM_COUNT = 1000
CATEGORY_COUNT = 200
LOG_DAYS = 365
ACTION_PROBABILITIES = {"view": 0.7, "cart": 0.1, "purchase": 0.2}
RULES = (
    "spend > 500",
    "lifecycle in ('dormant', 'lost') and orders between 2 and 5",
    "spend > 500 and days_since_purchase > 60 and interests has 'coffee'",
    "interests has ('coffee', 'category 7', 'category 8')",
    "usual_items has 'i7'",
    "user in ('u7', 'u70', 'u700')",
    "did purchase",
    "did view 3 times in 30 days",
    "did purchase of category 'coffee'",
    "did not purchase of category 'coffee' in 90 days",
    "did view of item 'i7'",
    "did view of item 'i7' in 30 days",
    "spend > 500 and did view in 30 days and did not purchase in 60 days",
)


class LookalikeAccuracy(NamedTuple):
    """The average precision with which lookalike scores, and event counts alone, rank held-out members."""

    audience_size: int
    lookalike_precision: float
    baseline_precision: float


def load_tag_events():
    assignments = pd.read_csv(get_dataset_path("lastfm-2k/user_taggedartists.dat"), sep="\t")
    tag_names = pd.read_csv(get_dataset_path("lastfm-2k/tags.dat"), sep="\t", encoding="latin-1", keep_default_na=False)
    assignments = assignments.merge(tag_names, on="tagID")
    return pd.DataFrame(
        {
            "user": assignments.userID.astype(str),
            "item": assignments.artistID,
            "tag": assignments.tagValue,
            "date": pd.to_datetime(assignments[["year", "month", "day"]]),
        }
    )


def select_evaluated_tags(events):
    """Return the tags whose user counts are closest to `TARGET_AUDIENCE_SIZE`. Ties are ordered by name."""
    size_differences = (events.groupby("tag").user.nunique() - TARGET_AUDIENCE_SIZE).abs()
    return size_differences.sort_values(kind="stable").index[:EVALUATED_TAG_COUNT]


def evaluate_lookalikes(workspace, events, tag, excluded_features=()):
    """Seed lookalikes with half of the users of `tag`, and return the `LookalikeAccuracy` on the other half."""
    members = np.random.default_rng(0).permutation(np.sort(events.user[events.tag == tag].unique()))
    seed_users, held_out_users = np.array_split(members, 2)
    event_counts = events.user.value_counts().drop(seed_users)
    lookalikes = workspace.audience(among=seed_users).lookalikes(len(event_counts), excluded_features).to_pandas()
    scores = lookalikes.set_index("user").score.reindex(event_counts.index, fill_value=0)
    is_held_out = event_counts.index.isin(held_out_users)
    return LookalikeAccuracy(
        len(members), average_precision_score(is_held_out, scores), average_precision_score(is_held_out, event_counts)
    )


def build_workspace(directory, source):
    workspace = limner.Workspace(directory)
    workspace.ingest(source, timezone="UTC")
    workspace.build(model="popular")
    return workspace


def benchmark_lookalikes(directory):
    """Excluding a tag as a feature leaves the artists that it was applied to, so a stricter test removes its events."""
    events = load_tag_events()
    workspace = build_workspace(directory / "lastfm", events)
    results_by_tag = {}
    for index, tag in enumerate(select_evaluated_tags(events)):
        accuracy = evaluate_lookalikes(workspace, events, tag, excluded_features=tag)
        strict_workspace = build_workspace(directory / f"lastfm-{index}", events[events.tag != tag])
        strict_precision = evaluate_lookalikes(strict_workspace, events, tag).lookalike_precision
        results_by_tag[tag] = (*accuracy, strict_precision)
    results_by_tag["mean"] = np.mean(list(results_by_tag.values()), axis=0)

    rows = []
    for tag, (audience_size, precision, baseline, strict_precision) in results_by_tag.items():
        comparisons = [f"{value:.3f} ({value / baseline:.1f}×)" for value in (precision, strict_precision)]
        rows.append((tag, f"{audience_size:.0f}", f"{baseline:.3f}", *comparisons))
    print_table(["tag", "users", "activity baseline", "lookalikes (target 1.5×)", "without the tag's events"], rows)


def generate_events(user_count):
    """Return a year of time-ordered events, in which every user occurs and a few users and items dominate."""
    generator = np.random.default_rng(0)
    event_count = user_count * EVENTS_PER_USER
    item_count = max(user_count // USERS_PER_ITEM, MIN_ITEM_COUNT)
    skewed_user_indices = generator.random(event_count - user_count) ** 2 * user_count
    user_indices = generator.permutation(np.append(np.arange(user_count), skewed_user_indices).astype(int))
    item_indices = (generator.random(event_count) ** 3 * item_count).astype(int)
    actions = list(ACTION_PROBABILITIES)
    action_indices = generator.choice(len(actions), event_count, p=list(ACTION_PROBABILITIES.values()))
    offsets_seconds = np.sort(generator.integers(0, LOG_DAYS * SECONDS_PER_DAY, event_count))
    amounts = generator.lognormal(4.5, 1, event_count).round(2)
    categories = ["coffee", *(f"category {index}" for index in range(1, CATEGORY_COUNT))]
    return pa.table(
        {
            "user": pa.array([f"u{index}" for index in range(user_count)]).take(user_indices),
            "item": pa.array([f"i{index}" for index in range(item_count)]).take(item_indices),
            "category": pa.array(categories).take(item_indices % CATEGORY_COUNT),
            "action": pa.array(actions).take(action_indices),
            "time": np.datetime64("2024-01-01T00:00:00") + offsets_seconds,
            "amount": pa.array(amounts, mask=action_indices != actions.index("purchase")),
        }
    )


def benchmark_counting(directory, user_count, run_count):
    """Results are not cached, so each run evaluates the rule for all users. The first run also loads its columns."""
    events_path = directory / "events.parquet"
    pq.write_table(generate_events(user_count), events_path)
    workspace = build_workspace(directory / "shop", events_path)
    rows = []
    for rule in RULES:
        durations_ms = []
        for _ in range(1 + run_count):
            start_seconds = time.perf_counter()
            member_count = len(workspace.audience(rule))
            durations_ms.append(1000 * (time.perf_counter() - start_seconds))
        cold_ms, *warm_durations_ms = durations_ms
        rows.append((f"`{rule}`", f"{member_count:,}", f"{cold_ms:.1f}", f"{statistics.median(warm_durations_ms):.1f}"))
    print(f"\n{workspace.manifest.user_count:,} users, {workspace.manifest.event_count:,} events\n")
    print_table(["rule", "users", "first run, ms", "median of later runs, ms (target 50)"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=1_000_000, help="users of the counting benchmark")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--only", choices=["lookalikes", "counting"])
    options = parser.parse_args()
    os.environ["LIMNER_THREADS"] = str(options.threads)
    with TemporaryDirectory() as directory:
        if options.only != "counting":
            benchmark_lookalikes(Path(directory))
        if options.only != "lookalikes":
            benchmark_counting(Path(directory), options.people, options.runs)


if __name__ == "__main__":
    main()
