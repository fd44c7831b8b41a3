"""The module, the pass and the line of source that a recorded operator belongs to."""

from collections.abc import Sequence
from typing import Any

from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.graph.passes.sources import Source
from fakelowp.torch._private import autograd_engine
from fakelowp.torch.aten.translation import operator_label
from fakelowp.torch.eager.tracking.places import Places
from fakelowp.torch.sources import running_line

_CALLER = "fakelowp.torch.recording.runs"


class Origins(Places):
    """A gradient has the line of its forward operator, as it has that one's module."""

    def __init__(self) -> None:
        super().__init__(())
        self._sources: dict[int, Source | None] = {}  # By the number of the autograd node.

    def note_gradient(self) -> None:
        super().note_gradient()
        self._note_source()

    def _note_source(self) -> None:
        if (number := autograd_engine.newest_gradient_node()) not in self._sources:
            self._sources[number] = running_line(_CALLER)

    def labels(self, op: Any, args: Sequence[Any]) -> NodeLabels:
        self._note_source()
        _, phase, weight = self.current(op, args)
        aten = operator_label(op) if op else ""
        return NodeLabels(module=self.path, aten=aten, phase=phase, weight=weight)

    def source(self) -> Source | None:
        number = autograd_engine.running_gradient_node()
        return running_line(_CALLER) or (None if number is None else self._sources.get(number))
