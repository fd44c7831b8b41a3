"""Selectors and rules, as records and in profile files."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.arithmetic.per_node.selectors import NodeLabels, get_select
from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.errors import ProfileError

PRODUCT = NodeLabels("MatMul", "mm_7", "layers.1.mlp.up", "aten.mm.default")
HALF = [np.dtype(np.float16)] * 2
H100_FP16, H100_TF32 = fl.matrix_unit("h100", "fp16"), fl.matrix_unit("h100", "tf32")


@pytest.mark.parametrize(
    "selector",
    [
        *("*", "MatMul", "mm", "aten.mm", "aten.mm.default", "mm_7", "mm_*"),
        *("layers", "layers.1", "layers.*.mlp", "*.up", "module="),
        *("op=MatMul,module=*.mlp", " op = Gemm , op = MatMul ", "name=mm_7,phase=forward"),
    ],
)
def test_a_selector_matches(selector):
    select = get_select(selector)
    assert select.matches(PRODUCT)
    assert get_select(str(select)) == select


@pytest.mark.parametrize(
    "selector",
    [
        *("matmul", "Mat", "mm_?", "mm_[0-9]", "mlp", "layers.1.ml", "layers.10", "*.down"),
        *("op=mm_7", "name=MatMul", "module=mm", "op=MatMul,module=*.attn", "phase=backward"),
    ],
)
def test_a_selector_does_not_match(selector):
    assert not get_select(selector).matches(PRODUCT)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fl.Select(op=[]), "op is an empty list"),
        (lambda: fl.Select(module=3), "module must be a pattern"),
        (lambda: fl.Rule("phase=sideways", tf32=False), "unknown phase 'sideways'"),
        (lambda: fl.Rule("phase=forward,phase=backward", tf32=False), "two phases"),
        (lambda: fl.Rule(None, tf32=False), "a selector is text"),
        (lambda: fl.Rule("Gemm"), "'Gemm' changes nothing"),
        (lambda: fl.Rule("Gemm", unit="h100"), "unit"),
        (lambda: changed("ieee", fl.Rule("Gemm", tf32=True)), "'Gemm': tf32 is set"),
        (lambda: changed("h100", fl.Rule("Gemm", name="odd", split_k=[2])), "'odd': split_k must"),
        (
            lambda: changed(
                "h100", fl.Rule("*", promotion_interval=8), fl.Rule("mm", unit=H100_FP16)
            ),
            r"'\*' with 'mm': promotion_interval must be a multiple",
        ),
    ],
)
def test_a_bad_selector_or_rule_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def changed(name, *rules, dtypes=()):
    return fl.get_profile(name).with_rules(*rules).resolve(PRODUCT, dtypes)


@pytest.mark.parametrize("name", ["h100", "h100-fp16", "h100-bf16", "nnpi"])
@pytest.mark.parametrize("first", [fl.Rule.keep_fp32("*"), fl.Rule("*", storage="bf16")], ids=repr)
def test_the_last_rule_wins_with_what_it_implies(name, first):
    last = fl.Rule("MatMul", storage="fp16")
    alone = changed(name, last)
    assert changed(name, first, last) == (
        alone._replace(operators="general") if first.plain else alone
    )
    assert changed(name, last).unit == (fl.Chain("fp16") if name == "nnpi" else H100_FP16)


def test_rules_for_different_fields_add_up():
    numerics = changed("h100", fl.Rule("*", split_k=4), fl.Rule("mm", storage="fp16"))
    assert (numerics.products.count, numerics.unit) == (4, H100_FP16)


def test_keep_fp32_is_plain_float32_whatever_came_before():
    before = fl.Rule("*", tf32=True, saturate=True, split_k=2, bias="accumulator")
    kept = changed("h100", before, fl.Rule.keep_fp32("mm"), dtypes=HALF)
    assert (kept.unit, kept.storage.saturate, kept.products) == (fl.Chain("fp32"), False, None)
    assert changed("h100", fl.Rule.keep_fp32("*"), fl.Rule("mm", tf32=True)).unit == H100_TF32


def test_a_rules_unit_takes_operands_of_any_dtype():
    unit = fl.matrix_unit("h100", "e4m3")
    for dtypes in HALF, [np.dtype(np.float32)] * 2:
        assert changed("h100+tf32", fl.Rule("mm", unit=unit), dtypes=dtypes).unit == unit


WITH_RULES = fl.get_profile("h100+tf32").with_rules(
    fl.Rule.keep_fp32(fl.Select(["a", "b*"], op="MatMul", phase="backward")),
    fl.Rule("mm", name="odd", storage=fl.Format(3, 2, bias=0), saturate=False, sums="chain"),
)


@pytest.mark.parametrize("explained", [False, True])
def test_rules_survive_toml(explained):
    assert profile_from_toml(profile_to_toml(WITH_RULES, explained)) == WITH_RULES


def test_a_pickle_does_not_depend_on_what_the_profile_has_run():
    profile = replace(WITH_RULES, dtypes="auto", legacy=True)
    unused = pickle.dumps(profile)
    numerics = profile.for_graph(True).resolve(PRODUCT, HALF)
    assert pickle.dumps(profile) == unused
    copy = pickle.loads(unused)
    assert (copy, copy.legacy, copy.resolve(PRODUCT, HALF)) == (profile, True, numerics)


FILE = """format_version = 2
storage = "fp16"
unit = { family = "chain", input = "fp16" }
[units.bf16]
family = "aligned"
input = "bf16"
block = 16
alignment_bits = 25
[[rules]]
where = { op = ["Softmax"] }
storage = "fp32"
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= 2\n", "= 1\n", "'units' needs format_version = 2"),
        ("[[rules]]", "[rules]", r"in rules: .*\[\[rules\]\]"),
        ('where = { op = ["Softmax"] }', "", "in rule 1: the key 'where' is missing"),
        ("{ op =", "{ ops =", "in rule 1: in where: unknown key 'ops'"),
        ('["Softmax"]', "[]", "in where: op is an empty list"),
        ('["Softmax"]', "[1]", "in where: op must be a pattern"),
        ('{ op = ["Softmax"] }', "3", "in rule 1: a selector is text"),
        ('storage = "fp32"', "", "in rule 1: .* changes nothing"),
        ('storage = "fp32"', 'storage = "fp33"', "in rule 1: storage: unknown format"),
        ('storage = "fp32"', 'unit = "h100"', "in rule 1: in unit: it must be a table"),
        ('storage = "fp32"', "split_k = 0", "'op=Softmax': split_k must be from 1"),
        ('storage = "fp32"', 'saturate = "no"', "'op=Softmax': saturate must be a bool"),
        ('storage = "fp32"', 'bias = ["first"]', "'op=Softmax': unknown bias"),
        ("units.bf16", "units.half", "units: unknown format 'half'"),
        ("units.bf16", "units", "in units: in family: it must be a table"),
        ("block = 16", "block = 0", "in units: in bf16: block must be"),
        ("= 2\n", "= 2\ntf32 = true\n", "tf32 is set, but .* no unit for tf32"),
        ("= 2\n", '= 2\ndtypes = "native"\n', "unknown dtypes 'native'"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_names_the_field(old, new, message):
    assert len(profile_from_toml(FILE).rules) == 1
    with pytest.raises(ProfileError, match=message):
        profile_from_toml(FILE.replace(old, new))
