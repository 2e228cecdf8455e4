"""The schema of a source profile: data that says what the columns and values of one platform's export mean."""

from typing import Annotated, Literal

import msgspec

StatusEffect = Literal["purchase", "unpaid", "cancelled", "refunded", "neutral"]
"""What a status says about an order line. A neutral status leaves the decision to the other status columns."""

NO_PROFILE = "none"
"""The value of the `source_profile` option that turns detection off."""

_NonEmptyText = Annotated[str, msgspec.Meta(min_length=1)]


class SourceProfile(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A declared layout. The field names are documented TOML keys, and part of the import digest.

    A column is named by its header, or by its dotted path in nested data. Case, spaces, punctuation and a unit in
    brackets are ignored.

    Attributes:
        title: The name in the audit. It defaults to the name of the profile.
        extends: A built-in profile, from which this one inherits all but the keys for detection.
        signature: Conditions that a header must all meet for the profile to be detected. Each is a column, or
            alternatives joined by "|".
        markers: Columns that are typical of the platform, though an export may lack any of them.
        min_markers: The number of `markers` that a header must have for the profile to be detected.
        columns: For each role, a column specification, or a list of which the first that the header has applies.
            "a+b" combines a with b if that is present, "a|b" takes the first value that is not empty in each row,
            "a[].b" sums b over the array a, and "" is no column. A role without a matching specification is inferred.
        path_prefixes: Objects in which a column is also looked up, such as the properties of an event.
        ignored_columns: Columns that are only context. "*" is a wildcard.
        actions: The action of each event name.
        unknown_action: The action of event names that nothing else maps. By default, they stop the import.
        statuses: The effect of each status phrase.
        repeats_purchases: Whether the purchase event of an order may be logged more than once.
        missing_values: For each column, the values that stand for no value, such as the customer id of guests.
        timezone: The IANA time zone of times without an offset.
        time_format: The format of the time column.
        currency: The ISO 4217 code of amounts that state no currency.
        minor_units: Whether amounts are in the currency's smallest unit, such as cents.
        amount_includes_charges: Whether the `amount` of a line includes its stated shipping and tax.
    """

    title: str = ""
    extends: str | None = None
    signature: list[_NonEmptyText] = []
    markers: list[_NonEmptyText] = []
    min_markers: Annotated[int, msgspec.Meta(ge=0)] = 0
    columns: dict[str, str | list[str]] = {}
    path_prefixes: list[_NonEmptyText] = []
    ignored_columns: list[_NonEmptyText] = []
    actions: dict[str, str] = {}
    unknown_action: str | None = None
    statuses: dict[str, StatusEffect] = {}
    repeats_purchases: bool = False
    missing_values: dict[str, list[str]] = {}
    timezone: str | None = None
    time_format: str | None = None
    currency: Annotated[str, msgspec.Meta(pattern="^[A-Z]{3}$")] | None = None
    minor_units: bool = False
    amount_includes_charges: bool = False
