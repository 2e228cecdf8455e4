"""Key scopes, size limits, input validation and error codes."""

import re
from contextlib import closing
from http.client import HTTPConnection

import pytest

import limner
from limner.errors import InvalidInputError, InvalidParameterError, LimitExceededError, NotFoundError
from limner.server.middleware import MAX_BODY_BYTES

LISTS_KEY_ROUTES = {
    "GET /v1/users/{id}/recommendations",
    "GET /v1/items",
    "GET /v1/items/{id}/similar",
    "GET /v1/items/{id}/bought-together",
    "GET /metrics",
    "POST /v1/events",
    "POST /v1/recommendations",
    "POST /v1/rerank",
}
PUBLIC_ROUTES = {"GET /healthz", "GET /readyz"}
PROFILE_PATH_VARIANTS = [
    "/v1/users/u001/",
    "//v1/users/u001",
    "/v1/%75sers/u001",
    "/V1/users/u001",
    "/v1/users/u001%2Frecommendations",
    "/v1/users/u001?/recommendations",
    "/v1/users/u001#/recommendations",
    "/v1/users/u001;/recommendations/..",
    "/v1/users/x/recommendations/../../u001",
    "/healthz/../v1/users/u001",
    "/static-offline-docs/../v1/users/u001",
    "/static-offline-docs/..%2Fv1%2Fusers%2Fu001",
]


def get_status(address, method, path, key):
    """Send `path` without normalizing it, and return the response status."""
    with closing(HTTPConnection(address.removeprefix("http://"))) as connection:
        connection.request(method, path, headers={"Authorization": f"Bearer {key}"} if key else {})
        return connection.getresponse().status


@pytest.mark.parametrize(
    ("key", "rejection_status", "expected_routes"),
    [(None, 401, PUBLIC_ROUTES), ("wrong", 401, PUBLIC_ROUTES), ("lists-key", 403, PUBLIC_ROUTES | LISTS_KEY_ROUTES)],
)
def test_key_is_accepted_only_on_routes_of_its_scope(http, address, key, rejection_status, expected_routes):
    accepted_routes = set()
    for path_template, operations in http.get("/openapi.json").json()["paths"].items():
        path = re.sub("{.*}", "u001", path_template)
        for method in map(str.upper, operations):
            if get_status(address, method, path, key) != rejection_status:
                accepted_routes.add(f"{method} {path_template}")
    assert accepted_routes == expected_routes


@pytest.mark.parametrize("path", PROFILE_PATH_VARIANTS)
def test_lists_key_cannot_read_or_erase_profile_through_path_variant(address, path):
    assert {get_status(address, method, path, "lists-key") for method in ("GET", "DELETE")} == {403}


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_health_checks_need_no_key(address, path):
    assert get_status(address, "GET", path, None) == 200


@pytest.mark.parametrize("path", ["/v1/events", "/v1/items"])
def test_oversized_body_is_rejected_even_if_chunked(http, path):
    assert http.post(path, content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    assert http.post(path, content=iter([b" " * (MAX_BODY_BYTES // 4)] * 5)).status_code == 413


def test_chunked_body_is_accepted(http):
    assert http.post("/v1/events", content=iter([b'{"user"', b': "chunked"}'])).json()["accepted"] == 1


@pytest.mark.parametrize(("resource", "id_field"), [("events", "user"), ("users", "user"), ("items", "item")])
def test_batch_size_is_limited_to_1000(http, resource, id_field):
    responses = [http.post(f"/v1/{resource}", json={resource: [{id_field: "one"}] * size}) for size in (1000, 1001)]
    assert [response.status_code for response in responses] == [200, 422]


@pytest.mark.parametrize("path", ["users/u001/recommendations", "items/i1/similar", "items/i1/bought-together"])
def test_page_size_is_from_1_to_200(http, path):
    statuses = [http.get(f"/v1/{path}?n={n}").status_code for n in (0, 1, 200, 201, "ten")]
    assert statuses == [422, 200, 200, 422, 422]


@pytest.mark.parametrize(
    ("query", "expected_status", "expected_code"),
    [
        pytest.param("color=red", 422, "invalid_input", id="name"),
        pytest.param("scene=missing", 400, "invalid_parameter", id="scene"),
        pytest.param("cursor=x", 400, "invalid_parameter", id="cursor"),
        pytest.param("item=a&" * 5000, 414, "limit_exceeded", id="length"),
    ],
)
def test_invalid_query_is_rejected(http, query, expected_status, expected_code):
    response = http.get(f"/v1/users/u001/recommendations?{query}")
    assert (response.status_code, response.json()["code"]) == (expected_status, expected_code)


@pytest.mark.parametrize(
    ("method", "path", "key", "expected_status", "expected_code"),
    [
        ("GET", "/v1/audiences", "wrong", 401, "unauthorized"),
        ("GET", "/v1/audiences", "lists-key", 403, "forbidden"),
        ("GET", "/v1/users/unknown-user", "admin-key", 404, "not_found"),
        ("GET", "/v1/unknown-route", "admin-key", 404, "not_found"),
        ("PUT", "/v1/events", "admin-key", 405, "method_not_allowed"),
    ],
)
def test_error_body_has_detail_and_code(http, method, path, key, expected_status, expected_code):
    response = http.request(method, path, headers={"Authorization": f"Bearer {key}"})
    assert response.status_code == expected_status
    assert response.json().keys() == {"detail", "code"}
    assert response.json()["code"] == expected_code


def test_client_raises_error_type_of_response_code(client, address):
    with pytest.raises(InvalidParameterError, match="cursor"):
        client.recommend(cursor="x")
    with pytest.raises(InvalidInputError, match="neither"):
        client.record([{"item": "i1"}])
    with pytest.raises(NotFoundError):
        client.profile("unknown-user")
    with pytest.raises(LimitExceededError):
        client.record([{"user": "x" * MAX_BODY_BYTES}])
    with limner.Client(address, "wrong") as unauthorized_client, pytest.raises(InvalidParameterError) as raised:
        unauthorized_client.recommend()
    assert raised.value.parameter == "key"


@pytest.mark.parametrize("path", ["events", "recommendations", "items", "audiences/query"])
def test_deeply_nested_or_malformed_json_is_rejected(http, path):
    nested_bodies = [b'{"user": ' + b"[" * depth + b"]" * depth + b"}" for depth in (500, 100_000)]
    malformed_bodies = [b"", b"null", b"[]", b"{", b"\xff", b'{"user": "\\ud800"}', b'{"\\ud800": 1}', b'{"n": NaN}']
    for body in nested_bodies + malformed_bodies:
        assert http.post(f"/v1/{path}", content=body).status_code in (400, 422), body[:20]


@pytest.mark.parametrize(
    "rule", ["not (spend > 1 or " * 2000 + "everyone" + ")" * 2000, "not " * 5000 + "everyone"], ids=["(", "not"]
)
def test_deeply_nested_rule_is_rejected(http, rule):
    assert http.post("/v1/audiences/query", json={"rule": rule}).status_code == 400
