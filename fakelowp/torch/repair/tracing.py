"""Notes what each operator of an eager run reads and writes, and how that got into its module.

A hook can cast a tensor only at a *door*: as it enters a module, or leaves a child for its parent.
A parameter or a buffer counts as a door too. So beside each operator, the trace has the doors
through which its operands came into the call of the module that runs it.

The tracer is `emulate`'s own dispatcher, so that it meets operators and module paths exactly as
rules do. A value is the content of a storage between two writes, so views need no attention.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module

from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.per_node.resolution import changed_by
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.dataflow import Call
from fakelowp.kernels import get_kernels
from fakelowp.torch._private import tree_map_only
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.eager.dispatch import Dispatcher
from fakelowp.torch.eager.emulation import Emulation
from fakelowp.torch.eager.mode import EmulatingMode, emulating
from fakelowp.torch.eager.routes import Args, Kwargs, Route, Routing, tensors_among
from fakelowp.torch.modules import path_of, running_modules
from fakelowp.torch.repair.standalone import tensors_of
from fakelowp.torch.tensors import HALVES, is_plain

_MASK = torch.finfo(torch.float32).max / 2
_MADE_OF_OTHERS = Route.SPLIT, Route.GENERIC, Route.COMPOSITE
# They only choose among values, so in PyTorch float32 passes through them as it is.
_CHOOSING = {
    "abs", "amax", "amin", "argmax", "argmin", "clamp", "clamp_max", "clamp_min", "eq", "ge", "gt",
    "hardtanh", "isinf", "isnan", "le", "lt", "max", "max_pool2d_with_indices", "maximum", "min",
    "minimum", "ne", "neg", "relu", "where",
}  # fmt: skip
_PROMOTING = {"cat", "copy", "stack"}  # Like the pointwise operators, they take mixed dtypes.


class Door(NamedTuple):
    """`path` is a module's, or a tensor's name. `keys` say which of its arguments or results."""

    side: Literal["inputs", "outputs", "tensor"]
    path: str
    keys: tuple[int | str, ...] = ()


@dataclass(frozen=True, eq=False)
class EagerCall(Call):
    """Also what hooks have to know.

    Attributes:
        frame: The innermost module that was called. A method such as `forward` passes no hook.
        doors: For each value that it reads.
        passes: Whether its result holds its operands' values, in their dtype.
        is_strict: Whether PyTorch wants its operands in one dtype.
    """

    frame: str
    doors: tuple[frozenset[Door], ...]
    passes: bool
    is_strict: bool


@dataclass
class Trace:
    """`doors` has the values that came through each, and `halves` the values in 16 bits."""

    calls: list[EagerCall] = field(default_factory=list)
    doors: dict[Door, set[int]] = field(default_factory=dict)
    halves: dict[int, torch.dtype] = field(default_factory=dict)
    entered: set[str] = field(default_factory=set)
    under_autocast: set[str] = field(default_factory=set)


class _Frame(NamedTuple):
    path: str
    doors: dict[int, frozenset[Door]]


class _Tally(Emulation):
    latest: tuple[int, set[Rule]] = 0, set()

    def note_emulated(self, work: int, matched: set[Rule]) -> None:
        super().note_emulated(work, matched)
        self.latest = work, matched


class Tracer(Dispatcher):
    """Computes in float32 throughout, whatever the tensors declare.

    Where a model that was cast to `half` gives an operator mixed dtypes, which PyTorch refuses, the
    tracer casts them as a hook will.
    """

    def __init__(self, profile: Profile, half: torch.dtype | None = None) -> None:
        self._tally = _Tally(profile.for_graph(True), strict=False, keep_fp32=Select())
        super().__init__(self._tally, get_kernels("native"))
        self.trace, self._profile, self._half = Trace(), profile, half
        self._numbers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._unused_numbers = count()
        self._largest: dict[int, float] = {}
        self._tensors: dict[int, frozenset[Door]] = {}
        self._frames = [_Frame("", {})]

    @contextmanager
    def watching(self, module: Module) -> Iterator[None]:
        for name, x in tensors_of(module).items():
            self._arrive(self._tensors, Door("tensor", name), x)
        with ExitStack() as hooks:
            for path, layer in module.named_modules():
                enter, leave = partial(self._enter, path), partial(self._leave, path)
                hooks.enter_context(
                    layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(layer.register_forward_hook(leave, always_call=True))
            with emulating(EmulatingMode(self)):
                yield

    def in_float32(self, x: Tensor) -> Tensor:
        """The values that a 16-bit tensor stands for."""
        assert self.shadows is not None
        return self.shadows.widest(x)

    def _number(self, x: Tensor, is_new: bool = False) -> int:
        storage = x.untyped_storage()
        if is_new or storage not in self._numbers:
            self._numbers[storage] = next(self._unused_numbers)
            if x.dtype in HALVES:
                self.trace.halves[self._numbers[storage]] = x.dtype
        return self._numbers[storage]

    def _arrive(self, doors: dict[int, frozenset[Door]], door: Door, x: Any) -> None:
        for number in map(self._number, _floats_in(x)):
            doors[number] = doors.get(number, frozenset()) | {door}
            self.trace.doors.setdefault(door, set()).add(number)

    def _enter(self, path: str, layer: Module, args: Args, kwargs: Kwargs) -> None:
        self._frames.append(frame := _Frame(path, {}))
        self.trace.entered.add(path)
        if torch.is_autocast_enabled("cpu"):
            self.trace.under_autocast.add(path)
        # Another caller may pass by name what this one passes by position.
        both = [(position, name) for position, name in enumerate(_positional_names(layer))]
        for key, x in _items_of(args) + _items_of(kwargs):
            keys = next((pair for pair in both if key in pair), (key,))
            self._arrive(frame.doors, Door("inputs", path, keys), x)

    def _leave(self, path: str, layer: Module, args: Args, outputs: Any) -> None:
        self._frames.pop()
        for key, x in _items_of(outputs) or [(0, outputs)]:
            self._arrive(self._frames[-1].doors, Door("outputs", path, (key,)), x)

    def run(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        if routing.route is Route.VIEW:
            return super().run(routing, args, kwargs)
        operands = _floats_in(tensors_among(args, kwargs))
        reads = tuple(map(self._number, operands))
        largest = max(map(self._magnitude, operands), default=0)
        self._tally.latest = 0, set()
        try:
            result = super().run(routing, args, kwargs)
        except RuntimeError:
            if {x.dtype for x in operands} != {self._half, torch.float32}:
                raise
            result = super().run(routing, *tree_map_only(Tensor, self._narrowed, (args, kwargs)))
        if routing.route not in _MADE_OF_OTHERS:
            self._note(routing, operands, reads, largest, _floats_in(result))
        return result

    def after_control_flow(self, results: Any) -> None:
        """PyTorch wants the same dtypes from both branches, and from every iteration."""
        frame, floats = self._frames[-1], _floats_in(results)
        reads = tuple(map(self._number, floats))
        call = EagerCall(
            layer=path_of(running_modules()),
            op="clone",
            reads=reads,
            writes=reads,
            moves=True,
            is_float32=all(y.dtype not in HALVES for y in floats),
            work=0,
            largest=0,
            recipe=None,
            is_kept=False,
            frame=frame.path,
            doors=tuple(frame.doors.get(number, frozenset()) for number in reads),
            passes=False,
            is_strict=True,
        )
        self.trace.calls.append(call)

    def _narrowed(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32:
            return x
        narrowed = x.to(self._half)
        self._numbers[narrowed.untyped_storage()] = self._number(x)
        return narrowed

    def _magnitude(self, x: Tensor) -> float:
        """The largest finite magnitude, but for a mask's, which fits any format by saturating."""
        number = self._number(x)
        if number not in self._largest:
            values = self.in_float32(x).detach()
            top = max(map(abs, map(float, values.aminmax()))) if x.numel() else 0.0
            if not top < _MASK:
                sizes = values.float().abs()
                top = float(sizes.where(sizes < _MASK, 0).max())
            self._largest[number] = top
        return self._largest[number]

    def _note(
        self,
        routing: Routing,
        operands: Sequence[Tensor],
        reads: tuple[int, ...],
        largest: float,
        results: Sequence[Tensor],
    ) -> None:
        if not operands and not results:
            return
        name, frame = base_name(routing.functional or routing.op), self._frames[-1]
        is_copy = routing.route is Route.CAST and len({x.dtype for x in (*operands, *results)}) == 1
        keeps_dtype = bool(operands and results) and is_copy
        moves = keeps_dtype or routing.route is Route.EXACT
        passes = moves or name in _CHOOSING
        promotes = torch.Tag.pointwise in routing.op.tags or name in _PROMOTING
        doors = tuple(frame.doors.get(n) or self._tensors.get(n, frozenset()) for n in reads)
        writes = tuple(self._number(y, is_new=not passes or bool(routing.written)) for y in results)
        if passes:
            frame.doors.update(dict.fromkeys(writes, frozenset().union(*doors)))
        if not moves:
            largest = max([largest, *map(self._magnitude, results)])
        work, matched = self._tally.latest
        own = changed_by(self._profile, [rule for rule in self._profile.rules if rule in matched])
        call = EagerCall(
            layer=path_of(running_modules()),
            op=name,
            reads=reads,
            writes=writes,
            moves=moves,
            is_float32=all(x.dtype not in HALVES for x in results[:1] or operands),
            work=work,
            largest=largest,
            recipe=own.recipe if work else None,
            is_kept=own.widens and own.storage == FP32,
            frame=frame.path,
            doors=doors,
            passes=passes,
            is_strict=not promotes and sum(x.ndim > 0 for x in operands) > 1,
        )
        self.trace.calls.append(call)


def _items_of(x: Any) -> list[tuple[Any, Any]]:
    """What a hook looks into."""
    if isinstance(x, dict):
        return list(x.items())
    return list(enumerate(x)) if isinstance(x, tuple | list) else []


def _floats_in(x: Any) -> list[Tensor]:
    if isinstance(x, Tensor):
        return [x] if x.dtype in (torch.float32, *HALVES) and is_plain(x) else []
    return [y for _, part in _items_of(x) for y in _floats_in(part)]


def _positional_names(layer: Module) -> list[str]:
    parameters = inspect.signature(layer.forward).parameters.values()
    return [p.name for p in takewhile(lambda p: p.kind <= p.POSITIONAL_OR_KEYWORD, parameters)]
