"""Interprets the words of a column name: which kind of id the column holds, and whose id it is."""

import re
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from limner.io.schema.column_names import normalize_name, separate_words
from limner.io.schema.identity_names import (
    CUSTOMER_NOUNS,
    ENTITY_NOUNS,
    ID_COLUMN_NAMES,
    NAME_COLUMN_NAMES,
)

MAX_PARSED_NAME_LENGTH = 80
"""A longer column name is a sentence, and would make the patterns of repeated words backtrack."""


class IdKind(Enum):
    """How reliably a column identifies the customer."""

    CUSTOMER_ID = auto()
    RECIPIENT_CONTACT = auto()
    NAME = auto()
    UNKNOWN_OWNER = auto()
    """An id or contact with a word that is not known to refer to the customer or to another party."""


class IdentityHeader(NamedTuple):
    """The meaning of a column name.

    Attributes:
        role: One of `IDENTITY_ROLES`.
        kind: How reliably the column identifies the customer.
        is_qualified: Whether the name has words in addition to a name of `ID_COLUMN_NAMES`.
        group_index: The index of that name's group in `ID_COLUMN_NAMES`.
    """

    role: str
    kind: IdKind
    is_qualified: bool
    group_index: int


def _build_alternation(words: str) -> str:
    return "|".join(words.split())


_CUSTOMER_WORDS = _build_alternation(
    f"{CUSTOMER_NOUNS} user purchaser payer guest visitor subscriber patron consumer 用户 下单人 购买人 订购人 消费者"
)
_NEUTRAL_WORDS = _build_alternation(
    "billing billto bill contact primary main default personal home work cell mobile login registered order checkout "
    "receipt address details info profile data object payload metadata meta properties props traits context attributes "
    "event external loyalty card crm app web wechat shopify stripe woo pos the of "
    "下单 购买 注册 绑定 联系 登录 微信 支付宝 的"
)
_QUALIFIERS = f"(?:{_CUSTOMER_WORDS}|{_NEUTRAL_WORDS})*"
_UNIQUENESS_WORDS = re.compile("unique|master|global|canonical|unified|唯一|统一")
_OTHER_PARTY = re.compile(
    r"\b(seller|merchant|vendor|supplier|cashier|staff|employee|agent|rep|sales ?(rep|person|man)|operator|admin|clerk|"
    r"manager|owner|author|host|driver|courier|carrier|store|shop|company|branch|location|warehouse|support|sender|"
    r"from|^to|referrer|affiliate|partner|(created|updated|modified|approved|sold|served) ?by)"
    r"(?:s?\b|(?=e?mail|phone))|"
    r"卖家|商家|店铺|门店|店员|收银|导购|销售员|业务员|员工|客服|供应商|发货|寄件|发件|快递|配送员|骑手|司机|分销|推广|"
    r"推荐人|操作|团长|达人|主播"
)
_BUYER = re.compile("customer|buyer|shopper|客户|买家|顾客|会员")
_RECIPIENT = re.compile(r"\b(ship|deliver|recipient|receiver|consignee)|收货|收件|配送|提货")
_CONTACT_ROLES = ("email", "phone")


def parse_identity_header(column: str, path: str | None = None) -> IdentityHeader | None:
    """Return the meaning of a column name, or None if it is no id or belongs to another party, such as the seller.

    Args:
        column: The name of the column.
        path: Its dotted path in nested data, which tells whose id a key such as "email" is.
    """
    words = separate_words(path or column)
    if _OTHER_PARTY.search(words) and not _BUYER.search(words):
        return None
    header = _parse_name(normalize_name(column)) or _parse_name(normalize_name(path or ""))
    if header is None or not _RECIPIENT.search(words):
        return header
    return header._replace(kind=IdKind.RECIPIENT_CONTACT) if header.role in _CONTACT_ROLES else None


def claims_uniqueness(column: str) -> bool:
    """Return whether a name, such as customer_unique_id, states that the column has one id per person."""
    return bool(_UNIQUENESS_WORDS.search(column.casefold()))


def names_other_party(column: str) -> bool:
    """Return whether a name refers to someone who is neither the customer nor the recipient."""
    return bool(_OTHER_PARTY.search(separate_words(column)))


def _parse_name(name: str) -> IdentityHeader | None:
    """Interpret a result of `normalize_name`."""
    if header := _get_headers_by_name().get(name):
        return header
    if len(name) > MAX_PARSED_NAME_LENGTH:
        return None
    name = re.sub("(uuid|guid|identifier|ref|reference)(id)?$", "id", _UNIQUENESS_WORDS.sub("", name))
    for pattern, qualified_header in _get_qualified_patterns():
        if pattern.fullmatch(name):
            return qualified_header
    return None


@cache
def _get_headers_by_name() -> dict[str, IdentityHeader]:
    headers: dict[str, IdentityHeader] = {}
    for role, ranked_names in ID_COLUMN_NAMES.items():
        for group_index, group in enumerate(ranked_names):
            headers |= dict.fromkeys(group.split(), IdentityHeader(role, IdKind.CUSTOMER_ID, False, group_index))
    return headers | dict.fromkeys(NAME_COLUMN_NAMES.split(), IdentityHeader("user", IdKind.NAME, False, 0))


@cache
def _get_qualified_patterns() -> list[tuple[re.Pattern[str], IdentityHeader]]:
    """Return the patterns of names with additional words, in the order in which they are tried."""
    patterns = []
    for role, ranked_names in ID_COLUMN_NAMES.items():
        suffix = rf"{_QUALIFIERS}\d?" if role in _CONTACT_ROLES else ""
        for group_index, group in enumerate(ranked_names):
            if names := [name for name in group.split() if name not in f"{ENTITY_NOUNS} {NAME_COLUMN_NAMES}".split()]:
                header = IdentityHeader(role, IdKind.CUSTOMER_ID, True, group_index)
                patterns.append((f"{_QUALIFIERS}(?:{'|'.join(names)}){suffix}", header))
    name_pattern = f"{_QUALIFIERS}(?:{_CUSTOMER_WORDS}|billing|billto)(?:full|display|nick)?(?:name|姓名|名称|昵称)"
    name_pattern += f"|{_QUALIFIERS}(?:nickname|昵称)"
    patterns.append((name_pattern, IdentityHeader("user", IdKind.NAME, True, 0)))
    for role in _CONTACT_ROLES:
        names_pattern = _build_alternation(
            " ".join(name for name in " ".join(ID_COLUMN_NAMES[role]).split() if name != "tel")
        )
        patterns.append((f".+(?:{names_pattern})", IdentityHeader(role, IdKind.UNKNOWN_OWNER, True, 0)))
    account_pattern = f".*(?:{_CUSTOMER_WORDS})(?:id|编号|账号|帐号)"
    patterns.append((account_pattern, IdentityHeader("user", IdKind.UNKNOWN_OWNER, True, 0)))
    return [(re.compile(pattern), header) for pattern, header in patterns]
