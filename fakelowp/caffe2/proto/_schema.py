"""The messages that Caffe2's model files use, built at import so that no protoc is needed."""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool

# A field is "number name type", then * (repeated), *p (packed), ! (required) or =default.
_MESSAGES = {
    "NetDef": """1 name string; 2 op OperatorDef*; 3 type string; 4 num_workers int32;
        5 device_option DeviceOption; 6 arg Argument*; 7 external_input string*;
        8 external_output string*; 9 partition_info PartitionInfo*""",
    "OperatorDef": """1 input string*; 2 output string*; 3 name string; 4 type string;
        5 arg Argument*; 6 device_option DeviceOption; 7 engine string; 8 control_input string*;
        9 is_gradient_op bool=false; 10 debug_info string; 11 domain string; 12 op_version int64""",
    "Argument": """1 name string; 2 f float; 3 i int64; 4 s bytes; 5 floats float*; 6 ints int64*;
        7 strings bytes*; 8 n NetDef; 9 nets NetDef*; 10 t TensorProto; 11 tensors TensorProto*;
        12 qtensors QTensorProto*""",
    "DeviceOption": """1 device_type int32=0; 2 device_id int32; 3 random_seed uint32;
        4 node_name string; 5 numa_node_id int32; 6 extra_info string*""",
    "TensorProto": """1 dims int64*; 2 data_type TensorProto.DataType=FLOAT; 3 float_data float*p;
        4 int32_data int32*p; 5 byte_data bytes; 6 string_data bytes*; 7 name string;
        8 device_detail DeviceOption; 9 double_data double*p; 10 int64_data int64*p;
        11 segment TensorProto.Segment; 13 raw_data bytes; 15 data_format uint32=0""",
    "TensorProto.Segment": "1 begin int64!; 2 end int64!",
    "TensorProtos": "1 protos TensorProto*",
    "QTensorProto": """1 dims int64*; 2 precision int32!; 3 scale double!; 4 bias double!;
        5 is_signed bool!; 6 data int32*p; 7 name string; 8 data_type TensorProto.DataType=INT32;
        9 scales double*; 10 biases double*; 11 axis int32; 12 is_multiparam bool=false""",
    "TensorShape": """1 dims int64*; 2 data_type TensorProto.DataType=FLOAT; 3 unknown_dims int32*;
        4 unknown_shape bool=false; 5 name string""",
    "TensorShapes": "1 shapes TensorShape*",
    "TensorBoundShape": """1 shape TensorShape; 2 dim_type TensorBoundShape.DimType*; 3 name string;
        4 shape_is_final bool""",
    "TensorBoundShapes": """1 shapes TensorBoundShape*; 2 max_batch_size int64;
        3 max_feature_len int64""",
    "PartitionInfo": """1 name string!; 2 device_id int32*; 3 extra_info string;
        4 backend_options BackendOptions*""",
    "BackendOptions": "1 backend_name string!; 2 option MapFieldEntry*",
    "MapFieldEntry": "1 key string!; 2 val string!",
}

# Values count from 0; a dash skips one.
_ENUMS = {
    "TensorProto.DataType": """UNDEFINED FLOAT INT32 BYTE STRING BOOL UINT8 INT8 UINT16 INT16 INT64
        - FLOAT16 DOUBLE ZERO_COLLISION_HASH REBATCHING_BUFFER""",
    "TensorProto.SerializationFormat": "FMT_PROTOBUF FMT_BFLOAT16",
    "TensorBoundShape.DimType": """UNKNOWN CONSTANT BATCH BATCH_OF_FEATURE_MAX
        BATCH_OF_FEATURE_MAX_DEFAULT FEATURE_MAX FEATURE_MAX_DEFAULT""",
    "DeviceTypeProto": """PROTO_CPU PROTO_CUDA PROTO_MKLDNN PROTO_OPENGL PROTO_OPENCL PROTO_IDEEP
        PROTO_HIP PROTO_FPGA PROTO_ORT PROTO_XLA PROTO_MPS PROTO_COMPILE_TIME_MAX_DEVICE_TYPES""",
}

_Field = descriptor_pb2.FieldDescriptorProto
_LABELS = {"*": _Field.LABEL_REPEATED, "*p": _Field.LABEL_REPEATED, "!": _Field.LABEL_REQUIRED}


def _field(number: str, name: str, kind: str, mark: str, default: str) -> _Field:
    field = _Field(number=int(number), name=name, label=_LABELS.get(mark, _Field.LABEL_OPTIONAL))
    if kind in _MESSAGES or kind in _ENUMS:
        field.type = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE
        field.type_name = f".caffe2.{kind}"
    else:
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    if mark == "*p":
        field.options.packed = True
    if default:
        field.default_value = default
    return field


def build() -> Any:
    """In a pool of its own, so that it can live beside a real Caffe2."""
    file = descriptor_pb2.FileDescriptorProto(name="caffe2/proto/caffe2.proto", package="caffe2")
    scopes: dict[str, Any] = {"": file}
    for path, fields in _MESSAGES.items():
        outer, _, name = path.rpartition(".")
        scopes[path] = (scopes[outer].nested_type if outer else file.message_type).add(name=name)
        found = re.findall(r"(\d+) (\w+) ([\w.]+)(\*p|\*|!)?(?:=(\w+))?", fields)
        scopes[path].field.extend(_field(*parts) for parts in found)
    for path, members in _ENUMS.items():
        outer, _, name = path.rpartition(".")
        enum = scopes[outer].enum_type.add(name=name)
        for number, member in enumerate(members.split()):
            if member != "-":
                enum.value.add(name=member, number=number)
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
