"""Explains each user's prediction by the features that contribute most to it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common.i18n import ContextMessage, Message
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, PURCHASE_EVENTS, EventFilter
from limner.data.timelines.term_matrix import to_list_array
from limner.kernels.csr import IMPLICIT_ONES, CsrMatrix
from limner.labels.base import Float64Array
from limner.labels.predicted.features import FEATURES, HORIZONS_PER_LONG_WINDOW, FeatureTable
from limner.labels.predicted.learners import stack_features
from limner.labels.predicted.scoring import map_user_blocks, select_feature_rows
from limner.labels.predicted.training_windows import BooleanMask
from limner.storage.label_entries import GeneratedValues

ContributionFunction = Callable[[FeatureTable], Mapping[str, Float64Array]]
UserFilter = Callable[[FeatureTable], BooleanMask]

MAX_REASONS = 3
MAX_USERS_FOR_MEAN = 100_000
"""The mean contribution of each feature is estimated from a sample of at most this many users."""

_MIN_RELATIVE_STRENGTH = 0.1  # As a fraction of the user's strongest reason.

_STANDARD_TARGET_TITLES = {
    PURCHASE_EVENTS: ContextMessage("target event", "purchase"),
    ACTIVITY_EVENTS: ContextMessage("target event", "activity"),
}
_CUSTOM_TARGET_TITLE = ContextMessage("target event", "target event")


class PredictionReasons(NamedTuple):
    """The reasons of all users.

    Attributes:
        lists: For each user, a list of reasons in English, strongest first.
        generated_values: The messages that keep those reasons translatable.
    """

    lists: pa.Array
    generated_values: tuple[GeneratedValues, ...]


class _Reason(NamedTuple):
    """A feature and its rounded value."""

    feature_name: str
    value: float


class _BlockReasons(NamedTuple):
    """The reasons of one block of users, before they are formatted.

    Attributes:
        reason_counts: The number of reasons of each user.
        codes: For all reasons in user order, an index into `distinct_reasons`.
        distinct_reasons: The reasons that occur in the block.
    """

    reason_counts: NDArray[np.intp]
    codes: NDArray[np.int32]
    distinct_reasons: list[_Reason]


def is_custom_target(target: EventFilter) -> bool:
    """Return whether `target` is anything other than any purchase or any activity."""
    return target not in _STANDARD_TARGET_TITLES


def compute_reasons(
    compute_contributions: ContributionFunction,
    features: FeatureTable,
    user_filter: UserFilter,
    target: EventFilter,
    horizon_days: int,
) -> PredictionReasons:
    """Return the themes that contribute most to the deviation of each user's score from the mean, in its direction.

    A theme is reported by the value of its strongest known feature.

    Args:
        compute_contributions: Returns each feature's contribution to the score.
        features: The features of all users.
        user_filter: Selects the users who get reasons, and who define the mean.
        target: The predicted event.
        horizon_days: The prediction horizon.
    """
    mean_contributions = _compute_mean_contributions(compute_contributions, features, user_filter)
    explain_block = partial(
        _explain_block, compute_contributions, mean_contributions, user_filter, is_custom_target(target)
    )
    count_blocks = []
    code_blocks = []
    coded_reasons: list[_Reason] = []
    for block in map_user_blocks(explain_block, features, Message("Explaining predictions")):
        count_blocks.append(block.reason_counts)
        code_blocks.append(block.codes + np.int32(len(coded_reasons)))
        coded_reasons += block.distinct_reasons

    texts = {reason: str(format_reason(*reason, target, horizon_days)) for reason in dict.fromkeys(coded_reasons)}
    encoded_texts = pa.array([texts[reason] for reason in coded_reasons], pa.string()).dictionary_encode()
    offsets = np.append(0, np.concatenate(count_blocks).cumsum())
    reason_matrix = CsrMatrix(offsets, np.concatenate(code_blocks).view(np.uint32), IMPLICIT_ONES, column_count=0)
    lists = to_list_array(reason_matrix, encoded_texts.take(reason_matrix.column_indices))
    return PredictionReasons(lists, _group_by_feature(texts, target, horizon_days))


def format_reason(feature_name: str, value: float, target: EventFilter, horizon_days: int) -> Message:
    """Return the reason that states `value` of a feature."""
    feature = FEATURES[feature_name]
    if not feature.is_target_specific:
        return feature.reason_template.with_arguments(count=value)
    return feature.reason_template.with_arguments(
        count=value,
        event=_STANDARD_TARGET_TITLES.get(target, _CUSTOM_TARGET_TITLE),
        days=horizon_days,
        long_days=HORIZONS_PER_LONG_WINDOW * horizon_days,
    )


def _group_by_feature(
    texts: Mapping[_Reason, str], target: EventFilter, horizon_days: int
) -> tuple[GeneratedValues, ...]:
    groups: dict[str, GeneratedValues] = {}
    for (feature_name, value), text in sorted(texts.items()):
        if feature_name not in groups:
            message = format_reason(feature_name, value, target, horizon_days)
            groups[feature_name] = GeneratedValues(message, values=[], counts=[])
        groups[feature_name].values.append(text)
        groups[feature_name].counts.append(value)
    return tuple(groups.values())


def _compute_mean_contributions(
    compute_contributions: ContributionFunction, features: FeatureTable, user_filter: UserFilter
) -> dict[str, float]:
    user_indices = np.flatnonzero(user_filter(features))
    if len(user_indices) > MAX_USERS_FOR_MEAN:
        user_indices = np.random.default_rng(0).choice(user_indices, MAX_USERS_FOR_MEAN, replace=False)
    contributions = compute_contributions(select_feature_rows(features, user_indices))
    return {name: float(values.mean()) for name, values in contributions.items()}


def _explain_block(
    compute_contributions: ContributionFunction,
    mean_contributions: Mapping[str, float],
    user_filter: UserFilter,
    has_custom_target: bool,
    block_features: FeatureTable,
) -> _BlockReasons:
    is_explained = user_filter(block_features)
    user_indices = np.flatnonzero(is_explained)
    features = select_feature_rows(block_features, user_indices)
    feature_names = list(mean_contributions)
    contributions = compute_contributions(features)

    # Both matrices have one row per user and one column per feature. A positive effect agrees with the overall one.
    deviations = np.array([contributions[name] - mean_contributions[name] for name in feature_names], np.float32)
    effects = np.ascontiguousarray(deviations.T)
    effects *= np.sign(effects.sum(axis=1, keepdims=True))
    feature_values = stack_features(features, feature_names).T

    themes = _group_by_theme(feature_names, has_custom_target)
    row_indices, feature_indices = _select_reasons(effects, feature_values, themes)
    codes = np.empty(len(row_indices), np.int32)
    distinct_reasons: list[_Reason] = []
    for feature_index in np.unique(feature_indices):
        name = feature_names[feature_index]
        uses_feature = feature_indices == feature_index
        values = feature_values[row_indices[uses_feature], feature_index]
        rounded_values = values.round() if FEATURES[name].is_count else _round_to_two_digits(values)
        distinct_values, value_codes = np.unique(rounded_values, return_inverse=True)
        codes[uses_feature] = len(distinct_reasons) + value_codes
        distinct_reasons += [_Reason(name, value) for value in distinct_values.tolist()]
    reason_counts = np.bincount(user_indices[row_indices], minlength=len(is_explained))
    return _BlockReasons(reason_counts, codes, distinct_reasons)


def _group_by_theme(feature_names: Sequence[str], has_custom_target: bool) -> list[list[int]]:
    """Return the feature indices of each theme. The history of a custom target event forms themes of its own."""
    themes = defaultdict(list)
    for index, name in enumerate(feature_names):
        feature = FEATURES[name]
        themes[feature.theme, has_custom_target and feature.is_target_specific].append(index)
    return list(themes.values())


def _select_reasons(
    effects: NDArray[np.float32], feature_values: Float64Array, themes: Sequence[list[int]]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the row index and the feature index of each reason, by row and then by descending strength."""
    leading_features = np.empty((len(effects), len(themes)), np.intp)
    strengths = np.empty((len(effects), len(themes)))
    for theme_index, feature_indices in enumerate(themes):
        theme_effects = effects[:, feature_indices]
        known_effects = np.where(np.isfinite(feature_values[:, feature_indices]), theme_effects, -np.inf)
        leading_features[:, theme_index] = np.take(feature_indices, known_effects.argmax(axis=1))
        strengths[:, theme_index] = np.where(known_effects.max(axis=1) > -np.inf, theme_effects.sum(axis=1), 0)
    top_themes = np.argsort(-strengths, axis=1, kind="stable")[:, :MAX_REASONS]
    top_strengths = np.take_along_axis(strengths, top_themes, axis=1)
    top_features = np.take_along_axis(leading_features, top_themes, axis=1)
    max_strengths = top_strengths[:, :1].clip(min=0)
    row_indices, ranks = np.nonzero(top_strengths > _MIN_RELATIVE_STRENGTH * max_strengths)
    return row_indices, top_features[row_indices, ranks]


def _round_to_two_digits(values: Float64Array) -> Float64Array:
    """Round to two significant digits, but to at most two decimals. Adding 0.0 turns -0.0 into 0.0."""
    unit = 10 ** (np.floor(np.log10(np.fmax(np.abs(values), 0.1))) - 1)
    return np.asarray(((values / unit).round() * unit).round(2) + 0.0)
