"""Commands for identity resolution and erasure."""

from collections import Counter
from typing import Any

from cyclopts import App

from limner.cli.options import DEFAULT_COMMON_FLAGS, CommonFlags, RevealOption
from limner.cli.output import print_json, print_line, print_table
from limner.common.formatting import format_value

app = App(name="identity", help="Show why several ids are one user, or merge and split users.")


@app.default
@app.command(name="show")
def show_identity(id: str, /, *, reveal: RevealOption = False, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Show the user that an id belongs to, the user's other ids, and the links between them.

    Args:
        id: An account id, device id, cookie, email address, phone number or open id.
    """
    _print_identity(common.open_workspace().identity(id, reveal), common.json)


@app.command(name="merge")
def merge_users(primary: str, other: str, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Merge two ids into one user, and rebuild.

    Args:
        primary: The id that the merged user keeps.
        other: The id that becomes an alias.
    """
    workspace = common.open_workspace()
    workspace.merge(primary, other)
    _print_identity(workspace.identity(primary), common.json)


@app.command(name="split")
def split_users(first: str, second: str | None = None, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Split two ids into two users, and rebuild.

    Args:
        first: An id.
        second: The id to separate it from. If omitted, the first id is detached from all others.
    """
    workspace = common.open_workspace()
    workspace.split(first, second)
    _print_identity(workspace.identity(first), common.json)


def erase_user(id: str, /, *, common: CommonFlags = DEFAULT_COMMON_FLAGS) -> None:
    """Permanently erase a user from the workspace and from later imports.

    Args:
        id: Any of the user's ids.
    """
    id_counts = Counter(common.open_workspace().forget(id))
    if common.json:
        print_json({"erased_ids": id_counts})
    elif id_counts:
        summary = ", ".join(f"{count} {kind}" for kind, count in id_counts.items())
        print_line(f"Erased the user, with these ids: {summary}.")
    else:
        print_line("No user has this id. It was erased from rejected rows, and later imports will exclude it.")


def _print_identity(identity: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(identity)
        return
    print_line(f"User: {identity['user']}" if identity["user"] else "This id is shared, and belongs to no one user.")
    print_line(f"Ids: {', '.join(identity['ids'])}")
    if identity["links"]:
        rows = [
            (*link["ids"], link["source"], format_value(link["since"]) if link["since"] else "", link["outcome"])
            for link in identity["links"]
        ]
        print_line()
        print_table(["id", "seen with", "source", "since", "outcome"], rows)
    for override in identity["rulings"]:
        print_line(f"Manual {override['ruling']}: {' and '.join(override['ids'])}")
