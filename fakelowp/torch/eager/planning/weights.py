"""A product's right operand, packed once for as long as its values stay the same.

Packing takes longer than a product with a few rows, so `generate` lives on this. A stale copy would
give wrong results silently, so there are four guards:

- Every dispatcher reports the writes that it sees, and all of them share this one cache.
- PyTorch's version counter shows most writes by other threads.
- Memory that NumPy or a file may share is trusted only if it is a Parameter's, and a sample of its
  values has to be the same as well.
- Entering or leaving an emulated block empties the cache, since nothing is seen outside.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from fakelowp._types import Array
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Packed
from fakelowp.ops.core.context import Context
from fakelowp.torch._private import autograd_engine, tensor_internals

SMALLEST_PACKED = 4096  # Elements. Below that, looking one up takes as long as packing it.
_SAMPLES_PER_AXIS = 4


class Packing:
    """How a plan wants a matrix packed. Plans that want the same get the same `key`."""

    def __init__(self, ctx: Context, like: Tensor) -> None:
        self.pack = ieee_defaults(ctx.pack)
        numerics = ctx.numerics
        arithmetic = ctx.kernels, numerics.operands, numerics.load, numerics.quantized, like.dtype
        self.key = _numbered(arithmetic), tuple(like.shape), like.stride()
        self.sample = tuple(slice(None, None, n // _SAMPLES_PER_AXIS + 1) for n in like.shape)


_numbers: dict[Any, int] = {}


def _numbered(arithmetic: Any) -> int:
    """A number is far quicker to hash than the records in a Context."""
    return _numbers.setdefault(arithmetic, len(_numbers))


@dataclass(slots=True)
class _Entry:
    state: tuple[int | None, bytes]
    packed: Packed | None = None


class PackedWeights:
    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[UntypedStorage, dict[Any, _Entry]] = WeakKeyDictionary()
        self._of_parameters: WeakSet[UntypedStorage] = WeakSet()

    def operand(self, x: Tensor, array: Array, packing: Packing) -> Array | Packed:
        """What to feed for `x`, whose values are `array`.

        A parameter is packed at once for inference. Anything else, such as autocast's copy of one,
        is packed when it is used again: in training, most are not.
        """
        storage = x.untyped_storage()
        is_parameter = (
            isinstance(tensor_internals.base_of(x), Parameter) or storage in self._of_parameters
        )
        if not is_parameter and not storage.resizable():
            return array
        entries = self._entries.setdefault(storage, {})
        key = packing.key, x.storage_offset()
        state = tensor_internals.version_of(x), array[packing.sample].tobytes()
        entry = entries.get(key)
        if entry is None or entry.state != state:
            entries[key] = entry = _Entry(state)
            if not is_parameter or torch.is_grad_enabled() or autograd_engine.is_in_backward():
                return array
        if entry.packed is None:
            entry.packed = packing.pack(np.require(array, requirements="A"))
        return entry.packed

    def note_parameters(self, args: Sequence[Any]) -> None:
        """In inference mode, a view that a composite operator makes does not know its base."""
        for x in args:
            if type(x) is Parameter and x.ndim == 2 and x.layout is torch.strided:
                self._of_parameters.add(x.untyped_storage())

    def forget(self, x: Tensor) -> None:
        if self._entries and x.layout is torch.strided:
            self._entries.pop(x.untyped_storage(), None)

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        """How many matrices are packed."""
        return sum(e.packed is not None for found in self._entries.values() for e in found.values())


packed_weights = PackedWeights()
