"""Each change that the console offers, submitted through the form on its page."""

import io

import pandas as pd
import pytest

import limner
from tests.support.console_client import HtmlPage, open_console
from tests.support.sample_shop import generate_users, get_member_ids

ZIP_SIGNATURE = b"PK"


def read_download(response):
    """Assert that `response` is an Excel or CSV attachment, and return its table."""
    assert response.headers["content-disposition"].startswith("attachment"), HtmlPage(response).text
    read_table = pd.read_excel if response.content.startswith(ZIP_SIGNATURE) else pd.read_csv
    return read_table(io.BytesIO(response.content))


def submit_successfully(client, form, /, files=None, **overrides):
    """Post `form`, assert that it was accepted, and return the resulting page."""
    page = HtmlPage(client.submit_form(form, files, **overrides))
    assert page.status_code == 200, page.text
    return page


def upload_file(client, file_name, content):
    """Upload a file and return its preview page."""
    form = client.open_page("/import").find_form("/import/upload")
    return submit_successfully(client, form, {"file": (file_name, content)})


@pytest.fixture
def gold_users():
    return generate_users().query("plan == 'gold'")


@pytest.fixture
def empty_workspace():
    workspace = limner.Workspace("shop")
    workspace.create()
    return workspace


@pytest.fixture
def import_client(empty_workspace):
    with open_console(empty_workspace) as client:
        yield client


def test_audience_is_saved_under_a_new_valid_name_and_deleted(client, workspace, gold_users):
    form = client.open_page("/audiences", rule=["plan = gold", "events > 20"], joint="or").find_form("/audiences/save")
    page = submit_successfully(client, form, name="金卡")
    active_users = workspace.labels().to_pandas().query("events > 20")
    assert set(get_member_ids(workspace.audience("@金卡"))) == {*gold_users.user, *active_users.user}

    for invalid_name in ("金卡", "a b", ""):
        assert client.submit_form(form, name=invalid_name).status_code == 400

    submit_successfully(client, page.find_form("/audiences/delete"))
    assert workspace.saved_audiences() == {}


def test_audience_export_masks_contact_details_by_default(client, gold_users):
    form = client.open_page("/audiences", rule="plan = gold").find_form("/audiences/export")
    masked = read_download(client.submit_form(form))
    revealed = read_download(client.submit_form(form, format="csv", reveal="on", labels="on"))
    assert list(masked.user) == list(revealed.user) == list(gold_users.user)
    assert list(revealed.email) == list(gold_users.email)
    assert set(masked.email).isdisjoint(gold_users.email)
    assert "lifecycle" in revealed.columns
    assert "lifecycle" not in masked.columns


def test_lookalike_export_matches_the_python_api(client, workspace):
    page = client.open_page("/audiences", rule="plan = gold", view="lookalikes")
    form = next(form for form in page.forms if "n" in dict(form.fields))
    exported = read_download(client.submit_form(form, n=7))
    assert list(exported.user) == workspace.audience("plan = gold").lookalikes(7)["user"].to_pylist()


def test_item_audience_export_matches_the_python_api(client, workspace):
    form = client.open_page("/items", id="i1").find_form("/items/export")
    exported = read_download(client.submit_form(form))
    assert list(exported.user) == workspace.audience_for("i1", 1000)["user"].to_pylist()


def test_experiment_is_started_ramped_up_stopped_and_deleted(client, workspace):
    experiments = workspace.experiments
    form = client.open_page("/experiments", view="live").find_form("/experiments/start")
    page = submit_successfully(client, form, name="trial", share=20, rule="plan = gold")
    assert experiments.get("trial").traffic_fraction == 0.2
    assert experiments.get("trial").audience == "plan = gold"

    page = submit_successfully(client, page.find_form("/experiments/share"), share=50)
    assert experiments.get("trial").traffic_fraction == 0.5

    page = submit_successfully(client, page.find_form("/experiments/stop"))
    assert experiments.get("trial").stopped_at

    submit_successfully(client, page.find_form("/experiments/remove"))
    assert "trial" not in [experiment.name for experiment in experiments.all()]


def test_campaign_export_omits_the_control_group(client, gold_users):
    form = client.open_page("/experiments", view="campaign").find_form("/experiments/split")
    page = submit_successfully(client, form, name="春季", rule="plan = gold", holdout=50)
    recipients = read_download(client.submit_form(page.find_form("/experiments/export")))
    assert set(recipients.user) < set(gold_users.user)
    assert 0.3 < len(recipients) / len(gold_users) < 0.7


