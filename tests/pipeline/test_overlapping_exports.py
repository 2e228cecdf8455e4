"""Several exports combine so that no total is doubled or stale, in the audit, the build and `read_events`."""

import random
from collections import Counter
from datetime import datetime, timedelta

import pyarrow as pa
import pytest

import limner
from limner.common import engines, sql
from limner.data.events.audit import RowTotals
from limner.errors import InvalidInputError
from limner.pipeline.compaction import compact_event_queue
from limner.pipeline.event_log.distinct_events import build_distinct_queries
from limner.pipeline.event_log.time_histogram import TimeHistogram
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import ImportStore

TIMEZONE = "Asia/Shanghai"
HEADER = "order_id,user,time,item,amount,status\n"


@pytest.fixture
def ingest_files(workspace, write_file):
    """A function that imports CSV texts in order, and returns the net amount that their audits add up to."""
    file_names = (f"{index}.csv" for index in range(1000))

    def ingest(*csv_texts, **options):
        audits = [
            workspace.ingest(write_file(text, next(file_names)), timezone=TIMEZONE, **options) for text in csv_texts
        ]
        return sum((audit.used + audit.anonymous for audit in audits), RowTotals()).net_amount

    return ingest


def read_built_events(workspace, cutoff=None):
    """Return the purchases and returns that a build would read, without the cost of one."""
    directory = WorkspaceDirectory(workspace.path)
    store = ImportStore(directory.imports_directory, directory.catalog.list_imports())
    with sql.connect_duckdb(TIMEZONE) as connection:
        histogram = TimeHistogram.from_imports(connection, store) if "time" in store.roles else None
        queries = build_distinct_queries(store, histogram, "action IN ('purchase', 'return')", cutoff)
        tables = [connection.sql(f'SELECT "user", "order", item, time, amount FROM ({query})') for query in queries]
        return [row for table in tables for row in table.to_arrow_table().to_pylist()]


def sum_amounts(rows, role="order"):
    totals = Counter()
    for row in rows:
        totals[row[role]] += row["amount"]
    return {key: round(total, 6) for key, total in totals.items()}


@pytest.mark.parametrize("step", [1, -1], ids=["oldest-first", "newest-first"])
def test_most_advanced_status_wins_in_either_import_order(workspace, ingest_files, step):
    orders = HEADER + (
        "A1,a,2024-03-01 06:00,mug,20,paid\n"  # The previous day in UTC.
        "A2,b,2024-03-01 23:50,mug,20,unpaid\n"
        "A3,c,2024-03-02 10:00,pen,4,paid\nA3,c,2024-03-02 10:00,pen,4,paid\n"
        "A4,d,2024-03-03 10:00,pen,4,paid\nA4,d,2024-03-03 10:00,lamp,60,paid\n"
        "A5,e,2024-03-04 10:00,pen,4,paid\nA5,e,2024-03-04 10:00,lamp,60,paid\n"
        "A6,f,2024-03-09 10:00,pen,4,paid\nA6,f,2024-03-09 10:00,lamp,60,paid\n"
    )
    updates = HEADER + (
        "A1,a,2024-03-01,mug,20,paid\nA2,b,2024-03-03,mug,20,paid\n"
        "A3,c,2024-03-02,pen,4,cancelled\nA4,d,2024-03-03,lamp,60,refunded\n"
    )
    order_level_updates = "order_id,status,refund_amount\nA5,cancelled,\nA6,paid,16\n"
    expected = {"A1": 20, "A2": 20, "A4": 4, "A6": 48}
    assert ingest_files(*[orders, updates, order_level_updates][::step]) == sum(expected.values())
    rows = read_built_events(workspace)
    assert sum_amounts(rows) == expected
    assert [row["time"].hour for row in rows if row["order"] == "A1"] == [6]


