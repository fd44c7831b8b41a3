"""Which of PyTorch's kernels a node stands for, and whether that one is described.

The front end makes many ATen operators out of the same few nodes. A `Mul` is described if it is
`aten.mul`, but not if it is a step of `aten.var`, whose real kernel works in another way.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np

from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.devices.torch_cpu import LANES, NAME
from fakelowp.arithmetic.formats import BF16, DTYPE_FORMATS, FP16, FP32, Format, is_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.implementations.operators import OTHER_OPERATORS, implementation

_Function = TypeVar("_Function", bound=Callable[..., Any])

THROUGH_MKL = "in float32, which MKL computes"

# Every correct kernel gives the same values for these.
_EXACT = {
    "Abs", "ArgMax", "ArgMin", "Cast", "CastLike", "Ceil", "Clip", "Equal", "Floor",
    "GlobalMaxPool", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "LeakyRelu", "Less",
    "LessOrEqual", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu", "Round",
    "Sign", "Where", "BitCast", "Hardmax", "ThresholdedRelu",
}  # fmt: skip
_HALVES = {"bfloat16": BF16, "float16": FP16}
_implemented: set[str] = set()


def aten_name(ctx: Context) -> str:
    """ "add" for `aten.add.Tensor`; "" for a node that does not come from PyTorch."""
    return ctx.node.aten.partition(".")[2].partition(".")[0]


def result_format(ctx: Context) -> Format:
    """The format of the whole kernel's result. A step of a kernel is float32 in any case."""
    dtype = next(iter(ctx.dtypes), None)
    own = ctx.numerics.load.format if dtype is None else DTYPE_FORMATS.get(dtype, FP32)
    return ctx.node.call.result or own


def input_format(ctx: Context) -> Format:
    """The format of the kernel's first tensor."""
    dtype = ctx.node.call.argument(0)
    return _HALVES.get(dtype, FP32) if isinstance(dtype, str) else result_format(ctx)


def factor(ctx: Context, position: int) -> str | float:
    """The kernel's alpha or beta, which is "number" if it changes from run to run."""
    given = ctx.node.call.argument(position)
    return 1 if given is None else given


def narrowed(x: Term) -> Term:
    """`x` rounded to the kernel's own dtype."""
    return x.rounded(Conversion(result_format(x.ctx)))


def register_width(format: Format) -> int:
    return LANES if format == FP32 else 2 * LANES


def not_described(ctx: Context, form: str = "") -> Any:
    """Says so, and hands the node to the general rule."""
    name = aten_name(ctx) or ctx.node.op_type
    ctx.undescribed(f"{NAME} does not describe {name}{form and ' '}{form}")
    return NotImplemented


def kernel(
    op_type: str, *aten_names: str, takes_packed: bool = False
) -> Callable[[_Function], _Function]:
    """Registers the float arithmetic of an operator, where it stands for one of these kernels."""
    _implemented.add(op_type)

    def register(function: _Function) -> _Function:
        @implementation(NAME, op_type, takes_packed=takes_packed)
        @wraps(function)
        def checked(ctx: Context, *inputs: Any, **attributes: Any) -> Any:
            if not is_float(inputs[0].dtype) or inputs[0].dtype == np.float64:
                return NotImplemented
            if ctx.node.aten and aten_name(ctx) not in aten_names:
                return not_described(ctx)
            return function(ctx, *inputs, **attributes)

        return function

    return register


@implementation(NAME, OTHER_OPERATORS)
def other_operator(ctx: Context) -> None:
    """A cast goes by the type of the node that it serves, which answers for both."""
    has_floats = any(dtype is not None and is_float(dtype) for dtype in ctx.dtypes)
    if has_floats and ctx.node.op_type not in _EXACT and ctx.node.op_type not in _implemented:
        not_described(ctx)
