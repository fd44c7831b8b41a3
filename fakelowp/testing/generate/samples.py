"""Arrays of interesting values, in bulk, from a random generator."""

from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import numpy as np

from fakelowp._types import Array, Floats, Shape
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.reference import round

GeneralKind = Literal[
    "integers", "normal", "uniform", "ties", "subnormals", "edges", "wide", "mixed", "special"
]
# Each of these is meant for one kind of fault; plan.py says which.
AimedKind = Literal[
    "absorbed",
    "beyond",
    "cancelling",
    "every_value",
    "far_below_zero",
    "infinities",
    "landmarks",
    "large",
    "masked",
    "nans",
    "negative",
    "negative_zeros",
    "offset",
    "outlier_last",
    "positive",
    "small",
    "spikes",
    "whole",
    "zeros",
]
Kind: TypeAlias = GeneralKind | AimedKind
_Sampler: TypeAlias = Callable[[np.random.Generator, Shape, Format], Array]

_EVERY_VALUE_BITS = 16
EVERY_VALUE = 1 << _EVERY_VALUE_BITS  # A tensor of this size holds them all.
# Terms of a few bits must lie this far apart before a float32 sum of them has to round.
_TERM_EXPONENTS = -12, 9
_LEFTOVER_SCALE = 2.0**-12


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


def landmarks(format: Format) -> Floats:
    """The values at which rounding into `format` changes its behaviour, with both signs."""
    tiny, normal, eps = format.smallest_subnormal, format.smallest_normal, format.eps
    last_step = np.ldexp(eps, format.max_exponent)
    underflow = [FP32.smallest_subnormal, tiny / 2, 0.75 * tiny, tiny, 1.5 * tiny]
    smallest_normal = [normal - tiny, normal - tiny / 2, normal]
    ties = [0.5, 1 + eps / 2, 1 + 1.5 * eps, 1.5, 2.5]
    overflow = [format.max, format.max + last_step / 4, format.max + last_step / 2, FP32.max]
    finite = np.minimum([0, 1, 2, 3, *underflow, *smallest_normal, *ties, *overflow], FP32.max)
    return np.array([np.nan, np.inf, -np.inf, *finite, *-finite], np.float32)