@pytest.mark.parametrize("step", [1, -1], ids=["orders-first", "lines-first"])
def test_order_table_and_line_table_give_one_set_of_lines(workspace, ingest_files, step):
    orders = (
        "order_id,user,time,amount,status\nB1,a,2024-03-01 10:00,100,paid\nB2,b,2024-03-02 10:00,30,cancelled\n"
        "B3,c,2024-03-03 10:00,7,paid\nB5,d,2024-03-03 11:00,9,unpaid\n"
    )
    lines = "order_id,item,quantity,price\nB1,x,1,40\nB1,y,2,20\nB1,z,1,40\nB2,x,1,30\nB4,y,1,11\nB5,y,1,9\n"
    assert ingest_files(*[orders, lines][::step]) == 100 + 7 + 11
    rows = read_built_events(workspace)
    assert sum_amounts(rows, "user") == {"a": 100, "c": 7, None: 11}
    assert sorted((row["amount"], row["time"].day) for row in rows if row["user"] == "a") == [
        (33.33, 1),
        (33.33, 1),
        (33.34, 1),
    ]


def test_build_excludes_items_after_allocating_order_total(workspace, ingest_files):
    orders = "order_id,user,time,amount\nB1,a,2024-03-01 10:00,90\n"
    lines = "order_id,user,item,amount\nB1,a,x,80\nB1,a,POST,20\n"
    assert ingest_files(orders, lines, exclude_items="POST") == 72
    workspace.build(model="popular")
    assert workspace.profile("a")["labels"]["spend"] == 72


def test_status_history_counts_each_order_once_at_its_last_status(workspace, ingest_files):
    history = HEADER + (
        "C1,a,2024-03-01 10:00,mug,20,unpaid\nC1,a,2024-03-01 10:05,mug,20,paid\n"
        "C1,a,2024-03-02 09:00,mug,20,shipped\nC1,a,2024-03-05 09:00,mug,20,completed\n"
        "C2,b,2024-03-01 10:00,pen,4,paid\nC2,b,2024-03-04 10:00,pen,4,cancelled\n"
        "C3,c,2024-03-01 10:00,pen,4,paid\nC3,c,2024-03-01 10:00,pen,4,paid\n"
        "C5,e,2024-03-01 10:00,pen,4,unpaid\nC5,e,2024-03-01 10:00,mug,20,unpaid\n"
        "C4,d,2024-03-01 10:00,pen,4,paid\nC4,d,2024-03-01 10:00,pen,4,cancelled\n"
    )
    assert ingest_files(history) == limner.read_events("0.csv").audit.used.net_amount == 20 + 8
    assert sum_amounts(read_built_events(workspace)) == {"C1": 20, "C3": 8}
    cutoff = datetime.fromisoformat("2024-03-03T00:00+08:00")
    assert sum_amounts(read_built_events(workspace, cutoff)) == {"C1": 20, "C2": 4, "C3": 8}


def test_cancellation_and_refund_events_that_name_only_the_order(write_file):
    purchases = "".join(
        f"D{index},u{index},2024-03-01 10:00,purchase,x,2,30\nD{index},u{index},2024-03-01 10:00,purchase,y,1,10\n"
        for index in range(1, 7)
    )
    notices = (
        "D1,u1,2024-03-02 10:00,cancelled,,,\n"
        "D2,,2024-03-02 10:00,return,,,\n"
        "D3,,2024-03-02 10:00,return,,,15\n"
        "D4,u4,2024-03-02 10:00,return,x,1,\n"
        "D5,u5,2024-03-02 10:00,cancelled,,,40\nD5,u5,2024-03-03 10:00,return,,,40\n"
        "D6,u6,2024-03-02 10:00,return,,,46\n"  # Includes shipping.
    )
    events = limner.read_events(write_file("order_id,user,time,action,item,quantity,amount\n" + purchases + notices))
    rows = [row for row in events.table.to_pylist() if row["action"] != "cancelled"]
    assert sum_amounts(rows, "user") == {"u3": 40 - 15, "u4": 40 - 15}
    assert events.audit.used.net_amount == 50


def test_refund_that_is_both_a_status_and_a_return_is_deducted_once(write_file):
    log_path = write_file(
        "order_id,user,time,item,amount,refund_amount,status\n"
        "E1,a,2024-03-01 10:00,x,20,0,refunded\nE1,a,2024-03-02 10:00,x,-20,0,paid\n"
        "E2,b,2024-03-01 10:00,x,20,5,paid\nE2,b,2024-03-02 10:00,x,-5,0,paid\n"
    )
    assert limner.read_events(log_path).audit.used == RowTotals(1, 15)


