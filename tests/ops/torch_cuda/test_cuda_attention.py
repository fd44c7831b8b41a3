"""Attention under `torch-a100` and `torch-h100`.

`interpreted_attention.json` has digests of what PyTorch 2.14.1's machine code, interpreted, gives
for the last head of each case. They need NVIDIA's table. The models of
`support.torch_cuda.attention` equal them, and check everything else with any table.
"""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import fakelowp as fl
from fakelowp.errors import UndescribedKernelWarning
from fakelowp.ops.devices.torch_cuda.attention.flash import count_splits

from support.torch_cuda import attention as model
from support.torch_cuda.attention import CASES, DTYPES, Case, digest
from support.torch_cuda.routes import all_described, as_tensor, assert_same
from support.vectors import recorded

INTERPRETED = json.loads(Path(__file__).with_name("interpreted_attention.json").read_text())
SLOTS = "q", "k", "v", "mask", "past_key", "past_value", "lengths"

pytestmark = pytest.mark.filterwarnings("ignore::fakelowp.errors.UndescribedKernelWarning")


def session_for(feeds, profile, backend="native", **attributes):
    def info(name, x, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    names = [name if name in feeds else "" for name in SLOTS]
    node = helper.make_node("Attention", names, ["y"], **attributes)
    inputs = [info(name, x, x.shape) for name, x in feeds.items()]
    graph = helper.make_graph([node], "g", inputs, [info("y", feeds["q"], None)])
    onnx_model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)])
    return fl.Session(onnx_model, profile=profile, backend=backend, strict=True)


def run(feeds, profile, backend="native", **attributes):
    """The native kernels run it node by node, then plan it, and then replay the plan."""
    session = session_for(feeds, profile, backend, **attributes)
    first, *others = (session.run(None, feeds)[0] for _ in range(1 + 2 * (backend == "native")))
    for y in others:
        assert_same(y, first)
    return first


def node_of(case):
    q, k, v, mask = case.inputs()
    feeds = {"q": q, "k": k, "v": v} | ({} if mask is None else {"mask": mask})
    if case.hides == "past":
        past = case.keys - case.queries
        feeds["past_key"], feeds["k"] = np.split(k, [past], 2)
        feeds["past_value"], feeds["v"] = np.split(v, [past], 2)
    return feeds, {"is_causal": int(case.hides in ("causal", "past"))}


def run_case(case, backend="native"):
    feeds, attributes = node_of(case)
    return run(feeds, case.profile, backend, **attributes)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_the_interpreted_kernels(case, real_mufu):
    y, logs = case.of_head(case.batch - 1, case.heads - 1, model.flash, model.efficient)
    stored = y.astype(DTYPES[case.format])
    assert {"y": digest(stored), "log_sum_exp": digest(logs)} == INTERPRETED[str(case)]
    assert digest(run_case(case)[-1, -1]) == INTERPRETED[str(case)]["y"]


@pytest.mark.parametrize("path", recorded("torch-cuda/reduce_attention_*.npz"))
@pytest.mark.parametrize("name", ["fa40", "fa300", "fa_causal300"])
def test_equals_the_recorded_vectors(path, name, real_mufu):
    """They are of the kernel without splits, which 300 keys take only if they fill the GPU."""
    gpu, causal = {"sm80": "a100", "sm90": "h100"}[path.stem[-4:]], "causal" in name
    with np.load(path) as vectors:
        q, k, v, y, logs = (vectors[f"{name}.{part}"] for part in ("q", "k", "v", "y", "lse"))
    feeds = {
        slot: np.broadcast_to(x.astype(DTYPES["bf16"]), (1, 43, *x.shape))
        for slot, x in zip("qkv", (q, k, v), strict=True)
    }
    session = session_for(feeds, f"torch-{gpu}", is_causal=int(causal))
    assert_same(session.run(None, feeds)[0], np.broadcast_to(y, feeds["q"].shape))
    assert_same(model.flash(gpu, "bf16", q, k, v, 0.125, causal, 1)[1], logs)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_the_model_before_it_stores(case, synthetic_mufu):
    """16 bits would hide most faults, such as a sum in another order."""
    unit = fl.get_profile(f"{case.gpu}-{case.format}").unit
    profile = fl.Profile("unstored", "fp32", unit, operators=case.profile)
    feeds, attributes = node_of(case)
    wide = {name: x if x.dtype == bool else x.astype(np.float32) for name, x in feeds.items()}
    y, heads = run(wide, profile, **attributes), list(np.ndindex(case.batch, case.heads))
    for head in heads[:: len(heads) // 10 + 1]:
        assert_same(y[head], case.of_head(*head, model.flash, model.efficient)[0])


@pytest.mark.parametrize("case", [c for c in CASES if c.keys * c.size < 10_000], ids=str)
def test_the_reference_kernels_agree(case, synthetic_mufu):
    assert_same(run_case(case, "reference"), run_case(case))


@pytest.mark.parametrize("case", [c for c in CASES if c.hides != "past"][::2], ids=str)
def test_through_pytorch(case, synthetic_mufu):
    torch = pytest.importorskip("torch")
    from fakelowp.torch import emulate

    *qkv, mask = case.inputs()
    # Laid out as a model's projections are.
    q, k, v = (as_tensor(x).transpose(1, 2).contiguous().transpose(1, 2) for x in qkv)
    mask = mask if mask is None else as_tensor(mask)
    with emulate(case.profile, strict=True):
        y = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=case.hides == "causal", enable_gqa=True
        )
    assert_same(y.float().numpy(), run_case(case))


