"""Cases of several nodes, for backends that fuse them or fold their constants."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import numpy as np
import onnx

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.testing.generate.drawing.case import Case, labels_by_extent
from fakelowp.testing.generate.drawing.drawer import OPSET
from fakelowp.testing.generate.drawing.theme import Theme

Draw: TypeAlias = Callable[[str, Theme], Case]
Evaluate: TypeAlias = Callable[[Case], Mapping[str, Array]]

# What compilers look for. Inputs that have a capital letter are constants.
_PATTERNS = (
    # Products with an epilogue, in sizes that fill a kernel's tiles in both directions.
    "(float[8,24] x, float[24,20] W, float[20] B) { p = MatMul(x, W) s = Add(p, B) y = Relu(s) }",
    "(float[128,64] x, float[64,128] W, float[128] B) { p = MatMul(x, W) y = Add(p, B) }",
    "(float[130,70] x, float[135,70] W, float[135] B) { p = Gemm<transB=1>(x, W, B) y = Gelu(p) }",
    "(float[8,24] x, float[24,20] W, float S) { p = MatMul(x, W) y = Mul(p, S) }",
    "(float[8,24] x, float[24,20] W, float[20,9] V) { p = MatMul(x, W) y = MatMul(p, V) }",
    "(float[8,24] x, float[24,20] W, float[20,9] V) { p = Gemm(x, W) r = Relu(p) y = Gemm(r, V) }",
    "(float[8,24] x, float[24,20] W) { p = MatMul(x, W) y = Softmax(p) }",
    # Attention
    "(float[2,9,16] q, float[2,12,16] k, float[2,12,8] v, float S, float[9,12] m) {"
    " t = Transpose<perm=[0,2,1]>(k) p = MatMul(q, t) s = Div(p, S) a = Add(s, m) w = Softmax(a)"
    " y = MatMul(w, v) }",
    # Convolutions
    "(float[1,3,8,8] x, float[4,3,3,3] W, float[4] G, float[4] B, float[4] M, float[4] Variance) {"
    " c = Conv(x, W) n = BatchNormalization(c, G, B, M, Variance) y = Relu(n) }",
    "(float[1,3,8,8] x, float[4,3,3,3] W, float[4,1,1] B) { c = Conv(x, W) y = Add(c, B) }",
    "(float[1,3,8,8] x, float[4,3,3,3] W, float[5,4,1,1] V) { c = Conv(x, W) y = Conv(c, V) }",
    "(float[1,3,8,8] x, float[4,3,3,3] W) {"
    " c = Conv(x, W) r = Relu(c) y = AveragePool<kernel_shape=[2,2]>(r) }",
    # Norms
    "(float[8,24] x, float[8,24] r, float[24] G, float[24] B) {"
    " s = Add(x, r) y = LayerNormalization(s, G, B) }",
    "(float[16,24] x, float[24] G, int64[1] Last) { q = Mul(x, x) m = ReduceMean(q, Last)"
    " r = Sqrt(m) i = Reciprocal(r) n = Mul(x, i) y = Mul(n, G) }",
    "(float[16,24] x, float[24] G, float[24] B, float Two, int64[1] Last) {"
    " m = ReduceMean(x, Last) d = Sub(x, m) q = Pow(d, Two) v = ReduceMean(q, Last) r = Sqrt(v)"
    " n = Div(d, r) g = Mul(n, G) y = Add(g, B) }",
    # Activations
    "(float[8,24] x, float RootTwo, float One, float Half) {"
    " d = Div(x, RootTwo) e = Erf(d) a = Add(e, One) m = Mul(x, a) y = Mul(m, Half) }",
    "(float[8,24] x, float[8,24] u) { s = Sigmoid(x) g = Mul(x, s) y = Mul(g, u) }",
    "(float[16,24] x, int64[1] Last) { e = Exp(x) s = ReduceSum(e, Last) y = Div(e, s) }",
    "(float[8,24] x) { s = Softmax(x) y = Log(s) }",
    # Algebra that holds only for real numbers
    "(float[8,24] x, float[24] A, float[24] B) { a = Add(x, A) y = Add(a, B) }",
    "(float[8,24] x, float[24] A, float[24] B) { a = Mul(x, A) y = Mul(a, B) }",
    "(float[8,24] x, float[8,24] z) { a = Add(x, z) y = Sub(a, z) }",
    "(float[8,24] x) { e = Exp(x) y = Log(e) }",
    "(float[8,24] x) { n = Cast<to=16>(x) y = Cast<to=1>(n) }",
    "(float[8,24] x) { n = Cast<to=10>(x) y = Cast<to=1>(n) }",
    "(float[8,24] x, float Step) { q = QuantizeLinear(x, Step) y = DequantizeLinear(q, Step) }",
    # Constants that are folded, values that cross a move, and one that is read and returned.
    "(float[8,24] x, float[24] A, float[24] B) { c = Mul(A, B) y = Add(x, c) }",
    "(float[8,24] x, float[24,8] z) { a = Mul(x, x) t = Transpose(a) y = Add(t, z) }",
    "(float[8,24] x, float[8,24] z) { y0 = Mul(x, z) a = Add(y0, x) y = Mul(a, y0) }",
)
_NAMED_CONSTANTS = {"Last": -1, "Half": 0.5, "One": 1, "RootTwo": 2**0.5, "Two": 2, "Step": 0.03}


@cache
def _parsed() -> list[onnx.GraphProto]:
    return [
        onnx.parser.parse_graph("g " + text.replace(") {", ") => () {", 1)) for text in _PATTERNS
    ]


def patterns_with(op_type: str, seed: int) -> Iterator[Case]:
    """The usual subgraphs of real models that contain this operator. Results are named y."""
    for number, graph in enumerate(_parsed()):
        if any(node.op_type == op_type for node in graph.node):
            rng = np.random.default_rng([seed, number])
            tensors = {value.name: _pattern_input(rng, value) for value in graph.input}
            outputs = [name for node in graph.node for name in node.output if name.startswith("y")]
            constants = {name for name in tensors if name[0].isupper()}
            yield Case(
                list(graph.node), tensors, outputs, OPSET, constants, labels_by_extent(tensors)
            )


def _pattern_input(rng: np.random.Generator, value: onnx.ValueInfoProto) -> Array:
    declared = value.type.tensor_type
    shape = [dim.dim_value for dim in declared.shape.dim]
    if value.name in _NAMED_CONSTANTS:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        return np.full(shape, _NAMED_CONSTANTS[value.name], dtype)
    x = np.asarray(rng.standard_normal(shape), np.float32)
    return np.abs(x) if value.name == "Variance" else x


def chained(first: str, second: str, draw: Draw, evaluate: Evaluate, theme: Theme) -> Case | None:
    """A case of `second` that reads the result of `first`, if either can take the other's shape."""
    before = draw(first, theme)
    result = evaluate(before)[before.outputs[0]]
    after = draw(second, replace(theme, shape=result.shape))
    if (wanted := after.tensors.get("x0")) is None or not is_float(result.dtype):
        return None
    if wanted.shape != result.shape:
        before = draw(first, replace(theme, shape=wanted.shape))
        result = evaluate(before)[before.outputs[0]]
    if (wanted.shape, wanted.dtype) != (result.shape, result.dtype):
        return None
    return _joined(before, after)


def _joined(before: Case, after: Case) -> Case:
    def renamed(name: str) -> str:
        return before.outputs[0] if name == "x0" else name and f"next_{name}"

    nodes = list(before.nodes)
    for original in after.nodes:
        nodes.append(node := onnx.NodeProto())
        node.CopyFrom(original)
        node.input[:], node.output[:] = map(renamed, original.input), map(renamed, original.output)
    later = {renamed(name): x for name, x in after.tensors.items() if name != "x0"}
    tensors = {**before.tensors, **later}
    return Case(
        nodes,
        tensors,
        [*before.outputs[1:], *map(renamed, after.outputs)],
        max(before.opset, after.opset),
        {*before.constants, *map(renamed, after.constants)} - {before.outputs[0]},
        labels_by_extent({name: x for name, x in tensors.items() if is_float(x.dtype)}),
    )
