"""Expands the models of an evaluation into every combination of the parameter values to try."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from limner.common.i18n import Message, join_list
from limner.data.interactions.dataset import Interactions
from limner.errors import InvalidParameterError
from limner.models import MODELS, Model, create_model
from limner.models.registry import get_parameter_names

ModelSpecifier = str | Model[Any] | type[Model[Any]]
"""A model's name, instance or class."""


def build_model_grid(
    models: ModelSpecifier | Iterable[ModelSpecifier] | None,
    params: Mapping[str, object],
    interactions: Interactions,
    repeats: bool,
) -> list[Model[Any]]:
    """Return the distinct unfitted models to evaluate.

    Args:
        models: The models. By default all that are applicable.
        params: A value or a list of values per parameter. Each applies to the models that have that parameter.
        interactions: The training data that the default models must be applicable to.
        repeats: Whether repeats count as hits. If not, the default models exclude those that recommend repeats.

    Raises:
        InvalidParameterError: If `models` is empty, or no model has one of the parameters.
    """
    if models is None:
        models = _list_default_models(interactions, repeats)
    elif isinstance(models, str | Model | type):
        models = [models]
    base_models = [_instantiate_model(specifier) for specifier in models]
    if not base_models:
        raise InvalidParameterError(
            Message("Specify at least one model."),
            hint=Message("Choose from: {choices}.", choices=join_list(MODELS)),
            parameter="models",
        )
    values_by_parameter = {name.lower(): _to_value_list(values) for name, values in params.items()}
    _validate_parameter_names(values_by_parameter, base_models)

    grid = []
    for model in base_models:
        model_parameters = get_parameter_names(model.name)
        model_values = {name: values for name, values in values_by_parameter.items() if name in model_parameters}
        for combination in product(*model_values.values()):
            overrides = dict(zip(model_values, combination, strict=True))
            grid.append(replace(model, **overrides))
    return list(dict.fromkeys(grid))


def format_params(model: Model[Any]) -> str:
    """Format a model's parameters as on the command line, such as "k=20 norm=true".

    `repeats` is omitted, because an evaluation sets it for all models. So is a flag that is off by default.
    """
    assignments = []
    for name, value in model.params.items():
        is_disabled_by_default = value is False and name != "weighted"  # The default of `weighted` is None.
        if name == "repeats" or is_disabled_by_default:
            continue
        assignments.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={str(value).lower()}")
    return " ".join(assignments)


def _list_default_models(interactions: Interactions, repeats: bool) -> list[str]:
    return [
        name
        for name, model_class in MODELS.items()
        if model_class.is_applicable(interactions) and (repeats or not model_class.repeats)
    ]


def _instantiate_model(specifier: ModelSpecifier) -> Model[Any]:
    if isinstance(specifier, str):
        return create_model(specifier)
    return specifier() if isinstance(specifier, type) else specifier


def _to_value_list(values: object) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _validate_parameter_names(names: Iterable[str], models: list[Model[Any]]) -> None:
    known_names: dict[str, None] = {}
    for model in models:
        known_names |= dict.fromkeys(get_parameter_names(model.name))
    del known_names["repeats"]  # It is an argument of the evaluation, and applies to all models.
    for name in names:
        if name not in known_names:
            raise InvalidParameterError(
                Message('None of these models has a parameter "{name}".', name=name),
                hint=Message("Choose from: {choices}.", choices=join_list(known_names)),
                parameter="params",
                value=name,
            )
