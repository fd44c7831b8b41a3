"""Runs an oracle's cases through a Session, and compares by bits."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import fakelowp as fl
from spec.arithmetic import Constant
from spec.cases import DOMAIN, ORACLES

# A legacy profile leaves a Cast to these on the host, as tests/released shows.
_NEWER_TYPES = [
    getattr(TensorProto, name)
    for name in ("INT4", "UINT4", "FLOAT6E2M3", "FLOAT6E3M2", "FLOAT8E8M0")
]


def disagreements(operator, arithmetic):
    """Yields a description of each output on which fakelowp and the operator's oracles differ."""
    for oracle in ORACLES[operator]:
        for number, case in enumerate(oracle.cases):
            if arithmetic.is_legacy and case.attributes.get("to") in _NEWER_TYPES:
                continue
            for difference in compare(oracle, case, arithmetic):
                yield f"{oracle.function.__name__}, case {number} {case.attributes}, {difference}"


def compare(oracle, case, arithmetic):
    for inputs in _as_feeds_and_constants(case, arithmetic.declared):
        actual = _run(oracle, case, inputs, arithmetic.profile)
        expected = _expect(oracle, case, inputs, arithmetic.for_graph(_dtypes(case, inputs)))
        constants = [i for i, x in enumerate(inputs) if isinstance(x, Constant)]
        for output in range(case.outputs):
            if difference := bit_difference(actual[output], expected[output]):
                yield f"constant inputs {constants}, output {output}: {difference}"


def bit_difference(actual, expected):
    """None if the bits are the same. Any NaN equals any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    bits = f"u{actual.itemsize}"
    differs = (actual.view(bits) != expected.view(bits)) & ~(np.isnan(actual) & np.isnan(expected))
    if not differs.any():
        return None
    first = tuple(np.argwhere(differs)[0].tolist())
    return (
        f"{differs.sum()} of {differs.size} differ;"
        f" at {first} is {actual[first].item()!r}, not {expected[first].item()!r}"
    )


def _as_feeds_and_constants(case, declared):
    """All inputs fed; then only the first; then all but the first.

    Constants are prepared ahead of a run, by code of their own. One input is always fed, as what
    depends on constants alone is not rounded.
    """
    with np.errstate(over="ignore"):
        inputs = [
            x.astype(declared) if x is not None and x.dtype == np.float64 else x
            for x in case.inputs
        ]
    yield inputs
    if len(inputs) > 1:
        first, *others = inputs
        yield [first, *(x if x is None else x.view(Constant) for x in others)]
        yield [first.view(Constant), *others]


def _dtypes(case, inputs):
    """Those of the graph's tensors."""
    cast_to = [case.attributes["to"]] if "to" in case.attributes else []
    given = [x.dtype for x in inputs if x is not None]
    return [*given, *map(helper.tensor_dtype_to_np_dtype, cast_to)]


def _expect(oracle, case, inputs, arithmetic):
    # ONNX stores a float attribute as float32.
    attributes = {
        name: np.float32(value) if isinstance(value, float) else value
        for name, value in case.attributes.items()
    }
    with np.errstate(all="ignore"):
        results = oracle.function(arithmetic, *inputs, **attributes)
    return results if isinstance(results, tuple) else (results,)


def _run(oracle, case, inputs, profile):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    outputs = [f"y{i}" for i in range(case.outputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: x for name, x in given.items() if not isinstance(x, Constant)}
    graph = helper.make_graph(
        [
            helper.make_node(
                oracle.operator, names, outputs, domain=oracle.domain, **case.attributes
            )
        ],
        oracle.operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in given.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", case.opset), helper.make_opsetid(oracle.domain or DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets)
    # Without `strict`, an unsupported node would run on the host.
    return fl.Session(model, profile=profile, strict=True).run(None, feeds)
