"""The process's workspaces: feeding and fetching blobs, creating and running nets."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fakelowp._messages import unknown
from fakelowp._types import Array
from fakelowp.caffe2._engine.blobs import (
    DATA_TYPE_OF,
    Message,
    Wrapped,
    describe,
    tensor_from_proto,
)
from fakelowp.caffe2._engine.flags import global_init
from fakelowp.caffe2._engine.operators.factory import OPERATOR_TYPES
from fakelowp.caffe2._engine.runtime import Workspace
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python.core import BlobReference, Net

GlobalInit = global_init

_workspaces = {"default": Workspace()}
_current = "default"


class Int8Tensor(NamedTuple):
    data: Array
    scale: float
    zero_point: int


def _current_workspace() -> Workspace:
    return _workspaces[_current]


def _name(blob: object) -> str:
    if not isinstance(blob, str | bytes | BlobReference):
        raise AssertionError(f"a blob is named by a string or a BlobReference, not by {blob!r}")
    return str(BlobReference(blob))


def SwitchWorkspace(name: str, create_if_missing: bool = False) -> None:
    global _current
    if name not in _workspaces and not create_if_missing:
        raise RuntimeError(str(unknown("workspace", name, _workspaces)))
    _workspaces.setdefault(name, Workspace())
    _current = name


@contextmanager
def WorkspaceGuard(name: str) -> Iterator[None]:
    previous = _current
    SwitchWorkspace(name, True)
    try:
        yield
    finally:
        SwitchWorkspace(previous)


def ResetWorkspace(root_folder: str | None = None) -> bool:
    _workspaces[_current] = Workspace()
    return True


def CurrentWorkspace() -> str:
    return _current


def Workspaces() -> list[str]:
    return list(_workspaces)


def Blobs() -> list[str]:
    return list(_current_workspace().blobs)


def Nets() -> list[str]:
    return list(_current_workspace().nets)


def HasBlob(name: object) -> bool:
    return _name(name) in _current_workspace().blobs


def CreateBlob(name: object) -> bool:
    _current_workspace().blobs.setdefault(_name(name), None)
    return True


def RegisteredOperators() -> list[str]:
    return sorted(OPERATOR_TYPES)


def FeedBlob(name: object, arr: Any, device_option: Message = None) -> bool:
    try:
        _current_workspace().blobs[_name(name)] = _stored(arr)
    except (ValueError, OverflowError) as error:
        raise RuntimeError(f"cannot feed the blob {str(name)!r}: {error}") from None
    return True


def _stored(value: Any) -> Array | bytes:
    if isinstance(value, caffe2_pb2.TensorProto):
        return tensor_from_proto(value)
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else bytes(value)
    if not isinstance(value, np.ndarray):
        raise ValueError(f"found a {type(value).__name__}; pass a NumPy array")
    if value.dtype.kind in "OSU" and all(isinstance(item, str | bytes) for item in value.flat):
        return np.array(list(map(_stored, value.flat)), object).reshape(value.shape)
    dtype = value.dtype.newbyteorder("=")
    if dtype not in DATA_TYPE_OF or dtype.kind == "O":
        raise ValueError(f"its dtype is {dtype}; use one of {', '.join(map(str, DATA_TYPE_OF))}")
    return np.array(value, dtype, order="C")


def FetchBlob(name: object) -> Any:
    blob = _current_workspace().fetch(_name(name))
    if isinstance(blob, Wrapped) and blob.kind == "int8 tensor":
        raise TypeError(f"the blob {str(name)!r} is an int8 tensor; use FetchInt8Blob")
    if isinstance(blob, np.ndarray):
        return blob.copy()
    return blob if isinstance(blob, bytes) else f"{_name(name)}, {describe(blob)}".encode()


def FetchBlobs(names: Iterable[object]) -> list[Any]:
    return [FetchBlob(name) for name in names]


def FetchInt8Blob(name: object) -> Int8Tensor:
    blob = _current_workspace().fetch(_name(name))
    if not isinstance(blob, Wrapped) or blob.kind != "int8 tensor":
        raise AssertionError(f"the blob {str(name)!r} is {describe(blob)}; use FetchBlob")
    return Int8Tensor(blob.data.copy(), blob.scale.tolist(), blob.zero_point.tolist())


def FetchInt8BlobRealVal(name: object) -> Array:
    data, scale, zero_point = FetchInt8Blob(name)
    return np.asarray((data.astype(np.int64) - zero_point).astype(np.float32) * np.float32(scale))


def _proto(net: Net | Message, kind: type = caffe2_pb2.NetDef) -> Message:
    proto = net.Proto() if isinstance(net, Net) else net
    if not isinstance(proto, kind):
        raise RuntimeError(f"expected a {kind.__name__}, not a {type(net).__name__}")
    return proto


def CreateNet(
    net: Net | Message, overwrite: bool = False, input_blobs: Iterable[object] | None = None
) -> bool:
    proto = _proto(net)
    if not proto.name:
        raise RuntimeError("a net needs a name to be created; RunNetOnce does not")
    if proto.name in _current_workspace().nets and not overwrite:
        raise RuntimeError(f"the net {proto.name!r} exists already; pass overwrite=True")
    for name in input_blobs or ():
        CreateBlob(name)
    _current_workspace().nets[proto.name] = _current_workspace().create(proto)
    return True


def RunNet(name: str | Net, num_iter: int = 1, allow_fail: bool = False) -> bool:
    if not isinstance(name, str | Net):
        raise AssertionError("RunNet takes a net's name or a Net; RunNetOnce takes a NetDef")
    if str(name) not in _current_workspace().nets:
        raise RuntimeError(str(unknown("net", str(name), _current_workspace().nets)))
    for _ in range(num_iter):
        _current_workspace().run(_current_workspace().nets[str(name)])
    return True


def RunNetOnce(net: Net | Message) -> bool:
    _current_workspace().run(_current_workspace().create(_proto(net)))
    return True


def RunOperatorOnce(operator: Message) -> bool:
    return RunNetOnce(caffe2_pb2.NetDef(op=[_proto(operator, caffe2_pb2.OperatorDef)]))


def RunOperatorsOnce(operators: Iterable[Message]) -> bool:
    return all(map(RunOperatorOnce, operators))
