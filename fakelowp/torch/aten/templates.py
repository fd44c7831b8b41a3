"""One call of an operator as a graph of its own, whose nodes can be copied into another."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.builders import Recorder, Spec, Symbol, Value
from fakelowp.torch.aten.translation import record
from fakelowp.torch.tensors import Results


class _RecorderOfSpecs(Recorder):
    def __init__(self, profile: Profile | None) -> None:
        super().__init__(typed=True, profile=profile)
        self.specs: dict[str, Spec] = {}

    def op(self, op_type: str, *inputs: Value, **options: Any) -> Value:
        made = super().op(op_type, *inputs, **options)
        for symbol in [made] if isinstance(made, Symbol) else made:
            self.specs[symbol.name] = Spec(symbol.dtype, symbol.shape)
        return made


class LoweredCall:
    """Raises Unsupported if the call has no lowering.

    `arguments` makes the graph's inputs, and returns `args` and `kwargs` with those in them.
    `examples` are the same as PyTorch has them.

    Attributes:
        steps: The nodes to copy.
        specs: Of the steps' outputs, by name.
        computed: The values of the `results`, by their positions.
        updates: New values for the operator's own tensors, by their positions among those.
    """

    def __init__(
        self,
        op: Any,
        arguments: Callable[[Recorder], Any],
        examples: Any,
        results: Results,
        profile: Profile | None = None,
    ) -> None:
        recorder = _RecorderOfSpecs(profile)
        args, kwargs = arguments(recorder)
        lowered = record(recorder, NodeLabels(), op, args, kwargs, results, examples)
        made = {i: y for i, y in enumerate(lowered.values) if y is not None and results.specs[i]}
        outputs = {f"y{i}": y for i, y in enumerate([*made.values(), *lowered.updates.values()])}
        self.graph = ir.from_proto(recorder.finish("call", outputs)).graph
        self.results, self.specs = results, recorder.specs
        # Each output has an Identity that only names it.
        naming = [node for node in self.graph if node.outputs[0].is_graph_output()]
        self.steps = [node for node in self.graph if node not in naming]
        values = (node.inputs[0] for node in naming)
        self.computed = {position: next(values) for position in made}
        self.updates = dict(zip(lowered.updates, values, strict=True))
