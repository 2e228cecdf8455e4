"""The tables and documents of a snapshot that have fixed names.

Each value is the stem of a file name in workspace format 1. `Snapshot` locates the other files: the timeline
partitions, the model and the candidate indexes.
"""

from enum import StrEnum

UNIVERSAL_SHARE = 1.0
"""The share in `SnapshotTable.MEAN_TOPIC_SHARES` of a term that nearly every user has."""


class SnapshotTable(StrEnum):
    """An Arrow table of a snapshot. Every build writes all but `OPTIONAL_TABLES`. Per-user tables share a row order.

    Attributes:
        USERS: One row per user, sorted by id, with all labels and attributes.
        UNMASKED_USER_COLUMNS: One row per user, with the original values of only the columns that masking changed in
            `USERS`. It has no columns if nothing was masked.
        EVIDENCE: One row per user, with a column LABEL.FIELD for each evidence field that is not itself a label.
        BASELINE_LABELS: One row per user, with the label values of the previous build; `user` is null for a new user.
            It has no columns if there is no baseline, as in the first build and after an erasure.
        RELATIONS: One row per user, with their nearest neighbors and contacts.
        TIMELINE_ROWS: For each user, their row in the concatenated timeline partitions.
        MEAN_TOPIC_SHARES: One row per topic, with its mean share over all users, which live profiles compare with.
        IDS: Every identity key, with the user that it resolves to, if any. See `IdentityGraph.ids`.
        LINKS: The pairs of ids that occurred together, as row indices into `IDS`, including rejected links.
        ITEMS: One row per item of the log or the item files, sorted by id.
        TOPICS: One row per category, tag and brand, or per topic, keyword and brand.
        ASSOCIATION_RULES: The default association rules.
        ITEM_TERMS: One row per item, sorted by id, with its `topic` and `keywords`.
        TOPIC_HISTORY: The `TopicHistory.assignments` for the next build.
    """

    USERS = "people"
    UNMASKED_USER_COLUMNS = "private"
    EVIDENCE = "evidence"
    BASELINE_LABELS = "before"
    RELATIONS = "relations"
    TIMELINE_ROWS = "places"
    MEAN_TOPIC_SHARES = "usual"
    IDS = "ids"
    LINKS = "links"
    ITEMS = "items"
    TOPICS = "topics"
    ASSOCIATION_RULES = "rules"
    ITEM_TERMS = "item_terms"
    TOPIC_HISTORY = "topic_history"


OPTIONAL_TABLES = frozenset((SnapshotTable.ITEM_TERMS, SnapshotTable.TOPIC_HISTORY))
"""The tables that are absent if no item has text."""


class SnapshotDocument(StrEnum):
    """A JSON document of a snapshot.

    Attributes:
        MANIFEST: The `Manifest`.
        LABEL_ENTRIES: One `LabelEntry` per label.
        BACKTEST_REPORTS: One `BacktestReport` per predicted label that was backtested.
        INFERENCE_REPORTS: One `InferenceReport` per inferred attribute. It is absent if there are none.
        CLUSTER_STATE: The `ClusterState` for the next build. It is absent if no build has clustered the users.
        TOPIC_STATE: The `TopicState` for the next build. It is absent if no item has text.
        MODEL_SELECTION: The `ModelSelection` for the next build. It is absent unless the `auto` model was fitted.
        EXCLUDED_ITEMS: The ids of the items that the exclusion rules matched. It is absent if there are none.
        SCENE_TARGETS: The items and categories in scene rules that an earlier build had, if there are any.
    """

    MANIFEST = "manifest"
    LABEL_ENTRIES = "labels"
    BACKTEST_REPORTS = "cards"
    INFERENCE_REPORTS = "inference_cards"
    CLUSTER_STATE = "clusters"
    TOPIC_STATE = "topic_state"
    MODEL_SELECTION = "choice"
    EXCLUDED_ITEMS = "excluded_items"
    SCENE_TARGETS = "scene_targets"
