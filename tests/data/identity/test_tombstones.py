"""Tests for matching markers against tombstones."""

import pickle

import pyarrow as pa
import pytest

from limner.data.events.record import TIMESTAMP_TYPE
from limner.data.identity.masking import compute_fingerprints
from limner.data.identity.resolution import resolve_identities
from limner.data.identity.tombstones import Tombstones, build_context_markers, build_visit_marker, build_visit_markers

SECRET = b"test secret"


def create_tombstones(markers):
    return Tombstones(SECRET, compute_fingerprints(SECRET, markers), calling_code=None)


def test_scalar_visit_marker_matches_vectorized_tombstone():
    tombstones = create_tombstones(build_visit_markers(pa.array(["device:7"]), pa.array([123], TIMESTAMP_TYPE)))
    assert tombstones.contains_marker(build_visit_marker("device:7", 123))
    assert not tombstones.contains_marker(build_visit_marker("device:7", 124))


def test_tombstones_can_be_sent_to_tasks_after_scalar_lookup():
    tombstones = create_tombstones(pa.array(["user:a"]))
    assert tombstones.contains_marker("user:a")
    assert pickle.loads(pickle.dumps(tombstones)).contains_marker("user:a")


@pytest.mark.parametrize(
    ("stored_key", "raw_number"), [("phone:+8614155550132", "1-415-555-0132"), ("phone:07911123456", "07911 123456")]
)
def test_phone_tombstone_matches_after_normalization_changed(stored_key, raw_number):
    tombstones = Tombstones(SECRET, compute_fingerprints(SECRET, pa.array([stored_key])), calling_code=44)
    table = pa.table({"phone": [raw_number, "13912345670"], "context.note": [None, raw_number]})
    scrubbed_table, should_delete = tombstones.scrub_table(table)
    assert should_delete.tolist() == [True, False]
    assert scrubbed_table["context.note"].null_count == 2


@pytest.mark.parametrize("guest_id", ["0", "9999"])
def test_erasing_guest_deletes_only_their_rows_in_any_phone_format(guest_id):
    log = pa.table({"user": [guest_id] * 4, "phone": [f"07911 12345{index}" for index in range(4)]})
    keys = pa.array(["phone:+447911123450"])
    markers = pa.concat_arrays([keys, build_context_markers(keys, resolve_identities([log]).ids)])
    tombstones = Tombstones(SECRET, compute_fingerprints(SECRET, markers), calling_code=None)
    assert tombstones.scrub_table(log)[1].tolist() == [True, False, False, False]
