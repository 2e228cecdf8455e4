"""A synthetic order book, and the totals that every export of it must give. Amounts are in cents."""

import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from typing import Literal

State = Literal["paid", "unpaid", "cancelled", "refunded", "partly_refunded"]

STATES: tuple[State, ...] = ("paid", "unpaid", "cancelled", "refunded", "partly_refunded")

_CHINA_TIME = timezone(timedelta(hours=8))


@dataclass(frozen=True)
class Line:
    sku: str
    price: int
    quantity: int
    discount: int
    tax: int
    shipping: int
    refund: int

    @property
    def title(self) -> str:
        return f"Product {self.sku}"

    @property
    def list_amount(self) -> int:
        return self.price * self.quantity

    @property
    def amount(self) -> int:
        return self.list_amount - self.discount


@dataclass(frozen=True)
class Order:
    number: int
    buyer: int
    time: datetime
    state: State
    lines: list[Line]

    def sum_lines(self, *attributes: str) -> int:
        return sum(getattr(line, attribute) for line in self.lines for attribute in attributes)

    def compute_refund(self, *charges: str) -> int:
        """Return the refund. Only a full refund includes `charges`."""
        return self.sum_lines("refund", *(charges if self.state == "refunded" else ()))

    def select(self, *values: object) -> object:
        """Return the value for this order's state. There is one for each of `STATES`."""
        return dict(zip(STATES, values, strict=True))[self.state]

    @property
    def email(self) -> str:
        return f"buyer{self.buyer}@shopper{self.buyer}.net"

    @property
    def account(self) -> str:
        return f"account_{self.buyer}"

    @property
    def utc_time(self) -> str:
        return f"{self.time:%Y-%m-%d %H:%M:%S}"

    @property
    def china_time(self) -> str:
        return f"{self.time.astimezone(_CHINA_TIME):%Y-%m-%d %H:%M:%S}"


def generate_orders(seed: int, order_count: int = 30, buyer_count: int = 9) -> list[Order]:
    generator = random.Random(seed)
    prices = {f"S{index}": generator.randrange(500, 20_000) for index in range(8)}
    orders = []
    for index in range(order_count):
        state = STATES[index] if index < len(STATES) else generator.choice(("paid", "paid", *STATES))
        lines = []
        for position, sku in enumerate(generator.sample(sorted(prices), generator.randint(1, 3))):
            quantity = generator.randint(1, 3)
            discount = generator.choice([0, generator.randrange(1, 400)])
            amount = prices[sku] * quantity - discount
            partial_refund = generator.randrange(1, amount // 2) if position == 0 else 0
            refund = {"refunded": amount, "partly_refunded": partial_refund}.get(state, 0)
            shipping = generator.choice([0, 600]) if position == 0 else 0
            lines.append(Line(sku, prices[sku], quantity, discount, amount * 8 // 100, shipping, refund))
        time = datetime(2024, 3, 1, tzinfo=UTC) + timedelta(days=index, seconds=generator.randrange(80_000))
        orders.append(Order(1001 + index, generator.randint(1, buyer_count), time, state, lines))
    return orders


def compute_purchases_by_buyer(orders: list[Order]) -> list[tuple[int, int, datetime]]:
    """Return the spend, the order count and the time of the first order of each buyer, sorted."""
    orders_by_buyer: dict[int, list[Order]] = {}
    for order in orders:
        if order.state in ("paid", "partly_refunded"):
            orders_by_buyer.setdefault(order.buyer, []).append(order)
    return sorted(
        (
            sum(order.sum_lines("amount") - order.sum_lines("refund") for order in purchases),
            len(purchases),
            purchases[0].time,
        )
        for purchases in orders_by_buyer.values()
    )
