"""The Import page: uploading, previewing and importing files, and building."""

import re
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import cast
from zoneinfo import available_timezones

from starlette.datastructures import UploadFile
from starlette.responses import RedirectResponse, Response

from limner.common.i18n import Message
from limner.data.events.actions import ACTIONS
from limner.data.events.audit import ImportAudit
from limner.data.events.source_profile import NO_PROFILE
from limner.errors import InvalidInputError, LimnerError
from limner.io.source_profiles.registry import load_builtin_profiles
from limner.models import MODELS
from limner.pipeline.import_preview import ImportPreview
from limner.server.console.authentication import MAX_UPLOAD_BYTES, UPLOAD_TOO_LARGE_MESSAGE
from limner.server.console.background_tasks import BackgroundJob, JobKind
from limner.server.console.import_form import ImportForm, parse_import_kind
from limner.server.console.import_questions import CHOICE_TITLES, Question, describe_role_assignment
from limner.server.console.page_request import PageRequest, redirect_to, register_action, register_page
from limner.server.console.rendering import CONTROL_TITLES, build_url
from limner.workspace import MAX_PREVIEW_ROWS, Workspace

_MAX_UNANSWERED_FIELDS = 30
_DOCUMENT_NAME_PATTERN = re.compile(r"(?i).*\.(pdf|docx?|pptx?|png|jpe?g|gif|bmp|webp|heic|mp[34]|exe|rar|7z|numbers)")


@dataclass(frozen=True)
class _PreviewState:
    """What the preview page shows.

    Attributes:
        form: The fields, with the saved options filled in.
        preview: The result of these options, or None if the upload cannot be opened with them.
        error: The error that stops the import, if any.
    """

    form: ImportForm
    preview: ImportPreview | None
    error: LimnerError | None

    def list_entries(self, keyword: str) -> list[tuple[str, str]]:
        """Return the sorted entries of `actions` or `exchange_rates`, with "" for each value that is still missing."""
        entries = self.form.mappings[keyword]
        keys = list(self.preview.codes) if self.preview and keyword == "actions" else []
        if self.error:
            is_asked = self.error.parameter == keyword and isinstance(self.error.value, list)
            keys = [*entries, *(cast("list[str]", self.error.value) if is_asked else []), *keys]
        missing_keys = [key for key in dict.fromkeys(keys) if not entries.get(key)]
        answered_entries = {key: value for key, value in entries.items() if value}
        return sorted((dict.fromkeys(missing_keys[:_MAX_UNANSWERED_FIELDS], "") | answered_entries).items())


@register_page("/import")
def show_imports(request: PageRequest) -> Response:
    """Show the running job or the upload and build forms, and the imports from newest to oldest.

    If the last import stopped at a question, this redirects once to the preview that asks it.
    """
    job = request.tasks.job
    if job and job.question_url:
        request.tasks.job = None
        return RedirectResponse(job.question_url, HTTPStatus.SEE_OTHER)
    return request.render_page(
        "imports.html",
        imports=request.workspace.imports()[::-1],
        job=job,
        is_import_job=job is not None and job.kind is JobKind.IMPORT,
        max_upload_bytes=MAX_UPLOAD_BYTES,
        upload_too_large_message=UPLOAD_TOO_LARGE_MESSAGE,
        model_names=list(MODELS),
    )


@register_action("/import/upload")
def upload_files(request: PageRequest) -> Response:
    """Store the uploaded files temporarily as one input, and redirect to its preview."""
    uploaded_files = request.parameters.getlist("file")
    files = [(file.filename, file.file) for file in uploaded_files if isinstance(file, UploadFile) and file.filename]
    if not files:
        raise InvalidInputError(Message("Choose a file to upload."))
    kind = parse_import_kind(request)
    return redirect_to("/import/preview", upload=request.uploads.save_upload(files), kind=kind)


