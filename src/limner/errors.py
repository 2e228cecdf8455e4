"""The errors that Limner raises for input that it cannot use."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar

from limner.common.i18n import Message, Option, Text, join_list, join_sentences

NO_USERS_MESSAGE = join_sentences(
    Message("No row has a user id, so there are no profiles. Export the log with a customer id column."),
    Message("If it has one, specify it with {option}.", option=Option("columns", {"user": "NAME"})),
)

_MAX_COMPARED_NAME_LENGTH = 200


class LimnerError(ValueError):
    """Base class of Limner's errors. `str(error)` is the message and the hint, in English and with Python keywords.

    Attributes:
        code: A stable identifier of the kind of error, which HTTP responses include.
        message: The input and the cause.
        hint: How to fix it, if known.
        parameter: The Python keyword of the argument at fault, if there is one.
        value: The value at fault, if there is one.
    """

    code: ClassVar[str] = "invalid_input"

    def __init__(
        self, message: str, *, hint: str | None = None, parameter: str | None = None, value: object = None
    ) -> None:
        self.message = message
        self.hint = hint
        self.parameter = parameter
        self.value = value
        super().__init__(str(self.description))

    @property
    def description(self) -> Text:
        """The message and the hint, for a `Renderer`."""
        return join_sentences(self.message, self.hint)


class InvalidInputError(LimnerError):
    """A file, table or request has content that is malformed or ambiguous."""


class InvalidParameterError(LimnerError):
    """An argument has an invalid value, or contradicts another argument."""

    code = "invalid_parameter"


class ConfigurationError(LimnerError):
    """`limner.toml`, an environment variable or the installation is invalid."""

    code = "invalid_configuration"


class InsufficientDataError(LimnerError):
    """The log lacks the columns, events or time span that the operation needs."""

    code = "insufficient_data"


class LimitExceededError(LimnerError):
    """The input exceeds a documented limit or the available memory."""

    code = "limit_exceeded"


class ConflictError(LimnerError):
    """The operation conflicts with the state of the workspace, such as a name that is in use."""

    code = "conflict"


class NotFoundError(LimnerError):
    """No user, item, audience, scene, experiment or survey has the given id. HTTP answers 404."""

    code = "not_found"


class NotBuiltError(LimnerError):
    """The workspace has no snapshot to answer from. HTTP answers 503."""

    code = "not_built"


def create_unknown_name_error(
    kind: str, name: str, known_names: Iterable[str], *, parameter: str | None = None
) -> InvalidParameterError:
    """Return the error for a `name` that is not among `known_names`, with the nearest one as a hint.

    Args:
        kind: What the name identifies, such as `Message("model")`.
        name: The name that the user gave.
        known_names: The valid names.
        parameter: The Python keyword that took the name.
    """
    choices = list(known_names)
    return InvalidParameterError(
        Message('There is no {kind} "{name}".', kind=kind, name=name),
        hint=join_sentences(
            suggest_nearest_name(name, choices), Message("Choose from: {choices}.", choices=join_list(choices))
        ),
        parameter=parameter,
        value=name,
    )


def suggest_nearest_name(name: str, known_names: Iterable[str]) -> Message | None:
    """Return a sentence that suggests the known name most similar to `name`, or None if none is similar."""
    original_names = {known_name.casefold(): known_name for known_name in known_names}
    query = name[:_MAX_COMPARED_NAME_LENGTH].casefold()
    matches = get_close_matches(query, original_names, n=1)
    if not matches:
        matches = sorted((candidate for candidate in original_names if query in candidate), key=len)
    return Message('Did you mean "{name}"?', name=original_names[matches[0]]) if matches else None
