"""The log of the running service, which must never contain user ids, rules or request data."""

import logging
import traceback
from typing import Any

from limner import serving
from limner.common.i18n import Interface, Renderer, Text

service_logger = logging.getLogger("limner.service")
"""The logger for operator messages of the server and the console. Its messages must not quote request data."""

_LINE_FORMAT = "%(asctime)s %(levelname)s %(message)s"
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"
_RENDERER = Renderer(interface=Interface.CLI)


class RedactingFormatter(logging.Formatter):
    """Logs the traceback and type of an exception, but not its message, which may quote a request."""

    def formatException(self, exception_info: Any) -> str:  # noqa: N802 - overrides logging.Formatter
        exception_type, _, exception_traceback = exception_info
        return "".join(traceback.format_tb(exception_traceback)) + str(exception_type.__name__)

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802 - overrides logging.Formatter
        if isinstance(record.msg, Text):
            record.message = record.msg.render(_RENDERER)
        return super().formatMessage(record)


LOGGING_CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"redacting": {"()": RedactingFormatter, "fmt": _LINE_FORMAT, "datefmt": _TIME_FORMAT}},
    "handlers": {
        "stderr": {"class": "logging.StreamHandler", "formatter": "redacting"},
        "discard": {"class": "logging.NullHandler"},
    },
    "loggers": {
        "uvicorn": {"handlers": ["stderr"], "level": "WARNING", "propagate": False},
        # The notes of other packages are meant for a terminal user, and quote rules and ids.
        "limner": {"handlers": ["discard"], "level": "INFO", "propagate": False},
        serving.__name__: {"handlers": ["stderr"]},
        service_logger.name: {"handlers": ["stderr"]},
    },
}
"""The `logging.config.dictConfig` settings of every process of the service."""
