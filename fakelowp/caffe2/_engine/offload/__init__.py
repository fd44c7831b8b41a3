"""Caffe2's Onnxifi operator, and the pass that makes it."""
