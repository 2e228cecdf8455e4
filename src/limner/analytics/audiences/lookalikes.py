"""Scores users by their similarity to a seed audience, or by their affinity for a set of topics."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from limner.analytics.audiences.portrait import select_default_portrait_columns
from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.user_groups import UserMask
from limner.common.i18n import Message
from limner.data.events.record import select_subject_roles
from limner.data.events.spelling import match_terms
from limner.data.timelines.aggregates import ALL_EVENTS, GroupedAggregate
from limner.data.timelines.term_matrix import UserTermMatrix
from limner.errors import InsufficientDataError
from limner.labels.binning import compute_percentile_ranks
from limner.storage.column_encoding import dictionary_encode_column

MIN_SEED_USERS = 5

_MAX_TRAINING_SEED_USERS = 10_000
_MAX_TRAINING_OTHER_USERS = 40_000
_FEATURE_LABEL_KINDS = ("count", "number", "share", "text")
_ONE_HOT_WEIGHT = 0.2
_MEDIAN_RANK = 0.5
_INVERSE_REGULARIZATION = 1.0
_MAX_SOLVER_ITERATIONS = 300
_AFFINITY_SMOOTHING_EVENTS = 5


def count_positive_feedback(profiles: ProfileReader, extra_roles: Collection[str] = ()) -> dict[str, UserTermMatrix]:
    """Count each user's positive events per term of the item, of the log's subject roles and of `extra_roles`."""
    roles = ("item", *select_subject_roles(profiles.manifest.roles), *extra_roles)
    aggregates = {role: GroupedAggregate(role, ALL_EVENTS, "positive_indicator") for role in roles}
    results = profiles.timelines.compute_aggregates(aggregates.values(), profiles.as_of)
    return {role: results[aggregate] for role, aggregate in aggregates.items()}


def compute_lookalike_scores(
    profiles: ProfileReader,
    feedback_counts: Mapping[str, UserTermMatrix],
    seed_mask: UserMask,
    excluded_features: Collection[str],
    unknown_mask: UserMask | None = None,
) -> NDArray[np.float64]:
    """Score every user with a logistic regression that separates the seed users from the others.

    The features are the TF-IDF of the items and topics of each user's positive events, and their fact labels.

    Args:
        profiles: The snapshot.
        feedback_counts: The result of `count_positive_feedback`.
        seed_mask: Whether each row of the snapshot is a seed user.
        excluded_features: The labels, items and topics that the model must not use.
        unknown_mask: The users who may or may not be like the seed users. They are scored, but not trained on, unless
            fewer than `MIN_SEED_USERS` other users are known, as with an attribute that only members have.

    Returns:
        One score from 0 to 1 per row. Above 0.5, a user is more similar to the seed users than to the others.

    Raises:
        InsufficientDataError: If there are too few seed users, no other users, or no features.
    """
    # Topic affinity shares this module and does not need scikit-learn, which is slow to import.
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    other_mask = profiles.visible_mask & ~seed_mask
    if unknown_mask is not None and np.count_nonzero(other_mask & ~unknown_mask) >= MIN_SEED_USERS:
        other_mask &= ~unknown_mask
    training_indices = _sample_training_users(seed_mask, other_mask)
    fact_labels = profiles.user_table.select(_select_feature_labels(profiles, excluded_features))
    feature_blocks = [_compute_tf_idf(counts, excluded_features) for counts in feedback_counts.values()]
    feature_blocks += [_encode_label(column) for column in fact_labels.columns]
    features = sparse.hstack(feature_blocks, format="csr")
    if not features.nnz:
        raise InsufficientDataError(
            Message("Lookalikes cannot be found: nothing is known about these users apart from the excluded features.")
        )
    model = LogisticRegression(C=_INVERSE_REGULARIZATION, class_weight="balanced", max_iter=_MAX_SOLVER_ITERATIONS)
    with threadpool_limits(limits=1):
        model.fit(features[training_indices], seed_mask[training_indices])
    return np.asarray(model.predict_proba(features)[:, 1])


def refers_to_user_traits(profiles: ProfileReader, column_names: Collection[str]) -> bool:
    """Return whether any column is an attribute or a demographic label, which behavior does not change."""
    entries = profiles.label_entries
    return any(name not in entries or entries[name].dimension == "who" for name in column_names)


def compute_topic_affinity(
    feedback_counts: Mapping[str, UserTermMatrix], topics: Mapping[str, list[str]]
) -> NDArray[np.float64]:
    """Score every user, from 0 to 1, by their affinity for an item that has `topics`.

    A user's affinity for one topic is `positive events of the topic / (positive events of its role + k)`, where k is
    `_AFFINITY_SMOOTHING_EVENTS` and keeps a single event from giving a high score. The score is the mean over the
    topics, weighted by inverse document frequency.

    Args:
        feedback_counts: The result of `count_positive_feedback`.
        topics: The item's terms, keyed by role.
    """
    user_count = feedback_counts["item"].matrix.shape[0]
    weighted_sum = np.zeros(user_count)
    total_weight = 0.0
    for role, terms in topics.items():
        counts = feedback_counts[role]
        inverse_frequencies = np.log1p(user_count / np.maximum(_count_users_per_term(counts), 1))
        term_weights = np.asarray(match_terms(counts.terms, terms)) * inverse_frequencies
        smoothed_totals = counts.sum_by_user() + _AFFINITY_SMOOTHING_EVENTS
        weighted_sum = weighted_sum + counts.matrix @ term_weights / smoothed_totals
        total_weight += term_weights.sum()
    return weighted_sum / (total_weight or 1)


def _sample_training_users(seed_mask: UserMask, other_mask: UserMask) -> NDArray[np.intp]:
    """Return the ascending row indices of a reproducible sample of seed users and other users."""
    generator = np.random.default_rng(0)
    seed_indices = generator.permutation(np.flatnonzero(seed_mask))
    other_indices = generator.permutation(np.flatnonzero(other_mask))
    if len(seed_indices) < MIN_SEED_USERS or len(other_indices) == 0:
        raise InsufficientDataError(
            Message(
                "Lookalikes need a seed audience of at least {minimum} users, but not all users. "
                "This audience has {user_count:,}.",
                minimum=MIN_SEED_USERS,
                user_count=len(seed_indices),
            )
        )
    return np.sort(np.append(seed_indices[:_MAX_TRAINING_SEED_USERS], other_indices[:_MAX_TRAINING_OTHER_USERS]))


def _select_feature_labels(profiles: ProfileReader, excluded_features: Collection[str]) -> list[str]:
    entries = profiles.label_entries
    return [
        name
        for name in select_default_portrait_columns(list(entries.values()), list(entries))
        if entries[name].tier == "fact" and entries[name].kind in _FEATURE_LABEL_KINDS and name not in excluded_features
    ]


def _count_users_per_term(counts: UserTermMatrix) -> NDArray[np.intp]:
    return np.bincount(counts.matrix.indices, minlength=len(counts.terms))


def _compute_tf_idf(counts: UserTermMatrix, excluded_terms: Collection[str]) -> sparse.csr_array:
    """Return TF-IDF rows of unit length, without `excluded_terms` and the terms that only one user has."""
    user_counts = _count_users_per_term(counts)
    is_excluded = np.asarray(match_terms(counts.terms, list(excluded_terms)))
    term_indices = np.flatnonzero((user_counts > 1) & ~is_excluded)
    matrix = counts.matrix[:, term_indices]
    inverse_frequencies = np.log1p(matrix.shape[0] / user_counts[term_indices])
    matrix.data = np.log1p(matrix.data) * inverse_frequencies[matrix.indices]
    row_norms = np.sqrt(matrix.power(2).sum(axis=1))
    matrix.data /= np.repeat(row_norms, np.diff(matrix.indptr))
    return matrix


def _encode_label(column: pa.ChunkedArray) -> sparse.csr_array:
    """Encode a numeric label as its centered percentile rank, and a text label as one-hot columns. Unknown is 0."""
    values = dictionary_encode_column(column)
    if not pa.types.is_dictionary(values.type):
        ranks = compute_percentile_ranks(np.asarray(values.cast(pa.float64())), tie_weight=0.5)
        return sparse.csr_array(np.nan_to_num(ranks - _MEDIAN_RANK)[:, None])
    user_indices = np.flatnonzero(values.is_valid())
    value_codes = np.asarray(values.indices.drop_null())
    weights = np.full(len(user_indices), _ONE_HOT_WEIGHT)
    return sparse.csr_array((weights, (user_indices, value_codes)), shape=(len(values), len(values.dictionary)))
