"""The standalone HTML report."""

import json
from html.parser import HTMLParser

import pytest

import limner

MARKUP = "</script><img src=x onerror=alert(1)>'{{7*7}}"


class ParsedReport(HTMLParser):
    """The elements of a report as pairs of tag and attributes, and its text outside scripts."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "script":
            self.text += data


def test_report_is_self_contained_and_plots_the_log_statistics():
    events = limner.datasets.synthetic_shop(15_000)
    report = ParsedReport(limner.Workspace("shop").run(events))
    assert [attributes for _, attributes in report.elements if attributes.keys() & {"src", "href"}] == []
    charts_by_title = {
        attributes["aria-label"]: json.loads(attributes["data-chart"])
        for _, attributes in report.elements
        if "data-chart" in attributes
    }
    assert charts_by_title["Item popularity"]["data"][0]["y"] == limner.stats(events).popularity.counts
    assert {"User activity", "Item popularity by user activity", "Spend"} <= charts_by_title.keys()
    assert "precision@10" in report.text


def test_report_escapes_markup_from_the_log(write_file):
    log_path = write_file(f"user,item,tag,{MARKUP}\n" + ",".join([MARKUP] * 4) + "\n")
    report = ParsedReport(limner.Workspace("shop").run(log_path))
    assert report.text.count(MARKUP) >= 4
    assert "img" not in [tag for tag, _ in report.elements]


@pytest.mark.parametrize(
    "csv_text",
    [
        "user,amount,date\na,-1,2024-01-01\nb,0.5,2024-01-01\n",
        "order,item\n1,x\n",
        "user,item,action\na,x,impression\n",
        "user,item,action\na,x,dislike\n",
    ],
    ids=["no items", "no users", "only impressions", "only dislikes"],
)
def test_report_is_written_for_a_minimal_log(write_file, csv_text):
    assert "Import audit" in ParsedReport(limner.Workspace("shop").run(write_file(csv_text))).text
