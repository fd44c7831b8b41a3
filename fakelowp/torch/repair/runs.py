"""Runs copies of a module on batches: traced, under a profile's rules, and really cast.

A float32 module under a cast profile is traced twice. As it is, it gives the baseline and the
magnitudes. Cast to 16 bits, it shows which operators its own code keeps in float32: in the float32
module, a `.float()` does nothing that could be seen.
"""

import copy
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fakelowp._messages import listing, one_line
from fakelowp.arithmetic.formats import BF16, FP16, Format
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import HostFallbackWarning, UnmatchedRuleWarning, Unsupported
from fakelowp.graph.dataflow import Call, float32_readers
from fakelowp.torch._private import tree_leaves
from fakelowp.torch.eager.mode import emulate
from fakelowp.torch.export.conversion import to_onnx
from fakelowp.torch.observers import called
from fakelowp.torch.repair import standalone
from fakelowp.torch.repair.planning import (
    WIDE,
    Hook,
    Plan,
    completed,
    plain_cast,
    planned,
    unvisited,
)
from fakelowp.torch.repair.tracing import Trace, Tracer
from fakelowp.torch.tensors import from_array

_DTYPES = {FP16: torch.float16, BF16: torch.bfloat16}
# What a wrong dtype or a spoilt value, such as an index made of a NaN, makes a model raise.
FAILURES = RuntimeError, IndexError, ValueError, ArithmeticError, AssertionError


def _twin(module: Module) -> Module:
    """A copy in eval mode, whose parameters share their memory with the original's."""
    memo: dict[int, Any] = {
        id(x): x.detach()  # Such as weight_norm's product, which deepcopy refuses.
        for layer in module.modules()
        for x in vars(layer).values()
        if isinstance(x, Tensor) and not x.is_leaf
    }
    memo |= {id(x): Parameter(x.detach(), requires_grad=False) for x in module.parameters()}
    return copy.deepcopy(module, memo).eval()


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in _DTYPES.values() else x


