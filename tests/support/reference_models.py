"""The models' formulas in plain Python, as an independent reference for the optimized code, and test log helpers."""

import math
import random
from collections import Counter, defaultdict

import pyarrow as pa

TIE_DECIMALS = 9


def generate_tagged_rows(seed, user_count=30, item_count=25, tag_count=8, row_count=260):
    """Return (user, item, tag) rows in which item and tag frequencies are skewed."""
    generator = random.Random(seed)

    def draw_skewed_index(count):
        return int(count * generator.random() ** 2)

    return [
        (f"u{generator.randrange(user_count)}", f"i{draw_skewed_index(item_count)}", f"t{draw_skewed_index(tag_count)}")
        for _ in range(row_count)
    ]


def build_table(rows, column_names=("user", "item", "tag")):
    """Convert row tuples to an Arrow table. Surplus column names are ignored."""
    columns = [list(values) for values in zip(*rows, strict=True)]
    return pa.table(dict(zip(column_names, columns, strict=False)))


def group_recommendations(table):
    """Return each user's (item, score) pairs, in the order of a recommendation table."""
    recommendations = defaultdict(list)
    for row in table.to_pylist():
        recommendations[row["user"]].append((row["item"], row["score"]))
    return dict(recommendations)


def group_values(pairs):
    """Return the set of values of each key, from (key, value) pairs."""
    groups = defaultdict(set)
    for key, value in pairs:
        groups[key].add(value)
    return groups


def group_items_by_user(rows):
    """Return each user's set of items, from (user, item, tag) rows."""
    return group_values((user, item) for user, item, _ in rows)


def group_users_by_item(rows):
    """Return each item's set of users, from (user, item, tag) rows."""
    return group_values((item, user) for user, item, _ in rows)


def select_top_scores(scores, count):
    """Return the `count` highest (key, score) pairs, with ties broken by ascending key."""
    return sorted(scores.items(), key=lambda pair: (-round(pair[1], TIE_DECIMALS), pair[0]))[:count]


def find_neighbors(feature_sets, k, discount_frequent_features):
    """Return the `k` nearest keys of each key of `feature_sets`, with their cosine similarities."""
    frequencies = Counter()
    for features in feature_sets.values():
        frequencies.update(features)

    def compute_cosine(first_features, second_features):
        overlap = sum(
            1 / math.log1p(frequencies[feature]) if discount_frequent_features else 1
            for feature in first_features & second_features
        )
        return overlap / math.sqrt(len(first_features) * len(second_features))

    neighbors = {}
    for key, features in feature_sets.items():
        similarities = {
            other_key: compute_cosine(features, other_features)
            for other_key, other_features in feature_sets.items()
            if other_key != key and features & other_features
        }
        neighbors[key] = dict(select_top_scores(similarities, k))
    return neighbors


def compute_scores(rows, model_name, **params):
    """Return each user's score of each item outside the user's history."""
    if model_name == "popular":
        scores = _compute_popularity_scores(rows)
    elif model_name == "user-cf":
        scores = _compute_user_cf_scores(rows, **params)
    elif model_name == "item-cf":
        scores = _compute_item_cf_scores(rows, **params)
    else:
        scores = _compute_tag_scores(rows, model_name)
    unseen_scores = {}
    for user, history in group_items_by_user(rows).items():
        unseen_scores[user] = {item: score for item, score in scores[user].items() if item not in history}
    return unseen_scores


def _compute_popularity_scores(rows):
    popularity = {item: len(users) for item, users in group_users_by_item(rows).items()}
    return dict.fromkeys(group_items_by_user(rows), popularity)


def _compute_user_cf_scores(rows, k, iif=False):
    user_items = group_items_by_user(rows)
    scores = defaultdict(Counter)
    for user, neighbors in find_neighbors(user_items, k, iif).items():
        for neighbor, similarity in neighbors.items():
            scores[user].update(dict.fromkeys(user_items[neighbor], similarity))
    return scores


def _compute_item_cf_scores(rows, k, iuf=False, norm=False):
    item_users = group_users_by_item(rows)
    scores = defaultdict(Counter)
    for item, neighbors in find_neighbors(item_users, k, iuf).items():
        divisor = max(neighbors.values()) if norm and neighbors else 1
        for user in item_users[item]:
            scores[user].update({neighbor: similarity / divisor for neighbor, similarity in neighbors.items()})
    return scores


def _compute_tag_scores(rows, model_name):
    user_tags = group_values((user, tag) for user, _, tag in rows)
    tag_users = group_values((tag, user) for user, _, tag in rows)
    scores = defaultdict(Counter)
    for user, _, user_tag in rows:
        divisors = {
            "tag-simple": 1,
            "tag-norm": len(user_tags[user]) * len(tag_users[user_tag]),
            "tag-tfidf": math.log1p(len(tag_users[user_tag])),
        }
        for _, item, item_tag in rows:
            if item_tag == user_tag:
                scores[user][item] += 1 / divisors[model_name]
    return scores
