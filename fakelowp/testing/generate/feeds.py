"""Plausible inputs for a model whose user has given none."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fakelowp._messages import unknown
from fakelowp._types import Array, Shape
from fakelowp.arithmetic.fields import whole_number
from fakelowp.arithmetic.formats import FP16, Format, is_float
from fakelowp.errors import InputError
from fakelowp.graph.nodes import attributes_of, operator_of
from fakelowp.graph.runtime.feeds import EXAMPLE_SIZE, describe_input
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.testing.generate.samples import Kind, sample

_FIRST_AXIS, _OTHER_AXES = 2, 16


@ieee_defaults
def generate_feeds(
    graph: ir.Graph,
    sizes: Mapping[str, int],
    rng: np.random.Generator,
    kinds: tuple[Kind, ...] = ("normal",),
    format: Format = FP16,
) -> dict[str, Array]:
    """Dynamic axes that `sizes` does not name get the size in an exported program's example;
    without one, 2 if they come first, and otherwise 16.

    Float inputs take their values from `kinds` in turn.
    """
    inputs = [describe_input(value) for value in graph.inputs]
    extents: dict[str, int] = {}
    for wanted in inputs:
        for axis, extent in enumerate(wanted.shape or ()):
            if isinstance(extent, str):
                example = graph.metadata_props.get(EXAMPLE_SIZE + extent, "")
                usual = _OTHER_AXES if axis else _FIRST_AXIS
                extents.setdefault(extent, int(example) if example.isdecimal() else usual)
    for name, size in sizes.items():
        if name not in extents:
            raise unknown("dynamic axis", name, extents)
        extents[name] = whole_number(f"the size of {name!r}", size, 0, 2**31)

    feeds = {}
    for position, (value, (name, dtype, dims)) in enumerate(zip(graph.inputs, inputs, strict=True)):
        if dtype is None or dims is None or not (is_float(dtype) or dtype.kind in "biu"):
            raise InputError(
                f"input {name!r} is not a numeric tensor of known rank; give its value"
            )
        shape = tuple(extents[n] if isinstance(n, str) else n for n in dims)
        if "mask" in name.lower() and shape:
            feeds[name] = _padding_mask(shape).astype(dtype)
        elif is_float(dtype):
            feeds[name] = sample(rng, kinds[position % len(kinds)], shape, format).astype(dtype)
        else:
            limit = _table_length(value) or (256 if dtype == np.uint8 else 2)
            feeds[name] = np.asarray(rng.integers(0, limit, shape), dtype)
    return feeds


def _padding_mask(shape: Shape) -> Array:
    """A mask of ones, but for the last third of the last sequence."""
    mask = np.ones(shape)
    if len(shape) > 1 and shape[0] > 1:
        mask[-1, ..., shape[-1] - shape[-1] // 3 :] = 0
    return mask


def _table_length(indices: ir.Value) -> int | None:
    """The length of the shortest table that `indices` look into, perhaps after being reshaped."""
    lengths, pending, seen = [], [indices], {indices}
    while pending:
        for node, position in pending.pop().uses():
            table, operator = node.inputs[0], operator_of(node)
            moves = operator and operator.moves and node.op_type != "Shape"
            if node.op_type == "Gather" and position == 1 and table and table.shape:
                lengths.append(table.shape[attributes_of(node).get("axis", 0)])
            elif moves or (operator and node.op_type == "Cast"):
                pending += [value for value in node.outputs if value not in seen]
                seen.update(node.outputs)
    return min((n for n in lengths if isinstance(n, int)), default=None)
