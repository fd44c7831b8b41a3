"""A small graph with values for its inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fakelowp._messages import one_line, printable
from fakelowp._types import Array
from fakelowp.graph.nodes import IR_VERSION
from fakelowp.graph.session import Session


@dataclass(frozen=True, repr=False)
class Case:
    """A generated graph with its inputs. `model` and `feeds` are what a Session takes.

    Attributes:
        nodes: In the order in which they run.
        tensors: The inputs and the constants, by name.
        outputs: The names of the results.
        opset: Of ONNX's own domain.
        constants: The names of the tensors that are initializers.
        axes: For inputs with dynamic axes, the axes' names.

    Example: `fl.Session(case.model).run(None, case.feeds)`.
    """

    nodes: Sequence[onnx.NodeProto]
    tensors: Mapping[str, Array]
    outputs: Sequence[str]
    opset: int
    constants: Collection[str] = ()
    # Axes with the same label, in any tensors, can be cut together and leave a valid case.
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def feeds(self) -> dict[str, Array]:
        """The model's inputs, by name."""
        return {name: x for name, x in self.tensors.items() if name not in self.constants}

    @cached_property
    def model(self) -> onnx.ModelProto:
        graph = helper.make_graph(
            self.nodes,
            "case",
            _declared(self.feeds),
            [helper.make_empty_tensor_value_info(name) for name in self.outputs],
            [numpy_helper.from_array(self.tensors[name], name) for name in sorted(self.constants)],
        )
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, 1) for domain in domains]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        if domains or not all(onnx.defs.has(node.op_type) for node in self.nodes):
            # ONNX requires typed outputs, and cannot infer these.
            results = Session(model, profile="fp32", backend="reference").run(None, self.feeds)
            del model.graph.output[:]
            model.graph.output.extend(_declared(dict(zip(self.outputs, results, strict=True))))
        return model

    def __repr__(self) -> str:
        texts = (onnx.printer.to_text(node).strip() for node in self.nodes)
        nodes = [f"{text}  (opset {self.opset})" for text in texts]
        return "\n".join([*nodes, describe_tensors(self.tensors, self.constants)])


def labels_by_extent(tensors: Mapping[str, Array]) -> dict[str, list[str]]:
    """A guess at which axes belong together. A cut that makes the case invalid is not kept."""
    return {name: [str(n) for n in x.shape] for name, x in tensors.items()}


def _declared(tensors: Mapping[str, Array]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in tensors.items()
    ]


def describe_tensors(tensors: Mapping[str, Array], constants: Collection[str] = ()) -> str:
    exact: Any = {"float_kind": lambda value: repr(float(value))}
    lines = []
    for name, x in tensors.items():
        role = "constant " if name in constants else ""
        values = np.array2string(x, separator=", ", threshold=64, formatter=exact)
        lines.append(f"{printable(name)}: {role}{x.dtype}{list(x.shape)} = {one_line(values)}")
    return "\n".join(lines)
