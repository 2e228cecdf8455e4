"""The text of labels can be rendered in Chinese from a snapshot."""

import re

import pytest
from msgspec.structs import replace

from limner.common.i18n import Renderer, Verbatim
from limner.common.i18n.serialization import decode_document, encode_document
from limner.data.timelines.aggregates import ACTIVITY_EVENTS, PURCHASE_EVENTS, EventFilter
from limner.labels.base import to_text
from limner.labels.declared import build_declared_label
from limner.labels.evidence import format_entry_evidence, get_template_fields
from limner.labels.predicted.features import FEATURES
from limner.labels.predicted.reasons import format_reason
from limner.labels.registry import BUILTIN_LABELS
from limner.labels.titles import get_value_title
from limner.storage.label_declarations import LabelDeclaration
from limner.storage.label_entries import LabelEntry
from tests.support.label_checks import build_workspace, make_synthetic_log

CHINESE = Renderer("zh")
TECHNICAL_NAMES = r"BG/NBD|Gamma-Gamma|RFM|k-means|AUC|Brier|MAE|RMSE|ln|\b3?[HRFMsm]\b"
SAMPLE_DATA = r"Coffee|Garden|eco|sale|gender|spend|\b[iu]\d+"


def find_untranslated(texts):
    """Return the Chinese renderings that contain English, apart from technical names and the sample shop's data."""
    renderings = [CHINESE.render(text) for text in texts if text]
    assert renderings
    return [text for text in renderings if re.search("[A-Za-z]", re.sub(f"{SAMPLE_DATA}|{TECHNICAL_NAMES}", "", text))]


def get_entries(workspace):
    return {entry.name: entry for entry in workspace.entries()}


def test_definitions_missing_inputs_and_classes_are_translated(shared_workspace):
    texts = []
    for entry in shared_workspace.entries():
        texts += [entry.definition, entry.missing_inputs]
        texts += [get_value_title(entry, value) for value in entry.classes]
        texts += [requirement.description for requirement in BUILTIN_LABELS[entry.name].requirements]
    assert find_untranslated(texts) == []


def test_class_titles_equal_stored_values_in_english():
    for label in BUILTIN_LABELS.values():
        assert tuple(get_value_title(label.name, value) for value in label.classes) == label.classes


def test_same_value_has_a_different_title_in_each_label():
    titles = [CHINESE.render(get_value_title(name, "regular")) for name in ("rfm_segment", "purchase_rhythm")]
    assert titles == ["一般价值客户", "规律"]


def test_user_data_is_not_translated(shared_workspace):
    assert CHINESE.render(get_value_title(get_entries(shared_workspace)["interests"], ["new", "low"])) == "new、low"


@pytest.mark.parametrize("number", [0, 1, 1234.5])
def test_every_evidence_template_is_translated(shared_workspace, number):
    texts = []
    for entry in shared_workspace.entries():
        for template in entry.evidence:
            fields = dict.fromkeys(get_template_fields(template), number)
            texts.append(format_entry_evidence(replace(entry, evidence=(template,)), fields))
    assert None not in texts
    assert find_untranslated(texts) == []


@pytest.mark.parametrize("target", [PURCHASE_EVENTS, ACTIVITY_EVENTS, EventFilter(("cart",))])
def test_every_reason_is_translated(target):
    assert find_untranslated(format_reason(name, 2.0, target, 28) for name in FEATURES) == []


def test_profile_evidence_and_generated_values_are_translated(shared_workspace):
    entries = get_entries(shared_workspace)
    for user_id in ("u000", "u001", "u002"):
        profile = shared_workspace.profile(user_id)
        titles = [get_value_title(entries[name], profile["labels"][name]) for name in ("gender", "cluster_name")]
        assert find_untranslated([*profile["evidence"].values(), *titles]) == []


def assert_current_and_previous_values_are_translated(workspace, label_name):
    table = workspace.labels()
    profiles = map(workspace.profile, table["user"].to_pylist()[:50])
    previous_values = [profile["changes"]["was"].get(label_name) for profile in profiles]
    assert any(previous_values)
    values = [value for value in (*previous_values, *table[label_name].to_pylist()) if value]
    entry = get_entries(workspace)[label_name]
    titles = [get_value_title(entry, value) for value in values]
    assert titles == [", ".join(value) if isinstance(value, list) else value for value in values]
    assert find_untranslated(titles) == []


def test_current_and_previous_cluster_names_are_translated(workspace_copy):
    workspace_copy.build(as_of="2024-02-01", model="popular")
    workspace_copy.build(model="popular")
    assert_current_and_previous_values_are_translated(workspace_copy, "cluster_name")


def test_current_and_previous_prediction_reasons_are_translated():
    workspace = build_workspace(make_synthetic_log(30_000), as_of="2025-11-01", horizon=28)
    workspace.build(as_of="2025-12-01")
    assert_current_and_previous_values_are_translated(workspace, "churn_reasons")
    evidence = workspace.profile("u7")["evidence"]
    assert find_untranslated([evidence["purchase_propensity"], evidence["expected_spend"]]) == []


def test_backtest_tables_are_translated(shared_workspace):
    texts = []
    for report in shared_workspace.cards():
        header, rows = report.format_table()
        texts += [report.model_title, *header, *(row[1] for row in rows)]
    assert find_untranslated(texts) == []


@pytest.mark.parametrize(
    "declaration",
    [
        LabelDeclaration(aggregate="count", action=["view", "click"], category=["Coffee"], days=30),
        LabelDeclaration(aggregate="distinct", of="brand"),
        LabelDeclaration(aggregate="distinct", of="day"),
        LabelDeclaration(aggregate="days_since", action="cart"),
        *(LabelDeclaration(aggregate=function, of="amount") for function in ("sum", "mean", "min", "max")),
        LabelDeclaration(predict="purchase", tag="eco"),
        LabelDeclaration(buckets="spend", edges=[10, 20]),
        LabelDeclaration(buckets="spend", edges=[10, 20], names=["i1", "i2", "i3"]),
        LabelDeclaration(rule="spend > 5"),
    ],
)
def test_declared_label_definition_is_translated(declaration):
    assert find_untranslated([build_declared_label("custom", declaration, BUILTIN_LABELS).definition]) == []


def test_entry_without_message_ids_shows_its_stored_text(shared_workspace):
    stored_entry = replace(
        get_entries(shared_workspace)["cluster_name"],
        definition=to_text("An old definition."),
        evidence=(Verbatim("one of {people:# person}"),),
        generated_values=(),
    )
    entry = decode_document(encode_document(stored_entry), LabelEntry)
    assert CHINESE.render(entry.definition) == "An old definition."
    assert CHINESE.render(format_entry_evidence(entry, {"people": 1200.0})) == "one of 1,200 people"
    assert CHINESE.render(get_value_title(entry, "much activity")) == "much activity"
