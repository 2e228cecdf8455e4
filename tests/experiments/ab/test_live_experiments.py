"""A/B tests on live traffic, through a workspace, its service and the command line."""

import apsw
import pandas as pd
import pytest

import limner
from limner.common.time_units import MICROSECONDS_PER_DAY
from limner.errors import ConflictError, LimitExceededError, LimnerError
from limner.serving.assignment import assign_arm_index
from limner.serving.service import get_current_time_us
from limner.storage.event_queue import EventQueue
from tests.support.storefront import ITEMS, append_configuration, get_item_ids, make_click, make_purchase

ARMS = ["control", "hot"]
PAGE_SIZE = 10
PURCHASE_AMOUNT = make_purchase("p0")["amount"]
USERS = [f"p{index}" for index in range(45)]


def find_id_in_arm(arm, kind="user", prefix="p"):
    """Return an id that the experiment "trial" assigns to `arm`."""
    candidates = (f"{prefix}{index}" for index in range(len(USERS)))
    return next(value for value in candidates if ARMS[assign_arm_index("trial", f"{kind}:{value}", [1, 1])] == arm)


def serve_page(service, user, **options):
    """Request recommendations and log the impression, which exposes the user."""
    return service.recommend(user, shown=service.log, **options)


def get_arm_sizes(workspace, name="trial"):
    return {size.arm: size.user_count for size in workspace.experiments.result(name).arm_sizes}


def get_metric_values(workspace, metric):
    return {row.arm: row.value for row in workspace.experiments.result("trial", metric).metrics[0].rows}


def find_paths_containing(workspace, text):
    """Return the top-level entries of the workspace that have `text` in a file's bytes or in its Parquet cells."""
    entries = set()
    for path in workspace.path.rglob("*"):
        is_in_bytes = path.is_file() and text.encode() in path.read_bytes()
        if is_in_bytes or (path.suffix == ".parquet" and text in pd.read_parquet(path).to_csv()):
            entries.add(path.relative_to(workspace.path).parts[0])
    return entries


def replace_in_configuration(workspace, old_text, new_text):
    path = workspace.path / "limner.toml"
    path.write_text(path.read_text().replace(old_text, new_text))


@pytest.fixture
def experiment(shop):
    return shop.experiments.start("trial", "hot")


def test_first_exposure_stores_the_arm_and_a_preview_does_not(shop, live, experiment, run_cli):
    exposed_user = find_id_in_arm("hot")
    previewed_user = find_id_in_arm("control")
    assert live.recommend(previewed_user)["arm"] == "control"
    assert run_cli("scene", "home", previewed_user, "-w", "shop").exit_code == 0
    assert get_item_ids(serve_page(live, exposed_user)) == get_item_ids(live.recommend(exposed_user, scene="hot"))
    assert get_arm_sizes(shop) == {"control": 0, "hot": 1}
    shop.experiments.set_share("trial", 0)
    assert live.recommend(exposed_user)["arm"] == "hot"
    assert "arm" not in live.recommend(previewed_user)


def test_user_who_logs_in_keeps_the_arm_of_the_device(shop, live, experiment):
    device = find_id_in_arm("hot", "device", "d")
    user = find_id_in_arm("control")
    serve_page(live, f"device:{device}")
    live.record([make_purchase(user, device=device)])
    assert serve_page(live, user)["arm"] == "hot"
    shop.build()
    assert serve_page(live, user)["arm"] == "hot"
    assert get_metric_values(shop, "revenue") == {"control": None, "hot": PURCHASE_AMOUNT}
    assert shop.experiments.result("trial", "revenue").crossed == 0


@pytest.mark.parametrize(("operation", "first_arm", "second_arm"), [("link", *ARMS[::-1]), ("merge", *ARMS)])
def test_merged_ids_get_the_earliest_arm_and_count_as_a_crossover(
    shop, live, experiment, operation, first_arm, second_arm
):
    first_user = find_id_in_arm(first_arm)
    second_user = find_id_in_arm(second_arm)
    serve_page(live, first_user)
    serve_page(live, second_user)
    if operation == "link":
        live.link([second_user, first_user])
    else:
        shop.merge(second_user, first_user)
    assert serve_page(live, first_user)["arm"] == serve_page(live, second_user)["arm"] == first_arm
    assert get_arm_sizes(shop) == {first_arm: 1, second_arm: 0}
    result = shop.experiments.result("trial")
    assert result.crossed == 1
    assert any("several arms" in note for note in result.notes)


