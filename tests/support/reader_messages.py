"""Helpers for checking the messages of the readers."""

import pytest

from limner import LimnerError, read_events
from limner.common.i18n import Interface, Renderer


def render_for_cli(text):
    """Render a message as the command line shows it, with flags in place of Python keywords."""
    return Renderer(interface=Interface.CLI).render(text)


def capture_read_error(log, **options):
    """Assert that `read_events` fails, and return its error as the command line shows it."""
    with pytest.raises(LimnerError) as error_info:
        read_events(log, **options)
    return render_for_cli(error_info.value.description)
