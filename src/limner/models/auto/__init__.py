"""The `auto` model, which tries the applicable models, tunes them, and combines the best."""

from limner.models.auto.model import Auto

__all__ = ["Auto"]
