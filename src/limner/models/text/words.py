"""Splits item text into words, and merges their inflections."""

import html
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

import regex

from limner.models.text.stop_words import (
    CHINESE_FILLER_PATTERN,
    CHINESE_PRODUCT_SUFFIXES,
    CHINESE_RETAIL_WORDS,
    CHINESE_UNIT_PATTERN,
    STOP_WORDS,
)

MAX_TEXT_LENGTH = 1_000
"""The number of characters that are read from one attribute of one item."""

PHRASE_BREAK = ""
"""The token that replaces punctuation, numbers, codes and stop words."""

_MAX_MARKUP_LENGTH = 10 * MAX_TEXT_LENGTH
_MAX_WORD_LENGTH = 30
_MIN_INFLECTED_LENGTH = 4
_CACHE_SIZE = 2**16
_PUNCTUATION = ',.;:!?()[]"'

_MARKUP = regex.compile(r"<(style|script)\b.*?(?:</\1>|$)|</?[a-zA-Z][^<>]*>", regex.DOTALL)
_ADDRESS = regex.compile(r"://|^www\.|\w@\w+\.|\.(?:jpe?g|png|gif|webp|html?|com)\b")
_FREE_OF = regex.compile(r"\b(oil|sugar|gluten|fat|dairy|fragrance|alcohol|sulfate|paraben|caffeine|bpa|hands) free\b")
_HAN = regex.compile(r"\p{Han}")
_CHINESE_NOISE = regex.compile(rf"{CHINESE_FILLER_PATTERN}|(?<=\d){CHINESE_UNIT_PATTERN}")
_LETTER = r"[[\p{L}\p{M}]--\p{Han}]"
_TOKEN = regex.compile(
    r"(?:[a-z]{1,2}-\d+|[a-z]{3}-\d{3,}\b)"  # The letters of a code such as "ab-12" are not a word.
    rf"|(?P<chinese>(?:t(?=恤)|u(?=盘))?\p{{Han}}+)"
    rf"|(?P<word>(?:[a-z]-(?=[a-z]{{3}}))?(?:(?!t恤|u盘){_LETTER}|\d)+(?:-free\b)?)"
    r"|[^-]",
    regex.VERSION1,
)
_VERSIONED_WORD = regex.compile(r"([a-z]{5,})\d\d?")
_APOSTROPHE = regex.compile(r"['’`]s\b|['’`]")
# The part-of-speech tags of numerals, measure words, pronouns, prepositions, conjunctions, particles and adverbs.
_CHINESE_FUNCTION_TAGS = tuple("mqrpcuyed")
_CHINESE_RETAIL_WORD = regex.compile(r"(\L<words>)", words=CHINESE_RETAIL_WORDS)  # The longest word matches.
_CHINESE_NEGATIONS = frozenset("不无防免抗")
_CHINESE_QUANTIFIERS = frozenset("一二两三四五六七八九十百千万几半每整单多这那厘毫")
_TRANSLITERATION_TAG = "nrt"
_IRREGULAR_PLURALS = {
    "knives": "knife",
    "shelves": "shelf",
    "scarves": "scarf",
    "loaves": "loaf",
    "halves": "half",
    "children": "child",
    "childrens": "child",
    "women": "woman",
    "womens": "woman",
    "men": "man",
    "mens": "man",
    "feet": "foot",
    "teeth": "tooth",
    "mice": "mouse",
    "lenses": "lens",
}
_UNINFLECTED_WORDS = frozenset(("lens", "news", "shorts", "tights"))


def split_tokens(text: str) -> Iterator[str]:
    """Return the lowercase words of `text` in order, with `PHRASE_BREAK` wherever something else separates them."""
    text = text[:_MAX_MARKUP_LENGTH]
    if "<" in text:
        text = _MARKUP.sub(" . ", text)
    text = unicodedata.normalize("NFKC", html.unescape(text[:MAX_TEXT_LENGTH]).replace("™", " ")).lower()
    if " free" in text:
        text = _FREE_OF.sub(r"\1-free", text)
    return chain.from_iterable(map(_split_chunk, text.split()))


def split_words(text: str) -> list[str]:
    """Return the lowercase words of `text`, without numbers, codes, units and stop words."""
    return [token for token in split_tokens(text) if token != PHRASE_BREAK]


