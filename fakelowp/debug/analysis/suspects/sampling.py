"""Cuts a large node down to some of its rows, on which its own error is nearly the same.

Rerunning every node whole would be a third run of the model. An operator that is missing here is
only slower to measure.
"""

from fakelowp.arithmetic.per_node.numerics import GENERAL
from fakelowp.arithmetic.per_node.selectors import MATRIX_PRODUCTS
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.graph.nodes import name_of

_WORTH_SAMPLING, _STRIDE = 1 << 16, 31  # A prime does not fall in step with a layout.
_ROWS = -2  # The axis.
_ELEMENTWISE = {
    "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Exp", "Erf", "Tanh", "Sigmoid", "Relu",
    "LeakyRelu", "HardSwish", "Gelu", "Clip", "Cast",
}  # fmt: skip
_ALONG_LAST_AXIS = {"Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization"}
_REDUCTIONS = {"ReduceMean", "ReduceSum"}


def some_rows(stage: Stage, inputs: Values, wanted: Values) -> tuple[Values, Values] | None:
    """The stage's inputs and its results, in every 31st row; None if it has to run whole."""
    node, (name, result) = stage.node, next(iter(wanted.items()))
    if len(wanted) > 1 or len(stage.nodes) > 1 or stage.foreign or result.ndim < 2:
        return None
    operands = [(value, stage.value_of(value, inputs)) for value in node.inputs if value]
    if not operands or max(result.size, operands[0][1].size) < _WORTH_SAMPLING:
        return None
    numerics, rows = stage.numerics, result.shape[_ROWS]
    depends_on_sizes = numerics.by_sizes or numerics.quantized or numerics.operators != GENERAL
    if rows < _STRIDE or depends_on_sizes:
        return None
    if node.op_type in MATRIX_PRODUCTS:
        (left, a), (right, b) = operands[:2]
        if min(a.ndim, b.ndim) < 2 or left is right or node.attributes.get_int("transA"):
            return None
        del operands[1]
    elif not _works_by_rows(stage, operands[0][1].shape, result.shape):
        return None
    with_rows = [value for value, x in operands if x.ndim > 1 and x.shape[_ROWS] == rows]
    if any(value.const_value is not None for value in with_rows):
        return None
    cut = {name_of(value): inputs[name_of(value)][..., ::_STRIDE, :].copy() for value in with_rows}
    return {read: inputs[read] for read in stage.reads} | cut, {name: result[..., ::_STRIDE, :]}


def _works_by_rows(stage: Stage, given: tuple[int, ...], result: tuple[int, ...]) -> bool:
    node = stage.node
    if node.op_type in _ALONG_LAST_AXIS:
        default = stage.operator.defaults.get("axis") if stage.operator else None
        return node.attributes.get_int("axis", default) in (-1, len(given) - 1)
    if node.op_type in _REDUCTIONS:
        return result == (*given[:-1], 1)
    return node.op_type in _ELEMENTWISE