@pytest.mark.parametrize("case", [CASES[1], CASES[7], CASES[20]], ids=str)
def test_compiled_and_exported(case, synthetic_mufu):
    torch = pytest.importorskip("torch")
    from fakelowp.torch import to_onnx

    class Attend(torch.nn.Module):
        def forward(self, *inputs):
            return torch.nn.functional.scaled_dot_product_attention(
                *inputs, is_causal=case.hides == "causal", enable_gqa=True
            )

    inputs = [x for x in case.inputs() if x is not None]
    tensors, expected = tuple(map(as_tensor, inputs)), run_case(case)
    torch.compiler.reset()
    compiled = torch.compile(Attend(), backend="fakelowp", options={"profile": case.profile})
    assert_same(compiled(*tensors).float().numpy(), expected)
    exported = to_onnx(Attend(), tensors)
    feeds = {x.name: given for x, given in zip(exported.graph.input, inputs, strict=True)}
    assert_same(fl.Session(exported, profile=case.profile).run(None, feeds)[0], expected)


def test_heads_may_lie_side_by_side(synthetic_mufu):
    def merged(x):
        return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)

    case = Case("h100", "fp16", 6, 2, 3, 300, 16, 2, "past", batch=2)
    feeds, attributes = node_of(case)
    feeds |= {name: merged(feeds[name]) for name in "qkv"}
    y = run(feeds, case.profile, q_num_heads=6, kv_num_heads=2, **attributes)
    assert_same(y, merged(case.modelled().astype(np.float16)))


@pytest.mark.parametrize("hides", ["", "causal", "float"])
def test_blocks_of_heads_change_nothing(hides, synthetic_mufu, monkeypatch):
    case = Case("h100", "fp16", 4, 2, 270, 270, 8, 2, hides, batch=2)
    whole = run_case(case)
    monkeypatch.setattr("fakelowp.ops.devices.torch_cuda.attention.tiles.SCORES_AT_ONCE", 1 << 14)
    assert_same(run_case(case), whole)


def test_windows_and_lengths_are_masks(synthetic_mufu):
    q, k, v, _ = Case("a100", "fp16", 2, 2, 70, 90, 16, 0, batch=2).inputs()
    feeds, lengths = {"q": q, "k": k, "v": v}, np.array([90, 75])
    gap = (np.arange(70)[:, None] + lengths.reshape(2, 1, 1, 1) - 70) - np.arange(90)
    y = run(feeds | {"lengths": lengths}, "torch-a100", is_causal=1)
    assert_same(y, run(feeds | {"mask": gap >= 0}, "torch-a100"))


def test_a_hidden_infinity_reaches_only_the_blocks_that_read_it(synthetic_mufu):
    feeds, attributes = node_of(Case("h100", "fp16", 1, 1, 200, 200, 8, 1, "causal"))
    feeds["v"] = np.where(np.arange(200)[:, None] == 199, np.float16("inf"), feeds["v"])
    y = run(feeds, "torch-h100", **attributes)[0, 0]
    assert np.isfinite(y[:128]).all()
    assert np.isnan(y[128:199]).all()


