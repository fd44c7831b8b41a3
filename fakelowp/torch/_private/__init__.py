"""Every private PyTorch name that fakelowp uses. A new release may move any of them.

Those that most modules need are here, and the others are in this package's modules, by subject.
"""

from typing import Any

from torch import _C
from torch._ops import OpOverload as OpOverload
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

# PyTorch's stubs list few of its extension's names.
extension: Any = _C


def schema(op: OpOverload) -> Any:
    return op._schema
