"""Tests for classifying events as positive or negative feedback."""

import pytest

import limner
from limner.data.events.feedback import compute_rating_midpoint
from limner.data.interactions.encoded_events import EncodedEvents

MIXED_FEEDBACK_ROWS = [
    "w,rate,2,2024-01-01",
    "x,rate,3,2024-01-01",
    "y,dislike,,2024-01-01",
    "z,impression,,2024-01-01",
]


def read_positive_and_seen_items(write_file, rows, **read_options):
    """Read `rows` as the events of one user, and return the positive and the seen item ids, each as one string."""
    log_path = write_file("user,item,action,rating,time\n" + "".join(f"a,{row}\n" for row in rows))
    interactions = EncodedEvents.from_events(limner.read_events(log_path, **read_options)).to_interactions()

    def join_item_ids(matrix):
        return "".join(interactions.items.ids.take(matrix.column_indices).to_pylist())

    return join_item_ids(interactions.histories.positive_items), join_item_ids(interactions.histories.seen_items)


@pytest.mark.parametrize(
    ("min_rating", "max_rating", "expected_midpoint"),
    [(1, 5, 3), (4, 5, 3), (0.5, 5, 2.75), (0, 1, 0.5), (1, 1, 1), (1, 10, 5.5), (0, 98, 50), (-10, 9, 0)],
)
def test_rating_midpoint_uses_smallest_common_scale(min_rating, max_rating, expected_midpoint):
    assert compute_rating_midpoint(min_rating, max_rating) == expected_midpoint


def test_negative_feedback_marks_item_seen_and_impression_does_not(write_file):
    assert read_positive_and_seen_items(write_file, MIXED_FEEDBACK_ROWS) == ("x", "wxy")


def test_feedback_any_treats_every_event_as_positive(write_file):
    assert read_positive_and_seen_items(write_file, MIXED_FEEDBACK_ROWS, feedback="any") == ("wxyz", "wxyz")


def test_only_later_decisive_event_overrides_negative_feedback(write_file):
    rows = [
        "x,purchase,,2024-01-01",
        "x,return,,2024-01-02",
        "x,view,,2024-01-03",
        "y,return,,2024-01-02",
        "y,purchase,,2024-01-03",
        "z,like,,2024-01-01",
        "z,dislike,,2024-01-01",
    ]
    assert read_positive_and_seen_items(write_file, rows) == ("y", "xyz")


def test_zero_weight_is_neutral_and_negative_weight_is_negative_feedback(write_file):
    model = limner.models.Popular().fit(write_file("user,item,weight\na,x,1\na,y,0\na,z,-5\nb,z,1\nc,w,1\n"))
    assert [(row["item"], row["score"]) for row in model.recommend(["c"]).to_pylist()] == [("x", 1), ("z", 1)]
    assert model.recommend(["a"], repeats=True)["item"].to_pylist() == ["w", "x"]


def test_dislike_without_timestamp_is_never_overridden(write_file):
    workspace = limner.Workspace("shop")
    workspace.ingest(write_file("user,item,action,date\na,x,buy,2024-01-01\na,y,buy,2024-01-01\n"))
    workspace.ingest(write_file("user,item,action\na,x,dislike\n"))
    workspace.build(model="buy-again")
    assert workspace.recommend(["a"])["item"].to_pylist() == ["y"]
