"""Float32 values that go with a tensor which cannot hold them.

In a graph, a node that is kept in float32 passes its result on unrounded. An eager tensor has its
dtype, so the unrounded values lie beside its storage, where every view of it finds them.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from fakelowp.torch._private import tree_map_only
from fakelowp.torch.eager.routes import Args, Kwargs, Routing, tensors_among
from fakelowp.torch.tensors import HALVES


class Shadows:
    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[UntypedStorage, tuple[torch.dtype, Tensor]]
        self._by_storage = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._by_storage)

    def get(self, x: Tensor) -> Tensor | None:
        if not self._by_storage or x.layout != torch.strided:
            return None
        storage = x.untyped_storage()
        dtype, flat = self._by_storage.get(storage, (None, x))
        if dtype != x.dtype or flat.numel() * x.element_size() != storage.nbytes():
            return None
        return flat.as_strided(x.shape, x.stride(), x.storage_offset())

    def has(self, x: Any) -> bool:
        """Nothing sees what is written between the calls of a compiled function, so this checks
        that the shadow still rounds to the tensor."""
        if not isinstance(x, Tensor) or (shadow := self.get(x)) is None:
            return False
        if not torch.allclose(shadow.to(x.dtype), x, rtol=0, atol=0, equal_nan=True):
            del self._by_storage[x.untyped_storage()]
            return False
        return True

    def has_any(self, values: Sequence[Any]) -> bool:
        return any([self.has(x) for x in values])  # noqa: C419  Each of them has to be checked.

    def widest(self, x: Tensor) -> Tensor:
        shadow = self.get(x)
        return x if shadow is None else shadow

    def set(self, x: Tensor, values: Tensor) -> None:
        """`x` already holds them, rounded."""
        if self.get(x) is None:
            count = x.untyped_storage().nbytes() // x.element_size()
            whole = x.detach().as_strided([count], [1], 0)
            self._by_storage[x.untyped_storage()] = x.dtype, whole.to(torch.float32, copy=True)
        self.widest(x).copy_(values)

    def adopt(self, x: Tensor, twin: Tensor) -> None:
        """`twin` is laid out just like `x`, in a storage of as many elements."""
        count = twin.untyped_storage().nbytes() // twin.element_size()
        self._by_storage[x.untyped_storage()] = x.dtype, twin.as_strided([count], [1], 0)

    def refresh(self, x: Tensor) -> None:
        """Brings the shadow of `x` up to date after something else has written into `x`."""
        if (shadow := self.get(x)) is not None:
            shadow.copy_(x.detach())
        elif x.layout == torch.strided:  # As another dtype, or after a change of size.
            self._by_storage.pop(x.untyped_storage(), None)

    def moved_by(self, routing: Routing, args: Args, kwargs: Kwargs) -> Tensor | None:
        """What moves a tensor moves its shadow too."""
        functional = routing.functional
        if not functional or not routing.moves or kwargs.get("dtype"):
            return None
        if not self.has_any(tensors_among(args, {})):
            return None
        wide = tree_map_only(
            Tensor, lambda x: self.widest(x).float() if x.dtype in HALVES else x, args
        )
        options = {name: x for name, x in kwargs.items() if name not in routing.out_names}
        moved = functional(*wide, **options)
        return moved if isinstance(moved, Tensor) and moved.is_floating_point() else None
