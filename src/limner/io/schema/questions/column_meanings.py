"""Guesses from the words in a header what a column without a role is about.

Unlike the names in `column_names`, these guesses never assign a role. They only lead to a question.
"""

import re
import unicodedata
from enum import Enum, auto

from limner.io.schema.column_names import separate_words
from limner.io.schema.money_headers import parse_money_header


class ColumnMeaning(Enum):
    """What the name of a column suggests."""

    UNRELATED = auto()
    """Something that does not bear on what an order is worth, whatever its values are."""
    AMOUNT = auto()
    PAID_AMOUNT = auto()
    """An amount that may be closer to what was paid than one that is just called "amount"."""
    PAYMENT = auto()
    """The amount, the time or the flag of a payment."""
    REFUND = auto()
    RETURNED_QUANTITY = auto()
    QUANTITY = auto()
    SHIPPING = auto()
    TAX = auto()
    DISCOUNT = auto()
    CANCELLATION = auto()
    CANCELLATION_REASON = auto()
    VALIDITY = auto()
    """A flag that is true for the orders that count."""
    CURRENCY = auto()
    STATUS = auto()
    FULFILLMENT_STATUS = auto()


AMOUNT_MEANINGS = (ColumnMeaning.AMOUNT, ColumnMeaning.PAID_AMOUNT, ColumnMeaning.PAYMENT)


def _build_pattern(words: str, fragments: str = "") -> re.Pattern[str]:
    """Return a pattern for any of the space-separated whole `words`, or of the `fragments` within a word."""
    return re.compile("|".join([rf"\b({'|'.join(words.split())})\b", *fragments.split()]))


_OTHER_SUBJECT = _build_pattern(
    "customer client member membership user account marital employment email sms marketing subscription subscriber "
    "loyalty lifetime ltv clv product stock inventory review risk avs cvc cvv tax vendor seller supplier campaign "
    "average avg previous last first http",
    "婚姻 会员 客户 账[号户] 评价 开票 发票 库存 上架 累计 历史 平均 风控",
)
_PARTY = re.compile(r"^(customer|client|user|member|product|seller|vendor)\b|^(客户|会员)")
"""Before a word for a refund or a cancellation, it says who or what is affected: "customer_refund"."""
_ID_WORDS = r"(id|n[or]?|num(ber|mer|ero)?|cod(e|igo|ice)?|ref|name|nom(bre|e)?|handle|de|do|del|du)*"
_CUSTOMER_ID = re.compile(
    rf"{_ID_WORDS}(kunde?n?|kaufer|klant|klient|cliente?|acheteur|comprador|musteri|customer|buyer|patient)"
    rf"{_ID_WORDS}|(客户|买家|会员|顾客|用户|购买者|注文者).{{0,2}}(名|号|id|code)|(고객|회원|구매자)(번호|명|id)?|клиент|покупатель"
)
_DETAIL = _build_pattern(
    "id ids no number num code reference ref reason note notes comment policy window rate ratio percent pct method "
    "type mode channel gateway terms url by eligible refundable returnable address",
    "单号 编号 原因 理由 备注 率 比例 方式 类型 渠道 地址",
)
_OTHER_QUANTITY = _build_pattern(
    "cost costs cogs fee fees tax taxes vat gst shipping freight delivery postage discount discounts coupon tip tips "
    "profit margin commission income salary balance outstanding credit points list original regular retail msrp rrp "
    "compare base wholesale qty quantity count units items orders purchases visits views weight days installments "
    "sequential score rating spent",
    "成本 利润 毛利 佣金 手续费 服务费 运费 邮费 税额 税费 优惠 折扣 补贴 红包 "
    "积分 余额 收入 原价 标价 吊牌 进价 数量 件数 次数 重量 期数",
)
_REFUND = _build_pattern(
    "return returns returned rma credited iade zwrot",
    "refund chargeback erstatt retour rembours reembols rimbors devoluc estorn возврат 返金 返品 환불 반품 "
    "退款 退货 退费 退单 实退 已退 售后",
)
_QUANTITY = _build_pattern(
    "qty quantity units items pcs pieces count menge anzahl stuck aantal antal cantidad quantidade qtd quantite qte "
    "quantita ilosc adet",
    "数量 件数 个数 수량 количество",
)
_SHIPPING = _build_pattern(
    "shipping freight postage delivery porto port livraison envio frete spedizione",
    "versand verzend доставк 送料 배송비 运费 邮费 配送费 快递费",
)
_TAX = _build_pattern(
    "tax taxes vat [csi]?gst hst mw.?st ust steuer tva iva btw kdv ндс", "impuesto 税额 税费 税金 消费税 부가세"
)
_DISCOUNT = _build_pattern(
    "disc coupons? vouchers? promo promotion rebate markdown remise sconto korting rabat",
    "discount rabatt gutschein descuento desconto скидк 割引 値引 할인 优惠 折扣 折让 立减 满减 减免 抵扣",
)
_DISCOUNTED = _build_pattern("discounted price total subtotal", "价 后")
_NOT_A_CHARGE = _build_pattern("discount discounts date time days zip postcode phone weight before pre", "优惠 补贴 险")
_CANCELLATION = _build_pattern(
    "void voided deleted test fraud fraudulent disputed reversed failed declined rejected invalid unpaid iptal",
    r"cancel \bstorn annul anula отмен キャンセル 취소 取消 作废 删除 测试 无效 刷单 是否关闭",
)
_REASON = _build_pattern("reason", "原因 理由")
_VALIDITY = re.compile(
    r"(is )?(order )?(valid|success(ful)?|succeeded|completed?|live ?mode)|(是否)?(有效|成功|完成)(订单)?"
)
_CURRENCY = _build_pattern("ccy curr moneda moeda devise wahrung waluta valuta", "currency 币种 货币 币别 通货")
_STATUS = _build_pattern(
    "statut etat estado stato situacao durum outcome result stage",
    r"status (order|payment|trade|transaction)\s?state 状态 状態 状況 ステータス 상태 статус 支付结果 交易结果",
)
_FULFILLMENT = _build_pattern("courier shipping shipment delivery logistics", "fulfil 物流 发货 配送 快递")
_PAYMENT = _build_pattern("pay payments", "paid payment 付款 支付")
_MONEY = _build_pattern(
    "amt sum value gmv spend sales price betrag umsatz summe importe valor montant importo kwota",
    "amount revenue betrag preis prix precio preco prezzo 금액 金额 价 价格 额 金 款 сумма",
)
_FINAL_MONEY = _build_pattern(
    "charged collected received captured payable due settled settlement gesamt",
    "实付 实收 应付 应收 成交 结算 折后 到手 合计 总计",
)
_FINAL_QUALIFIER = _build_pattern("net final actual discounted after", "total 实际 总 净")
_TOTAL_ONLY = re.compile(r"((order|line|item|row|invoice|grand|sub|net|final|gross|cart|basket|total|incl|excl)\s?)+")
_WITH_CHARGES = re.compile(
    r"\b(after|with|without|inc|ex|incl|including|excl|excluding) (discounts?|tax|vat|shipping)\b|(优惠|折扣)后"
)


