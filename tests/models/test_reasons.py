"""The phrases that explain a recommendation."""

import pytest

from limner.common.i18n import Renderer
from limner.models.reasons import format_reasons

ITEM_TITLES = {"p1": "Green tea"}


def build_row(*contributions):
    """Return a recommendation of item "p9" with the given (kind, id, count) contributions."""
    because = [{"kind": kind, "id": source_id, "count": count} for kind, source_id, count in contributions]
    return {"item": "p9", "because": because}


@pytest.mark.parametrize(
    ("contributions", "expected"),
    [
        ([("item", "p1", 1), ("item", "p2", 1), ("item", None, 3)], "related to Green tea, p2 and 3 more"),
        ([("item", "p9", 1)], "in the user's history"),
        ([("tag", "jazz", 1)], "tagged jazz"),
        ([("topic", "Tea", 1), ("tag", "green", 1)], "in category Tea and 1 more"),
        ([("label", "gender=F", 1)], "liked by users with gender=F"),
        ([("similar_people", None, 1)], "liked by 1 similar user"),
        ([("similar_people", None, 1200)], "liked by 1,200 similar users"),
        ([("trending", None, 1)], "trending"),
    ],
)
def test_format_reasons_names_largest_contributions(contributions, expected):
    assert format_reasons(build_row(*contributions), ITEM_TITLES.get) == expected


@pytest.mark.parametrize("title", ["new", "popular", "A, B and 2 more", "{count}", "茶; Vol. 2?"])
def test_translation_leaves_item_titles_unchanged(title):
    reason = format_reasons(build_row(("item", "p1", 1)), lambda item: title)
    assert Renderer("zh").render(reason) == f"与“{title}”相关"
