"""Text files as real systems export them yield the same events as a clean CSV file."""

import csv
import gzip
import io
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from limner import LimnerError, read_events
from tests.support.reader_messages import capture_read_error

CLEAN_CSV = "user,item,time,amount\n007,咖啡豆,2024-01-31 08:05:00,1234.5\n7,红茶,2024-02-01 00:00:00,2\n"
EXPECTED = [
    {"user": "007", "item": "咖啡豆", "time": datetime(2024, 1, 31, 8, 5, tzinfo=UTC), "amount": 1234.5},
    {"user": "7", "item": "红茶", "time": datetime(2024, 2, 1, tzinfo=UTC), "amount": 2.0},
]
HEADER, DATA_LINES = CLEAN_CSV.split("\n", 1)

CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace("1234.5", "1.234,50"),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "double colons": CLEAN_CSV.replace(",", "::"),
    "runs of spaces": CLEAN_CSV.replace(" ", "T").replace(",", "   "),
    "windows": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "title": "Sales, January\nExported by the shop\n\n" + CLEAN_CSV,
    "padded title": "订单明细,,,\n,,,\n" + CLEAN_CSV,
    "sep line": "sep=,\n" + CLEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,\n   \n"),
    "case and spaces": " USER ID ,Item-Id,TimeStamp, Amount (£)\n" + DATA_LINES.replace(",", " , "),
    "chinese": "买家会员名,商品编号,下单时间,实付金额（元）\n" + DATA_LINES,
    "trailing separators": HEADER + "\n" + DATA_LINES.replace("\n", ",\n"),
    "one trailing separator": CLEAN_CSV[:-1] + ",,\n",
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN_CSV.splitlines()),
    "excel text escape": CLEAN_CSV.replace("007", '="007"'),
    "total": CLEAN_CSV + "合计,,,1236.5\n",
    "counted total": CLEAN_CSV + "合计：2笔,,,1236.5\n",
    "unlabeled total and footnotes": CLEAN_CSV + ",,,1236.5\n导出时间：今天,,,\nThank you\n",
    "concatenated files": CLEAN_CSV.replace("\n7,", f"\n{HEADER}\n7,"),
    "no last newline": CLEAN_CSV[:-1],
}


def read_rows(log, **options):
    return read_events(log, **options).table.select(["user", "item", "time", "amount"]).to_pylist()


