"""A backend of one kernel, and `verify_function`."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fakelowp._messages import unknown
from fakelowp._types import Array
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.formats import DTYPE_OF, FormatLike, get_format, is_float
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.backends import Runner
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.nodes import attributes_of, constant_of, name_of
from fakelowp.graph.passes.selection import profile_for
from fakelowp.kernels import reference
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.core.catalog import find_operator, newest_operator
from fakelowp.ops.core.registry import Operator
from fakelowp.testing.bounds.nodes import as_read
from fakelowp.testing.generate.cases import recipe_of
from fakelowp.testing.lone_kernels.calls import CKernel, PythonKernel, fewest_inputs
from fakelowp.testing.lone_kernels.forms import FORMS
from fakelowp.testing.verify.verdicts import Verification
from fakelowp.testing.verify.verification import verify

_FLOAT32 = np.dtype(np.float32)
_ONLY_ROUNDING = (
    "the function is within its derived bounds; to allow it orders of summation and elementary"
    " functions of its own, give any_order=True"
)


def _is_same(given: Any, wanted: Any) -> bool:
    """An attribute holds a float in float32."""
    if isinstance(given, float) and isinstance(wanted, float):
        return bool(np.float32(given) == np.float32(wanted))
    return bool(given == wanted)


class _KernelBackend:
    """Takes the nodes of one operator that the kernel can express. `fixed` are the attributes that
    it is written for, and `dtype` that of its arrays, or None for the node's own."""

    def __init__(
        self,
        name: str,
        kernel: PythonKernel | CKernel,
        operator: Operator,
        fixed: Mapping[str, Any],
        dtype: np.dtype[Any] | None,
    ) -> None:
        self.name, self._kernel, self._operator = name, kernel, operator
        self._fixed, self._dtype = operator.defaults | dict(fixed), dtype
        self._form = FORMS.get(operator.name)

    def supports(
        self,
        node: onnx.NodeProto,
        profile: Profile,
        opset: int,
        shapes: Mapping[str, Any],
        dtypes: Mapping[str, Any],
    ) -> bool:
        operator, form = self._operator, self._form
        if find_operator(node.domain, node.op_type, opset) is not operator:
            return False
        if len(node.input) not in self._kernel.counts or len(node.output) != 1:
            return False

        data = {
            dtypes[x] for i, x in enumerate(node.input) if x and i not in operator.control_inputs
        }
        if len(data) != 1 or (dtype := data.pop()) is None or not is_float(dtype):
            return False
        if profile.dtypes == "declared" and self._dtype is not None and dtype != self._dtype:
            return False

        given = map(ir.serde.deserialize_attribute, node.attribute)
        attributes = operator.defaults | dict(attributes_of(ir.Node("", node.op_type, [], given)))
        free = {*self._kernel.keywords, *(form.absorbs if form else ())}
        if not all(
            _is_same(attributes.get(x), self._fixed.get(x)) for x in attributes.keys() - free
        ):
            return False
        known = [shapes.get(name) for name in node.input]
        return form is None or (None not in known and form.takes(known, attributes))  # type: ignore[arg-type]

    def compile(self, model: onnx.ModelProto, profile: Profile) -> Runner:
        graph = load_model(model).graph

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            values = dict(feeds)
            for node in graph:
                values[name_of(node.outputs[0])] = self._run(
                    node, profile_for(node, profile), values
                )
            return [values[name_of(value)] for value in graph.outputs]

        return run

    @ieee_defaults
    def _run(self, node: ir.Node, profile: Profile, values: Mapping[str, Array]) -> Array:
        operator, attributes = self._operator, self._operator.defaults | dict(attributes_of(node))
        first: Any = node.inputs[0]
        declared = values.get(first.name, constant_of(first)).dtype  # type: ignore[union-attr]
        precision, inputs = as_read(node, operator, profile, values)
        for position, x in enumerate(inputs):
            if x is None or not is_float(x.dtype) or position in operator.control_inputs:
                continue
            if not operator.moves:
                numerics, is_operand = precision.numerics, position in operator.operands
                side = position != operator.operands[0] if is_operand else 0
                x = reference.round(x, numerics.operands[side] if is_operand else numerics.load)
            inputs[position] = x.astype(self._dtype or declared)

        if self._form is None:
            y = self._kernel(attributes, inputs)
        else:
            on_rows = attributes | {"axis": -1}
            y = self._form.run(partial(self._kernel, on_rows), inputs, attributes)
        if not is_float(y.dtype):
            return y
        # A result that its format does not hold must fail, and not be rounded here.
        y = y.astype(np.float32)
        is_exact = np.array_equal(y.astype(declared).astype(np.float32), y, equal_nan=True)
        return y.astype(declared) if is_exact else y


