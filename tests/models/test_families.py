"""The latent, graph, linear, temporal and cold-start models, against dense linear algebra and small known cases."""

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from numpy.polynomial import chebyshev
from scipy import sparse

import limner
from limner.errors import LimitExceededError
from limner.models import (
    ALS,
    EASE,
    BuyAgain,
    ByLabels,
    GraphFilter,
    ItemCF,
    NextItem,
    PersonalRank,
    Popular,
    RP3beta,
    Trending,
    create_model,
)
from tests.support.reference_models import (
    build_table,
    find_neighbors,
    generate_tagged_rows,
    group_items_by_user,
    group_recommendations,
    group_users_by_item,
)

USER_COUNT = 40
ITEM_COUNT = 22


class ColdStartData(NamedTuple):
    log: pa.Table
    users: pa.Table
    items: pa.Table


@pytest.fixture(params=range(3))
def matrix(request):
    """A random binary users-by-items matrix without an empty row or column."""
    shape = USER_COUNT, ITEM_COUNT
    random_entries = np.random.default_rng(request.param).random(shape) < 0.2
    return np.sign(random_entries + np.eye(*shape) + np.eye(*shape, k=ITEM_COUNT - USER_COUNT))


@pytest.fixture
def cold_start_data():
    """The users f4 and m4 have only attributes, and the item oolong has only a category."""
    rows = []
    for prefix, items in {"f": ["tea", "jam"], "m": ["ale", "jam"]}.items():
        for index in range(4):
            rows += [(f"{prefix}{index}", item) for item in items]
    user_rows = [(f"f{index}", "F") for index in range(5)] + [(f"m{index}", "M") for index in range(5)]
    return ColdStartData(
        log=build_table(rows),
        users=build_table(user_rows, ("user", "gender")),
        items=pa.table({"item": ["tea", "ale", "oolong"], "category": ["Leaf", "Brew", "Leaf"]}),
    )


def assert_scores_match(model, matrix, expected_scores, relative_tolerance=1e-4):
    """Check that `model` recommends the positive `expected_scores` of the items outside each history."""
    recommendations = model.fit(sparse.csr_array(matrix)).recommend(n=1000).to_pydict()
    actual_scores = np.zeros(matrix.shape)
    actual_scores[recommendations["user"], recommendations["item"]] = recommendations["score"]
    expected_unseen_scores = np.where(matrix == 0, expected_scores.clip(min=0), 0)
    assert actual_scores == pytest.approx(expected_unseen_scores, abs=relative_tolerance * expected_scores.max())


def compute_ease_scores(matrix, regularization):
    identity = np.eye(matrix.shape[1])
    inverse_gram = np.linalg.inv(matrix.T @ matrix + regularization * identity)
    return matrix @ (identity - inverse_gram / inverse_gram.diagonal())


def parse_log(*lines):
    """Return a log from lines of the form "user item date [action]"."""
    return build_table([line.split() for line in lines], ("user", "item", "date", "action"))


def test_rp3beta_matches_dense_formula(matrix):
    item_degrees = matrix.sum(axis=0)
    item_to_user = matrix.T / item_degrees[:, None]
    user_to_item = matrix / matrix.sum(axis=1, keepdims=True)
    weights = item_to_user**0.7 @ user_to_item**0.7 / item_degrees**0.3
    assert_scores_match(RP3beta(alpha=0.7, beta=0.3), matrix, matrix @ weights)


def test_ease_matches_closed_form(matrix):
    assert_scores_match(
        EASE(regularization=20), matrix, compute_ease_scores(matrix, regularization=20), relative_tolerance=1e-3
    )


def test_sparse_ease_is_exact_for_block_diagonal_matrix(matrix):
    matrix[0] = 1  # All items of a block are then neighbors.
    block_diagonal = np.kron(np.eye(3), matrix)
    assert_scores_match(
        EASE(regularization=20, dense_items=0),
        block_diagonal,
        compute_ease_scores(block_diagonal, regularization=20),
        relative_tolerance=1e-2,
    )