def test_order_restated_with_fewer_lines_or_other_item_column_counts_once(workspace, ingest_files):
    by_id = HEADER + "".join(
        f"F{index},a,2024-03-01 1{index}:00,{item},{amount},paid\n"
        for index in (1, 2)
        for item, amount in (("x", 10), ("y", 30))
    )
    by_title = HEADER.replace("item", "product_name") + "F1,Ann,2024-03-01 11:00,Mug,10,paid\n"
    by_title += "F1,Ann,2024-03-01 11:00,Lamp,30,paid\n"
    first_line_with_total = HEADER + "F2,a,2024-03-01 12:00,x,40,cancelled\n"
    assert ingest_files(by_id, by_title, first_line_with_total) == 40
    assert sum_amounts(read_built_events(workspace)) == {"F1": 40}


def test_new_version_of_delta_table_replaces_earlier_import(workspace):
    deltalake = pytest.importorskip("deltalake")
    for users in (["a", "b"], ["a", "c"]):
        deltalake.write_deltalake("table", pa.table({"user": users, "amount": [1, 2]}), mode="overwrite")
        workspace.ingest("table")
    assert sum_amounts(read_built_events(workspace), "user") == {"a": 1, "c": 2}


def test_receipt_numbers_that_restart_daily_are_separate_orders(workspace, ingest_files):
    header = "order_id,user,time,item,amount\n"
    days = [header + f"1,a,2024-03-0{day} 08:00,coffee,3\n2,,2024-03-0{day} 09:00,tea,2\n" for day in (1, 2)]
    assert ingest_files(*days, days[1].replace(",", ";")) == 2 * (3 + 2)
    assert sorted(sum_amounts(read_built_events(workspace)).values()) == [2, 2, 3, 3]


def test_receipt_numbers_that_restart_per_till_are_separate_orders(workspace, ingest_files):
    header = "order_id,time,item,amount\n"
    tills = [header + f"1,2024-03-01 08:{minute},coffee,3\n2,2024-03-01 09:{minute},tea,2\n" for minute in (10, 40)]
    assert ingest_files(*tills) == 2 * (3 + 2)
    assert len(read_built_events(workspace)) == 4


def test_anonymous_dated_lines_are_duplicates_only_if_files_overlap(workspace, ingest_files):
    header = "user,date,item,amount\n"
    first_till = header + "guest,2024-03-01,coffee,3\n,2024-03-01,tea,2\n,2024-03-02,cake,5\n"
    second_till = header + "guest,2024-03-01,coffee,3\n,2024-03-01,juice,4\n,2024-03-02,bun,1\n"
    next_export_of_first_till = header + ",2024-03-02,cake,5\nguest,2024-03-03,tea,2\n"
    assert ingest_files(first_till, second_till, next_export_of_first_till) == 10 + 8 + 2
    assert sum_amounts(read_built_events(workspace), "item")["coffee"] == 6


def test_dated_and_timed_exports_without_order_ids_overlap(workspace, ingest_files):
    timed = "user,time,item,amount\na,2024-03-01 10:00,x,1\nb,2024-03-02 06:00,x,2\n"
    dated = "user,time,item,amount\nb,2024-03-02,x,2\nc,2024-03-03,x,4\n"
    assert ingest_files(timed, dated) == 7
    assert sum_amounts(read_built_events(workspace), "user") == {"a": 1, "b": 2, "c": 4}


def test_files_without_times_are_merged_if_evident_and_otherwise_ask(workspace, ingest_files):
    first = "user,item,amount\na,x,1\nb,x,2\nc,x,4\n"
    assert ingest_files(first, first + "d,x,8\n") == 15
    ambiguous = "user,item,amount\nd,x,8\ne,x,16\n"
    with pytest.raises(InvalidInputError, match="1 row also occurs in another file") as error:
        ingest_files(ambiguous)
    assert 'overlap="merge"' in error.value.hint
    assert 'overlap="keep"' in error.value.hint
    assert ingest_files(ambiguous, overlap="keep") == 24
    assert ingest_files(ambiguous, overlap="merge") == 16  # It replaces the previous import.
    assert sum_amounts(read_built_events(workspace), "item") == {"x": 31}


