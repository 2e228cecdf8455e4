"""Tests for default actions, and for the titles of actions, roles and import outcomes."""

import pytest

import limner
from limner.common.i18n import Renderer
from limner.data.events.actions import ACTION_TITLES, ACTIONS, infer_default_action
from limner.data.events.audit import OUTCOME_TITLES
from limner.data.events.record import DERIVED_ROLES, ROLE_TITLES, ROLE_TYPES


@pytest.mark.parametrize(
    ("roles", "expected_action"),
    [
        ({"user", "item"}, "interact"),
        ({"rating", "price"}, "purchase"),
        ({"tag", "rating"}, "rate"),
        ({"query", "tag"}, "tag"),
        ({"query"}, "search"),
    ],
)
def test_default_action_follows_role_precedence(roles, expected_action):
    assert infer_default_action(roles) == expected_action


def test_every_action_role_and_outcome_has_chinese_title(write_file):
    audit = limner.read_events(write_file("user,item,total,shipping\na,x,9,2\n")).audit
    assert ACTION_TITLES.keys() == ACTIONS.keys()
    assert ROLE_TITLES.keys() == {*ROLE_TYPES, *DERIVED_ROLES}
    assert OUTCOME_TITLES.keys() == audit.get_totals_by_outcome().keys()
    for title in (*ACTION_TITLES.values(), *ROLE_TITLES.values(), *OUTCOME_TITLES.values()):
        assert Renderer("zh").render(title) != title
