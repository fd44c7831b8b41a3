"""The sweep's plan gives every operator what it promises."""

from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import helper

import fakelowp as fl
from fakelowp.ops.core.catalog import newest_operator
from fakelowp.testing.generate.brief import COMMON_OPERATORS, brief_themes_of
from fakelowp.testing.generate.cases import operator_names
from fakelowp.testing.generate.drawing.theme import Theme
from fakelowp.testing.generate.plan import BOUNDARIES, CaseSource, themes_of, traits_of
from fakelowp.testing.generate.samples import EVERY_VALUE, landmarks, sample

PROFILE = fl.get_profile("fp16-acc32")
# With the defaults of these, a random operator's result would depend on the generator.
ALWAYS_GIVEN = {"low", "high", "mean", "scale"}


def planned(operator, keep=lambda theme: True):
    source = CaseSource(PROFILE, 0, operator)
    return [source.draw(operator, theme) for theme in filter(keep, themes_of(operator, PROFILE))]


def is_small(theme):
    return not theme.length and not theme.size


def gaps_in_attributes(definition, nodes):
    seen = defaultdict(list)
    for node in nodes:
        for attribute in node.attribute:
            value = helper.get_attribute_value(attribute)
            seen[attribute.name].append(value.decode() if isinstance(value, bytes) else value)
    fixed = {name for name, allowed in definition.keywords.items() if allowed and not allowed[1:]}
    fixed |= {"stash_type"} if definition.name == "Range" else set()  # It changes nothing there.
    for name in definition.keywords.keys() - {"outputs", *fixed}:
        if name in definition.defaults and not (definition.random and name in ALWAYS_GIVEN):
            default = definition.defaults[name]
            default = np.float32(default) if isinstance(default, float) else default
            if len(seen[name]) == len(nodes):
                yield f"{name} is never absent"
            if all(value == default for value in seen[name]):
                yield f"{name} never varies"
        elif len(set(map(str, seen[name]))) < 2:
            yield f"{name} never varies"


@pytest.mark.parametrize("operator", [n for n in operator_names() if newest_operator(n).keywords])
def test_each_attribute_is_absent_and_varied(operator):
    source, nodes = CaseSource(PROFILE, 0, operator), []
    for theme in filter(is_small, themes_of(operator, PROFILE)):
        nodes.append(source.draw(operator, theme).nodes[-1])
        if not (gaps := list(gaps_in_attributes(newest_operator(operator), nodes))):
            break
    assert not gaps


@pytest.mark.parametrize("operator", operator_names())
def test_cases_are_valid_onnx_and_reach_beyond_the_last_boundary(operator):
    source = CaseSource(PROFILE, 0, operator)
    for theme in Theme(("normal",)), Theme(("normal",), plain=True), Theme(), Theme():
        onnx.shape_inference.infer_shapes(
            source.draw(operator, theme).model, check_type=True, strict_mode=True
        )
    for plan in themes_of, brief_themes_of:
        lengths = {theme.length for theme in plan(operator, PROFILE)}
        assert {boundary + 1 for boundary in BOUNDARIES} <= lengths


@pytest.mark.parametrize("operator", sorted(COMMON_OPERATORS))
def test_special_forms_are_valid_onnx(operator):
    source = CaseSource(PROFILE, 0, operator)
    for form in range(traits_of(operator, PROFILE).forms):
        case = source.draw(operator, Theme(("normal",), form=form))
        onnx.shape_inference.infer_shapes(case.model, check_type=True, strict_mode=True)


def bits(x):
    return np.where(np.isnan(x), np.float32(np.nan), x).view(np.uint32).ravel().tolist()


def test_two_inputs_meet_in_every_pair_of_special_values():
    (case,) = planned("Div", lambda theme: theme.kinds == ("landmarks",))
    special = bits(landmarks(PROFILE.storage))
    assert set(bits(np.float32([np.nan, np.inf, -0.0, 2**-24, 2**-25, 65504, 65520]))) < set(
        special
    )
    pairs = set(zip(*map(bits, case.tensors.values()), strict=True))
    assert pairs == {(a, b) for a in special for b in special}


@pytest.mark.parametrize("format", ["fp16", "bf16", "e4m3"])
def test_every_value_is_every_value(format, rng):
    codes = np.arange(2 ** fl.get_format(format).bits)
    drawn = sample(rng, "every_value", (EVERY_VALUE,), fl.get_format(format))
    assert set(bits(fl.from_bits(codes, format).astype(np.float32))) <= set(bits(drawn))


def test_cancelling_operands_leave_only_rounding_errors():
    case = CaseSource(PROFILE, 0).draw("Gemm", Theme(("cancelling",), length=64, plain=True))
    a, b = (x.astype(np.float64) for x in case.tensors.values())
    assert np.abs(a @ b).max() < 1e-9 < np.abs(fl.matmul(a, b)).max()


def test_a_seed_fixes_the_cases():
    def drawn(seed):
        return repr(CaseSource(PROFILE, seed, "Conv").draw("Conv", Theme()))

    assert drawn(7) == drawn(7) != drawn(8)
