"""Bounds for functions of single elements."""

from typing import Any

import numpy as np

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.fields import one_of
from fakelowp.arithmetic.formats import FP32, HALF_DTYPE_OF
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.errors import Unsupported
from fakelowp.kernels import get_kernels
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.arrays import to_declared, to_floats
from fakelowp.ops.core.catalog import call
from fakelowp.ops.core.implementations.operators import find_implementation
from fakelowp.testing.bounds.intervals import Interval
from fakelowp.testing.bounds.limits import DEFAULT
from fakelowp.testing.bounds.precision import EXACT, Precision, allowed, precision_of
from fakelowp.testing.compare.bounds import Bound

_BINARY = "add", "sub", "mul", "div", "pow"
_GELUS = "gelu", "gelu_tanh"
# Kernels disagree on infinity times a factor that tends to 0 or 1.
_GATED = "silu", *_GELUS, "mish", "softsign"
# They also take a root for a power and a power for a root, which differ at -0 and -inf.
_POWERS = "pow", "rsqrt"

# Each function as an operator, with its attributes.
OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name.capitalize(), {}) for name in EXACT},
    **{name: ("Function", {"of": name}) for name in ("exp2", "expm1", "log1p")},
    "rsqrt": ("Pow", {}),
    "silu": ("Swish", {}),
    "gelu": ("Gelu", {"approximate": "none"}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
}


def elementary(
    precision: Precision, name: str, *inputs: Array, own: Array | None = None, **attributes: float
) -> Bound:
    """`own` is the profile's result. It counts as right if the profile describes an approximation
    and no standard was chosen."""
    limits, write = precision.limits, precision.numerics.storage
    format = FP32 if limits.in_float32 else write.format
    if name not in limits.of:
        raise Unsupported(
            f"{limits.title} states no limit for {name}; it has {', '.join(sorted(limits.of))}"
        )
    if format not in limits.formats:
        raise Unsupported(
            f"{limits.title} states no limits in {format}, only in"
            f" {' and '.join(map(str, limits.formats))}; choose another profile"
        )

    operands = np.broadcast_arrays(*map(precision.read, inputs))
    ends = allowed(limits, name, format, *operands, **attributes)
    if limits is DEFAULT and name in (*_POWERS, "softsign") and write.format in HALF_DTYPE_OF:
        # PyTorch stores the square, the root or the divisor first.
        ends = ends.widened(write.format.eps / 2)
    x = operands[0]
    if limits is DEFAULT and name in _GELUS:
        # PyTorch with AVX-512 halves last, after x times a factor of 2 has overflowed.
        ends = Interval(ends.low, np.where(x > FP32.max / 2, np.inf, ends.high))
    ends = ends.stored(write, format)
    is_open = np.isinf(x) & (name in _GATED)
    is_open |= np.signbit(x) & (np.isinf(x) | (x == 0)) & (name in _POWERS)
    nan = np.isnan(EXACT[name](*operands, **attributes)) & ~is_open
    ends = ends.only_where(~is_open)
    if own is not None and limits is DEFAULT and describes_its_own(precision, name):
        ends, nan = ends.joined(Interval(own, own)), nan & np.isnan(own)
    return Bound(*ends, write.format, nan=np.asarray(nan), source=f"{limits.title}'s {name}")


def describes_its_own(precision: Precision, name: str) -> bool:
    """Whether the profile's result may lie outside the default limits."""
    numerics = precision.numerics
    is_implemented = find_implementation(numerics, OPERATORS[name][0]) is not None
    return (
        (is_implemented and (name in _POWERS or not numerics.operators.startswith("torch-")))
        or (name == "div" and numerics.divide != "exact")
        or precision.approximates(*EXACT)
    )


@ieee_defaults
def function_bound(
    name: str,
    *operands: ArrayLike,
    profile: ProfileLike = DEFAULT_PROFILE,
    limits: str | None = None,
) -> Bound:
    """Where an elementary function's result lies, by default or within a standard's limits.

    Args:
        name: "exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "sin", "cos",
            "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf",
            "sigmoid", "softplus", "softsign", "elu", "celu", "selu", "silu", "mish", "gelu" or
            "gelu_tanh"; or with two operands "add", "sub", "mul", "div" or "pow".
        operands: Arrays or tensors, which broadcast.
        profile: Gives the format of the operands and of the result.
        limits: "tosa", "wgsl", "webnn", "cuda" or "cuda-fast". By default the function is as good
            as a float32 library's, and is rounded once.

    Returns:
        An interval for each element. Where the exact result is NaN, the actual one must be.

    Example: `assert_within(my_exp(x), function_bound("exp", x, profile="fp32", limits="tosa"))`.
    """
    name = one_of("function", name, tuple(EXACT))
    if len(operands) != (wanted := 2 if name in _BINARY else 1):
        raise TypeError(
            f"{name} takes {'two operands' if wanted == 2 else 'one'}, not {len(operands)}"
        )
    op_type, attributes = OPERATORS[name]
    named = dict(zip(("x", "y"), operands, strict=False))
    precision, own = precision_of(op_type, profile, named, limits), None
    if limits is None and describes_its_own(precision, name):
        chosen = get_profile(profile)
        inputs = [to_declared(x, label, chosen) for label, x in named.items()]
        inputs += [np.full((), -0.5, inputs[0].dtype)] if name == "rsqrt" else []
        (own,) = call(get_kernels("reference"), chosen, NodeLabels(op_type), inputs, attributes)
        own = own.astype(np.float32)
    return elementary(
        precision, name, *(to_floats(x, label) for label, x in named.items()), own=own
    )
