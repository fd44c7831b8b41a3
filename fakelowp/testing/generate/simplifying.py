"""Makes a failing case simple: fewer nodes, attributes and inputs, and feeds for constants."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import onnx

from fakelowp._types import Array
from fakelowp.testing.generate.drawing.case import Case, labels_by_extent
from fakelowp.testing.generate.graphs import Evaluate


def with_fewest_nodes(case: Case, fails: Callable[[Case], bool], evaluate: Evaluate) -> Case:
    """`evaluate` gives a case's right outputs, which are then fed in place of a node that goes."""
    if len(case.nodes) == 1:
        return case
    values = evaluate(replace(case, outputs=[y for node in case.nodes for y in node.output]))
    # A node that fails alone is the culprit, even if it happens to take part in a failing pair.
    for node in case.nodes:
        if fails(alone := _of_nodes(case, [node], values)):
            return alone

    def candidates(current: Case) -> Iterator[Case]:
        for left_out in current.nodes if len(current.nodes) > 2 else ():
            yield _of_nodes(current, [n for n in current.nodes if n is not left_out], values)

    return _while_failing(case, candidates, fails)


def _of_nodes(case: Case, nodes: list[onnx.NodeProto], values: Mapping[str, Array]) -> Case:
    read = [name for node in nodes for name in node.input if name]
    made = [name for node in nodes for name in node.output]
    known = {**values, **case.tensors}
    tensors = {name: known[name] for name in read if name not in made}
    outputs = [name for name in made if name in case.outputs or name not in read]
    axes = case.axes if tensors.keys() <= case.axes.keys() else labels_by_extent(tensors)
    constants = tensors.keys() & case.constants
    return Case(nodes, tensors, outputs, case.opset, constants, axes)


def plainest(case: Case, fails: Callable[[Case], bool]) -> Case:
    """What is left is needed for the failure, so it points to the cause."""
    return _while_failing(case, _plainer, fails)


def _plainer(case: Case) -> Iterator[Case]:
    for position, node in enumerate(case.nodes):
        for simpler in _plainer_nodes(node):
            nodes = [*case.nodes[:position], simpler, *case.nodes[position + 1 :]]
            read = {name for each in nodes for name in each.input}
            if set(node.input) - read <= case.tensors.keys() | {""}:
                tensors = {name: x for name, x in case.tensors.items() if name in read}
                constants = read.intersection(case.constants)
                yield replace(case, nodes=nodes, tensors=tensors, constants=constants)
    for name in sorted(case.constants):
        if name in case.axes:  # Otherwise it may steer the operator, and has to stay a constant.
            yield replace(case, constants=set(case.constants) - {name})


def _plainer_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for index in range(len(node.attribute) + (len(node.input) > 1)):
        simpler = onnx.NodeProto()
        simpler.CopyFrom(node)
        if index < len(node.attribute):
            del simpler.attribute[index]
        else:
            del simpler.input[-1]
        yield simpler


def _while_failing(
    case: Case, candidates: Callable[[Case], Iterator[Case]], fails: Callable[[Case], bool]
) -> Case:
    while simpler := next(filter(fails, candidates(case)), None):
        case = simpler
    return case
