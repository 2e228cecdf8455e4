"""User-provided options for reading a log, for what cannot be inferred from its contents."""

import tomllib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, TypedDict, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
from msgspec import field
from msgspec.structs import replace

from limner.common.i18n import Message
from limner.common.timezones import detect_local_timezone
from limner.data.events.record import FeedbackMode
from limner.data.events.source_profile import SourceProfile
from limner.errors import InvalidParameterError

T = TypeVar("T")

_ExchangeRate = Annotated[float, msgspec.Meta(gt=0, le=1e9)]

OverlapMode = Literal["merge", "keep"]


class ReadOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Validated options for reading a log. None means that a value is inferred or takes its default.

    The stored names are keys of limner.toml, and their JSON encoding is part of the import digest.

    Attributes:
        columns: The source column of each role: a header, a one-based position, several joined by "+", or an empty
            string to leave the role unassigned.
        actions: The action that each value of the action column represents.
        time_format: The format of the time column.
        year: The year of dates that have none.
        decimal: The decimal separator.
        currency: The currency of amounts that state none. That of the first import becomes the workspace's.
        exchange_rates: For each other currency, the value of one unit in the currency of the workspace.
        encoding: The character encoding of a text file.
        sheet: The worksheet to read from a workbook.
        table: The table to read from a database.
        query: The SQL query to run on a database.
        baskets: Whether each row is a basket of items.
        timezone: The IANA time zone of local times.
        source_timezone: The IANA time zone of the times in this source, if it is not `timezone`.
        overlap: Whether rows that nothing identifies are duplicates of equal rows in other exports ("merge"), or
            separate events ("keep"). It is not saved for later files.
        feedback: How events are classified as positive or negative feedback.
        exclude_items: Item exclusion rules; see `limner.data.events.exclusion`.
        source_profile: A source profile or its name, or "none" to detect none.
    """

    columns: dict[str, str] = field(name="columns", default_factory=dict)
    actions: dict[str, str] = field(name="actions", default_factory=dict)
    time_format: str | None = field(name="time_format", default=None)
    year: Annotated[int, msgspec.Meta(ge=1900, le=9999)] | None = field(name="year", default=None)
    decimal: Literal[".", ","] | None = field(name="decimal", default=None)
    currency: str | None = field(name="currency", default=None)
    exchange_rates: dict[str, _ExchangeRate] = field(name="exchange_rates", default_factory=dict)
    encoding: str | None = field(name="encoding", default=None)
    sheet: str | None = field(name="sheet", default=None)
    table: str | None = field(name="table", default=None)
    query: str | None = field(name="query", default=None)
    baskets: bool = field(name="baskets", default=False)
    timezone: str | None = field(name="timezone", default=None)
    source_timezone: str | None = field(name="source_timezone", default=None)
    overlap: OverlapMode | None = field(name="overlap", default=None)
    feedback: FeedbackMode | None = field(name="feedback", default=None)
    exclude_items: list[str] | None = field(name="exclude_items", default=None)
    source_profile: str | SourceProfile | None = field(name="source_profile", default=None)

    def get_layout_options(self) -> "ReadOptions":
        """Return the options that apply to any file with the same header, without source or workspace settings."""
        return replace(
            self,
            sheet=None,
            table=None,
            query=None,
            timezone=None,
            currency=None,
            overlap=None,
            feedback=None,
            exclude_items=None,
        )


class ReadKeywords(TypedDict, total=False):
    """`ReadOptions` as keyword arguments."""

    columns: Mapping[str, str | int]
    actions: Mapping[str, str] | Mapping[int, str]
    time_format: str | None
    year: int | None
    decimal: Literal[".", ","] | None
    currency: str | None
    exchange_rates: Mapping[str, float | str]
    encoding: str | None
    sheet: str | None
    table: str | None
    query: str | None
    baskets: bool
    timezone: str | None
    source_timezone: str | None
    overlap: OverlapMode | None
    feedback: FeedbackMode | None
    exclude_items: str | Sequence[str] | None
    source_profile: str | PathLike[str] | None


def parse_read_options(keywords: ReadKeywords) -> ReadOptions:
    """Validate keyword arguments and convert them to `ReadOptions`.

    Raises:
        InvalidParameterError: If a keyword is unknown or its value is invalid.
    """
    raw_options: dict[str, object] = dict(keywords)
    for name, value in keywords.items():
        if isinstance(value, Mapping):
            raw_options[name] = {str(key).strip(): str(item).strip() for key, item in value.items()}
    if isinstance(rates := raw_options.get("exchange_rates"), dict):
        raw_options["exchange_rates"] = {name.upper(): _parse_exchange_rate(name, rate) for name, rate in rates.items()}
    if isinstance(exclusion_rule := raw_options.get("exclude_items"), str):
        raw_options["exclude_items"] = [exclusion_rule]
    profile = raw_options.get("source_profile")
    if isinstance(profile, PathLike) or (isinstance(profile, str) and profile.lower().endswith(".toml")):
        raw_options["source_profile"] = _read_profile_file(Path(profile).expanduser())
    return convert_and_validate(raw_options, ReadOptions, Message("Invalid read options"))


def _parse_exchange_rate(currency: str, text: str) -> float:
    try:
        return msgspec.convert(float(text), _ExchangeRate)
    except ValueError:
        raise InvalidParameterError(
            Message(
                'The exchange rate of {currency} must be a positive number, not "{value}".',
                currency=currency,
                value=text,
            ),
            parameter="exchange_rates",
            value=text,
        ) from None


def _read_profile_file(path: Path) -> SourceProfile:
    """Read a source profile, whose title defaults to the name of its file."""
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidParameterError(
            Message("The source profile {path} cannot be read as TOML: {cause}", path=path, cause=str(error)),
            parameter="source_profile",
            value=str(path),
        ) from None
    return convert_and_validate({"title": path.stem, **document}, SourceProfile, str(path))


def convert_and_validate(raw_value: object, target_type: type[T], input_name: str) -> T:
    """Convert built-in Python values to `target_type` with msgspec.

    Raises:
        InvalidParameterError: If `raw_value` does not match `target_type`. The message starts with `input_name`.
    """
    try:
        return msgspec.convert(raw_value, target_type)
    except msgspec.ValidationError as error:
        raise InvalidParameterError(
            Message("{input_name}: {cause}.", input_name=input_name, cause=str(error))
        ) from None


def resolve_timezone(timezone: str | None, parameter: str = "timezone") -> str:
    """Return the validated IANA name `timezone`, or the time zone of this machine if it is None.

    Raises:
        InvalidParameterError: If `timezone` is not a known time zone.
    """
    if timezone is None:
        timezone = detect_local_timezone()
    try:
        return ZoneInfo(timezone).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidParameterError(
            Message('There is no time zone "{timezone}".', timezone=timezone),
            hint=Message("Specify an IANA time zone name, such as Asia/Shanghai, Europe/London or UTC."),
            parameter=parameter,
            value=timezone,
        ) from None
