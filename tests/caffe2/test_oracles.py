"""Every fake operator, without the recordings.

PyTorch checks what each one computes, within fp16's error. The formulas check where it rounds.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fakelowp.caffe2._engine.operators.fakes import STOCK_TYPES
from fakelowp.caffe2.python.workspace import Int8Tensor
from fakelowp.testing import assert_same_bits

from support.caffe2 import run
from support.nnpi_formulas import FORMULAS, TABLES

SCALE, ZERO_POINT = 0.03, 120
QUANTIZATION = {"Y_scale": SCALE, "Y_zero_point": ZERO_POINT}
QUANTIZED = torch.ops.quantized
PACK = {8: QUANTIZED.embedding_bag_byte_prepack, 4: QUANTIZED.embedding_bag_4bit_prepack}
UNPACK = {8: QUANTIZED.embedding_bag_byte_unpack, 4: QUANTIZED.embedding_bag_4bit_unpack}


def table_bits(name):
    return next((bits for bits in PACK if TABLES[bits] in name), 32)


def case_for(name, rng, binades):
    """Draws inputs and arguments. Floats are normal, times a power of two from `binades`."""

    def x(*shape):
        return np.ldexp(rng.standard_normal(shape, np.float32), rng.choice(binades, shape))

    def codes(shape, scale):
        return Int8Tensor(rng.integers(0, 256, shape, np.uint8), scale, 128)

    match STOCK_TYPES[name]:
        case "FC":
            return [x(3, 300), x(5, 300), x(5)], {}
        case "BatchMatMul":
            return [x(3, 70), x(70, 5)], {}
        case "Add" | "Sub" | "Mul" | "Div":
            return [x(500), x(500)], {}
        case "Sum":
            return [x(500), x(500), x(500)], {}
        case "Logit":
            return [abs(x(500)) % 0.9 + 0.05 if len(binades) == 1 else x(500)], {}
        case "Int8Quantize":
            return [x(2000)], QUANTIZATION
        case "Int8Dequantize":
            return [codes(500, 0.03)], {}
        case "Int8Relu":
            return [codes(2000, 0.03)], QUANTIZATION
        case "Int8FC":
            return [codes((9, 20), 0.01), codes((30, 20), 0.005), x(30)], QUANTIZATION
        case "LayerNorm":
            return [x(6, 75), x(75), x(75)], QUANTIZATION if "Int8" in name else {}
        case "SpatialBN":
            return [x(20, 30), x(30), x(30), x(30), abs(x(30)) + 0.1], {"is_test": 1}
        case stock if stock.startswith("SparseLengths"):
            table, bits = x(9, 24), table_bits(name)
            if bits in PACK:
                table = PACK[bits](torch.from_numpy(table.clip(-3e4, 3e4))).numpy()
            weights = [x(20)] if "Weighted" in name else []
            return [table, *weights, rng.integers(0, 9, 20), np.int32([1, 12, 7])], {}
    return [3 * x(2000)], {}


def first_output(name, inputs, arguments, engine):
    if STOCK_TYPES[name] == "LayerNorm":
        y = run(name, *inputs, outputs=3, engine=engine, **arguments)[0]
    else:
        y = run(name, *inputs, engine=engine, **arguments)
    return y.data if isinstance(y, Int8Tensor) else y


# Int8FCFakeAcc32NNPI has no recording, and its arithmetic is partly assumed.
@pytest.mark.parametrize("name", sorted(STOCK_TYPES.keys() - {"Int8FCFakeAcc32NNPI"}))
@pytest.mark.parametrize("binades", [[0], [-22, -14, -7, 0, 7], [0, 0, 0, 16]], ids=str)
def test_bits_against_the_formulas(name, binades, engine, rng):
    inputs, arguments = case_for(name, rng, np.int32(binades))
    with np.errstate(all="ignore"):
        expected = FORMULAS[name](*inputs, **arguments)
    assert_same_bits(first_output(name, inputs, arguments, engine), expected)


def embedding_bag(name, table, *rest):
    *weights, indices, lengths = rest
    if (bits := table_bits(name)) in UNPACK:
        table = UNPACK[bits](table)
    return functional.embedding_bag(
        indices,
        table,
        lengths.cumsum(0) - lengths,
        mode="mean" if "Mean" in name else "sum",
        per_sample_weights=weights[0] if weights else None,
    )


# By the name of the fake operator, or else of its stock operator.
IN_PYTORCH = {
    "FC": functional.linear,
    "Int8FC": functional.linear,
    "BatchMatMul": torch.matmul,
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Sum": lambda *terms: sum(terms),
    "Relu": torch.relu,
    "Sqr": torch.square,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "TanhQuantFakeFp16NNPI": torch.tanh,
    "Swish": functional.silu,
    "SwishFakeInt8NNPI": functional.silu,
    "Logit": torch.logit,
    "Int8Quantize": torch.clone,
    "Int8Dequantize": torch.clone,
    "LayerNorm": lambda x, *affine: functional.layer_norm(x, x.shape[1:], *affine),
    "SpatialBN": lambda x, scale, bias, *moments: functional.batch_norm(x, *moments, scale, bias),
}


def as_tensor(x):
    if isinstance(x, Int8Tensor):
        return (torch.from_numpy(x.data).float() - x.zero_point) * x.scale
    return torch.from_numpy(x)


@pytest.mark.parametrize("name", sorted(STOCK_TYPES))
def test_values_against_pytorch(name, engine, rng):
    inputs, arguments = case_for(name, rng, np.int32([0]))
    found, tensors = first_output(name, inputs, arguments, engine), map(as_tensor, inputs)
    if name.startswith("SparseLengths"):
        expected = embedding_bag(name, *tensors)
    else:
        expected = (IN_PYTORCH.get(name) or IN_PYTORCH[STOCK_TYPES[name]])(*tensors)
    if arguments == QUANTIZATION:
        codes = (expected / SCALE + ZERO_POINT).clamp(0, 255)
        np.testing.assert_allclose(found, codes, rtol=0, atol=1)
    else:
        # Sums cancel, so an error is also measured against the typical result.
        tolerance = 0.02 if "Acc16" in name else 0.005
        typical = expected.abs().mean().item()
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * typical)


@pytest.mark.parametrize("bits", PACK)
def test_row_wise_quantizers_against_pytorch(bits, engine, rng):
    x = np.ldexp(rng.standard_normal((200, 24), np.float32), rng.integers(-8, 8, (200, 1), "i4"))
    found = run(f"FloatToFused{bits}BitRowwiseQuantized", x, engine=engine)
    assert_same_bits(found, PACK[bits](torch.from_numpy(x)))
