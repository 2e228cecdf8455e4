"""Live events can be removed by user or time range, whether they are queued or compacted."""

import pytest

from limner.errors import InvalidParameterError, NotFoundError


def make_purchase(day, amount, **ids):
    return {**ids, "item": "tea", "amount": amount, "time": f"2024-01-{day:02}T12:00:00"}


@pytest.fixture
def service(workspace, write_file):
    """Amounts are powers of two, so a sum identifies its events. Those from 16 on are not compacted."""
    workspace.ingest(write_file("user,item,date,amount\nann,jam,2024-01-09,1\n"))
    workspace.build(model="popular")
    service = workspace.live()
    service.record([make_purchase(2, 2, user="ann"), make_purchase(3, 4, device="d1"), make_purchase(4, 8, user="bo")])
    workspace.build()
    service.record([make_purchase(5, 16, user="ann", device="d1"), make_purchase(6, 32, user="bo")])
    return service


def get_spend(service):
    return [service.profile(user)["labels"]["spend"] for user in ("ann", "bo")]


def test_removal_by_user_keeps_file_events_and_accepts_later_events(workspace, service, run_cli):
    assert run_cli("remove-events", "--user", "ann", "-w", "shop", "--json").json == {"removed": 3}
    assert get_spend(service) == [1, 8 + 32]
    assert service.record([make_purchase(7, 64, user="ann")])["accepted"] == 1
    assert workspace.build().event_count == 4
    assert get_spend(service) == [1 + 64, 8 + 32]


def test_removal_by_time_range_includes_start_and_excludes_end(workspace, service):
    assert workspace.remove_live_events(since="2024-01-04 12:00", until="2024-01-06 12:00") == 2
    assert get_spend(service) == [1 + 2, 32]
    assert workspace.remove_live_events(since="2024-01-01") == 3
    assert [record.audit.read.row_count for record in workspace.imports()] == [1]
    assert workspace.build().event_count == 1


@pytest.mark.parametrize(
    ("arguments", "error_type"),
    [
        ({}, InvalidParameterError),
        ({"since": "2024-01-02", "until": "2024-01-02"}, InvalidParameterError),
        ({"user": "nobody"}, NotFoundError),
    ],
)
def test_removal_rejects_missing_or_invalid_filter(workspace, arguments, error_type):
    workspace.create()
    with pytest.raises(error_type):
        workspace.remove_live_events(**arguments)
