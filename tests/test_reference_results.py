"""Published and independently measured results, reproduced on the real datasets."""

import pytest

import limner
from benchmarks.reference_split import write_reference_split

# The number of hits of each tag model at N = 5, 10, 20, 40, 60, 80 and 100.
EXPECTED_TAG_MODEL_HITS = {
    "lastfm-2k/user_taggedartists.dat": {
        "tag-simple": [468, 735, 1132, 1769, 2225, 2590, 2920],
        "tag-norm": [571, 894, 1367, 2064, 2583, 3004, 3405],
        "tag-tfidf": [490, 764, 1178, 1831, 2328, 2719, 3040],
    },
    "delicious-2k-part/user_taggedbookmarks.dat": {
        "tag-simple": [53, 89, 128, 192, 235, 282, 322],
        "tag-norm": [55, 84, 133, 204, 252, 293, 317],
        "tag-tfidf": [56, 98, 138, 207, 253, 302, 344],
    },
}
# Precision@10 and recall@10 in percent, by model and parameters.
EXPECTED_MOVIELENS_METRICS = {
    ("random", "seed=0"): (0.61, 0.29),
    ("popular", ""): (12.83, 6.16),
    ("user-cf", "k=5"): (16.89, 8.11),
    ("user-cf", "k=20"): (22.99, 11.04),
    ("user-cf", "k=80"): (25.11, 12.06),
    ("user-cf", "k=80 iif=true"): (25.22, 12.11),
    ("item-cf", "k=10"): (22.17, 10.65),
    ("item-cf", "k=80"): (20.66, 9.92),
}
OPEN_BANDIT_FLAGS = "--column user= --column action=click --action 0=impression --action 1=click"
# The flags of `limner ingest` and the row count, by file.
IMPORT_CASES = {
    "complete-journey/campaign_descriptions.parquet": ("--kind items", 27),
    "complete-journey/campaigns.parquet": ("--kind users", 6589),
    "complete-journey/coupon_redemptions.parquet": ("--column item=coupon_upc --column time=redemption_date", 2102),
    "complete-journey/demographics.parquet": ("--kind users", 801),
    "delicious-2k-part/tags.dat": ("--kind tags", 53_388),
    "delicious-2k-part/user_contacts.dat": ("--kind contacts", 15_328),
    "gbk-orders/orders.csv": ("", 3478),
    "gowalla/test.tsv.gz": ("", 217_242),
    "groceries/groceries.csv": ("", 43_367),
    "groceries/items.csv": ("--kind items", 169),
    "lastfm-2k/artists.dat": ("--kind items", 17_632),
    "lastfm-2k/tags.dat": ("--kind tags", 11_946),
    "lastfm-2k/user_artists.dat": ("", 92_834),
    "lastfm-2k/user_friends.dat": ("--kind contacts", 25_434),
    "ml-1m/movies.dat": ("--kind items", 3883),
    "ml-1m/ratings-dated.dat.gz": ("", 487_650),
    "ml-1m/users.dat": ("--kind users", 6040),
    "ml-latest-small/movies.csv": ("--kind items", 9742),
    "ml-latest-small/ratings.csv": ("", 100_836),
    "ml-latest-small/tags.csv": ("", 3683),
    "open-bandit/bts.csv.gz": (OPEN_BANDIT_FLAGS, 10_000),
    "open-bandit/random.csv.gz": (OPEN_BANDIT_FLAGS, 10_000),
    "tmall-2014/t_alibaba_data.csv": (
        "--year 2014 --action 0=click --action 1=buy --action 2=fav --action 3=cart",
        182_880,
    ),
}


@pytest.mark.parametrize("log_path", EXPECTED_TAG_MODEL_HITS)
def test_tag_model_hits_match_reference(data_directory, run_cli, tmp_path, log_path):
    expected_hits = EXPECTED_TAG_MODEL_HITS[log_path]
    train_path, test_path = write_reference_split(data_directory / log_path, tmp_path)
    options = ["--model", *expected_hits, "-n", "5,10,20,40,60,80,100", "--json"]
    rows = run_cli("evaluate", train_path, "--test", test_path, *options).json["results"]
    for model_name, expected in expected_hits.items():
        assert [row["hits"] for row in rows if row["model"] == model_name] == pytest.approx(expected, rel=0.02, abs=3)


