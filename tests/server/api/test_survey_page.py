"""The survey page for respondents."""

import logging
import re

import httpx
import pytest

from limner.common.i18n.catalogs import negotiate_locale
from limner.server.api.surveys import MAX_SURVEY_FORM_BYTES
from tests.support.storefront import get_item_ids

TITLE_WITH_MARKUP = '<img src=x onerror="alert(1)"></legend>{{7*7}} ' + "long" * 30
RATINGS = {"relevance": "5", "novelty": "2", "satisfaction": "4"}
TOKEN_LENGTH = 32


@pytest.fixture(scope="module")
def respondent(address):
    """An HTTP client without an API key."""
    with httpx.Client(timeout=60) as respondent:
        yield respondent


@pytest.fixture
def invite_user(shop, address):
    """Creates a survey of one user, and returns that user's link."""

    def invite_user(survey_name, user, **options):
        links = shop.surveys.draw(survey_name, 1, audience=f"user = '{user}'", scene="hot", address=address, **options)
        return links["link"][0].as_py()

    return invite_user


def test_respondent_submits_survey_on_mobile_browser(browser, shop, invite_user):
    first_item, second_item = get_item_ids(shop.live().recommend("u001", 2, scene="hot"))
    shop.live().update_items([{"item": first_item, "title": TITLE_WITH_MARKUP}])
    link = invite_user("phone", "u001")
    requested_urls = []
    console_messages = []
    page = browser.new_page(viewport={"width": 320, "height": 640}, locale="zh-CN", is_mobile=True, has_touch=True)
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))

    page.goto(link)
    assert page.get_by_role("button").inner_text() == "提交"
    page.get_by_role("link", name="English").tap()
    page.wait_for_url("**?lang=en")
    assert page.locator("legend").first.inner_text() == TITLE_WITH_MARKUP
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.evaluate("[...document.querySelectorAll('input')].every(input => input.offsetHeight >= 44)")

    page.get_by_role("radio", name="Dislike").first.tap()
    page.get_by_role("radio", name="Like", exact=True).nth(1).tap()
    page.get_by_role("button").tap()  # The browser blocks the submission, and focuses the first unanswered question.
    for key in ("Space", "Tab", "ArrowRight", "Tab", "ArrowRight", "ArrowRight", "Tab", "Enter"):
        page.keyboard.press(key)
    page.get_by_role("heading", name="Thank you").wait_for()

    (answer,) = shop.surveys.answers("phone").to_pylist()
    assert [answer[name] for name in (*RATINGS, "liked", "disliked")] == [1, 2, 3, [second_item], [first_item]]
    assert first_item not in get_item_ids(shop.live().recommend("u001", scene="hot"))
    assert {url.partition("?")[0] for url in requested_urls} == {link}
    assert console_messages == []


def test_page_reveals_only_item_titles_and_get_stores_nothing(shop, respondent, invite_user):
    link = invite_user("secret-name", "u002", arms=["hot"], strata=["height is known or height is unknown"])
    response = respondent.get(link, params=RATINGS)
    forbidden_texts = ("u002", "secret-name", "hot", "height is", "<script", "http")
    assert [text for text in forbidden_texts if text in response.text] == []

    results = shop.live().recommend("u002", 8, scene="hot")["items"]
    untitled_items = [result["item"] for result in results if "title" not in result]
    assert untitled_items
    assert re.findall(r">(?:Coffee|Garden|母婴) \((i\d+)\)</legend>", response.text) == untitled_items

    assert response.headers["cache-control"] == "no-store"
    assert response.headers["referrer-policy"] == "no-referrer"
    assert response.headers["content-security-policy"].startswith("default-src 'none'")
    assert "noindex" in response.headers["x-robots-tag"]
    assert respondent.head(link).status_code == 200
    assert len(shop.surveys.answers("secret-name")) == 0


def test_invalid_links_get_identical_responses(shop, respondent, address, invite_user):
    links = [invite_user("expired", "u003", days=1e-9), invite_user("closed", "u004"), invite_user("erased", "u005")]
    shop.surveys.close("closed")
    shop.forget("u005", wait=False)
    links += [f"{address}/survey/{token}" for token in ("0" * TOKEN_LENGTH, "", "%ff/x")]
    responses = [respondent.request(method, link, data=RATINGS) for link in links for method in ("GET", "POST")]
    assert {response.status_code for response in responses} == {404}
    assert len({response.text for response in responses}) == 1
    assert len(shop.surveys.answers("expired")) == len(shop.surveys.answers("closed")) == 0


def test_only_first_complete_submission_is_stored(shop, respondent, http, address, invite_user, caplog):
    caplog.set_level(logging.INFO, "limner")
    link = invite_user("once", "u006")
    incomplete = respondent.post(link, data=RATINGS | {"novelty": "9", "item0": "like"})
    assert incomplete.status_code == 422
    assert 'name="item0" value="like" checked' in incomplete.text
    assert respondent.post(link, content=b"\xff=%ff&&=").status_code == 422
    assert respondent.post(link, content=iter([b"x" * MAX_SURVEY_FORM_BYTES] * 2)).status_code == 413

    for rating in ("4", "1"):
        form = RATINGS | {"satisfaction": rating, "item99": "like", "item": "i1"}
        assert "Thank you" in respondent.post(link, data=form).text
    assert "<form" not in respondent.get(link).text
    assert shop.live().get_user_state("u006", 100).recent_events == []

    assert http.get("/v1/surveys/once").json()["groups"][0]["measures"]["satisfaction"]["value"] == 4
    assert {survey["name"]: survey["answered"] for survey in http.get("/v1/surveys").json()}["once"] == 1
    assert respondent.get(f"{address}/v1/surveys/once").status_code == 401
    assert http.get("/v1/surveys/missing").status_code == 404
    assert link[-TOKEN_LENGTH:] not in http.get("/metrics").text + caplog.text


@pytest.mark.parametrize(
    ("explicit_choice", "accept_language", "expected_locale"),
    [
        (None, "zh-TW,en;q=0.8", "zh"),
        (None, "fr, zh;q=0.3, en-GB;q=0.7", "en"),
        (None, "fr, ZH;q=0.3", "zh"),
        (None, "zh;q=0", "en"),
        ("en", "zh", "en"),
        ("xx", ";q=,*", "en"),
    ],
)
def test_locale_is_explicit_choice_or_best_accepted_language(explicit_choice, accept_language, expected_locale):
    assert negotiate_locale(accept_language, explicit_choice) == expected_locale
