"""Clusters of similar users, from k-means on their fact labels and interests."""

from collections import Counter
from datetime import datetime
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from limner.common.i18n import ContextMessage, Message, Text
from limner.common.i18n.messages import JoinedText
from limner.data.events.record import select_subject_roles
from limner.labels.base import Float64Array, LabelGroup, LabelResult, LabelUnavailableError
from limner.labels.binning import MID_RANK, compute_percentile_ranks, to_categorical
from limner.labels.evaluator import EvaluatorInput, LabelEvaluator
from limner.labels.facts.content import INTEREST_WEIGHTS, compute_mean_shares
from limner.labels.requirements import BROWSING
from limner.storage.label_entries import GeneratedValues
from limner.storage.snapshot_files import UNIVERSAL_SHARE

cluster_labels = LabelGroup("mined", "behaviour", depends_on_population=True)

MIN_ACTIVE_USERS = 50
CLUSTER_COUNTS = range(3, 9)

_MAX_TRAINING_USERS = 10_000
_MAX_SILHOUETTE_USERS = 2000
_RANDOM_RESTARTS = 3
_MIN_CLUSTER_FRACTION = 0.02
_WARM_START_SILHOUETTE_BONUS = 0.03
_MIN_JACCARD_TO_KEEP_NUMBER = 0.5  # Above one half, a cluster can match at most one previous cluster.

_MAX_TOPIC_FEATURES = 20
_TOPIC_TO_FACT_VARIANCE_RATIO = 2  # Interests vary in more dimensions than facts.
_MIN_FACT_VARIANCE = 3
_MIN_TOPIC_VARIANCE = 1e-2
_MEAN_RANK = 0.5
_RANK_TO_UNIT_VARIANCE = 12**0.5  # A uniform distribution on [0, 1] has variance 1/12.
_FEATURE_DECIMALS = 6

_MIN_STANDARD_DEVIATION = 0.25
_MIN_Z_SCORE_IN_NAME = 0.4
_MAX_TRAITS_PER_NAME = 3


class _TraitTitles(NamedTuple):
    low: Text
    high: Text


# The fact labels that are clustering features.
_FACT_TRAITS = {
    "orders": _TraitTitles(ContextMessage("cluster", "few orders"), ContextMessage("cluster", "many orders")),
    "events": _TraitTitles(ContextMessage("cluster", "low activity"), ContextMessage("cluster", "high activity")),
    "days_since_active": _TraitTitles(
        ContextMessage("cluster", "recently active"), ContextMessage("cluster", "long inactive")
    ),
    "order_value": _TraitTitles(ContextMessage("cluster", "small orders"), ContextMessage("cluster", "large orders")),
    "price_level": _TraitTitles(
        ContextMessage("cluster", "budget prices"), ContextMessage("cluster", "premium prices")
    ),
    "discount_depth": _TraitTitles(
        ContextMessage("cluster", "full price"), ContextMessage("cluster", "discount seekers")
    ),
    "return_rate": _TraitTitles(ContextMessage("cluster", "few returns"), ContextMessage("cluster", "many returns")),
    "mean_rating": _TraitTitles(ContextMessage("cluster", "low ratings"), ContextMessage("cluster", "high ratings")),
}


class StoredCluster(msgspec.Struct, frozen=True):
    """A cluster's number, and its centroid by feature name."""

    number: int = msgspec.field(name="number")
    centroid: dict[str, float] = msgspec.field(name="centre")


class ClusterState(msgspec.Struct, frozen=True):
    """What a later build needs to keep the cluster numbers stable. It holds no data of individual users.

    Attributes:
        last_number: The highest number ever assigned. Numbers are never reused.
    """

    as_of: datetime | None
    clusters: list[StoredCluster]
    last_number: int = msgspec.field(name="last_number")

    def is_newer_than(self, as_of: datetime | None) -> bool:
        """Return whether this state was fitted as of a later time than `as_of`."""
        return bool(as_of and self.as_of and as_of < self.as_of)


