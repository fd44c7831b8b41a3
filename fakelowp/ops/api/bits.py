"""Values as the bit patterns that hardware holds, and back."""

import re
from typing import TypeAlias

import numpy as np

from fakelowp._messages import unknown
from fakelowp._types import Array, ArrayLike, Floats
from fakelowp.arithmetic.conversions import Rounding
from fakelowp.arithmetic.formats import FORMATS, FP32, TF32, Format, FormatLike, get_format
from fakelowp.arithmetic.quantization.scalings import IntFormat
from fakelowp.arithmetic.units import Scale
from fakelowp.errors import UnknownNameError
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api import basic
from fakelowp.ops.api.arrays import is_tensor, like, to_floats, to_numpy

Encoding: TypeAlias = Format | IntFormat | Scale

_INTEGER = re.compile(r"(u?)int([1-9]|[12][0-9]|3[0-2])")
_SCALE_NAMES: dict[str, Scale] = {
    "ue8m0": "ue8m0",
    "e8m0": "ue8m0",
    "float8_e8m0fnu": "ue8m0",
    "ue4m3": "ue4m3",
}
_SCALE_BITS: dict[Scale, int] = {"ue8m0": 8, "ue4m3": 7}
_E4M3 = FORMATS["e4m3"]
_E8M0_BIAS, _E8M0_NAN = 127, 255


@ieee_defaults
def to_bits(
    x: ArrayLike,
    format: FormatLike,
    *,
    rounding: Rounding = "nearest_even",
    saturate: bool = False,
    seed: int | None = None,
    backend: str = "native",
) -> ArrayLike:
    """The code of each value in `format`: sign, exponent and mantissa, from the top bit down.

    A code lies in the low bits of the narrowest of uint8, uint16 and uint32 that holds it; tf32's
    has 19 bits. Every NaN gets one code, whatever its sign and payload: the positive quiet NaN
    (0x7E00 in fp16), 0x7F in e4m3, 0x80 in the fnuz formats, and 0xFF in ue8m0. In a format
    without one, NaN is an error.

    Args:
        x: An array, a tensor or Python numbers.
        format: A float format, to which `x` is first rounded. Or "ue8m0", "ue4m3" or an integer
            type of up to 32 bits, such as "int4" (two's complement), which must hold `x` exactly.
        rounding: As in `fl.round`, for float formats.
        saturate: Likewise.
        seed: Likewise.
        backend: "native" or "reference".

    Example: `fl.to_bits([1.0, -0.5], "bf16")` gives `[0x3F80, 0xBF00]` as uint16.
    """
    encoding = get_encoding(format)
    if isinstance(encoding, Format):
        values = to_floats(x, "x")
        rounded = basic.round(
            values, encoding, rounding=rounding, saturate=saturate, seed=seed, backend=backend
        )
        codes = _encode_floats(rounded, encoding)
    elif rounding != "nearest_even" or saturate:
        raise ValueError(f"rounding and saturate are for float formats; {encoding} must hold x")
    else:
        codes = _encode_exactly(x, encoding)
    return like(np.asarray(codes, _code_dtype(encoding)), x)


@ieee_defaults
def from_bits(bits: ArrayLike, format: FormatLike) -> ArrayLike:
    """The value of each code in `format`, as float32, or as int64 for an integer format.

    Args:
        bits: Integers, laid out as `to_bits` gives them. Signed ones count as bit patterns if
            they are exactly as wide as the format, as after `tensor.view(torch.int16)`.
        format: As in `to_bits`.

    Example: `fl.from_bits([0x38, 0x7E], "e4m3")` gives `[1.0, 448.0]`.
    """
    encoding = get_encoding(format)
    return like(np.asarray(_decode(_checked_codes(bits, encoding), encoding)), bits)


def get_encoding(format: FormatLike) -> Encoding:
    """As `get_format`, but with the formats of scales and integers too."""
    if isinstance(format, Format | IntFormat):
        return format
    name = np.dtype(format).name if isinstance(format, np.dtype | type) else str(format)
    name = name.lower().removeprefix("torch.")
    if integer := _INTEGER.fullmatch(name):
        return IntFormat(int(integer[2]), signed=not integer[1])
    try:
        return _SCALE_NAMES.get(name) or get_format(name)
    except UnknownNameError:
        others = ["int1 to int32", "uint1 to uint32", "Format(exponent_bits, mantissa_bits)"]
        raise unknown("format", format, [*FORMATS, *_SCALE_BITS, *others]) from None


def width_of(encoding: Encoding) -> int:
    return _SCALE_BITS[encoding] if isinstance(encoding, str) else encoding.bits


def nan_code(format: Format) -> int | None:
    sign_bit = 1 << format.bits - 1
    quiet_bit = 1 << format.mantissa_bits - 1
    codes = {
        "ieee": _top_exponent(format) | quiet_bit,
        "fn": sign_bit - 1,
        "fnuz": sign_bit,
    }
    return codes.get(format.specials)


def _top_exponent(format: Format) -> int:
    """The code with an exponent of all ones, and nothing else: infinity, where there is one."""
    return (1 << format.exponent_bits) - 1 << format.mantissa_bits


