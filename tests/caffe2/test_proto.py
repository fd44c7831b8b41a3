"""The schema, and the descriptor that is compiled from it."""

import subprocess
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from fakelowp.caffe2.proto import caffe2_pb2

FOLDER = Path(caffe2_pb2.__file__).parent


def test_the_descriptor_is_compiled_from_the_schema(tmp_path):
    fresh = tmp_path / "caffe2.binpb"
    arguments = f"-I{FOLDER.parents[1]}", f"-o{fresh}", "caffe2/proto/caffe2.proto"
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *arguments], check=True)
    compiled, shipped = (
        FileDescriptorSet.FromString(path.read_bytes()) for path in (fresh, FOLDER / fresh.name)
    )
    assert shipped == compiled, "run the command at the top of caffe2.proto"


OTHER_COPY = """
from google.protobuf import descriptor_pb2, descriptor_pool

other = descriptor_pb2.FileDescriptorProto(name="caffe2/proto/caffe2.proto", package="caffe2")
other.message_type.add(name="NetDef")
descriptor_pool.Default().AddSerializedFile(other.SerializeToString())

from fakelowp.caffe2.proto import caffe2_pb2

assert caffe2_pb2.NetDef(name="n").name == "n"
assert not descriptor_pool.Default().FindMessageTypeByName("caffe2.NetDef").fields
"""


def test_another_copy_of_the_messages_can_be_in_the_process():
    subprocess.run([sys.executable, "-c", OTHER_COPY], check=True)
