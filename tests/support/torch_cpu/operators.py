"""Single operators, over dtypes, shapes and strides. Each case draws a program with no arguments.

An order of summation hardly shows in a 16-bit result, so the terms of sums cancel exactly: what is
left is the float32 rounding error alone.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F

HALVES = torch.bfloat16, torch.float16
FLOATS = *HALVES, torch.float32
CASES = {}


def case(dtypes):
    def register(draw, name=None):
        CASES[name or draw.__name__] = draw, dtypes
        return draw

    return register


def extent(rng, most):
    """Small ones are likely, and so are multiples of a register's width."""
    n = int(math.exp(rng.uniform(0, math.log(most + 1))))
    return -(-n // 16) * 16 if rng.random() < 0.15 else n


def shape_of(rng, most=70):
    rank = rng.integers(1, 5)
    return [extent(rng, most if rank < 3 or axis == rank - 1 else 9) for axis in range(rank)]


def normal(rng, dtype, *shape, spread=0):
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-spread, spread + 1, shape)
    return torch.tensor(values).to(dtype)


def laid_out(rng, x):
    """The same values, with the axes in any order and perhaps with gaps."""
    order = rng.permutation(x.ndim).tolist() if rng.random() < 0.6 else list(range(x.ndim))
    steps = [int(rng.choice([1, 2], p=[0.9, 0.1])) for _ in order]
    sizes = [x.shape[axis] * step for axis, step in zip(order, steps, strict=True)]
    memory = x.new_empty([size + int(rng.random() < 0.15) for size in sizes])
    view = memory[tuple(slice(0, size, step) for size, step in zip(sizes, steps, strict=True))]
    return view.permute([order.index(axis) for axis in range(x.ndim)]).copy_(x)


def cancelling(rng, x, axis, sign=-1, order=None):
    """The second half along the axis repeats the first with this sign, and then all is shuffled."""
    x, length = x.movedim(axis, 0).clone(), x.shape[axis]
    half = length // 2
    x[half : 2 * half], x[2 * half :] = sign * x[:half], x[2 * half :] * 2**-12
    return x[rng.permutation(length) if order is None else order].movedim(0, axis)


def operands(rng, dtype, *batch, most=300):
    m, k, n = extent(rng, 20), extent(rng, most), extent(rng, 40)
    a, b = normal(rng, dtype, *batch, m, k, spread=4), normal(rng, dtype, *batch, k, n, spread=4)
    order = rng.permutation(k)
    a, b = cancelling(rng, a, -1, 1, order), cancelling(rng, b, -2, -1, order)
    return laid_out(rng, a), laid_out(rng, b)


@case(HALVES)
def mm(rng, dtype):
    return partial(torch.mm, *operands(rng, dtype))


@case(HALVES)
def bmm(rng, dtype):
    return partial(torch.bmm, *operands(rng, dtype, extent(rng, 3)))


@case([torch.float32])
def small_and_outer_products(rng, dtype):
    m, k, n = (extent(rng, 99), 1, extent(rng, 99)) if rng.random() < 0.5 else (3, 19, 7)
    a, b = normal(rng, dtype, 2, m, k), normal(rng, dtype, 2, k, n)
    return partial(torch.bmm, laid_out(rng, a), laid_out(rng, b))


@case(HALVES)
def mv_and_dot(rng, dtype):
    a, b = operands(rng, dtype)
    return lambda: (a @ b[:, 0], a[0] @ b, a[0] @ b[:, 0])


@case(HALVES)
def addmm(rng, dtype):
    a, b = operands(rng, dtype)
    c = normal(rng, dtype, *[(len(a), b.shape[1]), b.shape[1:], ()][rng.integers(3)]) * 2**-12
    alpha, beta = rng.choice([1, 0.3]) if a.stride(0) > 1 else 1, rng.choice([1, 0, 1.7])
    return partial(torch.addmm, c, a, b, alpha=float(alpha), beta=float(beta))


@case(HALVES)
def baddbmm(rng, dtype):
    a, b = operands(rng, dtype, 2)
    c, a = normal(rng, dtype, b.shape[-1]) * 2**-12, a.clone(memory_format=torch.contiguous_format)
    return partial(torch.baddbmm, c, a, b, alpha=0.3, beta=int(rng.integers(2)))


@case(HALVES)
def linear(rng, dtype):
    a, b = operands(rng, dtype, extent(rng, 3), most=1600)
    weight, bias = torch.nn.Parameter(b[0].T.contiguous()), normal(rng, dtype, b.shape[-1]) * 2**-12
    return lambda: (F.linear(a, weight, bias), F.linear(a, weight), F.linear(a[0, 0], weight, bias))


def reduction(f, rng, dtype):
    shape = shape_of(rng, 3000 if rng.random() < 0.2 else 100)
    shape = shape if math.prod(shape) < 1 << 18 else shape[-1:]
    axes = [axis for axis in range(len(shape)) if rng.random() < 0.5] or [len(shape) - 1]
    x = cancelling(rng, normal(rng, dtype, *shape, spread=9), int(rng.choice(axes)))
    options = {"dtype": torch.float32} if rng.random() < 0.15 else {}
    return partial(f, laid_out(rng, x), axes, keepdim=bool(rng.integers(2)), **options)


case(FLOATS)(partial(reduction, torch.sum), "sum")
case(FLOATS)(partial(reduction, torch.mean), "mean")


