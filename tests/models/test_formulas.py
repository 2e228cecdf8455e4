"""The neighborhood, tag and baseline models against their reference formulas, and the handling of invalid input."""

import numpy as np
import pytest
from scipy import sparse

import limner
from limner.errors import ConflictError, InsufficientDataError, InvalidInputError, InvalidParameterError
from limner.models import ItemCF, Random, TagSimple, UserCF, create_model, neighbors
from tests.support.reference_models import build_table, compute_scores, generate_tagged_rows, group_recommendations

MODEL_CONFIGURATIONS = [
    ("popular", {}),
    ("tag-simple", {}),
    ("tag-norm", {}),
    ("tag-tfidf", {}),
    ("user-cf", {"k": 4}),
    ("user-cf", {"k": 100, "iif": True}),
    ("item-cf", {"k": 4}),
    ("item-cf", {"k": 100, "iuf": True}),
    ("item-cf", {"k": 4, "norm": True}),
]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("name", "params"), MODEL_CONFIGURATIONS)
def test_scores_match_reference_formula(name, params, seed):
    rows = generate_tagged_rows(seed)
    recommendations = group_recommendations(create_model(name, **params).fit(build_table(rows)).recommend(n=1000))
    for user, expected in compute_scores(rows, name, **params).items():
        assert dict(recommendations.get(user, [])) == pytest.approx(expected, rel=1e-5)


def test_matrix_input_matches_log_input_with_integer_ids():
    matrix = sparse.random_array((9, 10), density=0.4, rng=0).tocoo()
    log = build_table(zip(matrix.row.tolist(), matrix.col.tolist(), strict=True))
    from_matrix = ItemCF().fit(matrix).recommend().to_pydict()
    from_log = ItemCF().fit(log).recommend().to_pydict()
    assert from_matrix["item"] == [int(item) for item in from_log["item"]]
    assert from_matrix["score"] == from_log["score"]


def test_negative_matrix_entry_excludes_item_but_explicit_zero_does_not():
    matrix = sparse.csr_array(([1, -1, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2], [0, 3, 6]))
    assert ItemCF().fit(matrix).recommend([0])["item"].to_pylist() == [2]


def test_random_differs_between_users_and_seeds():
    matrix = sparse.eye(4000, 30)
    items = np.asarray(Random().fit(matrix).recommend(range(30), n=29)["item"]).reshape(30, 29)
    assert len({tuple(top_items) for top_items in items[:, :3]}) > 20
    assert Random(seed=1).fit(matrix).recommend() != Random().fit(matrix).recommend()


def test_random_recommends_items_uniformly():
    item_count = 30
    users_per_item = 100
    n = 5
    matrix = sparse.vstack([sparse.eye(item_count)] * users_per_item)
    impression_counts = np.bincount(Random().fit(matrix).recommend(n=n)["item"])
    assert impression_counts == pytest.approx(np.full(item_count, users_per_item * n), rel=0.2)


def test_long_history_is_subsampled_for_similarities_but_fully_excluded(monkeypatch, caplog):
    monkeypatch.setattr(neighbors, "MAX_HISTORY_ITEMS", 4)
    model = ItemCF(k=50).fit(sparse.csr_array(np.array([[1] * 12, [1] + [0] * 11])))
    assert "1 user has more than 4 items" in caplog.text
    # The sample of the first user has every third item, of which the second user already has item 0.
    assert model.recommend()["item"].to_pylist() == [3, 6, 9]


def test_tag_model_uses_explicit_tags_or_tags_of_history_items():
    model = TagSimple().fit(build_table([("a", "x", "jazz"), ("b", "y", "jazz"), ("b", "z", "folk")]))
    assert model.recommend(tags=["folk"])["item"].to_pylist() == ["z"]
    assert model.recommend(history=["x"])["item"].to_pylist() == ["y"]


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "message"),
    [
        (lambda: create_model("itemcf"), InvalidParameterError, 'Did you mean "item-cf"'),
        (lambda: create_model("item-cf", iif=True), InvalidParameterError, 'no item-cf parameter "iif"'),
        (lambda: UserCF(k=0), InvalidParameterError, "k cannot be 0"),
        (lambda: create_model("user-cf", k="many"), InvalidParameterError, "k cannot be 'many'"),
        (lambda: ItemCF().recommend(), ConflictError, "not fitted"),
        (lambda: ItemCF().fit(sparse.eye(2)).recommend(n=0), InvalidParameterError, "1 or more"),
        (lambda: TagSimple().fit(sparse.eye(2)), InsufficientDataError, "needs tags"),
        (lambda: limner.models.load(__file__), InvalidInputError, "not a saved Limner model"),
    ],
)
def test_invalid_call_raises_error_with_cause(invalid_call, error_type, message):
    with pytest.raises(error_type, match=message):
        invalid_call()


def test_load_rejects_newer_format(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("limner.models.serialization.MODEL_FORMAT_VERSION", 99)
        ItemCF().fit(sparse.eye(2)).save("model")
    with pytest.raises(InvalidInputError, match="format 99"):
        limner.models.load("model")
