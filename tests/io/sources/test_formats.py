"""Every input format yields the same events."""

import gzip
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import zipfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import openpyxl
import pandas as pd
import polars as pl
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from limner import LimnerError, Workspace, read_events

HEADER = ["CustomerID", "StockCode", "InvoiceDate", "Amount"]
ROWS = [(17850, "007", datetime(2024, 1, 31, 8, 5), 1.234), (None, "咖啡", datetime(2024, 2, 1), 20.0)]
EXPECTED = [
    ("17850", "007", datetime(2024, 1, 31, 8, 5, tzinfo=UTC), 1.234),
    (None, "咖啡", datetime(2024, 2, 1, tzinfo=UTC), 20),
]
CREATE_TABLE_SQL = (
    'CREATE TABLE "my orders" ("CustomerID" int, "StockCode" text, "InvoiceDate" timestamp, "Amount" numeric)'
)


def read_rows(log, **options):
    table = read_events(log, **options).table.select(["user", "item", "time", "amount"])
    return [tuple(row.values()) for row in table.to_pylist()]


def write_workbook(**rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for sheet_name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(sheet_name)
        for row in rows:
            sheet.append(row)
    workbook.save("log.xlsx")
    return "log.xlsx"


@pytest.fixture
def frame():
    return pd.DataFrame(ROWS, columns=HEADER)


@pytest.fixture
def postgres_url():
    """The URL, with a password, of a temporary PostgreSQL server."""
    binary_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    if not binary_directories:
        if os.environ.get("CI"):
            pytest.fail("PostgreSQL is not installed")
        pytest.skip("PostgreSQL is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    system_user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL does not run as root.
    with tempfile.TemporaryDirectory() as directory:
        if system_user:
            shutil.chown(directory, system_user)

        def run_program(program, *arguments):
            command = [binary_directories[-1] / program, "-D", f"{directory}/db", *arguments]
            subprocess.run(command, user=system_user, cwd=directory, check=True)

        run_program("initdb", "--no-sync", "--auth=trust", "--username=shop", "--encoding=UTF8", "--locale=C")
        run_program("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {directory}", "start")
        yield f"postgresql://shop:hunter2@127.0.0.1:{port}/postgres"
        run_program("pg_ctl", "-m", "immediate", "stop")


def test_data_frames_yield_same_events(frame):
    mixed_type_frame = frame.assign(
        StockCode=pd.Series(["007", "咖啡"], dtype=object), other=pd.Series([1, "a"], dtype=object)
    )
    polars_frame = pl.from_pandas(frame).with_columns(pl.col("StockCode").cast(pl.Categorical))
    logs = [
        frame,
        frame.set_index("CustomerID"),
        mixed_type_frame,
        polars_frame,
        polars_frame.lazy(),
        pa.table(frame),
        read_events(frame),
    ]
    for log in logs:
        assert read_rows(log) == EXPECTED


def test_parquet_is_read_with_and_without_gzip(frame):
    frame.to_parquet("log.parquet")
    Path("log.parquet.gz").write_bytes(gzip.compress(Path("log.parquet").read_bytes()))
    assert read_rows("log.parquet") == read_rows("log.parquet.gz") == EXPECTED


def test_workbook_is_read_from_sheet_with_known_header():
    log = write_workbook(
        cover=[["About", "this"], ["A", "report"]], orders=[["Sales"], [], HEADER, ROWS[0], [], ROWS[1]]
    )
    assert read_rows(log) == EXPECTED
    assert "Sheets not read: cover" in read_events(log).audit.notes[0]


def test_sheets_with_same_header_are_combined_and_deduplicated():
    log = write_workbook(january=[HEADER, ROWS[0]], february=[HEADER, *ROWS])
    assert read_rows(log) == EXPECTED
    assert read_rows(log, sheet="january") == EXPECTED[:1]


def test_merged_cells_apply_to_all_lines_of_order():
    log = write_workbook(log=[["order", *HEADER], [1, *ROWS[0]], [None, None, "jam", None, 2]])
    assert read_rows(log) == [EXPECTED[0], ("17850", "jam", EXPECTED[0][2], 2)]


@pytest.mark.parametrize("user_id", [1234567890123450000, 1234567890123456789])
def test_long_ids_in_numeric_cells_are_rejected(user_id):
    with pytest.raises(LimnerError, match=r'column "user".*truncated them'):
        read_events(write_workbook(log=[["user", "item"], [user_id, "x"]]))
    assert (
        read_events(write_workbook(log=[["user", "item"], ["1234567890123456789", "x"]])).table["user"][0].as_py()
        == "1234567890123456789"
    )


def test_json_supports_mixed_types_nested_keys_and_late_keys(write_file):
    objects = [
        {"user": {"id": 17850}, "item": "007", "time": "2024-01-31T08:05:00Z", "properties": {"amount": 1.234}},
        {"ITEM": "咖啡", "time": 1706745600, "properties": {"amount": "20"}, "tags": ["hot", "dark roast"]},
    ]
    json_lines_log = write_file("\n\n".join(map(json.dumps, objects)), "log.jsonl")
    json_array_log = write_file(json.dumps(objects, indent=2), "log.json")
    assert read_rows(json_lines_log) == read_rows(json_array_log) == EXPECTED
    assert read_events(json_lines_log).table["tag"].to_pylist() == [None, "hot|dark roast"]


def test_malformed_json_line_is_rejected_with_line_number(write_file, caplog):
    valid_lines = '{"user": 1, "item": 2}\n' * 30
    truncated_line = '{"user": 1, "it\n'
    deeply_nested_line = "[" * 100_000 + "]" * 100_000 + "\n"
    log = write_file(valid_lines + truncated_line + deeply_nested_line + valid_lines, "log.jsonl")
    assert len(read_events(log)) == 2 * len(valid_lines.splitlines())
    assert "line 31: not a JSON object (and 1 more" in caplog.text


def test_directory_pattern_and_zip_combine_compatible_files(write_file):
    write_file("customerid,stockcode,invoicedate,amount\n17850,007,31/01/2024 08:05,1.234\n", "exports/1.csv")
    write_file("Amount;InvoiceDate;StockCode;CustomerID\n20.0;01/02/2024;咖啡;\n", "exports/2.csv")
    write_file("Read me", "exports/README.txt")
    write_file("", "exports/3.csv")
    with zipfile.ZipFile("exports.zip", "w") as archive:
        for path in Path("exports").iterdir():
            archive.write(path)
        archive.writestr("__MACOSX/._1.csv", b"\0\5")
    assert read_rows("exports") == read_rows("exports/*.csv") == read_rows("exports.zip") == EXPECTED

    write_file("id,name\n1,Ann\n", "exports/users.csv")
    with pytest.raises(LimnerError, match=r"users\.csv and 1\.csv have different columns"):
        read_events("exports")


def test_hive_partitions_become_columns_and_part_files_are_not_deduplicated():
    for relative_path in ("date=2024-01-31/part-0", "date=2024-01-31/part-1", "date=2024-02-01/part-0"):
        path = Path("log", f"{relative_path}.parquet")
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"user": [1], "item": ["x"]}), path)
    Path("log/_SUCCESS").touch()
    assert [time.day for time in read_events("log").table["time"].to_pylist()] == [31, 31, 1]
    assert Workspace("shop").ingest("log").used.row_count == 3


