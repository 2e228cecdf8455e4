"""Labels for the categories, tags, brands, topics, keywords and campaigns that a user is interested in."""

from functools import partial, reduce
from operator import add
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import dok_array

from limner.common.i18n import ContextMessage, Message
from limner.data.events.record import SUBJECT_ROLES, select_subject_roles
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, ALL_EVENTS, GroupedAggregate
from limner.data.timelines.columns import HALF_LIFE_DAYS
from limner.data.timelines.term_matrix import UserTermMatrix, to_list_array
from limner.labels.base import Float64Array, LabelGroup, LabelResult, Requirement
from limner.labels.evaluator import EvaluatorInput, LabelEvaluator
from limner.labels.requirements import ANY_TOPIC, TOPIC_REQUIREMENTS
from limner.storage.snapshot_files import UNIVERSAL_SHARE

content_labels = LabelGroup("fact", "content")

INTEREST_WEIGHTS = {role: GroupedAggregate(role, ALL_EVENTS, "interest") for role in SUBJECT_ROLES}
"""For each topic role, the time-decayed weight of each user's positive events per term."""

_POSITIVE_COUNTS = {role: GroupedAggregate(role, ALL_EVENTS, "positive_indicator") for role in SUBJECT_ROLES}

_MAX_TOP_TERMS = 5
_MAX_KEYWORD_INTERESTS = 3
_MIN_KEYWORD_EVENTS = 3
_MAX_INTERESTS = 10
_SHARE_SMOOTHING = 0.01
_MIN_LOG_RATIO = 1e-9  # A share that exceeds the mean only by rounding error is not an interest.
_UNIVERSAL_USER_FRACTION = 0.9
_MIN_RELATIVE_SHARE = 0.25  # Relative to the mean share. A stray event does not make a term one that the user has.
_MIN_USERS_FOR_UNIVERSAL_TERMS = 20
_FREQUENCY_EVIDENCE = Message("{uses:,.0f} times")
_DERIVED_TERM_DESCRIPTIONS = {
    "topic": ContextMessage("requirement", "topics"),
    "keyword": ContextMessage("requirement", "keywords"),
}


def compute_mean_shares(weights: UserTermMatrix) -> Float64Array:
    """Return each term's mean share of a user's weight, among the users who have any weight.

    A term that nearly every user has, such as the brand "National", gets `UNIVERSAL_SHARE`. No share exceeds that,
    so the term is nobody's interest.
    """
    user_count = int(np.count_nonzero(np.diff(weights.matrix.indptr)))
    shares = weights.normalize_rows()
    mean_shares = shares.sum_by_term() / max(user_count, 1)
    if user_count < _MIN_USERS_FOR_UNIVERSAL_TERMS:
        return mean_shares
    term_indices = shares.matrix.indices
    has_term = shares.values >= _MIN_RELATIVE_SHARE * mean_shares[term_indices]
    user_counts = np.bincount(term_indices[has_term], minlength=len(mean_shares))
    return np.where(user_counts >= _UNIVERSAL_USER_FRACTION * user_count, UNIVERSAL_SHARE, mean_shares)


def build_mean_share_table(evaluator: LabelEvaluator) -> pa.Table:
    """Return the mean share of every term, which lets the service compute the interests of a single user."""
    tables = []
    for role, aggregate in INTEREST_WEIGHTS.items():
        weights = evaluator[aggregate]
        roles = pa.repeat(role, len(weights.terms))
        tables.append(pa.table({"topic": roles, "word": weights.terms, "share": compute_mean_shares(weights)}))
    return pa.concat_tables(tables)


def _get_mean_shares(role: str, weights: UserTermMatrix, stored_shares: pa.Table | None) -> Float64Array:
    if stored_shares is None:
        return compute_mean_shares(weights)
    role_shares = stored_shares.filter(pc.field("topic") == role)
    row_indices = pc.index_in(weights.terms, role_shares["word"])
    return np.asarray(role_shares["share"].take(row_indices).fill_null(0))


def compute_distinctive_terms(role: str, weights: UserTermMatrix, evaluator: EvaluatorInput) -> LabelResult:
    """Return each user's top terms by s * ln(s / m), where s is the user's share and m the mean share, both smoothed.

    The result's evidence also has `scores`, the user's best scores, which the label `interests` combines.
    """
    shares = weights.normalize_rows()
    mean_shares = _get_mean_shares(role, weights, evaluator.mean_topic_shares)
    log_ratios = np.log((shares.values + _SHARE_SMOOTHING) / (mean_shares + _SHARE_SMOOTHING)[shares.matrix.indices])
    scores = shares.with_values(np.where(log_ratios > _MIN_LOG_RATIO, shares.values * log_ratios, 0))
    best_scores = scores.select_top_terms(_MAX_INTERESTS)
    top_terms = best_scores.filter_entries(best_scores.get_positions_in_row() < _MAX_TOP_TERMS)
    evidence = {
        "shares": to_list_array(top_terms, shares.get_values_at(top_terms).astype(np.float32)),
        "usual": to_list_array(top_terms, mean_shares[top_terms.column_indices].astype(np.float32)),
        "scores": UserTermMatrix.from_csr(shares.terms, best_scores),
    }
    return LabelResult(shares.decode_terms(top_terms), evidence=evidence)


def compute_frequent_terms(event_counts: UserTermMatrix) -> LabelResult:
    """Return each user's most frequent terms."""
    top_terms = event_counts.select_top_terms(_MAX_TOP_TERMS)
    evidence = {"uses": to_list_array(top_terms, top_terms.values)}
    return LabelResult(event_counts.decode_terms(top_terms), evidence=evidence)


