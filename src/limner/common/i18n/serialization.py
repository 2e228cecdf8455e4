"""Stores messages so that they can be translated after they are read back.

A stored document has plain English in each text field. The message ids and arguments stand beside the fields, under
`_messages`, keyed by that English. Text without such an entry is read as `Verbatim`.
"""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Any, TypeVar

import msgspec

from limner.common.i18n.messages import Command, JoinedText, Message, Option, Text, Verbatim

T = TypeVar("T")

_MESSAGES_KEY = "_messages"

# For each stored type name: the class, and the stored name of each of its attributes.
_STORED_TYPES: dict[str, tuple[type[Text], dict[str, str]]] = {
    "message": (Message, {"message_id": "id", "arguments": "arguments", "context": "context", "plural_id": "plural"}),
    "option": (Option, {"keyword": "keyword", "value": "value", "flag": "flag", "is_example": "example"}),
    "command": (Command, {"name": "name", "cli": "cli", "python": "python"}),
    "joined": (JoinedText, {"parts": "parts", "separator": "separator", "has_optional_parts": "optional"}),
}


def serialize_text(value: Any) -> Any:
    """Convert a `Text`, or one of its arguments, to JSON-compatible values. `deserialize_text` is the inverse."""
    for type_name, (text_class, stored_names) in _STORED_TYPES.items():
        if isinstance(value, text_class):
            attributes = {stored_names[name]: serialize_text(attribute) for name, attribute in vars(value).items()}
            return {"type": type_name, "text": str(value), **attributes}
    match value:
        case None | bool():
            return value
        case Mapping():
            return {"type": "mapping", "items": {str(key): serialize_text(item) for key, item in value.items()}}
        case list() | tuple():
            return [serialize_text(item) for item in value]
        case datetime():
            return {"type": "datetime", "value": value.isoformat()}
        case date():
            return {"type": "date", "value": value.isoformat()}
        case _ if hasattr(value, "__index__"):
            return int(value)
        case _ if hasattr(value, "__float__") and not isinstance(value, str):
            return {"type": "float", "value": repr(float(value))}  # JSON has no NaN or infinity.
    return str(value)


def deserialize_text(stored: Any) -> Any:
    """Rebuild the value that `serialize_text` converted."""
    match stored:
        case list():
            return [deserialize_text(item) for item in stored]
        case {"type": "mapping", "items": items}:
            return {key: deserialize_text(item) for key, item in items.items()}
        case {"type": "datetime", "value": value}:
            return datetime.fromisoformat(value)
        case {"type": "date", "value": value}:
            return date.fromisoformat(value)
        case {"type": "float", "value": value}:
            return float(value)
        case {"type": type_name, "text": english}:
            text_class, stored_names = _STORED_TYPES[type_name]
            attributes = {name: deserialize_text(stored[key]) for name, key in stored_names.items() if key in stored}
            return text_class.restore(english, attributes)
    return stored


def encode_document(document: object) -> bytes:
    """Encode a record, or a list of records, as JSON that keeps its `Text` fields translatable."""
    if isinstance(document, list):
        return msgspec.json.encode([_convert_record(record) for record in document])
    return msgspec.json.encode(_convert_record(document))


def decode_document(data: bytes | str, document_type: type[T]) -> T:
    """Decode JSON from `encode_document`. Fields annotated as `Text` get their message ids back.

    Raises:
        msgspec.DecodeError: If `data` is not JSON of `document_type`.
    """
    document = msgspec.json.decode(data)
    stored_messages: dict[str, Any] = {}
    for record in document if isinstance(document, list) else [document]:
        if isinstance(record, dict):
            stored_messages |= record.pop(_MESSAGES_KEY, {})

    def restore_text(field_type: type, english: Any) -> Any:
        if field_type is not Text or not isinstance(english, str):
            raise TypeError(f"Expected `str`, got `{type(english).__name__}`")
        return deserialize_text(stored_messages[english]) if english in stored_messages else Verbatim(english)

    return msgspec.convert(document, document_type, dec_hook=restore_text, str_keys=True)


def _convert_record(record: object) -> Any:
    stored_messages: dict[str, Any] = {}

    def collect_text(value: object) -> str:
        if not isinstance(value, Text):
            raise TypeError(f"A value of type {type(value).__name__} cannot be stored as JSON.")
        if not isinstance(value, Verbatim):
            stored_messages[str(value)] = serialize_text(value)
        return str(value)

    converted = msgspec.to_builtins(record, enc_hook=collect_text, str_keys=True)
    if stored_messages and isinstance(converted, dict):
        converted[_MESSAGES_KEY] = stored_messages
    return converted
