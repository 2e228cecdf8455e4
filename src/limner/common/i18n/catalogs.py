"""The gettext catalogs, and the choice of a locale."""

import re
from functools import cache
from pathlib import Path

DEFAULT_LOCALE = "en"
LOCALES = (DEFAULT_LOCALE, "zh")
LOCALE_DIRECTORY = Path(__file__).with_name("locales")

_MAX_HEADER_LENGTH = 1000
_LANGUAGE_RANGE = r"\s*(?P<locale>en|zh)(?:-[\w-]*)?\s*(?:;\s*q=(?P<quality>[01](?:\.\d*)?))?\s*"


def negotiate_locale(accept_language: str, *explicit_choices: str | None) -> str:
    """Return the first supported locale in `explicit_choices`, or else the best one in an Accept-Language header."""
    for choice in explicit_choices:
        if choice is not None and choice in LOCALES:
            return choice
    best_locale = DEFAULT_LOCALE
    best_quality = 0.0
    for language_range in accept_language[:_MAX_HEADER_LENGTH].lower().split(","):
        match = re.fullmatch(_LANGUAGE_RANGE, language_range)
        if match and (quality := float(match["quality"] or 1)) > best_quality:
            best_locale = match["locale"]
            best_quality = quality
    return best_locale


@cache
def load_translations(locale: str) -> dict[tuple[str | None, str], str]:
    """Return the translations of `locale`, keyed by context and message id.

    Chinese has one plural form, so a plural message has one translation, stored under its singular id.
    """
    if locale == DEFAULT_LOCALE:
        return {}
    from babel.messages.pofile import read_po  # English output does not pay for this import.

    with (LOCALE_DIRECTORY / locale / "LC_MESSAGES" / "limner.po").open("rb") as file:
        catalog = read_po(file)
    translations = {}
    for entry in catalog:
        message_id = entry.id if isinstance(entry.id, str) else entry.id[0]
        translation = entry.string if isinstance(entry.string, str | None) else entry.string[0]
        if message_id and translation:
            translations[entry.context, message_id] = translation
    return translations
