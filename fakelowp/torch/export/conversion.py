"""to_onnx: tells modules, TorchScript, exported programs and their files apart."""

import copy
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.export import ExportedProgram

from fakelowp._messages import listing, one_line, warn_at_caller
from fakelowp.errors import FixedAxisWarning, InputError, Unsupported
from fakelowp.torch._private import mode_stack, tree_leaves, tree_map_only, tree_unflatten
from fakelowp.torch.eager.mode import EmulatingMode, replacing_composites
from fakelowp.torch.export.closures import tracing_bodies
from fakelowp.torch.export.files import load_program
from fakelowp.torch.export.origins import NotingOrigins, PacksSequences
from fakelowp.torch.export.programs import identity, program_to_onnx, tensors_in
from fakelowp.torch.export.scripts import by_older_exporter, script_to_onnx
from fakelowp.torch.tensors import from_array


def to_onnx(module_or_script_module_or_path: Any, example_inputs: Any = None) -> onnx.ModelProto:
    """Converts a PyTorch model to a flat ONNX graph, whose weights keep their state_dict names.

    Args:
        module_or_script_module_or_path: A module, a traced or scripted one, an ExportedProgram, or
            a .pt or .pt2 file.
        example_inputs: A tensor, a tuple, or a dict by argument name. An exported program brings
            its own.

    Returns:
        A model for the examples' shapes. An exported program's dynamic axes stay dynamic, under
        names such as `input_ids_1`.

    Example: `onnx.save(to_onnx(torch.nn.Linear(4, 2), torch.ones(3, 4)), "linear.onnx")`.
    """
    # The same inside `emulate`, whose replacements are there in any case, as outside it.
    with replacing_composites():
        model: onnx.ModelProto = mode_stack.call_without_modes(
            EmulatingMode, _converted, module_or_script_module_or_path, example_inputs
        )
    return model


def _converted(source: Any, example_inputs: Any) -> onnx.ModelProto:
    source = load_program(Path(source)) if isinstance(source, str | os.PathLike) else source
    if isinstance(source, ExportedProgram):
        return _of_program(source, example_inputs)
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
    names = {identity(tensor): name for name, tensor in reversed(module.state_dict().items())}
    if isinstance(module, torch.jit.ScriptModule):
        return script_to_onnx(module, args, kwargs, names)
    input_names = _input_names(source, args, kwargs)
    try:
        with tracing_bodies(NotingOrigins(module, __name__)):
            program = _exported(module, args, kwargs)
    except PacksSequences:
        return by_older_exporter(module, args, input_names, kwargs)
    return program_to_onnx(program, names, input_names)


def _of_program(program: ExportedProgram, example_inputs: Any) -> onnx.ModelProto:
    if example_inputs is None and not program.range_constraints:
        return program_to_onnx(program, {})
    if example_inputs is None and program.example_inputs is None:
        raise ValueError("this program needs example inputs (--inputs on the command line)")
    args, kwargs = program.example_inputs if example_inputs is None else _arguments(example_inputs)
    names, structure = program.graph_signature.user_inputs, program.call_spec.in_spec
    if not args and kwargs.keys() == set(names):  # As they come from files.
        args, kwargs = tree_unflatten([kwargs[name] for name in names], structure)
    positional = names[: structure.child(0).num_children]
    if not args and set(positional) <= kwargs.keys():
        args = tuple(kwargs.pop(str(name)) for name in positional)
    if not program.range_constraints:
        return program_to_onnx(_exported(program.module(), args, kwargs), {})

    keywords = structure.child(1).context
    examples = tree_leaves((args, [kwargs[name] for name in keywords if name in kwargs]))
    if len(examples) != len(names) or kwargs.keys() != set(keywords):
        raise InputError(f"the program takes the inputs {listing(list(map(str, names)))}")
    try:
        return program_to_onnx(program, {}, examples=examples)
    except Unsupported as error:  # Tracing for one shape may get rid of what is in the way.
        model = program_to_onnx(_exported(program.module(), args, kwargs), {})
        warn_at_caller(FixedAxisWarning(f"every axis has the example's size, since {error}"))
        return model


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
    return list(tensors_in(named)) if len(positional) >= len(args) else []


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.function(*inputs, **named)


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    inputs = tree_map_only(
        np.ndarray, from_array, dict(inputs) if isinstance(inputs, Mapping) else inputs
    )
    # Tracing would take a tensor that is passed twice for one input.
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), inputs)
    if isinstance(inputs, dict):
        return (), inputs
    return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}
