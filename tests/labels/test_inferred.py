"""Attributes inferred from behavior, on synthetic users whose true posterior is known."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from limner import Client, LimnerError, Workspace
from limner.labels.inferred import training
from limner.labels.inferred.classifier import Calibrator, cross_validate
from limner.server.app import create_app
from tests.support.console_client import open_console
from tests.support.label_checks import get_label_frame, set_chunk_size, set_partition_size
from tests.support.servers import serve_app

USER_COUNT = 600
KNOWN_USER_COUNT = 300
EVENTS_PER_USER = 7
ITEMS_PER_GROUP = 10
OWN_GROUP_PROBABILITY = 0.7
AS_OF = "2025-03-01"
USER_IDS = np.array([f"u{index:03}" for index in range(USER_COUNT)])
IS_FEMALE = np.random.default_rng(0).random(USER_COUNT) < 0.5
GENDERS = np.where(IS_FEMALE, "female", "male")
INFERRED_COLUMNS = ["predicted_gender", "predicted_gender_probability"]


def generate_log(seed=1):
    """Return views, each of which is of the user's own group of items with `OWN_GROUP_PROBABILITY`."""
    rng = np.random.default_rng(seed)
    user_indices = np.repeat(np.arange(USER_COUNT), EVENTS_PER_USER)
    is_dress = IS_FEMALE[user_indices] == (rng.random(len(user_indices)) < OWN_GROUP_PROBABILITY)
    numbers = rng.integers(ITEMS_PER_GROUP, size=len(user_indices)).astype(str)
    return pd.DataFrame(
        {
            "user": USER_IDS[user_indices],
            "item": np.char.add(np.where(is_dress, "dress", "razor"), numbers),
            "action": "view",
            "time": pd.Timestamp("2025-02-25", tz="UTC") + pd.to_timedelta(np.arange(len(user_indices)), "min"),
        }
    )


def generate_users():
    """Return the attributes of the known users. `salutation` reveals the gender of all users."""
    is_known = np.arange(USER_COUNT) < KNOWN_USER_COUNT
    return pd.DataFrame(
        {
            "user": USER_IDS,
            "gender": np.where(is_known, GENDERS, "unknown"),
            "salutation": np.where(IS_FEMALE, "Ms", "Mr"),
            "shuffled": np.where(is_known, np.random.default_rng(2).permutation(GENDERS), None),
            "sparse": np.where(np.arange(USER_COUNT) < 30, GENDERS, None),
            "constant": "same",
            "age": 18 + np.arange(USER_COUNT) % 50,
            "member_code": [f"code-{index}" for index in range(USER_COUNT)],
        }
    )


def build_inferring_workspace(path, log, users, **attribute_by_label):
    workspace = Workspace(path)
    workspace.ingest(log, timezone="UTC")
    if users is not None:
        workspace.ingest(users, "users")
    for name, attribute in attribute_by_label.items():
        workspace.declare(name, infer=attribute)
    workspace.build(as_of=AS_OF, model="popular")
    return workspace


def get_card(workspace, label_name):
    return next(card for card in workspace.cards() if card.label == label_name)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    log = generate_log()
    log = pd.concat([log, log[:1].assign(user="rare", item="unique")])
    users = pd.concat([generate_users(), pd.DataFrame({"user": ["inactive"], "salutation": ["Ms"]})])
    labels = {f"predicted_{name}": name for name in ("gender", "shuffled", "sparse", "constant")}
    return build_inferring_workspace(tmp_path_factory.mktemp("inferred") / "shop", log, users, **labels)


def test_probabilities_match_the_true_posterior(workspace):
    labels = get_label_frame(workspace).loc[USER_IDS[KNOWN_USER_COUNT:]]
    probabilities = labels.predicted_gender_probability
    female_probabilities = probabilities.where(labels.predicted_gender == "female", 1 - probabilities)
    log = generate_log()
    dress_counts = log.item.str.startswith("dress").groupby(log.user).sum()[labels.index]
    log_odds_per_event = np.log(OWN_GROUP_PROBABILITY / (1 - OWN_GROUP_PROBABILITY))
    posteriors = expit((2 * dress_counts - EVENTS_PER_USER) * log_odds_per_event)
    assert np.abs(female_probabilities - posteriors).mean() < 0.08
    is_female = IS_FEMALE[KNOWN_USER_COUNT:]
    # With `salutation` as a feature, the AUC would be 1.
    assert roc_auc_score(is_female, female_probabilities) == pytest.approx(
        roc_auc_score(is_female, posteriors), abs=0.03
    )


