"""The calls that are recorded. Their shapes lie on both sides of the sizes where PyTorch's kernels
change, and leave tails after whole vectors, warps and tiles."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fakelowp.torch.capture import transformer
from fakelowp.torch.capture.operands import Operands

DTYPES = torch.bfloat16, torch.float16, torch.float32


class Case(NamedTuple):
    """The inputs are contiguous. A function that wants another layout makes a view of them."""

    operator: str
    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    variant: str = ""

    @property
    def description(self) -> str:
        dtype = str(self.inputs[0].dtype).removeprefix("torch.")
        shapes = " ".join(str(list(x.shape)) for x in self.inputs[:2])
        return f"{dtype} {shapes} {self.variant}".strip()


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": torch.exp,
    "log": torch.log,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sin": torch.sin,
    "cos": torch.cos,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "reciprocal": torch.reciprocal,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def _elementwise(draw: Operands) -> Iterator[Case]:
    # A CPU computes the last few elements of a tensor with other code.
    everything, tail = draw.all_kinds(), draw.normal(95, deviation=3)
    for name, function in _FUNCTIONS.items():
        yield Case(name, function, [everything])
        yield Case(name, function, [tail])
    a, b = draw.normal(2051), draw.normal(2051)
    for exponent in 2, 3:
        yield Case("pow", partial(torch.pow, exponent=exponent), [a], f"** {exponent}")
    for number in 3.0, 32**0.5:
        yield Case("div", partial(torch.div, other=number), [a], f"/ {number:.3g}")
    for name, operation in ("div", torch.div), ("mul", torch.mul), ("add", torch.add):
        yield Case(name, operation, [a, b])
    yield Case("mul", lambda x: x * 32**-0.5, [a], "* 0.177")
    yield Case("add", lambda x: x + 0.1, [a], "+ 0.1")


def _softmax(draw: Operands) -> Iterator[Case]:
    for shape in (64, 7), (32, 64), (16, 301), (4, 1500), (3, 3000), (3, 12800):
        yield Case("softmax", partial(torch.softmax, dim=-1), [draw.scores(*shape)])
    if draw.dtype != torch.float32:
        widening = partial(torch.softmax, dim=-1, dtype=torch.float32)
        yield Case("softmax", widening, [draw.scores(16, 301)], "to float32")
    for shape in (16, 301), (3, 3000):
        yield Case("log_softmax", partial(torch.log_softmax, dim=-1), [draw.scores(*shape)])


def _norms(draw: Operands) -> Iterator[Case]:
    for rows, length in (32, 64), (16, 77), (16, 384), (8, 576), (4, 2560):
        x = draw.normal(rows, length, mean=5, deviation=2)
        weight, bias = draw.normal(length), draw.normal(length)
        yield Case("layer_norm", lambda x, w, b: F.layer_norm(x, w.shape, w, b), [x, weight, bias])
        yield Case("rms_norm", lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), [x, weight])


def _sums(draw: Operands) -> Iterator[Case]:
    for name, reduce in ("sum", torch.sum), ("mean", torch.mean):
        # On a GPU the order depends on the number of rows too.
        for shape in (64, 7), (40, 100), (1, 576), (7, 576), (33, 576), (9, 1001), (3, 8192):
            yield Case(name, partial(reduce, dim=-1), [draw.cancelling(*shape)], "along rows")
        columns = draw.cancelling(40, 300).T.contiguous()
        yield Case(name, partial(reduce, dim=0), [columns], "along columns")


def _in_layout(layout: str, a: Tensor, b: Tensor) -> Tensor:
    return (a.mT if layout[0] == "t" else a) @ (b.mT if layout[1] == "t" else b)


def _products(draw: Operands) -> Iterator[Case]:
    def product(operator: str, layout: str, factors: Sequence[Tensor]) -> Case:
        sides = zip(factors, layout, strict=True)
        stored = [x.mT.contiguous() if side == "t" else x for x, side in sides]
        return Case(operator, partial(_in_layout, layout), stored, layout)

    for layout in "nn", "nt", "tn", "tt":
        yield product("mm", layout, draw.factors(m=24, k=200, n=32))
    yield product("mm", "nn", draw.factors(m=5, k=77, n=13))
    for layout in "nn", "nt":
        yield product("bmm", layout, draw.factors(3, m=19, k=64, n=24))
    # One row is decoding, and a long k with a small result is what cuBLAS splits.
    for m, k, n in (1, 576, 48), (32, 384, 48), (8, 4096, 8):
        a, b = draw.factors(m=m, k=k, n=n)
        weight, bias = b.T.contiguous(), draw.normal(n, deviation=0.1)
        yield Case("linear", F.linear, [a, weight])
        yield Case("linear", F.linear, [a, weight, bias], "with a bias")


def _attention(draw: Operands) -> Iterator[Case]:
    if draw.dtype == torch.float32:  # FlashAttention has no such kernel.
        return
    # Few queries over many keys make it split the keys among the multiprocessors.
    for operator, heads, queries, keys, size, is_causal in [
        ("attention", 2, 40, 40, 64, False),
        ("attention", 2, 200, 200, 64, True),
        ("attention", 3, 33, 150, 32, False),
        ("attention", 1, 70, 100, 128, False),
        ("attention_split_keys", 2, 1, 600, 64, False),
        ("attention_split_keys", 1, 5, 300, 128, False),
    ]:
        inputs = [draw.normal(1, heads, count, size) for count in (queries, keys, keys)]
        attend = partial(_attend, is_causal)
        yield Case(operator, attend, inputs, "causal" if is_causal else "")


def _attend(is_causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # By its name at each call, since `to_onnx` puts a function of its own there.
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def _transformers(draw: Operands) -> Iterator[Case]:
    yield Case("transformer", transformer.encoder, transformer.encoder_inputs(draw), "encoder")
    yield Case("transformer", transformer.decoder, transformer.decoder_inputs(draw), "decoder")


def all_cases() -> list[Case]:
    groups = _elementwise, _softmax, _norms, _sums, _products, _attention, _transformers
    return [case for group in groups for dtype in DTYPES for case in group(Operands(dtype))]
