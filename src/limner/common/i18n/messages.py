"""Text for users, kept as a message id with arguments until an interface renders it.

Each class here is a `str` whose value is the English text as a Python caller should read it, so library results can be
printed and compared like any string. String operations such as `+` return plain English; to keep text translatable,
pass it as an argument of a `Message` or to a `join_*` function.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, Self

from limner.common.i18n.catalogs import DEFAULT_LOCALE, load_translations
from limner.common.terminal import quote_shell_argument

# Library keywords whose command-line flag is not `--` plus the keyword.
_CLI_FLAGS = {
    "columns": "--column",
    "actions": "--action",
    "exchange_rates": "--exchange-rate",
    "params": "--param",
    "n": "-n",
}


class Interface(Enum):
    """Who reads a message. It decides how an `Option` or a `Command` is spelled."""

    PYTHON = "python"
    CLI = "cli"
    HTTP = "http"
    CONSOLE = "console"


@dataclass(frozen=True)
class Renderer:
    """Renders `Text` in one locale for one interface.

    Attributes:
        locale: One of `LOCALES`.
        interface: The interface that shows the text.
        controls: For the console, the title of the control or page that stands for an option keyword or a command name.
    """

    locale: str = DEFAULT_LOCALE
    interface: Interface = Interface.PYTHON
    controls: Mapping[str, str] = field(default_factory=dict, compare=False)

    def render(self, value: Any) -> Any:
        """Render a `Text` to a plain string. Any other value, such as a user's own text, is returned unchanged."""
        return value.render(self) if isinstance(value, Text) else value

    def supports(self, value: object) -> bool:
        """Return whether this interface offers every option and command that `value` mentions."""
        return not isinstance(value, Text) or value.is_supported(self)


_DEFAULT_RENDERER = Renderer()


