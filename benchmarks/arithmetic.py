"""fl.matmul and fl.round on unrounded float32 inputs."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import onnx

import fakelowp as fl
from benchmarks.harness import Race, normal
from fakelowp.arithmetic.formats import FORMATS


def matmul_race(profile: str, m: int, k: int, n: int) -> Race:
    a, b = normal(m, k), normal(k, n)[::-1].copy()
    ours = partial(fl.matmul, a, b, profile=profile)
    return Race(f"{profile} {m}x{k}x{n}", ours, "NumPy float32", partial(np.matmul, a, b))


def matmul() -> Iterator[Race]:
    profiles = "fp16-acc32", "bf16-acc32"
    for profile, shape in product(profiles, [(512,) * 3, (1024,) * 3, (256, 1024, 1024)]):
        yield matmul_race(profile, *shape)
    for profile, trans_a, trans_b in product(profiles, (False, True), (False, True)):
        a = normal(10, 512, 50) if trans_a else normal(10, 50, 512)
        b = -(normal(10, 50, 512) if trans_b else normal(10, 512, 50))
        yield Race(
            f"{profile} 10 of 50x512x50, {'NT'[trans_a]}{'NT'[trans_b]}",
            partial(fl.matmul, a, b, profile=profile, trans_a=trans_a, trans_b=trans_b),
            "NumPy float32",
            partial(np.matmul, a.mT if trans_a else a, b.mT if trans_b else b),
        )
    yield matmul_race("fp16-acc16", 512, 512, 512)
    yield matmul_race("bf16-acc16", 512, 512, 512)


def decoding() -> Iterator[Race]:
    """One row against weights that a Session has packed, and against plain ones."""
    for profile, (k, n) in product(
        ("fp16-acc32", "bf16-acc32"), [(1024, 1024), (4096, 4096), (4096, 11008)]
    ):
        x, weights = normal(1, k), normal(k, n)
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["" : 21]>'
            f" layer (float[1, {k}] x) => (float[1, {n}] y) {{ y = MatMul(x, w) }}"
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        ours = partial(fl.Session(model, profile=profile).run, None, {"x": x})
        peer = partial(np.matmul, x, weights)
        yield Race(f"{profile} 1x{k}x{n}, packed", ours, "NumPy float32", peer)
    yield matmul_race("fp16-acc32", 1, 4096, 4096)


def rounding() -> Iterator[Race]:
    x = normal(1 << 24)
    out = np.empty_like(x)
    copy = partial(np.copyto, out, x)
    for format in *FORMATS, fl.Format(6, 5):
        yield Race(f"16M to {format}", partial(fl.round, x, format, out=out), "np.copyto", copy)
    for format in "fp16", "bf16", "e4m3":
        ours = partial(fl.round, x, format, rounding="stochastic", seed=1, out=out)
        yield Race(f"16M to {format}, stochastic", ours, "np.copyto", copy)


def threads() -> Iterator[Race]:
    a, b = normal(1024, 1024), -normal(1024, 1024)

    def on(count: int) -> None:
        fl.set_num_threads(count)
        fl.matmul(a, b)
        fl.set_num_threads(1)

    yield Race("1024x1024x1024, two threads", partial(on, 2), "one thread", partial(on, 1))
