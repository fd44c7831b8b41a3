"""Whole models beside onnxruntime. They are downloaded from Hugging Face."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Race, normal

ROUNDS = 21


def runner(engine: str, path: str, feeds: dict[str, np.ndarray]) -> partial:
    if engine != "onnxruntime":
        import fakelowp as fl

        fl.set_num_threads(1)
        return partial(fl.Session(path, profile=engine, strict=True).run, None, feeds)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return partial(onnxruntime.InferenceSession(path, options).run, None, feeds)


def on_threads(count: int, run: partial) -> None:
    import fakelowp as fl

    fl.set_num_threads(count)
    run()
    fl.set_num_threads(1)


def feeds_for(name: str) -> dict[str, np.ndarray]:
    if name.startswith("ResNet"):
        return {"pixel_values": normal(1, 3, 224, 224)}
    shape = tuple(map(int, name.split()[1].split("x")))
    ids = np.random.default_rng(0).integers(1000, 30000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def export_resnet(path: Path) -> str:
    """By PyTorch's exporter, which folds batch norm away, as deployed models have it."""
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", return_dict=False
    )
    torch.onnx.export(
        model.eval(),
        (torch.zeros(1, 3, 224, 224),),
        path,
        input_names=["pixel_values"],
        dynamo=False,
    )
    return str(path)


def peak_megabytes(*arguments: str) -> float:
    """Of a whole fresh process that loads the model and runs it three times."""
    return float(subprocess.check_output([sys.executable, "-m", __name__, *arguments]))


def races() -> Iterator[Race]:
    from huggingface_hub import hf_hub_download

    import fakelowp as fl

    with tempfile.TemporaryDirectory() as folder:
        minilm = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        models = {
            "MiniLM 8x128": minilm,
            "MiniLM 1x8": minilm,
            "ResNet-50, batch 1": export_resnet(Path(folder, "resnet.onnx")),
        }
        for name, path in models.items():
            peer = "onnxruntime float32", runner("onnxruntime", path, feeds_for(name))
            yield Race(
                f"{name}, fp16-acc32",
                runner("fp16-acc32", path, feeds_for(name)),
                *peer,
                rounds=ROUNDS,
            )
            if name != "MiniLM 1x8":
                run = runner("fp16-acc32", path, feeds_for(name))
                two, one = (partial(on_threads, count, run) for count in (2, 1))
                yield Race(f"{name}, two threads", two, "one thread", one, rounds=ROUNDS)
            yield Race(f"{name}, h100-bf16", runner("h100-bf16", path, feeds_for(name)), *peer)
            ours, theirs = (
                partial(peak_megabytes, engine, path, name)
                for engine in ("fp16-acc32", "onnxruntime")
            )
            yield Race(f"{name}, peak memory in MB", ours, peer[0], theirs, timed=False)
        for name in "MiniLM 8x128", "MiniLM 32x128":
            feeds = feeds_for(name)
            ours, one_run = partial(fl.diff, minilm, feeds), runner("fp16-acc32", minilm, feeds)
            yield Race(f"{name}, diff", ours, "one emulated run", one_run)


if __name__ == "__main__":
    run = runner(sys.argv[1], sys.argv[2], feeds_for(sys.argv[3]))
    for _ in range(3):
        run()
    # Unlike getrusage's figure, this one is not inherited from the parent process.
    print(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024)
