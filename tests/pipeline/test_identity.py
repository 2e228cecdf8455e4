"""Identity resolution in a workspace: lookup by any id, masking, link files and manual overrides."""

import pytest

from limner import LimnerError


@pytest.mark.parametrize(
    "raw_id", ["zed77", "zed-phone", "device:zed-phone", "ZED.quill@example.com", "+8613912345670"]
)
def test_any_id_finds_profile_and_recommendations(linked_workspace, raw_id):
    profile = linked_workspace.profile(raw_id)
    assert profile["user"] == "zed77"
    assert profile["labels"]["spend"] == 1 + 2 + 4 + 8
    expected = linked_workspace.recommend(["zed77"]).to_pydict() | {"user": [raw_id, raw_id]}
    assert linked_workspace.recommend([raw_id]).to_pydict() == expected


def test_shared_device_has_no_profile(linked_workspace):
    with pytest.raises(LimnerError, match="is shared"):
        linked_workspace.profile("family")


def test_identity_explains_outcome_and_source_of_links(linked_workspace):
    device_links = linked_workspace.identity("family")["links"]
    assert {link["outcome"] for link in device_links} == {"not joined: several people share the device"}
    user_links = linked_workspace.identity("zed77")["links"]
    assert {link["source"] for link in user_links if link["outcome"] == "joined"} == {"the log", "users.csv"}


def test_contact_details_are_masked_unless_revealed(linked_workspace, write_file):
    workspace = linked_workspace
    workspace.ingest(
        write_file("user,item,date\nOnly.Mail@example.com,tea,2024-01-07\nonly.mail@example.com,rye,2024-01-07\n")
    )
    workspace.build()
    results = [
        workspace.labels().to_pylist(),
        workspace.recommend().to_pylist(),
        workspace.profile("zed77"),
        workspace.identity("zed77"),
    ]
    output = (repr(results) + workspace.report().read_text("utf-8")).lower()
    assert not any(secret in output for secret in ("zed.quill", "only.mail", "12345670"))

    masked_id = workspace.profile("only.mail@example.com")["user"]
    assert workspace.profile(masked_id, reveal=True)["user"] == "only.mail@example.com"
    assert workspace.profile(masked_id)["labels"]["events"] == 2
    assert workspace.labels(reveal=True)["phone"].drop_null().to_pylist() == ["+8613912345670"]
    assert "only.mail@example.com" in workspace.recommend(reveal=True)["user"].to_pylist()


@pytest.mark.parametrize(("id_header", "id_template"), [("user", "1381234567{}"), ("手机号", "phone:+861381234567{}")])
def test_mobile_numbers_used_as_user_ids_are_masked(workspace, write_file, run_cli, id_header, id_template):
    rows = "".join(f"1381234567{index},tea\n1381234567{index},jam{index}\n" for index in range(3))
    log_path = write_file(f"{id_header},item\n{rows}")
    report_path = workspace.run(log_path, model="popular")
    has_live_user = id_header == "user"
    workspace.live().record([{"user": "13912340000", "item": "tea"}] if has_live_user else [])

    results = [
        workspace.labels().to_pylist(),
        workspace.recommend().to_pylist(),
        workspace.audience().members().to_pylist(),
        workspace.profile("13812345670"),
        workspace.identity("13812345670"),
    ]
    if has_live_user:
        results.append(workspace.profile("13912340000"))
    output = repr(results) + report_path.read_text("utf-8") + run_cli("recommend", "--all", "--from", log_path).stdout
    assert "138****5670#" in output
    assert not any(number in output for number in ("1381234567", "1391234"))
    assert workspace.labels(reveal=True)["user"].to_pylist() == [id_template.format(index) for index in range(3)]

    workspace.forget("13812345670", wait=False)
    assert len(workspace.labels()) == 2


def test_serial_id_that_resembles_mobile_number_is_not_masked(workspace, write_file):
    users = ["13812345670", "2381234567", "938123456701"]
    workspace.run(write_file("user,item\n" + "".join(f"{user},tea\n" for user in users)), model="popular")
    assert workspace.labels()["user"].to_pylist() == users


def test_national_phone_number_is_masked_and_link_newer_than_log_applies(workspace, write_file):
    workspace.ingest(write_file("user,item,date\na,x,2024-01-01\n"))
    workspace.ingest(write_file("user,phone,created_at\na,010-88886666,2024-06-01\n"), "links")
    workspace.build()
    assert workspace.profile("010 8888 6666")["attributes"] == {"phone": "****6666"}


def test_merge_keeps_alias_and_split_restores_both_users(linked_workspace):
    original_labels = linked_workspace.labels()
    original_recommendations = linked_workspace.recommend()

    linked_workspace.merge("cy", "bo")
    merged_profile = linked_workspace.profile("bo")
    assert merged_profile["user"] == "cy"
    assert merged_profile["labels"]["spend"] == (16 + 32) + (64 + 128)

    linked_workspace.split("bo", "cy")
    assert linked_workspace.labels() == original_labels
    assert linked_workspace.recommend() == original_recommendations


def test_canonical_id_is_stable_when_older_account_is_linked(linked_workspace, write_file):
    linked_workspace.ingest(write_file("user,item,date\naaa,tea,2023-12-01\n"))
    linked_workspace.ingest(write_file("old_id,user_id\naaa,zed77\n"), "links")
    linked_workspace.build()
    assert linked_workspace.profile("aaa")["user"] == "zed77"


@pytest.mark.parametrize(
    "links_csv", ["user,cookie\ncy,k1\n", "user_id,id_type,id_value\ncy,Cookie,k1\n", "first,second\ncy,k1\n"]
)
def test_link_file_joins_ids_in_every_layout(linked_workspace, write_file, build_label, links_csv):
    linked_workspace.ingest(write_file("cookie,item,date,amount\nk1,tea,2024-01-01,256\n"))
    linked_workspace.ingest(write_file(links_csv), "links")
    assert build_label("spend")["cy"] == 64 + 128 + 256


@pytest.mark.parametrize("header", ["userID,friendID", "a,b", "user_id,user_id"])
def test_friendship_file_is_rejected_as_links(linked_workspace, write_file, header):
    rows = "".join(f"{user},{(user * 7 + offset) % 50}\n" for user in range(50) for offset in (1, 2))
    with pytest.raises(LimnerError, match=r'ingest\(FILE, "contacts"\)'):
        linked_workspace.ingest(write_file(f"{header}\n{rows}"), "links")
