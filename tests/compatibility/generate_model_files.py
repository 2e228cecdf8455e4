"""Generate the fixtures in `model-format-1/`: one saved file per model, with its expected recommendations.

This script runs against commit f878413, which released model format 1, and not against the current code.
The fixtures stand for files that users already have, so never regenerate them to make a test pass.

    PYTHONPATH=CHECKOUT_OF_f878413/src python tests/compatibility/generate_model_files.py
"""

import gzip
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pyarrow.parquet as pq

import limner

OUTPUT_DIRECTORY = Path(__file__).parent / "model-format-1"
EVENT_COUNT = 500
RANKER_EVENT_COUNT = 40_000


def fit_models(log):
    """Return every registered model fitted on `log`, plus the variants that store different fields."""
    models = {name: limner.models.create(name).fit(log) for name in limner.models.MODELS}
    models["ease-sparse"] = limner.models.EASE(dense_items=0).fit(log)
    models["user-cf-weighted"] = limner.models.UserCF(k=5, weighted=True, half_life=30).fit(log)
    # A ranker needs more users than a small fixture has, so it is trained on a larger log with the same columns.
    selection = limner.models.Auto(repeats=True).fit(limner.datasets.synthetic_shop(RANKER_EVENT_COUNT)).choice
    assert selection.ranker
    with patch("limner.models.auto.model.choose", return_value=selection):
        models["auto-ranker"] = limner.models.Auto(repeats=True).fit(log)
    return models


def main():
    log = limner.datasets.synthetic_shop(EVENT_COUNT)
    pq.write_table(log, OUTPUT_DIRECTORY / "log.parquet", compression="zstd")
    users = log["user_id"].drop_null().unique().to_pylist()[:5]
    items = log["item_id"].drop_null().unique().to_pylist()[:3]
    requests = [
        {"users": [*users, "unknown-user"], "n": 5, "explain": True},
        {"users": users[:2], "n": 5, "repeats": False, "diversity": 0.5},
        {"history": items, "n": 5},
    ]
    for name, model in fit_models(log).items():
        with TemporaryDirectory() as temporary_directory:
            model_path = Path(temporary_directory) / "model.arrow"
            model.save(model_path)
            (OUTPUT_DIRECTORY / f"{name}.arrow.gz").write_bytes(gzip.compress(model_path.read_bytes(), mtime=0))
        cases = [{"request": request, "expected": model.recommend(**request).to_pylist()} for request in requests]
        (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(cases, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
