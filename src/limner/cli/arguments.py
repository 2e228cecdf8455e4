"""Parses the values of command-line options."""

from pathlib import Path

from limner.errors import InvalidParameterError


def split_commas(arguments: list[str] | None) -> list[str]:
    """Return the values of an option that may be repeated or may list its values with commas."""
    values = ",".join(arguments or []).split(",")
    return [value.strip() for value in values if value.strip()]


def parse_key_values(flag: str, syntax: str, arguments: list[str] | None) -> dict[str, str]:
    """Parse the `KEY=VALUE` arguments of `flag`. `syntax`, such as "ROLE=NAME", is shown in errors."""
    values: dict[str, str] = {}
    for argument in arguments or []:
        key, separator, value = argument.partition("=")
        if not separator or not key:
            raise InvalidParameterError(f'{flag} must have the form {syntax}, but got "{argument}".')
        if values.setdefault(key, value) != value:
            raise InvalidParameterError(f'{flag} sets "{key}" twice: to "{values[key]}" and to "{value}".')
    return values


def parse_model_params(arguments: list[str] | None, effort: str | None) -> dict[str, str]:
    """Combine `--param` and `--effort` into model parameters."""
    params = parse_key_values("--param", "K=V", arguments)
    if effort:
        params["effort"] = effort
    return params


def parse_item_ids(arguments: list[str] | None) -> list[str] | None:
    """Parse comma-separated item ids, and `@FILE` arguments that name a file with one id per line."""
    if arguments is None:
        return None
    # An id may contain a comma, so such an argument also counts as one id.
    item_ids = [argument for argument in arguments if "," in argument]
    item_ids += split_commas(arguments)
    for argument in arguments:
        if argument.startswith("@"):
            path = Path(argument.removeprefix("@"))
            if not path.is_file():
                raise InvalidParameterError(f"{path}: there is no such file.")
            item_ids += path.read_text("utf-8-sig", errors="replace").splitlines()
    return item_ids


def parse_arm_weights(arguments: list[str] | None) -> dict[str, float]:
    """Parse the `ARM=WEIGHT` values of `--split`."""
    assignments = split_commas(arguments)
    weights = {}
    for assignment in assignments:
        # The last "=" is the separator, because an arm may be named "als factors=32".
        arm, _, weight = assignment.rpartition("=")
        if arm:
            weights[arm.strip()] = parse_number(weight.removesuffix("%"), "--split")
    if len(weights) < len(assignments):
        raise InvalidParameterError("--split takes ARM=WEIGHT once for each arm, such as control=90,new=10.")
    return weights


def parse_fraction(text: str, flag: str) -> float:
    """Parse "0.05" or "5%". A bare number above 1 is rejected, because "5" could mean 5% or 500%."""
    is_percentage = text.strip().endswith("%")
    value = parse_number(text.strip().removesuffix("%"), flag)
    if is_percentage:
        return value / 100
    if abs(value) > 1:
        raise InvalidParameterError(f"{flag} is {text}.", hint=f"Write a percentage with its sign: {text}%")
    return value


def parse_number(text: str, flag: str) -> float:
    """Parse the numeric value of `flag`."""
    try:
        return float(text)
    except ValueError:
        raise InvalidParameterError(f'{flag} must be a number, but got "{text}".') from None


def validate_row_limit(row_limit: int | None) -> None:
    """Raise unless the value of `-n` is absent or positive."""
    if row_limit is not None and row_limit < 1:
        raise InvalidParameterError(f"-n must be at least 1, but got {row_limit}.")
