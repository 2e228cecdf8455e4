"""The options that several commands share. The docstring of a field is its help text."""

import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Group, Parameter

from limner.cli.arguments import parse_key_values
from limner.common.i18n import Interface, Option, Renderer
from limner.errors import NO_USERS_MESSAGE, InsufficientDataError, InvalidParameterError

if TYPE_CHECKING:
    from limner.common.engines import Engine
    from limner.data.events.read_options import ReadKeywords
    from limner.workspace import Workspace

logger = logging.getLogger(__name__)

OutputOption = Annotated[
    Path | None, Parameter(name=["--output", "-o"], help="Write to this .csv, .tsv, .parquet or .xlsx file.")
]
ParamOption = Annotated[
    list[str] | None, Parameter(name="--param", help="K=V: a model parameter, such as k=40. Repeatable.")
]
EffortOption = Annotated[
    Literal["low", "normal", "high"] | None, Parameter(help="The search budget of the auto model. Default: normal.")
]
RevealOption = Annotated[bool, Parameter(help="Show email addresses and phone numbers unmasked.")]
ModelOption = Annotated[
    str | None, Parameter(name="--model", help="The recommender model, such as item-cf or als. Default: auto.")
]
MetricOption = Annotated[
    list[str] | None,
    Parameter(
        name="--metric",
        help='conversion, revenue, click_rate, retention, orders, a declared metric, an action, "any cart", or a ratio '
        "such as revenue/orders. Repeatable; the first is the primary metric, which decides the verdict.",
    ),
]
SplitOption = Annotated[
    list[str] | None, Parameter(help="ARM=WEIGHT for each arm, such as control=90,new=10. Default: equal weights.")
]


@Parameter(name="*", group=Group.create_ordered("Build options", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class BuildFlags:
    as_of: str | None = None
    """Use only the events before this time. Default: the end of the log's last day."""
    horizon: int | None = None
    """The days that predictions and lifecycle stages cover. Default: derived at the first build. 0 derives it again."""
    model: ModelOption = None
    param: ParamOption = None
    effort: EffortOption = None
    memory: str | None = None
    """The memory limit, such as 8GB. Default: the machine's memory."""


@Parameter(name="*", group=Group.create_ordered("Input options", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class InputFlags:
    column: list[str] | None = None
    """ROLE=NAME: assign a role to a column, by name or position. Repeatable."""
    action: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None
    """CODE=NAME: map a value of the action column to an action, such as 1=purchase. Repeatable."""
    time_format: str | None = None
    """day-first, month-first, or a pattern such as "%d/%m/%Y %H:%M"."""
    year: int | None = None
    """The year of dates that have none."""
    timezone: str | None = None
    """The log's time zone, such as Asia/Shanghai. Default: this machine's."""
    source_timezone: str | None = None
    """The time zone of the file's times, if it is not that of --timezone."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator, for numbers such as 1.234 that are ambiguous."""
    currency: str | None = None
    """The currency of amounts that state none, such as CNY. That of the first import becomes the workspace's."""
    exchange_rate: list[str] | None = None
    """CURRENCY=RATE: the value of one unit in the workspace's currency, such as EUR=1.08. Repeatable."""
    source_profile: str | None = None
    """The layout of a platform's export: the name of a source profile, a TOML file, or none. Default: detected."""
    encoding: str | None = None
    """The text encoding, such as gbk. Default: detected."""
    sheet: str | None = None
    """The sheet of a workbook. Default: the one whose header is recognized."""
    table: str | None = None
    """The table or view of a database."""
    query: str | None = None
    """A SQL query to read instead of a table."""
    baskets: bool = False
    """The file has one basket of items per line."""
    overlap: Literal["merge", "keep"] | None = None
    """Whether rows without a time or an id that are also in another file count once (merge) or again (keep)."""
    exclude_items: list[str] | None = None
    """Item ids such as POST,DOT or GIFT*, a regular expression that starts with ^, or ATTRIBUTE=VALUE. Repeatable."""
    feedback: Literal["signed", "any"] | None = None
    """With any, every row is positive feedback, including low ratings."""

    def to_keywords(self) -> "ReadKeywords":
        """Return the flags as keyword arguments of `read_events`."""
        return {
            "columns": parse_key_values("--column", "ROLE=NAME", self.column),
            "actions": parse_key_values("--action", "CODE=NAME", self.action),
            "time_format": self.time_format,
            "year": self.year,
            "timezone": self.timezone,
            "source_timezone": self.source_timezone,
            "decimal": self.decimal,
            "currency": self.currency,
            "exchange_rates": parse_key_values("--exchange-rate", "CURRENCY=RATE", self.exchange_rate),
            "source_profile": self.source_profile,
            "encoding": self.encoding,
            "sheet": self.sheet,
            "table": self.table,
            "query": self.query,
            "baskets": self.baskets,
            "overlap": self.overlap,
            "exclude_items": self.exclude_items,
            "feedback": self.feedback,
        }

    def require_unset(self) -> None:
        """Raise if any flag is set. A command calls this when it reads a workspace instead of a log."""
        for field in fields(self):
            if getattr(self, field.name):
                flag = Option(field.name).render(Renderer(interface=Interface.CLI))
                raise InvalidParameterError(f"{flag} applies to reading a log, but no log was given.")


@Parameter(name="*", group=Group.create_ordered("Engine options", sort_key=1.5))
@dataclass(frozen=True, kw_only=True)
class EngineFlags:
    engine: Literal["local", "spark"] = "local"
    """Run on this machine or on Spark. The results are identical."""
    master: str | None = None
    """The Spark master, such as yarn or spark://host:7077. Default: from Spark's configuration."""

    def start_engine(self) -> "AbstractContextManager[Engine]":
        """Return a context within which all steps share one engine, and so one Spark session."""
        from limner.common.engines import open_engine

        return open_engine(self.engine, scratch_directory=None, master=self.master)


DEFAULT_BUILD_FLAGS = BuildFlags()
DEFAULT_INPUT_FLAGS = InputFlags()
DEFAULT_ENGINE_FLAGS = EngineFlags()


@Parameter(name="*", group=Group.create_ordered("Common options", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class CommonFlags:
    workspace: Annotated[Path | None, Parameter(name=["--workspace", "-w"])] = None
    """The workspace directory. Default: the most recently used one in the current directory."""
    json: bool = False
    """Print one JSON document."""

    def open_workspace(self, engine_flags: EngineFlags = DEFAULT_ENGINE_FLAGS) -> "Workspace":
        """Open the workspace that `-w` names, or else the default one."""
        from limner.cli.workspace_discovery import require_default_workspace
        from limner.workspace import Workspace

        workspace = Workspace(self.workspace or require_default_workspace(), engine_flags.engine, engine_flags.master)
        if not self.workspace:
            logger.info(f"Workspace: {workspace.path}")
        return workspace

    def open_and_warn_if_stale(self, engine_flags: EngineFlags = DEFAULT_ENGINE_FLAGS) -> "Workspace":
        """Open the workspace, and tell the user if its snapshot is out of date."""
        workspace = self.open_workspace(engine_flags)
        if workspace.is_stale:
            logger.info("The imports have changed since the last build, so these results are stale. Run: limner build")
        if failure := workspace.build_failure:
            logger.warning(failure.describe())
        return workspace

    def open_and_require_users(self) -> "Workspace":
        """Open the workspace for a query about users, and raise if it has none."""
        workspace = self.open_and_warn_if_stale()
        if not workspace.manifest.user_count:
            raise InsufficientDataError(NO_USERS_MESSAGE)
        return workspace


DEFAULT_COMMON_FLAGS = CommonFlags()
