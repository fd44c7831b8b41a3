"""NetDef, OperatorDef and the other messages of caffe2.proto.

protoc's own Python output would register them in protobuf's default pool, where they clash with
any other copy of Caffe2's. This loads its descriptor, caffe2.binpb, into a private pool.
"""

from importlib.resources import files
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message_factory import GetMessageClass

_COMPILED = FileDescriptorSet.FromString((files(__package__) / "caffe2.binpb").read_bytes())
DESCRIPTOR: Any = DescriptorPool().AddSerializedFile(_COMPILED.file[0].SerializeToString())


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
