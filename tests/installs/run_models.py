"""python run_models.py MINILM onnx|torch: prints checksums of what the installed package gives."""

import hashlib
import sys

import numpy as np

import fakelowp as fl


def show(name, result):
    print(f"{name}: {hashlib.sha256(result.tobytes()).hexdigest()[:16]}")


def run_onnx(path):
    ids = np.arange(1000, 1016).reshape(2, 8)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    for profile in "fp16-acc32", "h100-bf16", "b200+nvfp4":
        session = fl.Session(path, profile=profile, strict=True)
        show(f"MiniLM, {profile}", session.run(None, feeds)[0])
    report = fl.diff(path, feeds, profile="fp16-acc32")
    print(f"diff: ok={report.ok}, with a page: {'</html>' in report.to_html()}")


def run_torch():
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0).bfloat16()
    x = torch.randn(5, 2, 32).bfloat16()

    # Found through the entry point, before anything has imported fakelowp.torch.
    compiled = torch.compile(layer, backend="fakelowp", options={"profile": "h100"})
    show("compiled", compiled(x).detach().float().numpy())

    from fakelowp.torch import emulate

    with emulate("h100", strict=True):
        result = layer(x)
    show("emulated", result.detach().float().numpy())


if __name__ == "__main__":
    _, path, part = sys.argv
    run_onnx(path) if part == "onnx" else run_torch()
