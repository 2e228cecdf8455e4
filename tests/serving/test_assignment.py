"""The hash that enrolls users in an experiment and assigns their arms."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, chisquare

from limner.serving.assignment import assign_arm_index, select_assignment_key

USER_KEYS = [f"user:{index}" for index in range(20_000)]

# Each row has an experiment name, a key, the output of `printf 'NAME\0KEY' | b2sum -l 128`, the arm in a 50:50 split,
# the arm in a 20:30:50 split, and the smallest whole percentage of traffic that enrolls the key.
KNOWN_ASSIGNMENTS = [
    ("home-page", "user:u1", "6bb249fccbb8c3372684036f9a3ff418", 0, 0, 43),
    ("home-page", "user:u2", "40b082788ffd822e367b497fc56aa54c", 0, 1, 26),
    ("home-page", "user:u3", "6d95dff315c6cc91df0976f6e1e5d2d1", 1, 2, 43),
    ("home-page", "device:d42", "f58aed826c381007cda3f2ed76dcf7a2", 1, 2, 96),
    ("home-page", "email:ann@example.com", "5dc61f74c3a664d53ff64932ad3a0837", 0, 1, 37),
    ("首页", "user:张三", "e79f24b459cd2ac065c8b8dbe255fe38", 0, 1, 91),
    ("mail", "user:u1", "9813cb777e46f4725f221a6a8cf51e7d", 0, 1, 60),
    ("mail", "user:u2", "f360ab87f7d3652047dd2c735930d21d", 0, 1, 96),
]


@pytest.mark.parametrize(("name", "key", "digest", "two_way_arm", "three_way_arm", "percent"), KNOWN_ASSIGNMENTS)
def test_assignment_follows_the_documented_hash(name, key, digest, two_way_arm, three_way_arm, percent):
    enrollment_value = int(digest[:16], 16) / 2**64
    arm_value = int(digest[16:], 16) / 2**64
    assert two_way_arm == (arm_value >= 0.5)
    assert three_way_arm == (arm_value >= 0.2) + (arm_value >= 0.5)
    assert (percent - 1) / 100 <= enrollment_value < percent / 100
    assert assign_arm_index(name, key, [0.5, 0.5]) == two_way_arm
    assert assign_arm_index(name, key, [0.2, 0.3, 0.5], percent / 100) == three_way_arm
    assert assign_arm_index(name, key, [0.2, 0.3, 0.5], (percent - 1) / 100) is None


@given(st.text(), st.lists(st.floats(0.01, 100), min_size=2, max_size=20), st.floats(0, 1), st.floats(0, 1))
def test_raising_the_traffic_fraction_moves_no_user_between_arms(name, weights, first_fraction, second_fraction):
    fractions = (0, *sorted([first_fraction, second_fraction]), 1)
    for key in USER_KEYS[:50]:
        at_zero, at_lower, at_higher, at_full = (assign_arm_index(name, key, weights, value) for value in fractions)
        assert at_zero is None
        assert at_lower in (None, at_higher)
        assert at_higher in (None, at_full)
        assert at_full in range(len(weights))


def test_arm_sizes_follow_the_weights_within_a_traffic_fraction():
    weights = [1, 3, 6]
    traffic_fraction = 0.4
    counts = Counter(assign_arm_index("trial", key, weights, traffic_fraction) for key in USER_KEYS)
    arm_fractions = [traffic_fraction * weight / sum(weights) for weight in weights]
    expected = [len(USER_KEYS) * fraction for fraction in (1 - traffic_fraction, *arm_fractions)]
    assert chisquare([counts[arm] for arm in (None, 0, 1, 2)], expected).pvalue > 0.01


def test_two_experiments_enroll_and_assign_independently():
    counts = Counter(
        (assign_arm_index("trial-1", key, [1, 1], 0.5), assign_arm_index("trial-2", key, [1, 1], 0.5))
        for key in USER_KEYS
    )
    contingency_table = [[counts[None, arm], counts[0, arm], counts[1, arm]] for arm in (None, 0, 1)]
    assert chi2_contingency(contingency_table).pvalue > 0.01


@given(st.permutations(["device:1", "email:a@b.org", "user:b", "user:c", "cookie:0"]))
def test_assignment_key_is_the_first_account_id_in_any_key_order(keys):
    assert select_assignment_key(keys) == "user:b"
