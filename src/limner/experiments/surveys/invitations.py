"""Turns a drawn sample into stored invitations and a table of links."""

import hashlib
import logging
import secrets
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.profiles.reader import ProfileReader
from limner.common.i18n import Message, Text, Verbatim
from limner.data.events.ids import find_sorted_index
from limner.data.identity.masking import create_fingerprinter
from limner.data.item_table import get_display_names, get_unique_name
from limner.experiments.surveys.sampling import SampledUser
from limner.serving.schemas import RecommendedItem
from limner.storage.snapshot_files import SnapshotTable
from limner.storage.surveys import SurveyInvitation

logger = logging.getLogger(__name__)

_TOKEN_BYTES = 16
_CONTACT_COLUMNS = ("name", "email", "phone")


class Invitee(NamedTuple):
    """A sampled user's identity key, with their recommendations in every arm."""

    user_key: str
    items_by_arm: list[list[RecommendedItem]]


def create_invitation(
    profiles: ProfileReader,
    survey_name: str,
    arm_names: list[str],
    user: SampledUser[Invitee],
    address: str,
    secret: bytes,
) -> SurveyInvitation:
    """Freeze the recommendations of the user's arm in an invitation with a new link, derived with `secret`."""
    items = user.payload.items_by_arm[user.arm_index]
    token_seed = secrets.token_hex(_TOKEN_BYTES)
    return SurveyInvitation(
        token_digest=hash_token(_derive_token(secret, token_seed)),
        token_seed=token_seed,
        address=address,
        survey_name=survey_name,
        user_key=user.payload.user_key,
        stratum=user.stratum if isinstance(user.stratum, Text) else Verbatim(user.stratum),
        stratum_size=user.stratum_size,
        arm=arm_names[user.arm_index],
        items=[item["item"] for item in items],
        titles=[_format_title(profiles, item) for item in items],
    )


def build_link_table(
    profiles: ProfileReader, invitations: list[SurveyInvitation], address: str | None, reveal: bool
) -> pa.Table:
    """Return `user`, `stratum`, `link` and any contact columns, for the invited users who are in the snapshot.

    Args:
        profiles: The snapshot.
        invitations: The invitations to list.
        address: The base URL of the links, instead of the one that they were drawn with.
        reveal: Whether to unmask email addresses and phone numbers.
    """
    id_table = profiles.get_table(SnapshotTable.IDS)
    user_keys = pa.array([invitation.user_key for invitation in invitations], pa.string())
    user_ids = id_table["person"].take(pc.index_in(user_keys, id_table["key"]))
    row_indices = pc.index_in(user_ids, profiles.get_column("user"))
    invitations = list(compress(invitations, row_indices.is_valid().to_pylist()))
    users = profiles.get_user_rows(np.asarray(row_indices.drop_null()), labels=[], reveal=reveal)

    secret = profiles.directory.catalog.get_secret()
    links = []
    for invitation in invitations:
        token = _derive_token(secret, invitation.token_seed or "")
        links.append(f"{(address or invitation.address).rstrip('/')}/survey/{token}")
    columns = {
        "user": users["user"],
        "stratum": pa.array([invitation.stratum for invitation in invitations], pa.string()),
        "link": pa.array(links, pa.string()),
    }
    contacts = {name: users[name] for name in users.column_names if name.casefold() in _CONTACT_COLUMNS}
    # The order of the draw would reveal the arms.
    return pa.table(columns | contacts).sort_by([("stratum", "ascending"), ("user", "ascending")])


def warn_about_untitled_items(sample: list[SampledUser[Invitee]]) -> None:
    """Log a warning if any respondent will see an item without a title."""
    untitled_items: set[str] = set()
    for user in sample:
        untitled_items.update(item["item"] for item in user.payload.items_by_arm[user.arm_index] if "title" not in item)
    if untitled_items:
        logger.warning(
            Message(
                "{count:,} recommended items have no title, so survey pages show their category and id. To fix that, "
                "import an items file with titles and draw the survey again.",
                count=len(untitled_items),
            )
        )


def _format_title(profiles: ProfileReader, item: RecommendedItem) -> str:
    """Return the item's title, or else "name (id)" if an attribute names it, because many items may share that name."""
    items = profiles.get_table(SnapshotTable.ITEMS)
    row_index = find_sorted_index(items["item"], item["item"])
    if row_index >= 0 and item.get("title") in (None, get_display_names(items)[row_index].as_py()):
        return get_unique_name(items, row_index)
    return item.get("title", item["item"])


def _derive_token(secret: bytes, token_seed: str) -> str:
    """Return a keyed hash of `token_seed`, so that the survey store alone reveals no link."""
    return create_fingerprinter(secret, _TOKEN_BYTES)(f"survey-link\0{token_seed}")


def hash_token(token: str) -> str:
    """Return the digest under which a token is stored. With 128 random bits, it needs no slow password hash."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
