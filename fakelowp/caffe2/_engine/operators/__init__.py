"""Caffe2's operators, stock and fake."""
