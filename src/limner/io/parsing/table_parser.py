"""Parses auxiliary tables: user and item attributes, tag names, contacts, and links between ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import ContextMessage, Message, Text, join_sentences
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import ImportKind
from limner.data.identity.graph import find_connected_components
from limner.errors import InvalidInputError
from limner.io.columns import cast_to_text, combine_chunks, map_distinct_values, to_bool_array
from limner.io.parsing.parser import BatchParser, ColumnsByRole
from limner.io.parsing.rejects import RejectCollector
from limner.io.schema.column_names import CONTACT_COLUMN_NAMES
from limner.io.schema.identity_names import ID_COLUMN_NAMES
from limner.io.schema.movielens import apply_movielens_schema
from limner.io.schema.roles import create_ingest_command, find_candidate_columns
from limner.io.schema.table_roles import KEY_ROLES, infer_table_roles
from limner.io.sources.source import RowSource

_MAX_CHAINED_IDS_PER_USER = 20

_UNKNOWN_ID_TYPE = Message('"{value}" is not an id type')
_MISSING_ID = Message("missing id")


class TableParser(BatchParser):
    """Parses a table of the given `kind`, which is any import kind except "events"."""

    def __init__(self, source: RowSource, options: ReadOptions, timezone: str, kind: ImportKind) -> None:
        self._kind = kind
        source = apply_movielens_schema(source, kind)
        super().__init__(source, infer_table_roles(source, options.columns, kind), options, timezone)
        if kind == "links":
            self._check_not_contact_list()

    def finalize_columns(self, columns: ColumnsByRole, rejects: RejectCollector) -> None:
        """Prefix each alias with its id type, and reject rows without a key."""
        if "alias_kind" in columns:
            raw_id_types = columns.pop("alias_kind")
            id_types = map_distinct_values(raw_id_types, _parse_id_types)
            rejects.reject_rows(id_types.is_invalid, _UNKNOWN_ID_TYPE, raw_id_types)
            prefixed_aliases = pc.binary_join_element_wise(id_types.values, columns["alias"], ":")
            columns["alias"] = pc.coalesce(prefixed_aliases, columns["alias"])
        key_is_null = [to_bool_array(columns[role].is_null()) for role in KEY_ROLES[self._kind] if role in columns]
        rejects.reject_rows(np.all(key_is_null, axis=0), _MISSING_ID)

    def describe_role(self, role: str | None) -> Text:
        """Describe how the columns of `role` are interpreted. Other columns of users and items are attributes."""
        if role is None and self._kind in ("users", "items"):
            return ContextMessage("column format", "attribute")
        return super().describe_role(role)

    def _check_not_contact_list(self) -> None:
        """Raise if a links table looks like a social graph, whose import would merge unrelated users."""
        if contact_columns := find_candidate_columns(self.source.columns, CONTACT_COLUMN_NAMES):
            message = Message(
                '{source} looks like a contact list: it has the column "{column}".',
                source=self.source.name,
                column=contact_columns[0],
            )
        elif account_count := self._measure_oversized_component():
            message = Message(
                "{source} looks like a contact list: it would merge {count:,} accounts into one user.",
                source=self.source.name,
                count=account_count,
            )
        else:
            return
        raise InvalidInputError(
            join_sentences(message, Message("A link states that two ids belong to the same user.")),
            hint=Message("Import it with {command}.", command=create_ingest_command("contacts")),
            parameter="kind",
            value="links",
        )

    def _measure_oversized_component(self) -> int | None:
        """Return the size of the largest connected component if the links form a social graph, and None otherwise.

        In a social graph, many ids of one component occur both as a user and as an alias.
        """
        if "user" not in self.roles or "alias" not in self.roles or "alias_kind" in self.roles:
            return None
        table = self.source.first_table
        ids = pa.concat_arrays([cast_to_text(combine_chunks(table[self.roles[role][0]])) for role in ("user", "alias")])
        encoded_ids = pc.dictionary_encode(ids, null_encoding="encode")
        user_codes, alias_codes = np.asarray(encoded_ids.indices).reshape(2, -1)
        components = find_connected_components(len(encoded_ids.dictionary), user_codes, alias_codes)
        chained_id_counts = np.bincount(components[np.intersect1d(user_codes, alias_codes)], minlength=1)
        if chained_id_counts.max() <= _MAX_CHAINED_IDS_PER_USER:
            return None
        return int(np.bincount(components).max())


def _parse_id_types(raw_values: pa.Array) -> pa.Array:
    return pa.array([_find_identity_role(value) if value else None for value in raw_values.to_pylist()], pa.string())


def _find_identity_role(name: str) -> str | None:
    """Return the identity role that a column with this name would have: "mobile" gives "phone"."""
    for role, ranked_names in ID_COLUMN_NAMES.items():
        if find_candidate_columns([name], ranked_names):
            return role
    return None
