"""From an FX graph of ATen operators, with concrete shapes, to ONNX nodes."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fakelowp._messages import one_line
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.per_node.selectors import NodeLabels, Phase
from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Builder, Eager, Recorder, Symbol, Value
from fakelowp.graph.passes.selection import ALIAS, labels_as_metadata
from fakelowp.kernels import get_kernels
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.torch._private import OpOverload, tree_leaves
from fakelowp.torch.aten.calls.gradients import role_of
from fakelowp.torch.aten.calls.strides import call_as_metadata, strides_as_metadata
from fakelowp.torch.aten.calls.work import is_product
from fakelowp.torch.aten.control_flow import nodes_within
from fakelowp.torch.aten.kernels import Lowered, lower
from fakelowp.torch.aten.scopes import Scopes
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.tensors import HALVES, Results, results_of

# Where autograd adds two gradients, the node has no module, but only the stack trace of the
# operator whose gradient came last. So torch.compile's traces end in a line with the module's path.
PATH_IN_TRACE = "  in the module: "
_SCOPE = "fakelowp.scope"

# Tables of positions are made with these, and devices differ in them.
_DEVICE_FUNCTIONS = {"cos", "div", "exp", "log", "pow", "rsqrt", "sin", "sqrt"}


def module_path(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    if stack:
        return str(list(stack.values())[-1][0])
    _, found, rest = (node.meta.get("stack_trace") or "").rpartition(PATH_IN_TRACE)
    return rest.partition("\n")[0] if found else ""


def operator_label(target: Any) -> str:
    """Our own operators go by the names of those that they stand for."""
    return str(target).replace("fakelowp.", "aten.", 1)


def labels_of_call(node: Node, phase: Phase) -> NodeLabels:
    phase, weight = role_of(node, phase)
    aten, alias = operator_label(node.target), node.meta.get(ALIAS, "")
    return NodeLabels(module=module_path(node), aten=aten, phase=phase, weight=weight, alias=alias)


def name_scopes(graph: Graph, phase: Phase = "forward") -> None:
    """Before any part of the graph is translated.

    Version 0.1.0 named nodes as FX does, by counting through the whole graph. Programs may have
    those names in `keep_fp32`, so each stays as an alias unless another node has it now.
    """
    scopes, calls = Scopes(), [n for n in nodes_within(graph) if isinstance(n.target, OpOverload)]
    for node in calls:
        node.meta[_SCOPE] = scopes.next(labels_of_call(node, phase))
    taken = set(map(scope_of, calls))
    for node in calls:
        counted = "/".join(filter(None, (module_path(node), node.name)))
        node.meta[ALIAS] = "" if counted in taken else counted


def scope_of(node: Node) -> str:
    return str(node.meta.get(_SCOPE, node.name))


def used_results(node: Node, example: Any) -> Results:
    """The node's results, with None for each after the first that nothing uses."""
    results = results_of(example)
    if not results.several or any(user.target is not operator.getitem for user in node.users):
        return results
    used = {0, *(user.args[1] for user in node.users if user.users)}
    return results._replace(specs=[s if i in used else None for i, s in enumerate(results.specs)])


def constant_of(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def runs_as_declared(nodes: Iterable[Node], is_promised: bool = False) -> bool:
    """Whether no profile will round their float32 tensors, as none does beside 16-bit ones.

    Float64 rules it out: most operators take that only in constants, computed ahead.
    """
    values = tree_leaves([node.meta.get("val") for node in nodes])
    dtypes = {x.dtype for x in values if isinstance(x, torch.Tensor)}
    return (is_promised or not dtypes.isdisjoint(HALVES)) and torch.float64 not in dtypes


def translate(
    recorder: Recorder,
    node: Node,
    values: dict[Node, Value],
    phase: Phase = "forward",
    as_declared: bool = False,
) -> Value:
    """Raises Unsupported if the node has no translation."""
    args: Any
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if "as_strided" in str(node.target):
        base = node.all_input_nodes[0].meta["val"]
        if base.storage_offset() or not base.is_contiguous():
            raise Unsupported("it depends on how its input lies in memory")
    labels, results = labels_of_call(node, phase), used_results(node, node.meta.get("val"))
    recorder.scope = scope_of(node)
    examples = map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    lowered = record(recorder, labels, node.target, args, kwargs, results, examples, as_declared)
    if lowered.updates:
        raise Unsupported("it writes into its inputs")
    return lowered.values if results.several else lowered.values[0]


@ieee_defaults
def record(
    recorder: Recorder,
    labels: NodeLabels,
    target: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Results,
    examples: Any,
    as_declared: bool = False,
) -> Lowered:
    """`examples` are the arguments as PyTorch has them, for their strides.

    What depends on no input comes from shapes and literals. It is computed now, in the dtypes
    that it declares, unless it needs the device's unit, or is one of the device's functions in a
    graph that runs `as_declared`.
    """
    builder: Builder = recorder
    has_inputs = any(isinstance(leaf, Symbol) for leaf in tree_leaves([list(args), dict(kwargs)]))
    is_function = isinstance(target, OpOverload) and base_name(target) in _DEVICE_FUNCTIONS
    needs_device = is_product(target) or (as_declared and is_function)
    if not has_inputs and not (needs_device and is_float(results.first.dtype)):
        builder = Eager(get_kernels("native"), PROFILES["ieee"])
    recorder.metadata = labels_as_metadata(labels) | strides_as_metadata(target, examples)
    recorder.metadata |= call_as_metadata(target, args, kwargs, results, *examples[0][:1])
    try:
        return lower(builder, target, args, kwargs, results)
    except Unsupported:
        raise
    except (ValueError, TypeError) as error:
        # PyTorch has accepted these arguments, so it is ONNX's operator that does not take them.
        raise Unsupported(one_line(error)) from error
