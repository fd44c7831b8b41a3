"""Products whose operands arrive quantised."""

import numpy as np
from ml_dtypes import float8_e4m3fn, float8_e5m2
from onnx import TensorProto, helper

from spec.arithmetic import fma_chain, saturate
from spec.cases import DOMAIN, Case, integers, normal, oracle, uniform
from spec.quantization import SCALE, codes, integer_dot, matmul_integer, scales, to_code
from spec.scalars import ONE, ZERO, each, f32, tabulate
from spec.windows import Windows

IMAGE, FILTERS = codes(2, 4, 4, 3), codes(6, 2, 2, 2, dtype=np.int8)
X, Y = (IMAGE, SCALE, np.uint8(131)), (f32(0.07), np.uint8(120))


def requantize(sums, x_scale, w_scale, y_scale, y_zero):
    def code(total, x_scale, w_scale):
        steps = f32(total) * (f32(x_scale) * f32(w_scale) / f32(y_scale))
        return to_code(steps, ONE, y_zero, y_zero.dtype)

    return each(code, sums, x_scale, w_scale)


@oracle(
    "QLinearMatMul",
    Case(codes(3, 9), SCALE, np.uint8(131), codes(9, 4), f32(0.011), np.uint8(99), *Y),
    Case(codes(3, 9), scales(3), codes(3), codes(9, 4), scales(4), codes(4), *Y),
    Case(
        *(codes(3, 9, dtype=np.int8), SCALE, np.int8(-3)),
        *(codes(9, 4, dtype=np.int8), SCALE, np.int8(0)),
        *(f32(0.03), np.int8(5)),
    ),
)
def quantized_matmul(arithmetic, a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero):
    sums = matmul_integer(arithmetic, a, b, a_zero, b_zero)
    return requantize(sums, a_scale.reshape(-1, 1), b_scale, y_scale, y_zero)


@oracle(
    "ConvInteger",
    Case(IMAGE, FILTERS, group=2),
    Case(IMAGE, FILTERS, np.uint8(131), codes(6, dtype=np.int8), group=2, pads=[1, 0, 2, 1]),
    Case(codes(1, 3, 9), codes(2, 3, 3), np.uint8(7), np.uint8(200), strides=[2], dilations=[2]),
)
def conv_integer(arithmetic, x, w, x_zero=0, w_zero=0, *, group=1, **geometry):
    windows, (filters, channels) = Windows(x.shape[2:], w.shape[2:], **geometry), w.shape[:2]
    x, w_zero = x.astype(int) - x_zero, np.broadcast_to(w_zero, filters)

    def output(n, m, *position):
        first = m // (filters // group) * channels
        values = [
            x[n, first + c, *point] if windows.in_image(point) else 0
            for c in range(channels)
            for point in windows.points(position)
        ]
        return np.int32(integer_dot(values, w[m].ravel().astype(int) - w_zero[m]))

    return tabulate((len(x), filters, *windows.shape), output)


@oracle(
    "QLinearConv",
    Case(*X, FILTERS, SCALE, np.int8(0), *Y, group=2, auto_pad="SAME_LOWER"),
    Case(
        *(*X, FILTERS, scales(6), codes(6, dtype=np.int8), *Y),
        integers(-9999, 9999, 6, dtype=np.int32),
        group=2,
        pads=[1, 1, 0, 0],
    ),
)
def quantized_conv(
    arithmetic, x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias=0, **geometry
):
    sums = conv_integer(arithmetic, x, w, x_zero, w_zero, **geometry) + np.reshape(bias, (-1, 1, 1))
    return requantize(sums, x_scale, w_scale.reshape(-1, 1, 1), y_scale, y_zero)


def field(row, index, bits):
    return int.from_bytes(row.tobytes(), "little") >> index * bits & 2**bits - 1


A, BLOCK_SCALES = normal(2, 37), uniform(0.01, 0.3, 4, 3)
LAYOUT = {"K": 37, "N": 4, "block_size": 16}


@oracle(
    "MatMulNBits",
    Case(A, codes(4, 3, 8), BLOCK_SCALES, **LAYOUT),
    Case(A, codes(4, 3, 8), BLOCK_SCALES.ravel(), codes(4, 2), None, normal(4), **LAYOUT),
    Case(A, codes(4, 3, 8), BLOCK_SCALES, uniform(5, 9, 4, 3), **LAYOUT),
    Case(A, codes(4, 3, 8), BLOCK_SCALES, None, integers(0, 2, 37, dtype=np.int32), **LAYOUT),
    Case(A, codes(4, 3, 16), BLOCK_SCALES, codes(4, 3), bits=8, **LAYOUT),
    Case(A, codes(4, 3, 4), BLOCK_SCALES, codes(4, 1), bits=2, **LAYOUT),
    domain="com.microsoft",
)
def matmul_n_bits(
    arithmetic, a, b, scales, zeros=None, block_of=None, bias=None, *, K, N, block_size, bits=4
):
    def weight(n, k):
        block = k // block_size if block_of is None else int(block_of[k])
        if zeros is None:
            zero = 2 ** (bits - 1)
        else:
            zero = field(zeros[n], block, bits) if zeros.dtype == np.uint8 else zeros[n, block]
        return (f32(field(b[n], k, bits)) - f32(zero)) * f32(scales.reshape(N, -1)[n, block])

    a, w = arithmetic.operand(a), arithmetic.operand(tabulate((N, K), weight).astype(a.dtype))
    sums = tabulate((len(a), N), lambda i, n: arithmetic.dot(a[i], w[n]))
    return arithmetic.write(sums if bias is None else each(np.add, sums, arithmetic.read(bias)))


A8, B8 = (30 * normal(3, 19)).astype(float8_e4m3fn), (30 * normal(19, 4)).astype(float8_e4m3fn)


@oracle(
    "ScaledMatMul",
    Case(A8, B8, SCALE, f32(0.37)),
    Case(A8, B8.astype(float8_e5m2), SCALE, f32(0.37), f32(normal(4)), f32(3)),
    Case(A8, B8, scales(3, 1), scales(1, 4), f32(normal(4)), fast_accumulation=1),
    Case(A8, B8, SCALE, f32(0.37), None, f32(17), output_dtype=TensorProto.FLOAT8E4M3FN),
    domain=DOMAIN,
)
def scaled_matmul(
    arithmetic, a, b, a_scale, b_scale, bias=None, y_scale=None, *, output_dtype=1, **_
):
    """None of these profiles has a unit that keeps a narrow sum, so promotion changes nothing."""
    a, b = (arithmetic.operand(x.astype(f32)) for x in (a, b))
    dtype = helper.tensor_dtype_to_np_dtype(output_dtype)

    def element(i, j):
        total = fma_chain(a[i], b[:, j])
        y = total * a_scale[i, 0] * b_scale[0, j] if a_scale.ndim else total * (a_scale * b_scale)
        y = y + (ZERO if bias is None else bias[j])
        return y * y_scale if dtype.itemsize == 1 else y

    y = arithmetic.write(tabulate((len(a), b.shape[1]), element), np.float32)
    return (saturate(y, dtype) if dtype.itemsize == 1 else y).astype(dtype)
