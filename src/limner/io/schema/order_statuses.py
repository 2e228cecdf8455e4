"""Interprets order, payment and after-sale statuses, in English and Chinese.

A status is known only if a pattern matches all of it, so "incomplete" is never mistaken for "complete". A status that
consists of several clauses, such as "已发货，待收货", is known if each clause is.
"""

import re
import unicodedata
from collections.abc import Mapping
from enum import IntFlag, auto
from functools import reduce
from operator import or_
from typing import Literal

from limner.io.schema.action_names import build_action_mapping, normalize_action_value
from limner.io.schema.column_names import simplify_chinese

StatusKind = Literal["order", "payment", "refund"]
"""What a status column describes. It decides the meaning of a bare word such as "pending" or "completed"."""


class OrderState(IntFlag):
    """What statuses say about an order line. The states of several statuses are combined with `|`."""

    PURCHASED = 0
    """Nothing speaks against the purchase."""
    UNPAID = auto()
    CANCELED = auto()
    REFUNDED = auto()
    """Refunded in full, unless a refund amount says otherwise."""
    PARTLY_REFUNDED = auto()
    REFUND_NOT_PAID = auto()
    """A refund was requested, but is still open or was refused."""
    UNKNOWN = auto()


EXCLUDING_STATES = OrderState.UNPAID | OrderState.CANCELED | OrderState.REFUNDED
"""The states in which a line may not count as a purchase."""

TRUE_WORDS = ("1", "true", "t", "yes", "y", "x", "是", "ja", "oui", "sí", "sim")
FALSE_WORDS = ("0", "false", "f", "no", "n", "否", "nein", "nee", "non", "não")

_STATES_BY_PROFILE_VALUE = {
    "purchase": OrderState.PURCHASED,
    "neutral": OrderState.PURCHASED,
    "unpaid": OrderState.UNPAID,
    "cancelled": OrderState.CANCELED,
    "refunded": OrderState.REFUNDED,
}

_CLAUSE_SEPARATOR_PATTERN = r"[,;:/|()\[\]【】、。]| - "

_SUBJECT = r"(wc|order|trade|transaction|payment|charge|invoice|sale|item)*(was|is|hasbeen)?"
_AGENT = r"(order|payment|transaction|by(the)?(buyer|seller|customer|merchant|user|system|admin|bank|taobao))?"
_CHINESE_SUBJECT = r"(订单|交易|买家|卖家|商家|用户|客户|系统|平台|商品)*"
_REFUND = r"(refund|return)"
_CHINESE_REFUND = r"(仅?退款|退货退款|退货|退单|退费)"
_CHINESE_CLAIM = rf"({_CHINESE_REFUND}|售后|维权)"
_CHINESE_PAYMENT = r"(付款|支付|扣款)"
_SHIPMENT_STAGE = r"(ship(ped|ment|ping)?|fulfill?(ed|ment)|dispatch(ed)?|pack(ed|ing)|pickup)"


def _build_pattern(english: list[str], chinese: list[str]) -> str:
    """Return a pattern for any of the phrases, each with an optional subject such as "order" or "买家"."""
    return f"{_SUBJECT}({'|'.join(english)}){_AGENT}|{_CHINESE_SUBJECT}({'|'.join(chinese)})(订?单|交易)?"


_REFUND_PATTERNS = {
    OrderState.PURCHASED: _build_pattern(
        [rf"(no|not|un){_REFUND}(s|ed|requested)?", "none", "exchanged"],
        ["无", "正常", rf"(无|没有|未|未发生)(申请)?{_CHINESE_CLAIM}(申请|记录|或售后取消)?", "已?换货(中|完成|成功)?"],
    ),
    OrderState.REFUNDED: _build_pattern(
        [rf"(fully)?{_REFUND}ed(infull)?", rf"full{_REFUND}", rf"{_REFUND}(completed?|success(ful)?|succeeded|issued)"],
        [rf"(已|已?全[额部]){_CHINESE_REFUND}(成功|完成)?", rf"{_CHINESE_REFUND}已?(成功|完成|完毕)"],
    ),
    OrderState.PARTLY_REFUNDED: _build_pattern(
        [rf"(partial(ly)?|partly)({_REFUND}(ed)?|cancell?ed)"], [rf"已?部分({_CHINESE_REFUND}|取消)(成功|完成)?"]
    ),
    OrderState.REFUND_NOT_PAID: _build_pattern(
        [
            rf"{_REFUND}(request)?(requested|pending|inprogress|rejected|declined|denied|failed|closed|cancell?ed)",
            rf"(pending|awaiting){_REFUND}",
        ],
        [
            rf"{_CHINESE_CLAIM}(申请)?[已被]?(关闭|拒绝|撤销|取消|失败|未成功|驳回|中|处理中|待处理|审核中)",
            rf"(已?经?申请|已?拒绝|取消|撤销|待){_CHINESE_CLAIM}中?",
        ],
    ),
}
"""The phrases about refunds, which mean the same in any column."""

