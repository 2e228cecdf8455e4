"""The manual's examples run, and its reference pages agree with the code.

The `sh` and `python` blocks of a page run in order, in one directory. `bash` blocks are not run.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name

import httpx
import numpy as np
import pytest
from msgspec.structs import fields

import limner
from benchmarks.server_process import ServerProcess
from docs.label_table import render_label_tables
from limner import errors
from limner.cli.app import app
from limner.data.events.read_options import ReadOptions
from limner.models import MODELS
from limner.server.app import create_app
from limner.serving.schemas import EventPayload, RecommendationPage
from limner.storage.config import SavedLayout, WorkspaceConfig
from limner.storage.experiments import MetricDeclaration
from limner.storage.label_declarations import LabelDeclaration
from limner.storage.scenes import Scene
from tests.support.servers import serve_app

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_PATHS = {path.name: path for path in sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])}
PAGES = {name: path.read_text("utf-8") for name, path in PAGE_PATHS.items()}
DOCUMENTED_ADDRESS = "localhost:8000"
SEPARATELY_TESTED_PAGES = {"guide-engineer.md", "guide-student.md"}

# For each row of limits.md: the start of its first cell, its constant, and the unit in which the row states it.
DOCUMENTED_LIMITS = [
    ("size of a row", "io.sources.csv_reader:MAX_ROW_BYTES", 2**20),
    ("columns", "io.sources.source:MAX_COLUMN_COUNT", 1),
    ("position of the header", "io.sources.header:HEADER_SEARCH_ROWS", 1),
    ("rejected rows", "io.parsing.reject_summary:MAX_REJECTED_FRACTION", 0.01),
    ("files in a directory", "io.sources.input_files:MAX_FILE_COUNT", 1),
    ("uncompressed size", "io.sources.workbook_limits:MAX_UNCOMPRESSED_BYTES", 2**30),
    ("used range", "io.sources.workbook_limits:MAX_SPARSE_CELL_COUNT", 10**6),
    ("time for an exclusion", "data.events.exclusion:MAX_REGEX_SECONDS", 1),
    ("skipped files", "io.sources.factory:_MAX_LISTED_FILES", 1),
    ("memory for labels", "pipeline.stages.registry:_PEAK_LABELING_BYTES_PER_USER", 1000),
    ("minimum memory limit", "common.memory:_MIN_LIMIT_BYTES", 2**30),
    ("partitions", "pipeline.stages.partitions:_MAX_PARTITION_COUNT", 1),
    ("horizon", "storage.config:MAX_HORIZON_DAYS", 1),
    ("items per user", "models.neighbors:MAX_HISTORY_ITEMS", 1),
    ("folds", "evaluation.splitters:MAX_FOLDS", 1),
    ("steps", "analytics.retention.funnel:MAX_STEPS", 1),
    ("cohorts", "analytics.retention.cohorts:MAX_COHORTS", 1),
    ("length of a rule", "labels.expressions.parser:MAX_EXPRESSION_CHARACTERS", 1),
    ("conditions in a rule", "labels.expressions.parser:MAX_CONDITIONS", 1),
    ("nesting depth of a rule", "labels.expressions.parser:MAX_NESTING_DEPTH", 1),
    ("nesting depth of saved", "labels.expressions.evaluator:_MAX_SAVED_AUDIENCE_DEPTH", 1),
    ("frequent pairs", "models.association.limits:MAX_PAIRS", 1),
    ("item pairs within", "models.association.limits:MAX_OPERATIONS", 10**6),
    ("candidate triples", "models.association.limits:MAX_CANDIDATE_TRIPLES", 1),
    ("rules kept", "models.association.ranking:MAX_RULES", 1),
    ("frequent itemsets", "models.association.limits:MAX_EXHAUSTIVE_RESULTS", 1),
    ("request body", "server.middleware:MAX_BODY_BYTES", 2**20),
    ("request line and headers", "server.http_protocol:MAX_HEADER_BYTES", 2**10),
    ("time without progress", "server.http_protocol:REQUEST_TIMEOUT_SECONDS", 1),
    ("fields of a JSON object", "server.fast_path:MAX_OBJECT_FIELDS", 1),
    ("distinct attribute names", "storage.queued_rows:MAX_ATTRIBUTE_NAMES", 1),
    ("query string", "server.middleware:MAX_QUERY_BYTES", 1),
    ("records", "serving.schemas:MAX_BATCH_SIZE", 1),
    ("length of an id", "serving.schemas:MAX_ID_LENGTH", 1),
    ("attributes", "serving.schemas:MAX_ATTRIBUTE_COUNT", 1),
    ("live event time", "serving.queue_records:MAX_CLOCK_SKEW_US", 60e6),
    ("items on a page", "serving.schemas:MAX_PAGE_SIZE", 1),
    ("items over all", "serving.pagination:MAX_PAGINATED_ITEMS", 1),
    ("live events used", "serving.service:MAX_RECENT_EVENTS", 1),
    ("deduplication window", "storage.event_queue:EVENT_ID_RETENTION_DAYS", 1),
    ("retention of impressions", "storage.event_queue:IMPRESSION_RETENTION_DAYS", 1),
    ("arms of an experiment", "storage.experiments:MAX_ARMS", 1),
    ("metrics", "experiments.ab.metrics:_MAX_METRICS", 1),
    ("users in a survey", "experiments.surveys.validation:MAX_INVITATIONS", 1),
    ("arms of a survey", "experiments.surveys.validation:MAX_SURVEY_ARMS", 1),
    ("stratum rules", "experiments.surveys.strata:MAX_STRATUM_RULES", 1),
    ("items to rate", "experiments.surveys.validation:MAX_ITEMS", 1),
    ("duration of a survey", "experiments.surveys.validation:MAX_DURATION_DAYS", 1),
    ("size of an upload", "server.console.authentication:MAX_UPLOAD_BYTES", 2**30),
    ("size of any other form", "server.console.authentication:MAX_FORM_BYTES", 2**10),
    ("files in an upload", "server.console.uploads:MAX_UPLOAD_FILES", 1),
    ("rows in the preview of an import", "workspace:MAX_PREVIEW_ROWS", 1),
    ("pending uploads", "server.console.uploads:_MAX_PENDING_UPLOADS", 1),
    ("events for automatic", "server.console.pages.recommenders:_MAX_EVENTS_FOR_AUTOMATIC_FITTING", 1),
]


def find_code_blocks(page_name, languages="sh|python"):
    """Return the (language, code) of each fenced block in one of `languages`."""
    return re.findall(rf"^```({languages})\n(.*?)^```", PAGES[page_name], re.M | re.S)


def find_code_terms(page_name):
    """Return the terms in backticks, and the keys and table names in TOML blocks."""
    toml = "".join(code for _, code in find_code_blocks(page_name, "toml"))
    keys = re.findall(r"^(\w+) =", toml, re.M)
    table_names = ".".join(re.findall(r"^\[+([\w.]+)", toml, re.M)).split(".")
    return {*keys, *table_names, *re.findall(r"`([^`\n]+)`", PAGES[page_name])}


def create_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.fixture
def run_examples(run_cli, monkeypatch):
    """A function that runs the examples of a page, with the service on a free port, and returns each curl output."""

    def run_page(page_name):
        namespace = {"__name__": "__main__"}
        address = DOCUMENTED_ADDRESS
        curl_outputs = []
        for language, code in find_code_blocks(page_name):
            if language == "python":
                exec(code.replace(DOCUMENTED_ADDRESS, address), namespace)
                continue
            for line in code.splitlines():
                match shlex.split(os.path.expandvars(line), comments=True):
                    case ["export", assignment]:
                        monkeypatch.setenv(*assignment.split("="))
                    case ["limner", "serve", *options, "--port", "8000", "&"]:
                        server = ServerProcess("limner", "serve", *options, key=os.environ["LIMNER_API_KEY"])
                        address = f"127.0.0.1:{servers.enter_context(server).port}"
                    case ["limner", *arguments]:
                        result = run_cli(*arguments)
                        assert result.exit_code == 0, f"{line}\n{result.stderr}"
                    case ["curl", *arguments]:
                        arguments = [argument.replace(DOCUMENTED_ADDRESS, address) for argument in arguments]
                        curl_outputs.append(subprocess.check_output(["curl", "-fsS", "--noproxy", "*", *arguments]))
                    case ["python", *arguments]:
                        subprocess.check_call([sys.executable, *arguments])
                    case _:
                        pytest.fail(f"unsupported command in {page_name}: {line}")
        return curl_outputs

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ExitStack() as servers:
        yield run_page


@pytest.mark.parametrize("page_name", sorted(set(filter(find_code_blocks, PAGES)) - SEPARATELY_TESTED_PAGES))
def test_examples_run(page_name, run_examples):
    run_examples(page_name)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on the PATH")
def test_engineer_guide_click_changes_the_recommendations(run_examples):
    before, receipt, after = map(json.loads, run_examples("guide-engineer.md"))
    assert (before["personal"], receipt["accepted"], after["personal"]) == (False, 1, True)
    assert before["items"][0]["item"] != after["items"][0]["item"]
    assert limner.Workspace("shop").titles()("p42") in after["items"][0]["reason"]


def test_student_guide_runs_on_synthetic_files_of_the_same_format(run_examples, write_file, monkeypatch):
    monkeypatch.setenv("LIMNER_GROUPLENS_URL", "nowhere:")  # A dataset that exists is not downloaded.
    rows = np.random.default_rng(0).integers(1, [60, 150, 6], (1500, 3))
    ratings = "".join(f"{user}::{item}::{rating}::978300760\n" for user, item, rating in rows)
    write_file(ratings, "data/ml-1m/ratings.dat")
    tags = "".join(f"{user}\t{item}\t{tag}\n" for user, item, tag in rows)
    write_file("userID\tartistID\ttagID\n" + tags, "data/lastfm-2k/user_taggedartists.dat")
    run_examples("guide-student.md")
    assert Path("item-cf.xlsx").exists()


def test_configuration_examples_build_and_serve():
    workspace = limner.Workspace("shop")
    workspace.ingest(limner.datasets.synthetic_shop(4000))
    with Path("shop/limner.toml").open("a", encoding="utf-8") as config_file:
        config_file.writelines(code for _, code in find_code_blocks("configuration.md", "toml"))
    workspace.build(model="popular")
    assert workspace.labels()["coffee_spend"].null_count < workspace.manifest.user_count
    assert len(workspace.audience("@big")) == len(workspace.audience("spend > 100"))
    assert workspace.live().recommend(scene="sale")["scene"] == "sale"
    workspace.experiments.split("mail", at="2025-10-01", metrics=["coffee_revenue"])
    assert workspace.experiments.result("mail").metrics[0].metric == "coffee_revenue"


@pytest.mark.parametrize("page_name", PAGES)
def test_links_resolve_to_files_and_headings(page_name):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page_name]):
        path = PAGE_PATHS[page_name].parent / (target or page_name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[path.name], re.M)
            assert anchor in map(create_anchor, headings), f"{target}#{anchor}"


@pytest.mark.parametrize("readme", ["README.md", "README.zh.md"])
def test_readme_links_to_every_page(readme):
    page_names = [path.name for path in REPOSITORY_ROOT.glob("docs/*.md")]
    assert [name for name in page_names if f"(docs/{name})" not in PAGES[readme]] == []


def test_every_label_model_and_command_is_documented():
    assert PAGES["labels.md"].endswith(render_label_tables()), "run: python -m docs.label_table"
    assert MODELS.keys() - find_code_terms("models.md") == set()
    assert [name for name in app if name[0] != "-" and f"`limner {name}" not in PAGES["workspaces.md"]] == []


def test_every_error_code_is_documented():
    codes = {error_class.code for error_class in errors.LimnerError.__subclasses__()}
    assert "not_found" in codes
    assert codes - find_code_terms("workspaces.md") == codes - find_code_terms("http.md") == set()


def test_every_setting_and_environment_variable_is_documented():
    keys = set()
    for config_class in (WorkspaceConfig, LabelDeclaration, Scene, MetricDeclaration, SavedLayout, ReadOptions):
        keys.update(field.encode_name for field in fields(config_class))
    source = "".join(path.read_text("utf-8") for path in REPOSITORY_ROOT.glob("src/**/*.py"))
    variables = {*re.findall(r"\bLIMNER_\w+", source), *re.findall(r'environ(?:\.get\(|\[)"(\w+)"', source)}
    assert {"timezone", "LIMNER_THREADS", "JAVA_HOME"} <= keys | variables
    assert (keys | variables) - find_code_terms("configuration.md") == set()


def test_documented_routes_equal_the_openapi_routes(workspace_copy):
    with serve_app(create_app(workspace_copy)) as address:
        paths = httpx.get(f"{address}/openapi.json", trust_env=False).json()["paths"]
    routes = set()
    for path, methods in paths.items():
        routes.update(f"{method.upper()} {path}" for method in methods)
    documented_terms = find_code_terms("http.md")
    documented_routes = {term for term in documented_terms if re.match("[A-Z]+ /", term)}
    assert documented_routes == routes | {"GET /docs", "GET /openapi.json"}
    assert {*EventPayload.__annotations__, *RecommendationPage.__annotations__} - documented_terms == set()


@pytest.mark.parametrize(("row_prefix", "constant", "unit"), DOCUMENTED_LIMITS)
def test_documented_limit_equals_its_constant(row_prefix, constant, unit):
    documented_value = re.search(rf"^\| {row_prefix}[^|]*\|\D*(\d[\d,.]*)", PAGES["limits.md"], re.M)[1]
    assert float(documented_value.replace(",", "")) * unit == pytest.approx(resolve_name(f"limner.{constant}"))
