"""Hypothesis strategies for low-precision tests. Values are exact in float32."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from hypothesis import strategies as st
from onnx import NodeProto, helper

from fakelowp._types import Floats, Shape
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32, Format, FormatLike, get_format
from fakelowp.arithmetic.profiles import Profile
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.reference import round
from fakelowp.testing.generate.cases import operator_names, recipe_of
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer
from fakelowp.testing.generate.drawing.theme import Theme
from fakelowp.testing.generate.ranges import Range
from fakelowp.testing.generate.samples import KINDS, cancelling_operands, sample

__all__ = [
    "Case",
    "graphs",
    "matmul_operands",
    "operator_cases",
    "rounding_cases",
    "tensors",
    "values",
]

_MOST_DRAWN_SINGLY = 6
_ShapeLike = int | Sequence[int] | st.SearchStrategy[int] | st.SearchStrategy[Shape]


def _within(
    bounds: Range, finite: st.SearchStrategy[float], nan: bool, infinity: bool
) -> st.SearchStrategy[float]:
    if bounds.is_bounded:
        finite = finite.map(lambda x: float(bounds.folded(x))) | st.sampled_from(bounds.ends)
    options = [x for x in (bounds.high, bounds.low) if infinity and math.isinf(x)]
    if nan:
        options.append(math.nan)
    return finite | st.sampled_from(options) if options else finite


@st.composite
def _magnitudes(draw: st.DrawFn, format: Format) -> float:
    # The mantissa is drawn with its bits reversed, so that shrinking it drops the last digits.
    bits = format.mantissa_bits
    exponent = draw(st.integers(format.min_exponent - 1, format.max_exponent))
    mantissa = int(f"{draw(st.integers(0, 2**bits - 1)):0{bits}b}"[::-1], 2)
    steps = mantissa + 2**bits if exponent >= format.min_exponent else mantissa
    return min(math.ldexp(steps, max(exponent, format.min_exponent) - bits), format.max)


def _boundary_values(format: Format) -> st.SearchStrategy[float]:
    tiny, normal = format.smallest_subnormal, format.smallest_normal
    return st.sampled_from([0.0, 1.0, normal, tiny, normal - tiny, format.max])


def _signed(magnitudes: st.SearchStrategy[float]) -> st.SearchStrategy[float]:
    return st.builds(math.copysign, magnitudes, st.sampled_from([1, -1]))


def values(
    format: FormatLike,
    *,
    min_value: float | None = None,
    max_value: float | None = None,
    allow_nan: bool = False,
    allow_infinity: bool = False,
) -> st.SearchStrategy[float]:
    """The values that `format` has. They shrink to 0, then to few digits near 1.

    Args:
        format: A name such as "bf16", or an `fl.Format`.
        min_value: No value is less. It need not be a value of the format, and 0.0 rules out -0.0.
        max_value: No value is greater.
        allow_nan: Whether NaN is drawn too, if the format has it.
        allow_infinity: The same for the infinities, on a side that has no bound.

    Example: `@given(x=values("fp16", min_value=0, max_value=11))`.
    """
    format = get_format(format)
    finite = _signed(_boundary_values(format) | _magnitudes(format))
    finite = finite.map(lambda x: x + 0.0) if format.specials == "fnuz" else finite
    has_nan, has_infinity = format.specials != "none", format.specials == "ieee"
    bounds = Range.of(format, min_value, max_value)
    return _within(bounds, finite, allow_nan and has_nan, allow_infinity and has_infinity)


@ieee_defaults
def _near_tie(format: Format, magnitude: float, direction: float) -> float:
    """The tie above `magnitude`, or the float32 next to it."""
    exponent = math.frexp(max(magnitude, format.smallest_normal))[1] - 1
    tie = np.float32(min(magnitude + math.ldexp(format.eps, exponent - 1), FP32.max))
    return min(float(np.nextafter(tie, np.float32(direction)) if direction else tie), FP32.max)


def rounding_cases(
    format: FormatLike,
    *,
    min_value: float | None = None,
    max_value: float | None = None,
    allow_nan: bool = False,
    allow_infinity: bool = False,
) -> st.SearchStrategy[float]:
    """Values that stress rounding into `format`: its own, ties and their neighbours, subnormals,
    both zeros and the edge of overflow.

    Args:
        format: A name such as "bf16", or an `fl.Format`.
        min_value: No value is less.
        max_value: No value is greater.
        allow_nan: Whether NaN is drawn too.
        allow_infinity: The same for the infinities, on a side that has no bound.

    Example: `@given(x=rounding_cases("e4m3"))`.
    """
    format = get_format(format)
    exact = _boundary_values(format) | _magnitudes(format)
    ties = st.builds(_near_tie, st.just(format), exact, st.sampled_from([0, math.inf, -math.inf]))
    bounds = Range.of(format, min_value, max_value)
    return _within(bounds, _signed(exact) | _signed(ties), allow_nan, allow_infinity)


@ieee_defaults
def _with_digits(x: Floats, digits: int) -> Floats:
    if digits >= FP32.mantissa_bits:
        return x
    return round(x, Conversion(Format(8, digits), saturate=True), "toward_zero")


# How many mantissa bits to keep: mostly all, and after shrinking the fewest that still fail.
_DIGITS = st.integers(1, 100)
_SEEDS = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@lru_cache
def _elements(
    format: Format, representable: bool, low: str, high: str, nan: bool, infinity: bool
) -> st.SearchStrategy[float]:
    """Hypothesis takes longer to validate this strategy than to draw a tensor, so it is kept.
    The bounds are hexadecimal text, because the cache would take -0.0 for 0.0."""
    return (values if representable else rounding_cases)(
        format,
        min_value=float.fromhex(low),
        max_value=float.fromhex(high),
        allow_nan=nan,
        allow_infinity=infinity,
    )


@st.composite
def tensors(
    draw: st.DrawFn,
    shape: _ShapeLike,
    format: FormatLike,
    *,
    representable: bool = False,
    min_value: float | None = None,
    max_value: float | None = None,
    allow_nan: bool = False,
    allow_infinity: bool = False,
) -> Floats:
    """float32 arrays of `rounding_cases`.

    The bulk comes from a seed, and a few elements are drawn one by one, so size costs little.

    Args:
        shape: A tuple, a number, or a strategy for either.
        format: A name such as "bf16", or an `fl.Format`.
        representable: Whether to draw only the format's own `values`.
        min_value: No value is less.
        max_value: No value is greater.
        allow_nan: Whether NaN is drawn too.
        allow_infinity: The same for the infinities, on a side that has no bound.

    Example: `@given(x=tensors((4, 128), "bf16"))`.
    """
    format = get_format(format)
    drawn: Any = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    extents = (drawn,) if isinstance(drawn, int | np.integer) else tuple(drawn)
    kind = draw(st.sampled_from([None, *(kind for kind in KINDS if kind != "special")]))
    x = np.zeros(extents, np.float32)
    if kind:
        x = _with_digits(sample(draw(_SEEDS), kind, extents, format), draw(_DIGITS))
    if representable:
        x = ieee_defaults(round)(x, Conversion(format, saturate=True))
    if (bounds := Range.of(format, min_value, max_value)).is_bounded:
        x = bounds.folded(x)
    low, high = bounds.low.hex(), bounds.high.hex()
    elements = _elements(format, representable, low, high, allow_nan, allow_infinity)
    if x.size:
        placements = st.tuples(st.integers(0, x.size - 1), elements)
        for position, value in draw(st.lists(placements, max_size=_MOST_DRAWN_SINGLY)):
            x.flat[position] = value
    return x


@st.composite
def matmul_operands(
    draw: st.DrawFn,
    format: FormatLike = "fp16",
    *,
    max_rows: int = 50,
    max_depth: int = 512,
    max_columns: int = 50,
    min_value: float | None = None,
    max_value: float | None = None,
) -> tuple[Floats, Floats]:
    """Matrices (a, b) in `format` whose product shows the order and the precision of its sums.

    Small integers would not: they sum exactly in any order. The products cancel only if the range
    from `min_value` to `max_value` is symmetric about zero.

    Args:
        format: A name such as "bf16", or an `fl.Format`.
        max_rows: Of `a`.
        max_depth: The longest k.
        max_columns: Of `b`.
        min_value: No value is less.
        max_value: No value is greater.

    Example: `@given(operands=matmul_operands("bf16", max_depth=64))`.
    """
    format = get_format(format)
    m, k, n = (draw(st.integers(1, limit)) for limit in (max_rows, max_depth, max_columns))
    a, b = cancelling_operands(draw(_SEEDS), (m, k), (k, n), format)
    if draw(st.integers(0, 3)) == 3:
        a = draw(tensors((m, k), format, representable=True))
    digits = draw(_DIGITS)
    a, b = _with_digits(a, digits), _with_digits(b, digits)
    bounds = Range.of(format, min_value, max_value)
    return (bounds.folded(a), bounds.folded(b)) if bounds.is_bounded else (a, b)


@st.composite
def _cases(draw: st.DrawFn, op_type: str, profile: Profile) -> Case:
    def integer(low: int, high: int) -> int:
        return draw(st.integers(low, high))

    return ieee_defaults(recipe_of(op_type))(CaseDrawer(integer, op_type, profile, Theme()))


def operator_cases(
    op_type: str | None = None, *, profile: ProfileLike = DEFAULT_PROFILE
) -> st.SearchStrategy[Case]:
    """Valid one-operator cases, each with a `.model` and `.feeds`.

    Args:
        op_type: An ONNX operator, or None for any.
        profile: The arithmetic that the values stress.

    Example: `@given(case=operator_cases("Softmax"))`.
    """
    if op_type:
        recipe_of(op_type)  # A wrong name is refused now, and not at the first draw.
        return _cases(op_type, get_profile(profile))
    return st.one_of([operator_cases(name, profile=profile) for name in operator_names()])


_GRAPH_OPERATORS = {
    "Relu": 1,
    "Neg": 1,
    "Tanh": 1,
    "Sigmoid": 1,
    "Softmax": 1,
    "Transpose": 1,
    "Add": 2,
    "Sub": 2,
    "Mul": 2,
    "Max": 2,
    "MatMul": 2,
}


@st.composite
def graphs(draw: st.DrawFn, *, profile: ProfileLike = DEFAULT_PROFILE, max_nodes: int = 8) -> Case:
    """Small graphs on square matrices, with shared values, constants and several outputs.

    Args:
        profile: The arithmetic that the values stress.
        max_nodes: The size of the largest graph.

    Example: `@given(case=graphs(max_nodes=4))`.
    """
    size, format = draw(st.integers(1, 20)), get_profile(profile).storage
    given = {name: draw(tensors((size, size), format)) for name in ("x", "y", "w")}
    names = list(given)
    nodes: list[NodeProto] = []
    steps = st.tuples(st.sampled_from(list(_GRAPH_OPERATORS)), st.integers(0, 9), st.integers(0, 9))
    for op_type, *distances in draw(st.lists(steps, min_size=1, max_size=max_nodes)):
        inputs = [names[-1 - back % len(names)] for back in distances[: _GRAPH_OPERATORS[op_type]]]
        names.append(f"v{len(nodes)}")
        nodes.append(helper.make_node(op_type, inputs, names[-1:], names[-1]))
    read = {name for node in nodes for name in node.input}
    used = {name: x for name, x in given.items() if name in read}
    outputs = [node.name for node in nodes if node.name not in read]
    return Case(nodes, used, outputs, 21, {"w"} & read, dict.fromkeys(used, ("n", "n")))
