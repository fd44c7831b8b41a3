"""PyTorch 2.13's CPU kernels for AVX2, on one thread: the profile, and its orders of summation.

Which kernel runs depends on dtypes, sizes and strides; ops/devices/torch_cpu makes that choice.
"""

from fakelowp.arithmetic.devices.evidence import Evidence
from fakelowp.arithmetic.formats import BF16, FP16, FP32, Format
from fakelowp.arithmetic.formula_text import FunctionName
from fakelowp.arithmetic.orders import SEQUENTIAL, Blocks, Cascade, Halves, Lanes, Order
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import Chain

NAME = "torch-cpu"
LANES = 8  # Of float32, in a register. One that holds 16-bit values is widened into two.

# Products of 16-bit operands.
DOT = Lanes(
    8 * LANES,
    combine=Halves(),
    tail="after",
    rest=Lanes(LANES, combine=Halves(), tail="after", multiple=2 * LANES),
)
FOUR_CHAINS = Lanes(4, tail="first_lane")
PRODUCTS: dict[str, Order] = {"nt": DOT, "nn": FOUR_CHAINS, "tt": FOUR_CHAINS, "tn": SEQUENTIAL}
SMALLEST_GEMM = 400  # With fewer multiply-adds in each of its matrices, `bmm` is one chain.

# The sums of powers. The tail is the part that takes the scalar exp.
SOFTMAX_OF_16_BITS = Lanes(LANES, combine=Halves(), tail="after")
ATTENTION_SOFTMAX = Lanes(2 * LANES, combine=Halves(), tail="after", multiple=LANES)

# The 2-norm along memory. It has no vector code for fp16.
SUM_OF_SQUARES: dict[Format, Order] = {
    FP32: Lanes(LANES, tail="after"),
    BF16: Lanes(LANES, tail="after", multiple=2 * LANES),
    FP16: SEQUENTIAL,
}

KEYS_AT_ONCE = 512
# From this many queries on, attention takes that many at once.
QUERIES_AT_ONCE = {768: 256, 192: 64, 0: 32}
MKL_FEWEST_ROWS, MKL_FEWEST_COLUMNS = 4, 12
_MKL_LONGEST_CHAIN = 192

_CASCADE_LEVELS, _CASCADE_LEAST_BITS = 4, 4


def mkl_product(depth: int) -> Order:
    """MKL's order on an AMD Zen 3, for a result with enough rows and columns."""
    is_cut = depth > _MKL_LONGEST_CHAIN
    return Blocks(min(depth // 2, _MKL_LONGEST_CHAIN) if is_cut else _MKL_LONGEST_CHAIN)


def column_sum(length: int) -> Order:
    """`sum`, where neighbouring outputs keep the processor busy."""
    bits = max((length - 1).bit_length() // _CASCADE_LEVELS, _CASCADE_LEAST_BITS)
    return Cascade(1 << bits, _CASCADE_LEVELS)


def lone_sum(length: int) -> Order:
    """`sum` for an output by itself, or for one lane of a row."""
    return Lanes(4, each=column_sum(length // 4), tail="first_lane")


def row_sum(length: int, width: int) -> Order:
    """`sum` along memory, with `width` elements in a register."""
    each = lone_sum(length // width)
    if width > LANES:  # The register's two halves are added as they are loaded.
        each = Blocks(2, combine=each)
    return Lanes(LANES, each=each, tail="before", multiple=width)


def register_sum(length: int, width: int) -> Order:
    """The sum in a float32 softmax, and in `log_softmax`."""
    if length >= width:
        return Lanes(width, combine=Halves())
    return Lanes(LANES)


_FUNCTIONS: tuple[FunctionName, ...] = "exp", "log", "erf", "sigmoid", "silu", "gelu", "gelu_tanh"

PROFILE = Profile(
    NAME,
    FP32,
    Chain(FP32),
    dtypes="declared",
    operators=NAME,
    sums=Cascade(1 << _CASCADE_LEAST_BITS),
    functions=tuple((name, f"{NAME}.{name}") for name in _FUNCTIONS),
    evidence="Measured against PyTorch 2.13's AVX2 kernels on one thread: whole transformers in"
    " bf16 and fp16 are equal in every bit.",
)

EVIDENCE = (
    Evidence(
        ("mm", "addmm", "bmm", "baddbmm", "mv", "dot"),
        "measured",
        "In bf16 and fp16, on random shapes and strides with cancelling terms.",
    ),
    Evidence(
        ("sum", "mean", "vector_norm", "softmax", "log_softmax", "layer_norm", "rms_norm"),
        "measured",
        "In bf16, fp16 and float32, on random shapes and strides.",
    ),
    Evidence(
        ("add", "sub", "mul", "div", "reciprocal", "rsqrt", "pow", "sigmoid", "silu"),
        "measured",
        "On every bf16 and fp16 input, and on random float32 ones; pow for eight exponents.",
    ),
    Evidence(
        ("gelu", "tanh", "erf", "exp", "log", "sqrt"), "measured", "On every bf16 and fp16 input."
    ),
    Evidence(
        ("sin", "cos"),
        "measured",
        "On every bf16 and fp16 input, and every float32 from 2^-20 to 10,000,"
        " with MKL on an AMD Zen 3.",
    ),
    Evidence(
        ("scaled_dot_product_attention",),
        "measured",
        "In bf16 and fp16, on blocks of at least 4 queries and 12 keys, with MKL on an AMD Zen 3.",
    ),
    Evidence(
        ("float32 products", "float32 functions", "convolution", "gradients", "*"),
        "undescribed",
        "The general rule, with a warning. Moves, casts, comparisons and maxima are exact.",
    ),
)
