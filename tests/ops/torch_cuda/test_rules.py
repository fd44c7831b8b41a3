"""What the recordings do not reach: other shapes, scalars, whole models, and the other routes."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from spec.scalars import f32, fma

import fakelowp as fl
from fakelowp.errors import ModelError, UndescribedKernelWarning
from fakelowp.ops.devices.torch_cuda.sums.launch import Axis, launch_for

from support.models import normal
from support.pytorch import compiled
from support.torch_cuda.routes import all_described, assert_same, model_of, run_node, through_torch

torch = pytest.importorskip("torch")
fl_torch = pytest.importorskip("fakelowp.torch")

pytestmark = pytest.mark.usefixtures("synthetic_mufu")

H100 = "torch-h100"


def fold(values, add=np.add):
    while len(values) > 1:
        values = list(map(add, values[: len(values) // 2], values[len(values) // 2 :]))
    return values[0]


def fold_block(threads, add=np.add):
    return fold([fold(threads[i : i + 32], add) for i in range(0, len(threads), 32)], add)


@pytest.mark.parametrize("length", [2, 31, 33, 777, 2048, 2050, 5000])
def test_softmax_adds_as_its_threads_do(length):
    x = normal(length)
    powers = run_node("Exp", [x - x.max()], [], H100)
    count = 32 if length <= 2048 else 1024
    total = fold_block([sum(powers[thread::count], f32(0)) for thread in range(count)])
    assert_same(fl.ops.softmax(x, profile=H100), powers / total)


@pytest.mark.parametrize("length", [8, 188, 512, 1028])
def test_layer_norm_merges_as_its_threads_do(length):
    def of_thread(thread):
        mean = squares = count = f32(0)
        for value in x.reshape(-1, 4)[thread::128].ravel():
            gap, count = value - mean, count + 1
            mean = fma(gap, 1 / count, mean)
            squares = fma(gap, value - mean, squares)
        return mean, squares, count

    def merged(low, high):
        count, gap = low[2] + high[2], low[0] - high[0]
        low_weight, high_weight = (side[2] * (1 / max(count, f32(1))) for side in (low, high))
        squares = fma(low_weight, high[2] * (gap * gap), low[1] + high[1])
        return fma(high[0], high_weight, low_weight * low[0]), squares, count

    x = normal(length) + 3
    mean, squares, _ = fold_block(list(map(of_thread, range(128))), merged)
    scale = run_node("Pow", [np.array([squares / f32(length) + f32(1e-5)])], [f32(-0.5)], H100)
    assert_same(fl.ops.layer_norm(x, profile=H100), (x - mean) * scale)


def test_the_longest_sums_depend_on_the_gpu():
    """Four blocks of 512 threads fit on each multiprocessor."""
    x, length = normal(8, 550_000), 550_000
    assert launch_for([Axis(length, 1)], [Axis(8, length)], 0, 4, 108).blocks == 4 * 108 // 8
    a100, h100 = (run_node("ReduceSum", [x], [[1]], name) for name in ("torch-a100", H100))
    assert (a100 != h100).any()
    for sums in a100, h100:
        np.testing.assert_allclose(sums.ravel(), x.sum(1, dtype=np.float64), atol=0.01)


@pytest.mark.parametrize("number", [0.013, 3, -0.0, math.inf])
def test_a_python_number_is_inverted_in_float64(number):
    x = normal(200)
    expected = x * f32(1 / number if number else -math.inf)
    assert_same(through_torch(lambda x: x / number, [x], H100), expected)
    assert_same(fl.ops.div(x, number, profile=H100), expected)


def test_each_divisor_has_its_own_reciprocal():
    x = normal(200)
    assert f32(1 / 0.013) != 1 / f32(0.013)
    with fl_torch.emulate(H100):
        quotients = [torch.from_numpy(x) / number for number in (0.7, 0.013)]
    assert_same(np.stack(quotients), [x * f32(1 / 0.7), x * f32(1 / 0.013)])


def test_in_onnx_a_divisor_without_axes_is_a_number():
    x = normal(200)
    assert_same(run_node("Div", [x], [f32(7)], H100), x * (1 / f32(7)))
    assert_same(run_node("Div", [x], [np.float32([7])], H100), x / f32(7))


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div"])
def test_a_tensor_without_axes_lies_on_the_gpu(op):
    """So the kernel loads it in the other one's dtype, and does not invert it."""
    x, y = normal(200).astype(ml_dtypes.bfloat16), np.array(1.2345, np.float32)
    expected = getattr(torch, op)(torch.from_numpy(x.astype(np.float32)), torch.tensor(1.234375))
    assert_same(through_torch(getattr(torch, op), [x, y], H100), expected.bfloat16().float())


def test_exp2_reaches_the_subnormals():
    x = np.float32([-149, -140, -126, -0.5, 0, 10.25, 127])
    np.testing.assert_allclose(through_torch(torch.exp2, [x], H100), 2.0**x, rtol=3e-7)


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_large_angles_of_every_exponent(function):
    x = np.ldexp(np.float32(normal(3000) % 1 + 1), np.arange(3000) % 112 + 16) * [[1], [-1]]
    exact = function(torch.from_numpy(x.astype(np.float64))).numpy()
    np.testing.assert_allclose(through_torch(function, [np.float32(x)], H100), exact, rtol=3e-7)


def test_a_plan_is_for_one_alignment():
    x = torch.from_numpy(normal(4, 1001))
    with fl_torch.emulate(H100):
        rows = [row.sum() for row in x]
    for row, total in zip(x, rows, strict=True):
        with fl_torch.emulate(H100):
            assert row.sum() == total
    with fl_torch.emulate(H100):
        assert rows != [row.clone().sum() for row in x]


def test_a_converted_model_says_that_it_lacks_the_fused_alpha():
    x = torch.from_numpy(normal(8))
    model = fl_torch.to_onnx(lambda x: x.add(x, alpha=0.3), (x,))
    with pytest.warns(UndescribedKernelWarning, match="aten.add"):
        fl.Session(model, profile=H100).run(None, {model.graph.input[0].name: x.numpy()})


@pytest.mark.parametrize("text", ["[", "[]", '{"arguments": [[]]}', '{"result": "bf15"}'])
def test_damaged_metadata_is_refused(text):
    model = model_of("Exp", [normal(2)])
    onnx.helper.set_metadata_props(model.graph.node[0], {"fakelowp.call": text})
    with pytest.raises(ModelError, match=r"fakelowp\.call"):
        fl.Session(model, profile=H100)


@pytest.mark.parametrize(("kind", "dtype"), [("bert", torch.float16), ("llama", torch.bfloat16)])
def test_a_transformer_is_described_and_the_same_on_every_route(kind, dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=dtype)
    model.eval()
    ids = torch.randint(50, (2, 9))

    def forward(ids):
        return model(ids, use_cache=False).last_hidden_state

    results = []
    for backend in "native", "reference":
        with all_described(), torch.no_grad(), fl_torch.emulate(H100, strict=True, backend=backend):
            results.append(forward(ids))
    with all_described(), torch.no_grad():
        results.append(compiled(forward, H100)(ids))
    for y in results[1:]:
        assert_same(y.float(), results[0].float())
