"""Nodes that choose, such as ArgMax, and whether the baseline itself was tied in a choice.

Where it was, either answer is right. The baseline then goes on with the answer of the run under
test, so that whatever is looked up by that index still compares like with like.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fakelowp._messages import counted
from fakelowp._types import Array
from fakelowp.arithmetic.formats import FP32, is_float
from fakelowp.debug.analysis.measures import Expected, as_floats, is_numeric, lost_margins
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.graph.nodes import name_of

_DEFAULT_AXES = {"ArgMax": 0, "ArgMin": 0, "TopK": -1}
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_TIED_WITHIN = 2 * FP32.eps  # The baseline's own last rounding could have turned these around.


class Choice(NamedTuple):
    """A result of the baseline, and the operands that it was chosen by."""

    stage: Stage
    name: str
    operands: list[Array]
    result: Array

    @classmethod
    def of(cls, stage: Stage, inputs: Values, results: Values) -> "Choice | None":
        node, name = stage.node, name_of(stage.node.outputs[-1])
        chooses = node.op_type in _DEFAULT_AXES or node.op_type in _COMPARISONS
        if not chooses or len(stage.nodes) > 1 or name not in results:
            return None
        operands = [stage.value_of(value, inputs) for value in node.inputs if value]
        return cls(stage, name, operands, results[name]) if is_float(operands[0].dtype) else None

    def ties(self, other: Array) -> Array:
        """Marks where `other` differs from the result, and is as right."""
        if other.shape != self.result.shape:
            return np.zeros((), bool)
        node, scores = self.stage.node, as_floats(self.operands[0])
        if node.op_type in _COMPARISONS:
            a, b = scores, as_floats(self.operands[1])
        else:
            axis = node.attributes.get_int("axis", _DEFAULT_AXES[node.op_type]) or 0
            a, b = (_scores_at(scores, indices, axis) for indices in (self.result, other))
        is_tied = (a == b) | (np.abs(a - b) <= _TIED_WITHIN * np.minimum(np.abs(a), np.abs(b)))
        return np.asarray(is_tied & (other != self.result))

    def following(self, other: Array) -> "Choice":
        """This choice, with the answers of `other` in the ties."""
        ties = self.ties(other)
        return self._replace(result=np.where(ties, other, self.result)) if ties.any() else self

    def imposed_on(self, other: Array) -> Array:
        """`other`, with this one's answers in the ties."""
        ties = self.ties(other)
        return np.where(ties, self.result, other) if ties.any() else other


def _scores_at(scores: Array, indices: Array, axis: int) -> Array:
    with_axis = indices if indices.ndim == scores.ndim else np.expand_dims(indices, axis)
    return np.take_along_axis(scores, with_axis, axis).reshape(indices.shape)


def changed_choices(found: Mapping[str, Array], wanted: Expected) -> Iterator[str]:
    """A remark on each output whose indices have changed, or the largest of whose logits."""
    for name, x in wanted.items():
        y, meaning = found[name], wanted.meanings[name]
        if not is_numeric(x) or y.shape != x.shape:
            continue
        if meaning.is_index and (changed := np.argwhere(np.atleast_1d(y != x))).size:
            first = tuple(changed[0])
            yield (
                f"{name!r} changes in {len(changed):,} of {counted(x.size, 'place')}, such as at"
                f" {changed[0].tolist()}: {np.atleast_1d(y)[first]} instead of"
                f" {np.atleast_1d(x)[first]}"
            )
        if meaning.is_logits and (margins := lost_margins(as_floats(y), as_floats(x))).any():
            yield (
                f"the largest of {name!r} changes in {np.count_nonzero(margins):,} of"
                f" {counted(margins.size, 'row')}, where it led by up to {margins.max():.3g}"
            )