_ORDER_PATTERNS = {
    OrderState.PURCHASED: _build_pattern(
        [
            "(fully|pre|partially)?paid(infull)?|completed?(successfully)?|success(ful)?|succeeded|finished|done|ok",
            "captured|authori[sz]ed|settled|approved|confirmed|invoiced|(?<!payment)processing|processed",
            "(?<=payment)(received|accepted)",
            rf"(partial(ly)?|not(yet)?|un|awaiting|pending|ready(for|to)|tobe)?{_SHIPMENT_STAGE}",
            "(partially)?delivered(tobuyer)?|(outfor|awaiting|pending|in)delivery|delivering|intransit|pickedup",
            "waitsellersendgoods|waitbuyerconfirmgoods",
        ],
        [
            rf"已?{_CHINESE_PAYMENT}?已?(成功|完成)",
            rf"(已|已?部分)({_CHINESE_PAYMENT}|付|结算|成交|确认|结清|完结)([待未](发货|收货|出库))?",
            "正常|有效|等待买家确认|(备货|运输|派送)中",
            "((已|待|未|等待|部分)?(买家|卖家|商家)?(确认)?(发货|出货|收货|签收|评价|配送|出库|送达|自提|提货|核销)中?)+",
        ],
    ),
    OrderState.UNPAID: _build_pattern(
        [
            "(un|not(yet)?|non)(paid|success(ful)?|captured|authori[sz]ed)|failed|failure|declined|denied",
            "(pending|awaiting|waiting(for)?|requires)payment(method)?|waitbuyerpay",
            "(?<=payment)(pending|processing|due|incomplete|not(received|completed))",
            "(checkout)?draft|(?<=wc)(pending|onhold)",
        ],
        [
            rf"(未|待|等待|尚未|没有)(买家)?{_CHINESE_PAYMENT}",
            rf"{_CHINESE_PAYMENT}?(失败|未成功|不成功)",
            rf"{_CHINESE_PAYMENT}(未完成|超时|中)",
        ],
    ),
    OrderState.CANCELED: _build_pattern(
        ["cancel(l?ed)?|void(ed)?|expired|abandoned|deleted|trash|rejected|reversed|chargeback|(?<=trade)closed"],
        [rf"{_CHINESE_PAYMENT}?(超时|自动|主动|手动)*已?(取消|关闭|作废|删除|撤销|失效|过期)", "无效"],
    ),
}

_BARE_WORD_PATTERNS: dict[StatusKind, dict[OrderState, str]] = {
    "order": {},
    "payment": {OrderState.UNPAID: "pending|awaiting|waiting|due|incomplete|未完成|待处理"},
    "refund": {
        OrderState.PURCHASED: "|".join(FALSE_WORDS),
        OrderState.REFUNDED: "|".join(TRUE_WORDS) + "|full|completed?|success(ful)?|succeeded|已?(成功|完成)",
        OrderState.PARTLY_REFUNDED: "partial|部分",
        OrderState.REFUND_NOT_PAID: "requested|pending|open|processing|inprogress|rejected|declined|denied|failed"
        "|cancell?ed|已?(关闭|拒绝|撤销|取消|失败|驳回)|待?(买家|卖家|商家)?(处理|审核)中?|等待(卖家|商家)同意",
    },
}


class StatusResolver:
    """Maps raw statuses to states.

    Args:
        overrides: The `actions` option. A status that it maps to any action but "purchase" is not a purchase.
        profile_statuses: The statuses of a source profile.
    """

    def __init__(self, overrides: Mapping[str, str], profile_statuses: Mapping[str, str]) -> None:
        self._declared_states = {
            _normalize_status(status): _STATES_BY_PROFILE_VALUE[value] for status, value in profile_statuses.items()
        }
        actions = build_action_mapping(overrides)
        for status in overrides:
            is_purchase = actions[normalize_action_value(status)] == "purchase"
            state = OrderState.PURCHASED if is_purchase else OrderState.CANCELED
            self._declared_states[_normalize_status(status)] = state

    def resolve_status(self, status: str, kind: StatusKind) -> OrderState:
        """Return the state that `status` describes in a column of the given `kind`, or `OrderState.UNKNOWN`."""
        state = self._resolve_phrase(status, kind)
        if state is not OrderState.UNKNOWN:
            return state
        clauses = re.split(_CLAUSE_SEPARATOR_PATTERN, unicodedata.normalize("NFKC", status))
        states = [self._resolve_phrase(clause, kind) for clause in clauses if clause.strip()]
        return reduce(or_, states) if states and OrderState.UNKNOWN not in states else OrderState.UNKNOWN

    def _resolve_phrase(self, phrase: str, kind: StatusKind) -> OrderState:
        key = _normalize_status(phrase)
        if key in self._declared_states:
            return self._declared_states[key]
        order_patterns = {} if kind == "refund" else _ORDER_PATTERNS
        for patterns in (_BARE_WORD_PATTERNS[kind], _REFUND_PATTERNS, order_patterns):
            for state, pattern in patterns.items():
                if re.fullmatch(pattern, key):
                    return state
        return OrderState.UNKNOWN


def _normalize_status(status: str) -> str:
    """Remove case, spaces and punctuation. Unlike `normalize_name`, it keeps text in brackets: "Paid (refunded)"."""
    folded_status = simplify_chinese(unicodedata.normalize("NFKC", status).casefold())
    if not re.search(r"[^\W\d]", folded_status):
        return normalize_action_value(folded_status)  # A numeric code keeps its sign.
    return re.sub(r"[\W_]+", "", folded_status)
