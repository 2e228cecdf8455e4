"""A damaged snapshot never gives a wrong answer, and never blocks a build, an import or an erasure."""

import random
import shutil
import zipfile
from pathlib import Path

import pytest

import limner
from limner.common import memory
from limner.errors import NotBuiltError
from limner.server.build_scheduler import BuildScheduler
from limner.server.scheduled_build import run_scheduled_build
from limner.storage import checksums
from limner.storage.directory import WorkspaceDirectory

USER_COUNT = 12
EVENTS_CSV = "user,item,date,amount\n" + "".join(
    f"u{user},i{(user + day) % 7},2024-01-{day + 1:02},{user + 1}\n" for user in range(USER_COUNT) for day in range(3)
)
QUERIES = {
    "profile": lambda workspace: workspace.profile("u3", reveal=True),
    "labels": lambda workspace: workspace.labels().to_pylist(),
    "identity": lambda workspace: workspace.identity("u3"),
    "audience": lambda workspace: len(workspace.audience("spend > 10")),
    "items": lambda workspace: workspace.items().to_pylist(),
    "topics": lambda workspace: workspace.hot(topics=True).to_pylist(),
    "rules": lambda workspace: workspace.rules().to_pylist(),
    "cards": lambda workspace: workspace.cards(),
    "recommend": lambda workspace: workspace.recommend(["u3"]).to_pylist(),
    "scene": lambda workspace: workspace.live().recommend("u3", scene="cart", items=["i1"])["items"],
    "timeline": lambda workspace: workspace.live().get_timeline("u3").to_pylist(),
}


def truncate_file(path, generator):
    path.write_bytes(path.read_bytes()[: generator.randrange(path.stat().st_size)])


def flip_bit(path, generator):
    content = bytearray(path.read_bytes())
    content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
    path.write_bytes(content)


def delete_file(path, _generator):
    path.unlink()


DAMAGE_FUNCTIONS = (truncate_file, flip_bit, delete_file)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("damage")
    (directory / "log.csv").write_text(EVENTS_CSV)
    workspace = limner.Workspace(directory / "shop")
    workspace.ingest(directory / "log.csv", timezone="UTC")
    workspace.build(model="popular")
    workspace.live()
    return workspace


def copy_workspace(template):
    shutil.rmtree("shop", ignore_errors=True)
    return limner.Workspace(shutil.copytree(template.path, "shop"))


def list_snapshot_files(workspace):
    return sorted(path for path in (workspace.path / "snapshots").rglob("*") if path.is_file())


def test_each_damaged_file_gives_the_right_answer_or_an_error(template):
    generator = random.Random(0)
    expected_results = {name: repr(query(template)) for name, query in QUERIES.items()}
    for path in list_snapshot_files(copy_workspace(template)):
        for damage_file in DAMAGE_FUNCTIONS:
            content = path.read_bytes()
            damage_file(path, generator)
            workspace = limner.Workspace("shop")
            for name, query in QUERIES.items():
                try:
                    result = repr(query(workspace))
                except NotBuiltError as error:
                    result = expected_results[name] if "Workspace.build()" in str(error) else str(error)
                assert result == expected_results[name], (path.name, damage_file.__name__, name)
            if not path.name.startswith("shelf"):  # Serving has already replaced a damaged candidate index.
                path.write_bytes(content)


def test_build_and_forget_succeed_after_damage_to_each_file(template):
    generator = random.Random(1)
    expected_spend = {f"u{user}": 3 * (user + 1) for user in range(USER_COUNT) if user != 5}
    for path in list_snapshot_files(copy_workspace(template)):
        workspace = copy_workspace(template)
        damage_file = generator.choice(DAMAGE_FUNCTIONS)
        damage_file(path, generator)
        damaged_copy = limner.Workspace(shutil.copytree("shop", Path("copies", path.name)))
        assert damaged_copy.build().user_count == USER_COUNT
        assert workspace.forget("u5") == ["user"]
        assert not workspace.is_erasing
        if not workspace.is_built:  # The pointer was deleted.
            workspace.build()
        labels = workspace.labels().to_pydict()
        assert dict(zip(labels["user"], labels["spend"], strict=True)) == expected_spend, path.name


def test_import_and_backup_succeed_with_damaged_snapshot(template, run_cli, write_file):
    workspace = copy_workspace(template)
    for path in list_snapshot_files(workspace):
        truncate_file(path, random.Random(2))
    assert run_cli("profile", "u3", "-w", "shop").exit_code == 2
    assert run_cli("ingest", write_file(EVENTS_CSV.replace("2024", "2023")), "-w", "shop").exit_code == 0
    assert run_cli("backup", "shop.zip", "-w", "shop").exit_code == 0
    with zipfile.ZipFile("shop.zip") as archive:
        assert not [name for name in archive.namelist() if name.startswith("snapshots")]
    assert run_cli("forget", "u5", "-w", "shop").exit_code == 0
    assert workspace.profile("u3")["labels"]["spend"] == 2 * 3 * 4


def test_service_accepts_events_while_snapshot_is_damaged(template):
    workspace = copy_workspace(template)
    running_service = workspace.live()
    expected_items = QUERIES["scene"](workspace)
    next(workspace.path.glob("snapshots/*/items.arrow")).write_bytes(b"")
    workspace.save_audience("all", "everyone")  # Makes the running service reload.
    assert running_service.recommend("u3", scene="cart", items=["i1"])["items"] == expected_items

    new_service = limner.Workspace("shop").live()
    assert new_service.record([{"user": "new", "item": "i1", "time": "2024-01-02T10:00:00"}])["accepted"] == 1
    with pytest.raises(NotBuiltError, match=r"items\.arrow is damaged"):
        new_service.recommend("u3")
    workspace.build()
    assert new_service.recommend("new")["items"]


def test_service_stops_reading_a_damaged_mapped_file(template, monkeypatch):
    monkeypatch.setattr(memory, "MIN_MAPPED_FILE_BYTES", 0)
    workspace = copy_workspace(template)
    service = workspace.live()
    scheduler = BuildScheduler(workspace.path, interval_seconds=0)
    assert not scheduler.is_build_due(elapsed_seconds=0)
    next(workspace.path.glob("snapshots/*/ids.arrow")).write_bytes(b"")
    assert scheduler.is_build_due(elapsed_seconds=0)
    with pytest.raises(NotBuiltError, match=r"ids\.arrow is damaged"):
        service.profile("u3")
    assert run_scheduled_build(WorkspaceDirectory(workspace.path)) is None
    assert service.profile("u3")["labels"]["spend"] == 3 * 4


def test_large_file_is_read_only_if_its_version_changed(template, monkeypatch):
    workspace = copy_workspace(template)
    workspace.build()
    monkeypatch.setattr(checksums, "_MIN_TRUSTED_FILE_BYTES", 0)
    snapshot = WorkspaceDirectory(workspace.path).snapshots.get_current()
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "_compute_crc", lambda path: pytest.fail(f"{path} was read."))
        assert snapshot.is_intact(force_read=False)
    flip_bit(snapshot.directory / "people.arrow", random.Random(3))
    assert not snapshot.is_intact(force_read=False)
