"""PyTorch's eager routes beside PyTorch itself. The models are downloaded from Hugging Face."""

from collections.abc import Callable, Iterator

from benchmarks.harness import Race

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "Water boils at a lower temperature on mountains"
NEW_TOKENS = 32
ENCODER, ENCODED_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 128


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
    yield Race(name, emulated, "PyTorch float32", lambda: wide.generate(**arguments))
    yield from _torch_cpu()


def _torch_cpu() -> Iterator[Race]:
    import torch
    from transformers import AutoModel

    from fakelowp.torch import emulate

    model = AutoModel.from_pretrained(ENCODER, dtype=torch.bfloat16, attn_implementation="eager")
    tokens = torch.arange(1000, 1000 + ENCODED_TOKENS)[None]
    encode = torch.no_grad()(lambda: model(tokens))

    def under(profile: str) -> Callable[[], object]:
        return emulate(profile, strict=True)(encode)

    name = f"MiniLM bf16, {ENCODED_TOKENS} tokens, emulate(torch-cpu)"
    yield Race(name, under("torch-cpu"), "PyTorch bf16", encode)
    yield Race(name, under("torch-cpu"), "emulate(ieee)", under("ieee"))
