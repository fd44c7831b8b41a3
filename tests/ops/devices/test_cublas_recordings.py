"""Whole calls of torch._scaled_mm, as Xun Ding's mmaemu project recorded them on an H100."""

import csv
import hashlib

import ml_dtypes
import numpy as np
import pytest

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.vectors import recorded

DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
}


def scaled_mm(job, a, b, backend):
    profile = fl.Profile(
        "cublas",
        "fp32",
        fl.matrix_unit("hopper", job["fa"], input_b=job["fb"]),
        split_k=int(job["S"]),
        split_k_tile=128,
        promotion_interval=0 if int(job["fast"]) else 128,
    )
    scale = np.float32(job["scale_a"]) * np.float32(job["scale_b"])
    sums = fl.matmul(a, b.T, profile=profile, backend=backend)
    return fl.round(sums * scale + np.float32(0), job["out"])


@pytest.mark.parametrize("path", recorded("h100-scaled-mm/small_jobs.npz"))
def test_fp8_products_of_a_real_h100(path, backend):
    data = np.load(path)
    with path.with_name("jobs.tsv").open() as file:
        jobs = [job for job in csv.DictReader(file, delimiter="\t") if f"{job['id']}.y" in data]
    assert jobs
    rows = slice(2 if backend == "reference" else None)  # It is slow.
    for job in jobs:
        a, b, y = (
            data[f"{job['id']}.{name}"].view(DTYPES[job[format]])
            for name, format in (("a", "fa"), ("b", "fb"), ("y", "out"))
        )
        assert hashlib.sha256(y.tobytes()).hexdigest() == job["sha256"]
        a, b, y = (x.astype(np.float32) for x in (a, b, y))
        assert_same_bits(scaled_mm(job, a[rows], b, backend), y[rows])
