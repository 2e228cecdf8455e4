"""Clusters, friends and nearest neighbors."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

from tests.support.label_checks import build_workspace, get_label_by_user, make_synthetic_log


def make_clustered_log(user_counts, first_day=2):
    """Return a log whose users differ only in the one category that they view. A user id starts with the category."""
    rows = []
    for category, user_count in user_counts.items():
        for user_index in range(user_count):
            user_id = f"{category}-{first_day}-{user_index}"
            for item_index, day in enumerate([first_day, 2, 2]):
                rows.append((user_id, f"{category}{item_index}", category, f"2024-01-0{day}"))
    return pd.DataFrame(rows, columns=["user", "item", "category", "time"])


def get_values_by_category(workspace, label_name):
    values = defaultdict(set)
    for user_id, value in get_label_by_user(workspace, label_name).items():
        values[user_id.partition("-")[0]].add(value)
    return values


@pytest.mark.parametrize("categories", [["tea", "cups", "jam"], ["tea", "cups", "jam", "pens", "hats"]])
def test_clusters_are_recovered_numbered_by_size_and_named(categories):
    user_counts = {category: 40 - 5 * index for index, category in enumerate(categories)}
    workspace = build_workspace(make_clustered_log(user_counts))
    expected_numbers = {category: {number} for number, category in enumerate(categories, 1)}
    expected_names = {category: {f"likes {category}"} for category in categories}
    assert get_values_by_category(workspace, "cluster") == expected_numbers
    assert get_values_by_category(workspace, "cluster_name") == expected_names


def test_cluster_numbers_survive_new_data_and_a_historical_build():
    workspace = build_workspace(make_clustered_log({"tea": 40, "cups": 30, "jam": 20}))
    original_numbers = {"tea": {1}, "cups": {2}, "jam": {3}}
    workspace.ingest(make_clustered_log({"tea": 10, "cups": 30, "jam": 70}, first_day=1))
    workspace.build()
    assert get_values_by_category(workspace, "cluster") == original_numbers
    workspace.build(as_of="2024-01-02")
    assert get_values_by_category(workspace, "cluster") == {"jam": {1}, "cups": {2}, "tea": {3}}
    workspace.build()
    assert get_values_by_category(workspace, "cluster") == original_numbers


def test_cluster_of_new_users_gets_a_new_number():
    workspace = build_workspace(make_clustered_log({"tea": 40, "cups": 30, "jam": 20}))
    workspace.ingest(make_clustered_log({"pens": 100}))
    workspace.build()
    assert get_values_by_category(workspace, "cluster")["pens"] == {4}


@pytest.mark.parametrize(
    ("user_counts", "expected_missing_inputs"),
    [
        ({"tea": 20, "cups": 20, "jam": 9}, "50 active users"),
        ({"tea": 60}, "users who differ enough to form 3 clusters"),
    ],
)
def test_cluster_is_unavailable_for_too_few_or_identical_users(user_counts, expected_missing_inputs):
    workspace = build_workspace(make_clustered_log(user_counts))
    assert set(get_label_by_user(workspace, "cluster").values()) == {None}
    assert workspace.manifest.unavailable_labels["cluster"] == expected_missing_inputs


def test_friends_are_distinct_other_users_with_a_profile(write_file):
    contacts_file = write_file("user,friend\na,b\na,b\na,c\na,a\na,nobody\nb,a\n", "contacts.csv")
    workspace = build_workspace(write_file("user,item\na,x\nb,x\nc,y\n"), other_sources={"contacts": contacts_file})
    assert get_label_by_user(workspace, "friends") == {"a": 2, "b": 1, "c": 0}
    assert [workspace.profile(user_id)["friends"] for user_id in "abc"] == [["b", "c"], ["a"], []]


def test_neighbors_have_highest_cosine_similarity():
    log = make_synthetic_log(3000)[["user", "item"]].dropna()
    workspace = build_workspace(log)
    user_items = pd.crosstab(log.user, log.item).clip(upper=1)
    unit_vectors = user_items.div(np.sqrt(user_items.sum(axis=1)), axis=0)
    for user_id, cosines in (unit_vectors @ unit_vectors.T).iterrows():
        expected = cosines[cosines > 0].drop(user_id)
        neighbors = workspace.profile(user_id)["neighbours"]
        similarities = [neighbor["likeness"] for neighbor in neighbors]
        assert similarities == pytest.approx(expected.nlargest(5).tolist(), abs=1e-4)
        assert similarities == pytest.approx([expected[neighbor["user"]] for neighbor in neighbors], abs=1e-4)
