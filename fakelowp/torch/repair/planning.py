"""Decides which tensors stay in float32 and where hooks cast, so that some layers run wide.

It works on the trace of the model in 16 bits, and settles each door by the operators that read what
comes through it:

- An operator of a wide module wants float32.
- A narrow module with a strict operator, such as a product, needs 16 bits.
- Any other narrow operator gets 16 bits too, unless a wide or float32 operator somewhere reads the
  same value. It then stays as it is, and PyTorch promotes.

Where one door is both wanted wide and needed narrow, as a shared weight can be, the narrow module
becomes wide too.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypedDict

import torch
from torch.nn import Module

from fakelowp.arithmetic.per_node.selectors import without_indices
from fakelowp.torch.repair.standalone import tensors_of
from fakelowp.torch.repair.tracing import Door, EagerCall, Trace

WIDE = "float32"
Hook = tuple[str, str, tuple[int | str, ...]]  # A module, a dtype, and the keys that are skipped.


class Plan(TypedDict):
    """What `standalone.repair` takes."""

    dtype: str
    float32: list[str]
    inputs: list[Hook]
    outputs: list[Hook]
    no_autocast: list[str]


def plain_cast(dtype: torch.dtype) -> Plan:
    name = str(dtype).removeprefix("torch.")
    return Plan(dtype=name, float32=[], inputs=[], outputs=[], no_autocast=[])


def planned(
    module: Module, trace: Trace, is_wide: Callable[[str], bool], half: torch.dtype, is_cast: bool
) -> Plan:
    """`is_wide` tells by a module's path whether its own operators run in float32.

    Unless the module `is_cast` from float32, its outputs keep their dtypes.
    """
    frames = {c.frame for c in trace.calls if not c.moves and (is_wide(c.layer) or c.is_kept)}
    while True:
        computing = [c for c in trace.calls if c.is_strict or not c.passes]
        wanted = _doors_of(call for call in computing if call.frame in frames)
        others = [c for c in computing if c.frame not in frames and not c.is_float32]
        needed = _needed_narrow(trace, others)
        if not (clashing := {frame for door in wanted for frame in needed.get(door, ())}):
            break
        frames |= clashing
    read_wide = _read_wide(trace.calls, frames)
    narrow = set(needed) | {
        door
        for door in _doors_of(others) - wanted
        if _is_half(trace, door) and read_wide.isdisjoint(trace.doors[door])
    }
    if not is_cast:
        results = (door for door in trace.doors if door[:2] == ("outputs", ""))
        narrow.update(door for door in results if _is_half(trace, door))

    plan = plain_cast(half)
    # A table of frequencies, say, should not pass through 16 bits on its way to float32 arithmetic.
    feeding = _doors_of(call for call in computing if call.is_float32 and is_cast)
    for name in tensors_of(module):
        if (door := Door("tensor", name)) in trace.doors:
            may_stay = door in feeding or is_wide(name.rpartition(".")[0])
            if door in wanted or not _is_half(trace, door) or (may_stay and door not in needed):
                plan["float32"].append(name)
    _add_hooks(plan, trace, wanted, WIDE)
    _add_hooks(plan, trace, narrow, plan["dtype"])
    with_products = {call.frame for call in trace.calls if call.work}
    plan["no_autocast"] = sorted(frames & with_products & trace.under_autocast)
    return plan


def _doors_of(calls: Iterable[EagerCall]) -> set[Door]:
    return {door for call in calls for doors in call.doors for door in doors}


def _is_half(trace: Trace, door: Door) -> bool:
    return not trace.halves.keys().isdisjoint(trace.doors[door])


def _needed_narrow(trace: Trace, calls: Sequence[EagerCall]) -> dict[Door, set[str]]:
    """With the modules that need it. What their other operators read could reach a strict one."""
    strict = {call.frame for call in calls if call.is_strict}
    needed = defaultdict(set)
    for call in calls:
        for door in _doors_of([call]) if call.frame in strict else ():
            if call.is_strict or _is_half(trace, door):
                needed[door].add(call.frame)
    return needed


def _read_wide(calls: Sequence[EagerCall], frames: Collection[str]) -> set[int]:
    """The values that reach an operator which takes them in float32."""
    values: set[int] = set()
    for call in reversed(calls):
        takes_float32 = call.frame in frames or call.is_float32
        if not values.isdisjoint(call.writes) if call.passes else takes_float32:
            values.update(call.reads)
    return values


def _add_hooks(plan: Plan, trace: Trace, doors: Collection[Door], dtype: str) -> None:
    """A hook names what it skips, so that it also casts an argument which the trace lacks."""
    skipped = defaultdict[tuple[str, str], list[int | str]](list)
    for door in trace.doors:
        if door not in doors:
            skipped[door.side, door.path] += door.keys
    for side, path in dict.fromkeys((d.side, d.path) for d in trace.doors if d in doors):
        if side != "tensor":
            plan[side].append((path, dtype, tuple(skipped[side, path])))


def unvisited(module: Module, trace: Trace) -> list[str]:
    """The modules with parameters that nothing has read, such as an expert that got no token."""
    read = _doors_of(trace.calls)
    return [
        path
        for path, layer in module.named_modules()
        if path not in trace.entered
        and (names := [name for name, _ in layer.named_parameters(path, recurse=False)])
        and not any(Door("tensor", name) in read for name in names)
    ]


def completed(plan: Plan, module: Module, trace: Trace, is_wide: Callable[[str], bool]) -> Plan:
    """With hooks for the modules that did not run: those of a module in the same role that did,
    or else one that gives their inputs the dtype of their parameters."""
    plan = copy.deepcopy(plan)
    like = {(without_indices(path), is_wide(path)): path for path in sorted(trace.entered)}
    weighted = set(unvisited(module, trace))
    for path, _ in module.named_modules():
        if path in trace.entered:
            continue
        twin = like.get((without_indices(path), is_wide(path)))
        for hooks in plan["inputs"], plan["outputs"]:
            hooks += [(path, dtype, skip) for other, dtype, skip in hooks if other == twin]
        if path in weighted and twin is None and plan["float32"]:
            plan["inputs"].append((path, WIDE if is_wide(path) else plan["dtype"], ()))
    return plan
