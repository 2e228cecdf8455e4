"""Explicit names for dataclass fields in stored files, so that renaming a field does not change a file format."""

from dataclasses import dataclass, fields
from functools import cache
from typing import Any, NamedTuple, get_type_hints


@dataclass(frozen=True)
class StoredAs:
    """Declares the name of a field in stored files: `indptr: Annotated[Int64Array, StoredAs("starts")]`.

    Attributes:
        is_optional: Whether a model file omits an empty or false value, which must be the field's default.
    """

    name: str
    is_optional: bool = False


class StoredField(NamedTuple):
    """A dataclass field with its name in stored files."""

    attribute_name: str
    stored_name: str
    annotation: Any
    is_optional: bool


@cache
def get_stored_fields(record_class: Any) -> tuple[StoredField, ...]:
    """Return the fields of a dataclass. A field without `StoredAs` is stored under its attribute name."""
    plain_hints = get_type_hints(record_class)
    annotated_hints = get_type_hints(record_class, include_extras=True)
    stored_fields = []
    for field in fields(record_class):
        markers = getattr(annotated_hints[field.name], "__metadata__", ())
        stored_as = next((marker for marker in markers if isinstance(marker, StoredAs)), StoredAs(field.name))
        stored_fields.append(StoredField(field.name, stored_as.name, plain_hints[field.name], stored_as.is_optional))
    return tuple(stored_fields)
