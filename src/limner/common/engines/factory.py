"""Creation of an engine from its name or from a Spark session."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from limner.common.engines.local import Engine
from limner.common.i18n import Message, Option
from limner.errors import ConfigurationError, InvalidParameterError, create_unknown_name_error

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

EngineSpec: TypeAlias = "Literal['local', 'spark'] | SparkSession"


@contextmanager
def open_engine(engine: EngineSpec, scratch_directory: Path | None, master: str | None = None) -> Iterator[Engine]:
    """Create an engine for the duration of a `with` block.

    Args:
        engine: "local", "spark", or a Spark session. "spark" uses the active session, or else starts one and stops it
            afterward.
        scratch_directory: The directory for data that does not fit in memory.
        master: The Spark master URL for a new session.

    Raises:
        InvalidParameterError: If `engine` is unknown, or `master` is set for the local engine.
        ConfigurationError: If PySpark or Java is missing, or Spark fails to start.
    """
    if engine == "local":
        if master:
            raise InvalidParameterError(
                Message('The Spark master "{master}" does not apply to the local engine.', master=master),
                hint=Message("To run on Spark, specify {option}.", option=Option("engine", "spark")),
                parameter="master",
                value=master,
            )
        yield Engine(scratch_directory)
        return
    is_spark_session = type(engine).__name__.endswith("SparkSession")  # isinstance would require PySpark
    if engine != "spark" and not is_spark_session:
        raise create_unknown_name_error(Message("engine"), str(engine), ("local", "spark"), parameter="engine")
    if not find_spec("pyspark"):
        raise ConfigurationError(
            Message("The Spark engine needs PySpark, which is not installed."),
            hint=Message("Install it with: {command}", command='pip install "pyspark>=4,<5"'),
        )

    from limner.common.engines.spark import SparkEngine, open_spark_session  # PySpark is an optional dependency

    with (
        open_spark_session(master) if isinstance(engine, str) else nullcontext(engine) as session,
        closing(SparkEngine(session, scratch_directory)) as spark_engine,
    ):
        yield spark_engine
