"""Experiment records of the catalog, and the metric declarations of `limner.toml`."""

import hashlib
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from limner.storage.label_declarations import StringOrList

CONTROL_ARM = "control"
MAX_ARMS = 20

_FILE_SUFFIX_HEX_DIGITS = 12
_MAX_METRIC_DELAY_DAYS = 3650


class Arm(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the users of one arm are served. With no field set, that is the experiment's scene unchanged.

    Attributes:
        scene: Another scene to serve instead.
        model: A model that replaces the built model in the experiment's scene.
        params: The parameters of `model`.
    """

    scene: str | None = msgspec.field(default=None, name="scene")
    model: str | None = msgspec.field(default=None, name="model")
    params: dict[str, Any] = msgspec.field(default_factory=dict, name="params")

    @property
    def candidate_file_suffix(self) -> str:
        """The suffix of the name of this arm's candidate file; empty if the arm uses the built model."""
        if not self.model:
            return ""
        canonical_json = msgspec.json.encode([self.model, self.params], order="sorted")
        return f"-{hashlib.sha256(canonical_json).hexdigest()[:_FILE_SUFFIX_HEX_DIGITS]}"

    def format_name(self) -> str:
        """Return the arm as a user would type it, such as "als factors=32"."""
        return " ".join([self.scene or self.model or "", *(f"{key}={value}" for key, value in self.params.items())])


class Pause(msgspec.Struct, frozen=True):
    """A period in which the arms of a live experiment were not served. `ended_at` is None while it lasts."""

    started_at: datetime = msgspec.field(name="started")
    ended_at: datetime | None = msgspec.field(default=None, name="ended")


class Experiment(msgspec.Struct, frozen=True):
    """An A/B test on live traffic, or a campaign with a holdout.

    Attributes:
        name: The unique name, which also salts the assignment hash.
        scene: The scene whose requests take part; None for a campaign.
        arms: The arms by name, the control first.
        weights: Each arm's fraction of the enrolled users. They never change, so no user moves between arms.
        traffic_fraction: The fraction of all users who are enrolled.
        audience: A rule that users must match to be enrolled.
        metrics: Metric names. The first is the primary metric, which decides the verdict.
        started_at: When the experiment started, or when the campaign was sent.
        stopped_at: When it was stopped; None while it runs.
        pauses: The pauses, oldest first. The field is unset, and omitted from JSON, if there were none.
    """

    name: str = msgspec.field(name="name")
    scene: str | None = msgspec.field(name="scene")
    arms: dict[str, Arm] = msgspec.field(name="arms")
    weights: list[float] = msgspec.field(name="weights")
    traffic_fraction: float = msgspec.field(name="share")
    audience: str | None = msgspec.field(name="audience")
    metrics: list[str] = msgspec.field(name="metrics")
    started_at: datetime = msgspec.field(name="started")
    stopped_at: datetime | None = msgspec.field(default=None, name="stopped")
    pauses: list[Pause] | msgspec.UnsetType = msgspec.field(default=msgspec.UNSET, name="pauses")

    @property
    def is_paused(self) -> bool:
        """Whether the latest pause has not ended."""
        return any(pause.ended_at is None for pause in self.pauses or ())

    @property
    def weights_by_arm(self) -> dict[str, float]:
        """`weights`, keyed by arm name."""
        return dict(zip(self.arms, self.weights, strict=True))


class MetricDeclaration(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An aggregate of each user's events from their first exposure on. The field names are keys of `limner.toml`.

    Attributes:
        action: The actions to count; by default, all activity.
        item: Count only events on these items. `category`, `tag` and `brand` filter likewise.
        aggregate: The number of events, whether there is any, the sum of a column, or the number of distinct orders.
        of: The column to sum.
        after: Count only events at least this many calendar days after the exposure.
        cap: The maximum value per user.
        per: Another metric, by whose total this metric's total is divided.
        better: The desirable direction. By default "higher", except for negative actions such as returns.
    """

    action: StringOrList = []
    item: StringOrList = []
    category: StringOrList = []
    tag: StringOrList = []
    brand: StringOrList = []
    aggregate: Literal["count", "any", "sum", "orders"] = "count"
    of: Literal["amount", "discount", "quantity", "rating", "weight", "duration"] = "amount"
    after: Annotated[int, Meta(ge=0, le=_MAX_METRIC_DELAY_DAYS)] = 0
    cap: Annotated[float, Meta(gt=0)] | None = None
    per: str | None = None
    better: Literal["higher", "lower"] | None = None
