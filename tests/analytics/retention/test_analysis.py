"""Retention analysis of a built workspace, through Python, the command line and the report."""

import json
import re
from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
from pyarrow import csv

import limner
from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.retention import formatting
from limner.analytics.retention.funnel import DEFAULT_STEPS
from limner.analytics.retention.overview import OVERVIEW_ANALYSES
from limner.analytics.retention.table_text import get_table_note
from limner.analytics.user_groups import MAX_CATEGORIES
from limner.common.i18n import Renderer
from tests.analytics.report.test_renderer import MARKUP, ParsedReport

HORIZON_DAYS = 60
METHOD_NAMES = ("cohorts", "funnel", "survival", "stages", "losses")


def build_workspace(log, path="shop", **build_options):
    workspace = limner.Workspace(path)
    workspace.ingest(log, timezone="Europe/London")
    workspace.build(model="popular", **build_options)
    return workspace


def get_lifecycle_stages(workspace):
    return {row["user"]: row["lifecycle"] for row in workspace.labels().to_pylist()}


@pytest.fixture(scope="module")
def log():
    table = limner.datasets.synthetic_shop(20_000)
    payment = pc.replace_substring(table["payment_method"], "alipay", MARKUP)
    return table.drop_columns(["device_id", "payment_method"]).append_column("payment", payment)


@pytest.fixture(scope="module")
def workspace(log, tmp_path_factory):
    return build_workspace(log, tmp_path_factory.mktemp("retention") / "shop", horizon=HORIZON_DAYS)


def test_stage_transitions_match_a_build_as_of_the_earlier_day(workspace, log):
    earlier_workspace = build_workspace(log, as_of=workspace.manifest.as_of - timedelta(40), horizon=HORIZON_DAYS)
    earlier_stages = get_lifecycle_stages(earlier_workspace)
    expected = Counter(
        (earlier_stages.get(user, "not yet seen"), stage) for user, stage in get_lifecycle_stages(workspace).items()
    )
    rows = workspace.retention().stages(40).to_pylist()
    assert {(row["before"], row["now"]): row["people"] for row in rows} == expected


def test_user_without_orders_is_not_a_prospect_when_measured_by_activity(workspace):
    assert "prospect" in workspace.retention().stages()["now"].to_pylist()
    assert "prospect" not in workspace.retention("events > 0", activity=True).stages()["now"].to_pylist()


@pytest.mark.parametrize("method_name", METHOD_NAMES)
def test_breakdown_group_equals_the_matching_audience(workspace, method_name):
    breakdown = getattr(workspace.retention(by="lifecycle"), method_name)()
    expected = getattr(workspace.retention(workspace.audience("lifecycle = dormant")), method_name)()
    assert breakdown.column_names[0] == "group"
    assert len(expected) > 0
    assert breakdown.filter(pc.field("group") == "dormant").drop_columns("group").to_pylist() == expected.to_pylist()


@pytest.mark.parametrize("by", [None, "spend"])
def test_empty_audience_gives_no_rates(workspace, run_cli, by):
    tables = workspace.retention("orders < 0", by).overview().tables
    assert {name for name, table in tables.items() if len(table)} == {"funnel"}
    assert tables["funnel"]["share"].null_count == len(DEFAULT_STEPS)
    options = ["--audience", "orders < 0", "-w", workspace.path]
    if by:
        options += ["--by", by]
    assert run_cli("retention", *options).exit_code == 0
    for method_name in METHOD_NAMES:
        assert run_cli("retention", method_name, *options).exit_code == 0


def test_every_available_label_gives_a_breakdown_that_covers_all_users(workspace):
    for entry in workspace.entries():
        if not entry.missing_inputs:
            named_masks = workspace.retention(by=entry.name)._groups.named_masks
            assert len(named_masks) <= MAX_CATEGORIES + 2  # The other values, and the unknown value.
            assert np.any([members for _, members in named_masks], axis=0).all()


def test_user_with_pending_erasure_is_excluded(workspace, monkeypatch):
    user = workspace.audience("orders > 3").members()["user"][0].as_py()
    expected = workspace.retention(f"user != '{user}'").overview()
    monkeypatch.setattr(ProfileReader, "compute_erased_mask", lambda _, user_ids: pc.equal(user_ids, user))
    assert limner.Workspace(workspace.path).retention().overview() == expected


def test_audience_of_another_build_is_rejected(workspace, write_file):
    other_workspace = build_workspace(write_file("user,item\na,x\n"))
    with pytest.raises(limner.LimnerError, match="another build"):
        workspace.retention(other_workspace.audience())


@pytest.mark.parametrize("method_name", METHOD_NAMES)
def test_command_prints_and_exports_the_table(workspace, run_cli, method_name):
    table = getattr(workspace.retention(by="orders"), method_name)()
    command = ("retention", method_name, "--by", "orders", "-w", workspace.path)
    assert run_cli(*command, "--json").json == json.loads(json.dumps(table.to_pylist(), default=str))
    assert run_cli(*command, "-o", "out.csv").exit_code == 0
    assert csv.read_csv("out.csv").shape == table.shape
    assert f"orders: {table['group'][-1]}" in run_cli(*command).stdout


