"""What a bound assumes about the inside of a kernel: its formats, functions and sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import ProfileLike, get_profile
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.arithmetic.fields import whole_number
from fakelowp.arithmetic.formats import FP32, Format, FormatLike, get_format
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.kernels import get_kernels, reference
from fakelowp.ops.api.arrays import to_declared
from fakelowp.ops.core.context import Context
from fakelowp.ops.standard.activations import SELU_ALPHA, SELU_GAMMA
from fakelowp.testing.bounds.intervals import DOUBLE_ROUNDOFF, Interval
from fakelowp.testing.bounds.limits import DEFAULT, Limits, get_limits
from fakelowp.testing.compare.bounds import Bound

# A kernel that keeps a running maximum is taken to rescale its sums at most once in so many terms.
SHORTEST_TILE = 16
# The functions of these sets of operators lie within the default limits.
_LIBRARIES = "torch-cpu.", "torch-cuda."
_GELU_CUBIC = 0.044715

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _elu(x: Array, alpha: float = 1) -> Array:
    return np.asarray(alpha * np.expm1(np.minimum(x, 0)) + np.maximum(x, 0))


EXACT: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    **{name: getattr(np, name) for name in ("tan", "asin", "acos", "atan", "sinh", "cosh")},
    **{name: getattr(np, name) for name in ("asinh", "acosh", "atanh")},
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sigmoid": _sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "elu": _elu,
    "celu": lambda x, alpha=1: np.where(x < 0, alpha * np.expm1(x / alpha), x),
    "selu": lambda x, alpha=SELU_ALPHA, gamma=SELU_GAMMA: gamma * _elu(x, alpha),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "silu": lambda x, alpha=1: x * _sigmoid(alpha * x),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + _GELU_CUBIC * x**3)),
}


def allowed(
    limits: Limits, name: str, format: Format, *operands: Array, **attributes: float
) -> Interval:
    """Where the function's result may lie, before it is rounded to `format`."""
    exact = np.asarray(EXACT[name](*operands, **attributes))
    limit = limits.of[name](operands[-1], exact, format)
    if not isinstance(limit, Interval):
        radius = limit + 8 * DOUBLE_ROUNDOFF * np.abs(exact)
        limit = Interval.around(exact, np.where(np.isinf(exact), 0, radius))
    low, high = limit
    if limits.flushes:
        low = np.where((low > 0) & (low < format.smallest_normal), 0, low)
        high = np.where((high < 0) & (high > -format.smallest_normal), 0, high)
    return Interval(low, high)


@dataclass(frozen=True)
class Precision:
    """`inner` is the format of the values inside the kernel. `depth` is the most additions that a
    term passes through; None allows any order."""

    numerics: Numerics
    limits: Limits = DEFAULT
    inner: Format = FP32
    depth: int | None = None

    @property
    def roundoff(self) -> float:
        """One operation's relative error. The last term is for rounding by way of float32."""
        return self.inner.eps / 2 + (0 if self.inner == FP32 else FP32.eps / 2)

    @property
    def underflow(self) -> float:
        """What one operation can lose at the bottom of the range. Many kernels flush in float32."""
        return max(self.inner.smallest_subnormal, FP32.smallest_normal)

    def read(self, x: Array) -> Array:
        return reference.round(np.asarray(x), self.numerics.load).astype(np.float64)

    def bound(self, result: Interval, source: str) -> Bound:
        write = self.numerics.storage
        return Bound(*result.stored(write), write.format, source=source)

    def approximates(self, *names: str) -> bool:
        """Whether the profile has a table or a formula of its own for any of these functions."""
        return any(
            name in names and not (isinstance(own, str) and own.startswith(_LIBRARIES))
            for name, own in self.numerics.functions
        )

    def function(self, name: str, x: Interval) -> Interval:
        """A monotonic function. The profile's own may stand in for the accurate one."""
        is_stated = name in self.limits.of and self.inner in self.limits.formats
        limits = self.limits if is_stated else DEFAULT
        at_low, at_high = (allowed(limits, name, self.inner, end) for end in x)
        result = at_low.joined(at_high)
        if self.approximates(name):
            ctx = Context(get_kernels("reference"), self.numerics)
            ends = reference.round(x.low, TO_FP32, "down"), reference.round(x.high, TO_FP32, "up")
            for end in ends:
                own = ctx.float32(end).apply(name).values.astype(np.float64)  # type: ignore[arg-type]
                result = result.joined(Interval(own, own).widened(4 * self.roundoff))
        return result

    def sum_error(self, terms: Array) -> Array:
        """Of the sums along the last axis, which stays. NaN where some order overflows.

        A kernel may scale the terms first, so no power of two is known. The k-th largest partial
        sum has at most n - k + 1 terms; it is within the sum of so many of the largest magnitudes.
        """
        length = terms.shape[-1]
        accumulator = self.numerics.for_sum(length, terms.size // max(length, 1)).sums.narrowest
        step = self.roundoff
        if accumulator.mantissa_bits < self.inner.mantissa_bits:
            step = accumulator.eps  # An order may round a partial sum once more as it joins.
        else:
            accumulator = self.inner

        sizes = -np.sort(-np.abs(terms))
        count, total = (x.sum(-1, keepdims=True) for x in (sizes != 0, sizes))
        peak = (total + np.abs(terms.sum(-1, keepdims=True))) / 2
        partial_sums = (np.minimum(sizes.cumsum(-1), peak) * (sizes != 0)).sum(-1, keepdims=True)
        depth = np.minimum(count, self.depth or length)
        lost = max(accumulator.smallest_subnormal, FP32.smallest_normal)
        error = (step * np.minimum(partial_sums, depth * total) + count * lost) * (
            1 + step
        ) ** depth
        error = error + length * DOUBLE_ROUNDOFF * total
        return np.where(peak + error <= accumulator.max, error, np.nan)


def precision_of(
    op_type: str,
    profile: ProfileLike,
    operands: dict[str, ArrayLike],
    limits: str | None = None,
    inner: FormatLike = "fp32",
    depth: int | None = None,
) -> Precision:
    """The Precision for a public function's arguments. `operands`' dtypes may choose formats."""
    chosen = get_profile(profile)
    dtypes = [to_declared(x, name, chosen).dtype for name, x in operands.items()]
    numerics = chosen.resolve(NodeLabels(op_type), dtypes)
    depth = None if depth is None else whole_number("depth", depth, 1, 2**62)
    return Precision(numerics, get_limits(limits), get_format(inner), depth)
