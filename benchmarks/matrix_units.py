"""fl.mma at 512³, and the units against a language model's packed weights."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import fakelowp as fl
from benchmarks.harness import Race, normal
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.devices.matrix_units import ROWS
from fakelowp.kernels import native

SIZE = 512

# SmolLM2-135M's weights, as K by N. Together they are too large for any cache.
LAYER = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
MODEL = [*LAYER * 30, (576, 49152)]


def mmasim(a: np.ndarray, b: np.ndarray) -> Callable[[], object]:
    import torch
    from mmasim.nv_ptx.sim import WGMMA

    torch.set_num_threads(1)
    unit = WGMMA("Hopper", "m64n256k16.f32.f16.f16")
    left, right = torch.from_numpy(a).half(), torch.from_numpy(b.T.copy()).half()

    @torch.inference_mode()
    def run() -> object:
        c = torch.zeros(SIZE, SIZE)
        for k in range(0, SIZE, 16):
            c = unit.dpa(left[:, None, k : k + 16], right[None, :, k : k + 16], c)
        return c

    return run


def through(product: Callable, inputs: dict[int, np.ndarray], weights: list) -> None:
    for w in weights:
        product(inputs[w.shape[0]], w)


def packed_weights() -> Iterator[Race]:
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) / 16 for shape in MODEL]
    for format in "bf16", "fp16":
        read = Conversion(fl.matrix_unit("hopper", format).input)
        packed = [native.pack(w, read) for w in weights]
        for arch, rows in ("hopper", 1), ("ampere", 1), ("hopper", 4), ("hopper", 8):
            unit = fl.matrix_unit(arch, format)
            dot = partial(native.dot, c=None, unit=unit, read=(read, read), write=TO_FP32)
            inputs = {k: normal(rows, k) for k, _ in LAYER}
            yield Race(
                f"{arch} {format}, {rows} x packed weights of 135M",
                partial(through, dot, inputs, packed),
                "NumPy float32",
                partial(through, np.matmul, inputs, weights),
            )


def races() -> Iterator[Race]:
    a, b, c = normal(SIZE, SIZE), normal(SIZE, SIZE)[::-1].copy(), normal(SIZE, SIZE)
    peer = "NumPy float32", partial(np.matmul, a, b)
    for row in ROWS:
        arch, (scale, block) = row.architectures[0], row.scaling or (None, None)
        if arch == "wormhole" or row.variant in ("hifi2", "hifi3", "hifi4"):
            continue  # As fast as another row of Tensix.
        shape = SIZE, SIZE // (block or 1)
        scales = {"scale_a": np.ones(shape), "scale_b": np.ones(shape[::-1])} if scale else {}
        for format in row.inputs[: 2 if "bf16" in row.inputs[1:] else 1]:
            unit = fl.matrix_unit(
                arch, format, row.output, variant=row.variant, scale=scale, scale_block=block
            )
            details = row.variant, scale and f"{scale} per {block}"
            name = ", ".join([f"{arch} {format} to {row.output}", *filter(None, details)])
            yield Race(name, partial(fl.mma, a, b, c, unit, **scales), *peer)

    codes = np.random.default_rng(0).integers(0, 256, a.shape, np.uint8)
    saturating = partial(native.integer_dot, codes, codes.view(np.int8), "saturating_pairs")
    yield Race("x86 uint8 by int8, saturating pairs", saturating, *peer)
    signed = codes.view(np.int8)
    yield Race("uint8 by int8, exact", partial(native.integer_dot, codes, signed), *peer)
    floats = signed.astype(np.float32)
    yield Race("int8 held as floats", partial(fl.mma, floats, floats, None, fl.IntegerSum()), *peer)

    few = np.random.default_rng(0).random(a.shape)
    for format, tiny in ("fp16", 2.0**-17), ("bf16", 2.0**-129):
        inputs = {
            "half zeros": np.maximum(a, 0),
            "half subnormals": np.where(a > 0, a, a * np.float32(tiny)),
            "A all subnormal": a * np.float32(tiny),
            "25 NaNs": np.where(few < 1e-4, np.nan, a),
        }
        for kind, left in inputs.items():
            yield Race(
                f"hopper {format}, {kind}",
                partial(fl.mma, left, b, None, fl.matrix_unit("hopper", format)),
                *peer,
            )
    yield Race(
        "hopper fp16 to fp32",
        partial(fl.mma, a, b, None, fl.matrix_unit("hopper", "fp16")),
        "mmasim",
        mmasim(a, b),
    )
    yield from packed_weights()
