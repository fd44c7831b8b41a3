"""A whole model under `torch-cpu`, against PyTorch itself: every bit is equal.

Run it with `python examples/torch_cpu.py [MODEL]`, on Linux with an x86 CPU. It needs PyTorch 2.13
and transformers, and downloads the model from Hugging Face.
"""

import os
import sys

# The profile describes the AVX2 kernels. PyTorch reads this once, so it has to come first.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"

import torch
from transformers import AutoModel, AutoTokenizer

from fakelowp.torch import emulate

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = (
    "The committee met on Tuesday to discuss the budget for the coming year, and after a long"
    " debate it agreed to spend more on schools and less on roads."
)


@torch.no_grad()
def main(name: str = MODEL) -> None:
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        sys.exit("PyTorch has no AVX2 kernels for this CPU, so there is nothing to compare with.")
    torch.backends.mkldnn.enabled = False
    torch.set_num_threads(1)

    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    for dtype in torch.bfloat16, torch.float16:
        model = AutoModel.from_pretrained(name, dtype=dtype, attn_implementation="eager")
        real = model(**tokens).last_hidden_state.view(torch.int16)
        for profile in "torch-cpu", "ieee":
            with emulate(profile, strict=True):
                emulated = model(**tokens).last_hidden_state.view(torch.int16)
            differing = (emulated != real).sum()
            print(f"{dtype} under {profile}: {differing:,} of {real.numel():,} values differ")


if __name__ == "__main__":
    main(*sys.argv[1:])