def test_overview_command_includes_every_analysis(workspace, run_cli):
    document = run_cli("retention", "-w", workspace.path, "--json").json
    assert (len(document["notes"]), document["lacking"], document["horizon"]) == (
        len(OVERVIEW_ANALYSES),
        {},
        HORIZON_DAYS,
    )
    assert "acquired before the log starts" in document["notes"]["cohorts"]
    assert "the most users are lost after order 1" in run_cli("retention", "-w", workspace.path).stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--by lifecicle", 'Did you mean "lifecycle"'),
        ("--by mean_rating", "needs ratings"),
        ("funnel --steps view,kart", 'Did you mean "cart"'),
        ("funnel --steps view", "2 to 12 steps"),
        ("funnel --window=-1", "0 to 36,500"),
        ("funnel --window 900", "shorter --window"),
        ("stages --days 0", "at least 1 day"),
        ("stages --days 99999999999", "too short"),
        ("losses --signs --days 900", "too short"),
    ],
)
def test_invalid_argument_is_reported_with_a_hint(workspace, run_cli, arguments, expected_message):
    result = run_cli("retention", *arguments.split(), "-w", workspace.path)
    assert result.exit_code == 2
    assert expected_message in result.stderr


def test_report_plots_retention_and_escapes_user_text(workspace):
    page = ParsedReport(workspace.report(Path("report.html")))
    charts = {tag["aria-label"]: tag["data-chart"] for _, tag in page.elements if "data-chart" in tag}
    assert {"Cohort retention", "Funnel", "Lifecycle stage transitions", "Churn after each order"} <= charts.keys()
    expected_curve = workspace.retention().survival()["share"].to_pylist()
    assert json.loads(charts["Survival curve"])["data"][-1]["y"] == expected_curve
    assert f"payment: {MARKUP}" in page.text
    assert "img" not in dict(page.elements)


@pytest.mark.parametrize(
    ("log_text", "expected_message"),
    [
        ("user,item\na,x\n", "needs timestamps"),
        ("order,item,date\n1,x,2024-01-01\n", "--column user=NAME"),
        ("user,amount,date\na,1,2024-01-01\na,1,2024-01-03\n", "too short"),
        ("user,item,action,date\na,x,view,2024-01-01\n,x,buy,2024-01-03\n", "--activity"),
    ],
)
def test_insufficient_log_has_no_report_section_and_the_command_gives_the_cause(
    write_file, run_cli, log_text, expected_message
):
    assert "Retention" not in ParsedReport(build_workspace(write_file(log_text)).report()).text
    result = run_cli("retention", "-w", "shop")
    assert result.exit_code == 2
    assert expected_message in result.stderr


@pytest.mark.parametrize("activity", [False, True])
def test_overview_text_renders_in_chinese(shared_workspace, activity):
    overview = shared_workspace.retention(activity=activity).overview()
    tables = overview.tables
    texts = [*formatting.format_key_findings(tables, overview.unit, overview.horizon), *overview.skip_reasons.values()]
    texts += map(get_table_note, tables.values())
    texts += formatting.split_by_group(shared_workspace.retention(by="spend", activity=activity).stages())
    for header, rows in (
        formatting.format_cohort_table(tables["cohorts"], max_cohorts=12),
        formatting.format_funnel_table(tables["funnel"]),
        formatting.format_survival_table(tables["lifetime"]),
        formatting.format_stage_table(tables["stages"]),
        formatting.format_churn_point_table(tables["losses"]),
        formatting.format_early_indicator_table(tables["signs"]),
    ):
        for cells in (header, *rows):
            texts += cells
    chinese_text = "\n".join(Renderer("zh").render(text) for text in texts if text)
    assert set(re.findall("[A-Za-z]+", chinese_text)) <= {"Wilson", "Bonferroni", "Coffee", "Garden"}


def test_findings_give_one_defined_loss_rate_and_no_zero_lifetime_when_users_return_late(write_file):
    """All 10 users order on days 0 and 40, so all return, but only after a gap longer than the horizon."""
    rows = [f"u{index},5,{day}" for index in range(10) for day in ("2024-01-01", "2024-02-10")]
    workspace = build_workspace(write_file("\n".join(["user,amount,date", *rows])), horizon=14)
    overview = workspace.retention().overview()
    findings = list(formatting.format_key_findings(overview.tables, overview.unit, overview.horizon))
    assert findings[0] == "The median time to a second order is 40 days."
    [loss_finding] = [finding for finding in findings if "10 of" in finding]
    assert "had no further order within 14 days" in loss_finding


def test_default_funnel_omits_rarely_logged_carts_and_steps_may_be_chinese(write_file, run_cli):
    rows = [f"u{index},click,2024-01-01" for index in range(10)]
    rows += [f"u{index},purchase,2024-01-03" for index in range(8)]
    rows += ["u0,cart,2024-01-02", "u9,cart,2024-01-02", "u0,click,2024-01-08", "u1,click,2024-01-12"]
    workspace = build_workspace(write_file("\n".join(["user,action,date", *rows])))
    retention = workspace.retention()
    funnel = retention.funnel()
    assert funnel.select(["step", "share"]).to_pydict() == {"step": ["click", "purchase"], "share": [1, 0.8]}
    assert 'The step "cart" is omitted' in get_table_note(funnel)
    assert retention.funnel("点击,购买").equals(funnel)
    assert retention.funnel("点击，加入购物车、purchase")["people"].to_pylist() == [10, 2, 1]
    assert "80.0%" in run_cli("retention", "funnel", "--steps", "点击，购买", "-w", workspace.path).stdout
