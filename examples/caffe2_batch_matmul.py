"""A test in the shape of Caffe2's: an offloaded BatchMatMul against the fake operator.

Run it with `python examples/caffe2_batch_matmul.py`.
"""

import unittest

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import fakelowp.caffe2.python.fakelowp.init_shared_libs  # noqa: F401
import fakelowp.caffe2.python.serialized_test.serialized_test_util as serial
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python import core, workspace
from fakelowp.caffe2.python.onnx.onnxifi import onnxifi_caffe2_net
from fakelowp.testing import assert_same_bits

core.GlobalInit(["caffe2", "--glow_global_fp16=1"])


def one_operator_net(op_type, **arguments):
    op = core.CreateOperator(op_type, ["A", "B"], ["Y"], **arguments)
    return caffe2_pb2.NetDef(
        name=op_type, op=[op], external_input=["A", "B"], external_output=["Y"]
    )


class BatchMatMulTest(serial.SerializedTestCase):
    @given(
        batch=st.integers(1, 10),
        m=st.integers(1, 50),
        k=st.integers(1, 512),
        n=st.integers(1, 50),
        trans_a=st.booleans(),
        trans_b=st.booleans(),
        seed=st.integers(0, 2**32),
    )
    def test_offloaded_equals_fake(self, batch, m, k, n, trans_a, trans_b, seed):
        workspace.ResetWorkspace()
        rng = np.random.default_rng(seed)
        a = rng.uniform(-50, 50, (batch, k, m) if trans_a else (batch, m, k)).astype(np.float32)
        b = rng.uniform(-50, 50, (batch, n, k) if trans_b else (batch, k, n)).astype(np.float32)

        stock = one_operator_net("BatchMatMul", trans_a=trans_a, trans_b=trans_b)
        fake = one_operator_net("BatchMatMulFP16Acc32Fake", trans_a=trans_a, trans_b=trans_b)
        # Before feeding: whatever is in the workspace now would be frozen in as a weight.
        offloaded = onnxifi_caffe2_net(stock, {"A": a.shape, "B": b.shape}, adjust_batch=False)
        assert [op.type for op in offloaded.op] == ["Onnxifi"]

        workspace.FeedBlob("A", a)
        workspace.FeedBlob("B", b)
        results = []
        for net in offloaded, fake:
            workspace.RunNetOnce(net)
            results.append(workspace.FetchBlob("Y"))
        assert_same_bits(*results, format="fp16")


if __name__ == "__main__":
    unittest.main()
