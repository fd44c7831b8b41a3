"""Whole models under `torch-h100`, beside the same under `h100`.

The models are downloaded from Hugging Face, and `fakelowp mufu download` must have run.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.eager import MODEL, NEW_TOKENS, PROMPT
from benchmarks.harness import Race
from benchmarks.models import feeds_for, runner
from fakelowp.errors import UndescribedKernelWarning

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

_quietly = partial(warnings.catch_warnings, action="ignore", category=UndescribedKernelWarning)


def emulated(profile: str, work: Callable[[], object], repeats: int) -> None:
    """Each block starts afresh, so this includes planning and packing the weights."""
    import torch

    from fakelowp.torch import emulate

    with _quietly(), torch.no_grad(), emulate(profile, strict=True):
        for _ in range(repeats):
            work()


def in_session(profile: str, path: str, name: str) -> Callable[[], object]:
    run = runner(profile, path, feeds_for(name))
    with _quietly():
        run()
    return run


def workloads(attention: str) -> Iterator[tuple[str, Callable[[], object], int]]:
    import torch
    from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    options = {"dtype": torch.bfloat16, "attn_implementation": attention}
    encoder = AutoModel.from_pretrained(ENCODER, **options)
    yield "MiniLM 8x128", partial(encoder, torch.randint(1000, 30000, (8, 128))), 1
    yield "MiniLM 1x8, 20 runs", partial(encoder, torch.randint(1000, 30000, (1, 8))), 20

    decoder = AutoModelForCausalLM.from_pretrained(MODEL, **options)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    yield "SmolLM2-135M, a prompt of 128", partial(decoder, torch.randint(30000, (1, 128))), 1
    generate = partial(
        decoder.generate,
        **tokenizer(PROMPT, return_tensors="pt"),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    yield f"SmolLM2-135M, generate {NEW_TOKENS} tokens", generate, 1


def races() -> Iterator[Race]:
    import torch
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for name in "MiniLM 8x128", "MiniLM 1x8":
        ours, peer = (in_session(profile, path, name) for profile in ("torch-h100", "h100"))
        yield Race(f"{name}, float32, ONNX, torch-h100", ours, "h100", peer)

    torch.set_num_threads(1)
    for attention in "eager", "sdpa":
        for name, *work in workloads(attention):
            ours, peer = (partial(emulated, profile, *work) for profile in ("torch-h100", "h100"))
            yield Race(f"{name}, bf16, {attention}, torch-h100", ours, "h100", peer)
