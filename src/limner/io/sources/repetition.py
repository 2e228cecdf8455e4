"""Repeats the fields of an order on each of its lines, within a memory limit."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.errors import LimitExceededError

MAX_REPEATED_BYTES = 2**30

_BYTES_PER_CELL = 4

Key = TypeVar("Key")


def repeat_rows(
    source_name: str, columns: Mapping[Key, pa.Array], row_counts: NDArray[np.int64]
) -> dict[Key, pa.Array]:
    """Return `columns` with row i repeated `row_counts[i]` times.

    Raises:
        LimitExceededError: If the repetitions would take more than `MAX_REPEATED_BYTES`.
    """
    row_bytes = np.full(len(row_counts), _BYTES_PER_CELL * len(columns))
    for column in columns.values():
        if column.type == pa.string():
            row_bytes += np.asarray(pc.binary_length(column).fill_null(0))
    if row_bytes @ (row_counts - 1) > MAX_REPEATED_BYTES:
        raise LimitExceededError(
            Message(
                "{source} has an order with {count:,} lines. Repeating the order fields on each line exceeds 1 GB.",
                source=source_name,
                count=int(row_counts.max()),
            ),
            hint=Message("Export it without its long text fields."),
        )
    row_indices = pa.array(np.repeat(np.arange(len(row_counts)), row_counts))
    return {key: column.take(row_indices) for key, column in columns.items()}
