"""The synthetic shop is reproducible and has the structure of a real shop."""

import pytest

import limner
from limner.io.datasets import synthetic, synthetic_shop


@pytest.fixture(scope="module")
def events():
    return synthetic_shop(60_000).to_pandas()


@pytest.mark.parametrize("event_count", [1, 17, 1000, 12_345])
def test_shop_has_exact_size_and_depends_only_on_seed(event_count):
    table = synthetic_shop(event_count)
    assert len(table) == event_count
    assert table == synthetic_shop(event_count)
    assert table != synthetic_shop(event_count, seed=1)


def test_chunks_have_disjoint_users_devices_and_orders(monkeypatch):
    monkeypatch.setattr(synthetic, "EVENTS_PER_CHUNK", 5000)
    first_chunk, second_chunk = synthetic.generate_shop_chunks(9000)
    for column in ("user_id", "device_id", "order_id"):
        assert set(first_chunk[column].to_pylist()) & set(second_chunk[column].to_pylist()) <= {None}


def test_personalized_model_beats_popularity(events):
    results = limner.evaluate(events, ["popular", "user-cf"], split="holdout")
    popular_precision, personalized_precision = results["precision"].to_pylist()
    assert personalized_precision > 2 * popular_precision


def test_shop_has_long_tail_and_churn(events):
    assert limner.stats(events).popularity.top_quintile_fraction > 0.5
    active_users = events.groupby("user_id").time.agg(["size", "max"]).query("size > 20")
    churn_rate = (active_users["max"] < "2025-10-01").mean()
    assert 0.05 < churn_rate < 0.5


def test_orders_are_consistent_and_returns_match_purchases(events):
    purchases = events[events.action == "purchase"]
    returns = events[events.action == "return"]
    expected_amounts = purchases.quantity * purchases.unit_price - purchases.discount
    assert expected_amounts.tolist() == pytest.approx(purchases.amount.tolist())
    assert purchases.groupby("order_id").size().mean() > 1.5
    assert (purchases.groupby("order_id")[["user_id", "payment_method"]].nunique() == 1).all(axis=None)
    purchased_lines = set(zip(purchases.order_id, purchases.item_id, purchases.amount, strict=True))
    returned_lines = set(zip(returns.order_id, returns.item_id, -returns.amount, strict=True))
    assert set() < returned_lines < purchased_lines
