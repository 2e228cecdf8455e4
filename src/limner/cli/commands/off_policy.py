"""The command for off-policy evaluation."""

import limner
from limner.cli.options import DEFAULT_COMMON_FLAGS, DEFAULT_INPUT_FLAGS, CommonFlags, InputFlags
from limner.cli.output import align_right, print_json, print_line, print_table
from limner.errors import InsufficientDataError


def estimate_policy(
    file: str | None = None,
    /,
    *,
    policy: str = "uniform",
    scene: str | None = None,
    input_flags: InputFlags = DEFAULT_INPUT_FLAGS,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """Estimate the click rate of another policy from logged impressions.

    Args:
        file: One row per impression, with its propensity and click. Default: the impressions of the workspace.
        policy: uniform; or the column that holds the policy's probability of the logged item; or a file of items and
            probabilities, by position, user or other columns of the log.
        scene: Use only the impressions of this scene.
    """
    from limner.experiments.off_policy.evaluation import format_click_rate

    impressions = common.open_and_warn_if_stale().live().impressions() if file is None else file
    if file is None and not len(impressions):
        raise InsufficientDataError(
            "No recommendations have been served yet.", hint="Run limner serve, or give a file of impressions."
        )
    result = limner.estimate(impressions, policy, scene=scene, **input_flags.to_keywords())
    if common.json:
        print_json(result)
        return
    estimates = {
        "logging policy": result.logged,
        "inverse propensity weighting (IPW)": result.ipw,
        "self-normalized IPW": result.self_normalized,
        "doubly robust": result.doubly_robust,
    }
    rows = [
        [estimator, *map(format_click_rate, (estimate.rate, estimate.low, estimate.high))]
        for estimator, estimate in estimates.items()
        if estimate
    ]
    print_line(result.conclusion)
    print_line()
    print_table(["", *align_right("click rate", "95% lower", "95% upper")], rows)
    print_line(
        f"\nImpressions: {result.row_count:,}. Clicks: {result.click_count:,}. "
        f"Effective sample size: {result.effective_sample_size:,.0f}. "
        f"Importance weights: mean {result.mean_weight:.2f}, maximum {result.max_weight:,.1f}."
    )
    for note in result.notes:
        print_line(note)
