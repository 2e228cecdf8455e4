"""Splits JSON that is not one record per line into records, one block at a time.

Such a file is an array of records, indented records one after another, or API responses that wrap an array of records.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.errors import InvalidInputError, LimitExceededError
from limner.io.schema.column_names import EVENT_COLUMN_NAMES, normalize_name
from limner.io.schema.identity_names import ID_COLUMN_NAMES
from limner.io.sources.source import RowBatch
from limner.io.sources.text import TextFile, translate_decoding_errors

MAX_RECORD_BYTES = 16 * 2**20

_BLOCK_BYTES = 16 * 2**20
_KEY_LOOKBEHIND_BYTES = 256
_WRAPPER_KEY_PATTERN = re.compile(
    rb'"(orders|charges|payments|transactions|events|batch|data|results|records|rows|list|edges|nodes)"\s*:\s*\[\s*\{'
)
_CONNECTION_KEYS = (b"edges", b"nodes")
_TRAILING_KEY_PATTERN = re.compile(rb'"([^"]*)"\s*:?\s*$')
_RECORD_NAME_GROUPS = (*ID_COLUMN_NAMES.values(), EVENT_COLUMN_NAMES["order"], ("id",))
_RECORD_KEYS = {name for groups in _RECORD_NAME_GROUPS for name in " ".join(groups).split()}
"""An object with one of these keys describes a user or an order, so it is no mere wrapper."""

_IS_STRUCTURAL = np.isin(np.arange(256), list(b'"{}[],:'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"{[")] = 1
_DEPTH_CHANGES[list(b"}]")] = -1


@dataclass(frozen=True)
class RecordLocation:
    """Where the records of a JSON document are.

    Attributes:
        depth: The number of arrays and objects that enclose a record.
        array_key: The key of the array of records in a wrapper object.
    """

    depth: int
    array_key: bytes | None = None


@dataclass(frozen=True)
class _Tokens:
    """The brackets, commas and colons outside strings: their byte offsets, their bytes, and the depth after each."""

    offsets: NDArray[np.intp]
    characters: NDArray[np.uint8]
    depths: NDArray[np.int32]


def locate_records(head: str) -> RecordLocation | None:
    """Find the records from the start of a file. Return None if there is one per line."""
    if head.lstrip().startswith("["):
        return RecordLocation(depth=1)
    is_indented = re.match(r"\s*\{\s*\n", head) is not None
    return _locate_wrapped_records(head.encode()) or (RecordLocation(depth=0) if is_indented else None)


def _locate_wrapped_records(head: bytes) -> RecordLocation | None:
    match = _WRAPPER_KEY_PATTERN.search(head)
    if match is None:
        return None
    tokens = _find_tokens(head, initial_depth=0)
    document_end = min(tokens.offsets[tokens.depths == 0][:1], default=len(head))
    array_offset = head.index(b"[", match.start())
    preceding_characters = tokens.characters[tokens.offsets < array_offset].tobytes()
    is_inside_array = preceding_characters.count(b"[") != preceding_characters.count(b"]")
    if array_offset > document_end or is_inside_array or array_offset not in tokens.offsets:
        return None
    depth = int(tokens.depths[tokens.offsets == array_offset][0])
    is_outer_key = (tokens.characters == ord(":")) & (tokens.depths < depth) & (tokens.offsets < document_end)
    outer_keys = [_find_key_before(head, offset) for offset in tokens.offsets[is_outer_key].tolist()]
    if _RECORD_KEYS.intersection(normalize_name(key.decode(errors="replace")) for key in outer_keys):
        return None
    if match[1] in _CONNECTION_KEYS and b"orders" not in outer_keys:  # The lines of one GraphQL order.
        return None
    return RecordLocation(depth, match[1])


def read_record_batches(file: TextFile, location: RecordLocation) -> Iterator[RowBatch]:
    """Read the JSON text of each record as the column `line`. Records are numbered from 1.

    Raises:
        InvalidInputError: If the brackets of the document are unbalanced.
        LimitExceededError: If a record exceeds `MAX_RECORD_BYTES`.
    """
    splitter = _RecordSplitter(file.name, location)
    record_count = 0
    with translate_decoding_errors(file.name, file.encoding), file.open_stream() as raw_stream:
        stream = pa.transcoding_input_stream(raw_stream, file.encoding, "utf-8")
        while block := stream.read(_BLOCK_BYTES):
            if len(records := splitter.split_block(block)):
                yield RowBatch(pa.table({"line": records}), record_count + 1 + np.arange(len(records)))
                record_count += len(records)
    if not splitter.is_complete():
        raise InvalidInputError(
            Message(
                "{source} is not valid JSON: its brackets or quotes are unbalanced after record {count:,}.",
                source=file.name,
                count=record_count,
            ),
            hint=Message("It may be truncated. Export the file again."),
        )


class _RecordSplitter:
    """Cuts a document after each delimiter of its records. The text after the last cut waits for the next block."""

    def __init__(self, source_name: str, location: RecordLocation) -> None:
        self._source_name = source_name
        self._location = location
        self._pending_text = b""
        self._depth = 0
        self._is_in_records = location.depth == 0

    def is_complete(self) -> bool:
        tokens = _find_tokens(self._pending_text, self._depth)
        if self._location.array_key is None:
            return self._depth == 0 and not self._pending_text.strip()
        return len(tokens.depths) > 0 and tokens.depths[-1] == 0

    def split_block(self, block: bytes) -> pa.Array:
        text = self._pending_text + block
        tokens = _find_tokens(text, self._depth)
        record_depth = self._location.depth
        changes = _DEPTH_CHANGES[tokens.characters]
        if record_depth:
            is_first_or_next = (changes > 0) | (tokens.characters == ord(","))
            is_cut = is_first_or_next & (tokens.depths == record_depth)
            is_cut |= (changes < 0) & (tokens.depths == record_depth - 1)
        else:
            is_cut = (changes < 0) & (tokens.depths == 0)
        cut_offsets = tokens.offsets[is_cut]
        bounds = np.concatenate([[0], cut_offsets + 1]).astype(np.int32)
        if np.diff(bounds, append=len(text)).max() > MAX_RECORD_BYTES:
            raise LimitExceededError(
                Message("{source} has a row larger than 16 MB, or an unclosed quote.", source=self._source_name)
            )
        self._pending_text = text[bounds[-1] :]
        if len(cut_offsets):
            self._depth = int(tokens.depths[is_cut][-1])

        segments = pa.Array.from_buffers(pa.binary(), len(cut_offsets), [None, *map(pa.py_buffer, (bounds, text))])
        if record_depth:
            is_record = self._find_records(text, cut_offsets, changes[is_cut])
            segments = pc.binary_replace_slice(segments.filter(is_record), -1, MAX_RECORD_BYTES, b"")
        records = pc.utf8_trim(segments.cast(pa.string()), " \t\r\n\ufeff")
        return records.filter(pc.not_equal(records, ""))

    def _find_records(self, text: bytes, cut_offsets: NDArray[np.intp], changes: NDArray[np.int8]) -> NDArray[np.bool_]:
        """Return which of the segments that end at `cut_offsets` are elements of an array of records."""
        is_record = np.zeros(len(cut_offsets), bool)
        start = 0
        for index in np.flatnonzero(changes).tolist():
            is_record[start : index + 1] = self._is_in_records
            start = index + 1
            offset = int(cut_offsets[index])
            array_key = self._location.array_key
            self._is_in_records = text[offset] == ord("[") and array_key in (None, _find_key_before(text, offset))
        is_record[start:] = self._is_in_records
        return is_record


def _find_tokens(text: bytes, initial_depth: int) -> _Tokens:
    """Find the structural characters of `text`, which must start outside a string."""
    data = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    offsets = np.flatnonzero(_IS_STRUCTURAL[data])
    is_quote = data[offsets] == ord('"')
    offsets = offsets[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    characters = data[offsets]
    return _Tokens(offsets, characters, initial_depth + np.cumsum(_DEPTH_CHANGES[characters], dtype=np.int32))


def _find_key_before(text: bytes, offset: int) -> bytes:
    match = _TRAILING_KEY_PATTERN.search(text[max(offset - _KEY_LOOKBEHIND_BYTES, 0) : offset])
    return match[1] if match else b""
