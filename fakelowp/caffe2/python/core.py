"""Building operators and nets."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from fakelowp._messages import unknown
from fakelowp.caffe2._engine.arguments import make_argument
from fakelowp.caffe2._engine.blobs import Message
from fakelowp.caffe2._engine.flags import global_init as GlobalInit
from fakelowp.caffe2._engine.operators.factory import OPERATOR_TYPES
from fakelowp.caffe2.proto import caffe2_pb2

__all__ = [
    "BlobReference",
    "CreateOperator",
    "DeviceOption",
    "GlobalInit",
    "IsOperator",
    "NameScope",
    "Net",
    "ScopedBlobReference",
]

_scope: ContextVar[str] = ContextVar("scope", default="")
_net_names: dict[str, Iterator[int]] = {}


def IsOperator(op_type: str) -> bool:
    return op_type in OPERATOR_TYPES


def DeviceOption(device_type: int, device_id: int = 0, **fields: Any) -> Message:
    return caffe2_pb2.DeviceOption(device_type=device_type, device_id=device_id, **fields)


@contextmanager
def NameScope(prefix: str, reset: bool = False) -> Iterator[None]:
    token = _scope.set(("" if reset else _scope.get()) + (f"{prefix}/" if prefix else ""))
    try:
        yield
    finally:
        _scope.reset(token)


def _text(name: object) -> str:
    return name.decode() if isinstance(name, bytes) else str(name)


def _check_operator(op_type: str) -> None:
    if not IsOperator(op_type):
        raise AttributeError(str(unknown("operator", op_type, sorted(OPERATOR_TYPES))))


class BlobReference:
    """A blob's name, which compares and hashes like that string, and the net that it belongs to."""

    def __init__(self, name: object, net: "Net | None" = None) -> None:
        self._name, self._net = _text(name), net

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'BlobReference("{self._name}")'

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str | bytes | BlobReference) and self._name == _text(other)

    def __add__(self, suffix: str) -> "BlobReference":
        return BlobReference(self._name + suffix, self._net)

    def __radd__(self, prefix: str) -> "BlobReference":
        return BlobReference(prefix + self._name, self._net)

    def Net(self) -> "Net | None":
        return self._net

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        _check_operator(op_type)
        if self._net is None:
            raise RuntimeError(f"{self!r} belongs to no net, so it cannot add an operator")

        def add(inputs: Any = None, outputs: Any = None, **kwargs: Any) -> Any:
            others = [] if inputs is None else _references(inputs)
            return getattr(self._net, op_type)([self, *others], outputs, **kwargs)

        return add


def ScopedBlobReference(name: object, net: "Net | None" = None) -> BlobReference:
    return BlobReference(_scope.get() + _text(name), net)


def _references(names: Any) -> list[BlobReference]:
    listed = names if isinstance(names, list | tuple) else [names]
    for name in listed:
        if not isinstance(name, str | bytes | BlobReference):
            raise TypeError(f"a blob is named by a str, bytes or a BlobReference, not by {name!r}")
    return [
        name if isinstance(name, BlobReference) else ScopedBlobReference(name) for name in listed
    ]


def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = None,
    device_option: Message = None,
    arg: Iterable[Message] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **kwargs: Any,
) -> Message:
    op = caffe2_pb2.OperatorDef(
        type=operator_type,
        name=name,
        input=map(str, _references(inputs)),
        output=map(str, _references(outputs)),
        control_input=map(str, _references(control_input or [])),
        device_option=device_option,
        arg=arg,
        engine=engine,
        debug_info=debug_info,
    )
    if (seed := kwargs.pop("random_seed", None)) is not None:
        op.device_option.random_seed = seed
    op.arg.extend(make_argument(key, value) for key, value in kwargs.items() if value is not None)
    return op


def _unique_net_name(wanted: str) -> str:
    name = wanted
    while name in _net_names:
        name = f"{wanted}_{next(_net_names[wanted])}"
    _net_names[name] = itertools.count(1)
    return name


class Net:
    """Builds a NetDef. `net.SomeOp(inputs, outputs, **arguments)` appends an operator."""

    def __init__(self, name_or_proto: str | Message) -> None:
        self._proto = caffe2_pb2.NetDef()
        if isinstance(name_or_proto, caffe2_pb2.NetDef):
            self._proto.CopyFrom(name_or_proto)
            name_or_proto = name_or_proto.name
        self._proto.name = _unique_net_name(name_or_proto or "net")
        self._defined: set[str] | None = None
        self._last_numbers: dict[tuple[str, int | None], int] = {}

    def Name(self) -> str:
        return str(self._proto.name)

    __str__ = Name

    def Proto(self) -> Message:
        """The live message, which the caller may change."""
        self._defined, self._last_numbers = None, {}
        return self._proto

    def _blobs(self) -> set[str]:
        if self._defined is None:
            self._defined = {
                *self._proto.external_input,
                *(n for op in self._proto.op for n in op.output),
            }
        return self._defined

    def BlobIsDefined(self, blob: object) -> bool:
        return _text(blob) in self._blobs()

    def AddExternalInput(self, *names: Any) -> Any:
        for name in map(_text, names):
            if name in self._proto.external_input:
                raise AssertionError(f"the net already has the external input {name!r}")
            self._proto.external_input.append(name)
            self._blobs().add(name)
        return self._handles(names)

    def AddExternalOutput(self, *references: BlobReference) -> None:
        for reference in references:
            if not isinstance(reference, BlobReference) or not self.BlobIsDefined(reference):
                raise AssertionError(f"{reference!r} is not a BlobReference that the net defines")
        self._proto.external_output.extend(map(str, references))

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        _check_operator(op_type)
        return partial(self._add, op_type)

    def _add(self, op_type: str, inputs: Any, outputs: Any = None, **kwargs: Any) -> Any:
        if outputs is None or isinstance(outputs, int):
            outputs = self._fresh_names(op_type, outputs)
        op = CreateOperator(op_type, inputs, outputs, **kwargs)
        undefined = [name for name in dict.fromkeys(op.input) if name not in self._blobs()]
        self.AddExternalInput(*undefined)
        self._proto.op.append(op)
        self._blobs().update(op.output)
        return self._handles(op.output)

    def _fresh_names(self, op_type: str, count: int | None) -> list[BlobReference]:
        suffixes = [""] if count is None else [f":{i}" for i in range(count)]
        stem = f"{_scope.get()}{self.Name()}/{op_type}"
        number = self._last_numbers.get((stem, count), 1)
        while True:
            names = [(f"{stem}_{number}" if number > 1 else stem) + suffix for suffix in suffixes]
            if self._blobs().isdisjoint(names):
                self._last_numbers[stem, count] = number
                return list(map(BlobReference, names))
            number += 1

    def _handles(self, names: Iterable[object]) -> Any:
        references = tuple(BlobReference(name, self) for name in names)
        return references[0] if len(references) == 1 else references or None