def test_movielens_metrics_match_published_results(data_directory, run_cli):
    model_options = ["--model", "random", "popular", "user-cf", "item-cf", "--param", "k=5,10,20,80", "iif=false,true"]
    log_path = data_directory / "ml-1m/ratings.tsv.gz"
    rows = run_cli("evaluate", log_path, *model_options, "--feedback", "any", "--json").json["results"]
    metrics = {(row["model"], row["params"]): (100 * row["precision"], 100 * row["recall"]) for row in rows}
    for configuration, expected in EXPECTED_MOVIELENS_METRICS.items():
        assert metrics[configuration] == pytest.approx(expected, abs=0.4)


@pytest.mark.parametrize(
    ("log_path", "user_count"), [("lastfm-2k/user_taggedartists.dat", 1892), ("ml-latest-small/ratings.csv", 610)]
)
def test_grouplens_logs_run_without_read_options(data_directory, run_cli, log_path, user_count):
    result = run_cli("run", data_directory / log_path, "--effort", "low", "--json").json
    assert result["build"]["people"] == user_count
    assert len(run_cli("recommend", "2", "--json").json) == 10


def test_online_retail_runs_without_options(data_directory, run_cli):
    result = run_cli("run", data_directory / "online-retail/online_retail.csv.gz", "--json").json
    assert result["import"]["read"]["rows"] == 541_909
    assert result["import"]["anonymous"]["rows"] == 135_080
    assert result["build"]["as_of"] == "2011-12-10T00:00:00Z"
    expected_spend = {12347: 4310.00, 16446: 2.90, 12346: 0}
    labels = {user: run_cli("profile", user, "--json").json["labels"] for user in expected_spend}
    assert labels[12347]["orders"] == 7
    assert labels[12347]["days_since_purchase"] == 3
    assert {user: labels[user]["spend"] for user in labels} == expected_spend


def test_online_retail_totals_match_to_the_cent(data_directory):
    workspace = limner.Workspace("shop")
    workspace.ingest(data_directory / "online-retail/online_retail.csv.gz", exclude_items=r"^(?!\d{5})")
    workspace.build(model="popular")
    users = workspace.labels().to_pandas()
    buyers = users[users.orders > 0]
    assert len(buyers) == 4334
    assert buyers.orders.sum() == 18_402
    assert (buyers.orders == 1).sum() == 1505
    assert round(buyers.spend.sum(), 2) == 8_290_586.30
    assert round(users.spend.sum(), 2) == 8_286_663.32


def test_complete_journey_totals_match_to_the_cent(data_directory):
    dataset_directory = data_directory / "complete-journey"
    workspace = limner.Workspace("shop")
    workspace.ingest(dataset_directory / "products.parquet", "items")
    workspace.ingest(dataset_directory / "transactions.parquet", exclude_items="product_type=GASOLINE-REG UNLEADED")
    workspace.build(model="popular")
    users = workspace.labels().to_pandas()
    assert users.orders.sum() == 141_235
    assert round(users.spend.sum(), 2) == 4_211_982.99
    first_user_labels = workspace.profile(1)["labels"]
    assert first_user_labels["orders"] == 50
    assert first_user_labels["spend"] == 2415.56


@pytest.mark.parametrize("file_path", IMPORT_CASES)
def test_ingest_keeps_every_row_of_each_data_file(data_directory, run_cli, file_path):
    flags, row_count = IMPORT_CASES[file_path]
    audit = run_cli("ingest", data_directory / file_path, *flags.split(), "--json").json["import"]
    assert audit["read"]["rows"] == audit["used"]["rows"] + audit["anonymous"]["rows"] == row_count
