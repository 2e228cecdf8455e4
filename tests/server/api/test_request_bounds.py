"""The size of headers, the time to send a request and the work for an invalid request are bounded."""

import json
import socket
from contextlib import suppress

import pytest
from pydantic import ValidationError

from limner.server import http_protocol
from limner.server.api.events import EventBatch
from limner.server.api.items import ItemBatch
from limner.server.api.users import UserBatch
from limner.server.fast_path import MAX_OBJECT_FIELDS
from limner.server.middleware import MAX_BODY_BYTES

HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
EVENT_REQUEST_HEAD = b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n"


def open_connection(address):
    host, port = address.removeprefix("http://").split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def read_until_closed(connection):
    return b"".join(iter(lambda: connection.recv(65_536), b""))


def test_oversized_header_is_rejected_before_it_is_complete(address):
    with open_connection(address) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX-Padding: ".ljust(http_protocol.MAX_HEADER_BYTES + 1, b"a"))
        head, _, body = read_until_closed(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    assert json.loads(body)["code"] == "limit_exceeded"


@pytest.mark.parametrize(
    ("sent_bytes", "expected_response_count"),
    [
        (b"", 0),
        (b"GET /hea", 0),
        (HEALTH_REQUEST + b"GET /hea", 1),
        (EVENT_REQUEST_HEAD + b"Authorization: Bearer lists-key\r\n\r\n{", 0),
    ],
)
def test_idle_or_half_sent_connection_is_closed(address, monkeypatch, sent_bytes, expected_response_count):
    monkeypatch.setattr(http_protocol, "REQUEST_TIMEOUT_SECONDS", 0.2)
    with open_connection(address) as connection:
        connection.sendall(sent_bytes)
        assert read_until_closed(connection).count(b"HTTP/1.1") == expected_response_count


def test_trickled_header_does_not_keep_a_connection_open(address, monkeypatch):
    monkeypatch.setattr(http_protocol, "REQUEST_TIMEOUT_SECONDS", 0.2)
    with open_connection(address) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX-Padding: ")
        connection.settimeout(0.02)
        response = None
        with suppress(ConnectionError):
            while response is None:
                connection.sendall(b"a")
                with suppress(TimeoutError):
                    response = connection.recv(1)
    assert not response


@pytest.mark.parametrize(("model", "field"), [(EventBatch, "events"), (UserBatch, "users"), (ItemBatch, "items")])
def test_validation_stops_at_the_first_invalid_record(model, field):
    record = {"item" if field == "items" else "user": "x1"} | {f"unknown{index}": 1 for index in range(150)}
    with pytest.raises(ValidationError) as error_info:
        model.model_validate({field: [record] * 1000})
    assert error_info.value.error_count() == 150


@pytest.mark.parametrize("path", ["/v1/events", "/v1/users", "/v1/recommendations"])
def test_object_with_too_many_fields_is_rejected_without_validation(http, path):
    assert http.post(path, json=dict.fromkeys(range(MAX_OBJECT_FIELDS))).status_code == 422
    assert http.post(path, json=dict.fromkeys(range(MAX_OBJECT_FIELDS + 1))).status_code == 413


def test_client_splits_batches_that_exceed_the_body_limit(client):
    items = [{"item": f"long{index}", "title": "茶" * 2000, "available": False} for index in range(400)]
    assert len(json.dumps(items, ensure_ascii=False).encode()) > MAX_BODY_BYTES
    assert client.update_items(items)["accepted"] == len(items)
