"""Tests for grouping ids into users and attributing events to them."""

import random
from collections import defaultdict

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from limner import read_events
from limner.common.i18n import Renderer
from limner.data.identity.resolution import IdentityOverride, resolve_identities

ID_SCHEMA = pa.schema(dict.fromkeys(("user", "email", "phone", "cookie", "device"), pa.string()))


def group_column_values(rows, key_column, value_column):
    """Return the set of `value_column` values for each value of `key_column`."""
    groups = defaultdict(set)
    for row in rows:
        groups[row[key_column]].add(row[value_column])
    return groups


def resolve_rows(rows, overrides=()):
    return resolve_identities([pa.Table.from_pylist(rows, ID_SCHEMA)], overrides)


def resolve_keys_by_user(rows, overrides=()):
    """Return the sorted keys of each canonical user id. The keys without a user are under None."""
    keys_by_user = group_column_values(resolve_rows(rows, overrides).ids.to_pylist(), "person", "key")
    return {user_id: sorted(keys) for user_id, keys in keys_by_user.items()}


def compute_reference_groups(rows):
    """Merge all linked personal ids but shared addresses, then add each device with exactly one user to that user."""
    users_by_email = group_column_values(rows, "email", "user")
    users_with_own_email = set().union(*(users for users in users_by_email.values() if len(users) == 1))
    groups = []
    for row in rows:
        owners = users_by_email[row["email"]]
        row_keys = {f"user:{row['user']}"}
        if len(owners) == 1 or (len(owners) == 2 and not owners <= users_with_own_email):
            row_keys.add(f"email:{row['email']}")
        linked_groups = [group for group in groups if group & row_keys]
        groups = [group for group in groups if not group & row_keys]
        groups.append(row_keys.union(*linked_groups))
    for device, users in group_column_values(rows, "device", "user").items():
        user_keys = {f"user:{user}" for user in users}
        owner_groups = [group for group in groups if group & user_keys]
        if len(owner_groups) == 1:
            owner_groups[0].add(f"device:{device}")
    return sorted(map(sorted, groups))


def test_shared_email_merges_accounts_but_shared_device_does_not():
    rows = [
        {"user": "a", "email": "ann@x.com", "device": "pad1", "cookie": "c1"},
        {"user": "b", "email": "ANN@x.com"},
        {"user": "c", "device": "pad1", "cookie": "c2"},
        {"device": "d9", "cookie": "c9"},
    ]
    assert resolve_keys_by_user(rows) == {
        "a": ["cookie:c1", "email:ann@x.com", "user:a", "user:b"],
        "c": ["cookie:c2", "user:c"],
        "cookie:c9": ["cookie:c9", "device:d9"],
        None: ["device:pad1"],
    }


def test_overlinked_id_merges_no_users():
    max_links = 2
    rows = [{"user": f"u{index}", "phone": "13912345670"} for index in range(max_links + 1)]
    assert len(resolve_keys_by_user(rows[:max_links])) == 1
    separate_users = {f"u{index}": [f"user:u{index}"] for index in range(max_links + 1)}
    assert resolve_keys_by_user(rows) == separate_users | {None: ["phone:+8613912345670"]}


def test_notes_on_unassigned_ids_are_translated():
    rows = [{"user": f"u{index}", "phone": "13912345670", "device": "pad1"} for index in range(6)]
    assert [Renderer("zh").render(note) for note in resolve_rows(rows).get_notes()] == [
        "由多个用户共用、因而未合并的设备和 Cookie：1 个。",
        "关联数量异常、其关联已被忽略的 ID：1 个。",
    ]


def test_oversized_chain_of_links_is_rejected():
    email_count = 200
    account_count = email_count + 1
    rows = []
    for index in range(email_count):
        rows.append({"user": f"u{index}", "email": f"e{index}@x.com"})
        rows.append({"user": f"u{index + 1}", "email": f"e{index}@x.com"})
    assert len(resolve_keys_by_user(rows)) == account_count + 1  # the email addresses are under None


def test_overrides_split_detach_and_merge_users():
    rows = [
        {"user": "a", "phone": "13912345670", "email": "a@x.com"},
        {"user": "b", "phone": "13912345670"},
        {"user": "c"},
    ]
    split = IdentityOverride(is_merge=False, first_key="user:a", second_key="user:b")
    keys_by_user = resolve_keys_by_user(rows, [split])
    assert keys_by_user["a"] == ["email:a@x.com", "user:a"]
    assert keys_by_user["b"] == ["user:b"]

    detach = IdentityOverride(is_merge=False, first_key="user:b", second_key=None)
    assert resolve_keys_by_user(rows, [detach])["b"] == ["user:b"]

    merge = IdentityOverride(is_merge=True, first_key="user:c", second_key="user:b")
    assert list(resolve_keys_by_user(rows, [merge])) == ["c"]


