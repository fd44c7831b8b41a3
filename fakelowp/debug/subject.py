"""What `diff`, `tune` and `verify` look at: an ONNX model, or a recorded run of a module."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from fakelowp._batches import Feeds, as_batches, is_module
from fakelowp._messages import listing
from fakelowp._types import Array
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.io.recorded import RecordedModel

if TYPE_CHECKING:
    from fakelowp.torch.recording.runs import Recording

# A function goes from what the module returns to the loss.
Backward: TypeAlias = bool | Callable[[Any], Any]


@dataclass(frozen=True)
class Subject:
    """`model` and `batches` go wherever a model and its feeds do.

    A module has one batch of feeds, however many it was given: each call may take its own path
    through the module's Python, so each has its own part of the graph. Its nodes answer
    `module_of`, `labels_of` and `source_of`, and have the same `original_name` in every part.
    """

    model: ModelLike
    batches: Sequence[Feeds]
    module: Any = None
    recording: "Recording | None" = None
    module_inputs: Sequence[Any] = ()  # The batch of each call.

    def returned(self, outputs: Mapping[str, Array]) -> list[Any]:
        """One batch's outputs as the user knows them: for each call of a module what that returns,
        with tensors; for ONNX, the mapping itself."""
        if self.recording is None:
            return [outputs]
        return [call.filled(outputs) for call in self.recording.returned]

    @property
    def remarks(self) -> list[str]:
        if self.recording is None or not self.recording.decisions:
            return []
        return [
            "both runs follow the path that the module takes in plain PyTorch, so what decides it"
            f" is judged as an output: {listing(list(map(repr, self.recording.decisions)))}"
        ]


def open_subject(
    model: Any, inputs: Any, profile: ProfileLike | None = None, backward: Backward = False
) -> Subject:
    """A module runs once for each batch, and is left as it was.

    A batch is a tensor, a tuple of arguments or a mapping of keyword arguments; several come in a
    list. Pass the `profile` that will run the graph, since a device may have kernels of its own.
    """
    if not is_module(model):
        refuse_unknown(model)
        if backward:
            raise ValueError("backward needs a torch.nn.Module; an ONNX model has no backward pass")
        return Subject(model, as_batches(inputs))
    from fakelowp.torch.observers import listed_batches
    from fakelowp.torch.recording.runs import record_module

    if inputs is None:
        raise ValueError("a module needs its inputs: a tensor, a tuple, or a dict by argument name")
    if not isinstance(backward, bool) and not callable(backward):
        raise TypeError(f"backward must be True, False or a loss function, not {backward!r:.80}")
    chosen = get_profile(DEFAULT_PROFILE if profile is None else profile)
    batches = listed_batches(inputs)
    recording = record_module(model, batches, chosen, backward)
    return Subject(recording.model, [recording.feeds], model, recording, batches)


def refuse_unknown(model: object) -> None:
    """Refuses what is no model, before its inputs are looked at and blamed instead."""
    if not isinstance(model, onnx.ModelProto | RecordedModel | str | os.PathLike):
        hint = "; give its .module()" if type(model).__name__ == "ExportedProgram" else ""
        hint = "; call it from a module's forward" if callable(model) and not hint else hint
        raise TypeError(
            "model must be a path, an onnx.ModelProto or a torch.nn.Module,"
            f" not {type(model).__name__}{hint}"
        )


def open_subjects(
    model: Any, inputs: Any, profile: ProfileLike | None = None, backward: Backward = False
) -> list[Subject]:
    """As `open_subject`, but a module has one for each batch."""
    if not is_module(model) or inputs is None:
        return [open_subject(model, inputs, profile, backward)]
    from fakelowp.torch.observers import listed_batches

    batches = listed_batches(inputs)
    try:
        return [open_subject(model, [batch], profile, backward) for batch in batches]
    except TypeError as error:
        if isinstance(inputs, list):
            error.add_note("a list holds several batches; the arguments of one call go in a tuple")
        raise
