"""The import preview in Chromium: its questions, its saved options, and its agreement with the import."""

import csv
import io
from pathlib import Path

import pytest
from playwright.sync_api import expect

import limner
from limner.data.events.audit import RowTotals
from limner.server.console.app import create_console_app
from limner.server.console.authentication import create_sign_in_link
from limner.storage.config import read_config
from tests.support.servers import serve_app

TIMEOUT_MS = 30_000


@pytest.fixture
def workspace():
    workspace = limner.Workspace(Path("shop").absolute())
    workspace.create("UTC")
    return workspace


@pytest.fixture(scope="module")
def browser_context(browser):
    with browser.new_context(locale="en-GB") as context:
        context.set_default_timeout(TIMEOUT_MS)
        yield context


@pytest.fixture
def page(browser_context, workspace):
    """A page that is signed in to the console of the empty `workspace`. A script error fails the test."""
    script_errors = []
    browser_context.clear_cookies()
    with serve_app(create_console_app(workspace, lambda _key: False)) as base_url, browser_context.new_page() as page:
        page.on("pageerror", script_errors.append)
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(create_sign_in_link(workspace.path, base_url))
        yield page
    assert script_errors == []


def upload_files(page, *contents, suffix=".csv", language="en"):
    page.goto(f"{page.url.partition('/console')[0]}/console/import?lang={language}")
    files = [
        {"name": f"file{index}{suffix}", "mimeType": "text/csv", "buffer": content.encode()}
        for index, content in enumerate(contents)
    ]
    page.set_input_files("[name=file]", files)
    wait_for_preview(page)


def wait_for_preview(page):
    """Wait until the preview reflects all input, and return the text of its question or audit."""
    return page.locator("#preview:not([aria-busy]) .status-card").inner_text()


def press_answer(page, text):
    page.locator(".answers button", has_text=text).click()
    return wait_for_preview(page)


def import_upload(page, workspace):
    page.locator("form[action$='/import/start'] button").click()
    page.locator("form[action$='/import/build']").wait_for()
    return workspace.imports()[-1]


def test_changed_options_apply_without_another_step(page, workspace):
    upload_files(page, "user,item,time,amount\na,x,01/02/2024 10:00,5\na,POST,01/02/2024 10:00,2\n")
    assert "Ready to import" in press_answer(page, "Day first")
    page.select_option("#time_format", "month-first")
    page.fill("#timezone", "Asia/Shanghai")
    page.fill("[name=exclude_items]", "POST")
    record = import_upload(page, workspace)
    assert (record.audit.used, record.audit.excluded) == (RowTotals(1, 5), RowTotals(1, 2))
    assert record.export_end_times_us == {0: 1_704_160_800 * 10**6}  # 2024-01-02 02:00 UTC


def test_saved_options_are_shown_cleared_and_undone(page, workspace, write_file):
    header = "who,item,type,date,amount\n"
    options = {"year": 2014, "actions": {"1": "purchase"}, "columns": {"user": "who"}, "exclude_items": "POST"}
    workspace.ingest(write_file(f"{header}a,x,1,4月1日,5\n"), **options)
    expected_config = read_config(workspace.path)
    upload_files(page, f"{header}a,x,1,4月2日,5\na,POST,1,4月2日,2\n")
    field_names = ("year", "code.1", "exclude_items", "column.user")
    assert [page.input_value(f"[name='{name}']") for name in field_names] == ["2014", "purchase", "POST", "who"]

    page.fill("#year", "")
    assert "Not ready" in wait_for_preview(page)
    page.fill("#year", "2015")
    page.fill("[name=exclude_items]", "")
    assert import_upload(page, workspace).audit.used == RowTotals(2, 7)
    assert read_config(workspace.path).exclude_items == []

    page.get_by_role("button", name="Undo this import").first.click()
    expect(page.locator("details.card")).to_have_count(1, timeout=TIMEOUT_MS)
    assert read_config(workspace.path) == expected_config


def test_code_chosen_by_keyboard_keeps_the_page_and_the_focus(page):
    upload_files(page, "user,item,type\na,x,1\nb,x,2\n")
    assert [page.input_value(f"[name='code.{code}']") for code in "12"] == ["", ""]
    first_menu = page.query_selector("[name='code.1']")
    first_menu.focus()
    page.keyboard.press("ArrowDown")
    assert "no action: 2." in wait_for_preview(page)
    assert first_menu.evaluate("menu => menu === document.activeElement")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    assert "Ready to import" in wait_for_preview(page)
    assert page.evaluate("document.activeElement.name") == "code.2"


