import math
from contextlib import nullcontext

import pytest
import torch

from fakelowp.torch import emulate

from support.models import padded_tokens
from support.pytorch import assert_one_onnxifi, compiled

pytestmark = pytest.mark.download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The committee met on Tuesday to discuss the budget for the coming year, and after a long"
    " debate it agreed to spend more on schools and less on roads."
)
LANGUAGE = {"fp32": 1e-3, "fp16-acc32": 5e-3, "h100-bf16": 5e-2}
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", LANGUAGE),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", LANGUAGE),
    "microsoft/resnet-50": ("AutoModelForImageClassification", {"fp32": 1e-3}),
    SMOLLM2: (
        "AutoModelForCausalLM",
        {"fp32": 1e-3, "h100-bf16": 0.15},
    ),
}


@pytest.mark.parametrize(
    ("name", "profile"), [(name, profile) for name in MODELS for profile in MODELS[name][1]]
)
@torch.no_grad()
def test_near_eager(name, profile):
    import transformers

    loader, tolerances = MODELS[name]
    model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32).eval()
    if "resnet" in name:
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    else:
        inputs = {
            key: torch.from_numpy(padded_tokens()[key]) for key in ("input_ids", "attention_mask")
        }
        inputs |= {"use_cache": False} if "Causal" in loader else {}

    def forward(inputs):
        return model(**inputs)[0]

    actual, expected = compiled(forward, profile)(inputs), forward(inputs)
    assert_one_onnxifi()
    if "attention_mask" in inputs:  # What a model gives for padding means nothing.
        actual, expected = (y[inputs["attention_mask"] == 1] for y in (actual, expected))
    error = float((actual - expected).abs().max() / expected.abs().max())
    print(f"{name} under {profile}: {error:.2g}")
    assert error <= tolerances[profile]


def loaded(name, dtype, loader="AutoModelForCausalLM"):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = getattr(transformers, loader).from_pretrained(name, dtype=dtype).eval()
    return model, lambda text: tokenizer(text, return_tensors="pt").input_ids


@torch.no_grad()
def loss_of(model, inputs, profile=None, **options):
    with emulate(profile, strict=True, **options) if profile else nullcontext():
        return model(**inputs).loss.item()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("start", [0, 4000])
def test_smollm2_as_declared(dtype, start):
    model, encode = loaded(SMOLLM2, dtype)
    ids = encode(TEXT)
    positions = torch.arange(start, start + ids.shape[1])[None]
    inputs = {"input_ids": ids, "labels": ids, "position_ids": positions}
    actual, expected = loss_of(model, inputs, "h100"), loss_of(model, inputs)
    print(f"loss {actual:.4f}; PyTorch's is {expected:.4f}")
    assert actual == pytest.approx(expected, abs=0.05)


def test_flan_t5_as_declared():
    model, encode = loaded("google/flan-t5-small", torch.float16, "AutoModelForSeq2SeqLM")
    inputs = {
        "input_ids": encode("translate English to German: The house is wonderful."),
        "labels": encode("Das Haus ist wunderbar."),
    }
    actual, expected = loss_of(model, inputs, "h100"), loss_of(model, inputs)
    print(f"loss {actual:.4f}; PyTorch's is {expected:.4f}")
    assert actual == pytest.approx(expected, abs=0.05)


def test_smollm2_cast_to_fp16_overflows_in_its_norms_and_nowhere_else():
    model, encode = loaded(SMOLLM2, torch.float32)
    inputs = {"input_ids": encode(TEXT), "labels": encode(TEXT)}
    expected = loss_of(model, inputs)
    # An infinite mean square makes a norm's result 0, so the loss is bad but finite.
    assert expected + 2 < loss_of(model, inputs, "fp16-acc32") < math.inf
    mended = loss_of(model, inputs, "fp16-acc32", keep_fp32="*norm")
    assert mended == pytest.approx(expected, abs=0.05)
