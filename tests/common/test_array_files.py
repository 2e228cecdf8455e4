"""Tests for memory-mapped Arrow array files and table files."""

import numpy as np
import pyarrow as pa
import pytest

from limner.common.array_files import read_array_file, read_table_file, write_array_file, write_table_file


def test_array_file_round_trips_arrays_of_different_lengths(tmp_path):
    arrays = {"ids": pa.array(["a", "b"]), "scores": np.arange(3, dtype=np.float32), "empty": np.empty(0, np.uint32)}
    write_array_file(tmp_path / "model.arrow", arrays, {"format": "1"})
    array_file = read_array_file(tmp_path / "model.arrow")
    assert array_file.arrays == {name: pa.array(array) for name, array in arrays.items()}
    assert array_file.metadata == {b"format": b"1"}


def test_table_file_has_contiguous_columns(tmp_path):
    table = pa.table({"count": pa.chunked_array([[1], [2, 3]])})
    write_table_file(tmp_path / "table.arrow", table)
    loaded_table = read_table_file(tmp_path / "table.arrow")
    assert loaded_table.equals(table)
    assert loaded_table["count"].num_chunks == 1


def test_read_array_file_rejects_table_file(tmp_path):
    write_table_file(tmp_path / "table.arrow", pa.table({"count": [1]}))
    with pytest.raises(ValueError, match="not an array file"):
        read_array_file(tmp_path / "table.arrow")
