"""Model files of format 1 still load, and the current code writes the same stored names.

`generate_model_files.py` wrote the fixtures. These tests use only the public API.
"""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pytest

import limner

FIXTURE_DIRECTORY = Path(__file__).parent / "model-format-1"
FIXTURE_NAMES = sorted(path.stem for path in FIXTURE_DIRECTORY.glob("*.json"))
RELEASED_MODEL_COUNT = 17


def extract_model_file(fixture_name, output_directory):
    model_path = output_directory / f"{fixture_name}.arrow"
    model_path.write_bytes(gzip.decompress((FIXTURE_DIRECTORY / f"{fixture_name}.arrow.gz").read_bytes()))
    return model_path


def approximate_floats(value):
    """Wrap every float in nested lists and dicts in `pytest.approx`, since BLAS builds round differently."""
    if isinstance(value, float):
        return pytest.approx(value, rel=1e-3, abs=1e-5)
    if isinstance(value, list):
        return [approximate_floats(element) for element in value]
    if isinstance(value, dict):
        return {key: approximate_floats(element) for key, element in value.items()}
    return value


def assert_expected_recommendations(model, fixture_name):
    for case in json.loads((FIXTURE_DIRECTORY / f"{fixture_name}.json").read_text()):
        assert model.recommend(**case["request"]).to_pylist() == approximate_floats(case["expected"])


def read_stored_names(model_path):
    """Return the header keys, parameters, value names and array types of a model file."""
    schema = pa.ipc.open_file(model_path).schema
    header = json.loads(schema.metadata[b"limner"])
    array_types = {field.name: field.type for field in schema}
    aliased_array_types = {alias: array_types[target] for alias, target in header["same"].items()}
    selection = json.loads(header["values"].get(".learned.choice", "{}"))
    return {
        "header_keys": set(header),
        "format": header["format"],
        "model": header["model"],
        "params": header["params"],
        "value_names": set(header["values"]),
        "array_types": array_types | aliased_array_types,
        "selection_keys": set(selection) - {"_messages"},  # Translation ids were added later, and are optional.
        "trial_keys": {key for trial in selection.get("sources", []) for key in trial},
    }


def test_fixtures_cover_every_released_model():
    assert len(set(FIXTURE_NAMES) & set(limner.models.MODELS)) == RELEASED_MODEL_COUNT


@pytest.mark.parametrize("fixture_name", FIXTURE_NAMES)
def test_released_file_gives_expected_recommendations(fixture_name, tmp_path):
    model = limner.models.load(extract_model_file(fixture_name, tmp_path))
    assert_expected_recommendations(model, fixture_name)


@pytest.mark.parametrize("fixture_name", FIXTURE_NAMES)
def test_saved_file_has_released_stored_names(fixture_name, tmp_path):
    released_path = extract_model_file(fixture_name, tmp_path)
    model = limner.models.load(released_path)
    if fixture_name != "auto-ranker":  # The fixture log is too small to train a ranker, so this one is saved as loaded.
        model.fit(FIXTURE_DIRECTORY / "log.parquet")
    saved_path = tmp_path / "saved.arrow"
    model.save(saved_path)
    assert read_stored_names(saved_path) == read_stored_names(released_path)
    assert_expected_recommendations(limner.models.load(saved_path), fixture_name)
