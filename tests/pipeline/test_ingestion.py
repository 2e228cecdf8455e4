"""Ingestion: deduplication across imports, saved read options, exclusion rules and attribute files."""

import csv
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import limner
from limner import LimnerError
from limner.common.i18n import Interface, Renderer
from limner.data.events.audit import RowTotals
from limner.errors import ConflictError

HEADER = "user,item,date,amount\n"
JANUARY_CSV = HEADER + "a,x,2024-01-01,1\na,x,2024-01-31,2\na,x,2024-01-31,2\n"
FEBRUARY_CSV = HEADER + "a,x,2024-01-31,2\na,x,2024-01-31,2\na,x,2024-02-01,4\n"

ORDER_HEADER = "订单号,买家会员名,商品编号,实付金额,订单状态,下单时间\n"
EARLIER_ORDERS_CSV = ORDER_HEADER + (
    "1,甲,p,100,买家已付款,2024-01-30 10:00:35\n2,乙,p,300,买家已付款,2024-01-31\n3,丙,p,400,等待买家付款,2024-01-31\n"
)
LATER_ORDERS_CSV = ORDER_HEADER + (
    "1,甲,p,80,交易成功,2024/1/30 10:00\n"
    "2,乙,p,0.00,交易关闭,2024/1/31\n"
    "3,丙,p,400,交易成功,2024/1/31\n"
    "4,甲,p,5,交易成功,2024/2/5\n"
)

EXPORT_ROWS = st.lists(st.tuples(st.sampled_from(["a", "b", "guest"]), st.integers(1, 3)), min_size=1)
"""The `(user, order)` pairs of one export. A null user would be filled in from another line of its order."""


def test_repeated_file_counts_once_but_keeps_its_own_equal_rows(workspace, write_file, build_label):
    workspace.ingest(write_file("user,item\na,x\na,x\n"))
    audit = workspace.ingest(shutil.copy("log.csv", "copy.csv"))
    assert audit.used.row_count == 0
    assert audit.already_there.row_count == 2
    assert build_label("events") == {"a": 2}


def test_overlap_counts_once_and_undo_leaves_other_import_complete(workspace, write_file, build_label):
    workspace.ingest(write_file(JANUARY_CSV))
    audit = workspace.ingest(write_file(FEBRUARY_CSV.replace(",", ";")))
    assert audit.used == RowTotals(1, 4)
    assert audit.already_there == RowTotals(2, 4)
    assert build_label("spend") == {"a": 1 + 2 + 2 + 4}

    workspace.undo(1)
    assert build_label("spend") == {"a": 2 + 2 + 4}

    workspace.ingest(write_file(JANUARY_CSV))
    workspace.undo(2)
    assert build_label("spend") == {"a": 1 + 2 + 2}


@settings(max_examples=12)
@given(st.lists(EXPORT_ROWS, min_size=2, max_size=3))
def test_row_multiplicity_is_its_maximum_over_exports(tmp_path_factory, exports):
    workspace = limner.Workspace(tmp_path_factory.mktemp("shop"))
    expected_counts = Counter()
    for generated_rows in exports:
        rows = [("c", 4), *generated_rows]  # An export without any user would take them from the other exports.
        users, orders = zip(*rows, strict=True)
        table = pa.table({"user": pa.array(users, pa.string()), "item": ["x"] * len(rows), "order": list(orders)})
        audit = workspace.ingest(table)
        assert audit.used.row_count + audit.anonymous.row_count == (Counter(rows) - expected_counts).total()
        assert audit.read == audit.used + audit.anonymous + audit.already_there == RowTotals(len(rows))
        expected_counts |= Counter(rows)
    assert workspace.build().event_count == expected_counts.total()


def test_export_with_additional_columns_is_deduplicated(workspace, write_file, build_label):
    workspace.ingest(write_file(JANUARY_CSV))
    extended_csv = FEBRUARY_CSV.replace("\n", ",1,Tea\n").replace("amount,1,Tea", "amount,quantity,category")
    workspace.ingest(write_file(extended_csv))
    assert build_label("spend") == {"a": 1 + 2 + 2 + 4}
    assert build_label("top_categories") == {"a": ["Tea"]}


def test_rows_with_same_event_id_count_once(workspace, write_file, build_label):
    first_audit = workspace.ingest(write_file("event_id,user,item\n1,a,x\n1,a,x\n2,a,x\n3,a,y\n"))
    second_audit = workspace.ingest(write_file("event_id,user,item\n3,a,y\n4,a,y\n"))
    assert first_audit.already_there.row_count == 1
    assert second_audit.used.row_count == 1
    assert build_label("events") == {"a": 4}


