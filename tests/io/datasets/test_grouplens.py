"""Downloading GroupLens datasets, from a local mirror."""

import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

import limner
from limner import LimnerError
from limner.io.datasets import DATASETS, fetch_dataset

POLL_INTERVAL_SECONDS = 0.01

SYNTHETIC_LOGS = {
    "u.data": "1\t2\t5\t881250949\n",
    "ratings.dat": "1::2::5::978300760\n",
    "ratings.csv": "userId,movieId,rating,timestamp\n1,2,4.0,964982703\n",
    "user_taggedartists.dat": "userID\tartistID\ttagID\tday\tmonth\tyear\n1\t2\t3\t1\t4\t2009\n",
    "user_taggedbookmarks-timestamps.dat": "userID\tbookmarkID\ttagID\ttimestamp\n1\t2\t3\t1289255362000\n",
}


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    """A directory with a one-row archive of each dataset, served over HTTP as the GroupLens mirror."""
    directory = tmp_path / "mirror"
    for dataset in DATASETS.values():
        archive_path = directory / dataset.archive_path
        archive_path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(archive_path, "w") as archive:
            archive.writestr(dataset.log_path, SYNTHETIC_LOGS[Path(dataset.log_path).name])
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(POLL_INTERVAL_SECONDS,)).start()
        monkeypatch.setenv("LIMNER_GROUPLENS_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield directory
        server.shutdown()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:50])


@pytest.mark.parametrize("name", DATASETS)
def test_dataset_is_downloaded_once_and_reads_without_options(mirror_directory, run_cli, name):
    log_path = run_cli("datasets", name, "-o", "data").stdout.strip()
    assert limner.read_events(log_path).table.select(["user", "item"]).to_pylist() == [{"user": "1", "item": "2"}]
    (mirror_directory / DATASETS[name].archive_path).unlink()
    assert fetch_dataset(name, "data") == Path(log_path)


@pytest.mark.parametrize("damage_archive", [Path.unlink, truncate_file])
def test_failed_download_raises_and_leaves_no_files(mirror_directory, damage_archive):
    damage_archive(mirror_directory / DATASETS["ml-1m"].archive_path)
    with pytest.raises(LimnerError, match="could not be downloaded"):
        fetch_dataset("ml-1m", "data")
    assert list(Path("data").iterdir()) == []
