"""PyTorch 2.14.1's eager CUDA kernels, as far as they are data; the rest is in `ops/devices`."""

from dataclasses import replace
from typing import NamedTuple

from fakelowp.arithmetic.devices.evidence import Evidence
from fakelowp.arithmetic.formula_text import FunctionName
from fakelowp.arithmetic.orders import Blocks, Halves, Lanes, Order
from fakelowp.arithmetic.profiles import Profile


class Gpu(NamedTuple):
    """`name` is that of its bare profile. Long sums and attention depend on `multiprocessors`."""

    name: str
    multiprocessors: int


# By profile, which is also the name of its set of operators. The H100 is the SXM5 card.
TORCH_GPUS = {"torch-a100": Gpu("a100", 108), "torch-h100": Gpu("h100", 132)}

WARP = 32
VECTOR_BYTES = 16  # What one thread loads at once.


def block_tree(width: int = WARP) -> Order:
    """How a block adds its threads' sums: each run of `width` by halves, and then the runs."""
    return Blocks(width, each=Halves(), combine=Halves())


SOFTMAX_THREADS = 1024
# By the longest last axis that each is for: a warp takes a row, or a block does.
SOFTMAX_ORDERS = {
    2048: Lanes(WARP, combine=Halves()),
    9216: Lanes(SOFTMAX_THREADS, combine=block_tree()),
}

# CUDA's sqrt and reciprocal are correctly rounded. Its other functions are not described.
_OWN_FUNCTIONS: tuple[FunctionName, ...] = (
    "exp", "exp2", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf", "sin", "cos",
    "rsqrt", "silu", "gelu", "gelu_tanh",
)  # fmt: skip
_FUNCTIONS = tuple((name, f"torch-cuda.{name}") for name in _OWN_FUNCTIONS)


def torch_profile(name: str, bare: Profile) -> Profile:
    return replace(
        bare,
        name=name,
        functions=_FUNCTIONS,
        operators=name,
        evidence="PyTorch 2.14.1's CUDA kernels, interpreted from their machine code and not"
        " measured on a GPU. cuBLAS is taken to walk k once.",
    )


EVIDENCE = (
    Evidence(
        ("Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Sqrt", "Reciprocal", "Pow", "Function"),
        "interpreted",
        "in float32, bf16 and fp16; Pow by -0.5 is rsqrt",
    ),
    Evidence(
        ("Sigmoid", "Swish", "Gelu", "Softplus", "Elu", "HardSwish", "HardSigmoid", "Relu"),
        "interpreted",
    ),
    Evidence(
        ("Add", "Sub", "Mul", "Div", "Mod", "MultiplyAdd", "LeakyRelu"),
        "interpreted",
        "a division by a Python number multiplies by its reciprocal",
    ),
    Evidence(("PRelu",), "definition", "one multiplication, as in LeakyRelu"),
    Evidence(
        ("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization"),
        "interpreted",
        "which kernel runs, and on how many threads, is read from PyTorch's source",
    ),
    Evidence(
        ("ReduceSum", "ReduceMean", "ReduceL2", "CumSum"),
        "interpreted",
        "likewise; CumSum of a single row is undescribed",
    ),
    Evidence(
        ("Attention",),
        "interpreted",
        "FlashAttention-2, with split keys, and the memory-efficient kernel for masks; in bf16 and"
        " fp16. cuDNN is taken to be turned off",
    ),
    Evidence(
        ("MatMul", "Gemm"),
        "definition",
        "cuBLAS is closed: k is one walk through the GPU's matrix unit, unless a rule splits it,"
        " and the bias joins in float32. Products in float32, or with a vector, are undescribed",
    ),
    Evidence(("Conv", "ConvTranspose"), "undescribed", "cuDNN is closed"),
    Evidence(("*",), "undescribed", "unless it only moves, compares, selects or casts"),
)
