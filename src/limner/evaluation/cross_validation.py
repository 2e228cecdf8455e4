"""Offline evaluation: fits each model on each fold, ranks all items for the test users, and computes metrics."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import date
from time import perf_counter
from typing import Any, Literal, Unpack

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message, Option, Text, join_list
from limner.common.i18n.serialization import deserialize_text, serialize_text
from limner.common.progress import track_progress
from limner.data.events.read_options import ReadKeywords
from limner.data.events.record import Events
from limner.data.interactions.dataset import Interactions
from limner.errors import InsufficientDataError, InvalidParameterError, create_unknown_name_error
from limner.evaluation import splitters
from limner.evaluation.grid import ModelSpecifier, build_model_grid, format_params
from limner.evaluation.metrics import COUNT_COLUMNS, RANKING_METRIC_COLUMNS, GroundTruth, compute_ranking_metrics
from limner.evaluation.splitters import TrainTestSplit
from limner.io.parsing.timestamps import parse_timestamp
from limner.io.reader import LogInput, read_events
from limner.kernels.compilation import load_kernels
from limner.models import Auto, BuyAgain, Model
from limner.models.buy_again import MIN_REPEAT_RATE, compute_repeat_rate
from limner.models.query import ScoringQuery
from limner.models.ranker import validate_top_n

logger = logging.getLogger(__name__)

SplitName = Literal["kfold", "holdout", "time"]
MetricValues = dict[str, float]

TIMING_COLUMNS = ("fit_seconds", "recommend_seconds")

_DEFAULT_FOLD_COUNT = 8
_DEFAULT_TEST_FRACTION = 0.2
# The arguments of `evaluate` that each split accepts. Without `split`, the first split that accepts them all is used.
_SPLIT_ARGUMENTS = {
    "kfold": {"folds"},
    "holdout": {"test_share"},
    "time": {"cutoff", "horizon", "test_share"},
}
_NON_FLOAT_COLUMN_TYPES = {"model": pa.string(), "params": pa.string(), "n": pa.int64(), "folds": pa.int64()}
_MESSAGES_METADATA_KEY = b"messages"
_REPEATS_INCLUDED = Message("Every model may recommend items in a user's history, and repeats count as hits.")
_REPEATS_EXCLUDED = Message("Every model excludes the items in a user's history, and only new items count as hits.")


def evaluate(
    log: LogInput,
    models: ModelSpecifier | Iterable[ModelSpecifier] | None = None,
    *,
    n: int | Iterable[int] = 10,
    params: Mapping[str, object] | None = None,
    split: SplitName | None = None,
    folds: int | None = None,
    test: LogInput | None = None,
    test_share: float | None = None,
    cutoff: str | date | None = None,
    horizon: int | None = None,
    repeats: bool | None = None,
    seed: int = 0,
    **options: Unpack[ReadKeywords],
) -> pa.Table:
    """Compare recommenders offline.

    Args:
        log: Events, a file or a data frame.
        models: Model names, classes or instances, which are not modified. By default all applicable models.
        n: One or more numbers of recommendations per user.
        params: The values to try for each parameter, on the models that have it.
        split: "kfold", "holdout" or "time". By default it follows from the other arguments, or else is "kfold".
        folds: The number of folds of "kfold". By default 8.
        test: A separate test log. All of `log` is then used for training.
        test_share: The fraction of the pairs that "holdout" tests on, or of the events for "time". By default 0.2.
        cutoff: For "time", the start of the test period.
        horizon: For "time", the length of the test period in days.
        repeats: Whether all models may recommend a user's own items, which then count as hits. By default they may if
            the split allows repeats and the log's repeat rate is high.
        seed: The seed of a random split.
        **options: The options of `read_events`.

    Returns:
        One row per model configuration and value of `n`, with each metric's mean over the folds and, as `NAME_std`,
        its standard deviation. The schema metadata `split` and `repeats` describe the protocol.

    Raises:
        InvalidParameterError: If an argument is out of range, or arguments belong to different splits.
        InsufficientDataError: If no user has both a training history and a relevant test item.
    """
    events = read_events(log, **options)
    test_events = None if test is None else read_events(test, **options | {"timezone": events.timezone})
    top_n_values = sorted({validate_top_n(value) for value in (n if isinstance(n, Iterable) else [n])})
    data_split = _create_split(events, split, folds, test_events, test_share, cutoff, horizon, seed)
    first_train = _build_first_training_set(data_split)
    repeats = _resolve_repeats(repeats, data_split, first_train)
    grid = build_model_grid(models, params or {}, first_train, repeats)
    if not repeats and any(model.name == BuyAgain.name for model in grid):
        logger.warning(
            Message(
                "buy-again recommends only repeats, which do not count as hits here. Use {split} with {repeats}.",
                split=Option("split", "time"),
                repeats=Option("repeats", True),
            )
        )
    load_kernels()  # So that compilation is not timed as part of the first fit.
    trials = _run_trials(data_split, first_train, grid, top_n_values, repeats)
    trial_results = list(track_progress(trials, Message("Evaluating models"), data_split.fold_count * len(grid)))

    rows = []
    for model_index, model in enumerate(grid):
        fold_results = trial_results[model_index :: len(grid)]  # The trials are ordered by fold, then by model.
        for top_n_index, top_n in enumerate(top_n_values):
            rows.append(_summarize_folds(model, top_n, [results[top_n_index] for results in fold_results]))
    column_types = {name: _NON_FLOAT_COLUMN_TYPES.get(name, pa.float64()) for name in rows[0]}
    return pa.Table.from_pylist(rows, pa.schema(column_types, _build_metadata(data_split, repeats)))


def get_split_description(results: pa.Table) -> Text:
    """Return how the log was split for a table of `evaluate`, as a translatable noun phrase."""
    return _read_metadata_text(results, "split")


def get_repeats_description(results: pa.Table) -> Text:
    """Return whether repeats counted as hits in a table of `evaluate`, as a translatable sentence."""
    return _read_metadata_text(results, "repeats")


def _create_split(
    events: Events,
    split_name: str | None,
    fold_count: int | None,
    test_events: Events | None,
    test_fraction: float | None,
    cutoff: str | date | None,
    horizon_days: int | None,
    seed: int,
) -> TrainTestSplit:
    if split_name is not None and split_name not in _SPLIT_ARGUMENTS:
        raise create_unknown_name_error(Message("split"), split_name, _SPLIT_ARGUMENTS, parameter="split")
    arguments = {
        "test": test_events,
        "cutoff": cutoff,
        "horizon": horizon_days,
        "folds": fold_count,
        "test_share": test_fraction,
    }
    keywords = [keyword for keyword, value in arguments.items() if value is not None]
    has_only_test_argument = keywords == ["test"]
    if test_events is not None and has_only_test_argument and split_name in (None, "holdout"):
        return splitters.split_with_test_set(events, test_events)
    split_name = _infer_split_name(split_name, keywords)

    if test_fraction is None:
        test_fraction = _DEFAULT_TEST_FRACTION
    if not 0 < test_fraction < 1:
        message = Message(
            "{option} must be between 0 and 1, such as 0.2, not {value}.",
            option=Option("test_share"),
            value=test_fraction,
        )
        raise InvalidParameterError(message, parameter="test_share", value=test_fraction)
    if split_name == "kfold":
        return splitters.split_kfold(events, _DEFAULT_FOLD_COUNT if fold_count is None else fold_count, seed)
    if split_name == "holdout":
        return splitters.split_holdout(events, test_fraction, seed)
    cutoff_time = None if cutoff is None else parse_timestamp(cutoff, Option("cutoff"), events.timezone)
    return splitters.split_by_time(events, cutoff_time, horizon_days, test_fraction)


def _infer_split_name(requested_name: str | None, keywords: list[str]) -> str:
    """Return the first split that accepts all `keywords` and matches `requested_name`, if that is given."""
    for name, accepted_keywords in _SPLIT_ARGUMENTS.items():
        if requested_name in (None, name) and accepted_keywords.issuperset(keywords):
            return name
    conflicting_options = [Option(keyword) for keyword in keywords]
    if requested_name is not None:
        conflicting_options.insert(0, Option("split", requested_name))
    raise InvalidParameterError(
        Message("{options} belong to different splits.", options=join_list(conflicting_options, "and")),
        hint=Message("Omit one of them."),
        parameter="split",
        value=requested_name,
    )


def _build_first_training_set(data_split: TrainTestSplit) -> Interactions:
    train_events, _ = next(data_split.iter_folds())
    return train_events.to_interactions()


def _resolve_repeats(repeats: bool | None, data_split: TrainTestSplit, train: Interactions) -> bool:
    if repeats is None:
        return data_split.can_repeat and compute_repeat_rate(train) >= MIN_REPEAT_RATE
    if repeats and not data_split.can_repeat:
        raise InvalidParameterError(
            Message("No user-item pair is in both the training and the test set, so repeats cannot be evaluated."),
            hint=Message(
                "With {repeats}, use {split} or {test}.",
                repeats=Option("repeats", True),
                split=Option("split", "time"),
                test=Option("test"),
            ),
            parameter="repeats",
            value=repeats,
        )
    return repeats


def _run_trials(
    data_split: TrainTestSplit,
    first_train: Interactions,
    grid: list[Model[Any]],
    top_n_values: list[int],
    repeats: bool,
) -> Iterator[list[MetricValues]]:
    """For each fold and then each model, yield the metrics at each of the ascending `top_n_values`.

    `first_train` is the training set of the first fold, which the caller has already built.
    """
    for fold_index, (train_events, test_events) in enumerate(data_split.iter_folds()):
        train = first_train if fold_index == 0 else train_events.to_interactions()
        ground_truth = GroundTruth.from_split(train, test_events.to_interactions(train.scale), repeats)
        if not len(ground_truth.user_indices) or not len(train.items):
            raise InsufficientDataError(
                Message(
                    "There is nothing to evaluate ({split}): no user has both a training history and a relevant item "
                    "in the test set.",
                    split=data_split.description,
                )
            )
        query = ScoringQuery.from_user_indices(train, ground_truth.user_indices)
        item_popularity = train.histories.positive_items.count_column_entries()
        is_training_item = train.histories.seen_items.count_column_entries() > 0
        for model in grid:
            start_seconds = perf_counter()
            fitted_model = replace(model, repeats=repeats).fit_interactions(train)
            fitted_seconds = perf_counter()
            recommendations = fitted_model.rank_items(query, max(top_n_values), options={}).item_scores
            if isinstance(fitted_model, Auto):
                logger.info(fitted_model.choice.describe())
            timings = {
                "fit_seconds": fitted_seconds - start_seconds,
                "recommend_seconds": perf_counter() - fitted_seconds,
            }
            metrics_by_top_n = compute_ranking_metrics(
                recommendations, ground_truth, item_popularity, is_training_item, top_n_values
            )
            yield [metrics | timings for metrics in metrics_by_top_n]


def _summarize_folds(model: Model[Any], top_n: int, fold_metrics: list[MetricValues]) -> dict[str, object]:
    """Return one row of the result table."""
    row: dict[str, object] = {"model": model.name, "params": format_params(model), "n": top_n}
    for name in (*RANKING_METRIC_COLUMNS, *COUNT_COLUMNS, *TIMING_COLUMNS):
        row[name] = np.mean([metrics[name] for metrics in fold_metrics])
    for name in RANKING_METRIC_COLUMNS:
        values = [metrics[name] for metrics in fold_metrics]
        row[f"{name}_std"] = np.std(values, ddof=1) if len(values) > 1 else None
    row["folds"] = len(fold_metrics)
    return row


def _build_metadata(data_split: TrainTestSplit, repeats: bool) -> dict[str | bytes, str]:
    """Return the descriptions in English, and under one further key their message ids for translation."""
    descriptions = {"split": data_split.description, "repeats": _REPEATS_INCLUDED if repeats else _REPEATS_EXCLUDED}
    metadata: dict[str | bytes, str] = {key: str(description) for key, description in descriptions.items()}
    metadata[_MESSAGES_METADATA_KEY] = json.dumps(serialize_text(descriptions))
    return metadata


def _read_metadata_text(results: pa.Table, key: str) -> Text:
    descriptions: dict[str, Text] = deserialize_text(json.loads(results.schema.metadata[_MESSAGES_METADATA_KEY]))
    return descriptions[key]
