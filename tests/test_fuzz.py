"""Damaged files either work or are refused with one of the documented errors.

The runs are seeded. For a longer one, pass `--fuzz 20000`.
"""

import copy
import ctypes
import hashlib
import io
import json
import math
import shutil
import tomllib
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import tomli_w
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp._files import write_atomically
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.devices.mufu.files import current_table
from fakelowp.arithmetic.formats import BF16
from fakelowp.arithmetic.formula_text import FUNCTION_NAMES, PRIMITIVES
from fakelowp.arithmetic.orders import ORDER_KINDS
from fakelowp.arithmetic.per_node.selectors import NodeLabels, Sizes, get_select
from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.arithmetic.quantization.recipes import RECIPES
from fakelowp.arithmetic.quantization.scalings import EXTREMES
from fakelowp.arithmetic.unit_text import unit_to_text
from fakelowp.arithmetic.units import UNIT_FAMILIES
from fakelowp.caffe2 import load_net, to_onnx
from fakelowp.caffe2._engine.operators.definitions import DEFINITIONS
from fakelowp.caffe2.python import workspace
from fakelowp.caffe2.python.onnx.onnxifi import onnxifi_caffe2_net
from fakelowp.errors import (
    FakelowpError,
    InputError,
    MufuTableError,
    ProfileError,
    UnknownNameError,
)
from fakelowp.graph.io.tensors.tensor_files import read_arrays
from fakelowp.testing import Golden, assert_same_bits
from fakelowp.testing.capture.recording import RecordedCase, Recording
from fakelowp.testing.capture.replay import replay
from fakelowp.testing.golden import GoldenFileError

from support import c_library as c
from support.caffe2 import feed, net, op
from support.fuzzing import (
    INTEGERS,
    JSON,
    WORDS,
    damaged,
    joined,
    may_refuse,
    with_one_field_changed,
    with_one_value_changed,
)
from support.models import normal, parse
from support.mufu import synthetic_table

pytestmark = pytest.mark.filterwarnings(
    "ignore::fakelowp.HostFallbackWarning",
    "ignore::fakelowp.errors.UnmatchedRuleWarning",
    "ignore::fakelowp.errors.DequantizedRecipeWarning",
)

MODEL = parse(
    "(float[n, 3] x) => (y) { h = Gemm<alpha = 2.0>(x, w) s = Softmax<axis = 1>(h) y = Atan(s) }",
    w=normal(3, 2),
)
FEEDS = {"x": normal(2, 3)}


