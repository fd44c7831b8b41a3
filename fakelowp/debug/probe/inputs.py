"""Dot products designed to tell one arithmetic from another."""

from typing import NamedTuple

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import Format
from fakelowp.kernels import native
from fakelowp.testing.generate.samples import KINDS, sample

_RUNS = 32  # Random probes come in this many runs, each with one kind of value per operand.


class Probes(NamedTuple):
    """Row i stands for a[i] . b[i] + c[i]."""

    a: Floats
    b: Floats
    c: Floats

    def part(self, rows: slice | Array) -> "Probes":
        return Probes(self.a[rows], self.b[rows], self.c[rows])


class ProbeGenerator(NamedTuple):
    rng: np.random.Generator
    input: Format
    output: Format

    def _probes(self, a: Array, b: Array, c: Array) -> Probes:
        def rounded(x: Array, format: Format) -> Floats:
            return native.round(x.astype(np.float64), Conversion(format, saturate=True))

        return Probes(rounded(a, self.input), rounded(b, self.input), rounded(c, self.output))

    def _significands(self, shape: tuple[int, ...]) -> Array:
        """Draws signed significands. In half of the rows they are ±1, which makes ties."""
        one_per_row = shape[0], *[1] * (len(shape) - 1)
        powers_of_two = self.rng.random(one_per_row) < 0.5
        values = np.where(powers_of_two, 1, self.rng.uniform(1, 2, shape))
        return np.asarray(values * self.rng.choice([-1, 1], shape))

    def _with_exponents(
        self, products: Array, c_exponents: Array, present: Array
    ) -> tuple[Array, Array, Array]:
        left = products // 2
        a, b = (np.ldexp(self._significands(products.shape), e) for e in (left, products - left))
        return a * present, b, np.ldexp(self._significands(c_exponents.shape), c_exponents)

    def mixed_magnitudes(self, count: int, depth: int) -> Probes:
        """A few terms of very different sizes, far from the ends of the range. Often the largest
        two cancel, which shows what survived of the others."""
        top = min(2 * self.input.max_exponent, self.output.max_exponent - 3, 24)
        rows = np.arange(count)
        lowest = 2 * self.input.min_exponent
        exponents = np.maximum(top - self.rng.integers(0, 40, (count, depth)), lowest)
        first, second = self.rng.integers(0, depth, (2, count))
        exponents[rows, first] = top
        present = self.rng.random((count, depth)) < self.rng.choice([0, 3 / depth, 1], (count, 1))
        present[rows, first] = True
        # Narrow inputs reach the low bits of a sum only beside a large c.
        c_range = self.output.min_exponent, self.output.max_exponent - 2
        c_exponents = np.clip(top + self.rng.integers(-40, 28, count), *c_range)
        a, b, c = self._probes(*self._with_exponents(exponents, c_exponents, present))
        pattern = self.rng.integers(0, 4, count)
        pair, against_c = (pattern == 0) & (first != second), pattern == 1
        top_a, top_b = a[rows, first], b[rows, first]
        opposite = rows[pair], second[pair]
        a[opposite], b[opposite] = top_a[pair], -top_b[pair]
        return self._probes(a, b, np.where(against_c, -top_a.astype(np.float64) * top_b, c))

    def underflowing(self, count: int, depth: int) -> Probes:
        """A product near the smallest result, and a far smaller one that can tip its rounding."""
        bottom = self.output.min_exponent - self.output.mantissa_bits
        exponents = np.zeros((count, depth), int)
        exponents[:, 0] = bottom + self.rng.choice([-1, -1, 0, 0, 1, 5, 12], count)
        exponents[:, 1] = bottom - self.rng.integers(1, 26, count)
        a, b, _ = self._with_exponents(exponents, exponents[:, 0], np.arange(depth) < 2)
        return self._probes(a, b, np.zeros(count))

    def random(self, count: int, depth: int) -> Probes:
        """Finite values of every kind, subnormal and huge included."""
        kinds = [kind for kind in KINDS if kind != "special"]

        def draw(format: Format, *row: int) -> Array:
            chosen = self.rng.integers(0, len(kinds), _RUNS)
            shape = count // _RUNS, *row
            return np.concatenate([sample(self.rng, kinds[i], shape, format) for i in chosen])

        return self._probes(draw(self.input, depth), draw(self.input, depth), draw(self.output))

    def matrices(self, m: int, k: int, n: int) -> Probes:
        """The operands of one whole product, and not rows of probes."""
        return self._probes(*map(self.rng.standard_normal, [(m, k), (k, n), (m, n)]))