def test_opted_out_and_anonymous_users_are_not_enrolled(shop, live, experiment):
    live.opt_out("p0")
    for user in ("p0", None, "guest", "null", "device:0000-0000"):
        assert "arm" not in serve_page(live, user)
    assert sum(get_arm_sizes(shop).values()) == 0


def test_only_members_of_the_audience_are_enrolled(shop, live, experiment):
    live.opt_out("p0")
    shop.experiments.start("women", "hot", scene="discover", audience="gender = female")
    enrolled_users = [user for user in [*USERS, "new-user"] if "arm" in live.recommend(user, scene="discover")]
    assert enrolled_users == USERS[3::3]  # Every third user is female, and p0 has opted out.


def test_only_events_between_exposure_and_stop_count_without_a_build(shop, live, experiment):
    user = find_id_in_arm("hot")
    live.record([make_purchase(user, "n0", amount=100)])
    first_item, second_item, *_ = get_item_ids(serve_page(live, user))
    live.record([make_click(user, first_item), make_purchase(user, "n1")])
    assert get_metric_values(shop, "revenue")["hot"] == PURCHASE_AMOUNT
    assert get_metric_values(shop, "click_rate")["hot"] == 1 / PAGE_SIZE

    delayed_impressions = []
    live.recommend(find_id_in_arm("control"), shown=delayed_impressions.append)
    shop.experiments.stop("trial")
    live.log(*delayed_impressions)
    live.record([make_click(user, second_item), make_purchase(user, "n2")])
    page = serve_page(live, user)
    assert (page["scene"], page.get("arm")) == ("home", None)
    assert get_metric_values(shop, "revenue") == {"control": None, "hot": PURCHASE_AMOUNT}
    assert get_metric_values(shop, "click_rate") == {"control": None, "hot": 1 / PAGE_SIZE}


def test_reused_name_starts_without_exposures_or_clicks(shop, live, experiment):
    user = find_id_in_arm("hot")
    old_page = serve_page(live, user)
    with pytest.raises(ConflictError, match="Stop it first"):
        shop.experiments.remove("trial")
    shop.experiments.stop("trial")
    shop.experiments.remove("trial")
    shop.experiments.start("trial", "hot")
    assert sum(get_arm_sizes(shop).values()) == 0
    serve_page(live, user)
    live.record([make_click(user, get_item_ids(old_page)[0], request_id=old_page["request_id"])])
    assert get_metric_values(shop, "click_rate")["hot"] == 0


def test_click_rate_survives_the_pruning_of_impressions(shop, live, experiment):
    user = find_id_in_arm("hot")
    live.record([make_click(user, get_item_ids(serve_page(live, user, n=4))[0])])
    EventQueue(shop.path).prune_records(0, 0, get_current_time_us() + 31 * MICROSECONDS_PER_DAY)
    assert len(live.impressions()) == 0
    assert get_metric_values(shop, "click_rate")["hot"] == 1 / 4


def test_event_queue_with_the_schema_from_before_experiments_counts_clicks(shop):
    connection = apsw.Connection(str(shop.path / "inbox.sqlite"))
    connection.execute("""
        CREATE TABLE lists (id INTEGER PRIMARY KEY, key, scene, start, items, propensities, explored);
        CREATE TABLE feedback (list, item, action, PRIMARY KEY (list, item)) WITHOUT ROWID;
        CREATE TRIGGER rewarded AFTER INSERT ON feedback BEGIN SELECT 1; END;
    """)
    connection.close()
    shop.experiments.start("trial", "hot")
    service = shop.live()
    user = find_id_in_arm("hot")
    service.record([make_click(user, get_item_ids(serve_page(service, user))[0])])
    assert get_metric_values(shop, "click_rate")["hot"] == 1 / PAGE_SIZE


def test_model_arm_serves_its_model_before_and_after_a_rebuild(shop, live):
    append_configuration(shop, "[scenes.plain]\nfallbacks = []")
    shop.experiments.start("trial", {"hot": "popular"}, scene="plain")
    control_user, treated_user = map(find_id_in_arm, ARMS)

    def get_served_items(user):
        return get_item_ids(live.recommend(user, 3, scene="plain"))

    def get_batch_items(user, model=None):
        return shop.recommend([user], 3, model=model)["item"].to_pylist()

    assert get_served_items(control_user) == get_batch_items(control_user)
    assert get_served_items(treated_user) == get_batch_items(treated_user, "popular") != get_batch_items(treated_user)
    live.record([make_purchase(f"newcomer{index}", "n0") for index in range(60)])
    shop.build()
    assert get_served_items(control_user) == get_batch_items(control_user)
    assert get_served_items(treated_user) == get_batch_items(treated_user, "popular")
    assert get_served_items(treated_user)[0] == "n0"


