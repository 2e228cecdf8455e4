"""Example event logs: public datasets from GroupLens, and a synthetic shop of any size."""

from limner.io.datasets.grouplens import DATASETS, fetch_dataset
from limner.io.datasets.synthetic import generate_shop_chunks, synthetic_shop, write_synthetic_shop

__all__ = ["DATASETS", "fetch_dataset", "generate_shop_chunks", "synthetic_shop", "write_synthetic_shop"]
