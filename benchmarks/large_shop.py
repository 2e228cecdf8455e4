"""Writes a large synthetic shop: one user per 50 events, one item per 200, and three bots with 1% of events each."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from limner.io.datasets.synthetic import EVENTS_PER_CHUNK, generate_shop_chunks

BOT_COUNT = 3
EVENTS_PER_ITEM = 200
EVENTS_PER_REGISTERED_USER = 41  # About one in six registered users has no events, which leaves 50 per active user.
LAST_DAY_START = np.datetime64("2025-12-31", "s")
LAST_DAY_SIZE_FACTOR = 1.004  # The last day is generated in addition to the requested events.


def write_large_shop(output_directory, event_count):
    """Write the log as Parquet parts to `log/`, and its last day separately to `day.parquet`."""
    log_directory = output_directory / "log"
    log_directory.mkdir(parents=True)
    generator = np.random.default_rng(0)
    chunks = generate_shop_chunks(
        round(event_count * LAST_DAY_SIZE_FACTOR),
        item_count=event_count // EVENTS_PER_ITEM,
        events_per_user=EVENTS_PER_REGISTERED_USER,
    )
    last_day_tables = []
    for chunk_index, chunk in enumerate(chunks):
        events = assign_views_to_bots(chunk, generator)
        is_last_day = pc.greater_equal(events["time"], pa.scalar(LAST_DAY_START))
        pq.write_table(events.filter(pc.invert(is_last_day)), log_directory / f"part-{chunk_index:05}.parquet")
        last_day_tables.append(events.filter(is_last_day))
    pq.write_table(pa.concat_tables(last_day_tables), output_directory / "day.parquet")


def assign_views_to_bots(events, generator):
    """Replace the user and device ids of random view events, so that each bot has 1% of `events`."""
    view_rows = np.flatnonzero(np.asarray(pc.equal(events["action"], "view")))
    bot_event_count = min(len(events), EVENTS_PER_CHUNK) * BOT_COUNT // 100
    bot_rows = generator.choice(view_rows, bot_event_count, replace=False)
    bot_indices = np.full(len(events), -1)
    bot_indices[bot_rows] = np.arange(len(bot_rows)) % BOT_COUNT
    for column, id_prefix in (("user_id", "bot-u"), ("device_id", "bot-d")):
        bot_ids = pa.array([f"{id_prefix}{index}" for index in range(BOT_COUNT)])
        replacements = bot_ids.take(pa.array(bot_indices, mask=bot_indices < 0))
        events = events.set_column(events.column_names.index(column), column, pc.coalesce(replacements, events[column]))
    return events


if __name__ == "__main__":
    write_large_shop(Path(sys.argv[1]), int(sys.argv[2]))
