"""Floating-point formats that float32 contains."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

import ml_dtypes
import numpy as np

from fakelowp._messages import unknown
from fakelowp.arithmetic.fields import check_choice, check_integer, settle

Specials = Literal["ieee", "fn", "fnuz", "none"]


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with a sign bit and subnormals. It must fit inside float32.

    Args:
        exponent_bits: The width of the exponent.
        mantissa_bits: That of the mantissa, without the implicit one.
        specials: Which encodings are not numbers: "ieee" has infinities and NaNs; "fn" has only
            NaN, at the largest magnitude; "fnuz" has only NaN, in place of -0; "none" has neither.
        bias: Of the exponent; by default IEEE's, or one more for "fnuz".

    Examples:
        >>> fl.Format(4, 3, specials="fn").max
        448.0
    """

    exponent_bits: int
    mantissa_bits: int
    _: KW_ONLY
    specials: Specials = "ieee"
    bias: int = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        check_integer(self, "exponent_bits", 2, 8)
        check_integer(self, "mantissa_bits", 1, 23)
        check_choice(self, "specials", get_args(Specials))
        settle(self, "bias", self._usual_bias if self.bias is None else self.bias)
        check_integer(self, "bias", 0, 128)
        if self.min_exponent < -126 or not 0 <= self.max_exponent <= 127:
            raise ValueError(
                f"{self.name} has exponents {self.min_exponent} to {self.max_exponent}; they must"
                " reach 0 and lie within float32's, -126 to 127"
            )

    @property
    def _usual_bias(self) -> int:
        return (1 << self.exponent_bits - 1) - (self.specials != "fnuz")

    @property
    def name(self) -> str:
        if self in _NAMES:
            return _NAMES[self]
        specials = "" if self.specials == "ieee" else f", specials={self.specials!r}"
        bias = "" if self.bias == self._usual_bias else f", bias={self.bias}"
        return f"Format({self.exponent_bits}, {self.mantissa_bits}{specials}{bias})"

    @property
    def bits(self) -> int:
        """The width of a code, with its sign."""
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest value."""
        return (1 << self.exponent_bits) - 1 - (self.specials == "ieee") - self.bias

    @property
    def eps(self) -> float:
        """The step from 1 to the next value."""
        return math.ldexp(1, -self.mantissa_bits)

    @property
    def max(self) -> float:
        """The largest finite value."""
        return math.ldexp(2 - self.eps * (2 if self.specials == "fn" else 1), self.max_exponent)

    @property
    def smallest_normal(self) -> float:
        """The least positive value that has all its digits."""
        return math.ldexp(1, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        """The least positive value."""
        return self.smallest_normal * self.eps

    def __str__(self) -> str:
        return self.name


FP32 = Format(8, 23)
TF32 = Format(8, 10)
BF16 = Format(8, 7)
FP16 = Format(5, 10)

FORMATS = {
    "fp32": FP32,
    "tf32": TF32,
    "bf16": BF16,
    "fp16": FP16,
    "e5m2": Format(5, 2),
    "e4m3": Format(4, 3, specials="fn"),
    "e5m2fnuz": Format(5, 2, specials="fnuz"),
    "e4m3fnuz": Format(4, 3, specials="fnuz"),
    "e3m2": Format(3, 2, specials="none"),
    "e2m3": Format(2, 3, specials="none"),
    "e2m1": Format(2, 1, specials="none"),
}
_NAMES = {format: name for name, format in FORMATS.items()}

DTYPE_FORMATS: dict[np.dtype[Any], Format] = {
    np.dtype(np.float32): FP32,
    np.dtype(np.float16): FP16,
    np.dtype(ml_dtypes.bfloat16): BF16,
    np.dtype(ml_dtypes.float8_e5m2): FORMATS["e5m2"],
    np.dtype(ml_dtypes.float8_e4m3fn): FORMATS["e4m3"],
    np.dtype(ml_dtypes.float8_e5m2fnuz): FORMATS["e5m2fnuz"],
    np.dtype(ml_dtypes.float8_e4m3fnuz): FORMATS["e4m3fnuz"],
    np.dtype(ml_dtypes.float6_e3m2fn): FORMATS["e3m2"],
    np.dtype(ml_dtypes.float6_e2m3fn): FORMATS["e2m3"],
    np.dtype(ml_dtypes.float4_e2m1fn): FORMATS["e2m1"],
    np.dtype(ml_dtypes.float8_e4m3): Format(4, 3),
    np.dtype(ml_dtypes.float8_e3m4): Format(3, 4),
    np.dtype(ml_dtypes.float8_e4m3b11fnuz): Format(4, 3, specials="fnuz", bias=11),
}
DTYPE_OF = {format: dtype for dtype, format in DTYPE_FORMATS.items()}
_BY_NAME = FORMATS | {dtype.name: format for dtype, format in DTYPE_FORMATS.items()}

# A Format, its name, or a NumPy, ml_dtypes or torch dtype.
FormatLike: TypeAlias = Any


def get_format(format: FormatLike) -> Format:
    """The Format that a name or a NumPy, ml_dtypes or torch dtype stands for.

    Args:
        format: A name such as "bf16", or a dtype. A Format is returned as it is.

    Returns:
        The format, with its `max`, `eps` and other limits.

    Examples:
        >>> fl.get_format(np.float16).max
        65504.0
    """
    if isinstance(format, Format):
        return format
    if isinstance(format, np.dtype | type):
        format = np.dtype(format).name
    name = str(format).lower().removeprefix("torch.")
    if name not in _BY_NAME:
        raise unknown("format", format, [*FORMATS, "Format(exponent_bits, mantissa_bits)"])
    return _BY_NAME[name]


def check_format(record: object, field: str) -> None:
    """Turns a record's field into a Format. It may be None if that is its default."""
    value = getattr(record, field)
    if value is None and getattr(type(record), field, ...) is None:
        return
    try:
        settle(record, field, get_format(value))
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


HALF_DTYPES = frozenset([np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)])
HALF_DTYPE_OF = {DTYPE_FORMATS[dtype]: dtype for dtype in HALF_DTYPES}


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype in DTYPE_FORMATS or dtype == np.float64
