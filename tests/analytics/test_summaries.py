"""Activity by period and user groups, against pandas."""

from dataclasses import astuple
from pathlib import Path

import pandas as pd
import pytest

import limner
from tests.support.sample_shop import generate_events


def test_activity_of_a_short_log_is_counted_by_day(shared_workspace):
    events = generate_events().dropna(subset="time")
    event_days = events.time.dt.date
    activity_events = events[events.action != "return"]
    expected_columns = {
        "events": activity_events.groupby(event_days).size(),
        "people": activity_events.groupby(event_days).user.nunique(),
        "revenue": events.groupby(event_days).amount.sum(),
    }

    activity = shared_workspace.activity().to_pandas().set_index("first_day")
    assert (activity.index[0], activity.index[-1]) == (event_days.min(), event_days.max())
    assert set(activity.days) == {1}
    for name, expected_values in expected_columns.items():
        assert list(activity[name]) == list(expected_values.reindex(activity.index, fill_value=0)), name


def test_activity_of_a_longer_log_is_counted_by_full_weeks_that_end_with_the_log():
    days = pd.date_range("2024-01-01", periods=143)
    workspace = limner.Workspace("shop")
    workspace.ingest(pd.DataFrame({"user": ["a", "b", None] * len(days), "item": "x", "time": days.repeat(3)}))
    workspace.build(model="popular")
    assert workspace.activity().to_pylist() == [
        {"first_day": day.date(), "days": 7, "events": 21, "people": 2} for day in days[3::7]
    ]


def test_activity_of_a_multi_year_log_is_counted_by_full_calendar_months():
    days = pd.date_range("2019-01-15", "2022-06-20", freq="5D")
    workspace = limner.Workspace("shop")
    workspace.ingest(pd.DataFrame({"user": "a", "action": "view", "time": days}), timezone="UTC")
    workspace.build()
    expected_counts = days.to_series().resample("MS").count()[1:-1]
    activity = workspace.activity().to_pydict()
    assert activity["first_day"] == list(expected_counts.index.date)
    assert activity["events"] == list(expected_counts)


def test_groups_match_pandas_and_exclude_a_user_whose_erasure_is_pending(workspace_copy):
    remaining_users = workspace_copy.labels().to_pandas().query("user != 'u001'")
    expected = remaining_users.groupby(["gender", "recency_score"]).spend.agg(["size", "mean"]).reset_index()
    workspace_copy.forget("u001", wait=False)

    groups = workspace_copy.groups(["gender", "recency_score"], ["spend"]).to_pandas()
    expected_counts = expected[["gender", "recency_score", "size"]].to_numpy().tolist()
    assert groups[["gender", "recency_score", "people"]].to_numpy().tolist() == expected_counts
    assert list(groups.spend_mean) == pytest.approx(list(expected["mean"]))


def test_sales_totals_include_anonymous_rows_in_python_the_summary_and_the_report(write_file, run_cli):
    log = write_file(
        "user,order,item,quantity,price,date\n"
        "a,1,x,2,10,2024-01-01\n"
        ",2,x,1,10,2024-01-02\n"
        ",2,y,3,100,2024-01-02\n"
        ",3,y,1,100,2024-01-03\n"
        ",4,y,-1,100,2024-01-04\n"
    )
    _, output, _ = run_cli("run", log, "-w", "shop", "--model", "popular")
    assert astuple(limner.Workspace("shop").compute_sales_totals()) == (3, 330, 2, 310)
    assert "Orders: 3, including 2 without a user id." in output
    assert "Net spend: 330.00, including 310.00 without a user id." in output
    report = Path("shop/report.html").read_text()
    assert "<b>330.00</b>" in report
    assert "Anonymous net spend: 310.00." in report
