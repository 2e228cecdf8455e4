"""Exported files open correctly in a spreadsheet, and contain no formulas."""

import codecs
import csv
from datetime import date
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from limner import export
from limner.errors import LimitExceededError

USER_IDS = ["007", "用户甲", "=1+1", "@SUM(A1)", "+cmd|x", "-5", 'a,"b"\nc', "https://example.com"]
TABLE = pa.table(
    {
        "user": USER_IDS,
        "=spend": [-1.5] * len(USER_IDS),
        "since": [date(2024, 1, 31)] * len(USER_IDS),
        "tags": [["=a", "b"]] * (len(USER_IDS) - 1) + [None],
    }
)


def test_non_ascii_csv_has_byte_order_mark_and_escaped_formulas():
    export(TABLE, "out.csv")
    assert Path("out.csv").read_bytes().startswith(codecs.BOM_UTF8)
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["user", "'=spend", "since", "tags"]
    assert [row[0] for row in rows] == [*USER_IDS[:2], "'=1+1", "'@SUM(A1)", "'+cmd|x", *USER_IDS[5:]]
    assert rows[0][1:] == ["-1.5", "2024-01-31", "'=a|b"]


def test_ascii_csv_has_no_byte_order_mark_or_quotes():
    export(pa.table({"user": ["a"], "n": [1]}), "out.csv")
    assert Path("out.csv").read_bytes() == b"user,n\na,1\n"


def test_workbook_stores_text_as_string_cells():
    export(TABLE, "OUT.XLSX")
    with Path("OUT.XLSX").open("rb") as file:
        _, *rows = openpyxl.load_workbook(file).active.iter_rows()
    assert [(row[0].value, row[0].data_type) for row in rows] == [(user_id, "s") for user_id in USER_IDS]
    assert rows[0][1].value == -1.5
    assert rows[0][2].value.date() == date(2024, 1, 31)


def test_workbook_has_autofilter_and_fitted_column_widths():
    export(pa.table({"user": ["a", "b"], "title": ["茶" * 15, None]}), "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert sheet.auto_filter.ref == "A1:B3"
    assert sheet.column_dimensions["A"].width < 30 < sheet.column_dimensions["B"].width


def test_parquet_round_trips_into_new_directory():
    export(TABLE, "new/directory/out.parquet")
    assert pq.read_table("new/directory/out.parquet").to_pylist() == TABLE.to_pylist()


def test_exceeding_excel_row_limit_keeps_existing_file(write_file):
    with pytest.raises(LimitExceededError, match="1,048,575 rows"):
        export(pa.table({"n": pa.nulls(1_048_576)}), write_file("existing", "out.xlsx"))
    assert [path.read_text() for path in Path().iterdir()] == ["existing"]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["=1+1"], pa.large_string()),
        pa.array(["=1+1"], pa.string_view()),
        pa.array(["=1+1"]).dictionary_encode(),
        pa.array(["=1+1"], pa.string_view()).dictionary_encode(),
        pa.RunEndEncodedArray.from_arrays([1], ["=1+1"]),
        pa.array(["=1+1"], pa.json_()),
        pa.array([b"=1+1"]),
        pa.array([["=1+1"]], pa.large_list(pa.large_string())),
        pa.array([["=1+1"]], pa.list_(pa.string_view())),
    ],
    ids=lambda column: str(column.type),
)
def test_no_string_type_is_exported_as_formula(column):
    export(pa.table({"note": column}), "out.csv")
    export(pa.table({"note": column}), "out.xlsx")
    assert Path("out.csv").read_text() == "note\n'=1+1\n"
    cell = openpyxl.load_workbook("out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
