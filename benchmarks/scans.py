"""Operators whose steps depend on one another: running sums, and scatters that reduce."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
from onnx import helper

import fakelowp as fl
from benchmarks.harness import Race, normal

COUNT = 1 << 20


def node(op_type: str, *inputs: np.ndarray, **attributes: object) -> Callable[[], object]:
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    nodes = [helper.make_node(op_type, list(feeds), ["y"], **attributes)]
    graph = helper.make_graph(nodes, op_type, declared, [onnx.ValueInfoProto(name="y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    return partial(fl.Session(model, strict=True).run, None, feeds)


def add_at(x: np.ndarray, positions: object, updates: np.ndarray) -> np.ndarray:
    """On a copy, since a scatter leaves its input as it is."""
    np.add.at(y := x.copy(), positions, updates)
    return y


def running_sums() -> Iterator[Race]:
    shapes = [(COUNT,), (1024, 1024), (COUNT // 4, 4), (4, COUNT // 4)]
    for shape in shapes:
        x = normal(*shape)
        for axis in range(x.ndim):
            name = f"CumSum {'x'.join(map(str, shape))}, axis {axis}"
            ours = node("CumSum", x, np.array(axis))
            yield Race(name, ours, "np.cumsum", partial(np.cumsum, x, axis))
    x = normal(COUNT)
    ours = node("CumSum", x, np.array(0), exclusive=1, reverse=1)
    yield Race(f"CumSum {COUNT}, exclusive, reversed", ours, "np.cumsum", x.cumsum)


def scatters() -> Iterator[Race]:
    rng = np.random.default_rng(0)
    sizes = {"1M into one bin": (COUNT, 1), "1M into 1,024 bins": (COUNT, 1024)}
    sizes |= {"1M into 1M bins": (COUNT, COUNT), "1,024 into 1M bins": (1024, COUNT)}
    for name, (count, bins) in sizes.items():
        # Near 1, so that a product stays clear of subnormals.
        inputs = normal(bins), rng.integers(0, bins, count), 1 + normal(count) / 1024
        for reduction in "add", "mul", "max", "min", "mean":
            ours = node("ScatterElements", *inputs, reduction=reduction)
            peer = partial(add_at, *inputs)
            yield Race(f"ScatterElements {reduction}, {name}", ours, "np.add.at", peer)

    x, indices = normal(1024, 1024), rng.integers(-1024, 1024, (1024, 1024))
    ours = node("ScatterElements", x, indices, x, reduction="add")
    peer = partial(add_at, x, (indices, np.arange(1024)), x)
    yield Race("ScatterElements add, 1024x1024", ours, "np.add.at", peer)

    x, indices, rows = normal(16, 64), rng.integers(0, 16, (16384, 1)), normal(16384, 64)
    ours = node("ScatterND", x, indices, rows, reduction="add")
    peer = partial(add_at, x, indices[:, 0], rows)
    yield Race("ScatterND add, 16,384 rows of 64 into 16", ours, "np.add.at", peer)


def races() -> Iterator[Race]:
    yield from running_sums()
    yield from scatters()
