"""One eager operator as a compiled graph, which serves for every call with the same signature.

It is recorded and compiled just as under torch.compile, so the two give the same bits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from fakelowp._types import Array
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.rules import Rule
from fakelowp.arithmetic.selectors import NodeLabels
from fakelowp.graph.builders import Recorder, Spec
from fakelowp.graph.nodes import declares_16_bits
from fakelowp.graph.passes.selection import unmatched
from fakelowp.graph.runtime.compiler import compile_nodes
from fakelowp.graph.runtime.program import Program, Step
from fakelowp.kernels.protocol import Kernels
from fakelowp.torch._private import OpOverload, tree_map
from fakelowp.torch.aten.table import Number
from fakelowp.torch.aten.translation import record
from fakelowp.torch.tensors import results_of, spec_of


@dataclass(frozen=True)
class Varying:
    """A Python float that is fed on each run: an optimizer's are new with every step."""

    value: float


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")


class Plan:
    """`example` is what PyTorch returns. Raises Unsupported if the call cannot be emulated."""

    def __init__(
        self,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        example: Any,
        labels: NodeLabels,
        profile: Profile,
        kernels: Kernels,
    ) -> None:
        recorder, self._names = Recorder(typed=True), list[str]()
        recorder.scope = op.__name__

        def symbolic(x: Any) -> Any:
            if not isinstance(x, Tensor | Varying):
                return x
            spec = spec_of(x) if isinstance(x, Tensor) else Spec(np.dtype(np.float64), ())
            symbol = recorder.input(f"x{len(self._names)}", spec)
            self._names.append(symbol.name)
            return symbol if isinstance(x, Tensor) else Number(symbol.name, *spec)

        results = results_of(example)
        symbols, named_symbols = tree_map(symbolic, (args, kwargs))
        lowered = record(recorder, labels, op, symbols, named_symbols, results)
        made = dict(enumerate(lowered.values))
        self.kind = type(example) if results.several else None
        self.layouts = [
            None if y is None else Layout(tuple(y.shape), y.stride(), y.dtype)
            for y in (example if results.several else [example])
        ]
        self.computed = [i for i, y in made.items() if y is not None and self.layouts[i]]
        self.updated = list(lowered.updates)
        outputs = [*(made[i] for i in self.computed), *lowered.updates.values()]

        model = ir.from_proto(recorder.finish("eager", {f"y{i}": y for i, y in enumerate(outputs)}))
        self.has_16_bits = declares_16_bits(model.graph)
        settled = profile.for_graph(self.has_16_bits)
        self.matched: set[Rule] = set(profile.rules) - set(unmatched(profile.rules, model.graph))
        self._program: Program[Step] = compile_nodes(
            model.graph, model.graph.outputs, kernels, settled, open_edges=bool(profile.rules)
        )

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The results at `computed`, and then the new values of the tensors at `updated`."""
        return self._program.views(dict(zip(self._names, inputs, strict=True)))
