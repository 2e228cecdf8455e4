"""No file, sheet or row is dropped silently, and no deleted row is read."""

import gzip
import json
import struct
import sys
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from limner import Workspace, read_events
from tests.support.reader_messages import capture_read_error

ORDER_HEADER = "order_id,user,date,title,amount\n"
Z85_ALPHABET = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def read_items(log):
    return sorted(read_events(log).table["item"].to_pylist())


def write_archive(directory):
    with zipfile.ZipFile("archive.zip", "w") as archive:
        for path in Path(directory).rglob("*"):
            archive.write(path)
    return "archive.zip"


def test_directory_reads_all_data_files_and_names_the_others(write_file):
    for item, name in enumerate(["_2023.csv", "license-orders.csv", "_archive/readme-sales.csv"]):
        write_file(f"user,item\na,{item}\n", f"exports/{name}")
    other_files = {"README.txt": "x", ".old.csv": "user,item\na,9\n", "blank.csv": "", "header.csv": "user,item\n"}
    for name, text in other_files.items():
        write_file(text, f"exports/{name}")
    for log in ("exports", write_archive("exports")):
        assert read_items(log) == ["0", "1", "2"]
        notes = " ".join(read_events(log).audit.notes)
        assert all(name in notes for name in other_files)


def test_files_whose_headers_state_different_time_zones_are_not_combined(write_file):
    write_file("user,item,Time (UTC)\na,x,2024-01-01 10:00\n", "exports/1.csv")
    write_file("user,item,Time (PST)\na,x,2024-01-02 10:00\n", "exports/2.csv")
    assert "time zone differs" in capture_read_error("exports")


def test_hidden_sheet_with_same_header_is_read_and_other_sheets_are_named():
    workbook = openpyxl.Workbook()
    for name, rows in {"new": ["user,item", "a,x"], "old": ["user,item", "a,y"], "lookup": ["k,v", "a,b"]}.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "visible" if name == "new" else "hidden"
        for row in rows:
            sheet.append(row.split(","))
    workbook.save("log.xlsx")
    assert read_items("log.xlsx") == ["x", "y"]
    notes = " ".join(read_events("log.xlsx").audit.notes)
    assert "hidden sheets that were read: old" in notes
    assert "Sheets not read: lookup" in notes


def test_distant_value_is_refused_but_distant_style_is_not():
    workbook = openpyxl.Workbook()
    workbook.active.append(["user", "item"])
    workbook.active.append(["a", "x"])
    workbook.active["XFD1048576"].number_format = "0.00"
    workbook.save("style.xlsx")
    workbook.active["XFD1048576"] = 1
    workbook.save("value.xlsx")
    assert read_items("style.xlsx") == ["x"]
    assert "extend to XFD1048576" in capture_read_error("value.xlsx")


@pytest.mark.parametrize(("field_offset", "value", "expected"), [(10, 9, "Deflate64"), (8, 1, "password-protected")])
def test_unreadable_zip_has_clear_error(write_file, field_offset, value, expected):
    write_file("user,item\na,x\n", "exports/1.csv")
    content = bytearray(Path(write_archive("exports")).read_bytes())
    content[content.index(b"PK\x01\x02") + field_offset] = value  # The method or flags in the central directory.
    Path("archive.zip").write_bytes(content)
    assert expected in capture_read_error("archive.zip")


@pytest.mark.parametrize(
    "rows",
    [
        '1,a,2024-03-01,"Lamp,60\n2,b,2024-03-02,Ruler 12",9\n',
        '1,a,2024-03-01,"Lamp,60\r\n2,b,2024-03-02,"Ruler, steel",9\r\n',
        '1,a,2024-03-01,Lamp,"60\n2,b,2024-03-02,Ruler,9',
        '1,a,"2024-0\n2,b,2024-03-02,Ruler,9\n3,b,2024-03-02,Pen,9\n',
        '1,"a,2024-03-01,Lamp,60\n2,b,2024-03-02,Ruler 12",9\n',
    ],
)
def test_stray_quote_that_merges_rows_is_refused(write_file, rows):
    log = write_file(ORDER_HEADER + "0,c,2024-03-01,Mug,1\n" * 40 + rows)
    assert "line 42 has an unclosed quote" in capture_read_error(log)


@pytest.mark.parametrize(
    "title", ["Lamp,red\nsmall,steel,round,matte", "a,b,c,d,e\nf,g,h,i,j", "Lamp, red\na, b, c, d, e\nend"]
)
def test_multiline_value_with_separators_is_one_row(write_file, title):
    assert read_items(write_file(f'{ORDER_HEADER}1,a,2024-03-01,"{title}",60\n')) == [title]


