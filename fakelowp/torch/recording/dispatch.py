"""Runs each ATen operator in PyTorch, and writes down the nodes that would emulate it.

Operators take the routes of `emulate`, and get the same lowerings. So the graph gives the bits of
`emulate` under any profile, as long as Python would take the same path through the model.

| The operator                                  | In the graph                             |
|-----------------------------------------------|------------------------------------------|
| A view                                        | Nothing, until the view is read          |
| Exact, with constant inputs; or a random draw | Its result, as a constant                |
| One with a lowering                           | Those nodes                              |
| Any other                                     | A host node, which calls PyTorch         |

Python may read a tensor, to branch on it or to find a shape. The graph cannot follow another path,
so such a tensor becomes one of its outputs: a *decision*, which an arithmetic must not change.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import Unsupported
from fakelowp.graph.io.recorded import HostCall
from fakelowp.graph.passes.selection import labels_as_metadata
from fakelowp.graph.passes.sources import source_as_metadata
from fakelowp.kernels import get_kernels
from fakelowp.torch._private import OpOverload, tree_leaves
from fakelowp.torch._private.mode_stack import no_modes
from fakelowp.torch.aten.calls.overloads import only_draws
from fakelowp.torch.aten.decompositions import before_translation
from fakelowp.torch.aten.scopes import Scopes
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.eager.dispatch import Dispatcher
from fakelowp.torch.eager.emulation import Emulation
from fakelowp.torch.eager.fills import saturates_fill
from fakelowp.torch.eager.routes import Args, Kwargs, Route, Routing, routing_of, tensors_among
from fakelowp.torch.recording.calls import (
    computed,
    deciding_shapes,
    ignores_first_values,
    is_exact,
    may_round,
    updated_statistics,
    with_copies_of,
)
from fakelowp.torch.recording.host_calls import TorchCall, results_in
from fakelowp.torch.recording.memory import Memory, is_opaque
from fakelowp.torch.recording.origins import Origins
from fakelowp.torch.recording.templates import Templates, copy_nodes
from fakelowp.torch.recording.writer import GraphWriter
from fakelowp.torch.tensors import as_array, is_plain, spec_of

aten = torch.ops.aten

_IN_PARTS = Route.SPLIT, Route.GENERIC, Route.COMPOSITE
_ASK_ABOUT_LAYOUT = {"is_same_size", "is_set_to", "is_pinned", "record_stream"}
_EXACT = "it does not round, so PyTorch's result is exact"
_READ_BY_PYTHON = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}


class RecordingDispatcher(Dispatcher):
    places: Origins

    def __init__(self, profile: Profile) -> None:
        super().__init__(Emulation(profile, strict=False), get_kernels("reference"))
        self.places, self.writer = Origins(), GraphWriter()
        self.memory = Memory(self.writer)
        self.decisions: list[str] = []  # The names of those outputs.
        self._templates, self._scopes = Templates(profile), Scopes()

    def begin_call(self, prefix: str) -> None:
        self.writer.prefix, self._scopes = prefix, Scopes()

    def run(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        op, tensors = routing.op, tensors_among(args, kwargs)
        if routing.route in _IN_PARTS:
            return super().run(routing, args, kwargs)
        if op.namespace in ("prim", "profiler") or base_name(op) in _ASK_ABOUT_LAYOUT:
            return routing.call(*args, **kwargs)
        if routing.route is Route.VIEW and not any(map(is_opaque, tensors)):
            return self._view(routing, args, kwargs)
        if op is aten._local_scalar_dense.default:
            self.decide(args[0])
            return routing.call(*args, **kwargs)
        self._enter(op, args)
        args = self._with_fixed_shape(op, args)
        if routing.written:
            return self._in_place(routing, args, kwargs)
        return self._functional(routing, args, kwargs)

    def on_host(self, op: OpOverload, args: Args, kwargs: Kwargs, reason: str) -> Any:
        raise Unsupported(f"{op} cannot be recorded, since {reason}; move the tensor to the CPU")

    def _enter(self, op: OpOverload | None, args: Args) -> None:
        labels = self.places.labels(op, args)
        self.writer.scope = self._scopes.next(labels) if op else labels.module
        self.writer.metadata = labels_as_metadata(labels) | source_as_metadata(self.places.source())

    def decide(self, x: Tensor) -> None:
        """Python has read `x`."""
        if self.memory.is_constant(x):
            return
        writer, before = self.writer, (self.writer.scope, self.writer.metadata)
        self._enter(None, ())
        if writer.is_rounded(value := self.memory.read(x)):
            source = self.places.source()
            where = f" at {Path(source.file).name}:{source.line}" if source else ""
            self.decisions.append(writer.output(f"read by Python{where}", value))
        writer.scope, writer.metadata = before

    def _with_fixed_shape(self, op: OpOverload, args: Args) -> Args:
        """The arguments, with a constant for each tensor whose values decide a shape."""
        if op is aten.nonzero.default and args[0].is_floating_point():  # Only its zeros matter.
            args = [self._reentering(aten.ne.Scalar, args[0], 0)]
        if not (deciding := deciding_shapes(op, args)):
            return args
        for x in deciding:
            self.decide(x)
        return with_copies_of(deciding, op, args)

    def _functional(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        op, memory, tensors = routing.op, self.memory, tensors_among(args, kwargs)
        read = tensors[1:] if ignores_first_values(op) else tensors
        is_constant = all(map(memory.is_constant, read))
        if torch.Tag.nondeterministic_seeded in op.tags and not is_constant:
            return self._in_pytorch(routing, args, kwargs, "its random draws depend on its inputs")
        updated = updated_statistics(op, args)
        values = self._read(tensors) if updated or not is_constant else None
        for x in updated:
            memory.before_writing(x)
        result = computed(routing, args, kwargs)
        results = tensors_among([result], {})
        for y in results:
            memory.adopt(y, self.writer.scope)
        rounds = may_round(routing, args, [*tensors, *results])
        is_fill = saturates_fill(op, args, kwargs)
        if is_constant and not rounds and not is_fill:
            return result
        try:
            if not all(map(is_plain, (*tensors, *results))):
                raise Unsupported("a tensor is not dense and real")
            if op in before_translation() and self._as_other_moves(op, args, kwargs, results):
                return result
            template = self._templates.find(op, args, kwargs, result)
        except Unsupported as error:
            if not is_constant:
                call = TorchCall(op, args, kwargs, self._passed(tensors))
                reason = _EXACT if is_exact(routing, [*tensors, *results]) else str(error)
                self._write_host(call, reason, routing, args, kwargs, result, values)
            return result
        values = values or self._read(tensors)
        if is_fill:
            values = [self._as_literal(x) or y for x, y in zip(tensors, values, strict=True)]
        made = copy_nodes(template, self.writer, values, rounds, rounds or is_fill)
        returned = [result] if isinstance(result, Tensor) else result
        for position, value in template.computed.items():
            memory.write(returned[position], made[value], is_new=True)
        for position, value in template.updates.items():
            memory.write(tensors[position], made[value])
        return result

    def _passed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those that are values of the graph. A host node keeps the others itself."""
        return [x for x in tensors if not (is_opaque(x) and self.memory.is_constant(x))]

    def _read(self, tensors: Sequence[Tensor]) -> list[Any]:
        return list(map(self.memory.read, self._passed(tensors)))

    def _as_literal(self, x: Tensor) -> Any:
        is_number = not x.ndim and x.is_floating_point() and self.memory.is_constant(x)
        return is_number and self.writer.constant(as_array(x).copy(), is_tensor=False)

    def _as_other_moves(
        self, op: OpOverload, args: Args, kwargs: Kwargs, results: Sequence[Tensor]
    ) -> bool:
        """Records PyTorch's decomposition. `results` keep the strides of PyTorch's own kernel."""
        returned = self._reentering(before_translation()[op], *args, **kwargs)
        if returned is NotImplemented:
            return False
        for y, twin in zip(results, tensors_among([returned], {}), strict=True):
            if not self.memory.is_constant(twin):
                self.memory.write(y, self.memory.read(twin), is_new=True)
        return True

    def _in_place(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        op, memory, targets = routing.op, self.memory, routing.targets(args, kwargs)
        functional, given = routing.functional, args
        if routing.route is Route.INDEX_PUT:
            functional, given = aten.index_put.default, args[:4]
        options = {name: x for name, x in kwargs.items() if name not in routing.out_names}
        sources: list[Tensor] | None = None  # Without them, PyTorch's own result is a constant.
        if only_draws(op):
            read = [x for x in tensors_among(args, kwargs) if not any(x is y for y in targets)]
            if not all(map(memory.is_constant, read)):
                return self._in_pytorch(routing, args, kwargs, "its draws depend on its inputs")
        elif functional is None or any(map(is_opaque, targets)):
            return self._in_pytorch(routing, args, kwargs, "fakelowp has no such operator")
        else:
            sources = tensors_among([self._functional(routing_of(functional), given, options)], {})
        for x in targets:
            memory.before_writing(x)
        result = routing.call(*args, **kwargs)
        for position, x in enumerate(targets):
            y = sources[position] if sources else x.clone()
            if (y.dtype, y.shape) != (x.dtype, x.shape):
                y = self._functional(routing_of(aten.copy.default), (x.clone(), y), {})
            if not (memory.is_constant(x) and memory.is_constant(y)):
                memory.write(x, memory.read(y))
        return result

    def _in_pytorch(self, routing: Routing, args: Args, kwargs: Kwargs, reason: str) -> Any:
        tensors = tensors_among(args, kwargs)
        is_constant = all(map(self.memory.is_constant, tensors))
        call = TorchCall(routing.op, args, kwargs, self._passed(tensors))
        values = self._read(tensors)
        for x in routing.targets(args, kwargs):
            self.memory.before_writing(x)
        result = routing.call(*args, **kwargs)
        if not is_constant:
            self._write_host(call, reason, routing, args, kwargs, result, values)
        return result

    def _write_host(
        self,
        call: TorchCall,
        reason: str,
        routing: Routing,
        args: Args,
        kwargs: Kwargs,
        result: Any,
        values: Any,
    ) -> None:
        results = results_in(routing.op, args, kwargs, result)
        if not results:  # It only checks something.
            return
        specs = [None if is_opaque(y) else spec_of(y) for y in results]
        made = self.writer.host(base_name(routing.op), HostCall(call, reason), values, specs)
        targets, returned = routing.targets(args, kwargs), tree_leaves(result)
        for position, (y, value) in enumerate(zip(results, made, strict=True)):
            self.memory.write(y, value, is_new=position >= len(targets))
            if position >= len(targets) and not any(y is x for x in returned):  # It is a number.
                self.decide(y)


class PythonReads(TorchFunctionMode):
    """Reports the ways to a tensor's values that call no operator."""

    def __init__(self, on_read: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_BY_PYTHON:
            with no_modes():
                self._on_read(args[0])
        return func(*args, **kwargs or {})
