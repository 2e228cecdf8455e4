"""Every page, on complete and incomplete logs, and with invalid parameters."""

import httpx
import pytest

import limner
from limner.server.console.page_request import PAGE_HANDLERS
from tests.support.console_client import open_console
from tests.support.sample_shop import generate_events

# Pages that only a form leads to, so that crawling links would miss them.
FORM_RESULT_URLS = [
    "/console/audiences?rule=events>5",
    "/console/audiences?rule=events>5&view=compare&other=events<9",
    "/console/audiences?label=events&test=>&value=3&draft=1",
    "/console/experiments?view=plan&metric=revenue&lift=5&share=50",
    "/console/items?q=i1&from=1",
    "/console/items?id=i1",
    "/console/people?id=u001&from=1",
    "/console/recommenders?view=preview&scene=cart&items=i1&model=item-cf&id=u001",
    "/console/recommenders?split=time&model=popular",
    "/console/retention?by=events&group=1&rule=everyone",
    "/console/retention?view=funnel&step=view&step=purchase&window=7&by=events",
    "/console/retention?view=win-back&rule=everyone&n=5",
]
INCOMPLETE_LOG_COLUMNS = {
    "only users and items": ["user", "item"],
    "no users": ["item", "time", "action", "amount"],
    "no items": ["user", "time", "action", "amount"],
}
NON_SERVER_ERROR_STATUSES = (200, 400, 404)


def list_failed_pages(pages, allowed_statuses=(200,)):
    return [(page.status_code, str(page.response.url)) for page in pages if page.status_code not in allowed_statuses]


@pytest.fixture(scope="module")
def workspace_with_experiments(workspace):
    workspace.live()
    workspace.experiments.start("trial", ["hot"])
    workspace.experiments.split("mailing", at="2024-04-01")
    workspace.surveys.draw("feedback", 20)
    return workspace


@pytest.mark.parametrize(("accept_language", "locale"), [("en-GB,en", "en"), ("zh-CN,zh;q=0.9,en;q=0.8", "zh")])
def test_every_page_renders_in_the_browser_language(
    client, workspace_with_experiments, monkeypatch, accept_language, locale
):
    monkeypatch.setitem(client.headers, "accept-language", accept_language)
    pages = client.crawl_pages(*FORM_RESULT_URLS)
    assert list_failed_pages(pages) == []
    registered_paths = {path for method, path in PAGE_HANDLERS if method == "GET"}
    assert {page.path for page in pages} == registered_paths - {"/import/preview"}
    assert all(f'<html lang="{locale}' in page.response.text for page in pages)
    lifecycle_entry = next(entry for entry in workspace_with_experiments.entries() if entry.name == "lifecycle")
    assert (lifecycle_entry.title_zh if locale == "zh" else lifecycle_entry.title) in pages[0].text


def test_language_choice_persists_across_pages(client):
    client.open_page("/", lang="zh")
    assert '<html lang="zh' in client.open_page("/items").response.text
    assert "Overview" in client.open_page("/items", lang="en").text


@pytest.mark.parametrize("column_names", INCOMPLETE_LOG_COLUMNS.values(), ids=INCOMPLETE_LOG_COLUMNS)
def test_incomplete_log_shows_empty_states(column_names):
    workspace = limner.Workspace("shop")
    column_mapping = {} if "user" in column_names else {"user": ""}
    workspace.ingest(generate_events().dropna(subset="time")[column_names][:1000], columns=column_mapping)
    workspace.build(model="popular")
    with open_console(workspace) as client:
        linked_pages = client.crawl_pages()
        chinese_pages = client.crawl_pages(*FORM_RESULT_URLS, lang="zh")
    assert list_failed_pages(linked_pages) == []
    assert list_failed_pages(chinese_pages, NON_SERVER_ERROR_STATUSES) == []
    assert "This needs" in linked_pages[0].text


def test_unbuilt_workspace_redirects_every_page_to_the_import_page():
    workspace = limner.Workspace("shop")
    workspace.create()
    with open_console(workspace) as client:
        assert {page.path for page in client.crawl_pages(*FORM_RESULT_URLS)} == {"/import"}
        assert client.open_page("/missing").status_code == 404


@pytest.mark.parametrize("edge_value", ["-1", "0", "1000000000", "\0'`(<好"])
def test_edge_value_in_any_parameter_never_causes_a_server_error(client, workspace_with_experiments, edge_value):
    valid_urls = [
        *FORM_RESULT_URLS,
        "/labels?name=spend",
        "/experiments?name=mailing&metric=revenue&by=plan",
        "/experiments/survey?name=feedback",
    ]
    pages = []
    for url in map(httpx.URL, valid_urls):
        pages += [client.open_page(str(url.copy_set_param(name, edge_value))) for name in url.params if name != "view"]
    assert list_failed_pages(pages, NON_SERVER_ERROR_STATUSES) == []


@pytest.mark.parametrize(
    ("url", "expected_status"),
    [
        ("/missing", 404),
        ("/static/..%2Fapp.py", 404),
        ("/people?id=missing", 404),
        ("/items?id=missing", 404),
        ("/experiments?name=missing", 404),
        ("/experiments/survey?name=missing", 404),
        ("/labels?name=missing", 404),
        ("/items?from=nan", 400),
        ("/audiences?n=many", 400),
        ("/import/preview?upload=missing", 400),
    ],
)
def test_invalid_url_shows_an_error(client, url, expected_status):
    page = client.open_page(url)
    assert page.status_code == expected_status
    assert "error" in page.classes
