"""Validates label declarations and writes them to `limner.toml`."""

import inspect
from collections.abc import Mapping

from msgspec.structs import replace

from limner.common.i18n import Message
from limner.data.events.read_options import convert_and_validate
from limner.labels.declared import add_declared_labels
from limner.labels.registry import BUILTIN_LABELS
from limner.storage.config import write_config
from limner.storage.directory import WorkspaceDirectory
from limner.storage.label_declarations import LabelDeclaration


def declare_label(directory: WorkspaceDirectory, name: str, fields: Mapping[str, object]) -> None:
    """Add or replace the label `name`, or remove it if `fields` is empty. The caller must hold the write lock.

    Args:
        directory: The workspace.
        name: The name of the label.
        fields: The keys of its `[labels.NAME]` table. `python` may be a function instead of "MODULE:FUNCTION".

    Raises:
        LimnerError: If the resulting set of declarations is invalid.
    """
    fields = dict(fields)
    function = fields.get("python")
    if inspect.isfunction(function):
        fields["python"] = f"{function.__module__}:{function.__qualname__}"

    declarations = dict(directory.config.labels)
    if fields:
        declarations[name] = convert_and_validate(fields, LabelDeclaration, Message("The label {name}", name=name))
    else:
        declarations.pop(name, None)
    add_declared_labels(BUILTIN_LABELS, declarations)  # Called only for its validation.
    write_config(directory.path, replace(directory.config, labels=declarations))