@pytest.mark.parametrize("id_length", [1_100, 5_000])
def test_row_above_limit_is_refused(monkeypatch, id_length):
    for name in ("csv_reader.BLOCK_BYTES", "csv_reader.MAX_ROW_BYTES", "text.HEAD_BYTES"):
        monkeypatch.setattr(f"limner.io.sources.{name}", 1_000)
    Path("log.csv.gz").write_bytes(gzip.compress(f"user,item\n{'u' * id_length},x\nb,y\n".encode()))
    assert "row larger than" in capture_read_error("log.csv.gz")


def test_int96_timestamp_is_utc():
    table = pa.table({"user": ["a"], "item": ["x"], "time": [datetime(2024, 3, 10, 17, 30)]})
    pq.write_table(table, "log.parquet", use_deprecated_int96_timestamps=True)
    times = read_events("log.parquet", timezone="Asia/Shanghai").table["time"]
    assert times.to_pylist() == [datetime(2024, 3, 10, 17, 30, tzinfo=UTC)]


def append_delta_rows(items, day):
    table = pa.table({"user": ["a"] * len(items), "item": items, "date": [day] * len(items)})
    write_deltalake("lake/log", table, mode="append", partition_by=["date"])


def test_delta_table_yields_its_latest_version_and_never_its_files():
    append_delta_rows(["kept", "deleted"], "2024-03-01")
    DeltaTable("lake/log").delete("item = 'deleted'")
    assert read_items("lake/log") == read_items("lake") == read_items("lake/*") == ["kept"]
    data_file = next(Path("lake").rglob("*.parquet"))
    for log in ("lake/**/*.parquet", "lake/log/*", data_file, data_file.parent, write_archive("lake")):
        assert "Delta Lake format" in capture_read_error(log)


@pytest.mark.parametrize("columns", [{}, {"time": ""}], ids=["with times", "without times"])
def test_later_delta_version_replaces_the_earlier_import(columns):
    workspace = Workspace("shop")
    append_delta_rows(["x", "y"], "2024-03-01")
    workspace.ingest("lake/log", columns=columns)
    append_delta_rows(["z"], "2024-03-02")
    audit = workspace.ingest("lake/log", columns=columns)
    assert (audit.used.row_count, audit.already_there.row_count) == (3, 0)
    assert len(workspace.imports()) == 1


def test_delta_deletion_vector_and_column_mapping_are_applied(write_file):
    """The log follows the Delta protocol, with an inline vector that deletes row 1."""
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 1)
    words = struct.unpack(">9I", bitmap + b"\0\0")
    encoded_bitmap = "".join(Z85_ALPHABET[word // 85**power % 85] for word in words for power in range(4, -1, -1))
    vector = {"storageType": "i", "pathOrInlineDv": encoded_bitmap, "sizeInBytes": len(bitmap), "cardinality": 1}
    fields = [
        {"name": name, "type": "string", "nullable": True}
        | {"metadata": {"delta.columnMapping.id": index, "delta.columnMapping.physicalName": f"col-{index}"}}
        for index, name in enumerate(["user", "item"], start=1)
    ]
    features = ["deletionVectors", "columnMapping"]
    metadata = {
        "id": "t",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": [],
        "configuration": {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "2"},
    }
    Path("log").mkdir()
    pq.write_table(pa.table({"col-1": ["a"] * 3, "col-2": ["x", "deleted", "z"]}), "log/0.parquet")
    file = {"path": "0.parquet", "partitionValues": {}, "size": Path("log/0.parquet").stat().st_size}
    actions = {
        "protocol": {
            "minReaderVersion": 3,
            "minWriterVersion": 7,
            "readerFeatures": features,
            "writerFeatures": features,
        },
        "metaData": metadata,
        "add": file
        | {"modificationTime": 0, "dataChange": True, "stats": '{"numRecords":3}', "deletionVector": vector},
    }
    write_file("\n".join(json.dumps({name: body}) for name, body in actions.items()), f"log/_delta_log/{0:020}.json")
    assert read_items("log") == ["x", "z"]


def test_delta_table_without_package_names_the_extra(write_file, monkeypatch):
    write_file("", "log/_delta_log/0.json")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert "limner[delta]" in capture_read_error("log")


@pytest.mark.parametrize(("marker", "expected"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")])
def test_iceberg_and_hudi_tables_are_refused(write_file, marker, expected):
    write_file("{}", f"lake/log/{marker}")
    write_file("PAR1", "lake/log/data/0.parquet")
    for log in ("lake", "lake/log/data", "lake/**/*.parquet", write_archive("lake")):
        assert expected in capture_read_error(log)
