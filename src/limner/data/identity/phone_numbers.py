"""Normalization of phone numbers to E.164, with the numbering plans of the `phonenumbers` package.

The plans are regular expressions, so Arrow applies them to whole columns. Only the numbers that need rewriting, such as
"+44 (0)20 7946 0958", are parsed one by one.
"""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from phonenumbers import PhoneNumber

_CHINA_CALLING_CODE = 86
_NORTH_AMERICA_CALLING_CODE = 1
_MIN_DISTINCTIVE_DIGITS = 9
"""Shorter national numbers of two countries are too often equal by coincidence."""

_SEPARATOR_PATTERN = r"[\s()./\x{2010}-\x{2015}\x{2212}-]"
_NUMBER_PATTERN = r"^\+?\d{7,19}$"
_PLACEHOLDER_PATTERN = r"^\+?(\d{0,6}|\d{16,}|\d{0,4}(0{8,}|1{8,}|8{8,}|9{8,})|\d{0,2}123456789\d{0,2}|8613800138000)$"
_NORTH_AMERICAN_GROUPING_PATTERN = r"^(1[\s.-]*)?(\([2-9]\d\d\)\s*|[2-9]\d\d[\s.-])\d{3}[\s.-]\d{4}$"
_NULL_STRING = pa.scalar(None, pa.string())


class _Interpretation(NamedTuple):
    """Parallel arrays for raw phone numbers.

    Attributes:
        digits: The raw number without separators, with "+" if it is in international format.
        evident_numbers: The E.164 number if the format or the default region determines it, else null.
        numbers: `evident_numbers`, completed by the most likely reading. Invalid numbers are null.
    """

    digits: pa.Array
    evident_numbers: pa.Array
    numbers: pa.Array


@cache
def get_calling_code(timezone: str) -> int | None:
    """Return the calling code of the country of an IANA `timezone`, or None if it has no country, as UTC."""
    if timezone == "UTC":
        return None
    import phonenumbers  # Both imports are deferred to keep start-up fast.
    from babel.core import get_global

    canonical_timezone = get_global("zone_aliases").get(timezone, timezone)
    return phonenumbers.country_code_for_region(get_global("zone_territories").get(canonical_timezone, "")) or None


def normalize_phone_numbers(texts: pa.Array, calling_code: int | None) -> pa.Array:
    """Return E.164 numbers, or only the digits where the country is unknown, with null for invalid numbers.

    Args:
        texts: Phone numbers in any format, with ASCII digits.
        calling_code: The calling code of the default region.
    """
    return _interpret_numbers(texts, calling_code).numbers


def find_equivalent_numbers(texts: pa.Array, calling_code: int | None) -> tuple[pa.Array, pa.Array]:
    """Pair each number of uncertain country with the only international number in `texts` that has its digits.

    Returns:
        Two parallel arrays of results of `normalize_phone_numbers`.
    """
    digits, evident_numbers, numbers = _interpret_numbers(texts, calling_code)
    international_numbers = numbers.filter(pc.starts_with(digits, "+")).drop_null().unique()
    is_uncertain = pc.and_(
        pc.and_(evident_numbers.is_null(), numbers.is_valid()), pc.invert(pc.is_in(numbers, international_numbers))
    )
    if not len(international_numbers) or not is_uncertain.true_count:
        return numbers[:0], numbers[:0]

    national_spellings = pc.replace_substring_regex(international_numbers, rf"^\+({_get_calling_code_pattern()})0?", "")
    spellings = pa.concat_arrays([national_spellings, pc.utf8_ltrim(international_numbers, "+")]).dictionary_encode()
    is_unique = np.bincount(spellings.indices)[np.asarray(spellings.indices)] == 1
    is_usable = is_unique & (np.asarray(pc.binary_length(spellings.dictionary_decode())) >= _MIN_DISTINCTIVE_DIGITS)
    indices = pc.index_in(
        pc.utf8_ltrim(digits.filter(is_uncertain), "0"), spellings.dictionary_decode().filter(is_usable)
    )
    matches = pa.concat_arrays([international_numbers] * 2).filter(is_usable).take(indices)
    return numbers.filter(is_uncertain).filter(matches.is_valid()), matches.drop_null()


def format_national_numbers(numbers: list[str]) -> list[str]:
    """Return the national format of those `numbers` that are in E.164 format and have a known calling code."""
    import phonenumbers  # deferred to keep start-up fast

    parsed_numbers = filter(None, map(_parse_international_number, numbers))
    return [phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.NATIONAL) for number in parsed_numbers]


def normalize_for_tombstones(texts: pa.Array, calling_code: int | None) -> pa.Array:
    """Normalize without numbering plans. Stored tombstones hold hashes of these results, so the rules are frozen."""
    china_prefix = "(?:86)?" if calling_code in (None, _CHINA_CALLING_CODE) else "86"
    substitutions = [
        (r"^(\(?\+\d[\d\s)-]*)\(0\)", r"\1"),
        (r"[\s()./-]", ""),
        (r"^00", "+"),
        (rf"^{china_prefix}(1[3-9]\d{{9}})$", r"+86\1"),
    ]
    if calling_code in (None, _NORTH_AMERICA_CALLING_CODE):
        substitutions.append((r"^1?([2-9]\d\d[2-9]\d{6})$", r"+1\1"))
    if calling_code is not None:
        substitutions.append((r"^0?([1-9]\d{6,11})$", rf"+{calling_code}\1"))
    for pattern, replacement in substitutions:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return _keep_matches(texts, _NUMBER_PATTERN)


