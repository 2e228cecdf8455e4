"""The types with which labels are declared."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from enum import Enum, auto
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import Message, Text, Verbatim
from limner.data.events.record import FeedbackMode
from limner.data.timelines.aggregates import Aggregate
from limner.errors import ConfigurationError, LimnerError
from limner.storage.backtest_reports import BacktestReport
from limner.storage.label_entries import GeneratedValues, LabelDimension, LabelKind, LabelTier, RetentionBasis

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

Float64Array: TypeAlias = NDArray[np.float64]
"""Usually one number per user, with NaN for unknown."""

_EPOCH = date(1970, 1, 1)
_MAX_GAP_PERCENT = 20


class ContextInput(Enum):
    """An input of a label function that is not computed from events."""

    METADATA = auto()
    EVALUATOR = auto()


InputSource: TypeAlias = Aggregate | ContextInput | Callable[..., Any] | str
"""The source of an input: an aggregate, the context, a function with inputs of its own, or the name of a label."""


@dataclass(frozen=True)
class LogMetadata:
    """What a label may know about the log besides the users' events. It is the same for every partition.

    Attributes:
        as_of: The as-of time in the workspace's time zone, or None for a log without timestamps.
        roles: The roles that have any value, "clock" if timestamps have a time of day, and the available demographics.
        actions: The actions that occur in the log.
        first_day: The first day of the log, ignoring a few outlier events far from the rest.
        last_day: The last day of the log before the as-of time, also ignoring outliers.
        horizon_days: The prediction horizon, if it is already fixed.
        data_gaps: The first and last day of each period that appears to be missing from the log.
        retention_basis: "activity" makes retention depend on any activity, even if the log has purchases.
    """

    as_of: datetime | None
    timezone: str
    roles: frozenset[str]
    actions: frozenset[str]
    first_day: date | None = None
    last_day: date | None = None
    horizon_days: int | None = None
    rating_midpoint: float | None = None
    feedback: FeedbackMode = "signed"
    data_gaps: tuple[tuple[date, date], ...] = ()
    retention_basis: RetentionBasis = "purchases"

    @property
    def is_purchase_based(self) -> bool:
        """Whether the lifecycle, the churn risk and retention are measured by purchases rather than any activity."""
        return self.retention_basis == "purchases" and "purchase" in self.actions

    def overlaps_data_gap(self, first_day: date, last_day: date) -> bool:
        """Return whether data gaps cover over `_MAX_GAP_PERCENT` of `first_day` to `last_day`, inclusive."""
        missing_day_count = 0
        for gap_start, gap_end in self.data_gaps:
            overlap_days = (min(last_day, gap_end) - max(first_day, gap_start)).days + 1
            missing_day_count += max(overlap_days, 0)
        day_count = (last_day - first_day).days + 1
        return 100 * missing_day_count > _MAX_GAP_PERCENT * day_count

    @property
    def as_of_day(self) -> int:
        """The as-of date, in days since the Unix epoch."""
        assert self.as_of is not None
        return to_epoch_day(self.as_of.date())


MetadataInput = Annotated[LogMetadata, ContextInput.METADATA]


@dataclass(frozen=True)
class Requirement:
    """A precondition of a label: the log has at least one of `roles` or `actions`.

    Attributes:
        description: A noun phrase that completes "It needs ...".
    """

    description: str
    roles: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()

    def is_met(self, metadata: LogMetadata) -> bool:
        """Return whether the log satisfies this requirement."""
        return bool(metadata.roles.intersection(self.roles) or metadata.actions.intersection(self.actions))


@dataclass(frozen=True)
class LabelResult:
    """The values of a label, with by-products of computing them.

    Attributes:
        values: A `Float64Array` for the numeric kinds, otherwise an Arrow array.
        note: A sentence to append to the definition, such as thresholds derived from the data.
        evidence: Values for the fields of the evidence templates, one per user. The keys are stored in snapshots.
        kind: The label's kind, if it can only be inferred from the values.
        classes: The label's classes, if they depend on the data.
        backtest_report: The backtest of a predicted label.
        generated_values: The messages behind any generated text in `values` and `evidence`.
    """

    values: Any
    note: str = ""
    evidence: Mapping[str, Any] = field(default_factory=dict)
    kind: LabelKind | None = None
    classes: tuple[str, ...] = ()
    backtest_report: BacktestReport | None = None
    generated_values: tuple[GeneratedValues, ...] = ()


class LabelUnavailableError(Exception):
    """Raised by a label function when the log cannot support the label, which then is unknown for all users.

    Attributes:
        missing_inputs: A noun phrase that completes "It needs ...".
        backtest_report: The failed backtest, if that is the cause.
    """

    def __init__(self, missing_inputs: str, backtest_report: BacktestReport | None = None) -> None:
        super().__init__(missing_inputs)
        self.missing_inputs = missing_inputs
        self.backtest_report = backtest_report


@dataclass(frozen=True)
class Label:
    """The declaration of a label.

    Attributes:
        compute: Takes `inputs` as keyword arguments. Returns the values, or a `LabelResult`.
        inputs: The source of each parameter of `compute`.
        evidence: Clause templates (see `labels.evidence`). A field names a key of `LabelResult.evidence`, an input or
            a label.
        classes: The possible values of a categorical label, in order.
        depends_on_population: Whether the value of one user requires the events of all users, as a quantile or a
            fitted model does. Such a label is only updated by a build.
    """

    name: str
    title: str
    title_zh: str
    tier: LabelTier
    dimension: LabelDimension
    kind: LabelKind
    definition: str
    compute: Callable[..., Any]
    inputs: Mapping[str, InputSource]
    requirements: tuple[Requirement, ...] = ()
    evidence: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    depends_on_population: bool = False

    def describe_missing_inputs(self, metadata: LogMetadata) -> Text | None:
        """Return a noun phrase that lists the unmet requirements, or None if all are met."""
        description: str | None = None
        for requirement in self.requirements:
            if requirement.is_met(metadata):
                continue
            if description is None:
                description = requirement.description
            else:
                description = Message("{leading} and {last}", leading=description, last=requirement.description)
        return to_text(description) if description else None


class LabelGroup(list[Label]):
    """The labels of one tier and dimension. Calling the group returns a decorator that declares another label."""

    def __init__(self, tier: LabelTier, dimension: LabelDimension, depends_on_population: bool = False) -> None:
        super().__init__()
        self.tier = tier
        self.dimension = dimension
        self.depends_on_population = depends_on_population

    def __call__(
        self,
        title: str,
        title_zh: str,
        kind: LabelKind | tuple[str, ...],
        *requirements: Requirement,
        evidence: str | Sequence[str],
        name: str | None = None,
        definition: str | None = None,
        depends_on_population: bool = False,
        **input_sources: InputSource,
    ) -> Callable[[FunctionT], FunctionT]:
        """Return a decorator that adds a label computed by the decorated function.

        Args:
            title: The English title. Rules accept it in place of the name.
            title_zh: The Chinese title. Rules accept it too.
            kind: The type of the values, or the classes of a categorical label.
            requirements: What the log must have.
            evidence: One clause template, or several.
            name: The label's name. The default is the name of the function.
            definition: The definition for users. The default is the docstring of the function.
            depends_on_population: See `Label`.
            input_sources: Sources of parameters, overriding those of `get_input_sources`.
        """

        def register_label(function: FunctionT) -> FunctionT:
            label = Label(
                name=name or function.__name__,
                title=title,
                title_zh=title_zh,
                tier=self.tier,
                dimension=self.dimension,
                kind="text" if isinstance(kind, tuple) else kind,
                definition=definition or get_docstring_text(function),
                compute=function,
                inputs=get_input_sources(function) | input_sources,
                requirements=requirements,
                evidence=(evidence,) if isinstance(evidence, str) else tuple(evidence),
                classes=kind if isinstance(kind, tuple) else (),
                depends_on_population=depends_on_population or self.depends_on_population,
            )
            self.append(label)
            return function

        return register_label


def create_declaration_error(label_name: str, cause: LimnerError) -> ConfigurationError:
    """Return `cause` as an error in the table `[labels.NAME]` of `limner.toml`."""
    return ConfigurationError(
        Message("limner.toml, [labels.{name}]: {cause}", name=label_name, cause=cause.message),
        hint=cause.hint,
        parameter=cause.parameter,
        value=cause.value,
    )


def get_input_sources(function: Callable[..., Any]) -> dict[str, InputSource]:
    """Return the source of each parameter: the metadata of its `Annotated` type, or else the label of the same name."""
    sources: dict[str, InputSource] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        annotations = getattr(parameter.annotation, "__metadata__", None)
        sources[name] = annotations[0] if annotations else name
    return sources


def get_docstring_text(function: Callable[..., Any]) -> str:
    """Return the docstring of `function` as one line, or an empty string."""
    return " ".join((inspect.getdoc(function) or "").split())


def to_text(text: str) -> Text:
    """Return `text` as a `Text`. A plain string, such as a user's own definition, is never translated."""
    return text if isinstance(text, Text) else Verbatim(text)


def to_epoch_day(day: date) -> int:
    """Convert a date to days since the Unix epoch."""
    return (day - _EPOCH).days
