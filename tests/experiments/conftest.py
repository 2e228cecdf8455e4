"""Makes the fixtures of the sample storefront available to all experiment tests."""

from tests.support.storefront import live, shop  # noqa: F401
