"""The routes that manage experiments and campaigns, and return their results."""

from typing import Annotated

from fastapi import Query, Response
from pydantic import Field

from limner.server.api.parameters import MAX_MEMBERS_PER_PAGE, MAX_OFFSET, PathId, RuleText, StrictRequest
from limner.server.api.responses import build_json_response
from limner.server.api.routing import ResourceRouter
from limner.server.api_keys import KeyScope
from limner.serving.schemas import IdText
from limner.storage.experiments import MAX_ARMS
from limner.workspace import Workspace

_MAX_CAMPAIGN_USER_IDS = 100_000

UserFraction = Annotated[float, Field(ge=0, le=1)]
NameList = Annotated[list[IdText], Field(max_length=MAX_ARMS)]


class StartExperimentRequest(StrictRequest):
    """The arguments of `Workspace.experiments.start`."""

    name: IdText
    arms: Annotated[dict[IdText, IdText], Field(max_length=MAX_ARMS, examples=[{"new": "discover"}])]
    scene: IdText = "home"
    share: UserFraction = 1
    split: Annotated[dict[IdText, float], Field(max_length=MAX_ARMS)] | None = None
    audience: RuleText | None = None
    metrics: NameList = Field(default_factory=list)


class CampaignRequest(StrictRequest):
    """The arguments of `Workspace.experiments.split`."""

    name: IdText
    audience: RuleText = "everyone"
    among: Annotated[list[IdText], Field(max_length=_MAX_CAMPAIGN_USER_IDS)] | None = None
    holdout: UserFraction = 0.1
    at: IdText | None = Field(None, description="The time at which the campaign is sent. Defaults to now.")
    arms: NameList = Field(default_factory=lambda: ["treated"])
    metrics: NameList = Field(default_factory=list)


class UpdateExperimentRequest(StrictRequest):
    """A new share of traffic, a request to stop, or both."""

    share: UserFraction | None = None
    stopped: bool = False


def create_experiment_router(workspace: Workspace) -> ResourceRouter:
    """Declare `/v1/campaigns`, `/v1/experiment-plan` and the routes under `/v1/experiments`."""
    router = ResourceRouter("experiments")
    experiments = workspace.experiments

    @router.declare_route("GET", "/v1/experiments", name="all_experiments", key_scope=KeyScope.ADMIN)
    def list_experiments() -> Response:
        """Return all experiments and campaigns."""
        return build_json_response({"experiments": experiments.all()})

    @router.declare_route("POST", "/v1/experiments", name="start_experiment", key_scope=KeyScope.ADMIN)
    def start_experiment(body: StartExperimentRequest) -> Response:
        """Start an A/B test. Each arm is a scene or a model, and the control group gets the scene unchanged."""
        return build_json_response(experiments.start(**body.model_dump()))

    @router.declare_route("POST", "/v1/campaigns", name="split_audience", key_scope=KeyScope.ADMIN)
    def create_campaign(body: CampaignRequest) -> Response:
        """Split an audience into a holdout group and the members who receive the campaign."""
        return build_json_response(experiments.split(**body.model_dump()))

    @router.declare_route("GET", "/v1/experiments/{name}", name="experiment_result", key_scope=KeyScope.ADMIN)
    def get_experiment_result(
        name: PathId,
        metric: Annotated[NameList, Query()] = [],  # noqa: B006 - FastAPI copies the default
        by: IdText | None = None,
        cuped: bool = True,
    ) -> Response:
        """Return the results so far, with a `verdict`."""
        return build_json_response(experiments.result(name, metric, by=by, cuped=cuped))

    @router.declare_route("GET", "/v1/experiments/{name}/members", name="experiment_members", key_scope=KeyScope.ADMIN)
    def list_experiment_members(
        name: PathId,
        control: bool = False,
        n: Annotated[int, Query(ge=0, le=MAX_MEMBERS_PER_PAGE)] = MAX_MEMBERS_PER_PAGE,
        offset: Annotated[int, Query(ge=0, le=MAX_OFFSET)] = 0,
    ) -> Response:
        """Return a page of users with their arms, in order of id. `control` includes the control group."""
        members = experiments.members(name, control=control).select(["user", "arm"])
        page = members[offset:][:n]
        return build_json_response({"count": len(members), "members": page.to_pylist()})

    @router.declare_route("POST", "/v1/experiments/{name}", name="change_experiment", key_scope=KeyScope.ADMIN)
    def update_experiment(name: PathId, body: UpdateExperimentRequest) -> Response:
        """Set an experiment's share of traffic, or stop it."""
        if body.share is not None:
            experiments.set_share(name, body.share)
        return build_json_response(experiments.stop(name) if body.stopped else experiments.get(name))

    @router.declare_route("DELETE", "/v1/experiments/{name}", name="remove_experiment", key_scope=KeyScope.ADMIN)
    def delete_experiment(name: PathId) -> Response:
        """Delete a stopped experiment and its exposures."""
        experiments.remove(name)
        return build_json_response({"removed": name})

    @router.declare_route("GET", "/v1/experiment-plan", name="experiment_plan", key_scope=KeyScope.ADMIN)
    def plan_experiment(
        metric: IdText = "conversion", lift: float = 0.05, arms: int = 2, share: UserFraction = 1
    ) -> Response:
        """Return the sample size and the number of days that are needed to detect a relative `lift`."""
        return build_json_response(experiments.plan(metric, lift, arms=arms, share=share))

    return router
