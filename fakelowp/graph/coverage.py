"""How much of a run is emulated, by the multiply-adds of products, convolutions and attention."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from fakelowp._messages import counted
from fakelowp._types import Array
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.graph.control_flow.unrolling import has_control_flow, unrolled
from fakelowp.graph.nodes import attributes_of, constant_of, name_of, with_nested
from fakelowp.graph.passes.placement import Placement, place
from fakelowp.graph.passes.selection import original_name
from fakelowp.graph.runtime.stepping import with_results

# From a node's inputs, its first result and its attributes.
_Count: TypeAlias = Callable[[Sequence[Any], Array, Mapping[str, Any]], int]


class Coverage(NamedTuple):
    """What `Session.coverage` returns. As text it is one line.

    Attributes:
        share: The emulated share of the multiply-adds. Element-wise arithmetic does not count.
            Where there are none, it is 1 unless something runs on the host.
        host: For each operator on the host, how many nodes there are.

    Examples:
        >>> fl.Session(square).coverage({"x": np.float32([3, 4])})
        Coverage(share=1.0, host={})
    """

    share: float
    host: dict[str, int]

    def __str__(self) -> str:
        # Rounded down, so that 100% means all.
        emulated = f"{math.floor(self.share * 1000) / 1000:.1%} of the multiply-adds are emulated"
        nodes = [f"{name} ({counted(count, 'node')})" for name, count in self.host.items()]
        return f"{emulated}; on the host: {', '.join(nodes) or 'nothing'}"


def coverage_of(model: ir.Model, placement: Placement, feeds: Mapping[str, Array]) -> Coverage:
    host = Counter(node.op_type for node in placement.host_reasons)
    on_host = {node.name for node in with_nested(placement.host_reasons)}
    plain = PROFILES["fp32"]
    flat = unrolled(model, feeds, plain) if has_control_flow(model) else model
    total = emulated = 0
    for region, given, results in with_results(flat, place(flat, plain, "native"), feeds, "native"):
        (node,) = region.nodes
        if (count := _COUNTS.get(node.op_type)) and results:
            inputs = [v and given.get(name_of(v), constant_of(v)) for v in node.inputs]
            work = count(inputs, next(iter(results.values())), attributes_of(node))
            total += work
            emulated += 0 if original_name(node) in on_host else work
    return Coverage(emulated / total if total else float(not host), dict(host))


def _product(inputs: Sequence[Any], y: Array, attributes: Mapping[str, Any]) -> int:
    a = inputs[0]
    return int(y.size * a.shape[-2 if attributes.get("transA") and a.ndim > 1 else -1])


def _convolution(weights: int) -> _Count:
    return lambda inputs, y, _: y.size * math.prod(inputs[weights].shape[1:])


def _transposed_convolution(inputs: Sequence[Any], y: Array, _: Mapping[str, Any]) -> int:
    return int(inputs[0].size * math.prod(inputs[1].shape[1:]))


def _attention(inputs: Sequence[Any], y: Array, _: Mapping[str, Any]) -> int:
    """Leaves out a cache's keys, and the projections that some forms include."""
    has_keys = len(inputs) > 1 and inputs[1] is not None and inputs[1].ndim > 2
    return int(2 * y.size * (inputs[1].shape[-2] if has_keys else inputs[0].shape[1]))


def _recurrence(inputs: Sequence[Any], y: Array, _: Mapping[str, Any]) -> int:
    x, w, r = inputs[:3]
    return int(math.prod(x.shape[:2]) * (w.size + r.size))


def _einsum(inputs: Sequence[Any], y: Array, attributes: Mapping[str, Any]) -> int:
    terms, _, output = attributes["equation"].replace(" ", "").partition("->")
    summed: dict[str, int] = {}
    for term, x in zip(terms.split(","), inputs, strict=True):
        before, _, after = term.partition("...")
        labelled = [
            *zip(before, x.shape, strict=False),
            *zip(after[::-1], x.shape[::-1], strict=False),
        ]
        summed |= {
            label: n for label, n in labelled if terms.count(label) > 1 and label not in output
        }
    return int(y.size * math.prod(summed.values())) if len(inputs) > 1 else 0


_COUNTS: dict[str, _Count] = {
    **dict.fromkeys(["MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "MatMulNBits"], _product),
    **dict.fromkeys(["FusedMatMul", "FusedGemm", "ScaledMatMul", "Int8Gemm"], _product),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat"], _product),
    **dict.fromkeys(["Conv", "ConvInteger", "DeformConv", "FusedConv"], _convolution(1)),
    **dict.fromkeys(["Attention", "MultiHeadAttention", "GroupQueryAttention"], _attention),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _recurrence),
    "QLinearConv": _convolution(3),
    "ConvTranspose": _transposed_convolution,
    "Einsum": _einsum,
}