def _array_dtype(dtype: FormatLike, profile: Profile, operator: Operator) -> np.dtype[Any]:
    format = get_format(dtype)
    if format not in DTYPE_OF:
        raise ValueError(f"no array has the dtype {format}; leave out dtype to get float32")
    if profile.dtypes != "declared" and format != get_format(_FLOAT32):
        numerics = profile.resolve(NodeLabels(operator.name))
        given = (numerics.operands[0] if operator.operands else numerics.load).format
        if format != given:
            raise ValueError(
                f"the inputs of {operator.name} are {given} under {profile.name}, not {format};"
                " give a profile that stores that dtype, or 'ieee'"
            )
    return DTYPE_OF[format]


def verify_function(
    function: Callable[..., Any],
    op: str,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    dtype: FormatLike | None = None,
    attributes: Mapping[str, Any] | None = None,
    any_order: bool = False,
    limits: str | None = None,
    examples: int | None = None,
    seed: int = 0,
) -> Verification:
    """Runs `verify`'s cases of one operator on a plain Python function, or on a C function.

    The function gets inputs that are already rounded to the profile's format, and must round its
    result. docs/bounds.md lists the shapes that it gets, and how a C function is called.

    Args:
        function: Takes the operator's inputs as arrays, and returns its result. A parameter with
            the name of an attribute gets that attribute. A ctypes function needs its `argtypes`.
        op: An ONNX operator, such as "MatMul", "Softmax" or "Exp".
        profile: The arithmetic that the function should have.
        dtype: That of its arrays. By default float32; but under a profile that follows dtypes, a
            Python function gets float32, float16 and bfloat16 in turn.
        attributes: Those that it is written for, where they are not the operator's defaults.
        any_order: Results need only lie within their derived bounds, and not match in their bits.
        limits: A standard for elementary functions, as in `function_bound`. It implies `any_order`.
        examples: As in `verify`; by default the operator's whole plan.
        seed: The same seed gives the same cases.

    Returns:
        The verdict, with a shrunk case if the function failed.

    Example: `assert fl.verify_function(my_softmax, op="Softmax", profile="fp32", any_order=True)`.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")
    recipe_of(op)
    operator, chosen = newest_operator(op), get_profile(profile)
    for name in (attributes or {}).keys() - operator.keywords.keys():
        raise unknown(f"attribute of {op}", name, operator.keywords)

    arrays = None if dtype is None else _array_dtype(dtype, chosen, operator)
    kernel: PythonKernel | CKernel
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        kernel = CKernel(function, operator, arrays := arrays or _FLOAT32)
    else:
        kernel = PythonKernel(function, operator)
    if kernel.counts.stop <= (fewest := fewest_inputs(operator)):
        raise TypeError(
            f"{op} has {fewest} inputs, but the function takes {kernel.counts.stop - 1}"
        )

    name = getattr(function, "__name__", "the function")
    backend: Any = _KernelBackend(name, kernel, operator, attributes or {}, arrays)
    check = partial(
        verify, backend=backend, operators=[op], profile=chosen, examples=examples, seed=seed
    )
    result = check(any_order=any_order, limits=limits)
    notes = list(result.notes)
    is_by_bits = not any_order and not limits
    if is_by_bits and result.status == "failed" and not result.error and check(any_order=True):
        notes.append(_ONLY_ROUNDING)
    return replace(result, notes=notes, replay=None)
