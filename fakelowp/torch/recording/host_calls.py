"""An operator without a lowering, as a function of arrays that PyTorch computes."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fakelowp._messages import one_line
from fakelowp.torch._private import OpOverload, mode_stack, tree_leaves, tree_map_only
from fakelowp.torch.eager.routes import Args, Kwargs, routing_of
from fakelowp.torch.recording.memory import is_opaque
from fakelowp.torch.tensors import as_array, laid_out_like


@dataclass(frozen=True)
class _Slot:
    """Stands for one of the node's inputs."""

    position: int


class TorchCall:
    """It takes the tensors `given`, and returns the operator's `results_in`.

    It has to be made before the operator runs, so that it can draw the same random numbers.
    """

    def __init__(self, op: OpOverload, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> None:
        self._name = str(op)  # Unlike the operator, it can be pickled.
        positions = {id(x): position for position, x in enumerate(given)}
        self._strides = [None if is_opaque(x) else x.stride() for x in given]
        self._random_state = None
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._random_state = (kwargs.get("generator") or torch.default_generator).get_state()
            kwargs = {name: x for name, x in kwargs.items() if name != "generator"}
        self._arguments = tree_map_only(
            Tensor,
            lambda x: _Slot(positions[id(x)]) if id(x) in positions else x,
            (tuple(args), dict(kwargs)),
        )

    def __call__(self, *arrays: Any) -> list[Any]:
        op = operator.attrgetter(self._name)(torch.ops)
        with mode_stack.no_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            tensors = list(map(_as_given, arrays, self._strides))
            args, kwargs = tree_map_only(_Slot, lambda x: tensors[x.position], self._arguments)
            try:
                with self._drawing():
                    result = op(*args, **kwargs)
            except RuntimeError as error:  # Such as a matrix that rounding has made singular.
                raise ValueError(f"PyTorch fails: {one_line(error)[:300]}") from error
            results = results_in(op, args, kwargs, result)
            return [y if is_opaque(y) else as_array(y).copy() for y in results]

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        with torch.random.fork_rng([], enabled=self._random_state is not None):
            if self._random_state is not None:
                torch.set_rng_state(self._random_state)
            yield


def results_in(op: OpOverload, args: Args, kwargs: Kwargs, result: Any) -> list[Tensor]:
    """The tensors that a call has written into, and then what else it returns, numbers too."""
    targets = routing_of(op).targets(args, kwargs)
    returned = [y for y in tree_leaves(result) if not any(y is x for x in targets)]
    kinds = Tensor | bool | int | float
    return [*targets, *(torch.as_tensor(y) for y in returned if isinstance(y, kinds))]


def _as_given(x: Any, strides: tuple[int, ...] | None) -> Tensor:
    """A copy, since the operator may write into it."""
    if strides is None:
        copied: Tensor = x.clone()
        return copied
    return laid_out_like(np.array(x), torch.empty_strided(x.shape, strides, device="meta"))
