"""Arrays of interesting values, in bulk, from a random generator."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import Format
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.reference import round

Shape: TypeAlias = tuple[int, ...]
Kind = Literal[
    "integers", "normal", "uniform", "ties", "subnormals", "edges", "wide", "mixed", "special"
]
_Sampler: TypeAlias = Callable[[np.random.Generator, Shape, Format], Array]


def _signed(rng: np.random.Generator, x: Array) -> Array:
    return np.asarray(x * rng.choice([-1.0, 1.0], x.shape))


def _perturbed(rng: np.random.Generator, x: Array) -> Array:
    """Half of the values move to a float32 neighbour."""
    x = np.asarray(x, np.float32)
    moved = np.nextafter(x, rng.choice(np.array([-np.inf, np.inf], np.float32), x.shape))
    return np.where(rng.random(x.shape) < 0.5, x, moved)


def _on_grid(
    rng: np.random.Generator, shape: Shape, format: Format, low: int, high: int, offset: float
) -> Array:
    """Normal numbers with exponents from `low` to `high`, moved up by `offset` steps."""
    low, high = max(low, format.min_exponent), min(high, format.max_exponent)
    exponents = rng.integers(low, high + 1, shape)
    steps = rng.integers(1 << format.mantissa_bits, 2 << format.mantissa_bits, shape) + offset
    return np.asarray(np.minimum(np.ldexp(steps * format.eps, exponents), format.max))


def _ties(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    return _signed(rng, _perturbed(rng, _on_grid(rng, shape, format, -3, 3, 0.5)))


def _subnormals(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    half_steps = np.floor(np.exp2(rng.uniform(-1, format.mantissa_bits + 1.1, shape)))
    return _signed(rng, _perturbed(rng, half_steps * format.smallest_subnormal / 2))


def _edges(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    half_steps = rng.integers(-3, 4, shape) * np.ldexp(format.eps, format.max_exponent - 1)
    largest = np.finfo(np.float32).max
    return _signed(rng, np.minimum(_perturbed(rng, format.max + half_steps), largest))


def _wide(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    return _signed(rng, _on_grid(rng, shape, format, -126, 127, 0))


def _with_outliers(rng: np.random.Generator, base: Array, extra: Array) -> Array:
    """Takes a few values from `extra`: so few that a row's sum still depends on the others."""
    share = 1 / max(4, 2 * base.shape[-1] if base.ndim else 0)
    return np.where(rng.random(base.shape) < share, extra, base)


def _mixed(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    kinds: list[Kind] = ["normal", "ties", "subnormals", "integers"]
    parts = [_SAMPLERS[kind](rng, shape, format) for kind in kinds]
    mixture = np.choose(rng.integers(0, len(parts), shape), parts)
    return _with_outliers(rng, mixture, _edges(rng, shape, format))


def _special(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    specials = rng.choice([np.nan, np.inf, -np.inf, -0.0], shape)
    return _with_outliers(rng, _mixed(rng, shape, format), specials)


# Plainest first: that is the direction in which hypothesis shrinks.
_SAMPLERS: dict[Kind, _Sampler] = {
    "integers": lambda rng, shape, format: rng.integers(-4, 5, shape),
    "normal": lambda rng, shape, format: rng.standard_normal(shape),
    "uniform": lambda rng, shape, format: rng.uniform(-50, 50, shape),
    "ties": _ties,
    "subnormals": _subnormals,
    "edges": _edges,
    "wide": _wide,
    "mixed": _mixed,
    "special": _special,
}
KINDS = tuple(_SAMPLERS)


@ieee_defaults
def sample(rng: np.random.Generator, kind: Kind, shape: Shape, format: Format) -> Floats:
    """float32 values that stress rounding into `format`. Only "special" has NaN and infinity."""
    return np.asarray(_SAMPLERS[kind](rng, shape, format), np.float32)


@ieee_defaults
def cancelling_operands(
    rng: np.random.Generator, a_shape: Shape, b_shape: Shape, format: Format
) -> tuple[Floats, Floats]:
    """Most products have an exact opposite elsewhere in k, so each output consists largely of
    the rounding errors of its partial sums, which change with their order and precision."""
    to = Conversion(format, saturate=True)
    a, b = (
        round(np.ldexp(rng.standard_normal(shape), rng.integers(-4, 4, shape)), to)
        for shape in (a_shape, b_shape)
    )
    depth = a_shape[-1]
    first, second = rng.permutation(depth)[: depth // 2 * 2].reshape(2, -1)
    a[..., second], b[..., second, :] = a[..., first], 0 - b[..., first, :]
    return a, b
