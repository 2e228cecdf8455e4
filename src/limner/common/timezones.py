"""Resolves the names that exports give to time zones, and the time zone of this machine."""

import os
import re
import time
import unicodedata
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib import resources
from zoneinfo import ZoneInfo

_ABBREVIATIONS_BY_OFFSET = {
    "UTC": "utc gmt z wet",
    "-10:00": "hst",
    "-09:00": "akst",
    "-08:00": "pst akdt",
    "-07:00": "pdt mst",
    "-06:00": "mdt",
    "-05:00": "est cdt",
    "-04:00": "edt",
    "-03:30": "nst",
    "-03:00": "adt brt",
    "-02:30": "ndt",
    "+01:00": "cet bst west wat mez",
    "+02:00": "cest eet sast mesz",
    "+03:00": "eest msk idt trt",
    "+05:00": "pkt",
    "+07:00": "wib ict",
    "+08:00": "hkt sgt myt pht awst wita",
    "+09:00": "jst kst",
    "+09:30": "acst",
    "+10:00": "aest",
    "+10:30": "acdt",
    "+11:00": "aedt",
    "+12:00": "nzst",
    "+13:00": "nzdt",
}
_OFFSETS_BY_ABBREVIATION = {
    abbreviation: offset for offset, names in _ABBREVIATIONS_BY_OFFSET.items() for abbreviation in names.split()
}

AMBIGUOUS_ABBREVIATIONS = {
    "cst": ("Asia/Shanghai", "America/Chicago"),
    "ist": ("Asia/Kolkata", "Asia/Jerusalem", "Europe/Dublin"),
    "ast": ("America/Halifax", "Asia/Riyadh"),
    "gst": ("Asia/Dubai", "Pacific/Guam"),
}
"""Abbreviations in common use for several offsets, with a time zone for each."""

_ALIASES_BY_TIMEZONE = {
    "UTC": "coordinated universal time,greenwich mean time,协调世界时,世界时,格林尼治时间,格林威治时间",
    "America/New_York": "et,eastern,eastern time,美东,美东时间,美国东部时间",
    "America/Chicago": "ct,central,central time,美中时间,美国中部时间",
    "America/Denver": "mt,mountain,mountain time",
    "America/Los_Angeles": "pt,pacific,pacific time,pst/pdt,美西,美西时间,太平洋时间,美国西部时间,美国太平洋时间",
    "America/Halifax": "atlantic time",
    "America/Indiana/Indianapolis": "indiana",
    "America/St_Johns": "newfoundland",
    "Asia/Shanghai": "beijing,beijing time,china time,北京,北京时间,北京時間,中国时间,中国标准时间,东八区",
    "Asia/Hong_Kong": "香港时间,香港時間",
    "Asia/Taipei": "台北时间,台北時間,台灣時間,台北標準時間",
    "Asia/Tokyo": "osaka,sapporo,japan standard time,日本时间,东京时间,日本時間,日本標準時",
    "Asia/Kolkata": "mumbai,new delhi,chennai",
    "Europe/London": "edinburgh,英国时间,伦敦时间",
    "Pacific/Auckland": "wellington",
}

_OFFSET_PATTERN = r"(?:utc|gmt)?\s*([-+])\s*(0?\d|1[0-4])(?::?([0-5]\d))?"
_HEADER_LABEL_PATTERNS = (
    r"(?P<name>.+?)\s*[(\[【](?:in )?(?P<label>.+)[)\]】]",  # Time (UTC)
    r"(?i)(?P<name>.+?)[\s_.-]*(?P<label>(?:utc|gmt)(?:\s*[-+][\d:]+)?|北京时间)",  # createdUtc
    r"(?P<name>.+)[\s_.-](?P<label>[A-Za-z]{2,4})",  # time_pst
    # Not "gmt_create", a naming convention for columns in the local time of the server.
    r"(?i)(?P<label>utc|北京)[\s_.-]*(?P<name>.+)",
)
_UNKNOWN_LABEL_PATTERN = (
    r"(?!TEXT|INT|START|NET|VAT|AMT|LAST|NEXT)[A-Z]{2,4}T|(?!.*(本地|当地|下单|付款|支付|创建|成交)).+时间"
)
"""Labels that evidently name a time zone. If one cannot be resolved, the user is asked."""
_SECONDS_PER_WEEK = 7 * 86_400
_WEEKS_PER_YEAR = 52


