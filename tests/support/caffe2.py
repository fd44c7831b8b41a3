"""Short ways to run Caffe2 operators."""

import numpy as np

from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python import core, workspace
from fakelowp.caffe2.python.workspace import Int8Tensor
from fakelowp.testing import assert_same_bits

op = core.CreateOperator


def set_flags(**flags):
    core.GlobalInit(["caffe2", *(f"--{name}={value}" for name, value in flags.items())])


def feed(**blobs):
    for name, x in blobs.items():
        if isinstance(x, Int8Tensor):
            fill = op(
                "Int8GivenTensorFill",
                [],
                name,
                shape=x.data.shape,
                values=x.data.tobytes(),
                Y_scale=float(x.scale),
                Y_zero_point=x.zero_point,
            )
            workspace.RunOperatorOnce(fill)
        else:
            workspace.FeedBlob(name, np.asarray(x))


def fetch(name):
    try:
        return workspace.FetchBlob(name)
    except TypeError:
        return workspace.FetchInt8Blob(name)


def run(op_type, *inputs, outputs=1, **arguments):
    names, results = [f"in{i}" for i in range(len(inputs))], [f"out{i}" for i in range(outputs)]
    feed(**dict(zip(names, inputs, strict=True)))
    workspace.RunOperatorOnce(op(op_type, names, results, **arguments))
    return fetch("out0") if outputs == 1 else list(map(fetch, results))


def net(*ops, outputs=("Y",), name="pred"):
    return caffe2_pb2.NetDef(name=name, op=ops, external_output=outputs)


def assert_same_blob(actual, expected):
    if isinstance(expected, Int8Tensor):
        assert actual[1:] == expected[1:]
        actual, expected = actual.data, expected.data
    assert actual.dtype == expected.dtype
    assert_same_bits(actual, expected)
