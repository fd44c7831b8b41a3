"""Lowers an operator whose tensors have dynamic axes.

The lowerings take concrete shapes, and write them into constants. Rather than have a second set,
an operator is lowered at several random sizes. Where the nodes are the same each time, and only
constants differ, each such constant is fitted to the operator's own sizes, and computed from those.

A lowering may leave out a node that does nothing at one size, so the longest form counts.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Recorder, Spec, Symbol, Value
from fakelowp.graph.nodes import attributes_of, constant_of, name_of
from fakelowp.graph.passes.selection import labels_as_metadata
from fakelowp.torch._private import tree_leaves
from fakelowp.torch.aten.calls.strides import with_example_shape
from fakelowp.torch.aten.table import Number, base_name
from fakelowp.torch.aten.templates import LoweredCall
from fakelowp.torch.aten.translation import labels_of_call, scope_of, used_results
from fakelowp.torch.export.dynamic.axes import SYMBOLIC, Axes, Expression, Point, expression_of
from fakelowp.torch.export.dynamic.fitting import fitted_float, fitted_integer
from fakelowp.torch.export.dynamic.lowerings import DYNAMIC_LOWERINGS, DynamicCall
from fakelowp.torch.export.dynamic.sizes import INT64, Sizes
from fakelowp.torch.tensors import numpy_dtype, spec_of

_ENOUGH_SAMPLES = 4  # Two settle a linear function, and the others check it.


class _Sample(NamedTuple):
    point: Point
    call: LoweredCall


def _described(node: Node) -> list[Any]:
    """The examples of the node's results, and then of its arguments."""
    return tree_leaves([other.meta.get("val") for other in (node, *node.all_input_nodes)])


def sizes_in(node: Node) -> list[Expression]:
    """The symbolic sizes of its tensors, and its symbolic numbers."""
    sizes = (n for x in _described(node) for n in (x.shape if isinstance(x, Tensor) else [x]))
    return list(dict.fromkeys(expression_of(n) for n in sizes if isinstance(n, SYMBOLIC)))


def is_dynamic(node: Node) -> bool:
    """A view of a dynamic tensor may be static in all but its strides."""
    tensors = [x for x in _described(node) if isinstance(x, Tensor)]
    layouts = (n for x in tensors for n in (*x.stride(), x.storage_offset()))
    return bool(sizes_in(node)) or any(isinstance(n, SYMBOLIC) for n in layouts)


