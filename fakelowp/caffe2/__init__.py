"""Caffe2's API for fake low-precision operators and ONNXIFI offload. Import its modules as you
would Caffe2's, with `fakelowp.caffe2.` for `caffe2.`."""

from fakelowp.caffe2._engine.conversion import load_net, to_onnx
from fakelowp.caffe2._engine.errors import NetError

__all__ = ["NetError", "load_net", "to_onnx"]
