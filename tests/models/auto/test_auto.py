"""Model selection, validation and reranking in `auto`."""

import numpy as np
import pytest

import limner
from limner.data.interactions.encoded_events import EncodedEvents
from limner.models import Auto
from limner.models.auto import model as auto_module
from limner.models.auto.tuning import CANDIDATE_MODEL_CLASSES, SEARCH_BUDGETS
from limner.models.auto.validation import ValidationSplit
from tests.support.reference_models import build_table


@pytest.fixture(scope="module")
def events():
    return limner.read_events(limner.datasets.synthetic_shop(40_000))


@pytest.fixture(scope="module")
def fitted_model(events):
    return Auto().fit(events)


def test_auto_outperforms_single_models_on_holdout(events):
    results = limner.evaluate(events, ["popular", "user-cf", "item-cf", "als", "auto"], split="holdout")
    *single_model_ndcgs, auto_ndcg = results["ndcg"].to_pylist()
    assert auto_ndcg > max(single_model_ndcgs)


def test_ranker_is_kept_only_if_it_improves_validation_ndcg(events, fitted_model, monkeypatch):
    selection = fitted_model.choice
    baseline_result, best_source_result, ranker_result = selection.results
    budget = SEARCH_BUDGETS["normal"]
    assert selection.ranker
    assert ranker_result.ndcg > best_source_result.ndcg > baseline_result.ndcg
    assert selection.trial_count <= len(CANDIDATE_MODEL_CLASSES) + budget.tuned_model_count * budget.trials_per_model

    monkeypatch.setattr("limner.models.auto.search.rerank_candidates", lambda ranker, candidates, features: candidates)
    selection_with_useless_ranker = Auto().fit(events).choice
    assert selection_with_useless_ranker.ranker is None
    assert selection_with_useless_ranker.sources == selection.sources[:1]


def test_recommend_continues_beyond_reranked_candidates(fitted_model):
    top_100 = fitted_model.recommend(["u7"], 100, repeats=False, explain=True).to_pylist()
    top_130 = fitted_model.recommend(["u7"], 130, repeats=False, explain=True).to_pylist()
    assert [row["item"] for row in top_130[:100]] == [row["item"] for row in top_100]
    assert len({row["item"] for row in top_130}) == 130
    for row in top_130:
        assert sum(contribution["share"] for contribution in row["because"]) == pytest.approx(row["score"], rel=1e-3)


def test_temporal_validation_split_trains_only_on_earlier_events(events):
    interactions = EncodedEvents.from_events(events).to_interactions()
    split = ValidationSplit.from_interactions(interactions, repeats=True, split_index=0, max_users=10**6, seed=0)
    train_histories = split.train.histories
    total_event_count = interactions.histories.item_events.events.entry_count
    assert 10 < split.description.arguments["count"] < 60
    assert train_histories.item_events.events.entry_count == pytest.approx(0.9 * total_event_count, rel=0.01)
    assert split.train.tag_items.values.sum() == train_histories.tag_counts.values.sum()
    assert split.train.tag_items.values.sum() < interactions.tag_items.values.sum()
    assert np.min(train_histories.item_events.ages_days) > 0


@pytest.mark.parametrize(("action", "expects_repeats"), [("purchase", True), ("tag", False)])
def test_auto_recommends_repeats_only_for_repeatable_actions(action, expects_repeats):
    rows = [
        (f"u{user}", f"i{(user + day % 3) % 30}", f"2024-01-{day + 1:02}", action)
        for user in range(90)
        for day in range(20)
    ]
    model = Auto().fit(build_table(rows, ("user", "item", "date", "action")))
    history = {"i0", "i1", "i2"}
    assert model.choice.repeats == expects_repeats
    assert (set(model.recommend(["u0"], 3)["item"].to_pylist()) == history) == expects_repeats
    new_items = set(model.recommend(["u0"], repeats=False)["item"].to_pylist())
    assert {"i3", "i29"} <= new_items <= {f"i{index}" for index in range(3, 30)}


def test_rebuild_reuses_selection_unless_as_of_is_earlier(monkeypatch):
    searched_efforts = []
    select_models = auto_module.select_models

    def record_search(interactions, effort, *arguments):
        searched_efforts.append(effort)
        return select_models(interactions, effort, *arguments)

    monkeypatch.setattr(auto_module, "select_models", record_search)
    workspace = limner.Workspace("shop")
    workspace.ingest(limner.datasets.synthetic_shop(20_000))
    first_summary = workspace.build(as_of="2025-12-01", params={"effort": "low"}).selection_summary
    assert workspace.build().selection_summary == first_summary
    assert searched_efforts == ["low"]
    workspace.build(as_of="2025-11-01")
    assert searched_efforts == ["low", "low"]
    assert workspace.build().selection_summary == first_summary
    assert "popular items" in first_summary