class Clustering(NamedTuple):
    """The fitted clusters.

    Attributes:
        cluster_indices: For each user, an index into `state.clusters`, or NaN for an inactive user.
        names: The name of each cluster.
    """

    cluster_indices: Float64Array
    names: list[Text]
    state: ClusterState

    @property
    def generated_names(self) -> tuple[GeneratedValues, ...]:
        """The names in the form that keeps them translatable in a snapshot."""
        return tuple(GeneratedValues(name, [str(name)]) for name in self.names)


class _FeatureMatrix(NamedTuple):
    """Centered features, with one row of `points` per active user. `universal_names` describe no cluster."""

    names: list[str]
    points: Float64Array
    standard_deviations: Float64Array
    universal_names: set[str]


def fit_clusters(evaluator: EvaluatorInput, events: Float64Array) -> Clustering:
    """Cluster the active users, starting from the clusters of the previous build where possible.

    Raises:
        LabelUnavailableError: If there are too few active users, or they are too similar.
    """
    from sklearn.metrics import pairwise_distances_argmin  # scikit-learn is slow to import.
    from threadpoolctl import threadpool_limits

    active_indices = np.flatnonzero(events > 0)
    if len(active_indices) < MIN_ACTIVE_USERS:
        raise LabelUnavailableError(Message("{count} active users", count=MIN_ACTIVE_USERS))
    features = _build_feature_matrix(evaluator, active_indices)
    sample_indices = np.random.default_rng(0).permutation(len(active_indices))[:_MAX_TRAINING_USERS]
    sample = features.points[sample_indices]

    as_of = evaluator.metadata.as_of
    previous_state: ClusterState | None = evaluator.previous_clusters
    if previous_state is None or previous_state.is_newer_than(as_of):
        previous_state = ClusterState(as_of=None, clusters=[], last_number=0)
    previous_centroids = np.array([_align_centroid(stored, features.names) for stored in previous_state.clusters])

    with threadpool_limits(1):  # Sums must not depend on the number of threads.
        centroids = _fit_centroids(sample, previous_centroids)
        numbers = _assign_numbers(sample, centroids, previous_centroids, previous_state)
        centroids = centroids[np.argsort(numbers)]
        cluster_indices = np.full(len(events), np.nan)
        cluster_indices[active_indices] = pairwise_distances_argmin(features.points, centroids)

    clusters = [
        StoredCluster(number, dict(zip(features.names, centroid.tolist(), strict=True)))
        for number, centroid in zip(sorted(numbers), centroids, strict=True)
    ]
    state = ClusterState(as_of, clusters, max(previous_state.last_number, *numbers))
    return Clustering(cluster_indices, _name_clusters(features, centroids), state)


_ClusteringInput = Annotated[Clustering, fit_clusters]


@cluster_labels(
    "Cluster",
    "聚类编号",
    "count",
    definition=Message(
        "The user's k-means cluster, based on fact labels and interests. The number of clusters, from 3 to 8, "
        "maximizes the silhouette score. A cluster keeps its number across builds."
    ),
    evidence=Message("{cluster_name}"),
)
def cluster(clustering: _ClusteringInput) -> LabelResult:
    numbers = np.array([*(stored.number for stored in clustering.state.clusters), np.nan])
    indices = np.nan_to_num(clustering.cluster_indices, nan=-1).astype(int)  # Inactive users get the appended NaN.
    return LabelResult(numbers[indices], generated_values=clustering.generated_names)


@cluster_labels(
    "Cluster name",
    "聚类名称",
    "text",
    definition=Message(
        "The most distinctive traits of the user's cluster. Names change with the data, so use the cluster number in "
        "saved rules."
    ),
    evidence=Message("one of {people:# user}"),
)
def cluster_name(clustering: _ClusteringInput) -> LabelResult:
    # Inactive users are counted in an extra bin.
    indices = np.nan_to_num(clustering.cluster_indices, nan=len(clustering.names)).astype(int)
    cluster_sizes = np.bincount(indices)[indices].astype(float)
    return LabelResult(
        to_categorical(clustering.cluster_indices, clustering.names),
        evidence={"people": cluster_sizes},
        generated_values=clustering.generated_names,
    )


def _align_centroid(stored_cluster: StoredCluster, feature_names: list[str]) -> list[float]:
    return [stored_cluster.centroid.get(name, 0) for name in feature_names]


