"""An exported program's `cond`, `while_loop`, `scan` and `map` as ONNX's If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Recorder, Spec, Value
from fakelowp.graph.passes.selection import labels_as_metadata
from fakelowp.torch._private import tree_leaves
from fakelowp.torch.aten.control_flow import bodies_of
from fakelowp.torch.aten.translation import module_path
from fakelowp.torch.export.dynamic.axes import Axes, Expression
from fakelowp.torch.export.dynamic.sizes import INT64, Sizes
from fakelowp.torch.tensors import spec_of

_TRUTH = Spec(np.dtype(bool), ())
_COMPARISONS = {
    "==": "Equal",
    "<": "Less",
    "<=": "LessOrEqual",
    ">": "Greater",
    ">=": "GreaterOrEqual",
}


class ControlFlow:
    """Translates one node. `inline` records a body on given inputs, and returns its results."""

    def __init__(
        self,
        node: Node,
        recorder: Recorder,
        axes: Axes,
        sizes: Sizes,
        inline: Callable[[GraphModule, Sequence[Value]], list[Value]],
    ) -> None:
        self._node, self._recorder, self._axes = node, recorder, axes
        self._sizes, self._inline = sizes, inline
        self._name = getattr(node.target, "__name__", "").removesuffix("_impl")
        results = tree_leaves(node.meta["val"])
        if not all(isinstance(y, torch.Tensor) for y in results):
            raise Unsupported("it gives a Python number or None; use a tensor")
        self._results = [self._spec(y) for y in results]

    def translate(self, values: dict[Node, Value]) -> list[Value]:
        known: dict[Node, Any] = values | bodies_of(self._node)
        arguments: Any = map_arg(self._node.args, known.__getitem__)
        results: list[Value] = getattr(self, f"_{self._name}")(*arguments)
        return results

    def _spec(self, example: torch.Tensor) -> Spec:
        return spec_of(self._axes.example.example(example))

    def _op(self, op_type: str, *inputs: Value, specs: Sequence[Spec], **attributes: Any) -> Any:
        path, recorder = module_path(self._node), self._recorder
        recorder.scope = "/".join(filter(None, (path, self._name)))
        recorder.metadata = labels_as_metadata(NodeLabels(module=path))
        made = recorder.op(op_type, *inputs, outputs=len(specs), specs=specs, **attributes)
        return made if specs[1:] else [made]

    def _truth(self, x: Any) -> Value:
        """A boolean without axes."""
        if isinstance(x, bool | int | torch.SymBool):
            return self._about_sizes(self._axes.settled(x))
        if x.ndim:
            (x,) = self._op("Squeeze", x, specs=[Spec(x.dtype, ())])
        if x.dtype != _TRUTH.dtype:
            (x,) = self._op("Cast", x, specs=[_TRUTH], to=onnx.TensorProto.BOOL)
        return x

    def _about_sizes(self, condition: Expression) -> Value:
        if not condition.free_symbols:
            return np.array(bool(condition))
        if isinstance(condition, sympy.Ne):
            return self._op("Not", self._about_sizes(~condition), specs=[_TRUTH])[0]
        if isinstance(condition, sympy.Rel):
            sides = [self._sizes.scalar(side) for side in condition.args]
            return self._op(_COMPARISONS[condition.rel_op], *sides, specs=[_TRUTH])[0]
        if not isinstance(condition, sympy.And | sympy.Or):
            raise Unsupported(f"the condition {condition} has no ONNX form")
        result, *others = map(self._about_sizes, condition.args)
        for other in others:
            (result,) = self._op(type(condition).__name__, result, other, specs=[_TRUTH])
        return result

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        def branch(body: GraphModule) -> onnx.GraphProto:
            return self._recorder.subgraph("branch", [], lambda: self._inline(body, operands))

        truth, branches = self._truth(predicate), [branch(if_true), branch(if_false)]
        return self._op(
            "If", truth, specs=self._results, then_branch=branches[0], else_branch=branches[1]
        )

    def _while_loop(self, condition: Any, body: Any, carried: Any, others: Any) -> Any:
        def goes_on(state: Sequence[Value]) -> Value:
            return self._truth(*self._inline(condition, [*state, *others]))

        def iteration(_number: Value, _truth: Value, *state: Value) -> list[Value]:
            results = self._inline(body, [*state, *others])
            return [goes_on(results), *results]

        first, inputs = goes_on(carried), [Spec(INT64, ()), _TRUTH, *self._results]
        graph = self._recorder.subgraph("body", inputs, iteration)
        return self._op("Loop", None, first, *carried, specs=self._results, body=graph)

    def _scan(self, body: Any, initial: Any, xs: Any, others: Any) -> Any:
        inputs = [*self._results[: len(initial)], *(Spec(x.dtype, x.shape[1:]) for x in xs)]
        graph = self._recorder.subgraph(
            "body", inputs, lambda *given: self._inline(body, [*given, *others])
        )
        return self._op(
            "Scan", *initial, *xs, specs=self._results, body=graph, num_scan_inputs=len(xs)
        )

    def _map(self, body: Any, xs: Any, others: Any) -> Any:
        return self._scan(body, [], xs, others)
