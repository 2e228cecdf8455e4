"""Backtests the predicted labels against simple baselines on real data, and times them on a large synthetic shop."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score

import limner
from benchmarks.common import get_dataset_path, print_table
from limner.analytics.predictions import create_label_evaluator

BACKTESTS = {"online-retail": ("2011-09-10", 90), "complete-journey": ("2017-12-04", 28)}
"""The last cutoff and the horizon in days, by dataset."""

CUTOFF_COUNT = 4
CUTOFF_INTERVAL = pd.Timedelta(days=28)
MIN_TRAINING_HISTORY = pd.Timedelta(days=14)
CATEGORY_RANKS = (1, 5, 10, 20, 30, 50, 75, 100)  # By number of buyers before the first cutoff.
CALIBRATION_GROUPS = {
    "all buyers": "orders >= 1",
    "1 order": "orders == 1",
    "2 or 3 orders": "2 <= orders <= 3",
    "4 or more orders, silent for up to 90 days": "orders >= 4 and days_since_purchase <= 90",
    "4 or more orders, silent for 91 to 180 days": "orders >= 4 and 90 < days_since_purchase <= 180",
    "4 or more orders, silent for over 180 days": "orders >= 4 and days_since_purchase > 180",
}


def build_workspace(dataset, parent_directory):
    """Return a built workspace, and the purchases and returns of its identified users as a data frame."""
    workspace = limner.Workspace(parent_directory / dataset)
    if dataset == "online-retail":
        workspace.ingest(
            get_dataset_path("online-retail/online_retail.csv.gz"), exclude_items=r"^(?!\d{5})", timezone="UTC"
        )
    else:
        workspace.ingest(get_dataset_path("complete-journey/products.parquet"), "items", timezone="UTC")
        workspace.ingest(
            get_dataset_path("complete-journey/transactions.parquet"),
            exclude_items="product_type=GASOLINE-REG UNLEADED",
        )
    workspace.build(model="popular")
    events = workspace.events().table.to_pandas().dropna(subset="user")
    transactions = events[events.action.isin(["purchase", "return"])]
    return workspace, transactions.assign(time=transactions.time.dt.tz_localize(None))


def list_cutoffs(last_cutoff):
    return [pd.Timestamp(last_cutoff) - step * CUTOFF_INTERVAL for step in reversed(range(CUTOFF_COUNT))]


def select_window(transactions, start, length_days):
    return transactions[(transactions.time >= start) & (transactions.time < start + pd.Timedelta(days=length_days))]


def build_churn_examples(transactions, cutoff, horizon_days):
    """Return the log recency, frequency and monetary value (RFM) of each buyer at `cutoff`, and who then churned."""
    purchases = transactions[transactions.action == "purchase"]
    purchases_by_user = purchases[purchases.time < cutoff].groupby("user")
    features = pd.DataFrame(
        {
            "recency": (cutoff - purchases_by_user.time.max().dt.normalize()).dt.days,
            "frequency": purchases_by_user.order.nunique(),
        }
    )
    features["monetary"] = transactions[transactions.time < cutoff].groupby("user").amount.sum().clip(lower=0)
    has_churned = ~features.index.isin(select_window(purchases, cutoff, horizon_days).user)
    return np.log1p(features), has_churned


def predict_churn_with_rfm(transactions, cutoff, horizon_days, features):
    """Return churn probabilities from a logistic regression, trained on earlier windows that end by `cutoff`."""
    training_features = []
    training_targets = []
    for step in range(CUTOFF_COUNT):
        training_cutoff = cutoff - pd.Timedelta(days=horizon_days) - step * CUTOFF_INTERVAL
        if training_cutoff > transactions.time.min() + MIN_TRAINING_HISTORY:
            window_features, has_churned = build_churn_examples(transactions, training_cutoff, horizon_days)
            training_features.append(window_features)
            training_targets.append(has_churned)
    model = LogisticRegression().fit(pd.concat(training_features), np.concatenate(training_targets))
    return model.predict_proba(features)[:, 1]


def score_churn_and_spend(workspace, transactions, cutoff, horizon_days):
    """Score the current build on the window after `cutoff`.

    Returns:
        The churn AUC and Brier score, and the spend MAE and RMSE. Each of Limner's figures precedes the baseline's.
    """
    features, has_churned = build_churn_examples(transactions, cutoff, horizon_days)
    labels = workspace.labels().select(["user", "churn_risk", "expected_spend"]).to_pandas()
    labels = labels.set_index("user").loc[features.index]
    baseline_risks = predict_churn_with_rfm(transactions, cutoff, horizon_days, features)
    churn_scores = []
    for compute_score in (roc_auc_score, brier_score_loss):
        churn_scores += [compute_score(has_churned, labels.churn_risk), compute_score(has_churned, baseline_risks)]

    def compute_spend(start):
        window = select_window(transactions, start, horizon_days)
        return window.groupby("user").amount.sum().reindex(features.index, fill_value=0)

    actual_spend = compute_spend(cutoff)
    previous_spend = compute_spend(cutoff - pd.Timedelta(days=horizon_days))
    residuals = [labels.expected_spend - actual_spend, previous_spend - actual_spend]
    mean_absolute_errors = [residual.abs().mean() for residual in residuals]
    root_mean_squared_errors = [(residual**2).mean() ** 0.5 for residual in residuals]
    return churn_scores, mean_absolute_errors + root_mean_squared_errors


def select_categories(transactions, first_cutoff):
    buyer_counts = transactions[transactions.time < first_cutoff].groupby("category").user.nunique()
    return buyer_counts.sort_values(ascending=False).index[np.array(CATEGORY_RANKS) - 1]


def score_category_propensity(workspace, transactions, cutoff, horizon_days, category):
    """Return the AUC of Limner's propensity to buy in `category`, and that of the user's past order count in it."""
    purchases = transactions[(transactions.action == "purchase") & (transactions.category == category)]
    predictions = workspace.predict(category=category).users.to_pandas()
    has_purchased = predictions.user.isin(select_window(purchases, cutoff, horizon_days).user)
    order_counts = purchases[purchases.time < cutoff].groupby("user").order.nunique()
    order_counts = order_counts.reindex(predictions.user, fill_value=0)
    return roc_auc_score(has_purchased, predictions.chance), roc_auc_score(has_purchased, order_counts)


def format_numbers(values, format_spec):
    return [format(value, format_spec) for value in values]


def benchmark_accuracy(parent_directory):
    churn_rows = []
    spend_rows = []
    propensity_scores = []
    for dataset, (last_cutoff, horizon_days) in BACKTESTS.items():
        workspace, transactions = build_workspace(dataset, parent_directory)
        cutoffs = list_cutoffs(last_cutoff)
        categories = select_categories(transactions, cutoffs[0]) if "category" in transactions else []
        all_churn_scores = []
        all_spend_errors = []
        for cutoff in cutoffs:
            workspace.build(as_of=cutoff.date(), horizon=horizon_days)
            churn_scores, spend_errors = score_churn_and_spend(workspace, transactions, cutoff, horizon_days)
            all_churn_scores.append(churn_scores)
            all_spend_errors.append(spend_errors)
            churn_rows.append([dataset, cutoff.date(), *format_numbers(churn_scores, ".4f")])
            propensity_scores += [
                score_category_propensity(workspace, transactions, cutoff, horizon_days, category)
                for category in categories
            ]
        churn_rows.append([dataset, "mean", *format_numbers(np.mean(all_churn_scores, axis=0), ".4f")])
        spend_rows.append([dataset, *format_numbers(np.mean(all_spend_errors, axis=0), ",.1f")])

    print_table(["data", "cutoff", "AUC", "logistic RFM", "Brier", "logistic RFM"], churn_rows)
    print_table(["data", "spend: MAE", "last period", "RMSE", "last period"], spend_rows)
    win_count = sum(limner_auc > baseline_auc for limner_auc, baseline_auc in propensity_scores)
    mean_scores = format_numbers(np.mean(propensity_scores, axis=0), ".4f")
    print_table(
        ["category: AUC", "past order count", "better in"], [[*mean_scores, f"{win_count} of {len(propensity_scores)}"]]
    )


def collect_outcomes(workspace, transactions, cutoff, horizon_days):
    """Build as of `cutoff`, and return each buyer's predicted labels beside the outcomes in the following window."""
    workspace.build(as_of=cutoff.date(), horizon=horizon_days)
    names = ["user", "orders", "days_since_purchase", "churn_risk", "expected_orders", "expected_spend"]
    buyers = workspace.labels().select(names).to_pandas().set_index("user").query("orders > 0")
    window = select_window(transactions, cutoff, horizon_days)
    order_counts = window[window.action == "purchase"].groupby("user").order.nunique()
    order_counts = order_counts.reindex(buyers.index, fill_value=0)
    spend = window.groupby("user").amount.sum().reindex(buyers.index, fill_value=0)
    return buyers.assign(cutoff=cutoff, has_churned=order_counts == 0, actual_orders=order_counts, actual_spend=spend)