def test_known_users_and_users_without_usable_behavior_are_unknown(workspace):
    labels = get_label_frame(workspace)
    known_ids = USER_IDS[:KNOWN_USER_COUNT]
    assert labels.gender.dropna().to_dict() == dict(zip(known_ids, GENDERS, strict=False))
    assert labels.loc[[*known_ids, "rare", "inactive"], INFERRED_COLUMNS].isna().all(axis=None)
    assert labels[INFERRED_COLUMNS].notna().sum().tolist() == [USER_COUNT - KNOWN_USER_COUNT] * 2


def test_profile_names_the_items_behind_the_value(workspace):
    labels = get_label_frame(workspace)
    for gender, own_group, other_group in (("female", "dress", "razor"), ("male", "razor", "dress")):
        user = labels[labels.predicted_gender == gender].predicted_gender_probability.idxmax()
        evidence = workspace.profile(user)["evidence"]["predicted_gender"]
        assert f"{labels.predicted_gender_probability[user]:.0%}" in evidence
        assert evidence.count(own_group) == 3
        assert other_group not in evidence


def test_audience_selects_by_value_and_probability(workspace, run_cli):
    labels = get_label_frame(workspace)
    expected = labels[(labels.predicted_gender == "female") & (labels.predicted_gender_probability > 0.8)]
    for value in ("female", "女"):
        rule = f"predicted_gender = '{value}' and predicted_gender_probability > 80%"
        run_cli("audience", rule, "-o", "members.csv", "-w", str(workspace.path))
        assert sorted(pd.read_csv("members.csv").user) == list(expected.index)


def test_card_compares_with_the_majority_class(workspace, run_cli):
    card = get_card(workspace, "predicted_gender")
    female_fraction = IS_FEMALE[:KNOWN_USER_COUNT].mean()
    assert (card.known_user_count, card.training_user_count) == (KNOWN_USER_COUNT, KNOWN_USER_COUNT)
    assert card.majority_accuracy == pytest.approx(max(female_fraction, 1 - female_fraction), abs=1e-4)
    # A majority of 7 events is of the user's own group with a probability of 0.874.
    assert card.accuracy == pytest.approx(0.874, abs=0.06)
    assert card.warning is None
    assert f"{card.auc:.3f}" in run_cli("predict", "-w", str(workspace.path)).stdout
    workspace.report("report.html")
    assert card.summary in Path("report.html").read_text(encoding="utf-8")


def test_console_shows_the_card_and_the_evidence_in_chinese(workspace):
    with open_console(workspace) as console:
        cards_text = console.open_page("/retention", view="cards", lang="zh").text
        profile_text = console.open_page("/people", id=USER_IDS[-1], lang="zh").text
    assert f"行为模型 {get_card(workspace, 'predicted_gender').auc:.3f}" in cards_text
    assert f"多数类（{'女' if IS_FEMALE[:KNOWN_USER_COUNT].mean() > 0.5 else '男'}）" in cards_text
    assert "shuffled 的模型在 300 位用户上不优于随机猜测" in cards_text
    assert "推断值，概率为" in profile_text


def test_http_profile_has_the_value_and_the_probability(workspace, monkeypatch):
    monkeypatch.setenv("LIMNER_API_KEY", "admin-key")
    expected = get_label_frame(workspace).loc[USER_IDS[-1], INFERRED_COLUMNS].tolist()
    with (
        serve_app(create_app(Workspace(shutil.copytree(workspace.path, "served")))) as address,
        Client(address, "admin-key") as client,
    ):
        profile = client.profile(USER_IDS[-1])
    assert [profile["labels"][name] for name in INFERRED_COLUMNS] == expected


