"""Determines the currency of each order line, and converts amounts to the one currency of a workspace."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Option, Text, join_lines, join_list
from limner.data.events.read_options import ReadOptions
from limner.data.identity.in_memory import get_string_buffers
from limner.errors import InvalidInputError, InvalidParameterError
from limner.io.columns import BoolArray, combine_chunks, find_present_values, map_distinct_values
from limner.io.parsing.currency_symbols import (
    can_be_same_currency,
    find_currency_codes,
    is_single_currency,
    normalize_currency,
)
from limner.io.parsing.numbers import PAID_ROLES, Float64Array, extract_currency_symbols
from limner.io.schema.money_headers import parse_money_header
from limner.io.schema.roles import RoleMapping
from limner.io.sources.source import RowSource


class CurrencyConverter:
    """Computes the factor that converts the amounts of each row.

    The currency of a row is the first that is stated by: a code in the header of its amount, the currency column, a
    symbol beside the amount, the `currency` option, a symbol in the header, and the source profile. A row that states
    none is in the currency of the workspace.

    Args:
        source: The log.
        roles: Its roles.
        options: The `currency` and `exchange_rates` options.
        workspace_currency: The currency of the amounts that the workspace already has, if it is known.
        profile_currency: The currency that the source profile declares.
        has_minor_units: Whether amounts are in the smallest unit of their currency, such as cents.

    Attributes:
        currency: The currency of the converted amounts, or None if nothing states one.
    """

    def __init__(
        self,
        source: RowSource,
        roles: RoleMapping,
        options: ReadOptions,
        workspace_currency: str | None,
        profile_currency: str | None,
        has_minor_units: bool,
    ) -> None:
        self._source = source
        self._amount_columns = [roles[role][0] for role in PAID_ROLES if role in roles]
        self._currency_column = roles["currency"][0] if "currency" in roles else None
        self._has_minor_units = has_minor_units
        self._rates = {normalize_currency(name): rate for name, rate in options.exchange_rates.items()}
        self._explicit_currency = normalize_currency(options.currency) if options.currency else None
        self._declared_currencies = list(filter(None, [self._explicit_currency, profile_currency]))

        if options.currency and not find_currency_codes(options.currency):
            raise InvalidParameterError(
                Message('There is no currency "{currency}".', currency=options.currency),
                hint=Message("Specify an ISO 4217 code, such as CNY, USD or EUR."),
                parameter="currency",
                value=options.currency,
            )
        header_currency = parse_money_header(self._amount_columns[0]).currency if self._amount_columns else None
        self._fixed_currency = header_currency if header_currency and is_single_currency(header_currency) else None
        self._default_currency = self._explicit_currency or header_currency or profile_currency
        self.currency = normalize_currency(workspace_currency) if workspace_currency else None
        self._is_currency_stored = self.currency is not None
        if self._amount_columns:
            self._first_currencies = self._list_currencies(source.first_table)
            self.currency = self._select_currency(self._first_currencies)
            self._check_rates(self._first_currencies)

    def compute_factors(self, table: pa.Table, is_accepted: BoolArray) -> Float64Array | float:
        """Return the factor of each raw row, or one factor for all.

        Raises:
            InvalidInputError: If an accepted row has an amount in a currency without an exchange rate.
        """
        if not self._amount_columns:
            return 1.0
        row_currencies = self._read_currencies(table)
        if row_currencies is None:
            return self._get_factor(self._refine_currency(self._fixed_currency))
        currencies = self._list_currencies(table.filter(is_accepted) if not is_accepted.all() else table)
        if currencies and self.currency is None:
            # The first batch states no currency. Every thread and executor then finds the same one in this way.
            later_currencies = (self._list_currencies(batch.table) for batch in self._source.iter_batches())
            self.currency = self._select_currency(next(filter(None, later_currencies)))
        self._check_rates(currencies)
        encoded = pc.dictionary_encode(row_currencies, null_encoding="encode")
        factors = [self._get_factor(self._refine_currency(name)) for name in encoded.dictionary.to_pylist()]
        return np.asarray(np.take(np.array(factors, float), encoded.indices))

    def get_notes(self) -> list[Text]:
        """Return an audit note with the exchange rates."""
        rates = [
            Message("1 {name} = {rate} {currency}", name=name, rate=str(rate), currency=self.currency)
            for name, rate in self._rates.items()
            if self.currency and not can_be_same_currency(name, self.currency)
        ]
        return [Message("Exchange rates: {rates}.", rates=join_list(rates))] if rates else []

    def _read_currencies(self, table: pa.Table) -> pa.Array | None:
        """Return the currency that each row states itself, or None if no row can."""
        if self._fixed_currency:
            return None
        amount_columns = (combine_chunks(table[column]) for column in self._amount_columns)
        candidates = [
            map_distinct_values(values, _extract_currencies).values
            for values in amount_columns
            if _may_contain_symbols(values)
        ]
        if self._currency_column:
            currency_column = combine_chunks(table[self._currency_column])
            candidates.insert(0, map_distinct_values(currency_column, _normalize_currencies).values)
        return pc.coalesce(*candidates) if candidates else None

    def _list_currencies(self, table: pa.Table) -> list[str]:
        """Return the currencies of the rows that have an amount, most frequent first."""
        row_currencies = self._read_currencies(table)
        names = [self._fixed_currency]
        if row_currencies is not None:
            has_amount = np.any([find_present_values(table[column]) for column in self._amount_columns], axis=0)
            is_header = pc.equal(row_currencies, (self._currency_column or "").upper()).fill_null(False)
            counts = pc.value_counts(row_currencies.filter(has_amount & ~np.asarray(is_header))).to_pylist()
            names = [entry["values"] for entry in sorted(counts, key=lambda entry: -entry["counts"])]
        return list(filter(None, dict.fromkeys(map(self._refine_currency, names))))

    def _refine_currency(self, name: str | None) -> str | None:
        """Apply the default to a missing currency, and resolve a symbol such as "$" by the declared currencies."""
        name = name or self._default_currency
        if name is None or is_single_currency(name):
            return name
        return next(filter(partial(can_be_same_currency, name), self._declared_currencies), name)

    def _select_currency(self, currencies: list[str]) -> str | None:
        """Return the currency to convert to: that of the workspace, or else the one that has no exchange rate."""
        unconverted = [name for name in currencies if name not in self._rates]
        currency = self.currency or self._explicit_currency or next(iter(unconverted or currencies), None)
        if currency is None or is_single_currency(currency):
            return currency
        codes = [self._explicit_currency, *(name for name in unconverted if not _contrasts_with(currency, name))]
        return next(
            (code for code in codes if code and is_single_currency(code) and can_be_same_currency(code, currency)),
            currency,
        )

    def _needs_conversion(self, name: str) -> bool:
        if self.currency is None or name == self.currency:
            return False
        if is_single_currency(name) or not can_be_same_currency(name, self.currency):
            return True
        # In a workspace in HKD, "$" is HKD, unless the same file also has "HK$".
        return self.currency in self._first_currencies and _contrasts_with(name, self.currency)

    def _get_factor(self, name: str | None) -> float:
        factor = self._rates.get(name, 1.0) if name and self._needs_conversion(name) else 1.0
        if not self._has_minor_units:
            return factor
        from babel.numbers import get_currency_precision

        return float(factor / 10 ** get_currency_precision(name or self.currency or ""))

    def _check_rates(self, currencies: list[str]) -> None:
        missing = [name for name in currencies if self._needs_conversion(name) and name not in self._rates]
        if not missing:
            return
        column = self._amount_columns[0] if self._fixed_currency else self._currency_column or self._amount_columns[0]
        if self._is_currency_stored:
            template = Message(
                '{source}: column "{column}" has amounts in {currencies}, but the currency of the workspace is '
                "{currency}, so they cannot be summed."
            )
        else:
            template = Message(
                '{source}: column "{column}" has amounts in {currencies} besides {currency}. '
                "Amounts in more than one currency cannot be summed."
            )
        example = Option("exchange_rates", dict.fromkeys(missing, "RATE"), is_example=True)
        hints = [
            Message(
                "Specify the value of one unit of each in {currency}: {option}", currency=self.currency, option=example
            )
        ]
        names = [*missing, self.currency or ""]
        same_codes = [
            name
            for name in names
            if is_single_currency(name) and all(can_be_same_currency(name, other) for other in names)
        ]
        hints += [
            Message("If they are all the same currency, specify {option}", option=Option("currency", code))
            for code in same_codes
        ]
        raise InvalidInputError(
            template.with_arguments(
                source=self._source.name, column=column, currencies=join_list(missing, "and"), currency=self.currency
            ),
            hint=join_lines(*hints),
            parameter="exchange_rates",
            value=missing,
        )


def _contrasts_with(symbol: str, currency: str) -> bool:
    """Return whether `currency` is a dollar that is spelled out to tell it from a bare "$", as "HK$" is."""
    return symbol == "$" and currency not in ("$", "USD")


def _extract_currencies(amounts: pa.Array) -> pa.Array:
    symbols = pc.dictionary_encode(extract_currency_symbols(amounts))
    return _normalize_currencies(symbols.dictionary).take(symbols.indices)


def _normalize_currencies(names: pa.Array) -> pa.Array:
    return pa.array([name and normalize_currency(name) for name in names.to_pylist()], pa.string())


def _may_contain_symbols(values: pa.Array) -> bool:
    """Scan the bytes of a text column. Every symbol but "$" has a byte above the digits."""
    if values.type != pa.string():
        return not (pa.types.is_primitive(values.type) or pa.types.is_decimal(values.type))
    offsets, data = get_string_buffers(values)
    data = data[offsets[0] : offsets[-1]]
    return bool(data.max(initial=0) > ord("9") or (data == ord("$")).any())
