"""A behavior log goes in; user profiles and recommendations come out.

The exports are imported on first access, which keeps `import limner` and `limner --help` fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from limner import models
    from limner.client import Client
    from limner.data.events.record import Events
    from limner.errors import LimnerError
    from limner.evaluation import evaluate, stats
    from limner.experiments.ab.external import analyze
    from limner.experiments.ab.planning import plan
    from limner.experiments.off_policy.evaluation import estimate
    from limner.io import datasets
    from limner.io.export import export
    from limner.io.reader import read_events
    from limner.models.association.log_rules import rules
    from limner.workspace import Workspace

__all__ = [
    "Client",
    "Events",
    "LimnerError",
    "Workspace",
    "analyze",
    "datasets",
    "estimate",
    "evaluate",
    "export",
    "models",
    "plan",
    "read_events",
    "rules",
    "stats",
]
__version__ = "0.2.0"

_EXPORT_MODULES = {
    "Client": "limner.client",
    "Events": "limner.data.events.record",
    "LimnerError": "limner.errors",
    "Workspace": "limner.workspace",
    "analyze": "limner.experiments.ab.external",
    "estimate": "limner.experiments.off_policy.evaluation",
    "evaluate": "limner.evaluation",
    "export": "limner.io.export",
    "plan": "limner.experiments.ab.planning",
    "read_events": "limner.io.reader",
    "rules": "limner.models.association.log_rules",
    "stats": "limner.evaluation",
}
_SUBPACKAGES = {"datasets": "limner.io.datasets", "models": "limner.models"}


def __getattr__(name: str) -> object:
    if name in _EXPORT_MODULES:
        return getattr(import_module(_EXPORT_MODULES[name]), name)
    if name in _SUBPACKAGES:
        return import_module(_SUBPACKAGES[name])
    raise AttributeError(f"module 'limner' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
