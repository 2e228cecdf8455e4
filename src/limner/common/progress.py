"""Progress reporting: bars on a terminal's standard error, and events for an observer such as the console."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Protocol, TypeVar

T = TypeVar("T")

logger = logging.getLogger(__name__)

_BAR_DELAY_SECONDS = 0.5
_BAR_FORMAT = "{desc} {percentage:3.0f}% {bar:30} {elapsed}<{remaining}"
_UNKNOWN_TOTAL_BAR_FORMAT = "{desc} {elapsed}"


class ProgressObserver(Protocol):
    """Receives the progress of the work on one thread. Titles are `Text`, and fractions are from 0 to 1."""

    def update_stage(self, title: str, completed_fraction: float) -> None:
        """A stage of a multi-stage job starts, with `completed_fraction` of the whole job done."""

    def update_loop(self, title: str, completed_fraction: float) -> None:
        """An iteration of a loop ended, with `completed_fraction` of that loop done."""


_observer: ContextVar[ProgressObserver | None] = ContextVar("progress_observer", default=None)


@contextmanager
def observe_progress(observer: ProgressObserver) -> Iterator[None]:
    """Send the progress of the current thread to `observer` within the block."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def report_stage(title: str, completed_fraction: float) -> None:
    """Log the start of a stage at INFO level, and pass it to the current observer."""
    logger.info(title)
    if observer := _observer.get():
        observer.update_stage(title, completed_fraction)


def track_progress(steps: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Yield `steps`, reporting each to the current observer and to a progress bar if standard error is a terminal."""
    if total != 1 and sys.stderr and sys.stderr.isatty():
        from tqdm import tqdm

        bar_format = _BAR_FORMAT if total else _UNKNOWN_TOTAL_BAR_FORMAT
        steps = tqdm(steps, str(title), total, bar_format=bar_format, delay=_BAR_DELAY_SECONDS, leave=False)
    for completed_count, step in enumerate(steps, 1):
        yield step
        if total and (observer := _observer.get()):
            observer.update_loop(title, min(completed_count / total, 1))


@cache
def warn_once(warning: str) -> None:
    """Log `warning` the first time that this process passes it."""
    logger.warning(warning)
