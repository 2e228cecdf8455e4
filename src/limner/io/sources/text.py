"""Opens text files and detects their encoding."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from limner.common.i18n import Message, Option
from limner.errors import InvalidInputError, InvalidParameterError

HEAD_BYTES = 4 * 2**20

CANDIDATE_ENCODINGS = ("utf-8", "utf-16", "gb18030", "big5hkscs", "cp932", "cp949", "cp1251", "cp1252")

_MAX_SAMPLE_FIELDS = 5_000
_NON_ASCII_FIELD_PATTERN = re.compile(rb"(?<![^,;\t\r\n])[^,;\t\r\n\x80-\xff]*+[\x80-\xff][^,;\t\r\n]*")


@dataclass(frozen=True)
class TextFile:
    """A text file with a known encoding.

    Attributes:
        name: The name in messages.
        open_stream: Opens the bytes of the file.
        encoding: The canonical name of its Python codec.
        head: The decoded text of up to `HEAD_BYTES` bytes from the start, without a byte order mark.
        is_head_truncated: Whether the file continues after `head`.
    """

    name: str
    open_stream: Callable[[], pa.NativeFile]
    encoding: str
    head: str
    is_head_truncated: bool = False

    @property
    def encoding_title(self) -> str:
        """The encoding as users see it, such as "UTF-8"."""
        return self.encoding.upper()

    def get_head_lines(self, count: int) -> list[str]:
        """Return up to `count` lines of `head`, with their line endings."""
        return list(islice(io.StringIO(self.head, newline=""), count))


def open_text(name: str, open_stream: Callable[[], pa.NativeFile], encoding: str | None) -> TextFile:
    """Read the start of a text file, and detect its encoding if `encoding` is None."""
    with open_stream() as stream:
        head = stream.read(HEAD_BYTES)
    is_head_truncated = len(head) == HEAD_BYTES
    if is_head_truncated:
        head = _truncate_to_last_line(head)
    encoding = encoding or _detect_encoding(name, head)
    with translate_decoding_errors(name, encoding):
        encoding = codecs.lookup(encoding).name
        return TextFile(name, open_stream, encoding, head.decode(encoding).removeprefix("\ufeff"), is_head_truncated)


def _truncate_to_last_line(head: bytes) -> bytes:
    """Drop a trailing partial line, which may end in the middle of a character."""
    end = head.rfind(b"\n") + 1 or len(head)
    if end % 2 and head[end : end + 1] == b"\0":
        end += 1  # The second byte of a little-endian UTF-16 newline.
    return head[:end]


def select_detection_sample(head: bytes) -> bytes:
    """Return the fields of `head` that are not ASCII. Ids, numbers and dates would dilute the character statistics."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return head
    if head.isascii():
        return b""  # The pattern takes 20 ms per MB to find nothing.
    return b",".join(match[0] for match in islice(_NON_ASCII_FIELD_PATTERN.finditer(head), _MAX_SAMPLE_FIELDS))


def _detect_encoding(name: str, head: bytes) -> str:
    """Return the encoding of `head`. `benchmarks/text_encodings.py` measures the accuracy of the detector."""
    import chardet

    sample = select_detection_sample(head)
    encoding = chardet.detect(
        sample, include_encodings=CANDIDATE_ENCODINGS, compat_names=False, no_match_encoding="gb18030"
    )["encoding"]
    if encoding is None:
        raise InvalidInputError(
            Message("{source} is not text in an encoding that Limner detects.", source=name),
            hint=Message("If it is text in another encoding, specify it with {option}.", option=Option("encoding")),
            parameter="encoding",
        )
    return encoding


@contextmanager
def translate_decoding_errors(name: str, encoding: str) -> Iterator[None]:
    """Convert an unknown `encoding`, or bytes that are invalid in it, to an error that names the option."""
    try:
        yield
    except (KeyError, IndexError):
        raise
    except LookupError:
        raise InvalidParameterError(
            Message('There is no encoding "{encoding}".', encoding=encoding),
            hint=Message("Common encodings are utf-8, gbk, utf-16 and cp1252."),
            parameter="encoding",
            value=encoding,
        ) from None
    except UnicodeError:
        raise InvalidInputError(
            Message("{source} contains bytes that are not valid {encoding}.", source=name, encoding=encoding),
            hint=Message(
                "Specify its encoding, for example: {option}", option=Option("encoding", "gbk", is_example=True)
            ),
            parameter="encoding",
            value=encoding,
        ) from None
