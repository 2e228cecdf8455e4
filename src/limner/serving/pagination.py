"""Pagination cursors.

A cursor lists the CRC-32 checksums of the item ids on earlier pages. It refers to no server state, so it stays valid
across workers, new events and snapshots.
"""

import base64
import binascii
import struct
from collections.abc import Sequence
from contextlib import suppress
from zlib import crc32

from limner.common.i18n import Message
from limner.errors import InvalidParameterError

CHECKSUM_BYTES = 4
MAX_PAGINATED_ITEMS = 1000


def decode_cursor(cursor: str) -> bytes:
    """Decode a cursor into the big-endian checksums of the items that were already returned.

    Raises:
        InvalidParameterError: If `cursor` is not URL-safe Base64 of a multiple of `CHECKSUM_BYTES` bytes.
    """
    with suppress(binascii.Error, ValueError):
        checksums = base64.b64decode(cursor, altchars=b"-_", validate=True)
        if len(checksums) % CHECKSUM_BYTES == 0:
            return checksums
    raise InvalidParameterError(
        Message("The cursor is invalid."),
        hint=Message('Pass the "next" field of the previous page.'),
        parameter="cursor",
        value=cursor,
    )


def encode_cursor(previous_checksums: bytes, item_ids: Sequence[str]) -> str | None:
    """Return the cursor that follows a page of `item_ids`, or None once `MAX_PAGINATED_ITEMS` have been returned."""
    checksums = previous_checksums + struct.pack(f">{len(item_ids)}I", *map(crc32, map(str.encode, item_ids)))
    if len(checksums) >= CHECKSUM_BYTES * MAX_PAGINATED_ITEMS:
        return None
    return base64.urlsafe_b64encode(checksums).decode()
