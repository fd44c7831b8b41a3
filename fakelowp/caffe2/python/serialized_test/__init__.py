"""The counterpart of `caffe2.python.serialized_test`."""
