"""What selectors see of an ONNX graph."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal, get_args

import onnx
import onnx_ir as ir

from fakelowp._messages import unknown
from fakelowp.arithmetic.catalog import for_shapes
from fakelowp.arithmetic.formats import FP32, get_format
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import (
    ALIGNMENT,
    MATRIX_PRODUCTS,
    WEIGHT_SIDES,
    AtenCall,
    NodeLabels,
    Phase,
    Select,
    Selectors,
    get_selects,
    layout_of,
    standard_type,
)
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import ModelError
from fakelowp.graph.nodes import ATEN_OPERATOR as ATEN_OPERATOR
from fakelowp.graph.nodes import graphs_in, is_control_flow, subgraphs, with_nested
from fakelowp.graph.passes.marks.shape_arithmetic import is_shape_arithmetic
from fakelowp.ops.core.catalog import domain_of
from fakelowp.ops.core.registry import MICROSOFT

# Node metadata from our own front ends.
MODULE_PATH = "fakelowp.module"
PHASE = "fakelowp.phase"
LAYOUT = "fakelowp.layout"
STRIDES = "fakelowp.strides"
CALL = "fakelowp.call"
WEIGHT = "fakelowp.weight"
SELECTED_AS = "fakelowp.selected_as"  # For a cast, the operator type of the node that it serves.
ALIAS = "fakelowp.alias"  # What stands for the name's path in another name that selects the node.
COPY_OF = "fakelowp.copy_of"  # In unrolled control flow, the name of the original node.
# With that, of a random node: how many copies come before it.
EARLIER_DRAWS = "fakelowp.earlier_draws"
WITHIN = "fakelowp.within"  # The control flow around the node, as JSON.
# Metadata of an initializer: the name of the Constant node that it replaces.
CONSTANT_NODE = "fakelowp.constant_node"
# From torch.onnx.export: a Python list of the enclosing modules' paths, then the node's own name.
_NAME_SCOPES = "pkg.torch.onnx.name_scopes"
_PHASES: dict[str | None, Phase] = {phase: phase for phase in get_args(Phase)}


def labels_of(node: ir.Node) -> NodeLabels:
    labels = labels_from(node.op_type, node.name or "", node.metadata_props)
    if node.domain == MICROSOFT:
        weight = 1 if node.op_type == "Attention" else labels.weight  # That of its projection.
        labels = labels._replace(domain=MICROSOFT, weight=weight)
    if standard_type(node.op_type) not in MATRIX_PRODUCTS or labels.layout:
        return labels
    return labels._replace(layout=layout_of(*map(node.attributes.get_int, ("transA", "transB"))))


def labels_from(op_type: str, name: str, metadata: Mapping[str, str]) -> NodeLabels:
    name = metadata.get(COPY_OF, name)
    labels = NodeLabels(
        metadata.get(SELECTED_AS, op_type),
        name,
        _module_from(name, metadata),
        metadata.get(ATEN_OPERATOR, ""),
        _PHASES.get(metadata.get(PHASE), "forward"),
        metadata.get(LAYOUT, ""),
        _strides_from(metadata[STRIDES]) if STRIDES in metadata else (),
        _call_from(metadata.get(CALL, "{}")),
        alias=f"{metadata[ALIAS]}/{name.rpartition('/')[2]}" if ALIAS in metadata else "",
        within=_enclosing_from(metadata[WITHIN]) if WITHIN in metadata else (),
    )
    if (draws := metadata.get(EARLIER_DRAWS, "")).isdecimal():
        return labels._replace(earlier_draws=int(draws))
    if (op_type := standard_type(op_type)) not in WEIGHT_SIDES:
        return labels
    return labels._replace(weight=_weight_of(op_type, labels, metadata.get(WEIGHT)))


def _weight_of(op_type: str, labels: NodeLabels, mark: str | None) -> Literal[0, 1] | None:
    """PyTorch's operators do not say which tensor is a parameter. A right operand counts as a
    weight if it is one matrix, also one that is only repeated for a batch."""
    if op_type.startswith("Conv"):
        return 0
    if not labels.aten or labels.phase in ("grad_input", "grad_weight"):
        return None if mark is None else 0 if mark == "left" else 1
    right = labels.strides[-1] if labels.strides else ()
    return 1 if len(right) == 2 or right[:1] == (0,) else None


@lru_cache(maxsize=1024)
def _call_from(text: str) -> AtenCall:
    try:
        fields = json.loads(text)
        arguments, result = fields.get("arguments", ()), fields.get("result")
        return AtenCall(
            tuple(x if x is None or isinstance(x, str) else float(x) for x in arguments),
            get_format(result) if result else None,
            int(fields.get("offset", 0)) % ALIGNMENT,
            tuple(map(int, fields.get("shape", ()))),
        )
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ModelError(f"a node's metadata {CALL} is damaged: {error}") from None


@lru_cache(maxsize=1024)
def _strides_from(text: str) -> tuple[tuple[int, ...], ...]:
    try:
        return tuple(tuple(map(int, strides)) for strides in json.loads(text))
    except (ValueError, TypeError, RecursionError, OverflowError) as error:
        raise ModelError(f"a node's metadata {STRIDES} is damaged: {error}") from None


@lru_cache(maxsize=1024)
def _enclosing_from(text: str) -> tuple[tuple[str, str], ...]:
    try:
        return tuple((str(op_type), str(name)) for op_type, name in json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"a node's metadata {WITHIN} is damaged: {error}") from None


def mark_enclosing(graph: ir.Graph) -> None:
    """Notes in each node the control flow around it, so that a rule for that reaches it."""
    for node in filter(is_control_flow, with_nested(graph)):
        around = json.dumps([*labels_of(node).within, (node.op_type, original_name(node))])
        for body in subgraphs(node):
            for inner in body:
                inner.metadata_props[WITHIN] = around


def profile_for(node: ir.Node, profile: Profile) -> Profile:
    """The node's own profile, with the rules applied.

    What is computed from shapes alone is rounded only to the dtypes that it declares, and not even
    to those if it is kept in float32.
    """
    own = profile.for_node(labels_of(node)) if profile.rules or profile.recipe else profile
    if is_shape_arithmetic(node):
        is_kept = profile.dtypes == "declared" and own.widens and own.storage == FP32
        return for_shapes(own if is_kept else profile)
    return own


def labels_as_metadata(labels: NodeLabels) -> dict[str, str]:
    phase = "" if labels.phase == "forward" else labels.phase
    metadata = {ATEN_OPERATOR: labels.aten, MODULE_PATH: labels.module, PHASE: phase}
    metadata[ALIAS] = labels.alias
    if labels.weight is not None:
        metadata[WEIGHT] = "right" if labels.weight else "left"
    return {key: value for key, value in metadata.items() if value}


def module_of(node: ir.Node) -> str:
    """The path, as `named_modules()` has it, of the module that the node came from, or ""."""
    return _module_from(original_name(node), node.metadata_props)


def original_name(node: ir.Node) -> str:
    """Its name, or in unrolled control flow that of the node which it is a copy of."""
    return node.metadata_props.get(COPY_OF, node.name or "")


def _module_from(name: str, metadata: Mapping[str, str]) -> str:
    if MODULE_PATH in metadata:
        return metadata[MODULE_PATH]
    if _NAME_SCOPES in metadata:
        scopes: list[str] = re.findall(r"'([^']*)'", metadata[_NAME_SCOPES])
        return scopes[-2] if len(scopes) > 1 else ""
    # Where both branches of an If have a name, the loader puts its own path before the second.
    name = name[name.rfind("//") + 1 :]
    if not name.startswith("/"):
        return ""
    # PyTorch's older exporter names a node /encoder/layer.0/output/Add. It repeats the name of a
    # Sequential, as in /layer1/layer1.0/conv1/Conv.
    scopes = name.split("/")[1:-1]
    inner = [*scopes[1:], ""]
    return ".".join(a for a, b in zip(scopes, inner, strict=False) if not b.startswith(f"{a}."))


def selected(graph: ir.Graph, selectors: Selectors, argument: str) -> set[ir.Node]:
    """The nodes that the selectors name.

    A selector that matches nothing is an error, unless it is an operator that might occur.
    To select control flow is to select all that is inside it.
    """
    selects = get_selects(selectors)
    if not selects:
        return set()
    labels = {node: labels_of(node) for node in with_nested(graph)}
    known = dict.fromkeys(
        label for node in labels.values() for label in (*node.operators, node.name, *node.modules)
    )
    initializers = [value for inner in graphs_in(graph) for value in inner.initializers.values()]
    constants = {value.metadata_props.get(CONSTANT_NODE) for value in initializers}
    # There can be one plain name for each node, so those are matched all at once.
    plain = {s: str(s) for s in selects if s == Select(str(s)) and str(s) in known}
    others = [select for select in selects if select not in plain]
    for select in others:
        name = str(select)
        harmless = name in constants or onnx.defs.has(name) or domain_of(name)
        if not harmless and not any(map(select.matches, labels.values())):
            raise unknown(f"node name, operator type or module in {argument}:", name, known)
    merged = [*others, Select(list(plain.values()))] if plain else others
    matched = [node for node in labels if any(select.matches(labels[node]) for select in merged)]
    return set(with_nested(matched))


def _describes_device(rule: Rule) -> bool:
    """A device's rule for an operator is no mistake just because this model lacks the operator."""
    where = rule.where
    is_general = not (
        where.may_name_modules or where.name or rule.storage or rule.unit or rule.recipe
    )
    return is_general and all(onnx.defs.has(op) or domain_of(op) for op in where.op)


def unmatched(rules: Sequence[Rule], nodes: Iterable[ir.Node]) -> list[Rule]:
    rules = [rule for rule in rules if not _describes_device(rule)]
    labels = list(map(labels_of, nodes)) if rules else []
    return [rule for rule in rules if not any(map(rule.where.matches, labels))]
