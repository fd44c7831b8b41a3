"""Damaged profiles, selectors, units' texts and MUFU tables work or are refused."""

import ctypes
import json
import shutil
import tomllib
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import tomli_w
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
from fakelowp.errors import FakelowpError, MufuTableError, ProfileError, UnknownNameError
from fakelowp.testing import assert_same_bits

from support import c_library as c
from support.fuzzing import (
    INTEGERS,
    JSON,
    WORDS,
    damaged,
    ignoring_expected_warnings,
    joined,
    may_refuse,
    with_one_value_changed,
)
from support.models import normal, parse
from support.mufu import synthetic_table

pytestmark = ignoring_expected_warnings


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


EVERY_FIELD = Path(__file__).parents[1] / "support" / "every_field.toml"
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
