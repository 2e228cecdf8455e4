"""The console's URLs, message renderers and Jinja environments."""

import re
from collections.abc import Iterable
from functools import cache
from urllib.parse import urlencode

from jinja2 import Environment

from limner import __version__
from limner.analytics.report.templating import PLOTLY_SCRIPT_PATH, create_template_environment
from limner.common.i18n import ContextMessage, Interface, Message, Renderer
from limner.labels.expressions.formatting import format_condition, format_literal
from limner.server.console.authentication import CONSOLE_PATH_PREFIX

# The control or page that stands for each option keyword and command name. Hints that name any other are omitted.
CONTROL_TITLES = {
    "actions": Message("Action codes"),
    "baskets": Message("One basket per line"),
    "columns": Message("Column roles"),
    "currency": Message("Currency"),
    "decimal": Message("Decimal separator"),
    "encoding": Message("Encoding"),
    "exchange_rates": Message("Exchange rates"),
    "exclude_items": Message("Items to exclude"),
    "kind": Message("File contents"),
    "overlap": Message("Rows that are also in another file"),
    "sheet": Message("Worksheet"),
    "source_profile": Message("Source profile"),
    "source_timezone": Message("Time zone of the file"),
    "table": Message("Database table"),
    "time_format": Message("Date format"),
    "timezone": Message("Time zone"),
    "window": Message("Window (days)"),
    "year": Message("Year, if dates lack one"),
    "build": ContextMessage("button", "Build"),
    "items": ContextMessage("page", "Items"),
    "labels": ContextMessage("page", "Labels"),
    "stop_experiment": Message("Stop experiment"),
}


def build_url(path: str, /, **query: object) -> str:
    """Return the URL of a console path. A list becomes a repeated parameter; None and "" are omitted."""
    parameters = []
    for name, value in query.items():
        values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        parameters += [(name, element) for element in values if element not in (None, "")]
    url = CONSOLE_PATH_PREFIX + path
    return f"{url}?{urlencode(parameters)}" if parameters else url


def create_renderer(locale: str) -> Renderer:
    """Return the renderer of messages for console pages in `locale`."""
    return Renderer(locale, Interface.CONSOLE, CONTROL_TITLES)


@cache
def get_template_environment(locale: str) -> Environment:
    """Return the cached Jinja environment for console pages in `locale`."""
    environment = create_template_environment(create_renderer(locale), __package__)
    environment.globals |= {
        "build_url": build_url,
        "format_condition": format_condition,
        "format_literal": format_literal,
        "limner_version": __version__,
        "plotly_style_ids": _find_plotly_style_ids(),
    }
    return environment


def _find_plotly_style_ids() -> list[str]:
    """Return the ids of the inline style sheets that Plotly adds for maps.

    They would violate the content security policy. Plotly skips each one if the page has an element with its id.
    """
    return re.findall(r'createElement\("style"\);\w+\.id="(\w+)"', PLOTLY_SCRIPT_PATH.read_text("utf-8"))
