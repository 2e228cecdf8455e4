"""Renders one order as the rows or JSON records of each platform's export.

Where a platform states no buyer or no refund amount, a column is added, as an analyst would join it.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from zoneinfo import ZoneInfo

from tests.io.source_profiles.order_book import Order

Records = Iterator[dict[str, object]]

RENDERERS: dict[str, tuple[str, Callable[[Order], Records]]] = {}
"""The file suffix and the renderer of each profile."""


def register(profile: str, suffix: str = "csv"):
    return lambda render: RENDERERS.setdefault(profile, (suffix, render))[1]


def format_money(cents: int) -> str:
    return f"{cents / 100:.2f}"


def format_total(order: Order, *attributes: str) -> str:
    return format_money(order.sum_lines(*attributes))


def get_taobao_fields(order: Order) -> dict[str, object]:
    return {
        "买家会员名": order.account,
        "订单状态": order.select("交易成功", "等待买家付款", "交易关闭", "交易关闭", "卖家已发货，等待买家确认"),
        "订单创建时间": order.china_time,
        "订单付款时间": order.select(order.china_time, "", "", order.china_time, order.china_time),
    }


@register("taobao_orders")
def render_taobao_orders(order: Order) -> Records:
    total = format_total(order, "amount", "shipping")
    yield get_taobao_fields(order) | {
        "订单编号": f'="{order.number}"',
        "买家应付货款": format_total(order, "amount"),
        "买家应付邮费": format_total(order, "shipping"),
        "总金额": total,
        "买家实际支付金额": order.select(total, "0.00", "0.00", total, total),
        "收货人姓名": "张三",
        "联系手机": "'13900001111",
        "宝贝标题": "，".join(line.title for line in order.lines),
        "宝贝种类": len(order.lines),
        "宝贝总数量": order.sum_lines("quantity"),
        "退款金额": format_money(order.compute_refund("shipping")),
    }


@register("taobao_items")
def render_taobao_items(order: Order) -> Records:
    for line in order.lines:
        yield get_taobao_fields(order) | {
            "子订单编号": f"{order.number}{line.sku[1:]}",
            "主订单编号": order.number,
            "商品标题": line.title,
            "商品价格": format_money(line.price),
            "购买数量": line.quantity,
            "商品属性": "颜色分类:白色",
            "商家编码": line.sku,
            "买家应付货款": format_money(line.amount),
            "买家实付金额": format_money(line.amount),
            "退款状态": "退款成功" if line.refund else "没有申请退款",
            "退款金额": format_money(line.refund) if line.refund else "无退款申请",
        }


@register("jd")
def render_jd(order: Order) -> Records:
    balance = 100 * (order.number % 2)
    for line in order.lines:
        yield {
            "订单号": order.number,
            "商品ID": line.sku,
            "商品名称": line.title,
            "订购数量": line.quantity,
            "下单时间": order.china_time,
            "京东价": format_money(line.price),
            "订单金额": format_total(order, "list_amount"),
            "结算金额": format_total(order, "amount"),
            "余额支付": format_money(balance),
            "应付金额": format_money(order.sum_lines("amount", "shipping") - balance),
            "订单状态": order.select("完成", "等待付款", "(删除)等待出库", "(删除)等待确认收货", "(锁定)等待确认收货"),
            "订单类型": "销售订单",
            "下单帐号": order.account,
            "客户姓名": "张三",
            "联系电话": "1******0001",
            "运费金额": format_total(order, "shipping"),
            "退款金额": format_money(order.compute_refund("shipping")),
        }


@register("pinduoduo")
def render_pinduoduo(order: Order) -> Records:
    for line in order.lines:
        yield {
            "商品": line.title,
            "订单号": f"240301-{order.number}",
            "订单状态": order.select("已收货", "待支付", "已取消", "已发货，退款成功", "已发货，待收货"),
            "商品总价(元)": format_money(line.list_amount),
            "邮费(元)": format_money(line.shipping),
            "店铺优惠折扣(元)": "0.00",
            "平台优惠折扣(元)": format_money(line.discount),
            "用户实付金额(元)": format_money(line.amount + line.shipping),
            "商家实收金额(元)": format_money(line.list_amount + line.shipping),
            "商品数量(件)": line.quantity,
            "商品id": line.sku,
            "售后状态": "退款成功" if line.refund else "无售后或售后取消",
            "订单成交时间": order.select(order.china_time, "", "", order.china_time, order.china_time),
            "买家ID": order.account,
            "退款金额": format_money(line.refund + (line.shipping if order.state == "refunded" else 0)),
        }


@register("douyin")
def render_douyin(order: Order) -> Records:
    for line in order.lines:
        yield {
            "主订单编号": f"\t{order.number}",
            "子订单编号": f"\t{order.number}{line.sku[1:]}",
            "选购商品": line.title,
            "商品数量": line.quantity,
            "商品ID": line.sku,
            "商品单价": format_money(line.price),
            "订单应付金额": format_money(line.amount + line.shipping),
            "运费": format_money(line.shipping),
            "优惠总金额": format_money(line.discount),
            "平台优惠": f"新人券-{format_money(line.discount)}" if line.discount else "-",
            "收件人手机号": "1**********",
            "订单提交时间": order.china_time,
            "订单状态": order.select("已完成", "待支付", "已关闭", "已完成", "已发货"),
            "达人ID": 7,
            "售后状态": "退款成功" if line.refund else "-",
            "买家ID": order.account,
            "退款金额": format_money(line.refund) if order.state == "partly_refunded" else "",
        }


def get_youzan_fields(order: Order) -> dict[str, object]:
    return {
        "订单号": f"E{order.number}",
        "订单状态": order.select("交易完成", "待付款", "交易关闭", "交易关闭", "已发货"),
        "订单创建时间": order.china_time,
        "订单实付金额": format_total(order, "amount", "shipping"),
        "运费": format_total(order, "shipping"),
        "收货人手机号/提货人手机号": "13900001111",
        "买家昵称": "小满",
        "买家手机号": f"1392745{order.buyer}186",
    }


@register("youzan_orders")
def render_youzan_orders(order: Order) -> Records:
    yield get_youzan_fields(order) | {
        "全部商品名称": ";".join(f"{line.title}({line.quantity}件)" for line in order.lines),
        "商品种类数": len(order.lines),
        "订单已退款金额": format_money(order.compute_refund("shipping")),
    }


@register("youzan_items")
def render_youzan_items(order: Order) -> Records:
    for line in order.lines:
        yield get_youzan_fields(order) | {
            "商品名称": line.title,
            "商品ID": line.sku,
            "商品单价": format_money(line.price),
            "商品数量": line.quantity,
            "商品实际成交金额": format_money(line.amount),
            "商品退款状态": "退款成功" if line.refund else "",
            "商品已退款金额": format_money(line.refund),
        }


@register("shopify")
def render_shopify(order: Order) -> Records:
    order_fields = {
        "Financial Status": order.select("paid", "pending", "paid", "refunded", "partially_refunded"),
        "Fulfillment Status": "unfulfilled",
        "Currency": "USD",
        "Subtotal": format_total(order, "amount"),
        "Shipping": format_total(order, "shipping"),
        "Taxes": format_total(order, "tax"),
        "Total": format_total(order, "amount", "shipping", "tax"),
        "Discount Amount": format_total(order, "discount"),
        "Billing Name": "Alex Doe",
        "Shipping Phone": "+14155550132",
        "Cancelled at": f"{order.utc_time} +0000" if order.state == "cancelled" else "",
        "Refunded Amount": format_money(order.compute_refund("shipping", "tax")),
        "Device ID": "5",
        "Id": order.number * 7,
    }
    for line in order.lines:
        yield {
            "Name": f"#{order.number}",
            "Email": order.email,
            "Created at": f"{order.time.astimezone(ZoneInfo('America/New_York')):%Y-%m-%d %H:%M:%S %z}",
            "Lineitem quantity": line.quantity,
            "Lineitem name": line.title,
            "Lineitem price": format_money(line.price),
            "Lineitem sku": "" if line.sku == "S0" else line.sku,
        } | (order_fields if line is order.lines[0] else dict.fromkeys(order_fields, ""))


@register("shopify_api", "json")
def render_shopify_api(order: Order) -> Records:
    refund = order.compute_refund("shipping", "tax")
    record = {
        "id": order.number * 7,
        "name": f"#{order.number}",
        "user_id": 55,  # The member of staff.
        "created_at": order.time.isoformat(),
        "cancelled_at": order.time.isoformat() if order.state == "cancelled" else None,
        "test": False,
        "email": order.email,
        "customer": {"id": order.buyer, "email": order.email, "created_at": "2020-01-01T00:00:00Z"},
        "currency": "USD",
        "financial_status": order.select("paid", "pending", "paid", "refunded", "partially_refunded"),
        "total_price": format_total(order, "amount", "shipping", "tax"),
        "total_tax": format_total(order, "tax"),
        "total_discounts": format_total(order, "discount"),
        "total_shipping_price_set": {"shop_money": {"amount": format_total(order, "shipping")}},
        "refunds": [{"id": 1, "transactions": [{"kind": "refund", "amount": format_money(refund)}]}] if refund else [],
        "line_items": [
            {"id": 9, "sku": line.sku, "name": line.title, "quantity": line.quantity, "price": format_money(line.price)}
            for line in order.lines
        ],
    }
    yield record
    yield record | {"id": order.number, "name": f"#T{order.number}", "test": True}


def get_woocommerce_status(order: Order) -> object:
    return order.select("completed", "on-hold", "cancelled", "refunded", "processing")


@register("woocommerce_orders")
def render_woocommerce_orders(order: Order) -> Records:
    row = {
        "id": order.number,
        "status": f"wc-{get_woocommerce_status(order)}",
        "currency": "USD",
        "type": "shop_order",
        "tax_amount": format_total(order, "tax"),
        "total_amount": format_total(order, "amount", "tax"),
        "customer_id": order.buyer if order.buyer % 2 else 0,
        "billing_email": order.email,
        "date_created_gmt": order.utc_time,
        "parent_order_id": 0,
    }
    yield row
    if refund := order.compute_refund("tax"):
        yield row | {
            "id": order.number + 1000,
            "status": "wc-completed",
            "type": "shop_order_refund",
            "tax_amount": format_money(order.sum_lines("refund") - refund),
            "total_amount": format_money(-refund),
            "customer_id": "",
            "billing_email": "",
            "date_created_gmt": f"{order.time + timedelta(hours=1):%Y-%m-%d %H:%M:%S}",
            "parent_order_id": order.number,
        }


@register("woocommerce_api", "json")
def render_woocommerce_api(order: Order) -> Records:
    refund = order.compute_refund("shipping", "tax")
    yield {
        "id": order.number,
        "status": get_woocommerce_status(order),
        "currency": "USD",
        "date_created": order.china_time.replace(" ", "T"),
        "date_created_gmt": order.utc_time.replace(" ", "T"),
        "discount_total": format_total(order, "discount"),
        "shipping_total": format_total(order, "shipping"),
        "total": format_total(order, "amount", "shipping", "tax"),
        "total_tax": format_total(order, "tax"),
        "customer_id": order.buyer if order.buyer % 2 else 0,
        "billing": {"email": order.email, "phone": ""},
        "shipping": {"phone": "+14155550132"},
        "meta_data": [{"id": 1, "key": "is_vat_exempt", "value": "no"}],
        "shipping_lines": [{"id": 2, "method_title": "Flat rate", "total": format_total(order, "shipping")}],
        "refunds": [{"id": 3, "reason": "", "total": format_money(-refund)}] if refund else [],
        "line_items": [
            {
                "name": line.title,
                "product_id": line.sku[1:],
                "quantity": line.quantity,
                "total": format_money(line.amount),
            }
            for line in order.lines
        ],
    }


@register("woocommerce_export")
def render_woocommerce_export(order: Order) -> Records:
    for line in order.lines:
        yield {
            "Order Number": order.number,
            "Order Status": str(get_woocommerce_status(order)).replace("-", " ").capitalize(),
            "Order Date": order.utc_time,
            "Email (Billing)": order.email,
            "Phone (Shipping)": "+14155550132",
            "Cart Discount Amount": format_total(order, "discount"),
            "Order Subtotal Amount": format_total(order, "list_amount"),
            "Order Shipping Amount": format_total(order, "shipping"),
            "Order Refund Amount": format_money(order.compute_refund("shipping", "tax")),
            "Order Total Amount": format_total(order, "amount", "shipping", "tax"),
            "Order Total Tax Amount": format_total(order, "tax"),
            "SKU": line.sku,
            "Item Name": line.title,
            "Quantity": line.quantity,
            "Item Cost": format_money(line.amount // line.quantity),
        }


@register("amazon", "tsv")
def render_amazon(order: Order) -> Records:
    for line in order.lines:
        yield {
            "amazon-order-id": f"111-0000000-000{order.number}",
            "purchase-date": order.time.isoformat(),
            "order-status": order.select("Shipped", "Pending", "Cancelled", "Shipped", "Shipped - Delivered to Buyer"),
            "product-name": line.title,
            "sku": line.sku,
            "asin": f"B0{line.sku}",
            "item-status": order.select("Shipped", "Unshipped", "", "Shipped", "Shipped"),
            "quantity": 0 if order.state == "cancelled" else line.quantity,
            "currency": "USD",
            "item-price": "" if order.state == "cancelled" else format_money(line.list_amount),
            "item-tax": format_money(line.tax),
            "shipping-price": format_money(line.shipping) if line.shipping else "",
            "item-promotion-discount": format_money(line.discount) if line.discount else "",
            "buyer-email": f"relay{order.buyer}@marketplace.amazon.com",
            "refund-amount": format_money(line.refund),
        }


@register("stripe")
def render_stripe(order: Order) -> Records:
    yield {
        "id": f"ch_{order.number}",
        "Created date (UTC)": order.utc_time,
        "Amount": format_total(order, "amount"),
        "Amount Refunded": format_total(order, "refund"),
        "Currency": "usd",
        "Captured": order.select("true", "false", "false", "true", "true"),
        "Converted Amount": format_total(order, "amount", "tax"),
        "Converted Currency": "cad",
        "Description": "Payment",
        "Fee": "0.59",
        "Status": order.select("Paid", "Failed", "Canceled", "Refunded", "Paid"),
        "Customer ID": f"cus_{order.buyer}" if order.buyer % 2 else "",
        "Customer Email": order.email,
    }


@register("stripe_api", "json")
def render_stripe_api(order: Order) -> Records:
    is_captured = order.state not in ("unpaid", "cancelled")
    yield {
        "id": f"ch_{order.number}",
        "object": "charge",
        "amount": order.sum_lines("amount"),
        "amount_captured": order.sum_lines("amount") if is_captured else 0,
        "amount_refunded": order.sum_lines("refund"),
        "billing_details": {"email": order.email, "name": "Alex Doe"},
        "captured": is_captured,
        "created": int(order.time.timestamp()),
        "currency": "usd",
        "customer": f"cus_{order.buyer}" if order.buyer % 2 else None,
        "payment_method_details": {"type": "card", "card": {"brand": "visa"}},
        "refunded": order.state == "refunded",
        "status": "failed" if order.state == "unpaid" else "succeeded",
    }


def format_dollars(cents: int) -> str:
    return f"{'-' if cents < 0 else ''}${abs(cents) / 100:,.2f}"


def get_square_fields(order: Order, event_type: str) -> dict[str, object]:
    local_time = order.time.astimezone(ZoneInfo("America/Los_Angeles")) + timedelta(minutes=event_type == "Refund")
    return {
        "Date": f"{local_time:%Y-%m-%d}",
        "Time": f"{local_time:%H:%M:%S}",
        "Time Zone": "Pacific Time (US & Canada)",
        "Transaction ID": f"T{order.number}",
        "Payment ID": f"P{order.number}",
        "Device Name": "Till",
        "Event Type": event_type,
        "Customer ID": order.account,
        "Customer Name": "Alex Doe",
    }


@register("square")
def render_square(order: Order) -> Records:
    def render_row(event_type: str, sign: int, partial_refund: int = 0) -> dict[str, object]:
        return get_square_fields(order, event_type) | {
            "Gross Sales": format_dollars(sign * order.sum_lines("list_amount")),
            "Discounts": format_dollars(-sign * order.sum_lines("discount")),
            "Net Sales": format_dollars(sign * order.sum_lines("amount")),
            "Tax": format_dollars(sign * order.sum_lines("tax")),
            "Partial Refunds": format_dollars(-partial_refund),
            "Total Collected": format_dollars(sign * order.sum_lines("amount", "tax") - partial_refund),
            "Transaction Status": "Voided" if order.state == "cancelled" else "Complete",
        }

    if order.state != "unpaid":
        yield render_row("Payment", 1)
    if order.state == "refunded":
        yield render_row("Refund", -1)
    if order.state == "partly_refunded":
        yield render_row("Refund", 0, order.sum_lines("refund"))


@register("square_items")
def render_square_items(order: Order) -> Records:
    for line in order.lines if order.state not in ("unpaid", "cancelled") else []:
        for event_type, sign, amount in [("Payment", 1, line.amount), ("Refund", -1, line.refund)]:
            if amount:
                yield get_square_fields(order, event_type) | {
                    "Item": line.title,
                    "Qty": sign * line.quantity,
                    "Price Point Name": "Regular",
                    "SKU": line.sku,
                    "Gross Sales": format_dollars(sign * (amount + line.discount)),
                    "Discounts": format_dollars(-sign * line.discount),
                    "Net Sales": format_dollars(sign * amount),
                    "Tax": format_dollars(sign * line.tax),
                }


def generate_tracking_events(order: Order) -> Iterator[tuple[str, str, Order, dict[str, object]]]:
    """Yield the id, the name, the order at that time, and the properties of each event of the e-commerce spec."""
    properties = {
        "order_id": str(order.number),
        "total": order.sum_lines("amount", "shipping", "tax") / 100,
        "shipping": order.sum_lines("shipping") / 100,
        "tax": order.sum_lines("tax") / 100,
        "discount": order.sum_lines("discount") / 100,
        "currency": "USD",
        "products": [
            {"product_id": line.sku, "name": line.title, "price": line.price / 100, "quantity": line.quantity}
            for line in order.lines
        ],
    }
    events = [
        ("Product Viewed", {"product_id": order.lines[0].sku, "price": order.lines[0].price / 100}),
        ("Checkout Started", properties),
    ]
    if order.state != "unpaid":
        events += [("Order Completed", properties), ("Order Completed", properties), ("Order Updated", properties)]
    if order.state == "cancelled":
        events.append(("Order Cancelled", properties))
    if refund := order.compute_refund("shipping", "tax"):
        events.append(("Order Refunded", {"order_id": str(order.number), "total": refund / 100, "currency": "USD"}))
    for index, (name, event_properties) in enumerate(events):
        delay = timedelta(minutes=index > 3)
        yield f"m{order.number}-{index}", name, replace(order, time=order.time + delay), event_properties


@register("segment", "jsonl")
def render_segment(order: Order) -> Records:
    context = {"library": {"name": "analytics.js"}, "timezone": "Asia/Tokyo", "page": {"title": "Shop"}}
    common_fields = {
        "anonymousId": f"anonymous-{order.number}",
        "timestamp": order.time.isoformat(),
        "context": context,
    }
    yield common_fields | {"type": "page", "messageId": f"p{order.number}", "name": "Home", "properties": {"path": "/"}}
    common_fields["userId"] = order.account
    yield common_fields | {"type": "identify", "messageId": f"i{order.number}", "traits": {"email": order.email}}
    for message_id, name, event, properties in generate_tracking_events(order):
        fields = {"event": name, "messageId": message_id, "timestamp": event.time.isoformat(), "properties": properties}
        yield common_fields | {"type": "track"} | fields


@register("segment_warehouse")
def render_segment_warehouse(order: Order) -> Records:
    for message_id, name, event, properties in generate_tracking_events(order):
        yield properties | {
            "id": message_id,
            "event": name.lower().replace(" ", "_"),
            "event_text": name,
            "user_id": order.account,
            "anonymous_id": f"anonymous-{order.number}",
            "timestamp": event.utc_time,
            "received_at": event.china_time,
            "products": json.dumps(properties["products"]) if "products" in properties else "",
        }


@register("mixpanel", "jsonl")
def render_mixpanel(order: Order) -> Records:
    for message_id, name, event, properties in generate_tracking_events(order):
        distinct_id = f"$device:device-{order.number}" if name == "Product Viewed" else order.account
        fields = {"time": int(event.time.timestamp()), "distinct_id": distinct_id, "$insert_id": message_id}
        yield {"event": name, "properties": properties | fields | {"$device_id": f"device-{order.number}"}}


@register("posthog")
def render_posthog(order: Order) -> Records:
    device_id = f"device-{order.number}"
    for message_id, name, event, properties in generate_tracking_events(order):
        yield {
            "uuid": message_id,
            "event": name,
            "properties": json.dumps(properties | {"$device_id": device_id, "$timezone": "Asia/Tokyo"}),
            "timestamp": event.utc_time,
            "distinct_id": device_id if name == "Product Viewed" else order.account,
        }


@register("ga4", "jsonl")
def render_ga4(order: Order) -> Records:
    def render_event(name: str, delay_us: int, ecommerce: dict[str, object], has_items: bool) -> dict[str, object]:
        items = [
            {"item_id": line.sku, "price": line.amount / line.quantity / 100, "quantity": str(line.quantity)}
            for line in order.lines
        ]
        return {
            "event_date": f"{order.time:%Y%m%d}",
            "event_timestamp": str(int(order.time.timestamp()) * 10**6 + delay_us),
            "event_name": name,
            "event_params": [{"key": "currency", "value": {"string_value": "USD"}}],
            "user_id": order.account,
            "user_pseudo_id": f"{order.number}.1700000000",
            "device": {"category": "mobile"},
            "ecommerce": {"transaction_id": str(order.number) if ecommerce else "(not set)"} | ecommerce,
            "items": items if has_items else [],
        }

    yield render_event("session_start", 0, {}, has_items=False)
    yield render_event("begin_checkout", 0, {}, has_items=True)
    if order.state not in ("unpaid", "cancelled"):
        attributes = {"purchase_revenue": "amount", "shipping_value": "shipping", "tax_value": "tax"}
        values = {name: order.sum_lines(attribute) / 100 for name, attribute in attributes.items()}
        yield render_event("purchase", 0, values, has_items=True)
    if refund := order.sum_lines("refund"):
        yield render_event("refund", 10**6, {"refund_value": refund / 100}, has_items=False)


@register("recbole", "tsv")
def render_recbole(order: Order) -> Records:
    """An atomic file has no statuses, so it holds only what was bought and kept."""
    for line in order.lines if order.state in ("paid", "partly_refunded") else []:
        yield {
            "user_id:token": order.buyer,
            "item_id:token": line.sku,
            "order_id:token": order.number,
            "timestamp:float": order.time.timestamp(),
            "amount:float": format_money(line.amount - line.refund),
        }


@register("woocommerce_webtoffee")
def render_woocommerce_webtoffee(order: Order) -> Records:
    yield {
        "order_id": order.number,
        "order_date": order.utc_time,
        "status": order.select("completed", "on-hold", "cancelled", "refunded", "processing"),
        "shipping_total": format_total(order, "shipping"),
        "shipping_tax_total": "0",
        "tax_total": format_total(order, "tax"),
        "cart_discount": format_total(order, "discount"),
        "order_total": format_total(order, "amount", "shipping", "tax"),
        "order_subtotal": format_total(order, "list_amount"),
        "order_currency": "USD",
        "customer_id": order.buyer if order.buyer % 2 else 0,
        "billing_email": order.email,
        "refund_amount": format_money(order.compute_refund("shipping", "tax")),
    }


@register("wechat_pay")
def render_wechat_pay(order: Order) -> Records:
    def render_row(status: str, amount: int, refund: int) -> dict[str, object]:
        row = {
            "交易时间": order.china_time,
            "商户号": "1900000001",
            "微信订单号": f"42{order.number}",
            "商户订单号": order.number,
            "用户标识": order.account,
            "交易状态": status,
            "货币种类": "CNY",
            "应结订单金额": format_money(amount),
            "退款金额": format_money(refund),
            "退款状态": "SUCCESS" if refund else "",
        }
        return {name: f"`{value}" for name, value in row.items()}

    if order.state not in ("unpaid", "cancelled"):
        yield render_row("SUCCESS", order.sum_lines("amount"), 0)
    if refund := order.sum_lines("refund"):
        yield render_row("REFUND", 0, refund)
