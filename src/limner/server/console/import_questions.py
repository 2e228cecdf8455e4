"""Turns an error of the reader into a question that the import preview can show, with a button per answer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from limner.common.i18n import Command, ContextMessage, Message, Option, join_list
from limner.common.i18n.messages import JoinedText
from limner.data.events.actions import ACTION_TITLES
from limner.errors import LimnerError
from limner.io.schema.role_titles import get_role_title
from limner.server.console.import_form import SCALAR_OPTIONS, encode_answer
from limner.server.console.rendering import CONTROL_TITLES

CHOICE_TITLES: dict[str, dict[str, str]] = {
    "time_format": {
        "day-first": Message("Day first: 31/12/2024"),
        "month-first": Message("Month first: 12/31/2024"),
        "year-first": Message("Year first: 24/12/31"),
    },
    "decimal": {".": "1,234.5", ",": "1.234,5"},
    "overlap": {"merge": Message("Count once"), "keep": Message("Count all")},
    "encoding": {
        "utf-8": "UTF-8",
        "utf-16": "UTF-16",
        "gb18030": "GBK / GB18030",
        "big5hkscs": "Big5",
        "cp932": "Shift-JIS",
        "cp949": "EUC-KR",
        "cp1251": "Windows-1251",
        "cp1252": "Windows-1252",
    },
}
"""The entries of the menus whose choices are fixed, by read option."""

_ANSWERABLE_OPTIONS = (*SCALAR_OPTIONS, "columns", "actions", "exchange_rates")
_PLACEHOLDERS = ("NAME", "RATE")
_KIND_INSTRUCTION = Message("If the file has other contents, change {option}.", option=Option("kind"))


class Answer(NamedTuple):
    """A button, with the value of its field `answer`."""

    text: str
    value: str


class HintLine(NamedTuple):
    """An instruction, some answers, or an instruction that introduces its answers."""

    instruction: str | None
    answers: list[Answer]


@dataclass(frozen=True)
class Question:
    """An error that stops an import.

    Attributes:
        message: The input and the cause.
        lines: The sentences of the hint.
        keywords: The read options that may resolve it.
    """

    message: str
    lines: list[HintLine] = field(default_factory=list)
    keywords: set[str] = field(default_factory=set)

    @classmethod
    def from_error(cls, error: LimnerError) -> "Question":
        """Make an answer of each option in the hint that has a value, unless it is an example or a placeholder."""
        question = cls(error.message)
        if error.parameter:
            question.keywords.add(error.parameter)
        for sentence in _split_sentences(error.hint):
            references = list(_find_references(sentence))
            if any(isinstance(reference, Command) and reference.name == "ingest_kind" for reference in references):
                question.lines.append(HintLine(_KIND_INSTRUCTION, []))
                question.keywords.add("kind")
                continue
            options = [reference for reference in references if isinstance(reference, Option)]
            if len(options) == len(references) and all(option.keyword in CONTROL_TITLES for option in options):
                question.lines.append(_create_line(sentence, options))
                question.keywords.update(option.keyword for option in options)
        return question


def describe_role_assignment(role: str, columns: str) -> Message:
    """Describe one entry of the `columns` option."""
    if not columns:
        return Message("no column as the {role}", role=get_role_title(role))
    return Message('column "{column}" as the {role}', column=columns, role=get_role_title(role))


def _create_line(sentence: str, options: list[Option]) -> HintLine:
    text = _describe_options(sentence)
    answers = [
        Answer(text if len(options) == 1 else _describe_option(option), encode_answer(option.keyword, option.value))
        for option in options
        if option.keyword in _ANSWERABLE_OPTIONS and not option.is_example and not _is_placeholder(option.value)
    ]
    return HintLine(None if answers and len(options) == 1 else text, answers)


def _split_sentences(text: str | None) -> list[str]:
    if isinstance(text, JoinedText) and text.has_optional_parts:
        return [sentence for part in text.parts for sentence in _split_sentences(part)]
    return [text] if text else []


def _find_references(text: object) -> Iterator[Option | Command]:
    if isinstance(text, Option | Command):
        yield text
    elif isinstance(text, Message | JoinedText):
        for part in text.parts if isinstance(text, JoinedText) else text.arguments.values():
            yield from _find_references(part)


def _is_placeholder(value: object) -> bool:
    values = value.values() if isinstance(value, Mapping) else [value]
    return any(entry is None or entry in _PLACEHOLDERS for entry in values)


def _describe_options(text: str) -> str:
    """Return `text` with each option spelled out in the terms of the form."""
    if isinstance(text, Option):
        return _describe_option(text)
    if isinstance(text, JoinedText):
        parts = map(_describe_options, text.parts)
        return JoinedText(parts, text.separator, has_optional_parts=text.has_optional_parts)
    if isinstance(text, Message):
        return text.with_arguments(**{name: _describe_options(value) for name, value in text.arguments.items()})
    return text


def _describe_option(option: Option) -> str:
    control = Option(option.keyword)
    value = option.value
    if option.keyword == "columns" and value and (option.is_example or _is_placeholder(value)):
        description: str = join_list(map(get_role_title, value), "and")
    elif _is_placeholder(value):
        return control
    elif option.keyword == "columns":
        return join_list([describe_role_assignment(role, columns) for role, columns in value.items()], "and")
    elif option.keyword == "actions":
        description = join_list(
            Message('"{value}" as {action}', value=code, action=ACTION_TITLES.get(action, action))
            for code, action in value.items()
        )
    else:
        description = join_list([CHOICE_TITLES.get(option.keyword, {}).get(value, value)], quoted=True)
    return ContextMessage("answer", "{value} in {control}", value=description, control=control)
