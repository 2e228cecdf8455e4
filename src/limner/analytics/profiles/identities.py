"""Formats the identity of a user: their identity keys, the links between those keys, and manual overrides.

`ProfileReader` describes the identity table.
"""

from collections.abc import Callable, Iterable
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import ContextMessage, Message, Text
from limner.data.events.record import IDENTITY_ROLES
from limner.data.identity.graph import IdStatus
from limner.data.identity.masking import mask_contact_details, match_private_keys


def format_keys(keys: pa.Array, reveal: bool) -> list[str]:
    """Return identity keys sorted by role and value, with contact details masked unless `reveal` is set."""
    displayed_keys = keys if reveal else pc.if_else(match_private_keys(keys), mask_contact_details(keys), keys)
    return sorted(displayed_keys.to_pylist(), key=lambda key: (IDENTITY_ROLES.index(key.partition(":")[0]), key))


def select_overrides(
    overrides: Iterable[tuple[bool, str, str | None]], keys: pa.ChunkedArray, reveal: bool
) -> list[dict[str, Any]]:
    """Return the manual merges and splits among `overrides` that involve any of `keys`."""
    key_set = set(keys.to_pylist())
    return [
        {
            "ruling": "merge" if is_merge else "split",
            "ids": format_keys(pa.array(key_pair, pa.string()).drop_null(), reveal),
        }
        for is_merge, *key_pair in overrides
        if not key_set.isdisjoint(key_pair)
    ]


def list_links(
    identities: pa.Table,
    links: pa.Table,
    key_row_indices: pa.Array,
    *,
    compute_erased_mask: Callable[[pa.Array], pa.BooleanArray],
    timezone: str,
    reveal: bool,
) -> list[dict[str, Any]]:
    """Return the identity links that involve some keys, oldest first, except those to erased users.

    Args:
        identities: The snapshot's identity table.
        links: The snapshot's link table. `first` and `second` are row indices of `identities`.
        key_row_indices: The rows of `identities` whose links to return.
        compute_erased_mask: Returns whether each canonical user id belongs to an erased user.
        timezone: The time zone of `since` in the result.
        reveal: Whether to unmask email addresses and phone numbers.
    """
    involves_key = pc.or_(pc.is_in(links["first"], key_row_indices), pc.is_in(links["second"], key_row_indices))
    results = []
    for link in links.filter(involves_key).sort_by("since").to_pylist():
        endpoints = identities.take([link["first"], link["second"]])
        if compute_erased_mask(endpoints["person"]).true_count:
            continue
        results.append(
            {
                "ids": format_keys(endpoints["key"], reveal),
                "since": link["since"] and link["since"].astimezone(ZoneInfo(timezone)),
                "source": link["source"],
                "outcome": _describe_link_outcome(endpoints.to_pydict(), is_shared_device=link["held"]),
            }
        )
    return results


def _describe_link_outcome(endpoints: dict[str, list[Any]], is_shared_device: bool) -> Text:
    """Return whether a link merged its two `endpoints` in the identity table, and if not, why."""
    first_user_id, second_user_id = endpoints["person"]
    if first_user_id is not None and first_user_id == second_user_id:
        return ContextMessage("identity link", "joined")
    if IdStatus.OVERLINKED in endpoints["status"]:
        return Message("ignored: an id is linked to implausibly many other ids")
    if is_shared_device:
        return Message("not joined: several people share the device")
    return Message("not joined: split manually, or the chain of links is too long")
