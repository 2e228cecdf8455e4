"""The amounts from which the serving tests derive a user's expected spend."""

from tests.support.storefront import generate_events, make_purchase

# Every user of the storefront has the same spend in the imported log.
IMPORTED_SPEND = sum(event["amount"] for event in generate_events() if event["user"] == "p0")
PURCHASE_AMOUNT = make_purchase("p0")["amount"]
