"""Compares the labels of real data sets with the pandas reference, which reads the files independently."""

import numpy as np
import pandas as pd
import pytest

from tests.support.label_checks import (
    assert_matches_reference,
    build_workspace,
    get_label_by_user,
    get_label_frame,
    get_next_midnight,
)

TEXT_LABELS = ("topic_interests", "top_topics", "keyword_interests", "top_keywords")


def convert_ids_to_text(ids):
    return ids.astype("category").cat.rename_categories(lambda number: str(int(number))).astype("str")


def add_transaction_actions(lines):
    is_adjustment = (lines.quantity == 0) | (lines.amount == 0)
    is_return = (lines.quantity < 0) | (lines.amount < 0)
    return lines.assign(action=np.select([is_adjustment, is_return], ["adjustment", "return"], "purchase"))


def read_movielens_file(path, *column_names):
    lines = pd.read_csv(path, sep="\t", header=None, encoding="latin-1", quoting=3)[0]
    return lines.str.split("::", expand=True).iloc[:, : len(column_names)].set_axis(column_names, axis=1)


def test_complete_journey_labels_match_reference(data_directory):
    directory = data_directory / "complete-journey"
    transactions_path = directory / "transactions.parquet"
    other_sources = {"items": directory / "products.parquet", "users": directory / "demographics.parquet"}
    fuel = "GASOLINE-REG UNLEADED"
    workspace = build_workspace(transactions_path, other_sources=other_sources, exclude_items=f"product_type={fuel}")

    lines = pd.read_parquet(transactions_path).merge(pd.read_parquet(other_sources["items"]), how="left")
    lines = lines[lines.product_type != fuel]
    log = pd.DataFrame(
        {
            "user": convert_ids_to_text(lines.household_id),
            "item": convert_ids_to_text(lines.product_id),
            "order": lines.basket_id,
            "time": lines.transaction_timestamp.dt.tz_localize("UTC"),
            "quantity": lines.quantity,
            "amount": lines.sales_value,
            "discount": lines.retail_disc + lines.coupon_match_disc,
            "subsidy": lines.coupon_disc,
            "category": lines.product_category,
            "brand": lines.brand,
        }
    )
    households = pd.read_parquet(other_sources["users"])
    households.index = convert_ids_to_text(households.household_id)

    assert_matches_reference(
        workspace, add_transaction_actions(log), get_next_midnight(log.time), households.index, text_labels=TEXT_LABELS
    )
    assert get_label_by_user(workspace, "discount_depth")["1"] == pytest.approx(0.1549, abs=5e-5)
    for label_name, column_name in (("age_band", "age"), ("income", "income")):
        known_values = {user_id: value for user_id, value in get_label_by_user(workspace, label_name).items() if value}
        assert known_values == households[column_name].to_dict()
    assert workspace.manifest.unavailable_labels["return_rate"] == "returns"
    assert workspace.manifest.unavailable_labels["payment_preference"] == "payment methods"


def test_online_retail_labels_match_reference(data_directory):
    path = data_directory / "online-retail/online_retail.csv.gz"
    workspace = build_workspace(path, exclude_items=r"^(?!\d{5})")

    lines = pd.read_csv(path, dtype={"InvoiceNo": str, "StockCode": str}, parse_dates=["InvoiceDate"])
    lines = lines[lines.StockCode.str.match(r"\d{5}")]
    log = pd.DataFrame(
        {
            "user": convert_ids_to_text(lines.CustomerID),
            "item": lines.StockCode,
            "order": lines.InvoiceNo,
            "time": lines.InvoiceDate.dt.tz_localize("UTC"),
            "quantity": lines.Quantity,
            "amount": lines.Quantity * lines.UnitPrice,
        }
    )

    as_of = pd.Timestamp("2011-12-10", tz="UTC")
    text_labels = (*TEXT_LABELS, "interests", "purchase_preference")  # The shop has no categories.
    assert_matches_reference(workspace, add_transaction_actions(log), as_of, text_labels=text_labels)
    labels = get_label_frame(workspace)
    item_counts = log[log.amount > 0].groupby("user").item.nunique()
    assert labels.interests[item_counts.index[item_counts >= 3]].notna().mean() >= 0.95
    assert labels.frequency_score[labels.orders == 1].value_counts().to_dict() == {1: 1505}
    countries = lines.sort_values("InvoiceDate").groupby(log.user).Country.last()
    assert labels.region.dropna().to_dict() == countries[countries != "Unspecified"].to_dict()
    assert workspace.manifest.unavailable_labels["discount_depth"] == "discounts"
    assert workspace.manifest.unavailable_labels["visit_minutes"] == "events besides purchases"


def test_tmall_labels_match_reference(data_directory):
    path = data_directory / "tmall-2014/t_alibaba_data.csv"
    actions = {"0": "click", "1": "purchase", "2": "favorite", "3": "cart"}
    workspace = build_workspace(path, year=2014, actions=actions)

    rows = pd.read_csv(path, dtype=str)
    times = pd.to_datetime("2014-" + rows.visit_datetime, format="%Y-%m-%d", utc=True)
    log = pd.DataFrame({"user": rows.user_id, "item": rows.brand_id, "action": rows.type.map(actions), "time": times})

    assert_matches_reference(workspace, log, get_next_midnight(times))
    assert workspace.manifest.unavailable_labels["time_of_day"] == "times of day"
    assert workspace.manifest.unavailable_labels["spend"] == "amounts or prices"


def test_movielens_labels_match_reference(data_directory):
    directory = data_directory / "ml-1m"
    ratings_path = directory / "ratings-dated.dat.gz"
    other_sources = {"users": directory / "users.dat", "items": directory / "movies.dat"}
    workspace = build_workspace(ratings_path, other_sources=other_sources)

    users = read_movielens_file(other_sources["users"], "user", "gender")
    movies = read_movielens_file(other_sources["items"], "item", "title", "category")
    log = read_movielens_file(ratings_path, "user", "item", "rating", "time").merge(movies).astype({"rating": float})
    log = log.assign(action="rate", time=pd.to_datetime(log.time.astype(int), unit="s", utc=True))

    assert_matches_reference(workspace, log, get_next_midnight(log.time), users.user, text_labels=TEXT_LABELS)
    expected_genders = users.set_index("user").gender.map({"F": "female", "M": "male"}).to_dict()
    assert get_label_by_user(workspace, "gender") == expected_genders
    assert workspace.manifest.unavailable_labels["orders"] == "purchases"
