"""Drawing, answering and erasing surveys, through a workspace and the command line."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pytest

import limner
from limner.common.i18n import Renderer
from limner.errors import LimnerError
from limner.storage.surveys import SURVEY_QUESTIONS
from tests.support.storefront import ITEMS_PER_CATEGORY, append_configuration, generate_events, get_item_ids

GOOD_RATING = 4
GOOD_RATINGS = dict.fromkeys(SURVEY_QUESTIONS, GOOD_RATING)
# The storefront's 45 buyers are female, male and of unknown gender in turn. The user "idle" is female.
USER_COUNTS_BY_GENDER = {"female": 16, "male": 15, "(unknown)": 15}
USER_COUNT = sum(USER_COUNTS_BY_GENDER.values())
CENSUS_SAMPLE_SIZE = 100  # Exceeds USER_COUNT, so every eligible user is invited.


@pytest.fixture
def surveys(shop):
    return shop.surveys


def get_tokens_by_user(links):
    return {row["user"]: row["link"].rpartition("/")[2] for row in links.to_pylist()}


def read_database_bytes(workspace):
    """Return the content of the survey database and its write-ahead log."""
    return b"".join(path.read_bytes() for path in workspace.path.glob("surveys.sqlite*"))


def test_each_user_gets_the_frozen_recommendations_of_their_arm(shop, surveys):
    append_configuration(shop, '[scenes.teas]\ncategories = ["tea"]\nrepeats = true')
    append_configuration(shop, '[scenes.gear]\ncategories = ["gear"]')
    links = surveys.draw("s", CENSUS_SAMPLE_SIZE, by="gender", arms=["teas", "gear"], items=3)
    assert Counter(links["stratum"].to_pylist()) == USER_COUNTS_BY_GENDER
    shop.live().update_items([{"item": f"t{index}", "title": "renamed"} for index in range(ITEMS_PER_CATEGORY)])
    tea_rating = 5
    gear_rating = 1
    ratings_by_initial = {"T": tea_rating, "G": gear_rating}
    for token in get_tokens_by_user(links).values():
        assert re.fullmatch("[0-9a-f]{32}", token)
        assert token.encode() not in read_database_bytes(shop)
        (category_initial,) = {title[0] for title in surveys.sheet(token).titles}
        surveys.answer(token, GOOD_RATINGS | {"satisfaction": ratings_by_initial[category_initial]})
    _, tea_group, gear_group, *_ = surveys.results("s").groups
    assert (tea_group.invited_count, tea_group.measures["satisfaction"].value) == (USER_COUNT / 2, tea_rating)
    assert (gear_group.invited_count, gear_group.measures["satisfaction"].value) == (USER_COUNT / 2, gear_rating)
    assert len(shop.live().impressions()) == 0


def test_stored_stratum_name_stays_translatable(surveys):
    surveys.draw("s", n=20, by="gender")
    assert "（未知）" in {Renderer("zh").render(group.stratum) for group in surveys.results("s").groups}


def test_strata_are_disjoint_and_seed_fixes_users_but_not_links(surveys):
    rules = ["gender = 'female'", "gender is known"]
    first_links, second_links = (surveys.draw(name, n=10, strata=rules, audience="orders > 0", seed=1) for name in "ab")
    assert first_links["user"] == second_links["user"]
    assert set(first_links["link"].to_pylist()).isdisjoint(second_links["link"].to_pylist())
    for row in first_links.to_pylist():
        gender_index = int(row["user"].removeprefix("p")) % len(USER_COUNTS_BY_GENDER)
        assert row["stratum"] == rules[gender_index]


def test_user_with_several_label_values_is_in_one_stratum(surveys):
    assert len(get_tokens_by_user(surveys.draw("c", CENSUS_SAMPLE_SIZE, by="interests"))) == USER_COUNT
    assert surveys.results("c").groups[0].population == USER_COUNT


def test_answer_counts_once_and_changes_the_next_recommendations(shop, surveys):
    token = get_tokens_by_user(surveys.draw("s", n=1, audience="user = 'p0'", scene="hot"))["p0"]
    disliked_item, liked_item, *_ = (title.lower() for title in surveys.sheet(token).titles)
    out_of_range_position = 99
    likes = {0: False, 1: True, out_of_range_position: True}
    managers = [limner.Workspace(shop.path).surveys for _ in range(4)]
    with ThreadPoolExecutor(len(managers)) as pool:
        list(pool.map(lambda manager: manager.answer(token, GOOD_RATINGS, likes), managers))
    surveys.answer(token, dict.fromkeys(SURVEY_QUESTIONS, 1), likes={2: False})

    (answer,) = surveys.answers("s").to_pylist()
    assert (answer["user"], answer["novelty"]) == ("p0", GOOD_RATING)
    assert (answer["liked"], answer["disliked"]) == ([liked_item], [disliked_item])
    events = shop.live().get_user_state("p0", 100).recent_events
    recorded_feedback = sorted((event["action"], event["item"]) for event in events)
    assert recorded_feedback == [("dislike", disliked_item), ("like", liked_item)]
    assert disliked_item not in get_item_ids(shop.live().recommend("p0", scene="hot"))


def test_answer_is_rolled_back_if_its_events_cannot_be_stored(shop, surveys, monkeypatch):
    def raise_disk_error(_):
        raise OSError("The disk is full.")

    (token,) = get_tokens_by_user(surveys.draw("s", n=1)).values()
    monkeypatch.setattr(shop.live(), "write_batch", raise_disk_error)
    with pytest.raises(OSError, match="disk is full"):
        surveys.answer(token, GOOD_RATINGS, likes={0: True})
    assert not surveys.sheet(token).answered


def test_opted_out_or_erased_user_is_not_invited(shop, surveys):
    shop.live().opt_out("p10")
    shop.forget("p11", wait=False)
    excluded_users = {"p10", "p11"}
    tokens = get_tokens_by_user(surveys.draw("s", CENSUS_SAMPLE_SIZE))
    assert len(tokens) == USER_COUNT - len(excluded_users)
    assert tokens.keys().isdisjoint(excluded_users)


def test_erasure_deletes_answers_but_opting_out_only_invalidates_the_link(shop, surveys):
    tokens = get_tokens_by_user(surveys.draw("s", CENSUS_SAMPLE_SIZE))
    for token in tokens.values():
        surveys.answer(token, GOOD_RATINGS)

    erased_users = ["p13", "p14"]  # They are linked, so erasing one erases both.
    remaining_count = USER_COUNT - len(erased_users)
    shop.live().link(erased_users)
    shop.live().opt_out("p12")
    shop.forget("p14", wait=False)
    assert [surveys.sheet(tokens[user]) for user in ("p12", "p13", "p14")] == [None] * 3
    assert surveys.all()[0].answered_count == remaining_count
    assert surveys.results("s").groups[0].answered_count == len(surveys.answers("s")) == remaining_count
    assert b"user:p13" in read_database_bytes(shop)

    shop.forget("p15")
    assert re.findall(rb"user:p1[345]", read_database_bytes(shop)) == []
    surveys.remove("s")
    assert surveys.all() == []
    assert b"user:" not in read_database_bytes(shop)


def test_feedback_is_attributed_to_users_with_any_kind_of_id():
    ids_by_role = {"email": "ann@example.com", "phone": "+8613912345678", "cookie": "c1", "device": "d1"}
    rows = [dict.fromkeys(ids_by_role) | row for row in generate_events()]
    rows += [rows[0] | {"user": None, role: value} for role, value in ids_by_role.items()]
    workspace = limner.Workspace("shop")
    workspace.ingest(pa.Table.from_pylist(rows), timezone="UTC")
    workspace.build(model="popular")
    links = workspace.surveys.draw("s", CENSUS_SAMPLE_SIZE, audience="orders = 1", scene="hot", reveal=False)
    assert len(links) == len(ids_by_role)
    assert not re.search("ann@|912345678", str(links.drop_columns("link").to_pylist()))
    assert "ann@example.com" in workspace.surveys.draw("open", CENSUS_SAMPLE_SIZE)["email"].to_pylist()

    tokens = get_tokens_by_user(links)
    for token in tokens.values():
        workspace.surveys.answer(token, GOOD_RATINGS, likes={0: False})
    disliked_items = {row["user"]: row["disliked"][0] for row in workspace.surveys.answers("s").to_pylist()}
    assert disliked_items.keys() == tokens.keys()
    for user, item in disliked_items.items():
        assert item not in get_item_ids(workspace.live().recommend(user, scene="hot"))

    workspace.forget("ann@example.com")
    assert b"ann@" not in read_database_bytes(workspace)
    users_with_dislikes = {row["user"] for row in workspace.events().table.to_pylist() if row["action"] == "dislike"}
    assert users_with_dislikes == {user for user in disliked_items if "@" not in user}


def test_draw_rejects_invalid_arguments_and_stores_nothing(surveys):
    options_by_message = {
        "1 to 20,000 users": {"n": 10**9},
        "1 to 10 items": {"items": 0},
        "Links must be valid": {"days": float("nan")},
        "https://shop.example": {"address": "shop.example"},
        "not both": {"by": "gender", "strata": ["everyone"]},
        "no label": {"by": "gendre"},
        "no scene": {"scene": "nowhere"},
        "neither a scene nor a model": {"arms": ["nonsense"]},
        "would test nothing": {"arms": ["home", "item-cf"]},
        "listed twice": {"arms": ["hot", "hot"]},
        "Invite at least 6": {"n": 5, "by": "gender", "arms": ["hot", "home"]},
        "no users to invite": {"audience": "orders > 99", "by": "gender"},
        "recommendations in every arm": {"arms": ["home", "buy-again"], "audience": "user = 'idle'"},
    }
    for expected_message, options in options_by_message.items():
        with pytest.raises(LimnerError, match=expected_message):
            surveys.draw("s", **options)
    assert surveys.all() == []


def test_commands_keep_a_survey_only_if_its_links_were_written(surveys, run_cli, write_file):
    def run_survey(*arguments):
        return run_cli("survey", *arguments, "-w", "shop")

    for invalid_output in ("links.txt", write_file("earlier links", "old.csv"), "old.csv/links.csv"):
        assert run_survey("draw", "s", "-o", invalid_output).exit_code in (1, 2)
    assert run_survey("--json").json == []

    invited_count = 12
    answered_count = 9
    draw_options = ["-n", invited_count, "--by", "gender", "--arm", "home", "--arm", "popular", "-o", "new.csv"]
    assert run_survey("draw", "s", *draw_options).exit_code == 0
    assert "already exists" in run_survey("draw", "s").stderr
    for link in pd.read_csv("new.csv").link[:answered_count]:
        surveys.answer(link.rpartition("/")[2], GOOD_RATINGS, likes={0: True})
    assert f"{answered_count} of {invited_count} answered" in run_survey("results", "s").stdout
    assert len(run_survey("results", "s", "--answers", "--json").json) == answered_count
    run_survey("results", "s", "-o", "estimates.csv")
    estimates = pd.read_csv("estimates.csv").set_index("measure").value
    assert estimates[:2].to_dict() == {"response": answered_count / invited_count, "relevance": GOOD_RATING}

    assert run_survey("close", "s", "--json").json["status"] == "closed"
    assert re.search(rf"s +closed .* {invited_count} +{answered_count} +home, popular", run_survey().stdout)
    assert run_survey("remove", "s").exit_code == 0
    assert run_survey("results", "s").exit_code == 2


def test_links_can_be_listed_again_while_the_survey_is_open(shop, surveys, run_cli):
    links = surveys.draw("s", 10, by="gender", address="https://shop.example")
    assert surveys.links("s") == links
    shop.live().opt_out(links["user"][0].as_py())
    rows = run_cli("survey", "links", "s", "--address", "https://new.example/", "--json", "-w", "shop").json
    expected_links = [link.replace("shop.example", "new.example") for link in links["link"].to_pylist()[1:]]
    assert [row["link"] for row in rows] == expected_links
    surveys.close("s")
    with pytest.raises(LimnerError, match="no longer work"):
        surveys.links("s")
