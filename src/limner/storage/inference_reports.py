"""The stored cross-validation results of inferred attributes."""

from typing import NamedTuple

import msgspec

from limner.common.i18n import ContextMessage, Message, Text

FOLD_COUNT = 5

_USERS_TITLE = ContextMessage("backtest column", "users")


class CardTable(NamedTuple):
    """A header and rows of formatted cells. Only the first column is text."""

    header: list[str]
    rows: list[list[str]]


class ClassResult(msgspec.Struct, frozen=True):
    """The cross-validated quality of one value against the rest. `precision` is None if it was never predicted."""

    value: Text
    user_count: int
    auc: float
    precision: float | None
    recall: float


class ProbabilityBin(msgspec.Struct, frozen=True):
    """The users whose predicted value has a probability in one range.

    Attributes:
        predicted: Their mean probability.
        actual: The fraction of them whose predicted value is correct.
    """

    min_probability: float
    max_probability: float
    user_count: int
    predicted: float
    actual: float


class PopulationComparison(msgspec.Struct, frozen=True):
    """How the active users with a known value differ from the other active users.

    Attributes:
        auc: How well the event count or the model's features separate the groups. 0.5 means not at all.
        is_different: Whether the difference is significant and large enough for a warning.
    """

    auc: float
    known_median_events: float
    other_median_events: float
    is_different: bool


class InferenceReport(msgspec.Struct, frozen=True):
    """The model card of one inferred attribute. All metrics are cross-validated on the training users.

    Attributes:
        is_accepted: Whether the model is better than chance. Otherwise the label is unknown for all users.
        auc: The one-against-the-rest area under the ROC curve, averaged with weights by class size.
        majority_accuracy: The accuracy of predicting `majority_value` for everyone.
        majority_log_loss: The log loss of predicting the frequencies of the values for everyone.
        comparison: None if too few active users lack a value.
    """

    label: str
    attribute: str
    is_accepted: bool
    known_user_count: int
    training_user_count: int
    auc: float
    accuracy: float
    log_loss: float
    majority_value: Text
    majority_accuracy: float
    majority_log_loss: float
    classes: list[ClassResult]
    calibration: list[ProbabilityBin]
    comparison: PopulationComparison | None

    @property
    def summary(self) -> Text:
        """What was validated, and the verdict if the model was rejected."""
        if not self.is_accepted:
            return Message(
                "The model of {name} is no better than chance on {count:,} users, so the label is unknown.",
                name=self.attribute,
                count=self.training_user_count,
            )
        return Message(
            "Inferred from behavior. {folds}-fold cross-validation on {count:,} of the {known:,} users with a known "
            "{name}.",
            folds=FOLD_COUNT,
            count=self.training_user_count,
            known=self.known_user_count,
            name=self.attribute,
        )

    @property
    def warning(self) -> Text | None:
        """A warning if the users with a known value differ from the rest."""
        if not self.comparison or not self.comparison.is_different:
            return None
        return Message(
            "Warning: users with a known {name} behave differently from the rest (AUC {auc:.2f}; a median of "
            "{known:,.0f} events against {other:,.0f}). The inferred values may be less accurate than validated.",
            name=self.attribute,
            auc=self.comparison.auc,
            known=self.comparison.known_median_events,
            other=self.comparison.other_median_events,
        )

    def format_tables(self) -> list[CardTable]:
        """Return the comparison with the majority class and, if accepted, the quality per value and the calibration."""
        quality = CardTable(
            [
                ContextMessage("backtest column", "model"),
                "AUC",
                ContextMessage("inference column", "accuracy"),
                ContextMessage("inference column", "log loss"),
            ],
            [
                [Message("behavior model"), f"{self.auc:.3f}", f"{self.accuracy:.1%}", f"{self.log_loss:.3f}"],
                [
                    Message("majority class ({value})", value=self.majority_value),
                    "0.500",
                    f"{self.majority_accuracy:.1%}",
                    f"{self.majority_log_loss:.3f}",
                ],
            ],
        )
        return [quality, self._format_classes(), self._format_calibration()] if self.is_accepted else [quality]

    def _format_classes(self) -> CardTable:
        header: list[str] = [
            ContextMessage("inference column", "value"),
            _USERS_TITLE,
            "AUC",
            ContextMessage("inference column", "precision"),
            ContextMessage("inference column", "recall"),
        ]
        rows = [
            [
                result.value,
                f"{result.user_count:,}",
                f"{result.auc:.3f}",
                "" if result.precision is None else f"{result.precision:.1%}",
                f"{result.recall:.1%}",
            ]
            for result in self.classes
        ]
        return CardTable(header, rows)

    def _format_calibration(self) -> CardTable:
        header: list[str] = [
            ContextMessage("inference column", "probability"),
            _USERS_TITLE,
            ContextMessage("inference column", "expected accuracy"),
            ContextMessage("inference column", "actual accuracy"),
        ]
        rows = [
            [
                f"{group.min_probability:.0%}–{group.max_probability:.0%}",
                f"{group.user_count:,}",
                f"{group.predicted:.1%}",
                f"{group.actual:.1%}",
            ]
            for group in self.calibration
        ]
        return CardTable(header, rows)
