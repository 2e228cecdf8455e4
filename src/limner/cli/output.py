"""Writes the results of commands to standard output or to a file."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from limner.common.formatting import format_value
from limner.common.i18n import Interface, Renderer, Text
from limner.common.terminal import replace_control_characters
from limner.errors import InvalidParameterError

if TYPE_CHECKING:
    import pyarrow as pa

logger = logging.getLogger(__name__)

_RENDERER = Renderer(interface=Interface.CLI)
_UNWRAPPED_WIDTH = 100_000


class RightAligned(NamedTuple):
    """The heading of a right-aligned table column."""

    title: str


def align_right(*titles: str) -> list[RightAligned]:
    """Return the headings of right-aligned table columns."""
    return [RightAligned(title) for title in titles]


def render_text(value: object) -> str:
    """Return `value` as text for a terminal, with options spelled as flags and without control characters."""
    return replace_control_characters(str(_RENDERER.render(value)))


def print_line(text: str = "") -> None:
    """Print `text` to standard output."""
    print(render_text(text))


def print_json(document: object) -> None:
    """Print `document` as one line of JSON. An Arrow table becomes a list of objects."""
    import msgspec

    print(msgspec.json.encode(document, enc_hook=_convert_for_json).decode())


def print_result(document: object, text: str, as_json: bool) -> None:
    """Print `document` if `as_json` is set, and otherwise `text`."""
    if as_json:
        print_json(document)
    else:
        print_line(text)


def _convert_for_json(value: Any) -> object:
    if isinstance(value, Text):
        return value.render(_RENDERER)
    import pyarrow as pa

    if not isinstance(value, pa.Table):
        return str(value)
    # Casting through text keeps a 32-bit 0.1 from becoming 0.10000000149.
    columns = [
        column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column
        for column in value.columns
    ]
    return pa.table(columns, value.column_names).to_pylist()


def print_table(
    headings: Sequence[str | RightAligned], rows: Iterable[Sequence[object]], max_column_width: int | None = None
) -> None:
    """Print aligned columns. If all `headings` are empty, there is no header row.

    Output to a terminal wraps at its width. Piped output wraps only at `max_column_width`.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text as RichText

    titles = [heading.title if isinstance(heading, RightAligned) else heading for heading in headings]
    table = Table(box=None, pad_edge=False, show_header=any(titles))
    for heading, title in zip(headings, titles, strict=True):
        table.add_column(
            RichText(render_text(title)),
            justify="right" if isinstance(heading, RightAligned) else "left",
            overflow="fold",
            max_width=max_column_width,
        )
    for row in rows:
        table.add_row(*(RichText(render_text(value)) for value in row))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def print_arrow_table(table: pa.Table) -> None:
    """Print `table` with numbers right-aligned, omitting the columns that are entirely null."""
    import pyarrow as pa

    fields = [field for field in table.schema if table[field.name].null_count < len(table)]
    headings: list[str | RightAligned] = []
    for field in fields:
        is_numeric = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        headings.append(RightAligned(field.name) if is_numeric else field.name)
    formatted_columns = [map(format_value, table[field.name].to_pylist()) for field in fields]
    print_table(headings, zip(*formatted_columns, strict=True))


def print_first_rows(table: pa.Table, row_count: int) -> None:
    """Print the first `row_count` rows of `table`, with a note if there are more."""
    print_arrow_table(table[:row_count])
    log_truncation(table, row_count)


def log_truncation(table: pa.Table, printed_row_count: int) -> None:
    """Tell the user if `table` has more rows than were printed."""
    if len(table) > printed_row_count:
        logger.info(f"Showing the first {printed_row_count:,} of {len(table):,} rows. Export all with -o FILE.")


def has_contact_columns(table: pa.Table) -> bool:
    """Return whether `table` has a column of email addresses or phone numbers, which `--reveal` unmasks."""
    return "email" in table.column_names or "phone" in table.column_names


def validate_output_path(output_path: Path | None, *input_paths: str | None) -> None:
    """Raise before any work is done if `output_path` cannot be exported to, or is one of `input_paths`."""
    if not output_path:
        return
    from limner.io.export import validate_export_path

    resolved_inputs = [Path(input_path).resolve() for input_path in input_paths if input_path]
    if validate_export_path(output_path).resolve() in resolved_inputs:
        raise InvalidParameterError(
            f"{output_path} is an input file, and would be overwritten.", hint="Give -o another file name."
        )


def write_table(table: pa.Table, output_path: Path, as_json: bool = False) -> None:
    """Export `table` to `output_path`. With `as_json`, also print the path and the row count as JSON."""
    from limner.io.export import export

    export(table, output_path)
    logger.info(f"Wrote {len(table):,} rows to {output_path}")
    if as_json:
        print_json({"output": output_path, "rows": len(table)})


def export_if_requested(table: pa.Table, output_path: Path | None, as_json: bool) -> bool:
    """Write `table` to `output_path` or print it as JSON. Return False if neither was requested."""
    if output_path:
        write_table(table, output_path, as_json)
    elif as_json:
        print_json(table)
    return bool(output_path or as_json)
