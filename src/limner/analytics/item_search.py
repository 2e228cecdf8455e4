"""Item search: every word of a query must occur, in any order and in any simple inflection."""

import re
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.analytics.profiles.reader import ProfileReader
from limner.common.i18n import Message
from limner.data.events.spelling import fold_case
from limner.data.item_table import DISPLAY_NAME_COLUMN
from limner.errors import LimitExceededError
from limner.storage.snapshot_files import SnapshotTable

MAX_QUERY_CHARACTERS = 200

_SEARCHED_COLUMNS = ("item", "title", DISPLAY_NAME_COLUMN, "category", "brand")
_HAN_RANGE = "\u3400-\u9fff"
_TOKEN_PATTERN = re.compile(rf"(?P<han>[{_HAN_RANGE}]+)|[^\W_{_HAN_RANGE}]+")
_IGNORED_PATTERN = re.compile(r"['’]s\b|的")
_STOP_WORDS = frozenset(("a", "an", "and", "for", "in", "of", "the", "with"))
_MIN_STEM_LENGTH = 3
_MIN_RUN_WITH_SINGLE_CHARACTER = 3
# Each suffix of an inflected word, with the endings that its base form may have instead.
_BASE_ENDINGS = {"ies": ("y",), "ves": ("f", "fe"), "es": ("",), "s": ("",), "ing": ("", "e"), "ed": ("", "e")}
_SIBILANT_PATTERN = re.compile(r"([sxzo]|[cs]h)$")

_text_caches: WeakKeyDictionary[ProfileReader, dict[SnapshotTable, pa.Array]] = WeakKeyDictionary()


def get_search_text(profiles: ProfileReader, table_name: SnapshotTable) -> pa.Array:
    """Return the searched text of each row of the snapshot's item table or topic table. The result is cached."""
    cache = _text_caches.setdefault(profiles, {})
    if table_name not in cache:
        table = profiles.get_table(table_name)
        cache[table_name] = build_search_text(table, ("topic",) if table_name is SnapshotTable.TOPICS else None)
    return cache[table_name]


def build_search_text(table: pa.Table, column_names: tuple[str, ...] | None = None) -> pa.Array:
    """Join the searched columns of each row, in lowercase and NFKC-normalized."""
    names = [name for name in column_names or _SEARCHED_COLUMNS if name in table.column_names]
    if DISPLAY_NAME_COLUMN in names:
        names.remove("title")  # The display name repeats it.
    columns = [table[name].cast(pa.large_string()) for name in names]
    separator = pa.scalar("\n", pa.large_string())
    texts = pc.binary_join_element_wise(*columns, separator, null_handling="replace").combine_chunks()
    is_non_ascii = pc.invert(pc.string_is_ascii(texts))
    return pc.replace_with_mask(pc.ascii_lower(texts), is_non_ascii, fold_case(texts.filter(is_non_ascii)))


def find_matches(texts: pa.Array, query: str) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the indices of the `texts` that match `query`, and whether each matches only with parts of words.

    Args:
        texts: The result of `build_search_text`.
        query: Words, in any order. Chinese needs no spaces between them.

    Raises:
        LimitExceededError: If `query` has more than `MAX_QUERY_CHARACTERS` characters.
    """
    if len(query) > MAX_QUERY_CHARACTERS:
        message = Message(
            "The search text has {count:,} characters, and the limit is {limit}.",
            count=len(query),
            limit=MAX_QUERY_CHARACTERS,
        )
        raise LimitExceededError(message, hint=Message("Search for fewer words."), parameter="containing")
    phrase = fold_case(pa.array([query.encode(errors="replace").decode()]))[0].as_py()
    tokens = {match[0]: bool(match["han"]) for match in _TOKEN_PATTERN.finditer(_IGNORED_PATTERN.sub(" ", phrase))}
    tokens = {token: is_han for token, is_han in tokens.items() if token not in _STOP_WORDS} or tokens
    forms_by_word = {token: list_word_forms(token) for token, is_han in tokens.items() if not is_han}
    han_runs = [token for token, is_han in tokens.items() if is_han]

    # Each pattern scans only the rows that passed the previous ones, so the longest word goes first.
    patterns = ["|".join(forms_by_word[word]) for word in sorted(forms_by_word, key=len, reverse=True)]
    patterns += dict.fromkeys("".join(han_runs))
    indices = np.arange(len(texts))
    for pattern in patterns or ["".join(f"\\x{{{ord(character):x}}}" for character in phrase)]:
        is_match = _match_pattern(texts, pattern)
        indices = indices[is_match]
        texts = texts.filter(is_match)

    has_words = np.full(len(texts), True)
    has_prefixes = has_words.copy()
    for word, forms in forms_by_word.items():
        has_word = _match_pattern(texts, rf"(^|[^a-z0-9])({'|'.join(forms)})($|[^a-z0-9])")
        has_words &= has_word
        has_prefixes &= has_word | _match_pattern(texts, f"(^|[^a-z]){word}")
    for run in han_runs:
        unpaired_counts = _count_unpaired_characters(texts, run)
        has_words &= unpaired_counts == 0
        has_prefixes &= unpaired_counts <= (len(run) >= _MIN_RUN_WITH_SINGLE_CHARACTER)
    is_match = has_prefixes | np.asarray(pc.match_substring(texts, phrase))
    return indices[is_match], ~has_words[is_match]


def list_word_forms(word: str) -> list[str]:
    """Return `word` and its regular English inflections. Some are no real words, which does no harm."""
    if not (word.isascii() and word.isalpha()) or len(word) < _MIN_STEM_LENGTH:
        return [word]
    bases = {word}
    for suffix, endings in _BASE_ENDINGS.items():
        stem = word.removesuffix(suffix)
        is_false_suffix = (suffix == "es" and not _SIBILANT_PATTERN.search(stem)) or word.endswith("ss")
        if stem == word or is_false_suffix or not re.search("[aeiouy]", stem):
            continue
        bases.update(stem + ending for ending in endings if len(stem + ending) >= _MIN_STEM_LENGTH)
        if suffix in ("ing", "ed") and len(stem) > _MIN_STEM_LENGTH and stem[-1] == stem[-2]:
            bases.add(stem[:-1])  # "running"
    return sorted({form for base in bases for form in _inflect_base(base)})


def _inflect_base(base: str) -> set[str]:
    forms = {base, base + "s", re.sub("y$", "ies", base), re.sub("fe?$", "ves", base)}
    if _SIBILANT_PATTERN.search(base):
        forms.add(base + "es")
    # A short syllable doubles its consonant, so "tap" gives "tapped", and only "tape" gives "taped".
    is_short_syllable = re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", base)
    stem = base + base[-1] if is_short_syllable else base.removesuffix("e")
    return forms | {stem + "ing", stem + "ed"}


def _count_unpaired_characters(texts: pa.Array, run: str) -> NDArray[np.int64]:
    """Count the characters of `run` that a text does not have next to one of their neighbors in `run`.

    This matches the words of `run` in any order without a dictionary. Only a word of one character is unpaired.
    """
    counts = np.zeros(len(texts), np.int64)
    if len(run) > 1:
        pair_matches = [_match_pattern(texts, run[start : start + 2]) for start in range(len(run) - 1)]
        for index in range(len(run)):
            counts += ~np.any(pair_matches[max(index - 1, 0) : index + 1], axis=0)
    return counts


def _match_pattern(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, pattern))
