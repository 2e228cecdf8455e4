"""Dictionary encoding of the text columns in snapshot tables, which makes them small and fast to filter."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def dictionary_encode_column(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Dictionary-encode a column of strings or lists of strings. Other types are returned as one contiguous array.

    The resulting dictionary has no unused entries, even if `column` was already encoded.
    """
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_list(array.type):
        encoded_values = dictionary_encode_column(array.values)
        return pa.ListArray.from_arrays(np.asarray(array.offsets), encoded_values, mask=array.is_null())
    if pa.types.is_dictionary(array.type):
        used_codes = array.indices.dictionary_encode()
        used_values = array.dictionary.take(used_codes.dictionary)
        return pa.DictionaryArray.from_arrays(used_codes.indices, used_values, safe=False)
    return array.dictionary_encode() if array.type == pa.string() else array


def dictionary_decode_table(table: pa.Table) -> pa.Table:
    """Return `table` with each dictionary-encoded column, also inside lists, cast to its value type."""
    return table.cast(pa.schema({field.name: _get_decoded_type(field.type) for field in table.schema}))


def convert_to_floats(column: pa.Array) -> NDArray[np.float64]:
    """Convert a numeric or date column to floats. A null becomes NaN, and a date becomes days since the Unix epoch."""
    numeric_column = column.cast(pa.int32()) if column.type == pa.date32() else column
    return np.asarray(numeric_column).astype(float)


def _get_decoded_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_list(data_type):
        return pa.list_(_get_decoded_type(data_type.value_type))
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type
