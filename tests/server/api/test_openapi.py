"""The OpenAPI document and the Swagger UI page."""

import re
import subprocess
import sys


def test_generated_requests_conform_to_openapi_document(address):
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{address}/openapi.json"),
        *("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"),
        *("-H", "Authorization: Bearer admin-key"),
        *("--phases", "fuzzing", "--seed", "0", "--max-examples", "8", "--suppress-health-check", "all"),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"Selected: (\d+)/\1\s+Tested: \1", result.stdout), result.stdout


def test_operation_ids_do_not_depend_on_handler_names(http):
    paths = http.get("/openapi.json").json()["paths"]
    assert paths["/v1/events"]["post"]["operationId"] == "events_v1_events_post"
    assert paths["/v1/users/{id}"]["delete"]["operationId"] == "forget_v1_users__id__delete"


def test_docs_page_loads_only_local_assets(http):
    no_key = {"Authorization": ""}
    page = http.get("/docs", headers=no_key).text
    assert "//" not in page
    asset_paths = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert {http.get(path, headers=no_key).status_code for path in asset_paths} == {200}
    assert '"validatorUrl": null' in page
