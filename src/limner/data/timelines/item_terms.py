"""The topic and the keywords of each item, which events refer to through their item."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.array_files import read_table_file
from limner.data.events.record import MULTI_VALUE_SEPARATOR


@dataclass(frozen=True)
class ItemTermTable:
    """The terms that were derived from the text of items.

    Attributes:
        source: A table with the columns `item`, `topic` and `keywords`, or its Arrow file. A file is read on demand,
            and only its path is sent to remote tasks.
    """

    source: pa.Table | Path

    def get_rows(self, item_ids: pa.Array) -> pa.Table:
        """Return the columns `topic` and `keywords`, with one row for each of `item_ids`."""
        table = read_table_file(self.source) if isinstance(self.source, Path) else self.source
        return table.select(["topic", "keywords"]).take(pc.index_in(item_ids, table["item"]))

    def get_values(self, role: str, item_ids: pa.Array) -> pa.Array:
        """Return the value of `role`, "topic" or "keyword", for each of `item_ids`, or null if the item has none."""
        rows = self.get_rows(item_ids)
        if role == "topic":
            return rows["topic"].combine_chunks()
        values = pc.binary_join(rows["keywords"].combine_chunks(), MULTI_VALUE_SEPARATOR)
        return pc.if_else(pc.equal(values, ""), None, values)
