"""Checks that the records apply to their own fields."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from fakelowp._messages import unknown


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def real_number(name: str, value: object) -> float:
    """Every NaN is one object, so that tables which hold it can be equal."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        return math.nan if math.isnan(value) else float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def check_integer(record: object, field: str, low: int, high: int) -> None:
    settle(record, field, whole_number(field, getattr(record, field), low, high))


def check_type(record: object, kind: type, *fields: str) -> None:
    for field in fields:
        if not isinstance(value := getattr(record, field), kind):
            raise TypeError(f"{field} must be a {kind.__name__}, not {value!r}")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise unknown(name, value, choices)
    return value.lower()


def check_choice(record: object, field: str, choices: Collection[str]) -> None:
    settle(record, field, one_of(field, getattr(record, field), choices))


def check_name_list(record: object, field: str) -> None:
    names = getattr(record, field)
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{field} must be a list of names, not {names!r}")
    settle(record, field, tuple(name.lower() for name in names))


def settle(record: object, field: str, value: object) -> None:
    """Gives a field of a frozen record its canonical value, during construction."""
    object.__setattr__(record, field, value)
