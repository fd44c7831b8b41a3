"""Float32 values that go with a tensor which cannot hold them.

In a graph, a node that is kept in float32 passes its result on unrounded. An eager tensor has its
dtype, so the unrounded values lie beside its storage, where every view of it finds them.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage


class Shadows:
    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._by_storage)

    def get(self, x: Tensor) -> Tensor | None:
        if not self._by_storage or x.layout != torch.strided:
            return None
        storage = x.untyped_storage()
        flat = self._by_storage.get(storage)
        if flat is None or flat.numel() * x.element_size() != storage.nbytes():
            return None
        return flat.as_strided(x.shape, x.stride(), x.storage_offset())

    def widest(self, x: Tensor) -> Tensor:
        shadow = self.get(x)
        return x if shadow is None else shadow

    def set(self, x: Tensor, values: Tensor) -> None:
        """`x` already holds them, rounded."""
        if self.get(x) is None:
            count = x.untyped_storage().nbytes() // x.element_size()
            whole = x.detach().as_strided([count], [1], 0)
            self._by_storage[x.untyped_storage()] = whole.to(torch.float32, copy=True)
        self.widest(x).copy_(values)

    def refresh(self, x: Tensor) -> None:
        """After something else has written into `x`."""
        if (shadow := self.get(x)) is not None:
            shadow.copy_(x.detach())