def test_graph_filter_matches_eigendecomposition(matrix):
    def evaluate_transfer_function(x):
        return (1 + x**3) / 2

    item_degrees = matrix.sum(axis=0)
    normalized = matrix / np.sqrt(np.outer(matrix.sum(axis=1), item_degrees))
    eigenvalues, eigenvectors = np.linalg.eigh(normalized.T @ normalized)
    gains = chebyshev.chebval(2 * eigenvalues - 1, chebyshev.chebinterpolate(evaluate_transfer_function, 5))
    assert gains == pytest.approx(evaluate_transfer_function(2 * eigenvalues - 1))
    expected = (matrix / item_degrees**0.2) @ (eigenvectors * gains) @ eigenvectors.T * item_degrees**0.2
    assert_scores_match(GraphFilter(flatness=3, beta=0.2, order=5), matrix, expected)


@pytest.mark.parametrize("alpha", [0.3, 0.85])
def test_personal_rank_matches_direct_linear_solve(alpha):
    rows = generate_tagged_rows(0)
    node_indices = {node: index for index, node in enumerate(sorted(set().union(*rows)))}
    node_count = len(node_indices)
    item_edges = np.zeros((node_count, node_count))
    tag_counts = np.zeros((node_count, node_count))
    for user, item, tag in rows:
        item_edges[node_indices[user], node_indices[item]] = 1
        tag_counts[[node_indices[user], node_indices[item]], node_indices[tag]] += 1
    directed_edges = item_edges + 0.5 * np.log1p(tag_counts)
    adjacency = directed_edges + directed_edges.T
    transitions = adjacency / adjacency.sum(axis=1, keepdims=True)
    stationary = (1 - alpha) * np.linalg.inv(np.eye(node_count) - alpha * transitions)

    model = PersonalRank(alpha, tag_weight=0.5).fit(build_table(rows))
    user_items = group_items_by_user(rows)
    for user, entries in group_recommendations(model.recommend(n=100)).items():
        unseen_items = group_users_by_item(rows).keys() - user_items[user]
        expected = {item: stationary[node_indices[user], node_indices[item]] for item in unseen_items}
        assert dict(entries) == pytest.approx(expected, abs=2e-5)


def test_als_converges_to_exact_alternating_solution(matrix):
    model = ALS(factors=3, iterations=400, regularization=2, alpha=3, weighted=True)
    weights = matrix * np.random.default_rng(0).integers(1, 8, matrix.shape)
    confidence = 1 + model.alpha * np.log2(1 + weights)

    def solve_factors(targets, confidence, fixed_factors):
        ridge = model.regularization * np.eye(model.factors)
        normal_matrices = (fixed_factors.T * confidence[:, None]) @ fixed_factors + ridge
        right_sides = (confidence * targets) @ fixed_factors
        return np.linalg.solve(normal_matrices, right_sides[..., None])[..., 0]

    item_factors = np.random.default_rng(0).standard_normal((ITEM_COUNT, model.factors), np.float32) / 100
    for _ in range(model.iterations):
        user_factors = solve_factors(matrix, confidence, item_factors)
        item_factors = solve_factors(matrix.T, confidence.T, user_factors)
    user_factors = solve_factors(matrix, confidence, item_factors)
    assert_scores_match(model, weights, user_factors @ item_factors.T, relative_tolerance=0.02)


def test_trending_halves_weight_per_half_life():
    log = parse_log("a old 2024-01-01", "b old 2024-01-01", "c old 2024-01-15", "d new 2024-01-29", "d new 2024-01-01")
    recommendations = group_recommendations(Trending(half_life=14).fit(log).recommend(["a", "d"]))
    assert recommendations == {"a": [("new", 1)], "d": [("old", 1)]}


def test_weighted_defaults_to_true_if_action_weights_differ():
    log = parse_log("a x 2024-01-01 view", "a x 2024-01-01 view", "a y 2024-01-01 buy", "b z 2024-01-01 view")
    scores = dict(group_recommendations(Popular().fit(log).recommend(["b"]))["b"])
    purchase_weight = 5
    view_weight = 1
    assert scores == pytest.approx({"y": np.log2(1 + purchase_weight), "x": np.log2(1 + 2 * view_weight)})
    assert Popular(weighted=False).fit(log).recommend(["b"])["score"].to_pylist() == [1, 1]


