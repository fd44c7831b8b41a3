"""A recipe for every registered operator: a function that draws one valid case of it.

A recipe says only what is valid. The sweep calls it many times, each with a `Theme` that the drawer
applies by itself: special values in one input after another, long axes, cancelling terms, constants
or feeds. Hypothesis calls the same recipe for `strategies.operator_cases`.

    @recipe("Elu", "Selu")
    def activation(draw: CaseDrawer) -> Case:
        return draw.node(draw.floats(draw.shape()), **draw.attributes())

    @recipe("LpNormalization")
    def lp_normalization(draw: CaseDrawer) -> Case:
        x, axis = draw.along(draw.floats(draw.shape(1)))
        return draw.node(x, axis=axis, p=draw.choice(2, 1))

    @recipe("FusedMatMul")
    def fused_product(draw: CaseDrawer) -> Case:
        m, k, n = draw.size(20), draw.length(100), draw.size(20)
        return draw.node(*draw.operands((m, k), (k, n)), **draw.attributes("alpha"))

For the themes to reach an operator:

1. Take the extent that it sums or loops along from `length`, once, and its other free extents from
   `size`. Either may be several thousand, but only one extent at a time. `shape` calls both, and
   puts the length last. What must stay small, such as a kernel or a rank, is an `integer`. If the
   reference takes a step of Python for each term, say `length(slow=True)`.
2. Draw float inputs in their order, with `floats`, which cancels along the last axis. `along` moves
   that axis elsewhere. The two sides of a product come from `operands`.
3. Put the most ordinary option first in a `choice`: for an attribute, its default or None. `node`
   leaves out a default half of the time. `attributes` reads the options from the operator's
   signature. What few devices have, such as float8 tensors, goes in `rare`. List in `form` what
   devices have special kernels for, and chance would seldom draw.
4. Draw nothing whose result ONNX leaves open, and no random number but from `draw`.

tests/testing/test_plan.py fails if an attribute is never absent or never varies. A new module of
recipes has to be imported below.
"""

from fakelowp.ops.core.implementations.names import check_operator
from fakelowp.testing.generate.cases import (  # noqa: F401
    attention,
    contrib,
    contrib_attention,
    detection,
    folds,
    gated,
    images,
    movement,
    pointwise,
    products,
    quantized,
    randomness,
    rearranging,
    recurrent,
    reductions,
    selection,
    signal,
)
from fakelowp.testing.generate.drawing.drawer import RECIPES, Recipe


def operator_names() -> list[str]:
    """The operators that have cases. MatMul comes first, since devices differ most there."""
    return sorted(RECIPES, key=lambda name: (name != "MatMul", name))


def recipe_of(op_type: str) -> Recipe:
    return RECIPES[check_operator(op_type)]
