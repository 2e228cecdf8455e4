"""Tests for the event filter that labels and metrics share."""

from types import SimpleNamespace

from limner.common.i18n import Renderer
from limner.data.events.filters import describe_events, get_filter_terms


def test_filter_terms_omit_empty_roles():
    declaration = SimpleNamespace(item="", category="tea", tag=[], brand=["a", "b"])
    assert get_filter_terms(declaration) == {"category": ("tea",), "brand": ("a", "b")}


def test_event_description_renders_in_both_languages():
    description = describe_events(["purchase"], {"category": ["tea"]})
    assert description == "purchase events with category tea"
    assert Renderer("zh").render(description) == "品类为 tea 的购买行为"
