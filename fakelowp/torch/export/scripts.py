"""TorchScript modules as flat ONNX models."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch

from fakelowp._messages import listing
from fakelowp.torch._private import fx, tree_map_only
from fakelowp.torch.export.programs import program_to_onnx, tensors_in

_NOT_TORCH = r"(?!torch\.)"
_SIZE_QUERIES = "aten::size", "aten::numel", "aten::dim"
_TO_NUMBERS = "aten::Int", "aten::Float", "aten::Bool", "aten::item", "aten::ScalarImplicit"


def script_to_onnx(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], names: Mapping[Any, str]
) -> onnx.ModelProto:
    parameters = [argument.name for argument in module.forward.schema.arguments[1:]]
    defaults = {
        a.name: a.default_value for a in module.forward.schema.arguments if a.has_default_value()
    }
    given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    if len(args) > len(parameters) or (given | defaults).keys() != set(parameters):
        raise ValueError(
            f"the module takes the inputs {listing(parameters)},"
            f" not {listing([*map(str, range(len(args))), *kwargs])}"
        )
    tensors = tensors_in(given)
    jit: Any = torch.jit
    mkldnn: Any = torch.backends.mkldnn
    forward, graph = fx.inlined(module)

    def call(*inputs: torch.Tensor) -> Any:
        rest = iter(inputs)
        values = defaults | tree_map_only(torch.Tensor, lambda _: next(rest), given)
        return forward(*(values[name] for name in parameters))

    # A traced module reads its own sizes through tensors, which looks like a branch on data.
    may_branch = _reads_data(graph) or any(map(graph.findAllNodes, ("prim::If", "prim::Loop")))
    with torch.no_grad(), jit.optimized_execution(False), mkldnn.flags(False, None, None, None):
        try:
            call(*(x.clone() for x in tensors.values()))
        except RuntimeError as error:
            raise ValueError(
                f"the module fails on these inputs: {str(error).strip().splitlines()[-1][:300]}"
            ) from error
        try:
            traced = fx.trace(call, "real", not may_branch)(*(x.clone() for x in tensors.values()))
        except RuntimeError:
            # TorchScript does not pass on why, but tracing stops at a branch on data.
            return _with_control_flow(
                module, tuple((defaults | given)[name] for name in parameters), list(tensors)
            )
    traced.graph.eliminate_dead_code(
        lambda node: node.is_impure() and "_local_scalar_dense" not in str(node.target)
    )
    traced.recompile()
    return program_to_onnx(
        torch.export.export(traced, tuple(tensors.values())), names, list(tensors)
    )


def _reads_data(graph: Any) -> bool:
    """Whether any Python number comes from a tensor that depends on the inputs' values."""
    data = {value.unique() for value in graph.inputs()}
    for node in graph.nodes():
        if node.kind() not in _SIZE_QUERIES and any(v.unique() in data for v in node.inputs()):
            if node.kind() in _TO_NUMBERS:
                return True
            data.update(value.unique() for value in node.outputs())
    return False


def _writes_through_a_view(block: Any) -> bool:
    """Assignment by index, a copy_ into a slice, is the one such write that the exporter keeps."""
    for node in block.nodes():
        is_in_place = node.kind().endswith("_") and not node.kind().endswith(("__", "::copy_"))
        if is_in_place and node.inputsSize():
            target = node.inputsAt(0)
            aliasing = [target.node(), *(use.user for use in target.uses())]
            schemas = (other.schema() for other in aliasing)
            if any("Tensor(a)" in schema or "Tensor(a ->" in schema for schema in schemas):
                return True
        if any(map(_writes_through_a_view, node.blocks())):
            return True
    return False


def _with_control_flow(module: Any, inputs: tuple[Any, ...], names: list[str]) -> onnx.ModelProto:
    """Only PyTorch's older exporter keeps a branch on data, as an If."""
    if _writes_through_a_view(fx.inlined(module)[1]):
        raise ValueError(
            "this module both branches on data and writes into a view, and PyTorch's exporter would"
            " lose the write; assign by index instead, or trace the module"
        )
    return by_older_exporter(module, inputs, names, {})


def by_older_exporter(
    module: Any, args: tuple[Any, ...], names: list[str], kwargs: dict[str, Any]
) -> onnx.ModelProto:
    """Exports by PyTorch's older exporter, which makes packed sequences into `sequence_lens`."""
    content: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore", record=True) as branches:
        # It traces a plain module, and would keep the example's path through the user's code.
        warnings.filterwarnings("always", "Converting a tensor to a Python bool", module=_NOT_TORCH)
        options: Any = {"input_names": names, "dynamo": False, "do_constant_folding": False}
        torch.onnx.export(module, args, content, kwargs=kwargs, **options)
    if branches:
        raise ValueError(
            f"this module packs sequences and branches on a tensor, at {branches[0].filename}:"
            f"{branches[0].lineno}; convert torch.jit.trace of it, which keeps the example's branch"
        )
    return onnx.load_from_string(content.getvalue())
