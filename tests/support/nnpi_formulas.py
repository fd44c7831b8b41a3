"""The formulas of NNPI's operators, in the notation of docs/nnpi.md, with both flags on.

Nothing here calls fakelowp; only the coefficient files are shared. Values are float64, NumPy's
casts and MPFR do the rounding, and libm gives the transcendental functions.
"""

from functools import partial, reduce
from importlib.resources import files

import gmpy2
import numpy as np


def f(x):
    return np.asarray(x, np.float32).astype(np.float64)


def h(x):
    return f(x).astype(np.float16).astype(np.float64)


def R(x):
    return h(np.clip(x, -65504, 65504))


def Z(x):
    return np.where(abs(x) >= 2**-14, x, 0.0)


def mac(a, b, c):
    half_without_overflow = gmpy2.context(precision=11, emin=-23, subnormalize=True)
    rounded = np.vectorize(lambda t: float(gmpy2.mpfr(float(t), 0, half_without_overflow)))
    return rounded(a * b + c) + 0.0


def u8(x):
    """Includes `away`, which matters only above zero."""
    return np.floor(np.clip(np.nan_to_num(x), 0, 255) + 0.5).astype(np.uint8)


# Products. `a` is [M, K] and `b` is [K, N], both rounded already.


def chain32(c, a, b):
    return reduce(lambda c, k: f(c + np.outer(a[:, k], b[k])), range(len(b)), c)


def chain16(c, a, b, flush=Z):
    for k in range(len(b)):
        c = flush(h(c + Z(h(np.outer(Z(a[:, k]), Z(b[k]))))))
    return c


def blocks(a, b):
    return [(a[:, k : k + 128], b[k : k + 128]) for k in range(0, len(b), 128)]


def fc32(x, w, bias):
    return h(chain32(R(bias) + 0.0, R(x), R(w).T))


def fc16(x, w, bias):
    return chain16(Z(R(bias)), R(x), R(w).T)


def blocked_fc32(x, w, bias):
    c = 0.0
    for block in blocks(R(x), R(w).T):
        c = f(c + chain32(0.0, *block))
    return h(h(c) + (R(bias) + 0.0))


def blocked_fc16(x, w, bias):
    c = 0.0
    for block in blocks(R(x), R(w).T):
        c = h(Z(c) + chain16(0.0, *block, flush=lambda t: t))
    return h(Z(c) + Z(R(bias)))


def matmul(chain, a, b):
    return R(chain(0.0, R(a), R(b)))


# Functions of one value.


def binary(ufunc, a, b):
    return R(ufunc(R(a), R(b)))


def total(*terms):
    return reduce(lambda s, x: R(s + R(x)), terms, 0.0)


def table(name):
    """By the decimal columns; fakelowp reads the ones with bits."""
    text = (files("fakelowp.arithmetic.devices.nnpi_tables") / f"{name}.csv").read_text()
    return np.genfromtxt(text.splitlines(), delimiter=",", names=True)


def sigmoid(x):
    knots, u, gain = h(table("sigmoid")["knot"]), np.clip(h(x), -18, 10), 9.140625
    j = np.clip(np.floor(h(u * gain + 164.5)), 0, 254).astype(int)
    p = h(h(u - h(j * 7 / 64 - 18)) * gain)
    return h(h(knots[j + 1] * p) + h(knots[j] - p * knots[j]))


def tanh(x):
    lines, v = table("tanh"), h(x)
    code = abs(v).astype(np.float16).view(np.uint16).astype(int)
    j, r = divmod(np.clip(code, 10048, 17537) - 10048, 64)
    inside = h(h(lines["base"])[j] + r * h(lines["slope"])[j])
    return np.copysign(np.where(code < 10048, v, np.where(code > 17537, 1, inside)), v)


def swish(x):
    knots, v, gain = f(table("swish")["knot"]), h(x), 13.4765625
    u = np.clip(v, -20.5, 8)
    j = np.clip(np.floor(mac(u, gain, 276.25)), 0, 382).astype(int)
    p = h(h(u - mac(19 / 256, j, -20.5)) * gain)
    y = h(h(knots[j + 1] * p) + mac(-p, h(knots[j]), h(knots[j])))
    return np.where((v > 8) | (v == 0), v, y)


