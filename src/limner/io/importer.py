"""Runs a parser over all batches of a source, and accounts for every row in an audit."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.engines import get_current_engine
from limner.common.i18n import Message, Text, Verbatim, join_clauses, join_list
from limner.common.progress import track_progress
from limner.common.threads import map_in_threads
from limner.data.events.actions import TRANSACTION_ACTIONS
from limner.data.events.audit import ImportAudit, RowTotals
from limner.data.events.read_options import ReadOptions
from limner.data.events.record import ImportKind
from limner.data.identity.in_memory import find_identified_rows
from limner.data.identity.tombstones import Tombstones
from limner.io.columns import combine_chunks, match_values, to_bool_array
from limner.io.parsing.event_parser import EventParser
from limner.io.parsing.line_amounts import CHARGES_COLUMN
from limner.io.parsing.parser import BatchParser
from limner.io.parsing.reject_summary import RejectSummary
from limner.io.parsing.rejects import AnomalyCounts, RejectedRow, build_rejects_table
from limner.io.parsing.table_parser import TableParser
from limner.io.parsing.transactions import compute_amount_micros, compute_row_totals
from limner.io.reject_reasons import RejectReason
from limner.io.schema.role_titles import get_role_title
from limner.io.sources.source import NoRowsError, RowBatch, RowSource, SourceShard, translate_read_errors

T = TypeVar("T")

BatchConsumer = Callable[[int, RowBatch, pa.Table], T]
"""Receives the index of a batch, its raw rows and its parsed records."""

logger = logging.getLogger(__name__)

_READ_OUTCOMES = ("used", "anonymous", "cancelled", "erased", "rejected")
"""The outcomes that partition the non-blank rows."""

_OUTCOME_NOTES = {
    "blank": Message("Blank rows skipped: {count:,}."),
    "unpriced": Message("Purchases and returns without an amount, which add nothing to spend: {count:,}."),
    "cancelled": Message("Lines of canceled, unpaid or fully refunded orders excluded: {count:,}."),
    "erased": Message("Rows of erased users excluded: {count:,}."),
}
_REDACTED_REASON = RejectReason(Message("invalid row that may belong to an erased user"))

_EARLY_CHECK_MIN_ROWS = 10_000
_EARLY_CHECK_MAX_REJECTED_FRACTION = 0.9


@dataclass(frozen=True)
class ImportResult(Generic[T]):
    """The result of `import_rows`.

    Attributes:
        batch_results: What the consumer returned for each batch, in order.
        audit: The interpretation of each column and the outcome of all rows.
        rejects: The rejected rows, with `REJECTS_SCHEMA`.
        reject_summary: The rejected rows, grouped by reason.
    """

    batch_results: list[T]
    audit: ImportAudit
    rejects: pa.Table
    reject_summary: RejectSummary

    def log_summary(self) -> None:
        """Log the column roles and any rejected rows, for callers that do not show the audit."""
        assignments = [
            Message("{role} from {column}", role=get_role_title(column.role), column=column.column)
            for column in self.audit.columns
            if column.role
        ]
        logger.info(Message("{source}: {assignments}", source=self.audit.source, assignments=join_list(assignments)))
        if len(self.rejects):
            logger.warning(self.reject_summary.describe_rejects(self.audit.source))


@dataclass(frozen=True)
class _BatchReport(Generic[T]):
    """What a thread or an executor returns for one batch."""

    result: T
    totals_by_outcome: dict[str, RowTotals]
    rejects: pa.Table
    reject_summary: RejectSummary
    anomaly_counts: AnomalyCounts


@dataclass(frozen=True)
class _BatchProcessor(Generic[T]):
    """The work on one batch, with the arguments of `import_rows`. It is broadcast to executors."""

    parser: BatchParser
    consume_batch: BatchConsumer[T]
    tombstones: Tombstones | None
    count_outcomes: bool

    def process_batch(self, indexed_batch: tuple[int, RowBatch]) -> _BatchReport[T]:
        batch_index, batch = indexed_batch
        parsed = self.parser.parse_batch(batch)
        table = parsed.table
        rejected_rows = parsed.rejected_rows
        totals = {"rejected": parsed.rejected_totals, "blank": RowTotals(parsed.blank_row_count)}
        if self.tombstones:
            table, is_erased = self.tombstones.scrub_table(table)
            totals["erased"] = compute_row_totals(compute_amount_micros(table), is_erased)
            table = table.filter(~is_erased)
            rejected_rows = _redact_rejected_rows(rejected_rows, self.tombstones)
        if CHARGES_COLUMN in table.column_names:
            totals["charges"] = _compute_charge_totals(table)
            table = table.drop_columns(CHARGES_COLUMN)
        totals |= count_row_outcomes(table) if self.count_outcomes else {"used": RowTotals(len(table))}
        return _BatchReport(
            result=self.consume_batch(batch_index, batch, table),
            totals_by_outcome=totals,
            rejects=build_rejects_table(rejected_rows),
            reject_summary=RejectSummary.from_rows(rejected_rows),
            anomaly_counts=parsed.anomaly_counts,
        )


def create_parser(
    source: RowSource, options: ReadOptions, timezone: str, kind: ImportKind, currency: str | None = None
) -> BatchParser:
    """Create the parser for a `kind` of import into a workspace with the given `timezone` and `currency`."""
    if kind == "events":
        return EventParser(source, options, timezone, currency)
    return TableParser(source, options, timezone, kind)


def import_rows(
    parser: BatchParser,
    consume_batch: BatchConsumer[T],
    tombstones: Tombstones | None = None,
    count_outcomes: bool = True,
) -> ImportResult[T]:
    """Parse all batches in parallel and pass each to `consume_batch`, so that few are in memory at once.

    Args:
        parser: The parser, which holds the source.
        consume_batch: Runs on a worker thread or an executor.
        tombstones: The erased users, whose rows are excluded.
        count_outcomes: If false, the audit counts every accepted row as used and sums no amounts, which is faster.

    Raises:
        InvalidInputError: If too many rows are rejected, or no row is accepted.
    """
    source_name = parser.source.name
    batch_results = []
    reject_tables = []
    reject_summary = RejectSummary()
    totals: defaultdict[str, RowTotals] = defaultdict(RowTotals)
    for report in _process_batches(_BatchProcessor(parser, consume_batch, tombstones, count_outcomes)):
        parser.anomaly_counts += report.anomaly_counts
        batch_results.append(report.result)
        reject_tables.append(report.rejects)
        reject_summary.merge_summary(report.reject_summary)
        for outcome, batch_totals in report.totals_by_outcome.items():
            totals[outcome] += batch_totals
        # A misinterpreted file fails after its first batch, however large it is.
        if len(batch_results) == 1 and (row_count := _sum_read_rows(totals).row_count) > _EARLY_CHECK_MIN_ROWS:
            reject_summary.check_rejected_fraction(source_name, row_count, _EARLY_CHECK_MAX_REJECTED_FRACTION)

    row_count = _sum_read_rows(totals).row_count
    reject_summary.check_rejected_fraction(source_name, row_count)
    if row_count == totals["rejected"].row_count:
        raise NoRowsError.from_source_name(source_name)
    return ImportResult(batch_results, _build_audit(parser, totals), pa.concat_tables(reject_tables), reject_summary)


def read_all_records(parser: BatchParser) -> tuple[pa.Table, ImportResult[pa.Table]]:
    """Parse a whole source into one table, and return it with the details of the import."""
    result = import_rows(parser, lambda _index, _batch, records: records)
    return pa.concat_tables(result.batch_results), result


def describe_layout(parser: BatchParser) -> Text:
    """Describe the file format, with the source profile and the currency if they are known."""
    clauses = [parser.source.layout]
    if parser.profile_title:
        clauses.append(Message("source profile {title}", title=parser.profile_title))
    if parser.currency:
        clauses.append(Message("amounts in {currency}", currency=parser.currency))
    return join_clauses(clauses)


def _sum_read_rows(totals: defaultdict[str, RowTotals]) -> RowTotals:
    return sum((totals[outcome] for outcome in _READ_OUTCOMES), RowTotals())


def _build_audit(parser: BatchParser, totals: defaultdict[str, RowTotals]) -> ImportAudit:
    source = parser.source
    if source.is_distributed:
        # Describing the time format may scan all rows to infer the date order, so an executor does it.
        (columns,) = get_current_engine().map_tasks(BatchParser.describe_columns, [parser])
    else:
        columns = parser.describe_columns()
    outcome_notes = [
        template.with_arguments(count=totals[outcome].row_count)
        for outcome, template in _OUTCOME_NOTES.items()
        if totals[outcome].row_count
    ]
    return ImportAudit(
        source=source.name if isinstance(source.name, Text) else Verbatim(source.name),
        layout=describe_layout(parser),
        columns=columns,
        read=_sum_read_rows(totals),
        used=totals["used"],
        anonymous=totals["anonymous"],
        excluded=totals["cancelled"] + totals["erased"],
        already_there=RowTotals(),
        rejected=totals["rejected"],
        notes=[*parser.get_notes(), *outcome_notes],
        shipping_and_tax=totals["charges"],
        currency=parser.currency,
        source_profile=parser.profile_title,
    )


def _process_batches(processor: _BatchProcessor[T]) -> Iterator[_BatchReport[T]]:
    """Process all batches in order: on local threads, or shard by shard on the executors of the engine."""
    source = processor.parser.source
    title = Message("Reading {source}", source=source.name)
    if not source.is_distributed:
        reports = map_in_threads(processor.process_batch, enumerate(source.iter_batches()))
        return track_progress(reports, title, source.batch_count)
    engine = get_current_engine()
    first_batch_indices = accumulate((shard.batch_count for shard in source.shards), initial=0)
    indexed_shards = list(zip(first_batch_indices, source.shards, strict=False))
    process_shard = partial(_process_shard, engine.broadcast_value(processor))
    return chain.from_iterable(engine.map_tasks(process_shard, indexed_shards, title))


def _process_shard(
    get_processor: Callable[[], _BatchProcessor[T]], indexed_shard: tuple[int, SourceShard]
) -> list[_BatchReport[T]]:
    processor = get_processor()
    first_batch_index, shard = indexed_shard
    with translate_read_errors(processor.parser.source.name):
        return list(map_in_threads(processor.process_batch, enumerate(shard.read(), first_batch_index)))


def count_row_outcomes(table: pa.Table) -> dict[str, RowTotals]:
    """Count parsed rows by outcome.

    Returns:
        The totals of "used", "anonymous" (no id other than placeholders) and "cancelled" rows, and the count of
        "unpriced" purchases and returns, which overlaps them. A table that is not an event log has only "used".
    """
    if "action" not in table.column_names:
        return {"used": RowTotals(len(table))}
    amount_micros = compute_amount_micros(table)
    is_canceled = to_bool_array(combine_chunks(pc.equal(table["action"], "cancelled")))
    is_identified = find_identified_rows(table)
    totals = {
        "used": compute_row_totals(amount_micros, is_identified & ~is_canceled),
        "anonymous": compute_row_totals(amount_micros, ~is_identified & ~is_canceled),
        "cancelled": compute_row_totals(amount_micros, is_canceled),
    }
    if "amount" in table.column_names:
        is_unpriced = pc.and_(table["amount"].is_null(), pc.is_in(table["action"], pa.array(TRANSACTION_ACTIONS)))
        totals["unpriced"] = RowTotals(combine_chunks(is_unpriced).true_count)
    return totals


def _compute_charge_totals(table: pa.Table) -> RowTotals:
    """Return the shipping and tax of the purchases, less those of the returns, and the number of lines with any."""
    charge_micros = compute_amount_micros(table.select(["action", CHARGES_COLUMN]).rename_columns(["action", "amount"]))
    actions = combine_chunks(table["action"])
    charge_micros = np.where(match_values(actions, ["return"]), -charge_micros, charge_micros)
    return compute_row_totals(charge_micros, (charge_micros != 0) & match_values(actions, TRANSACTION_ACTIONS))


def redact_erased_rejects(rejects: pa.Table, tombstones: Tombstones) -> pa.Table:
    """Remove the text and the reason of stored rejected rows that may mention an erased user."""
    is_erased = tombstones.match_lines(combine_chunks(rejects["row"]))
    return (
        rejects.drop_columns(["reason", "row"])
        .append_column("reason", pc.if_else(is_erased, _REDACTED_REASON.format_english(), rejects["reason"]))
        .append_column("row", pc.if_else(is_erased, "", rejects["row"]))
    )


def _redact_rejected_rows(rows: list[RejectedRow], tombstones: Tombstones) -> list[RejectedRow]:
    """Do the same as `redact_erased_rejects`, for rows that are not stored yet."""
    is_erased = tombstones.match_lines(pa.array([row.text for row in rows], pa.string()))
    return [
        RejectedRow(row.file_name, row.line_number, _REDACTED_REASON, text="") if is_erased[index] else row
        for index, row in enumerate(rows)
    ]
