"""Helpers that build a workspace's labels and compare them with `reference_labels`."""

import re
import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa

import limner
from limner.data.timelines.partitioned import PartitionedTimelines
from limner.labels.registry import FACT_LABELS
from tests.support import reference_labels

PREFERENCE_LABELS = ["purchase_preference", "usual_items", "payment_preference", "discount_preference"]
EVENT_LABELS = [name for name, label in FACT_LABELS.items() if label.dimension != "who" and name != "campaigns"]
SHOP_ROLES = {"user_id": "user", "item_id": "item", "order_id": "order", "tags": "tag", "payment_method": "payment"}


def build_workspace(*logs, as_of=None, horizon=None, other_sources=None, parent_directory=".", **read_options):
    """Import `logs` and `other_sources` (keyed by kind) into a new workspace, and build it."""
    workspace = limner.Workspace(tempfile.mkdtemp(dir=parent_directory))
    for kind, source in (other_sources or {}).items():
        workspace.ingest(source, kind, timezone=read_options.get("timezone"))
    for log in logs:
        workspace.ingest(log, **read_options)
    workspace.build(as_of=as_of, horizon=horizon, model="popular")
    return workspace


def set_partition_size(monkeypatch, event_count):
    monkeypatch.setattr("limner.pipeline.stages.partitions.MAX_EVENTS_PER_PARTITION", event_count)


def set_chunk_size(monkeypatch, event_count):
    monkeypatch.setattr(PartitionedTimelines.map_chunks, "__defaults__", (event_count,))


def get_label_by_user(workspace, label_name):
    table = workspace.labels()
    return dict(zip(table["user"].to_pylist(), table[label_name].to_pylist(), strict=True))


def get_label_frame(workspace):
    return workspace.labels().to_pandas().set_index("user")


def get_known_labels(profile):
    return {name for name, value in profile["labels"].items() if value is not None}


def get_explained_labels(profile):
    """Return the names of the labels whose evidence is present and contains no NaN or infinity."""
    return {name for name, text in profile["evidence"].items() if text and not re.search(r"\b(nan|inf)\b", text)}


def make_synthetic_log(event_count, timezone="UTC", seed=0):
    """Return the synthetic shop with columns named by role. Its times are read as UTC, so they exist in any zone."""
    log = limner.datasets.synthetic_shop(event_count, seed).drop_columns(["device_id", "title"]).to_pandas()
    return log.rename(columns=SHOP_ROLES).assign(time=log.time.dt.tz_localize("UTC").dt.tz_convert(timezone))


def get_next_midnight(times):
    return times.max().normalize() + pd.DateOffset(days=1)


def find_differences(actual_table, expected_frame, label_names):
    """Return, for each label that differs, the number of users and up to two (user, actual, expected) examples."""
    assert actual_table["user"].to_pylist() == expected_frame.index.tolist()
    differences = {}
    for name in label_names:
        actual_column = actual_table[name]
        expected_column = expected_frame.get(name, pd.Series(index=expected_frame.index, dtype=object))
        if pa.types.is_integer(actual_column.type) or pa.types.is_floating(actual_column.type):
            actual = np.asarray(actual_column, float)
            expected = expected_column.to_numpy(float, na_value=np.nan)
            relative_tolerance = 1e-6 if name == "price_level" else 0
            rows = np.flatnonzero(~np.isclose(actual, expected, rtol=relative_tolerance, atol=2e-6, equal_nan=True))
        else:
            actual = actual_column.to_pylist()
            values = [None if value is pd.NaT or isinstance(value, float) else value for value in expected_column]
            expected = pa.array(values).cast(actual_column.type).to_pylist()
            rows = [row for row in range(len(actual)) if actual[row] != expected[row]]
        if len(rows):
            examples = [(expected_frame.index[row], actual[row], expected[row]) for row in rows[:2]]
            differences[name] = len(rows), examples
    return differences


def assert_matches_reference(workspace, log, as_of=None, extra_user_ids=(), horizon_days=None, text_labels=()):
    """Assert that the workspace has the reference's label values, and that the same labels are unavailable.

    The reference reads no item text, so `text_labels`, which derive from it, only have to be available.
    """
    assert not set(text_labels) & set(workspace.manifest.unavailable_labels)
    facts = reference_labels.compute_facts(log, as_of, extra_user_ids, horizon_days)
    expected = facts.join(reference_labels.compute_preferences(log, as_of, extra_user_ids))
    label_names = [name for name in EVENT_LABELS + PREFERENCE_LABELS if name not in text_labels]
    assert workspace.manifest.as_of == as_of
    differences = find_differences(workspace.labels(), expected, label_names)
    assert not differences, "\n".join(f"{name}: {difference}" for name, difference in differences.items())
    assert set(label_names) & set(workspace.manifest.unavailable_labels) == set(label_names) - set(expected)