def _build_feature_matrix(evaluator: LabelEvaluator, active_indices: NDArray[np.intp]) -> _FeatureMatrix:
    """Encode facts by rank, so that outliers cannot move a centroid, and interests by the square root of the share."""
    fact_names = [name for name in _FACT_TRAITS if name not in evaluator.missing_inputs]
    if "orders" in fact_names and not BROWSING.is_met(evaluator.metadata):
        fact_names.remove("events")  # In a log of purchases only, it would duplicate `orders`.
    topic_shares, universal_names = _collect_topic_shares(evaluator)

    def compute_topic_feature(name: str) -> Float64Array:
        roots = np.sqrt(topic_shares[name].toarray()[active_indices, 0])
        return np.asarray(roots - roots.mean())

    def compute_fact_feature(name: str) -> Float64Array:
        ranks = compute_percentile_ranks(evaluator[name][active_indices], tie_weight=MID_RANK)
        return np.asarray(np.nan_to_num(ranks - _MEAN_RANK) * _RANK_TO_UNIT_VARIANCE)

    variances = {name: compute_topic_feature(name).var() for name in topic_shares}
    topic_names = sorted(topic_shares, key=lambda name: (-variances[name], name))[:_MAX_TOPIC_FEATURES]
    target_variance = _TOPIC_TO_FACT_VARIANCE_RATIO * max(len(fact_names), _MIN_FACT_VARIANCE)
    topic_variance = max(sum(variances[name] for name in topic_names), _MIN_TOPIC_VARIANCE)
    topic_scale = (target_variance / topic_variance) ** 0.5

    names = [*fact_names, *topic_names]
    points = np.empty((len(active_indices), len(names)))  # Filled column by column, to avoid a second copy.
    for column_index, name in enumerate(names):
        values = compute_fact_feature(name) if name in _FACT_TRAITS else topic_scale * compute_topic_feature(name)
        points[:, column_index] = values.round(_FEATURE_DECIMALS)
    standard_deviations = np.maximum([values.std() for values in points.T], _MIN_STANDARD_DEVIATION)
    return _FeatureMatrix(names, points, standard_deviations, universal_names)


def _collect_topic_shares(evaluator: LabelEvaluator) -> tuple[dict[str, csc_array], set[str]]:
    """Return a one-column matrix of interest shares for the most common terms of each role, keyed by ROLE:TERM.

    The second result has the keys of the terms that nearly every user has.
    """
    topic_shares = {}
    universal_names: set[str] = set()
    for role in select_subject_roles(evaluator.metadata.roles):
        if role == "keyword":  # The most common keywords repeat the names of topics.
            continue
        weights = evaluator[INTEREST_WEIGHTS[role]]
        universal_terms = weights.terms.filter(compute_mean_shares(weights) == UNIVERSAL_SHARE)
        universal_names.update(f"{role}:{term}" for term in universal_terms.to_pylist())
        shares = weights.normalize_rows()
        term_indices = np.argsort(-shares.sum_by_term(), kind="stable")[:_MAX_TOPIC_FEATURES]
        common_shares = shares.matrix[:, term_indices].tocsc()
        for column_index, term_index in enumerate(term_indices):
            topic_shares[f"{role}:{shares.terms[term_index]}"] = common_shares[:, [column_index]]
        del shares, common_shares  # Free them before the next role is loaded.
    return topic_shares, universal_names


