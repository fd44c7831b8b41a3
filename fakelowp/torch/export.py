"""Modules, TorchScript and exported programs as flat ONNX models."""

import copy
import inspect
import io
import os
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from fakelowp._messages import listing, one_line
from fakelowp.graph.builders import Recorder, Value
from fakelowp.ops.arrays import to_numpy
from fakelowp.torch import _private
from fakelowp.torch.aten import decompositions, lowering_of
from fakelowp.torch.tensors import from_array, spec_of
from fakelowp.torch.translation import translate


def to_onnx(module_or_script_module_or_path: Any, example_inputs: Any = None) -> onnx.ModelProto:
    """A flat graph for the shapes of `example_inputs`, whose weights keep their state_dict names.

    It takes a module, a traced or scripted one, an ExportedProgram, or a .pt or .pt2 file. The
    inputs are a tensor, a tuple, or a dict by argument name; an exported program brings its own.
    """
    source = module_or_script_module_or_path
    source = _load(Path(source)) if isinstance(source, str | os.PathLike) else source
    if isinstance(source, ExportedProgram):
        dynamic = bool(source.range_constraints)
        if example_inputs is None and not dynamic:
            return _translate(source, {})
        args, kwargs = (
            source.example_inputs if example_inputs is None else _arguments(example_inputs)
        )
        positional = source.graph_signature.user_inputs[
            : source.call_spec.in_spec.child(0).num_children
        ]
        if not args and set(positional) <= kwargs.keys():
            args = tuple(kwargs.pop(str(name)) for name in positional)
        return _translate(_exported(source.module(), args, kwargs), {})
    if not callable(source):
        raise TypeError(
            f"to_onnx takes a module, a script module or a path, not a {type(source).__name__}"
        )
    if example_inputs is None:
        raise ValueError("this model needs example inputs (--inputs on the command line)")
    args, kwargs = _arguments(example_inputs)
    module = source if isinstance(source, torch.nn.Module) else _Function(source)
    if isinstance(module, torch.jit.ScriptModule):
        module = copy.deepcopy(module)  # Tracing runs it, which may update its buffers.
    names = {_identity(tensor): name for name, tensor in reversed(module.state_dict().items())}
    if isinstance(module, torch.jit.ScriptModule):
        return _from_script(module, args, kwargs, names)
    return _translate(_exported(module, args, kwargs), names, _input_names(source, args, kwargs))


def _exported(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedProgram:
    try:
        return torch.export.export(module, args, kwargs)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"torch.export fails on these inputs: {one_line(error)[:300]}") from error


