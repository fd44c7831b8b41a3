import pytest
import torch

from support.models import padded_tokens
from support.pytorch import assert_one_onnxifi, compiled

pytestmark = pytest.mark.download

LANGUAGE = {"fp32": 1e-3, "fp16-acc32": 5e-3, "h100-bf16": 5e-2}
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", LANGUAGE),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", LANGUAGE),
    "microsoft/resnet-50": ("AutoModelForImageClassification", {"fp32": 1e-3}),
    "HuggingFaceTB/SmolLM2-135M": (
        "AutoModelForCausalLM",
        {"fp32": 1e-3, "h100-bf16": 0.15, "fp16-acc32": None},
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
    if tolerances[profile]:
        assert error <= tolerances[profile]
    else:  # Its RMS norm really overflows in fp16.
        assert not error <= 0.15
