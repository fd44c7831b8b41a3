"""The operators of the domain ai.fakelowp that do not interpolate."""

import math

import numpy as np

from spec.cases import DOMAIN, LINE, Case, integers, normal, oracle, planted, uniform
from spec.normalization import (
    EPSILON,
    SEQUENCES,
    SPECIAL_ROWS,
    mean_and_variance,
    scale_and_shift,
)
from spec.quantization import NEAR_TIES, SCALE, codes, integer_dot, scales, to_code
from spec.scalars import (
    ONE,
    ZERO,
    each,
    expm1,
    f32,
    fma,
    log,
    log1p,
    maximum,
    minimum,
    power,
    tabulate,
)

FUNCTIONS = {"exp2": lambda x: power(f32(2), x), "expm1": expm1, "log1p": log1p}
LOGIT_EPS = f32(1e-6)
UINT8 = np.dtype(np.uint8)


@oracle("Logit", Case(LINE), Case(uniform(0, 1, 60), eps=0.1), domain=DOMAIN)
def logit(arithmetic, x, *, eps=LOGIT_EPS):
    def log_odds(x):
        p = maximum(minimum(x, ONE - eps), eps)
        return log(p / (ONE - p))

    return arithmetic.write(each(log_odds, arithmetic.read(x)))


@oracle("Function", *(Case(LINE, of=name) for name in FUNCTIONS), domain=DOMAIN)
def function(arithmetic, x, *, of):
    return arithmetic.write(each(FUNCTIONS[of], arithmetic.read(x)))


@oracle("MultiplyAdd", Case(normal(3, 20), normal(20, seed=1), normal(3, 1, seed=2)), domain=DOMAIN)
def multiply_add(arithmetic, *inputs):
    return arithmetic.write(each(fma, *map(arithmetic.read, inputs)))


@oracle(
    "LayerNorm",
    Case(SEQUENCES, outputs=3),
    Case(SEQUENCES, normal(11), normal(11, seed=1), axis=2, epsilon=0.3, outputs=3),
    Case(SPECIAL_ROWS),
    domain=DOMAIN,
)
def layer_norm(arithmetic, x, gamma=None, beta=None, *, axis=1, epsilon=EPSILON):
    x, gamma, beta = map(arithmetic.read, (x, gamma, beta))
    results, means, deviations = [], [], []
    for row in x.reshape(math.prod(x.shape[:axis]), -1):
        center, variance = mean_and_variance(arithmetic, row)
        deviation = np.sqrt(variance + epsilon)
        results.append([(value - center) / deviation for value in row])
        means.append(center)
        deviations.append(deviation)
    y = np.reshape(results, x.shape)
    return (
        arithmetic.write(y if gamma is None else scale_and_shift(y, gamma, beta)),
        arithmetic.write(means).reshape(*x.shape[:axis], 1),
        arithmetic.write(deviations).reshape(*x.shape[:axis], 1),
    )


@oracle(
    "Int8Quantize",
    *(Case(LINE, SCALE, np.int32(zero)) for zero in (131, -40, 300)),
    Case(NEAR_TIES, SCALE, np.int32(101)),
    domain=DOMAIN,
)
def int8_quantize(arithmetic, x, scale, zero):
    return each(lambda x: to_code(x, scale, zero, UINT8), arithmetic.read(x))


def round_half_away(x):
    return int(math.copysign(math.floor(abs(float(x)) + 0.5), x))


INT8_INPUT = codes(6, 9), SCALE, np.int32(131)
INT8_OUTPUT = f32(0.11), np.int32(120)
INT8_WEIGHTS = codes(5, 9), f32(0.021), np.int32(125)
INT8_ROWWISE_WEIGHTS = codes(5, 9), scales(5), integers(100, 150, 5, dtype=np.int32)


def only_a_bias(bias, x_scale, w_scale, y_scale):
    """With a product of zero, each unit of the bias can show in the codes."""
    x, w, zero = np.zeros((1, 1), UINT8), np.zeros((len(bias), 1), UINT8), np.int32(0)
    return Case(x, f32(x_scale), zero, w, f32(w_scale), zero, bias, f32(y_scale), np.int32(101))


