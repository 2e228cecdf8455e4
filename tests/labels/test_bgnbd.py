"""BG/NBD and Gamma-Gamma, against a published example, numerical integration, and simulation of their assumptions."""

from dataclasses import astuple

import numpy as np
import pytest
from scipy import stats

from limner.labels.predicted.bgnbd import BgNbd, GammaGamma, RepeatHistories


def create_history(repeat_count, span_days, age_days):
    return RepeatHistories(*np.array([[repeat_count], [span_days], [age_days]], float))


def simulate_purchase_times(model, user_count, seed=0):
    """Return the times of each user's repeat purchases, with infinity after their dropout."""
    generator = np.random.default_rng(seed)
    rates = generator.gamma(model.r, 1 / model.alpha, user_count)
    times = generator.exponential(1 / rates[:, None], (user_count, 120)).cumsum(axis=1)
    repeat_limits = generator.geometric(generator.beta(model.a, model.b, user_count))
    return np.where(np.arange(120) < repeat_limits[:, None], times, np.inf)


def test_expected_purchases_match_published_example():
    """Fader, Hardie and Lee, "Implementing the BG/NBD Model for Customer Base Analysis in Excel": 1.226 in 39 weeks."""
    model = BgNbd(r=0.243, alpha=4.414, a=0.793, b=2.426)
    assert model.compute_expected_purchases(create_history(2, 30.43, 38.86), 39) == pytest.approx(1.226, abs=1e-3)


@pytest.mark.parametrize(
    "parameters", [(0.8, 60, 0.003, 400), (0.2, 30, 0.8, 2.4), (5, 900, 1.01, 0.5), (2, 3, 90, 300)]
)
@pytest.mark.parametrize("repeat_count", [0, 3, 3000])
def test_expected_purchases_match_numerical_integration(parameters, repeat_count):
    model = BgNbd(*parameters)
    history = create_history(repeat_count, 300 if repeat_count else 0, 300)
    dropout = stats.beta(model.a, model.b + repeat_count).ppf((np.arange(4000) + 0.5) / 4000).clip(min=1e-12)
    # Given the dropout probability p and the rate λ, an active user makes (1 − exp(−λpt)) / p purchases.
    expected_if_active = -np.expm1(-(model.r + repeat_count) * np.log1p(dropout * 90 / (model.alpha + 300))) / dropout
    expected = (1 - model.compute_dropout_probabilities(history)) * expected_if_active.mean()
    assert model.compute_expected_purchases(history, 90) == pytest.approx(expected, rel=2e-3)


def test_bg_nbd_recovers_parameters_and_predicts_simulated_purchases():
    true_model = BgNbd(r=0.8, alpha=30, a=0.8, b=2.5)
    times = simulate_purchase_times(true_model, 4900)
    is_past = times <= 300
    histories = RepeatHistories(is_past.sum(axis=1) * 1.0, np.where(is_past, times, 0).max(axis=1), np.full(4900, 300))
    model = BgNbd.fit(histories)
    assert astuple(model) == pytest.approx(astuple(true_model), rel=0.2)
    future_counts = np.sum(~is_past & (times <= 390), axis=1)
    assert model.compute_expected_purchases(histories, 90).sum() == pytest.approx(future_counts.sum(), rel=0.06)
    probabilities = model.compute_purchase_probabilities(histories, 90)
    for is_member in (probabilities < 0.2, probabilities > 0.6):
        assert probabilities[is_member].mean() == pytest.approx(np.mean(future_counts[is_member] > 0), abs=0.04)


def test_gamma_gamma_recovers_parameters_and_shrinks_toward_the_population():
    generator = np.random.default_rng(0)
    rates = generator.gamma(4, 1 / 1500, 4900)
    order_counts = generator.integers(1, 9, 4900) * 1.0
    mean_values = generator.gamma(6 * order_counts, 1 / rates) / order_counts
    model = GammaGamma.fit(order_counts, mean_values)
    assert astuple(model) == pytest.approx((6, 4, 1500), rel=0.2)
    errors = model.compute_expected_values(order_counts, mean_values) - 6 / rates
    assert np.mean(errors**2) < np.mean((mean_values - 6 / rates) ** 2)
    assert abs(errors.mean()) < 0.02 * mean_values.mean()


@pytest.mark.parametrize("user_count", [0, 50])
def test_models_stay_finite_without_repeats_or_variation(user_count):
    zeros = np.zeros(user_count)
    model = BgNbd.fit(RepeatHistories(zeros, zeros, zeros + 100))
    assert np.isfinite(model.compute_expected_purchases(create_history(0, 0, 100), 30)).all()
    values = GammaGamma.fit(zeros + 2, zeros + 10).compute_expected_values(zeros + 2, zeros + 10)
    assert values == pytest.approx(zeros + 10, rel=0.01)
