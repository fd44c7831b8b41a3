"""Records a golden file for each operator and profile that lacks one; it never replaces any.

Run it from the project's root: python tests/recorded/add_missing.py
"""

from pathlib import Path

import numpy as np
from onnx.helper import make_node

from fakelowp import get_profile
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.ops.core.catalog import OPERATORS
from fakelowp.ops.core.implementations.operators import find_implementation
from fakelowp.testing import Golden
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.theme import Theme
from fakelowp.testing.generate.plan import CaseSource
from fakelowp.testing.generate.samples import cancelling_operands

FOLDER = Path(__file__).parent
MOST_VALUES = 100
CAST_PROFILES = [name for name, profile in PROFILES.items() if profile.dtypes == "auto"]


def wanted():
    for operator, *_ in OPERATORS.values():
        name = operator.name
        profiles = ["fp16-acc32"] + ["fp32", "bf16-acc32"] * (not operator.moves)
        profiles += ["nnpi"] * bool(
            find_implementation(get_profile("nnpi").resolve(), operator.name)
        )
        for profile in CAST_PROFILES if name == "MatMul" else profiles:
            yield name, profile, FOLDER / profile / f"{name}.golden"


def record(name, profile):
    """The most varied of some small cases."""
    source, theme = CaseSource(PROFILES[profile], 0, name), Theme(("normal", "mixed", "ties"))
    candidates, most_inputs = [], MOST_VALUES * (3 if name == "MatMul" else 1)
    for seed in range(20000):
        if name == "MatMul":  # The sweep's are seldom small.
            case = small_product(PROFILES[profile].unit.inputs[0], seed)
        else:
            case = source.draw(name, theme)
        if sum(x.size for x in case.tensors.values()) <= most_inputs:
            golden = Golden.record(case.model, case.feeds, profile=profile, backend="reference")
            if sum(x.size for x in golden.outputs.values()) <= MOST_VALUES:
                candidates.append(golden)
        if len(candidates) == 8:
            break
    return max(candidates, key=lambda g: sum(len(np.unique(x[x == x])) for x in g.outputs.values()))


def small_product(format, seed):
    a, b = cancelling_operands(np.random.default_rng(seed), (2, 70), (70, 2), format)
    return Case([make_node("MatMul", ["a", "b"], ["y"])], {"a": a, "b": b}, ["y"], 21)


if __name__ == "__main__":
    for name, profile, path in wanted():
        if not path.exists():
            record(name, profile).save(path)
