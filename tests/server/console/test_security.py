"""Authentication, CSRF protection, request limits, response headers and the erasure of users."""

import time
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest

import limner
from limner.common.time_units import SECONDS_PER_HOUR, SECONDS_PER_MINUTE
from limner.server.console.authentication import (
    MAX_FORM_BYTES,
    MAX_UPLOAD_BYTES,
    SESSION_TTL_HOURS,
    SIGN_IN_LINK_TTL_MINUTES,
    create_sign_in_link,
)
from limner.server.console.page_request import PAGE_HANDLERS
from limner.server.console_process import ConsoleProxy
from tests.support.console_client import CONSOLE_ADMIN_KEY, ConsoleClient, HtmlPage, open_console
from tests.support.servers import serve_app, wait_until


@pytest.fixture(scope="module")
def proxy_url(client):
    """The base URL of a service proxy in front of the console of `client`."""
    with serve_app(ConsoleProxy(None, client.base_url.port)) as base_url:
        yield base_url


@pytest.fixture
def anonymous_client(proxy_url):
    with httpx.Client(base_url=proxy_url) as http_client:
        yield http_client


@pytest.fixture
def sign_in_link(workspace, proxy_url):
    return create_sign_in_link(workspace.path, proxy_url)


def advance_clock(monkeypatch, seconds):
    read_real_time = time.time
    monkeypatch.setattr(time, "time", lambda: read_real_time() + seconds)


def get_csrf_token(client):
    return dict(client.open_page("/import").find_form("/sign-out").fields)["csrf_token"]


def test_every_route_requires_a_session(anonymous_client, client, workspace):
    form_data = {"csrf_token": get_csrf_token(client), "name": "unauthorized", "number": 1}
    headers = {"Authorization": f"Bearer {CONSOLE_ADMIN_KEY}"}
    for method, path in PAGE_HANDLERS:
        data = form_data if method == "POST" else None
        response = anonymous_client.request(method, f"/console{path}", data=data, headers=headers)
        assert response.status_code == 401
        assert [form.action for form in HtmlPage(response).forms] == ["/console/sign-in"]
    assert not workspace.is_stale
    assert workspace.saved_audiences() == {}


def test_altered_foreign_or_expired_link_does_not_sign_in(anonymous_client, sign_in_link, proxy_url, monkeypatch):
    other_workspace = limner.Workspace("other")
    other_workspace.create()
    invalid_links = [
        sign_in_link[:-5],
        sign_in_link.replace("=in.", "=on."),
        sign_in_link[:-9] + "好",
        create_sign_in_link(other_workspace.path, proxy_url),
    ]
    for invalid_link in invalid_links:
        assert anonymous_client.get(invalid_link).status_code == 401

    advance_clock(monkeypatch, SIGN_IN_LINK_TTL_MINUTES * SECONDS_PER_MINUTE + 2)
    assert "expired" in anonymous_client.get(sign_in_link).text
    assert not anonymous_client.cookies


@pytest.mark.parametrize(("scheme", "extra_attributes"), [("http", set()), ("https", {"secure"})])
def test_session_cookie_is_httponly_samesite_and_secure_over_https(
    anonymous_client, sign_in_link, scheme, extra_attributes
):
    response = anonymous_client.get(sign_in_link, headers={"X-Forwarded-Proto": scheme})
    _, *cookie_attributes = response.headers["set-cookie"].lower().split("; ")
    assert set(cookie_attributes) == {"httponly", "samesite=lax", "path=/console"} | extra_attributes


def test_sign_in_redirects_to_the_requested_page(anonymous_client):
    requested_url = "/console/audiences?rule=plan+%3D+gold&rule=events+%3E+3"
    fields = dict(HtmlPage(anonymous_client.get(requested_url)).find_form("/sign-in").fields)
    assert anonymous_client.post("/console/sign-in", data=fields | {"key": "wrong"}).status_code == 401
    response = anonymous_client.post("/console/sign-in", data=fields | {"key": CONSOLE_ADMIN_KEY})
    assert response.headers["location"] == requested_url


@pytest.mark.parametrize(
    "next_url", ["//a.example", "https://a.example/console/", "/console/../docs", "/console/\\a", "/console/?\r\nA: b"]
)
def test_sign_in_never_redirects_outside_the_console(anonymous_client, next_url):
    response = anonymous_client.post("/console/sign-in", data={"key": CONSOLE_ADMIN_KEY, "next": next_url})
    assert response.headers["location"] == "/console/"


