"""Products whose operands arrive quantised."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx.helper import np_dtype_to_tensor_dtype

from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Value
from fakelowp.torch.aten.table import Call, ints, lowering

_TENSOR_WISE, _ROW_WISE = 0, 1  # Of torch.nn.functional.ScalingType.
# For each byte, its low and its high four bits, less the zero point.
_NIBBLES = np.array([[byte % 16 - 8, byte // 16 - 8] for byte in range(256)], np.float32)


@lowering("_scaled_mm")
def scaled_matmul(
    c: Call,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value = None,
    scale_result: Value = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Value:
    for scale, per_line in (scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1])):
        if scale.dtype != np.float32 or not (scale.shape == per_line or set(scale.shape) <= {1}):
            raise Unsupported("only float32 scales, for a tensor or for each row, are covered")
    return c.op(
        "ScaledMatMul",
        *(a, b, scale_a, scale_b, bias, scale_result),
        output_dtype=np_dtype_to_tensor_dtype(c.result.dtype),
        fast_accumulation=int(use_fast_accum),
        specs=[c.result],
    )


@lowering("_scaled_mm_v2")
def scaled_matmul_by_recipes(
    c: Call,
    a: Value,
    b: Value,
    scale_a: Sequence[Value],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Value],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Value,
    out_dtype: Any,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Value:
    if contraction_dim or not {*recipe_a, *recipe_b} <= {_TENSOR_WISE, _ROW_WISE}:
        raise Unsupported("only scales for a tensor or for each row are covered")
    return scaled_matmul(c, a, b, scale_a[0], scale_b[0], bias, use_fast_accum=use_fast_accum)


@lowering("_weight_int8pack_mm", in_steps="always")
def int8_weights(c: Call, x: Value, weights: Value, scales: Value) -> Value:
    return c.op("Mul", c.op("MatMul", x, c.cast(c.permute(weights, [1, 0]))), scales)


@lowering("_weight_int4pack_mm_for_cpu", in_steps="always")
def int4_weights(c: Call, x: Value, packed: Value, group: int, scales_and_offsets: Value) -> Value:
    depth, columns = x.shape[1], packed.shape[0]
    steps = c.reshape(_unpacked(c, packed, depth, columns), [depth // group, group, columns])
    scales, offsets = (
        c.reshape(c.op("Gather", scales_and_offsets, ints(i), axis=2), [depth // group, 1, columns])
        for i in range(2)
    )
    weights = c.op("Add", c.op("Mul", steps, scales), offsets)
    return c.op("MatMul", x, c.reshape(weights, [depth, columns]))


def _unpacked(c: Call, packed: Value, depth: int, columns: int) -> Value:
    """[depth, columns]. PyTorch stores a strip of columns at a time, row by row, in a way that
    depends on the CPU: a byte has a column from each half of a whole strip if the CPU has AVX2,
    and otherwise two neighbours."""
    capability = torch.backends.cpu.get_cpu_capability()
    width = 64 if capability == "AVX512" else 32
    whole = columns - columns % width
    indices = c.cast(c.reshape(packed, [columns, depth // 2]), np.dtype(np.int32))
    parts = []
    for first, end, strip in (0, whole, width), (whole, columns, columns - whole):
        if first < end:
            rows = c.op("Slice", indices, ints([first]), ints([end]))
            shape = (end - first) // strip, depth, strip // 2
            pairs = c.op("Gather", _NIBBLES, c.reshape(rows, shape))
            in_halves = strip == width and capability in ("AVX2", "AVX512")
            in_order = c.permute(pairs, [1, 0, 3, 2] if in_halves else [1, 0, 2, 3])
            parts.append(c.reshape(in_order, [depth, end - first]))
    return c.op("Concat", *parts, axis=1)
