"""Records the settings that an import saves in `limner.toml`, and reverts them when the import is removed."""

from typing import Any

import msgspec
from msgspec.structs import replace

from limner.data.events.read_options import ReadOptions
from limner.storage.catalog import Catalog, ImportRecord, SavedSettings, SettingChange
from limner.storage.config import WorkspaceConfig

_WORKSPACE_KEYS = ("exclude_items", "feedback")
"""The settings that apply to all imports. The others apply to files with one header."""

_MAPPING_OPTIONS = ("columns", "actions", "exchange_rates")
"""The options of which each entry is a setting, with a key such as "actions.1"."""


def describe_saved_settings(
    old_config: WorkspaceConfig, new_config: WorkspaceConfig, header: list[str], explicit_options: ReadOptions
) -> SavedSettings | None:
    """Return the settings that an import of a file with `header` changed or specified, if any."""
    old_values = _get_settings(old_config, header)
    new_values = _get_settings(new_config, header)
    explicit_values = _flatten_options(explicit_options)
    changes = {
        key: SettingChange(old_values.get(key), new_values.get(key))
        for key in old_values | new_values
        if key in explicit_values or old_values.get(key) != new_values.get(key)
    }
    return SavedSettings(header, changes) if changes else None


def revert_saved_settings(catalog: Catalog, config: WorkspaceConfig, removed_import: ImportRecord) -> WorkspaceConfig:
    """Return `config` without the settings that `removed_import` saved. The caller must hold the write lock.

    A setting that the user has edited since is kept. So is one that a later import specified: the catalog entry of that
    import takes over the previous value, so that undoing it reverts both changes.
    """
    saved = removed_import.saved_settings
    if saved is None:
        return config
    changes = dict(saved.changes)
    later_ids = [
        stored.import_id for stored in catalog.list_import_headers() if stored.import_id > removed_import.import_id
    ]
    for record in catalog.list_imports(later_ids):
        later = record.saved_settings
        if later is None:
            continue
        later_changes = dict(later.changes)
        for key in changes.keys() & later.changes.keys():
            if key in _WORKSPACE_KEYS or later.header == saved.header:
                change = changes.pop(key)
                if later_changes[key].previous_value == change.value:
                    later_changes[key] = replace(later_changes[key], previous_value=change.previous_value)
        if later_changes != later.changes:
            catalog.update_import(replace(record, saved_settings=SavedSettings(later.header, later_changes)))

    values = _get_settings(config, saved.header)
    values |= {key: change.previous_value for key, change in changes.items() if values.get(key) == change.value}
    return config.with_read_options(saved.header, _unflatten_options(values))


def _get_settings(config: WorkspaceConfig, header: list[str]) -> dict[str, Any]:
    return _flatten_options(config.get_saved_options(header).get_layout_options()) | {
        key: getattr(config, key) for key in _WORKSPACE_KEYS
    }


def _flatten_options(options: ReadOptions) -> dict[str, Any]:
    values: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(options))
    for name in _MAPPING_OPTIONS:
        values |= {f"{name}.{key}": value for key, value in values.pop(name, {}).items()}
    return values


def _unflatten_options(values: dict[str, Any]) -> ReadOptions:
    options: dict[str, Any] = {}
    for key, value in values.items():
        if value is None:
            continue
        name, _, entry_key = key.partition(".")
        if name in _MAPPING_OPTIONS:
            options.setdefault(name, {})[entry_key] = value
        else:
            options[name] = value
    return msgspec.convert(options, ReadOptions)
