"""Validation of single values. Each error names the option, its range and its value."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from aipw_theory.exceptions import InputError
from aipw_theory.utils.arrays import Array

MAX_INTEGER = 10**15  # a float holds every integer up to this exactly


def quote_option(name: str) -> str:
    """Return `name` between backticks if it is an option's name, and unchanged if it is a description."""
    return f"`{name}`" if name.isidentifier() else name


def check_numbers(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: bool = False,
    below: bool = False,
    infinite: bool = False,
) -> Array:
    """Return `value` as an array of floats from `low` to `high`. `above` and `below` exclude those ends."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "bcmM" or value is None:
            raise TypeError
        array = array.astype(float)
    except TypeError, ValueError, OverflowError:
        raise InputError(f"{quote_option(name)} must be a number; got {value!r:.60}.") from None
    if array.size == 0:
        return array
    extremes = (float(array),) if array.ndim == 0 else (float(array.min()), float(array.max()))
    for x in extremes:
        is_inside = (low < x if above else low <= x) and (x < high if below else x <= high)
        if not is_inside or not (infinite or math.isfinite(x)):
            ends = {"above" if above else "at least": low, "below" if below else "at most": high}
            limits = [f"{word} {end:g}" for word, end in ends.items() if math.isfinite(end)]
            kind = "" if limits and math.isfinite(x) else "a number " if infinite else "a finite number "
            raise InputError(
                f"{quote_option(name)} must be {(kind + ' and '.join(limits)).strip()}; got {x:.10g}.",
                limit=None if is_inside or math.isnan(x) else low if x <= low else high,
            )
    return array


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, **ends: bool
) -> float:
    """Return `value` as one float, checked as by `check_numbers`."""
    array = check_numbers(name, value, low, high, **ends)
    if array.ndim:
        raise InputError(f"{quote_option(name)} must be a single number here, not an array.")
    return float(array)


def check_integer(name: str, value: Any, low: int = 1, high: int = MAX_INTEGER) -> int:
    """Return `value` as an integer from `low` to `high`."""
    number = check_number(name, value)
    if not (number.is_integer() and low <= number <= high):
        raise InputError(
            f"{quote_option(name)} must be a whole number from {low:,} to {high:,}; got {number:.10g}."
        )
    return int(number)


def check_bool(name: str, value: Any) -> bool:
    """Return `value` if it is True or False. Other truthy and falsy values are errors."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{quote_option(name)} must be True or False; got {value!r:.60}.")
    return bool(value)


def check_choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """Return `value` if it is one of the `allowed` strings."""
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{quote_option(name)} must be one of {', '.join(allowed)}; got {value!r:.60}.")
    return value


def check_exclusive(options: Mapping[str, Any], *names: str) -> None:
    """Raise `InputError` if `options` has a value for more than one of `names`."""
    present = [quote_option(name) for name in names if options.get(name) is not None]
    if len(present) > 1:
        raise InputError(f"{' and '.join(present)} conflict. Give only one of them.")
