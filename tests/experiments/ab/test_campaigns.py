"""Campaigns with a holdout, and breakdowns by the values that labels had at the start."""

import shutil
from collections import Counter
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

import limner
from limner.serving.assignment import assign_arm_index
from tests.support import sample_shop
from tests.support.storefront import make_purchase

STOREFRONT_BUYERS = [f"p{index}" for index in range(45)]


def compute_expected_arms(campaign_name, weights_by_arm):
    arm_names = list(weights_by_arm)
    weights = list(weights_by_arm.values())
    return {user: arm_names[assign_arm_index(campaign_name, f"user:{user}", weights)] for user in STOREFRONT_BUYERS}


def count_users_by_group(result):
    counts = Counter()
    for row in result.breakdown:
        counts[row.group] += row.user_count
    return counts


def test_export_excludes_the_holdout_by_default(shop, run_cli):
    def list_member_arms(*options):
        rows = run_cli("experiment", "members", "mail", *options, "--json", "-w", "shop").json
        return {row["user"]: row["arm"] for row in rows}

    split_options = ["--audience", "orders > 0", "--holdout", "30%", "--arm", "red,blue", "-o", "mail.csv"]
    result = run_cli("experiment", "split", "mail", *split_options, "-w", "shop")
    assert result.exit_code == 0, result.stderr
    all_arms = compute_expected_arms("mail", {"control": 0.3, "red": 0.35, "blue": 0.35})
    treated_arms = {user: arm for user, arm in all_arms.items() if arm != "control"}
    assert treated_arms != all_arms
    assert dict(pd.read_csv("mail.csv")[["user", "arm"]].values) == treated_arms
    assert list_member_arms() == treated_arms
    assert list_member_arms("--control") == all_arms


@pytest.mark.parametrize("reveal", [False, True])
def test_exported_audience_can_be_split_and_analyzed_with_masked_ids(run_cli, write_file, reveal):
    rows = [f"ann{index}@example.org,tea,2024-03-01,{index + 1}" for index in range(20)]
    workspace = limner.Workspace("shop")
    workspace.ingest(write_file("\n".join(["user,item,time,amount", *rows])))
    workspace.build(model="popular")
    reveal_options = ["--reveal"] if reveal else []
    assert run_cli("audience", "spend > 8", "-o", "audience.csv", "-w", "shop", *reveal_options).exit_code == 0
    assert pd.read_csv("audience.csv").user.str.contains("***", regex=False).all() != reveal

    split_result = run_cli("experiment", "split", "mail", "--among", "audience.csv", "-w", "shop")
    assert split_result.exit_code == 0, split_result.stderr
    members = workspace.experiments.members("mail", control=True, reveal=True)
    expected_users = {f"ann{index}@example.org" for index in range(8, 20)}
    assert set(members["user"].to_pylist()) == expected_users

    limner.export(workspace.experiments.members("mail", control=True, reveal=reveal), "sent.csv")
    result = workspace.experiments.analyze("sent.csv", control="treated", since="2024-03-01")
    assert sum(size.user_count for size in result.arm_sizes) == len(expected_users)


def test_campaign_counts_events_from_its_send_time(shop):
    sent_at = datetime.now(UTC) - timedelta(days=10)
    shop.experiments.split("mail", "orders > 0", holdout=0.5, at=sent_at)
    events = shop.events().table.to_pandas()
    revenue = events[events.time >= sent_at].groupby("user", observed=True).amount.sum()
    arms = compute_expected_arms("mail", {"control": 0.5, "treated": 0.5})
    expected = revenue.reindex(STOREFRONT_BUYERS, fill_value=0).groupby(arms).mean().to_dict()
    rows = shop.experiments.result("mail", "revenue").metrics[0].rows
    assert {row.arm: row.value for row in rows} == pytest.approx(expected)


def test_breakdown_uses_label_values_from_the_start(workspace_copy):
    workspace = workspace_copy
    start_date = "2024-03-01"
    workspace.declare("big", rule="spend > 100", dimension="who")
    workspace.declare("size", buckets="spend", edges=[50, 150])
    earlier_workspace = limner.Workspace(shutil.copytree("shop", "earlier"))
    earlier_workspace.build(as_of=start_date)
    workspace.build()
    workspace.experiments.split("mail", "events > 0", holdout=0.5, at=start_date)
    members = workspace.experiments.members("mail", control=True)["user"].to_pylist()
    events = sample_shop.generate_events()
    users_with_earlier_events = set(events.user[~(events.time >= pd.Timestamp(start_date, tz=sample_shop.TIMEZONE))])

    def compute_group_sizes(source_workspace, label, known_users):
        values = source_workspace.labels().to_pandas().set_index("user")[label].astype(object).reindex(members)
        return sorted(values.where(values.index.isin(known_users)).value_counts(dropna=False))

    for label in ("lifecycle", "rfm_segment", "cluster", "big", "size", "plan"):
        is_attribute = label == "plan"
        result = workspace.experiments.result("mail", by=label)
        group_sizes = sorted(count_users_by_group(result).values())
        known_users = members if is_attribute else users_with_earlier_events
        assert group_sizes == compute_group_sizes(earlier_workspace, label, known_users), label
        assert is_attribute or group_sizes != compute_group_sizes(workspace, label, members), label
        assert any("latest build" in note for note in result.notes) == is_attribute


@pytest.mark.parametrize("is_campaign", [True, False])
def test_breakdown_uses_attribute_values_from_the_start(workspace_copy, is_campaign):
    workspace = workspace_copy
    users = sample_shop.generate_users()
    if is_campaign:
        workspace.experiments.split("trial", holdout=0.5)
    else:
        workspace.experiments.start("trial", "hot")
        service = workspace.live()
        for user in users.user:
            service.recommend(user, shown=service.log)
    workspace.ingest(users[["user"]].assign(plan="gold", gender="other"), "users")
    workspace.forget("u000")

    for name in ("plan", "gender"):
        result = workspace.experiments.result("trial", by=name)
        group_sizes = {group or "unknown": count for group, count in count_users_by_group(result).items()}
        assert group_sizes == Counter(users[name][1:].fillna("unknown"))
        assert not any("biased" in note for note in result.notes)
    for path in workspace.path.glob("campaigns/*"):
        assert "user:u000" not in pd.read_parquet(path).alias.tolist()
    workspace.experiments.stop("trial")
    workspace.experiments.remove("trial")
    assert not list(workspace.path.glob("campaigns/*"))


def test_stopped_campaign_keeps_counting(shop):
    shop.experiments.split("mail", "orders > 0", holdout=0.5, metrics="revenue")
    shop.experiments.stop("mail")
    recipients = shop.experiments.members("mail")["user"].to_pylist()
    shop.live().record([make_purchase(recipients[0], amount=90)])
    rows = shop.experiments.result("mail").metrics[0].rows
    assert [row.value for row in rows] == pytest.approx([0, 90 / len(recipients)])


@pytest.mark.parametrize(("planned_metrics", "primary_metric"), [((), "conversion"), ("orders", "orders")])
def test_verdict_stays_with_the_planned_metric(workspace_copy, planned_metrics, primary_metric):
    experiments = workspace_copy.experiments
    experiments.split("mail", holdout=0.5, at="2024-03-01", metrics=planned_metrics)
    planned_result = experiments.result("mail")
    result = experiments.result("mail", "revenue")
    assert [metric.metric for metric in result.metrics] == ["revenue", primary_metric]
    assert result.primary_metric == primary_metric
    assert f"changes {primary_metric} by" in result.conclusion
    assert (result.conclusion, result.lift) == (planned_result.conclusion, planned_result.lift)
