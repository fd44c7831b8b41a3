"""The stored form of an offloaded model: the Onnxifi node, and the list of nodes left outside."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import ModelError
from fakelowp.graph.nodes import attributes_of, describe, name_of, with_nested
from fakelowp.ops.core.registry import DOMAIN

FORMAT_VERSION = 1
HOST_NODES = "fakelowp.host_nodes"
_STORED = "fakelowp.stored"


class Stored(NamedTuple):
    """What the Onnxifi node that held a node said about it."""

    profile: Profile
    backend: str
    keep_fp32: bool


def is_onnxifi(node: onnx.NodeProto | ir.Node) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, "Onnxifi")


def make_node(
    name: str, body: ir.GraphView, profile: Profile, backend: str, keep_fp32: Sequence[str]
) -> onnx.NodeProto:
    """Constants are inputs of the node, so that they stay in the outer graph's initializers."""
    node = onnx.helper.make_node(
        "Onnxifi",
        [name_of(value) for value in body.inputs],
        [name_of(value) for value in body.outputs],
        name=name,
        domain=DOMAIN,
        format_version=FORMAT_VERSION,
        profile=profile_to_toml(profile),
        backend=backend,
        body=ir.serde.serialize_graph(body),  # type: ignore[arg-type]
    )
    strings = onnx.AttributeProto.STRINGS
    node.attribute.append(onnx.helper.make_attribute("keep_fp32", keep_fp32, attr_type=strings))
    return node


def record_host_nodes(model: ir.Model, reasons: Mapping[ir.Node, str]) -> None:
    model.opset_imports[DOMAIN] = FORMAT_VERSION
    model.metadata_props[HOST_NODES] = json.dumps({n.name: why for n, why in reasons.items()})


def stored_host_reasons(model: ir.Model) -> dict[str, str] | None:
    """Each host node's reason, by its name; None unless the model was offloaded."""
    text = model.metadata_props.get(HOST_NODES)
    if text is None:
        return {} if any(map(stored_for, model.graph)) else None
    try:
        return {name: str(reason) for name, reason in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        raise ModelError(
            f"the model's metadata {HOST_NODES} is damaged; offload it again"
        ) from None


def stored_for(node: ir.Node) -> Stored | None:
    stored: Stored | None = node.meta.get(_STORED)
    return stored


def unwrap(model: ir.Model) -> None:
    """Replaces each Onnxifi node by its body, whose nodes remember its settings."""
    wrappers = list(filter(is_onnxifi, model.graph))
    for wrapper in wrappers:
        try:
            _inline(model.graph, wrapper)
        except (KeyError, TypeError, AttributeError) as error:
            raise ModelError(
                f"{describe(wrapper)} has a missing or damaged attribute ({error}); offload again"
            ) from error
        except ValueError as error:
            raise ModelError(f"{describe(wrapper)}: {error}") from error
    if len(wrappers) > 1:
        passes.NameFixPass()(model)


def _inline(graph: ir.Graph, wrapper: ir.Node) -> None:
    attributes = attributes_of(wrapper)
    if attributes["format_version"] != FORMAT_VERSION:
        raise ModelError(
            f"it has format_version {attributes['format_version']}, and this release of fakelowp"
            f" reads {FORMAT_VERSION}; upgrade fakelowp"
        )
    profile = profile_from_toml(attributes["profile"])
    if not isinstance(attributes["backend"], str):
        raise TypeError("backend is not a name")
    body: ir.Graph = attributes["body"]
    nodes, results, kept = list(body), list(body.outputs), set(attributes["keep_fp32"])
    for node in with_nested(nodes):
        node.meta[_STORED] = Stored(profile, attributes["backend"], node.name in kept)
    for inner, outer in zip(body.inputs, wrapper.inputs, strict=True):
        if outer is not None:
            inner.replace_all_uses_with(outer)
    body.outputs.clear()
    body.remove(nodes)
    graph.insert_before(wrapper, nodes)
    for inner, outer in zip(results, wrapper.outputs, strict=True):
        inner.name, inner.type, inner.shape = outer.name, outer.type, outer.shape
        outer.replace_all_uses_with(inner, replace_graph_outputs=True)
    graph.remove(wrapper, safe=True)
