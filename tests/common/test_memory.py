"""The default memory limit respects the control groups of a container."""

from pathlib import Path

import psutil
import pytest

from limner.common import memory

LIMIT_BYTES = 2**29


@pytest.mark.parametrize(
    ("membership", "limit_files", "expected_bytes"),
    [
        ("0::/", {"memory.max": LIMIT_BYTES}, LIMIT_BYTES),
        ("0::/pod/app", {"pod/memory.max": LIMIT_BYTES, "pod/app/memory.max": "max"}, LIMIT_BYTES),
        ("5:cpu:/other\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": LIMIT_BYTES}, LIMIT_BYTES),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, psutil.virtual_memory().total),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_memory_limit_is_the_lowest_cgroup_limit(monkeypatch, write_file, membership, limit_files, expected_bytes):
    for name, value in limit_files.items():
        write_file(f"{value}\n", f"cgroup/{name}")
    monkeypatch.delenv("LIMNER_MEMORY", raising=False)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", Path("cgroup"))
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", Path(write_file(membership, "membership")))
    assert memory.get_memory_limit() == expected_bytes
