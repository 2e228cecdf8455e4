"""Masking and keyed hashing of email addresses and phone numbers."""

import hashlib
import logging
import re
from collections.abc import Callable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Option, join_sentences
from limner.data.identity.keys import EMAIL_PATTERN

logger = logging.getLogger(__name__)

_MOBILE_NUMBER_PATTERN = r"(1[3-9]\d{9}|\+\d{9,13})"
_MIN_MOBILE_NUMBER_FRACTION = 0.9
_FINGERPRINT_BYTES = 16
_USER_ID_SUFFIX_BYTES = 6

_FORMATTED_NUMBER_PATTERN = "|".join(
    (
        r"(?:\(?\+|00)[1-9]\d{0,3}\)?(?:[ -]?\(\d{1,4}\))?(?:[ -]?\d{1,4}[ -]){0,5}[ -]?\d{2,11}",  # +44 7911 123456
        r"\+[1-9]\d{0,2}(?:\.\d{1,4}){2,5}",  # +33.6.12.34.56.78
        r"(?:\+?1[ .-]?)?(?:\(\d{3}\) ?\d{3}[ .-]?|[2-9]\d\d[ .-]\d{3}[ .-])\d{4}",  # (415) 555-0132
        r"(?:86[ -]?)?1[3-9]\d[ .-]?\d{4}[ .-]?\d{4}",  # 139-1234-5678
        r"(?:\(0[1-9]\d{0,3}\) ?|0[1-9]\d{0,3}[ /-])\d{2,8}(?:[ -]\d{2,4}){0,3}",  # 020 7946 0958
        r"0[1-9](?:\.\d\d){4}",  # 06.12.34.56.78
        r"\([1-9]\d\) ?\d{4,5}[ -]\d{4}",  # (11) 91234-5678
    )
)
_PHONE_WORD_PATTERN = r"phone|mobile|(?:\b|_)(?:tel|cell|fax|call)(?:\b|_)|whatsapp|手机|电话|座机|传真|联系方式"
_LABELED_NUMBER_PATTERN = rf"(?:{_PHONE_WORD_PATTERN})[ .:：#号码是为]{{0,4}}\d(?:[ -]?\d){{6,14}}"
_CANDIDATE_PATTERN = f"(?i){_FORMATTED_NUMBER_PATTERN}|{_LABELED_NUMBER_PATTERN}"
# The lookarounds exclude a part of a longer code, number or time, such as ORD-415-555-0132.
_NUMBER_IN_TEXT = re.compile(
    rf"(?:(?P<labeled>{_LABELED_NUMBER_PATTERN})|(?<![\w#$€£¥])(?<!\w-)(?<!\d[.,:])(?:{_FORMATTED_NUMBER_PATTERN}))"
    r"(?![0-9a-wyz_*]|[.:-]\d)",
    re.ASCII | re.IGNORECASE,
)
# Full-width forms, and typographic spaces and dashes, by code point.
_ASCII_EQUIVALENTS = (
    {ord(character) + 0xFEE0: character for character in "0123456789+-.()"}
    | dict.fromkeys((0x00A0, 0x2009, 0x202F, 0x3000), " ")
    | dict.fromkeys((0x2010, 0x2011, 0x2012, 0x2013, 0x2212), "-")
)
_NON_ASCII_NUMBER_PATTERN = rf"\p{{Nd}}[{''.join(map(chr, _ASCII_EQUIVALENTS))}]"
_PHONE_ATTRIBUTE_NAME = re.compile(
    rf"(?:{_PHONE_WORD_PATTERN})[\W_]*(?:number|no|号码?)?[\W_]*\d?\)?$", re.ASCII | re.IGNORECASE
)
_DATE_OR_SERIAL = re.compile(r"\d\d[ /-]\d\d[ -](?:19|20)\d\d\b|(?:19|20)\d\d-\d\d-\d\d|00\d*$")
_PHONE_DIGIT_COUNTS = range(10, 18)
_VISIBLE_LEADING_DIGITS = 3
_VISIBLE_TRAILING_DIGITS = 4
_MIN_HIDDEN_DIGITS = 3


