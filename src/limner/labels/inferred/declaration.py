"""Builds the two labels of an `infer` declaration: the value and its probability."""

from collections.abc import Mapping
from dataclasses import replace

from limner.common.i18n import Message
from limner.errors import InvalidParameterError
from limner.labels.base import ContextInput, Float64Array, Label, LabelResult, create_declaration_error
from limner.labels.evaluator import LabelEvaluator
from limner.labels.inferred.targets import load_target, validate_attribute_name


def build_inferred_label(base_label: Label, attribute: str, previous_labels: Mapping[str, Label]) -> Label:
    """Return `base_label` completed as the inferred value of `attribute`.

    Raises:
        InvalidParameterError: If `attribute` cannot be inferred in any log.
    """
    validate_attribute_name(attribute, base_label.name, previous_labels)

    def compute_values(evaluator: LabelEvaluator) -> LabelResult:
        from limner.labels.inferred.training import infer_attribute  # scikit-learn is slow to import.

        try:
            target = load_target(evaluator, attribute)
        except InvalidParameterError as error:
            raise create_declaration_error(base_label.name, error) from None
        return infer_attribute(evaluator, base_label.name, attribute, target)

    return replace(
        base_label,
        tier="predicted",
        kind="text",
        definition=Message(
            "The most probable {name}, inferred from behavior. Unknown for users with an imported value.",
            name=attribute,
        ),
        compute=compute_values,
        inputs={"evaluator": ContextInput.EVALUATOR},
        evidence=(
            Message("inferred with a probability of {probability:.0%}"),
            Message("suggested by {terms}"),
            Message("suggested by the ratings of {rated_items}"),
        ),
        depends_on_population=True,
    )


def build_probability_label(value_label: Label) -> Label:
    """Return the label NAME_probability that accompanies the inferred label NAME."""

    def get_probabilities(evaluator: LabelEvaluator) -> Float64Array:
        probabilities: Float64Array = evaluator.require_result(value_label.name).evidence["probability"]
        return probabilities

    return replace(
        value_label,
        name=f"{value_label.name}_probability",
        title=f"{value_label.title} probability",
        title_zh=f"{value_label.title_zh}的概率",
        kind="share",
        definition=Message("Calibrated probability that the value of {label} is correct.", label=value_label.name),
        compute=get_probabilities,
        evidence=(Message("calibrated on the users with an imported value"),),
    )
