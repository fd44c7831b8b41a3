"""`emulate` as a block: what it covers, what it reports, and what it leaves behind."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import fakelowp as fl
from fakelowp.errors import Unsupported
from fakelowp.torch import compiled_graphs, emulate, to_onnx
from fakelowp.torch._private import dispatch_keys, mode_stack
from fakelowp.torch.aten.whole.replacements import REPLACEMENTS
from fakelowp.torch.eager.planning.weights import packed_weights

from support.pytorch import EMULATE, PROGRAMS, TORCH, assert_all_same_bits, compiled, tiny_llama

FP32, FP16, BF16 = 2049 + 8, 2048 + 8, 2048


def arithmetic():
    """One of the three numbers above."""
    return (torch.tensor([2049.0]) + torch.tensor([8.0])).item()


def state_of_pytorch():
    overridden = [
        (dispatch_keys.has_kernel(op.name(), "AutogradCPU"), set(op.py_kernels))
        for op in REPLACEMENTS
    ]
    flags = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled
    return (
        overridden,
        flags,
        is_in_torch_dispatch_mode(),
        mode_stack.active_modes(),
        len(packed_weights),
        arithmetic(),
    )


def test_blocks_nest_and_are_undone_even_by_an_exception():
    before, layer = state_of_pytorch(), nn.Linear(64, 64)

    def fail():
        with emulate("bf16-acc32"), torch.no_grad():
            layer(torch.ones(1, 64))
            raise KeyError(arithmetic())

    with emulate("fp16-acc32") as outer:
        assert arithmetic() == FP16
        with pytest.raises(KeyError, match=str(BF16)):
            fail()
        with emulate("h100"):
            assert arithmetic() == FP32
            assert torch.full((1,), -1e30).item() == np.float32(-1e30)
        assert arithmetic() == FP16
    assert state_of_pytorch() == before
    with pytest.raises(KeyError):
        fail()
    assert state_of_pytorch() == before
    assert outer.host == {}


def test_it_decorates_a_function():
    decorated = emulate("bf16-acc32")(arithmetic)
    assert [decorated(), decorated(), arithmetic()] == [BF16, BF16, FP32]


def test_each_thread_has_its_own_arithmetic():
    x, together = torch.randn(4, 50), Barrier(3, timeout=60)

    def work():
        return arithmetic(), F.rms_norm(x, (50,)).tolist()

    def beside_the_others(route, profile):
        with route.using(profile):
            together.wait()
            result = work()
            together.wait()
        return result

    jobs = (EMULATE, "fp16-acc32"), (EMULATE, "bf16-acc32"), (TORCH, "")
    before, expected = state_of_pytorch(), []
    for route, profile in jobs:
        with route.using(profile):
            expected.append(work())
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(beside_the_others, *zip(*jobs, strict=True))) == expected
    assert [number for number, _ in expected] == [FP16, BF16, FP32]
    assert state_of_pytorch() == before
    assert (
        torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(x[0, 0] * 0)
        == 1
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_pytorch_in_every_mode(name):
    x = torch.randn(2, 4, 6, 6, requires_grad=True)
    actual, expected = (r.run("h100", PROGRAMS[name], x, backward=True) for r in (EMULATE, TORCH))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_stride=True)
    cast = EMULATE.run("bf16-acc32", PROGRAMS[name], x)
    with emulate("bf16-acc32", strict=True), torch.inference_mode():
        inferred = PROGRAMS[name](x.detach().clone())
    assert_all_same_bits([inferred], cast)


def test_the_reference_kernels_give_the_same_bits():
    model = nn.Sequential(nn.Linear(64, 64), nn.RMSNorm(64), nn.GELU()).half()
    x = torch.randn(2, 64).half()
    assert_all_same_bits(
        *(EMULATE.run("h100", model, x, backend=b) for b in ("reference", "native"))
    )


def test_hooks_see_emulated_values_and_are_emulated():
    layer, seen = nn.Linear(1, 1, bias=False), []
    nn.init.constant_(layer.weight, 2049)
    layer.register_forward_hook(lambda module, inputs, y: seen.extend([y.item(), arithmetic()]))
    layer.register_full_backward_hook(lambda module, to_x, to_y: seen.append(to_x[0].item()))
    layer.weight.register_hook(lambda gradient: gradient * 2049)
    with emulate("bf16-acc32"):
        layer(torch.ones(1, 1, requires_grad=True)).backward()
    assert [*seen, layer.weight.grad.item()] == [BF16] * 4


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"do_sample": True, "top_p": 0.9, "temperature": 0.7}],
    ids=str,
)
def test_generate(options):
    model, tokens = tiny_llama(), torch.tensor([[0, 9, 27], [5, 7, 11]])

    def generate():
        return model.generate(
            tokens, attention_mask=tokens > 0, max_new_tokens=4, use_cache=True, **options
        )

    assert_all_same_bits(*(route.run("h100", generate) for route in (EMULATE, TORCH)))


def test_what_is_not_emulated_is_counted_with_its_share():
    x = torch.eye(4)
    with warnings.catch_warnings(record=True, action="always") as seen, emulate("h100") as run:
        assert (run.host, run.coverage) == ({}, 1)
        for _ in range(2):
            torch.linalg.inv(x @ x @ x @ x)
        x.long().cumprod(0).bitwise_xor(1)
    assert (run.host, run.coverage) == ({"aten.linalg_inv_ex.default": 2}, 0.75)
    assert run.host_shares == {"aten.linalg_inv_ex.default": 0.25}
    assert "75.0% of the multiply-adds" in str(run)
    assert [(w.category, w.filename) for w in seen] == [(fl.HostFallbackWarning, __file__)]


@pytest.mark.parametrize(
    "escape",
    [
        lambda x: x.lgamma_(),
        lambda x: x.long().lgamma(),
        lambda x: x.to(torch.complex64) * 2,
        lambda x: x.to_sparse() @ x,
        lambda x: x.double().exp(),
    ],
)
def test_strict_refuses_before_anything_is_written(escape):
    x = torch.full((2, 2), 3.0)
    with pytest.raises(Unsupported, match="strict=True"), emulate("h100", strict=True):
        escape(x)
    assert (x == 3).all()


def test_memory_that_numpy_shares_is_never_packed():
    values, x = np.zeros((64, 64), np.float32), torch.ones(1, 64)
    matrix = torch.from_numpy(values)
    with emulate("h100"):
        for count in range(4):
            values[1, 1] = count
            assert (x @ matrix)[0, 1] == count


def test_a_write_between_blocks_counts():
    layer, x = nn.Linear(64, 64, bias=False).requires_grad_(False), torch.eye(64)
    for value in 1, 2:
        layer.weight.data[1, 1] = value
        with emulate("h100"), torch.no_grad():
            assert layer(x)[1, 1] == value


def test_other_modes_and_devices_work_inside():
    x = torch.ones(3, 3)
    with emulate("bf16-acc32", strict=True):
        with FlopCounterMode(display=False) as counter:
            assert (x @ (x * 2049))[0, 0] == 3 * BF16
        assert (x.to("meta") @ x.to("meta")).is_meta
        assert torch.vmap(lambda row: F.rms_norm(row, (3,)) * 2049)(x)[0, 0] == BF16
    assert counter.get_total_flops() == 54


def test_compiled_functions_inside():
    def add(x):
        return x + 8

    x = torch.tensor([2049.0])
    with emulate("bf16-acc32"):
        assert torch.compile(lambda x: x + 8, backend="aot_eager")(x).item() == BF16
        assert (
            torch.compile(add, backend="fakelowp", options={"profile": "fp16-acc32"})(x).item()
            == FP16
        )
        assert compiled(add, "fp16-acc32")(x).item() == FP16
    assert len(compiled_graphs()) >= 1
    assert torch.compile(add, backend="aot_eager")(x).item() == FP32


def test_exporting_inside():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4)), torch.randn(1, 4)
    with emulate("bf16-acc32", strict=True):
        converted, program = to_onnx(model, x), torch.export.export(model, (x,))
    assert converted == to_onnx(model, x)
    assert program.module()(x).equal(model(x))


def test_a_subnormal_number_survives_a_caller_that_flushes():
    expected = torch.ones(1) * 1e-40
    torch.set_flush_denormal(True)
    try:
        actual = EMULATE.run("h100", lambda x: x * 1e-40, torch.ones(1))
    finally:
        torch.set_flush_denormal(False)
    assert_all_same_bits(actual, [expected])


def test_bad_arguments_are_refused_on_entry():
    before = state_of_pytorch()
    for arguments in {"profile": "h10O"}, {"profile": "h100", "backend": "nativ"}:
        with pytest.raises(ValueError, match="unknown"), emulate(**arguments):
            pass
    assert state_of_pytorch() == before
