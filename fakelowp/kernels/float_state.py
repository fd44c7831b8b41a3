"""Shields NumPy's operations from the caller's floating-point state."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _is_default(normal: float = sys.float_info.min, tiny: float = 2.0**-60) -> bool:
    return normal / 2 * 2 == normal and 1 + tiny == 1 == 1 - tiny


def ieee_defaults(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Runs `function` with nearest-even rounding and subnormals, and without NumPy's warnings:
    overflow and NaN are results here."""
    quiet = np.errstate(all="ignore")(function)

    @wraps(function)
    def shielded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if _is_default():
            return quiet(*args, **kwargs)
        try:
            from fakelowp._native import swap_float_state
        except ImportError:
            raise FloatingPointError(
                "this thread flushes subnormals or does not round to nearest, probably after"
                " torch.set_flush_denormal(True); undo that, or install fakelowp's extension"
            ) from None
        saved = swap_float_state(None)
        try:
            return quiet(*args, **kwargs)
        finally:
            swap_float_state(saved)

    return shielded
