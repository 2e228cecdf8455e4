"""Commands for the HTTP service, its scenes and its impressions."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from limner.cli.arguments import split_commas
from limner.cli.options import DEFAULT_COMMON_FLAGS, CommonFlags, OutputOption
from limner.cli.output import (
    RightAligned,
    print_arrow_table,
    print_json,
    print_line,
    print_result,
    print_table,
    validate_output_path,
    write_table,
)
from limner.common.time_units import SECONDS_PER_MINUTE

if TYPE_CHECKING:
    from limner.workspace import Workspace

DEFAULT_PORT = 8000
DEFAULT_ADDRESS = f"http://127.0.0.1:{DEFAULT_PORT}"

# A browser cannot connect to a wildcard address.
_LOOPBACK_HOSTS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve_workspace(
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    workers: int = 1,
    rebuild_every: float = 60,
    new_keys: bool = False,
    no_console: bool = False,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Serve the console and the HTTP API for recommendations, profiles and live events. The workspace may be new.

    Args:
        host: The address to listen on. The default accepts only local connections; for others, use a TLS proxy.
        port: The port to listen on.
        workers: The number of worker processes.
        rebuild_every: The minutes between builds, which run only if there is new data. 0 disables them.
        new_keys: Replace the stored API keys with new ones.
        no_console: Serve only the API.
    """
    from limner.cli.workspace_discovery import find_default_workspace
    from limner.server.console.authentication import SIGN_IN_LINK_TTL_MINUTES, create_sign_in_link
    from limner.server.runner import run_server

    workspace_path = common.workspace or find_default_workspace() or Path("limner-workspace")
    workspace = replace(common, workspace=workspace_path).open_and_warn_if_stale()

    def announce_start(new_api_keys: dict[str, str]) -> None:
        address = _format_address(host, port)
        console_link = None if no_console else create_sign_in_link(workspace.path, address)
        if common.json:
            print_json({"address": address, "keys": new_api_keys, "console": console_link})
        else:
            for scope, key in new_api_keys.items():
                print_line(f"The {scope} key (shown only once): {key}")
            print_line(f"Serving {workspace.path} at {address}. API documentation: {address}/docs")
            if console_link:
                print_line(
                    f"Open the console with this link within {SIGN_IN_LINK_TTL_MINUTES} minutes, "
                    f"or sign in with the admin key:\n{console_link}"
                )
        sys.stdout.flush()

    rebuild_interval_seconds = rebuild_every * SECONDS_PER_MINUTE
    run_server(
        workspace,
        host=host,
        port=port,
        worker_count=workers,
        rebuild_interval_seconds=rebuild_interval_seconds,
        replace_keys=new_keys,
        enable_console=not no_console,
        on_ready=announce_start,
    )


def _format_address(host: str, port: int) -> str:
    reachable_host = _LOOPBACK_HOSTS.get(host, host)
    is_ipv6 = ":" in reachable_host
    return f"http://[{reachable_host}]:{port}" if is_ipv6 else f"http://{reachable_host}:{port}"


def print_sign_in_link(*, address: str = DEFAULT_ADDRESS, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Print a new sign-in link for the console.

    Args:
        address: The base URL of limner serve.
    """
    from limner.server.console.authentication import create_sign_in_link

    link = create_sign_in_link(common.open_workspace().path, address)
    print_result({"console": link}, link, common.json)


def preview_scene(
    name: str | None = None,
    id: str | None = None,
    /,
    *,
    n: Annotated[int, Parameter(name="-n")] = 10,
    item: list[str] | None = None,
    history: list[str] | None = None,
    category: list[str] | None = None,
    exclude: list[str] | None = None,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Show what the service would recommend in a scene. Without a name, list the scenes.

    Args:
        name: The scene, such as home, cart or win-back.
        id: The user id. Default: an anonymous user.
        n: The number of items.
        item: The items on the page or in the cart, comma-separated.
        history: Items that the user liked, comma-separated, oldest first.
        category: Recommend only items in this category. Repeatable.
        exclude: Never recommend these items, comma-separated.
    """
    workspace = common.open_and_warn_if_stale()
    if name is None:
        _show_scenes(workspace, common.json)
        return
    workspace.live().validate_scenes(name)
    page = workspace.live().recommend(
        id,
        n,
        scene=name,
        items=split_commas(item),
        history=split_commas(history),
        categories=category or (),
        exclude=split_commas(exclude),
        explain=True,
    )
    if common.json:
        print_json(page)
    elif page["items"]:
        rows = [
            (entry["item"], f"{entry['score']:.3f}", entry["source"], entry.get("title", ""), entry["reason"])
            for entry in page["items"]
        ]
        print_table(["item", RightAligned("score"), "source", "title", "reason"], rows)
    else:
        print_line(f"The scene {page['scene']} has no items to recommend.")


def _show_scenes(workspace: Workspace, as_json: bool) -> None:
    from limner.serving.scene_rules import list_rule_targets

    scenes = workspace.scenes()
    if workspace.is_built and list_rule_targets(scenes.values()):  # Loading the service is slow.
        workspace.live().validate_scenes()
    if as_json:
        print_json(scenes)
        return
    rows = [
        (name, ", ".join(scene.sources), ", ".join(scene.fallbacks), f"{scene.explore:.0%}")
        for name, scene in scenes.items()
    ]
    print_table(["scene", "sources", "fallbacks", RightAligned("exploration")], rows)


def show_impressions(*, output: OutputOption = None, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Count impressions and responses by scene. With -o, export each impression with its position and propensity."""
    validate_output_path(output)
    impressions = common.open_and_warn_if_stale().live().impressions()
    if output:
        write_table(impressions, output, common.json)
        return
    counts = impressions.group_by(["scene", "explored"]).aggregate([("item", "count"), ("action", "count")])
    counts = counts.rename_columns({"item_count": "shown", "action_count": "answered"})
    counts = counts.sort_by([("scene", "ascending"), ("explored", "ascending")])
    if common.json:
        print_json(counts)
    elif len(counts):
        print_arrow_table(counts)
    else:
        print_line("No recommendations have been served yet.")
