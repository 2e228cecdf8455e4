"""The Python client of the HTTP API."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast
from urllib.parse import quote, urlencode

import httpx
import msgspec

from limner.common.i18n import Verbatim
from limner.errors import (
    ConfigurationError,
    ConflictError,
    InsufficientDataError,
    InvalidInputError,
    InvalidParameterError,
    LimitExceededError,
    LimnerError,
    NotFoundError,
)

if TYPE_CHECKING:
    from limner.serving.schemas import (
        EventPayload,
        ItemPayload,
        RecommendationPage,
        RecommendedItem,
        UserPayload,
        UserProfile,
        WriteReceipt,
    )

_BATCH_SIZE = 1000
_BATCH_BYTES = 2_000_000  # Below the server's body limit, with room for the enclosing object.
_KEY_ERROR_STATUSES = (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)
_ERROR_TYPES_BY_CODE: dict[str, type[LimnerError]] = {
    error_type.code: error_type
    for error_type in (
        ConfigurationError,
        ConflictError,
        InsufficientDataError,
        InvalidInputError,
        InvalidParameterError,
        LimitExceededError,
        NotFoundError,
    )
}


class Client:
    """A client of `limner serve`. Use it as a context manager, or call `close`.

    A rejected request raises the `LimnerError` subclass that matches the response's `code`. A network failure or a
    server error raises `httpx.HTTPError`.

    Args:
        address: The base URL, such as `http://localhost:8000`.
        key: The admin key, or the lists key for events and recommendations only.
        timeout: The timeout of each request, in seconds.
    """

    def __init__(self, address: str, key: str, timeout: float = 10) -> None:
        self._http_client = httpx.Client(base_url=address, headers={"Authorization": f"Bearer {key}"}, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections."""
        self._http_client.close()

    def record(self, events: Iterable[EventPayload]) -> WriteReceipt:
        """Send events, in batches. If each has an `event_id`, a failed call can be retried without double counting."""
        return self._send_batches("events", events)

    def update_users(self, users: Iterable[UserPayload]) -> WriteReceipt:
        """Add users or change their attributes, in batches."""
        return self._send_batches("users", users)

    def update_items(self, items: Iterable[ItemPayload]) -> WriteReceipt:
        """Add items or change their fields, in batches."""
        return self._send_batches("items", items)

    def link(self, ids: Sequence[str]) -> WriteReceipt:
        """Declare that `ids` belong to the same user."""
        return cast("WriteReceipt", self._send_request("POST", "links", {"ids": ids}))

    def opt_out(self, user: str, out: bool = True) -> WriteReceipt:
        """Stop personalizing the recommendations of `user`, or resume if `out` is False."""
        method = "PUT" if out else "DELETE"
        return cast("WriteReceipt", self._send_request(method, f"users/{_quote_path_segment(user)}/opt-out"))

    def forget(self, user: str) -> None:
        """Erase a user. They are hidden at once, and deleted from disk by the build that this starts."""
        self._send_request("DELETE", f"users/{_quote_path_segment(user)}")

    def profile(self, user: str) -> UserProfile:
        """Return the profile of a user, with email addresses and phone numbers masked."""
        return cast("UserProfile", self._send_request("GET", f"users/{_quote_path_segment(user)}"))

    def recommend(
        self,
        user: str | None = None,
        n: int = 10,
        *,
        scene: str = "home",
        items: Sequence[str] = (),
        history: Sequence[str] = (),
        categories: Sequence[str] = (),
        exclude: Sequence[str] = (),
        cursor: str | None = None,
        explain: bool = False,
    ) -> RecommendationPage:
        """Return one page of recommendations, which the server logs as impressions.

        Args:
            user: Any id of the user. An unknown id, or None, gets cold-start recommendations.
            n: The page size.
            scene: The name of the scene.
            items: The ids of the items on the current page or in the cart.
            history: The ids of items that the user viewed, oldest first. They affect this request only.
            categories: If not empty, only items in one of these categories are returned.
            exclude: The ids of items to leave out.
            cursor: The `next` field of the previous page.
            explain: Whether to add a `reason` to each item.
        """
        body = {
            "user": user,
            "n": n,
            "scene": scene,
            "item": items,
            "history": history,
            "category": categories,
            "exclude": exclude,
            "cursor": cursor,
            "explain": explain,
        }
        return cast("RecommendationPage", self._send_request("POST", "recommendations", body))

    def rerank(
        self, user: str | None, items: Sequence[str], scores: Sequence[float] | None = None, scene: str = "search"
    ) -> list[RecommendedItem]:
        """Reorder the search results `items` for `user`, blending in the search engine's `scores` if there are any."""
        body = {"user": user, "items": items, "scores": scores, "scene": scene}
        return cast("list[RecommendedItem]", self._send_request("POST", "rerank", body)["items"])

    def related(self, item: str, n: int = 10, together: bool = False) -> list[RecommendedItem]:
        """Return the `n` available items most similar to `item`, or with `together` most often bought with it."""
        relation = "bought-together" if together else "similar"
        path = f"items/{_quote_path_segment(item)}/{relation}?n={n:d}"
        return cast("list[RecommendedItem]", self._send_request("GET", path)["items"])

    def search(self, query: str, n: int = 10) -> list[RecommendedItem]:
        """Return the `n` best available items that have all words of `query`, in any order and simple inflection."""
        path = f"items?{urlencode({'q': query, 'n': n})}"
        return cast("list[RecommendedItem]", self._send_request("GET", path)["items"])

    def audience(self, rule: str, members: int = 0, offset: int = 0, user: str | None = None) -> dict[str, Any]:
        """Evaluate an audience rule, and return its `count`.

        Args:
            rule: The rule, or `@NAME` for a saved audience.
            members: The number of ids to return under `members`.
            offset: The number of members to skip.
            user: If set, the result's `member` says whether this user is in the audience.
        """
        body = {"rule": rule, "members": members, "offset": offset, "user": user}
        return cast("dict[str, Any]", self._send_request("POST", "audiences/query", body))

    def experiments(self) -> list[dict[str, Any]]:
        """Return all experiments and campaigns."""
        return cast("list[dict[str, Any]]", self._send_request("GET", "experiments")["experiments"])

    def start_experiment(self, name: str, arms: Mapping[str, str], **options: object) -> dict[str, Any]:
        """Start an A/B test. The arguments are those of `Workspace.experiments.start`."""
        body = {"name": name, "arms": arms, **options}
        return cast("dict[str, Any]", self._send_request("POST", "experiments", body))

    def split_audience(self, name: str, audience: str = "everyone", **options: object) -> dict[str, Any]:
        """Create a campaign with a holdout group. The arguments are those of `Workspace.experiments.split`."""
        body = {"name": name, "audience": audience, **options}
        return cast("dict[str, Any]", self._send_request("POST", "campaigns", body))

    def experiment_members(self, name: str, control: bool = False) -> list[dict[str, str]]:
        """Return the `user` and `arm` of every member of an experiment. `control` includes the control group."""
        path = f"experiments/{_quote_path_segment(name)}/members?control={control}"
        members: list[dict[str, str]] = []
        while True:
            page = self._send_request("GET", f"{path}&offset={len(members)}")
            members += page["members"]
            if len(members) >= page["count"]:
                return members

    def change_experiment(self, name: str, share: float | None = None, stopped: bool = False) -> dict[str, Any]:
        """Set an experiment's `share` of traffic, or stop it."""
        body = {"share": share, "stopped": stopped}
        return cast("dict[str, Any]", self._send_request("POST", f"experiments/{_quote_path_segment(name)}", body))

    def experiment_result(self, name: str, metrics: Sequence[str] = (), by: str | None = None) -> dict[str, Any]:
        """Return an experiment's results so far, for `metrics` or its own, optionally broken down `by` a label."""
        query = urlencode({"metric": metrics, "by": by or ()}, doseq=True)
        return cast("dict[str, Any]", self._send_request("GET", f"experiments/{_quote_path_segment(name)}?{query}"))

    def remove_experiment(self, name: str) -> None:
        """Delete a stopped experiment and its exposures."""
        self._send_request("DELETE", f"experiments/{_quote_path_segment(name)}")

    def _send_batches(self, resource: str, payloads: Iterable[object]) -> WriteReceipt:
        """Post an iterable of payloads, or a single one, and return the sum of the receipts."""
        totals = {"accepted": 0, "duplicates": 0, "ignored": 0}
        for batch in _encode_batches([payloads] if isinstance(payloads, dict) else payloads):
            receipt = self._send_request("POST", resource, {resource: batch})
            totals = {name: total + receipt[name] for name, total in totals.items()}
        return cast("WriteReceipt", totals)

    def _send_request(self, method: str, path: str, body: object = None) -> Any:
        content = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": "application/json"}
        response = self._http_client.request(method, f"/v1/{path}", content=content, headers=headers)
        if response.is_client_error and response.headers.get("content-type") == "application/json":
            raise _parse_error_response(response)
        return response.raise_for_status().json()


