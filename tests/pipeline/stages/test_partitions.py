"""The result of a build does not depend on how the log is split, or on where its tasks run."""

import pickle
from dataclasses import fields, is_dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import limner
from limner.common import engines
from limner.io.datasets.synthetic import generate_shop_users, synthetic_shop
from limner.pipeline.build import build_snapshot


class SerializingEngine(engines.Engine):
    """Simulates remote workers: each task runs on a pickled copy of its function and its input."""

    worker_count = 3

    def map_tasks(self, function, tasks, title="", single_threaded=False):
        cloudpickle = pytest.importorskip("pyspark.cloudpickle")
        results = []
        with engines.use_engine(engines.Engine()):
            for task in tasks:
                function_copy = pickle.loads(cloudpickle.dumps(function))
                results.append(function_copy(pickle.loads(pickle.dumps(task))))
        return iter(results)


def generate_events():
    """Return a synthetic log with a device that several users share, and a demographic column."""
    events = synthetic_shop(3000)
    devices = pc.replace_substring_regex(events["device_id"], r"^d\d*7$", "kiosk")
    genders = pc.if_else(pc.ends_with(events["user_id"], "1"), "F", "M")
    return events.set_column(1, "device_id", devices).append_column("gender", genders)


def build_workspace(path, exports):
    """Build from `exports`, with an exclusion rule, and with users and items that have no events."""
    workspace = limner.Workspace(path)
    workspace.ingest(generate_shop_users(4000).drop_columns("gender"), "users", timezone="UTC")
    workspace.ingest(pa.table({"item": ["p1", "new"], "category": ["Extra", "Books"]}), "items")
    for export in exports:
        workspace.ingest(export, exclude_items="category=Pets")
    workspace.build(model="item-cf", horizon=3000)
    return workspace


def flatten_fields(value, path):
    """Return the leaves of nested dataclasses as Python values, keyed by their dotted path."""
    if not is_dataclass(value):
        return {path: np.asarray(value).tolist()}
    leaves = {}
    for field in fields(value):
        leaves |= flatten_fields(getattr(value, field.name), f"{path}.{field.name}")
    return leaves


def collect_results(workspace):
    interactions = workspace.model().fit_result.interactions
    weighted_histories = interactions.histories.apply_weights(weighted=True, half_life_days=30)
    # The raw event matrices are compared through the weights that are computed from them.
    event_matrix_paths = ("interactions.histories.item_events", "interactions.histories.tag_events")
    training_arrays = {
        path: values
        for path, values in flatten_fields(interactions, "interactions").items()
        if not path.startswith(event_matrix_paths)
    }
    return {
        "labels": workspace.labels().to_pydict(),
        "items": workspace.items().to_pydict(),
        "recommendations": workspace.recommend().to_pydict(),
        "event_count": workspace.manifest.event_count,
        **flatten_fields(weighted_histories.positive_items, "weighted_positive_items"),
        **training_arrays,
    }


@pytest.fixture(scope="module")
def single_partition_results(tmp_path_factory):
    return collect_results(build_workspace(tmp_path_factory.mktemp("single") / "shop", [generate_events()]))


@pytest.mark.parametrize("engine_class", [engines.Engine, SerializingEngine])
def test_overlapping_exports_in_many_partitions_match_single_partition(
    single_partition_results, engine_class, tmp_path, monkeypatch
):
    monkeypatch.setattr("limner.pipeline.stages.partitions.MAX_EVENTS_PER_PARTITION", 700)
    monkeypatch.setattr("limner.common.engines.spill_buffer._MAX_IN_MEMORY_BYTES", 1000)
    events = generate_events()
    workspace = build_workspace("shop", [events[:1200], events[1000:2500], events[2500:]])
    with engines.use_engine(engine_class(tmp_path / "shop" / "scratch")):
        build_snapshot(workspace._directory, workspace._directory.config, explicit_as_of=None)
    assert len(list(workspace.path.glob("snapshots/*/timelines-4.arrow"))) == 2  # Both builds had many partitions.

    results = collect_results(workspace)
    assert [name for name, expected in single_partition_results.items() if results[name] != expected] == []
