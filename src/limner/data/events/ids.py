"""Normalization and lookup of ids."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import pyarrow as pa

from limner.common.i18n import Message, join_list
from limner.errors import InvalidParameterError

_ID_COLUMN_NAMES = ("user", "item")


def normalize_id(value: object) -> str | None:
    """Convert an id of any type to its text form. None and NaN give None.

    The float 17850.0 becomes "17850", because pandas converts an integer column with missing values to floats.
    """
    if value is None:
        return None
    if isinstance(value, Real) and not isinstance(value, Integral):
        is_nan = value != value
        return None if is_nan else str(value).removesuffix(".0")
    return str(value).strip().encode(errors="replace").decode()  # replaces lone surrogates, which Arrow rejects


def normalize_ids(raw_ids: Any) -> list[str | None]:
    """Normalize one id, an iterable of ids, or the id column of an Arrow table or a data frame.

    Raises:
        InvalidParameterError: If a table has several columns, and not exactly one of them is `user` or `item`.
    """
    if column_names := list_column_names(raw_ids):
        id_names = (
            column_names if len(column_names) == 1 else [name for name in column_names if name in _ID_COLUMN_NAMES]
        )
        if len(id_names) != 1:
            raise InvalidParameterError(
                Message("The table of ids has several columns: {names}.", names=join_list(map(str, column_names))),
                hint=Message("Pass only the column with the ids."),
            )
        raw_ids = raw_ids[id_names[0]]
    if isinstance(raw_ids, pa.Array | pa.ChunkedArray):
        raw_ids = raw_ids.to_pylist()
    elif getattr(raw_ids, "shape", ())[1:] == (1,):  # A NumPy column vector, such as `frame.values`.
        raw_ids = raw_ids[:, 0]
    elif isinstance(raw_ids, str) or not isinstance(raw_ids, Iterable):
        raw_ids = [raw_ids]
    return [normalize_id(raw_id) for raw_id in raw_ids]


def list_column_names(table: object) -> list[Any]:
    """Return the column names of an Arrow table, a data frame or a dictionary of lists, or else an empty list."""
    if isinstance(table, Mapping) and all(isinstance(column, list) for column in table.values()):
        return list(table)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return list(table.column_names)
    return list(getattr(table, "columns", ()))


def find_sorted_index(sorted_ids: pa.Array | pa.ChunkedArray, value: str | int | None) -> int:
    """Return the index of `value` in the ascending array `sorted_ids`, or -1.

    Binary search reads only a few pages of a memory-mapped column.
    """
    if value is None:
        return -1
    index = bisect_left(sorted_ids, value, key=lambda scalar: scalar.as_py())
    return index if index < len(sorted_ids) and sorted_ids[index].as_py() == value else -1
