"""An order table and its line table are read as one log."""

import zipfile
from pathlib import Path

import openpyxl
import pytest

from limner import Workspace, read_events
from limner.data.events.read_options import ReadOptions
from limner.io.sources.factory import open_source
from tests.support.reader_messages import capture_read_error

ORDER_HEADER = "id,customer_id,order_date,status,total\n"
ORDERS = ORDER_HEADER + "1,ann,2024-03-01,completed,30\n2,bob,2024-03-02,completed,5\n3,ann,2024-03-03,completed,7\n"
LINE_HEADER = "id,order_id,product_id,quantity,price\n"
LINES = LINE_HEADER + "3,1,mug,1,10\n2,2,pen,1,5\n1,1,lamp,1,20\n"
EXPECTED = [("1", "ann", "lamp", 20), ("1", "ann", "mug", 10), ("2", "bob", "pen", 5), ("3", "ann", None, 7)]


def read_purchases(log):
    rows = read_events(log).table.to_pylist()
    purchases = [(row["order"], row["user"], row["item"], row["amount"]) for row in rows if row["action"] == "purchase"]
    return sorted(purchases, key=str)


def write_workbook(**text_by_sheet):
    workbook = openpyxl.Workbook()
    for name, text in text_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for line in text.splitlines():
            sheet.append(line.split(","))
    workbook.save("shop.xlsx")
    return "shop.xlsx"


@pytest.fixture
def directory(write_file):
    write_file(ORDERS, "shop/orders.csv")
    write_file(LINES, "shop/items.csv")
    return "shop"


def test_directory_pattern_zip_and_workbook_are_joined(directory):
    with zipfile.ZipFile("shop.zip", "w") as archive:
        for path in Path(directory).iterdir():
            archive.write(path)
    for log in (directory, "shop/*.csv", "shop.zip", write_workbook(items=LINES, orders=ORDERS)):
        assert read_purchases(log) == EXPECTED
    assert any("Orders without lines: 1." in note for note in read_events(directory).audit.notes)


def test_overlapping_exports_do_not_multiply_lines_and_later_status_wins(directory, write_file):
    write_file(ORDER_HEADER + "2,bob,2024-03-02,cancelled,5\n4,cy,2024-03-09,completed,8\n", "shop/a-orders.csv")
    write_file(LINES + "4,4,tea,1,4\n5,4,tea,1,4\n", "shop/items-2.csv")
    expected = [row for row in EXPECTED if row[0] != "2"] + [("4", "cy", "tea", 4)] * 2
    assert read_purchases(directory) == expected


def test_line_without_order_is_kept_and_equal_columns_are_merged(write_file):
    write_file("order_id,user,note,store\n1,ann,gift,east\n", "shop/orders.csv")
    write_file("order_id,sku,note,store\n1,mug,blue,east\n9,pen,red,west\n", "shop/lines.csv")
    source = open_source("shop", ReadOptions())
    assert source.order_level_columns == {"order_id", "user", "note", "store"}
    assert source.first_table.to_pylist() == [
        {"order_id": "1", "user": "ann", "note": "gift", "store": "east", "sku": "mug", "line note": "blue"},
        {"order_id": "9", "user": None, "note": None, "store": "west", "sku": "pen", "line note": "red"},
    ]


def test_taobao_order_and_item_reports_are_joined(write_file):
    write_file(
        "订单编号,买家会员名,买家实际支付金额,订单状态,订单创建时间,宝贝标题,宝贝种类,宝贝总数量\n"
        '="101",小明,45,交易成功,2024-03-01 10:00:00,茶杯，茶壶,2,3\n'
        '="102",小红,10,交易关闭,2024-03-02 10:00:00,茶杯,1,1\n',
        "shop/ExportOrderList.csv",
        encoding="gbk",
    )
    write_file(
        "子订单编号,主订单编号,标题,价格,购买数量,商家编码,订单状态\n"
        "201,101,茶杯,10,2,CUP,交易成功\n202,101,茶壶,30,1,POT,交易成功\n102,102,茶杯,10,1,CUP,交易关闭\n",
        "shop/ExportOrderDetailList.csv",
    )
    assert read_purchases("shop") == [("101", "小明", "CUP", 18), ("101", "小明", "POT", 27)]


def test_returns_sheet_is_not_joined_as_lines():
    log = write_workbook(orders=ORDERS, returns="order_id,sku\n1,mug\n2,pen\n")
    assert open_source(log, ReadOptions()).columns == ORDER_HEADER.strip().split(",")


def test_table_with_different_rows_for_one_order_is_not_joined(directory, write_file):
    write_file(ORDERS + "1,ann,2024-03-01,completed,9\n", "shop/orders.csv")
    assert "have different columns" in capture_read_error(directory)


def test_line_table_with_all_order_columns_is_joined_not_concatenated(write_file):
    header = "order_id,user,date,amount"
    write_file(f"{header}\n1,ann,2024-03-01,30\n2,bob,2024-03-02,5\n", "shop/orders.csv")
    write_file(
        f"{header},sku\n1,ann,2024-03-01,20,lamp\n1,ann,2024-03-01,10,mug\n2,bob,2024-03-02,5,pen\n", "shop/l.csv"
    )
    assert read_purchases("shop") == EXPECTED[:3]


def test_order_total_and_refund_count_once_under_the_profile_of_the_line_table(write_file):
    write_file(
        "订单编号,买家会员名,买家实付金额,订单状态,订单创建时间,订单付款时间,退款金额\n"
        "101,小明,45,交易成功,2024-03-01 10:00:00,2024-03-01 10:01:00,7\n",
        "shop/orders.csv",
    )
    write_file(
        "子订单编号,主订单编号,商品标题,商品价格,购买数量,商家编码,买家实付金额,退款金额\n"
        "201,101,茶杯,10,2,CUP,18,0\n202,101,茶壶,30,1,POT,27,7\n",
        "shop/items.csv",
    )
    assert read_purchases("shop") == [("101", "小明", "CUP", 18), ("101", "小明", "POT", 20)]


def test_separately_imported_reports_count_each_order_once(write_file, tmp_path):
    orders = write_file(
        "订单编号,买家会员名,买家实际支付金额,订单创建时间,宝贝标题,宝贝种类\n"
        "381234567001,ann,90,2024-03-01 10:00:00,茶杯，茶壶,2\n",
        "orders.csv",
    )
    items = write_file(
        "订单编号,标题,价格,购买数量,外部系统编号,商品属性,商家编码\n"
        "381234567001,茶杯,20,1,A,白色,A\n381234567001,茶壶,80,1,B,白色,B\n",
        "items.csv",
    )
    workspace = Workspace(tmp_path / "workspace")
    audits = [workspace.ingest(report) for report in (orders, items)]
    assert sum(audit.used.net_amount for audit in audits) == 90
