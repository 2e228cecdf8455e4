"""The `limner` command: its subcommands, log output and exit codes."""

import io
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import PurePath

from cyclopts import App, CycloptsError, Group, Parameter

from limner import __version__
from limner.cli.commands import (
    audiences,
    datasets,
    evaluation,
    experiments,
    identity,
    items,
    pipeline,
    predictions,
    profiles,
    recommendations,
    retention,
    service,
    surveys,
)
from limner.cli.output import render_text
from limner.errors import LimnerError
from limner.io.sources.database_url import is_connection_string, redact_connection_string

logger = logging.getLogger(__name__)

_EXIT_SYSTEM_ERROR = 1
_EXIT_INVALID_INPUT = 2
_EXIT_INTERRUPTED = 130

_COMMAND_GROUPS: dict[str, dict[str, Callable[..., None]]] = {
    "Import and build": {
        "demo": pipeline.run_demo,
        "run": pipeline.run_pipeline,
        "ingest": pipeline.ingest_file,
        "build": pipeline.build_workspace,
        "report": pipeline.write_report,
        "imports": pipeline.manage_imports,
        "remove-events": pipeline.remove_live_events,
        "backup": pipeline.back_up_workspace,
    },
    "Query a workspace": {
        "profile": profiles.show_profile,
        "labels": profiles.show_labels,
        "audience": audiences.show_audience,
        "retention": retention.app,
        "items": items.show_items,
        "predict": predictions.show_predictions,
        "recommend": recommendations.recommend_items,
        "similar": recommendations.find_similar,
        "identity": identity.app,
        "forget": identity.erase_user,
    },
    "Serve": {
        "serve": service.serve_workspace,
        "sign-in": service.print_sign_in_link,
        "scene": service.preview_scene,
        "impressions": service.show_impressions,
    },
    "Measure effects": {"experiment": experiments.app, "survey": surveys.app},
    "Analyze a log offline": {
        "evaluate": evaluation.evaluate_models,
        "stats": evaluation.show_statistics,
        "rules": items.show_association_rules,
        "datasets": datasets.get_dataset,
    },
}


def _create_app() -> App:
    root = App(
        name="limner",
        help="A behavior log goes in; user profiles, audiences and recommendations come out. Start with: limner demo",
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=(), json_list=False, json_dict=False),
        result_action="return_none",
        suppress_keyboard_interrupt=False,
    )
    for title, commands in _COMMAND_GROUPS.items():
        group = Group.create_ordered(title)
        for position, (name, command) in enumerate(commands.items()):
            if isinstance(command, App):
                command.group = group
                command.sort_key = position
                root.command(command, name=name)
            else:
                root.command(command, name=name, group=group, sort_key=position)
    return root


app = _create_app()


class _StandardErrorHandler(logging.Handler):
    """Writes log records to standard error, above any progress bar, with options spelled as flags.

    A database URL among `arguments` loses its credentials, since a usage error repeats the argument that it rejects.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__()
        values = (re.sub(r"^--[\w-]+=", "", argument) for argument in arguments)
        self._connection_strings = [
            value for value in values if is_connection_string(value) and not value.startswith("http")
        ]

    def emit(self, record: logging.LogRecord) -> None:
        text = render_text(record.getMessage() if record.args else record.msg)
        for connection_string in self._connection_strings:
            for spelling in (connection_string, repr(connection_string)[1:-1], str(PurePath(connection_string))):
                text = text.replace(spelling, redact_connection_string(connection_string))
        if tqdm_module := sys.modules.get("tqdm"):
            tqdm_module.tqdm.write(text, sys.stderr)
        else:
            print(text, file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`.

    Returns:
        The exit code: 0 on success, 1 for an operating system error, 2 for invalid input, 130 when interrupted.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    package_logger = logging.getLogger("limner")
    previous_level = package_logger.level
    handler = _StandardErrorHandler(sys.argv[1:] if arguments is None else arguments)
    package_logger.addHandler(handler)
    package_logger.setLevel(logging.INFO)
    try:
        app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except LimnerError as error:
        logger.error(error.description)
        return _EXIT_INVALID_INPUT
    except CycloptsError as error:
        logger.error(error)
        return _EXIT_INVALID_INPUT
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirecting stdout avoids a second error at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        logger.error(f"{error.filename}: {error.strerror}." if error.filename else error)
        return _EXIT_SYSTEM_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(previous_level)
    return 0
