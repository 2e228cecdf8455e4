"""Translatable messages, and their rendering in the language and terms of an interface."""

from limner.common.i18n.messages import (
    Command,
    ContextMessage,
    Interface,
    Message,
    Option,
    PluralMessage,
    Renderer,
    Text,
    Verbatim,
    join_clauses,
    join_lines,
    join_list,
    join_sentences,
    join_words,
)

__all__ = [
    "Command",
    "ContextMessage",
    "Interface",
    "Message",
    "Option",
    "PluralMessage",
    "Renderer",
    "Text",
    "Verbatim",
    "join_clauses",
    "join_lines",
    "join_list",
    "join_sentences",
    "join_words",
]