def _every_value(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    """The format's values, shuffled. Beyond 16 bits, each sign, exponent and leading digits."""
    fraction_bits = min(format.mantissa_bits, _EVERY_VALUE_BITS - 1 - format.exponent_bits)
    codes = np.arange(1 << format.exponent_bits + fraction_bits)
    exponents, fractions = np.divmod(codes, 1 << fraction_bits)
    last_digits = rng.integers(0, 1 << format.mantissa_bits - fraction_bits, len(codes))
    significands = (exponents > 0) + np.ldexp(fractions, -fraction_bits) + last_digits * format.eps
    magnitudes = np.ldexp(significands, np.maximum(exponents, 1) - format.bias)
    magnitudes = np.append(magnitudes[magnitudes <= format.max], np.inf)
    return np.resize(rng.permutation(np.concatenate([magnitudes, -magnitudes, [np.nan]])), shape)


def _sprinkled(*specials: float) -> _Sampler:
    """Ordinary values with these among them, each at least once if there is room."""

    def sampler(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
        is_special = rng.random(shape) < 1 / (2 * max((2, *shape)))  # Along whichever axis.
        x = np.where(is_special, rng.choice(specials, shape), _normal(rng, shape, format))
        places = rng.permutation(x.size)[: len(specials)]
        x.flat[places] = rng.permutation(specials)[: len(places)]
        return x

    return sampler


def _masked(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    """Half are -inf, and so is the whole first row."""
    x = np.where(rng.random(shape) < 0.5, -np.inf, _normal(rng, shape, format))
    x.flat[: shape[-1] if len(shape) > 1 else 1] = -np.inf
    return x


def _absorbed(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    """Rows that show the order of a sum of squares, which cannot cancel.

    A row opens with four values whose norm is exactly a tie of the format, 1 + eps / 2. Each later
    square is under half a float32 step, so one chain loses them all, and the tie rounds down. Any
    order that adds some of them to each other first keeps those, and rounds up.
    """
    half = (format.mantissa_bits + 1) // 2
    opening = [1, 2.0**-half, 2.0**-half * (format.mantissa_bits % 2), format.eps / 2]
    x = np.array(np.ldexp(rng.uniform(0.7, 0.99, shape or 1), -12))
    x[..., : len(opening)] = opening[: x.shape[-1]]
    return np.asarray(np.ldexp(x, min(format.max_exponent, 7))).reshape(shape)


def _outlier_last(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    """Rows end in their largest and their smallest value by turns, so a lost tail always shows."""
    x = _normal(rng, shape, format)
    ends = x.reshape(-1, shape[-1] if shape else 1)[:, -1]
    ends[:] = rng.uniform(5, 6, len(ends)) * (-1) ** np.arange(len(ends))
    return x


def _spikes(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    """Small values, and large ones of one magnitude, which cancel by chance in any short sum."""
    spike = _signed(rng, np.full(shape, np.ldexp(1.0, min(format.max_exponent - 1, 12))))
    small = np.ldexp(rng.standard_normal(shape), max(format.min_exponent, -11))
    return np.where(rng.random(shape) < 0.5, spike, small)


def _whole(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    """Whole numbers so short that their products, and sums of a few, are often exact ties."""
    limit = 2 << format.mantissa_bits // 2
    return np.asarray(rng.integers(-limit, limit + 1, shape))


def _normal(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    return np.asarray(rng.standard_normal(shape))


def _large(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    return np.clip(rng.standard_normal(shape) / 8, -1, 1) * format.max


def _beyond(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    """Finite values that overflow: just so, or as far as the usual attention mask does."""
    factors = rng.choice([1 + format.eps, 1.5, 1e5, np.inf], shape)
    return _signed(rng, np.asarray(np.minimum(format.max * factors, FP32.max)))


def _cancelling(rng: np.random.Generator, shape: Shape, format: Format) -> Array:
    x = spread(rng, shape, format, _TERM_EXPONENTS)
    return mirrored(rng, x, x, (-1, -1))[1] if shape else x


_SAMPLERS: dict[Kind, _Sampler] = {
    "integers": lambda rng, shape, format: rng.integers(-4, 5, shape),
    "normal": _normal,
    "uniform": lambda rng, shape, format: rng.uniform(-50, 50, shape),
    "ties": _ties,
    "subnormals": _subnormals,
    "edges": _edges,
    "wide": _wide,
    "mixed": _mixed,
    "special": _special,
    "absorbed": _absorbed,
    "beyond": _beyond,
    "cancelling": _cancelling,
    "every_value": _every_value,
    "far_below_zero": lambda rng, shape, format: rng.normal(-300, 4, shape),
    "infinities": _sprinkled(np.inf, -np.inf),
    "landmarks": lambda rng, shape, format: rng.choice(landmarks(format), shape),
    "large": _large,
    "masked": _masked,
    "nans": _sprinkled(np.nan),
    "negative": lambda rng, shape, format: -rng.uniform(0.1, 30, shape),
    "negative_zeros": lambda rng, shape, format: np.full(shape, -0.0),
    "offset": lambda rng, shape, format: rng.normal(100, 1, shape),
    "outlier_last": _outlier_last,
    "positive": lambda rng, shape, format: rng.uniform(0.1, 2, shape),
    "small": lambda rng, shape, format: rng.normal(0, 2**-8, shape),
    "spikes": _spikes,
    "whole": _whole,
    "zeros": lambda rng, shape, format: rng.choice([0.0, -0.0], shape),
}
# Plainest first: that is the direction in which hypothesis shrinks.
KINDS: tuple[Kind, ...] = get_args(GeneralKind)


@ieee_defaults
def sample(rng: np.random.Generator, kind: Kind, shape: Shape, format: Format) -> Floats:
    """float32 values that stress rounding into `format`. Of `KINDS`, only "special" has NaN and
    infinity."""
    return np.asarray(_SAMPLERS[kind](rng, shape, format), np.float32)


@ieee_defaults
def spread(
    rng: np.random.Generator, shape: Shape, format: Format, exponents: tuple[int, int]
) -> Floats:
    """Values of `format` whose magnitudes lie around any power of two between `exponents`."""
    low, high = exponents[0], min(exponents[1], format.max_exponent)
    x = np.ldexp(rng.standard_normal(shape), rng.integers(low, high + 1, shape))
    return round(np.asarray(x), Conversion(format, saturate=True))


def mirrored(
    rng: np.random.Generator, a: Array, b: Array, axes: tuple[int, int]
) -> tuple[Array, Array]:
    """Pairs the positions along `axes` at random. Within a pair `a` repeats and `b` changes its
    sign, so an exact sum over their products would be next to nothing."""
    a, b = a.copy(), b.copy()
    a_rows, b_rows = np.moveaxis(a, axes[0], 0), np.moveaxis(b, axes[1], 0)
    positions = rng.permutation(len(a_rows))
    first, second = positions[len(positions) % 2 :].reshape(2, -1)
    a_rows[second], b_rows[second] = a_rows[first], 0 - b_rows[first]
    if len(positions) % 2 and len(first):
        b_rows[positions[0]] *= _LEFTOVER_SCALE
    return a, b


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