class Text(str):
    """Base class of strings that a `Renderer` can render again in another locale or for another interface."""

    @classmethod
    def restore(cls, english: str, attributes: Mapping[str, Any]) -> Self:
        """Create an instance from its English value and its attributes, without rendering it."""
        text = str.__new__(cls, english)
        vars(text).update(attributes)
        return text

    @classmethod
    def _create(cls, **attributes: Any) -> Self:
        return cls.restore(cls.restore("", attributes).render(_DEFAULT_RENDERER), attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.restore, (str(self), vars(self))

    def render(self, renderer: Renderer) -> str:
        """Return the text as a plain string."""
        return str(self)

    def is_supported(self, renderer: Renderer) -> bool:
        """Return whether the interface of `renderer` offers every option and command that this text mentions."""
        return True


class Verbatim(Text):
    """Text that is never translated, for a field of type `Text` that holds a user's own words."""


class Message(Text):
    """A gettext message id with `str.format` arguments: `Message("{name} has no rows.", name=path)`.

    The id must be a string literal, so that Babel extracts it. Without arguments it is not formatted.
    """

    message_id: str
    arguments: Mapping[str, Any]
    context: str | None = None
    plural_id: str | None = None

    def __new__(cls, message_id: str, /, **arguments: Any) -> Self:
        return cls._create(message_id=message_id, arguments=arguments)

    def with_arguments(self, **arguments: Any) -> Self:
        """Return this message with values for its placeholders."""
        return self._create(**vars(self) | {"arguments": {**self.arguments, **arguments}})

    def get_template(self, locale: str) -> str:
        """Return the format string in `locale`, or in English if the catalog lacks it."""
        if translation := load_translations(locale).get((self.context, self.message_id)):
            return translation
        if self.plural_id is not None and self.arguments.get("count") != 1:
            return self.plural_id
        return self.message_id

    def render(self, renderer: Renderer) -> str:
        template = self.get_template(renderer.locale)
        if not self.arguments:
            return template
        return template.format_map({name: renderer.render(value) for name, value in self.arguments.items()})

    def is_supported(self, renderer: Renderer) -> bool:
        return all(map(renderer.supports, self.arguments.values()))


class PluralMessage(Message):
    """A message whose English form depends on the argument `count`."""

    def __new__(cls, singular_id: str, plural_id: str, /, **arguments: Any) -> Self:
        return cls._create(message_id=singular_id, plural_id=plural_id, arguments=arguments)


class ContextMessage(Message):
    """A message whose translation depends on a context: a "new" item is not a "new" customer."""

    def __new__(cls, context: str, message_id: str, /, **arguments: Any) -> Self:
        return cls._create(context=context, message_id=message_id, arguments=arguments)


class Option(Text):
    """A reference to a parameter, optionally with a value.

    `Option("columns", {"user": "NAME"})` is `columns={"user": "NAME"}` in Python, `--column user=NAME` on the command
    line, and the title of a control in the console.

    Args:
        keyword: The Python keyword.
        value: An example or the actual value.
        flag: The command-line flag, if it does not follow from `keyword`.
        is_example: Whether the text introduces this as an example, in which case the console also shows the value.
    """

    keyword: str
    value: Any
    flag: str | None
    is_example: bool = False

    def __new__(cls, keyword: str, value: Any = None, *, flag: str | None = None, is_example: bool = False) -> Self:
        return cls._create(keyword=keyword, value=value, flag=flag, is_example=is_example)

    def render(self, renderer: Renderer) -> str:
        if renderer.interface is Interface.CLI:
            return self._format_flag()
        if renderer.interface is Interface.CONSOLE and self.keyword in renderer.controls:
            control = _quote_text(renderer.controls[self.keyword])
            if not self.is_example:
                return control.render(renderer)
            example = Message("{value} in {control}", value=join_list(self._list_arguments()), control=control)
            return example.render(renderer)
        if self.value is None:
            return f"`{self.keyword}`"
        if isinstance(self.value, bool) and renderer.interface is Interface.PYTHON:
            return f"{self.keyword}={self.value}"
        return f"{self.keyword}={json.dumps(self.value, ensure_ascii=False, default=str)}"

    def is_supported(self, renderer: Renderer) -> bool:
        return renderer.interface is not Interface.CONSOLE or self.keyword in renderer.controls

    def _format_flag(self) -> str:
        flag = self.flag or _CLI_FLAGS.get(self.keyword) or "--" + self.keyword.replace("_", "-")
        if self.value is None or self.value is True:
            return flag
        if self.value is False:
            return "--no-" + flag.removeprefix("--")
        return " ".join(f"{flag} {quote_shell_argument(argument)}" for argument in self._list_arguments())

    def _list_arguments(self) -> list[str]:
        """Return the value as command-line arguments, one for each repetition of the flag."""
        if isinstance(self.value, Mapping):
            return [f"{key}={value}" for key, value in self.value.items()]
        if isinstance(self.value, list | tuple):
            return [",".join(map(str, self.value))]
        return [str(self.value)]


class Command(Text):
    """A reference to an operation: `Command("build", cli="limner build", python="Workspace.build()")`.

    Args:
        name: The key of the operation in `Renderer.controls`.
        cli: The command line, which HTTP responses name too.
        python: The Python call, if there is one.
    """

    name: str
    cli: str
    python: str | None

    def __new__(cls, name: str, *, cli: str, python: str | None = None) -> Self:
        return cls._create(name=name, cli=cli, python=python)

    def render(self, renderer: Renderer) -> str:
        if renderer.interface is Interface.CONSOLE and self.name in renderer.controls:
            return _quote_text(renderer.controls[self.name]).render(renderer)
        spelling = self.python if renderer.interface is Interface.PYTHON and self.python else self.cli
        return f"`{spelling}`"

    def is_supported(self, renderer: Renderer) -> bool:
        return renderer.interface is not Interface.CONSOLE or self.name in renderer.controls


class JoinedText(Text):
    """Several texts with a translatable separator. The `join_*` functions create it.

    Attributes:
        has_optional_parts: Whether parts after the first are omitted where the interface does not support them.
    """

    parts: list[str]
    separator: str
    has_optional_parts: bool

    def __new__(cls, parts: Iterable[str | None], separator: str, *, has_optional_parts: bool = False) -> Self:
        present_parts = [part for part in parts if part]
        return cls._create(parts=present_parts, separator=separator, has_optional_parts=has_optional_parts)

    def render(self, renderer: Renderer) -> str:
        separator: str = renderer.render(self.separator)
        text = ""
        for index, part in enumerate(self._select_parts(renderer)):
            # A full-width punctuation mark includes the space after it.
            needs_separator = index > 0 and not (separator == " " and re.match("[。？！；：，]", text[-1:]))
            text += (separator if needs_separator else "") + renderer.render(part)
        return text

    def is_supported(self, renderer: Renderer) -> bool:
        return all(map(renderer.supports, self._select_parts(renderer)))

    def _select_parts(self, renderer: Renderer) -> list[str]:
        if not self.has_optional_parts:
            return self.parts
        return [*self.parts[:1], *filter(renderer.supports, self.parts[1:])]


def join_sentences(*sentences: str | None) -> Text:
    """Join the non-empty sentences. One after the first is omitted if it names an option that the interface lacks."""
    return JoinedText(sentences, " ", has_optional_parts=True)


def join_lines(*lines: str | None) -> Text:
    """Join the non-empty lines. One after the first is omitted if it names an option that the interface lacks."""
    return JoinedText(lines, "\n", has_optional_parts=True)


def join_words(*words: str | None) -> Text:
    """Join the non-empty texts with spaces."""
    return JoinedText(words, " ")


def join_clauses(clauses: Iterable[str | None]) -> Text:
    """Join the non-empty clauses with semicolons."""
    return JoinedText(clauses, ContextMessage("clause separator", "; "))


def join_list(
    values: Iterable[object], conjunction: Literal["and", "or"] | None = None, *, quoted: bool = False
) -> Text:
    """Join values with commas: `a, b, c`, or with both options `"a", "b" and "c"`."""
    texts = [value if isinstance(value, str) else str(value) for value in values]
    if quoted:
        texts = [_quote_text(text) for text in texts]
    separator = ContextMessage("list separator", ", ")
    if conjunction is None or len(texts) < 2:
        return JoinedText(texts, separator)
    leading = JoinedText(texts[:-1], separator)
    if conjunction == "and":
        return Message("{leading} and {last}", leading=leading, last=texts[-1])
    return Message("{leading} or {last}", leading=leading, last=texts[-1])


def _quote_text(text: str) -> Message:
    return Message('"{text}"', text=text)
