"""Runs one ATen operator on CPU tensors, for `emulate` and for the device alike.

What only moves data is PyTorch's own. For anything else, PyTorch's CPU kernel runs the first time
that a signature occurs: it checks the arguments, and settles dtypes, shapes and strides. The values
always come from a `Plan`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fakelowp.arithmetic.selectors import NodeLabels
from fakelowp.errors import Unsupported
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.context import Context
from fakelowp.torch import _private
from fakelowp.torch._private import OpOverload, tree_leaves, tree_map_only
from fakelowp.torch.aten.decompositions import SPLITS
from fakelowp.torch.aten.kernels import FLOAT32_LIMIT, can_lower
from fakelowp.torch.aten.overloads import (
    functional_form,
    moves_data,
    only_compares,
    only_draws,
    out_names,
    written_arguments,
)
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.aten.translation import operator_label
from fakelowp.torch.aten.whole_kernels import replaced
from fakelowp.torch.aten.work import is_product, multiply_adds
from fakelowp.torch.eager.emulation import Emulation
from fakelowp.torch.eager.examples import example_of
from fakelowp.torch.eager.integer_epilogue import IntegerEpilogues
from fakelowp.torch.eager.places import Places
from fakelowp.torch.eager.plans import Plan, Varying
from fakelowp.torch.eager.shadows import Shadows
from fakelowp.torch.eager.special_cases import TRAINING_SPLITS, is_bookkeeping, saturating_fills
from fakelowp.torch.tensors import as_array, as_tensor, is_plain

aten = torch.ops.aten

_PLANS_KEPT = 4096
_HALVES = torch.float16, torch.bfloat16
# Their lowerings never look at the value of a Python float.
_TAKE_VARYING = {"add", "sub", "mul", "div"}

_Args: TypeAlias = Sequence[Any]
_Kwargs: TypeAlias = Mapping[str, Any]


def tensors_among(args: _Args, kwargs: _Kwargs) -> list[Tensor]:
    found = []
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, list | tuple):
            found += [y for y in x if isinstance(y, Tensor)]
    return found


class Dispatcher:
    def __init__(self, emulation: Emulation, kernels: Kernels) -> None:
        self.emulation, self._kernels = emulation, kernels
        profile = emulation.profile
        self._plans: dict[Any, Plan | Unsupported] = {}
        self._places = Places() if profile.rules else None
        self._shadows = Shadows()
        self._casts_float32 = profile.rounds_float32
        self._epilogues = IntegerEpilogues() if self._casts_float32 and not profile.legacy else None

    def run(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
        return _method_for(op)(self, op, args, kwargs)

    def _reentering(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the function so that the operators inside it come here too."""
        with _Reentry(self):
            return function(*args, **kwargs)

    def _split(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
        return self._reentering((SPLITS | TRAINING_SPLITS)[op], *args, **kwargs)

    def _composite(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
        """Autograd takes these apart before they get here, unless it is off for inference."""
        return self._reentering(replaced, op, *args, **kwargs)

    def _generic(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
        """PyTorch has written it in terms of other operators, for every device."""
        return self._reentering(_private.run_generic_kernel, op, *args, **kwargs)

    def _exact(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
        """The CPU's result is the device's."""
        if self._places:
            self._places.current()
        if op.is_view:
            return op(*args, **kwargs)
        if self._casts_float32:
            args = saturating_fills(op, args, kwargs, self.emulation.profile)
        moved = self._moved_shadows(op, args, kwargs) if self._shadows else None
        result = op(*args, **kwargs)
        self._after_writing(op, args, kwargs)
        if moved is not None and result.dtype in _HALVES:
            self._shadows.set(result, moved)
        if self._epilogues:
            self._epilogues.follow(op, args, result)
        return result

    def _moved_shadows(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> Tensor | None:
        """What moves a tensor moves its shadow too."""
        functional, tensors = functional_form(op), tensors_among(args, kwargs)
        if not functional or out_names(op) or not moves_data(op) or kwargs.get("dtype"):
            return None
        if all(self._shadows.get(x) is None for x in tensors):
            return None
        wide = tree_map_only(
            Tensor, lambda x: self._shadows.widest(x).float() if x.dtype in _HALVES else x, args
        )
        moved = functional(*wide, **kwargs)
        return moved if isinstance(moved, Tensor) and moved.is_floating_point() else None

    def _after_writing(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> None:
        if written_arguments(op) and (self._shadows or self._epilogues):
            for x in _written(op, args, kwargs):
                self._shadows.refresh(x)
                if self._epilogues:
                    self._epilogues.forget(x)

    def _cast(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
        """A cast is exact too, unless a rule keeps it from rounding."""
        (x,), dtype = args, kwargs.get("dtype")
        converts = dtype not in (None, x.dtype) and _HALVES.count(dtype) + _HALVES.count(x.dtype)
        on_cpu = getattr(kwargs.get("device"), "type", "cpu") == "cpu"
        if self._places and converts and on_cpu and is_plain(x) and not dtype.is_complex:  # type: ignore[union-attr]
            return self._arithmetic(op, args, kwargs)
        return self._exact(op, args, kwargs)

    def _index_put(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
        accumulates = len(args) > 3 and args[3]
        if not accumulates:
            return self._exact(op, args, kwargs)
        return self._arithmetic(op, args, kwargs, (aten.index_put.default, args[:4]))

    def _unknown(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> Any:
        if only_compares(op) and not self._casts_float32:
            return self._exact(op, args, kwargs)
        return self.on_host(op, args, kwargs, "fakelowp has no such operator")

    def on_host(self, op: OpOverload, args: _Args, kwargs: _Kwargs, reason: str) -> Any:
        given = _has_floats(tensors_among(args, kwargs))
        if given:
            self.emulation.refuse_if_strict(op, reason)
        result = self._exact(op, args, kwargs)
        if given or (tensors_among(args, kwargs) and _has_floats(tree_leaves(result))):
            self.emulation.refuse_if_strict(op, reason)
            self.emulation.note_on_host(op, reason, multiply_adds(op, args, result))
        elif is_product(op):
            self.emulation.note_emulated(multiply_adds(op, args, result), set())
        return result

    def _arithmetic(
        self,
        op: OpOverload,
        args: _Args,
        kwargs: _Kwargs,
        as_function: tuple[OpOverload, _Args] | None = None,
    ) -> Any:
        functional, given = as_function or (functional_form(op), args)
        assert functional is not None
        options = {name: x for name, x in kwargs.items() if name not in out_names(op)}
        tensors = tensors_among(given, options)
        if not all(map(is_plain, tensors)):
            return self.on_host(op, args, kwargs, "an input is not a dense, real tensor")
        if self._casts_float32 and is_bookkeeping(tensors):
            return self._exact(op, args, kwargs)
        try:
            result = self._scaled(functional, given)
            if result is None:
                result = self._emulated(functional, given, options, tensors)
        except Unsupported as error:
            return self.on_host(op, args, kwargs, str(error))
        if result is _NO_FLOATS:
            return self.on_host(op, args, kwargs, "")
        if not written_arguments(op):
            return result
        return self._write_back(op, args, kwargs, result)

    def _scaled(self, op: OpOverload, args: _Args) -> Tensor | None:
        return self._epilogues.scale(op, args, self._stored) if self._epilogues else None

    @ieee_defaults
    def _stored(self, x: Tensor) -> Tensor:
        module, phase = self._places.current() if self._places else ("", "forward")
        labels = NodeLabels("Mul", "", module, "aten.mul.Tensor", phase)
        ctx = Context(self._kernels, self.emulation.profile.resolve(labels))
        return torch.empty_like(x).copy_(as_tensor(ctx.store(as_array(x))))

    def _write_back(self, op: OpOverload, args: _Args, kwargs: _Kwargs, result: Any) -> Any:
        targets, values = _written(op, args, kwargs), tree_leaves(result)
        fits = all(
            (target.shape, target.dtype) == (y.shape, y.dtype) and target.is_contiguous()
            for target, y in zip(targets, values, strict=True)
        )
        if not fits:  # PyTorch resizes them, or says what is wrong.
            op(*args, **kwargs)
        for target, y in zip(targets, values, strict=True):
            target.copy_(y)
        self._after_writing(op, args, kwargs)
        for target, y in zip(targets, values, strict=True):
            if (shadow := self._shadows.get(y)) is not None and target.dtype in _HALVES:
                self._shadows.set(target, shadow)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _emulated(self, op: OpOverload, args: _Args, kwargs: _Kwargs, tensors: list[Tensor]) -> Any:
        module, phase = self._places.current() if self._places else ("", "forward")
        given = args
        if base_name(op) in _TAKE_VARYING:
            args = [Varying(x) if type(x) is float and abs(x) != FLOAT32_LIMIT else x for x in args]
        key = op, module, phase, _signature(args), _signature(kwargs.items())
        plan = self._plans.get(key)
        has_indices = not all(x.is_floating_point() for x in tensors)
        if plan is None or has_indices:  # Whether an index is valid depends on its value.
            example = example_of(op, given, kwargs)
            if not _has_floats([*tensors, *tree_leaves(example)]):
                return _NO_FLOATS
            if plan is None:
                labels = NodeLabels("", "", module, operator_label(op), phase)
                plan = self._planned(key, op, args, kwargs, example, labels)
        if isinstance(plan, Unsupported):
            raise Unsupported(*plan.args)

        feeds = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor | Varying)]
        arrays = plan.run(
            [
                as_array(self._shadows.widest(x)) if isinstance(x, Tensor) else np.array(x.value)
                for x in feeds
            ]
        )
        results = [layout and layout.empty() for layout in plan.layouts]
        targets = [*(results[i] for i in plan.computed), *(tensors[i] for i in plan.updated)]
        for target, array in zip(targets, arrays, strict=True):
            if target is not None and target.numel():
                target.copy_(values := as_tensor(array))
                if self._places and target.dtype in _HALVES and values.dtype == torch.float32:
                    self._shadows.set(target, values)
        result = plan.kind(results) if plan.kind else results[0]
        self.emulation.note_emulated(multiply_adds(op, given, result), plan.matched)
        return result

    def _planned(
        self,
        key: Any,
        op: OpOverload,
        args: _Args,
        kwargs: _Kwargs,
        example: Any,
        labels: NodeLabels,
    ) -> Plan | Unsupported:
        plan: Plan | Unsupported
        try:
            plan = Plan(op, args, kwargs, example, labels, self.emulation.profile, self._kernels)
            if plan.has_16_bits:
                self.emulation.note_16_bits()
        except Unsupported as error:
            plan = Unsupported(str(error))
        if len(self._plans) == _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        self._plans[key] = plan
        return plan


class _Reentry(_private.DispatchMode):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatcher.run(op, _private.numbers_as_tensors(op, args), kwargs or {})


_NO_FLOATS = object()


def _signature(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.dtype, x.shape, x.stride()
    if isinstance(x, Varying):
        return Varying
    if isinstance(x, float | bool | complex):  # 1.0 is not 1, nor -0.0 the same as 0.0.
        return repr(x)
    return x if isinstance(x, str) or not hasattr(x, "__iter__") else tuple(map(_signature, x))


def _has_floats(values: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in values)


def _written(op: OpOverload, args: _Args, kwargs: _Kwargs) -> list[Tensor]:
    names = [argument.name for argument in _private.schema(op).arguments]
    given = [args[i] if i < len(args) else kwargs.get(names[i]) for i in written_arguments(op)]
    return tensors_among(given, {})


@cache
def _method_for(op: OpOverload) -> Callable[[Dispatcher, OpOverload, _Args, _Kwargs], Any]:
    functional = functional_form(op)
    if op in SPLITS or op in TRAINING_SPLITS:
        return Dispatcher._split
    if op is aten._to_copy.default:
        return Dispatcher._cast
    if base_name(op) in ("index_put", "_index_put_impl", "_unsafe_index_put"):
        return Dispatcher._index_put
    if _private.is_composite(op) and not _private.has_cpu_kernel(op):
        return Dispatcher._composite
    if moves_data(op) or only_draws(op) or op is aten._amp_update_scale_.default:
        return Dispatcher._exact
    if functional is not None and can_lower(functional):
        return Dispatcher._arithmetic
    return Dispatcher._generic if _private.has_generic_kernel_only(op) else Dispatcher._unknown
