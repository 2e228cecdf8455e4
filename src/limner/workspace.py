"""The `Workspace` class: the entry point of the Python API, the command line and the server.

Its methods only delegate. They import their implementation on first use, so that a short command does not load
DuckDB, Numba or the models unless it needs them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import date
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import pyarrow as pa

from limner.analytics import queries
from limner.analytics.profiles.reader import ProfileReader, get_item_title
from limner.common.engines import EngineSpec, open_engine, use_engine
from limner.common.formatting import StringOrStrings
from limner.common.i18n import Message
from limner.common.memory import limit_memory, parse_memory_limit
from limner.data.events.audit import ImportAudit
from limner.data.events.ids import normalize_id
from limner.data.events.read_options import ReadKeywords, parse_read_options
from limner.data.events.record import Events, ImportKind
from limner.errors import NotBuiltError, NotFoundError
from limner.storage.backtest_reports import BacktestReport
from limner.storage.build_failures import BuildFailure
from limner.storage.catalog import ImportRecord
from limner.storage.directory import WorkspaceDirectory
from limner.storage.inference_reports import InferenceReport
from limner.storage.label_entries import LabelEntry
from limner.storage.scenes import Scene
from limner.storage.snapshot_files import SnapshotDocument, SnapshotTable
from limner.storage.snapshots import Manifest, create_build_hint

if TYPE_CHECKING:
    from limner.analytics.audiences.audience import Audience
    from limner.analytics.predictions import Prediction
    from limner.analytics.recommendations import BatchRecommender
    from limner.analytics.retention.analysis import RetentionAnalysis
    from limner.analytics.summaries import SalesTotals
    from limner.evaluation.long_tail import DegreeDistribution
    from limner.experiments.ab.manager import ExperimentManager
    from limner.experiments.surveys.manager import SurveyManager
    from limner.io.reader import LogInput
    from limner.models import Model
    from limner.models.auto.selection import ModelSelection
    from limner.models.ranker import RecommendOptions
    from limner.pipeline.import_preview import ImportPreview
    from limner.serving.service import RecommendationService

MAX_PREVIEW_ROWS = 1_000_000


class Workspace:
    """A directory that stores imported events, and the profiles and recommendations built from them.

    The first `ingest` creates the directory. Queries read the latest published snapshot, whichever process built it,
    and raise `NotBuiltError` if there is none. A `user` argument accepts any of a user's ids, such as an email address
    or a device id. Email addresses and phone numbers in results are masked unless `reveal` is true.

    Args:
        path: The workspace directory.
        engine: Where imports and builds run: "local", "spark" or a `SparkSession`.
        master: The Spark master URL, for `engine="spark"`.
    """

    def __init__(self, path: str | PathLike[str], engine: EngineSpec = "local", master: str | None = None) -> None:
        self.path = Path(path).expanduser()
        # Spark executors have another working directory, so they need an absolute path.
        self._directory = WorkspaceDirectory(self.path if engine == "local" else self.path.absolute())
        self._engine_spec = engine
        self._spark_master = master
        self._service: RecommendationService | None = None
        self._cached_profiles: ProfileReader | None = None

    def __repr__(self) -> str:
        return f"Workspace({str(self.path)!r})"

    # State

    @property
    def manifest(self) -> Manifest:
        """The inputs and results of the latest build."""
        return self._get_profiles().manifest

    @property
    def timezone(self) -> str:
        """The IANA name of the workspace's time zone."""
        return self._directory.config.timezone

    @property
    def version(self) -> Hashable:
        """A cache key that changes with builds, imports, configuration, experiments and erasures, not live events."""
        return self._directory.get_modification_times()

    @property
    def is_built(self) -> bool:
        """Whether a snapshot has been published."""
        return self._directory.snapshots.get_current() is not None

    @property
    def is_stale(self) -> bool:
        """Whether an import was added or undone after the latest build."""
        return self._directory.have_imports_changed()

    @property
    def has_unbuilt_changes(self) -> bool:
        """Whether there are imports or live records that the latest build did not include."""
        return self._directory.has_unbuilt_changes()

    @property
    def build_failure(self) -> BuildFailure | None:
        """The time and error of the latest scheduled build, if it failed and no build has succeeded since."""
        return self._directory.build_failures.read_failure()

    @property
    def is_erasing(self) -> bool:
        """Whether an erased user is hidden from queries, but not yet removed from the stored data."""
        started_count, finished_count = self._directory.catalog.count_erasures()
        return started_count > finished_count

    # Importing and building

    def run(
        self,
        log: LogInput,
        *,
        users: LogInput | None = None,
        items: LogInput | None = None,
        tags: LogInput | None = None,
        links: LogInput | None = None,
        as_of: str | date | None = None,
        horizon: int | None = None,
        model: str | Model[Any] | None = None,
        params: Mapping[str, object] | None = None,
        **options: Unpack[ReadKeywords],
    ) -> Path:
        """Ingest a log, build a snapshot and write the report. Return the path of the report.

        `users`, `items`, `tags` and `links` are optional sources of those import kinds, and `options` are the read
        options of `log`. The other arguments are those of `build`.
        """
        with self._activate_engine():  # All steps share one Spark session.
            self.ingest_all(log, {"users": users, "items": items, "tags": tags, "links": links}, **options)
            self.build(as_of=as_of, horizon=horizon, model=model, params=params)
        return self.report()

    def create(self, timezone: str | None = None) -> None:
        """Create an empty workspace unless it exists. `timezone` defaults to that of this machine."""
        if not self._directory.exists:
            with self._directory.acquire_write_lock():
                self._directory.create_if_missing(timezone)

    def ingest(
        self,
        source: LogInput,
        kind: ImportKind = "events",
        *,
        use_saved_options: bool = True,
        **options: Unpack[ReadKeywords],
    ) -> ImportAudit:
        """Store the rows of a source, and return the audit. Rows that are already stored do not count twice.

        Args:
            source: A file, directory, glob pattern, database URL or in-memory table.
            kind: "events", "users", "items", "tags", "contacts" or "links".
            use_saved_options: If false, the options saved for the header of `source` are discarded.
            **options: Read options, such as `columns` or `timezone`. They are saved for files with the same header.
        """
        from limner.pipeline.ingestion import ingest_source

        with self._activate_engine():
            return ingest_source(self._directory, source, parse_read_options(options), kind, use_saved_options)

    def ingest_all(
        self, log: LogInput, related_sources: Mapping[ImportKind, LogInput | None], **options: Unpack[ReadKeywords]
    ) -> list[ImportAudit]:
        """Ingest `related_sources` and then `log`, and return the audits in that order.

        The log comes last so that its audit can apply exclusion rules on item attributes. Of the `options`, only
        `timezone` applies to `related_sources`.
        """
        timezone = options.get("timezone")
        audits = [
            self.ingest(source, kind, timezone=timezone)
            for kind, source in related_sources.items()
            if source is not None
        ]
        return [*audits, self.ingest(log, **options)]

    def preview(
        self,
        source: LogInput,
        kind: ImportKind = "events",
        *,
        use_saved_options: bool = True,
        max_rows: int | None = MAX_PREVIEW_ROWS,
        **options: Unpack[ReadKeywords],
    ) -> ImportPreview:
        """Run `ingest` on about the first `max_rows` rows without storing anything, and return its audit or error."""
        from limner.pipeline.import_preview import preview_import

        return preview_import(self._directory, source, parse_read_options(options), kind, use_saved_options, max_rows)

    def read_rejected_rows(self, number: int, *, reveal: bool = False) -> pa.Table:
        """Return the file, line, reason and text of each row that an import rejected. `reveal` unmasks contacts."""
        from limner.pipeline.ingestion import get_import
        from limner.pipeline.rejected_rows import read_rejected_rows

        return read_rejected_rows(self._directory, get_import(self._directory, number), reveal)

    def imports(self) -> list[ImportRecord]:
        """Return all imports, oldest first."""
        return self._directory.list_imports()

    def undo(self, number: int) -> ImportRecord:
        """Remove the import with this number and the read options that it saved, and return it.

        It takes effect at the next build. If no imported events remain, the workspace is empty at once.
        """
        from limner.pipeline.ingestion import undo_import

        with self._acquire_write_lock():
            self._complete_pending_erasures()
            return undo_import(self._directory, number)

    def remove_live_events(
        self, user: object = None, *, since: str | date | None = None, until: str | date | None = None
    ) -> int:
        """Delete the events that the service received and that match all arguments, and rebuild. Return their number.

        Events from files are kept. Unlike after `forget`, later events of `user` are accepted.

        Args:
            user: Any id of the user whose events to delete.
            since: The earliest event time to delete.
            until: The time before which to delete. A date means midnight at its start.
        """
        from limner.pipeline.live_event_removal import remove_live_events

        with self._acquire_write_lock():
            self._complete_pending_erasures()
            with self._activate_engine():
                return remove_live_events(self._directory, user, since, until)

    def build(
        self,
        *,
        as_of: str | date | None = None,
        horizon: int | None = None,
        model: str | Model[Any] | None = None,
        params: Mapping[str, object] | None = None,
        memory: str | None = None,
    ) -> Manifest:
        """Resolve users, compute labels, fit a model, and publish the result as a new snapshot.

        All arguments except `as_of` are saved for later builds.

        Args:
            as_of: Only events before this time are used. It defaults to the end of the log's last day.
            horizon: The prediction horizon in days. By default, the first build derives it. 0 derives it again.
            model: A model or its name. `auto` reuses its previous selection unless `model` or `params` is passed.
            params: The parameters of the model.
            memory: A memory limit, such as "8GB".
        """
        from limner.pipeline.build import build_and_save_options

        with self._acquire_write_lock():
            self._complete_pending_erasures()
            with self._activate_engine():
                return build_and_save_options(
                    self._directory, as_of=as_of, horizon=horizon, model=model, params=params, memory_limit=memory
                )

    def report(self, path: str | PathLike[str] | None = None) -> Path:
        """Write a self-contained HTML report, by default to `report.html` in the workspace, and return its path."""
        from limner.analytics.report.renderer import write_report

        with self._acquire_write_lock():  # No build or erasure may run between the report's queries.
            self._complete_pending_erasures()
            return write_report(self, self._get_profiles(), Path(path or self._directory.report_path))

    # Identity and erasure

    def identity(self, user: object, reveal: bool = False) -> dict[str, Any]:
        """Return the user that an id belongs to, all of that user's ids, and the links that connect them."""
        return self._get_profiles().get_identity(user, reveal)

    def merge(self, primary: object, other: object) -> Manifest:
        """Merge the users of two ids into one, who keeps the canonical id of `primary`, and rebuild."""
        return self._override_identity(primary, other, is_merge=True)

    def split(self, first: object, second: object = None) -> Manifest:
        """Assign two ids to different users, or detach `first` from all other ids, and rebuild."""
        return self._override_identity(first, second, is_merge=False)

    def forget(self, user: object, wait: bool = True) -> list[str]:
        """Erase a user from all stored data and from future imports.

        Args:
            user: Any id of the user.
            wait: If false, the user is hidden at once, and the next write operation removes the data.

        Returns:
            The role of each erased id, such as "user" or "email".
        """
        from limner.pipeline.erasure import begin_user_erasure

        had_report = self._directory.report_path.exists()
        id_roles = begin_user_erasure(self._directory, normalize_id(user) or "")
        if wait:
            with self._acquire_write_lock():
                self._complete_pending_erasures()
            if had_report and self.is_built:
                self.report()
        return id_roles

    # Profiles and labels

    def events(self) -> Events:
        """Return the events of the latest build, with canonical ids in `user` and without context columns."""
        from limner.pipeline.event_log.resolved_log import load_built_events

        profiles = self._get_profiles()
        return queries.drop_erased_events(profiles, load_built_events(self._directory, profiles.manifest))

    def profile(self, user: object, reveal: bool = False) -> dict[str, Any]:
        """Return one user's labels, evidence, attributes, related users, and changes since the previous build.

        Live events are included. An unknown label is None.

        Raises:
            NotFoundError: If no user has this id.
        """
        if self._directory.event_queue.exists:
            # Starting the service is slow, so a user without live records is read from the snapshot.
            if self._service is None and self._get_profiles().is_up_to_date(user):
                return self._get_profiles().get_profile(user, reveal) | {"live_events": 0}
            with suppress(NotFoundError):  # The snapshot lookup below also tries the id in every other role.
                return self.live().profile(normalize_id(user) or "", reveal)
        return self._get_profiles().get_profile(user, reveal)

    def labels(self, reveal: bool = False, names: list[str] | None = None) -> pa.Table:
        """Return one row per user: `user`, all labels and all attributes, or only the columns in `names`."""
        return self._get_profiles().get_label_table(reveal, names)

    def catalogue(self) -> pa.Table:
        """Return one row per label: its titles, tier, dimension, definition, and the fraction of users who have it."""
        return self._get_profiles().get_label_catalog()

    def entries(self) -> list[LabelEntry]:
        """Return the metadata of every label as objects."""
        return list(self._get_profiles().label_entries.values())

    def attributes(self) -> list[str]:
        """Return the names of the imported user attributes."""
        return queries.list_attribute_names(self._get_profiles())

    def declare(self, name: str, /, **declaration: object) -> None:
        """Declare a custom label in `limner.toml`. It takes effect at the next build.

        Args:
            name: The name of the label.
            **declaration: The keys of its `[labels.NAME]` table; `python` may be the function itself. Without any, the
                label is removed.
        """
        from limner.pipeline.label_declarations import declare_label

        with self._acquire_write_lock():
            self._complete_pending_erasures()
            declare_label(self._directory, name, declaration)

    # Summaries

    def distribution(self, label: str) -> pa.Table:
        """Return the number of users per value of a label or attribute, or per bin if it is numeric."""
        return queries.compute_distribution(self._get_profiles(), label)

    def groups(self, by: list[str], means: Iterable[str] = ()) -> pa.Table:
        """Group users by the labels in `by`, and return each group's size (`people`) and the averages of `means`."""
        return queries.group_users(self._get_profiles(), by, means)

    def compute_sales_totals(self) -> SalesTotals:
        """Return the orders and the net amount of the whole log, and the anonymous part of each."""
        from limner.analytics.summaries import compute_sales_totals

        return compute_sales_totals(self._get_profiles())

    def activity(self) -> pa.Table:
        """Return the active users (`people`), `events` and `revenue` per day, or per week or month in a long log."""
        from limner.analytics.summaries import compute_activity_by_period

        return compute_activity_by_period(self._get_profiles())

    def long_tails(self) -> list[DegreeDistribution]:
        """Return the distributions of items per user and of users per item, or nothing if the log lacks either."""
        return queries.compute_long_tails(self._get_profiles())

    # Audiences, retention and predictions

    def audience(self, rule: str = "everyone", among: Iterable[object] | None = None) -> Audience:
        """Return the users who match `rule`, optionally restricted to those with an id in `among`."""
        from limner.analytics.audiences.audience import Audience

        return Audience.from_rule(self._get_profiles(), rule, among)

    def saved_audiences(self) -> dict[str, str]:
        """Return the rule of each saved audience, by name."""
        return self._directory.config.audiences

    def count_saved_audiences(self) -> dict[str, int | None]:
        """Return the size of each saved audience, or None if its rule cannot be evaluated on the latest build."""
        from limner.pipeline.saved_audiences import count_saved_audiences

        return count_saved_audiences(self._get_profiles())

    def save_audience(self, name: str, rule: str | None) -> None:
        """Save a rule in `limner.toml`, so that other rules can refer to it as `@name`. A `rule` of None deletes it."""
        from limner.pipeline.saved_audiences import delete_audience, parse_audience_name, save_audience

        name = parse_audience_name(name)
        with self._acquire_write_lock():
            self._complete_pending_erasures()
            if rule is None:
                delete_audience(self._directory, name)
            else:
                save_audience(self._directory, self._get_profiles(), name, rule)

    def audience_for(
        self,
        item: object = None,
        n: int = 1000,
        *,
        category: StringOrStrings = (),
        tag: StringOrStrings = (),
        brand: StringOrStrings = (),
        topic: StringOrStrings = (),
        keyword: StringOrStrings = (),
        labels: StringOrStrings | None = None,
        reveal: bool = False,
    ) -> pa.Table:
        """Return the `n` best users to offer an item to, with their `score` and the columns in `labels`.

        For an item that is not imported yet, describe it with `category`, `tag`, `brand`, `topic` and `keyword`.
        """
        topics = {"category": category, "tag": tag, "brand": brand, "topic": topic, "keyword": keyword}
        return queries.rank_users_for_item(self._get_profiles(), item, topics, n, labels, reveal)

    def retention(
        self, audience: str | Audience = "everyone", by: str | None = None, *, activity: bool = False
    ) -> RetentionAnalysis:
        """Return the retention analysis of an audience.

        Args:
            audience: An audience or its rule.
            by: A label or attribute to break the results down by.
            activity: Whether any activity counts as being retained, instead of only purchases.
        """
        from limner.analytics.retention.analysis import RetentionAnalysis

        return RetentionAnalysis.from_profiles(self._get_profiles(), audience, by, activity)

    def cards(self) -> list[BacktestReport | InferenceReport]:
        """Return the backtest report of each predicted label, then the report of each inferred attribute."""
        snapshot = self._get_profiles().snapshot
        return [
            *(snapshot.read_document(SnapshotDocument.BACKTEST_REPORTS, list[BacktestReport]) or ()),
            *(snapshot.read_document(SnapshotDocument.INFERENCE_REPORTS, list[InferenceReport]) or ()),
        ]

    def predict(
        self,
        action: StringOrStrings = "purchase",
        *,
        horizon: int | None = None,
        reveal: bool = False,
        **filters: StringOrStrings,
    ) -> Prediction:
        """Train a classifier, and return each user's probability of performing `action` within `horizon` days.

        The keywords `item`, `category`, `tag`, `brand`, `topic` and `keyword` restrict the action to matching items.
        """
        return queries.predict_action(self._get_profiles(), action, horizon, filters, reveal)

    def win_back(
        self, audience: str = "everyone", n: int | None = None, *, offers: int = 3, reveal: bool = False
    ) -> pa.Table:
        """Return the users at risk of churning, with their `reasons` and an `offer` of recommended items.

        Args:
            audience: The rule of the users to consider.
            n: Return only this many users, those with the most value at risk.
            offers: The number of items to offer each user.
            reveal: Whether to unmask email addresses and phone numbers.
        """
        from limner.analytics.predictions import build_win_back_list

        recommend_offers = partial(self.recommend, n=offers) if offers and self.manifest.model else None
        return build_win_back_list(self._get_profiles(), self.audience(audience), n, reveal, recommend_offers)

    # Items and association rules

    def items(self) -> pa.Table:
        """Return one row per item, sorted by id: its title, topics, statistics and attributes."""
        return self._get_profiles().get_table(SnapshotTable.ITEMS)

    def item(self, item: object, who: bool = True) -> dict[str, Any]:
        """Return one item's row, the items that go `together` with it and, if `who`, the traits of its users."""
        from limner.analytics.items import get_item_profile

        return get_item_profile(self._get_profiles(), normalize_id(item) or "", who)

    def titles(self) -> Callable[[str], str | None]:
        """Return a function that maps an item id to its title, or else its most specific text attribute, or None."""
        return partial(get_item_title, self.items())

    def hot(
        self,
        n: int = 10,
        *,
        topics: bool = False,
        rising: bool = False,
        containing: str = "",
        include_ineligible: bool = False,
    ) -> pa.Table:
        """Return the items with the most recent users.

        Args:
            n: The number of rows.
            topics: Whether to rank categories, tags and brands instead of items. Topics and keywords stand in if the
                log has no categories or tags.
            rising: Whether to rank by growth instead of by user count.
            containing: Words to search for, in any order and any simple inflection, to return only the matching rows.
            include_ineligible: Whether to include unavailable items and fees, as a search always does.
        """
        from limner.analytics.items import select_popular_rows

        return select_popular_rows(
            self._get_profiles(),
            n,
            topics=topics,
            rising=rising,
            containing=containing,
            include_ineligible=include_ineligible,
        )

    def rules(
        self, min_support: float | None = None, min_confidence: float | None = None, all_rules: bool = False
    ) -> pa.Table:
        """Return the association rules of the latest build or, if any argument is passed, mine new ones."""
        return queries.get_association_rules(self._get_profiles(), min_support, min_confidence, all_rules)

    def bought_together(self, items: Iterable[object], n: int = 10) -> pa.Table:
        """Return up to `n` items that the association rules add to a basket of `items`."""
        return queries.complete_basket(self._get_profiles(), items, n)

    # Recommendations

    def model(self, name: str | Model[Any] | None = None, params: Mapping[str, object] | None = None) -> Model[Any]:
        """Return the model of the latest build, or fit another model, or other `params`, on the same data."""
        return self._recommender.get_model(self._get_profiles(), name, params)

    def choice(self) -> ModelSelection | None:
        """Return the latest selection of the `auto` model with its trials, or None if the build used another model."""
        from limner.models.auto.selection import ModelSelection

        return self._get_profiles().snapshot.read_document(SnapshotDocument.MODEL_SELECTION, ModelSelection)

    def recommend(
        self,
        users: Iterable[object] | None = None,
        n: int = 10,
        *,
        history: Iterable[object] | LogInput | None = None,
        model: str | Model[Any] | None = None,
        params: Mapping[str, object] | None = None,
        explain: bool = False,
        reveal: bool = False,
        **options: Unpack[RecommendOptions],
    ) -> pa.Table:
        """Return the top `n` items for each of `users`, or for all users.

        `model` and `params` select a model as in `Workspace.model`. See `Model.recommend` for `history`, `explain` and
        `options`.
        """
        return self._recommender.recommend_items(
            self._get_profiles(),
            users,
            n,
            history=history,
            model=model,
            params=params,
            explain=explain,
            reveal=reveal,
            options=options,
            activate_engine=self._activate_engine,
        )

    def similar_items(self, items: Iterable[object] | None = None, n: int = 10) -> pa.Table:
        """Return the `n` most similar eligible items for each of `items`, or for all eligible items."""
        return self._recommender.find_similar_items(self._get_profiles(), items, n)

    def similar_people(self, users: Iterable[object] | None = None, n: int = 10) -> pa.Table:
        """Return the `n` most similar users for each of `users`, or for all users."""
        return self._recommender.find_similar_users(self._get_profiles(), users, n)

    # Serving, experiments and surveys

    def scenes(self) -> dict[str, Scene]:
        """Return the default and the declared scenes, by name."""
        return self._directory.config.all_scenes

    def live(self) -> RecommendationService:
        """Return the in-process service, which records live events and serves scenes.

        Its first use with a snapshot precomputes the candidates of all users.
        """
        from limner.serving.service import RecommendationService

        if self._service is None:
            self._service = RecommendationService(self._directory, self._get_profiles)
        return self._service

    @property
    def experiments(self) -> ExperimentManager:
        """The A/B tests and campaigns of the workspace."""
        from limner.experiments.ab.manager import ExperimentManager

        return ExperimentManager(self._directory, self._get_profiles)

    @property
    def surveys(self) -> SurveyManager:
        """The surveys of the workspace."""
        from limner.experiments.surveys.manager import SurveyManager

        return SurveyManager(self._directory, self.live)

    # Internal helpers

    @cached_property
    def _recommender(self) -> BatchRecommender:
        from limner.analytics.recommendations import BatchRecommender

        return BatchRecommender(self.path)

    def _get_profiles(self) -> ProfileReader:
        """Return a reader of the current snapshot. It is reused, with its open tables, until a build or an erasure."""
        self._directory.require_workspace()
        snapshot = self._directory.snapshots.get_current()
        if snapshot is None:
            message = Message("{path} has not been built yet.", path=self.path)
            raise NotBuiltError(message, hint=create_build_hint(self.path))
        started_erasure_count = self._directory.catalog.count_erasures().started
        profiles = ProfileReader(self._directory, snapshot, started_erasure_count)
        cached_profiles = self._cached_profiles
        if cached_profiles == profiles:
            return cached_profiles
        self._cached_profiles = profiles
        return profiles

    @contextmanager
    def _activate_engine(self) -> Iterator[None]:
        """Run the block on the workspace's engine, within its memory limit."""
        memory_limit_bytes = parse_memory_limit(self._directory.config.memory if self._directory.exists else None)
        with (
            open_engine(self._engine_spec, self._directory.scratch_directory, self._spark_master) as engine,
            use_engine(engine),
            limit_memory(memory_limit_bytes),
        ):
            yield

    def _acquire_write_lock(self) -> AbstractContextManager[None]:
        self._directory.require_workspace()
        return self._directory.acquire_write_lock()

    def _complete_pending_erasures(self) -> None:
        """Finish erasures that were deferred or interrupted, which rebuilds the snapshot if there are any."""
        from limner.pipeline.erasure import complete_pending_erasures

        complete_pending_erasures(self._directory)

    def _override_identity(self, first_id: object, second_id: object, *, is_merge: bool) -> Manifest:
        from limner.pipeline.identity_overrides import apply_identity_override

        with self._acquire_write_lock():
            self._complete_pending_erasures()
            return apply_identity_override(
                self._directory, self._get_profiles(), first_id, second_id, is_merge=is_merge
            )
