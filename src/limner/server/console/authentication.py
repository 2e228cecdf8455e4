"""Console sessions, sign-in links and request size limits."""

import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

from itsdangerous import BadSignature, TimestampSigner

from limner.common.filesystem import replace_atomically
from limner.common.i18n import Command, Message
from limner.common.time_units import SECONDS_PER_HOUR, SECONDS_PER_MINUTE
from limner.storage.directory import WorkspaceDirectory

CONSOLE_PATH_PREFIX = "/console"
SIGN_IN_LINK_TTL_MINUTES = 30
SESSION_TTL_HOURS = 12
MAX_UPLOAD_BYTES = 2**31
MAX_FORM_BYTES = 2**18
FORM_TOO_LARGE_MESSAGE = Message("The form exceeds the limit of {limit} KB.", limit=MAX_FORM_BYTES // 2**10)
UPLOAD_TOO_LARGE_MESSAGE = Message(
    "The file exceeds the upload limit of {limit} GB. Import it on the server with {command}.",
    limit=MAX_UPLOAD_BYTES // 2**30,
    command=Command("ingest on the server", cli="limner ingest"),
)

_MAX_SESSIONS = 1000
_LINK_SECRET_BYTES = 32
_COOKIE_NAME_DIGEST_LENGTH = 8
_LINK_PAYLOAD = "in"  # Arbitrary but not empty: only the signature and its timestamp matter.


@dataclass(frozen=True)
class ConsoleSession:
    """A signed-in browser.

    Attributes:
        csrf_token: The CSRF token that every POST must carry. `SameSite` is not enough, because cookies treat another
            port of the same host as the same site.
        expires_at_seconds: The expiry time, in seconds since the Unix epoch.
    """

    csrf_token: str = field(default_factory=secrets.token_urlsafe)
    expires_at_seconds: float = field(default_factory=lambda: time.time() + SESSION_TTL_HOURS * SECONDS_PER_HOUR)


class SessionStore:
    """The sessions of one workspace. They are held in memory, so a restart signs everyone out.

    Attributes:
        cookie_name: The name of the session cookie. It depends on the workspace, because consoles on different ports
            of one host share their cookies.
    """

    def __init__(self, workspace_path: Path) -> None:
        self._workspace_path = workspace_path
        self._sessions: dict[str, ConsoleSession] = {}
        path_digest = hashlib.sha256(bytes(workspace_path.resolve())).hexdigest()
        self.cookie_name = f"limner-{path_digest[:_COOKIE_NAME_DIGEST_LENGTH]}"

    def is_valid_link_token(self, token: str) -> bool:
        """Return whether `token` is from an unexpired sign-in link of this workspace."""
        link_signer = _create_link_signer(self._workspace_path)  # Another service may have rotated the secret.
        try:
            return bool(link_signer.unsign(token, max_age=SIGN_IN_LINK_TTL_MINUTES * SECONDS_PER_MINUTE))
        except (BadSignature, UnicodeError):
            return False

    def create_session(self) -> str:
        """Start a session and return its id, evicting the oldest session if the store is full."""
        session_id = secrets.token_urlsafe()
        self._sessions[session_id] = ConsoleSession()
        if len(self._sessions) > _MAX_SESSIONS:
            oldest_session_id = next(iter(self._sessions))
            del self._sessions[oldest_session_id]
        return session_id

    def find_session(self, session_id: str | None) -> ConsoleSession | None:
        """Return the session with this id, or None if it is unknown or expired."""
        session = self._sessions.get(session_id or "")
        return session if session and time.time() < session.expires_at_seconds else None

    def delete_session(self, session_id: str | None) -> None:
        """End the session with this id, if there is one."""
        self._sessions.pop(session_id or "", None)


def create_sign_in_link(workspace_path: Path, base_url: str) -> str:
    """Return a temporary sign-in URL for the service at `base_url`.

    Raises:
        LimnerError: If `workspace_path` is not a valid workspace.
    """
    WorkspaceDirectory(workspace_path).require_workspace()
    token = _create_link_signer(workspace_path).sign(_LINK_PAYLOAD).decode()
    return f"{base_url.rstrip('/')}{CONSOLE_PATH_PREFIX}/sign-in?token={token}"


def rotate_link_secret(workspace_path: Path, key_hashes: list[str], force: bool) -> None:
    """Revoke all sign-in links if `force` is set, or if the API keys differ from those of the previous start.

    The file holds the secret, followed by an HMAC of the keys that it belongs to once the service has started.
    """
    secret, stored_digest = _load_link_secret(workspace_path)
    keys_text = " ".join(key_hashes).encode()
    if force or stored_digest not in (b"", hmac.digest(secret, keys_text, "sha256")):
        secret = secrets.token_bytes(_LINK_SECRET_BYTES)
    _store_link_secret(workspace_path, secret, hmac.digest(secret, keys_text, "sha256"))


def _create_link_signer(workspace_path: Path) -> TimestampSigner:
    secret, _keys_digest = _load_link_secret(workspace_path)
    return TimestampSigner(secret, salt="console", digest_method=hashlib.sha256)


def _load_link_secret(workspace_path: Path) -> tuple[bytes, bytes]:
    """Return the secret and the digest of its API keys. A missing or truncated secret is replaced with a new one."""
    path = WorkspaceDirectory(workspace_path).console_secret_path
    content = path.read_bytes() if path.exists() else b""
    if len(content) < _LINK_SECRET_BYTES:
        content = secrets.token_bytes(_LINK_SECRET_BYTES)
        _store_link_secret(workspace_path, content, keys_digest=b"")
    return content[:_LINK_SECRET_BYTES], content[_LINK_SECRET_BYTES:]


def _store_link_secret(workspace_path: Path, secret: bytes, keys_digest: bytes) -> None:
    with replace_atomically(WorkspaceDirectory(workspace_path).console_secret_path, is_private=True) as temporary_path:
        temporary_path.write_bytes(secret + keys_digest)
