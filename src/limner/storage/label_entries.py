"""The description of each label in a snapshot, which lets readers work without the code that computed the labels."""

from functools import cached_property
from typing import Literal

import msgspec

from limner.common.i18n import Message, Text

LabelTier = Literal["fact", "mined", "predicted"]
LabelDimension = Literal["who", "consumption", "behaviour", "content"]
LabelKind = Literal["count", "number", "share", "date", "flag", "text", "list", "items"]
"""A "list" label holds lists of terms, and an "items" label holds lists of item ids."""
RetentionBasis = Literal["purchases", "activity"]
"""The events by which the lifecycle, the churn risk and retention are measured."""

NUMERIC_KINDS = ("count", "number", "share", "date")
"""The ordered kinds. Their values are computed as floats, with dates in days since the Unix epoch."""

DISCRETE_LABELS = ("cluster", "recency_score", "frequency_score", "monetary_score")
"""The built-in labels whose numbers name groups, and so are never merged into ranges."""


class GeneratedValues(msgspec.Struct, frozen=True):
    """Label values that a build generated from one message, such as a cluster name or reasons for a prediction.

    Label columns hold plain English strings. This record keeps them translatable.

    Attributes:
        message: The message that the values were rendered from.
        values: The stored strings.
        counts: For each value, the `count` argument of `message`. Empty if the message has no such argument.
    """

    message: Text
    values: list[str]
    counts: list[float] = []


class LabelEntry(msgspec.Struct, frozen=True, dict=True):
    """The stored description of one label.

    Attributes:
        definition: How the label is computed, including the thresholds derived from this log.
        evidence: Clause templates. A field refers to the column LABEL.FIELD of the `evidence` table, or to a label.
        classes: The possible values of a categorical label, in order. Empty for other labels.
        missing_inputs: What the log lacks, if the label is unknown for all users. It completes "It needs ...".
        generated_values: The messages behind the generated text in the label's values and evidence.
    """

    name: str
    title: str
    title_zh: str
    tier: LabelTier
    dimension: LabelDimension
    kind: LabelKind
    definition: Text
    evidence: tuple[Text, ...]
    classes: tuple[str, ...]
    missing_inputs: Text | None = msgspec.field(name="needs")
    generated_values: tuple[GeneratedValues, ...] = ()

    def get_title(self, locale: str) -> str:
        """Return the title of the label in `locale`. Both titles are data, because users declare their own."""
        return self.title_zh if locale == "zh" else self.title

    def find_generated_text(self, value: str) -> Text | None:
        """Return the translatable form of a stored `value`, or None if the build did not generate it."""
        if value not in self._generated_value_index:
            return None
        group, index = self._generated_value_index[value]
        if group.counts and isinstance(group.message, Message):
            return group.message.with_arguments(count=group.counts[index])
        return group.message

    @cached_property
    def _generated_value_index(self) -> dict[str, tuple[GeneratedValues, int]]:
        return {value: (group, index) for group in self.generated_values for index, value in enumerate(group.values)}
