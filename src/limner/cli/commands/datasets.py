"""The command that downloads or generates a dataset."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from limner.cli.options import DEFAULT_COMMON_FLAGS, CommonFlags
from limner.cli.output import print_json, print_result, print_table

_SYNTHETIC_SHOP = "synthetic-shop"


def get_dataset(
    name: str | None = None,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    events: int = 200_000,
    seed: int = 0,
    common: CommonFlags = DEFAULT_COMMON_FLAGS,
) -> None:
    """List the datasets, or get one and print the path of its log.

    Args:
        name: A dataset to download from GroupLens, or synthetic-shop.
        output: The download directory (default: the user's cache), or the synthetic shop's .csv or .parquet file.
        events: The number of events in the synthetic shop.
        seed: The random seed of the synthetic shop.
    """
    from limner.io.datasets import DATASETS, fetch_dataset, write_synthetic_shop

    if name is None:
        descriptions: dict[str, str] = {key: dataset.description for key, dataset in DATASETS.items()}
        descriptions[_SYNTHETIC_SHOP] = "a synthetic shop log, generated locally at any size"
        if common.json:
            print_json(descriptions)
        else:
            print_table(["name", "description"], descriptions.items())
        return
    if name == _SYNTHETIC_SHOP:
        log_path = write_synthetic_shop(output or "synthetic-shop.csv", events, seed)
    else:
        log_path = fetch_dataset(name, output)
    print_result({"log": log_path}, str(log_path), common.json)
