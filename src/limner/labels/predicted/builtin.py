"""The predicted labels that every build computes if the log has enough history."""

from typing import Annotated

from limner.common.i18n import Message
from limner.common.progress import report_stage
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, PURCHASE_EVENTS
from limner.labels.base import LabelGroup, LabelResult, MetadataInput
from limner.labels.cadence import HorizonDays
from limner.labels.evaluator import EvaluatorInput
from limner.labels.predicted.amounts import AMOUNT_DECIMALS, ORDERS_SPEC, SPEND_SPEC, predict_amount
from limner.labels.predicted.classifiers import PROBABILITY_EVIDENCE, EventClassifier, has_target_history
from limner.labels.predicted.training_windows import TrainingWindows
from limner.labels.requirements import MONEY, PURCHASES, TIMES

predicted_labels = LabelGroup("predicted", "consumption", depends_on_population=True)

_BUILD_FRACTION_BEFORE_TRAINING = 0.375
_AMOUNT_EVIDENCE = (
    Message("purchase probability of {purchase_propensity:.0%}, and about {given:,.1f} given a purchase"),
    Message("main reasons: {reasons}"),
)


def _create_training_windows(evaluator: EvaluatorInput) -> TrainingWindows:
    return TrainingWindows(evaluator)


TrainingWindowsInput = Annotated[TrainingWindows, _create_training_windows]
"""One instance per evaluator, so that all predictions share the features at each cutoff."""


def _announce_training(windows: TrainingWindows, horizon_days: int) -> None:
    windows.select_cutoffs(horizon_days)  # If the log is too short, this raises before training is announced.
    report_stage(Message("Training prediction models"), _BUILD_FRACTION_BEFORE_TRAINING)


def _fit_activity_classifier(windows: TrainingWindowsInput, horizon_days: HorizonDays) -> EventClassifier:
    _announce_training(windows, horizon_days)
    return EventClassifier.fit(windows, ACTIVITY_EVENTS, horizon_days)


def _fit_purchase_classifier(windows: TrainingWindowsInput, horizon_days: HorizonDays) -> EventClassifier:
    _announce_training(windows, horizon_days)
    amount_outcomes = {spec.label_name: spec.aggregate for spec in (ORDERS_SPEC, SPEND_SPEC)}
    return EventClassifier.fit(windows, PURCHASE_EVENTS, horizon_days, amount_outcomes)


_PurchaseClassifier = Annotated[EventClassifier, _fit_purchase_classifier]


@predicted_labels(
    "Churn risk",
    "流失风险",
    "share",
    TIMES,
    definition=Message(
        "Probability of no purchase in the next H days, for users who have purchased. In a log without purchases, "
        "the probability of no activity."
    ),
    evidence=Message("against an average of {usual:.0%}"),
)
def churn_risk(metadata: MetadataInput, evaluator: EvaluatorInput) -> LabelResult:
    fit_classifier = _fit_purchase_classifier if metadata.is_purchase_based else _fit_activity_classifier
    classifier: EventClassifier = evaluator[fit_classifier]
    return classifier.build_label_result("churn_risk", has_target_history, complement=True)


@predicted_labels(
    "Churn reasons",
    "流失风险原因",
    "list",
    TIMES,
    definition=Message("Up to 3 factors that contribute most to the deviation of the churn risk from the average."),
    evidence=Message("main factors behind a churn risk of {churn_risk:.0%}"),
)
def churn_reasons(evaluator: EvaluatorInput) -> LabelResult:
    risk = evaluator.require_result("churn_risk")
    return LabelResult(risk.evidence["reasons"], generated_values=risk.generated_values)


@predicted_labels(
    "Purchase propensity",
    "购买概率",
    "share",
    PURCHASES,
    TIMES,
    definition=Message("Probability of a purchase in the next H days, for users who have been active."),
    evidence=PROBABILITY_EVIDENCE,
)
def purchase_propensity(classifier: _PurchaseClassifier) -> LabelResult:
    return classifier.build_label_result("purchase_propensity")


@predicted_labels(
    "Expected orders",
    "预期订单数",
    "number",
    PURCHASES,
    TIMES,
    definition=Message("Expected number of orders in the next H days."),
    evidence=_AMOUNT_EVIDENCE,
)
def expected_orders(classifier: _PurchaseClassifier, evaluator: EvaluatorInput) -> LabelResult:
    return predict_amount(ORDERS_SPEC, classifier, evaluator)


@predicted_labels(
    "Expected spend",
    "预期消费金额",
    "number",
    PURCHASES,
    TIMES,
    MONEY,
    definition=Message("Customer value: expected spend in the next H days."),
    evidence=_AMOUNT_EVIDENCE,
)
def expected_spend(classifier: _PurchaseClassifier, evaluator: EvaluatorInput) -> LabelResult:
    return predict_amount(SPEND_SPEC, classifier, evaluator)


@predicted_labels(
    "Value at risk",
    "风险价值",
    "number",
    PURCHASES,
    TIMES,
    MONEY,
    definition=Message("Churn risk × expected spend in the next H days given a purchase."),
    evidence=Message("churn risk of {churn_risk:.0%} on about {given:,.1f}"),
)
def value_at_risk(evaluator: EvaluatorInput) -> LabelResult:
    risk = evaluator.require_result("churn_risk").values
    conditional_spend = evaluator.require_result("expected_spend").evidence["given"]
    return LabelResult((risk * conditional_spend).round(AMOUNT_DECIMALS), evidence={"given": conditional_spend})