@pytest.fixture
def fuzz(request):
    """Runs the function that it decorates on hypothesis's `data`; a costly one less often."""

    def run(check, cost=1):
        examples = max(request.config.getoption("--fuzz") // cost, 1)
        settings(max_examples=examples)(given(st.data())(check))()

    return run


@pytest.mark.filterwarnings("ignore::fakelowp.errors.UndescribedKernelWarning")
def test_profiles(fuzz, tmp_path):
    originals = [profile_to_toml(profile).splitlines() for profile in PROFILES.values()]
    a, path = normal(5, 37), tmp_path / "p.toml"
    tables = st.builds("{{ exponent_bits = {}, mantissa_bits = {} }}".format, INTEGERS, INTEGERS)

    @fuzz
    def _(data):
        lines = list(data.draw(st.sampled_from(originals)))
        for index in data.draw(st.lists(st.sampled_from(range(len(lines))), max_size=2)):
            value = data.draw(INTEGERS | tables | JSON.map(json.dumps))
            lines[index] = f"{lines[index].partition(' ')[0]} = {value}"
        content = "\n".join(lines).encode()
        path.write_bytes(damaged(data, content) if data.draw(st.integers(0, 3)) == 3 else content)
        try:
            profile = fl.get_profile(path)
        except ProfileError as error:
            assert "p.toml" in str(error)  # noqa: PT017
            return
        assert profile_from_toml(profile_to_toml(profile)) == profile
        assert_same_bits(
            fl.matmul(a, a.T, profile=profile),
            fl.matmul(a, a.T, profile=profile, backend="reference"),
        )


EVERY_FIELD = Path(__file__).with_name("support") / "every_field.toml"
KEYS = sorted(
    {
        field.name
        for record in (
            *(fl.Profile, fl.Rule, fl.Select, fl.Format, fl.Recipe, fl.Scaling, fl.Attention),
            *(fl.Table, *ORDER_KINDS.values(), *UNIT_FAMILIES.values()),
        )
        for field in fields(record)
    }
)
TOML = st.recursive(
    st.booleans() | INTEGERS | st.floats() | st.dates() | WORDS | st.sampled_from(sorted(RECIPES)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=3,
)
LAYER = parse(
    """(float[1, 1, 3, 20] x) => (y, total) {
        quantised = MatMul(x, w)  plain = MatMul(quantised, w)  t = Tanh(plain)
        n = LayerNormalization(t, gain)  y = Attention(n, n, t)  total = ReduceSum(t) }""",
    opset=23,
    w=normal(20, 20) / 4,
    gain=normal(20),
)


def assert_usable(profile):
    """What was accepted can be saved, and gives the same bits on both sets of kernels."""
    assert profile_from_toml(profile_to_toml(profile)) == profile
    feeds = {"x": normal(1, 1, 3, 20)}
    with may_refuse(FakelowpError):
        found = fl.Session(LAYER, profile=profile).run(None, feeds)
        wanted = fl.Session(LAYER, profile=profile, backend="reference").run(None, feeds)
        for pair in zip(found, wanted, strict=True):
            assert_same_bits(*pair)


def test_profiles_with_every_field(fuzz):
    original = tomllib.loads(EVERY_FIELD.read_text())
    assert not fl.Session(LAYER, profile=EVERY_FIELD, strict=True).unmatched_rules

    def check(data):
        text = tomli_w.dumps(with_one_value_changed(data, original, TOML, KEYS))
        try:
            profile = profile_from_toml(text)
        except ProfileError:
            return
        assert_usable(profile)

    fuzz(check, cost=3)


@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("[functions.tanh]\nsteps = [{}]", ["x"]),
        ("[recipe]\nname = 'r'\nweights = {{element = 'int4', block = 8, steps = [{}]}}", EXTREMES),
    ],
    ids=["function", "scaling"],
)
def test_steps(fuzz, template, names):
    calls = st.sampled_from([*PRIMITIVES, *FUNCTION_NAMES, "round", "stored", "table"])
    expressions = st.recursive(
        st.sampled_from([*names, *names, "0", "-1.5", "1e39", "1e999", "nan", "'bf16'", "9" * 400]),
        lambda inner: (
            st.builds("({} {} {})".format, inner, st.sampled_from([*"+-*/<%", "=="]), inner)
            | st.builds("{}({})".format, calls, st.lists(inner, max_size=3).map(", ".join))
        ),
        max_leaves=4,
    )
    targets = st.sampled_from(["zero", "divisor", "multiplier", "tensor_scale", *names])

    def check(data):
        assigned = [*data.draw(st.lists(targets, max_size=1)), "scale"]
        steps = ", ".join(f'"{name} = {data.draw(expressions)}"' for name in assigned)
        try:
            profile = profile_from_toml(
                profile_to_toml(PROFILES["fp16-acc32"]) + template.format(steps)
            )
        except ProfileError:
            return
        assert_usable(profile)

    fuzz(check, cost=6)


def test_profile_names(fuzz, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EVERY_FIELD, "p.toml")
    bases = st.sampled_from([*PROFILES, "H100", "p.toml", "q.toml", "fp16", ".", "a" * 300])
    options = st.sampled_from([*RECIPES, "tf32", "TF32", "none", "p.toml"]) | st.text(max_size=2)

    @fuzz
    def _(data):
        base = data.draw(bases | st.text(max_size=3))
        name = "+".join([base, *data.draw(st.lists(options, max_size=3))])
        with may_refuse(UnknownNameError, OSError):
            profile = fl.get_profile(name)
            assert profile_from_toml(profile_to_toml(profile)) == profile


def test_selectors(fuzz):
    keys = st.sampled_from([field.name for field in fields(fl.Select)])
    values = joined([*"*#.,= (\\[h1", "..", "Gemm", "true", "forward", "nt", "bf16", "9" * 30])
    texts = st.lists(st.builds("{}={}".format, keys, values) | values, max_size=3).map(",".join)
    labels = NodeLabels("Gemm", "h", "layers.1.mlp", "aten.mm.default", layout="nt", weight=1)

    @fuzz
    def _(data):
        rule = tomli_w.dumps({"where": data.draw(texts), "sums": "halves"})
        try:
            profile = profile_from_toml(f"{profile_to_toml(PROFILES['ieee'])}[[rules]]\n{rule}")
        except ProfileError:
            return
        select = profile.rules[0].where
        again = get_select(str(select))  # Golden files keep a selector as text.
        assert again.matches(labels) == select.matches(labels)
        sizes = Sizes(1, 1, 1)
        assert again.matches_operands(BF16, sizes) == select.matches_operands(BF16, sizes)


