"""Pins the settings that a build derives from the log and that define labels: the horizon and the retention basis.

They are stored in `limner.toml`, so they outlast the snapshots.
"""

from datetime import date
from typing import NamedTuple

import numpy as np

from limner.labels.cadence import Cadence, build_activity_cadence, build_purchase_cadence, suggest_horizon_days
from limner.labels.evaluator import LabelEvaluator
from limner.storage.config import PinnedDefinitions, WorkspaceConfig
from limner.storage.label_entries import RetentionBasis
from limner.storage.snapshots import HorizonSource, Manifest

MIN_PINNED_SPAN_DAYS = 28
"""A shorter log supports no horizon but the shortest, so it says nothing about the users' cadence."""
MIN_PINNED_USERS = 20
"""Fewer users may be a trial. It also takes this many buyers to change a pinned basis from activity to purchases."""


class LabelDefinitions(NamedTuple):
    """The definitions that one build uses. The horizon fields are None if the log has no timestamps.

    Attributes:
        suggested_horizon_days: The horizon that the log suggests, whatever is configured or pinned.
        pinned: The definitions to store for later builds, if any.
    """

    retention_basis: RetentionBasis
    horizon_days: int | None = None
    horizon_source: HorizonSource | None = None
    suggested_horizon_days: int | None = None
    pinned: PinnedDefinitions | None = None


def resolve_definitions(
    evaluator: LabelEvaluator, config: WorkspaceConfig, previous_manifest: Manifest | None
) -> LabelDefinitions:
    """Return the pinned definitions, and derive any others from the log of `evaluator`."""
    metadata = evaluator.metadata
    basis: RetentionBasis = "purchases" if "purchase" in metadata.actions else "activity"
    if metadata.as_of is None:
        return LabelDefinitions(basis, pinned=config.pinned)

    pinned = config.pinned or _extract_unpinned_definitions(previous_manifest)
    purchases: Cadence = evaluator[build_purchase_cadence]
    if pinned.retention_basis == "activity":
        if _count_users(purchases) < MIN_PINNED_USERS:
            basis = "activity"
        else:
            pinned = PinnedDefinitions()  # A horizon of visits says nothing about the intervals between purchases.
    cadence: Cadence = purchases if basis == "purchases" else evaluator[build_activity_cadence]
    suggested_days = suggest_horizon_days(metadata, cadence)

    if _can_pin(metadata.first_day, metadata.last_day, _count_users(cadence)):
        pinned = PinnedDefinitions(
            horizon=pinned.horizon or (None if config.horizon else suggested_days),
            retention_basis=pinned.retention_basis or basis,
        )
    source: HorizonSource = "configured" if config.horizon else "pinned" if pinned.horizon else "provisional"
    horizon_days = config.horizon or pinned.horizon or suggested_days
    return LabelDefinitions(basis, horizon_days, source, suggested_days, pinned if pinned.retention_basis else None)


def _extract_unpinned_definitions(manifest: Manifest | None) -> PinnedDefinitions:
    """Return the definitions of a snapshot that was built without pinning, so that its labels keep their meaning."""
    if (
        not manifest
        or manifest.horizon_source
        or not _can_pin(manifest.first_day, manifest.last_day, manifest.user_count)
    ):
        return PinnedDefinitions()
    return PinnedDefinitions(manifest.horizon, "purchases" if manifest.is_purchase_based else "activity")


def _can_pin(first_day: date | None, last_day: date | None, user_count: int) -> bool:
    span_days = (last_day - first_day).days + 1 if first_day and last_day else 0
    return span_days >= MIN_PINNED_SPAN_DAYS and user_count >= MIN_PINNED_USERS


def _count_users(cadence: Cadence) -> int:
    return int(np.count_nonzero(cadence.day_count > 0))