def _input_names(source: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """torch.export's own are in lower case, and numbered for a function."""
    if isinstance(source, torch.jit.ScriptFunction):
        positional = [argument.name for argument in source.schema.arguments]  # type: ignore[attr-defined]
    else:
        parameters = inspect.signature(getattr(source, "forward", source)).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    named = dict(zip(positional, args, strict=False)) | dict(kwargs)
    return list(_tensors_in(named)) if len(positional) >= len(args) else []


def _tensors_in(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those inside a list, a tuple or a dict are numbered."""
    return {
        name if leaf is value else f"{name}_{i}": leaf
        for name, value in arguments.items()
        for i, leaf in enumerate(_private.tree_leaves(value))
        if isinstance(leaf, torch.Tensor)
    }


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.function(*inputs, **named)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    inputs = _private.tree_map_only(
        np.ndarray, from_array, dict(inputs) if isinstance(inputs, Mapping) else inputs
    )
    # Tracing would take a tensor that is passed twice for one input.
    inputs = _private.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), inputs)
    if isinstance(inputs, dict):
        return (), inputs
    return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        members = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
    try:
        with warnings.catch_warnings(action="ignore"):
            if any(name.endswith("/constants.pkl") for name in members):
                return torch.jit.load(path, "cpu")  # type: ignore[no-untyped-call]
            if any(name.endswith("/archive_format") for name in members):
                return torch.export.load(path)
    except RuntimeError as error:
        raise ValueError(f"{path} cannot be loaded: {one_line(error)[:300]}") from error
    raise ValueError(
        f"{path} is truncated or holds no program;"
        " write it with torch.jit.save or torch.export.save, not torch.save"
    )


def _from_script(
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
    tensors = _tensors_in(given)
    jit: Any = torch.jit
    mkldnn: Any = torch.backends.mkldnn
    forward, graph = _private.inlined(module)

    def call(*inputs: torch.Tensor) -> Any:
        rest = iter(inputs)
        values = defaults | _private.tree_map_only(torch.Tensor, lambda _: next(rest), given)
        return forward(*(values[name] for name in parameters))

    # A traced module reads its own sizes through tensors, which looks like a branch on data.
    may_branch = _reads_data(graph) or any(map(graph.findAllNodes, ("prim::If", "prim::Loop")))
    with torch.no_grad(), jit.optimized_execution(False), mkldnn.flags(False, None, None, None):
        try:
            call(*(x.clone() for x in tensors.values()))
        except RuntimeError as error:
            raise ValueError(
                f"the module fails on these inputs: {one_line(error)[-300:]}"
            ) from error
        try:
            traced = _private.trace(call, "real", not may_branch)(
                *(x.clone() for x in tensors.values())
            )
        except (
            RuntimeError
        ):  # TorchScript does not pass on why, but tracing stops at a branch on data.
            return _with_control_flow(
                module, tuple((defaults | given)[name] for name in parameters), list(tensors)
            )
    traced.graph.eliminate_dead_code(
        lambda node: node.is_impure() and "_local_scalar_dense" not in str(node.target)
    )
    traced.recompile()
    return _translate(torch.export.export(traced, tuple(tensors.values())), names, list(tensors))


def _reads_data(graph: Any) -> bool:
    """Whether any Python number comes from a tensor that depends on the inputs' values."""
    data = {value.unique() for value in graph.inputs()}
    for node in graph.nodes():
        if node.kind() not in ("aten::size", "aten::numel", "aten::dim") and any(
            v.unique() in data for v in node.inputs()
        ):
            if node.kind() in (
                "aten::Int",
                "aten::Float",
                "aten::Bool",
                "aten::item",
                "aten::ScalarImplicit",
            ):
                return True
            data.update(value.unique() for value in node.outputs())
    return False


def _writes_through_a_view(block: Any) -> bool:
    """Assignment by index, a copy_ into a slice, is the one such write that the exporter keeps."""
    for node in block.nodes():
        if (
            node.kind().endswith("_")
            and not node.kind().endswith(("__", "::copy_"))
            and node.inputsSize()
        ):
            target = node.inputsAt(0)
            aliasing = [target.node(), *(use.user for use in target.uses())]
            if any(
                "Tensor(a)" in other.schema() or "Tensor(a ->" in other.schema()
                for other in aliasing
            ):
                return True
        if any(map(_writes_through_a_view, node.blocks())):
            return True
    return False


def _with_control_flow(module: Any, inputs: tuple[Any, ...], names: list[str]) -> onnx.ModelProto:
    """Only PyTorch's older exporter keeps a branch on data, as an If, which runs on the host."""
    if _writes_through_a_view(_private.inlined(module)[1]):
        raise ValueError(
            "this module both branches on data and writes into a view, and PyTorch's exporter would"
            " lose the write; assign by index instead, or trace the module"
        )
    content: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, inputs, content, input_names=names, dynamo=False, do_constant_folding=False
        )
    return onnx.load_from_string(content.getvalue())


def _translate(
    program: ExportedProgram, names: Mapping[Any, str], input_names: Sequence[str] = ()
) -> onnx.ModelProto:
    defaults: Any = torch.export.default_decompositions()
    table = {op: f for op, f in defaults.items() if not lowering_of(op) or _is_composite(op)}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = program.run_decompositions(
            table
            | {op: f for op, f in decompositions().items() if not _private.schema(op).is_mutable}
        )
    graph = program.graph
    stored = program.state_dict | program.constants
    renamed = iter(input_names)
    for node in list(graph.nodes):
        if "_assert" in str(node.target):
            graph.erase_node(node)
    graph.eliminate_dead_code()

    recorder = Recorder()
    values: dict[Node, Value] = {}
    for spec, node in zip(
        program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True
    ):
        example = node.meta.get("val")
        if spec.kind == InputKind.USER_INPUT:
            is_tensor = isinstance(example, torch.Tensor)
            values[node] = (
                recorder.input(next(renamed, node.name), spec_of(example)) if is_tensor else example
            )
        elif node.users:
            tensor = stored[str(spec.target)]
            name = names.get(_identity(tensor)) or (
                None if names else spec.target if spec.kind != InputKind.CONSTANT_TENSOR else None
            )
            array = to_numpy(tensor, str(spec.target))
            values[node] = recorder.constant(array, name) if name else array
    for node in graph.nodes:
        if node.op == "call_function":
            try:
                values[node] = translate(recorder, node, values)
            except NotImplementedError as error:
                raise ValueError(
                    f"{node.name!r} ({node.target}) has no ONNX form: {error};"
                    " torch.compile can run it on the host"
                ) from None
    returned = zip(program.graph_signature.output_specs, graph.output_node().args[0], strict=True)
    outputs = [
        values[node]
        for spec, node in returned
        if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node)
    ]
    return recorder.finish(
        "torch", {f"output_{i}" if outputs[1:] else "output": y for i, y in enumerate(outputs)}
    )


def _is_composite(op: Any) -> bool:
    return _private.has_kernel(op.name(), "CompositeImplicitAutograd")
