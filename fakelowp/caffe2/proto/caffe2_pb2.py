"""NetDef, OperatorDef and their kin, as ordinary protobuf messages."""

from typing import Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message_factory import GetMessageClass

from fakelowp.caffe2.proto import _schema

DESCRIPTOR = _schema.build()


def _publish(descriptor: Any) -> Any:
    message: Any = GetMessageClass(descriptor)
    message.__module__ = __name__  # Where pickle looks for it.
    for nested in descriptor.nested_types:
        setattr(message, nested.name, _publish(nested))
    return message


DeviceTypeProto = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["DeviceTypeProto"])
CPU, CUDA, MKLDNN, OPENGL, OPENCL, IDEEP, HIP = range(7)

globals().update(DeviceTypeProto.items())
globals().update({name: _publish(d) for name, d in DESCRIPTOR.message_types_by_name.items()})


def __getattr__(name: str) -> Any:
    """Tells type checkers that this module has names which they cannot see."""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
