"""Kills imports, builds and erasures at random times, and checks that no row is lost or duplicated.

A worker process repeatedly imports an overlapping export, builds, and erases a user. It counts each acknowledged step
in shared memory. After every kill, the workspace must contain all of those steps, and at most one more.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import pyarrow as pa

import limner

ORDERS_PER_EXPORT = 300
EXPORT_STRIDE = 200  # The difference between the first order numbers of consecutive exports.
KILLS_PER_WORKSPACE = 5
MAX_KILL_DELAY_SECONDS = 0.9
POLL_INTERVAL_SECONDS = 0.01
MAX_SNAPSHOT_ENTRIES = 3  # The current snapshot, the previous one and the pointer file.


def generate_export(export_index):
    """Return one export. Order n has the amount n, and one more order, with amount 0, is by a user to be erased."""
    first_order = export_index * EXPORT_STRIDE + 1
    rows = [
        {"user": f"u{order % 7}", "item": f"i{order % 50}", "order": order, "amount": order}
        for order in range(first_order, first_order + ORDERS_PER_EXPORT)
    ]
    rows.append({"user": f"erased{export_index}", "item": "i0", "order": -export_index, "amount": 0})
    return pa.Table.from_pylist(rows)


def compute_expected_spend(export_count):
    """Return the total amount of the distinct orders in the first `export_count` exports."""
    last_order = (export_count - 1) * EXPORT_STRIDE + ORDERS_PER_EXPORT if export_count else 0
    return last_order * (last_order + 1) // 2


def run_worker(workspace_path, import_counter, erasure_counter, ready_flag):
    """Import, build and erase until killed. The last three arguments are integers in shared memory."""
    workspace = limner.Workspace(workspace_path)
    limner.models.UserCF().fit(generate_export(0))  # Load the code first, so that kills hit the writes.
    ready_flag.value = 1
    while True:
        workspace.ingest(generate_export(import_counter.value))
        import_counter.value += 1
        workspace.build()
        workspace.forget(f"erased{import_counter.value - 1}")
        erasure_counter.value = import_counter.value


def check_workspace(workspace_path, import_count, erasure_count):
    """Assert that the workspace is consistent, and contains the acknowledged imports and erasures."""
    if not (workspace_path / "limner.toml").exists():
        assert import_count == 0
        return
    workspace = limner.Workspace(workspace_path)
    stored_count = len(workspace.imports())
    assert stored_count in (import_count, import_count + 1), "An acknowledged import is lost, or one is duplicated."

    if workspace.is_built:
        labels = workspace.labels()
        expected_spend = compute_expected_spend(len(workspace.manifest.import_ids))
        assert sum(labels["spend"].to_pylist()) == expected_spend, "The snapshot does not match its manifest."
        assert f"erased{erasure_count - 1}" not in labels["user"].to_pylist(), "An acknowledged erasure is lost."
    if stored_count:
        workspace.build()
        total_spend = sum(workspace.labels()["spend"].to_pylist())
        assert total_spend == compute_expected_spend(stored_count), "Rows are lost or duplicated."
        assert len(list((workspace_path / "imports").iterdir())) == stored_count, "An incomplete import remains."
        assert len(list((workspace_path / "snapshots").iterdir())) <= MAX_SNAPSHOT_ENTRIES, "Old snapshots remain."


def run_crash_test(kill_count, seed, parent_directory):
    """Start and kill a worker `kill_count` times, and return the total number of acknowledged imports."""
    generator = random.Random(seed)
    context = multiprocessing.get_context("spawn")
    total_import_count = 0
    for kill_index in range(kill_count):
        if kill_index % KILLS_PER_WORKSPACE == 0:
            workspace_path = Path(parent_directory, f"shop{kill_index}")
            import_counter = context.RawValue("i")
            erasure_counter = context.RawValue("i")
        initial_import_count = import_counter.value
        ready_flag = context.RawValue("i")
        worker = context.Process(target=run_worker, args=(workspace_path, import_counter, erasure_counter, ready_flag))
        worker.start()
        while worker.is_alive() and not ready_flag.value:
            time.sleep(POLL_INTERVAL_SECONDS)
        time.sleep(generator.uniform(0, MAX_KILL_DELAY_SECONDS))
        assert worker.is_alive()
        worker.kill()
        worker.join()
        check_workspace(workspace_path, import_counter.value, erasure_counter.value)
        total_import_count += import_counter.value - initial_import_count
    return total_import_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        import_count = run_crash_test(options.kills, options.seed, temporary_directory)
    print(f"{options.kills} kills during {import_count} acknowledged imports: no row was lost or duplicated.")


if __name__ == "__main__":
    main()