class DynamicTranslator:
    def __init__(self, recorder: Recorder, axes: Axes, values: dict[Node, Value]) -> None:
        self._recorder, self._axes, self._values = recorder, axes, values
        self.sizes = Sizes(recorder, axes, values)

    def translate(self, node: Node) -> Value:
        """Raises Unsupported if the node has no translation that holds for all sizes."""
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        target: Any = node.target
        result = node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(result, (*SYMBOLIC, int, float)) and "_local_scalar" not in str(target):
            return result  # Arithmetic on sizes, which is written when something needs it.
        self._recorder.scope = scope_of(node)
        self._recorder.metadata = labels_as_metadata(labels_of_call(node, "forward"))
        lowering = DYNAMIC_LOWERINGS.get(base_name(target))
        if lowering and self._varying(node):
            shapes = [x.shape for x in _described(node) if isinstance(x, Tensor)]
            spec = spec_of(self._axes.example.example(result))
            return lowering(DynamicCall(self._recorder, self.sizes, spec, shapes), *args, **kwargs)
        return self._written(node, self._samples(node))

    def _varying(self, node: Node) -> list[Expression]:
        return [size for size in sizes_in(node) if size.free_symbols - self._axes.fixed]

    def _samples(self, node: Node) -> Sequence[_Sample]:
        example = _Sample(self._axes.example, _lowered(node, self._axes.example))
        if not (varying := self._varying(node)):
            return [example]
        forms: dict[Any, list[_Sample]] = defaultdict(list)

        def is_settled(samples: Sequence[_Sample]) -> bool:
            """Near the example, a size such as `n // 64` may not change."""
            found = ({sample.point.number(size) for sample in samples} for size in varying)
            return len(samples) >= _ENOUGH_SAMPLES and all(len(sizes) > 1 for sizes in found)

        forms[_form(example.call.graph)].append(example)
        for point in *self._axes.near, *self._axes.far:
            with suppress(Unsupported):  # The program's own checks may rule these sizes out.
                call = _lowered(node, point)
                forms[_form(call.graph)].append(_Sample(point, call))
            longest = [forms[form] for form in forms if len(form) == max(map(len, forms))]
            if point is not self._axes.near[0] and (len(longest) > 1 or is_settled(longest[0])):
                break
        if len(longest) > 1 or len(longest[0]) < _ENOUGH_SAMPLES:
            raise Unsupported("its nodes change with the size")
        return longest[0]

    def _written(self, node: Node, samples: Sequence[_Sample]) -> Value:
        recorder, (point, call) = self._recorder, samples[0]
        given = [self._given(x, node) for x in _fed(node)]
        values: dict[Any, Value] = {None: None} | dict(zip(call.graph.inputs, given, strict=True))
        for name, value in call.graph.initializers.items():
            arrays: Any = [constant_of(s.call.graph.initializers[name]) for s in samples]
            values[value] = self._constant(node, arrays, [sample.point for sample in samples])
        first = next((x for x in _described(node)[len(call.results.specs) :]), None)
        shape = point.example(first).shape if isinstance(first, Tensor) and samples[1:] else ()
        for step in call.steps:
            made = recorder.op(
                step.op_type,
                *(values[x] for x in step.inputs),
                outputs=len(step.outputs),
                specs=[call.specs[name_of(y)] for y in step.outputs],
                metadata=with_example_shape(step.metadata_props, shape),
                **attributes_of(step),
            )
            values.update(zip(step.outputs, made if step.outputs[1:] else [made], strict=True))
        if call.updates:
            raise Unsupported("it writes into its inputs")
        results = [values[call.computed.get(i)] for i in range(len(call.results.specs))]
        return results if call.results.several else results[0]

    def _given(self, source: Node, node: Node) -> Value:
        value = self._values[source]
        is_number = isinstance(source.meta["val"], SYMBOLIC)
        return self.sizes.scalar(value, _number_dtype(node)) if is_number else value

    def _constant(self, node: Node, arrays: Sequence[Array], points: Sequence[Point]) -> Value:
        first = arrays[0]
        if all(x.tobytes() == first.tobytes() for x in arrays):
            return first
        if first.dtype == INT64 and first.ndim <= 1:
            sizes = [size for size in self._varying(node) if size.is_integer]
            columns = np.reshape(arrays, (len(arrays), -1)).T.tolist()
            fitted = [fitted_integer(column, points, sizes) for column in columns]
            return self.sizes.vector(fitted) if first.ndim else self.sizes.scalar(*fitted)
        if is_float(first.dtype) and not first.ndim and node.all_input_nodes:
            shape = list(map(expression_of, node.all_input_nodes[0].meta["val"].shape))
            return self.sizes.scalar(fitted_float(arrays, points, shape), first.dtype)
        raise Unsupported("a constant in it changes with the size")


def _is_fed(source: Node, node: Node) -> bool:
    """An element-wise operator takes a symbolic number as an input. To others, it is a size."""
    example = source.meta.get("val")
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return isinstance(example, Tensor) or (is_pointwise and isinstance(example, SYMBOLIC))


def _fed(node: Node) -> Iterator[Node]:
    return (source for source in node.all_input_nodes if _is_fed(source, node))


def _number_dtype(node: Node) -> np.dtype[Any]:
    described = _described(node)
    dtypes = [numpy_dtype(x.dtype) for x in described if isinstance(x, Tensor)]
    if np.dtype(np.float64) in dtypes:
        return np.dtype(np.float64)
    has_floats = any(map(is_float, dtypes)) or any(type(x) is torch.SymFloat for x in described)
    return np.dtype(np.float32) if has_floats else INT64


def _lowered(node: Node, point: Point) -> LoweredCall:
    examples = {source: point.example(source.meta.get("val")) for source in node.all_input_nodes}
    if "as_strided" in str(node.target):
        raise Unsupported("it depends on how its input lies in memory")

    def arguments(recorder: Recorder) -> Any:
        values = dict(examples)
        for source in _fed(node):
            is_tensor = isinstance(x := examples[source], Tensor)
            symbol: Symbol = recorder.input(
                "x", spec_of(x) if is_tensor else Spec(_number_dtype(node), ())
            )
            values[source] = symbol if is_tensor else Number(symbol.name, symbol.dtype, ())
        return map_arg((node.args, node.kwargs), values.__getitem__)

    results = used_results(node, point.example(node.meta.get("val")))
    given = map_arg((node.args, node.kwargs), examples.__getitem__)
    return LoweredCall(node.target, arguments, given, results)


def _form(graph: ir.Graph) -> tuple[Any, ...]:
    """For each node, all but the values of its constants."""

    def described(x: ir.Value | None) -> Any:
        return x and (x.name, None if x.const_value is None else x.const_value.shape.numpy())

    return tuple(
        (node.op_type, repr(attributes_of(node)), *map(described, node.inputs)) for node in graph
    )
