"""Operators that work part by part give the bits of the whole.

Both backends run the same operator, so comparing them cannot show this.
"""

from dataclasses import replace

import numpy as np
import pytest
from spec.arithmetic import ARITHMETICS
from spec.checking import disagreements

import fakelowp as fl
from fakelowp.ops.core import formulas
from fakelowp.ops.standard.products import attention_inputs
from fakelowp.testing import assert_same_bits

from support.models import normal, parse


def run(node, profile="fp32", outputs="y", **inputs):
    """The first input is fed, and the others are constants."""
    (name, x), *others = inputs.items()
    model = parse(
        f"(float{list(x.shape)} {name}) => ({outputs}) {{ {outputs} = {node} }}", 24, **dict(others)
    )
    return fl.Session(model, profile=profile).run(None, {name: x})


@pytest.mark.parametrize("rows", [1, 3, 7, 15, 29])
@pytest.mark.parametrize(
    "node",
    [
        "Attention<is_causal=1, qk_matmul_output_mode=3>(q, k, v)",
        "Attention<softcap=2.0, qk_matmul_output_mode=2>(q, k, v, per_head)",
        "Attention<is_causal=1, qk_matmul_output_mode=2>(q, k, v, per_batch, k, v)",
        "Attention<is_causal=1, qk_matmul_output_mode=1>(q, k, v, , , , lengths)",
    ],
)
def test_attention_in_blocks_of_rows(node, rows, monkeypatch):
    inputs = {"q": normal(2, 6, 7, 16), "k": normal(2, 3, 9, 16), "v": normal(2, 3, 9, 5)}
    inputs |= {"per_head": normal(6, 7, 9), "per_batch": normal(2, 1, 7, 18) > 0}
    inputs |= {"lengths": np.array([8, 3])}
    whole = run(node, outputs="y, keys, values, scores", **inputs)
    monkeypatch.setattr(attention_inputs, "_SCORES_AT_ONCE", 0)
    monkeypatch.setattr(attention_inputs, "_FEWEST_ROWS", rows)
    in_blocks = run(node, outputs="y, keys, values, scores", **inputs)
    for actual, expected in zip(in_blocks, whole, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("operator", ["Attention", "LayerNormalization", "LogSoftmax", "Gelu"])
def test_a_formula_may_be_cut_anywhere(operator, monkeypatch):
    for depth in 2, 3, 5:
        monkeypatch.setattr(formulas, "_DEEPEST", depth)
        assert not list(disagreements(operator, ARITHMETICS[1]))


LEGACY = replace(fl.get_profile("fp16-acc32"), legacy=True)
SPLIT = replace(fl.get_profile("h100-fp16"), name="split", split_k=2, bias="accumulator")


@pytest.mark.parametrize(
    "profile", ["fp32", "fp16-acc16", "h100-fp16", "mi300x-bf16", SPLIT, LEGACY], ids=str
)
def test_conv_transpose_is_conv_of_the_spread_input(profile, rng):
    for _ in range(25):
        extents, kernel, strides, dilations = (rng.integers(1, n, 2) for n in (6, 5, 5, 3))
        reach, channels = (kernel - 1) * dilations, rng.integers(1, 8)
        cut, extra = rng.integers(reach // 2 + 1, size=(2, 2)), rng.integers(strides)
        x, w = normal(2, channels, *extents.tolist()), normal(channels, 3, *kernel.tolist())
        if profile is LEGACY:  # Only there do the gaps meet the weights.
            w[0, 0, 0, 0] = np.inf
        spread = np.zeros((2, channels, *((extents - 1) * strides + 1)), np.float32)
        spread[:, :, :: strides[0], :: strides[1]] = x
        pads = np.concatenate([reach - cut[0], reach - cut[1] + extra])
        (expected,) = run(
            f"Conv<dilations={dilations.tolist()}, pads={pads.tolist()}>(x, w, b)",
            profile,
            x=spread,
            w=w[:, :, ::-1, ::-1].swapaxes(0, 1),
            b=normal(3),
        )
        (actual,) = run(
            f"""ConvTranspose<dilations={dilations.tolist()}, strides={strides.tolist()},
            pads={cut.ravel().tolist()}, output_padding={extra.tolist()}>(x, w, b)""",
            profile,
            x=x,
            w=w,
            b=normal(3),
        )
        assert_same_bits(actual, expected)
