"""Chinese pages contain no English of Limner's own, and hints name controls instead of flags."""

import json
import re
from html.parser import HTMLParser

import pandas as pd
import pytest

import limner
from limner.analytics.spreadsheet import format_user_spreadsheet
from limner.common.i18n import Command, Message, Option, join_sentences
from limner.models import MODELS
from limner.server.console.display_names import OPERATOR_TITLES, SCENE_TITLES, DisplayNames
from limner.server.console.pages.audiences import OPERATORS_BY_FIELD_KIND
from limner.server.console.rendering import create_renderer
from tests.support.console_client import HtmlPage, open_console

# Names of products, file formats and statistical methods, which Chinese text leaves as they are.
UNTRANSLATED_TERMS = """
    Limner English Excel CSV JSON Lines Parquet UTF-8 ID GB
    TGI RFM NDCG AUC MAE RMSE CUPED Brier Bonferroni Wilson k-means ln
    ALS EASE PageRank PersonalRank RP3beta TF-IDF BG/NBD Gamma-Gamma
"""
# Identifiers that pages show as they are, because the API and the configuration use them.
IDENTIFIERS = [*MODELS, *SCENE_TITLES, "control", "treated", "user:", "device:", "UTC"]
PLOTLY_MARKUP_PATTERN = r"%\{.*?\}|</?\w+>"
CHART_TEXT_KEYS = ("text", "hovertemplate", "name", "x", "y")


class VisibleTextParser(HTMLParser):
    """Collects the text that a user can read on a page, including tooltips and charts but not `code` elements."""

    def __init__(self, html):
        super().__init__()
        self.texts = []
        self._is_in_code = False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self._is_in_code = tag == "code"
        for name, value in attributes:
            if name in ("title", "placeholder", "aria-label", "label", "data-confirm", "data-network-error"):
                self.texts.append(value)
            elif name == "data-chart":
                self._add_chart_texts(json.loads(value))

    def handle_endtag(self, tag):
        self._is_in_code = False

    def handle_data(self, data):
        if not self._is_in_code:
            self.texts.append(data)

    def _add_chart_texts(self, value, key=None):
        if isinstance(value, dict):
            for child_key, child in value.items():
                self._add_chart_texts(child, child_key)
        elif isinstance(value, list):
            for element in value:
                self._add_chart_texts(element, key)
        elif isinstance(value, str) and key in CHART_TEXT_KEYS:
            self.texts.append(re.sub(PLOTLY_MARKUP_PATTERN, "", value))


def find_english_texts(texts):
    """Return the texts that contain a Latin word of two or more letters that is not a name or an identifier."""
    names = sorted([*UNTRANSLATED_TERMS.split(), *IDENTIFIERS], key=len, reverse=True)
    allowed_pattern = rf"(?<![A-Za-z])(?:{'|'.join(map(re.escape, names))})(?![A-Za-z])"
    return {text.strip() for text in texts if re.search("[A-Za-z]{2}", re.sub(allowed_pattern, "", text))}


def translate_values(column, prefix):
    """Replace each distinct value of a column by a Chinese word, so that any English on a page is Limner's."""
    codes, _ = pd.factorize(column)
    return pd.Series([f"{prefix}{code}" if code >= 0 else None for code in codes])


def build_chinese_workspace(directory):
    """Build a workspace with predictions, experiments and a survey, whose data contains no Latin words."""
    events = limner.datasets.synthetic_shop(20_000).to_pandas()
    chinese_events = pd.DataFrame(
        {
            "用户ID": translate_values(events["user_id"], "客"),
            "设备号": translate_values(events["device_id"], "机"),
            "商品ID": translate_values(events["item_id"], "货"),
            "品类": translate_values(events["category"], "类"),
            "行为类型": events["action"],
            "时间": events["time"],
            "金额": events["amount"],
        }
    )
    users = chinese_events["用户ID"].dropna().unique()
    chinese_events.to_csv(directory / "订单", index=False)
    pd.DataFrame({"用户ID": users, "性别": "女", "等级": "金卡"}).to_csv(directory / "会员", index=False)

    workspace = limner.Workspace(directory / "商店")
    workspace.ingest(directory / "会员", "users", timezone="UTC")
    workspace.ingest(directory / "订单")
    workspace.build(model="item-cf")
    workspace.save_audience("大户", "spend > 100 and did not purchase in 60 days")
    workspace.live()
    workspace.experiments.start("试验", ["hot"])
    workspace.experiments.split("邮件", at=events["time"].quantile(0.8).date())
    links = workspace.surveys.draw("问卷", 40, by="orders", arms=["home", "hot"], seed=0)
    for link in links["link"].to_pylist():
        workspace.surveys.answer(link.rpartition("/")[2], {"relevance": 5, "novelty": 3, "satisfaction": 4})
    return workspace


