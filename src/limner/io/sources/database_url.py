"""Separates the credentials in a database URL from the parts that may be shown and stored."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote, unquote_plus

from limner.common.i18n import Message
from limner.errors import InvalidInputError

_SECRET_KEY_PATTERN = r"\w*(?:pass|pwd|secret|token|key|credential|signature)\w*"
_SECRET_VALUE_PATTERN = rf"(?i){_SECRET_KEY_PATTERN}\s*=\s*(?:\{{((?:[^}}]|}}}})*)}}|'([^']*)'|([^&;]*))"
_CONNECTION_STRING_PATTERN = r"(?i)://|(^|[\s;?&])(pwd|password)\s*=|^[^/\\:]{2,}:.+@[^@]+[:/]"

# A password and a parameter may both contain "@", so the user information is the shortest that leaves a valid rest.
_URL_PATTERN = (
    r"(?s)(?P<scheme>[\w+]+://)(?:(?P<user_information>.*?)@)??"
    r"(?P<location>/[^?]*|(?:[\w.%,-]|\\|\[[\da-fA-F:.]+\])*(?::\d+)?(?:/[^?@;&=]*)?)"
    r"(?P<parameters>[?;][\w .-]+=.*)?"
)


@dataclass(frozen=True, repr=False)
class DatabaseUrl:
    """A connection URL.

    Attributes:
        redacted: The scheme, host and database, without the user information and the parameters.
        escaped: The whole URL for SQLAlchemy, in which "@" occurs only after the user information.
        secrets: Every spelling of the passwords and tokens in the URL.
    """

    redacted: str
    escaped: str
    secrets: frozenset[str]

    @classmethod
    def from_text(cls, url: str) -> "DatabaseUrl":
        """Parse `url`, whose password need not be percent-encoded.

        Raises:
            InvalidInputError: If it is not a URL. The message does not repeat it.
        """
        match = re.fullmatch(_URL_PATTERN, url.strip())
        if not match:
            raise InvalidInputError(
                Message("The input is neither a file nor a valid database URL. It is not shown, to protect passwords."),
                hint=Message("Use the form {example}", example="postgresql://USER:PASSWORD@HOST:PORT/DATABASE"),
            )
        scheme, user_information, location, parameters = match.groups("")
        secrets = {user_information.partition(":")[2]}
        for text in (parameters, unquote_plus(parameters)):  # An ODBC string is percent-encoded as one parameter.
            secrets.update(*re.findall(_SECRET_VALUE_PATTERN, text))
        secrets |= {decode(secret) for secret in secrets for decode in (unquote, unquote_plus)}
        secrets |= {repr(secret)[1:-1] for secret in secrets}
        authority = user_information and user_information.replace("@", "%40") + "@"
        escaped_url = scheme + authority + location + parameters.replace("@", "%40")
        return cls(scheme + location, escaped_url, frozenset(secrets - {""}))

    def redact_text(self, text: str) -> str:
        """Return `text`, such as a driver's error message, with every secret replaced."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def redact_connection_string(text: str) -> str:
    """Return a connection string without its credentials: the redacted form of a URL, or else a placeholder."""
    try:
        return DatabaseUrl.from_text(text).redacted
    except InvalidInputError:
        return "***"


def is_connection_string(location: str) -> bool:
    """Return whether `location` is no path but a URL, or an ODBC or libpq string that may contain a password."""
    # Unlike `Path.exists`, `os.path.exists` accepts a string of any length.
    return bool(re.search(_CONNECTION_STRING_PATTERN, location)) and not os.path.exists(location)  # noqa: PTH110
