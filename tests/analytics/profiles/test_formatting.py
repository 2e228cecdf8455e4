"""The sections and lines of a formatted profile."""

import re

import pytest

from limner.analytics.profiles.formatting import SECTION_TITLES, build_profile_sections
from limner.common.i18n import Renderer

TRANSLATED_VALUE_LABELS = ("cluster_name", "churn_reasons", "gender")


def build_sections(workspace, user):
    return build_profile_sections(workspace.profile(user), workspace.entries(), lambda _item_id: None)


def test_window_labels_become_remarks_of_their_base_label(shared_workspace):
    lines = {line.name: line for section in build_sections(shared_workspace, "u000").values() for line in section}
    assert "orders_30d" not in lines
    assert "in 30 days" in lines["orders"].remark


@pytest.mark.parametrize("user", ["u000", "u001", "u002", "u245"])
def test_profile_renders_in_chinese(shared_workspace, user):
    texts = []
    for key, lines in build_sections(shared_workspace, user).items():
        texts.append(SECTION_TITLES[key])
        texts += [line.remark for line in lines]
        texts += [line.value for line in lines if line.name in TRANSLATED_VALUE_LABELS]
    rendered_texts = map(Renderer("zh").render, texts)
    # Capitalized words are the shop's own categories, or abbreviations such as TGI.
    assert [text for text in rendered_texts if re.search(r"\b(?!eco|sale)[a-z]{2,}\b", text)] == []
