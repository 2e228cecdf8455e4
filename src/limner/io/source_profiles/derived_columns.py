"""Computes the columns that a source profile derives from others."""

import re
from dataclasses import dataclass, replace
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message
from limner.errors import InvalidInputError
from limner.io.columns import cast_to_text, combine_chunks, flatten_to_text, normalize_text
from limner.io.parsing.numbers import ROUNDING_DECIMALS, assume_decimal_point, parse_numbers
from limner.io.source_profiles.header_index import Expression, Term
from limner.io.sources.source import RowBatch


@dataclass(frozen=True)
class ColumnDeriver:
    """Applies a profile's value rules to each batch, in the order of these attributes.

    Attributes:
        source_name: The name in messages.
        missing_values: For each column, the values to replace by null. "*" is a wildcard.
        expressions: The expression of each column to replace or add.
        user_and_cookie: The columns of these roles. A user id that equals the cookie is only that cookie.
    """

    source_name: str
    missing_values: dict[str, list[str]]
    expressions: dict[str, Expression]
    user_and_cookie: tuple[str, str] | None

    def derive_columns(self, batch: RowBatch) -> RowBatch:
        """Return `batch` with the derived columns."""
        columns = {name: combine_chunks(batch.table[name]) for name in batch.table.column_names}
        for name, values in self.missing_values.items():
            text = normalize_text(columns[name])
            pattern = "|".join(".*".join(map(re.escape, value.split("*"))) for value in values)
            columns[name] = pc.if_else(pc.match_substring_regex(text, f"^({pattern})$"), None, text)
        columns |= {
            name: self._evaluate_expression(expression, columns) for name, expression in self.expressions.items()
        }
        if self.user_and_cookie:
            user_ids, cookies = (cast_to_text(columns[name]) for name in self.user_and_cookie)
            is_cookie = pc.equal(user_ids, cookies).fill_null(False)
            columns[self.user_and_cookie[0]] = pc.if_else(is_cookie, None, user_ids)
        return replace(batch, table=pa.table(columns))

    def _evaluate_expression(self, expression: Expression, columns: dict[str, pa.Array]) -> pa.Array:
        if not is_arithmetic(expression):
            return pc.coalesce(*(normalize_text(flatten_to_text(columns[term.column])) for [term] in expression))
        sums = []
        for terms in expression:
            first_values, *other_values = (self._parse_term(term, columns) for term in terms)
            sums.append(reduce(pc.add, (values.fill_null(0) for values in other_values), first_values))
        return pc.round(pc.coalesce(*sums), ROUNDING_DECIMALS)

    def _parse_term(self, term: Term, columns: dict[str, pa.Array]) -> pa.Array:
        values = columns[term.column]
        if term.equal_columns:
            is_different = pc.not_equal(*(cast_to_text(columns[name]) for name in term.equal_columns))
            values = pc.if_else(is_different.fill_null(False), None, values)
        if term.array_path:
            return _sum_array_field(cast_to_text(values), term.array_path)
        numbers = parse_numbers(values, assume_decimal_point)
        if numbers.is_invalid.any():
            raise InvalidInputError(
                Message(
                    '{source}: column "{column}" contains "{value}", which is not a number.',
                    source=self.source_name,
                    column=term.column,
                    value=values.filter(numbers.is_invalid)[0].as_py(),
                )
            )
        return numbers.values


def is_arithmetic(expression: Expression) -> bool:
    """Return whether `expression` adds numbers, rather than only choosing among columns."""
    return any(len(terms) > 1 or terms[0].array_path for terms in expression)


def _sum_array_field(arrays: pa.Array, array_path: str) -> pa.Array:
    from limner.common import sql  # Imports DuckDB, which is slow.

    values = f"json_extract_string(if(json_valid(cell), cell, NULL), {sql.quote_literal(array_path)})"
    with sql.connect_duckdb() as connection:
        return sql.evaluate_expression(connection, arrays, f"list_sum(TRY_CAST({values} AS DOUBLE[]))")
