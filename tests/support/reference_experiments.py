"""A textbook analysis of a two-arm experiment in pandas and SciPy: the reference for tests and benchmarks."""

import numpy as np
import pandas as pd
from scipy import stats

METRICS = ("revenue", "conversion", "click_rate")

_PRE_EXPOSURE_PERIOD = np.timedelta64(56, "D")
_ACTIONS_BY_TOTAL = {"revenue": "purchase", "purchases": "purchase", "clicks": "click", "impressions": "impression"}


def compute_user_totals(events, exposures):
    """Return each user's arm, and their totals after their first exposure and in the 56 days before it."""
    users = exposures if exposures.user.is_unique else exposures.sort_values("time").drop_duplicates("user")
    # Factorizing is twice as fast as a merge, and three times as fast as an index lookup.
    user_indices = pd.concat([users.user, events.user]).factorize()[0][len(users) :]
    since_exposure = events.time.to_numpy() - users.time.to_numpy().take(user_indices, mode="clip")
    is_eligible = (user_indices >= 0) & (user_indices < len(users)) & (since_exposure >= -_PRE_EXPOSURE_PERIOD)
    slots = 2 * user_indices + (since_exposure < np.timedelta64(0, "D"))
    columns = {"arm": users.arm.array}
    for name, action in _ACTIONS_BY_TOTAL.items():
        is_counted = is_eligible & (events.action == action).to_numpy()
        amounts = events.amount.to_numpy()[is_counted] if name == "revenue" else None
        totals = np.bincount(slots[is_counted], amounts, 2 * len(users))
        columns[name] = totals[::2]
        columns[f"{name}_before"] = totals[1::2]
    return pd.DataFrame(columns)


def compare_arms(users, metric, cuped=True):
    """Compare the arm "new" with "control": both values, the lift, the difference, its interval and Welch's p-value."""
    is_treated = (users.arm == "new").to_numpy()
    if metric == "click_rate":
        arm_means = users[["clicks", "impressions"]].groupby(is_treated).transform("mean")
        arm_rate = arm_means.clicks / arm_means.impressions
        outcome = arm_rate + (users.clicks - arm_rate * users.impressions) / arm_means.impressions
        earlier_rate = users.clicks_before.sum() / users.impressions_before.sum()
        covariate = users.clicks_before - users.impressions_before * earlier_rate
    elif metric == "conversion":
        outcome = (users.purchases > 0).astype(float)
        covariate = (users.purchases_before > 0).astype(float)
    else:
        outcome = users.revenue
        covariate = users.revenue_before
    values = outcome.groupby(is_treated).mean()
    if cuped:
        centered = covariate - covariate.groupby(is_treated).transform("mean")
        slope = (centered @ outcome) / (centered @ centered)
        outcome = outcome - slope * (covariate - covariate.mean())
    treatment = outcome[is_treated]
    control = outcome[~is_treated]
    welch_test = stats.ttest_ind(treatment, control, equal_var=False)
    difference = treatment.mean() - control.mean()
    return [*values, difference / control.mean(), difference, *welch_test.confidence_interval(), welch_test.pvalue]


def compute_reference_statistics(events, exposures, cuped=True):
    """Return the p-value of the sample ratio test, followed by the result of `compare_arms` for each of `METRICS`."""
    users = compute_user_totals(events, exposures)
    statistics = [stats.chisquare(users.arm.value_counts()).pvalue]
    for metric in METRICS:
        statistics += compare_arms(users, metric, cuped)
    return statistics


def extract_statistics(result):
    """Return the numbers of an `ExperimentResult` in the order of `compute_reference_statistics`."""
    statistics = [result.sample_ratio_p]
    for metric_result in result.metrics:
        control, treatment = metric_result.rows
        statistics += [control.value, treatment.value, treatment.lift, treatment.difference]
        statistics += [treatment.fixed.low, treatment.fixed.high, treatment.fixed.p_value]
    return statistics