def test_the_c_librarys_unit_text(fuzz):
    units = dict.fromkeys(x for p in PROFILES.values() for x in (p.unit, *p.scaled_units))
    units[fl.get_profile(EVERY_FIELD).unit] = None
    texts = ["b200-e4m3 scale=ue8m0 input_b=e5m2", "v100-fp16 output=fp16", "fp16-acc16"]
    originals = st.sampled_from(texts) | st.sampled_from(list(map(unit_to_text, units)))
    formats = st.builds("format({},{},ieee,{})".format, INTEGERS, INTEGERS, INTEGERS)

    @fuzz
    def _(data):
        words = data.draw(originals).split()
        index = data.draw(st.sampled_from(range(len(words))))
        if value := data.draw(st.none() | INTEGERS | WORDS | formats):
            words[index] = f"{words[index].partition('=')[0]}={value}"
        text = " ".join(words).encode()
        unit = ctypes.c_void_p()
        try:
            c.call("fl_unit_open", text if value else damaged(data, text), ctypes.byref(unit))
        except c.Refused as error:
            assert error.status in (c.ARGUMENT, c.NAME)  # noqa: PT017
            return
        zeros, result = np.zeros(70, np.uint32), np.ones(1, np.uint32)
        try:
            c.call("fl_dot", unit, ctypes.c_size_t(zeros.size), zeros, zeros, 0, result)
            assert result == 0
        except c.Refused as error:
            assert "needs scales" in str(error)  # noqa: PT017
        c.library().fl_unit_close(unit)


def test_mufu_tables(fuzz, mufu_cache):
    rows = synthetic_table().as_lists()
    mufu_cache.parent.mkdir()

    def check(data):
        if data.draw(st.booleans()):
            content = json.dumps(with_one_value_changed(data, rows)).encode()
        else:
            content = damaged(data, json.dumps(rows).encode())
        write_atomically(mufu_cache, content)
        with may_refuse(MufuTableError):
            assert current_table().as_lists().items() <= json.loads(content).items()

    fuzz(check, cost=2)


def with_its_manifest_changed(data, content):
    """A golden file, whose checksum is still right."""
    magic, manifest, _, payload = content.split(b"\n", 3)
    line = json.dumps(with_one_value_changed(data, json.loads(manifest))).encode()
    return b"\n".join([magic, line, hashlib.sha256(line + b"\n").hexdigest().encode(), payload])


def test_recordings_of_devices(fuzz, tmp_path):
    model, path = parse("(float[n, 3] x) => (y) { y = Add(x, x) }"), tmp_path / "chip.golden"
    case = RecordedCase("add", "float32", model.SerializeToString(), FEEDS, 2 * FEEDS["x"])
    original = Recording({"device": "Chip"}, "ieee", [case], omissions=["div"])
    original.save(path)
    content = path.read_bytes()
    assert replay(Recording.load(path)).ok

    @fuzz
    def _(data):
        if data.draw(st.booleans()):
            path.write_bytes(with_its_manifest_changed(data, content))
        else:
            program = with_one_field_changed(data, model).SerializeToString()
            replace(original, cases=[replace(case, program=program)]).save(path)
        with may_refuse(FakelowpError):
            assert "profile: " in str(recording := Recording.load(path))
            assert "against" in str(replay(recording))


def test_golden_manifests_whose_checksum_is_right(fuzz, tmp_path, cli):
    case, path = Golden.record(MODEL, FEEDS, keep_fp32=["h"]), tmp_path / "case.golden"
    content = case.to_bytes()

    @fuzz
    def _(data):
        path.write_bytes(with_its_manifest_changed(data, content))
        try:
            loaded = Golden.load(path)
        except GoldenFileError:
            assert cli("golden", "show", path)[0] == 2
            return
        assert cli("golden", "show", path)[0] in (0, 2)
        with may_refuse(FakelowpError):
            loaded.check()


