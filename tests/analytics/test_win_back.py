"""The win-back list, built from a synthetic GBK export with Chinese headers."""

import re
import shutil

import numpy as np
import openpyxl
import pandas as pd
import pytest

import limner

PRODUCTS = ["绿茶", "Coffee", "Manual coffee grinder", "Postage stamp album", "免运费礼盒", "Baby carriage"]
FEES = ["运费", "补差价专用链接", "DOTCOM POSTAGE", "Bank Charges"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Each order has one product and every fee. User 0 made one purchase and returned it."""
    generator = np.random.default_rng(0)
    daily_rates = np.append(0, generator.lognormal(np.log(0.03), 1.1, 500).clip(max=0.6))
    user_indices, days = np.nonzero(generator.random((len(daily_rates), 240)) < daily_rates[:, None])
    orders = pd.DataFrame({"会员号": user_indices, "下单时间": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    product_lines = orders.assign(商品名称=generator.choice(PRODUCTS, len(orders)), 实付金额=40.5)
    fee_lines = [orders.assign(商品名称=fee, 实付金额=2) for fee in FEES]
    returned_lines = orders[:2].assign(会员号=0, 商品名称="绿茶", 实付金额=[900, -900])
    log = pd.concat([product_lines, *fee_lines, returned_lines])
    log["手机号"] = 13900000001 + log["会员号"]

    directory = tmp_path_factory.mktemp("win-back")
    log.to_csv(directory / "订单.csv", index=False, encoding="gbk")
    workspace = limner.Workspace(directory / "shop")
    workspace.ingest(directory / "订单.csv", timezone="Asia/Shanghai")
    workspace.build(model="popular", params={"repeats": True}, horizon=30)
    return workspace


def test_win_back_excludes_recent_buyers_and_users_who_returned_everything(workspace):
    assert len(workspace.audience("churn_risk >= 50% and days_since_purchase < 10"))
    assert workspace.audience("churn_risk >= 50% and days_since_purchase >= 10").contains_user("0")
    users = workspace.win_back().to_pandas()
    assert users.days_since_purchase.min() == 10
    assert "0" not in set(users.user)


def test_offers_exclude_fees_but_not_products_with_similar_names(workspace):
    assert set(workspace.model().recommend(["1"], 4)["item"].to_pylist()) == set(FEES)
    assert set(workspace.win_back(n=1, offers=9)["offer"][0].as_py()) == set(PRODUCTS)
    assert set(workspace.recommend(["1"], 9, block=["Coffee"])["item"].to_pylist()) == set(PRODUCTS) - {"Coffee"}
    live_items = workspace.live().recommend("new-user", 20)["items"]
    assert {recommendation["item"] for recommendation in live_items} == set(PRODUCTS)
    assert any("运费" in note for note in workspace.manifest.notes)


def test_offers_exclude_item_that_became_unavailable_since_build(workspace):
    copy = limner.Workspace(shutil.copytree(workspace.path, "shop"))
    first_offer, *other_offers = copy.win_back(n=1, offers=3)["offer"][0].as_py()
    copy.live().update_items([{"item": first_offer, "available": False}])
    assert copy.win_back(n=1, offers=2)["offer"][0].as_py() == other_offers


def test_fee_marked_available_is_recommended(write_file):
    workspace = limner.Workspace("shop")
    workspace.ingest(write_file("user,item,amount\na,Entry fee,5\na,Postage,1\nb,tea,2\n"))
    workspace.ingest(write_file("item,available\nEntry fee,Yes\n", "items.csv"), "items")
    workspace.build(model="popular")
    assert workspace.recommend(["b"])["item"].to_pylist() == ["Entry fee"]


def test_campaign_list_equals_the_win_back_list_without_the_control_group(workspace, run_cli):
    options = ["--campaign", "autumn", "--holdout", "50%", "--json"]
    campaign_rows = run_cli("retention", "win-back", "-w", workspace.path, *options).json
    arms = workspace.experiments.members("autumn", control=True).to_pandas().set_index("user").arm
    all_rows = workspace.win_back().to_pylist()
    assert set(arms.index) == {row["user"] for row in all_rows}
    assert set(arms) == {"control", "treated"}
    assert campaign_rows == [row for row in all_rows if arms[row["user"]] == "treated"]


def test_chinese_log_exports_chinese_sheet_that_can_start_a_campaign(workspace, run_cli):
    export_result = run_cli("retention", "win-back", "-w", workspace.path, "-n", 40, "-o", "list.xlsx")
    assert "--reveal" in export_result.stderr
    header, first_row, *_ = openpyxl.load_workbook("list.xlsx").active.iter_rows()
    assert [cell.value for cell in header[:4]] == ["用户", "流失风险", "风险价值", "原因"]
    assert [cell.number_format for cell in first_row[1:3]] == ["0%", "#,##0.00"]
    assert not re.search("[a-z]", first_row[3].value)

    split_result = run_cli("experiment", "split", "mail", "-w", workspace.path, "--among", "list.xlsx")
    assert split_result.exit_code == 0, split_result.stderr
    members = workspace.experiments.members("mail", control=True)
    assert set(members["user"].to_pylist()) == set(workspace.win_back(n=40)["user"].to_pylist())


@pytest.mark.parametrize(
    ("output_path", "options", "read_table"),
    [("list.csv", [], pd.read_csv), ("list.xlsx", ["--language=en"], pd.read_excel)],
)
def test_csv_and_english_sheet_use_label_names_as_headers(workspace, run_cli, output_path, options, read_table):
    run_cli("retention", "win-back", "-w", workspace.path, "-o", output_path, *options)
    assert list(read_table(output_path).columns) == workspace.win_back().column_names


def test_commands_suggest_user_column_for_log_without_user_ids(write_file, run_cli):
    log = write_file("订单ID,商品ID,成交时间\n1,2,2024-01-31\n1,3,2024-01-31\n", encoding="gbk")
    assert "--column user=NAME" in run_cli("run", log).stdout
    for command in ("retention win-back", "retention", "predict", "audience everyone", "labels -o all.csv"):
        assert "--column user=NAME" in run_cli(*command.split()).stderr
