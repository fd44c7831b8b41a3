"""Comparisons with PyTorch itself, in a process that is held to the AVX2 kernels."""

import hashlib
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import fakelowp as fl
from fakelowp.torch import emulate

from support.torch_cpu import operators


def avx2_process():
    """PyTorch reads the variable once, so this process cannot change its own kernels."""
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _settle)
    with mock.patch.dict(os.environ, ATEN_CPU_CAPABILITY="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2"):
        process.submit(int).result()
    return process


def _settle():
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False


class Outcome(NamedTuple):
    differing: int
    total: int
    undescribed: tuple


@torch.no_grad()
def compare(program, profile="torch-cpu", **options):
    expected = tree_leaves(program())
    quietly = warnings.catch_warnings(action="ignore", category=fl.UndescribedKernelWarning)
    with quietly, emulate(profile, strict=True, **options) as run:
        actual = tree_leaves(program())
    assert [(y.dtype, y.shape) for y in actual] == [(y.dtype, y.shape) for y in expected]
    differing = sum(
        int((((a != b) | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())).sum())
        for a, b in zip(actual, expected, strict=True)
    )
    return Outcome(differing, sum(y.numel() for y in actual), tuple(run.undescribed))


def compare_operator(name, dtype, seeds, profile="torch-cpu"):
    draw, _ = operators.CASES[name]
    return {seed: compare(draw(np.random.default_rng(seed), dtype), profile) for seed in seeds}


def compare_every_value(dtype):
    return compare(operators.on_every_value(dtype))


def compare_model(name, dtype, attention, shapes, profile="torch-cpu"):
    """`name` is a kind of tiny model, or a pretrained one's."""
    from support.torch_cpu import models

    model = (models.pretrained if "/" in name else models.tiny)(name, dtype, attention)
    return compare(lambda: [models.results(model, *shape) for shape in shapes], profile)


def fingerprint(name):
    """Of the real outputs of a case that depends on which kernels MKL picks for the CPU."""
    draw, dtypes = operators.CASES[name]
    results = (tree_leaves(draw(np.random.default_rng(0), dtype)()) for dtype in dtypes)
    data = b"".join(y.float().numpy().tobytes() for some in results for y in some)
    return hashlib.sha256(data).hexdigest()[:16]
