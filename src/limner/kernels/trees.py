"""Inference for gradient-boosted trees without LightGBM: scores and feature contributions in one pass."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from limner.common.stored_names import StoredAs
from limner.kernels.compilation import Float64Array, Float64Output, Int64Array, Int64Output, UInt8Array, jit_kernel

_SAMPLES_PER_BLOCK = 256

# Flags in LightGBM's decision_type.
_DEFAULT_LEFT_FLAG = 2
_MISSING_IS_NAN_FLAG = 8


@dataclass(frozen=True)
class TreeEnsemble:
    """Decision trees as flat arrays.

    Node indices run across all trees: first the split nodes, each before its children, and then the leaves.

    Attributes:
        split_ends: For each tree, the index after its last split node.
        roots: The root node of each tree.
        split_features: The feature that each split node tests.
        thresholds: For each split node, the value above which a sample goes to the right child.
        missing_goes_right: For each split node, 1 if NaN goes to the right child.
        left_children: The left child of each split node.
        right_children: The right child of each split node.
        node_values: The output value of each node, including split nodes.
    """

    split_ends: Annotated[Int64Array, StoredAs("ends")]
    roots: Annotated[Int64Array, StoredAs("roots")]
    split_features: Annotated[Int64Array, StoredAs("features")]
    thresholds: Annotated[Float64Array, StoredAs("thresholds")]
    missing_goes_right: Annotated[UInt8Array, StoredAs("unknown_right")]
    left_children: Annotated[Int64Array, StoredAs("lefts")]
    right_children: Annotated[Int64Array, StoredAs("rights")]
    node_values: Annotated[Float64Array, StoredAs("values")]

    @classmethod
    def from_lightgbm_text(cls, model_text: str) -> TreeEnsemble:
        """Parse a model in LightGBM's text format."""
        values_by_key: dict[str, list[str]] = {}
        for key, value in re.findall(r"^(\w+)=(.*)$", model_text, re.MULTILINE):
            values_by_key.setdefault(key, []).append(value)

        def parse_array(key: str, dtype: type = np.int64) -> Any:
            """Concatenate the numbers that all trees list under `key`."""
            return np.fromstring(" ".join(values_by_key[key]).strip(), dtype, sep=" ")

        split_counts = parse_array("num_leaves") - 1
        split_ends = split_counts.cumsum()
        first_splits = split_ends - split_counts
        first_leaves = split_ends[-1] + first_splits + np.arange(len(split_counts))

        def parse_children(key: str) -> Int64Array:
            """Convert child references to node indices. LightGBM encodes leaf `i` of a tree as `~i`."""
            children = parse_array(key)
            leaf_nodes = first_leaves.repeat(split_counts) + ~children
            split_nodes = first_splits.repeat(split_counts) + children
            return np.asarray(np.where(children < 0, leaf_nodes, split_nodes))

        thresholds = parse_array("threshold", float)
        decision_types = parse_array("decision_type")
        # If a feature had no missing values in training, LightGBM treats NaN as 0.
        missing_goes_right = np.where(
            decision_types & _MISSING_IS_NAN_FLAG, decision_types & _DEFAULT_LEFT_FLAG == 0, thresholds < 0
        )
        return cls(
            split_ends=split_ends,
            roots=np.where(split_counts > 0, first_splits, first_leaves),
            split_features=parse_array("split_feature"),
            thresholds=thresholds,
            missing_goes_right=missing_goes_right.view(np.uint8),
            left_children=parse_children("left_child"),
            right_children=parse_children("right_child"),
            node_values=np.append(parse_array("internal_value", float), parse_array("leaf_value", float)),
        )

    def predict_scores(self, features: NDArray[np.floating], contributions: Float64Array | None = None) -> Float64Array:
        """Return the raw score of each sample.

        Args:
            features: One row per feature and one column per sample. NaN is a missing value.
            contributions: An optional array of the same shape, to which the contribution of each feature is added. Each
                split on the path to a leaf attributes the change in node value to its feature (Saabas, 2014).
        """
        scores = np.zeros(features.shape[1])
        current_nodes = np.empty(_SAMPLES_PER_BLOCK, np.int64)
        flat_contributions = np.empty(0) if contributions is None else contributions.ravel()
        _evaluate_trees(
            np.ascontiguousarray(features, float).ravel(),
            self.split_ends, self.roots, self.split_features, self.thresholds, self.missing_goes_right,
            self.left_children, self.right_children, self.node_values,
            current_nodes, scores, flat_contributions,
        )  # fmt: skip
        return scores


@jit_kernel
def _evaluate_trees(
    features: Float64Array,
    split_ends: Int64Array,
    roots: Int64Array,
    split_features: Int64Array,
    thresholds: Float64Array,
    missing_goes_right: UInt8Array,
    left_children: Int64Array,
    right_children: Int64Array,
    node_values: Float64Array,
    current_nodes: Int64Output,
    scores: Float64Output,
    contributions: Float64Output,
) -> None:
    """Add the output of every tree to `scores`, and to `contributions` unless it is empty.

    Each split is evaluated for a whole block of samples, and advances the samples whose entry in `current_nodes` is
    that split. The inner loops therefore have no branches and are vectorized.
    """
    sample_count = len(scores)
    for block_start in range(0, sample_count, len(current_nodes)):
        block_scores = scores[block_start : block_start + len(current_nodes)]
        first_split = 0
        for tree in range(len(split_ends)):
            for sample in range(len(block_scores)):
                current_nodes[sample] = roots[tree]
            for node in range(first_split, split_ends[tree]):
                threshold = thresholds[node]
                nan_goes_right = missing_goes_right[node] > 0
                left = left_children[node]
                right = right_children[node]
                feature_start = split_features[node] * sample_count + block_start
                values = features[feature_start:]
                for sample in range(len(block_scores)):
                    goes_right = (values[sample] > threshold) | (np.isnan(values[sample]) & nan_goes_right)
                    child = right if goes_right else left
                    current_nodes[sample] = child if current_nodes[sample] == node else current_nodes[sample]
                if len(contributions):
                    feature_contributions = contributions[feature_start:]
                    left_delta = node_values[left] - node_values[node]
                    right_delta = node_values[right] - node_values[node]
                    for sample in range(len(block_scores)):
                        current = current_nodes[sample]
                        delta = left_delta * (current == left) + right_delta * (current == right)
                        feature_contributions[sample] += delta
            for sample in range(len(block_scores)):
                block_scores[sample] += node_values[np.uint64(current_nodes[sample])]
            first_split = split_ends[tree]