def test_session_ends_on_sign_out_or_expiry(sign_in_link, monkeypatch):
    with ConsoleClient(sign_in_link) as signed_out_client, ConsoleClient(sign_in_link) as signed_in_client:
        signed_out_client.submit_form(signed_out_client.open_page("/import").find_form("/sign-out"))
        assert signed_out_client.open_page("/import").status_code == 401
        assert signed_in_client.open_page("/import").status_code == 200

        advance_clock(monkeypatch, SESSION_TTL_HOURS * SECONDS_PER_HOUR)
        assert signed_in_client.open_page("/import").status_code == 401


def test_post_requires_the_csrf_token_of_its_session_and_the_same_origin(client, sign_in_link, workspace):
    with ConsoleClient(sign_in_link) as other_client:
        foreign_token = get_csrf_token(other_client)
    valid_token = get_csrf_token(client)
    rejected_combinations = [
        ("", "same-origin"),
        ("好", "same-origin"),
        (foreign_token, "same-origin"),
        (valid_token, "cross-site"),
        (valid_token, "same-site"),
    ]
    post_paths = ["/sign-out", *(path for method, path in PAGE_HANDLERS if method == "POST")]
    for path in post_paths:
        for token, fetch_site in rejected_combinations:
            data = {"csrf_token": token, "name": "forged"}
            assert client.post(f"/console{path}", data=data, headers={"Sec-Fetch-Site": fetch_site}).status_code == 403
    assert client.open_page("/audiences/save", csrf_token=valid_token, name="forged").status_code == 404
    assert workspace.saved_audiences() == {}


@pytest.mark.parametrize("through_proxy", [False, True])
@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [({"Content-Length": MAX_UPLOAD_BYTES + MAX_FORM_BYTES + 1}, 413), ({"Transfer-Encoding": "chunked"}, 411)],
)
def test_oversized_or_unbounded_upload_is_rejected_before_its_body_is_sent(
    client, proxy_url, through_proxy, headers, expected_status
):
    cookie_header = "; ".join(f"{name}={value}" for name, value in client.cookies.items())
    port = httpx.URL(proxy_url if through_proxy else client.base_url).port
    with closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("POST", "/console/import/upload", headers=headers | {"Cookie": cookie_header})
        assert connection.getresponse().status == expected_status


def test_oversized_or_malformed_form_is_rejected(anonymous_client):
    assert anonymous_client.post("/console/sign-in", data={"key": "k" * MAX_FORM_BYTES}).status_code == 413
    for content_type in ("multipart/form-data", "multipart/form-data; boundary=b"):
        response = anonymous_client.post("/console/sign-in", content="junk", headers={"Content-Type": content_type})
        assert response.status_code == 400


def test_every_kind_of_response_has_a_strict_content_security_policy(client, anonymous_client, monkeypatch):
    monkeypatch.setitem(PAGE_HANDLERS, ("GET", "/failing"), lambda _: 1 / 0)
    responses = [client.get(f"/console/{path}") for path in ("", "missing", "failing", "static/console.js")]
    responses.append(anonymous_client.get("/console/"))
    assert [response.status_code for response in responses] == [200, 404, 500, 200, 401]
    for response in responses:
        policy = response.headers["content-security-policy"]
        assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
        assert "unsafe" not in policy
    assert responses[0].headers["cache-control"] == "no-store"


def test_erased_user_disappears_from_cached_sections_immediately(workspace_copy):
    with open_console(workspace_copy) as client:
        profile_url = next(link for link in client.open_page("/people").links if "people?id=" in link)
        user = httpx.URL(profile_url).params["id"]
        page_urls = ["/people", f"/audiences?rule=user = {user}"]
        assert all(profile_url in client.open_page(url).links for url in page_urls)

        limner.Workspace(workspace_copy.path).forget(user, wait=False)
        assert not any(profile_url in client.open_page(url).links for url in page_urls)
        assert client.open_page("/people", id=user).status_code == 404


def test_erasure_deletes_pending_uploads(workspace_copy, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with open_console(workspace_copy) as client:
        form = client.open_page("/import").find_form("/import/upload")
        preview_url = client.submit_form(form, {"file": ("pending.csv", b"user,item\nu001,tea\n")}).url
        (upload_path,) = tmp_path.rglob("pending.csv")

        limner.Workspace(workspace_copy.path).forget("u001", wait=False)
        assert "This upload has expired" in client.get(preview_url).text
        wait_until(lambda: not upload_path.exists())