@pytest.mark.parametrize(("finite_keys", "is_nan"), [(256, False), (128, True)])
def test_two_tiles_of_minus_infinity_give_nan(finite_keys, is_nan, synthetic_mufu):
    """Without splits, it visits keys 256 to 299 first, and allows for -inf only among those."""
    _, k, v, _ = Case("h100", "fp16", 1, 1, 1, 300, 8, 1).inputs()
    k = np.where(np.arange(300)[:, None] < finite_keys, k, -np.inf)
    feeds = {"q": np.ones((1, 1, 1, 8), np.float16), "k": k, "v": v}
    y = run({name: x.repeat(212, 0) for name, x in feeds.items()}, "torch-h100")
    assert np.isnan(y).all() if is_nan else np.isfinite(y).all()


def test_rules_that_split_products_do_not_reach_it(synthetic_mufu):
    case = Case("h100", "fp16", 1, 1, 30, 200, 64, 1)
    split = replace(fl.get_profile(case.profile), split_k=2, split_k_tile=16)
    assert_same(run(node_of(case)[0], split), run_case(case))


# From the compiled function in PyTorch's library, called on the host.
@pytest.mark.parametrize(
    ("blocks", "tiles", "on_108", "on_132"),
    [
        (3, 1, 1, 1),
        (3, 8, 8, 8),
        (1, 500, 125, 125),
        (3, 128, 64, 64),
        (9, 33, 17, 17),
        (32, 64, 6, 7),
        (72, 2, 2, 2),
        (120, 7, 3, 2),
        (172, 64, 5, 3),
        (173, 64, 1, 3),
        (211, 64, 1, 5),
        (212, 64, 1, 1),
    ],
)
def test_number_of_splits(blocks, tiles, on_108, on_132):
    assert [count_splits(blocks, tiles, count) for count in (108, 132)] == [on_108, on_132]


@pytest.mark.parametrize(
    ("case", "dtype", "attributes", "reason"),
    [
        (Case("a100", "fp16", 1, 1, 4, 4, 8, 0), np.float32, {}, "in fp32"),
        (Case("a100", "fp16", 1, 1, 4, 4, 8, 0), None, {"softcap": 2.0}, "soft cap"),
        (Case("a100", "fp16", 1, 1, 4, 4, 8, 0), None, {"scale": -1.0}, "not positive"),
        (Case("a100", "fp16", 1, 1, 4, 4, 12, 0, "bool"), None, {}, "8 does not divide"),
        (Case("h100", "fp16", 1, 1, 4, 4, 8, 0, "bool"), None, {}, "cuDNN"),
    ],
)
def test_other_kernels_are_reported(case, dtype, attributes, reason, synthetic_mufu):
    feeds = {name: x.astype(dtype or x.dtype) for name, x in node_of(case)[0].items()}
    session = session_for(feeds, case.profile, **attributes)
    with pytest.warns(UndescribedKernelWarning, match=reason):
        (y,) = session.run(None, feeds)
    assert len(session.undescribed) == 1
    np.testing.assert_allclose(y, run(feeds, case.gpu, **attributes), atol=4e-3)


@pytest.mark.parametrize(
    "case", [CASES[0], Case("a100", "bf16", 1, 1, 4, 4, 8, 0, "bool")], ids=str
)
def test_described_kernels_are_not_reported(case, synthetic_mufu):
    with all_described():
        run_case(case)


@pytest.mark.parametrize("form", ["three axes", "dropout", "shared batch", "strided heads"])
def test_forms_without_a_fused_kernel_are_reported(form, synthetic_mufu):
    torch = pytest.importorskip("torch")
    from fakelowp.torch import emulate

    x = torch.ones(2, 2, 8, 8, dtype=torch.bfloat16)
    q, k = {"three axes": (x[0], x[0]), "shared batch": (x, x[:1]), "strided heads": (x, x.mT)}.get(
        form, (x, x)
    )
    with pytest.warns(UndescribedKernelWarning, match="attention"), emulate("torch-h100"):
        torch.nn.functional.scaled_dot_product_attention(
            q, k, k, dropout_p=0.5 * (form == "dropout")
        )


@pytest.mark.parametrize("shape", [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
def test_nothing_to_attend_to(shape, synthetic_mufu):
    batch, queries, keys = shape
    q, k = (np.ones((batch, 2, n, 8), np.float16) for n in (queries, keys))
    assert_same(run({"q": q, "k": k, "v": k}, "torch-h100"), np.zeros_like(q))


def test_the_scores_never_exist_all_at_once(synthetic_mufu):
    feeds, _ = node_of(Case("h100", "bf16", 1, 1, 4096, 2048, 8, 1))
    session = session_for(feeds, "torch-h100")
    tracemalloc.start()
    try:
        session.run(None, feeds)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4096 * 2048 * 4 / 4