@pytest.fixture
def sqlite_url():
    """The URL of "shop.db", which has `ROWS` in its only table."""
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        connection.execute(CREATE_TABLE_SQL)
        rows = [(user, item, str(time), amount) for user, item, time, amount in ROWS]
        connection.executemany('INSERT INTO "my orders" VALUES (?, ?, ?, ?)', rows)
    return "sqlite:///shop.db"


def test_sqlite_is_read_by_url_or_path(sqlite_url):
    assert read_rows(sqlite_url) == read_rows("shop.db", table="my orders") == EXPECTED


def test_sqlite_rejects_invalid_table_or_query(sqlite_url):
    with pytest.raises(LimnerError, match="no table"):
        read_events(sqlite_url, table='x"; DROP TABLE "my orders')
    with pytest.raises(LimnerError, match="syntax"):
        read_events(sqlite_url, query="SELEC")


def test_postgresql_is_read_without_storing_or_printing_password(postgres_url, run_cli):
    with psycopg.connect(postgres_url) as connection:
        connection.execute(CREATE_TABLE_SQL)
        connection.execute("CREATE TABLE other (id int)")
        connection.cursor().executemany('INSERT INTO "my orders" VALUES (%s, %s, %s, %s)', ROWS)
    assert read_rows(postgres_url, table="my orders") == read_rows(postgres_url, table="public.my orders") == EXPECTED
    query = """SELECT * FROM "my orders" WHERE "StockCode"::text LIKE '00%'"""
    assert read_rows(postgres_url, query=query) == EXPECTED[:1]

    with psycopg.connect(postgres_url) as connection:
        connection.execute("""CREATE MATERIALIZED VIEW m AS SELECT *, 'infinity'::date AS expiry FROM "my orders" o""")
    assert read_rows(postgres_url, table="m") == EXPECTED
    url_with_parameters = postgres_url.replace("shop:hunter2@", "") + "?user=shop&password=hunter@2"
    assert "hunter" not in read_events(url_with_parameters, table="m").audit.source

    failed_run = run_cli("run", postgres_url)
    successful_run = run_cli("run", postgres_url, "--table", "my orders")
    assert failed_run.exit_code == 2
    assert successful_run.exit_code == 0
    assert "--table NAME" in failed_run.stderr
    stored_bytes = b"".join(bytes(path) + path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"hunter2" not in stored_bytes
    assert "hunter2" not in failed_run.stderr + successful_run.stdout + successful_run.stderr