def resolve_timezone_label(label: str, local_timezone: str) -> str | None:
    """Return the IANA name or the offset, such as "+08:00", that `label` denotes, or None if that is not certain.

    Args:
        label: An IANA, Windows or Rails name, an abbreviation, or an offset such as "GMT+8".
        local_timezone: An IANA name. An abbreviation that this zone uses has the offset that it has in this zone.
    """
    label = " ".join(unicodedata.normalize("NFKC", label).casefold().replace("−", "-").split())
    if match := re.fullmatch(_OFFSET_PATTERN, label):
        sign, hours, minutes = match.groups("00")
        return f"{sign}{int(hours):02}:{minutes}"
    if offset := _get_local_abbreviations(local_timezone).get(label) or _OFFSETS_BY_ABBREVIATION.get(label):
        return offset
    if label in AMBIGUOUS_ABBREVIATIONS:
        return None
    # The name in "(GMT-05:00) Eastern Time (US & Canada)" also covers daylight saving time.
    name = re.sub(r"\(.*?\)", "", label).strip()
    timezones = _load_timezones_by_name()
    return timezones.get(name) or timezones.get(name.removesuffix(" time"))


def split_header_timezone(header: str) -> tuple[str, str | None]:
    """Split a column name such as "Time (UTC)" or "created_gmt" into the name and its time zone label, if any."""
    for pattern in _HEADER_LABEL_PATTERNS:
        match = re.fullmatch(pattern, unicodedata.normalize("NFKC", header).strip())
        if match and _is_timezone_label(match["label"]):
            return match["name"], match["label"]
    return header, None


def _is_timezone_label(label: str) -> bool:
    if re.fullmatch(_UNKNOWN_LABEL_PATTERN, label):
        return True
    folded_label = label.casefold()
    if re.fullmatch("[a-z]{1,4}", folded_label):  # Suffixes such as "_id" are common, and need no name index.
        known_labels = (*_OFFSETS_BY_ABBREVIATION, *AMBIGUOUS_ABBREVIATIONS, "et", "ct", "mt", "pt")
        return folded_label in known_labels
    return resolve_timezone_label(label, "UTC") is not None


@cache
def _get_local_abbreviations(timezone: str) -> dict[str, str]:
    """Return the offsets of the standard and daylight saving abbreviations of `timezone`."""
    if timezone.startswith(("+", "-")):
        return {}
    local_times = (datetime(datetime.now(UTC).year, month, 1, tzinfo=ZoneInfo(timezone)) for month in (1, 7))
    return {
        str(local_time.tzname()).casefold(): local_time.isoformat()[-len("+00:00") :]
        for local_time in local_times
        if local_time.utcoffset()
    }


@cache
def _load_timezones_by_name() -> dict[str, str]:
    """Index the IANA time zones by their lowercase city, Windows name, alias and key."""
    from tzlocal.windows_tz import win_tz

    keys = resources.files("tzdata").joinpath("zones").read_text().split()  # `available_timezones` opens every file.
    timezones = {key.rpartition("/")[2].replace("_", " "): key for key in keys if not key.startswith("Etc/")}
    timezones |= win_tz
    timezones |= {name.replace("Standard", "Daylight"): key for name, key in win_tz.items()}
    timezones |= {alias: key for key, aliases in _ALIASES_BY_TIMEZONE.items() for alias in aliases.split(",")}
    timezones |= {key: key for key in keys}
    return {name.casefold(): key for name, key in timezones.items()}


def detect_local_timezone() -> str:
    """Return the IANA name of the time zone of this machine, or the value of `TZ` if no IANA zone matches it."""
    from tzlocal import get_localzone_name
    from tzlocal.windows_tz import win_tz

    if not re.match(r"([A-Za-z]{3,}|<.+?>)[-+]?\d", os.environ.get("TZ", "")):
        return get_localzone_name() or "UTC"

    # `TZ` is a POSIX rule such as "CST-8", which only the C library evaluates.
    instants = [time.time() - week * _SECONDS_PER_WEEK for week in range(_WEEKS_PER_YEAR)]
    offsets = [timedelta(seconds=time.localtime(instant).tm_gmtoff) for instant in instants]
    fixed_zones = [f"Etc/GMT{hours:+}" for hours in range(-14, 13)]
    matches = [
        key
        for key in ("UTC", *fixed_zones, *win_tz.values())
        if [datetime.fromtimestamp(instant, ZoneInfo(key)).utcoffset() for instant in instants] == offsets
    ]
    return max(matches, key=lambda key: datetime.now(ZoneInfo(key)).tzname() in time.tzname, default=os.environ["TZ"])
