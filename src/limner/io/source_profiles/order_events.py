"""Gives the purchases and refunds of a platform's log the event ids by which deduplication resolves their order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from limner.io.columns import (
    BoolArray,
    cast_to_text,
    combine_chunks,
    map_distinct_values,
    normalize_text,
    to_bool_array,
)
from limner.io.schema.action_names import build_action_mapping, normalize_action_value
from limner.io.schema.order_keys import compute_positions, encode_keys
from limner.io.schema.roles import RoleMapping
from limner.io.sources.source import RowBatch, RowSource

_KEY_SEPARATOR = "\x1f"  # The ASCII unit separator.


def assign_order_event_ids(
    source: RowSource, roles: RoleMapping, actions: Mapping[str, str], repeats_purchases: bool
) -> RowSource:
    """Return `source` with event ids for the events of orders.

    A refund without an event id gets one, which marks it as a notice about its order rather than a line of a ledger.

    Args:
        source: The log.
        roles: Its roles, which include the action, the order and the event id. The last may name a new column.
        actions: The declared action of each event name.
        repeats_purchases: Whether reloaded pages and parallel trackers may repeat a purchase. Its event id is then the
            order id. An order that is logged under two names may have different lines under each, so the name with the
            most items stays its purchase, and the rows of the other become "other" events.
    """
    columns = {role: names[0] for role, names in roles.items() if names}
    if len(roles.get("time", [])) > 1:
        columns["clock"] = roles["time"][1]
    assigner = _EventIdAssigner(
        columns=columns,
        action_mapping=build_action_mapping(actions),
        has_nested_lines=source.has_nested_lines,
        repeats_purchases=repeats_purchases,
        redundant_keys=pa.array([], pa.string()),
    )
    if repeats_purchases and len(assigner.list_purchases(source.first_table)["action"].unique()) > 1:
        purchases = pa.concat_tables(assigner.list_purchases(batch.table) for batch in source.iter_batches())
        assigner = replace(assigner, redundant_keys=_find_redundant_keys(purchases))
    return source.map_batches(assigner.assign_ids)


def _find_redundant_keys(purchases: pa.Table) -> pa.Array:
    """Return the keys of all event names of each order, except the one with the most distinct items."""
    groups = purchases.group_by(["order", "action", "key"]).aggregate([("item", "count_distinct")])
    groups = groups.sort_by([("order", "ascending"), ("item_count_distinct", "descending"), ("action", "ascending")])
    order_ids = combine_chunks(groups["order"])
    return combine_chunks(groups["key"])[1:].filter(pc.equal(order_ids[1:], order_ids[:-1]))


@dataclass(frozen=True)
class _EventIdAssigner:
    columns: dict[str, str]
    action_mapping: dict[str, str]
    has_nested_lines: bool
    repeats_purchases: bool
    redundant_keys: pa.Array

    def list_purchases(self, table: pa.Table) -> pa.Table:
        purchases = {role: self._get_text(table, role) for role in ("order", "action", "item")}
        purchases["key"] = self._join_roles(table, "order", "action")
        return pa.table(purchases).filter(self._find_order_events(table, "purchase"))

    def assign_ids(self, batch: RowBatch) -> RowBatch:
        table = batch.table
        columns = dict(zip(table.column_names, table.columns, strict=True))
        event_ids = self._get_text(table, "event_id")
        if (is_refund := self._find_order_events(table, "return")).any():
            keys = self._join_roles(table, "order", "time", "clock", "item", "action")
            positions = cast_to_text(pa.array(compute_positions(encode_keys(keys))))
            refund_ids = pc.binary_join_element_wise(keys, positions, _KEY_SEPARATOR)
            event_ids = pc.coalesce(event_ids, pc.if_else(is_refund, refund_ids, None))
        if self.repeats_purchases:
            is_redundant = to_bool_array(pc.is_in(self._join_roles(table, "order", "action"), self.redundant_keys))
            is_whole_order = self._find_order_events(table, "purchase") & ~is_redundant
            if not self.has_nested_lines and "item" in self.columns:  # Without a total, the event may be one line.
                is_whole_order &= to_bool_array(self._get_text(table, "order_total").is_valid())
            purchase_ids = pc.binary_join_element_wise("order", self._get_text(table, "order"), ":")
            event_ids = pc.if_else(is_whole_order, purchase_ids, event_ids)
            columns[self.columns["action"]] = pc.if_else(is_redundant, "other", self._get_text(table, "action"))
        columns[self.columns["event_id"]] = event_ids
        return replace(batch, table=pa.table(columns))

    def _get_text(self, table: pa.Table, role: str) -> pa.Array:
        if self.columns.get(role) not in table.column_names:
            return pa.nulls(len(table), pa.string())
        return normalize_text(combine_chunks(table[self.columns[role]]))

    def _join_roles(self, table: pa.Table, *roles: str) -> pa.Array:
        parts = (self._get_text(table, role).fill_null("") for role in roles)
        return pc.binary_join_element_wise(*parts, _KEY_SEPARATOR)

    def _find_order_events(self, table: pa.Table, action: str) -> BoolArray:
        def match_names(names: pa.Array) -> pa.Array:
            keys = (normalize_action_value(name or "") for name in names.to_pylist())
            return pa.array([self.action_mapping.get(key) == action for key in keys], pa.bool_())

        has_action = map_distinct_values(self._get_text(table, "action"), match_names).values
        return to_bool_array(pc.and_(has_action, self._get_text(table, "order").is_valid()))
