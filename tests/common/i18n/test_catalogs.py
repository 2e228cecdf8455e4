"""Every message in the source has a valid Chinese translation, and every library error is a message."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from string import Formatter

import pytest
from babel.messages.pofile import read_po

import limner
from limner.common.i18n.catalogs import load_translations

PACKAGE_DIRECTORY = Path(limner.__file__).parent
PYPROJECT_PATH = Path(__file__).parents[3] / "pyproject.toml"
MESSAGE_CLASSES = {"Message": 1, "PluralMessage": 2, "ContextMessage": 2}  # The number of literal arguments.


@pytest.fixture(scope="module")
def source_messages(tmp_path_factory):
    """The English format string of each extracted message, keyed as in `load_translations`."""
    template_path = tmp_path_factory.mktemp("messages") / "limner.pot"
    options = ["--mapping-file", PYPROJECT_PATH, "--output-file", template_path]
    subprocess.check_call(
        [sys.executable, "-m", "babel.messages.frontend", "-q", "extract", *options, PACKAGE_DIRECTORY]
    )
    with template_path.open("rb") as file:
        entries = [entry for entry in read_po(file) if entry.id]
    messages = {}
    for entry in entries:
        forms = entry.id if entry.pluralizable else [entry.id]
        messages[entry.context, forms[0]] = forms[-1]
    return messages


@pytest.fixture(scope="module")
def library_calls():
    """Each call outside the command-line package, as (location, callee name, node)."""
    calls = []
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        relative_path = path.relative_to(PACKAGE_DIRECTORY)
        if relative_path.parts[0] != "cli" and "i18n" not in relative_path.parts:
            nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Call)]
            calls += [(f"{relative_path}:{node.lineno}", ast.unparse(node.func), node) for node in nodes]
    return calls


def get_placeholders(template):
    return {name for _, name, _, _ in Formatter().parse(template) if name is not None}


def list_error_class_names():
    source = "".join(path.read_text("utf-8") for path in PACKAGE_DIRECTORY.rglob("*.py"))
    base_names = dict(re.findall(r"^class (\w+Error)\((\w+)\)", source, re.M))
    names = {"LimnerError"}
    while subclass_names := {name for name, base in base_names.items() if base in names} - names:
        names |= subclass_names
    return names


def test_every_message_has_a_chinese_translation(source_messages):
    assert (None, 'Did you mean "{name}"?') in source_messages
    assert list(source_messages.keys() - load_translations("zh").keys()) == [], "run: make messages"


def test_catalog_has_no_unused_messages(source_messages):
    assert list(load_translations("zh").keys() - source_messages.keys()) == [], "run: make messages"


def test_translations_have_the_placeholders_of_their_messages(source_messages):
    translations = load_translations("zh")
    for key in source_messages.keys() & translations.keys():
        assert get_placeholders(translations[key]) == get_placeholders(source_messages[key]), key


def test_message_ids_are_literals_that_babel_can_extract(library_calls):
    for location, callee, call in library_calls:
        id_arguments = call.args[: MESSAGE_CLASSES.get(callee, 0)]
        assert all(isinstance(argument, ast.Constant) for argument in id_arguments), location


def test_message_arguments_match_their_placeholders(library_calls):
    for location, callee, call in library_calls:
        keywords = {keyword.arg for keyword in call.keywords}
        if callee in MESSAGE_CLASSES and keywords and None not in keywords:
            placeholders = get_placeholders(call.args[-1].value)
            assert {re.match(r"\w+", name)[0] for name in placeholders} <= keywords, location


def test_messages_do_not_hard_code_command_line_flags(source_messages):
    assert [text for text in source_messages.values() if re.search(r"(?<![\w-])--[a-z]", text)] == []


def test_library_errors_are_typed_and_translatable(library_calls):
    error_class_names = list_error_class_names()
    error_calls = [(location, callee, call) for location, callee, call in library_calls if callee in error_class_names]
    assert error_calls
    for location, callee, call in error_calls:
        texts = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "hint")]
        assert callee != "LimnerError", location
        assert not any(isinstance(text, ast.Constant | ast.JoinedStr | ast.BinOp) for text in texts), location