@case(FLOATS)
def norm(rng, dtype):
    """Squares cannot cancel. So a few values put the norm on a tie, which the order then breaks:
    the others' squares are lost unless they meet each other first."""
    x = normal(rng, dtype, 300, 3 + extent(rng, 400))
    if dtype in HALVES:
        step = torch.finfo(dtype).eps
        x *= 2**-13
        legs = [1, 2**-5, 2**-11] if dtype == torch.float16 else [1, 2**-4, 2**-4, 2**-8]
        assert math.hypot(*legs) == 1 + step / 2
        x[:, : len(legs)] = torch.tensor(legs)
        x = torch.tensor(rng.permuted(x.float().numpy(), axis=1)).to(dtype)
    return partial(F.normalize, x, dim=-1)


def exponential(f, rng, dtype):
    shape = [extent(rng, 500), extent(rng, 300), *([extent(rng, 40)] * (rng.random() < 0.4))]
    x = normal(rng, dtype, min(shape[0], 1 + 100_000 // math.prod(shape[1:])), *shape[1:]) * 4
    x[0, 0], x[-1, -1] = -math.inf, torch.finfo(dtype).min
    return partial(f, laid_out(rng, x), 1)


case(FLOATS)(partial(exponential, torch.softmax), "softmax")
case(FLOATS)(partial(exponential, torch.log_softmax), "log_softmax")


@case(FLOATS)
def layer_norm(rng, dtype):
    """With float32 parameters, the float32 statistics come out."""
    shape = [extent(rng, 3000)] if rng.random() < 0.8 else [extent(rng, 9), extent(rng, 40)]
    x = laid_out(rng, normal(rng, dtype, 2, 20, *shape) + float(rng.choice([0, 3])))
    its_dtype = dtype if rng.random() < 0.5 else torch.float32
    weight, bias = (normal(rng, its_dtype, *shape) if rng.random() < 0.8 else None for _ in "wb")
    return partial(torch.native_layer_norm, x, shape, weight, bias, 1e-5)


@case(FLOATS)
def rms_norm(rng, dtype):
    x = laid_out(rng, normal(rng, dtype, 2, 40, size := extent(rng, 900)))
    return partial(F.rms_norm, x, [size], normal(rng, dtype, size) if rng.random() < 0.8 else None)


@case(HALVES)
def attention(rng, dtype):
    """No block is thin."""
    queries = int(rng.choice([0, 32, 192]) + rng.integers(4, 33))
    keys = int(rng.choice([0, 0, 512]) + 11 + extent(rng, 480))
    size, groups = 11 + extent(rng, 220), int(rng.integers(1, 3))
    q, k, v = (
        normal(rng, dtype, 2, length, heads, size).transpose(1, 2)
        for length, heads in ((queries, 2), (keys, groups), (keys, groups))
    )
    options = [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": normal(rng, dtype, queries, keys)},
        {"attn_mask": normal(rng, torch.float32, 2, 1, 1, keys) * 30},
        {"attn_mask": normal(rng, dtype, 2, 1, queries, keys) > 2},
    ][rng.integers(5)]
    return partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True, **options)


WITH_NUMBERS = [
    lambda x: x + 1.7,
    lambda x: x - 1001,
    lambda x: 1.7 - x,
    lambda x: x * 1.7,
    lambda x: x / 1.7,
    lambda x: 1.7 / x,
    lambda x: x * torch.tensor(1.7),
    lambda x: torch.tensor(1.7) * x,
    lambda x: torch.tensor(1.7) / x,
    lambda x: x * torch.full(x.shape, 1001),
    lambda x: F.leaky_relu(x, 0.3),
    lambda x: x.clamp(min=0),
    lambda x: x.clamp(-1.7, -0.0),
    F.relu,
    F.relu6,
    *(partial(torch.pow, exponent=exponent) for exponent in (-2, -1, -0.5, 0, 1, 2, 3.0)),
]
IN_ANY_DTYPE = [torch.sigmoid, F.silu, torch.rsqrt, torch.reciprocal, *WITH_NUMBERS]
IN_16_BITS = [
    *(torch.sin, torch.cos, torch.exp, torch.log, torch.tanh, torch.erf, torch.sqrt, F.gelu),
    partial(F.gelu, approximate="tanh"),
    lambda x: x**0.5,
]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def on_every_value(dtype):
    """In the vector code, and in the scalar code."""
    together, apart = every_value(dtype), every_value(dtype).repeat_interleave(2)[::2]
    apart[apart == -0.249755859375] = 0  # Here an error of libm's tanh shows in fp16's GELU.
    return lambda: [f(x) for f in IN_ANY_DTYPE + IN_16_BITS for x in (together, apart)]


@case(FLOATS)
def tails(rng, dtype):
    """In 16 bits, most of these inputs tell the vector code from the scalar code."""
    x = laid_out(rng, normal(rng, dtype, *shape_of(rng)) * 0.5 - 4)
    positive = laid_out(rng, x.abs())
    functions = [F.silu, torch.sigmoid, *([F.gelu] if dtype in HALVES else [])]
    return lambda: [positive.rsqrt(), *(f(x) for f in functions)]


@case(HALVES)
def add_with_alpha(rng, dtype):
    a, b = laid_out(rng, normal(rng, dtype, 2, *shape_of(rng)))
    return lambda: (torch.add(a, b, alpha=1.7), torch.sub(a, b, alpha=3))


@case([torch.float32])
def float32_functions(rng, dtype):
    x = normal(rng, dtype, 1001, spread=7)
    return lambda: [f(x) for f in IN_ANY_DTYPE]


@case([torch.float32])
def angles(rng, dtype):
    x = normal(rng, dtype, 20_000, spread=13).clamp(-10_000, 10_000)
    return lambda: (x.sin(), x.cos())