HALVES = np.arange(-60, 60) + 0.5
FINE_SCALES = scales(len(HALVES)) / f32(1000)


@oracle(
    "Int8Gemm",
    Case(*INT8_INPUT, *INT8_WEIGHTS, integers(-9000, 9000, 5, dtype=np.int32), *INT8_OUTPUT),
    Case(*INT8_INPUT, *INT8_ROWWISE_WEIGHTS, normal(5).astype(f32), *INT8_OUTPUT),
    # At and near ties, first of the bias and then of the result.
    only_a_bias(f32(HALVES), 1, 1, 1),
    only_a_bias(f32(HALVES * 0.3 * 0.07), 0.3, 0.07, 0.3 * 0.07),
    only_a_bias(np.int32(HALVES * 2), 1, 1, 2),
    only_a_bias(np.int32(HALVES / (0.3 * FINE_SCALES / 7)), 0.3, FINE_SCALES, 7),
    domain=DOMAIN,
)
def int8_gemm(arithmetic, x, x_scale, x_zero, w, w_scale, w_zero, bias, y_scale, y_zero):
    w_scale, w_zero = np.broadcast_to(w_scale, len(w)), np.broadcast_to(w_zero, len(w))

    def code(row, column):
        offset = bias[column]
        if bias.dtype == f32:
            offset = round_half_away((ONE / x_scale) * (ONE / w_scale[column]) * offset)
        total = integer_dot(x[row].astype(int) - x_zero, w[column].astype(int) - w_zero[column])
        multiplier = x_scale * w_scale[column] / y_scale
        return to_code(f32(total + offset) * multiplier, ONE, y_zero, UINT8)

    return tabulate((len(x), len(w)), code)


# The type of the scale and of the bias that end a quantised row, by the bits of a code.
ROW_END = {8: np.dtype("<f4"), 4: np.dtype("<f2")}
ROWS, COLUMNS = 7, 6


def quantized_table(bits):
    ends = np.stack([uniform(1, 3, ROWS) / 2**bits, -uniform(0.5, 1.5, ROWS, seed=1)], axis=1)
    return np.hstack([codes(ROWS, COLUMNS * bits // 8), ends.astype(ROW_END[bits]).view(UINT8)])


def dequantized_row(row, bits):
    packed, ends = np.split(row, [-2 * ROW_END[bits].itemsize])
    scale, bias = ends.view(ROW_END[bits])
    unpacked = packed if bits == 8 else [q for byte in packed for q in (byte % 16, byte // 16)]
    return [fma(scale, q, bias) for q in unpacked]


TABLES = {0: normal(ROWS, COLUMNS), 8: quantized_table(8), 4: quantized_table(4)}
BAGS = integers(0, ROWS - 1, 14), [3, 0, 1, 10]


@oracle(
    "EmbeddingBag",
    *(
        Case(table, *BAGS, weights, bits=bits, mode=mode)
        for bits, table in TABLES.items()
        for weights, mode in [(None, "sum"), (normal(14), "sum"), (None, "mean")]
    ),
    Case(planted(normal(2, 3), 1e-7, -0.0), [0, 1], [1, 1], [300.3, 7e4], bits=0, mode="sum"),
    Case([[7e4]], [0], [1], None, bits=0, mode="sum"),
    domain=DOMAIN,
)
def embedding_bag(arithmetic, table, indices, lengths, weights, *, bits, mode):
    table = np.asarray(table)  # Unlike other constants, a table does not saturate.
    rows = (
        np.array([dequantized_row(row, bits) for row in table]) if bits else arithmetic.read(table)
    )
    weights = np.ones(len(indices), f32) if weights is None else arithmetic.read(weights)

    def pooled(bag, column):
        total, first = ZERO, sum(lengths[:bag])
        for i in range(first, first + lengths[bag]):
            entry = rows[indices[i], column]
            total = fma(weights[i], entry, total) if bits else total + weights[i] * entry
        return total * (ONE / f32(max(lengths[bag], 1))) if mode == "mean" else total

    return arithmetic.write(tabulate((len(lengths), rows.shape[1]), pooled), f32)
