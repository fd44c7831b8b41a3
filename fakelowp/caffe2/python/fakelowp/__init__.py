"""The counterpart of `caffe2.python.fakelowp`."""
