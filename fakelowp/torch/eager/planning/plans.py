"""One eager operator as a compiled graph, which serves for every call with the same signature.

It is recorded and compiled just as under torch.compile, so the two give the same bits.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from fakelowp._types import Array
from fakelowp.arithmetic.per_node.numerics import GENERAL
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.builders import Recorder, Spec
from fakelowp.graph.nodes import declares_16_bits
from fakelowp.graph.passes.selection import profile_for, unmatched
from fakelowp.graph.runtime.compiler import compile_nodes
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.binding import takes_packed
from fakelowp.ops.core.catalog import newest_operator
from fakelowp.ops.core.context import Context
from fakelowp.torch._private import OpOverload, tree_map
from fakelowp.torch.aten.calls.work import multiply_adds
from fakelowp.torch.aten.kernels import FLOAT32_LIMIT
from fakelowp.torch.aten.table import Number, base_name
from fakelowp.torch.aten.translation import record
from fakelowp.torch.eager.planning.layouts import Layout
from fakelowp.torch.eager.planning.weights import SMALLEST_PACKED, Packing, packed_weights
from fakelowp.torch.eager.routes import Args, Kwargs
from fakelowp.torch.eager.tracking.shadows import Shadows
from fakelowp.torch.tensors import (
    HALVES,
    as_array,
    as_tensor,
    numpy_dtype,
    results_of,
    spec_of,
)

Feed: TypeAlias = Tensor | float

# Their lowerings never look at the value of a Python float.
_TAKE_NUMBERS = {"add", "addcdiv", "addcmul", "div", "mul", "sub"}
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
# The position of the right operand among the feeds.
_WEIGHTS_AT = {torch.ops.aten.mm.default: 1, torch.ops.aten.addmm.default: 2}


def takes_numbers(op: OpOverload, profile: Profile) -> bool:
    """Whether Python floats are fed on each run: an optimizer's are new with every step.

    They are fed as float32, and a device's own division may need all of a divisor's digits.
    """
    name = base_name(op)
    return name in _TAKE_NUMBERS and (name != "div" or profile.operators == GENERAL)


def is_fed(x: Any) -> bool:
    """The others are constants: the limit may saturate, and the caller may flush subnormals."""
    return type(x) is float and (_SMALLEST_NORMAL <= abs(x) < FLOAT32_LIMIT or x == 0)


class Plan:
    """`example` is what PyTorch returns, and `shadowed` whether any input has a shadow.

    Raises Unsupported if the call cannot be emulated.
    """

    def __init__(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        example: Any,
        labels: NodeLabels,
        profile: Profile,
        kernels: Kernels,
        shadowed: bool,
    ) -> None:
        self._inputs: list[tuple[str, Layout | None]] = []
        self._weights: tuple[int, Packing] | None = None
        self.work = multiply_adds(op, args, example)
        graph = self._recorded(op, args, kwargs, example, labels, profile)

        self.has_16_bits = declares_16_bits(graph)
        self.matched: set[Rule] = set(profile.rules) - set(unmatched(profile.rules, graph))
        profile = profile.for_graph(self.has_16_bits)
        widens = bool(profile.rules) and any(profile_for(node, profile).widens for node in graph)
        self._shadowed = shadowed
        self._program = compile_nodes(
            graph, graph.outputs, kernels, profile, open_edges=shadowed or widens
        )

        position = _WEIGHTS_AT.get(op)
        if position and args[position].numel() >= SMALLEST_PACKED and not (shadowed or widens):
            weights, product = args[position], graph.node(0)
            numerics = profile_for(product, profile).resolve(dtypes=[numpy_dtype(weights.dtype)])
            method = numerics.quantized
            is_reusable = not method or not (labels.weight == 0 or method.recipe.has_state)
            if is_reusable and takes_packed(numerics, newest_operator(product.op_type)):
                self._weights = position, Packing(Context(kernels, numerics), weights)

    def _recorded(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        example: Any,
        labels: NodeLabels,
        profile: Profile,
    ) -> ir.Graph:
        """The call's graph. It gives the results at `_computed`, then those at `_updated`."""
        recorder, results = Recorder(typed=True, profile=profile), results_of(example)
        recorder.scope = op.__name__
        is_double = any(spec and spec.dtype == np.float64 for spec in results.specs)
        self._number_dtype = np.dtype(np.float64 if is_double else np.float32)

        def symbolic(x: Any) -> Any:
            is_tensor = isinstance(x, Tensor)
            if not is_tensor and not (takes_numbers(op, profile) and is_fed(x)):
                return x
            spec = spec_of(x) if is_tensor else Spec(self._number_dtype, ())
            symbol = recorder.input(f"x{len(self._inputs)}", spec)
            self._inputs.append((symbol.name, Layout(x) if is_tensor else None))
            return symbol if is_tensor else Number(symbol.name, *spec)

        symbols, named_symbols = tree_map(symbolic, (args, kwargs))
        lowered = record(recorder, labels, op, symbols, named_symbols, results, (args, kwargs))
        made = dict(enumerate(lowered.values))
        self._kind = type(example) if results.several else None
        self._layouts = [
            None if y is None else Layout(y) for y in (example if results.several else [example])
        ]
        self._computed = [i for i, y in made.items() if y is not None and self._layouts[i]]
        self._updated = list(lowered.updates)
        first = self._layouts[0]
        is_usual = not (self._kind or self._updated) and first and not first.is_empty
        self._only_result = first if is_usual else None
        outputs = [*(made[i] for i in self._computed), *lowered.updates.values()]
        model = recorder.finish("eager", {f"y{i}": y for i, y in enumerate(outputs)})
        return ir.from_proto(model).graph

    def run(self, feeds: Sequence[Any], shadows: Shadows | None) -> Any:
        """What the operator returns."""
        values: dict[str, Any] = {}
        for (name, layout), x in zip(self._inputs, feeds, strict=True):
            if layout is None:
                values[name] = np.array(x, self._number_dtype)
            elif self._shadowed and shadows and (shadow := shadows.get(x)) is not None:
                values[name] = as_array(shadow)
            else:
                values[name] = layout.array(x)
        if self._weights:
            position, packing = self._weights
            name, _ = self._inputs[position]
            values[name] = packed_weights.operand(feeds[position], values[name], packing)
        for name, x in values.items():
            if type(x) is np.ndarray and not x.flags.aligned:  # A weight mapped from a file may be.
                values[name] = x.copy("K")

        arrays = self._program.views(values)

        if (only := self._only_result) and arrays[0].dtype == only.array_dtype:
            return only.holding(arrays[0])
        results: list[Any] = [layout and layout.empty() for layout in self._layouts]
        for i, array in zip(self._computed, arrays, strict=False):
            _fill(results[i], self._layouts[i], array, shadows)
        for i, array in zip(self._updated, arrays[len(self._computed) :], strict=True):
            _fill(feeds[i], self._inputs[i][1], array, shadows)
            if shadows and array.dtype != np.float32:
                shadows.refresh(feeds[i])
        return self._kind(results) if self._kind else results[0]


def _fill(target: Tensor, layout: Any, array: Array, shadows: Shadows | None) -> None:
    if layout.is_empty:
        return
    if array.dtype == layout.array_dtype:
        layout.array(target)[...] = array
        return
    target.copy_(values := as_tensor(array))
    if shadows is not None and target.dtype in HALVES and values.dtype == torch.float32:
        shadows.set(target, values)
