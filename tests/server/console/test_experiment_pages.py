"""The experiment, survey and recommender pages in Chromium."""

import pandas as pd
import pytest

from limner.serving.assignment import assign_arm_index


@pytest.fixture(scope="module")
def page(browser, client):
    """A browser page in the session of `client`."""
    context = browser.new_context(base_url=str(client.base_url), locale="en-GB")
    context.add_cookies(
        [
            {"name": cookie.name, "value": cookie.value, "url": str(client.base_url.join("/"))}
            for cookie in client.cookies.jar
        ]
    )
    yield context.new_page()
    context.close()


@pytest.fixture(scope="module")
def experiment(workspace):
    return workspace.experiments.start("trial", "random", share=0.99)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_empty_traffic_field_is_not_saved(page, workspace, experiment):
    page.goto("/console/experiments?name=trial")
    page.fill("[name=share]", "")
    assert page.eval_on_selector("[name=share]", "input => input.validity.valueMissing")
    page.eval_on_selector("[name=share]", "input => { input.required = false }")
    click_button(page, "Save")
    assert "number is missing" in page.get_by_role("alert").inner_text()
    assert workspace.experiments.get("trial").traffic_fraction == 0.99
    page.fill("[name=share]", "99")


def test_preview_follows_the_arm_of_the_user(page, workspace, experiment):
    users = workspace.audience("events > 5").list_user_ids(limit=20)
    user = next(user for user in users if assign_arm_index("trial", f"user:{user}", [1, 1], 0.99) == 1)
    page.goto(f"/console/recommenders?view=preview&scene=home&id={user}&model=popular")
    served_list = page.locator("#recommendations-served")
    assert "arm random of the experiment trial" in served_list.inner_text()
    assert served_list.locator(".caption").first.inner_text() == "randomly selected"
    assert page.locator("#recommendations-1 .caption").first.inner_text() == "popular"


def test_exploring_a_metric_of_a_stopped_campaign_keeps_the_verdict(page, workspace):
    workspace.experiments.split("mail", holdout=0.5, at="2024-03-01", metrics="orders")
    page.goto("/console/experiments?name=mail")
    conclusion = page.inner_text(".status-card b")
    assert "changes orders by" in conclusion

    confirmations = []
    page.once("dialog", lambda dialog: (confirmations.append(dialog.message), dialog.accept()))
    click_button(page, "Stop experiment")
    page.get_by_role("button", name="Delete").wait_for()
    assert "still count" in confirmations[0]

    page.select_option("[name=metric]", "revenue")
    with page.expect_navigation():
        click_button(page, "Apply")
    assert page.inner_text(".status-card b") == conclusion
    assert page.locator("#result h3").all_inner_texts() == ["Revenue Exploratory", "Orders Primary metric"]


def test_survey_links_survive_an_abandoned_draw(page, workspace):
    def discard_response(route):
        route.fetch()
        route.abort()

    page.route("**/survey/draw", discard_response, times=1)
    page.goto("/console/experiments?view=survey")
    page.fill("[name=name]", "spring")
    page.fill("[name=n]", "5")
    assert page.is_checked("[name=reveal]")
    click_button(page, "Draw sample and download links")
    page.get_by_role("alert").wait_for()

    page.on("dialog", lambda dialog: dialog.accept())
    page.goto("/console/experiments/survey?name=spring")
    assert page.is_checked("[name=reveal]")
    page.select_option("[name=format]", "csv")
    with page.expect_download() as download:
        click_button(page, "Download links")
    tokens = pd.read_csv(download.value.path()).link.str.rpartition("/")[2]
    assert [workspace.surveys.sheet(token).answered for token in tokens] == [False] * 5


def test_unknown_survey_is_not_found(page):
    assert page.goto("/console/experiments/survey?name=nosuch").status == 404


def test_default_evaluation_includes_auto(page):
    page.goto("/console/recommenders")
    assert page.locator("#evaluation tr", has_text="auto").count() == 1
