"""Runs one ATen operator on CPU tensors, for `emulate` and for the device alike.

`routes` says which way an operator goes. What only moves data is PyTorch's own, and the values of
anything else come from a `Plan`. This is the path of every operator of a model, so whatever only
some profiles need (places, shadows, epilogues) costs the others one test.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fakelowp.arithmetic.conversions import TO_FP16
from fakelowp.arithmetic.formats import FP16
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.errors import Unsupported
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.training import Run, running
from fakelowp.ops.core.undescribed import collecting_undescribed
from fakelowp.torch._private import OpOverload, dispatch_keys, mode_stack, tree_leaves
from fakelowp.torch.aten.calls.overloads import only_compares
from fakelowp.torch.aten.calls.work import is_product, multiply_adds
from fakelowp.torch.aten.decompositions import SPLITS
from fakelowp.torch.aten.whole.replacements import replaced
from fakelowp.torch.eager.emulation import Emulation
from fakelowp.torch.eager.fills import saturating_fills
from fakelowp.torch.eager.planning.cache import Plans
from fakelowp.torch.eager.planning.weights import packed_weights
from fakelowp.torch.eager.routes import Args, Kwargs, Route, Routing, routing_of, tensors_among
from fakelowp.torch.eager.tracking.integer_epilogue import IntegerEpilogues
from fakelowp.torch.eager.tracking.places import ANYWHERE, Places
from fakelowp.torch.eager.tracking.shadows import Shadows
from fakelowp.torch.eager.training import TRAINING_SPLITS, is_bookkeeping
from fakelowp.torch.tensors import HALVES, as_array, as_tensor, has_floats, is_plain

_SPLITS = SPLITS | TRAINING_SPLITS


def _needs_places(rule: Rule) -> bool:
    """Whether it asks where an operator runs, or changes what a tensor holds."""
    stores = rule.storage, rule.saturate, rule.store_rounding, rule.store_flush
    return rule.where.may_name_modules or any(x is not None for x in (rule.where.phase, *stores))


class Dispatcher:
    def __init__(self, emulation: Emulation, kernels: Kernels) -> None:
        self.emulation, self._kernels = emulation, kernels
        profile = emulation.profile
        follows_places = any(map(_needs_places, profile.rules))
        self._has_state = profile.has_state
        has_roles = profile.selects_weights  # Its products' places say which operand is which.
        self.places = Places(profile.rules) if follows_places or has_roles else None
        # PyTorch's own casts round to nearest, and keep subnormals.
        self._stores_otherwise = profile.resolve().storing(FP16) != TO_FP16
        self._stores_otherwise |= profile.stores_stochastically
        self._plans = Plans(emulation, kernels)
        self.shadows = Shadows() if follows_places else None
        self._casts_float32 = profile.rounds_float32
        self._epilogues = IntegerEpilogues() if self._casts_float32 and not profile.legacy else None

    def run(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        return _METHODS[routing.route](self, routing, args, kwargs)

    def after_control_flow(self, results: Any) -> None:
        """A hook for subclasses: `torch.cond` and its kin run as Python, and never reach `run`."""

    def _reentering(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the function so that the operators inside it come here too."""
        mode_stack.push_mode(_Reentry(self))
        try:
            return function(*args, **kwargs)
        finally:
            mode_stack.pop_mode()

    def _split(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        return self._reentering(_SPLITS[routing.op], *args, **kwargs)

    def _composite(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        packed_weights.note_parameters(args)
        # Unless autocast has dealt with the operator as a whole, it has to see the parts.
        in_parts = torch.is_inference_mode_enabled() and not routing.autocasts
        with mode_stack.as_on_entry() if in_parts else nullcontext():
            return self._reentering(replaced, routing.op, *args, **kwargs)

    def _generic(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        return self._reentering(dispatch_keys.run_generic_kernel, routing.op, *args, **kwargs)

    def _view(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        if not self.places:
            return routing.call(*args, **kwargs)
        self.places.note_gradient()
        view = routing.call(*args, **kwargs)
        if routing.op is torch.ops.aten.t.default:
            self.places.note_transposed(view)
        return view

    def _exact(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        op = routing.op
        if self.places:
            self.places.note_gradient()
        if self._casts_float32:
            args = saturating_fills(op, args, kwargs, self.emulation.profile)
        if (
            self._stores_otherwise
            and op is torch.ops.aten.copy_.default
            and args[0].dtype in HALVES
        ):
            cast = routing_of(torch.ops.aten._to_copy.default)
            if isinstance(args[1], Tensor) and args[1].dtype != args[0].dtype:
                args = args[0], self._cast(cast, args[1:2], {"dtype": args[0].dtype}), *args[2:]
        moved = self.shadows.moved_by(routing, args, kwargs) if self.shadows else None
        result = routing.call(*args, **kwargs)
        if routing.written:
            self._after_writing(routing.targets(args, kwargs))
        if self.shadows and moved is not None and result.dtype in HALVES:
            self.shadows.set(result, moved)
        if self._epilogues:
            self._epilogues.follow(op, args, result)
        return result

    def _after_writing(self, targets: Sequence[Tensor]) -> None:
        for x in targets:
            packed_weights.forget(x)
            if self.shadows:
                self.shadows.refresh(x)
            if self._epilogues:
                self._epilogues.forget(x)

    def _cast(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        if self.places or self._stores_otherwise:
            x, dtype = args[0], kwargs.get("dtype") or args[0].dtype
            converts = dtype != x.dtype and (dtype in HALVES or x.dtype in HALVES)
            on_cpu = getattr(kwargs.get("device"), "type", "cpu") == "cpu"
            if converts and on_cpu and is_plain(x) and not dtype.is_complex:
                return self._arithmetic(routing, args, kwargs)
        return self._exact(routing, args, kwargs)

    def _index_put(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        accumulates = len(args) > 3 and args[3]
        if not accumulates:
            return self._exact(routing, args, kwargs)
        return self._arithmetic(routing, args, kwargs, (torch.ops.aten.index_put.default, args[:4]))

    def _comparing(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        return (self._arithmetic if self._casts_float32 else self._exact)(routing, args, kwargs)

    def _unknown(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        if only_compares(routing.op) and not self._casts_float32:
            return self._exact(routing, args, kwargs)
        return self.on_host(routing.op, args, kwargs, "fakelowp has no such operator")

    def on_host(self, op: OpOverload, args: Args, kwargs: Kwargs, reason: str) -> Any:
        """Integers are exact anywhere, so only an operator with floats counts as not emulated."""
        tensors = tensors_among(args, kwargs)
        given = has_floats(tensors)
        if given:
            self.emulation.refuse_if_strict(op, reason)
        result = self._exact(routing_of(op), args, kwargs)
        if given or (tensors and has_floats(tensors_among([result], {}))):
            self.emulation.refuse_if_strict(op, reason)
            self.emulation.note_on_host(op, reason, multiply_adds(op, args, result))
        elif is_product(op):
            self.emulation.note_emulated(multiply_adds(op, args, result), set())
        return result

    def _arithmetic(
        self,
        routing: Routing,
        args: Args,
        kwargs: Kwargs,
        as_function: tuple[OpOverload, Args] | None = None,
    ) -> Any:
        functional, given = as_function or (routing.functional, args)
        assert functional is not None
        options = kwargs
        if routing.out_names:
            options = {name: x for name, x in kwargs.items() if name not in routing.out_names}
        if self._casts_float32 and is_bookkeeping(tensors_among(given, options)):
            return self._exact(routing, args, kwargs)
        try:
            result = self._scaled(functional, given) if self._epilogues else None
            if result is None:
                result = self._emulated(functional, given, options)
        except Unsupported as error:
            return self.on_host(routing.op, args, kwargs, str(error))
        return self._write_back(routing, args, kwargs, result) if routing.written else result

    def _emulated(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        place = self.places.current(op, args) if self.places else ANYWHERE
        plan, feeds = self._plans.find(op, args, kwargs, place, self.shadows)
        with collecting_undescribed(self.emulation.undescribed):
            if self._has_state:
                with self._running():
                    result = plan.run(feeds, self.shadows)
            else:
                result = plan.run(feeds, self.shadows)
        if plan.work or plan.matched:
            self.emulation.note_emulated(plan.work, plan.matched)
        return result

    def _running(self) -> running:
        module = self.places.path if self.places else ""
        return running(Run(self.emulation.state, is_pytorch=True, module=module))

    def _scaled(self, op: OpOverload, args: Args) -> Tensor | None:
        return self._epilogues.scale(op, args, self._stored) if self._epilogues else None

    @ieee_defaults
    def _stored(self, x: Tensor) -> Tensor:
        module, phase, _ = self.places.current() if self.places else ANYWHERE
        labels = NodeLabels("Mul", "", module, "aten.mul.Tensor", phase)
        ctx = Context(self._kernels, self.emulation.profile.resolve(labels))
        with self._running():
            return torch.empty_like(x).copy_(as_tensor(ctx.store(as_array(x))))

    def _write_back(self, routing: Routing, args: Args, kwargs: Kwargs, result: Any) -> Any:
        targets = routing.targets(args, kwargs)
        values = [result] if isinstance(result, Tensor) else tree_leaves(result)
        pairs = list(zip(targets, values, strict=True))
        inputs = tensors_among(args, kwargs)
        if not all(_plainly_takes(target, y, inputs) for target, y in pairs):
            routing.op(*args, **kwargs)  # PyTorch resizes them, or says what is wrong.
        for target, y in pairs:
            target.copy_(y)
        self._after_writing(targets)
        if self.shadows:
            for target, y in pairs:
                if (shadow := self.shadows.get(y)) is not None and target.dtype in HALVES:
                    self.shadows.set(target, shadow)
        return targets[0] if len(targets) == 1 else tuple(targets)


def _plainly_takes(target: Tensor, values: Tensor, inputs: Sequence[Tensor]) -> bool:
    if target.dtype != values.dtype or not is_plain(target) or target.shape != values.shape:
        return False
    storage = target.untyped_storage()
    return all(x is target or x.untyped_storage() is not storage for x in inputs)


_METHODS: dict[Route, Callable[[Dispatcher, Routing, Args, Kwargs], Any]] = {
    Route.VIEW: Dispatcher._view,
    Route.EXACT: Dispatcher._exact,
    Route.CAST: Dispatcher._cast,
    Route.INDEX_PUT: Dispatcher._index_put,
    Route.COMPARING: Dispatcher._comparing,
    Route.ARITHMETIC: Dispatcher._arithmetic,
    Route.SPLIT: Dispatcher._split,
    Route.GENERIC: Dispatcher._generic,
    Route.COMPOSITE: Dispatcher._composite,
    Route.UNKNOWN: Dispatcher._unknown,
}


class _Reentry(mode_stack.DispatchMode):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dispatch_keys.numbers_as_tensors(op, args)
        return self._dispatcher.run(routing_of(op), given, kwargs or {})
