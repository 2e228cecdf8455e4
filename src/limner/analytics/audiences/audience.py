"""The users of a snapshot who match a rule."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.analytics.audiences.label_names import LabelNames, resolve_label_names
from limner.analytics.audiences.portrait import compare_audiences, compute_portrait, select_default_portrait_columns
from limner.analytics.audiences.ranking import select_top_scoring_users
from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.user_groups import UserMask
from limner.common.formatting import to_string_list
from limner.common.i18n import Message
from limner.data.events.ids import find_sorted_index, list_column_names, normalize_id, normalize_ids
from limner.data.events.spelling import match_terms
from limner.errors import ConflictError, InsufficientDataError, InvalidParameterError
from limner.labels.expressions.evaluator import ExpressionContext, ExpressionEvaluator, resolve_label_name
from limner.labels.expressions.value_matcher import ValueMatcher
from limner.storage.column_encoding import dictionary_encode_column
from limner.storage.snapshot_files import SnapshotTable

if TYPE_CHECKING:
    from limner.data.timelines.term_matrix import UserTermMatrix
    from limner.storage.snapshots import Snapshot

logger = logging.getLogger(__name__)

_matcher_caches: WeakKeyDictionary[ProfileReader, dict[object, ValueMatcher]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Audience:
    """The users of one snapshot who match a rule. `len(audience)` is their number.

    `&`, `|`, `-` and `~` combine audiences of the same snapshot with the three-valued logic of rules.

    Attributes:
        rule: The rule that selected the users.
        labels: The labels and attributes that the rule refers to.
    """

    rule: str
    _profiles: ProfileReader = field(repr=False)
    _matches: pa.Array = field(repr=False)
    """One value per row of the snapshot: true, false, or null where the rule is unknown."""
    labels: list[str] = field(repr=False)
    _referenced_values: list[str] = field(repr=False)

    @classmethod
    def from_rule(
        cls, profiles: ProfileReader, rule: str, among: Iterable[object] | None = None, *, is_stored: bool = False
    ) -> Audience:
        """Evaluate `rule` on a snapshot, optionally restricted to the users who have the ids `among`.

        An unknown value in `rule` is an error, unless the rule `is_stored` and so was valid for an earlier snapshot.
        """
        evaluator = ExpressionEvaluator(create_rule_context(profiles), is_stored)
        matches = evaluator(rule)
        if among is not None:
            user_ids = _resolve_listed_users(profiles, among)
            matches = pc.and_kleene(matches, pc.is_in(profiles.get_column("user"), user_ids))
            rule = f"({rule}) among {len(user_ids):,} ids"
        return cls(rule, profiles, matches, evaluator.referenced_labels, evaluator.referenced_values)

    def __len__(self) -> int:
        return int(self._exclude_erased_users(self._matches).true_count)

    def __and__(self, other: Audience) -> Audience:
        return self._combine_with(other, "and")

    def __or__(self, other: Audience) -> Audience:
        return self._combine_with(other, "or")

    def __sub__(self, other: Audience) -> Audience:
        return self & ~other

    def __invert__(self) -> Audience:
        matches = pc.invert(self._matches)
        return Audience(f"not ({self.rule})", self._profiles, matches, self.labels, self._referenced_values)

    @property
    def everyone(self) -> int:
        """The number of users on whom the rule was evaluated."""
        return len(self._matches) - int(self._profiles.erased_mask.true_count)

    @property
    def unknown(self) -> int:
        """The number of users for whom the rule is unknown. They are in neither this audience nor its negation."""
        return int(self._exclude_erased_users(self._matches.is_null()).true_count)

    @property
    def member_mask(self) -> UserMask:
        """Whether each row of the snapshot is a member.

        Every method that returns data about members reads this mask, so none of them can expose an erased user.

        Raises:
            ConflictError: If a user was erased, or the snapshot was deleted, after the rule was evaluated.
        """
        profiles = self._profiles
        erasure_count = profiles.directory.catalog.count_erasures().started
        if erasure_count != profiles.erasure_count or not profiles.snapshot.directory.exists():
            raise ConflictError(
                Message("This audience is out of date: a user was erased, or its build was replaced."),
                hint=Message("Select the audience again."),
            )
        return np.asarray(self._exclude_erased_users(self._matches).fill_null(False))

    def members(
        self, labels: LabelNames | None = None, reveal: bool = False, limit: int | None = None, offset: int = 0
    ) -> pa.Table:
        """Return one row per member, ordered by id, with `user`, some labels and all attributes.

        Args:
            labels: The labels to include, or "all". By default, those of the rule.
            reveal: Whether to unmask email addresses and phone numbers.
            limit: The maximum number of rows.
            offset: The number of members to skip.
        """
        if limit is not None and limit < 0:
            raise InvalidParameterError(
                Message("The number of members must be at least 0, but is {value}.", value=limit),
                parameter="limit",
                value=limit,
            )
        user_indices = np.flatnonzero(self.member_mask)[offset:][:limit]
        return self._profiles.get_user_rows(user_indices, self._resolve_output_labels(labels), reveal)

    def list_user_ids(self, offset: int = 0, limit: int | None = None) -> list[str]:
        """Return the ids of up to `limit` members in ascending order, skipping the first `offset`."""
        user_indices = np.flatnonzero(self.member_mask)[offset:][:limit]
        user_ids: list[str] = self._profiles.get_column("user").take(user_indices).to_pylist()
        return user_ids

    def contains_user(self, user: object) -> bool:
        """Return whether the user who has the id `user`, of any kind, is a member."""
        canonical_user_id = self._profiles.resolve_user_ids(pa.array([normalize_id(user)], pa.string()))[0].as_py()
        user_index = find_sorted_index(self._profiles.get_column("user"), canonical_user_id)
        return user_index >= 0 and bool(self.member_mask[user_index])

    def is_from_snapshot(self, snapshot: Snapshot) -> bool:
        """Return whether the rule was evaluated on `snapshot`."""
        return self._profiles.snapshot == snapshot

    def portrait(self, labels: LabelNames | None = None) -> pa.Table:
        """Compare the members with all users by the target group index (TGI) of each label value.

        Args:
            labels: The labels and attributes to compare. By default, the main labels and all attributes, except those
                of the rule.

        Returns:
            A table as described by `compute_portrait`.
        """
        return compute_portrait(
            self._select_portrait_columns(labels),
            self._profiles.label_entries,
            self.member_mask,
            self._profiles.visible_mask,
            keep_duplicates=bool(labels),
        )

    def compared(self, other: Audience) -> pa.Table:
        """Return the portrait of this audience with `other`, instead of all users, as the baseline `overall`.

        Raises:
            InsufficientDataError: If either audience is empty.
        """
        if len(self) == 0 or len(other) == 0:
            raise InsufficientDataError(Message("The audiences cannot be compared, because one of them is empty."))
        self._require_same_build(other)
        return compare_audiences(
            self._select_portrait_columns(labels=None),
            self._profiles.label_entries,
            self.member_mask,
            other.member_mask,
            self._profiles.visible_mask,
        )

    def lookalikes(
        self, n: int = 1000, without: LabelNames = (), labels: LabelNames | None = None, reveal: bool = False
    ) -> pa.Table:
        """Return the non-members who are most similar to the members, with their `score`, highest first.

        The labels and values that the rule refers to are never used as features. The model learns from the users for
        whom the rule is known. If the rule tests an attribute or a demographic label, the others are listed first.

        Args:
            n: The maximum number of users.
            without: Further labels, items and topics to exclude from the features.
            labels: The labels to include in the result, or "all". By default, those of the rule.
            reveal: Whether to unmask email addresses and phone numbers.
        """
        from limner.analytics.audiences import lookalikes  # Loads SciPy, which counting an audience does not need.

        seed_mask = self.member_mask
        feedback_counts = lookalikes.count_positive_feedback(self._profiles)
        excluded_features = [*self.labels, *self._referenced_values]
        for name in to_string_list(without):
            column_name = resolve_label_name(self._profiles.column_names_by_alias, name)
            if not column_name and not _is_known_term(name, feedback_counts):
                logger.warning(
                    Message('"{name}" is not a label, item or topic, so excluding it has no effect.', name=name)
                )
            excluded_features += [name, column_name or name]
        unknown_mask = np.asarray(self._matches.is_null())
        scores = lookalikes.compute_lookalike_scores(
            self._profiles, feedback_counts, seed_mask, excluded_features, unknown_mask
        )
        priority_mask = unknown_mask if lookalikes.refers_to_user_traits(self._profiles, self.labels) else None
        non_member_scores = np.where(seed_mask, 0, scores)
        output_labels = self._resolve_output_labels(labels)
        return select_top_scoring_users(self._profiles, non_member_scores, n, output_labels, reveal, priority_mask)

    def _select_portrait_columns(self, labels: LabelNames | None) -> pa.Table:
        users = self._profiles.user_table
        column_names = resolve_label_names(self._profiles, labels)
        if not column_names:
            default_names = select_default_portrait_columns(self._profiles.label_entries.values(), users.column_names)
            column_names = [name for name in default_names if name not in self.labels]
        return users.select(column_names)

    def _resolve_output_labels(self, labels: LabelNames | None) -> list[str]:
        return resolve_label_names(self._profiles, labels) or self.labels

    def _exclude_erased_users(self, matches: pa.Array) -> pa.Array:
        erased_mask = self._profiles.erased_mask
        return pc.and_kleene(matches, pc.invert(erased_mask)) if erased_mask.true_count else matches

    def _require_same_build(self, other: Audience) -> None:
        profiles = self._profiles
        if not other.is_from_snapshot(profiles.snapshot) or other._profiles.erasure_count != profiles.erasure_count:
            raise ConflictError(
                Message("Audiences of different builds cannot be combined."),
                hint=Message("Select both again from the latest build."),
            )

    def _combine_with(self, other: Audience, operator: Literal["and", "or"]) -> Audience:
        self._require_same_build(other)
        combine_matches = pc.and_kleene if operator == "and" else pc.or_kleene
        return Audience(
            f"({self.rule}) {operator} ({other.rule})",
            self._profiles,
            combine_matches(self._matches, other._matches),
            self.labels + other.labels,
            self._referenced_values + other._referenced_values,
        )


def create_rule_context(profiles: ProfileReader) -> ExpressionContext:
    """Return the context in which rules are evaluated on the snapshot that `profiles` reads."""

    def get_visible_column(name: str) -> pa.Array:
        """Return a column without the values of users whose erasure is pending, which a hint could otherwise quote."""
        column = profiles.get_column(name)
        if not profiles.erased_mask.true_count:
            return column
        visible_indices = pa.array(np.arange(len(profiles.user_table)), mask=~profiles.visible_mask)
        return dictionary_encode_column(column.take(visible_indices))

    return ExpressionContext(
        user_count=len(profiles.user_table),
        canonical_names=profiles.column_names_by_alias,
        get_column=get_visible_column,
        get_entry=profiles.label_entries.get,
        saved_audiences=profiles.directory.config.audiences,
        get_timelines=lambda: profiles.timelines,
        get_items=lambda: profiles.get_table(SnapshotTable.ITEMS),
        as_of=profiles.as_of,
        roles=profiles.manifest.roles,
        actions=profiles.manifest.actions,
        topic_renames=profiles.directory.config.topics,
        has_pending_erasure=bool(profiles.erased_mask.true_count),
        matcher_cache=_matcher_caches.setdefault(profiles, {}),
    )


def _resolve_listed_users(profiles: ProfileReader, among: Iterable[object]) -> pa.Array:
    """Return the canonical user id of each distinct id in `among`, or null for an id that matches no user."""
    column_names = list_column_names(among)
    if len(column_names) > 1:
        from limner.io.reader import read_user_ids  # Only a table needs the import code.

        table: Any = among
        among = table["user"] if "user" in column_names else read_user_ids(table)
    normalized_ids = pa.array(normalize_ids(among), pa.string())
    user_ids = profiles.resolve_user_ids(normalized_ids.drop_null().unique())
    if user_ids.null_count:
        logger.warning(
            Message(
                "No user was found for {unmatched_count:,} of the {id_count:,} ids.",
                unmatched_count=user_ids.null_count,
                id_count=len(user_ids),
            )
        )
    return user_ids


def _is_known_term(term: str, feedback_counts: Mapping[str, UserTermMatrix]) -> bool:
    return any(match_terms(counts.terms, [term]).true_count for counts in feedback_counts.values())
