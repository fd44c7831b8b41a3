"""Learns from the graph what each output holds: indices, logits, or parts with their own scales.

Models often end by *assembling* an output: they concatenate boxes, scores and labels, transpose
that, and multiply it by a constant. To know where each part ends up, the same nodes run once more
on arrays that hold each part's scale in place of its values.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.debug.analysis.measures import (
    Expected,
    Meaning,
    as_floats,
    is_numeric,
    largest_magnitude,
    meaning_of,
)
from fakelowp.debug.analysis.outputs.scales import least, scales_within
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.graph.nodes import SHAPE_READERS, constant_of, moves_data, name_of, operator_of

_JOINS = {"Concat", "Where", "ScatterND", "ScatterElements"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_CHOICES = {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero"}
_QUANTISED = {
    "QuantizeLinear", "DynamicQuantizeLinear", "QLinearMatMul", "QLinearConv", "MatMulInteger",
    "ConvInteger",
}  # fmt: skip
# Nobody reads a probability's digits below this, even if it is the largest of its part.
_LEAST_PROBABILITY = 2.0**-6
_LEAST_FACTOR = 2.0**-10  # Of a constant's largest. A channel that is scaled further down is off.
# A lone value may be small by chance, so it is judged as in a format with this step.
_LONE_STEP = 2.0**-7
_NOISE = 2.0**-14  # What float32 leaves of terms that cancel is well below this share of them.


class MeaningFinder:
    """Sees the baseline's stages in order."""

    def __init__(self, run: PairedRun) -> None:
        self._outputs = list(run.model.graph.outputs)
        self._assembling = _assembling(run)
        self._lone_factor = max(1, _LONE_STEP / run.format.eps) if run.format.bits < 32 else 1
        self._scales: Values = {}

    def observe(self, stage: Stage, inputs: Values, results: Values) -> None:
        if stage not in self._assembling or not all(map(_is_float_tensor, results.values())):
            return
        node = stage.node
        scales = {name_of(v): self._scale_of(v, inputs[name_of(v)]) for v in _data(stage)}
        if stage.moves:
            self._scales |= stage.baseline.execute(inputs | scales)
            return
        ((name, result),), (scale,) = results.items(), scales.values()
        if node.op_type in _ARITHMETIC:
            constant = next(x for v in node.inputs if v and (x := constant_of(v)) is not None)
            scale = _after(node.op_type, np.abs(scale), np.abs(as_floats(constant)))
        self._scales[name] = np.broadcast_to(scale.astype(as_floats(result).dtype), result.shape)

    def expected(self, values: Values) -> Expected:
        outputs = {name_of(v): values[name_of(v)] for v in self._outputs}
        meanings = {name_of(v): self._meaning(v, values[name_of(v)]) for v in self._outputs}
        return Expected(outputs, meanings | dict(_of_gradients(outputs)))

    def _scale_of(self, value: ir.Value, x: Array) -> Array:
        if (known := self._scales.get(name_of(value))) is not None:
            return known
        floats, source = as_floats(x), value.producer()
        scale: Array | float = largest_magnitude(floats)
        if not is_float(x.dtype) and any(node.op_type in _CHOICES for node in _origins(value)):
            scale = np.nan
        elif source and source.op_type in ("Sigmoid", "Softmax"):
            scale = np.maximum(scale, _LEAST_PROBABILITY)
        elif x.size == 1:
            scale *= self._lone_factor
        elif floats.dtype == np.float32 and (within := scales_within(floats)) is not None:
            scale = np.minimum(within, scale)
        return np.broadcast_to(np.asarray(scale, floats.dtype), x.shape)

    def _meaning(self, value: ir.Value, x: Array) -> Meaning:
        if not is_numeric(x) or not x.size:
            return Meaning()
        if not is_float(x.dtype):
            return Meaning(is_index=x.dtype == bool or not any(map(_measures, _origins(value))))
        return _of_floats(name_of(value), x, self._scales.get(name_of(value)))


