"""The text of experiment results and plans."""

import re

import limner
from limner.common.i18n import Renderer
from limner.experiments.ab.metrics import BUILT_IN_METRICS, format_metric_name, resolve_metrics
from limner.experiments.ab.result import (
    VERDICT_TITLES,
    ArmResult,
    BalanceCheck,
    MetricResult,
    describe_imbalance,
    format_conclusion,
)


def test_metrics_conclusions_and_plans_render_in_chinese():
    treatment_row = ArmResult("乙", 100, 0.2, lift=1.0, low=0.5, high=1.5, difference=0.1, margin=0.05)
    rows = [ArmResult("甲", 100, 0.1), treatment_row]
    texts = list(VERDICT_TITLES.values())
    texts += [limner.plan(0.1, 0.05, daily=daily).conclusion for daily in (None, 1, 100_000)]
    texts.append(describe_imbalance(BalanceCheck(False, 0, "revenue", "乙", 2, 1, 56), "甲"))
    for metric in resolve_metrics([*BUILT_IN_METRICS, "retention_7", "any cart", "revenue/orders"], {}):
        metric_result = MetricResult(metric.name, metric.format_definition(), True, 0, rows)
        texts += [format_metric_name(metric.name), metric_result.definition]
        for verdict in VERDICT_TITLES:
            texts.append(format_conclusion(verdict, metric_result, treatment_row, has_ended=False, is_causal=False))
            texts.append(format_conclusion(verdict, metric_result, treatment_row, has_ended=True, is_causal=True))
    assert [text for text in map(Renderer("zh").render, texts) if re.search("[A-Za-z]", text)] == []


def test_imbalance_in_an_action_is_described_as_an_event_count():
    balance = BalanceCheck(
        is_balanced=False, p_value=0, metric="purchase", arm="new", value=7, control_value=2, days=56
    )
    assert "the number of purchase events averaged 7.00 per user" in describe_imbalance(balance, "control")
