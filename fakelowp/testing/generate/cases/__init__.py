"""A valid case for every registered operator, as a hypothesis strategy."""

from collections.abc import Sequence

from hypothesis import strategies as st

from fakelowp._messages import unknown
from fakelowp.arithmetic.profiles import Profile
from fakelowp.testing.generate.cases import movement, pointwise, products, quantized, structured  # noqa: F401
from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.drawer import RECIPES, CaseDrawer
from fakelowp.testing.generate.samples import KINDS, Kind


def operator_names() -> list[str]:
    """The operators that have cases. MatMul comes first, since devices differ most there."""
    return sorted(RECIPES, key=lambda name: (name != "MatMul", name))


def cases_of(
    op_type: str, profile: Profile, kinds: Sequence[Kind] = KINDS
) -> st.SearchStrategy[Case]:
    if op_type not in RECIPES:
        raise unknown("operator", op_type, operator_names())
    return _cases(op_type, profile, kinds)


@st.composite
def _cases(draw: st.DrawFn, op_type: str, profile: Profile, kinds: Sequence[Kind]) -> Case:
    return RECIPES[op_type](CaseDrawer(draw, op_type, profile, kinds))