@pytest.mark.parametrize(
    ("name", "cause"),
    [("shuffled", "no better than chance"), ("sparse", "there are 30"), ("constant", "two values of constant")],
)
def test_unlearnable_attribute_is_unknown_with_the_cause(workspace, name, cause):
    label_names = [f"predicted_{name}", f"predicted_{name}_probability"]
    assert get_label_frame(workspace)[label_names].isna().all(axis=None)
    assert cause in next(entry for entry in workspace.entries() if entry.name == label_names[0]).missing_inputs


@pytest.mark.parametrize("seed", range(8))
def test_shuffled_classes_are_no_better_than_chance(seed):
    rng = np.random.default_rng(seed)
    features = csr_array(normalize(rng.poisson(1, (200, 20))))
    classes = rng.permutation(np.minimum(np.arange(200) % 5, 1 + seed % 3))
    assert not cross_validate(features, classes).is_better_than_chance()


def test_calibrator_recovers_the_scale_and_the_exponent():
    rng = np.random.default_rng(0)
    feature_counts = rng.choice([1, 4, 16], 20_000)
    scores = rng.normal(size=len(feature_counts))
    classes = (rng.random(len(scores)) < expit(-1 + 2 * (feature_counts / 4) ** 0.5 * scores)).astype(np.intp)
    calibrator = Calibrator.fit(np.column_stack([np.zeros(len(scores)), scores]), feature_counts, classes)
    parameters = (calibrator.scales[1], calibrator.exponent, *np.diff(calibrator.biases))
    assert parameters == pytest.approx((2, 0.5, -1), abs=0.1)


def test_result_ignores_partitioning_and_later_events(workspace, monkeypatch):
    set_partition_size(monkeypatch, 2000)
    set_chunk_size(monkeypatch, 500)
    log = generate_log()
    later_log = log.assign(time=log.time + pd.Timedelta(days=10), item=np.repeat(GENDERS, EVENTS_PER_USER))
    other = build_inferring_workspace(
        "other", pd.concat([later_log, log[::-1]]), generate_users(), predicted_gender="gender"
    )
    expected = get_label_frame(workspace).loc[USER_IDS, INFERRED_COLUMNS]
    pd.testing.assert_frame_equal(get_label_frame(other)[INFERRED_COLUMNS], expected, check_exact=True)


def test_log_column_is_inferred_from_a_sample_with_a_warning_if_known_users_differ(monkeypatch):
    monkeypatch.setattr(training, "MAX_TRAINING_USERS", 200)
    log = generate_log()
    is_known = log.index < KNOWN_USER_COUNT * EVENTS_PER_USER
    log["segment"] = np.where(is_known, np.repeat(np.where(IS_FEMALE, "A", "B"), EVENTS_PER_USER), None)
    log = log[is_known | (log.index % EVENTS_PER_USER < 3)]
    workspace = build_inferring_workspace("shop", log, None, predicted_segment="segment")
    card = get_card(workspace, "predicted_segment")
    assert (card.known_user_count, card.training_user_count) == (KNOWN_USER_COUNT, 200)
    assert "a median of 7 events against 3" in card.warning
    is_predicted_a = get_label_frame(workspace).predicted_segment[KNOWN_USER_COUNT:] == "A"
    # A majority of 3 events is of the user's own group with a probability of 0.784.
    assert (is_predicted_a == IS_FEMALE[KNOWN_USER_COUNT:]).mean() == pytest.approx(0.784, abs=0.07)


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        ("user", "id or a computed label"),
        ("lifecycle", "id or a computed label"),
        ("marketing_consent", "give consent"),
        ("member_code", "600 different values"),
        ("age", "50 different values, and the limit is 25"),
        ("Guess", "another name than its attribute"),
        ("gendre", 'no user attribute "gendre"'),
    ],
)
def test_unsuitable_attribute_is_an_error(attribute, message):
    with pytest.raises(LimnerError, match=rf"\[labels.guess\].*{message}"):
        build_inferring_workspace("shop", generate_log()[:20], generate_users(), guess=attribute)
