"""Wraps the supported regions of a model in Onnxifi nodes."""

import onnx
import onnx_ir as ir

from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike
from fakelowp.arithmetic.per_node.selectors import Selectors
from fakelowp.graph.backends import BackendLike, get_backend, remember
from fakelowp.graph.io import onnxifi
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import with_nested
from fakelowp.graph.passes.partition import partition
from fakelowp.graph.passes.placement import announce, place


def offload(
    model: ModelLike,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: BackendLike = "native",
    block_list: Selectors = (),
    keep_fp32: Selectors = (),
    strict: bool = False,
) -> onnx.ModelProto:
    """A new model in which each maximal region that `backend` supports is one Onnxifi node.

    Blocked and unsupported nodes stay outside, to run on the host. The model's metadata
    `fakelowp.host_nodes` lists them.

    Args:
        model: An ONNX model, or its path.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: A name or a backend object.
        block_list: Selectors of nodes to leave outside; see `fl.Select`.
        keep_fp32: Selectors of nodes that compute in float32 inside their region.
        strict: Whether a node on the host is an error.

    Returns:
        A model that holds its weights. If they exceed 2 GiB, save it with
        `onnx.save(result, path, save_as_external_data=True)`.

    Examples:
        >>> [node.op_type for node in fl.offload(square, profile="h100-bf16").graph.node]
        ['Onnxifi']
    """
    loaded, backend = load_model(model), get_backend(backend)
    placement = place(loaded, profile, backend, block_list=block_list, keep_fp32=keep_fp32)
    announce(placement, strict)
    remember(backend)

    regions = partition(placement.targets)
    nodes = []
    for index, region in enumerate(regions):
        target = region.target or placement.opened.get(region.nodes[0])
        if target is None:
            nodes.append(ir.to_proto(region.nodes[0]))
            continue
        name = f"Onnxifi_{index}"
        body = ir.GraphView(region.inputs, region.outputs, nodes=region.nodes, name=name)
        kept = [
            node.name or "" for node in with_nested(region.nodes) if node in placement.keep_fp32
        ]
        nodes.append(onnxifi.make_node(name, body, target.asked, backend.name, kept))

    onnxifi.record_host_nodes(loaded, placement.host_reasons)
    graph = loaded.graph
    used = {*graph.outputs, *(value for region in regions for value in region.inputs)}
    constants = [value for value in graph.initializers.values() if value in used]
    loaded.graph = ir.GraphView(  # type: ignore[assignment]
        graph.inputs,
        graph.outputs,
        nodes=[],
        initializers=constants,
        name=graph.name or "main",
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        metadata_props=graph.metadata_props,
    )
    result = ir.to_proto(loaded)
    result.graph.node.extend(nodes)
    return result
