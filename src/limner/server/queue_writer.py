"""Group commit: one thread per worker writes all pending requests in one transaction, so they share one fsync."""

import asyncio
import threading
from collections import deque

from limner.server.service_log import service_logger
from limner.serving.queue_records import WriteBatch
from limner.serving.schemas import WriteReceipt
from limner.serving.service import get_current_time_us
from limner.storage.event_queue import EventQueue, ServedPage

PendingWrite = tuple[WriteBatch, asyncio.Future[WriteReceipt]]
"""A batch, and the future that its request awaits."""

_IMPRESSION_FLUSH_INTERVAL_SECONDS = 0.2
_MAX_BUFFERED_PAGES = 100_000


class QueueWriter(threading.Thread):
    """Writes batches and impressions to the event queue.

    The thread starts each commit without waiting for the event loop, one iteration of which may serve many requests.
    Requests do not wait for their impressions to be stored, so a crash can lose the most recent ones.
    """

    def __init__(self, event_queue: EventQueue) -> None:
        super().__init__(daemon=True)
        self._event_queue = event_queue
        self._flush_requested = threading.Event()
        self._is_closing = False
        self._pending_writes: deque[PendingWrite] = deque()
        self._pending_pages: deque[ServedPage] = deque(maxlen=_MAX_BUFFERED_PAGES)

    async def write_batch(self, batch: WriteBatch) -> WriteReceipt:
        """Return the receipt once `batch` is durable, or raise `OSError` if it could not be stored."""
        loop = asyncio.get_running_loop()
        receipt: asyncio.Future[WriteReceipt] = loop.create_future()
        self._pending_writes.append((batch, receipt))
        # Wake the thread after the other requests of this loop iteration, so that they share the commit.
        loop.call_soon(self._flush_requested.set)
        return await receipt

    def log_impressions(self, served_page: ServedPage) -> None:
        """Buffer the impressions of a page for the next commit."""
        self._pending_pages.append(served_page)

    def close(self) -> None:
        """Write everything that is pending, and stop the thread."""
        self._is_closing = True
        self._flush_requested.set()
        self.join()

    def run(self) -> None:
        while not self._is_closing or self._pending_writes or self._pending_pages:
            self._flush_requested.wait(_IMPRESSION_FLUSH_INTERVAL_SECONDS)
            self._flush_requested.clear()
            writes = [self._pending_writes.popleft() for _ in range(len(self._pending_writes))]
            pages = [self._pending_pages.popleft() for _ in range(len(self._pending_pages))]
            stored_counts = self._commit_writes(writes, pages) if writes or pages else None
            if writes:
                _, first_receipt = writes[0]
                first_receipt.get_loop().call_soon_threadsafe(_resolve_receipts, writes, stored_counts)

    def _commit_writes(self, writes: list[PendingWrite], pages: list[ServedPage]) -> list[int] | None:
        """Return the number of new records of each write, or None if the transaction failed."""
        record_lists = [records for batch, _ in writes for records in (batch.records, batch.auxiliary_records)]
        try:
            stored_counts = self._event_queue.append_batches(record_lists, pages, get_current_time_us())
        except Exception as error:  # The thread must survive any failure, or later requests would never be answered.
            service_logger.error("The records of %d requests could not be stored: %s", len(writes), error)
            return None
        return stored_counts[::2]  # Each write has two counts, and the second is that of its auxiliary records.


def _resolve_receipts(writes: list[PendingWrite], stored_counts: list[int] | None) -> None:
    for index, (batch, receipt) in enumerate(writes):
        if receipt.done():  # The request was canceled.
            continue
        if stored_counts is None:
            receipt.set_exception(OSError("the event queue could not be written"))
        else:
            receipt.set_result(batch.build_receipt(stored_counts[index]))