def test_old_retry_is_found_without_opening_unrelated_imports(workspace, ingest_files):
    header = "event_id,user,time,item,amount\n"
    ingest_files(*(header + f"e{day},a,2024-03-0{day} 10:00,x,1\n" for day in range(1, 6)))
    for record in workspace.imports()[1:3]:
        for path in (workspace.path / "imports" / record.directory_name).iterdir():
            path.write_bytes(b"unreadable")
    assert ingest_files(header + "e1,a,2024-03-01 10:00,x,1\ne9,a,2024-06-01 11:00,x,2\n") == 2
    workspace.undo(1)
    workspace.undo(6)
    assert ingest_files(header + "e1,a,2024-07-01 10:00,x,1\n") == 1


def test_live_events_without_id_count_once_with_their_export(workspace, ingest_files):
    ingest_files("user,time,item,amount\na,2024-03-01 10:00,x,1\n")
    live_times = ["2024-03-02 10:00:02", "2024-03-02 10:00:40", "2024-03-02 17:00:00"]
    workspace.live().record([{"user": "a", "item": "y", "amount": 10, "time": time} for time in live_times])
    compact_event_queue(WorkspaceDirectory(workspace.path))
    assert ingest_files("user,time,item,amount\na,2024-03-02 10:00:00,y,10\nb,2024-03-02 11:00:00,y,10\n") == 10
    assert sum_amounts(read_built_events(workspace), "user") == {"a": 31, "b": 10}


def generate_order(generator, index):
    """Return an order with its lines in cents, and the days on which it was placed, paid and canceled."""
    day = index // 3
    return {
        "id": f"S{1000 + index}",
        "user": f"u{generator.randrange(12)}",
        "time": datetime(2024, 3, 1, generator.randrange(1, 24)) + timedelta(days=day),
        "lines": [(generator.choice("wxyz"), generator.randrange(1, 9999)) for _ in range(generator.randint(1, 3))],
        "placed": day,
        "paid": day + generator.choice([0, 0, 3, 99]),
        "canceled": day + generator.choice([5, 9, 99, 99, 99]),
    }


def render_export(orders, day, layout):
    """Return the CSV text of `orders` as of `day`."""
    rows = []
    for order in orders:
        status = "cancelled" if order["canceled"] <= day else "paid" if order["paid"] <= day else "unpaid"
        time = order["time"].date() if layout == "dates" else order["time"]
        lines = [("", sum(cents for _, cents in order["lines"]))] if layout == "orders" else order["lines"]
        rows += [f"{order['id']},{order['user']},{time},{item},{cents / 100},{status}\n" for item, cents in lines]
    text = HEADER + "".join(rows)
    return text.replace(",,", ",").replace(",item", "") if layout == "orders" else text


def test_random_overlapping_exports_give_totals_of_order_book(workspace, ingest_files):
    generator = random.Random(1)
    orders = [generate_order(generator, index) for index in range(60)]
    last_day = 40
    cut = generator.randrange(10, 50)
    selections = [(orders[: cut + 5], last_day), (orders[cut:], last_day)]
    selections += [
        ([order for order in orders if order["placed"] <= day and generator.random() < 0.7], day)
        for day in generator.sample(range(2, 25), 2)
    ]
    generator.shuffle(selections)
    layouts = generator.sample(["lines", "lines", "dates", "orders"], 4)
    exports = [render_export(*selection, layout) for selection, layout in zip(selections, layouts, strict=True)]

    expected = {
        order["id"]: sum(cents for _, cents in order["lines"]) / 100
        for order in orders
        if order["paid"] <= last_day < order["canceled"]
    }
    assert ingest_files(*exports, columns={"amount": "amount"}) == round(sum(expected.values()), 2)
    engine = engines.Engine(workspace.path / "scratch")
    engine.worker_count = 2  # Several workers split the rows as Spark does.
    with engines.use_engine(engine):
        assert sum_amounts(read_built_events(workspace)) == expected