def test_later_export_can_cancel_order(workspace, write_file, build_label):
    workspace.ingest(write_file("user,order,amount,status\na,1,5,paid\na,2,7,unpaid\n"))
    audit = workspace.ingest(write_file("user,order,amount,status\na,1,5,cancelled\na,2,7,paid\n"))
    assert audit.used == RowTotals(0, 2)
    assert audit.excluded == RowTotals(1, 5)
    assert build_label("spend") == {"a": 7}


@pytest.mark.parametrize(
    "sources", [["exports/9.csv", "exports/10.csv"], ["exports/10.csv", "exports/9.csv"], ["exports"]]
)
def test_export_that_ends_latest_determines_order_line(workspace, write_file, build_label, sources):
    write_file(EARLIER_ORDERS_CSV, "exports/9.csv")
    write_file(LATER_ORDERS_CSV, "exports/10.csv")
    audits = [workspace.ingest(source) for source in sources]
    assert sum(audit.used.net_amount for audit in audits) == 80 + 400 + 5
    assert limner.read_events("exports").audit.used.net_amount == 80 + 400 + 5
    assert build_label("spend") == {"甲": 80 + 5, "丙": 400}


def test_equal_sales_in_different_stores_are_not_duplicates(workspace, write_file, build_label):
    for store in ("北京", "上海"):
        workspace.ingest(write_file(f"user,item,amount,date,门店\na,x,100,2024-01-30,{store}\n"))
    assert build_label("spend") == {"a": 200}


def test_exclusion_rule_can_name_original_header(workspace, write_file, build_label):
    log_path = write_file("user,item,商品名称,部门,amount\na,1,邮费,x,1\na,2,茶,杂项,2\na,3,茶,x,4\n")
    rules = ["商品名称=邮*", "部门=杂项"]
    audit = workspace.ingest(log_path, exclude_items=rules)
    assert audit.excluded == limner.read_events(log_path, exclude_items=rules).audit.excluded
    assert build_label("spend") == {"a": 4}


def test_build_warns_about_unmatched_attributes_and_ignores_row_numbers(workspace, write_file):
    workspace.ingest(write_file("user,item\n甲,x\n"))
    workspace.ingest(write_file("序号,昵称,性别\n1,甲,女\n"), "users")
    workspace.ingest(write_file("item,title\ny,Tea\n"), "items")
    (note,) = workspace.build().notes
    assert note.startswith("None of the 1 ids in the item files occurs in the log.")
    assert workspace.profile("甲")["attributes"]["性别"] == "女"


def test_stored_notes_render_in_chinese_and_for_each_interface(workspace, write_file):
    workspace.ingest(write_file("user,item\na,x\n"))
    workspace.ingest(write_file("user,item\na,y\n"))
    workspace.ingest(write_file("item,title\nz,Tea\n"), "items")
    workspace.build(model="popular")
    reopened_workspace = limner.Workspace(workspace.path)

    (build_note,) = reopened_workspace.manifest.notes
    assert "--column item=NAME" in Renderer("en", Interface.CLI).render(build_note)
    assert "商品文件" in Renderer("zh").render(build_note)
    assert "重复计数" in Renderer("zh").render(reopened_workspace.imports()[1].audit.notes[-1])


def test_grown_directory_adds_only_new_files(workspace, write_file, build_label):
    write_file("user,item\na,x\n", "logs/1.csv")
    write_file("user,item\na,x\na,y\n", "logs/2.csv")
    workspace.ingest("logs")
    write_file("user,item\na,z\n", "logs/3.csv")
    write_file("user,item\na,z\n", "logs/3 (copy).csv")
    audit = workspace.ingest("logs")
    assert audit.used.row_count == 1
    assert audit.already_there.row_count == 4
    assert build_label("events") == {"a": 4}


def test_same_file_with_other_options_replaces_earlier_import(workspace, write_file, build_label):
    workspace.ingest(write_file("user,item,date,amount,net\na,x,2024-01-01,5,4\n"), columns={"amount": "amount"})
    workspace.ingest("log.csv", columns={"amount": "net"}, timezone="Asia/Shanghai")
    assert build_label("spend") == {"a": 4}
    assert len(workspace.imports()) == 1
    assert workspace.manifest.timezone == "Asia/Shanghai"
    with pytest.raises(ConflictError, match="one time zone"):
        workspace.ingest(write_file(JANUARY_CSV), timezone="UTC")


def test_options_digest_matches_released_version(workspace, write_file):
    """If the digest changed, ingesting a file again would replace its import from an earlier version."""
    options = {"columns": {"user": "who"}, "actions": {1: "buy"}, "time_format": "day-first", "exclude_items": "y"}
    workspace.ingest(write_file("who,item,type,date\na,x,1,01/02/2024\n"), timezone="UTC", **options)
    assert workspace.imports()[0].options_digest == "caeafb26fb4352f7510e990c8420fc863112cc2e50e531cfa3c5efab97d02186"


