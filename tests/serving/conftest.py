"""Makes the storefront fixtures available to the serving tests."""

from tests.support.storefront import live, shop  # noqa: F401