@given(
    st.lists(st.tuples(*[st.integers(1, 25)] * 3), min_size=1, max_size=18, unique_by=lambda row: row[:2]),
    st.integers(),
)
def test_resolution_matches_reference_in_any_row_order(id_numbers, seed):
    rows = [
        {"user": f"u{user % 5}{email % 3}", "email": f"e{email}@x.com", "device": f"d{device}"}
        for user, email, device in id_numbers
    ]
    keys_by_user = resolve_keys_by_user(rows)
    random.Random(seed).shuffle(rows)
    assert resolve_keys_by_user(rows) == keys_by_user
    max_emails_per_user = max(map(len, group_column_values(rows, "user", "email").values()))
    if max_emails_per_user <= 3:
        actual_groups = sorted(keys for user_id, keys in keys_by_user.items() if user_id)
        assert actual_groups == compute_reference_groups(rows)


def test_anonymous_events_go_to_device_owner_or_next_login_on_shared_device(write_file):
    id_pairs = [",solo", "a,solo", ",pad1", "a,pad1", ",pad1", "b,pad1", ",pad1", ",lone", ",", "null,undefined"]
    lines = [f"{id_pair},x,2024-01-{day:02}\n" for day, id_pair in enumerate(id_pairs, start=1)]
    events = read_events(write_file("user,device_id,item,date\n" + "".join(lines)))
    assert events.table["user"].to_pylist() == ["a", "a", "a", "a", "b", "b", None, "device:lone", None, None]
    assert events.audit.anonymous.row_count == 2


@pytest.mark.parametrize(("guest_id", "guest_count"), [("0", 2), ("-1", 2), ("Walk-in", 2), ("9999", 4), ("1", 30)])
def test_guest_account_merges_no_customers_and_audit_agrees(guest_id, guest_count):
    emails = [f"guest{index}@x.com" for index in range(guest_count)]
    log = pa.table(
        {
            "customer_id": [guest_id] * (guest_count + 1) + ["12"],
            "email": [*emails, None, "ann@x.com"],
            "amount": [10] * (guest_count + 2),
        }
    )
    events = read_events(log)
    assert events.table["user"].to_pylist() == [*emails, None, "12"]
    assert (events.audit.used.row_count, events.audit.anonymous.row_count) == (guest_count + 1, 1)


@pytest.mark.parametrize(
    "rows",
    [
        [{"user": "0", "email": "ann@x.com"}, {"user": "0"}],
        [{"user": "7", "email": f"ann{index}@x.com"} for index in range(3)],
        [{"user": "7", "email": "ann@x.com", "phone": f"1391234500{index}"} for index in range(5)],
    ],
)
def test_account_of_one_customer_keeps_its_contacts(rows):
    assert list(resolve_keys_by_user(rows)) == [rows[0]["user"]]


@pytest.mark.parametrize(
    "rows",
    [
        [{"user": user, "email": "owner@x.com"} for user in "abc"],
        [{"user": user, "email": "shop@x.com"} for user in "ab"],
        [{"user": user, "email": f"{user}@x.com", "phone": "13912345670"} for user in "ab"],
        [{"email": f"{user}@x.com", "phone": "13912345670"} for user in "abc"],
        [{"email": "owner@x.com", "phone": f"1391234500{index}"} for index in range(4)],
    ],
)
def test_shared_address_merges_no_customers(rows):
    keys_by_user = resolve_keys_by_user(rows)
    assert len(keys_by_user.pop(None)) == 1
    assert len(keys_by_user) == len(rows)


def test_national_number_joins_its_only_international_spelling():
    numbers = ["07911 123456", "+44 7911 123456", "+44 20 7946 0958", "(207) 946-0958"]
    users = read_events(pa.table({"phone": numbers, "item": list("wxyz")}), timezone="UTC").table["user"].to_pylist()
    assert users[0] == users[1]
    assert len(set(users)) == 3


def test_override_of_national_number_survives_new_default_region():
    table = pa.Table.from_pylist([{"user": user, "phone": "07911 123456"} for user in "ab"], ID_SCHEMA)
    detach = IdentityOverride(is_merge=False, first_key="phone:07911123456", second_key=None)
    assert len(resolve_identities([table], [detach], calling_code=44).ids["person"].unique()) == 3
