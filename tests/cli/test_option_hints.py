"""The flags and commands that library messages suggest exist on the command line."""

import ast
import re
from pathlib import Path

import limner
from limner.cli.app import app
from limner.common.i18n import Interface, Option, Renderer


def find_calls(callee_name):
    for path in Path(limner.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == callee_name:
                yield node


def collect_flags(command):
    flags = set()
    if command.default_command:
        for argument in command.assemble_argument_collection():
            flags.update(argument.names)
    for name in command:
        if not name.startswith("-"):
            flags |= collect_flags(command[name])
    return flags


def test_every_option_in_a_message_is_a_flag():
    suggested_flags = set()
    for call in find_calls("Option"):
        explicit_flags = [keyword.value for keyword in call.keywords if keyword.arg == "flag"]
        if all(isinstance(node, ast.Constant) for node in [call.args[0], *explicit_flags]):
            option = Option(call.args[0].value, flag=explicit_flags[0].value if explicit_flags else None)
            suggested_flags.add(option.render(Renderer(interface=Interface.CLI)))
    assert "--column" in suggested_flags
    assert suggested_flags - collect_flags(app) == set()


def test_every_command_in_a_message_exists():
    source = "\n".join(map(ast.unparse, find_calls("Command")))
    suggested_commands = set(re.findall(r"limner ([a-z-]+)", source))
    assert "ingest" in suggested_commands
    assert suggested_commands - set(app) == set()
