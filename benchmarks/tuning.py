"""How long `tune` takes to answer for flan-t5-small, which is downloaded from Hugging Face.

Each row first checks the answer: its length, and the tokens that it gives on every route.
"""

import copy
import time
from collections.abc import Iterator
from typing import Any

import fakelowp as fl
from benchmarks.harness import Race

MODEL = "google/flan-t5-small"
PROMPT = "translate English to German: The house is wonderful and the garden is large."
NEW_TOKENS = 16
MOST_PATTERNS = 5


def races() -> Iterator[Race]:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    torch.set_num_threads(1)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS)
    for name, module, profile in [
        ("float32 under h100-fp16", model, "h100-fp16"),
        ("after half() under h100", copy.deepcopy(model).half(), "h100"),
    ]:
        yield Race(
            f"flan-t5-small, {name}",
            lambda module=module, profile=profile: _milliseconds(module, prompt, tokens, profile),
            "one run under emulate",
            lambda module=module, profile=profile: _one_run(module, prompt, tokens, profile),
            timed=False,
        )


def _one_run(module: Any, prompt: Any, tokens: Any, profile: str) -> float:
    import torch

    from fakelowp.torch import emulate

    start = time.perf_counter()
    with torch.no_grad(), emulate(profile):
        module(**prompt, decoder_input_ids=tokens[:, :-1])
    return 1e3 * (time.perf_counter() - start)


def _milliseconds(module: Any, prompt: Any, tokens: Any, profile: str) -> float:
    import torch

    from fakelowp.torch import emulate

    inputs = {**prompt, "decoder_input_ids": tokens[:, :-1]}
    start = time.perf_counter()
    result = fl.tune(module, inputs, profile=profile)
    seconds = time.perf_counter() - start

    options = {"max_new_tokens": NEW_TOKENS, **prompt}
    with emulate(result.profile):
        found = {"emulate": module.generate(**options)[:, 1:]}
    found["apply"] = result.apply(copy.deepcopy(module)).generate(**options)[:, 1:]
    torch.compiler.reset()
    compiled = torch.compile(module, backend="fakelowp", options={"profile": result.profile})
    with torch.no_grad():
        found["torch.compile"] = compiled(**inputs).logits.argmax(-1)
    if wrong := [route for route, x in found.items() if not torch.equal(x, tokens[:, 1:])]:
        raise SystemExit(f"{result}\nbut the tokens are wrong under {', '.join(wrong)}")
    if not 0 < len(result.modules) <= MOST_PATTERNS:
        raise SystemExit(f"{result}\nbut the answer should have 1 to {MOST_PATTERNS} patterns")
    return 1e3 * seconds
