"""An analyst's workflow in Chromium, against `limner serve` on a new workspace. The tests run in sequence."""

import os
import re
import signal
import subprocess
import sys

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest

from benchmarks.server_process import API_KEY, ServerProcess
from limner.common.i18n import Verbatim
from limner.server.console.app import create_console_app
from limner.server.console.authentication import create_sign_in_link
from limner.storage.build_failures import BuildFailureFile
from tests.labels.test_predicted import simulate_log
from tests.support.console_client import ConsoleClient
from tests.support.label_checks import build_workspace
from tests.support.servers import serve_app, stop_server, wait_until

MARKUP = "<a href='/injected'>m</a><marquee>%{x}\"&lt;{{7*7}}"
ACTIONS_BY_CODE = {"1": "view", "4": "purchase"}
ATTRIBUTE_NAME = f"等级{MARKUP}"
ATTRIBUTE_VALUES = [f"金{MARKUP}", f"银{MARKUP}"]
LISTS_KEY = "lists-key"
USER_COUNT = 80
EVENT_COUNT = 2000
DEFAULT_TIMEOUT_MS = 15_000
BUILD_TIMEOUT_MS = 40_000


def generate_chinese_log():
    """Return events with Chinese headers and action codes, in which every id, title and tag contains `MARKUP`."""
    generator = np.random.default_rng(0)
    user_indices = generator.integers(USER_COUNT, size=EVENT_COUNT)
    item_indices = generator.integers(20, size=EVENT_COUNT)
    action_codes = generator.choice(list(ACTIONS_BY_CODE), EVENT_COUNT)
    offsets_seconds = generator.choice(10**7, EVENT_COUNT, replace=False)
    return pd.DataFrame(
        {
            "用户ID": [f"客{index}{MARKUP}" for index in user_indices],
            "商品ID": [f"货{index}{MARKUP}" for index in item_indices],
            "商品名称": [f"西湖龙井明前特级绿茶礼盒{index}{MARKUP}" for index in item_indices],
            "标签": [f"签{index % 4}{MARKUP}" for index in item_indices],
            "行为类型": action_codes,
            "时间": pd.Timestamp("2024-01-01") + pd.to_timedelta(offsets_seconds, "s"),
            "金额": np.where(action_codes == "4", generator.integers(1, 100, EVENT_COUNT), np.nan),
        }
    )


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    """Holds the server's workspace, log file and temporary directory."""
    directory = tmp_path_factory.mktemp("server")
    (directory / "temporary").mkdir()
    return directory


@pytest.fixture(scope="module")
def server(server_directory):
    environment = {"LIMNER_LISTS_KEY": LISTS_KEY, "TMPDIR": str(server_directory / "temporary")}
    with (
        (server_directory / "server.log").open("w") as log_file,
        ServerProcess("limner", "serve", "-w", server_directory / "shop", log=log_file, **environment) as process,
    ):
        yield process


@pytest.fixture(scope="module")
def sign_in_link(server, server_directory):
    return re.search(r"http\S+token=\S+", (server_directory / "server.log").read_text())[0]


@pytest.fixture(scope="module")
def browser_errors():
    """Console errors, uncaught exceptions, and requests to other origins since the last test."""
    return []


@pytest.fixture(scope="module")
def shared_page(browser, server, browser_errors):
    def record_console_error(message):
        if message.type == "error":
            browser_errors.append(message.text)

    def record_external_request(request):
        if not request.url.removeprefix("blob:").startswith(f"{server.address}/"):
            browser_errors.append(request.url)

    browser_page = browser.new_page(locale="en-GB")
    browser_page.set_default_timeout(DEFAULT_TIMEOUT_MS)
    browser_page.on("console", record_console_error)
    browser_page.on("pageerror", lambda error: browser_errors.append(str(error)))
    browser_page.on("request", record_external_request)
    yield browser_page
    browser_page.close()


@pytest.fixture
def page(shared_page, browser_errors):
    """The shared browser page. The test fails if it causes a browser error."""
    yield shared_page
    new_errors = list(browser_errors)
    browser_errors.clear()
    assert new_errors == []


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def upload_table(page, table, file_name, encoding):
    table.to_csv(file_name, index=False, encoding=encoding)
    page.set_input_files("[name=file]", file_name)
    page.wait_for_url("**/import/preview?*")