def test_reranking_requests_take_part(shop, live):
    append_configuration(shop, "[scenes.mine]\npersonal = 1\nrepeats = true\n[scenes.search]\npersonal = 0")
    shop.experiments.start("trial", {"hot": "mine"}, scene="search")
    control_user, treated_user = map(find_id_in_arm, ARMS)
    assert get_item_ids(live.rerank(control_user, ITEMS, shown=live.log)) == ITEMS
    treated_items = get_item_ids(live.rerank(treated_user, ITEMS, shown=live.log))
    assert treated_items == get_item_ids(live.rerank(treated_user, ITEMS, scene="mine"))
    assert treated_items != ITEMS
    live.record([make_click(treated_user, ITEMS[0])])
    assert get_metric_values(shop, "click_rate") == {"control": 0, "hot": 1 / len(ITEMS)}


@pytest.mark.parametrize(
    ("deleted_text", "pause_cause"),
    [("[scenes.sale]", "scene sale"), ('women = "gender = female"', "women"), (None, None)],
)
def test_broken_configuration_breaks_neither_the_service_nor_stop(shop, live, run_cli, deleted_text, pause_cause):
    shop.save_audience("women", "gender = female")
    append_configuration(shop, "[scenes.sale]")
    shop.experiments.start("trial", "sale", audience="@women")
    assert "arm" in serve_page(live, "p0")
    if deleted_text:
        replace_in_configuration(shop, deleted_text, "")
        for service in (live, limner.Workspace("shop").live()):
            assert len(service.recommend("p0")["items"]) == PAGE_SIZE
        assert "arm" not in live.recommend("p0")
        note = shop.experiments.result("trial").notes[0]
        assert "is paused" in note
        assert pause_cause in note
    else:  # After a syntax error, the service keeps the last valid configuration.
        replace_in_configuration(shop, "format = 1", "format = = 1")
        assert "arm" in live.recommend("p0")
    assert run_cli("experiment", "stop", "trial", "-w", "shop", "--json").json["stopped"]
    assert "arm" not in live.recommend("p0")


def test_stop_rejects_a_workspace_of_a_newer_format(shop, experiment):
    replace_in_configuration(shop, "format = 1", "format = 99")
    with pytest.raises(LimnerError, match="Upgrade"):
        shop.experiments.stop("trial")


def test_arm_whose_model_cannot_be_fitted_does_not_fail_the_build(shop, live, monkeypatch):
    shop.experiments.start("trial", "ease")

    def raise_limit_error(*_):
        raise LimitExceededError("There are too many items.")

    monkeypatch.setattr(limner.models.MODELS["ease"], "learn", raise_limit_error)
    live.record([make_purchase("newcomer")])
    shop.build()
    assert live.state.profiles.manifest == shop.manifest
    assert "arm" not in live.recommend("p0")


def test_erased_user_is_hidden_at_once_and_removed_by_the_next_build(shop, live, experiment):
    erased_user = "zelda-fitz"
    device_without_events = "device:zelda-fitz-phone"
    live.record([make_purchase(erased_user)])
    shop.build()
    for user in (erased_user, "p1", device_without_events):
        serve_page(live, user)
    shop.experiments.split("mail")
    assert find_paths_containing(shop, erased_user) & {"inbox.sqlite", "inbox.sqlite-wal"}
    assert "campaigns" in find_paths_containing(shop, erased_user)

    shop.forget(erased_user, wait=False)
    shop.forget(device_without_events, wait=False)
    remaining_user_count = len([*USERS, "idle"])
    for _ in ("erasure pending", "erasure complete"):
        for name, expected_count in (("trial", 1), ("mail", remaining_user_count)):
            assert erased_user not in shop.experiments.members(name, control=True)["user"].to_pylist()
            assert sum(get_arm_sizes(shop, name).values()) == expected_count
        assert "arm" not in serve_page(live, erased_user)
        shop.build()
    assert find_paths_containing(shop, erased_user) == set()