def guess_column_meaning(column: str) -> ColumnMeaning | None:
    """Return what the header `column` suggests, or None if it suggests nothing."""
    name = _list_words(parse_money_header(column).name.replace("#", " no "))
    if _REFUND.search(name) or _CANCELLATION.search(name) or name.startswith("product total"):
        name = _PARTY.sub("", name).strip()
    if _VALIDITY.fullmatch(name):
        return ColumnMeaning.VALIDITY
    if _STATUS.search(name) and not _REFUND.search(name):
        if _OTHER_SUBJECT.search(name):
            return ColumnMeaning.UNRELATED
        return ColumnMeaning.FULFILLMENT_STATUS if _FULFILLMENT.search(name) else ColumnMeaning.STATUS
    if _CURRENCY.search(name) and not _MONEY.search(name) and "rate" not in name:
        return ColumnMeaning.CURRENCY
    describes_payer = bool(_PAYMENT.search(name) and re.search(r"customer|user|客户|会员", name))
    if charge_meaning := _guess_charge_meaning(name):
        return charge_meaning
    if _OTHER_SUBJECT.search(_WITH_CHARGES.sub("", name)) and not describes_payer:
        return ColumnMeaning.UNRELATED
    if _CANCELLATION.search(name) and _REASON.search(name):
        return ColumnMeaning.CANCELLATION_REASON
    if _DETAIL.search(re.sub(r"\b(no|number|num) of\b", "", name)):
        return None
    if _REFUND.search(name):
        return ColumnMeaning.RETURNED_QUANTITY if _QUANTITY.search(name) else ColumnMeaning.REFUND
    if _CANCELLATION.search(name):
        return ColumnMeaning.CANCELLATION
    if _DISCOUNT.search(_WITH_CHARGES.sub("", name)) and not _DISCOUNTED.search(name):
        return ColumnMeaning.DISCOUNT
    return ColumnMeaning.QUANTITY if _QUANTITY.search(name) else _guess_money_meaning(name)


def may_name_customer(column: str) -> bool:
    """Return whether the header `column` is a word for a customer, alone or with a word for an id or a name."""
    return bool(_CUSTOMER_ID.fullmatch(_list_words(column).replace(" ", "")))


def _list_words(name: str) -> str:
    """Return the words of `name` without accents and digits."""
    plain_name = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", name))
    return separate_words(re.sub(r"\d", " ", plain_name))


def _guess_charge_meaning(name: str) -> ColumnMeaning | None:
    if any(pattern.search(name) for pattern in (_WITH_CHARGES, _DETAIL, _NOT_A_CHARGE, _REFUND)):
        return None
    if _TAX.search(name):
        return ColumnMeaning.TAX
    return ColumnMeaning.SHIPPING if _SHIPPING.search(name) else None


def _guess_money_meaning(name: str) -> ColumnMeaning | None:
    remainder, qualifier_count = _WITH_CHARGES.subn("", name)
    remainder = remainder.strip()
    if remainder == "total fee":  # The name of the amount paid in the APIs of WeChat Pay and Alipay.
        return ColumnMeaning.AMOUNT
    if _OTHER_QUANTITY.search(remainder):
        return None
    if _PAYMENT.search(remainder):
        return ColumnMeaning.PAYMENT
    if _FINAL_MONEY.search(remainder) or _TOTAL_ONLY.fullmatch(remainder):
        return ColumnMeaning.PAID_AMOUNT
    if _MONEY.search(remainder):
        is_final = qualifier_count or _FINAL_QUALIFIER.search(remainder)
        return ColumnMeaning.PAID_AMOUNT if is_final else ColumnMeaning.AMOUNT
    return None
