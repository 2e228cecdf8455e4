"""Renders the HTML report, in English."""

import logging
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from markupsafe import Markup

from limner.analytics.profiles.formatting import ProfileLine, build_profile_sections
from limner.analytics.profiles.reader import ProfileReader
from limner.analytics.report.charts import Chart, create_histogram
from limner.analytics.report.contents import HISTOGRAM_LABELS, ReportContents, ReportSource, collect_report_contents
from limner.analytics.report.templating import PLOTLY_SCRIPT_PATH, create_template_environment
from limner.common.filesystem import replace_atomically
from limner.common.i18n import Interface, Message, Renderer
from limner.models.reasons import format_reasons

logger = logging.getLogger(__name__)


def write_report(source: ReportSource, profiles: ProfileReader, path: Path) -> Path:
    """Write the report of a workspace to `path` atomically, and return `path`.

    Args:
        source: The workspace.
        profiles: The reader of its latest snapshot.
        path: The HTML file to write.
    """
    logger.info(Message("Writing the report"))
    contents = collect_report_contents(source, profiles)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(render_report(contents), "utf-8")
    return path


def render_report(contents: ReportContents) -> str:
    """Return the report as one HTML document with its styles and scripts inlined."""

    def build_sections(profile: dict[str, Any]) -> dict[str, list[ProfileLine]]:
        return build_profile_sections(profile, contents.label_entries, contents.get_item_title)

    def explain_recommendation(row: dict[str, Any]) -> str:
        return format_reasons(row, contents.get_item_title)

    # The report's own text points to commands, so hints within it name flags too.
    environment = create_template_environment(Renderer(interface=Interface.CLI))
    return environment.get_template("report.html").render(
        report=contents,
        histograms=_create_histograms(contents),
        build_sections=build_sections,
        explain_recommendation=explain_recommendation,
        plotly_script=Markup(PLOTLY_SCRIPT_PATH.read_text("utf-8")),
    )


def _create_histograms(contents: ReportContents) -> list[tuple[str, Chart]]:
    """Return the title and histogram of each label of `HISTOGRAM_LABELS` that has more than one value."""
    return [
        (entry.title, create_histogram(contents.users[entry.name]))
        for entry in contents.label_entries
        if entry.name in HISTOGRAM_LABELS and pc.count_distinct(contents.users[entry.name]).as_py() > 1
    ]
