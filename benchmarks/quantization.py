"""fake_quantize of a large weight, beside a copy and beside torchao's quantise and dequantise."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from ml_dtypes import bfloat16

from benchmarks.harness import Race, normal
from fakelowp.ops import fake_quantize

SIZE = 4096


def torchao_recipes() -> dict[str, Callable[[torch.Tensor], object]]:
    from torchao import quantization as ao
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    return {
        "mxfp8": lambda w: MXTensor.to_mx(w, torch.float8_e4m3fn, 32).dequantize(w.dtype),
        "nvfp4": lambda w: NVFP4Tensor.to_nvfp4(
            w, per_tensor_scale=w.abs().max().float() / 2688
        ).dequantize(w.dtype),
        "fp8-row": lambda w: ao.Float8Tensor.from_hp(w, granularity=ao.PerRow()).dequantize(),
        "fp8-block": lambda w: ao.Float8Tensor.from_hp(
            w, granularity=ao.PerBlock((128, 128))
        ).dequantize(),
        "int4-g32": lambda w: ao.IntxUnpackedToInt8Tensor.from_hp(
            w, (1, 32), torch.int4
        ).dequantize(),
    }


def races() -> Iterator[Race]:
    torch.set_num_threads(1)
    values = normal(SIZE, SIZE)
    for x, dtype in (values, torch.float32), (values.astype(bfloat16), torch.bfloat16):
        tensor = torch.from_numpy(values).to(dtype)
        for recipe, theirs in torchao_recipes().items():
            name, ours = f"{recipe}, {x.dtype}", partial(fake_quantize, x, recipe)
            yield Race(name, ours, "copy", x.copy)
            yield Race(name, ours, "torchao", partial(theirs, tensor))