def request_recommendations(server):
    url = f"{server.address}/v1/users/unknown-user/recommendations"
    return httpx.get(url, headers={"Authorization": f"Bearer {API_KEY}"})


def find_console_process(server):
    return next(
        child
        for child in psutil.Process(server.process.pid).children()
        if child.status() != psutil.STATUS_ZOMBIE and "--multiprocessing-fork" in child.cmdline()
    )


def is_reachable(url):
    try:
        httpx.get(url, timeout=60)
    except httpx.ConnectError:
        return False
    return True


def test_gbk_file_is_uploaded_mapped_and_imported(page, sign_in_link):
    page.goto(sign_in_link)
    assert page.url.endswith("/console/import")

    events = generate_chinese_log()
    upload_table(page, events, "订单.csv", "gbk")
    assert "1, 4" in page.get_by_role("alert").inner_text()
    for code, action in ACTIONS_BY_CODE.items():
        page.select_option(f"[name='code.{code}']", action)
    assert page.locator("marquee, a[href='/injected']").count() == 0
    click_button(page, "Import")
    page.get_by_text("Imported: 订单.csv").wait_for()
    for expected_text in (f"{EVENT_COUNT:,}", f"{events.金额.sum():,.0f}", *events.columns):
        assert expected_text in page.inner_text("main")

    page.select_option("[name=kind]", "users")
    users = pd.DataFrame({"用户ID": events.用户ID.unique(), ATTRIBUTE_NAME: ATTRIBUTE_VALUES * (USER_COUNT // 2)})
    upload_table(page, users, "会员.csv", "utf-8")
    click_button(page, "Import")
    page.get_by_text("Imported: 会员.csv").wait_for()


def test_build_shows_progress_and_enables_the_api(page, server):
    assert request_recommendations(server).status_code == 503
    assert page.input_value("[name=model]") == "auto"
    assert page.locator("[name=model] option", has_text="utomatic").count() == 1
    page.select_option("[name=model]", "item-cf")
    click_button(page, "Build")
    page.locator("progress:not([value='0'])").wait_for(timeout=BUILD_TIMEOUT_MS)
    page.get_by_text(f"Built {USER_COUNT} profiles from {EVENT_COUNT:,} events.").wait_for(timeout=BUILD_TIMEOUT_MS)
    assert len(request_recommendations(server).json()["items"]) == 10


def test_failed_scheduled_build_is_shown_until_a_build_succeeds(page, server_directory):
    failure_file = BuildFailureFile(server_directory / "shop")
    failure_file.record_failure(Verbatim(f"No space left for {MARKUP}"))
    page.reload()
    assert page.inner_text("#build-failure").endswith(f"failed: No space left for {MARKUP}")
    failure_file.clear_failure()
    page.reload()
    assert not page.locator("#build-failure").count()


def test_search_opens_a_user_profile(page):
    user = f"客7{MARKUP}"
    page.get_by_role("link", name="Go to the overview").click()
    page.fill("[name=id]", user)
    page.keyboard.press("Enter")
    page.wait_for_url("**/people?*")
    assert page.inner_text("h1").startswith(f"{user} ")  # The user's cluster follows.
    expected_spend = generate_chinese_log().query("用户ID == @user").金额.sum()
    assert f"{expected_spend:,.0f}" in page.inner_text("main")


def test_audience_is_counted_while_editing_then_saved_and_exported(page):
    spend_by_user = generate_chinese_log().groupby("用户ID").金额.sum()
    min_spend = 600
    expected_spend = spend_by_user[spend_by_user >= min_spend]

    page.get_by_role("link", name="Audiences", exact=True).click()
    page.select_option("[name=label]", "lifecycle")
    page.locator("#operator-and-value select[name=value]").wait_for()
    page.select_option("[name=label]", "spend")
    page.locator("#operator-and-value input[name=value]").fill(str(min_spend))
    page.locator("#count").get_by_text(str(len(expected_spend)), exact=True).wait_for()
    with page.expect_navigation():
        click_button(page, "Add")

    page.locator("[action$='/save'] [name=name]").fill("大户")
    with page.expect_navigation():
        click_button(page, "Save")

    page.select_option("[name=format]", "csv")
    with page.expect_download() as download:
        click_button(page, "Export")
    exported = pd.read_csv(download.value.path())
    assert dict(zip(exported.user, exported.spend, strict=True)) == expected_spend.to_dict()


def test_action_condition_is_filtered_by_item_text(page, server):
    page.goto(f"{server.address}/console/audiences")
    page.select_option("[name=label]", "did:purchase")
    page.locator("#operator-and-value select[name=of]").select_option("title")
    page.locator("#operator-and-value input[name=term]").fill(f"盒7{MARKUP}")
    log = generate_chinese_log()
    buyer_count = log[log.金额.notna() & (f"货7{MARKUP}" == log.商品ID)].用户ID.nunique()
    page.locator("#count").get_by_text(str(buyer_count), exact=True).wait_for()
    with page.expect_navigation():
        click_button(page, "Add")
    assert f"did purchase (title contains 盒7{MARKUP})" in page.inner_text("#condition-chips")
    assert page.inner_text("#count .headline-number") == str(buyer_count)


def test_save_export_and_members_follow_conditions_that_were_not_added(page, server):
    spend_by_user = generate_chinese_log().groupby("用户ID").金额.sum()
    expected_users = set(spend_by_user[spend_by_user.between(700, 800)].index)
    page.goto(f"{server.address}/console/audiences?rule=spend>=600")
    page.get_by_text("Edit the rule as text").click()
    page.select_option("[name=format]", "csv")
    page.fill("input[name=rule]:visible", "spend <= 800")
    page.fill("[name=value]", "700")
    with page.expect_download() as download:
        click_button(page, "Export")  # The count may not have arrived yet.
    assert set(pd.read_csv(download.value.path()).user) == expected_users
    assert page.inner_text("#count .headline-number") == str(len(expected_users))
    page.locator("#details table").wait_for()
    assert set(page.locator("#details td:first-child").all_inner_texts()) == expected_users

    with page.expect_navigation():
        page.get_by_role("link", name="中文").click()
    assert page.inner_text("#count .headline-number") == str(len(expected_users))
    page.locator("[action$='/save'] [name=name]").fill("中户")
    with page.expect_navigation():
        click_button(page, "保存")
    assert page.inner_text("#condition-chips .chip").startswith("@中户")
    assert page.inner_text("#count .headline-number") == str(len(expected_users))

    page.get_by_text("直接编写规则").click()
    page.fill("input[name=rule]:visible", "生命周期阶段 = '已流失了'")
    page.locator("#count .error").get_by_text("“流失”").wait_for()
    with page.expect_navigation():
        page.get_by_role("link", name="English").click()


def test_leaving_an_edited_form_and_deleting_an_audience_ask_first(page, server):
    page.goto(f"{server.address}/console/audiences?rule=@中户")
    expected_count = page.inner_text("#count .headline-number")
    name_field = page.locator("[action$='/save'] [name=name]")
    name_field.click()
    name_field.fill("draft")
    dialogs = []

    def dismiss_dialog(dialog):
        dialogs.append(dialog.type)
        dialog.dismiss()

    page.once("dialog", dismiss_dialog)
    with page.expect_event("dialog"):
        page.get_by_role("link", name="中文").click(no_wait_after=True)
    assert (dialogs, name_field.input_value()) == (["beforeunload"], "draft")

    name_field.fill("")
    page.once("dialog", lambda dialog: dialog.accept())
    with page.expect_navigation(), page.expect_event("dialog") as confirmation:
        page.locator("tr", has_text="@中户").get_by_role("button", name="Delete").click()
    assert re.search(r"@中户\? Its rule is: .*800 and .*700", confirmation.value.message)
    assert page.inner_text("#count .headline-number") == expected_count  # The rule stays on the page.


def test_shares_and_prices_state_their_base(page, server):
    purchases = generate_chinese_log().dropna()
    item_id = f"货3{MARKUP}"
    item_purchases = purchases[item_id == purchases.商品ID]
    page.goto(str(httpx.URL(f"{server.address}/console/items", params={"id": item_id})))
    metrics = page.inner_text(".metrics")
    assert f"Average unit price\n{item_purchases.金额.mean():.2f}\nper unit sold" in metrics
    assert f"of {item_purchases.用户ID.nunique()} buyers" in metrics

    page.goto(f"{server.address}/console/labels?name=生命周期阶段")
    page.get_by_text(f"Percentages are of all {USER_COUNT} users.").wait_for()

    member_count = int((purchases.groupby("用户ID").金额.sum() >= 600).sum())
    page.goto(f"{server.address}/console/audiences?rule=spend>=600&view=compare")
    for base in (member_count, USER_COUNT - member_count):
        page.locator(".trait-table .caption", has_text=f" of {base}").first.wait_for()


def test_comparison_shows_values_that_are_rare_on_either_side(browser, write_file):
    user_rows = [f"a{index},a,{'gold' if index < 4 else 'basic'}" for index in range(62)]
    user_rows += [f"b{index},b,{'gold' if index < 19 else 'basic'}" for index in range(65)]
    users_path = write_file("\n".join(["user,team,plan", *user_rows]), "users.csv")
    workspace = build_workspace(write_file("user,item\na0,tea\nb0,tea\n"), other_sources={"users": users_path})
    with serve_app(create_console_app(workspace, lambda _: False)) as base_url, browser.new_page() as compare_page:
        compare_page.goto(create_sign_in_link(workspace.path, base_url))
        compare_page.goto(f"{base_url}/console/audiences?rule=team='a'&view=compare")
        for expected_text in ("58 of 62", "46 of 65", "4 of 62", "19 of 65"):
            compare_page.get_by_text(expected_text, exact=True).wait_for()


def test_overview_totals_include_anonymous_rows(browser, write_file):
    workspace = build_workspace(write_file("user,order,amount,date\na,1,20,2024-01-01\n,2,300,2024-01-02\n"))
    with serve_app(create_console_app(workspace, lambda _: False)) as base_url, browser.new_page() as overview_page:
        overview_page.goto(create_sign_in_link(workspace.path, base_url))
        overview_page.get_by_text("Anonymous orders: 1. Anonymous net spend: 300.00.").wait_for()
        assert overview_page.inner_text(".metrics").endswith("Orders\n2\nNet spend\n320")


def test_later_events_horizon_and_calibration_are_shown_and_win_back_export_follows_the_rule(browser):
    log = simulate_log(300)
    test_event = log[:1].assign(user="tester", date=pd.Timestamp("2025-09-01"))
    workspace = build_workspace(pd.concat([log, test_event]), horizon=28, timezone="UTC")
    order_counts = log.groupby("user").size()
    with serve_app(create_console_app(workspace, lambda _: False)) as base_url, browser.new_page() as console_page:
        console_page.goto(create_sign_in_link(workspace.path, base_url))
        console_page.get_by_text("Later events left out: 1, from 2024-08-28 00:00 on.").wait_for()
        console_page.get_by_role("link", name="Import", exact=True).click()
        console_page.get_by_text("The horizon is 28 days, and stays so until you change it.").wait_for()
        console_page.get_by_role("link", name="Retention", exact=True).click()
        console_page.get_by_role("link", name="Prediction backtests").click()
        console_page.get_by_role("cell", name="57+").first.wait_for()

        console_page.get_by_role("link", name="Win-back list").click()
        console_page.select_option("[name=format]", "csv")
        console_page.fill("input[name=rule]:visible", "orders >= 20")  # It is not applied before the export.
        with console_page.expect_download() as download:
            click_button(console_page, "Export")
        exported_users = pd.read_csv(download.value.path(), dtype=str).user.tolist()
        assert set(exported_users) == set(order_counts[order_counts >= 20].index)
        console_page.wait_for_url("**rule=orders*")
        console_page.locator("table").wait_for()
        assert console_page.locator("td:first-child a").all_inner_texts() == exported_users[:25]


def test_markup_is_escaped_on_every_page(sign_in_link):
    start_urls = [str(httpx.URL("/console/audiences", params={"label": ATTRIBUTE_NAME, "value": MARKUP}))]
    start_urls += [f"/console/audiences?rule=spend>600&view={view}" for view in ("portrait", "compare", "lookalikes")]
    with ConsoleClient(sign_in_link) as client:
        pages = client.crawl_pages(*start_urls)
        for label_name in (ATTRIBUTE_NAME, "interests"):
            pages.append(client.open_page("/labels", name=label_name))
        for view in ("overview", "funnel"):
            pages.append(client.open_page("/retention", by=ATTRIBUTE_NAME, view=view, lang="zh"))
    assert {page.status_code for page in pages} == {200}
    assert [page.response.url for page in pages if "marquee" in page.tags or "/injected" in page.links] == []
    paths_showing_markup = {page.path for page in pages if MARKUP in page.text}
    assert paths_showing_markup >= {"/", "/people", "/labels", "/audiences", "/items", "/recommenders", "/retention"}


def test_markup_is_escaped_in_chart_legends_and_tooltips(page, server):
    page.goto(str(httpx.URL(f"{server.address}/console/retention", params={"by": ATTRIBUTE_NAME})))
    chart = page.locator("[data-chart]").first
    chart.locator(".legendtext").first.wait_for()
    chart.locator(".nsewdrag").hover(force=True)
    chart.locator(".hoverlayer text").first.wait_for()
    assert chart.locator(".infolayer .legendtext").all_text_contents() == ATTRIBUTE_VALUES
    assert "金<a href=" in chart.locator(".hoverlayer").text_content()  # A tooltip may truncate the name.
    assert page.locator("svg a, marquee").count() == 0


@pytest.mark.parametrize(("key", "is_accepted"), [(LISTS_KEY, False), (" ", False), (API_KEY, True)])
def test_only_the_admin_key_signs_in(server, key, is_accepted):
    response = httpx.post(f"{server.address}/console/sign-in", data={"key": key})
    assert ("set-cookie" in response.headers) == is_accepted


def test_killed_console_is_restarted_and_its_uploads_are_deleted(server, sign_in_link, server_directory):
    with ConsoleClient(sign_in_link) as client:
        form = client.open_page("/import").find_form("/import/upload")
        client.submit_form(form, {"file": ("pending.csv", b"user,item\na,b\n")})
    assert list(server_directory.rglob("pending.csv"))

    find_console_process(server).kill()
    assert request_recommendations(server).status_code == 200
    wait_until(lambda: not list(server_directory.rglob("pending.csv")))
    with ConsoleClient(sign_in_link) as client:
        assert client.open_page("/import").status_code == 200


def test_console_exits_with_the_service_and_logs_no_token_or_user_id(server, sign_in_link, server_directory):
    assert find_console_process(server).is_running()
    stop_server(server, os.kill, signal.SIGKILL)
    assert list((server_directory / "temporary").glob("limner-*")) == []
    log_after_startup = (server_directory / "server.log").read_text().partition(f"{sign_in_link}\n")[2]
    expected_messages = ("Precomputing candidates", "The console process died")  # An earlier test kills the console.
    log_lines = log_after_startup.splitlines()
    assert [line for line in log_lines if not any(message in line for message in expected_messages)] == []


def test_demo_serves_a_console_without_empty_pages():
    command = [sys.executable, "-m", "limner", "demo", "--serve", "--events", "30000", "--model", "item-cf"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo_process:
        try:
            sign_in_link = next(line.strip() for line in demo_process.stdout if "token=" in line)
            wait_until(lambda: is_reachable(sign_in_link))
            with ConsoleClient(sign_in_link) as client:
                pages = client.crawl_pages()
        finally:
            demo_process.terminate()
    assert {page.status_code for page in pages} == {200}
    input_prompts = ("Add a condition", "The planner estimates")
    empty_page_urls = [
        str(page.response.url)
        for page in pages
        if "empty-state" in page.classes and not any(prompt in page.text for prompt in input_prompts)
    ]
    assert empty_page_urls == []
