"""Creates, fits and loads models by name."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from limner.common.i18n import Message, Option
from limner.data.interactions.dataset import Interactions
from limner.errors import InvalidParameterError, create_unknown_name_error
from limner.models import serialization
from limner.models.als import ALS
from limner.models.auto import Auto
from limner.models.base import FitResult, Model
from limner.models.buy_again import BuyAgain
from limner.models.by_labels import ByLabels
from limner.models.ease import EASE
from limner.models.graph_filter import GraphFilter
from limner.models.item_cf import ItemCF
from limner.models.next_item import NextItem
from limner.models.personal_rank import PersonalRank
from limner.models.popular import Popular, Trending
from limner.models.random import Random
from limner.models.rp3beta import RP3beta
from limner.models.tags import TagNorm, TagSimple, TagTfidf
from limner.models.user_cf import UserCF

if TYPE_CHECKING:
    from limner.io.reader import LogInput

logger = logging.getLogger(__name__)

_MODEL_CLASSES: list[type[Model[Any]]] = [
    Random,
    Popular,
    Trending,
    TagSimple,
    TagNorm,
    TagTfidf,
    UserCF,
    ItemCF,
    ALS,
    PersonalRank,
    RP3beta,
    EASE,
    GraphFilter,
    BuyAgain,
    NextItem,
    ByLabels,
    Auto,
]
MODELS = {model_class.name: model_class for model_class in _MODEL_CLASSES}
"""The model classes by name, in the order in which they are listed to users."""


def get_model_class(name: str) -> type[Model[Any]]:
    """Return the class of the model `name`, ignoring case and treating `_` as `-`.

    Raises:
        InvalidParameterError: If there is no such model.
    """
    normalized_name = name.strip().lower().replace("_", "-")
    if normalized_name not in MODELS:
        raise create_unknown_name_error(Message("model"), name, MODELS, parameter="model")
    return MODELS[normalized_name]


def get_parameter_names(name: str) -> list[str]:
    """Return the names of all parameters of the model `name`."""
    return [field.name for field in fields(get_model_class(name))]


def create_model(name: str, /, **params: Any) -> Model[Any]:
    """Create an unfitted model. Parameter values may be text, as typed on a command line.

    Raises:
        InvalidParameterError: If the model or a parameter is unknown, or a value is invalid.
    """
    known_names = get_parameter_names(name)
    for parameter_name, value in params.items():
        if parameter_name == "effort" and parameter_name not in known_names:
            raise InvalidParameterError(
                Message(
                    "{option} applies only to auto, but the model is {model}.", option=Option("effort"), model=name
                ),
                hint=Message("Specify {option}.", option=Option("model", Auto.name)),
                parameter="effort",
                value=value,
            )
        if parameter_name.lower() not in known_names:
            kind = Message("{model} parameter", model=name)
            raise create_unknown_name_error(kind, parameter_name, known_names, parameter="params")
    return get_model_class(name)(**{parameter_name.lower(): value for parameter_name, value in params.items()})


def configure_model(model: str | Model[Any] | None, params: Mapping[str, object]) -> Model[Any]:
    """Create an unfitted model from a name, from another model or by default `auto`, overriding it with `params`."""
    if isinstance(model, Model):
        return create_model(model.name, **{**model.params, **params})
    return create_model(model or Auto.name, **params)


def fit(log: LogInput, model: str | Model[Any] | None = None, params: Mapping[str, object] | None = None) -> Model[Any]:
    """Fit a new model on `log`, and return it.

    Args:
        log: Events, a file, a data frame or a SciPy users-by-items matrix.
        model: A model name, or a model whose parameters to copy. By default `auto`.
        params: Parameters to override.
    """
    fitted_model = configure_model(model, params or {}).fit(log)
    if isinstance(fitted_model, Auto):
        logger.info(fitted_model.choice.describe())
    return fitted_model


def load(path: str | PathLike[str]) -> Model[Any]:
    """Open a model that `Model.save` wrote.

    Raises:
        InvalidInputError: If the file is missing, is not a model file, or has a newer format.
    """
    path = Path(path)
    model_file = serialization.read_model_file(path)
    model = create_model(model_file.header["model"], **model_file.header["params"])
    # The stored paths are the stored names of the fields of `FitResult`.
    fit_result = FitResult(
        state=model.load_state(model_file, ".learned"),
        interactions=model_file.read_value(".data", Interactions),
        feedback=model_file.read_value(".feedback", str),
    )
    serialization.record_source_file(fit_result, path, _load_fit_result)
    serialization.record_source_file(fit_result.interactions, path, _load_interactions)
    return model.set_fit_result(fit_result)


def _load_fit_result(path: Path) -> FitResult[Any]:
    return load(path).fit_result


def _load_interactions(path: Path) -> Interactions:
    return load(path).fit_result.interactions