def test_questions_are_answered_in_chinese(page, workspace):
    rows = "甲,茶,10,7,USD,已完成\n乙,壶,20,11,EUR,已完成\n丙,杯,40,13,USD,神秘\n"
    upload_files(page, f"用户ID,商品ID,金额,应付金额,币种,订单状态\n{rows}", language="zh")
    press_answer(page, "如果它是该行的实付金额，请指定 “应付金额”列作为金额")
    assert page.input_value("[name='code.神秘']") == ""
    page.select_option("[name='code.神秘']", "cancelled")
    page.fill("[name='rate.EUR']", "2")
    assert "可以导入" in wait_for_preview(page)
    audit = import_upload(page, workspace).audit
    assert (audit.used, audit.currency) == (RowTotals(2, 7 + 2 * 11), "USD")


def test_only_changed_roles_become_explicit(page, workspace):
    header = "user,item,tag,amount,order_status,payment_status,note\n"
    upload_files(page, f"{header}a,x,t,1,completed,paid,p\nb,x,t,2,cancelled,paid,q\nc,x,t,4,completed,unpaid,r\n")
    page.select_option("[name='role.tag']", "")
    wait_for_preview(page)
    page.select_option("[name='role.note']", "brand")
    wait_for_preview(page)
    page.select_option("[name='role.note']", "category")
    assert import_upload(page, workspace).audit.used == RowTotals(1, 1)
    assert read_config(workspace.path).layouts[0].read.columns == {"tag": "", "category": "note"}


def test_question_after_the_previewed_rows_returns_to_the_preview(page, workspace, monkeypatch):
    monkeypatch.setattr("limner.server.console.pages.imports.MAX_PREVIEW_ROWS", 1)
    header = "user,item,type,time\n"
    upload_files(page, f"{header}a,x,view,2024-01-01\n", f"{header}b,x,zap,2024-01-02\n")
    assert "cover only the first" in wait_for_preview(page)
    page.get_by_role("button", name="Import", exact=True).click()
    page.select_option("[name='code.zap']", "click")
    assert import_upload(page, workspace).actions == ["click", "view"]


def test_overlap_with_an_earlier_import_is_asked_in_the_preview(page, workspace, write_file):
    workspace.ingest(write_file("user,item,amount\na,x,1\nb,y,2\n"))
    upload_files(page, "user,item,amount\na,x,1\nc,z,4\n")
    press_answer(page, "If the files overlap")
    assert import_upload(page, workspace).audit.already_there == RowTotals(1, 1)


def test_order_report_and_item_report_are_joined_and_shipping_is_separate(page, workspace):
    orders = "order_id,user,time,total,shipping\n1,a,2024-01-01,33,3\n2,b,2024-01-02,45,5\n"
    upload_files(page, orders, "order_id,item,price,quantity\n1,x,10,1\n1,y,20,1\n2,x,10,4\n")
    assert "not spend and not part of these amounts: 8" in wait_for_preview(page)
    assert import_upload(page, workspace).audit.used == RowTotals(3, 70)


def test_wrong_file_type_has_no_menus_and_log_without_users_is_not_ready(page):
    upload_files(page, "%PDF-1.4\n1 0 obj\n", suffix=".pdf")
    assert "Upload a CSV" in wait_for_preview(page)
    assert page.locator("main select, main input:visible").count() == 0

    upload_files(page, "order,item,amount\n1,x,3\n")
    assert "give no profiles" in wait_for_preview(page)
    assert "Ready to import" not in wait_for_preview(page)


def test_rejected_rows_are_downloaded_as_masked_text(page, workspace, write_file):
    workspace.ingest(write_file("item,email,time\n" + "x,a@example.com,2024-01-01\n" * 40 + "=1,bo@example.com,soon\n"))
    page.reload()
    page.select_option("[name=format]", "csv")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download rejected rows").click()
    (row,) = csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig")))
    assert (row["line"], row["row"]) == ("42", "'=1,b***@example.com,soon")