def test_survey_is_created_shown_and_closed(client, workspace):
    form = client.open_page("/experiments", view="survey").find_form("/experiments/survey/draw")
    links = read_download(client.submit_form(form, name="feedback", n=12, by="plan", address="https://shop.example"))
    assert links.link.str.startswith("https://shop.example/").sum() == 12

    page = client.open_page("/experiments/survey", name="feedback")
    submit_successfully(client, page.find_form("/experiments/survey/close"))
    assert workspace.surveys.results("feedback").status != "open"


@pytest.mark.parametrize("edge_value", ["", "0", "1000000000", "\0'`(<好/"])
def test_edge_value_in_any_form_field_never_causes_a_server_error(client, edge_value):
    audiences_page = client.open_page("/audiences")
    forms = [
        client.open_page("/experiments", view="campaign").find_form("/experiments/split"),
        client.open_page("/experiments", view="survey").find_form("/experiments/survey/draw"),
        client.open_page("/experiments", view="live").find_form("/experiments/start"),
        audiences_page.find_form("/audiences/save"),
        audiences_page.find_form("/audiences/export"),
    ]
    for form_index, form in enumerate(forms):
        valid_values = {"address": "https://shop.example", "format": "csv", "share": 0.1}
        if "survey" in form.action:
            valid_values["n"] = 3
        for field_name in dict(form.fields):
            if field_name == "csrf_token":
                continue
            unique_name = f"edge-{len(edge_value)}-{form_index}-{field_name}"
            overrides = {**valid_values, "name": unique_name, field_name: edge_value}
            response = client.submit_form(form, **overrides)
            assert response.status_code in (200, 400, 404), (form.action, field_name)


def test_file_is_uploaded_given_roles_imported_built_and_undone(import_client, empty_workspace):
    page = upload_file(import_client, "..\\..\\log.csv", b"who,what\na,x\na,y\nb,x\n")
    assert "error" in page.classes
    page = import_client.submit_form(page.find_form("/import/preview"), **{"role.who": "user", "role.what": "item"})
    assert empty_workspace.imports() == []

    submit_successfully(import_client, page.find_form("/import/start"))
    submit_successfully(import_client, import_client.open_page("/import").find_form("/import/build"), model="popular")
    page = import_client.open_page("/import")
    assert empty_workspace.imports()[0].audit.source == "log.csv"
    assert empty_workspace.manifest.user_count == 2
    assert empty_workspace.manifest.event_count == 3

    submit_successfully(import_client, page.find_form("/import/undo"))
    assert empty_workspace.imports() == []
    assert import_client.open_page("/").path == "/import"


def test_inferred_role_can_be_removed_from_a_column(import_client, empty_workspace):
    page = upload_file(import_client, "log.csv", b"user,item,tag\na,x,t\n")
    page = import_client.submit_form(page.find_form("/import/preview"), **{"role.tag": ""})
    submit_successfully(import_client, page.find_form("/import/start"))
    import_client.open_page("/import")  # Waits for the import to finish.
    assert set(empty_workspace.imports()[0].roles) & {"user", "item", "tag"} == {"user", "item"}


def test_changing_one_column_of_a_role_keeps_its_other_columns(import_client, empty_workspace):
    rows = "a,x,1,completed,paid,completed\nb,x,2,cancelled,paid,completed\nc,x,4,completed,unpaid,completed\n"
    header = "user,item,amount,order_status,payment_status,stage\n"
    page = upload_file(import_client, "log.csv", f"{header}{rows}d,x,8,completed,paid,voided\n".encode())
    page = import_client.submit_form(page.find_form("/import/preview"), **{"role.stage": "status"})
    page = import_client.submit_form(page.find_form("/import/preview"), **{"role.payment_status": ""})
    assert dict(page.find_form("/import/preview").fields)["column.status"] == "order_status+stage"
    page = import_client.submit_form(page.find_form("/import/preview"))
    submit_successfully(import_client, page.find_form("/import/start"))
    import_client.open_page("/import")  # Waits for the import to finish.
    assert empty_workspace.imports()[0].audit.used.net_amount == 1 + 4


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("empty.csv", b""),
        ("header.csv", b"user,item\n"),
        ("a.xlsx", b"PK\3\4"),
        ("a.parquet", b"PAR1"),
        ("..", b"\0\1"),
    ],
)
def test_unreadable_upload_shows_an_error_without_the_server_path(import_client, file_name, content):
    page = upload_file(import_client, file_name, content)
    assert "error" in page.classes
    assert "limner-uploads" not in page.text


def test_invalid_read_option_never_causes_a_server_error(import_client):
    page = upload_file(import_client, "log.csv", b"user,item,time\na,x,2024-01-02 10:00\n")
    form = page.find_form("/import/preview")
    for field_name in dict(form.fields):
        for invalid_value in ("../x", "\0(好", "1"):
            assert import_client.submit_form(form, **{field_name: invalid_value}).status_code in (200, 400), field_name