def benchmark_calibration(parent_directory):
    """Compare predictions with outcomes on Online Retail by order count and recency, pooled over the cutoffs."""
    last_cutoff, horizon_days = BACKTESTS["online-retail"]
    workspace, transactions = build_workspace("online-retail", parent_directory)
    buyers = pd.concat(
        collect_outcomes(workspace, transactions, cutoff, horizon_days) for cutoff in list_cutoffs(last_cutoff)
    )
    rows = []
    for title, condition in CALIBRATION_GROUPS.items():
        group = buyers.query(condition)
        rates = format_numbers(group[["churn_risk", "has_churned"]].mean(), ".1%")
        amount_names = ["expected_orders", "actual_orders", "expected_spend", "actual_spend"]
        rows.append([title, f"{len(group):,}", *rates, *format_numbers(group[amount_names].mean(), ",.2f")])
    print_table(["group", "users", "churn", "actual", "orders", "actual", "spend", "actual"], rows)

    def compute_scores(group):
        spend_errors = group.expected_spend - group.actual_spend
        return [
            roc_auc_score(group.has_churned, group.churn_risk),
            brier_score_loss(group.has_churned, group.churn_risk),
            spend_errors.abs().mean(),
            (spend_errors**2).mean() ** 0.5,
        ]

    scores = {cutoff.date(): compute_scores(group) for cutoff, group in buyers.groupby("cutoff")}
    scores |= {"mean": np.mean(list(scores.values()), axis=0), "pooled": compute_scores(buyers)}
    print_table(
        ["cutoff", "AUC", "Brier", "spend: MAE", "RMSE"],
        [[name, *format_numbers(row[:2], ".4f"), *format_numbers(row[2:], ",.1f")] for name, row in scores.items()],
    )


def benchmark_speed(parent_directory, event_count):
    """Time a full build, and separately the predicted labels with their reasons and backtests, from timelines."""
    workspace = limner.Workspace(parent_directory / "synthetic")
    workspace.ingest(limner.datasets.write_synthetic_shop(parent_directory / "shop.parquet", event_count))
    start_time = time.perf_counter()
    user_count = workspace.build(model="popular").user_count
    build_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    evaluator = create_label_evaluator(workspace._get_profiles())
    for entry in workspace.entries():
        if entry.tier == "predicted":
            evaluator.require_result(entry.name)
    prediction_seconds = time.perf_counter() - start_time
    print_table(
        ["events", "users", "predictions, s", "full build, s"],
        [[f"{event_count:,}", f"{user_count:,}", f"{prediction_seconds:.1f}", f"{build_seconds:.1f}"]],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["accuracy", "calibration", "speed"])
    parser.add_argument("--events", type=int, default=10_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.job == "accuracy":
            benchmark_accuracy(Path(temporary_directory))
        elif options.job == "calibration":
            benchmark_calibration(Path(temporary_directory))
        else:
            benchmark_speed(Path(temporary_directory), options.events)


if __name__ == "__main__":
    main()