@pytest.mark.parametrize("offloaded", [False, True])
def test_the_models_in_golden_files(fuzz, offloaded):
    model = fl.offload(MODEL, block_list=["Atan"]) if offloaded else MODEL
    case, program = Golden.record(model, FEEDS), model.SerializeToString()

    assert replace(case, program=program).check().ok

    @fuzz
    def _(data):
        with may_refuse(FakelowpError):
            replace(case, program=damaged(data, program)).check()


# The loop has two limits, so that no one change makes it endless.
FLOW = parse(
    """(float[2, 3] x, bool go) => (float[2, 3] y, rows, float[2, 3] sums) {
        z = If(go) <
            then_branch = a () => (float[2, 3] t) { t = Mul(x, w) },
            else_branch = b () => (float[2, 3] e) { e = Neg(x) }>
        y, rows = Loop(two, go, z) <
            body = c (int64 i, bool on, float[2, 3] v) => (bool still, float[2, 3] u, r) {
                still = Less(i, limit)  u = Add(v, x)  r = Relu(u) }>
        last, sums = Scan(w, y) <num_scan_inputs = 1, scan_input_axes = [0],
            body = d (float[3] s, float[3] row) => (float[3] n, float[3] o) {
                n = Add(s, row)  o = Identity(n) }> }""",
    w=normal(3),
    two=np.int64(2),
    limit=np.int64(2),
)


def with_metadata(model):
    """What the PyTorch front end says of a node."""
    labels = {
        "module": "layers.0",
        "aten": "aten.mm.default",
        "phase": "forward",
        "layout": "nt",
        "strides": "[[3, 1], [1, 3]]",
        "call": '{"arguments": ["float32", 1], "result": "fp32", "offset": 0, "shape": [2, 3]}',
        "within": '[["If", "z"]]',
        "weight": "right",
        "unrounded_inputs": "0",
        "unrounded_outputs": "0",
        "operand_dtype": "float16",
        "source": "model.py:3",
    }
    model = copy.deepcopy(model)
    for key, value in labels.items():
        model.graph.node[0].metadata_props.add(key=f"fakelowp.{key}", value=value)
    return model


@pytest.mark.filterwarnings("ignore:Ignoring unknown external data key")
@pytest.mark.parametrize("kind", ["control flow", "offloaded", "both", "metadata", "external"])
def test_models(fuzz, kind, tmp_path):
    model, feeds = (MODEL, FEEDS)
    if kind in ("control flow", "both"):
        model, feeds = FLOW, FEEDS | {"go": np.array(True)}
    if kind in ("offloaded", "both"):
        model = fl.offload(model, block_list=["Softmax"], keep_fp32=["Atan", "Add"])
    model, path = (
        with_metadata(model) if kind == "metadata" else copy.deepcopy(model),
        tmp_path / "m",
    )
    onnx.save(model, path, save_as_external_data=kind == "external", size_threshold=0)
    assert np.isfinite(fl.Session(path).run(None, feeds)[0]).all()
    words = ["If", "Loop", "Scan", "Onnxifi", "Constant", "x", "-1", "9" * 30, "[[]]", "{}", "\0"]

    def check(data):
        path.write_bytes(with_one_field_changed(data, model, words).SerializeToString())
        with may_refuse(FakelowpError):
            session = fl.Session(path)
            assert len(session.run(None, feeds)) == len(session.output_names)

    fuzz(check, cost=3)


INIT = net(
    op("GivenTensorFill", [], "W", shape=[4, 2, 2, 2], values=normal(32)),
    op("GivenTensorFill", [], "V", shape=[3, 4], values=normal(12)),
    op("GivenTensorFill", [], "b", shape=[4], values=normal(4)),
    op("GivenTensorFill", [], "c", shape=[3], values=normal(3)),
    outputs=(),
)
PREDICT = net(
    op("Conv", ["X", "W", "b"], "h", kernel=2, stride=1, pad=0),
    op("MaxPool", "h", "p", kernel=2, stride=2),
    op("FC", ["p", "V", "c"], "f", axis=1),
    op("Softmax", "f", "Y", axis=1),
)