@pytest.fixture(scope="module")
def chinese_workspace(tmp_path_factory):
    return build_chinese_workspace(tmp_path_factory.mktemp("localization"))


def test_chinese_pages_contain_no_english(chinese_workspace):
    form_result_urls = [
        "/console/audiences?rule=spend>100&view=compare&other=@大户",
        "/console/audiences?label=lifecycle",
        "/console/experiments?name=邮件&metric=revenue&by=lifecycle",
        "/console/experiments?view=plan&metric=revenue",
        "/console/people?id=客3",
        "/console/retention?by=orders",
        "/console/retention?view=funnel&by=lifecycle",
    ]
    with open_console(chinese_workspace) as client:
        pages = client.crawl_pages(*form_result_urls, lang="zh")
        pages += [client.open_page("/experiments", name=name, lang="zh") for name in ("试验", "邮件")]
    assert {page.status_code for page in pages} == {200}
    texts = []
    for page in pages:
        texts += VisibleTextParser(page.response.text).texts
    english_texts = find_english_texts(texts)
    assert not english_texts, "\n".join(sorted(english_texts))


def test_chinese_import_preview_names_the_control_instead_of_the_flag(chinese_workspace):
    with open_console(chinese_workspace) as client:
        form = client.open_page("/import", lang="zh").find_form("/import/upload")
        content = "用户ID,商品ID,行为类型\n甲,茶,1\n乙,壶,4\n".encode()
        page = HtmlPage(client.submit_form(form, {"file": ("代码", content)}))
    assert "error" in page.classes
    assert "“行为代码”" in page.text
    assert "--action" not in page.text


def test_chinese_spreadsheet_contains_no_english(chinese_workspace):
    users = format_user_spreadsheet(chinese_workspace.win_back(n=20), chinese_workspace.entries(), "zh")
    texts = list(users.column_names)
    for row in users.to_pylist():
        texts += [value for value in row.values() if isinstance(value, str)]
    assert len(users) == 20
    english_texts = find_english_texts(texts)
    assert not english_texts, "\n".join(sorted(english_texts))


def test_every_operator_of_the_audience_menus_has_a_title():
    assert set().union(*OPERATORS_BY_FIELD_KIND.values()) == set(OPERATOR_TITLES)


def test_every_built_in_scene_has_a_title(shared_workspace):
    assert set(shared_workspace.scenes()) == set(SCENE_TITLES)


@pytest.mark.parametrize(
    ("rule", "expected_english", "expected_chinese"),
    [
        ("everyone", "All users", "全部用户"),
        ("spend > 100 and @big", "Spend is greater than 100 and @big", "消费金额 高于 100 且 @big"),
        ("did not purchase in 60 days", "did not purchase in the last 60 days", "近 60 天没有购买"),
        ("plan = new", "plan is new", "plan 为 new"),
        ("did view 3 times", "did view 3 times", "did view 3 times"),
        ("spend >", "spend >", "spend >"),
    ],
)
def test_rule_is_described_in_words_only_if_the_menus_can_express_it(
    shared_workspace, rule, expected_english, expected_chinese
):
    for locale, expected_text in (("en", expected_english), ("zh", expected_chinese)):
        description = DisplayNames(shared_workspace, locale).describe_rule(rule)
        assert create_renderer(locale).render(description) == expected_text


@pytest.mark.parametrize(
    ("reference", "expected_text"),
    [
        (Option("time_format", "day-first"), 'The cause. Use "Date format".'),
        (Command("build", cli="limner build"), 'The cause. Use "Build".'),
        (Option("horizon", 7), "The cause."),
        (Command("backup", cli="limner backup"), "The cause."),
    ],
)
def test_hint_names_a_control_or_is_omitted(reference, expected_text):
    description = join_sentences(Message("The cause."), Message("Use {reference}.", reference=reference))
    assert create_renderer("en").render(description) == expected_text


def test_error_quotes_user_input_that_looks_like_a_flag(client):
    assert '"a --b"' in client.open_page("/items", id="a --b").text
