"""Tests of tree ensemble inference against LightGBM."""

import lightgbm
import numpy as np
import pytest

from limner.kernels.trees import TreeEnsemble

SAMPLE_COUNT = 1_000
MISSING_FRACTION = 0.2


@pytest.mark.parametrize(
    ("leaf_count", "min_samples_per_leaf"), [(2, 5), (48, 5), (8, 10_000)], ids=["stumps", "deep", "no split"]
)
def test_scores_match_lightgbm_and_contributions_sum_to_them(leaf_count, min_samples_per_leaf):
    rng = np.random.default_rng(0)
    train_features, test_features = rng.normal(size=(2, 4, SAMPLE_COUNT))
    targets = train_features[0] * train_features[1] + train_features[2] > 0
    # Only the first feature has missing values in training, but all features do at inference.
    train_features[0, rng.random(SAMPLE_COUNT) < MISSING_FRACTION] = np.nan
    test_features[rng.random(test_features.shape) < MISSING_FRACTION] = np.nan
    parameters = {
        "objective": "binary",
        "num_leaves": leaf_count,
        "min_data_in_leaf": min_samples_per_leaf,
        "verbosity": -1,
        "num_threads": 1,
    }
    booster = lightgbm.train(parameters, lightgbm.Dataset(train_features.T, targets), num_boost_round=20)
    contributions = np.zeros(test_features.shape)

    scores = TreeEnsemble.from_lightgbm_text(booster.model_to_string()).predict_scores(test_features, contributions)

    np.testing.assert_allclose(scores, booster.predict(test_features.T, raw_score=True, num_threads=1), atol=1e-12)
    bias_terms = scores - contributions.sum(axis=0)
    assert np.ptp(bias_terms) < 1e-9
