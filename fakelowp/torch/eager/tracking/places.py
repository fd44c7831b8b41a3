"""The module and the pass that an eager operator belongs to."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import NodeLabels, Phase, Select
from fakelowp.torch._private import autograd_engine, tensor_internals
from fakelowp.torch.aten.calls.gradients import eager_role
from fakelowp.torch.modules import frames, path_of, running_modules

_CHANGES_KEPT = 1 << 18


class Place(NamedTuple):
    module: str
    phase: Phase
    weight: Literal[0, 1] | None = None


ANYWHERE = Place("", "forward")


class Places:
    """A gradient belongs to the module of its forward operator. Autograd numbers its nodes as it
    makes them, so it is enough to note the numbers at which the module changes."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.has_met_operator = self.has_met_module = self.has_met_backward = False
        wheres = [rule.where for rule in rules]
        self._selects = [Select(module=p) for w in wheres for p in (w.any, w.module) if p]
        self._selects += [Select(own=where.own) for where in wheres if where.own]
        self._selects_optimizer = any(where.phase == "optimizer" for where in wheres)
        self._transposed: int | None = None
        self.path = ""  # That of the last operator, and no stand-in.
        self._stand_ins: dict[str, str] = {}
        self._first_paths: dict[tuple[bool, ...], str] = {}
        self._numbers: list[int] = []
        self._paths: list[str] = []
        self._newest = autograd_engine.newest_gradient_node()
        # A checkpoint runs a part of the model again, without the rest on the stack.
        self._last_paths: WeakKeyDictionary[Module, str] = WeakKeyDictionary()

    def current(self, op: Any = None, args: Sequence[Any] = ()) -> Place:
        """The operator's place. Of modules that no rule tells apart, the first stands for all."""
        path, phase = self._exactly()
        self.has_met_operator, self.path = True, path
        if path not in self._stand_ins:
            verdicts = tuple(select.matches(NodeLabels(module=path)) for select in self._selects)
            self._stand_ins[path] = path and self._first_paths.setdefault(verdicts, path)
        if phase == "backward" and (role := eager_role(op, args, self._transposed)):
            return Place(self._stand_ins[path], *role)
        return Place(self._stand_ins[path], phase)

    def note_transposed(self, result: torch.Tensor) -> None:
        self._transposed = tensor_internals.identity(result)

    def note_gradient(self) -> None:
        """Notes the place of an operator that does not round, but whose gradient may."""
        if autograd_engine.newest_gradient_node() > self._newest:
            self._exactly()

    def _exactly(self) -> tuple[str, Phase]:
        number = autograd_engine.running_gradient_node()
        if number is not None and not _is_recomputing():
            self.has_met_backward = True
            return self._path_at(number), "backward"
        modules = running_modules()
        self.has_met_module |= bool(modules)
        if number is not None:
            known = (self._last_paths[module] for module in modules if module in self._last_paths)
            path = next(known, self._path_at(number))
        else:
            path = path_of(modules)
            if modules:
                self._last_paths[modules[0]] = path
        self._note(path)
        in_step = self._selects_optimizer and not modules and _is_optimizing()
        return path, "optimizer" if in_step else "forward"

    def _path_at(self, number: int) -> str:
        index = bisect_right(self._numbers, number)
        return self._paths[index - 1] if index else ""

    def _note(self, path: str) -> None:
        number = autograd_engine.newest_gradient_node()
        is_new, self._newest = number > self._newest, max(number, self._newest)
        if not is_new or self._paths[-1:] == [path]:
            return
        self._numbers.append(number)
        self._paths.append(path)
        if len(self._numbers) > 2 * _CHANGES_KEPT:
            del self._numbers[:_CHANGES_KEPT], self._paths[:_CHANGES_KEPT]


def _is_optimizing() -> bool:
    """PyTorch wraps the `step` of every optimizer. Its closure is a forward pass, though."""
    called = None
    for frame in frames():
        name = frame.f_code.co_name
        if name == "step":
            closure = frame.f_locals.get("closure")
            if called is not None and getattr(closure, "__code__", None) is called:
                return False
        elif name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer":
            return True
        called = frame.f_code
    return False


def _is_recomputing() -> bool:
    """Whether a checkpoint runs forward again, inside the innermost backward pass."""
    for frame in frames():
        if frame.f_code.co_name == autograd_engine.BACKWARD_ENTRY:
            return False
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
    return False
