"""The form of the import preview, whose fields hold all read options of an upload."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import MAXYEAR
from typing import Any, TypeVar, cast, get_args

import msgspec

from limner.common.i18n import Message
from limner.data.events.read_options import ReadKeywords, ReadOptions
from limner.data.events.record import ImportKind
from limner.errors import InvalidParameterError, create_unknown_name_error
from limner.io.schema.event_roles import MULTI_COLUMN_ROLES
from limner.server.console.page_request import PageRequest

T = TypeVar("T")

SCALAR_OPTIONS = (
    "time_format",
    "year",
    "timezone",
    "source_timezone",
    "decimal",
    "currency",
    "source_profile",
    "encoding",
    "sheet",
    "table",
    "overlap",
    "baskets",
)
"""The read options that have one field of the same name."""

# The read options that have a field per entry: "column.ROLE", "code.VALUE" and "rate.CURRENCY".
_FIELD_PREFIXES = {"columns": "column.", "actions": "code.", "exchange_rates": "rate."}
# The menu "role.COLUMN" changes `columns` only if it differs from the hidden field "shown.COLUMN".
_SELECTED_ROLE_PREFIX = "role."
_SHOWN_ROLE_PREFIX = "shown."
_MAX_QUOTED_VALUE_LENGTH = 30


@dataclass(frozen=True)
class ImportForm:
    """The state of the form, as unvalidated text, so that an invalid value can be shown again.

    Attributes:
        upload: The token of the upload.
        kind: What its rows describe.
        is_filled: Whether the fields already include the saved options, so that an empty field clears its option.
        values: The non-empty `SCALAR_OPTIONS`.
        mappings: The entries of `columns`, `actions` and `exchange_rates`. An action or a rate may still be empty.
        exclude_items: The item exclusion rules.
    """

    upload: str
    kind: ImportKind
    is_filled: bool = False
    values: dict[str, str] = field(default_factory=dict)
    mappings: dict[str, dict[str, str]] = field(default_factory=lambda: {name: {} for name in _FIELD_PREFIXES})
    exclude_items: list[str] = field(default_factory=list)

    @classmethod
    def from_request(cls, request: PageRequest) -> ImportForm:
        """Read the submitted fields, and apply any changed role menus and the pressed answer button to them."""
        form = cls(
            upload=request.get_text("upload"),
            kind=parse_import_kind(request),
            values={name: request.get_text(name) for name in SCALAR_OPTIONS if request.get_text(name)},
            mappings={name: _get_prefixed_fields(request, prefix) for name, prefix in _FIELD_PREFIXES.items()},
            exclude_items=request.get_list("exclude_items"),
        )
        filled_table = request.get_text("filled_for")
        if filled_table and filled_table != form.table_key:  # The column options belong to another header.
            form.mappings["columns"].clear()
            form.mappings["actions"].clear()
        else:
            shown_roles = _get_prefixed_fields(request, _SHOWN_ROLE_PREFIX)
            selected_roles = _get_prefixed_fields(request, _SELECTED_ROLE_PREFIX)
            _apply_role_changes(form.mappings["columns"], shown_roles, selected_roles)
        if answer := request.get_text("answer"):
            form._apply_answer(answer)
        return replace(form, is_filled=filled_table == form.table_key)

    @property
    def table_key(self) -> str:
        """Identifies the table that is read from the upload. Options are saved for the header of that table."""
        return "/".join([self.kind, self.values.get("sheet", ""), self.values.get("table", "")])

    def with_saved_options(self, options: ReadOptions, timezone: str, exclusion_rules: list[str]) -> ImportForm:
        """Return the form filled with the effective `options` and the settings of the workspace."""
        stored_options = msgspec.to_builtins(options)
        values = {name: _format_value(stored_options[name]) for name in SCALAR_OPTIONS if name in stored_options}
        return replace(
            self,
            is_filled=True,
            values={"timezone": timezone} | values,
            mappings={
                name: {key: _format_value(value) for key, value in stored_options.get(name, {}).items()}
                for name in _FIELD_PREFIXES
            },
            exclude_items=self.exclude_items or (exclusion_rules if self.kind == "events" else []),
        )

    def build_query(self) -> dict[str, Any]:
        """Return the fields from which `from_request` restores this form."""
        query: dict[str, Any] = {"upload": self.upload, "kind": self.kind, **self.values}
        for name, prefix in _FIELD_PREFIXES.items():
            # `build_url` omits an empty value, but a role without a column must be kept. A space is stripped later.
            query |= {prefix + key: value or " " for key, value in self.mappings[name].items()}
        return query | {"exclude_items": self.exclude_items, "filled_for": self.table_key if self.is_filled else None}

    def build_read_keywords(self) -> ReadKeywords:
        """Return the read options.

        Raises:
            InvalidParameterError: If the year or the source profile is invalid.
        """
        keywords: dict[str, object] = {**self.values, "baskets": "baskets" in self.values}
        for name, entries in self.mappings.items():
            keywords[name] = {key: value for key, value in entries.items() if value or name == "columns"}
        if "year" in self.values:
            keywords["year"] = _parse_year(self.values["year"])
        if "source_profile" in self.values:
            keywords["source_profile"] = _parse_source_profile(self.values["source_profile"])
        if self.kind == "events" and (self.is_filled or self.exclude_items):
            keywords["exclude_items"] = self.exclude_items
        return cast("ReadKeywords", keywords)

    def _apply_answer(self, answer: str) -> None:
        for keyword, value in _decode_json(answer, dict[str, str | dict[str, str]], "answer").items():
            if keyword in self.mappings and isinstance(value, dict):
                self.mappings[keyword] |= value
            elif keyword in SCALAR_OPTIONS and isinstance(value, str):
                self.values[keyword] = value


def encode_answer(keyword: str, value: object) -> str:
    """Return the value of a button that sets the read option `keyword` to `value`."""
    if isinstance(value, dict):
        return msgspec.json.encode({keyword: {str(key): _format_value(entry) for key, entry in value.items()}}).decode()
    return msgspec.json.encode({keyword: _format_value(value)}).decode()


def parse_import_kind(request: PageRequest) -> ImportKind:
    """Return the parameter `kind`.

    Raises:
        InvalidParameterError: If it is not a kind of import.
    """
    kind = request.get_text("kind", "events")
    if kind not in get_args(ImportKind):
        raise create_unknown_name_error(
            Message("kind of file"), kind[:_MAX_QUOTED_VALUE_LENGTH], get_args(ImportKind), parameter="kind"
        )
    return cast("ImportKind", kind)


def _get_prefixed_fields(request: PageRequest, prefix: str) -> dict[str, str]:
    """Return the fields whose names start with `prefix`, keyed by the rest of the name."""
    return {name.removeprefix(prefix): request.get_text(name) for name in request.parameters if name.startswith(prefix)}


def _apply_role_changes(columns: dict[str, str], shown_roles: dict[str, str], selected_roles: dict[str, str]) -> None:
    """Update the `columns` option for the changed menus only, since an explicit role is exempt from questions."""
    changes = {column: role for column, role in selected_roles.items() if role != shown_roles.get(column, "")}
    kept_columns_by_role: dict[str, list[str]] = {}
    for column, role in shown_roles.items():
        if column not in changes:
            kept_columns_by_role.setdefault(role, []).append(column)

    added_columns_by_role: dict[str, list[str]] = {}
    for column, role in changes.items():
        if role:
            added_columns_by_role.setdefault(role, []).append(column)
        # The option may name another role than the one shown: an amount can turn out to be an order total.
        explicit_roles = [name for name, specification in columns.items() if specification == column]
        for old_role in filter(None, [shown_roles.get(column), *explicit_roles]):
            kept_columns = kept_columns_by_role.get(old_role, [])
            if kept_columns or not role:
                columns[old_role] = "+".join(kept_columns)
            else:
                columns.pop(old_role, None)
    for role, added_columns in added_columns_by_role.items():
        kept_columns = kept_columns_by_role.get(role, []) if role in MULTI_COLUMN_ROLES else []
        columns[role] = "+".join([*kept_columns, *added_columns])


def _format_value(value: object) -> str:
    """Return an option as the text of its field. A source profile from a file has no name, so it becomes JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _parse_year(text: str) -> int:
    if not (text.isdecimal() and len(text) == len(str(MAXYEAR))):
        message = Message('"{value}" is not a four-digit year.', value=text[:_MAX_QUOTED_VALUE_LENGTH])
        raise InvalidParameterError(message, parameter="year", value=text)
    return int(text)


def _parse_source_profile(text: str) -> object:
    # A name with this suffix would be read as a path on the server.
    if text.startswith("{") or text.lower().endswith(".toml"):
        return _decode_json(text, dict[str, Any], "source_profile")
    return text


def _decode_json(text: str, value_type: type[T], parameter: str) -> T:
    try:
        return msgspec.json.decode(text, type=value_type)
    except msgspec.DecodeError:
        message = Message("The form data is incomplete or malformed. Submit it again.")
        raise InvalidParameterError(message, parameter=parameter, value=text) from None