@pytest.mark.parametrize("name", [name for name in limner.models.MODELS if name not in ("random", "auto")])
@pytest.mark.parametrize("params", [{"weighted": False}, {"half_life": 20}])
def test_weighted_and_half_life_affect_every_model(name, params):
    events = limner.read_events(limner.datasets.synthetic_shop(2000))
    assert create_model(name, **params).fit(events).recommend() != create_model(name).fit(events).recommend()


def test_buy_again_ranks_by_frequency_and_demotes_recent_purchase():
    lines = ["a once 2024-01-02", "b other 2024-01-02"]
    for user in ("a", "b"):
        lines += [f"{user} due 2024-01-{day:02}" for day in (1, 8, 15)]
        lines += [f"{user} recent 2024-01-{day:02}" for day in (7, 14, 21)]
    recommendations = BuyAgain(half_life=None).fit(parse_log(*lines)).recommend(["a"])
    assert recommendations["item"].to_pylist() == ["due", "recent", "once"]


def test_next_item_weights_successors_by_inverse_distance():
    lines = []
    for day, item in enumerate(["one", "two", "three", "four"], 1):
        lines += [f"{user} {item} 2024-01-{day:02}" for user in ("a", "b", "c")]
    recommendations = NextItem(window=2).fit(parse_log(*lines)).recommend(history=["two"])
    expected = [("three", pytest.approx(1)), ("four", pytest.approx(0.5))]
    assert group_recommendations(recommendations) == {None: expected}


@pytest.mark.parametrize("model_name", ["by-labels", "auto"])
def test_user_with_only_attributes_gets_items_of_same_attribute_group(cold_start_data, model_name):
    workspace = limner.Workspace("shop")
    workspace.run(cold_start_data.log, users=cold_start_data.users, model=model_name)
    rows = workspace.recommend(["f4", "m4"], n=1, explain=True).to_pylist()
    assert [(row["item"], row["fallback"], row["because"][0]["id"]) for row in rows] == [
        ("tea", False, "gender=F"),
        ("ale", False, "gender=M"),
    ]


def test_by_labels_recommends_new_item_by_category(cold_start_data):
    model = ByLabels().fit(replace(limner.read_events(cold_start_data.log), items=cold_start_data.items))
    assert model.recommend(["f0", "m0"]).select(["user", "item"]).to_pylist() == [{"user": "f0", "item": "oolong"}]
    assert model.similar_items("oolong")["similar"].to_pylist() == ["tea"]


def test_auto_recommends_new_item_in_allow_list(cold_start_data):
    model = create_model("auto").fit(replace(limner.read_events(cold_start_data.log), items=cold_start_data.items))
    (row,) = model.recommend(["f0"], allow=["oolong"], explain=True).to_pylist()
    assert row["because"][0]["id"] == "Leaf"


@pytest.mark.parametrize(
    ("find_similar", "group_features"),
    [(Popular.similar_items, group_users_by_item), (Popular.similar_people, group_items_by_user)],
)
def test_similar_items_and_users_match_reference_cosine(find_similar, group_features):
    rows = generate_tagged_rows(0)
    table = find_similar(Popular().fit(build_table(rows)), n=4)
    neighbors = group_recommendations(table.rename_columns(["user", "item", "rank", "score"]))
    for key, expected in find_neighbors(group_features(rows), 4, discount_frequent_features=False).items():
        assert dict(neighbors[key]) == pytest.approx(expected)


def test_diversity_increases_category_count():
    log = limner.datasets.synthetic_shop(10_000)
    categories = dict(zip(log["item_id"].to_pylist(), log["category"].to_pylist(), strict=True))
    model = ItemCF().fit(log)

    def count_user_categories(diversity):
        rows = model.recommend(n=5, diversity=diversity).to_pylist()
        return len({(row["user"], categories[row["item"]]) for row in rows})

    assert count_user_categories(0) * 1.2 < count_user_categories(0.3) < count_user_categories(0.9)


@pytest.mark.parametrize("model", [EASE(dense_items=10**7), ALS(factors=4096)])
def test_fit_raises_before_exceeding_memory(model, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**30, total=2**30))
    with pytest.raises(LimitExceededError, match="GB of memory"):
        model.fit(sparse.eye(200_000))