def test_saved_options_apply_only_to_same_header(workspace, write_file, build_label):
    options = {"columns": {"user": "who"}, "actions": {1: "buy"}, "time_format": "day-first"}
    workspace.ingest(write_file("who,item,type,date\na,x,1,01/02/2024\n"), **options)
    config_path = Path("shop/limner.toml")
    config_path.write_text("# My comment\n" + config_path.read_text())

    workspace.ingest(write_file("who,item,type,date\na,x,1,02/02/2024\n"), feedback="any")
    assert build_label("orders") == {"a": 2}
    assert config_path.read_text().startswith("# My comment")
    with pytest.raises(LimnerError, match=r"time.format"):
        workspace.ingest(write_file("user,item,date\na,x,01/02/2024\n"))


def test_audit_balances_and_rejected_rows_are_written_to_file(workspace, write_file):
    rows = "a,x,2024-01-01,1.10\n" * 40 + ",x,2024-01-01,2\nb,POST,2024-01-01,3\n=c,x,soon,4\n"
    audit = workspace.ingest(write_file(HEADER + rows), exclude_items="POST")
    assert audit.read == RowTotals(40 + 3, 44 + 2 + 3 + 4)
    assert audit.used == RowTotals(40, 44)  # 40 rows of 1.10.
    assert audit.anonymous == RowTotals(1, 2)
    assert audit.excluded == RowTotals(1, 3)
    assert audit.already_there == RowTotals()
    assert audit.rejected == RowTotals(1, 4)

    (rejects_path,) = Path("shop").rglob("rejects.csv")
    assert list(csv.DictReader(rejects_path.read_text().splitlines())) == [
        {
            "file": "log.csv",
            "line": "44",
            "reason": 'column "date" contains "soon", which is not a time',
            "row": "'=c,x,soon,4",
        }
    ]
    assert workspace.build().user_count == 1
    assert workspace.items()["events"].to_pylist() == [40 + 1]  # Includes the anonymous row.


def test_more_than_five_percent_invalid_rows_imports_nothing(workspace, write_file):
    workspace.ingest(write_file(JANUARY_CSV))
    with pytest.raises(LimnerError, match="line 5"):
        workspace.ingest(write_file(FEBRUARY_CSV + "a,x,soon,1\n"))
    assert len(workspace.imports()) == 1
    assert len(list(Path("shop/imports").iterdir())) == 1


@pytest.mark.parametrize("rule", ["POST,fuel9", r"^(?!\d{5})", "re:[A-Z]{4}|fuel", "POST,f*", "Product Type=fees,gas*"])
def test_items_are_excluded_by_id_pattern_or_attribute(workspace, write_file, build_label, rule):
    workspace.ingest(write_file("user,item,amount\na,12345,1\na,POST,2\na,fuel9,4\n"), exclude_items=rule)
    workspace.ingest(write_file("item,product_type\n12345,Toys\nPOST,Fees\nfuel9,GASOLINE-REG\n"), "items")
    assert build_label("spend") == {"a": 1}


def test_attribute_files_join_without_duplicating_events(workspace, write_file, build_label):
    workspace.ingest(write_file("user,item,tagID,amount\na,1,7,5\na,2,8,5\na,2,8,5\n"))
    workspace.ingest(write_file("movieId,title,genres\n1,One,Drama|Crime\n1,One,War\n2,Two,War\n"), "items")
    workspace.ingest(write_file("id\tvalue\n7\tjazz\n8\tfolk\n"), "tags")
    workspace.ingest(write_file("用户ID,性别,city\na,女,Leeds\na,女,York\nnew,男,Hull\n"), "users")
    workspace.ingest(write_file("user,City\nnew,Bath\n"), "users")
    assert build_label("spend") == {"a": 15, "new": 0}

    profile = workspace.profile("a")
    assert profile["labels"]["top_categories"] == ["War", "Crime", "Drama"]
    assert profile["labels"]["top_tags"] == ["folk", "jazz"]
    assert profile["attributes"] == {"性别": "女", "city": "Leeds|York"}
    assert workspace.profile("new")["attributes"] == {"性别": "男", "city": "Bath"}
    assert workspace.titles()("2") == "Two"


def test_workspace_is_not_created_over_reserved_directory_name(write_file):
    write_file("mine", "imports/notes.txt")
    with pytest.raises(ConflictError, match='already contains "imports"'):
        limner.Workspace(".").ingest(write_file(JANUARY_CSV))
    assert Path("imports/notes.txt").exists()


def test_workspace_path_may_contain_sql_and_glob_characters(write_file):
    workspace = limner.Workspace("user=x/it's [1] 商店*")
    workspace.run(write_file(JANUARY_CSV))
    assert workspace.profile("a")["labels"]["spend"] == 5