def _select_keywords(
    scores: UserTermMatrix, topic_scores: UserTermMatrix, event_counts: UserTermMatrix
) -> UserTermMatrix:
    """Return the scores of each user's best recurring keywords, except colors and the words of scored topics' names."""
    # Deferred, because a log with categories needs no text processing.
    from limner.models.text.stop_words import MODIFIER_WORDS
    from limner.models.text.words import split_words, stem_word

    keyword_indices = {stem_word(keyword): index for index, keyword in enumerate(scores.terms.to_pylist())}
    name_matrix = dok_array((len(topic_scores.terms), len(scores.terms)))
    for topic_index, name in enumerate(topic_scores.terms.to_pylist()):
        for stem in keyword_indices.keys() & set(map(stem_word, split_words(name))):
            name_matrix[topic_index, keyword_indices[stem]] = 1
    named_keywords = UserTermMatrix(scores.terms, topic_scores.matrix @ name_matrix.tocsr())

    entries = scores.to_csr()
    is_recurring = event_counts.get_values_at(entries) >= _MIN_KEYWORD_EVENTS
    is_modifier = np.asarray(pc.is_in(scores.terms, pa.array(MODIFIER_WORDS)))[scores.matrix.indices]
    is_selected = is_recurring & ~is_modifier & (named_keywords.get_values_at(entries) == 0)
    best_scores = scores.with_values(scores.values * is_selected).select_top_terms(_MAX_KEYWORD_INTERESTS)
    return UserTermMatrix.from_csr(scores.terms, best_scores)


@content_labels(
    "Interests",
    "兴趣",
    "list",
    ANY_TOPIC,
    definition=Message(
        "The user's 10 most distinctive categories, tags and brands, ranked by the scores of the category, tag and "
        "brand interests. The scores of a term that occurs in several of them are summed. If the log has no "
        "categories or tags, topics stand in, with up to 3 recurring keywords that are not in those topics' names."
    ),
    evidence=Message("scores of {scores:.2f}"),
)
def interests(evaluator: EvaluatorInput) -> LabelResult:
    roles = select_subject_roles(evaluator.metadata.roles)
    scores_by_role = {role: evaluator.get_result(f"{role}_interests").evidence["scores"] for role in roles}
    if "keyword" in roles:
        event_counts = evaluator[_POSITIVE_COUNTS["keyword"]]
        scores_by_role["keyword"] = _select_keywords(scores_by_role["keyword"], scores_by_role["topic"], event_counts)
    role_scores: list[UserTermMatrix] = list(scores_by_role.values())
    terms = pa.concat_arrays([scores.terms for scores in role_scores]).unique().sort()
    aligned_matrices = [scores.align_terms(terms).matrix for scores in role_scores]
    total_scores = UserTermMatrix(terms, reduce(add, aligned_matrices))
    top_terms = total_scores.select_top_terms(_MAX_INTERESTS)
    evidence = {"scores": to_list_array(top_terms, top_terms.values)}
    return LabelResult(total_scores.decode_terms(top_terms), evidence=evidence)


def _declare_topic_labels(role: str, plural: str, interest_title_zh: str, frequency_title_zh: str) -> None:
    """Declare the labels `ROLE_interests` and `top_PLURAL`."""
    requirement = TOPIC_REQUIREMENTS[role]
    term_description = _DERIVED_TERM_DESCRIPTIONS.get(role, requirement.description)
    content_labels(
        f"{role.title()} interests",
        interest_title_zh,
        "list",
        requirement,
        name=f"{role}_interests",
        definition=Message(
            "The user's {count} most distinctive {topics}, ranked by s × ln((s + {smoothing}) / (m + {smoothing})) "
            "where s > m. s is the term's share of the user's positive events, weighted by event weight with a "
            "half-life of {days} days; undated events count as very old. m is the mean of s among users with any "
            "positive event. A term for which 90% of them have s ≥ m / 4 is nobody's interest.",
            count=_MAX_TOP_TERMS,
            topics=term_description,
            smoothing=_SHARE_SMOOTHING,
            days=HALF_LIFE_DAYS,
        ),
        evidence=Message("shares of {shares:.0%}, against an average of {usual:.1%}"),
        weights=INTEREST_WEIGHTS[role],
    )(partial(compute_distinctive_terms, role))
    content_labels(
        f"Top {plural}",
        frequency_title_zh,
        "list",
        requirement,
        name=f"top_{plural}",
        definition=Message(
            "The {count} most frequent {topics} in the user's positive events.",
            count=_MAX_TOP_TERMS,
            topics=term_description,
        ),
        evidence=_FREQUENCY_EVIDENCE,
        event_counts=_POSITIVE_COUNTS[role],
    )(compute_frequent_terms)


_declare_topic_labels("category", "categories", interest_title_zh="品类兴趣", frequency_title_zh="偏好品类")
_declare_topic_labels("tag", "tags", interest_title_zh="标签兴趣", frequency_title_zh="常用标签")
_declare_topic_labels("brand", "brands", interest_title_zh="品牌兴趣", frequency_title_zh="常用品牌")
_declare_topic_labels("topic", "topics", interest_title_zh="主题兴趣", frequency_title_zh="偏好主题")
_declare_topic_labels("keyword", "keywords", interest_title_zh="关键词兴趣", frequency_title_zh="常见关键词")


@content_labels(
    "Campaigns",
    "响应的活动",
    "list",
    Requirement(ContextMessage("requirement", "campaigns"), roles=("campaign",)),
    definition=Message("The 5 ads or campaigns that led to the most activity of the user."),
    evidence=_FREQUENCY_EVIDENCE,
)
def campaigns(event_counts: Annotated[UserTermMatrix, GroupedAggregate("campaign", ACTIVITY_EVENTS)]) -> LabelResult:
    return compute_frequent_terms(event_counts)
