"""Survey estimates and their confidence intervals."""

import re
from datetime import UTC, datetime

import numpy as np
import pytest
from scipy import stats

from limner.common.i18n import Renderer
from limner.experiments.surveys.analysis import analyze_survey
from limner.storage.surveys import SURVEY_QUESTIONS, Survey, SurveyAnswer, SurveyInvitation

NOW = datetime.now(UTC)


def analyze_ratings(*groups):
    """Analyze tuples of an arm, a stratum, its size, and each invited user's rating or None for no answer."""
    invitations = []
    for arm, stratum, stratum_size, ratings in groups:
        for rating in ratings:
            answer = SurveyAnswer(NOW, dict.fromkeys(SURVEY_QUESTIONS, int(rating)), ["x"], []) if rating else None
            invitations.append(
                SurveyInvitation("", "s", "", stratum, stratum_size, arm, ["x", "y"], ["X", "Y"], answer)
            )
    arms = list(dict.fromkeys(arm for arm, *_ in groups))
    return analyze_survey(Survey("s", "everyone", None, "home", arms, NOW, NOW), invitations)


def test_overall_estimates_are_weighted_to_the_population():
    results = analyze_ratings(("a", "big", 900, [5, 4, None, None]), ("a", "small", 100, [1] * 6))
    measures = results.groups[0].measures
    assert measures["satisfaction"].value == pytest.approx(0.9 * 4.5 + 0.1 * 1)
    assert [measures[name].value for name in ("novelty_agree", "liked", "response")] == [0.9, 0.5, 0.8]


def test_intervals_match_wilson_student_and_newcombe():
    ratings = [5] * 20 + [4] * 36 + [3] * 10 + [2] * 4
    results = analyze_ratings(("a", "s", 999, [4] * 48 + [2] * 32), ("b", "s", 999, ratings))
    agreement = results.groups[2].measures["relevance_agree"]
    wilson_interval = stats.binomtest(56, 70).proportion_ci(method="wilson")
    assert (agreement.low, agreement.high) == pytest.approx(wilson_interval, abs=1e-6)
    mean = results.groups[2].measures["relevance"]
    assert (mean.low, mean.high) == pytest.approx(stats.ttest_1samp(ratings, 0).confidence_interval(), abs=0.02)
    difference = results.differences[0].measures["relevance_agree"]
    assert (difference.low, difference.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)  # Newcombe (1998).
    assert '"b" is above "a" (+0.83' in results.sentence


def test_intervals_cover_the_true_mean_and_equal_arms_rarely_differ():
    rng = np.random.default_rng(0)
    strata = {"big": (900, [0.05, 0.05, 0.2, 0.3, 0.4]), "small": (100, [0.4, 0.3, 0.2, 0.05, 0.05])}
    true_mean = sum(size / 1000 * np.dot(probabilities, range(1, 6)) for size, probabilities in strata.values())
    covered_count = 0
    false_positive_count = 0
    for _ in range(100):
        groups = []
        for arm in "ab":
            for name, (size, probabilities) in strata.items():
                groups.append((arm, name, size, rng.choice(5, 15, p=probabilities) + 1))
        results = analyze_ratings(*groups)
        satisfaction = results.groups[1].measures["satisfaction"]
        covered_count += satisfaction.low <= true_mean <= satisfaction.high
        false_positive_count += "not significantly different" not in results.sentence
    assert covered_count >= 90
    assert false_positive_count <= 10


def test_group_without_answers_is_unknown_and_few_answers_give_no_comparison():
    results = analyze_ratings(("a", "s", 75, [3, 3]), ("b", "s", 75, [5]), ("a", "t", 25, [1]), ("b", "t", 25, [None]))
    groups = {(group.arm, group.stratum): group for group in results.groups}
    assert groups["b", "t"].measures["satisfaction"] is None
    assert groups["b", None].covered == 0.75
    assert groups["a", "s"].measures["satisfaction"].low < 2
    overall, answered_stratum, unanswered_stratum = (row.measures["novelty"] for row in results.differences)
    assert (overall.value, answered_stratum.value, unanswered_stratum) == (2, 2, None)
    assert "too few" in results.sentence


def test_summary_sentence_renders_in_chinese():
    results = analyze_ratings(("甲", "s", 99, [1] * 9), ("乙", "s", 99, [5] * 9), ("丙", "s", 99, [3]))
    assert not re.search("[A-Za-z]", Renderer("zh").render(results.sentence))
