"""Translatable titles of label values, tiers and dimensions."""

from collections.abc import Mapping

from limner.common.formatting import format_label_value, format_value
from limner.common.i18n import ContextMessage, Text, join_list
from limner.storage.label_entries import LabelEntry

TIER_TITLES: Mapping[str, Text] = {
    "fact": ContextMessage("label tier", "fact"),
    "mined": ContextMessage("label tier", "mined"),
    "predicted": ContextMessage("label tier", "predicted"),
}
DIMENSION_TITLES: Mapping[str, Text] = {
    "who": ContextMessage("label dimension", "demographics"),
    "consumption": ContextMessage("label dimension", "consumption"),
    "behaviour": ContextMessage("label dimension", "behavior"),
    "content": ContextMessage("label dimension", "content"),
}

# For each built-in label with fixed values: the title of each stored value.
_CLASS_TITLES: Mapping[str, Mapping[str, Text]] = {
    "gender": {
        "male": ContextMessage("gender", "male"),
        "female": ContextMessage("gender", "female"),
    },
    "age_band": {"under 18": ContextMessage("age_band", "under 18")},
    "lifecycle": {
        "prospect": ContextMessage("lifecycle", "prospect"),
        "new": ContextMessage("lifecycle", "new"),
        "active": ContextMessage("lifecycle", "active"),
        "revived": ContextMessage("lifecycle", "revived"),
        "dormant": ContextMessage("lifecycle", "dormant"),
        "lost": ContextMessage("lifecycle", "lost"),
    },
    "frequency": {
        "daily": ContextMessage("frequency", "daily"),
        "weekly": ContextMessage("frequency", "weekly"),
        "monthly": ContextMessage("frequency", "monthly"),
        "rarely": ContextMessage("frequency", "rarely"),
    },
    "time_of_day": {
        "night": ContextMessage("time_of_day", "night"),
        "morning": ContextMessage("time_of_day", "morning"),
        "afternoon": ContextMessage("time_of_day", "afternoon"),
        "evening": ContextMessage("time_of_day", "evening"),
        "any time": ContextMessage("time_of_day", "any time"),
    },
    "time_of_week": {
        "weekdays": ContextMessage("time_of_week", "weekdays"),
        "all week": ContextMessage("time_of_week", "all week"),
        "weekends": ContextMessage("time_of_week", "weekends"),
    },
    "rating_habit": {
        "critical": ContextMessage("rating_habit", "critical"),
        "middling": ContextMessage("rating_habit", "middling"),
        "generous": ContextMessage("rating_habit", "generous"),
    },
    "purchase_rhythm": {
        "regular": ContextMessage("purchase_rhythm", "regular"),
        "varying": ContextMessage("purchase_rhythm", "varying"),
        "in bursts": ContextMessage("purchase_rhythm", "in bursts"),
    },
    "price_tier": {
        "low": ContextMessage("level", "low"),
        "middle": ContextMessage("level", "middle"),
        "high": ContextMessage("level", "high"),
    },
    "promotion_sensitivity": {
        "low": ContextMessage("level", "low"),
        "medium": ContextMessage("level", "medium"),
        "high": ContextMessage("level", "high"),
    },
    "rfm_segment": {
        "champion": ContextMessage("rfm_segment", "champion"),
        "regular": ContextMessage("rfm_segment", "regular"),
        "big spender": ContextMessage("rfm_segment", "big spender"),
        "occasional": ContextMessage("rfm_segment", "occasional"),
        "slipping champion": ContextMessage("rfm_segment", "slipping champion"),
        "slipping regular": ContextMessage("rfm_segment", "slipping regular"),
        "slipping big spender": ContextMessage("rfm_segment", "slipping big spender"),
        "hibernating": ContextMessage("rfm_segment", "hibernating"),
    },
    "payment_preference": {"mixed": ContextMessage("preference", "mixed")},
    "discount_preference": {
        "full price": ContextMessage("preference", "full price"),
        "mixed": ContextMessage("preference", "mixed"),
        "on discount": ContextMessage("preference", "on discount"),
    },
}


def get_value_title(label: LabelEntry | str, value: object) -> str:
    """Return a label value as display text.

    Text that Limner defines, such as a lifecycle stage, is returned as a translatable `Text` whose English equals the
    stored value. Text from the user's data is returned unchanged.

    Args:
        label: The label's entry. Its name is enough for the fixed values of a built-in label, but not for generated
            values (cluster names, reasons, default bucket names) or for formatting a share as a percentage.
        value: A value of the label, one element of a list value, or None for unknown.
    """
    if isinstance(value, list):
        return join_list(get_value_title(label, element) for element in value)
    if not isinstance(value, str):
        return format_value(value) if isinstance(label, str) else format_label_value(value, label.kind)
    if isinstance(label, str):
        return _CLASS_TITLES.get(label, {}).get(value, value)
    return label.find_generated_text(value) or get_value_title(label.name, value)


def list_titled_values(label_name: str) -> list[str]:
    """Return the fixed values of a built-in label that have a translatable title."""
    return list(_CLASS_TITLES.get(label_name, ()))