def read_column(log, role, **options):
    return read_events(log, **options).table[role].to_pylist()


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_each_csv_variant_yields_same_events(write_file, variant):
    assert read_rows(write_file(CSV_VARIANTS[variant])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_encoding_is_detected(write_file, encoding):
    assert read_rows(write_file(CSV_VARIANTS["chinese"], encoding=encoding)) == EXPECTED


@pytest.mark.parametrize("item", ["€1", "×°", "👨‍💻✅", "é", "用户甲"])
def test_valid_utf8_is_always_read_as_utf8(write_file, item):
    assert read_column(write_file(f"user,item\na,$1\nb,{item}\n"), "item")[1] == item


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-8"])
@pytest.mark.parametrize("name", ["陈", "苹果", "男", "上海市", "iPhone手机"])
def test_single_chinese_id_among_ascii_rows_is_decoded(write_file, encoding, name):
    for row_index in (0, 300, 599):
        users = [f"u{index}" for index in range(600)]
        users[row_index] = name
        text = "user,item,time\n" + "".join(f"{user},p1,2024-01-01 10:00:00\n" for user in users)
        assert read_column(write_file(text, encoding=encoding), "user") == users


def test_windows_1252_is_detected(write_file):
    log = write_file("user,item\nJosé,Crème brûlée\nZoë,Café au lait\n", encoding="cp1252")
    assert read_column(log, "item") == ["Crème brûlée", "Café au lait"]


@pytest.mark.parametrize("name", ["Müller", "São Paulo", "Éléonore", "it’s", "Größe", "Conceição", "20°C", "José"])
@pytest.mark.parametrize("ascii_row_count", [0, 600])
def test_single_accented_name_is_not_decoded_as_chinese(write_file, name, ascii_row_count):
    users = [name, *(f"u{index}" for index in range(ascii_row_count))]
    log = write_file("user,item\n" + "".join(f"{user},p1\n" for user in users), encoding="cp1252")
    assert read_column(log, "user") == users


@pytest.mark.parametrize(
    ("encoding", "items"),
    [
        ("gbk", ["A型B"]),
        ("gbk", ["咖啡豆", "红茶", "牛奶"]),
        ("big5", ["鳳梨酥禮盒", "烏龍茶"]),
        ("shift_jis", ["抹茶クッキー", "りんご"]),
        ("euc_kr", ["무선 이어폰", "녹차"]),
        ("cp1251", ["Чай чёрный", "Футболка"]),
        ("cp1252", ["AÇÃO"]),
        ("cp1252", [f"Voucher £{amount}" for amount in range(10)]),
    ],
)
def test_legacy_encoding_is_detected_under_ascii_header(write_file, encoding, items):
    log = write_file("user,item\n" + "".join(f"a,{item}\n" for item in items), encoding=encoding)
    assert read_column(log, "item") == items


def test_encoding_option_overrides_detection(write_file):
    assert read_column(write_file("user,item\na,Łyżka\n", encoding="cp1250"), "item", encoding="cp1250") == ["Łyżka"]


def test_damaged_utf8_is_not_read_as_another_encoding(write_file):
    Path("log.csv").write_bytes(("user,item\n" + "a,咖啡豆\n" * 20).encode() + b"a,\xe5\x92\n")
    assert "--encoding" in capture_read_error("log.csv")


def test_invalid_bytes_after_detection_sample_require_encoding_option(write_file, monkeypatch):
    monkeypatch.setattr("limner.io.sources.text.HEAD_BYTES", 64)
    log = write_file("user,item\n" + "a,x\n" * 50 + "a,咖啡\n", encoding="gbk")
    assert "--encoding gbk" in capture_read_error(log)
    assert read_column(log, "item", encoding="gbk")[-1] == "咖啡"


def test_gzipped_csv_and_text_with_xls_extension_are_read(write_file):
    Path("LOG.CSV.GZ").write_bytes(gzip.compress(CLEAN_CSV.encode()))
    assert read_rows("LOG.CSV.GZ") == read_rows(write_file(CSV_VARIANTS["tabs"], "export.xls")) == EXPECTED


def test_headerless_file_requires_column_positions(write_file):
    log = write_file(DATA_LINES)
    assert "--column user=1 --column item=2" in capture_read_error(log)
    assert read_rows(log, columns={"user": 1, "item": 2, "time": 3, "amount": 4}) == EXPECTED


@given(st.lists(st.text("ab7 ,;|\t\"'\n中é", min_size=1).map(lambda text: f"x{text}x"), min_size=2, max_size=8))
def test_quoted_ids_round_trip(tmp_path, ids):
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["user", "item", *"abcdef"])
    writer.writerows([raw_id, raw_id, *"123456"] for raw_id in ids)
    (tmp_path / "ids.csv").write_bytes(buffer.getvalue().encode())
    assert read_column(tmp_path / "ids.csv", "item", encoding="utf-8") == ids


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["17850.0", "17850", "", "NaN", "NULL", "0"], ["17850", "17850", None, None, None, "0"]),
        (["1.0", "1.10", "1.1"], ["1.0", "1.10", "1.1"]),
        (["1e5", "100000", "9007199254740993"], ["1e5", "100000", "9007199254740993"]),
    ],
)
def test_ids_stay_text_except_for_zero_fraction_of_integers(write_file, ids, expected):
    log = write_file("user,item\n" + "".join(f"{raw_id},x\n" for raw_id in ids))
    assert read_column(log, "user") == expected


