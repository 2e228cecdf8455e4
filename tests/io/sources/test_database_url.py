"""No credential in a connection string is shown."""

import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

from limner.io.sources.database_url import DatabaseUrl
from tests.support.reader_messages import capture_read_error


@pytest.mark.parametrize(
    ("url", "redacted", "password"),
    [
        ("postgresql://host/db?user=me@corp.com&password=s3cret", "postgresql://host/db", "s3cret"),
        ("postgresql://host:5432/db?user=me@corp.com&password=s3@cret", "postgresql://host:5432/db", "s3@cret"),
        ("postgresql://me@corp:p@ss/w?r#d@host:1/db?sslmode=require", "postgresql://host:1/db", "p@ss/w?r#d"),
        ("postgresql://me:s3%2Fcret@[::1]/db", "postgresql://[::1]/db", "s3/cret"),
        ("databricks://host?access_token=s3cret", "databricks://host", "s3cret"),
        ("mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3D%7Bs3%3Bcret%7D", "mssql+pyodbc:///", "s3;cret"),
    ],
)
def test_url_and_driver_error_are_redacted(url, redacted, password):
    database_url = DatabaseUrl.from_text(url)
    assert database_url.redacted == redacted
    assert database_url.redact_text(f"bad value {password}.") == "bad value ***."
    parsed_url = sa.make_url(database_url.escaped)
    assert password in (parsed_url.password or " ".join(parsed_url.query.values()))


@pytest.mark.parametrize(
    "location",
    [
        "Driver={ODBC Driver 18};Server=host;UID=me;PWD=s3cret",
        "host=localhost dbname=shop password=s3cret",
        "jdbc:postgresql://host/db?password=s3cret",
        "postgresql:/me:s3cret@host/shop.db",
        "nosuchdialect://me:s3cret",
        "nosuchdialect://me:x@s3cret@host/db",
    ],
)
def test_invalid_connection_string_is_not_repeated(location, run_cli):
    assert "s3cret" not in capture_read_error(location, table="orders")
    for arguments in (["run", location], ["build", location]):
        result = run_cli(*arguments)
        assert result.exit_code == 2
        assert "s3cret" not in result.stderr
    assert not list(Path().rglob("*s3cret*"))


def test_missing_mysql_driver_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "MySQLdb", None)
    assert "pip install mysqlclient" in capture_read_error("mysql://me@localhost/shop")
