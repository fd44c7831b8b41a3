"""Operators whose plain definition has a huge intermediate take memory like their tensors."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fakelowp as fl

from support.models import parse

MOST_TIMES_ITS_TENSORS = 10
CASES = {
    "512 keys": ("Attention(a, b, b)", (1, 4, 512, 64), (1, 4, 512, 64)),
    "512 keys, one small head": (
        "Attention<is_causal=1>(a, b, b)",
        (1, 1, 512, 32),
        (1, 1, 512, 32),
    ),
    "8,192 keys": ("Attention<is_causal=1>(a, b, b)", (1, 1, 8192, 16), (1, 1, 8192, 16)),
    "8,192 keys, few queries": ("Attention(a, b, b)", (1, 8, 64, 64), (1, 1, 8192, 64)),
    "Conv": ("Conv<pads=[3, 3, 3, 3]>(a, b)", (1, 16, 96, 96), (16, 16, 7, 7)),
    "Conv, depthwise": ("Conv<group=48, pads=[3, 3, 3, 3]>(a, b)", (1, 48, 96, 96), (48, 1, 7, 7)),
    "Conv, one channel": ("Conv(a, b)", (1, 1, 60_000), (1, 1, 255)),
    "Conv, 3-D": ("Conv(a, b)", (1, 2, 32, 32, 32), (2, 2, 5, 5, 5)),
    "ConvTranspose": ("ConvTranspose<strides=[2, 2]>(a, b)", (1, 16, 48, 48), (16, 16, 4, 4)),
    "ConvTranspose, stride 1": ("ConvTranspose(a, b)", (1, 32, 32, 32), (32, 32, 7, 7)),
    "ConvTranspose, stride 8": (
        "ConvTranspose<strides=[8, 8], pads=[4, 4, 4, 4]>(a, b)",
        (1, 21, 16, 16),
        (21, 21, 16, 16),
    ),
}


def peaks_of_three_runs(session, feeds):
    """Node by node, planning and replaying. What a run leaves behind counts for the later ones."""
    gc.disable()  # When it comes is luck, so no array may wait for it.
    tracemalloc.start()
    try:
        for _ in range(3):
            tracemalloc.reset_peak()
            tensors = sum(x.nbytes for x in (*feeds.values(), *session.run(None, feeds)))
            yield tracemalloc.get_traced_memory()[1] / tensors
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("profile", ["fp16-acc32", "h100-fp16"])
@pytest.mark.parametrize("case", CASES)
def test_memory_is_in_proportion_to_the_tensors(case, profile):
    node, *shapes = CASES[case]
    a, b = (f"float{list(shape)}" for shape in shapes)
    session = fl.Session(parse(f"({a} a, {b} b) => (y) {{ y = {node} }}", 23), profile=profile)
    feeds = {name: np.ones(shape, np.float32) for name, shape in zip("ab", shapes, strict=True)}
    with ThreadPoolExecutor(1) as pool:  # A new thread has no arena from an earlier test.
        ratios = pool.submit(list, peaks_of_three_runs(session, feeds)).result()
    assert max(ratios) <= MOST_TIMES_ITS_TENSORS
