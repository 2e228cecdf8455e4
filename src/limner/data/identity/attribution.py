"""Attribution of events to users. Stored events keep their raw ids, so every build repeats the attribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common import sql
from limner.data.events.record import DEVICE_ID_ROLES, IDENTITY_ROLES, PERSONAL_ID_ROLES
from limner.data.identity.graph import NO_NODE, IdStatus
from limner.data.identity.resolution import IdentityGraph

_INTERNAL_COLUMNS = "shared_cookie, shared_device, logged_in"
_IS_AMBIGUOUS = "person IS NULL AND time IS NOT NULL AND coalesce(shared_cookie, shared_device) IS NOT NULL"


def build_cooccurrence_query(events_query: str, roles: Sequence[str]) -> str:
    """Return SQL for the distinct combinations of the id columns `roles`, with their first `time` and event count."""
    id_columns = ", ".join(map(sql.quote_identifier, roles))
    return f"SELECT {id_columns}, min(time) AS time, count(*) AS events FROM ({events_query}) GROUP BY ALL"


@dataclass(frozen=True)
class EventAttribution:
    """A lookup table from each combination of raw ids in a log to its user.

    Attributes:
        table: The raw ids; the canonical user id `person`, or null; `shared_cookie` and `shared_device`, which hold the
            node of such an id if several users share it; and `logged_in`, which is True if a personal id has a user.
        roles: The raw id columns of `table`.
    """

    table: pa.Table
    roles: list[str]

    @classmethod
    def from_identity(
        cls, identity: IdentityGraph, cooccurrences: pa.Table, source_index: int = 0
    ) -> "EventAttribution":
        """Attribute each row of `cooccurrences`, which is the source of `identity` at `source_index`.

        A row belongs to the user of its first id, in the order of `IDENTITY_ROLES`, that has a user.
        """
        nodes_by_role = identity.source_nodes[source_index]
        roles = [role for role in IDENTITY_ROLES if role in nodes_by_role]
        # The appended element is the value for NO_NODE.
        has_user = np.append(np.asarray(identity.ids["person"].is_valid()), False)
        is_shared = np.append(np.asarray(identity.ids["status"]) == IdStatus.SHARED, False)

        no_nodes = np.full(len(cooccurrences), NO_NODE)
        deciding_nodes = no_nodes
        is_logged_in = np.zeros(len(cooccurrences), bool)
        for role in reversed(roles):
            nodes = nodes_by_role[role]
            deciding_nodes = np.where(has_user[nodes], nodes, deciding_nodes)
            if role in PERSONAL_ID_ROLES:
                is_logged_in |= has_user[nodes]

        columns = {role: cooccurrences[role] for role in roles}
        columns["person"] = identity.ids["person"].take(pa.array(deciding_nodes, mask=deciding_nodes < 0))
        for role in DEVICE_ID_ROLES:
            device_nodes = nodes_by_role.get(role, no_nodes)
            columns[f"shared_{role}"] = pa.array(device_nodes, pa.int32(), mask=~is_shared[device_nodes])
        columns["logged_in"] = is_logged_in
        return cls(pa.table(columns), roles)

    @cached_property
    def has_ambiguous_events(self) -> bool:
        """Whether any event is identified only by a shared device or cookie."""
        shared_nodes = pc.coalesce(self.table["shared_cookie"], self.table["shared_device"])
        return bool(pc.any(pc.and_(shared_nodes.is_valid(), self.table["person"].is_null())).as_py())

    def build_login_query(self, connection: sql.Connection, events_query: str) -> str:
        """Return SQL for the user `person` who was logged in on each `shared` device node at each `time`."""
        return f"""
            SELECT shared, time, min(person) AS person FROM (
                SELECT unnest([shared_cookie, shared_device]) AS shared, time, person, logged_in
                FROM ({self._build_join_query(connection, events_query)})
            ) WHERE logged_in AND shared IS NOT NULL GROUP BY ALL
        """

    def build_attribution_query(self, connection: sql.Connection, events_query: str, logins: str | None = None) -> str:
        """Return SQL for the rows of `events_query` with the canonical user id added as the column `person`.

        An event that has only a shared device belongs to the next user who logs in on that device, if any.

        Args:
            connection: The connection that will run the query. The lookup table is registered with it.
            events_query: SQL for events with the raw id columns and `time`.
            logins: SQL for the logins of the whole log, from `build_login_query`. Required if `events_query` is only
                a part of the log.
        """
        if self._user_ids_are_canonical:
            return f'SELECT *, "user" AS person FROM ({events_query})'
        joined_query = self._build_join_query(connection, events_query)
        if not self.has_ambiguous_events:
            return f"SELECT * EXCLUDE ({_INTERNAL_COLUMNS}) FROM ({joined_query})"
        login_query = logins or self.build_login_query(connection, events_query)
        return f"""
            SELECT * EXCLUDE ({_INTERNAL_COLUMNS}) FROM ({joined_query}) WHERE NOT ({_IS_AMBIGUOUS})
            UNION ALL
            SELECT ambiguous.* EXCLUDE ({_INTERNAL_COLUMNS}) REPLACE (login.person AS person)
            FROM (FROM ({joined_query}) WHERE {_IS_AMBIGUOUS}) ambiguous
            ASOF LEFT JOIN ({login_query}) login
                ON login.shared = coalesce(ambiguous.shared_cookie, ambiguous.shared_device)
                AND ambiguous.time <= login.time
        """

    @cached_property
    def _user_ids_are_canonical(self) -> bool:
        return self.roles == ["user"] and bool(self.table["user"].equals(self.table["person"]))

    def _build_join_query(self, connection: sql.Connection, events_query: str) -> str:
        """Register `table` with `connection`, and return SQL that joins it to the events."""
        connection.register("attribution", self.table)
        id_columns = [sql.quote_identifier(role) for role in self.roles]
        condition = " AND ".join(f"raw_event.{name} IS NOT DISTINCT FROM attribution.{name}" for name in id_columns)
        return f"""
            SELECT raw_event.*, attribution.* EXCLUDE ({", ".join(id_columns)})
            FROM ({events_query}) raw_event LEFT JOIN attribution ON {condition}
        """