def stem_word(word: str) -> str:
    """Return a key that the singular and the plural of an English `word` share. It need not be a word itself."""
    word = _IRREGULAR_PLURALS.get(word, word)
    if len(word) < _MIN_INFLECTED_LENGTH or word in _UNINFLECTED_WORDS:
        return word
    if word.endswith("s") and not word.endswith(("ss", "us")):
        word = word[:-1]
    if word.endswith(("sse", "xe", "che", "she", "oe", "ie")) and len(word) >= _MIN_INFLECTED_LENGTH:
        return word[:-1]
    if word.endswith("y") and word[-2] not in "aeou" and len(word) >= _MIN_INFLECTED_LENGTH:
        return f"{word[:-1]}i"
    return word


def is_chinese(text: str) -> bool:
    """Return whether `text` has a Chinese character."""
    return not text.isascii() and _HAN.search(text) is not None


@lru_cache(_CACHE_SIZE)
def _split_chunk(chunk: str) -> tuple[str, ...]:
    """Return the tokens of a string without whitespace."""
    word = chunk.strip(_PUNCTUATION)
    if word.isascii() and word.isalnum():  # Most chunks, which need no regular expression.
        prefix = (PHRASE_BREAK,) if chunk[0] in _PUNCTUATION else ()
        suffix = (PHRASE_BREAK,) if chunk[-1] in _PUNCTUATION else ()
        return (*prefix, _filter_word(word), *suffix)
    if _ADDRESS.search(chunk) and not is_chinese(chunk):
        return (PHRASE_BREAK,)
    tokens = []
    for match in _TOKEN.finditer(_CHINESE_NOISE.sub(",", _APOSTROPHE.sub("", chunk))):
        if match.lastgroup == "chinese":
            tokens += _segment_chinese(match[0])
        else:
            tokens.append(_filter_word(match[0]) if match.lastgroup else PHRASE_BREAK)
    return tuple(tokens) or (PHRASE_BREAK,)


def _filter_word(word: str) -> str:
    """Return `word` without a version number, as in "iphone15", or `PHRASE_BREAK` for a code or a stop word."""
    if word[-1].isdigit() and word[:2].isalpha() and (match := _VERSIONED_WORD.fullmatch(word)):
        word = match[1]
    if not 1 < len(word) <= _MAX_WORD_LENGTH or word in STOP_WORDS:
        return PHRASE_BREAK
    is_word = word.isalpha() or (word[0].isalpha() and not any(map(str.isdigit, word)))
    return word if is_word else PHRASE_BREAK


def _segment_chinese(text: str) -> list[str]:
    tokens: list[str] = []
    for index, part in enumerate(_CHINESE_RETAIL_WORD.split(text)):
        if index % 2:
            tokens.append(part)
        elif part:
            tokens += (
                word.lower() if _is_content_word(word, tag) else PHRASE_BREAK for word, tag in _tag_compounds(part)
            )
    return tokens


def _tag_compounds(text: str) -> list[tuple[str, str]]:
    """Return the words of `text` with their part-of-speech tags, after joining the parts of each compound."""
    import rjieba  # Loading its dictionary takes 0.15 seconds and 40 MB.

    words: list[tuple[str, str]] = []
    for word, tag in rjieba.tag(text.upper()):  # The dictionary spells "T恤" and "U盘" in uppercase.
        if words and _is_compound(*words[-1], word, tag):
            words[-1] = (words[-1][0] + word, "n")
        else:
            words.append((word, tag))
    return words


def _is_compound(first: str, first_tag: str, second: str, second_tag: str) -> bool:
    """Return whether two adjacent words are one that the dictionary lacks, such as "手机壳" or "不掉色"."""
    if max(len(first), len(second)) > 2 or first in STOP_WORDS or second in STOP_WORDS:
        return False
    if first in _CHINESE_NEGATIONS:
        return True
    if len(second) == 1:
        return second in CHINESE_PRODUCT_SUFFIXES and _is_content_word(first, first_tag)
    return len(first) == 1 and second_tag == _TRANSLITERATION_TAG and _is_content_word(first, first_tag)


def _is_content_word(word: str, tag: str) -> bool:
    if word in STOP_WORDS:
        return False
    if len(word) == 1:
        return tag.startswith("n")
    # The dictionary tags some products, such as "大米", as quantities or adverbs.
    is_product = word.endswith(CHINESE_PRODUCT_SUFFIXES) and word[-2] not in _CHINESE_QUANTIFIERS
    return is_product or not tag.startswith(_CHINESE_FUNCTION_TAGS)