def _of_gradients(outputs: Values) -> Iterator[tuple[str, Meaning]]:
    """A gradient is one direction, so it has no parts, although its channels differ in scale.

    A bias that a softmax or a normalisation removes again has none, and any arithmetic gives only
    noise there. That sums the same terms as the weight's gradient, so it gets that one's scale.
    """
    for name, x in outputs.items():
        if name.endswith(".grad") and _is_float_tensor(x):
            of_weight = outputs.get(f"{name.removesuffix('bias.grad')}weight.grad")
            scale = 0 if of_weight is None else largest_magnitude(as_floats(of_weight))
            is_noise = scale and largest_magnitude(as_floats(x)) < _NOISE * scale
            yield name, Meaning(least_scale=scale if is_noise else 0)


def _of_floats(name: str, x: Array, parts: Array | None = None) -> Meaning:
    within = scales_within(x.astype(np.float32, copy=False))
    scales = least(None if parts is None else np.abs(as_floats(parts)), within)
    has_classes = x.ndim > 0 and x.shape[-1] > 1
    return Meaning(scales, is_logits=has_classes and "logit" in name.lower())


def without_graph(outputs: Values) -> Expected:
    """The outputs, with the meanings that their names, dtypes and values alone tell."""
    meanings = {
        name: _of_floats(name, x) if _is_float_tensor(x) and x.size else meaning_of(name, outputs)
        for name, x in outputs.items()
    }
    return Expected(outputs, meanings)


def _is_float_tensor(x: Array) -> bool:
    return is_numeric(x) and is_float(x.dtype)


def _after(op_type: str, scale: Array, constant: Array) -> Array:
    if op_type in ("Add", "Sub"):
        return np.asarray(scale + constant)
    factor = constant if op_type == "Mul" else 1 / constant
    return np.asarray(scale * np.maximum(factor, _LEAST_FACTOR * largest_magnitude(factor)))


def _data(stage: Stage) -> list[ir.Value]:
    """The inputs that are neither constant nor say how to work."""
    steering = stage.operator.control_inputs if stage.operator else ()
    inputs = (v for i, v in enumerate(stage.node.inputs) if v and i not in steering)
    return [value for value in inputs if value.const_value is None]


def _may_assemble(stage: Stage) -> bool:
    node, data = stage.node, _data(stage)
    if len(stage.nodes) > 1 or not data or node.op_type in (*SHAPE_READERS, "Dropout"):
        return False
    if node.op_type in _ARITHMETIC:
        return len(data) == 1 and (node.op_type != "Div" or data[0] is node.inputs[0])
    is_integer = (dtype := node.outputs[0].dtype) is not None and not dtype.is_floating_point()
    return (stage.moves or node.op_type == "Cast") and not is_integer


def _assembling(run: PairedRun) -> set[Stage]:
    """The stages that assemble the outputs, from the first that tells any parts apart."""
    wanted, tail = set(run.model.graph.outputs), []
    for stage in reversed(run.stages):
        if not wanted.isdisjoint(stage.node.outputs) and _may_assemble(stage):
            tail.append(stage)
            wanted.update(_data(stage))
    found, mixed = set(), set[ir.Value]()
    for stage in reversed(tail):
        op_type = stage.node.op_type
        if op_type in (*_JOINS, "Mul", "Div", "Cast") or not mixed.isdisjoint(_data(stage)):
            found.add(stage)
            mixed.update(stage.node.outputs)
    return found


def _origins(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that made these integers, which others have only moved or converted since."""
    pending, seen = [value], {value}
    while pending:
        if (node := pending.pop().producer()) is None:
            continue
        operator = operator_of(node)
        if operator and (moves_data(node) or (node.op_type == "Cast" and not _from_floats(node))):
            data = {v for i, v in enumerate(node.inputs) if v and i not in operator.control_inputs}
            pending += data - seen
            seen |= data
        else:
            yield node


def _from_floats(cast: ir.Node) -> bool:
    given = cast.inputs[0]
    return given is not None and (given.dtype is None or given.dtype.is_floating_point())


def _measures(node: ir.Node) -> bool:
    """Whether its integers are steps of a quantity, such as pixels or samples of sound."""
    dtype = node.outputs[0].dtype
    is_narrow = dtype is not None and dtype != ir.DataType.BOOL and dtype.itemsize <= 2
    return node.op_type in _QUANTISED or is_narrow
