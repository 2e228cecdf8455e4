"""Trains the model of one attribute on a sample of the users who have a value, and scores the others."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.stats import mannwhitneyu

from limner.common.i18n import Message, Text
from limner.common.threads import limit_blas_threads
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, ALL_EVENTS, ScalarAggregate
from limner.data.timelines.columns import keep_where
from limner.labels.base import Float64Array, LabelResult, LabelUnavailableError, to_text
from limner.labels.binning import to_categorical
from limner.labels.evaluator import LabelEvaluator
from limner.labels.inferred.classifier import ClassIndices, CrossValidation, LinearScorer, cross_validate
from limner.labels.inferred.features import FEATURE_AGGREGATES, FeatureEncoder
from limner.labels.inferred.scoring import AttributeScorer, UserScores, decode_reasons
from limner.labels.inferred.targets import UNKNOWN_CODE, Target
from limner.labels.titles import get_value_title
from limner.storage.inference_reports import ClassResult, InferenceReport, PopulationComparison, ProbabilityBin
from limner.storage.label_entries import GeneratedValues

MIN_KNOWN_USERS = 50
MIN_USERS_PER_CLASS = 10
MAX_TRAINING_USERS = 50_000
MAX_TRAINING_EVENTS = 2_000_000

_MIN_CLASSES = 2
_MAX_COMPARED_USERS = 2_000  # Per group.
_MAX_EVENTS_PER_USER = MAX_TRAINING_EVENTS // MIN_KNOWN_USERS
_MIN_DIFFERENCE_AUC = 0.6
_SIGNIFICANCE_LEVEL = 0.001
_PROBABILITY_BIN_COUNT = 10
_METRIC_DECIMALS = 4
_ACTIVITY_COUNT = ScalarAggregate("count", ACTIVITY_EVENTS)


def infer_attribute(evaluator: LabelEvaluator, label_name: str, attribute: str, target: Target) -> LabelResult:
    """Return the most probable value for each user without one, and record the model card in `evaluator`.

    The evidence of the result has `probability`, `terms` and `rated_items`.

    Raises:
        LabelUnavailableError: If too few users have a value, or the model is no better than chance.
    """
    is_known = target.codes != UNKNOWN_CODE
    user_indices = _sample_users(evaluator, is_known, MAX_TRAINING_USERS)
    _check_user_count(attribute, len(user_indices))
    encoder, features, user_indices = _encode_sample(evaluator, user_indices)
    _check_user_count(attribute, len(user_indices))
    values, classes = _assign_classes(attribute, target, user_indices)
    is_trainable = np.bincount(classes)[classes] > 1  # A single rare value cannot be cross-validated.
    features = features[is_trainable]
    classes = classes[is_trainable]

    validation = cross_validate(features, classes)
    comparison = _compare_populations(evaluator, is_known)
    titles = [get_value_title(attribute.casefold(), value) for value in values]
    report = _build_report(
        label_name, attribute, list(map(to_text, titles)), int(is_known.sum()), validation, comparison
    )
    evaluator.inference_reports[label_name] = report
    if not report.is_accepted:
        raise LabelUnavailableError(
            Message("behavior that predicts {name}: the model was no better than chance", name=attribute)
        )

    with limit_blas_threads():
        linear = LinearScorer.fit(features, classes, validation.l2_penalty)
    assert evaluator.get_items is not None
    names = encoder.get_feature_names(evaluator.get_items()).dictionary_encode()
    scorer = AttributeScorer(
        encoder, linear, validation.calibrator, len(values), np.asarray(names.indices), evaluator.metadata.as_of
    )
    chunk_scores = evaluator.timelines.map_chunks(scorer.score_chunk)
    scores = UserScores(*map(evaluator.timelines.gather_results, zip(*chunk_scores, strict=True)))

    has_value = ~is_known & ~np.isnan(scores.class_indices)
    return LabelResult(
        to_categorical(keep_where(has_value, scores.class_indices), values),
        note=report.warning or "",
        evidence={
            "probability": keep_where(has_value, scores.probabilities),
            "terms": decode_reasons(scores.term_reasons, names.dictionary, has_value),
            "rated_items": decode_reasons(scores.rating_reasons, names.dictionary, has_value),
        },
        classes=tuple(target.values),
        generated_values=tuple(GeneratedValues(title, [str(title)]) for title in titles if isinstance(title, Text)),
    )


def _sample_users(evaluator: LabelEvaluator, mask: NDArray[np.bool_], max_user_count: int) -> NDArray[np.intp]:
    """Return the ascending indices of a seeded sample of the active users in `mask`, within `MAX_TRAINING_EVENTS`."""
    event_counts = evaluator[ScalarAggregate("count", ALL_EVENTS)]
    is_eligible = mask & (evaluator[_ACTIVITY_COUNT] > 0) & (event_counts <= _MAX_EVENTS_PER_USER)
    user_indices = np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))[:max_user_count]
    return np.sort(user_indices[event_counts[user_indices].cumsum() <= MAX_TRAINING_EVENTS])


def _encode_sample(
    evaluator: LabelEvaluator, user_indices: NDArray[np.intp]
) -> tuple[FeatureEncoder, csr_array, NDArray[np.intp]]:
    """Fit an encoder to the ascending `user_indices`. Return it, the non-empty feature rows, and their users."""
    matrices = evaluator.timelines.take_users(user_indices).compute_aggregates(
        FEATURE_AGGREGATES, evaluator.metadata.as_of
    )
    encoder = FeatureEncoder.fit(matrices)
    features = encoder.encode_users(matrices)
    has_features = np.diff(features.indptr) > 0
    return encoder, features[has_features], user_indices[has_features]


def _check_user_count(attribute: str, user_count: int) -> None:
    if user_count < MIN_KNOWN_USERS:
        raise LabelUnavailableError(
            Message(
                "{required} users with a known {name} and with items or categories in common; there are {count}",
                required=MIN_KNOWN_USERS,
                name=attribute,
                count=user_count,
            )
        )


def _assign_classes(attribute: str, target: Target, user_indices: NDArray[np.intp]) -> tuple[list[str], ClassIndices]:
    """Return the values with enough users, and each user's class. One more class pools the other values."""
    codes = target.codes[user_indices]
    frequent_codes = np.flatnonzero(np.bincount(codes) >= MIN_USERS_PER_CLASS)
    if len(frequent_codes) < _MIN_CLASSES:
        raise LabelUnavailableError(
            Message(
                "two values of {name} with at least {required} active users each",
                name=attribute,
                required=MIN_USERS_PER_CLASS,
            )
        )
    class_by_code = np.full(len(target.values), len(frequent_codes))
    class_by_code[frequent_codes] = np.arange(len(frequent_codes))
    return [target.values[code] for code in frequent_codes], class_by_code[codes]