def mask_contact_details(texts: pa.Array) -> pa.Array:
    """Mask the email addresses and phone numbers in `texts`, as in a***@example.com and 139-****-5678."""
    texts = _mask_normalized_contacts(texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts)
    is_candidate = pc.match_substring_regex(texts, f"{_CANDIDATE_PATTERN}|{_NON_ASCII_NUMBER_PATTERN}").fill_null(False)
    if not is_candidate.true_count:
        return texts
    masked_texts = list(map(_mask_numbers, texts.filter(is_candidate).to_pylist()))
    return pc.replace_with_mask(texts, is_candidate, pa.array(masked_texts, texts.type))


def mask_attribute_values(name: str, texts: pa.Array) -> pa.Array:
    """Like `mask_contact_details`, but if the attribute `name` denotes a phone number, mask numbers of any format."""
    texts = mask_contact_details(texts)
    if not _PHONE_ATTRIBUTE_NAME.search(name):
        return texts
    masked_texts = pc.replace_substring_regex(
        texts, r"(?:\p{Nd}[ ().-]{0,2}){3,}((?:\p{Nd}[ .-]?){3}\p{Nd})", r"****\1"
    )
    return pc.if_else(pc.match_substring_regex(texts, r"^(19|20)\d\d-\d\d-\d\d"), texts, masked_texts)


def mask_user_attributes(attributes: Mapping[str, str]) -> dict[str, str]:
    """Like `mask_attribute_values`, for all `attributes` of one user."""
    masked_values = mask_contact_details(pa.array(attributes.values(), pa.string())).to_pylist()
    masked_attributes = dict(zip(attributes, masked_values, strict=True))
    for name in filter(_PHONE_ATTRIBUTE_NAME.search, attributes):
        masked_attributes[name] = mask_attribute_values(name, pa.array([attributes[name]], pa.string()))[0].as_py()
    return masked_attributes


def _mask_numbers(text: str) -> str:
    """Mask the phone numbers in `text`, including those with non-ASCII digits or separators."""
    text = _NUMBER_IN_TEXT.sub(_mask_number, text)
    if text.isascii():
        return text
    masked_text = _NUMBER_IN_TEXT.sub(_mask_number, text.translate(_ASCII_EQUIVALENTS))
    return "".join("*" if masked == "*" else original for original, masked in zip(text, masked_text, strict=True))


def _mask_number(match: re.Match[str]) -> str:
    characters = list(match[0])
    digit_indices = [index for index, character in enumerate(characters) if character.isdigit()]
    if not match["labeled"] and len(digit_indices) not in _PHONE_DIGIT_COUNTS:
        return match[0]
    if _DATE_OR_SERIAL.match(match[0], digit_indices[0]):
        return match[0]
    hidden_end = len(digit_indices) - _VISIBLE_TRAILING_DIGITS
    for index in digit_indices[min(_VISIBLE_LEADING_DIGITS, hidden_end - _MIN_HIDDEN_DIGITS) : hidden_end]:
        characters[index] = "*"
    return "".join(characters)


def _mask_normalized_contacts(texts: pa.Array) -> pa.Array:
    """Mask email addresses and unformatted phone numbers. Stored user ids contain the result, so it must not change."""
    texts = pc.replace_substring_regex(texts, r"([^@\s|:\x22])[^@\s|:]*(@[^@\s|]+\.)", r"\1***\2")
    texts = pc.replace_substring_regex(texts, r"(\+\d{1,5}|\b1[3-9]\d)\d{4}(\d{4})\b", r"\1****\2")
    return pc.replace_substring_regex(texts, r"^(phone:\+?)\d*(\d{4})$", r"\1****\2")


