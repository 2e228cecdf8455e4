"""Detects unavailable items, and fee items such as postage. Fees count toward spend, but are never recommended."""

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Text, join_list
from limner.data.events.record import TRUE_VALUES, Events

AVAILABILITY_ATTRIBUTE = "available"

_FALSE_VALUES = ("false", "f", "no", "n", "0", "否", "out of stock", "sold out", "下架", "缺货", "售罄")
_FEE_TITLE_PATTERN = (
    r"(?i)^\s*((\w+ ){0,2}(postage|shipping|freight|fees?|surcharge|commission)|(next day )?carriage|"
    r"(bank|delivery|shipping|service) (charges?|costs?)|delivery|manual|discount|adjustment|"
    r"(运费|邮费|快递费|配送费|包装费|服务费|手续费|补差价?|补拍|差价|专拍|专用|链接|[ /])+)\s*$"
)
_MAX_LISTED_ITEMS = 10


def find_unavailable_items(items: pa.Table) -> list[str]:
    """Return the ids of the items whose attribute `available` is false, in all of its values if it has several."""
    false_value = rf"({'|'.join(_FALSE_VALUES)}|0\.0)"
    is_unavailable = pc.match_substring_regex(_get_availability(items), rf"^{false_value}(\|{false_value})*$")
    unavailable_items: list[str] = items["item"].filter(is_unavailable).to_pylist()
    return unavailable_items


def find_fee_items(items: pa.Table) -> list[str]:
    """Return the ids of the items whose title, or whose id if there is no title, describes a fee.

    An item whose attribute `available` is true is never a fee, so that a user can correct a false match.
    """
    is_fee = pc.match_substring_regex(pc.coalesce(items["title"], items["item"]), _FEE_TITLE_PATTERN)
    is_available = pc.is_in(_get_availability(items), pa.array(TRUE_VALUES))
    fee_items: list[str] = items["item"].filter(pc.and_not(is_fee, is_available)).to_pylist()
    return fee_items


def find_log_fee_items(events: Events) -> list[str]:
    """Return the fee items of a log that is not in a workspace. As in a build, an item has its most frequent title."""
    table = events.table
    if not events.has_role("item") or pc.index(table["action"], "purchase").as_py() < 0:
        return []
    titles = table["title"] if events.has_role("title") else pa.nulls(len(table), pa.string())
    pair_counts = pa.table({"item": table["item"], "title": titles}).group_by(["item", "title"])
    ranked_pairs = pair_counts.aggregate([([], "count_all")]).sort_by(
        [("count_all", "descending"), ("title", "ascending")]
    )
    items = ranked_pairs.group_by("item", use_threads=False).aggregate([("title", "first")])
    return find_fee_items(items.rename_columns({"title_first": "title"}))


def describe_fee_items(fee_items: list[str]) -> list[Text]:
    """Return a build note that lists the first fee items, or no note if there are none."""
    if not fee_items:
        return []
    listed_items = fee_items[:_MAX_LISTED_ITEMS]
    if len(fee_items) > _MAX_LISTED_ITEMS:
        listed_items.append("…")
    return [Message("Detected as fees and excluded from recommendations: {items}.", items=join_list(listed_items))]


def _get_availability(items: pa.Table) -> pa.Array | pa.ChunkedArray:
    """Return the lowercase values of the attribute `available`, which are null if there is no such column."""
    for name in items.column_names:
        if name.casefold() == AVAILABILITY_ATTRIBUTE:
            return pc.utf8_lower(items[name].cast(pa.string()))
    return pa.nulls(len(items), pa.string())
