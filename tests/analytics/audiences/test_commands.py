"""The commands `audience`, `labels`, `items`, `rules` and `profile`, on the sample shop."""

import re
from functools import partial

import pandas as pd
import pytest

from tests.support.sample_shop import INACTIVE_USER_COUNT, USER_COUNT, generate_events, generate_users

PROFILE_COUNT = USER_COUNT + INACTIVE_USER_COUNT


@pytest.fixture
def run_command(workspace_copy, run_cli):
    return lambda *arguments: run_cli(*arguments, "-w", "shop")


@pytest.fixture
def run_audience(run_command):
    return partial(run_command, "audience")


def test_audience_counts_lists_and_exports_members_with_attributes(run_audience):
    users = generate_users()
    members = users[users.height == "180"]
    unknown_count = users.height.isna().sum()

    output = run_audience("height > 170").stdout
    summary = f"{len(members)} of {PROFILE_COUNT} users ({len(members) / PROFILE_COUNT:.1%})."
    assert output.startswith(f"{summary} {unknown_count} more are left out")
    assert f"and {len(members) - 10} more" in output

    result = run_audience("height > 170", "--json", "-n", 3).json
    assert result["count"] == len(members)
    assert [row["user"] for row in result["members"]] == list(members.user[:3])

    assert run_audience("height > 170", "--labels", "PLAN,消费金额", "-o", "members.csv").exit_code == 0
    exported = pd.read_csv("members.csv")
    assert list(exported.columns[:3]) == ["user", "plan", "spend"]
    assert exported[["user", "plan"]].to_numpy().tolist() == members[["user", "plan"]].to_numpy().tolist()


def test_audience_saves_lists_and_deletes_rules(run_audience):
    member_count = run_audience("plan = gold", "--save", "gold", "--json").json["count"]
    assert run_audience("--json").json == [{"name": "gold", "count": member_count, "rule": "plan = gold"}]
    assert re.search(rf"@gold +{member_count} +plan = gold", run_audience().stdout)
    assert "no saved audiences" in run_audience("--delete", "gold").stdout


def test_audience_shows_portrait_lookalikes_and_item_audience(run_audience, workspace_copy, write_file):
    assert re.search(r"category_interests +Coffee", run_audience("plan = gold", "--portrait").stdout)
    assert "does not differ significantly" in run_audience("user = u001", "--portrait").stdout

    seed_users = list(generate_users().user[:60:3])
    seed_file = write_file("\n".join(["user", *seed_users]))
    lookalikes = run_audience("--among", seed_file, "--lookalikes", "-n", 5, "--json").json
    assert lookalikes == workspace_copy.audience(among=seed_users).lookalikes(5).to_pylist()

    top_user = workspace_copy.audience_for(tag="eco")["user"][0].as_py()
    assert top_user in run_audience("--tag", "eco").stdout


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["spnd > 1"], "position 1"),
        (["everyone", "--item", "i1"], "only one of"),
        (["--portrait"], "A rule is required"),
        (["everyone", "-n", "0"], "at least 1"),
        (["everyone", "--without", "eco"], "requires --lookalikes"),
        (["everyone", "--labels", "pln"], '"plan"'),
    ],
)
def test_audience_rejects_invalid_arguments(run_audience, arguments, expected_error):
    result = run_audience(*arguments)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert expected_error in result.stderr


def test_labels_shows_distributions_and_exports_attributes(run_command):
    users = generate_users()
    user_counts = {row["value"]: row["people"] for row in run_command("labels", "pets", "--json").json}
    assert user_counts == users.pets.value_counts().to_dict() | {None: users.pets.isna().sum()}

    assert run_command("labels", "-o", "labels.csv").exit_code == 0
    exported = pd.read_csv("labels.csv")
    assert list(exported.plan) == list(users.plan)
    for spend_bin in run_command("labels", "消费金额", "--json").json:
        bounds = [float(bound) for bound in spend_bin["value"].split(" to ")]
        assert spend_bin["people"] == exported.spend.between(bounds[0], bounds[-1]).sum()


def test_distribution_of_every_label_covers_all_users(shared_workspace):
    for entry in shared_workspace.entries():
        total_count = sum(shared_workspace.distribution(entry.name)["people"].to_pylist())
        if entry.kind in ("list", "items"):
            assert total_count >= PROFILE_COUNT, entry.name
        else:
            assert total_count == PROFILE_COUNT, entry.name


def test_items_lists_popular_items_and_shows_an_item_profile(run_command):
    popular_items = run_command("items", "-n", 5, "--json").json
    recent_user_counts = [row["recent_people"] for row in popular_items]
    assert recent_user_counts == sorted(recent_user_counts, reverse=True)

    top_item = popular_items[0]["item"]
    purchases = generate_events().query("action == 'purchase'")
    buyer_count = purchases.user[purchases.item == top_item].nunique()
    assert run_command("items", top_item, "--json").json["buyers"] == buyer_count
    assert top_item in run_command("items").stdout
    assert re.search(r"category +Garden", run_command("items", "fresh").stdout)

    topics = {row["topic"] for row in run_command("items", "--topics", "--json").json}
    assert topics == {"Coffee", "Garden", "母婴", "eco", "sale"}
    assert run_command("items", "missing").exit_code == 2


def test_rules_finds_a_planted_association(run_cli, write_file):
    baskets = [("beer", "diapers")] * 20 + [("tea", "milk")] * 30 + [("beer", "tea")] * 5
    lines = ["user,order,item"]
    for index, basket in enumerate(baskets):
        lines += [f"u{index},{index},{item}" for item in basket]
    log_path = write_file("\n".join(lines) + "\n")
    assert run_cli("run", log_path, "--model", "popular").exit_code == 0

    for source_arguments in ([], [log_path]):
        rules = run_cli("rules", *source_arguments, "--json").json
        (rule,) = (rule for rule in rules if rule["left"] == ["diapers"])
        assert (rule["right"], rule["count"], rule["lift"]) == ("beer", 20, pytest.approx(55 / 25))
    assert "diapers" in run_cli("items", "beer").stdout


def test_profile_shows_labels_and_masks_contact_details(run_command):
    expected_spend = generate_events().query("user == 'u003'").amount.sum()
    assert run_command("profile", "person3@example.com", "--json").json["labels"]["spend"] == expected_spend

    output = run_command("profile", "u003").stdout
    assert f"{expected_spend:.2f}" in output
    assert "person3@" not in output
    assert "person3@" in run_command("profile", "u003", "--reveal").stdout
