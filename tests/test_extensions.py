"""A custom model and a custom label need no import from Limner other than `limner.extensions`."""

from dataclasses import dataclass
from typing import Annotated

import pytest

import limner
from limner.extensions import (
    ORDERS,
    PURCHASE_EVENTS,
    PURCHASES,
    CsrMatrix,
    Float64Array,
    LabelGroup,
    Model,
    ScalarAggregate,
    SharedOrderScores,
    keep_where,
    sort_items_by_score,
)
from limner.labels.evaluator import LabelEvaluator
from limner.labels.registry import BUILTIN_LABELS
from tests.support.reference_models import build_table


@dataclass(frozen=True)
class Niche(Model[CsrMatrix]):
    """score(u, i) = 1 / (damping + |N(i)|)"""

    name = "niche"

    damping: float = 1

    def learn(self, interactions) -> CsrMatrix:
        return sort_items_by_score(1 / (self.damping + interactions.histories.positive_items.sum_columns()))

    def score(self, interactions, state, query):
        return SharedOrderScores.from_ranking(state, len(query.user_ids))


def test_custom_model_recommends_and_loads_once_registered(monkeypatch):
    log = build_table([("a", "x"), ("b", "common"), ("c", "common"), ("c", "rare")])
    model = Niche(damping=3).fit(log)
    recommendations = model.recommend(["a"])
    assert recommendations["item"].to_pylist() == ["rare", "common"]
    assert recommendations["score"].to_pylist() == pytest.approx([1 / 4, 1 / 5])

    monkeypatch.setitem(limner.models.MODELS, Niche.name, Niche)
    model.save("model.arrow")
    assert limner.models.load("model.arrow").recommend(["a"]) == recommendations


def test_custom_label_is_computed_from_aggregates_and_other_labels(write_file):
    custom_labels = LabelGroup("fact", "consumption")

    @custom_labels("Basket size", "每单件数", "number", PURCHASES, ORDERS, evidence="over {orders:# order}")
    def basket_size(
        line_counts: Annotated[Float64Array, ScalarAggregate("count", PURCHASE_EVENTS)], orders: Float64Array
    ) -> Float64Array:
        """Purchased order lines divided by orders."""
        return keep_where(orders > 0, line_counts / orders)

    workspace = limner.Workspace("shop")
    workspace.run(write_file("user,order,item\na,1,x\na,1,y\na,2,x\nb,3,x\n"), model="popular")
    profiles = workspace._get_profiles()
    (label,) = custom_labels
    evaluator = LabelEvaluator({**BUILTIN_LABELS, label.name: label}, profiles.timelines, profiles.log_metadata)
    assert evaluator.get_array("basket_size").to_pylist() == [1.5, 1]
