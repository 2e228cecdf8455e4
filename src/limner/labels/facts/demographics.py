"""Demographic labels. They are always imported, never inferred."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa

from limner.common.i18n import ContextMessage, Message
from limner.io.parsing.consent import CONSENT_LABEL
from limner.io.parsing.demographics import compute_age_bands, parse_dates, parse_genders, remove_placeholders
from limner.labels.base import Float64Array, LabelGroup, LabelResult, MetadataInput, Requirement
from limner.labels.evaluator import EvaluatorInput
from limner.labels.requirements import TIMES

demographic_labels = LabelGroup("fact", "who")

_IMPORTED_EVIDENCE = Message("as imported")


class DemographicColumn(NamedTuple):
    """A column of a users file or of the log, with one value per user."""

    name: str
    values: pa.Array


DemographicColumns = Mapping[str, DemographicColumn]
"""Keyed by demographic field, such as "gender", "birth" or "joined"."""


def _get_demographic_columns(evaluator: EvaluatorInput) -> DemographicColumns:
    return evaluator.demographics


_DemographicsInput = Annotated[DemographicColumns, _get_demographic_columns]


def _create_requirement(description: str, *fields: str) -> Requirement:
    return Requirement(Message("{column} in the log or a users file", column=description), roles=fields)


def _describe_sources(*columns: DemographicColumn | None) -> str:
    names = [column.name for column in columns if column]
    if len(names) == 1:
        return Message('From the column "{name}".', name=names[0])
    return Message('From the columns "{first}" and "{second}".', first=names[0], second=names[1])


@demographic_labels(
    "Gender",
    "性别",
    "text",
    _create_requirement(ContextMessage("requirement", "a gender column"), "gender"),
    definition=Message("As imported, with common spellings normalized to male and female."),
    evidence=_IMPORTED_EVIDENCE,
)
def gender(columns: _DemographicsInput) -> LabelResult:
    return LabelResult(parse_genders(columns["gender"].values), _describe_sources(columns["gender"]))


@demographic_labels(
    "Age band",
    "年龄段",
    "text",
    _create_requirement(ContextMessage("requirement", "an age or birth date column"), "age", "birth"),
    definition=Message(
        "Age on the as-of date: under 18, 18-24, then ten-year bands up to 65+. An imported band is kept unchanged."
    ),
    evidence=_IMPORTED_EVIDENCE,
)
def age_band(metadata: MetadataInput, columns: _DemographicsInput) -> LabelResult:
    ages = columns.get("age")
    birth_dates = columns.get("birth")
    as_of_date = metadata.as_of.date() if metadata.as_of else None
    bands = compute_age_bands(ages.values if ages else None, birth_dates.values if birth_dates else None, as_of_date)
    return LabelResult(bands, _describe_sources(ages, birth_dates))


def _get_imported_values(field: str, columns: _DemographicsInput) -> LabelResult:
    return LabelResult(remove_placeholders(columns[field].values), _describe_sources(columns[field]))


def _declare_imported_label(field: str, title_zh: str, column_description: str) -> None:
    demographic_labels(
        field.title(),
        title_zh,
        "text",
        _create_requirement(column_description, field),
        name=field,
        definition=Message("As imported."),
        evidence=_IMPORTED_EVIDENCE,
    )(partial(_get_imported_values, field))


_declare_imported_label("region", "地域", ContextMessage("requirement", "a region, province, city or country column"))
_declare_imported_label("income", "收入", ContextMessage("requirement", "an income column"))
_declare_imported_label("education", "学历", ContextMessage("requirement", "an education column"))
_declare_imported_label("occupation", "职业", ContextMessage("requirement", "an occupation column"))


@demographic_labels(
    "Marketing consent",
    "营销许可",
    "text",
    _create_requirement(ContextMessage("requirement", "a marketing consent column"), CONSENT_LABEL),
    definition=Message("Whether the user accepts marketing messages (yes or no), by their latest imported statement."),
    evidence=_IMPORTED_EVIDENCE,
)
def marketing_consent(columns: _DemographicsInput) -> LabelResult:
    return LabelResult(columns[CONSENT_LABEL].values)


@demographic_labels(
    "Tenure in days",
    "在网天数",
    "count",
    TIMES,
    definition=Message("Days since the first activity, or since the imported sign-up date if that is earlier."),
    evidence=[Message("signed up on {joined}"), Message("first active on {first_active}")],
)
def tenure_days(metadata: MetadataInput, first_active: Float64Array, columns: _DemographicsInput) -> LabelResult:
    if "joined" in columns:
        signup_dates = parse_dates(columns["joined"].values)
    else:
        signup_dates = pa.nulls(len(first_active), pa.date32())
    signup_days = np.asarray(signup_dates.cast(pa.int32()).cast(pa.float64()))
    tenure = metadata.as_of_day - np.fmin(first_active, signup_days)
    return LabelResult(np.where(tenure >= 0, tenure, np.nan), evidence={"joined": signup_dates})
