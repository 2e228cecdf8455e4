"""Reads the impression log as a table."""

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import TIMESTAMP_TYPE
from limner.serving.state import ServingState
from limner.storage.event_queue import REQUEST_IDS_PER_MICROSECOND

_STORED_COLUMN_COUNT = 8


def format_request_id(request_id: int) -> str:
    """Return a request id as the 16 hexadecimal digits that callers see."""
    return f"{request_id:016x}"


def build_impression_table(state: ServingState) -> pa.Table:
    """Return one row per served item, oldest first, with masked user ids and without erased users."""
    rows = state.profiles.directory.event_queue.read_impressions()
    columns = zip(*rows, strict=True) if rows else [()] * _STORED_COLUMN_COUNT
    request_ids, keys, scenes, item_ids, positions, propensities, explored_flags, actions = columns
    encoded_keys = pc.dictionary_encode(pa.array(keys, pa.string()))
    times_us = [request_id // REQUEST_IDS_PER_MICROSECOND for request_id in request_ids]
    table = pa.table(
        {
            "request_id": pa.array(list(map(format_request_id, request_ids)), pa.string()),
            "time": pa.array(times_us, TIMESTAMP_TYPE),
            "user": state.get_canonical_user_ids(encoded_keys.dictionary).take(encoded_keys.indices),
            "scene": pa.array(scenes, pa.string()),
            "item": pa.array(item_ids, pa.string()),
            "position": pa.array(positions, pa.int64()),
            "propensity": pa.array(propensities, pa.float64()),
            "explored": pa.array(explored_flags, pa.int8()).cast(pa.bool_()),
            "action": pa.array(actions, pa.string()),
        }
    )
    is_visible = [not (key and state.is_erased(key)) for key in keys]
    return table.filter(pa.array(is_visible, pa.bool_()))
