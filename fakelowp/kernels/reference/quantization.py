"""The extremes of an array's blocks, and its elements under the blocks' scales."""

from collections.abc import Callable, Sequence

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import Conversion, Mode
from fakelowp.kernels.protocol import Extreme, Quantizer
from fakelowp.kernels.reference.rounding import round

_WITHIN = -3, -1
_WHOLE: dict[Mode, Callable[[Array], Array]] = {
    "nearest_even": np.rint,
    "nearest_away": lambda x: np.trunc(x) + np.copysign(np.abs(np.modf(x)[0]) >= 0.5, x),
    "toward_zero": np.trunc,
    "up": np.ceil,
    "down": np.floor,
}


def block_extrema(x: Array, read: Conversion, wanted: Sequence[Extreme]) -> list[Floats]:
    x = round(x.astype(np.float32), read)

    def largest(values: Floats) -> Floats:
        return np.asarray(np.abs(values.max(_WITHIN, keepdims=True, initial=0)))

    def extreme(kind: Extreme) -> Floats:
        if kind == "low":  # -0 is below +0.
            return np.where(np.signbit(x).any(_WITHIN, keepdims=True), -largest(-x), largest(-x))
        return largest(np.abs(x) if kind == "amax" else x)

    return list(map(extreme, wanted))


def quantize(
    x: Array,
    read: Conversion,
    how: Quantizer,
    factor: Floats,
    zero: Floats | None = None,
    scale: Floats | None = None,
) -> Floats:
    y = round(x.astype(np.float32), read)
    y = round(y / factor if how.divides else y * factor, how.scaled)
    if isinstance(how.element, range):
        whole = _WHOLE[how.rounding](y)
        # Integers have one zero, which is +0.
        y = (whole if zero is None else whole + zero).clip(how.element[0], how.element[-1]) + 0
    else:
        to = Conversion(how.element, how.saturate, how.rounding)
        y = round(y if zero is None else y + zero, to)
    if scale is not None:
        y = (y if zero is None else y - zero) * scale
    return np.ascontiguousarray(y, np.float32)
