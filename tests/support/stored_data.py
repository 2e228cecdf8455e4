"""Reads everything that a workspace stores, so that tests can search it for personal data."""

from pathlib import Path

import pyarrow.parquet as pq


def read_stored_bytes(workspace_path="shop"):
    """Return the lowercase contents of all workspace files, with Parquet files also in decoded form."""
    contents = []
    for path in Path(workspace_path).rglob("*"):
        if path.is_file():
            contents.append(path.read_bytes())
        if path.suffix == ".parquet":
            contents.append(repr(pq.ParquetFile(path).read().to_pylist()).encode())
    return b"".join(contents).lower()
