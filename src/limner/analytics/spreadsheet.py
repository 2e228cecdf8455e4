"""Formats a table of users for reading in a spreadsheet: localized text, and number formats by label kind."""

from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import ContextMessage, Message, Renderer, join_clauses
from limner.common.i18n.catalogs import DEFAULT_LOCALE
from limner.io.export import NUMBER_FORMAT_KEY
from limner.labels.titles import get_value_title
from limner.storage.catalog import ImportRecord
from limner.storage.label_entries import LabelEntry

_COLUMN_TITLES = {
    "user": Message("User"),
    "reasons": Message("Reasons"),
    "recoverable_value": Message("Recoverable value"),
    "overdue": Message("Overdue regular"),
    "offer": Message("Recommended item ids"),
    "offer_titles": Message("Recommended items"),
}
_EXCEL_FORMATS_BY_KIND = {"share": "0%", "number": "#,##0.00"}
_EXCEL_FORMATS_BY_COLUMN = {"recoverable_value": _EXCEL_FORMATS_BY_KIND["number"]}
_LIST_SEPARATOR = ContextMessage("clause separator", "; ")


def detect_import_language(imports: Iterable[ImportRecord]) -> str:
    """Return the locale "zh" if most column names of the imported event logs are Chinese, and otherwise "en"."""
    column_names = []
    for record in imports:
        if record.kind == "events":
            column_names += [column.column for column in record.audit.columns]
    chinese_count = sum(map(_contains_chinese, column_names))
    return "zh" if chinese_count > len(column_names) / 2 else DEFAULT_LOCALE


def format_user_spreadsheet(users: pa.Table, entries: Iterable[LabelEntry], locale: str) -> pa.Table:
    """Return a win-back list with its text in `locale`, its lists joined, and Excel number formats in its metadata.

    English headers are the column names, and Chinese headers are the label titles. Rules accept either.
    """
    renderer = Renderer(locale)
    entries_by_name = {entry.name: entry for entry in entries}
    fields = []
    columns = []
    for name in users.column_names:
        column = _localize_column(name, users[name], entries_by_name, renderer)
        entry = entries_by_name.get(name)
        excel_format = _EXCEL_FORMATS_BY_KIND.get(entry.kind) if entry else _EXCEL_FORMATS_BY_COLUMN.get(name)
        metadata = {NUMBER_FORMAT_KEY: excel_format} if excel_format else None
        fields.append(pa.field(_get_header(name, entry, renderer), column.type, metadata=metadata))
        columns.append(column)
    return pa.table(columns, pa.schema(fields))


def _contains_chinese(text: str) -> bool:
    return any("\u4e00" <= character <= "\u9fff" for character in text)  # The block CJK Unified Ideographs.


def _get_header(name: str, entry: LabelEntry | None, renderer: Renderer) -> str:
    if renderer.locale == DEFAULT_LOCALE:
        return name
    return entry.get_title(renderer.locale) if entry else renderer.render(_COLUMN_TITLES.get(name, name))


def _localize_column(
    name: str, column: pa.ChunkedArray, entries_by_name: Mapping[str, LabelEntry], renderer: Renderer
) -> pa.Array | pa.ChunkedArray:
    if name == "reasons":
        reasons_entry = entries_by_name["churn_reasons"]
        texts = [_format_reasons(reasons, reasons_entry, renderer) for reasons in column.to_pylist()]
        return pa.array(texts, pa.string())
    if name == "offer_titles":
        return pc.binary_join(column, renderer.render(_LIST_SEPARATOR))
    entry = entries_by_name.get(name)
    if entry and (entry.classes or name == "gender"):
        texts = [value and renderer.render(get_value_title(entry, value)) for value in column.to_pylist()]
        return pa.array(texts, pa.string())
    return column


def _format_reasons(reasons: list[str] | None, entry: LabelEntry, renderer: Renderer) -> str | None:
    if not reasons:
        return None
    return join_clauses(get_value_title(entry, reason) for reason in reasons).render(renderer)