def logit(x, eps=1e-6):
    v, eps = R(x), f(eps)
    u = np.clip(v, h(eps), h(1 - eps))
    ends = [np.log(eps / (1 - eps)), np.log((1 - eps) / eps)]
    return h(np.select([u < eps, v >= f(1 - eps)], ends, np.log(f(u / f(1 - u)))))


# 8-bit codes. `q` is (codes, scale, zero point).


def quantize(x, Y_scale, Y_zero_point):
    return u8(mac(h(x), h(1 / f(Y_scale)), h(Y_zero_point)))


def dequantize(q):
    codes, scale, zero_point = q
    return f((f(codes) - zero_point) / f(1 / f(scale)))


def swish_int8(q, Y_scale, Y_zero_point):
    d = dequantize(q)
    t = f(d / f(1 + f(np.exp(-d))))
    return u8(f(f(t / f(Y_scale)) + Y_zero_point))


def tanh_int8(x, Y_scale, Y_zero_point):
    n = u8(f(f(f(np.tanh(np.minimum(abs(h(x)), 6.30859375))) * f(1 / f(Y_scale))) + Y_zero_point))
    return np.where(np.signbit(x), u8(2 * Y_zero_point - f(n)), n)


# Normalisation.


def layer_norm(x, gamma, beta, epsilon=1e-5):
    x, share = R(x), R(1 / x.shape[1])
    lanes = np.zeros((32, 2, len(x), 1))
    for i, column in enumerate(x.T[..., None]):
        lanes[i % 32] = mac(column, np.broadcast_arrays(share, R(column * share)), lanes[i % 32])
    for _ in range(5):
        lanes = R(lanes[::2] + lanes[1::2])
    mean, square = lanes[0]
    std = R(np.sqrt(R(np.maximum(mac(mean, -mean, square), 0) + R(epsilon))))
    return mac(R(R(x - mean) * R(1 / std)), R(gamma), R(beta))


def layer_norm_int8(x, gamma, beta, Y_scale, Y_zero_point):
    return u8(mac(layer_norm(x, gamma, beta), h(1 / f(Y_scale)), Y_zero_point))


def batch_norm(x, gamma, beta, mean, variance, epsilon=1e-5, is_test=1):
    a = f(R(gamma) / f(np.sqrt(f(R(variance) + f(epsilon)))))
    return R(mac(R(x), R(a), R(R(beta) - f(a * R(mean)))))


def lowered_batch_norm(x, gamma, beta, mean, variance, epsilon=1e-5, is_test=1):
    a = R(R(gamma) / R(np.sqrt(R(R(variance) + R(epsilon)))))
    return R(R(R(R(x) - R(mean)) * a) + R(beta))


# Embedding bags. A step adds one row, of the weight w, to the sum s.


def D(x):
    return np.where(abs(x) < 2**-14, 0.0, x)


def fp16_step(s, w, q, scale, bias):
    return R(s + R(R(sigma(scale, w) * q) + sigma(bias, w)))


def inverse_scale_step(s, w, q, scale, bias):
    if abs(scale) < f(1e-8):
        scale = f(-1e-8 if scale < 0 else 1e-8)
    return fp16_step(s, w, q, scale, f(f(bias / scale) * scale))


def sigma(parameter, w):
    return R(R(parameter) * R(w))


PLAIN_STEPS = {
    "FakeFP16": lambda s, w, e: f(s + R(w) * R(e)),
    "FakeFP16AccFP16": lambda s, w, e: R(s + R(R(w) * R(e))),
    "FakeFP16EmbeddingOnly": lambda s, w, e: f(s + f(w * D(R(e)))),
}
QUANTIZED_STEPS = {
    "FakeFP16": lambda s, w, q, scale, bias: f(f(s + sigma(scale, w) * q) + sigma(bias, w)),
    "FakeFP16AccFP16": fp16_step,
    "FakeFP16AccInvScaleFP16": inverse_scale_step,
    "FakeFP16NNPI": lambda s, w, q, scale, bias: mac(sigma(scale, w), q, mac(R(bias), R(w), s)),
    "FakeFP32NNPI": lambda s, w, q, scale, bias: f(s + w * f(scale * q + bias)),
    "FakeFP16EmbeddingOnly": lambda s, w, q, scale, bias: f(s + w * D(R(f(scale * q) + bias))),
}


