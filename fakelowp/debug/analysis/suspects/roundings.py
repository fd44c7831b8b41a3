"""Plain roundings as suspects: each value where it is first rounded."""

import onnx_ir as ir

from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.per_node.numerics import GENERAL
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.stages import Stage
from fakelowp.debug.analysis.survey import NodeFigures, Survey
from fakelowp.debug.analysis.suspects.records import Suspect
from fakelowp.graph.nodes import moves_data, name_of, operator_of


def computed_values(run: PairedRun, survey: Survey) -> list[Suspect]:
    """Every rounding of a computed value, under the name of its node's largest error."""
    everything = *survey.minor, *survey.suspects
    named = {s.stage: s for s in everything if s.inside and s.cause != "cancellation"}
    candidates, unrounded = [], dict[ir.Value, NodeFigures]()
    for stage, row in zip(run.stages, survey.nodes, strict=True):
        arriving = [value for value in stage.region.inputs if value in unrounded]
        if stage.moves:
            unrounded.update(dict.fromkeys(stage.region.outputs if arriving else (), row))
            continue
        for value in arriving if stage.emulated else ():
            if stage.format_of(value) != FP32:
                candidates.append(_rounded_source(stage, value, unrounded.pop(value).largest))
        if row.format and (row.format == FP32 or not stage.emulated):
            unrounded.update(dict.fromkeys(stage.region.outputs, row))
        if stage.emulated and not stage.exact and row.format:
            candidates.append(named.get(stage.name) or _rounded_result(stage, row))
    return candidates


def given_values(run: PairedRun) -> list[Suspect]:
    """The roundings of constants and inputs."""
    first_readers = {
        value: stage
        for stage in reversed(run.stages)
        for value in stage.region.inputs
        if stage.emulated and not value.producer()
        if may_be_float(value)
    }
    return [_rounded_source(stage, value) for value, stage in reversed(first_readers.items())]


def _rounded_source(reader: Stage, value: ir.Value, largest: float = 0) -> Suspect:
    words = _about_integers(value, reader.format_of(value), largest)
    words = words or "the outputs depend on digits that it loses"
    return Suspect(reader.name, "rounding", words, name_of(value))


def _rounded_result(stage: Stage, row: NodeFigures) -> Suspect:
    numerics = stage.numerics
    is_general = not numerics.functions and numerics.sums.narrowest == FP32
    has_own_arithmetic = not is_general or numerics.operators != GENERAL
    inside = has_own_arithmetic or stage.multiplies
    error = max(row.own, stage.format.eps / 4) * row.largest
    words = _about_integers(stage.node.outputs[0], stage.format, row.largest)
    words = words or f"values up to {row.largest:.4g} are off by up to {error:.3g}"
    return Suspect(stage.name, "rounding", words, inside=inside)


def _about_integers(value: ir.Value, format: Format, largest: float) -> str:
    if not holds_integers(value) or largest <= (limit := 2 / format.eps):
        return ""
    return f"its integers reach {largest:.0f}, and {format} has every one only up to {limit:.0f}"


def holds_integers(value: ir.Value) -> bool:
    """Whether these floats are counted out, or cast from integers."""
    node = origin_of(value).producer()
    if node is None or node.op_type not in ("Cast", "CastLike", "Range"):
        return False
    given = node.inputs[0]
    return node.op_type == "Range" or bool(given and given.dtype and given.dtype.is_integer())


def origin_of(value: ir.Value) -> ir.Value:
    """The value as it was computed or given, before any node moved its elements."""
    while (node := value.producer()) and (operator := operator_of(node)) and moves_data(node):
        data = [v for i, v in enumerate(node.inputs) if v and i not in operator.control_inputs]
        if len(data) != 1 or not may_be_float(data[0]):
            break
        value = data[0]
    return value


def may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()
