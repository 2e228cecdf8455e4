"""Recognizes columns that state a user's consent to marketing, and normalizes their values to "yes" and "no"."""

import re
from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from limner.data.events.record import CONTEXT_PREFIX, TRUE_VALUES
from limner.io.columns import combine_chunks, map_distinct_values, sample_values
from limner.io.schema.column_names import separate_words
from limner.io.schema.identity_headers import MAX_PARSED_NAME_LENGTH
from limner.io.sources.source import RowSource

CONSENT_LABEL = "marketing_consent"

VALUE_SEPARATOR_PATTERN = r"[\s_-]+"
"""The characters that are removed from a lowercase value before it is looked up in `get_consent_by_value`."""

_SUBJECT = "(?:marketing|newsletters?|promotions?|promo|promotional|mailinglist|营销|推广|促销)"
_CHANNEL = "(?:e?mails?|sms|text|邮件|短信)"
_FILLER = (
    "(?:is|has|to|of|for|from|customer|buyer|user|contact|properties|traits|status|state|flag|messages?|offers|"
    "communications?|receive|是否|客户|会员|用户|买家|接收|信息|消息|活动|状态)"
)
_AGREEMENT = (
    "(?:accepts?|accepted|allows?|allowed|agreed?|consent(?:ed)?|permission|opt(?:ed)?in|subscribed?|subscriber|"
    "subscription|signup|同意|接受|允许|愿意|订阅|授权|许可)"
)
_REFUSAL = "(?:opt(?:ed)?out|unsubscribed?|donot|no|退订|已退订|取消订阅|拒绝|拒收|不同意|不接受)"
_NAME = re.compile(f"(?:{_SUBJECT}|{_CHANNEL}|{_FILLER}|{_AGREEMENT}|{_REFUSAL})+")
# "marketing" may be a channel and "subscribed" a paid plan, so most words count only together with another.
_SUFFICIENT_WORDS = re.compile("newsletter|mailinglist|unsubscribe|opt(?:ed)?in|退订|取消订阅|接收营销|donotcontact")
_SMS = re.compile("sms|text|短信")

_TRUE_VALUES = (*TRUE_VALUES, "t", "1.0", "on")
_FALSE_VALUES = ("no", "false", "n", "0", "否", "f", "0.0", "off")
_GRANTED_VALUES = "subscribed optin optedin accepted granted consented agreed 同意 已同意 接受 订阅 已订阅 允许 已授权"
_WITHHELD_VALUES = (
    "notsubscribed neversubscribed unsubscribed optout optedout declined denied revoked withdrawn pending "
    "不同意 未同意 不接受 拒绝 未订阅 退订 已退订 取消订阅 未授权"
)


def find_consent_columns(headers: Iterable[str]) -> list[str]:
    """Return the headers that state consent. Those about text messages count only if there are no others."""
    names = {header: _normalize_header(header) for header in headers}
    matches = [header for header, name in names.items() if _states_consent(name)]
    return [header for header in matches if not _SMS.search(names[header])] or matches


def is_consent_column(source: RowSource, column: str) -> bool:
    """Return whether `column` states consent, by its name and by the values of the first batch."""
    if not find_consent_columns([column]) or column not in find_consent_columns(source.columns):
        return False
    sample = sample_values(source.first_table[column])
    return not len(sample) or bool(parse_consent({column: sample}).null_count < len(sample))


def get_consent_by_value(header: str) -> dict[str, str]:
    """Return "yes" or "no" for each known value of a consent column. In a column such as `unsubscribed`, true is no."""
    is_inverted = re.search(_REFUSAL, _normalize_header(header))
    granted_flags, withheld_flags = (_FALSE_VALUES, _TRUE_VALUES) if is_inverted else (_TRUE_VALUES, _FALSE_VALUES)
    granted = dict.fromkeys([*granted_flags, *_GRANTED_VALUES.split()], "yes")
    return granted | dict.fromkeys([*withheld_flags, *_WITHHELD_VALUES.split()], "no")


def parse_consent(columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> pa.Array:
    """Return "yes", "no" or null for each row of one or more consent `columns`. If they conflict, "no" wins."""
    statements = [_parse_column(header, column) for header, column in columns.items()]
    refusals = [pc.if_else(pc.equal(statement, "no"), statement, None) for statement in statements]
    return pc.coalesce(*refusals, *statements)


def _parse_column(header: str, column: pa.Array | pa.ChunkedArray) -> pa.Array:
    consent_by_value = get_consent_by_value(header)

    def convert_values(text: pa.Array) -> pa.Array:
        values = pc.replace_substring_regex(pc.utf8_lower(text), VALUE_SEPARATOR_PATTERN, "")
        return pa.array(consent_by_value.values()).take(pc.index_in(values, pa.array(consent_by_value.keys())))

    return map_distinct_values(combine_chunks(column), convert_values).values


def _normalize_header(header: str) -> str:
    return separate_words(header.removeprefix(CONTEXT_PREFIX)).replace(" ", "")


def _states_consent(name: str) -> bool:
    if len(name) > MAX_PARSED_NAME_LENGTH or not _NAME.fullmatch(name):
        return False
    if _SUFFICIENT_WORDS.search(name):
        return True
    if re.search(_SUBJECT, name):
        return bool(re.search(f"{_AGREEMENT}|{_REFUSAL}|{_CHANNEL}|status|state", name))
    return bool(re.search(_CHANNEL, name) and re.search(f"{_AGREEMENT}|opt(?:ed)?out|donot|拒收", name))
