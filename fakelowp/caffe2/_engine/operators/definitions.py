"""The table of Caffe2's operators.

A definition is a function `(builder, *blobs, **arguments)`, written once: run eagerly it is the
operator, and recorded it is the translation to ONNX. Its signature says how many inputs it takes,
what each must hold, and the type of each argument.
"""

import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np

from fakelowp._messages import one_line
from fakelowp.caffe2._engine.blobs import Blob, Message, Wrapped, describe, tensor_of
from fakelowp.caffe2._engine.errors import NetError
from fakelowp.graph.builders import Builder

Tensor: TypeAlias = Annotated[Any, "tensor"]
Float: TypeAlias = Annotated[Any, "float32 tensor"]
Int8: TypeAlias = Annotated[Wrapped, "int8 tensor"]
FloatWeights: TypeAlias = Annotated[Any, "float32 tensor", "packed fp16 matrix"]
Int8Weights: TypeAlias = Annotated[Wrapped, "int8 tensor", "packed int8 matrix"]
Int8Bias: TypeAlias = Annotated[Any, "int8 tensor", "float32 tensor"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ARGUMENT_FIELDS: dict[object, str] = {
    int: "i",
    float: "f",
    str: "s",
    bytes: "s",
    Sequence[int]: "ints",
    Sequence[float]: "floats",
    Sequence[bytes]: "strings",
}


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    outputs: Sequence[int] = (1,)
    in_place: bool = False
    # It needs real arrays and an Eager builder, so it cannot be offloaded.
    eager: bool = False
    # Outputs after the first are dropped from an offloaded group, unless something reads them.
    drops_extras: bool = False
    # Offloaded, it follows NNPI even without --glow_global_fp16.
    always_lowered: bool = False
    profile: Literal["fp32", "nnpi", "nnpi-acc16"] = "fp32"
    kernels: Literal["native", "reference"] = "native"

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        positional = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
        return [p for p in self._parameters if p.kind in positional]

    @cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        return {p.name: p for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    def role(self, position: int) -> inspect.Parameter:
        return self.inputs[min(position, len(self.inputs) - 1)]

    def check(self, op: Message) -> None:
        fewest = sum(p.default is p.empty for p in self.inputs)
        variadic = any(p.kind is p.VAR_POSITIONAL for p in self.inputs)
        if len(op.input) < fewest or (len(op.input) > len(self.inputs) and not variadic):
            roles = ", ".join(p.name for p in self.inputs) or "none"
            raise ValueError(f"it has {len(op.input)} inputs, but takes: {roles}")
        if len(op.output) not in self.outputs:
            counts = " or ".join(map(str, self.outputs))
            raise ValueError(f"it has {len(op.output)} outputs, but gives {counts}")
        if not self.in_place and (shared := set(op.input) & set(op.output)):
            raise ValueError(f"it cannot work in place on {min(shared)!r}; name a new output")

    def arguments(self, op: Message) -> dict[str, Any]:
        """Decodes the arguments that the function names, and ignores any other."""
        given: dict[str, Message] = {}
        for argument in op.arg if self._keywords else ():
            if given.setdefault(argument.name, argument) != argument:
                raise ValueError(
                    f"the argument {argument.name} is given twice, with different values"
                )
        for name, parameter in self._keywords.items():
            if name not in given and parameter.default is parameter.empty:
                raise ValueError(f"the argument {name} is required")
        return {
            name: _decoded(given[name], p.annotation)
            for name, p in self._keywords.items()
            if name in given
        }

    def apply(
        self, builder: Builder, op: Message, blobs: Sequence[Blob], arguments: dict[str, Any]
    ) -> list[Blob]:
        with blamed_on(op, blobs):
            for position, blob in enumerate(blobs):
                accepted = _accepted(self.role(position).annotation)
                if not _kinds(blob) & set(accepted):
                    raise TypeError(f"{op.input[position]!r} must be: {' or '.join(accepted)}")
            results = self.function(builder, *blobs, **arguments)
            results = list(results) if isinstance(results, tuple | list) else [results]
            if len(results) < len(op.output):
                raise ValueError(f"with these inputs it has nothing to write to {op.output[-1]!r}")
        return results[: len(op.output)]


def _without_none(annotation: Any) -> Any:
    options = typing.get_args(annotation)
    return options[0] if type(None) in options else annotation


def _accepted(annotation: Any) -> tuple[str, ...]:
    return tuple(_without_none(annotation).__metadata__)


def _kinds(blob: Blob) -> set[str]:
    if isinstance(blob, Wrapped):
        return {blob.kind}
    if tensor_of(blob) is None:
        return set()
    return {"tensor", "float32 tensor"} if blob.dtype == np.float32 else {"tensor"}


def _decoded(argument: Message, annotation: Any) -> Any:
    kind = _without_none(annotation)
    field = _ARGUMENT_FIELDS[kind]
    is_list = typing.get_origin(kind) is Sequence
    present = [found.name for found, _ in argument.ListFields() if found.name != "name"]
    if field not in present and (present or not is_list):
        raise ValueError(
            f"the argument {argument.name} must be in the field {field!r}, not in {present}"
        )
    value = getattr(argument, field)
    if is_list:
        return list(value)
    return value.decode() if kind is str else value


@contextmanager
def blamed_on(op: Message, blobs: Sequence[Blob] = ()) -> Iterator[None]:
    """Names the operator in any failure, and makes that a RuntimeError, as Caffe2 does."""
    try:
        yield
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        named = zip(op.input, blobs, strict=False)
        inputs = [f"{name!r}: {describe(blob)}" for name, blob in named]
        listed = ", ".join(inputs or map(repr, op.input))
        written = ", ".join(map(repr, op.output))
        raise NetError(f"operator {op.type}({listed}) -> {written}: {one_line(error)}") from error


DEFINITIONS: dict[str, Definition] = {}


def definition(op_type: str, **traits: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        DEFINITIONS[op_type] = Definition(function, **traits)
        return function

    return register
