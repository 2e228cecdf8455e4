"""Execution engines. The local engine and the Spark engine run the same task functions."""

from limner.common.engines.factory import EngineSpec, open_engine
from limner.common.engines.local import Engine, get_current_engine, use_engine

__all__ = ["Engine", "EngineSpec", "get_current_engine", "open_engine", "use_engine"]
