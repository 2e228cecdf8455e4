"""Finds the columns that a source profile names."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from limner.io.sources.source import RowSource

_UNIT_PATTERN = r"\((元|件|个|[¥$€£]|[a-z]{3})\)\s*$"  # Unlike "(Shipping)", these do not change the meaning.


@dataclass(frozen=True)
class Term:
    """A column, or the sum of one field over the JSON array in a column.

    Attributes:
        column: The name of the column in the source.
        array_path: The JSONPath of the summed values, if any.
        equal_columns: Two columns, if the term has a value only in the rows where they are equal.
    """

    column: str
    array_path: str | None = None
    equal_columns: tuple[str, str] | None = None


Expression = list[list[Term]]
"""Alternatives, of which each row takes the first that has a value. Each alternative is a sum."""


class HeaderIndex:
    """The columns of a source, by their paths. The path of a column that was not nested is its name."""

    def __init__(self, source: RowSource) -> None:
        nested_columns = set(source.column_paths.values())
        self._columns_by_path = {name: name for name in source.columns if name not in nested_columns}
        self._columns_by_path |= source.column_paths
        entries = list(reversed(self._columns_by_path.items()))  # The first of two equal keys wins.
        self._columns_by_key = {_fold_name(path, keeps_unit=False): column for path, column in entries}
        self._columns_by_key |= {_fold_name(path, keeps_unit=True): column for path, column in entries}

    def find_column(self, name: str, path_prefixes: Sequence[str] = ()) -> str | None:
        """Return the column at the path `name`, or else at that path under one of `path_prefixes`."""
        for path in (name, *(f"{prefix}.{name}" for prefix in path_prefixes if name)):
            if column := self._columns_by_path.get(path) or self._columns_by_key.get(_fold_name(path, keeps_unit=True)):
                return column
        return None

    def find_matching_columns(self, pattern: str) -> set[str]:
        """Return the columns whose path matches `pattern`, in which "*" is a wildcard."""
        if "*" not in pattern:
            return set(filter(None, [self.find_column(pattern)]))
        return {
            column for path, column in self._columns_by_path.items() if fnmatchcase(path.casefold(), pattern.casefold())
        }

    def resolve_expression(self, specification: str, path_prefixes: Sequence[str]) -> Expression:
        """Resolve "a+b|c". Missing columns are left out, and so is a sum whose first column is missing."""
        if specification in self._columns_by_path:
            return [[Term(self._columns_by_path[specification])]]
        expression: Expression = []
        for alternative in specification.split("|"):
            terms = [self._resolve_term(name.strip(), path_prefixes) for name in alternative.split("+")]
            if terms[0] and (present_terms := list(filter(None, terms))) not in expression:
                expression.append(present_terms)
        return expression

    def _resolve_term(self, name: str, path_prefixes: Sequence[str]) -> Term | None:
        name, _, condition = name.partition(" if ")
        column_name, brackets, field_path = name.partition("[]")
        column = self.find_column(column_name, path_prefixes)
        if column is None:
            return None
        if not brackets:
            return Term(column)
        left_name, _, right_name = condition.partition("=")
        left, right = (self.find_column(name.strip(), path_prefixes) for name in (left_name, right_name))
        return Term(column, "$[*]" + field_path.replace("[]", "[*]"), (left, right) if left and right else None)


def _fold_name(name: str, keeps_unit: bool) -> str:
    folded_name = unicodedata.normalize("NFKC", name).casefold()
    if not keeps_unit:
        folded_name = re.sub(_UNIT_PATTERN, "", folded_name)
    return re.sub(r"[^\w$]+|_", "", folded_name) or folded_name  # "$user_id" and "user_id" are different properties.
