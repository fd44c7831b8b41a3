"""A model may itself declare 16-bit tensors. Its float32 baseline has to do without them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.backends import get_backend
from fakelowp.graph.nodes import name_of
from fakelowp.graph.passes.partition import Region
from fakelowp.graph.runtime.program import Step

_HALVES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_DTYPE_ATTRIBUTES = "to", "output_dtype"


def declares_halves(region: Region) -> bool:
    return any(value.dtype in _HALVES for value in (*region.inputs, *region.outputs))


def declared(value: ir.Value, x: Any) -> Any:
    return x.astype(value.dtype.numpy()) if value.dtype and value.dtype in _HALVES else x


def as_declared(step: Step, region: Region) -> Step:
    """The step, taking widened values too."""
    dtypes = {name_of(v): v.dtype.numpy() for v in region.feeds if v.dtype and v.dtype in _HALVES}
    return _converting(step, dtypes)


def widened_step(region: Region, opsets: Mapping[str, int], profile: Profile) -> Step:
    model = region.to_model(opsets)
    graph = model.graph
    attributes = [a for node in graph.node for a in node.attribute]
    for value in *graph.input, *graph.output, *graph.value_info:
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for attribute in attributes:
        if attribute.name in _DTYPE_ATTRIBUTES and attribute.i in _HALVES:
            attribute.i = onnx.TensorProto.FLOAT
    for tensor in *graph.initializer, *(a.t for a in attributes):
        if tensor.data_type in _HALVES:
            wide = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))

    runner = get_backend("native").compile(model, profile)
    names = list(map(name_of, region.feeds))
    step = Step(
        lambda *values: runner(dict(zip(names, values, strict=True))),
        names,
        list(map(name_of, region.outputs)),
    )
    return _converting(step, {name_of(v): np.float32 for v in region.feeds if v.dtype in _HALVES})


def _converting(step: Step, dtypes: Mapping[str, Any]) -> Step:
    def run(*arguments: Any) -> Sequence[Any]:
        return step.run(
            *(
                x.astype(dtypes[name], copy=False)
                if isinstance(name, str) and name in dtypes and is_float(x.dtype)
                else x
                for name, x in zip(step.arguments, arguments, strict=True)
            )
        )

    return replace(step, run=run) if dtypes else step