def test_basket_file_yields_one_order_per_line(write_file):
    events = read_events(write_file("milk,bread\nmilk\n\n beer , milk,nappies,\ntea,jam,rye,oats\n")).table.to_pydict()
    assert events["item"][:6] == ["milk", "bread", "milk", "beer", "milk", "nappies"]
    assert [order.partition("-")[2] for order in events["order"]] == list("1124445555")
    assert len(read_events(write_file("a,b\nc,d\n"), baskets=True)) == 4


def test_category_spellings_are_unified(write_file):
    log = write_file("user,item,category\na,x,Beauty\nb,x,Beauty|Home\nc,x,BEAUTY.\nd,x,\"['home', 'Home']\"\n")
    assert read_column(log, "category") == ["Beauty", "Beauty|Home", "Beauty", "Home|Home"]


def test_rejected_rows_have_correct_line_numbers_across_batches(write_file, caplog, monkeypatch):
    monkeypatch.setattr("limner.io.sources.csv_reader.BLOCK_BYTES", 200)
    valid_lines = ["a,x,2024-01-31,1,"] * 40
    lines = [
        "title",
        "user,item,time,amount,note",
        'a,x,2024-01-31,1,"two\nlines"',
        "",
        *valid_lines,
        "b,short",
        *valid_lines,
        "c,x,2024-01-31,free,",
        "d,x,2999-01-01,5,",
    ]
    audit = read_events(write_file("\n".join(lines) + "\n")).audit
    valid_count = 1 + 2 * len(valid_lines)  # Includes the row that spans two lines.
    assert audit.used.row_count == valid_count
    assert audit.rejected.row_count == 3
    assert audit.read.row_count == valid_count + 3
    assert audit.rejected.net_amount == 5
    assert "line 46: expected 5 fields, found 2" in caplog.text
    assert 'line 87: column "amount" contains "free"' in caplog.text
    assert 'line 88: column "time" contains "2999-01-01", which is in the future' in caplog.text


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        ("user,item\n", "has no rows"),
        ("who,what\na,b\n", '"who" and "what"'),
        ("user,item,type\na,x,0\na,x,1\n", "--action 0=click --action 1=purchase"),
        ("user,item,action\na,x,pv\na,x,wiggle\n", "--action wiggle=click"),
        (
            "user,item,下单时间,交易时间\na,x,2024-01-01,2024-01-02\n",
            "--column time=下单时间 or --column time=交易时间",
        ),
        ("user,item,ship_date\na,x,2024-01-01\n", "--column time=ship_date"),
        ("user,item,amount\na,x,1\nb,x,free\n", "over 5%"),
        ("user,item,amount\na,x,$1\nb,x,€1\n", "one currency"),
        ("order,user,item,price,amount\n1,a,x,30,50\n1,a,y,70,50\n", "--column order_total=amount"),
        ("user,item,amount\na,x,bob.smith@x.com\n", "b***@x"),
        ("user,item\n1.23457E+17,x\n", "truncated them"),
        ("userID,friendID,date\n1,2,2024-01-01\n", "--kind contacts"),
        ('user,item,note\na,x,"5 inch\nb,y,\nc,z,\nd,z,\n', "line 2 has an unclosed quote"),
    ],
)
def test_invalid_or_ambiguous_file_fails_with_its_cause(write_file, text, expected_message):
    assert expected_message in capture_read_error(write_file(text))


def test_error_names_damaged_file(write_file):
    Path("truncated.csv.gz").write_bytes(gzip.compress(CLEAN_CSV.encode() * 50)[:-20])
    damaged_logs = [
        "truncated.csv.gz",
        write_file(CLEAN_CSV, "fake.parquet"),
        write_file(CLEAN_CSV, "fake.zip"),
        write_file("PK\x03\x04", "fake.xlsx"),
    ]
    for log in damaged_logs:
        with pytest.raises(LimnerError, match=f"{log}.* damaged"):
            read_events(log)
