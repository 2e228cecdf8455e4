"""Audience queries mask contact details and never expose an erased user."""

import sys
from pathlib import Path

import pandas as pd
import pytest

from limner import LimnerError
from limner.pipeline import erasure
from tests.support.sample_shop import INACTIVE_USER_COUNT, USER_COUNT, generate_events
from tests.support.stored_data import read_stored_bytes

ERASED_USER = "zed77"
PERSONAL_DATA = (ERASED_USER, "zed.quill", "quillton", "12345670")
REMAINING_USER_COUNT = USER_COUNT + INACTIVE_USER_COUNT


@pytest.fixture
def workspace(workspace_copy, write_file):
    """The sample shop plus `ERASED_USER`, who has the events of u000 and so is their nearest neighbor."""
    workspace_copy.ingest(generate_events().query("user == 'u000'").assign(user=ERASED_USER))
    attributes = "user,email,phone,plan\nzed77,zed.quill@example.com,+8613912345670,Quillton\n"
    workspace_copy.ingest(write_file(attributes), "users")
    workspace_copy.ingest(write_file("user,friend\nu000,zed77\nu000,u001\n", "friends.csv"), "contacts")
    workspace_copy.build(model="popular")
    return workspace_copy


def collect_query_results(workspace):
    """Return the lowercase text of each kind of result that can mention a user."""
    seed_audience = workspace.audience(among=[f"u{index:03}" for index in range(0, 60, 3)])
    tables = [
        workspace.audience("did anything").members("all", reveal=True),
        (~seed_audience).members(reveal=True),
        seed_audience.lookalikes(reveal=True),
        workspace.audience_for(category="Coffee", reveal=True),
        workspace.audience_for("i1", reveal=True),
        workspace.audience().portrait("all"),
        workspace.distribution("plan"),
    ]
    profile = workspace.profile("u000")
    results = [*(table.to_pylist() for table in tables), profile["neighbours"], profile["friends"]]
    return [repr(result).lower() for result in results]


def assert_user_is_hidden(workspace):
    result_text = "\n".join(collect_query_results(workspace))
    assert [value for value in PERSONAL_DATA if value in result_text] == []
    assert len(workspace.audience()) == workspace.audience().everyone == REMAINING_USER_COUNT
    assert sum(workspace.audience().portrait("plan")["people"].to_pylist()) == REMAINING_USER_COUNT
    assert len(workspace.audience(f"user = '{ERASED_USER}'")) == 0
    with pytest.raises(LimnerError, match='No user has "quill"'):
        workspace.audience("plan contains 'quill'")


def assert_user_is_not_stored():
    stored_bytes = read_stored_bytes()
    assert [value for value in PERSONAL_DATA if value.encode() in stored_bytes] == []


@pytest.mark.parametrize("selection", [["orders > 4"], ["orders > 4", "--lookalikes"], ["--item", "fresh"]])
@pytest.mark.parametrize("reveal", [False, True])
def test_export_masks_contact_details_unless_revealed(shared_workspace, run_cli, selection, reveal):
    options = ["--labels", "all", "-o", "users.csv", "-w", shared_workspace.path]
    if reveal:
        options.append("--reveal")
    assert run_cli("audience", *selection, *options).exit_code == 0
    exported = pd.read_csv("users.csv", dtype=str)
    assert len(exported) > 0
    assert set(exported.email.str.match(r"person\d+@")) == {reveal}
    assert set(exported.phone.str.contains("139555")) == {reveal}


def test_erasure_removes_the_user_from_results_and_files(workspace):
    assert sum(ERASED_USER in result for result in collect_query_results(workspace)) >= 6
    workspace.forget(ERASED_USER)
    assert_user_is_hidden(workspace)
    assert_user_is_not_stored()


def test_erasure_invalidates_earlier_audiences(workspace):
    earlier_audience = workspace.audience()
    workspace.forget(ERASED_USER)
    for query in (earlier_audience.members, earlier_audience.portrait, earlier_audience.lookalikes):
        with pytest.raises(LimnerError, match="Select the audience again"):
            query()


def test_interrupted_erasure_already_hides_the_user_from_results_and_hints(workspace, monkeypatch, caplog):
    def raise_keyboard_interrupt(*_):
        raise KeyboardInterrupt

    assert len(workspace.audience("plan = 'quillton'")) == 1
    monkeypatch.setattr(erasure, "erase_from_file", raise_keyboard_interrupt)
    with pytest.raises(KeyboardInterrupt):
        workspace.forget(ERASED_USER)
    assert_user_is_hidden(workspace)
    for rule in ("plan = 'quilton'", "interests has 'quilton'", "did anything of tag 'quilton'"):
        with pytest.raises(LimnerError, match="No user has") as error:
            workspace.audience(rule)
        assert "Quillton" not in str(error.value) + caplog.text


def test_erasure_succeeds_when_a_python_label_can_no_longer_be_imported(workspace, write_file, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_file("def copy_user_id(users, events):\n    return users['user']\n", "deleted_labels.py")
    workspace.declare("user_id_copy", python="deleted_labels:copy_user_id")
    workspace.build(model="popular")
    Path("deleted_labels.py").unlink()
    del sys.modules["deleted_labels"]

    workspace.forget(ERASED_USER)
    assert_user_is_hidden(workspace)
    assert_user_is_not_stored()
    assert "deleted_labels:copy_user_id" in Path("shop/limner.toml").read_text()
