"""An operator's nodes: lowered once for each signature, and copied for each call."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from fakelowp.arithmetic.per_node.selectors import ALIGNMENT
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Recorder
from fakelowp.graph.nodes import constant_of, declares_16_bits, name_of, operator_objection
from fakelowp.torch._private import OpOverload, tree_flatten, tree_map_only
from fakelowp.torch.aten.templates import LoweredCall
from fakelowp.torch.eager.routes import Args, Kwargs
from fakelowp.torch.recording.writer import GraphWriter
from fakelowp.torch.tensors import results_of, spec_of


class Templates:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._known: dict[tuple[Any, ...], LoweredCall | str] = {}  # Text says why there is none.

    def find(self, op: OpOverload, args: Args, kwargs: Kwargs, result: Any) -> LoweredCall:
        """Raises Unsupported if the call has no lowering."""
        examples = tuple(args), dict(kwargs)
        leaves, structure = tree_flatten(examples)

        def arguments(recorder: Recorder) -> Any:
            return tree_map_only(Tensor, lambda x: recorder.input("x", spec_of(x)), examples)

        key = id(op), structure, *map(_signature, leaves)
        if key not in self._known:
            try:
                call = LoweredCall(op, arguments, examples, results_of(result), self._profile)
                self._known[key] = self._objection(call) or call
            except Unsupported as error:
                self._known[key] = str(error)
        if isinstance(found := self._known[key], str):
            raise Unsupported(found)
        return found

    def _objection(self, call: LoweredCall) -> str | None:
        """As under `emulate`, PyTorch runs the whole operator if one node cannot be emulated."""
        profile = self._profile.for_graph(declares_16_bits(call.graph))
        return next(filter(None, (operator_objection(node, profile) for node in call.steps)), None)


def _signature(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.dtype, x.shape, x.stride(), x.storage_offset() % ALIGNMENT
    return repr(x)  # 1.0 is not 1, nor -0.0 the same as 0.0.


def copy_nodes(
    call: LoweredCall,
    writer: GraphWriter,
    inputs: Sequence[ir.Value],
    rounds: bool,
    saturates: bool,
) -> dict[Any, Any]:
    """What each value of the call has become. Its constants are literals if it `saturates`."""
    values: dict[Any, Any] = {None: None} | dict(zip(call.graph.inputs, inputs, strict=True))
    for value in call.graph.initializers.values():
        array = constant_of(value)
        assert array is not None
        values[value] = writer.constant(array, is_tensor=not saturates)
    for node in call.steps:
        given = [values[x] for x in node.inputs]
        specs = [call.specs.get(name_of(y)) for y in node.outputs]
        attributes, metadata = node.attributes.values(), node.metadata_props
        made = writer.node(node.op_type, given, specs, attributes, node.domain, metadata, rounds)
        values.update(zip(node.outputs, made, strict=True))
    return values
