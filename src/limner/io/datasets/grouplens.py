"""Downloads the MovieLens and HetRec datasets from GroupLens. Each archive's README has its terms of use."""

import logging
import os
import shutil
import sys
import zipfile
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from limner.common.i18n import Message
from limner.errors import ConflictError, InvalidInputError, create_unknown_name_error

GROUPLENS_URL = "https://files.grouplens.org/datasets"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupLensDataset:
    """A downloadable dataset.

    Attributes:
        archive_path: The path of its zip archive, relative to `GROUPLENS_URL`.
        log_path: The path of the event log within the archive.
        description: One line for the list of datasets.
    """

    archive_path: str
    log_path: str
    description: str


DATASETS = {
    "ml-100k": GroupLensDataset("movielens/ml-100k.zip", "ml-100k/u.data", Message("100,000 movie ratings")),
    "ml-1m": GroupLensDataset("movielens/ml-1m.zip", "ml-1m/ratings.dat", Message("1 million movie ratings")),
    "ml-10m": GroupLensDataset(
        "movielens/ml-10m.zip", "ml-10M100K/ratings.dat", Message("10 million movie ratings, with tags")
    ),
    "ml-25m": GroupLensDataset(
        "movielens/ml-25m.zip", "ml-25m/ratings.csv", Message("25 million movie ratings, with tags")
    ),
    "ml-latest-small": GroupLensDataset(
        "movielens/ml-latest-small.zip",
        "ml-latest-small/ratings.csv",
        Message("100,000 recent movie ratings, with tags"),
    ),
    "lastfm-2k": GroupLensDataset(
        "hetrec2011/hetrec2011-lastfm-2k.zip", "user_taggedartists.dat", Message("tags on artists (HetRec 2011)")
    ),
    "delicious-2k": GroupLensDataset(
        "hetrec2011/hetrec2011-delicious-2k.zip",
        "user_taggedbookmarks-timestamps.dat",
        Message("tags on bookmarks (HetRec 2011)"),
    ),
}


def fetch_dataset(name: str, output_directory: str | PathLike[str] | None = None) -> Path:
    """Download and extract a dataset unless it is already present, and return the path of its event log.

    The environment variable `LIMNER_GROUPLENS_URL` selects a mirror.

    Args:
        name: A key of `DATASETS`.
        output_directory: The directory in which the subdirectory `name` is created. By default, the user's cache.

    Raises:
        ConflictError: If the subdirectory exists and does not contain the log.
        InvalidInputError: If the download fails.
    """
    import pooch  # Slow to import.

    if name not in DATASETS:
        raise create_unknown_name_error(Message("dataset"), name, DATASETS, parameter="name")
    dataset = DATASETS[name]
    parent_directory = Path(output_directory or pooch.os_cache("limner")).expanduser()
    dataset_directory = parent_directory / name
    log_path = dataset_directory / Path(dataset.log_path).name
    if log_path.is_file():
        return log_path
    if dataset_directory.exists():
        raise ConflictError(
            Message(
                "{directory} already exists and does not contain {file}.",
                directory=str(dataset_directory),
                file=log_path.name,
            ),
            hint=Message("Move it, or specify another output directory."),
        )

    base_url = os.environ.get("LIMNER_GROUPLENS_URL", GROUPLENS_URL).rstrip("/")
    url = f"{base_url}/{dataset.archive_path}"
    logger.info(Message("Downloading {url}. The GroupLens terms of use are in the README of the archive.", url=url))
    parent_directory.mkdir(parents=True, exist_ok=True)
    # Extracting beside the destination lets one rename publish the complete dataset.
    with TemporaryDirectory(dir=parent_directory, prefix=".download-") as temporary_directory:
        archive_path = Path(temporary_directory, "archive.zip")
        extracted_directory = Path(temporary_directory, "extracted")
        try:
            pooch.HTTPDownloader(progressbar=sys.stderr.isatty())(url, archive_path, None)
            shutil.unpack_archive(archive_path, extracted_directory)
        except (OSError, zipfile.BadZipFile) as error:
            raise InvalidInputError(
                Message("{url} could not be downloaded ({cause}).", url=url, cause=str(error)),
                hint=Message("Check the network connection and try again."),
            ) from None
        extracted_log_path = extracted_directory / dataset.log_path
        if not extracted_log_path.is_file():
            raise InvalidInputError(Message("{url} does not contain {file}.", url=url, file=dataset.log_path))
        extracted_log_path.parent.rename(dataset_directory)
    return log_path
