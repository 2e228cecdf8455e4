"""Temporary storage for uploaded files until they are imported."""

import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

from limner.common.i18n import Message
from limner.errors import InvalidInputError
from limner.storage.catalog import Catalog

MAX_UPLOAD_FILES = 100

_MAX_PENDING_UPLOADS = 10
_MAX_FILE_NAME_LENGTH = 60
_FILE_NAME_PUNCTUATION = " .-+()（）"
_TOKEN_BYTES = 8


class _PendingUpload(NamedTuple):
    path: Path
    erasure_count: int
    """The number of user erasures that had started when the file was uploaded."""


class UploadStore:
    """Holds uploaded files by token.

    An erasure cannot rewrite these raw files, so it invalidates every upload that precedes it.
    """

    def __init__(self, workspace_path: Path) -> None:
        self._catalog = Catalog(workspace_path)
        self._directory = TemporaryDirectory(prefix="limner-uploads-")
        self._uploads: dict[str, _PendingUpload] = {}

    def close(self) -> None:
        """Delete all uploads."""
        self._directory.cleanup()

    def save_upload(self, files: Sequence[tuple[str, IO[bytes]]]) -> str:
        """Store files, each given as its name and content, and return a token. It evicts the oldest uploads.

        A file keeps its name, which determines its format and identifies it in the import audit. Several files are
        stored in a directory that is named after them, and are imported together.
        """
        erasure_count = self._count_started_erasures()
        token = secrets.token_hex(_TOKEN_BYTES)
        file_names = [_sanitize_file_name(file_name) for file_name, _ in files]
        directory = Path(self._directory.name, token)
        if len(files) > 1:
            directory /= _sanitize_file_name(" + ".join(file_name.partition(".")[0] for file_name in file_names))
        directory.mkdir(parents=True)
        for position, (file_name, (_, content)) in enumerate(zip(file_names, files, strict=True), start=1):
            path = directory / file_name
            while path.exists():
                path = path.with_name(f"({position}) {path.name}")
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
        self._uploads[token] = _PendingUpload(directory if len(files) > 1 else path, erasure_count)
        for evicted_token in list(self._uploads)[:-_MAX_PENDING_UPLOADS]:
            self.delete_upload(evicted_token)
        return token

    def get_upload_path(self, token: str) -> Path:
        """Return the path of an upload.

        Raises:
            InvalidInputError: If `token` is unknown, or a user was erased after the upload.
        """
        upload = self._uploads.get(token)
        if upload is None or upload.erasure_count < self._count_started_erasures():
            raise InvalidInputError(Message("This upload has expired."), hint=Message("Upload the file again."))
        return upload.path

    def delete_upload(self, token: str) -> None:
        """Delete an upload, if it exists."""
        if upload := self._uploads.pop(token, None):
            shutil.rmtree(upload.path.parent, ignore_errors=True)

    def delete_uploads_predating_erasure(self) -> None:
        """Delete the uploads that may contain a user who has since been erased."""
        for token, upload in list(self._uploads.items()):
            if upload.erasure_count < self._count_started_erasures():
                self.delete_upload(token)

    def _count_started_erasures(self) -> int:
        return self._catalog.count_erasures().started


def _sanitize_file_name(file_name: str) -> str:
    """Return a safe base name. A long name is truncated at the start, which preserves its extension."""
    base_name = PureWindowsPath(file_name).name  # This splits on both kinds of slash.
    safe_characters = [
        character if character.isalnum() or character in _FILE_NAME_PUNCTUATION else "_" for character in base_name
    ]
    return "".join(safe_characters[-_MAX_FILE_NAME_LENGTH:]).strip(" .") or "upload"
