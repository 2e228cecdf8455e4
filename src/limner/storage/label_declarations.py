"""The schema of a `[labels.NAME]` table in `limner.toml`."""

from typing import Annotated, Literal

import msgspec

from limner.storage.label_entries import LabelDimension

StringOrList = str | list[str]

_MAX_WINDOW_DAYS = 36_500


class LabelDeclaration(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A user-defined label. It has exactly one of `aggregate`, `predict`, `infer`, `rule`, `buckets` and `python`.

    The field names are the configuration keys.

    Attributes:
        aggregate: The aggregate function to apply to each user's events.
        of: The column to aggregate.
        action: The actions to aggregate. The default is all activity.
        days: The window of an aggregate, or the horizon of a prediction.
        item: With `category`, `tag`, `brand`, `topic` and `keyword`, a filter on the events of an aggregate or a
            prediction.
        predict: The actions whose probability is predicted.
        infer: The categorical user attribute to infer from behavior.
        rule: An expression in the rule language.
        buckets: The name of the numeric label to bin.
        edges: The ascending bucket boundaries. A bucket includes its lower boundary.
        names: The bucket names, one more than `edges`.
        python: The import path of a function, as MODULE:FUNCTION.
    """

    title: str | None = None
    title_zh: str | None = None
    definition: str | None = None
    dimension: LabelDimension = "behaviour"

    aggregate: Literal["count", "distinct", "sum", "mean", "min", "max", "days_since"] | None = None
    of: str | None = None
    action: StringOrList = []
    days: Annotated[int, msgspec.Meta(ge=1, le=_MAX_WINDOW_DAYS)] | None = None
    item: StringOrList = []
    category: StringOrList = []
    tag: StringOrList = []
    brand: StringOrList = []
    topic: StringOrList = []
    keyword: StringOrList = []

    predict: StringOrList = []

    infer: str | None = None

    rule: str | None = None

    buckets: str | None = None
    edges: list[float] = []
    names: list[str] = []

    python: str | None = None
