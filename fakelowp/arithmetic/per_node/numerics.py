"""The arithmetic of one node: all that an operator sees of a profile."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from fakelowp.arithmetic.attention import Attention
from fakelowp.arithmetic.conversions import TO_FP32, Conversion, Flush, Rounding
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.functions import Functions
from fakelowp.arithmetic.orders import Order
from fakelowp.arithmetic.per_node.selectors import Sizes
from fakelowp.arithmetic.quantization.methods import Method
from fakelowp.arithmetic.units import IntegerUnit, Unit

Bias = Literal["epilogue", "accumulator"]
Divide = Literal["exact", "reciprocal"]
Variance = Literal["two_pass", "one_pass", "welford"]
# How a float result gets its dtype: it is rounded to that alone; it is rounded to storage, and then
# to that; or it is rounded to storage, and passes on in float32 if that dtype has 16 bits.
ResultRule = Literal["declared", "stored", "widened"]

GENERAL = "general"  # The operators of a profile that names no implementations.


class Numerics(NamedTuple):
    """`load` rounds the node's float inputs, `storage` its results, and `operands` what enters
    `unit`. With `saturate_results`, the rounding to a declared 16-bit dtype saturates. `products`
    has a split of k in it, and is None for one walk. `by_sizes` is there if rules depend on the
    sizes of a sum, and `quantized` if there is a recipe.
    The other fields are those of the profile."""

    load: Conversion
    storage: Conversion
    store_rounding: Rounding
    store_flush: Flush
    results: ResultRule
    saturate_results: bool
    unit: Unit
    operands: tuple[Conversion, Conversion]
    integer_unit: IntegerUnit
    saturate_constants: bool
    bias: Bias
    sums: Order
    products: Order | None
    functions: Functions
    divide: Divide
    variance: Variance
    attention: Attention
    operators: str
    legacy: bool
    quantized: Method | None = None
    by_sizes: Callable[[Sizes], "Numerics"] | None = None

    @property
    def cuts_k(self) -> bool:
        """Whether a product may take k otherwise than in one walk."""
        return (self.products, self.by_sizes, self.quantized) != (None, None, None)

    def for_sum(self, length: int, rows: int, columns: int = 1) -> "Numerics":
        """The numerics of a sum of `length` terms for each output, after the rules by size."""
        if self.by_sizes is None:
            return self
        chosen = self.by_sizes(Sizes(length, rows, columns))
        return self._replace(
            sums=chosen.sums,
            products=chosen.products,
            variance=chosen.variance,
            attention=chosen.attention,
            by_sizes=None,
        )

    def storing(self, format: Format, saturate: bool = False) -> Conversion:
        """How the device stores a value in this format."""
        return conversion(format, saturate, self.store_rounding, self.store_flush)

    def in_float32(self) -> "Numerics":
        """The numerics of a step inside a kernel, which neither loads nor stores."""
        return self._replace(load=TO_FP32, storage=TO_FP32)


def conversion(format: Format, saturate: bool, rounding: Rounding, flush: Flush) -> Conversion:
    """A Conversion. No mode changes a float32, so that gets the plain one, which kernels skip."""
    return Conversion(format, saturate, "nearest_even" if format == FP32 else rounding, flush)
