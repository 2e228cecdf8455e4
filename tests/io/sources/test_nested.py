"""Nested values become columns, and arrays of order lines and lists of titles become rows."""

import csv
import io
import json
import random
import sqlite3

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from limner import Workspace, read_events
from limner.data.events.read_options import ReadOptions
from limner.errors import InvalidInputError, LimitExceededError
from limner.io.sources import json_documents, nested, repetition
from limner.io.sources.factory import open_source

RECORDS = [
    {"user": "a", "event": "view", "properties": {"product_id": "p9", "total": None, "products": None}},
    {
        "user": "b",
        "event": "purchase",
        "properties": {
            "product_id": None,
            "total": 7,
            "products": [{"product_id": "p1", "price": 2}, {"product_id": "p2", "price": 5}],
        },
    },
    {"user": "c", "event": "purchase", "properties": {"product_id": None, "total": 3, "products": []}},
]
EXPECTED_ROWS = [("a", "p9", None, None), ("b", "p1", "7", "2"), ("b", "p2", "7", "5"), ("c", None, "3", None)]


def read_rows(log, *names, **options):
    source = open_source(log, ReadOptions(**options))
    table = pa.concat_tables(batch.table for batch in source.iter_batches())
    return list(zip(*(table[name].to_pylist() for name in names), strict=True))


def format_lines(records):
    return "\n".join(map(json.dumps, records))


def create_input(container, write_file):
    rows = [(record["user"], record["event"], json.dumps(record["properties"])) for record in RECORDS]
    match container:
        case "lines":
            return write_file(format_lines(RECORDS), "log.jsonl")
        case "indented":
            return write_file("\n".join(json.dumps(record, indent=1) for record in RECORDS), "log.json")
        case "pages":
            pages = [{"object": "list", "data": [record], "errors": [{"code": 1}]} for record in RECORDS]
            return write_file(format_lines(pages), "log.json")
        case "graphql":
            edges = [{"cursor": "x", "node": record} for record in RECORDS]
            return write_file(json.dumps({"data": {"orders": {"edges": edges}}}, indent=1), "log.json")
        case "csv":
            text = io.StringIO()
            csv.writer(text).writerows([("user", "event", "properties"), *rows])
            return write_file(text.getvalue(), "log.csv")
        case "parquet":
            pq.write_table(pa.Table.from_pylist(RECORDS), "log.parquet")
            return "log.parquet"
        case "sqlite":
            connection = sqlite3.connect("log.db")
            connection.execute("CREATE TABLE log (user, event, properties)")
            connection.executemany("INSERT INTO log VALUES (?, ?, ?)", rows)
            connection.commit()
            connection.close()
            return "log.db"
    return pd.DataFrame(RECORDS)


@pytest.mark.parametrize("container", ["lines", "indented", "pages", "graphql", "csv", "parquet", "sqlite", "pandas"])
def test_array_of_lines_becomes_rows_in_every_container(container, write_file):
    log = create_input(container, write_file)
    assert read_rows(log, "user", "product_id", "total", "price") == EXPECTED_ROWS
    source = open_source(log, ReadOptions())
    assert source.has_nested_lines
    assert source.order_level_columns == {"user", "event", "total"}
    assert list(next(source.iter_batches()).line_numbers - next(source.iter_batches()).line_numbers[0]) == [0, 1, 1, 2]


def test_lines_and_keys_that_first_appear_late_are_found(write_file, monkeypatch):
    monkeypatch.setattr(nested, "_SLICE_ROWS", 1)
    monkeypatch.setattr(json_documents, "_BLOCK_BYTES", 64)
    log = write_file(json.dumps([{"user": "z", "event": "view"}, *RECORDS]), "log.json")
    assert read_rows(log, "user", "product_id", "total", "price") == [("z", None, None, None), *EXPECTED_ROWS]


def test_key_of_both_an_order_and_its_lines_names_the_line(write_file):
    edges = [{"node": {"sku": "A", "quantity": 1}}, {"node": {"sku": "B", "quantity": 2}}]
    log = write_file(json.dumps({"user": "a", "quantity": 3, "lineItems": {"edges": edges}}), "log.jsonl")
    assert read_rows(log, "sku", "quantity", "order.quantity") == [("A", "1", "3"), ("B", "2", "3")]


def test_key_value_arrays_become_columns(write_file):
    parameters = [
        {"key": "currency", "value": {"string_value": "USD", "int_value": None}},
        {"key": "session", "value": {"string_value": None, "int_value": 7}},
        {"key": "unset", "value": {"string_value": None, "int_value": None}},
    ]
    log = write_file(format_lines([{"user": 1, "event_params": parameters}, {"user": 2}]), "log.jsonl")
    assert read_rows(log, "currency", "session", "unset") == [("USD", "7", None), (None, None, None)]


def test_two_arrays_of_lines_require_a_choice(write_file):
    record = {"user": "a", "bought": [{"sku": "A"}], "suggested": [{"sku": "B"}, {"sku": "C"}]}
    log = write_file(json.dumps(record), "log.jsonl")
    with pytest.raises(InvalidInputError, match=r'"bought" or "suggested"') as error:
        read_events(log)
    assert "suggested.sku" in error.value.hint
    assert read_events(log, columns={"item": "suggested.sku"}).table["item"].to_pylist() == ["B", "C"]