def unpacked(row, bits):
    if bits == 32:
        return (f(row),)
    if bits == 8:
        return f(row[:-8]), *f(row[-8:].view("<f4"))
    return f([(byte % 16, byte // 16) for byte in row[:-4]]).ravel(), *f(row[-4:].view("<f2"))


def one_bag(reducer, bits, suffix, rows, weights):
    step = (PLAIN_STEPS if bits == 32 else QUANTIZED_STEPS)[suffix]
    rows = [unpacked(row, bits) for row in rows]
    width = len(rows[0][0])
    alternates = suffix == "FakeFP16NNPI" and width <= 96 and width * bits % 16 == 0
    sums = np.zeros((2, width))
    for position, (w, row) in enumerate(zip(f(weights), rows, strict=True)):
        which = position % 2 if alternates else 0
        sums[which] = step(sums[which], w, *row)
    s = sums[0]
    if suffix == "FakeFP16NNPI" or (bits, suffix) == (32, "FakeFP16"):
        s = R(s + sums[1])
    if reducer != "Mean":
        return s
    if suffix == "FakeFP16EmbeddingOnly":
        return f(s * f(1 / len(rows)))
    return (R if bits == 32 else f)(R(s) * R(1 / len(rows)))


def look_up(reducer, bits, suffix, data, *rest):
    """No bag may be empty."""
    *weights, indices, lengths = rest
    weights = weights[0] if weights else np.ones(len(indices))
    ends = np.cumsum(lengths)[:-1]
    bags = zip(np.split(data[indices], ends), np.split(weights, ends), strict=True)
    return np.array([one_bag(reducer, bits, suffix, *bag) for bag in bags])


FORMULAS = {
    "Fp16FCAcc32NNPI": fc32,
    "Fp16FCAcc16NNPI": fc16,
    "Fp16FCAcc32": blocked_fc32,
    "Fp16FCAcc16": blocked_fc16,
    "BatchMatMulFP16Fake": partial(matmul, chain32),
    "BatchMatMulFP16Acc32Fake": partial(matmul, chain32),
    "BatchMatMulFP16Acc16Fake": partial(matmul, chain16),
    "AddFakeFp16": partial(binary, np.add),
    "SubFakeFp16": partial(binary, np.subtract),
    "MulFakeFp16": partial(binary, np.multiply),
    "DivFakeFp16": partial(binary, np.divide),
    "SumFakeFp16": total,
    "ReluFakeFp16": lambda x: np.where(R(x) < 0, 0.0, R(x)),
    "SqrFakeFp16": lambda x: R(R(x) ** 2),
    "SigmoidFakeFp16": lambda x: R(1 / (1 + np.exp(-h(x)))),
    "TanhFakeFp16": lambda x: R(np.tanh(R(x))),
    "SigmoidFakeFp16NNPI": sigmoid,
    "TanhFakeFp16NNPI": tanh,
    "SwishFakeFp16NNPI": swish,
    "LogitFakeFp16NNPI": logit,
    "Int8QuantizeNNPI": quantize,
    "Int8DequantizeNNPI": dequantize,
    "SwishFakeInt8NNPI": swish_int8,
    "TanhQuantFakeFp16NNPI": tanh_int8,
    "LayerNormFakeFP16NNPI": layer_norm,
    "LayerNormInt8QuantizeFakeNNPI": layer_norm_int8,
    "SpatialBNFakeFp16NNPI": batch_norm,
    "SpatialBNFakeLoweredFp16NNPI": lowered_batch_norm,
}
TABLES = {32: "", 8: "Fused8BitRowwise", 4: "Fused4BitRowwise"}
# Not every combination is an operator.
FORMULAS |= {
    f"SparseLengths{reducer}{kind}{suffix}": partial(look_up, reducer, bits, suffix)
    for reducer in ("Sum", "WeightedSum", "Mean")
    for bits, kind in TABLES.items()
    for suffix in (PLAIN_STEPS if bits == 32 else QUANTIZED_STEPS)
}
