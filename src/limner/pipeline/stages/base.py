"""The definition of a build stage, and the context in which stages run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, TypeVar, cast

from limner.common import sql
from limner.common.i18n import Text
from limner.common.progress import report_stage
from limner.storage.config import WorkspaceConfig
from limner.storage.directory import WorkspaceDirectory
from limner.storage.import_store import ImportStore
from limner.storage.snapshots import Snapshot

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class BuildStage(Generic[ResultT]):
    """One step of a build.

    Attributes:
        name: A unique identifier.
        run: Does the work, and returns the result that later stages get from `BuildContext.get_result`.
        title: The progress message, or a function that returns it. A stage without one is not reported.
        start_fraction: Roughly how much of a build is complete when the stage starts, from 0 to 1.
        is_applicable: If it returns False, the stage is skipped.
    """

    name: str
    run: Callable[[BuildContext], ResultT]
    title: Text | Callable[[BuildContext], Text] | None = None
    start_fraction: float = 0.0
    is_applicable: Callable[[BuildContext], bool] | None = None


@dataclass(frozen=True)
class BuildContext:
    """The inputs of a build, and the results of the stages that have run.

    Attributes:
        directory: The workspace.
        config: The configuration, which may differ from `limner.toml`.
        store: The imports to build from.
        connection: The DuckDB connection for the resolved log. It is closed once the events are partitioned.
        snapshot: The unpublished snapshot that the stages write.
        previous_snapshot: The current snapshot, from which cluster names and the model selection are carried over.
        baseline_snapshot: The snapshot that profile changes are reported against, if any.
        explicit_as_of: The as-of time, or None to infer it from the log.
        force_reselect: Whether the `auto` model ignores its previous selection.
        last_sequence: The last event queue record that `store` contains.
        erasure_count: The number of erasures that have been applied to `store`.
    """

    directory: WorkspaceDirectory
    config: WorkspaceConfig
    store: ImportStore
    connection: sql.Connection
    snapshot: Snapshot
    previous_snapshot: Snapshot | None
    baseline_snapshot: Snapshot | None
    explicit_as_of: datetime | None
    force_reselect: bool
    last_sequence: int
    erasure_count: int
    _results: dict[str, object] = field(default_factory=dict, init=False, repr=False)

    def run_stages(self, stages: Iterable[BuildStage[Any]]) -> None:
        """Run the applicable stages in order, reporting progress and recording each result."""
        for stage in stages:
            if stage.is_applicable and not stage.is_applicable(self):
                continue
            if stage.title is not None:
                title = stage.title if isinstance(stage.title, Text) else stage.title(self)
                report_stage(title, stage.start_fraction)
            self._results[stage.name] = stage.run(self)

    def get_result(self, stage: BuildStage[ResultT]) -> ResultT:
        """Return the result of a stage that has run."""
        return cast("ResultT", self._results[stage.name])

    def get_optional_result(self, stage: BuildStage[ResultT]) -> ResultT | None:
        """Return the result of a stage, or None if it was skipped."""
        return cast("ResultT | None", self._results.get(stage.name))

    def clear_results(self) -> None:
        """Drop all results, which frees the memory of the timelines, the training set and the model."""
        self._results.clear()
