"""The public interface of retention analysis, which `Workspace.retention` returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from limner.analytics.audiences.audience import Audience
from limner.analytics.audiences.label_names import resolve_breakdown_label
from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.retention.churn_points import compute_churn_points
from limner.analytics.retention.cohorts import CohortPeriod, compute_cohorts
from limner.analytics.retention.early_indicators import compute_early_indicators
from limner.analytics.retention.funnel import compute_funnel
from limner.analytics.retention.history import RetentionHistory
from limner.analytics.retention.overview import RetentionOverview, compute_overview
from limner.analytics.retention.stages import compute_stage_transitions
from limner.analytics.retention.survival import SurvivalCurve, compute_survival_curve
from limner.analytics.user_groups import UserGroups
from limner.common.i18n import Message
from limner.errors import InvalidParameterError


@dataclass(frozen=True, repr=False, eq=False)
class RetentionAnalysis:
    """Retention analyses of one audience in one snapshot.

    Each method returns an Arrow table whose metadata has a `note` on how to read it. With a breakdown label, the first
    column is `group`. If retention is measured by activity, read "active day" for "order" below.
    """

    _history: RetentionHistory
    _groups: UserGroups

    @classmethod
    def from_profiles(
        cls, profiles: ProfileReader, audience: str | Audience, by: str | None, activity: bool
    ) -> RetentionAnalysis:
        """Select the users to analyze.

        Args:
            profiles: The snapshot.
            audience: A rule, or an audience of the same snapshot.
            by: A label or attribute to break the results down by.
            activity: Whether to measure retention by active days even though the log has purchases.
        """
        history = RetentionHistory(profiles.timelines, profiles.log_metadata, activity)
        audience = Audience.from_rule(profiles, audience) if isinstance(audience, str) else audience
        if not audience.is_from_snapshot(profiles.snapshot):
            raise InvalidParameterError(
                Message("This audience belongs to another build."),
                hint=Message("Select it again from the latest build."),
                parameter="audience",
            )
        members = audience.member_mask & profiles.visible_mask
        if by is None:
            return cls(history, UserGroups(members))
        label_name = resolve_breakdown_label(profiles, by)
        entry = profiles.label_entries.get(label_name)
        return cls(history, UserGroups.from_label(profiles.get_column(label_name), entry, members))

    def cohorts(self, period: CohortPeriod | None = None) -> pa.Table:
        """Group users by the period of their first order, and return the fraction who order in each later period.

        Args:
            period: "day", "week" or "month". By default it depends on the length of the log.
        """
        return compute_cohorts(self._history, self._groups, period)

    def funnel(self, steps: str | Sequence[str] = (), window: int | None = None, same_item: bool = False) -> pa.Table:
        """Count the users who complete each step of a funnel, in order.

        Args:
            steps: One action per step, or alternatives such as "view|click".
            window: The days after the first step within which the others must follow.
            same_item: Whether all steps must be on one item.
        """
        return compute_funnel(self._history, self._groups, steps, window, same_item)

    def survival(self, curve: SurvivalCurve = "lifetime") -> pa.Table:
        """Return the Kaplan-Meier curve of customer "lifetime", or of the time to a "second-order"."""
        return compute_survival_curve(self._history, self._groups, curve)

    def stages(self, days: int | None = None) -> pa.Table:
        """Count the transitions between lifecycle stages in the last `days` days, by default the horizon."""
        return compute_stage_transitions(self._history, self._groups, days)

    def losses(self) -> pa.Table:
        """Count the users lost after each order, in each span of days, and at each step of the default funnel."""
        return compute_churn_points(self._history, self._groups)

    def signs(self, days: int | None = None) -> pa.Table:
        """Compare later retention by behavior in each user's first `days` days, by default 7."""
        return compute_early_indicators(self._history, self._groups, days)

    def overview(self) -> RetentionOverview:
        """Run every analysis that the log supports, with default parameters."""
        return compute_overview(self._history, self._groups)
