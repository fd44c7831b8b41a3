"""Names for the nodes of an ATen operator, which are the same on every route that has a graph."""

import builtins
from collections import Counter

from fakelowp.arithmetic.per_node.selectors import NodeLabels

# Eager PyTorch and its tracers call these by different names.
_ONE_NAME = ("batch_norm",)


class Scopes:
    """Operators are numbered within their module, so that what one route adds or leaves out
    elsewhere does not shift the names."""

    def __init__(self) -> None:
        self._uses = Counter[str]()

    def next(self, labels: NodeLabels) -> str:
        """The next operator's scope, such as `norm/add`, `norm/add_1` or `norm/backward/mul`."""
        name = labels.aten.partition(".")[2].partition(".")[0].removesuffix("_")
        name = next((common for common in _ONE_NAME if common in name), name)
        phase = "" if labels.phase == "forward" else "backward"
        scope = "/".join(filter(None, (labels.module, phase, name)))
        number = self._uses[scope] + hasattr(builtins, name)  # FX's first `pow` is `pow_1`.
        self._uses[scope] += 1
        return f"{scope}_{number}" if number else scope
