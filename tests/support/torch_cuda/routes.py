"""The routes on which `torch-a100` and `torch-h100` are tested."""

import warnings
from contextlib import contextmanager

import numpy as np
from onnx import helper, numpy_helper

import fakelowp as fl
from fakelowp.errors import UndescribedKernelWarning


def assert_same(actual, expected):
    """In every bit, but that any NaN equals any other."""
    a, b = (np.asarray(x).astype(np.float32) for x in (actual, expected))
    assert a.shape == b.shape
    differs = (a.view(np.uint32) != b.view(np.uint32)) & ~(np.isnan(a) & np.isnan(b))
    assert not differs.any(), f"{differs.sum()} of {a.size} differ: {a[differs]}, {b[differs]}"


@contextmanager
def all_described():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UndescribedKernelWarning)
        yield


def as_tensor(x):
    import torch

    return torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))


def through_torch(function, inputs, profile, **options):
    """The second and third calls have a plan, and must give the same."""
    from fakelowp.torch import emulate

    tensors = list(map(as_tensor, inputs))
    with all_described(), emulate(profile, strict=True, **options):
        results = [function(*tensors) for _ in range(3)]
    first, *others = (y.float().numpy() for y in results)
    for y in others:
        assert_same(y, first)
    return first


def model_of(op_type, inputs, constants=(), opset=24, **attributes):
    def info(name, x, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    given = [info(f"x{i}", x, x.shape) for i, x in enumerate(inputs)]
    fixed = [numpy_helper.from_array(np.asarray(x), f"c{i}") for i, x in enumerate(constants)]
    node = helper.make_node(op_type, [x.name for x in (*given, *fixed)], ["y"], **attributes)
    graph = helper.make_graph([node], "g", given, [info("y", inputs[0], None)], fixed)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def run_node(op_type, inputs, constants, profile, backend="native", **attributes):
    """A model of one node, with no metadata. The native kernels run it with a plan too."""
    model = model_of(op_type, inputs, constants, **attributes)
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    with all_described():
        session = fl.Session(model, profile=profile, backend=backend, strict=True)
        first, *others = (session.run(None, feeds)[0] for _ in range(1 + 2 * (backend == "native")))
    for y in others:
        assert_same(y, first)
    return first
