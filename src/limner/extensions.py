"""The one import path for writing custom models and labels. Other modules of Limner may change without notice.

A model is a frozen dataclass that derives from `Model`, and implements `learn` and `score`. A label is a function that
is decorated with a `LabelGroup`. `docs/architecture.md` has an example of each.
"""

from limner.common.stored_names import StoredAs
from limner.data.interactions.dataset import Interactions, UserHistories
from limner.data.timelines.aggregates import (
    ACTIVITY_EVENTS,
    ALL_EVENTS,
    PURCHASE_EVENTS,
    RETURN_EVENTS,
    TRANSACTION_EVENTS,
    EventFilter,
    GroupedAggregate,
    ScalarAggregate,
)
from limner.data.timelines.term_matrix import UserTermMatrix
from limner.kernels.csr import CsrMatrix
from limner.labels.base import (
    Float64Array,
    LabelGroup,
    LabelResult,
    LabelUnavailableError,
    LogMetadata,
    MetadataInput,
    Requirement,
)
from limner.labels.binning import keep_where
from limner.labels.requirements import (
    ANY_TOPIC,
    BROWSING,
    DISCOUNTS,
    ITEMS,
    MONEY,
    ORDERS,
    PURCHASES,
    RATINGS,
    TIME_OF_DAY,
    TIMES,
)
from limner.models.base import DataRequirement, Model
from limner.models.query import ScoringQuery
from limner.models.ranker import sort_items_by_score
from limner.models.scores import DenseScores, ItemScores, SharedOrderScores, SparseProductScores

__all__ = [  # noqa: RUF022 - grouped by purpose
    # Models.
    "CsrMatrix",
    "DataRequirement",
    "DenseScores",
    "Interactions",
    "ItemScores",
    "Model",
    "ScoringQuery",
    "SharedOrderScores",
    "SparseProductScores",
    "StoredAs",
    "UserHistories",
    "sort_items_by_score",
    # Labels.
    "Float64Array",
    "LabelGroup",
    "LabelResult",
    "LabelUnavailableError",
    "keep_where",
    # The inputs of a label.
    "ACTIVITY_EVENTS",
    "ALL_EVENTS",
    "PURCHASE_EVENTS",
    "RETURN_EVENTS",
    "TRANSACTION_EVENTS",
    "EventFilter",
    "GroupedAggregate",
    "LogMetadata",
    "MetadataInput",
    "ScalarAggregate",
    "UserTermMatrix",
    # What a label requires of the log.
    "ANY_TOPIC",
    "BROWSING",
    "DISCOUNTS",
    "ITEMS",
    "MONEY",
    "ORDERS",
    "PURCHASES",
    "RATINGS",
    "TIMES",
    "TIME_OF_DAY",
    "Requirement",
]