def _code_dtype(encoding: Encoding) -> np.dtype[np.generic]:
    return np.min_scalar_type((1 << width_of(encoding)) - 1)


def _encode_floats(values: Floats, format: Format) -> Array:
    """The format holds `values`."""
    magnitude = np.abs(values)
    # A normal number is its float32 pattern, without the low zeros and with another bias.
    fields = magnitude.view(np.uint32) >> FP32.mantissa_bits - format.mantissa_bits
    normal = fields.astype(np.int64) - (FP32.bias - format.bias << format.mantissa_bits)
    # A subnormal one counts steps of the smallest.
    steps = np.ldexp(magnitude, format.mantissa_bits - format.min_exponent).astype(np.int64)
    codes = np.where(magnitude < format.smallest_normal, steps, normal)
    codes = np.where(np.isinf(values), _top_exponent(format), codes)
    codes = codes | np.signbit(values).astype(np.int64) << format.bits - 1

    if not (is_nan := np.isnan(values)).any():
        return np.asarray(codes)
    if (code := nan_code(format)) is None:
        raise ValueError(f"x holds NaN, for which {format} has no code")
    return np.where(is_nan, code, codes)


def _encode_exactly(x: ArrayLike, encoding: IntFormat | Scale) -> Array:
    given = to_numpy(x, "x")
    if not np.can_cast(given.dtype, np.float64):
        raise TypeError(f"x has dtype {given.dtype}; it must hold real numbers")
    values = given.astype(np.float64)
    if isinstance(encoding, IntFormat):
        codes = values.astype(np.int64) & (1 << encoding.bits) - 1
        holds = f"whole numbers from {encoding.min} to {encoding.max}"
    elif encoding == "ue8m0":
        codes = np.where(np.isnan(values), _E8M0_NAN, np.frexp(values)[1] - 1 + _E8M0_BIAS)
        codes = codes.clip(0, _E8M0_NAN)
        holds = "powers of two from 2**-127 to 2**127, and NaN"
    else:
        codes = _encode_floats(basic.round(np.abs(values), _E4M3, backend="reference"), _E4M3)
        holds = "the values of e4m3 that are not negative"

    decoded = _decode(codes, encoding)
    if (changed := (decoded != values) & ~(np.isnan(decoded) & np.isnan(values))).any():
        raise ValueError(f"x holds {given[changed][0]}, but {encoding} has only {holds}")
    return np.asarray(codes)


def _checked_codes(bits: ArrayLike, encoding: Encoding) -> Array:
    """The codes as int64, if they fit the encoding."""
    codes, width = to_numpy(bits, "bits"), width_of(encoding)
    is_empty_list = codes.size == 0 and not (isinstance(bits, np.ndarray) or is_tensor(bits))
    if codes.dtype.kind not in "iu" and not is_empty_list:
        raise TypeError(
            f"bits has dtype {codes.dtype}; it must hold integers of {width} bits, such as"
            " fl.to_bits gives"
        )
    if codes.dtype.kind == "i" and codes.itemsize * 8 == width:
        codes = codes.view(_code_dtype(encoding))
    if (outside := (codes < 0) | (codes > (1 << width) - 1)).any():
        hint = "; shift a 32-bit register right by 13" if encoding == TF32 else ""
        raise ValueError(
            f"bits holds {int(codes[outside][0]):#x}, but the codes of {encoding} have {width}"
            f" bits{hint}"
        )
    return codes.astype(np.int64)


def _decode(codes: Array, encoding: Encoding) -> Array:
    if isinstance(encoding, Format):
        return _decode_floats(codes, encoding)
    if isinstance(encoding, IntFormat):
        return np.where(codes > encoding.max, codes - (1 << encoding.bits), codes)
    if encoding == "ue4m3":
        return _decode_floats(codes, _E4M3)
    powers = np.ldexp(1.0, (codes - _E8M0_BIAS).astype(np.int32))
    return np.where(codes == _E8M0_NAN, np.nan, powers).astype(np.float32)


def _decode_floats(codes: Array, format: Format) -> Floats:
    sign_bit, leading_one = 1 << format.bits - 1, 1 << format.mantissa_bits
    unsigned = codes & sign_bit - 1
    field, mantissa = unsigned >> format.mantissa_bits, unsigned & leading_one - 1
    significand = np.where(field > 0, mantissa + leading_one, mantissa).astype(np.float64)
    exponent = np.maximum(field, 1) - format.bias - format.mantissa_bits
    magnitude = np.ldexp(significand, exponent.astype(np.int32))

    is_nan = np.zeros(codes.shape, np.bool)
    if format.specials == "ieee":
        magnitude = np.where(unsigned == _top_exponent(format), np.inf, magnitude)
        is_nan = unsigned > _top_exponent(format)
    elif format.specials == "fn":
        is_nan = unsigned == nan_code(format)
    elif format.specials == "fnuz":
        is_nan = codes == nan_code(format)
    values = np.where(codes & sign_bit, -magnitude, magnitude)
    return np.where(is_nan, np.nan, values).astype(np.float32)
