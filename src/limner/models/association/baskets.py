"""The input of association rule mining."""

from dataclasses import dataclass

import pyarrow as pa

from limner.kernels.csr import CsrMatrix


@dataclass(frozen=True)
class Baskets:
    """Sets of items, such as orders.

    Attributes:
        item_ids: The item ids, in ascending order.
        basket_items: A binary matrix of baskets by items. The columns of a row may be in any order.
    """

    item_ids: pa.Array
    basket_items: CsrMatrix
