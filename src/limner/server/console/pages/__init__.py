"""The page handlers, one module per navigation entry. Importing this package registers all of them."""

from limner.server.console.pages import (
    audiences,
    experiments,
    imports,
    items,
    labels,
    overview,
    recommenders,
    retention,
    surveys,
    users,
)

__all__ = [
    "audiences",
    "experiments",
    "imports",
    "items",
    "labels",
    "overview",
    "recommenders",
    "retention",
    "surveys",
    "users",
]