def _compare_populations(evaluator: LabelEvaluator, is_known: NDArray[np.bool_]) -> PopulationComparison | None:
    """Test whether activity or features separate the users with a value from the others. None if too few lack one."""
    known_indices = _sample_users(evaluator, is_known, _MAX_COMPARED_USERS)
    other_indices = _sample_users(evaluator, ~is_known, _MAX_COMPARED_USERS)
    if len(other_indices) < MIN_USERS_PER_CLASS:
        return None
    known_counts = evaluator[_ACTIVITY_COUNT][known_indices]
    other_counts = evaluator[_ACTIVITY_COUNT][other_indices]
    activity_test = mannwhitneyu(known_counts, other_counts, method="asymptotic")
    activity_auc = activity_test.statistic / (len(known_counts) * len(other_counts))
    auc = max(activity_auc, 1 - activity_auc)
    is_different = auc >= _MIN_DIFFERENCE_AUC and activity_test.pvalue < _SIGNIFICANCE_LEVEL

    _, features, user_indices = _encode_sample(evaluator, np.union1d(known_indices, other_indices))
    groups = is_known[user_indices].astype(np.intp)
    if np.bincount(groups, minlength=_MIN_CLASSES).min() >= MIN_USERS_PER_CLASS:
        validation = cross_validate(features, groups)
        feature_auc = validation.compute_auc()
        is_different |= feature_auc >= _MIN_DIFFERENCE_AUC and validation.is_better_than_chance()
        auc = max(auc, feature_auc)
    return PopulationComparison(
        _round_metric(auc), float(np.median(known_counts)), float(np.median(other_counts)), bool(is_different)
    )


def _build_report(
    label_name: str,
    attribute: str,
    values: list[Text],
    known_user_count: int,
    validation: CrossValidation,
    comparison: PopulationComparison | None,
) -> InferenceReport:
    classes = validation.classes
    probabilities = validation.probabilities[:, : len(values)]
    predicted_classes = probabilities.argmax(axis=1)
    is_correct = predicted_classes == classes
    class_sizes = np.bincount(classes)[: len(values)]
    aucs = validation.compute_class_aucs()
    class_results = []
    for index, value in enumerate(values):
        is_predicted = predicted_classes == index
        precision = _round_metric(is_correct[is_predicted].mean()) if is_predicted.any() else None
        recall = _round_metric(is_correct[classes == index].mean())
        class_results.append(ClassResult(value, int(class_sizes[index]), _round_metric(aucs[index]), precision, recall))
    return InferenceReport(
        label=label_name,
        attribute=attribute,
        is_accepted=validation.is_better_than_chance(),
        known_user_count=known_user_count,
        training_user_count=len(classes),
        auc=_round_metric(validation.compute_auc()),
        accuracy=_round_metric(is_correct.mean()),
        log_loss=_round_metric(validation.log_loss),
        majority_value=values[class_sizes.argmax()],
        majority_accuracy=_round_metric(class_sizes.max() / len(classes)),
        majority_log_loss=_round_metric(validation.baseline_log_loss),
        classes=class_results,
        calibration=compute_calibration(probabilities.max(axis=1), is_correct),
        comparison=comparison,
    )


def compute_calibration(probabilities: Float64Array, is_correct: NDArray[np.bool_]) -> list[ProbabilityBin]:
    """Compare the probability of the predicted value with its accuracy, in bins of equal width."""
    bin_indices = np.minimum(probabilities * _PROBABILITY_BIN_COUNT, _PROBABILITY_BIN_COUNT - 1).astype(int)
    bins = []
    for bin_index in np.unique(bin_indices).tolist():
        is_member = bin_indices == bin_index
        bins.append(
            ProbabilityBin(
                min_probability=bin_index / _PROBABILITY_BIN_COUNT,
                max_probability=(bin_index + 1) / _PROBABILITY_BIN_COUNT,
                user_count=int(is_member.sum()),
                predicted=_round_metric(probabilities[is_member].mean()),
                actual=_round_metric(is_correct[is_member].mean()),
            )
        )
    return bins


def _round_metric(value: float) -> float:
    return round(float(value), _METRIC_DECIMALS)
