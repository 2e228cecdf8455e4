"""Recognizes currency codes, symbols and names, from the tables of price-parser and the Unicode CLDR."""

import re
import unicodedata
from collections import defaultdict
from functools import cache

_MISSING_SYMBOLS = {
    "us$": ("USD",),
    "a$": ("AUD",),
    "c$": ("CAD",),
    "¥": ("CNY",),
    "rmb": ("CNY",),
    "元": ("CNY", "TWD", "HKD", "MOP"),
    "港币": ("HKD",),
    "美金": ("USD",),
    "₽": ("RUB",),
    "₺": ("TRY",),
    "₸": ("KZT",),
    "грн": ("UAH",),
    "rs": ("PKR", "LKR", "NPR"),
}
"""The meanings that the libraries' tables lack."""

_CANONICAL_CODES = {"CNH": "CNY"}


def find_currency_codes(text: str) -> frozenset[str]:
    """Return the ISO 4217 codes that `text` can denote: one for "zł", several for "$", and none for other text.

    A symbol together with a code or another symbol, such as "$ CAD" or "¥元", denotes what both do.
    """
    key = _normalize_symbol(text)
    codes_by_symbol = _load_symbol_table()
    if key in codes_by_symbol:
        return codes_by_symbol[key]
    if key.isascii() and key.isalpha():
        return frozenset()
    for symbol, remainder in ((key[:1], key[1:]), (key[-1:], key[:-1])):
        if symbol in codes_by_symbol and remainder in codes_by_symbol:
            return codes_by_symbol[symbol] & codes_by_symbol[remainder]
    return frozenset()


def normalize_currency(text: str) -> str:
    """Return the ISO 4217 code of `text` if it has exactly one, or else `text` in uppercase."""
    if _is_code(text):
        return text
    codes = find_currency_codes(text)
    return next(iter(codes)) if len(codes) == 1 else unicodedata.normalize("NFKC", text).strip().upper()


def is_single_currency(currency: str) -> bool:
    """Return whether a result of `normalize_currency` denotes one currency, unlike "$"."""
    return _is_code(currency) or len(find_currency_codes(currency)) <= 1


def can_be_same_currency(first: str, second: str) -> bool:
    """Return whether two results of `normalize_currency` can denote the same currency, as "$" and "CAD" can."""
    return first == second or not find_currency_codes(first).isdisjoint(find_currency_codes(second))


def _is_code(text: str) -> bool:
    """Recognize a code by its form, so that most logs do not need the symbol table."""
    return bool(re.fullmatch("[A-Z]{3}", text)) and text not in ("RMB", *_CANONICAL_CODES)


def _normalize_symbol(text: str) -> str:
    return re.sub(r"[\s.\u200e\u200f]", "", unicodedata.normalize("NFKC", text).casefold())


@cache
def _load_symbol_table() -> dict[str, frozenset[str]]:
    # Imported on demand, since most logs name no currency.
    from babel import Locale
    from price_parser._currencies import CURRENCIES

    chinese_names = Locale("zh").currencies
    codes_by_symbol = defaultdict(set, {symbol: set(codes) for symbol, codes in _MISSING_SYMBOLS.items()})
    for code, entry in CURRENCIES.items():
        symbols = [entry["s"], entry["sn"], *entry.get("sn2", [])]
        for symbol in (*symbols, entry["n"], entry["np"], chinese_names.get(code, code)):
            codes_by_symbol[_normalize_symbol(symbol)].add(_CANONICAL_CODES.get(code, code))
    codes_by_symbol |= {code.casefold(): {_CANONICAL_CODES.get(code, code)} for code in CURRENCIES}
    # A single ASCII letter is more often a unit or a multiplier, as in "5K" or "2L".
    return {
        symbol: frozenset(codes) for symbol, codes in codes_by_symbol.items() if not re.fullmatch(r"[a-z-]?", symbol)
    }