def create_fingerprinter(secret: bytes, digest_size: int = _FINGERPRINT_BYTES) -> Callable[[str], str]:
    """Return a function that maps a string to its hexadecimal BLAKE2b digest, keyed with `secret`."""
    initial_state = hashlib.blake2b(key=secret, digest_size=digest_size)

    def compute_fingerprint(key: str) -> str:
        state = initial_state.copy()
        state.update(key.encode())
        return state.hexdigest()

    return compute_fingerprint


def compute_fingerprints(secret: bytes, keys: pa.Array, digest_size: int = _FINGERPRINT_BYTES) -> pa.Array:
    """Return the keyed hash of each of `keys`. Null and empty keys are unchanged."""
    compute_fingerprint = create_fingerprinter(secret, digest_size)
    return pa.array([key and compute_fingerprint(key) for key in keys.to_pylist()], pa.string())


def are_mobile_numbers(ids: pa.Array | pa.ChunkedArray, prefix: str = "user:") -> bool:
    """Return whether users sign in by mobile number: nearly all numeric `ids` after `prefix` have that format.

    A single match is not enough, because some long serial numbers have the same format by coincidence.
    """

    def count_matches(pattern: str) -> int:
        return int(pc.sum(pc.match_substring_regex(ids, f"^{prefix}{pattern}$"), min_count=0).as_py())

    mobile_count = count_matches(_MOBILE_NUMBER_PATTERN)
    return mobile_count > 0 and mobile_count >= _MIN_MOBILE_NUMBER_FRACTION * count_matches(r"\+?\d+")


def match_private_keys(keys: pa.Array, include_mobile_user_ids: bool = True) -> pa.Array:
    """Return whether each key is an email or phone key or, optionally, a user id that looks like a mobile number."""
    if include_mobile_user_ids:
        return pc.match_substring_regex(keys, f"^(email:|phone:|user:{_MOBILE_NUMBER_PATTERN}$)")
    return pc.or_(pc.starts_with(keys, "email:"), pc.starts_with(keys, "phone:"))


def build_canonical_user_ids(keys: pa.Array, secret: bytes | None, mask_mobile_user_ids: bool = False) -> pa.Array:
    """Return the id that a user gets if each of `keys` is that user's canonical key.

    `user` and `email` keys lose their prefix. With a `secret`, private ids are masked, and a keyed hash is appended to
    keep them distinct.
    """
    user_ids = pc.replace_substring_regex(keys, "^(user|email):", "")
    if secret is None:
        return user_ids
    is_private = match_private_keys(keys, mask_mobile_user_ids)
    if not is_private.true_count:
        return user_ids
    suffixes = compute_fingerprints(secret, keys.filter(is_private), _USER_ID_SUFFIX_BYTES)
    masked_ids = pc.binary_join_element_wise(_mask_normalized_contacts(user_ids.filter(is_private)), suffixes, "#")
    return pc.replace_with_mask(user_ids, is_private, masked_ids)


def mask_user_column(table: pa.Table) -> pa.Table:
    """Mask the private ids in `user`, the first column of `table`.

    This is for output without a workspace, where no secret exists. A sequence number keeps the masked ids distinct
    within `table` only.
    """
    user_ids = table["user"].unique()
    private_patterns = ["^phone:", EMAIL_PATTERN]
    if are_mobile_numbers(user_ids, prefix=""):
        private_patterns.append(f"^{_MOBILE_NUMBER_PATTERN}$")
    private_ids = user_ids.filter(pc.match_substring_regex(user_ids, "|".join(private_patterns)))
    if not len(private_ids):
        return table
    notice = Message("Email addresses and phone numbers are masked.")
    logger.info(join_sentences(notice, Message("To show them, specify {option}.", option=Option("reveal", True))))
    sequence_numbers = pa.array(map(str, range(1, len(private_ids) + 1)))
    masked_ids = pc.binary_join_element_wise(mask_contact_details(private_ids), sequence_numbers, "#")
    replacements = masked_ids.take(pc.index_in(table["user"], private_ids))
    return table.set_column(0, "user", pc.coalesce(replacements, table["user"]))
