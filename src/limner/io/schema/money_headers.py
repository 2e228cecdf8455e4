"""Reads the currency and the unit in the header of a money column: "Total (EUR)", "amount_cents", "金额(分)"."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from limner.io.parsing.currency_symbols import find_currency_codes, normalize_currency

_SCALES_BY_UNIT = {
    "cents": 0.01,
    "cent": 0.01,
    "pence": 0.01,
    "fen": 0.01,
    "分": 0.01,
    "micros": 1e-6,
    "千元": 1e3,
    "万元": 1e4,
}
_SUFFIX_PATTERN = (
    r"(?P<name>.+?)(?:"
    r"\s*[(\[【]\s*(?:in |单位:?\s*)?(?P<bracketed>[^)\]】]+?)\s*[)\]】]"
    r"|(?:[\s_]in)?[\s_/]+(?P<separated>[^\s_/]+)"
    r"|(?<=[a-z])(?:In)?(?P<joined>Cents|Micros|[A-Z]{3}))"
)
_MONEY_NAME_PATTERN = r"(?i)amount|total|price|revenue|sales|spend|value|paid|refund|tax|shipping|额|价|款|费|付"


class MoneyHeader(NamedTuple):
    """The parts of a header.

    Attributes:
        name: The header without its currency or unit.
        currency: The currency, as `normalize_currency` spells it.
        scale: The value of one unit of the column, in the currency's main unit.
    """

    name: str
    currency: str | None = None
    scale: float = 1.0


@lru_cache(maxsize=4096)
def parse_money_header(header: str) -> MoneyHeader:
    """Split a header into its name and a trailing currency or unit, if it has one."""
    match = re.fullmatch(_SUFFIX_PATTERN, unicodedata.normalize("NFKC", header))
    if not match or not re.search(_MONEY_NAME_PATTERN, match["name"]):
        return MoneyHeader(header)
    suffix = match["bracketed"] or match["separated"] or match["joined"]
    if scale := _SCALES_BY_UNIT.get(suffix.casefold()):
        return MoneyHeader(match["name"], scale=scale)
    # Outside brackets, a word is a currency only if it looks like a code. This spares most logs the symbol table.
    may_be_currency = match["bracketed"] or len(suffix) == len("USD") or not (suffix.isascii() and suffix.isalnum())
    if may_be_currency and suffix.casefold() != "all" and find_currency_codes(suffix):
        return MoneyHeader(match["name"], normalize_currency(suffix))
    return MoneyHeader(header)
