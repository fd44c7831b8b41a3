"""PyTorch's eager routes beside PyTorch itself. The model is downloaded from Hugging Face."""

from collections.abc import Iterator

from benchmarks.harness import Race

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "Water boils at a lower temperature on mountains"
NEW_TOKENS = 32


def races() -> Iterator[Race]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from fakelowp.torch import emulate

    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    narrow, wide = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float32)
    )
    arguments = {
        **tokenizer(PROMPT, return_tensors="pt"),
        "min_new_tokens": NEW_TOKENS,
        "max_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "pad_token_id": tokenizer.eos_token_id,
    }

    def emulated() -> object:
        """Each block starts afresh, so this includes planning and packing the weights."""
        with emulate("h100", strict=True):
            return narrow.generate(**arguments)

    name = f"SmolLM2-135M bf16, generate {NEW_TOKENS} tokens, emulate(h100)"
    yield Race(name, emulated, "PyTorch float32", lambda: wide.generate(**arguments), 3)
