"""Calls a module, forward and perhaps backward, while its operators are recorded."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fakelowp._messages import one_line
from fakelowp._types import Array
from fakelowp.arithmetic.per_node.selectors import ALIGNMENT
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import InputError, ModelError
from fakelowp.graph.io.recorded import RecordedModel
from fakelowp.torch._private import mode_stack
from fakelowp.torch.eager.mode import EmulatingMode, emulating
from fakelowp.torch.recording.dispatch import PythonReads, RecordingDispatcher
from fakelowp.torch.recording.gradients import Backward, gradients_of, needing_gradients
from fakelowp.torch.recording.memory import is_opaque
from fakelowp.torch.recording.state import preserving
from fakelowp.torch.recording.structures import Path, tensors_of, with_tensors
from fakelowp.torch.tensors import as_array, from_array, laid_out_like

_Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Returned:
    """What one call returned, without its tensors, and the graph's outputs for those."""

    skeleton: Any
    names: Mapping[Path, str]

    def filled(self, outputs: Mapping[str, Array]) -> Any:
        return with_tensors(self.skeleton, lambda path, _: from_array(outputs[self.names[path]]))


@dataclass(frozen=True)
class Recording:
    """`decisions` are the outputs that stand for what Python has read during the run."""

    model: RecordedModel
    feeds: dict[str, Array]
    returned: Sequence[Returned]
    decisions: Sequence[str]


def record_module(
    module: Module, batches: Sequence[Any], profile: Profile, backward: Backward = False
) -> Recording:
    """One graph, in which each batch has nodes, inputs and outputs of its own.

    The profile only chooses among lowerings. The run itself is in PyTorch's arithmetic.
    """
    recording: Recording = mode_stack.call_without_modes(
        EmulatingMode, _recorded, module, batches, profile, backward
    )
    return recording


def _recorded(
    module: Module, batches: Sequence[Any], profile: Profile, backward: Backward
) -> Recording:
    dispatcher, returned = RecordingDispatcher(profile), []
    for name, x in (*module.named_parameters(), *module.named_buffers()):
        _check_tensor(name, x)
        dispatcher.memory.name(x, name.replace("_orig_mod.", ""))
    for number, batch in enumerate(batches):
        dispatcher.begin_call(f"batch {number}/" if len(batches) > 1 else "")
        with preserving(module), needing_gradients(backward), without_compiling():
            try:
                returned.append(_record_call(dispatcher, module, batch, backward))
            finally:
                dispatcher.memory.restore()
    return Recording(*dispatcher.writer.finish(), returned, dispatcher.decisions)


def _record_call(
    dispatcher: RecordingDispatcher, module: Module, batch: Any, backward: Backward
) -> Returned:
    writer, memory = dispatcher.writer, dispatcher.memory
    args, kwargs = copied_arguments(batch)
    inputs = _named_inputs(module, args, kwargs)
    for name, x in inputs.items():
        memory.adopt(x, name)
        if not is_opaque(x):
            memory.write(x, writer.input(name, as_array(x).copy()), is_new=True)
    if backward and not any(x.requires_grad for x in (*module.parameters(), *inputs.values())):
        for x in inputs.values():
            x.requires_grad_(x.is_floating_point())

    def output(name: str, y: Tensor) -> str:
        writer.scope, writer.metadata = name, {}
        return writer.output(name, memory.read(y))

    with _recording(dispatcher):
        result = module(*args, **kwargs)
    tensors = [(path, y) for path, y in tensors_of(result) if not is_opaque(y)]
    if not tensors:
        raise ModelError(f"{type(module).__name__} returns no dense tensor, but {result!r:.80}")
    names = {path: output(_output_name(path), y) for path, y in tensors}
    if backward:
        with _recording(dispatcher):
            found = gradients_of(module, inputs, result, backward)
        for name, y in found.items():
            output(name, y)
    return Returned(with_tensors(result, lambda *_: torch.empty(0)), names)


@contextmanager
def _recording(dispatcher: RecordingDispatcher) -> Iterator[None]:
    torch.clear_autocast_cache()  # A weight that it has cast already would look like a constant.
    try:
        with emulating(EmulatingMode(dispatcher)), PythonReads(dispatcher.decide):
            yield
    finally:
        torch.clear_autocast_cache()


def without_compiling() -> AbstractContextManager[Any]:
    """A compiled part would hide its operators. Asking for this is slow until Dynamo is loaded."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


def _check_tensor(name: str, x: Tensor) -> None:
    if torch.nn.parameter.is_lazy(x):
        raise ModelError(f"{name!r} is not initialised yet; call the module once first")
    if not x.is_cpu:
        raise InputError(f"{name!r} is on {x.device}; the module and its inputs must be on the CPU")


def _arguments(batch: Any) -> _Arguments:
    def tensor(x: Any) -> Any:
        return from_array(x) if isinstance(x, np.ndarray) and x.dtype.kind not in "OSU" else x

    if isinstance(batch, Mapping):
        return (), {name: tensor(x) for name, x in batch.items()}
    return tuple(map(tensor, batch if isinstance(batch, tuple) else (batch,))), {}


def copied_arguments(batch: Any) -> _Arguments:
    """The module may write into its inputs, and will append to a cache."""

    def copy(path: Path, x: Tensor) -> Tensor:
        _check_tensor(".".join(("input", *path[1:])), x)
        if is_opaque(x) or type(x.data) is not Tensor:
            return x.detach().clone()
        # PyTorch chooses kernels by strides and by alignment.
        like = torch.empty(x.untyped_storage().nbytes(), device="meta")
        like = like.as_strided(x.shape, x.stride(), x.storage_offset() % ALIGNMENT)
        return laid_out_like(as_array(x).copy(), like).detach().requires_grad_(x.requires_grad)

    try:
        return with_tensors(_arguments(batch), copy)
    except TypeError as error:
        raise InputError(f"the module's inputs cannot be copied: {one_line(error)}") from error


def _named_inputs(
    module: Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Each tensor once, under the name of its argument."""
    if isinstance(module, torch.jit.ScriptModule):
        names = [argument.name for argument in module.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    else:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
    names += [f"input_{position}" for position in range(len(names), len(args))]
    found: dict[int, tuple[str, Tensor]] = {}
    for path, x in tensors_of({**dict(zip(names, args, strict=False)), **kwargs}):
        found.setdefault(id(x), (".".join(path), x))
    return dict(found.values())


def _output_name(path: Path) -> str:
    """An output's name as `to_onnx` has it, unless the module has names of its own."""
    name = ".".join(path)
    return f"output_{name}" if name[:1].isdigit() else name or "output"
