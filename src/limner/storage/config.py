"""Reads and writes `limner.toml`, the configuration file of a workspace."""

import tomllib
from collections.abc import MutableMapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict, replace

from limner.common.filesystem import replace_atomically
from limner.common.i18n import Message
from limner.data.events.read_options import ReadOptions, convert_and_validate, resolve_timezone
from limner.data.events.record import MULTI_VALUE_SEPARATOR, FeedbackMode
from limner.data.events.source_profile import SourceProfile
from limner.data.identity.phone_numbers import get_calling_code
from limner.errors import ConfigurationError
from limner.storage.experiments import MetricDeclaration
from limner.storage.label_declarations import LabelDeclaration
from limner.storage.label_entries import RetentionBasis
from limner.storage.scenes import DEFAULT_SCENES, Scene, add_default_keys

CONFIG_FILE_NAME = "limner.toml"
FORMAT_VERSION = 1
MAX_HORIZON_DAYS = 3650

_HEADER_COMMENT = "# A Limner workspace. Edit this file, then run `limner build`.\n"
_DECLARATION_TYPES: dict[str, type[msgspec.Struct]] = {
    "labels": LabelDeclaration,
    "scenes": Scene,
    "metrics": MetricDeclaration,
    "source_profiles": SourceProfile,
}


class NewerFormatError(ConfigurationError):
    """The workspace was written by a newer version of Limner, so this version must not read or modify it."""


class SavedLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The read options that are reused for every file with the same header.

    Attributes:
        header: The import kind, followed by the column names.
        read: The options of the latest import with that header.
    """

    header: list[str]
    read: ReadOptions


class PinnedDefinitions(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The settings that a build derived from the log, which later builds keep so that labels keep their meaning.

    Attributes:
        horizon: The prediction horizon in days. `WorkspaceConfig.horizon` overrides it.
        retention_basis: The events that define the lifecycle and churn.
    """

    horizon: Annotated[int, msgspec.Meta(ge=1, le=MAX_HORIZON_DAYS)] | None = None
    retention_basis: RetentionBasis | None = None


class WorkspaceConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `limner.toml`. The field names are its documented keys, so they cannot be renamed.

    Attributes:
        format: The version of the workspace format.
        timezone: The IANA time zone of calendar days, and of timestamps that have no offset.
        currency: The currency of all amounts, once an import has stated it.
        feedback: Whether negative actions and low ratings count as negative feedback.
        calling_code: The country calling code of phone numbers that are written without one.
        exclude_items: Rules for the items whose events are ignored.
        model: The name of the recommendation model, or None for the default.
        params: The parameters of `model`.
        horizon: The prediction horizon in days, or None to infer it from the log once.
        pinned: The settings that a build inferred.
        memory: The memory limit of a build, such as "8GB".
        layouts: The saved read options.
        labels: Declared labels by name.
        audiences: The rule of each saved audience, by name.
        topics: The display name of a topic, by its derived name.
        scenes: Declared scenes by name.
        metrics: Declared experiment metrics by name.
        source_profiles: Declared source profiles by name.
    """

    format: int
    timezone: str
    currency: str | None = None
    feedback: FeedbackMode = "signed"
    calling_code: Annotated[int, msgspec.Meta(ge=1, le=999)] | None = None
    exclude_items: list[str] = []
    model: str | None = None
    params: dict[str, Any] = {}
    horizon: Annotated[int, msgspec.Meta(ge=1, le=MAX_HORIZON_DAYS)] | None = None
    pinned: PinnedDefinitions | None = None
    memory: str | None = None
    layouts: list[SavedLayout] = []
    labels: dict[str, LabelDeclaration] = {}
    audiences: dict[str, str] = {}
    topics: dict[str, str] = {}
    scenes: dict[str, Scene] = {}
    metrics: dict[str, MetricDeclaration] = {}
    source_profiles: dict[str, SourceProfile] = {}

    @property
    def default_calling_code(self) -> int | None:
        """`calling_code`, or else the calling code of the country of `timezone`."""
        return self.calling_code or get_calling_code(self.timezone)

    @property
    def all_scenes(self) -> dict[str, Scene]:
        """The default scenes and the declared ones, which have the other keys of a default of the same name."""
        return DEFAULT_SCENES | self.scenes

    def get_saved_options(self, header: list[str]) -> ReadOptions:
        """Return the options that are saved for files with `header`."""
        return next((layout.read for layout in self.layouts if layout.header == header), ReadOptions())

    def resolve_read_options(self, header: list[str], explicit_options: ReadOptions) -> ReadOptions:
        """Return the options saved for `header`, overridden by those that are set in `explicit_options`."""
        saved_options = self.get_saved_options(header)
        # An empty `exclude_items` is passed on, because it clears the workspace's exclusion rules.
        overrides = {
            name: value for name, value in asdict(explicit_options).items() if value or name == "exclude_items"
        }
        return replace(
            replace(saved_options, **overrides),
            columns=saved_options.columns | explicit_options.columns,
            actions=saved_options.actions | explicit_options.actions,
            exchange_rates=saved_options.exchange_rates | explicit_options.exchange_rates,
        )

    def with_read_options(self, header: list[str], options: ReadOptions) -> "WorkspaceConfig":
        """Return a copy that saves the layout options for `header` and adopts the workspace-wide options."""
        new_layout = SavedLayout(header, options.get_layout_options())
        layouts = self.layouts
        if new_layout not in layouts:
            layouts = [layout for layout in layouts if layout.header != header]
            if new_layout.read != ReadOptions():
                layouts.append(new_layout)

        exclusion_rules = self.exclude_items
        if options.exclude_items is not None:
            exclusion_rules = [rule for rule in options.exclude_items if rule]
        return replace(
            self,
            timezone=resolve_timezone(options.timezone or self.timezone),
            feedback=options.feedback or self.feedback,
            exclude_items=exclusion_rules,
            layouts=layouts,
        )


def read_config(workspace_path: Path) -> WorkspaceConfig | None:
    """Read and validate the configuration of a workspace, or return None if the file does not exist.

    Raises:
        NewerFormatError: If its `format` is above `FORMAT_VERSION`.
        LimnerError: If the file is not valid TOML, or has an unknown key or an invalid value.
    """
    path = workspace_path / CONFIG_FILE_NAME
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        message = Message("{path} is not valid TOML in UTF-8: {reason}", path=path, reason=str(error))
        raise ConfigurationError(message) from None

    version = document.get("format")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            Message(
                "{path} has workspace format {version}, but this version of Limner supports formats up to {maximum}.",
                path=workspace_path,
                version=version,
                maximum=FORMAT_VERSION,
            ),
            hint=Message("Upgrade Limner."),
            value=version,
        )

    # Validate each declaration separately first, so that an error names its TOML table.
    for section_name, declaration_type in _DECLARATION_TYPES.items():
        section = document.get(section_name)
        if isinstance(section, dict):
            for name, declaration in section.items():
                convert_and_validate(declaration, declaration_type, f"{path}, [{section_name}.{name}]")
    if isinstance(scenes := document.get("scenes"), dict):
        document["scenes"] = {name: add_default_keys(name, declaration) for name, declaration in scenes.items()}
    config = convert_and_validate(document, WorkspaceConfig, str(path))
    resolve_timezone(config.timezone)  # Raises if the time zone is unknown.
    _validate_topic_names(config.topics, path)
    return config


def write_config(workspace_path: Path, config: WorkspaceConfig) -> None:
    """Atomically write `config`. Only the keys that changed are rewritten, which preserves the user's comments."""
    import tomlkit  # Slow to import, and only writers need it.

    path = workspace_path / CONFIG_FILE_NAME
    stored_config = read_config(workspace_path)
    if stored_config == config:
        return
    document = tomlkit.parse(path.read_text("utf-8-sig") if stored_config else _HEADER_COMMENT)
    _apply_changes(document, msgspec.to_builtins(stored_config or {}), msgspec.to_builtins(config), is_root=True)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(tomlkit.dumps(document), "utf-8")


def write_pinned_definitions(workspace_path: Path, pinned: PinnedDefinitions | None) -> None:
    """Replace the table `pinned` of an existing configuration, or remove it if `pinned` is None."""
    if config := read_config(workspace_path):
        write_config(workspace_path, replace(config, pinned=pinned))


def _validate_topic_names(display_names: dict[str, str], path: Path) -> None:
    for derived_name, display_name in display_names.items():
        if not display_name.strip() or MULTI_VALUE_SEPARATOR in display_name:
            message = Message(
                '{path}, [topics]: "{topic}" cannot be renamed to "{name}". Choose a name that is not blank and has no '
                '"{separator}".',
                path=path,
                topic=derived_name,
                name=display_name,
                separator=MULTI_VALUE_SEPARATOR,
            )
            raise ConfigurationError(message, parameter="topics", value=display_name)


def _apply_changes(
    table: MutableMapping[str, Any], old_values: dict[str, Any], new_values: dict[str, Any], *, is_root: bool
) -> None:
    """Update the keys of a TOML table that differ. At the root, empty values are removed and tables are merged."""
    for key in old_values | new_values:
        if old_values.get(key) == new_values.get(key):
            continue
        if key not in new_values or (is_root and not new_values[key]):
            table.pop(key, None)
        elif is_root and isinstance(new_values[key], dict) and key in table:
            _apply_changes(table[key], old_values[key], new_values[key], is_root=False)
        else:
            table[key] = new_values[key]
