import csv
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import limner

LOG = "user,item,title\n007,x,Tea\n007,y,Jam\n7,x,Tea\n7,z,Rye\n-1x,x,Tea\n"


def test_demo_builds_a_workspace_and_suggests_working_commands(run_cli):
    output = run_cli("demo", "--events", 3000).stdout
    assert "synthetic-shop.csv" in output
    _, _, suggestions = output.partition("Next:")
    suggested_commands = [line.strip().removeprefix("limner").split() for line in suggestions.splitlines() if line]
    assert [run_cli(*arguments).exit_code for arguments in suggested_commands] == [0, 0, 0]
    assert run_cli("demo", "--events", 2000, "--seed", 1, "--json").json["build"]["events"] == 2000


def test_run_reads_a_delicious_style_log_without_flags(run_cli, write_file):
    start_ms = 1289255362000  # 2010-11-08 22:29:22 UTC
    rows = "".join(f"{index % 9}\t{index % 31}\t{index % 5}\t{start_ms + index * 1000}\r\n" for index in range(200))
    result = run_cli("run", write_file("userID\tbookmarkID\ttagID\ttimestamp\r\n" + rows, "tagged.dat"), "--json").json
    assert [column["role"] for column in result["import"]["columns"]] == ["user", "item", "tag", "time"]
    assert result["build"]["as_of"] == "2010-11-09T00:00:00Z"
    assert len(run_cli("recommend", "3", "--model", "tag-tfidf", "-n", 4, "--json").json) == 4


def test_recommend_matches_the_python_api(run_cli, write_file):
    run_cli("run", write_file(LOG), "--model", "item-cf", "--param", "k=5")
    expected = limner.models.ItemCF(k=5).fit("log.csv").recommend()
    run_cli("recommend", "--all", "-o", "from_workspace.parquet")
    run_cli("recommend", "--all", "--from", "log.csv", "--model", "item-cf", "-o", "from_log.parquet")
    assert pq.read_table("from_workspace.parquet") == pq.read_table("from_log.parquet") == expected
    piped_rows = list(csv.DictReader(run_cli("recommend", "--all").stdout.splitlines()))
    assert [row["item"] for row in piped_rows] == expected["item"].to_pylist()
    assert "related to Tea" in run_cli("recommend", "007").stdout
    assert run_cli("recommend", "--history", "y", "--json").json[0]["item"] == "x"
    assert run_cli("profile", "--json", "--", "-1x").json["user"] == "-1x"


def test_unrelated_logs_get_separate_workspaces_and_the_latest_is_the_default(run_cli, write_file):
    for directory, user in (("one", "a"), ("two", "b"), ("one", "a")):
        result = run_cli("run", write_file(f"user,item\n{user},x\n", f"{directory}/ratings.csv"), "--json").json
        assert (result["build"]["people"], run_cli("profile", user).exit_code) == (1, 0)
    assert sorted(path.name for path in Path().glob("limner-*")) == ["limner-ratings", "limner-ratings-2"]


@pytest.mark.parametrize(
    "command",
    [
        "build",
        "report",
        "imports",
        "labels",
        "labels -o labels.csv",
        "stats",
        "evaluate --folds 2",
        "identity 7",
        "similar x",
        "similar 7 --people",
        "recommend 7 --block z,q --allow y --discover --diversity 0.3",
        "evaluate --folds 2 --model auto popular --effort low",
        "forget 7",
        "identity merge 7 007",
        "datasets",
    ],
)
def test_command_prints_one_json_document_or_text(run_cli, write_file, command):
    run_cli("run", write_file(LOG), "-w", "shop")
    assert run_cli(*command.split(), "-w", "shop", "--json").json
    assert run_cli(*command.split(), "-w", "shop").exit_code == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run missing.csv", "no such file"),
        ("run log.csv --column usr=1", 'Did you mean "user"'),
        ("run log.csv --column user", "ROLE=NAME"),
        ("run log.csv --timezone Mars", "no time zone"),
        ("run log.csv --encoding klingon", "no encoding"),
        ("run log.csv --exclude-items ^(", "not a regular expression"),
        ("build --as-of 2024-01-01", "no times"),
        ("profile nobody", "No user has"),
        ("profile 7 -w elsewhere", "not a workspace"),
        ("recommend", "--all"),
        ("recommend 7 -n ten", "ten"),
        ("recommend 7 --model als2", "no model"),
        ("recommend 7 --feedback any", "no log was given"),
        ("labels -o labels.doc", ".xlsx"),
        ("evaluate log.csv -n 5,x", "whole numbers"),
        ("recommend 7 --from log.csv -o log.csv", "overwritten"),
        ("recommend 7 --diversity 2", "from 0 to 1"),
        ("imports --undo 9", "no import 9"),
        ("demo -w limner-log", "real data"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_invalid_input_exits_with_code_2_and_names_the_cause(run_cli, write_file, command, message):
    run_cli("run", write_file(LOG))
    result = run_cli(*command.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_output_does_not_interpret_markup_or_control_sequences(run_cli, write_file):
    run_cli("run", write_file("user,item,category\na,x,[bold]\x1b[2Jb[/]\n"))
    assert "[bold]\ufffd[2Jb[/]" in run_cli("profile", "a").stdout


def test_short_commands_import_only_what_they_need(run_cli, write_file):
    run_cli("run", write_file(LOG))
    slow_modules = {"duckdb", "lightgbm", "scipy.linalg", "babel", "limner.io.reader"}
    for arguments, forbidden_modules in (
        (["--help"], slow_modules | {"numpy", "pandas", "pyarrow", "numba"}),
        (["profile", "7"], slow_modules | {"numba"}),
        (["audience", "events > 1"], slow_modules | {"numba"}),
        (["recommend", "7"], slow_modules),
    ):
        code = "import sys; from limner.__main__ import run_cli_process as run; assert not run(); print(*sys.modules)"
        imported_modules = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).split()
        assert not forbidden_modules & set(imported_modules)
