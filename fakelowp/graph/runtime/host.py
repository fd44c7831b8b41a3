"""Runs a node that no backend takes, on the first of these that has it: fakelowp's own operator
in float32; onnxruntime, where it is installed; ONNX's evaluator, for the operators that it gets
right. The evaluator ignores attributes and opsets without a word, so it is never tried on others,
unless a legacy profile has to give the bits that it gave.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from fakelowp._messages import one_line
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import ModelError, Unsupported
from fakelowp.graph.io.recorded import host_call_of
from fakelowp.graph.nodes import constant_of, describe, name_of, operator_objection
from fakelowp.graph.passes.partition import Region, oldest_ir_version
from fakelowp.graph.runtime.compiler import Constants, node_step
from fakelowp.graph.runtime.onnx_runtime import open_session
from fakelowp.graph.runtime.program import Step
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.registry import MICROSOFT, OLDEST_OPSET, ONNXRUNTIME_NORMS

_Run: TypeAlias = Callable[[Mapping[str, Any]], list[Any]]

# For each operator, the first opset from which a test holds the evaluator to a peer.
EVALUATOR_SINCE = {
    **dict.fromkeys(["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh"], 11),
    **dict.fromkeys(["Sin", "Sinh", "Tan", "Tanh", "Exp", "Log", "Pow", "Sigmoid", "Sqrt"], 11),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Softsign", "Selu"], 11),
    **dict.fromkeys(["MatMul", "Gemm", "Det", "NonZero", "ReduceMean", "ReduceSum"], 11),
    **dict.fromkeys(["Identity", "Concat", "Gather", "Reshape", "Shape", "Transpose"], 11),
    **dict.fromkeys(["Softmax", "Hardmax"], 13),
    **dict.fromkeys(["ReduceL1", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"], 11),
    **dict.fromkeys(["Shrink", "ThresholdedRelu"], 11),
    "Celu": 12,
    "Mish": 18,
    **dict.fromkeys(["Expm1", "Log1p", "LogCumSumExp", "MeanVarianceNormalization"], 29),
    "LayerNormalization": 17,
    "StringConcat": 20,
    "RegexFullMatch": 20,
}
NEWEST_TESTED_OPSET = 29
_OPSET_BESIDE_OTHER_DOMAINS = 21


def host_step(
    region: Region,
    opsets: Mapping[str, int],
    kernels: Kernels,
    profile: Profile,
    prefers_evaluator: bool = False,
) -> Step:
    """One host node as a step. Golden files of format version 1 need `prefers_evaluator`."""
    (node,) = region.nodes
    if call := host_call_of(node):
        values = filter(None, node.inputs)
        arguments = [name_of(v) if v.const_value is None else constant_of(v) for v in values]
        return Step(call.run, arguments, list(map(name_of, node.outputs)), describe(node))
    if prefers_evaluator and _evaluator_has(region, opsets):
        run = _in_evaluator(region.to_model(opsets))
    elif operator_objection(node, profile) is None:
        return node_step(node, kernels, profile, Constants())
    else:
        run = _in_another_runtime(region, opsets, _evaluator_is_right(node, opsets))
    names = list(map(name_of, region.feeds))
    return Step(
        lambda *inputs: run(dict(zip(names, inputs, strict=True))),
        names,
        list(map(name_of, region.outputs)),
        describe(node),
        traceable=False,
    )


def refuse_missing_operators(
    nodes: Iterable[ir.Node],
    opsets: Mapping[str, int],
    profile: Profile,
    prefer_evaluator: Container[ir.Node],
) -> None:
    """One error for all the host nodes that nothing can run."""
    missing = Counter[str]()
    for node in nodes:
        if not (objection := operator_objection(node, profile)):
            continue
        if host_call_of(node) or _evaluator_is_right(node, opsets):
            continue
        alone = Region.of_node(None, node)
        if node in prefer_evaluator and _evaluator_has(alone, opsets):
            continue
        try:
            _in_another_runtime(alone, opsets, can_evaluate=False)
        except Unsupported:
            missing[f"{node.domain}.{node.op_type}".removeprefix(".") + f" ({objection})"] += 1
    if missing:
        operators = [what if n == 1 else f"{n} x {what}" for what, n in missing.items()]
        advice = "" if _has_onnxruntime() else "; `pip install onnxruntime` gives the host more"
        raise Unsupported(
            f"neither the backend nor the host can run: {', '.join(operators)}{advice}"
        )


def _has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


def _evaluator_is_right(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    since = None if node.domain else EVALUATOR_SINCE.get(node.op_type)
    return since is not None and since <= opsets.get("", 0) <= NEWEST_TESTED_OPSET


def _evaluator_has(region: Region, opsets: Mapping[str, int]) -> bool:
    try:
        _in_evaluator(region.to_model(opsets))
    except (RuntimeError, TypeError, ImportError):
        return False
    return True


def _in_another_runtime(region: Region, opsets: Mapping[str, int], can_evaluate: bool) -> _Run:
    (node,) = region.nodes
    model = region.to_model(opsets)
    if not _has_onnxruntime():
        if can_evaluate:
            return _in_evaluator(model)
        raise Unsupported(f"{describe(node)} needs onnxruntime: pip install onnxruntime")

    def opened(model: onnx.ModelProto) -> _Run:
        try:
            return open_session(_at_oldest_opset(model), threads=1)
        except ValueError as error:
            if can_evaluate:
                return _in_evaluator(model)
            raise Unsupported(f"{describe(node)} cannot run: {one_line(error)[:200]}") from error

    if all(value.type is not None for value in region.feeds) or not _may_exist(node):
        return opened(model)

    # Shape inference has given up, and onnxruntime needs the dtypes.
    sessions: dict[tuple[Any, ...], _Run] = {}

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        dtypes = tuple(getattr(x, "dtype", None) for x in feeds.values())
        if dtypes not in sessions:
            sessions[dtypes] = opened(_with_dtypes(model, dtypes))
        return sessions[dtypes](feeds)

    return run


def _may_exist(node: ir.Node) -> bool:
    is_its_own = node.domain == MICROSOFT or (not node.domain and node.op_type in ONNXRUNTIME_NORMS)
    return is_its_own or onnx.defs.has(node.op_type, node.domain)


def _with_dtypes(model: onnx.ModelProto, dtypes: Iterable[np.dtype[Any] | None]) -> onnx.ModelProto:
    typed = onnx.ModelProto()
    typed.CopyFrom(model)
    for value, dtype in zip(typed.graph.input, dtypes, strict=True):
        if dtype is not None and not value.type.WhichOneof("value"):
            value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return typed


def _at_oldest_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """The oldest in which the node means the same, since onnxruntime lags behind ONNX."""
    (node,) = model.graph.node
    for entry in model.opset_import:
        if not entry.domain and node.domain:
            entry.version = min(entry.version, _OPSET_BESIDE_OTHER_DOMAINS)
        elif not entry.domain and onnx.defs.has(node.op_type, entry.version):
            since = onnx.defs.get_schema(node.op_type, entry.version).since_version
            entry.version = max(since, OLDEST_OPSET)
    model.ir_version = oldest_ir_version(model.opset_import)
    return model


def _in_evaluator(model: onnx.ModelProto) -> _Run:
    from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

    try:
        evaluator = ReferenceEvaluator(model)
    except ValueError as error:  # It reads the node's constants now.
        name = model.graph.node[0].name
        raise ModelError(f"node {name!r} is not valid: {one_line(error)[:200]}") from error

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        try:
            results = evaluator.run(None, dict(feeds))
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"ONNX's evaluator failed: {error}") from error
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]

    return run