class ModuleRuns:
    """Attributes:
    profile: The one that was asked for, settled for the module's dtypes.
    calls: The operators of the module as it is.
    deployed: Those of the module in 16 bits, or else the same.
    baseline, widest: Each batch's outputs in float32 arithmetic: unrounded, and as they leave.
    formats: The 16-bit formats that the module's tensors have or would be cast to.
    obstacle: Why the module cannot really be cast, if so.
    """

    def __init__(
        self,
        module: Module,
        batches: Sequence[Any],
        profile: Profile,
        draw: Callable[[str, Iterator[Any]], list[Any]],
    ) -> None:
        """`draw` runs the batches under a label, and reports the progress."""
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
            raise Unsupported(
                "a TorchScript module takes no hooks; tune the Python module, or to_onnx's model"
            )
        self._draw = draw
        self.module, self.batches = _twin(module), list(map(_with_tensors, batches))
        self.remarks: list[str] = []
        self.obstacle = ""
        self._trace, self.baseline, self.widest = self._traced(self.module, profile)
        self.calls: Sequence[Call] = self._trace.calls
        declared = set(self._trace.halves.values())
        self.profile = profile.for_graph(bool(declared))
        self.is_cast = self.profile.rounds_float32
        self.formats: set[Format] = {f for f, dtype in _DTYPES.items() if dtype in declared}
        self._half = torch.float16
        if self.is_cast:
            self.formats = {profile.storage}
            self._trace_cast(profile.storage, bool(declared))
        elif len(declared) == 1:
            (self._half,) = declared
        else:
            self.obstacle = (
                "the model has both float16 and bfloat16 tensors"
                if declared
                else f"the model is float32, and {profile} does not cast it"
            )
        self.deployed: Sequence[Call] = self._trace.calls
        if any(x.dtype == torch.float64 for x in self.module.parameters()):
            self.remarks.append("the search does not see float64 operators; tune module.float()")
        if missed := unvisited(self.module, self._trace):
            self.remarks.append(f"these inputs do not reach {listing(missed)}")

    def _trace_cast(self, storage: Format, has_16_bits: bool) -> None:
        if storage not in _DTYPES or has_16_bits:
            self.obstacle = f"no dtype of PyTorch rounds every tensor as {self.profile} does"
            self._trace = Trace()
            return
        self._half = _DTYPES[storage]
        cast = standalone.repair(_twin(self.module), plain_cast(self._half))
        try:
            with _quietly():
                self._trace, _, _ = self._traced(cast, self.profile, self._half)
        except FAILURES as error:
            self.obstacle = f"cast to {storage}, the model raises: {one_line(error)}"
            self.remarks.append(self.obstacle)
            self._trace = Trace()

    def _traced(
        self, module: Module, profile: Profile, half: torch.dtype | None = None
    ) -> tuple[Trace, list[Any], list[Any]]:
        tracer, batches = Tracer(profile, half), self.batches
        if half:
            cast = standalone.CastInputs(plain_cast(half)["dtype"], ()).cast
            batches = [standalone.mapped(cast, batch) for batch in batches]
        runs = (_run(module, batch, tracer.watching(module)) for batch in batches)
        results = self._draw("surveying", runs)
        if module is self.module:
            tracer.emulation.report_unmatched(backward_too=False)
        unrounded = standalone.mapped(lambda x: _widened(tracer.in_float32(x)), results)
        return tracer.trace, unrounded, standalone.mapped(_widened, results)

    def own_float32(self, kept: Collection[str]) -> list[Call]:
        """The operators that the model has in float32, as far as rules must name them."""
        if not self.is_cast:
            return float32_readers(self.calls, kept)
        # A branch that only 16 bits take has no counterpart for a rule to select.
        layers = {call.layer for call in self.calls if not call.moves}.difference(kept)
        return [c for c in self.deployed if c.is_float32 and not c.moves and c.layer in layers]

    def outputs(self, profile: Profile, module: Module | None = None) -> Iterator[Any]:
        for batch in self.batches:
            with _quietly():
                outputs = _run(self.module if module is None else module, batch, emulate(profile))
            yield standalone.mapped(_widened, outputs)

    def plan(self, is_wide: Callable[[str], bool]) -> Plan:
        """The plan with every hook that might be needed."""
        return planned(self.module, self._trace, is_wide, self._half, self.is_cast)

    def applied_outputs(self, plan: Plan, used: set[tuple[str, Hook]]) -> Iterator[Any]:
        """The repaired module's outputs on the device. `used` gets the hooks that cast."""
        repaired = standalone.repair(_twin(self.module), {**plan, "inputs": [], "outputs": []})
        layers = dict(repaired.named_modules())
        for hook in plan["inputs"]:
            cast = _noting(standalone.CastInputs(*hook[1:]), partial(used.add, ("inputs", hook)))
            layers[hook[0]].register_forward_pre_hook(cast, prepend=True, with_kwargs=True)
        for hook in plan["outputs"]:
            cast = _noting(standalone.CastOutputs(*hook[1:]), partial(used.add, ("outputs", hook)))
            layers[hook[0]].register_forward_hook(cast)
        # Its dtypes now do what the rules that keep float32 did, and it has no recipes.
        rules = tuple(rule for rule in self.profile.rules if not (rule.storage or rule.recipe))
        device = replace(self.profile, dtypes="declared", rules=rules, recipe=None)
        return self.outputs(device, repaired)

    def final_plan(
        self, is_wide: Callable[[str], bool], used: Collection[tuple[str, Hook]] | None
    ) -> Plan:
        """The plan without the hooks that never met float32, if those that did are known."""
        plan = self.plan(is_wide)
        for side, hooks in ("inputs", plan["inputs"]), ("outputs", plan["outputs"]):
            if used is not None:
                hooks[:] = [hook for hook in hooks if hook[1] == WIDE or (side, hook) in used]
        return completed(plan, self.module, self._trace, is_wide)

    def in_float32(self) -> list[Any] | None:
        """The outputs of a 16-bit module after `float()`. None if it still has 16-bit values."""
        tracer, wide = Tracer(self.profile), _twin(self.module).float()
        batches = standalone.mapped(_widened, self.batches)
        try:
            with _quietly():
                runs = (_run(wide, batch, tracer.watching(wide)) for batch in batches)
                results = self._draw("surveying", runs)
        except FAILURES:
            return None
        return None if tracer.trace.halves else results

    def to_onnx(self) -> onnx.ModelProto:
        """The model for the first batch's shapes, and without a cache among its outputs."""
        with self.module.register_forward_hook(lambda _, inputs, outputs: _tensors_in(outputs)):
            return to_onnx(self.module, copy.deepcopy(self.batches[0]))


def _tensors_in(outputs: Any) -> tuple[Tensor, ...]:
    return tuple(x for x in tree_leaves(outputs) if isinstance(x, Tensor))


def _with_tensors(batch: Any) -> Any:
    if isinstance(batch, np.ndarray):
        return from_array(batch)
    if isinstance(batch, Mapping):
        return {key: from_array(x) if isinstance(x, np.ndarray) else x for key, x in batch.items()}
    if isinstance(batch, tuple):
        return tuple(from_array(x) if isinstance(x, np.ndarray) else x for x in batch)
    return batch


def _run(module: Module, batch: Any, arithmetic: AbstractContextManager[Any]) -> Any:
    """Every run draws the same random numbers, and gets inputs and caches of its own."""
    batch = copy.deepcopy(standalone.mapped(Tensor.detach, batch))
    with torch.no_grad(), torch.random.fork_rng(devices=[]), arithmetic:
        torch.default_generator.manual_seed(0)
        return called(module, batch)


def _noting(hook: Any, note: Callable[[], None]) -> Any:
    cast = hook.cast

    def noted(x: Tensor) -> Any:
        if x.dtype in hook.sources:
            note()
        return cast(x)

    hook.cast = noted
    return hook


@contextmanager
def _quietly() -> Iterator[None]:
    """The first run has given these warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", HostFallbackWarning)
        warnings.simplefilter("ignore", UnmatchedRuleWarning)
        yield
