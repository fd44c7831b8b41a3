"""Drawn cases in each dtype that a profile has arithmetic for.

Cases are drawn in float32. Under a profile that follows dtypes, that alone would never reach a
16-bit rounding or a matrix unit.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from fakelowp.arithmetic.profiles import Profile
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.core.catalog import newest_operator
from fakelowp.ops.core.registry import MICROSOFT
from fakelowp.testing.generate.drawing.case import Case

FLOAT32 = np.dtype(np.float32)
DECLARED_DTYPES = FLOAT32, np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)

# The later of these opsets differs only in letting convolutions, pools and others take bfloat16.
_WITH_BFLOAT16 = {21: 22}
# Before these opsets, ONNX defines them with a float32 constant, and so rejects any other dtype.
_ONLY_FLOAT32_BEFORE = {"MeanVarianceNormalization": 29}


def stressing(profile: Profile, dtype: np.dtype[Any]) -> Profile:
    """The profile to draw values for: its ties and edges are those that tensors of `dtype` meet."""
    if profile.dtypes != "declared":
        return profile
    numerics = replace(profile, rules=()).resolve(dtypes=[dtype])
    return Profile(profile.name, numerics.storage.format, numerics.unit)


@ieee_defaults
def retyped(dtype: np.dtype[Any], case: Case) -> Case:
    """The case with its float32 tensors in `dtype`, as far as its operators allow."""
    if dtype == FLOAT32:
        return case
    opset = _WITH_BFLOAT16.get(case.opset, case.opset)
    fixed = {name for node in case.nodes for name in _inputs_that_refuse(node, dtype, opset)}
    tensors = {
        name: x.astype(dtype) if x.dtype == FLOAT32 and name not in fixed else x
        for name, x in case.tensors.items()
    }
    return replace(case, tensors=tensors, opset=opset)


def has_dtype(case: Case, dtype: np.dtype[Any]) -> bool:
    return any(x.dtype == dtype for x in case.tensors.values())


def _inputs_that_refuse(node: onnx.NodeProto, dtype: np.dtype[Any], opset: int) -> Iterator[str]:
    # onnxruntime's scales have the dtype of the data.
    if node.domain == MICROSOFT or not (node.domain or onnx.defs.has(node.op_type, opset)):
        return
    if opset < _ONLY_FLOAT32_BEFORE.get(node.op_type, 0):
        yield from node.input
        return
    if node.domain:
        control_inputs = newest_operator(node.op_type).control_inputs
        yield from (name for i, name in enumerate(node.input) if i in control_inputs)
        return
    parameters = onnx.defs.get_schema(node.op_type, opset).inputs
    for position, name in enumerate(node.input):
        parameter = parameters[min(position, len(parameters) - 1)]  # The last may be variadic.
        if f"tensor({dtype})" not in parameter.types:
            yield name
