"""The Jinja environment that the report and the console share."""

from functools import partial
from importlib.resources import files

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from limner.analytics.profiles.formatting import SECTION_TITLES
from limner.analytics.report import charts, retention_charts
from limner.analytics.retention import formatting as retention_formatting
from limner.analytics.retention.table_text import get_table_note
from limner.analytics.table_messages import read_translatable_rows
from limner.common.formatting import format_value
from limner.common.i18n import Renderer
from limner.common.i18n.templating import install_renderer
from limner.data.events.actions import ACTION_TITLES
from limner.data.events.audit import OUTCOME_TITLES
from limner.evaluation.cross_validation import get_repeats_description, get_split_description
from limner.io.schema.role_titles import INPUT_ROLE_TITLES

PLOTLY_SCRIPT_PATH = files("plotly") / "package_data" / "plotly.min.js"


def create_template_environment(renderer: Renderer, *template_packages: str) -> Environment:
    """Return an environment that escapes every value and renders text with `renderer`.

    Args:
        renderer: The locale and interface of the pages.
        template_packages: Packages with further templates, which may import the report's macros.
    """
    loaders = [PackageLoader(package) for package in (*template_packages, __package__)]
    environment = Environment(
        loader=ChoiceLoader(loaders),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    install_renderer(environment, renderer)
    environment.filters |= {
        "capitalize_first": _capitalize_first_letter,
        "format_value": format_value,
        "format_percent": _format_percent,
        "render_chart": partial(charts.render_chart_text, renderer=renderer),
        "to_rows": read_translatable_rows,
    }
    environment.globals |= {
        "charts": charts,
        "retention_charts": retention_charts,
        "retention_formatting": retention_formatting,
        "get_table_note": get_table_note,
        "get_split_description": get_split_description,
        "get_repeats_description": get_repeats_description,
        "ACTION_TITLES": ACTION_TITLES,
        "ROLE_TITLES": INPUT_ROLE_TITLES,
        "OUTCOME_TITLES": OUTCOME_TITLES,
        "SECTION_TITLES": SECTION_TITLES,
    }
    return environment


def _format_percent(fraction: float, decimals: int = 1) -> str:
    return f"{fraction:.{decimals}%}"


def _capitalize_first_letter(text: str) -> str:
    """Unlike `str.capitalize`, this leaves abbreviations such as "AUC" intact."""
    return text[:1].upper() + text[1:]
