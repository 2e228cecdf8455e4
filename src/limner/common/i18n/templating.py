"""Connects a Jinja environment to a `Renderer`."""

from typing import Any

from jinja2 import Environment

from limner.common.i18n.messages import ContextMessage, Message, PluralMessage, Renderer


def install_renderer(environment: Environment, renderer: Renderer) -> None:
    """Make the templates of `environment` render text with `renderer`. Call it before loading a template.

    Templates get `_(id, **arguments)`, `ngettext(singular, plural, count, **arguments)`,
    `pgettext(context, id, **arguments)`, `locale` and the filter `render`. A `Text` that is output as it is needs no
    filter. All of these return plain strings, which Jinja then escapes.
    """

    def gettext(message_id: str, /, **arguments: Any) -> str:
        return Message(message_id, **arguments).render(renderer)

    def ngettext(singular_id: str, plural_id: str, count: float, /, **arguments: Any) -> str:
        return PluralMessage(singular_id, plural_id, count=count, **arguments).render(renderer)

    def pgettext(context: str, message_id: str, /, **arguments: Any) -> str:
        return ContextMessage(context, message_id, **arguments).render(renderer)

    environment.finalize = renderer.render
    environment.filters["render"] = renderer.render
    environment.globals |= {"_": gettext, "ngettext": ngettext, "pgettext": pgettext, "locale": renderer.locale}