def _fit_centroids(sample: Float64Array, previous_centroids: Float64Array) -> Float64Array:
    """Return the centroids with the best silhouette score. A warm start wins unless another fit is clearly better."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import pairwise_distances, silhouette_score

    distinct_count = len(np.unique(sample, axis=0))
    distances = pairwise_distances(sample[:_MAX_SILHOUETTE_USERS])
    candidates = [
        (KMeans(cluster_count, n_init=_RANDOM_RESTARTS, random_state=0), 0.0)
        for cluster_count in CLUSTER_COUNTS
        if cluster_count <= distinct_count
    ]
    if 1 < len(previous_centroids) <= distinct_count:
        warm_start = KMeans(len(previous_centroids), init=previous_centroids, n_init=1, tol=0)
        candidates.append((warm_start, _WARM_START_SILHOUETTE_BONUS))

    best_score = -np.inf
    best_model = None
    for model, bonus in candidates:
        assignments = model.fit_predict(sample)
        if np.bincount(assignments, minlength=model.n_clusters).min() < _MIN_CLUSTER_FRACTION * len(sample):
            continue
        score = silhouette_score(distances, assignments[:_MAX_SILHOUETTE_USERS], metric="precomputed") + bonus
        if score > best_score:
            best_score = score
            best_model = model
    if best_model is None:
        raise LabelUnavailableError(
            Message("users who differ enough to form {count} clusters", count=CLUSTER_COUNTS[0])
        )
    converged_model = KMeans(best_model.n_clusters, init=best_model.cluster_centers_, n_init=1, tol=0).fit(sample)
    return np.asarray(converged_model.cluster_centers_)


def _assign_numbers(
    sample: Float64Array, centroids: Float64Array, previous_centroids: Float64Array, previous_state: ClusterState
) -> list[int]:
    """Give each cluster the number of the previous one with mostly the same users, or a new number, largest first."""
    from sklearn.metrics import pairwise_distances_argmin

    assignments = pairwise_distances_argmin(sample, centroids)
    numbers: dict[int, int] = {}
    if len(previous_centroids):
        intersections = np.zeros((len(centroids), len(previous_centroids)))
        np.add.at(intersections, (assignments, pairwise_distances_argmin(sample, previous_centroids)), 1)
        unions = intersections.sum(axis=0) + intersections.sum(axis=1, keepdims=True) - intersections
        jaccard = intersections / unions
        # Only the centroid nearest to a previous one can inherit its number, so a cluster of new users cannot.
        for previous_index, index in enumerate(pairwise_distances_argmin(previous_centroids, centroids)):
            if jaccard[index, previous_index] > _MIN_JACCARD_TO_KEEP_NUMBER:
                numbers[index] = previous_state.clusters[previous_index].number
    indices_by_size = np.argsort(-np.bincount(assignments), kind="stable")
    new_indices = [index for index in indices_by_size if index not in numbers]
    numbers |= {index: number for number, index in enumerate(new_indices, previous_state.last_number + 1)}
    return [numbers.get(index, 0) for index in range(len(centroids))]


def _name_clusters(features: _FeatureMatrix, centroids: Float64Array) -> list[Text]:
    """Return a distinct name for each cluster. A repeated name gets a counter."""
    names: list[Text] = []
    occurrences: Counter[str] = Counter()
    for centroid in centroids:
        name = _describe_centroid(features, centroid)
        occurrences[name] += 1
        is_repeated = occurrences[name] > 1
        names.append(Message("{name} ({number})", name=name, number=occurrences[name]) if is_repeated else name)
    return names


def _describe_centroid(features: _FeatureMatrix, centroid: Float64Array) -> Text:
    """List the traits furthest from the mean. A fact counts in both directions, a topic only if above the mean."""
    z_scores = dict(zip(features.names, centroid / features.standard_deviations, strict=True))
    strengths = {name: abs(z_score) if name in _FACT_TRAITS else z_score for name, z_score in z_scores.items()}
    notable_names = [name for name, strength in strengths.items() if strength >= _MIN_Z_SCORE_IN_NAME]
    notable_names = [name for name in notable_names if name not in features.universal_names]
    notable_names.sort(key=lambda name: -strengths[name])
    titles = [_get_trait_title(name, z_scores[name]) for name in notable_names[:_MAX_TRAITS_PER_NAME]]
    if not titles:
        return ContextMessage("cluster", "typical")
    return JoinedText(dict.fromkeys(titles), ContextMessage("cluster trait separator", ", "))


def _get_trait_title(feature_name: str, z_score: float) -> Text:
    if feature_name in _FACT_TRAITS:
        titles = _FACT_TRAITS[feature_name]
        return titles.high if z_score > 0 else titles.low
    _, _, term = feature_name.partition(":")
    return ContextMessage("cluster", "likes {topic}", topic=term)
