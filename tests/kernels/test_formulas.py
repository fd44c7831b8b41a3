"""Random formulas on arrays of any layout: the native `evaluate` against the reference."""

from typing import get_args

import numpy as np
import pytest
from ml_dtypes import bfloat16

from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import BF16, FORMATS, FP16, FP32, Format
from fakelowp.kernels import native, reference
from fakelowp.kernels.formulas import (
    IDENTITY,
    Binary,
    Comparison,
    Fold,
    Formula,
    FormulaBuilder,
    Instruction,
    LookUp,
    Reduction,
    Unary,
    constant_bits,
    converting,
)
from fakelowp.orders import Cascade, Lanes, Sequential
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.samples import KINDS, sample

from support.orders import random_order

CONVERSIONS = [
    TO_FP32,
    *(Conversion(format, saturate) for format in (FP16, BF16) for saturate in (False, True)),
    Conversion(FORMATS["e4m3"]),
    Conversion(FORMATS["e5m2fnuz"], True),
    Conversion(FP16, rounding="toward_zero", flush="signed"),
    Conversion(FP16, flush="positive"),
    Conversion(BF16, rounding="up"),
    Conversion(FP32, rounding="down"),
    Conversion(FP32, flush="signed"),
]
TABLES = [
    LookUp(np.float32([3, -0.0, 0.1, np.inf, 7]).tobytes()),
    # Kernels may differ in a NaN's code, and so all of those codes give NaN.
    *(
        LookUp(np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32).tobytes(), key)
        for key, dtype in [(FP16, np.float16), (BF16, bfloat16)]
    ),
]
NUMBERS = 0.0, -0.0, 1, -1, 2, 3, 0.5, 0.1, 65504, 1e-7, np.inf, -np.inf, np.nan
FLOATS = [np.dtype(dtype) for dtype in (np.float32, np.float32, np.float16, bfloat16)]
ARITIES = {
    "unary": 1,
    "binary": 2,
    "fma": 3,
    "compare": 2,
    "select": 3,
    "convert": 1,
    "reduce": 1,
    "look_up": 1,
}
SMALL = [(), (1,), (7,), (5, 1), (1, 33), (3, 16), (17, 3), (2, 3, 19), (35, 65), (3, 1, 2, 5)]
EMPTY = [(0,), (0, 5), (4, 0), (2, 0, 3), (0, 0), (3, 0, 1)]
# Rows longer than a tile, many short rows, and enough elements for tables and threads.
LARGE = [(20_011,), (3, 9001), (9001, 2), (130, 131), (5, 67, 64), (17_000, 1)]


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(
    "to",
    [
        Conversion(FP16),
        Conversion(FP16, True),
        Conversion(Format(7, 10, bias=15)),
        Conversion(Format(8, 7), rounding="up"),
        Conversion(Format(8, 21), rounding="toward_zero"),
        Conversion(Format(8, 22)),
    ],
    ids=lambda to: f"{to.format}-{to.saturate}",
)
def test_a_multiply_add_rounds_once(to, isa, rng):
    """Short factors make ties, which an addend far below float32's last place decides."""
    loads = [Instruction("load", i) for i in range(3)]
    formula = Formula((*loads, Instruction("fma", to, (0, 1, 2))), (3,))
    for low, high in (-8, 2), (-30, 10), (-100, 60):
        a, b, c = np.ldexp(rng.integers(-99, 99, (3, 5001)), rng.integers(low, high, (3, 5001)))
        inputs = [x.astype(np.float32) for x in (a, b, c * 2.0 ** rng.choice([0, -40], 5001))]
        assert_same_bits(*(kernels.evaluate(formula, inputs)[0] for kernels in (native, reference)))


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_folds(rng, length):
    plain = list(map(Fold, get_args(Reduction)))
    if length > 200:  # The reference would take each term in Python.
        lanes = Lanes(16, run=2, combine="halves", tail="after")
        return [*plain, *(Fold("sum", order) for order in (Cascade(16), Cascade(100), lanes))]
    ordered = "sum", "sum", "dot", "running_mean", "running_squares"
    cascades = [Fold("sum", Cascade(size)) for size in (2, 3, 16)]
    return plain + cascades + [Fold(op, random_order(rng)) for op in ordered]


