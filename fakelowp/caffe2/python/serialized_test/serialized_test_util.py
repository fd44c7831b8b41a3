"""The base class of Caffe2's fakelowp tests."""

from fakelowp.caffe2.python.hypothesis_test_util import HypothesisTestCase


class SerializedTestCase(HypothesisTestCase):
    pass