def test_choice_between_arrays_is_saved(write_file, tmp_path):
    record = {"user": "a", "bought": [{"sku": "A"}], "suggested": [{"sku": "B"}, {"sku": "C"}]}
    workspace = Workspace(tmp_path / "workspace")
    workspace.ingest(write_file(json.dumps(record), "first.jsonl"), columns={"item": "suggested.sku"})
    assert workspace.ingest(write_file(json.dumps(record | {"user": "b"}), "second.jsonl")).used.row_count == 2


def test_record_of_a_user_is_not_unwrapped(write_file):
    log = write_file(json.dumps({"events": [{"sku": "A"}, {"sku": "B"}], "user_id": "a"}), "log.jsonl")
    assert read_rows(log, "user_id", "sku") == [("a", "A"), ("a", "B")]


def test_free_text_with_some_json_stays_text(write_file):
    log = write_file('user,query\n1,tea\n2,cups\n3,"{""a"": 1}"\n')
    assert read_rows(log, "query") == [("tea",), ("cups",), ('{"a": 1}',)]


def test_long_whole_numbers_stay_exact(write_file):
    ids = [2**53 + 1, 2**64 + 1, 10**30 + 1]
    log = write_file(json.dumps([{"user": {"id": value}, "items": [{"sku": value}]} for value in ids]), "log.json")
    assert read_rows(log, "user.id", "sku") == [(str(value), str(value)) for value in ids]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_array_is_split_like_the_standard_parser(encoding, tmp_path, monkeypatch):
    generator = random.Random(0)
    queries = ["q" + "".join(generator.choices('"\\[]{},: 茶', k=generator.randrange(9))) for _ in range(12)]
    log = tmp_path / "log.json"
    log.write_text(json.dumps([{"user": 1, "query": query} for query in queries], ensure_ascii=False), encoding)
    monkeypatch.setattr(json_documents, "_BLOCK_BYTES", 37)
    assert read_rows(log, "query") == [(query,) for query in queries]


@pytest.mark.parametrize("text", ['[{"user": 1, "item": 2}, {"user": 1', '{"orders": [{"user": 1, "item": 2},'])
def test_truncated_json_is_refused(text, write_file):
    with pytest.raises(InvalidInputError, match="unbalanced"):
        read_events(write_file(text, "log.json"))


def test_oversized_array_element_is_refused_before_its_end(write_file, monkeypatch):
    monkeypatch.setattr(json_documents, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(json_documents, "_BLOCK_BYTES", 1000)
    with pytest.raises(LimitExceededError, match="row larger"):
        read_events(write_file('[{"user": 1, "item": "' + "x" * 5000, "log.json"))


def test_repetition_of_order_fields_is_limited(write_file, monkeypatch):
    monkeypatch.setattr(repetition, "MAX_REPEATED_BYTES", 10_000)
    record = {"user": 1, "note": "x" * 1000, "items": [{"sku": "A"}] * 20}
    with pytest.raises(LimitExceededError, match="20 lines"):
        read_events(write_file(json.dumps(record), "log.jsonl"))


@pytest.mark.parametrize(
    ("text", "expected_titles"),
    [
        ("宝贝标题,宝贝种类\nu,1,茶杯，茶壶,2\nu,2,大号，加厚,1", ["茶杯", "茶壶", "大号，加厚"]),
        (
            "宝贝标题\nu,1,茶杯，茶壶\nu,2,茶杯\nu,3,茶壶\nu,4,茶杯，大号",
            ["茶杯", "茶壶", "茶杯", "茶壶", "茶杯，大号"],
        ),
        ("宝贝标题\nu,1,茶杯，茶壶\nu,1,茶杯\nu,3,茶壶", ["茶杯，茶壶", "茶杯", "茶壶"]),  # One row per line.
        ("全部商品名称\nu,1,茶杯，大号(2件);茶壶(1件)", ["茶杯，大号", "茶壶"]),
    ],
)
def test_title_is_split_only_if_it_is_proven_to_be_a_list(text, expected_titles, write_file):
    title_column = text.replace("\n", ",").split(",")[0]
    assert [title for (title,) in read_rows(write_file(f"买家会员名,订单编号,{text}"), title_column)] == expected_titles


def test_recbole_types_are_removed_from_every_kind_of_file(write_file):
    log = write_file("user_id:token\titem_id:token\trating:float\n1\t7\t4\n", "ml.inter")
    assert read_events(log).table.select(["user", "item", "rating"]).to_pylist() == [
        {"user": "1", "item": "7", "rating": 4}
    ]
    items = write_file("item_id:token\tmovie_title:token_seq\tclass:token_seq\n7\tToy Story\tComedy Drama\n", "ml.item")
    assert open_source(items, ReadOptions(), "items").first_table.to_pylist() == [
        {"item_id": "7", "title": "Toy Story", "category": "Comedy|Drama"}
    ]


def test_json_logs_with_different_keys_are_combined(write_file):
    write_file(json.dumps({"type": "identify", "user": "a", "time": 1, "traits": {"plan": "pro"}}), "logs/1.jsonl")
    write_file(json.dumps({"type": "track", "user": "b", "time": 2, "properties": {"sku": "A"}}), "logs/2.jsonl")
    assert read_rows("logs", "user", "plan", "sku") == [("a", "pro", None), ("b", None, "A")]


def test_id_of_a_record_with_lines_is_its_order_id(write_file):
    records = [{"id": number, "user": "a", "lines": [{"sku": "A", "price": 3}]} for number in (7, 8)]
    assert read_events(write_file(format_lines(records), "log.jsonl")).table["order"].to_pylist() == ["7", "8"]
