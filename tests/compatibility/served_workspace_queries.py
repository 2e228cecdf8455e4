"""The queries whose results are recorded for the served workspace fixture.

The fixture's generator runs them on the released code and the tests run them on the current code, so they use only the
documented Python API and the JSON output of commands. Results omit wording and whatever depends on the current date.
"""

import json

import limner

ERASED_USER = "u013"
OPTED_OUT_USER = "u014"
COMPACTED_USER = "compacted-user"
PENDING_USER = "pending-user"
SAMPLE_USERS = ["u001", "u002", "u003", "u050", "u101", OPTED_OUT_USER, COMPACTED_USER]
DECLARED_LABELS = ["coffee_spend", "eco_items", "brand_mean", "days_since_cart", "vip", "size", "event_row_count"]
PREDICTED_LABEL = "wants_coffee"
DETERMINISTIC_SCENES = ["sale", "routed", "basket", "hot", "buy-again", "win-back"]
DECLARED_METRICS = ["coffee_revenue", "any_cart", "late_orders", "units_per_order", "return_count"]
LIVE_COUNT_LABELS = ["events", "orders", "spend", "clicks", "items"]
IMPRESSION_COLUMNS = ["request_id", "user", "scene", "item", "position", "propensity", "action"]
WORDING_LABELS = {"cluster_name", "churn_reasons"}


def count_event_rows(labels, events):
    """Compute the fixture's `python` label: the number of event rows of each user."""
    event_users = events["user"].to_pylist()
    return [event_users.count(user) for user in labels["user"].to_pylist()]


def select_fields(record, *names):
    return {name: record[name] for name in names}


def query_labels(workspace, run_json):
    labels = workspace.labels().to_pydict()
    sample_rows = [labels["user"].index(user) for user in SAMPLE_USERS]
    return {
        "all_users": select_fields(labels, "user", "cluster", "orders", "spend", PREDICTED_LABEL, *DECLARED_LABELS),
        "sample_users": {
            name: [values[row] for row in sample_rows] for name, values in labels.items() if name not in WORDING_LABELS
        },
    }


def query_audiences(workspace, run_json):
    return {name: workspace.audience(f"@{name}").members()["user"].to_pylist() for name in ("big", "lapsed")}


def query_live_profiles(workspace, run_json):
    users = ["u001", "u002", COMPACTED_USER, PENDING_USER, "device:compacted-device", "device:pending-device"]
    profiles = {user: workspace.profile(user) for user in users}
    return {
        user: {"user": profile["user"], **select_fields(profile["labels"], *LIVE_COUNT_LABELS)}
        for user, profile in profiles.items()
    }


def query_scenes(workspace, run_json):
    service = workspace.live()
    pages = {}
    for scene in DETERMINISTIC_SCENES:
        for user in [*SAMPLE_USERS, PENDING_USER]:
            page = service.recommend(user, scene=scene, items=["p01"])
            items = [select_fields(item, "item", "score", "source") for item in page["items"][:5]]
            pages[f"{scene} for {user}"] = {"items": items, **select_fields(page, "scene", "personal")}
    return pages


def query_arm_assignments(workspace, run_json):
    service = workspace.live()
    users = [f"u{index:03}" for index in range(20, 50)]
    return {
        scene: {user: service.recommend(user, scene=scene).get("arm") for user in users}
        for scene in ("home", "discover")
    }


def query_impressions(workspace, run_json):
    return select_fields(workspace.live().impressions().to_pydict(), *IMPRESSION_COLUMNS)


def query_experiments(workspace, run_json):
    return run_json("experiment")


def query_experiment_results(workspace, run_json):
    arguments_by_experiment = {
        "running": ["--metric", "click_rate"],
        "stopped": ["--metric", "click_rate"],
        "mail": [argument for metric in DECLARED_METRICS for argument in ("--metric", metric)],
    }
    results = {}
    for name, arguments in arguments_by_experiment.items():
        result = run_json("experiment", "results", name, *arguments)
        results[f"{name} sizes"] = result["sizes"]
        for metric in result["metrics"]:
            rows = [select_fields(row, "arm", "people", "value") for row in metric["rows"]]
            results[f"{name} {metric['metric']}"] = rows
    return results


def query_campaign_members(workspace, run_json):
    return select_fields(workspace.experiments.members("mail", control=True).to_pydict(), "user", "arm")


def query_survey(workspace, run_json):
    results = run_json("survey", "results", "spring")
    return {"groups": results["groups"], "answers": workspace.surveys.answers("spring").to_pylist()}


def query_rebuilt_workspace(workspace, run_json):
    """Query a workspace after a rebuild. Learned probabilities are omitted: they vary with the LightGBM version."""
    labels = workspace.labels().to_pydict()
    recommendations = workspace.recommend(SAMPLE_USERS, 5).to_pydict()
    return {
        "labels": select_fields(labels, "user", "cluster", "events", "orders", "spend", *DECLARED_LABELS),
        "recommendations": select_fields(recommendations, "user", "item", "score"),
        "audiences": query_audiences(workspace, run_json),
    }


QUERIES = {
    "labels": query_labels,
    "audiences": query_audiences,
    "live_profiles": query_live_profiles,
    "scenes": query_scenes,
    "arm_assignments": query_arm_assignments,
    "impressions": query_impressions,
    "experiments": query_experiments,
    "experiment_results": query_experiment_results,
    "campaign_members": query_campaign_members,
    "survey": query_survey,
}


def run_query(query, workspace_path, run_command):
    """Run `query` on a workspace and return its result as JSON values.

    Args:
        query: One of the `query_*` functions.
        workspace_path: The workspace directory.
        run_command: Runs `limner` with the given arguments and returns its parsed JSON output.
    """

    def run_json(*arguments):
        return run_command(*arguments, "--json", "-w", str(workspace_path))

    result = query(limner.Workspace(workspace_path), run_json)
    return json.loads(json.dumps(result, default=str))