@register_page("/import/preview")
def show_import_preview(request: PageRequest) -> Response:
    """Show how an upload would be imported with the options in the query."""
    form = ImportForm.from_request(request)
    path = request.uploads.get_upload_path(form.upload)
    reads_all_rows = request.get_flag("all_rows")
    section = request.load_cached_section(
        ("preview", repr(form), reads_all_rows),
        lambda: _preview_upload(request.workspace, path, form, None if reads_all_rows else MAX_PREVIEW_ROWS),
    )
    state = section.value
    return request.render_page(
        "import_preview.html",
        preview_section=section,
        question=Question.from_error(state.error) if state and state.error else None,
        file_name=path.name,
        actions=list(ACTIONS),
        control_titles=CONTROL_TITLES,
        choice_titles=CHOICE_TITLES | {"source_profile": _list_profile_titles(state.preview if state else None)},
        timezone_names=_list_timezone_names(),
        describe_role_assignment=describe_role_assignment,
    )


@register_action("/import/start")
def start_import(request: PageRequest) -> Response:
    """Start importing an upload in the background, with exactly the options of its preview."""
    form = ImportForm.from_request(request)
    options = form.build_read_keywords()
    path = request.uploads.get_upload_path(form.upload)
    job = BackgroundJob(JobKind.IMPORT, settings_url=build_url("/import/preview", **form.build_query()))

    def import_upload() -> ImportAudit:
        try:
            audit = request.workspace.ingest(path, form.kind, use_saved_options=not form.is_filled, **options)
        except LimnerError:
            # A preview of all rows raises the same error, and any that follows once it is answered.
            job.question_url = build_url("/import/preview", **form.build_query(), all_rows="on")
            raise
        request.uploads.delete_upload(form.upload)
        return audit

    request.tasks.start_job(job, import_upload)
    return redirect_to("/import")


@register_action("/import/rejects")
def download_rejected_rows(request: PageRequest) -> Response:
    """Return the rows that an import rejected, with their reasons."""
    number = request.get_integer("number")
    rows = request.workspace.read_rejected_rows(number, reveal=request.get_flag("reveal"))
    return request.create_download(rows, f"rejected-rows-{number}")


@register_action("/import/build")
def start_build(request: PageRequest) -> Response:
    """Start a build in the background."""
    model = request.get_text("model") or None
    horizon = request.get_integer("horizon") or None
    request.tasks.start_job(BackgroundJob(JobKind.BUILD), lambda: request.workspace.build(model=model, horizon=horizon))
    return redirect_to("/import")


@register_action("/import/undo")
def undo_import(request: PageRequest) -> Response:
    """Remove an import, and clear the outcome of the last job, which may describe it."""
    request.workspace.undo(request.get_integer("number"))
    if not request.tasks.is_job_running:
        request.tasks.job = None
    return redirect_to("/import")


@register_action("/import/remove-events")
def remove_live_events(request: PageRequest) -> Response:
    """Delete the live events that match the form and rebuild, in the background."""
    filters = {name: request.get_text(name) or None for name in ("user", "since", "until")}
    request.tasks.start_job(BackgroundJob(JobKind.BUILD), lambda: request.workspace.remove_live_events(**filters))
    return redirect_to("/import")


def _preview_upload(workspace: Workspace, path: Path, form: ImportForm, max_rows: int | None) -> _PreviewState:
    if _DOCUMENT_NAME_PATTERN.fullmatch(path.name):
        message = Message("{source} is a type of file that cannot be imported.", source=path.name)
        hint = Message("Upload a CSV, Excel, JSON or Parquet file, or a zip archive of such files.")
        return _PreviewState(form, None, InvalidInputError(message, hint=hint))
    try:
        options = form.build_read_keywords()
        preview = workspace.preview(path, form.kind, use_saved_options=not form.is_filled, max_rows=max_rows, **options)
    except LimnerError as error:
        return _PreviewState(form, None, error.with_traceback(None))
    if not form.is_filled:
        form = form.with_saved_options(preview.options, preview.config.timezone, preview.config.exclude_items)
    return _PreviewState(form, preview, preview.error)


@cache
def _list_timezone_names() -> list[str]:
    return ["UTC", *sorted(name for name in available_timezones() if "/" in name)]


def _list_profile_titles(preview: ImportPreview | None) -> dict[str, str]:
    profiles = load_builtin_profiles() | (preview.config.source_profiles if preview else {})
    return {NO_PROFILE: Message("None")} | {name: profile.title or name for name, profile in profiles.items()}
