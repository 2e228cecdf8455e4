"""Generates one year of events of a synthetic shop, reproducibly from a seed.

Each user has preferred product types, a visit rate, a payment method, a discount affinity and one or two devices.
Users join during the year, and some churn. A session consists of views, some of which lead to a favorite, a cart or a
purchase. Orders contain complementary items, a few lines are returned, and some sessions are anonymous.

The output depends on the order of the random draws, so reordering them changes every generated log.
"""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.filesystem import replace_atomically
from limner.common.i18n import Message
from limner.common.progress import track_progress
from limner.errors import InvalidParameterError
from limner.io.datasets.synthetic_catalog import PRODUCT_TYPES, SyntheticCatalog, format_ids
from limner.io.datasets.synthetic_events import generate_event_chunk

DEFAULT_EVENT_COUNT = 200_000
EVENTS_PER_CHUNK = 1_000_000
EVENTS_PER_USER = 50

_MIN_ITEM_COUNT = 2 * len(PRODUCT_TYPES)
_CATALOG_GROWTH_EXPONENT = 0.7

# Parts of the seeds, which give events and user attributes independent random streams.
_EVENT_STREAM = 1
_USER_STREAM = 2

_GENDER_PROBABILITIES = {"F": 0.56, "M": 0.44}
_REGION_PROBABILITIES = {"East": 0.4, "South": 0.3, "North": 0.2, "West": 0.1}
_MIN_AGE = 18
_AGE_GAMMA_SHAPE = 3
_AGE_GAMMA_SCALE_YEARS = 6
_DISCLOSURE_PROBABILITY = 0.85


def synthetic_shop(events: int = DEFAULT_EVENT_COUNT, seed: int = 0) -> pa.Table:
    """Generate the event log of a synthetic shop.

    Args:
        events: The exact number of rows.
        seed: A non-negative seed. Equal arguments give equal tables.
    """
    return pa.concat_tables(generate_shop_chunks(events, seed))


def generate_shop_chunks(
    event_count: int, seed: int = 0, item_count: int | None = None, events_per_user: int = EVENTS_PER_USER
) -> Iterator[pa.Table]:
    """Generate the log in chunks of `EVENTS_PER_CHUNK` rows with disjoint users, so that any size fits in memory.

    Args:
        event_count: The total number of rows.
        seed: A non-negative seed.
        item_count: The size of the catalog. By default, it grows sublinearly with `event_count`.
        events_per_user: The mean number of events per user.
    """
    if event_count < 1 or seed < 0:
        raise InvalidParameterError(
            Message("The synthetic shop requires at least 1 event and a non-negative seed."),
            parameter="events" if event_count < 1 else "seed",
            value=event_count if event_count < 1 else seed,
        )
    item_count = max(_MIN_ITEM_COUNT, item_count or int(event_count**_CATALOG_GROWTH_EXPONENT / 2))
    catalog = SyntheticCatalog.generate(item_count, np.random.default_rng(seed))
    offsets = range(0, event_count, EVENTS_PER_CHUNK)
    for offset in track_progress(offsets, Message("Generating the synthetic shop"), len(offsets)):
        rng = np.random.default_rng([seed, offset, _EVENT_STREAM])
        yield generate_event_chunk(catalog, offset, min(EVENTS_PER_CHUNK, event_count - offset), events_per_user, rng)


def generate_shop_users(event_count: int, seed: int = 0) -> pa.Table:
    """Generate the gender, age and region of the shop's users. Some are null, and all are independent of behavior."""
    rng = np.random.default_rng([seed, _USER_STREAM])
    user_count = max(1, event_count // EVENTS_PER_USER)
    attributes = {
        "gender": rng.choice(list(_GENDER_PROBABILITIES), user_count, p=list(_GENDER_PROBABILITIES.values())),
        "age": (_MIN_AGE + rng.gamma(_AGE_GAMMA_SHAPE, _AGE_GAMMA_SCALE_YEARS, size=user_count)).astype(int),
        "region": rng.choice(list(_REGION_PROBABILITIES), user_count, p=list(_REGION_PROBABILITIES.values())),
    }
    columns = {"user_id": format_ids("u", np.arange(user_count))}
    for name, values in attributes.items():
        columns[name] = pc.if_else(rng.random(user_count) < _DISCLOSURE_PROBABILITY, pa.array(values), None)
    return pa.table(columns)


def write_synthetic_shop(path: str | PathLike[str], events: int = DEFAULT_EVENT_COUNT, seed: int = 0) -> Path:
    """Write `synthetic_shop(events, seed)` to a .csv or .parquet file, one chunk at a time, and return its path."""
    import pyarrow.parquet as pq  # The writers are slow to import.
    from pyarrow import csv

    path = Path(path).expanduser()
    if path.suffix not in (".csv", ".parquet"):
        raise InvalidParameterError(
            Message("{path} does not have the extension of a supported format.", path=str(path)),
            hint=Message("Use .csv or .parquet."),
            parameter="path",
            value=str(path),
        )
    schema = synthetic_shop(events=1).schema
    # The file is opened here because a CSVWriter does not close a file that it opened.
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix == ".csv":
            unquoted = csv.WriteOptions(quoting_style="none", quoting_header="none")
            writer = csv.CSVWriter(file, schema, write_options=unquoted)
        else:
            writer = pq.ParquetWriter(file, schema)
        with writer:
            for chunk in generate_shop_chunks(events, seed):
                writer.write_table(chunk)
    return path