def random_formula(rng, inputs, reduces, length):
    folds = random_folds(rng, length)
    builder = FormulaBuilder()
    values = [builder.add("constant", constant_bits(pick(rng, NUMBERS)))]
    values += [builder.add("load", i) for i in range(inputs)]
    opcodes = ["unary", "binary", "binary", "binary", "convert", "convert", "fma", "compare"]
    opcodes += ["select", "look_up", *["reduce"] * 2 * reduces]
    for _ in range(rng.integers(1, 14)):
        opcode = pick(rng, opcodes)
        details = {
            "unary": get_args(Unary),
            "binary": get_args(Binary),
            "compare": get_args(Comparison),
            "convert": CONVERSIONS,
            "fma": [TO_FP32] * len(CONVERSIONS) + CONVERSIONS,
            "look_up": TABLES,
            "reduce": folds,
        }
        detail = pick(rng, details.get(opcode, [None]))
        arity = ARITIES[opcode] + (opcode == "reduce" and detail.op == "dot")
        # Mostly recent values, so that the formula is deep.
        operands = [values[-rng.geometric(0.4) % len(values)] for _ in range(arity)]
        values.append(builder.add(opcode, detail, *operands))
    return builder.finish([values[-1], *(pick(rng, values) for _ in range(rng.integers(3)))])


def random_input(rng, shape):
    dtype = pick(rng, [*FLOATS, np.dtype(bool)])
    steps = [pick(rng, [1, 1, 1, 2, -1, -3]) if rng.random() < 0.5 else 1 for _ in shape]
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    extents = tuple(shape[axis] * abs(steps[axis]) for axis in order)
    x = sample(rng, pick(rng, [*KINDS, "normal", "normal"]), extents, FP16)
    x = np.asarray(x > 0 if dtype.kind == "b" else x.astype(dtype)).transpose(np.argsort(order))
    return x[*(slice(None, None, step) for step in steps), ...]


def broadcasting_to(rng, shape):
    extents = [1 if rng.random() < 0.3 else n for n in shape]
    return tuple(extents[rng.integers(len(shape) + 1) if rng.random() < 0.3 else 0 :])


def check_random_formula(seed, shape, reduces):
    rng = np.random.default_rng([seed, *shape])
    inputs = [random_input(rng, broadcasting_to(rng, shape)) for _ in range(rng.integers(3))]
    whole = random_input(rng, broadcasting_to(rng, shape) if rng.random() < 0.2 else shape)
    inputs.insert(rng.integers(len(inputs) + 1), np.broadcast_to(whole, shape))
    formula = random_formula(rng, len(inputs), reduces and bool(shape), max(shape[-1:], default=1))
    dtypes = [pick(rng, FLOATS) for _ in formula.outputs]
    results = (kernels.evaluate(formula, inputs, dtypes) for kernels in (native, reference))
    try:
        for actual, expected in zip(*results, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert_same_bits(actual, expected)
    except Exception as error:
        error.add_note(f"seed {seed}: {formula}\n{[(x.dtype, x.shape, x.strides) for x in inputs]}")
        raise


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize("shape", SMALL + EMPTY + LARGE, ids=str)
def test_native_matches_reference(shape, reduces, isa):
    for seed in range(25):
        check_random_formula(seed, shape, reduces)


@pytest.mark.parametrize("length", [2, 3, 4, 9, 10, 28, 100, 5000])
@pytest.mark.parametrize("block", [0, 2, 3, 64])
def test_sums_go_in_blocks_of_blocks(length, block, rng, isa):
    def add_up(values):
        if 0 < block < len(values):
            return add_up([add_up(values[i : i + block]) for i in range(0, len(values), block)])
        return sum(values, np.float32(0))

    builder, x = FormulaBuilder(), rng.standard_normal((19, length), np.float32)
    total = builder.finish(
        [
            builder.add(
                "reduce",
                Fold("sum", Cascade(block) if block else Sequential()),
                builder.add("load", 0),
            )
        ]
    )
    for kernels in native, reference:
        assert_same_bits(kernels.evaluate(total, [x])[0][:, 0], add_up(list(x.T)))


@pytest.mark.parametrize("first", CONVERSIONS)
def test_no_rounding_that_matters_is_dropped(first, rng, isa):
    x = np.concatenate([sample(rng, kind, (200,), first.format) for kind in KINDS])
    for second in CONVERSIONS:
        for dtype in FLOATS[1:]:
            arguments = converting(first, second), [x.astype(dtype)]
            assert_same_bits(native.evaluate(*arguments)[0], reference.evaluate(*arguments)[0])


def test_any_number_but_zero_is_stored_as_true(isa):
    x = np.float32([0, -0.0, 1, -2, 1e-45, np.nan, np.inf] * 5)
    for kernels in native, reference:
        (y,) = kernels.evaluate(IDENTITY, [x], [np.dtype(bool)])
        assert y.view(np.uint8).tolist() == [0, 0, 1, 1, 1, 1, 1] * 5


def test_results_are_never_shared():
    x = np.ones(20_000, np.float32)
    twice = IDENTITY._replace(outputs=(0, 0))
    for kernels in native, reference:
        arrays = [x, *kernels.evaluate(twice, [x]), *kernels.evaluate(twice, [x])]
        for number, y in enumerate(arrays):
            y[:] = number
        assert [y[-1] for y in arrays] == [0, 1, 2, 3, 4]
