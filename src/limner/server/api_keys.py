"""Issues and verifies API keys.

Only hashes are stored. The keys are long and random, so an unsalted SHA-256 hash protects them.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Mapping
from enum import StrEnum

from limner.common.i18n import Message, join_list
from limner.errors import ConfigurationError
from limner.storage.event_queue import EventQueue

_KEY_ENTROPY_BYTES = 24


class KeyScope(StrEnum):
    """What an API key may do. The values are stored with the key hashes."""

    ADMIN = "admin"
    """Every route."""
    RECOMMENDATIONS = "lists"
    """Requesting recommendations, sending events and reading metrics."""


ENVIRONMENT_VARIABLES_BY_SCOPE = {KeyScope.ADMIN: "LIMNER_API_KEY", KeyScope.RECOMMENDATIONS: "LIMNER_LISTS_KEY"}


class ApiKeyVerifier:
    """Finds the scope of a presented key. A key in the environment replaces the stored key of its scope.

    Args:
        stored_scopes: The scope of each stored key, by hash.

    Raises:
        ConfigurationError: If two scopes have the same key in the environment.
    """

    def __init__(self, stored_scopes: Mapping[str, str]) -> None:
        environment_keys = read_environment_keys()
        self._scopes_by_hash = {
            key_hash: scope for key_hash, scope in stored_scopes.items() if scope not in environment_keys
        }
        self._scopes_by_hash |= {_hash_key(key.encode()): scope for scope, key in environment_keys.items()}

    def list_key_hashes(self) -> list[str]:
        """Return the hashes of all valid keys, in ascending order."""
        return sorted(self._scopes_by_hash)

    def get_scope(self, authorization: bytes) -> str | None:
        """Return the scope of the bearer token in an Authorization header, or None if it is not a valid key."""
        scheme, _, key = authorization.partition(b" ")
        presented_hash = _hash_key(key.strip())
        # Every hash is compared in constant time, so that the timing reveals nothing about the keys.
        scopes = [
            scope for key_hash, scope in self._scopes_by_hash.items() if hmac.compare_digest(key_hash, presented_hash)
        ]
        return scopes[0] if scopes and scheme.lower() == b"bearer" else None


def read_environment_keys() -> dict[str, str]:
    """Return the keys that are set in the environment, by scope, or raise `ConfigurationError` if two are equal."""
    keys = {
        scope.value: key
        for scope, name in ENVIRONMENT_VARIABLES_BY_SCOPE.items()
        if (key := os.environ.get(name, "").strip())
    }
    if len(set(keys.values())) < len(keys):
        raise ConfigurationError(
            Message("{variables} are the same.", variables=join_list(ENVIRONMENT_VARIABLES_BY_SCOPE.values(), "and")),
            hint=Message("Set a different key in each."),
        )
    return keys


def issue_api_keys(event_queue: EventQueue, replace_existing: bool) -> dict[str, str]:
    """Create a key for each scope that has none, either stored or in the environment.

    Args:
        event_queue: Stores the hashes.
        replace_existing: Whether to revoke all stored keys first.

    Returns:
        The new keys, by scope. They cannot be recovered later.
    """
    stored_scopes = {} if replace_existing else event_queue.read_api_keys()
    covered_scopes = {*stored_scopes.values(), *read_environment_keys()}
    new_keys = {
        scope.value: f"limner-{scope}-{secrets.token_urlsafe(_KEY_ENTROPY_BYTES)}"
        for scope in KeyScope
        if scope not in covered_scopes
    }
    if new_keys or replace_existing:
        new_scopes = {_hash_key(key.encode()): scope for scope, key in new_keys.items()}
        event_queue.replace_api_keys(stored_scopes | new_scopes)
    return new_keys


def _hash_key(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
