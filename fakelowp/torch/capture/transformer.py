"""One block of each common kind, in the operators that Hugging Face's models call."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fakelowp.torch.capture.operands import Operands

_TOKENS, _WIDTH, _HEAD, _HIDDEN = 19, 128, 64, 192


def _matrices(draw: Operands, *shapes: tuple[int, int]) -> list[Tensor]:
    return [draw.normal(*shape, deviation=shape[1] ** -0.5) for shape in shapes]


def _heads(x: Tensor) -> Tensor:
    return x.view(1, _TOKENS, -1, _HEAD).transpose(1, 2)


def _joined(x: Tensor) -> Tensor:
    return x.transpose(1, 2).reshape(1, _TOKENS, _WIDTH)


def encoder_inputs(draw: Operands) -> list[Tensor]:
    """The tokens, a norm's weight, two biases, and the matrices."""
    vectors = [
        draw.normal(_WIDTH, mean=1, deviation=0.2),
        draw.normal(_WIDTH),
        draw.normal(_HIDDEN),
    ]
    shapes = [(_WIDTH, _WIDTH)] * 4 + [(_HIDDEN, _WIDTH), (_WIDTH, _HIDDEN)]
    return [draw.normal(1, _TOKENS, _WIDTH), *vectors, *_matrices(draw, *shapes)]


def encoder(x: Tensor, gain: Tensor, bias: Tensor, up_bias: Tensor, *matrices: Tensor) -> Tensor:
    """One encoder layer like BERT's."""
    *qkv, out, up, down = matrices
    q, k, v = (_heads(F.linear(x, weight, bias)) for weight in qkv)
    attended = _joined((q @ k.mT / math.sqrt(_HEAD)).softmax(-1) @ v)
    x = F.layer_norm(x + F.linear(attended, out, bias), [_WIDTH], gain, bias)
    hidden = F.gelu(F.linear(x, up, up_bias))
    return F.layer_norm(x + F.linear(hidden, down, bias), [_WIDTH], gain, bias)


def decoder_inputs(draw: Operands) -> list[Tensor]:
    """The tokens, a norm's weight, the rotary angles, a causal mask, and the matrices."""
    angles = torch.arange(_TOKENS)[:, None] * 1e4 ** -(torch.arange(0, _HEAD, 2) / _HEAD)
    mask = torch.full((_TOKENS, _TOKENS), torch.finfo(draw.dtype).min, dtype=draw.dtype).triu(1)
    shapes = [(_WIDTH, _WIDTH)] * 4 + [(_HIDDEN, _WIDTH)] * 2 + [(_WIDTH, _HIDDEN)]
    x, gain = draw.normal(1, _TOKENS, _WIDTH), draw.normal(_WIDTH, mean=1, deviation=0.2)
    return [x, gain, angles.repeat(1, 2), mask, *_matrices(draw, *shapes)]


def _rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return gain * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    turned = torch.cat([-x[..., _HEAD // 2 :], x[..., : _HEAD // 2]], -1)
    return x * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)


def decoder(x: Tensor, gain: Tensor, angles: Tensor, mask: Tensor, *matrices: Tensor) -> Tensor:
    """One decoder layer like Llama's."""
    *qkv, out, gate, up, down = matrices
    normed = _rms_norm(x, gain)
    q, k, v = (_heads(F.linear(normed, weight)) for weight in qkv)
    scores = _rotated(q, angles) @ _rotated(k, angles).mT * _HEAD**-0.5 + mask
    x = x + F.linear(_joined(scores.softmax(-1, dtype=torch.float32).to(x.dtype) @ v), out)
    normed = _rms_norm(x, gain)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
