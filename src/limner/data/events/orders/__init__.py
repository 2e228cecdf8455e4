"""Reduces all rows of an order, from any number of exports, to the order's current lines and returns.

The terms:

- A *header* is a row that stands for a whole order, and so has no item.
- A *version* is what one export, or one entry of a status history, says about a header or about one item of an order.
- A *stage* is a position in the life of an order: unpaid < paid < partly refunded < canceled or refunded.

The version with the highest stage wins, so the result does not depend on the order of the imports. The recency of the
exports only breaks ties.

Each step is a module of SQL common table expressions: `identification`, `versions`, `lines` and `returns`.
`resolution` chains them. Flags such as `has_items` describe the export of a row; see `join_export_attributes`.
"""
