"""Write the holdout split on which the reference results of the tag models were measured, as train.tsv and test.tsv.

Each (user, item) pair, in order of first appearance, gets one draw from `random.Random(100)`. It belongs to the test
set if the draw is below 0.2.
"""

import argparse
import random
from pathlib import Path

_SEED = 100
_TEST_FRACTION = 0.2


def write_reference_split(log_path, output_directory):
    """Split a tab-separated log whose first two columns are user and item, and return the paths of both files."""
    header, *lines = Path(log_path).read_bytes().splitlines(keepends=True)
    generator = random.Random(_SEED)
    is_test_pair = {}
    train_lines = [header]
    test_lines = [header]
    for line in lines:
        pair = tuple(line.split(b"\t")[:2])
        if pair not in is_test_pair:
            is_test_pair[pair] = generator.random() < _TEST_FRACTION
        if is_test_pair[pair]:
            test_lines.append(line)
        else:
            train_lines.append(line)
    output_directory.mkdir(parents=True, exist_ok=True)
    train_path = output_directory / "train.tsv"
    test_path = output_directory / "test.tsv"
    train_path.write_bytes(b"".join(train_lines))
    test_path.write_bytes(b"".join(test_lines))
    return train_path, test_path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", help="a HetRec file of users, items and tags")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    write_reference_split(arguments.log, arguments.output_directory)


if __name__ == "__main__":
    main()
