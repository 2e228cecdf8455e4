"""Infers gender on MovieLens-1M for a held-out half of the users, and prints the cards of Complete Journey."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import brier_score_loss, roc_auc_score

import limner
from benchmarks.common import get_dataset_path, print_table
from limner.labels.inferred.training import compute_calibration


def print_cards(workspace):
    for card in workspace.cards():
        if hasattr(card, "attribute"):
            print(f"\n{card.label}. {card.summary} {card.warning or ''}\n{card.comparison}\n")
            for table in card.format_tables():
                print_table(*table)


def read_movielens_file(name, column_names):
    path = get_dataset_path(f"ml-1m/{name}")
    return pd.read_csv(path, sep="::", engine="python", names=column_names, encoding="latin-1", dtype=str)


def evaluate_movielens(directory):
    """Import the gender of a random half of the users, and score the labels of the other half."""
    users = read_movielens_file("users.dat", ["user", "gender", "age", "occupation", "zip"])[["user", "gender"]]
    known_users = users.iloc[np.random.default_rng(0).permutation(len(users))[: len(users) // 2]]
    workspace = limner.Workspace(directory / "ml-1m")
    workspace.ingest(get_dataset_path("ml-1m/ratings.tsv.gz"))
    workspace.ingest(read_movielens_file("movies.dat", ["item", "title", "category"]), "items")
    workspace.ingest(known_users, "users")
    workspace.declare("predicted_gender", infer="gender")
    workspace.build(model="popular")
    print_cards(workspace)

    held_out = users.drop(known_users.index).merge(workspace.labels().to_pandas().drop(columns="gender"), on="user")
    is_female = (held_out.gender == "F").to_numpy()
    is_predicted_female = (held_out.predicted_gender == "female").to_numpy()
    probabilities = held_out.predicted_gender_probability.to_numpy()
    female_probabilities = np.where(is_predicted_female, probabilities, 1 - probabilities)
    is_correct = is_female == is_predicted_female
    metrics = {
        "AUC": roc_auc_score(is_female, female_probabilities),
        "Brier": brier_score_loss(is_female, female_probabilities),
        "accuracy": is_correct.mean(),
        "majority class": 1 - is_female.mean(),
        "predicted female": female_probabilities.mean(),
        "actual female": is_female.mean(),
    }
    print(f"\nHeld out: {len(held_out):,} users\n")
    print_table(list(metrics), [[f"{value:.4f}" for value in metrics.values()]])
    print_table(
        ["probability from", "users", "expected accuracy", "actual accuracy"],
        [
            [group.min_probability, group.user_count, group.predicted, group.actual]
            for group in compute_calibration(probabilities, is_correct)
        ],
    )


def evaluate_complete_journey(directory):
    workspace = limner.Workspace(directory / "complete-journey")
    workspace.ingest(get_dataset_path("complete-journey/products.parquet"), "items", timezone="UTC")
    workspace.ingest(get_dataset_path("complete-journey/transactions.parquet"))
    workspace.ingest(get_dataset_path("complete-journey/demographics.parquet"), "users")
    workspace.declare("predicted_income", infer="income")
    workspace.declare("predicted_kids", infer="kids_count")
    workspace.build(model="popular")
    print_cards(workspace)


def main():
    evaluations = {"ml-1m": evaluate_movielens, "complete-journey": evaluate_complete_journey}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=evaluations)
    with tempfile.TemporaryDirectory() as directory:
        evaluations[parser.parse_args().dataset](Path(directory))


if __name__ == "__main__":
    main()
