"""Estimates population values from the answers to a stratified survey, with 95% confidence intervals."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.special import stdtrit

from limner.common.i18n import Message, Text, join_clauses
from limner.common.statistics import (
    CRITICAL_Z,
    SIGNIFICANCE_LEVEL,
    Interval,
    compute_critical_z,
    compute_korn_graubard_interval,
    compute_newcombe_interval,
    compute_wilson_interval,
)
from limner.storage.surveys import RATING_SCALE, SURVEY_QUESTIONS, Survey, SurveyAnswer, SurveyInvitation

MIN_AGREEMENT_RATING = 4
MIN_ANSWERS_PER_ARM = 5
"""The summary sentence compares two arms only if both have this many answers."""

_DECIMAL_PLACES = 6


class SurveyMeasure(NamedTuple):
    """A bounded quantity that each answer provides.

    Attributes:
        get_value: Returns the value, given an answer and the number of items that the respondent was shown.
        minimum: The smallest possible value.
        maximum: The largest possible value.
    """

    get_value: Callable[[SurveyAnswer, int], float]
    minimum: int = 0
    maximum: int = 1

    @property
    def span(self) -> int:
        """The width of the range of values."""
        return self.maximum - self.minimum


def _create_measures() -> dict[str, SurveyMeasure]:
    def create_question_measures(question: str) -> dict[str, SurveyMeasure]:
        return {
            question: SurveyMeasure(lambda answer, _: answer.ratings[question], RATING_SCALE[0], RATING_SCALE[-1]),
            f"{question}_agree": SurveyMeasure(lambda answer, _: answer.ratings[question] >= MIN_AGREEMENT_RATING),
        }

    measures = {}
    for question in SURVEY_QUESTIONS:
        measures.update(create_question_measures(question))
    measures["liked"] = SurveyMeasure(lambda answer, item_count: len(answer.liked_items) / item_count)
    measures["disliked"] = SurveyMeasure(lambda answer, item_count: len(answer.disliked_items) / item_count)
    return measures


SURVEY_MEASURES = _create_measures()


class SurveyEstimate(msgspec.Struct, frozen=True):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


class SurveyGroupResult(msgspec.Struct, frozen=True):
    """The estimates for one arm and one stratum.

    Attributes:
        arm: The arm, or None for all arms.
        stratum: The stratum, or None for all strata.
        population: The number of users whom the sample represents.
        covered: The fraction of the population in strata that have an answer. The measures apply only to those strata.
        invited_count: The number of invitations.
        answered_count: The number of answers.
        measures: The response rate as `response`, and each of `SURVEY_MEASURES`, which is None without answers.
    """

    arm: str | None
    stratum: str | None
    population: int
    covered: float | None
    invited_count: int = msgspec.field(name="invited")
    answered_count: int = msgspec.field(name="answered")
    measures: dict[str, SurveyEstimate | None]


class SurveyArmDifference(msgspec.Struct, frozen=True):
    """One arm's estimates minus the baseline's, over the strata in which both have answers.

    Attributes:
        arm: The compared arm.
        baseline_arm: The survey's first arm.
        stratum: The stratum, or None for all strata.
        answered_count: The smaller of the two arms' numbers of answers.
        measures: The difference in each of `SURVEY_MEASURES`, or None if the arms have no answered stratum in common.
    """

    arm: str
    baseline_arm: str = msgspec.field(name="against")
    stratum: str | None
    answered_count: int = msgspec.field(name="answered")
    measures: dict[str, SurveyEstimate | None]


class SurveyResults(msgspec.Struct, frozen=True):
    """The analysis of a survey.

    Attributes:
        survey: The survey's design.
        status: "open", "closed" or "expired".
        sentence: The result for overall satisfaction, as a sentence.
        groups: The estimates for all respondents, then by arm, by stratum, and by both.
        differences: The comparisons of arms for all respondents, then by stratum.
    """

    survey: Survey
    status: str
    sentence: Text
    groups: list[SurveyGroupResult]
    differences: list[SurveyArmDifference]


def analyze_survey(survey: Survey, invitations: Sequence[SurveyInvitation]) -> SurveyResults:
    """Estimate every measure by arm and by stratum, and compare each arm with the first."""
    stratum_sizes: dict[str, int] = {invitation.stratum: invitation.stratum_size for invitation in invitations}
    group_keys: list[tuple[str | None, str | None]] = [(arm, None) for arm in (None, *survey.arms)]
    group_keys += [(None, stratum) for stratum in stratum_sizes]
    for stratum in stratum_sizes:
        group_keys += [(arm, stratum) for arm in survey.arms]
    groups = [_summarize_group(invitations, arm, stratum, stratum_sizes) for arm, stratum in group_keys]

    baseline_arm, *other_arms = survey.arms
    z = compute_critical_z(len(other_arms))
    overall_differences = [_compare_arms(invitations, arm, baseline_arm, stratum=None, z=z) for arm in other_arms]
    differences = list(overall_differences)
    for stratum in stratum_sizes:
        differences += [_compare_arms(invitations, arm, baseline_arm, stratum, z) for arm in other_arms]
    overall_group = groups[0]
    sentence = _format_summary(overall_group, overall_differences)
    return SurveyResults(survey, survey.get_status(), sentence, groups, differences)


def _filter_invitations(
    invitations: Sequence[SurveyInvitation], arm: str | None, stratum: str | None
) -> list[SurveyInvitation]:
    """Return the invitations of one arm and one stratum. None matches all."""
    return [
        invitation
        for invitation in invitations
        if arm in (None, invitation.arm) and stratum in (None, invitation.stratum)
    ]


def _summarize_group(
    invitations: Sequence[SurveyInvitation], arm: str | None, stratum: str | None, stratum_sizes: dict[str, int]
) -> SurveyGroupResult:
    invited = _filter_invitations(invitations, arm, stratum)
    answered = [invitation for invitation in invited if invitation.answer]
    measures: dict[str, SurveyEstimate | None] = dict.fromkeys(["response", *SURVEY_MEASURES])
    if invited:
        measures["response"] = _rescale_interval(compute_wilson_interval(len(answered), len(invited)))
    if answered:
        for name, measure in SURVEY_MEASURES.items():
            measures[name] = _rescale_interval(_estimate_mean(answered, measure), measure.minimum, measure.span)
    population = sum(stratum_sizes.values()) if stratum is None else stratum_sizes[stratum]
    covered_population = sum(stratum_sizes[name] for name in {invitation.stratum for invitation in answered})
    covered_fraction = covered_population / population if population else None
    return SurveyGroupResult(arm, stratum, population, covered_fraction, len(invited), len(answered), measures)


def _compare_arms(
    invitations: Sequence[SurveyInvitation], arm: str, baseline_arm: str, stratum: str | None, z: float
) -> SurveyArmDifference:
    answered = [invitation for invitation in invitations if invitation.answer]
    arm_answers = _filter_invitations(answered, arm, stratum)
    baseline_answers = _filter_invitations(answered, baseline_arm, stratum)
    common_strata = {invitation.stratum for invitation in arm_answers}
    common_strata &= {invitation.stratum for invitation in baseline_answers}
    arm_answers = [invitation for invitation in arm_answers if invitation.stratum in common_strata]
    baseline_answers = [invitation for invitation in baseline_answers if invitation.stratum in common_strata]
    measures: dict[str, SurveyEstimate | None] = dict.fromkeys(SURVEY_MEASURES)
    if common_strata:
        for name, measure in SURVEY_MEASURES.items():
            arm_mean = _estimate_mean(arm_answers, measure, z)
            baseline_mean = _estimate_mean(baseline_answers, measure, z)
            measures[name] = _rescale_interval(compute_newcombe_interval(arm_mean, baseline_mean), scale=measure.span)
    return SurveyArmDifference(arm, baseline_arm, stratum, min(len(arm_answers), len(baseline_answers)), measures)


def _estimate_mean(answered: list[SurveyInvitation], measure: SurveyMeasure, z: float = CRITICAL_Z) -> Interval:
    """Estimate the population mean of `measure`, scaled to [0, 1]. The answers of a stratum share its weight equally.

    The standard error gets Student's small-sample correction, but only up to the error of answers that all lie at the
    two ends of the range. So a plain proportion gets Wilson's interval, and unanimous answers get a wide interval
    rather than a point.
    """
    answer_counts = Counter(invitation.stratum for invitation in answered)
    weights = np.array([invitation.stratum_size / answer_counts[invitation.stratum] for invitation in answered])
    weights /= weights.sum()
    raw_values = [
        measure.get_value(invitation.answer, len(invitation.items)) for invitation in answered if invitation.answer
    ]
    values = (np.array(raw_values, float) - measure.minimum) / measure.span
    effective_size = 1 / (weights @ weights)
    mean = values[0]
    standard_error = 0.0
    if np.ptp(values):
        mean = weights @ values
        count = len(values)
        standard_error = float(np.linalg.norm(weights * (values - mean)))
        critical_t = stdtrit(count - 1, 1 - SIGNIFICANCE_LEVEL / 2)
        corrected_error = standard_error * np.sqrt(count / (count - 1)) * critical_t / CRITICAL_Z
        bernoulli_error = np.sqrt(mean * (1 - mean) / effective_size)
        standard_error = max(standard_error, min(corrected_error, bernoulli_error))
    # Scaling the error and the sample size widens the 95% interval to the critical value `z`.
    return compute_korn_graubard_interval(mean, standard_error * z / CRITICAL_Z, effective_size * (CRITICAL_Z / z) ** 2)


def _rescale_interval(interval: Interval, offset: float = 0, scale: float = 1) -> SurveyEstimate:
    return SurveyEstimate(*(round(offset + scale * float(value), _DECIMAL_PLACES) for value in interval))


def _format_summary(overall: SurveyGroupResult, differences: list[SurveyArmDifference]) -> Text:
    """Summarize satisfaction alone, so that no arm wins on one of many measures by chance."""
    satisfaction = overall.measures["satisfaction"]
    if satisfaction is None:
        return Message("There are no answers yet.")
    if not differences:
        return Message(
            "Satisfaction is {value:.2f} of 5 (95% interval {low:.2f} to {high:.2f}).",
            value=satisfaction.value,
            low=satisfaction.low,
            high=satisfaction.high,
        )
    comparisons = join_clauses(map(_describe_difference, differences))
    return Message("In satisfaction, on a scale of 1 to 5, {comparisons}.", comparisons=comparisons)


def _describe_difference(difference: SurveyArmDifference) -> Text:
    arm = difference.arm
    baseline = difference.baseline_arm
    estimate = difference.measures["satisfaction"]
    if estimate is None or difference.answered_count < MIN_ANSWERS_PER_ARM:
        return Message('there are too few answers to compare "{arm}" with "{baseline}"', arm=arm, baseline=baseline)
    if estimate.low > 0:
        template = Message('"{arm}" is above "{baseline}" ({effect})')
    elif estimate.high < 0:
        template = Message('"{arm}" is below "{baseline}" ({effect})')
    else:
        template = Message('"{arm}" is not significantly different from "{baseline}" ({effect})')
    effect = Message(
        "{value:+.2f}, 95% interval {low:+.2f} to {high:+.2f}",
        value=estimate.value,
        low=estimate.low,
        high=estimate.high,
    )
    return template.with_arguments(arm=arm, baseline=baseline, effect=effect)
