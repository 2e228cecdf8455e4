"""Uvicorn's HTTP protocol, with a timeout for clients that stop sending and a clear response to oversized headers."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import MAX_INCOMPLETE_SIZE, STATUS_LINE, HttpToolsProtocol

from limner.errors import LimitExceededError
from limner.server.api.responses import build_error_response

MAX_HEADER_BYTES = MAX_INCOMPLETE_SIZE
REQUEST_TIMEOUT_SECONDS = 15.0

_CHECKS_PER_TIMEOUT = 5
_MIN_BODY_BYTES_PER_TIMEOUT = 1024


class BoundedHttpProtocol(HttpToolsProtocol):
    """Closes a connection whose client sends neither complete headers nor a part of its body within the timeout.

    Uvicorn's own timeout starts after a response, and any byte cancels it. One periodic timer per connection covers
    the other cases, so a request schedules no timer of its own.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._checked_cycle = self.cycle
        self._new_body_bytes = 0
        self._stalled_check_count = 0
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._check_timer.cancel()
        super().connection_lost(exc)

    def on_body(self, body: bytes) -> None:
        self._new_body_bytes += len(body)
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        is_reading_headers = self.cycle is None or (self.cycle.response_complete and not self.cycle.more_body)
        if not is_reading_headers or self.incomplete_size <= MAX_HEADER_BYTES:
            super().send_400_response(msg)
            return
        status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
        detail = f"The request line and headers exceed {MAX_HEADER_BYTES:,} bytes. Send the data in a POST body."
        response = build_error_response(status, LimitExceededError.code, detail, {"connection": "close"})
        header_lines = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        self.transport.write(STATUS_LINE[status] + header_lines + b"\r\n" + response.body)
        self.transport.close()

    def _schedule_check(self) -> None:
        self._check_timer = self.loop.call_later(REQUEST_TIMEOUT_SECONDS / _CHECKS_PER_TIMEOUT, self._check_progress)

    def _check_progress(self) -> None:
        cycle = self.cycle
        is_waiting_for_client = cycle is None or cycle.response_complete or cycle.more_body
        is_client_blocked = self.flow.read_paused or self.transport.get_write_buffer_size() > 0
        has_progressed = cycle is not self._checked_cycle or self._new_body_bytes >= _MIN_BODY_BYTES_PER_TIMEOUT
        if has_progressed or is_client_blocked or not is_waiting_for_client:
            self._checked_cycle = cycle
            self._new_body_bytes = 0
            self._stalled_check_count = 0
        else:
            self._stalled_check_count += 1
        if self._stalled_check_count < _CHECKS_PER_TIMEOUT:
            self._schedule_check()
        else:
            self.transport.close()
