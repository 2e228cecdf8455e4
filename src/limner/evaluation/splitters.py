"""Splits a log into training and test events."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from limner.common.i18n import Message, Option, PluralMessage, Text
from limner.common.time_units import MICROSECONDS_PER_SECOND
from limner.data.events.as_of import count_events_by_day, infer_as_of
from limner.data.events.record import Events
from limner.data.interactions.encoded_events import MODEL_INPUT_ROLES, EncodedEvents
from limner.errors import InsufficientDataError, InvalidParameterError
from limner.kernels.csr import encode_pairs, is_in_sorted

MAX_FOLDS = 1_000

_MIN_FOLDS = 2
_MAX_HORIZON_DAYS = 36_500
_MISSING_TIME = np.iinfo(np.int64).min

# Values of `TrainTestSplit.fold_indices`.
_ONLY_FOLD = 0
_TRAIN_ONLY = -1
_UNUSED = -2


@dataclass(frozen=True)
class TrainTestSplit:
    """An assignment of events to test folds.

    Attributes:
        events: All events.
        fold_indices: For each event, the fold that tests on it, or `_TRAIN_ONLY`, or `_UNUSED`.
        fold_count: The number of folds.
        description: How the events were split, as a noun phrase.
        can_repeat: Whether a user-item pair can be in both the training and the test events.
    """

    events: EncodedEvents
    fold_indices: NDArray[np.integer]
    fold_count: int
    description: Text
    can_repeat: bool = False

    def iter_folds(self) -> Iterator[tuple[EncodedEvents, EncodedEvents]]:
        """Yield the training events and the test events of each fold."""
        for fold_index in range(self.fold_count):
            is_test = self.fold_indices == fold_index
            is_training = ~is_test & (self.fold_indices != _UNUSED)
            yield self.events.filter_events(is_training), self.events.filter_events(is_test)


def split_kfold(events: Events, fold_count: int, seed: int) -> TrainTestSplit:
    """Assign the user-item pairs at random to `fold_count` folds of equal size."""
    if not _MIN_FOLDS <= fold_count <= MAX_FOLDS:
        raise InvalidParameterError(
            Message(
                "{option} must be from {minimum:,} to {maximum:,}, not {value}.",
                option=Option("folds"),
                minimum=_MIN_FOLDS,
                maximum=MAX_FOLDS,
                value=fold_count,
            ),
            hint=Message("For a single split, use {option}.", option=Option("split", "holdout")),
            parameter="folds",
            value=fold_count,
        )
    encoded_events = EncodedEvents.from_events(events)
    pair_positions, _ = _shuffle_pairs(encoded_events, seed)
    fold_indices = np.where(encoded_events.item_codes < 0, _TRAIN_ONLY, pair_positions % fold_count).astype(np.int16)
    description = Message("{count}-fold cross-validation on user-item pairs, seed {seed}", count=fold_count, seed=seed)
    return TrainTestSplit(encoded_events, fold_indices, fold_count, description)


def split_holdout(events: Events, test_fraction: float, seed: int) -> TrainTestSplit:
    """Hold out a random `test_fraction` of the user-item pairs."""
    encoded_events = EncodedEvents.from_events(events)
    pair_positions, pair_count = _shuffle_pairs(encoded_events, seed)
    is_test = (encoded_events.item_codes >= 0) & (pair_positions < round(test_fraction * pair_count))
    description = Message("{fraction:.0%} of user-item pairs held out, seed {seed}", fraction=test_fraction, seed=seed)
    return TrainTestSplit(
        encoded_events, np.where(is_test, _ONLY_FOLD, _TRAIN_ONLY), fold_count=1, description=description
    )


def split_by_time(
    events: Events, cutoff: datetime | None, horizon_days: int | None, test_fraction: float
) -> TrainTestSplit:
    """Train on the events before a cutoff, and test on those from the cutoff on.

    Args:
        events: The log.
        cutoff: By default it is `horizon_days` before the end of the log.
        horizon_days: The length of the test period. By default the test period lasts until the end of the log.
        test_fraction: The fraction of the events to test on, if both `cutoff` and `horizon_days` are None.
    """
    encoded_events = EncodedEvents.from_events(events)
    times_us = encoded_events.times_us
    if times_us is None:
        raise InsufficientDataError(
            Message("A temporal split needs timestamps, and this log has none."),
            hint=Message(
                "Use {kfold_option} or {holdout_option}.",
                kfold_option=Option("split", "kfold"),
                holdout_option=Option("split", "holdout"),
            ),
            parameter="split",
            value="time",
        )
    if horizon_days is not None and not 1 <= horizon_days <= _MAX_HORIZON_DAYS:
        message = Message(
            "{option} must be from 1 to {maximum:,} days, not {value}.",
            option=Option("horizon"),
            maximum=_MAX_HORIZON_DAYS,
            value=horizon_days,
        )
        raise InvalidParameterError(message, parameter="horizon", value=horizon_days)

    if cutoff is None and horizon_days is not None:
        cutoff = infer_as_of(count_events_by_day(events), events.timezone) - timedelta(days=horizon_days)
    elif cutoff is None:
        cutoff_us = int(np.quantile(times_us[times_us > _MISSING_TIME], 1 - test_fraction, method="higher"))
        cutoff = pa.scalar(cutoff_us, events.table["time"].type).as_py()
    cutoff = cutoff.astimezone(ZoneInfo(events.timezone))
    fold_indices = np.where(times_us < _to_microseconds(cutoff), _TRAIN_ONLY, _ONLY_FOLD)
    if horizon_days is not None:
        fold_indices[times_us >= _to_microseconds(cutoff + timedelta(days=horizon_days))] = _UNUSED
    description = _describe_temporal_split(cutoff, horizon_days)
    return TrainTestSplit(encoded_events, fold_indices, fold_count=1, description=description, can_repeat=True)


def split_with_test_set(train: Events, test: Events) -> TrainTestSplit:
    """Train on all of `train`, and test on all of `test`."""
    for role in ("user", "item"):
        if not (train.has_role(role) and test.has_role(role)):
            raise InsufficientDataError(
                Message('The log and the test file both need a column with the role "{role}".', role=role),
                hint=Message("Specify it with {option}.", option=Option("columns", {role: "NAME"})),
            )
    tables = [_select_model_columns(train), _select_model_columns(test)]
    combined_events = replace(train, table=pa.concat_tables(tables, promote_options="default"))
    encoded_events = EncodedEvents.from_events(combined_events)
    # Encoding drops the rows without a user.
    train_size, test_size = (len(table) - table["user"].null_count for table in tables)
    pair_keys = encode_pairs(encoded_events.user_codes, encoded_events.item_codes)
    train_keys = pair_keys[:train_size]
    test_keys = pair_keys[train_size:]
    has_item = test_keys >= 0  # The item code -1 makes the whole key negative.
    can_repeat = bool(is_in_sorted(test_keys[has_item], np.sort(train_keys)).any())
    fold_indices = np.repeat([_TRAIN_ONLY, _ONLY_FOLD], [train_size, test_size])
    return TrainTestSplit(
        encoded_events, fold_indices, fold_count=1, description=Message("the given test set"), can_repeat=can_repeat
    )


def _select_model_columns(events: Events) -> pa.Table:
    return events.table.select([role for role in MODEL_INPUT_ROLES if events.has_role(role)])


def _describe_temporal_split(cutoff: datetime, horizon_days: int | None) -> Message:
    cutoff_text = f"{cutoff:%Y-%m-%d %H:%M}"
    if horizon_days is None:
        return Message("a temporal split at {cutoff}, tested on all later events", cutoff=cutoff_text)
    return PluralMessage(
        "a temporal split at {cutoff}, tested on the next {count} day",
        "a temporal split at {cutoff}, tested on the next {count} days",
        cutoff=cutoff_text,
        count=horizon_days,
    )


def _shuffle_pairs(events: EncodedEvents, seed: int) -> tuple[NDArray[np.int64], int]:
    """Return the position of each event's user-item pair in a random permutation, and the number of pairs.

    All events of a pair get the same position. The pairs are permuted from the order of their ids, so the result does
    not depend on the order of the rows.
    """
    if seed < 0:
        message = Message("{option} must be 0 or more, not {value}.", option=Option("seed"), value=seed)
        raise InvalidParameterError(message, parameter="seed", value=seed)
    has_item = events.item_codes >= 0
    pair_keys, event_pairs = np.unique(
        encode_pairs(events.user_codes[has_item], events.item_codes[has_item]), return_inverse=True
    )
    positions = np.zeros(len(has_item), np.int64)
    positions[has_item] = np.random.default_rng(seed).permutation(len(pair_keys))[event_pairs]
    return positions, len(pair_keys)


def _to_microseconds(timestamp: datetime) -> int:
    return round(timestamp.timestamp() * MICROSECONDS_PER_SECOND)
