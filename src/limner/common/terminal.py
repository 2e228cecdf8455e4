"""Keeps users' text inert when it is written to a terminal or into a command line."""

import re
import shlex
import sys


def quote_shell_argument(argument: str) -> str:
    """Quote `argument` for a command that the user will paste. The Windows prompt accepts only double quotes."""
    if re.fullmatch(r"[\w+=:./-]+", argument):
        return argument
    if sys.platform == "win32":
        return '"' + argument.replace('"', '""') + '"'
    return shlex.quote(argument)


def replace_control_characters(text: str) -> str:
    """Replace control and bidirectional characters, which a terminal would interpret, with U+FFFD."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "\ufffd", text.replace("\t", " "))