def _encode_batches(payloads: Iterable[object]) -> Iterator[list[msgspec.Raw]]:
    """Encode `payloads` as JSON, in lists of at most `_BATCH_SIZE` payloads and `_BATCH_BYTES` bytes."""
    batch: list[msgspec.Raw] = []
    batch_bytes = 0
    for encoded_payload in map(msgspec.json.encode, payloads):
        if len(batch) == _BATCH_SIZE or (batch and batch_bytes + len(encoded_payload) > _BATCH_BYTES):
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(msgspec.Raw(encoded_payload))
        batch_bytes += len(encoded_payload)
    if batch:
        yield batch


def _parse_error_response(response: httpx.Response) -> LimnerError:
    body = response.json()
    detail = body["detail"]
    if not isinstance(detail, str):
        detail = "\n".join(map(_format_field_error, detail))
    if response.status_code in _KEY_ERROR_STATUSES:
        return InvalidParameterError(Verbatim(detail), parameter="key")
    # A server of an earlier version sends no code.
    default_type = NotFoundError if response.status_code == httpx.codes.NOT_FOUND else InvalidInputError
    error_type = _ERROR_TYPES_BY_CODE.get(body.get("code"), default_type)
    return error_type(Verbatim(detail))


def _format_field_error(field_error: Mapping[str, Any]) -> str:
    """Format a validation error. Its location starts with the part of the request, such as "body", which is omitted."""
    field_path = field_error["loc"][1:]
    return f"{', '.join(field_path)}: {field_error['msg']}"


def _quote_path_segment(value: str) -> str:
    """Percent-encode an id for a URL path. Dots are encoded too, so that the id ".." is not a relative path."""
    return quote(str(value), safe="").replace(".", "%2E")