def test_declared_metric_applies_its_filter_and_cap(shop, live):
    append_configuration(shop, '[metrics.tea]\naggregate = "sum"\nitem = ["t0", "t1"]\ncap = 10')
    shop.experiments.start("trial", "hot", metrics="tea")
    control_user, treated_user = map(find_id_in_arm, ARMS)
    serve_page(live, control_user)
    serve_page(live, treated_user)
    live.record([make_purchase(control_user, "t0"), make_purchase(control_user, "g0")])
    live.record([make_purchase(treated_user, "t0"), make_purchase(treated_user, "t1")])
    assert get_metric_values(shop, ()) == {"control": PURCHASE_AMOUNT, "hot": 10}


def test_start_command_parses_arm_names_and_weights(shop, run_cli):
    arm_options = ["--arm", "few=item-cf k=3", "--arm", "item-cf k=5", "--split", "control=50%,few=30%,item-cf k=5=20%"]
    record = run_cli("experiment", "start", "trial", *arm_options, "--share", "40%", "-w", "shop", "--json").json
    assert dict(zip(record["arms"], record["weights"], strict=True)) == {"control": 0.5, "few": 0.3, "item-cf k=5": 0.2}
    assert record["arms"]["few"] == {"model": "item-cf", "params": {"k": "3"}}
    assert record["share"] == 0.4
    assert "few 30%" in run_cli("experiment", "-w", "shop").stdout


def test_invalid_command_reports_the_cause_and_starts_nothing(shop, experiment, run_cli):
    expected_messages = {
        "start trial --arm new --scene item": "already exists",
        "start other --arm new": "limner experiment stop trial",
        "start other --arm discovr --scene search": "discover",
        "start other --arm popular --scene hot": "would change nothing",
        "start other --arm new --scene item --share 50": "50%",
        "start other --arm new --scene item --split control=1": "control, new",
        "start other --arm new --scene item --split 90,10": "ARM=WEIGHT",
        "start other --arm new --scene item --metric revenu": "revenue",
        "start other --arm new --scene item --audience spent>1": "spend",
        "split other --holdout 100%": "between 0 and 100%",
        "split other --audience orders>99": "has no users",
        "split a/b": "letters",
        "results trail": "trial",
    }
    for command_line, expected_message in expected_messages.items():
        result = run_cli("experiment", *command_line.split(), "-w", "shop")
        assert result.exit_code == 2, command_line
        assert expected_message in result.stderr
    assert shop.experiments.all() == [experiment]


def test_arm_that_cannot_differ_from_the_control_is_rejected(shop):
    append_configuration(shop, '[scenes.copy]\nsources = {hot = 2}\nfallbacks = []\nrepeats = true\npolicy = "ucb"')
    built_model = shop.manifest.model
    default_k = shop.manifest.params["k"]
    identical_arms = [
        ("home", "home"),
        ("hot", "copy"),
        ("home", built_model),
        ("home", f"{built_model} k={default_k}"),
        ("home", {"control": "hot", "other": "copy"}),
        ("item", "als"),
        ("cart", "popular"),
    ]
    for scene, arms in identical_arms:
        with pytest.raises(LimnerError, match=r"would (test|change) nothing"):
            shop.experiments.start("trial", arms, scene=scene)
    assert shop.experiments.all() == []


@pytest.mark.parametrize(("model", "expected_reason"), [("random", "randomly selected"), ("popular", "popular")])
def test_unpersonalized_model_gives_no_personal_reason(shop, live, model, expected_reason):
    shop.experiments.start("trial", {"hot": model})
    items = live.recommend(find_id_in_arm("hot"), explain=True)["items"]
    assert {item["reason"] for item in items if item["source"] == "model"} == {expected_reason}


def test_events_during_a_pause_do_not_count(shop, live):
    append_configuration(shop, "[scenes.sale]")
    shop.experiments.start("trial", {"hot": "sale"}, metrics="revenue")
    user = find_id_in_arm("hot")
    serve_page(live, user)
    live.record([make_purchase(user, "t0", amount=1)])
    replace_in_configuration(shop, "[scenes.sale]", "")
    live.record([make_purchase(user, "t1", amount=20)])
    assert get_metric_values(shop, ())["hot"] == 1
    append_configuration(shop, "[scenes.sale]")
    live.record([make_purchase(user, "g0", amount=300)])
    assert get_metric_values(shop, ())["hot"] == 301
    (pause,) = shop.experiments.get("trial").pauses
    assert pause.started_at < pause.ended_at
