"""The Recommenders page: offline evaluation of models, and side-by-side previews of a scene."""

from functools import partial

from starlette.responses import Response

from limner.common.i18n import Message
from limner.evaluation import evaluate
from limner.evaluation.cross_validation import SplitName
from limner.models import MODELS
from limner.server.console.page_request import PageRequest, register_page
from limner.serving.arms import parse_model_arm
from limner.serving.schemas import RecommendationPage
from limner.storage.experiments import Arm
from limner.storage.snapshots import Manifest

_EVALUATED_LIST_LENGTHS = (5, 10, 20, 50)
_MAX_EVENTS_FOR_AUTOMATIC_FITTING = 500_000  # On a larger log, models are fitted only when the user submits the form.
_DEFAULT_EVALUATED_MODELS = ("auto", "popular", "item-cf", "rp3beta", "als")
_DEFAULT_PREVIEWED_MODELS = ("item-cf", "popular")
_MAX_COMPARED_MODELS = 3
_PREVIEW_TTL_SECONDS = 30  # Live events change recommendations without changing the workspace version.
_SAMPLE_USER_RULE = "events > 20"


@register_page("/recommenders")
def show_recommenders(request: PageRequest) -> Response:
    """Show the scene preview if `view` is "preview", and otherwise the evaluation."""
    manifest = request.workspace.manifest
    if manifest.model is None:
        return request.render_page("error.html", error=Message("Recommendations need a log with users and items."))
    fits_automatically = manifest.event_count <= _MAX_EVENTS_FOR_AUTOMATIC_FITTING
    if request.get_text("view") == "preview":
        return _show_scene_preview(request, manifest.model, fits_automatically)
    return _show_evaluation(request, manifest, fits_automatically)


def _show_evaluation(request: PageRequest, manifest: Manifest, fits_automatically: bool) -> Response:
    workspace = request.workspace
    default_split = "time" if "purchase" in manifest.actions and manifest.as_of else "holdout"
    split: SplitName = "time" if request.get_text("split", default_split) == "time" else "holdout"
    selected_models = tuple(dict.fromkeys(request.get_list("model") or _choose_default_models(manifest, split)))
    evaluation_section = None
    if fits_automatically or request.get_text("split"):
        evaluation_section = request.load_cached_section(
            ("evaluation", selected_models, split),
            lambda: evaluate(workspace.events(), selected_models, n=_EVALUATED_LIST_LENGTHS, split=split),
        )
    return request.render_page(
        "recommenders.html",
        manifest=manifest,
        model_selection=workspace.choice(),
        model_names=list(MODELS),
        selected_models=selected_models,
        split=split,
        evaluation_section=evaluation_section,
    )


def _choose_default_models(manifest: Manifest, split: SplitName) -> list[str]:
    models = list(_DEFAULT_EVALUATED_MODELS)
    if manifest.model in MODELS:
        models.append(manifest.model)
    if "tag" in manifest.roles:
        models.append("tag-tfidf")
    if split == "time":
        models.append("buy-again")
    return models


def _show_scene_preview(request: PageRequest, built_model: str, fits_automatically: bool) -> Response:
    workspace = request.workspace
    service = workspace.live()
    scenes = workspace.scenes()
    scene = request.get_text("scene", "home")
    context_items = request.get_text("items").replace(",", " ").split()

    # Defaults apply only until the form is submitted: then an empty id means an anonymous user.
    raw_user_id = request.get_text("id")
    requested_models = request.get_list("model")
    if "scene" not in request.parameters:
        raw_user_id = raw_user_id or _find_sample_user(request)
        requested_models = list(_DEFAULT_PREVIEWED_MODELS) if fits_automatically else []
    user_id = workspace.profile(raw_user_id)["user"] if raw_user_id else ""

    def recommend_page(model: str | None) -> RecommendationPage:
        """Return the page of `model`. Without one, the user gets their arm of any running experiment."""
        service.validate_scenes(scene)
        arm = None
        if model == built_model:
            arm = Arm()
        elif model and scene in scenes:
            arm = parse_model_arm(model, scene, scenes)
        return service.recommend(user_id or None, scene=scene, items=context_items, explain=True, arm=arm)

    served_section = request.load_section(partial(recommend_page, model=None))
    served_page = served_section.value
    served_arm = Arm()
    if served_page and "experiment" in served_page:
        served_arm = workspace.experiments.get(served_page["experiment"]).arms[served_page["arm"]]
    compared_models = list(dict.fromkeys(requested_models))
    if "scene" not in request.parameters:
        compared_models = [model for model in compared_models if model != (served_arm.model or built_model)]
    sections_by_model = {
        model: request.load_cached_section(
            ("scene preview", user_id, scene, model, *context_items),
            partial(recommend_page, model),
            _PREVIEW_TTL_SECONDS,
        )
        for model in compared_models[:_MAX_COMPARED_MODELS]
    }
    return request.render_page(
        "scene_preview.html",
        served_model=served_arm.model or built_model,
        served_section=served_section,
        sections_by_model=sections_by_model,
        max_compared_models=_MAX_COMPARED_MODELS,
        user_id=user_id,
        scene=scene,
        scene_names=list(scenes),
        model_names=list(MODELS),
    )


def _find_sample_user(request: PageRequest) -> str:
    """Return the id of a user with enough history for personalized recommendations, or "" if there is none."""
    user_ids = request.workspace.audience(_SAMPLE_USER_RULE).list_user_ids(limit=1)
    return user_ids[0] if user_ids else ""
