"""The oracles of tests/spec can fail: each small fault, planted in an operator, is caught.

A fault is one replacement in the source of one function. When that function is rewritten, restate
the fault in its new terms.
"""

import inspect
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import pytest
from spec.arithmetic import ARITHMETICS
from spec.checking import disagreements

from fakelowp.ops.core import functions, long_sums
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.custom import operators
from fakelowp.ops.standard import (
    activations,
    elementwise,
    generators,
    normalization,
    quantization,
    reductions,
)
from fakelowp.ops.standard.folds import losses, scans
from fakelowp.ops.standard.images import interpolation, pooling, resizing, sampling
from fakelowp.ops.standard.movement import scatter, shapes
from fakelowp.ops.standard.products import (
    attention,
    attention_inputs,
    convolution,
    einsum,
    transposed_convolution,
)


class Fault(NamedTuple):
    operator: str
    description: str
    function: Callable
    right: str
    wrong: str

    def __str__(self):
        return f"{self.operator}: {self.description}"


FAULTS = [
    # Where a value is rounded.
    Fault(
        "Attention",
        "the mask is not rounded",
        attention_inputs._added_mask,
        "ctx.load(mask.astype(np.float32))",
        "mask.astype(np.float32)",
    ),
    Fault(
        "Attention",
        "the scores are rounded",
        attention._Tiles._scores,
        "ctx.float32(ctx.matmul(",
        "ctx.read(ctx.matmul(",
    ),
    Fault(
        "Attention",
        "the probabilities pass through storage",
        attention._Tiles.whole_rows,
        "weights.values",
        "self._ctx.write(weights)",
    ),
    Fault(
        "RotaryEmbedding",
        "the tables are not rounded",
        attention.rotary_embedding,
        "ctx.read(",
        "ctx.float32(",
    ),
    Fault(
        "Einsum",
        "intermediates pass through storage",
        einsum._contract,
        "None if last else TO_FP32",
        "None",
    ),
    Fault(
        "Gemm",
        "the product is rounded before alpha",
        Context.affine,
        "else alpha * total",
        "else alpha * self.read(total.values)",
    ),
    Fault(
        "Conv",
        "the bias is not rounded",
        convolution.checked_bias,
        "ctx.read(bias",
        "ctx.float32(bias",
    ),
    Fault(
        "ScatterElements",
        "each update is rounded",
        scatter._scatter,
        "_combine(reduction, y, places, ctx.load(updates) if floats else updates)",
        "for i in range(len(places)): "
        "_combine(reduction, y := ctx.store(y), places[[i]], ctx.store(updates[[i]]))",
    ),
    Fault(
        "ScatterND",
        "the updates are not rounded",
        scatter._scatter,
        "ctx.load(updates)",
        "updates",
    ),
    Fault(
        "BatchNormalization",
        "the running statistics are not rounded",
        normalization.batch_normalization,
        "running.append(ctx.write(",
        "running.append((lambda term: term.values)(",
    ),
    Fault(
        "LayerNormalization",
        "the bias is not rounded",
        normalization.layer_normalization,
        "ctx.read(bias)",
        "ctx.float32(bias)",
    ),
    Fault(
        "LayerNormalization",
        "float32 statistics are rounded to the data's dtype",
        normalization.layer_normalization,
        "ctx.stored_statistic(mean)",
        "ctx.stored(mean)",
    ),
    Fault(
        "GroupNormalization",
        "it rounds before the scale",
        normalization._normalize_groups,
        "ctx.float32(y)",
        "ctx.read(y)",
    ),
    Fault(
        "CumSum",
        "each partial sum is rounded",
        scans.cumulative_sum,
        "_scan(np.add, ctx.load_if_float(x), axis.item(), exclusive, reverse)",
        "_scan(np.frompyfunc(lambda a, b: ctx.store(np.asarray(np.float32(a + b))).item(), 2, 1,"
        " identity=0), ctx.load(x).astype(object), axis.item(), exclusive, reverse).astype('f')",
    ),
    Fault(
        "SoftmaxCrossEntropyLoss",
        "the log-probabilities are rounded first",
        losses.softmax_cross_entropy,
        "_loss(ctx, log_probabilities,",
        "_loss(ctx, ctx.store(log_probabilities),",
    ),
    Fault("CumSum", "it starts from -0", scans.cumulative_sum, "sums += 0", "pass"),
    Fault(
        "ArgMax", "the input is not rounded", reductions._position_of, "ctx.load_if_float(x)", "x"
    ),
    Fault(
        "QuantizeLinear",
        "the scale is rounded",
        quantization.quantize_linear,
        "ctx.float32(spread(scale",
        "ctx.read(spread(scale",
    ),
    Fault(
        "Resize",
        "it rounds between the axes",
        interpolation.filter_axis,
        "x.take(",
        "ctx.store(x).take(",
    ),
    Fault(
        "GridSample",
        "the grid is rounded",
        sampling.grid_sample,
        "grid.astype(np.float32)",
        "ctx.store(grid)",
    ),
    Fault(
        "Range",
        "the values pass through float32",
        generators.count_up,
        "first + np.arange(count) * step",
        "np.float32(first + np.arange(count) * step)",
    ),
    Fault("Reshape", "the data is rounded", shapes.reshape, "x.reshape(", "ctx.store(x).reshape("),
    Fault(
        "ConstantOfShape",
        "the value does not saturate",
        shapes.constant_of_shape,
        "ctx.saturated(fill)",
        "fill",
    ),
    # The order of the steps.
    Fault(
        "Sum",
        "the later inputs are added backwards",
        elementwise.add_all,
        "inputs[1:]",
        "inputs[:0:-1]",
    ),
    Fault(
        "ReduceSum",
        "the terms are added backwards",
        Term._reduced,
        "(self.ctx.kernels, lines,",
        "(self.ctx.kernels, lines[:, ::-1].copy(),",
    ),
    Fault(
        "ReduceSum",
        "the terms of a row are added backwards",
        Term._along_rows,
        "fold, shape, operands)",
        "fold, shape, [Term.of(self.ctx, self.values[..., ::-1])])",
    ),
    Fault(
        "ReduceSum",
        "the blocks' sums are one chain",
        long_sums.sum_in_blocks,
        "sums, TO_FP32, block)",
        "sums, TO_FP32, 0)",
    ),
    Fault(
        "Softmax",
        "its sum is never blocked",
        Term._along_rows,
        '"reduce", fold, shape',
        '"reduce", Fold(fold.op), shape',
    ),
    Fault(
        "AveragePool",
        "the window is added backwards",
        pooling.window_sums,
        "_taps(x, axes, 0)",
        "[*_taps(x, axes, 0)][::-1]",
    ),
    Fault(
        "Einsum",
        "k takes the labels alphabetically",
        einsum._contract,
        "dict.fromkeys(left + right)",
        "sorted({*left, *right})",
    ),
    Fault("Resize", "the first axis goes first", resizing.resize, "reverse=True", "reverse=False"),
    Fault(
        "BatchNormalization",
        "the scale is applied on its own",
        normalization.batch_normalization,
        "* (gamma * inverse_root(var, epsilon))",
        "* gamma * inverse_root(var, epsilon)",
    ),
    Fault(
        "Int8Gemm",
        "the scales are grouped otherwise",
        operators.int8_gemm,
        "ctx.float32(w_scale) / ctx.float32(y_scale)",
        "(ctx.float32(w_scale) / ctx.float32(y_scale))",
    ),
    # The formula.
    Fault(
        "ConvTranspose",
        "the kernel is not mirrored",
        transposed_convolution.conv_transpose,
        "np.flip(w, tuple(range(2, w.ndim)))",
        "w",
    ),
    Fault(
        "Gelu", "the cube is two float32 products", functions._composed, "x.power(3)", "(x * x * x)"
    ),
    Fault(
        "Elu",
        "exp(x) - 1 stands for expm1",
        activations._elu,
        'v.apply("expm1")',
        '(v.apply("exp") - 1)',
    ),
    Fault(
        "HardSwish",
        "it divides by 6",
        activations.hard_swish,
        "_ramp(v, 1 / 6, 0.5)",
        "_ramp(v / 6, 1, 0.5)",
    ),
    Fault(
        "LogSoftmax",
        "log stands for log1p",
        activations.log_softmax_along,
        '- 1)).apply("log1p")',
        ')).apply("log")',
    ),
    Fault(
        "LayerNormalization",
        "the variance takes one pass",
        normalization.moments,
        "(centred * centred).mean(axes)",
        "(x * x).mean(axes) - mean * mean",
    ),
    Fault(
        "LayerNorm",
        "it multiplies by the reciprocal",
        operators.layer_norm,
        ".divided_by(deviation)",
        " * (1 / deviation)",
    ),
    Fault(
        "Mean",
        "it multiplies by the reciprocal",
        elementwise.mean,
        ".divided_by(len(inputs))",
        " * (1 / len(inputs))",
    ),
    Fault(
        "Dropout",
        "it multiplies by the reciprocal",
        generators.dropout,
        "(kept)) / (1 - ratio)",
        "(kept)) * (1 / (1 - ratio))",
    ),
    Fault(
        "Int8Quantize", "ties go away from zero", operators.int8_quantize, '"rint"', '"round_away"'
    ),
]


def recompiled(function, right, wrong):
    """The code after the replacement. Nothing runs, so no decorator registers it twice."""
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1, f"{right!r} must occur once in {function.__qualname__}"
    module = compile(source.replace(right, wrong), "<planted fault>", "exec")
    (code,) = (c for c in module.co_consts if inspect.iscode(c) and c.co_name == function.__name__)
    return code


def first_disagreement(operator):
    found = (text for arithmetic in ARITHMETICS for text in disagreements(operator, arithmetic))
    return next(found, None)


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_the_oracle_catches(fault, monkeypatch):
    # Swapping the code reaches every reference to the function, the registry's included.
    faulty = recompiled(fault.function, fault.right, fault.wrong)
    monkeypatch.setattr(fault.function, "__code__", faulty)
    # Only other values count: a fault that raises, or changes a shape or a dtype, is too easy.
    assert " differ;" in (first_disagreement(fault.operator) or "nothing is caught")


def test_recompiling_is_no_fault_in_itself(monkeypatch):
    monkeypatch.setattr(activations.gelu, "__code__", recompiled(activations.gelu, "def ", "def "))
    assert first_disagreement("Gelu") is None
