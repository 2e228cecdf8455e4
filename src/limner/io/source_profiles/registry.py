"""Loads the built-in source profiles, which are the TOML files in `builtin/`, and resolves inheritance."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import msgspec
from msgspec.structs import replace

from limner.common.i18n import Message
from limner.data.events.source_profile import SourceProfile
from limner.errors import create_unknown_name_error

_DETECTION_KEYS = ("signature", "markers", "min_markers")


@cache
def load_builtin_profiles() -> dict[str, SourceProfile]:
    """Return the built-in profiles by name, before inheritance."""
    paths = sorted(files(__package__).joinpath("builtin").iterdir(), key=lambda path: path.name)
    return {
        path.name.removesuffix(".toml"): msgspec.convert(tomllib.loads(path.read_text("utf-8")), SourceProfile)
        for path in paths
    }


def get_named_profile(name: str, declared_profiles: Mapping[str, SourceProfile]) -> SourceProfile:
    """Return a declared or built-in profile, whose title defaults to its name.

    Raises:
        InvalidParameterError: If there is no such profile.
    """
    profiles = {**load_builtin_profiles(), **declared_profiles}
    if name not in profiles:
        raise create_unknown_name_error(Message("source profile"), name, profiles, parameter="source_profile")
    return replace(profiles[name], title=profiles[name].title or name)


def apply_inheritance(profile: SourceProfile) -> SourceProfile:
    """Return `profile` with all that it inherits. Tables and lists are merged, but the signature is its own."""
    if profile.extends is None:
        return profile
    base_values = msgspec.to_builtins(apply_inheritance(get_named_profile(profile.extends, {})))
    values = {key: value for key, value in base_values.items() if key not in _DETECTION_KEYS}
    for key, value in msgspec.to_builtins(replace(profile, extends=None)).items():
        if key in values and isinstance(value, dict):
            values[key] = values[key] | value
        elif key in values and isinstance(value, list):
            values[key] = values[key] + value
        else:
            values[key] = value
    return msgspec.convert(values, SourceProfile)
