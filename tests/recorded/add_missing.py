"""Records a golden file for each operator and profile that lacks one; it never replaces any.

Run it from the project's root: python tests/recorded/add_missing.py
"""

from pathlib import Path

import numpy as np
from hypothesis import Phase, find, settings
from hypothesis.strategies import integers
from onnx.helper import make_node

from fakelowp import get_profile
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.ops.core.catalog import OPERATORS
from fakelowp.ops.core.implementations.operators import find_implementation
from fakelowp.testing import Golden
from fakelowp.testing.generate.cases import cases_of
from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.samples import cancelling_operands

FOLDER = Path(__file__).parent
MOST_VALUES = 100
CAST_PROFILES = [name for name, profile in PROFILES.items() if profile.dtypes == "auto"]


def wanted():
    for (_, name), (operator, *_) in OPERATORS.items():
        profiles = ["fp16-acc32"] + ["fp32", "bf16-acc32"] * (not operator.moves)
        profiles += ["nnpi"] * bool(
            find_implementation(get_profile("nnpi").resolve(), operator.name)
        )
        for profile in CAST_PROFILES if name == "MatMul" else profiles:
            yield name, profile, FOLDER / profile / f"{name}.golden"


def record(name, profile):
    """The most varied of some small cases."""
    candidates = []

    def consider(case):
        if sum(x.size for x in case.tensors.values()) <= MOST_VALUES * (
            3 if name == "MatMul" else 1
        ):
            golden = Golden.record(case.model, case.feeds, profile=profile, backend="reference")
            if sum(x.size for x in golden.outputs.values()) <= MOST_VALUES:
                candidates.append(golden)
        return len(candidates) >= 8

    cases = cases_of(name, PROFILES[profile], ["normal", "mixed", "ties"])
    if name == "MatMul":  # The sweep's are seldom small.
        cases = small_products(PROFILES[profile].unit.inputs[0])
    find(
        cases,
        consider,
        settings=settings(
            max_examples=20000, phases=[Phase.generate], database=None, derandomize=True
        ),
    )
    return max(candidates, key=lambda g: sum(len(np.unique(x[x == x])) for x in g.outputs.values()))


def small_products(format):
    def case(seed):
        a, b = cancelling_operands(np.random.default_rng(seed), (2, 70), (70, 2), format)
        return Case([make_node("MatMul", ["a", "b"], ["y"])], {"a": a, "b": b}, ["y"], 21)

    return integers(0, 99).map(case)


if __name__ == "__main__":
    for name, profile, path in wanted():
        if not path.exists():
            record(name, profile).save(path)
