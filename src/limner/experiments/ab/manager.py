"""The public interface of a workspace's experiments, which `Workspace.experiments` returns.

`creation`, `files` and `workspace_analysis` load Numba, SciPy and DuckDB. Each method that delegates to one of them
imports it, so that listing or stopping an experiment from the command line stays fast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Unpack

import pyarrow as pa
from msgspec.structs import replace

from limner.analytics.profiles.reader import ProfileReader
from limner.common.formatting import StringOrStrings
from limner.common.i18n import Message
from limner.errors import ConflictError, LimnerError
from limner.experiments.ab.records import get_experiment
from limner.serving.arms import validate_traffic_fraction
from limner.storage.config import NewerFormatError
from limner.storage.directory import WorkspaceDirectory
from limner.storage.experiments import Experiment, MetricDeclaration

if TYPE_CHECKING:
    from limner.experiments.ab.external import AnalyzeOptions
    from limner.experiments.ab.planning import ExperimentPlan
    from limner.experiments.ab.result import ExperimentResult
    from limner.io.reader import LogInput


class ExperimentManager:
    """Starts, stops and analyzes the A/B tests and campaigns of one workspace.

    A method that takes the `name` of an existing experiment raises `NotFoundError` if there is none.

    Args:
        directory: The workspace.
        get_profiles: Returns the latest snapshot.
    """

    def __init__(self, directory: WorkspaceDirectory, get_profiles: Callable[[], ProfileReader]) -> None:
        self._directory = directory
        self._get_profiles = get_profiles

    def all(self) -> list[Experiment]:
        """Return all experiments, running or stopped, oldest first."""
        self._directory.require_workspace()
        return list(self._directory.catalog.load_experiments().values())

    def get(self, name: str) -> Experiment:
        """Return one experiment. This works with an invalid `limner.toml`, so an experiment can always be stopped."""
        try:
            self._directory.require_workspace()
        except LimnerError as error:
            if not self._directory.exists or isinstance(error, NewerFormatError):
                raise
        return get_experiment(self._directory.catalog.load_experiments(), name)

    def metrics(self) -> dict[str, MetricDeclaration]:
        """Return the metrics that `limner.toml` declares, by name."""
        return self._directory.config.metrics

    def start(
        self,
        name: str,
        arms: StringOrStrings | Mapping[str, str],
        *,
        scene: str = "home",
        share: float = 1,
        split: Mapping[str, float] | None = None,
        audience: str | None = None,
        metrics: StringOrStrings = (),
    ) -> Experiment:
        """Start an A/B test on the live requests for a scene. The control group gets the scene unchanged.

        Args:
            name: A new experiment name.
            arms: The treatment arms, optionally keyed by name. Each is a scene, or a model such as "als factors=32".
            scene: The scene whose requests take part.
            share: The fraction of users to enroll.
            split: The weight of each arm, including "control". By default they are equal.
            audience: A rule that users must match to be enrolled.
            metrics: Metric expressions, the primary one first.

        Raises:
            ConflictError: If `name` is in use, or another experiment is running on `scene`.
        """
        from limner.experiments.ab.creation import start_experiment

        return start_experiment(
            self._directory,
            self._get_profiles,
            name,
            arms,
            scene=scene,
            traffic_fraction=share,
            split=split,
            audience=audience,
            metrics=metrics,
        )

    def split(
        self,
        name: str,
        audience: str = "everyone",
        *,
        among: Iterable[object] | None = None,
        holdout: float = 0.1,
        arms: StringOrStrings = "treated",
        at: str | date | None = None,
        metrics: StringOrStrings = (),
    ) -> Experiment:
        """Split an audience into the recipients of a campaign and a holdout. `members` lists the recipients.

        Args:
            name: A new experiment name.
            audience: A rule that selects the users.
            among: User ids to which the audience is restricted.
            holdout: The fraction of the audience in the control group.
            arms: The name of each version of the campaign. They share the remaining users equally.
            at: When the campaign is sent; by default, now.
            metrics: Metric expressions, the primary one first.

        Raises:
            ConflictError: If `name` is in use.
            InsufficientDataError: If the audience is empty.
        """
        from limner.experiments.ab.creation import start_campaign

        return start_campaign(
            self._directory,
            self._get_profiles,
            name,
            audience,
            among=among,
            holdout=holdout,
            arms=arms,
            sent_at=at,
            metrics=metrics,
        )

    def members(self, name: str, *, control: bool = False, reveal: bool = False) -> pa.Table:
        """Return the exposed users of the latest build, with their `arm` and attributes.

        Args:
            name: The experiment.
            control: Whether to include the control group. It is excluded by default, so that no holdout is contacted by
                mistake.
            reveal: Whether to unmask email addresses and phone numbers.
        """
        from limner.experiments.ab.workspace_analysis import list_members

        experiment = self.get(name)
        return list_members(self._get_profiles(), experiment, include_control=control, reveal=reveal)

    def set_share(self, name: str, share: float) -> Experiment:
        """Set the fraction of users to enroll. Users who are already enrolled stay in their arms.

        Raises:
            ConflictError: If the experiment is stopped, or is a campaign.
        """
        experiment = self.get(name)
        if experiment.stopped_at or not experiment.scene:
            raise ConflictError(
                Message("{name} receives no live traffic, so it has no traffic share to set.", name=name),
                parameter="name",
                value=name,
            )
        traffic_fraction = validate_traffic_fraction(share)
        return self._update_experiment(name, lambda stored: replace(stored, traffic_fraction=traffic_fraction))

    def stop(self, name: str) -> Experiment:
        """Stop an experiment: all users get the unchanged scene again, and later events do not count.

        A campaign was already sent, so its later events still count.
        """
        experiment = self._update_experiment(
            name, lambda stored: replace(stored, stopped_at=stored.stopped_at or datetime.now(UTC))
        )
        if experiment.scene:
            self._directory.event_queue.close_experiment(name)
        return experiment

    def remove(self, name: str) -> None:
        """Delete a stopped experiment with its exposures.

        Raises:
            ConflictError: If the experiment is running.
        """
        from limner.experiments.ab.files import remove_experiment_files

        experiment = self.get(name)
        if not experiment.stopped_at:
            raise ConflictError(
                Message("{name} is running, and removing it would delete its result.", name=name),
                hint=Message("Stop it first."),
                parameter="name",
                value=name,
            )
        if experiment.scene:
            self._directory.event_queue.close_experiment(name, drop=True)
        remove_experiment_files(self._directory, experiment)
        self._directory.catalog.update_experiments(lambda experiments: experiments.pop(name, None))

    def result(
        self, name: str, metrics: StringOrStrings = (), *, by: str | None = None, cuped: bool = True
    ) -> ExperimentResult:
        """Analyze an experiment on all events so far, including those that no build has seen.

        Args:
            name: The experiment.
            metrics: The metric expressions to report. By default, those of the experiment. The verdict is always on
                the experiment's own primary metric.
            by: A label or attribute, with its value at the start, to break the first of `metrics` down by.
            cuped: Whether to adjust for pre-exposure behavior.
        """
        from limner.experiments.ab.workspace_analysis import analyze_stored_experiment

        return analyze_stored_experiment(
            self._directory, self._get_profiles, self.get(name), metrics, by=by, cuped=cuped
        )

    def analyze(
        self,
        exposures: LogInput,
        metrics: StringOrStrings = (),
        *,
        by: str | None = None,
        cuped: bool = True,
        until: str | date | None = None,
        **options: Unpack[AnalyzeOptions],
    ) -> ExperimentResult:
        """Analyze another system's exposures against this workspace's events. `limner.analyze` has the arguments."""
        from limner.experiments.ab.workspace_analysis import analyze_external_exposures

        return analyze_external_exposures(
            self._directory, self._get_profiles, exposures, metrics, by=by, cuped=cuped, until=until, options=options
        )

    def plan(
        self, metric: str = "conversion", lift: float = 0.05, *, arms: int = 2, share: float = 1
    ) -> ExperimentPlan:
        """Compute the users and days needed to detect a lift with 80% power, from the last weeks of the log.

        Args:
            metric: A metric expression.
            lift: The relative change to detect.
            arms: The number of equally sized arms, including the control.
            share: The fraction of users who are enrolled.
        """
        from limner.experiments.ab.workspace_analysis import plan_from_workspace

        return plan_from_workspace(self._directory, metric, lift=lift, arm_count=arms, traffic_fraction=share)

    def _update_experiment(self, name: str, transform: Callable[[Experiment], Experiment]) -> Experiment:
        def update_record(experiments: dict[str, Experiment]) -> None:
            experiments[name] = transform(get_experiment(experiments, name))

        self.get(name)  # Raises before the catalog is opened for writing.
        self._directory.catalog.update_experiments(update_record)
        return self.get(name)
