"""Caffe2's fake operators on the native kernels, run from a workspace."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Race, normal
from fakelowp import ops
from fakelowp.caffe2.python import core, workspace


def operator(op_type: str, *inputs: np.ndarray, outputs: int = 1) -> Callable[[], object]:
    net, names = core.Net(op_type), [f"{op_type}/{i}" for i in range(len(inputs))]
    for name, x in zip(names, inputs, strict=True):
        workspace.FeedBlob(name, x)
    getattr(net, op_type)(names, outputs, engine="NATIVE")
    workspace.CreateNet(net)
    return partial(workspace.RunNet, net)


def races() -> Iterator[Race]:
    import torch

    torch.set_num_threads(1)
    x, w, b = normal(256, 1024), normal(1024, 1024) / 32, normal(1024)
    for name in "Fp16FCAcc32NNPI", "Fp16FCAcc16NNPI":
        yield Race(
            f"{name} 256x1024x1024",
            operator(name, x, w, b),
            "NumPy float32",
            partial(np.matmul, x, w.T),
        )

    table, lengths = ops.quantize_rowwise(normal(100_000, 64)), np.full(2048, 40, np.int32)
    indices = np.random.default_rng(0).integers(0, len(table), lengths.sum())
    weights = normal(2048 * 40)
    look_up = partial(
        torch.ops.quantized.embedding_bag_byte_rowwise_offsets,
        *map(torch.from_numpy, (table, indices, np.arange(2048) * 40)),
        per_sample_weights=torch.from_numpy(weights),
    )
    ours = operator(
        "SparseLengthsWeightedSumFused8BitRowwiseFakeFP16NNPI", table, weights, indices, lengths
    )
    yield Race("weighted 8-bit look-up, 2,048 bags of 40 x 64", ours, "torch (inexact)", look_up)

    x, gamma = normal(1024, 1024), 1 + b / 10
    peer = partial(
        torch.layer_norm, torch.from_numpy(x), [1024], torch.from_numpy(gamma), torch.from_numpy(b)
    )
    yield Race(
        "LayerNormFakeFP16NNPI 1024x1024",
        operator("LayerNormFakeFP16NNPI", x, gamma, b, outputs=3),
        "torch float32",
        peer,
    )

    x = 3 * normal(1 << 22)
    for name in "SigmoidFakeFp16NNPI", "TanhFakeFp16NNPI":
        yield Race(f"{name}, 4M", operator(name, x), "copying the array", x.copy)
