"""Stratified sampling and the assignment to arms."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from limner.experiments.surveys.sampling import allocate_sample, draw_stratified_sample


def test_allocation_is_proportional_with_a_minimum_for_small_strata():
    assert allocate_sample([6000, 3000, 1000], sample_size=1000, arm_count=2) == [600, 300, 100]
    assert allocate_sample([6000, 3000, 50, 7], sample_size=347, arm_count=2) == [200, 100, 40, 7]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=8), st.integers(32, 400), st.integers(1, 4))
def test_sample_has_the_requested_size_and_balanced_arms(stratum_sizes, sample_size, arm_count):
    stratum_indices = np.repeat(np.arange(len(stratum_sizes)), stratum_sizes)
    strata = {str(index): stratum_indices == index for index in range(len(stratum_sizes))}
    sample = list(draw_stratified_sample(strata, sample_size, arm_count, np.random.default_rng(0), str))
    assert len({user.row_index for user in sample}) == len(sample) == min(sample_size, sum(stratum_sizes))
    for user in sample:
        assert strata[user.stratum][user.row_index]
        assert user.stratum_size == stratum_sizes[int(user.stratum)]
    for stratum in (None, *strata):
        arm_indices = [user.arm_index for user in sample if stratum in (None, user.stratum)]
        arm_sizes = np.bincount(arm_indices, minlength=arm_count)
        assert arm_sizes.any()
        assert np.ptp(arm_sizes) <= 1


def test_ineligible_users_are_removed_from_the_stratum_size():
    user_count = 90
    eligible_indices = {index for index in range(user_count) if index % 3 != 0}

    def prepare_user(row_index):
        return row_index if row_index in eligible_indices else None

    strata = {"all": np.ones(user_count, bool)}
    rng = np.random.default_rng(0)
    sample = list(draw_stratified_sample(strata, user_count, arm_count=1, rng=rng, prepare_user=prepare_user))
    assert len(sample) == len(eligible_indices)
    assert {user.stratum_size for user in sample} == {len(eligible_indices)}
