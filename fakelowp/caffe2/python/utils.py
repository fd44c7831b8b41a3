"""Helpers for building messages."""

from fakelowp.caffe2._engine.arguments import make_argument as MakeArgument
from fakelowp.caffe2._engine.blobs import tensor_from_proto as Caffe2TensorToNumpyArray

__all__ = ["Caffe2TensorToNumpyArray", "MakeArgument"]
