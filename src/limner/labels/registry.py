"""The built-in labels by name, in the order in which a profile lists them."""

from limner.labels.facts.behavior import behavior_labels
from limner.labels.facts.consumption import consumption_labels
from limner.labels.facts.content import content_labels
from limner.labels.facts.counts import count_labels
from limner.labels.facts.demographics import demographic_labels
from limner.labels.facts.rfm import rfm_labels
from limner.labels.mined.clusters import cluster_labels
from limner.labels.mined.preferences import preference_labels
from limner.labels.mined.relations import relation_labels
from limner.labels.predicted.builtin import predicted_labels

FACT_LABELS = {
    label.name: label
    for label in (
        *demographic_labels,
        *consumption_labels,
        *rfm_labels,
        *behavior_labels,
        *count_labels,
        *content_labels,
    )
}
BUILTIN_LABELS = FACT_LABELS | {
    label.name: label for label in (*preference_labels, *cluster_labels, *relation_labels, *predicted_labels)
}
