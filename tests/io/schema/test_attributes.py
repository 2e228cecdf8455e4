"""Brand columns, and the codes in the MovieLens user file."""

import pytest

from limner import read_events
from limner.data.events.read_options import ReadOptions
from limner.io.importer import create_parser, read_all_records
from limner.io.sources.factory import open_source


def read_table(path, kind):
    parser = create_parser(open_source(path, ReadOptions(), kind), ReadOptions(), "UTC", kind)
    records, _ = read_all_records(parser)
    return records.to_pydict()


def test_brands_are_multi_valued_and_use_most_common_spelling(write_file):
    log = write_file("user,item,品牌\na,x,Acme\na,y,ACME | Bolt\nb,x,Acme\n")
    assert read_events(log).table["brand"].to_pylist() == ["Acme", "Acme|Bolt", "Acme"]


@pytest.mark.parametrize(
    ("header", "expected_roles"),
    [
        ("brand_id,note", ["item", None]),
        ("brand,brand_id", ["brand", "item"]),
        ("brand,title", ["brand", "item"]),
        ("item,brand_id", ["item", "brand"]),
    ],
)
def test_brand_is_item_only_without_another_item_column(write_file, header, expected_roles):
    audit = read_events(write_file(f"user,{header}\na,1,2\n")).audit
    assert [column.role for column in audit.columns[1:]] == expected_roles


def test_item_table_uses_brand_as_attribute_or_as_key(write_file):
    assert read_table(write_file("sku,Brand,brand_name\nx,Acme,Acme Ltd\n"), "items")["brand"] == ["Acme"]
    assert read_table(write_file("brand_id,category\n7,Tea\n"), "items")["item"] == ["7"]


def test_movielens_user_codes_are_decoded(write_file):
    path = write_file("7::F::1::10::00001\n8::M::56::20::00002\n9::M::45::0::00003\n", "users.dat")
    users = read_table(path, "users")
    assert users["context.age"] == ["under 18", "56+", "45-49"]
    assert users["context.occupation"] == ["K-12 student", "writer", "other"]


def test_ages_in_years_are_not_decoded_as_movielens_codes(write_file):
    path = write_file("7::F::25::1::00001\n8::M::31::2::00002\n", "users.dat")
    assert read_table(path, "users")["context.age"] == ["25", "31"]