def _interpret_numbers(texts: pa.Array, calling_code: int | None) -> _Interpretation:
    digits = pc.replace_substring_regex(texts, r"^(\(?\+\d[\d\s)-]*)\(0\)", r"\1")  # the trunk prefix in "+44 (0)20"
    digits = pc.replace_substring_regex(digits, rf"^(?i:tel:|')|{_SEPARATOR_PATTERN}", "")
    exit_code_pattern = r"^(00|011)" if calling_code == _NORTH_AMERICA_CALLING_CODE else "^00"
    digits = _keep_matches(pc.replace_substring_regex(digits, exit_code_pattern, "+"), _NUMBER_PATTERN)
    if digits.null_count == len(digits):
        return _Interpretation(digits, digits, digits)

    numbers = _remove_trunk_prefixes(_keep_matches(digits, r"^\+"))
    # The grouping 1-415-555-0132 tells a North American number from the Chinese mobile number 141 5555 0132.
    grouped_digits = pc.if_else(pc.match_substring_regex(texts, _NORTH_AMERICAN_GROUPING_PATTERN), digits, _NULL_STRING)
    numbers = _complete_numbers(numbers, grouped_digits, _NORTH_AMERICA_CALLING_CODE, r"1(\d{10})")
    if calling_code is not None:
        numbers = _complete_valid_numbers(numbers, digits, calling_code, is_mobile_only=True)
    numbers = _complete_numbers(numbers, grouped_digits, _NORTH_AMERICA_CALLING_CODE, r"(\d{10})")
    # Without its trunk prefix, a Chinese landline number is more likely a North American number.
    if calling_code is not None and calling_code != _CHINA_CALLING_CODE:
        numbers = _complete_valid_numbers(numbers, digits, calling_code)
    evident_numbers = numbers

    numbers = _complete_valid_numbers(numbers, digits, _CHINA_CALLING_CODE, is_mobile_only=True)
    numbers = _complete_valid_numbers(numbers, digits, _NORTH_AMERICA_CALLING_CODE)
    if calling_code in (None, _CHINA_CALLING_CODE):  # a mobile prefix that is newer than the numbering plan
        numbers = _complete_numbers(numbers, digits, _CHINA_CALLING_CODE, r"(?:86)?(1[3-9]\d{9})")
    if calling_code is not None:
        numbers = _complete_numbers(numbers, digits, calling_code, r"0?([1-9]\d{6,11})")
    numbers = pc.coalesce(numbers, digits)
    numbers = pc.if_else(pc.match_substring_regex(numbers, _PLACEHOLDER_PATTERN), _NULL_STRING, numbers)
    return _Interpretation(digits, evident_numbers, numbers)


def _complete_valid_numbers(
    numbers: pa.Array, digits: pa.Array, calling_code: int, is_mobile_only: bool = False
) -> pa.Array:
    """Fill the nulls of `numbers` where `digits` are valid in the numbering plan of `calling_code`."""
    return _complete_numbers(numbers, digits, calling_code, _get_national_pattern(calling_code, is_mobile_only))


def _complete_numbers(numbers: pa.Array, digits: pa.Array, calling_code: int, pattern: str) -> pa.Array:
    """Fill the nulls of `numbers` where `digits` match `pattern`, whose first group is the national number."""
    is_pending = pc.and_(numbers.is_null(), digits.is_valid())
    if not is_pending.true_count:
        return numbers
    matches = _keep_matches(digits.filter(is_pending), f"^{pattern}$")
    completed_numbers = pc.replace_substring_regex(matches, f"^{pattern}$", rf"+{calling_code}\1")
    return pc.replace_with_mask(numbers, is_pending, completed_numbers)


def _remove_trunk_prefixes(numbers: pa.Array) -> pa.Array:
    """Remove a zero after the calling code, unless it belongs to the number, as in Italy."""
    has_zero = pc.match_substring_regex(numbers, rf"^\+({_get_calling_code_pattern()})0").fill_null(False)
    if not has_zero.true_count:
        return numbers
    import phonenumbers  # deferred to keep start-up fast

    parsed_numbers = map(_parse_international_number, numbers.filter(has_zero).to_pylist())
    e164_format = phonenumbers.PhoneNumberFormat.E164
    replacements = [number and phonenumbers.format_number(number, e164_format) for number in parsed_numbers]
    return pc.replace_with_mask(numbers, has_zero, pa.array(replacements, pa.string()))


def _parse_international_number(number: str) -> "PhoneNumber | None":
    import phonenumbers  # deferred to keep start-up fast

    try:
        return phonenumbers.parse(number)
    except phonenumbers.NumberParseException:
        return None


@cache
def _get_calling_code_pattern() -> str:
    import phonenumbers  # deferred to keep start-up fast

    return "|".join(map(str, phonenumbers.COUNTRY_CODE_TO_REGION_CODE))


@cache
def _get_national_pattern(calling_code: int, is_mobile_only: bool) -> str:
    """Return a pattern for the valid numbers of `calling_code` without "+". Its first group is the national number."""
    import phonenumbers  # deferred to keep start-up fast

    prefixes = {str(calling_code)}
    patterns: dict[str, None] = {}
    for region in phonenumbers.region_codes_for_country_code(calling_code):
        if plan := phonenumbers.PhoneMetadata.metadata_for_region(region):
            prefixes.add(plan.national_prefix or "")
            for description in [plan.mobile] if is_mobile_only else [plan.mobile, plan.fixed_line]:
                if description and description.national_number_pattern:
                    patterns[description.national_number_pattern] = None
    prefix_pattern = "|".join(sorted(prefixes))
    return f"(?:{prefix_pattern})??({'|'.join(patterns)})"


def _keep_matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, _NULL_STRING)
