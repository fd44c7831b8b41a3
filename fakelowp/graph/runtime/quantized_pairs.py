"""Runs a product whose operands both come from a DequantizeLinear on the codes themselves.

That is what a runtime makes of such a graph. A profile that casts a float32 model runs the nodes as
they are written.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.formats import DTYPE_FORMATS
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.nodes import attributes_of, constant_of, describe, dtype_of, name_of
from fakelowp.graph.passes.selection import labels_of
from fakelowp.graph.runtime.program import Step
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.context import Context
from fakelowp.ops.standard.casts import convert
from fakelowp.ops.standard.products.dequantized import Codes, dequantized_product

_PRODUCTS = "MatMul", "Gemm", "Conv"
_INTEGERS = {np.dtype(np.int8), np.dtype(np.uint8)}

# The inputs of the first DequantizeLinear, those of the second, and the bias.
_Inputs = list[ir.Value | None]


def find_pairs(profiles: Mapping[ir.Node, Profile]) -> dict[ir.Node, _Inputs]:
    """Each such product, with what it reads instead of its inputs."""
    found = {}
    for node, profile in profiles.items():
        if node.op_type not in _PRODUCTS or node.domain or profile.dtypes != "declared":
            continue
        x, w = (_dequantizer(value, profiles) for value in node.inputs[:2])
        if x and w and _fit(node, x, w) and _has_unit(profile, x, w):
            found[node] = [*_padded(x), *_padded(w), _padded(node)[2]]
    return found


def unread_dequantizers(pairs: Collection[ir.Node], outputs: Collection[ir.Value]) -> set[ir.Node]:
    operands = {value for node in pairs for value in node.inputs[:2] if value is not None}
    return {
        producer
        for value in operands.difference(outputs)
        if (producer := value.producer())
        and all(reader in pairs and position < 2 for reader, position in value.uses())
    }


def _padded(node: ir.Node) -> _Inputs:
    return [*node.inputs, None][:3]


def _dequantizer(value: ir.Value | None, profiles: Mapping[ir.Node, Profile]) -> ir.Node | None:
    node = None if value is None or value.dtype is None else value.producer()
    if node is None or node not in profiles or node.domain or node.op_type != "DequantizeLinear":
        return None
    return None if attributes_of(node).get("block_size") else node


def _has_one_scale(dequantizer: ir.Node) -> bool:
    scale = dequantizer.inputs[1]
    shape = None if scale is None else scale.shape
    return shape is not None and shape.is_static() and math.prod(shape.numpy()) == 1


def _fit(product: ir.Node, x: ir.Node, w: ir.Node) -> bool:
    """Whether no scale varies along k."""
    if not _has_one_scale(x) or _has_one_scale(w):
        return _has_one_scale(x)
    rank = len(w.inputs[0].shape or ()) if w.inputs[0] else 0
    comes_first = product.op_type == "Conv" or attributes_of(product).get("transB")
    channels = 0 if comes_first else rank - 1
    return rank > 1 and attributes_of(w).get("axis", 1) in (channels, channels - rank)


def _code_dtypes(*codes: ir.Value | None) -> list[Any]:
    return [None if value is None else dtype_of(value) for value in codes]


def _has_unit(profile: Profile, x: ir.Node, w: ir.Node) -> bool:
    dtypes = _code_dtypes(x.inputs[0], w.inputs[0])
    if any(dtype is None for dtype in dtypes) or profile.recipe:
        return False
    if _INTEGERS.issuperset(dtypes):
        return True
    zero_points = [constant_of(value) for node in (x, w) for value in node.inputs[2:] if value]
    are_zero = all(z is not None and not z.astype(np.float32).any() for z in zero_points)
    return are_zero and all(DTYPE_FORMATS.get(dtype) in dict(profile.units) for dtype in dtypes)


def pair_step(
    node: ir.Node,
    inputs: _Inputs,
    kernels: Kernels,
    profile: Profile,
    constant: Callable[[ir.Value], Array | None],
) -> Step:
    floats = [dtype for dtype in _code_dtypes(inputs[0], inputs[3]) if dtype not in _INTEGERS]
    ctx = Context(kernels, profile.resolve(dtypes=floats), labels_of(node))
    attributes, (result_dtype,) = attributes_of(node), _code_dtypes(node.inputs[0])

    def run(*values: Any) -> list[Array]:
        y = dequantized_product(ctx, attributes, Codes(*values[:3]), Codes(*values[3:6]), values[6])
        return [convert(ctx, y.values, result_dtype)]

    def argument(value: ir.Value) -> Any:
        array = constant(value)
        return name_of(value) if array is None else array

    arguments = [None if value is None else argument(value) for value in inputs]
    return Step(run, arguments, [name_of(node.outputs[0])], describe(node))
