"""Elementary functions, norms and losses in float32, beside onnxruntime."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx
from onnx import helper

import fakelowp as fl
from benchmarks.harness import Race, normal

FUNCTIONS = "Tan", "Asin", "Atan", "Sinh", "Asinh", "Atanh", "Selu", "Mish"


def race(op_type: str, *inputs: np.ndarray, **attributes: object) -> Race:
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    nodes = [helper.make_node(op_type, list(feeds), ["y"], **attributes)]
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, op_type, declared, [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    ours = partial(fl.Session(model, profile="ieee", strict=True).run, None, feeds)
    peer = partial(fl.get_backend("onnxruntime").compile(model, fl.get_profile("ieee")), feeds)
    name = f"{op_type} {'x'.join(map(str, inputs[0].shape))}"
    return Race(name, ours, "onnxruntime", peer)


def races() -> Iterator[Race]:
    line, images, scores = np.tanh(normal(1 << 20)), normal(4, 96, 55, 55), normal(256, 32000)
    for op_type in FUNCTIONS:
        yield race(op_type, line)
    yield race("LRN", images, size=5)
    yield race("LpPool", images, kernel_shape=[3, 3], strides=[2, 2])
    yield race("MeanVarianceNormalization", images, axes=[0, 2, 3])
    yield race("LpNormalization", normal(4096, 384))
    yield race("ReduceLogSumExp", scores)
    yield race("SoftmaxCrossEntropyLoss", scores, np.arange(len(scores)))
    yield race("Det", normal(4096, 4, 4))
