"""PyTorch's CUDA attention kernels for one head, in NumPy, and cases to try them on.

The models follow a GPU's threads: whole padded tiles, and one split after another. They give
the float32 result before it is stored, and the log-sum-exps.
"""

import hashlib
from functools import lru_cache, reduce
from typing import NamedTuple

import ml_dtypes
import numpy as np

import fakelowp as fl
from fakelowp.arithmetic.devices.mufu.files import current_table
from fakelowp.kernels.reference.formulas.mufu import mufu
from fakelowp.kernels.reference.rounding import fma

f32 = np.float32
DTYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}
LOG2_E = 1.4426950408889634


class Case(NamedTuple):
    """`splits` is what PyTorch's own heuristic gives, and 0 for the memory-efficient kernel.
    `hides` is "causal" (from the first key), "past" (from the last), "bool" or "float"."""

    gpu: str
    format: str
    heads: int
    groups: int
    queries: int
    keys: int
    size: int
    splits: int
    hides: str = ""
    batch: int = 1
    value_size: int = 0

    def __str__(self):
        return "-".join(str(x) for x in self if x != "")

    @property
    def profile(self):
        return f"torch-{self.gpu}"

    @property
    def scale(self):
        return self.size**-0.5

    def _noise(self, name, *shape):
        """Bell-shaped, and the same with any version of NumPy."""
        raw = hashlib.shake_128(f"{self} {name}".encode()).digest(6 * int(np.prod(shape)))
        return np.frombuffer(raw, "<i2").reshape(*shape, 3).sum(-1) / 2**15

    @lru_cache(maxsize=1)  # noqa: B019
    def inputs(self):
        """q, k, v, and the mask or None. A mask hides every key from the first query."""
        dtype = DTYPES[self.format]
        q = 1.5 * self._noise("q", self.batch, self.heads, self.queries, self.size)
        k = self._noise("k", self.batch, self.groups, self.keys, self.size)
        v = self._noise("v", self.batch, self.groups, self.keys, self.value_size or self.size)
        shape = self.batch, 1, self.queries, self.keys
        seen = self._noise("seen", *shape) > -0.7
        seen[..., 0, :] = seen[..., 1:2, : self.keys // 2] = False
        masks = {"bool": seen, "float": np.where(seen, self._noise("mask", *shape), -np.inf)}
        masks["float"] = masks["float"].astype(dtype)
        return q.astype(dtype), k.astype(dtype), v.astype(dtype), masks.get(self.hides)

    def of_head(self, item, head, flash, efficient):
        """What one of these two kernels makes of a head."""
        q, k, v, mask = self.inputs()
        group = item, head * self.groups // self.heads
        given = [x.astype(f32) for x in (q[item, head], k[group], v[group])]
        common = self.gpu, self.format, *given, self.scale, self.hides in ("causal", "past")
        if self.splits:
            return flash(*common, self.splits)
        bias = np.where(mask, 0, -np.inf) if self.hides == "bool" else mask
        return efficient(*common, None if bias is None else bias[item, 0].astype(f32))

    def modelled(self):
        heads = np.ndindex(self.batch, self.heads)
        y = np.array([self.of_head(*head, flash, efficient)[0] for head in heads])
        return y.reshape(self.batch, self.heads, *y.shape[1:])


def digest(x):
    return hashlib.sha256(np.ascontiguousarray(x, "<f4").tobytes()).hexdigest()[:16]


def _mufu(op, x):
    return mufu(current_table().function(op), np.ascontiguousarray(x, f32))


def _constant(bits):
    return np.uint32(bits).view(f32)


def _exp2(x):
    return np.where(x < -126, _mufu("ex2", x / 2) ** 2, _mufu("ex2", x))


def _exp(x):
    n = np.floor(np.clip(fma(x, _constant(0x3BBB989D), 0.5), 0, 1).astype(float) * 252) - 126
    rest = fma(x, _constant(0x32A57060), fma(x, f32(LOG2_E), -n))
    return _mufu("ex2", rest) * np.exp2(n).astype(f32)


def _log(x):
    exponent = (x.view(np.int32) - 0x3F2AAAAB) >> 23
    f = (x.view(np.int32) - (exponent << 23)).view(f32) - 1
    p = np.full_like(f, _constant(0xBE055027))
    for bits in (
        0x3E1039F6, 0xBDF8CDCC, 0x3E0F2955, 0xBE2AD8B9, 0x3E4CED0B, 0xBE7FFF22, 0x3EAAAA78,
        0xBF000000,
    ):  # fmt: skip
        p = fma(p, f, _constant(bits))
    return fma(exponent.astype(f32), _constant(0x3F317218), fma(f * p, f, f))


def _rounded(x, format):
    return x.astype(DTYPES[format]).astype(f32)


def _mma(gpu, format, a, b, c=None, depth=256):
    """A chain of instructions, none of which reaches over a multiple of `depth`."""
    unit = fl.matrix_unit({"a100": "ampere", "h100": "hopper"}[gpu], format)
    c = np.zeros((len(a), b.shape[1]), f32) if c is None else c
    for k in range(0, len(b), depth):
        c = fl.mma(_rounded(a[:, k : k + depth], format), b[k : k + depth], c, unit)
    return c


def _padded(x, tile):
    return np.pad(x, [(0, -len(x) % tile), (0, 0)])


def _finite(top):
    return np.where(top == -np.inf, f32(0), top)


@np.errstate(all="ignore")
def flash(gpu, format, q, k, v, scale, causal, splits):
    (queries, size), keys = q.shape, len(k)
    tile = 128 if size <= 64 else 64
    tile *= 2 if splits > 1 and size <= 128 else 1
    scale, factor = f32(scale), f32(float(f32(scale)) * LOG2_E)
    scores, v = _mma(gpu, format, q, _padded(k, tile).T), _padded(v, tile)
    last = keys - 1 - (np.arange(queries)[::-1, None] if causal else np.zeros((queries, 1)))
    scores[np.arange(len(v)) > last] = -np.inf

    starts, outputs, logs = range(0, keys, tile), [], []
    each = -(-len(starts) // splits)
    for split in range(splits):
        top, sums = np.full((queries, 1), -np.inf, f32), np.zeros((queries, 4), f32)
        output = np.zeros_like(q)
        for start in reversed(starts[split * each : (split + 1) * each]):
            s, before = scores[:, start : start + tile], top
            top = np.maximum(top, s.max(1, keepdims=True))
            shrink = _exp2((before - _finite(top)) * factor)
            p = _exp2(s * factor - _finite(top) * factor)
            first, *others = (
                p.reshape(queries, -1, 4, 2).transpose(1, 3, 0, 2).reshape(-1, *sums.shape)
            )
            sums = reduce(np.add, others, fma(sums, shrink, first))
            output = _mma(gpu, format, p, v[start : start + tile], output * shrink)
        total = (sums[:, 0] + sums[:, 2]) + (sums[:, 1] + sums[:, 3])
        outputs.append(output * np.where(total > 0, 1 / total, 1)[:, None])
        logarithm = fma(top[:, 0], scale, _mufu("lg2", total) * _constant(0x3F317218))
        logs.append(np.where(total > 0, logarithm, -np.inf))
    y, whole = _combined(outputs, np.array(logs)) if splits > 1 else (outputs[0], logs[0])
    return y, whole


def _combined(outputs, logs):
    padded = next(n for n in (32, 64, 96, 128, 192, 256) if outputs[0].shape[1] <= n)
    rows_of_a_block = 4 if padded % 128 == 0 else 8 if padded % 64 == 0 else 16
    threads = min(128 // rows_of_a_block, 1 << (len(logs) - 1).bit_length())
    top = _finite(logs.max(0))
    sums = reduce(np.add, _padded(_exp(logs - top), threads).reshape(-1, threads, len(top)))
    while len(sums) > 1:
        sums = np.add(*np.split(sums, 2))
    whole, y = _log(sums[0]) + top, np.zeros_like(outputs[0])
    for weight, output in zip(_exp(logs - whole), outputs, strict=True):
        y = fma(output, weight[:, None], y)
    return y, whole


@np.errstate(all="ignore")
def efficient(gpu, format, q, k, v, scale, causal, bias):
    queries, keys, size = len(q), len(k), max(k.shape[1], v.shape[1])
    tile, row = 64 if size <= 64 else 128, np.arange(queries)[:, None]
    scores, v = _mma(gpu, format, q, _padded(k, tile).T, depth=8) * f32(scale), _padded(v, tile)
    scores[:, :keys] += 0 if bias is None else bias
    last = np.minimum(row if causal else np.full_like(row, keys), keys - 1)
    scores[np.arange(len(v)) > last] = -np.inf
    final_start = np.minimum(last | 31, keys - 1) // tile * tile  # That of a block of 32 queries.

    top, total = np.full((queries, 1), -np.inf, f32), np.zeros((queries, 1), f32)
    output = np.zeros((queries, v.shape[1]), f32)
    for start in range(0, keys, tile):
        s, before, values = scores[:, start : start + tile] * f32(LOG2_E), top, v[start:][:tile]
        top = np.maximum(top, s.max(1, keepdims=True))
        shrink, p = np.where(before < top, _exp2(before - top), 1), _exp2(s - _finite(top))
        total = total * shrink
        for warp in np.split(p, tile // 32, 1):
            a, b, c, d = reduce(
                np.add, warp.reshape(-1, 4, 4, 2).transpose(1, 3, 2, 0).reshape(8, 4, -1)
            )
            total = total + ((a + b) + (c + d))[:, None]
        inverse = 1 / np.where(total == 0, 1, total)
        if size <= 128:
            output = _mma(gpu, format, p, values, output * shrink, depth=8)
            continue
        part = _mma(gpu, format, p, values, depth=8)
        final = fma(part, inverse, (inverse * shrink) * output)
        output = np.where(start == final_start, final, fma(output, shrink, part))
    whole = _finite(top) / f32(LOG2_E) + _log(np.where(total == 0, 1, total))
    return output * inverse if size <= 128 else output, whole[:, 0]


# fp16 shows a fault eight times as often as bf16.
CASES = [
    # Without splits: few keys, or enough thread blocks.
    Case("h100", "bf16", 2, 2, 20, 128, 32, 1),
    Case("a100", "fp16", 2, 1, 140, 140, 20, 1, "causal"),
    Case("h100", "fp16", 1, 1, 40, 250, 64, 1, "past"),
    Case("a100", "fp16", 1, 1, 70, 70, 80, 1, "causal"),
    Case("h100", "fp16", 2, 2, 9, 128, 128, 1),
    Case("a100", "bf16", 1, 1, 5, 3, 160, 1),
    Case("a100", "fp16", 3, 3, 1, 400, 8, 1, batch=58),
    # Decoding. With groups, their heads count as one thread block.
    Case("h100", "bf16", 9, 3, 1, 257, 64, 2),
    Case("h100", "fp16", 9, 3, 1, 1024, 64, 4),
    Case("a100", "fp16", 180, 4, 1, 600, 16, 3),
    Case("h100", "fp16", 3, 3, 1, 400, 8, 2, batch=40),
    Case("a100", "fp16", 16, 16, 1, 1700, 8, 4, batch=3),
    # More splits than the combining kernel has lanes.
    Case("a100", "fp16", 1, 1, 24, 2700, 32, 11),
    Case("h100", "fp16", 1, 1, 16, 4900, 40, 20),
    Case("h100", "fp16", 1, 1, 12, 2400, 96, 19),
    Case("a100", "fp16", 1, 1, 8, 4400, 104, 35),
    Case("h100", "fp16", 1, 1, 8, 1200, 192, 19),
    Case("a100", "bf16", 1, 1, 8, 2200, 256, 35),
    # Prompts are split too.
    Case("h100", "fp16", 1, 1, 300, 300, 24, 2, "causal"),
    Case("a100", "fp16", 2, 1, 70, 150, 136, 3, "past"),
    # The memory-efficient kernel.
    Case("h100", "fp16", 2, 2, 20, 150, 32, 0, "bool", batch=2),
    Case("a100", "bf16", 4, 2, 9, 70, 64, 0, "float"),
    Case("h100", "fp16", 1, 1, 24, 289, 120, 0, "float"),
    Case("a100", "fp16", 1, 1, 140, 100, 24, 0, "causal"),
    Case("h100", "fp16", 1, 1, 3, 3000, 8, 0, "bool"),
    Case("h100", "fp16", 1, 1, 1, 9, 16, 0, "causal"),
    Case("a100", "fp16", 1, 1, 24, 200, 48, 0, value_size=72),
    Case("h100", "fp16", 1, 1, 30, 400, 264, 0),
    Case("a100", "fp16", 1, 1, 270, 280, 136, 0, "causal", value_size=16),
]
