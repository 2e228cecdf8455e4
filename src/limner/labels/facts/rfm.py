"""Recency, frequency and monetary value (RFM) scores among buyers, and the segments that they define."""

import numpy as np
import pyarrow as pa

from limner.common.i18n import Message
from limner.labels.base import Float64Array, LabelGroup, LabelResult
from limner.labels.binning import assign_bins, compute_percentile_ranks, describe_bin_ranges, keep_where, to_categorical
from limner.labels.facts.consumption import PurchaseLineCount
from limner.labels.requirements import MONEY, ORDERS, PURCHASES, TIMES

rfm_labels = LabelGroup("fact", "consumption", depends_on_population=True)

# The index of a segment has three bits: low recency (4), low frequency (2) and low monetary value (1).
_SEGMENTS = (
    "champion",
    "regular",
    "big spender",
    "occasional",
    "slipping champion",
    "slipping regular",
    "slipping big spender",
    "hibernating",
)
_QUINTILE_EDGES = (0.2, 0.4, 0.6, 0.8)
_MIN_RECENT_SCORE = 3
_MIN_HIGH_SCORE = 4


def _compute_quintile_scores(values: Float64Array, format_spec: str, lower_is_better: bool = False) -> LabelResult:
    ranks = compute_percentile_ranks(-values if lower_is_better else values)
    quintiles = assign_bins(ranks, _QUINTILE_EDGES)
    titles = [Message("score {score}", score=index + 1) for index in range(len(_QUINTILE_EDGES) + 1)]
    return LabelResult(quintiles + 1, describe_bin_ranges(values, quintiles, titles, format_spec))


@rfm_labels(
    "Recency score",
    "R值",
    "count",
    PURCHASES,
    TIMES,
    definition=Message("Recency quintile among buyers, from 1 (least recent purchase) to 5 (most recent)."),
    evidence=Message("{days_since_purchase:# day} since the last purchase"),
)
def recency_score(days_since_purchase: Float64Array) -> LabelResult:
    return _compute_quintile_scores(days_since_purchase, ",.0f", lower_is_better=True)


@rfm_labels(
    "Frequency score",
    "F值",
    "count",
    PURCHASES,
    ORDERS,
    definition=Message("Order count quintile among buyers, from 1 (fewest) to 5 (most)."),
    evidence=Message("{orders:# order}"),
)
def frequency_score(orders: Float64Array) -> LabelResult:
    return _compute_quintile_scores(keep_where(orders > 0, orders), ",.0f")


@rfm_labels(
    "Monetary score",
    "M值",
    "count",
    PURCHASES,
    MONEY,
    definition=Message("Spend quintile among buyers, from 1 (lowest) to 5 (highest)."),
    evidence=Message("spent {spend}"),
)
def monetary_score(spend: Float64Array, line_count: PurchaseLineCount) -> LabelResult:
    return _compute_quintile_scores(keep_where(line_count > 0, spend), ",.2f")


@rfm_labels(
    "RFM segment",
    "RFM分群",
    _SEGMENTS,
    PURCHASES,
    TIMES,
    MONEY,
    definition=Message(
        "Segment by the recency, frequency and monetary (RFM) scores. champion: F ≥ 4 and M ≥ 4; regular: only F ≥ 4; "
        "big spender: only M ≥ 4; occasional: neither. With R < 3, the first three become slipping, and occasional "
        "becomes hibernating."
    ),
    evidence=Message("R {recency_score}, F {frequency_score}, M {monetary_score}"),
)
def rfm_segment(recency_score: Float64Array, frequency_score: Float64Array, monetary_score: Float64Array) -> pa.Array:
    has_low_recency = recency_score < _MIN_RECENT_SCORE
    has_low_frequency = frequency_score < _MIN_HIGH_SCORE
    has_low_spend = monetary_score < _MIN_HIGH_SCORE
    segment_indices = 4 * has_low_recency + 2 * has_low_frequency + has_low_spend
    is_known = np.isfinite(recency_score + frequency_score + monetary_score)
    return to_categorical(keep_where(is_known, segment_indices.astype(float)), _SEGMENTS)