def with_one_operator_changed(data, original):
    changed = type(original).FromString(original.SerializeToString())
    chosen = data.draw(st.sampled_from(list(changed.op)))
    blobs = st.lists(st.sampled_from("XWVbchpfY"), max_size=4)
    match data.draw(st.sampled_from(["type", "input", "output", "value", "argument"])):
        case "type":
            chosen.type = data.draw(st.sampled_from(sorted([*DEFINITIONS, "Onnxifi"])))
        case "input" | "output" as field:
            getattr(chosen, field)[:] = data.draw(blobs)
        case "value":
            argument = data.draw(st.sampled_from(list(chosen.arg)))
            if argument.ints:
                argument.ints[:] = data.draw(st.lists(INTEGERS, max_size=4))
            else:
                argument.i = data.draw(INTEGERS)
        case "argument":
            name = data.draw(st.sampled_from(["group", "dilation", "pad_t", "axis_w", "order"]))
            chosen.arg.add(name=name, i=data.draw(INTEGERS))
    return changed


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
def test_caffe2_nets(fuzz, suffix, tmp_path):
    shapes, paths = {"X": (1, 2, 3, 3)}, [tmp_path / f"{name}{suffix}" for name in "ab"]

    def saved(message):
        text = text_format.MessageToString(message).encode()
        return message.SerializeToString() if suffix == ".pb" else text

    for path, message in zip(paths, (PREDICT, INIT), strict=True):
        path.write_bytes(saved(message))
    assert fl.diff(to_onnx(*paths, shapes), {"X": normal(*shapes["X"])}).ok
    assert to_onnx(*paths).graph.input[0].type.tensor_type.shape.dim[1].dim_value == 2

    @fuzz
    def _(data):
        contents, index = [saved(PREDICT), saved(INIT)], data.draw(st.sampled_from([0, 0, 1]))
        if data.draw(st.booleans()):
            contents[index] = damaged(data, contents[index])
        else:
            contents[index] = saved(with_one_operator_changed(data, (PREDICT, INIT)[index]))
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        with may_refuse(FakelowpError, MemoryError):
            onnx.checker.check_model(to_onnx(*paths, shapes))
        for prepared in load_net, lambda path: onnxifi_caffe2_net(load_net(path), shapes):
            with may_refuse(FakelowpError, MemoryError):
                workspace.ResetWorkspace()
                feed(X=normal(*shapes["X"]))
                workspace.RunNetOnce(load_net(paths[1]))
                workspace.RunNetOnce(prepared(paths[0]))


def test_dumps_and_their_names(fuzz, tmp_path):
    h, s, y = fl.Session(MODEL, intermediates=True).run(["h", "s", "y"], FEEDS)
    for name, x in {"first": h, "s": s.astype(np.float16).view(np.uint16), "y": y}.items():
        np.save(tmp_path / name, x)
    names = {"h": "first", "s": {"dump": "s.npy", "dtype": "fp16"}}
    (tmp_path / "names.json").write_text(json.dumps(names))
    assert fl.diff(MODEL, FEEDS, dumps=tmp_path).ok
    dtypes = st.sampled_from(["?", "u1", "i2", ">u4", "i8", "f2", "f8", "c8", "V1", "V2", "S2"])
    shapes = st.sampled_from([(2, 2), (4,), (1, 2, 2), (), (0,), (2, 3)])

    def check(data):
        changed = with_one_value_changed(data, names) if data.draw(st.booleans()) else names
        (tmp_path / "names.json").write_text(json.dumps(changed))
        dtype, shape = np.dtype(data.draw(dtypes)), data.draw(shapes)
        size = dtype.itemsize * math.prod(shape)
        x = np.frombuffer(data.draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)
        np.save(tmp_path / "first.npy", x)
        with may_refuse(FakelowpError):
            result = fl.diff(MODEL, FEEDS, dumps=tmp_path)
            assert json.loads(result.to_json())["status"] == result.status

    fuzz(check, cost=10)


def written(save, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.npy", written(np.save, arr=FEEDS["x"])),
        ("x.npz", written(np.savez_compressed, **FEEDS)),
        ("x.json", b'{"x": [[1, 2.5], [-3e2, true]]}'),
        ("x.pb", onnx.numpy_helper.from_array(FEEDS["x"], "x").SerializeToString()),
        ("x.safetensors", safetensors.numpy.save(FEEDS, {"format": "pt"})),
    ],
    ids=["npy", "npz", "json", "pb", "safetensors"],
)
@pytest.mark.filterwarnings(
    "ignore::SyntaxWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)
def test_input_files(fuzz, name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert [len(x) for x in read_arrays(tmp_path / name).values()] == [2]

    @fuzz
    def _(data):
        (tmp_path / name).write_bytes(damaged(data, content))
        with may_refuse(InputError):
            assert all(isinstance(x, np.ndarray) for x in read_arrays(tmp_path / name).values())
