"""The Experiments page: planning, starting, monitoring and stopping experiments and campaigns."""

from starlette.responses import Response

from limner.experiments.ab.metrics import BUILT_IN_METRICS, format_metric_name
from limner.experiments.ab.planning import ExperimentPlan
from limner.experiments.ab.result import VERDICT_TITLES, format_arm_result
from limner.models import MODELS
from limner.server.console.page_request import PageRequest, PageSection, redirect_to, register_action, register_page
from limner.server.console.pages.surveys import DEFAULT_DURATION_DAYS, DEFAULT_SAMPLE_SIZE

_RESULT_TTL_SECONDS = 30  # Live events change a result without changing the workspace version.
_DEFAULT_LIFT_PERCENT = 5
_DEFAULT_HOLDOUT_PERCENT = 10


@register_page("/experiments")
def show_experiments(request: PageRequest) -> Response:
    """Show the experiment `name` or, without that parameter, the lists, forms and planner."""
    if name := request.get_text("name"):
        return _show_experiment(request, name)
    workspace = request.workspace
    return request.render_page(
        "experiments.html",
        view=request.get_text("view", "all"),
        plan_section=_load_plan(request),
        experiments=workspace.experiments.all()[::-1],
        surveys=workspace.surveys.all()[::-1],
        metric_choices=_list_metric_choices(request),
        scene_names=list(workspace.scenes()),
        model_names=list(MODELS),
        saved_audiences=workspace.saved_audiences(),
        attributes=workspace.attributes(),
        default_lift_percent=_DEFAULT_LIFT_PERCENT,
        default_holdout_percent=_DEFAULT_HOLDOUT_PERCENT,
        default_survey_size=DEFAULT_SAMPLE_SIZE,
        default_survey_days=DEFAULT_DURATION_DAYS,
    )


@register_action("/experiments/start")
def start_experiment(request: PageRequest) -> Response:
    """Start an A/B test on live traffic."""
    experiment = request.workspace.experiments.start(
        request.get_text("name"),
        request.get_list("arm"),
        scene=request.get_text("scene", "home"),
        share=_get_traffic_fraction(request),
        audience=request.get_text("rule") or None,
        metrics=request.get_list("metric"),
    )
    return redirect_to("/experiments", name=experiment.name)


@register_action("/experiments/split")
def create_campaign(request: PageRequest) -> Response:
    """Split an audience into a treatment group and a control group."""
    campaign = request.workspace.experiments.split(
        request.get_text("name"),
        request.get_text("rule", "everyone"),
        holdout=request.get_entered_number("holdout", _DEFAULT_HOLDOUT_PERCENT, maximum=100) / 100,
        metrics=request.get_list("metric"),
    )
    return redirect_to("/experiments", name=campaign.name)


@register_action("/experiments/share")
def set_traffic_fraction(request: PageRequest) -> Response:
    """Change the fraction of users who enter an experiment."""
    name = request.get_text("name")
    request.workspace.experiments.set_share(name, _get_traffic_fraction(request))
    return redirect_to("/experiments", name=name)


@register_action("/experiments/stop")
def stop_experiment(request: PageRequest) -> Response:
    """Stop an experiment, keeping its result."""
    name = request.get_text("name")
    request.workspace.experiments.stop(name)
    return redirect_to("/experiments", name=name)


@register_action("/experiments/remove")
def remove_experiment(request: PageRequest) -> Response:
    """Delete a stopped experiment."""
    request.workspace.experiments.remove(request.get_text("name"))
    return redirect_to("/experiments")


@register_action("/experiments/export")
def export_campaign_members(request: PageRequest) -> Response:
    """Download the users of a campaign, without its control group."""
    name = request.get_text("name")
    members = request.workspace.experiments.members(name, reveal=request.get_flag("reveal"))
    return request.create_download(members, name)


def _show_experiment(request: PageRequest, name: str) -> Response:
    manager = request.workspace.experiments
    experiment = manager.get(name)
    metric = request.get_text("metric")
    breakdown_label = request.get_text("by") or None
    result_section = request.load_cached_section(
        (repr(experiment), metric, breakdown_label),
        lambda: manager.result(name, metric or (), by=breakdown_label),
        _RESULT_TTL_SECONDS,
    )
    return request.render_page(
        "experiment.html",
        experiment=experiment,
        result_section=result_section,
        metric_choices=_list_metric_choices(request),
        attributes=request.workspace.attributes(),
        format_arm_result=format_arm_result,
        format_metric_name=format_metric_name,
        verdict_titles=VERDICT_TITLES,
    )


def _load_plan(request: PageRequest) -> PageSection[ExperimentPlan] | None:
    """Load the power analysis, or return None if the planner's form has not been submitted."""
    metric = request.get_text("metric")
    if not metric:
        return None
    lift = request.get_entered_number("lift", _DEFAULT_LIFT_PERCENT) / 100
    traffic_fraction = _get_traffic_fraction(request)
    return request.load_cached_section(
        ("plan", metric, lift, traffic_fraction),
        lambda: request.workspace.experiments.plan(metric, lift, share=traffic_fraction),
    )


def _list_metric_choices(request: PageRequest) -> list[tuple[str, str]]:
    metric_names = [*BUILT_IN_METRICS, *request.workspace.experiments.metrics()]
    return [(name, format_metric_name(name)) for name in metric_names]


def _get_traffic_fraction(request: PageRequest) -> float:
    return request.get_entered_number("share", default=100, maximum=100) / 100
