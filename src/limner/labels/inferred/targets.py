"""Finds the attribute that a label infers, and checks that it is categorical."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from limner.common.i18n import ContextMessage, Message
from limner.data.events.record import CONTEXT_PREFIX, OPT_OUT_ATTRIBUTE
from limner.data.events.spelling import fold_case
from limner.errors import InvalidParameterError, create_unknown_name_error
from limner.io.columns import combine_chunks
from limner.io.parsing.consent import CONSENT_LABEL
from limner.io.parsing.demographics import remove_placeholders
from limner.labels.base import Label
from limner.labels.evaluator import LabelEvaluator

MAX_DISTINCT_VALUES = 100
MAX_DISTINCT_NUMBERS = 25
"""An attribute with more different numbers is a quantity, such as an age, rather than a set of codes."""
UNKNOWN_CODE = -1

_DEMOGRAPHIC_LABELS = ("gender", "age_band", "region", "income", "education", "occupation")
_CODED_LABELS = ("region", "occupation")  # Their numbers are never quantities.
_NUMBER_PATTERN = r"^[-+]?\d[\d,.]*$"
_ID_COLUMNS = ("user", "email", "phone")


class Target(NamedTuple):
    """The supplied values of an attribute.

    Attributes:
        values: The distinct values, in ascending order.
        codes: For each user, an index into `values`, or `UNKNOWN_CODE`.
    """

    values: list[str]
    codes: NDArray[np.intp]


def validate_attribute_name(attribute: str, label_name: str, labels: Mapping[str, Label]) -> None:
    """Reject the names that are unsuitable in any log.

    Raises:
        InvalidParameterError: If `attribute` names an id, a consent, the label `label_name`, or one of `labels`
            that is not a demographic.
    """
    name = attribute.casefold()
    if name == label_name.casefold():
        message = Message('The label needs another name than its attribute, such as "predicted_{name}".', name=name)
        raise InvalidParameterError(message, parameter="name", value=label_name)
    if name in (CONSENT_LABEL, OPT_OUT_ATTRIBUTE):
        message = Message('"{name}" cannot be inferred: only users themselves can give consent.', name=attribute)
        raise InvalidParameterError(message, parameter="infer", value=attribute)
    if name in _ID_COLUMNS or (name in labels and name not in _DEMOGRAPHIC_LABELS):
        raise InvalidParameterError(
            Message('"{name}" cannot be inferred: it is an id or a computed label.', name=attribute),
            hint=Message("Specify an imported attribute with a few values, such as gender or age_band."),
            parameter="infer",
            value=attribute,
        )


def load_target(evaluator: LabelEvaluator, attribute: str) -> Target:
    """Encode the values of `attribute`. As in rules, values that differ only in letter case are the same.

    Raises:
        InvalidParameterError: If there is no such attribute, or it has too many values.
        LabelUnavailableError: If it is a demographic label that the log lacks.
    """
    column = remove_placeholders(_get_column(evaluator, attribute))
    spellings = column.unique().drop_null().sort()
    keys = fold_case(spellings)
    distinct_keys = keys.unique()
    is_numeric = pc.all(pc.match_substring_regex(distinct_keys, _NUMBER_PATTERN)).as_py()
    limit = MAX_DISTINCT_NUMBERS if is_numeric and attribute.casefold() not in _CODED_LABELS else MAX_DISTINCT_VALUES
    if len(distinct_keys) > limit:
        raise InvalidParameterError(
            Message(
                '"{name}" cannot be inferred: it has {count:,} different values, and the limit is {limit}.',
                name=attribute,
                count=len(distinct_keys),
                limit=limit,
            ),
            hint=Message("Import a column that groups them into bands, and infer that. For ages, infer age_band."),
            parameter="infer",
            value=attribute,
        )
    codes = pc.index_in(keys, distinct_keys).take(pc.index_in(column, spellings)).fill_null(UNKNOWN_CODE)
    return Target(spellings.take(pc.index_in(distinct_keys, keys)).to_pylist(), np.asarray(codes, np.intp))


def _get_column(evaluator: LabelEvaluator, attribute: str) -> pa.Array:
    if attribute.casefold() in _DEMOGRAPHIC_LABELS:
        return combine_chunks(evaluator.require_result(attribute.casefold()).values).cast(pa.string())
    attributes = evaluator.attributes
    assert attributes is not None
    names = [name for name in attributes.column_names if name not in _ID_COLUMNS]
    columns = [attributes[name] for name in names if name.casefold() == attribute.casefold()]
    if log_column := evaluator.demographics.get(CONTEXT_PREFIX + attribute.casefold()):
        columns.append(log_column.values)  # As for demographics, a users file takes precedence.
    if columns:
        return pc.coalesce(*(combine_chunks(column).cast(pa.string()) for column in columns))
    names += [name for name in _DEMOGRAPHIC_LABELS if name not in evaluator.missing_inputs]
    kind = ContextMessage("inferred attribute", "user attribute")
    raise create_unknown_name_error(kind, attribute, names or _DEMOGRAPHIC_LABELS, parameter="infer")
