"""Workspace queries that exist for the console's pages."""

import pytest

import limner
from tests.support.sample_shop import TIMEZONE, generate_events


def list_sorted_events(events):
    rows = events[["time", "action", "item", "amount"]].fillna({"amount": 0}).to_numpy().tolist()
    return sorted(map(str, rows))


def test_timeline_has_built_and_live_events_newest_first(workspace_copy):
    service = workspace_copy.live()
    service.record([{"user": "u007", "item": "i3", "action": "click"}])
    timeline = service.get_timeline("u007").to_pandas()
    assert (timeline["item"][0], timeline.action[0]) == ("i3", "click")
    assert str(timeline.time.dt.tz) == TIMEZONE
    assert timeline.time.dropna().is_monotonic_decreasing
    assert list_sorted_events(timeline[1:]) == list_sorted_events(generate_events().query("user == 'u007'"))


def test_preview_reports_the_error_of_an_import_and_stores_nothing(write_file):
    workspace = limner.Workspace("shop")
    log_path = write_file("用户ID,商品ID,行为类型\n甲,茶,1\n乙,壶,4\n", encoding="gbk")
    actions = {"1": "view", "4": "purchase"}

    preview = workspace.preview(log_path)
    assert preview.cells == {"用户ID": ["甲", "乙"], "商品ID": ["茶", "壶"], "行为类型": ["1", "4"]}
    assert [column.role for column in preview.columns] == ["user", "item", "action"]
    assert preview.codes == ["1", "4"]

    preview_with_actions = workspace.preview(log_path, actions=actions)
    assert preview_with_actions.problem is None
    assert not workspace.path.exists()

    with pytest.raises(limner.LimnerError) as error_info:
        workspace.ingest(log_path)
    assert preview.problem == str(error_info.value)
    assert preview_with_actions.columns == workspace.ingest(log_path, actions=actions).columns
