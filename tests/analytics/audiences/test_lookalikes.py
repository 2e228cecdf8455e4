"""Lookalike audiences, and the target audience of an item."""

import numpy as np
import pandas as pd
import pytest

from limner import LimnerError, Workspace
from tests.support.sample_shop import CATEGORIES, USER_COUNT, generate_events

# User n prefers category n % 3, so these are half of the users who prefer coffee.
SEED_USERS = [f"u{index:03}" for index in range(0, USER_COUNT, 6)]


def compute_preference_rate(users, category):
    """Return the fraction of the table `users` whose planted preference is `category`."""
    user_numbers = [int(user.removeprefix("u")) for user in users["user"].to_pylist()]
    return np.mean([CATEGORIES[number % len(CATEGORIES)] == category for number in user_numbers])


def test_lookalikes_find_held_out_users_without_the_defining_topic(shared_workspace):
    lookalikes = shared_workspace.audience(among=SEED_USERS).lookalikes(40, without="coffee")
    scores = lookalikes["score"].to_pylist()
    assert compute_preference_rate(lookalikes, "Coffee") >= 0.9
    assert set(SEED_USERS).isdisjoint(lookalikes["user"].to_pylist())
    assert len(lookalikes) == 40
    assert scores == sorted(scores, reverse=True)
    assert lookalikes == shared_workspace.audience(among=SEED_USERS[::-1]).lookalikes(40, without="COFFEE")


def test_lookalikes_ignore_excluded_features_and_those_of_the_rule():
    users = [f"u{index:02}" for index in range(40)]
    tags = ["jazz", "rock"]
    workspace = Workspace("shop")
    workspace.ingest(pd.DataFrame({"user": users, "item": "x", "tag": tags * 20, "action": "view"}))
    workspace.ingest(pd.DataFrame({"user": users, "gender": ["female", "male"] * 20}), "users")
    workspace.build(model="popular")

    def count_distinct_scores(rule, without):
        lookalikes = workspace.audience(rule, among=users[:20:2]).lookalikes(without=without)
        return len(lookalikes["score"].unique())

    assert count_distinct_scores("everyone", tags) == 2
    assert count_distinct_scores("everyone", "性别") == 2
    assert count_distinct_scores("everyone", [*tags, "性别"]) == 1
    assert count_distinct_scores("gender = female and did view of tag (jazz, rock)", ()) == 1


def test_lookalikes_warn_about_an_unknown_excluded_feature(shared_workspace, caplog):
    shared_workspace.audience(among=SEED_USERS).lookalikes(without="cofee")
    assert '"cofee" is not a label, item or topic' in caplog.text


@pytest.mark.parametrize("seed_users", [SEED_USERS[:4], None])
def test_lookalikes_reject_too_few_seed_users_or_all_users(shared_workspace, seed_users):
    with pytest.raises(LimnerError, match="at least 5 users, but not all users"):
        shared_workspace.audience(among=seed_users).lookalikes()


def test_item_audience_resembles_buyers_and_excludes_those_who_bought_or_returned_it(shared_workspace):
    transactions = generate_events().query("action in ('purchase', 'return') and category == '母婴'")
    item = transactions.item.value_counts().index[0]
    assert compute_preference_rate(shared_workspace.audience_for(item, 20), "母婴") >= 0.9
    customers = set(transactions.user[transactions.item == item])
    assert customers.isdisjoint(shared_workspace.audience_for(item)["user"].to_pylist())


@pytest.mark.parametrize("arguments", [{"item": "fresh"}, {"category": "garden"}])
def test_cold_start_item_audience_is_ranked_by_topic_affinity(shared_workspace, arguments):
    positive_events = generate_events().query("action != 'return'")
    garden_counts = (positive_events.category == "Garden").groupby(positive_events.user).sum()
    affinities = garden_counts / (positive_events.user.value_counts() + 5)

    users = shared_workspace.audience_for(**arguments)
    scores = users.to_pandas().set_index("user").score.to_dict()
    assert scores == pytest.approx(affinities[affinities > 0].to_dict(), abs=1e-6)
    assert compute_preference_rate(users[:50], "Garden") == 1


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"item": "missing"}, "No item has the id"),
        ({"item": "bare"}, "and no category, tag or brand"),
        ({"brand": "Acme"}, "No user has a positive event for Acme"),
        ({"item": "fresh", "n": 0}, "at least 1"),
    ],
)
def test_item_audience_rejects_unusable_arguments(shared_workspace, arguments, expected_error):
    with pytest.raises(LimnerError, match=expected_error):
        shared_workspace.audience_for(**arguments)


def test_lookalikes_learn_from_known_users_and_list_unknown_users_first():
    """Parents buy diapers. Every surveyed user buys coffee, which must not be mistaken for a sign of children."""
    users = pd.DataFrame({"user": [f"u{index:02}" for index in range(80)]})
    is_parent = users.index % 2 == 0
    is_surveyed = users.index < 30
    log = pd.concat(
        [users.assign(item=np.where(is_parent, "diapers", "wine")), users[is_surveyed].assign(item="coffee")]
    )
    workspace = Workspace("shop")
    workspace.ingest(log)
    workspace.ingest(users.assign(kids_count=np.where(is_parent, "1", "none"))[is_surveyed], "users")
    workspace.build(model="popular")
    lookalikes = workspace.audience("kids_count in ('1')").lookalikes().to_pandas()
    assert set(lookalikes.user[:25]) == set(users.user[is_parent & ~is_surveyed])
    assert lookalikes.score[:25].min() > 0.5
    assert set(lookalikes.user[50:]) == set(users.user[~is_parent & is_surveyed])
    # No user is known to fail this rule, so the model compares the members with all others.
    assert len(workspace.audience("kids_count in ('1', 'none')").lookalikes()) == 50
