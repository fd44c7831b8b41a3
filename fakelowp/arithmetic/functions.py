"""A device's elementary functions: tables, and formulas of exact steps."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, get_args

from fakelowp.arithmetic.fields import check_choice, check_integer, one_of, real_number, settle
from fakelowp.arithmetic.formats import BF16, FP16, FP32, Format, check_format
from fakelowp.arithmetic.formula_text import (
    FUNCTION_NAMES,
    FunctionName,
    checked_steps,
    parse_steps,
)

ACCURATE = "accurate"

Interpolation = Literal["linear", "nearest", "floor"]

CODES = 1 << 16
_MOST_ENTRIES = CODES + 1


@dataclass(frozen=True, kw_only=True)
class Table:
    """A function as a table of values at evenly spaced points, or at every code of 16 bits.

    Args:
        low: The first point.
        high: The last point.
        entries: The number of points, if the values are to be those of the accurate function.
        values: Or the values themselves.
        of: The function to sample; by default the one that the table stands for.
        format: What the values are rounded to.
        interpolation: "linear" between two entries, the "nearest" entry, or the "floor" one.
        below: The result for inputs below `low`; by default the first value.
        above: The result for inputs above `high`; by default the last value.
        key: In place of points: "fp16" or "bf16", whose code for the input indexes 65,536 `values`.

    Example: `fl.Table(low=-16, high=0, entries=257, format="fp16", below=0)`.
    """

    low: float | None = None
    high: float | None = None
    entries: int = 0
    values: tuple[float, ...] = ()
    of: FunctionName | None = None
    format: Format = FP32
    interpolation: Interpolation = "linear"
    below: float | None = None
    above: float | None = None
    key: Format | None = None

    def __post_init__(self) -> None:
        for name in "low", "high", "below", "above":
            if (value := getattr(self, name)) is not None:
                settle(self, name, real_number(name, value))
        if isinstance(self.values, str | Mapping) or not hasattr(self.values, "__len__"):
            raise TypeError(f"values must be a list of numbers, not {self.values!r}")
        settle(self, "values", tuple(real_number("each of values", x) for x in self.values))
        check_integer(self, "entries", 0, _MOST_ENTRIES)
        if self.of is not None:
            check_choice(self, "of", FUNCTION_NAMES)
        check_format(self, "format")
        check_choice(self, "interpolation", get_args(Interpolation))
        check_format(self, "key")
        if self.key is None:
            self._check_points()
        else:
            self._check_codes()

    def _check_points(self) -> None:
        if self.low is None or self.high is None:
            raise ValueError("low and high are needed, unless the table has a key")
        if not -FP32.max <= self.low < self.high <= FP32.max:
            raise ValueError(f"low must be below high, both finite; not {self.low} and {self.high}")
        if self.values and (self.of or self.entries not in (0, len(self.values))):
            raise ValueError("values are given, so leave out entries and of")
        if not 2 <= self.size <= _MOST_ENTRIES:
            raise ValueError(f"entries, or the number of values, must be from 2 to {_MOST_ENTRIES}")
        if not self.size / FP32.max < self.high - self.low <= FP32.max:
            raise ValueError("low and high are too close, or too far apart, for float32")

    def _check_codes(self) -> None:
        if self.key not in (FP16, BF16):
            raise ValueError(f"key must be fp16 or bf16, not {self.key}")
        for name in "low", "high", "below", "above", "of":
            if getattr(self, name) is not None:
                raise ValueError(f"{name} is not for a table that has a key")
        if len(self.values) != CODES:
            raise ValueError(f"values must hold one for each of {CODES} codes, not {self.size}")

    @property
    def size(self) -> int:
        return len(self.values) or self.entries

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A profile is hashed for each node, and the values can be many."""
        return hash((self.size, self.values[:: self.size // 16 + 1]))


@dataclass(frozen=True)
class Steps:
    """A function of `x` as a formula, each of whose operations is rounded to float32.

    The steps have Python's syntax, but are never run as Python. docs/devices.md lists what they
    may call.

    Args:
        steps: Each but the last is `name = expression`; the last gives the result.
        table: What `table(x)` looks up.

    Example: `fl.Steps(["y = round(rsqrt(x), 'bf16')", "y * (1.5 - 0.5 * x * y * y)"])`.
    """

    steps: Sequence[str]
    table: Table | None = None

    def __post_init__(self) -> None:
        settle(self, "steps", checked_steps(self.steps))
        if not isinstance(self.table, Table | None):
            raise TypeError(f"table must be an fl.Table, not {self.table!r}")
        self.parsed  # noqa: B018

    @cached_property
    def parsed(self) -> list[tuple[str, ast.expr]]:
        """Each step's name and expression."""
        return parse_steps(self.steps, ["x"], ["table"] if self.table else [])


# Text is "accurate", or the name that a Python function is registered under.
Function: TypeAlias = Table | Steps | str
Functions: TypeAlias = tuple[tuple[FunctionName, Function], ...]


def check_functions(record: object, field: str) -> None:
    """A mapping becomes sorted pairs, which can be hashed."""
    given = getattr(record, field)
    if not isinstance(given, Mapping | tuple):
        raise TypeError(f"{field} must map names to functions, not {given!r}")
    by_name = {}
    for name, function in dict(given).items():
        if not isinstance(function, Function):
            raise TypeError(
                f"{field}.{name} must be a Table, Steps, 'accurate' or the name of a registered"
                f" function, not {function!r}"
            )
        by_name[one_of(f"name in {field}:", name, FUNCTION_NAMES)] = function
    settle(record, field, tuple(sorted(by_name.items())))
