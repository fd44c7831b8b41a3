import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import f32, mlp, normal, op_types, parse

X = {"x": normal(3, 24)}
DIAMOND = parse(
    """(float[3, 1, 1] x) => (float[3, 1, 1] y) <float[3, 1, 1] b> {
        a = Exp(x) b = com.microsoft.Inverse(a) c = Tanh(a) y = Add(b, c) }""",
    domains=["com.microsoft"],
)


def run(model, feeds=X, **options):
    return fl.Session(model, **options).run(None, feeds)[0]


def attribute(model, name):
    return next(a for a in model.graph.node[0].attribute if a.name == name)


def test_a_supported_model_becomes_one_node_and_is_left_alone():
    model = mlp()
    offloaded = fl.offload(model, strict=True)
    onnx.checker.check_model(offloaded, full_check=True)
    assert [(n.domain, n.op_type) for n in offloaded.graph.node] == [("ai.fakelowp", "Onnxifi")]
    assert model == mlp()
    assert_same_bits(run(offloaded), run(model))


@pytest.mark.parametrize("external", [False, True])
def test_settings_survive_saving_and_can_be_overridden(external, tmp_path):
    profile = fl.Profile("mine", "bf16", fl.Chain("e5m2"))
    offloaded = fl.offload(mlp(), profile=profile, backend="reference", keep_fp32=["Gemm"])
    onnx.save(offloaded, path := tmp_path / "m.onnx", save_as_external_data=external)
    assert fl.Session(path).fp32_nodes == ("y",)
    assert_same_bits(run(path), run(mlp(), profile=profile, keep_fp32=["y"]))
    assert not fl.compare(run(path), run(mlp(), profile=profile)).ok
    assert_same_bits(run(path, profile="fp32"), run(mlp(), profile="fp32"))
    assert_same_bits(run(path, keep_fp32=["h"]), run(mlp(), profile=profile, keep_fp32=["h"]))
    assert_same_bits(run(fl.offload(path)), run(mlp()))


def test_an_unsupported_node_splits_the_graph_without_a_cycle():
    with pytest.warns(
        fl.HostFallbackWarning, match="'b' .*Inverse.: the operator is not implemented"
    ):
        offloaded = fl.offload(DIAMOND)
    onnx.checker.check_model(offloaded, full_check=True)
    assert op_types(offloaded) == ["Onnxifi", "Inverse", "Onnxifi"]
    assert list(json.loads(offloaded.metadata_props[0].value)) == ["b"]
    with pytest.warns(fl.HostFallbackWarning):
        session = fl.Session(offloaded)
    assert [node.name for node in session.host_nodes] == ["b"]
    x = normal(3, 1, 1)
    a = np.exp(x.astype(np.float16), dtype=np.float32)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], 1 / a + np.tanh(a), rtol=2e-3)


@pytest.mark.parametrize("make", [fl.offload, fl.Session])
def test_strict_refuses_the_host(make):
    with pytest.raises(ValueError, match=r"strict=True.*'b' .*Inverse."):
        make(DIAMOND, strict=True)


def test_an_unimplemented_attribute_is_unsupported_not_ignored():
    model = parse(
        "(float[3, 24] x) => (y) { y = LayerNormalization<stash_type = 11>(x, s) }", s=normal(24)
    )
    with pytest.raises(ValueError, match="stash_type=11 is not implemented"):
        fl.offload(model, strict=True)


@pytest.mark.parametrize(
    ("block_list", "expected"),
    [
        (["r"], ["Onnxifi", "Relu", "Onnxifi"]),
        (["MatMul", "Conv"], ["MatMul", "Onnxifi"]),
        (["h", "r", "y"], ["MatMul", "Relu", "Gemm"]),
    ],
)
def test_blocked_nodes_run_on_the_host_in_float32(block_list, expected):
    offloaded = fl.offload(mlp(), block_list=block_list)
    assert op_types(offloaded) == expected
    assert {node.reason for node in fl.Session(offloaded).host_nodes} == {"it is in block_list"}
    assert_same_bits(run(offloaded), run(mlp(), keep_fp32=block_list))


@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.integers(0, 99), st.booleans()), min_size=1, max_size=12
    )
)
def test_any_graph_gets_the_fewest_regions_possible(plan):
    lines, blocked, regions_before = [], [], [0]
    for i, (left, right, block) in enumerate(plan, 1):
        lines.append(f"v{i} = Add(v{left % i}, v{right % i})")
        blocked += [f"v{i}"] * block
        # A path needs a new region each time that it comes back from the host.
        regions_before.append(
            max(
                regions_before[j] + (not block and (j == 0 or f"v{j}" in blocked))
                for j in (left % i, right % i)
            )
        )
    outputs = ", ".join(f"float[9] v{i + 1}" for i in range(len(plan)))
    model = parse(f"(float[9] v0) => ({outputs}) {{ {' '.join(lines)} }}")
    offloaded = fl.offload(model, block_list=blocked)
    onnx.checker.check_model(offloaded)
    assert op_types(offloaded).count("Onnxifi") == max(regions_before)
    feeds = {"v0": normal(9)}
    assert_same_bits(
        fl.Session(offloaded).run(None, feeds),
        fl.Session(model, keep_fp32=blocked).run(None, feeds),
    )


def test_merged_models_keep_their_own_profiles():
    first = fl.offload(parse("(float[1] x) => (float[1] y) { t = Abs(x) y = Neg(t) }"))
    second = fl.offload(
        parse("(float[1] u) => (float[1] v) { t = Abs(u) v = Neg(t) }"), profile="bf16-acc32"
    )
    merged = onnx.compose.merge_models(first, second, [], prefix1="a/", prefix2="b/")
    results = fl.Session(merged).run(None, {"a/x": f32(1.001), "b/u": f32(1.001)})
    assert [y.item() for y in results] == [-1 - 2**-10, -1]


def test_a_newer_or_damaged_node_is_refused():
    offloaded = fl.offload(mlp())
    attribute(offloaded, "profile").name = "other"
    with pytest.raises(ValueError, match=r"'Onnxifi_0'.*damaged attribute .'profile'"):
        fl.Session(offloaded)
    attribute(offloaded, "format_version").i = 2
    with pytest.raises(ValueError, match=r"format_version 2.*upgrade"):
        fl.Session(offloaded)


def test_a_misspelt_name_is_an_error():
    with pytest.raises(ValueError, match=r"keep_fp32: 'Matmul' .did you mean 'MatMul'"):
        fl.offload(mlp(), keep_fp32=["Matmul"])
