"""Decides where each node runs, and in which arithmetic."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

from fakelowp._messages import listing, unknown
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import HostFallbackWarning, Unsupported
from fakelowp.graph.backends import Backend, BackendLike, KernelBackend, get_backend
from fakelowp.graph.io import onnxifi
from fakelowp.graph.io.loading import CONSTANT_NODE
from fakelowp.graph.nodes import operator_objection, reads
from fakelowp.graph.passes.shape_arithmetic import mark_shape_arithmetic
from fakelowp.ops.core.catalog import find_operator
from fakelowp.ops.core.registry import DOMAIN

_BLOCKED = "it is in block_list"
_KEPT = "it is in keep_fp32"


class HostNode(NamedTuple):
    """A node that runs on the host, in float32, without emulation."""

    name: str
    op_type: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name!r} ({self.op_type}): {self.reason}"


@dataclass(frozen=True, eq=False)
class Target:
    profile: Profile
    backend: Backend


@dataclass
class Placement:
    """The nodes that the outputs depend on, in order, each with its target or None for the host."""

    targets: dict[ir.Node, Target | None] = field(default_factory=dict)
    host_reasons: dict[ir.Node, str] = field(default_factory=dict)
    keep_fp32: set[ir.Node] = field(default_factory=set)

    @property
    def host_nodes(self) -> tuple[HostNode, ...]:
        return tuple(HostNode(n.name or "", n.op_type, why) for n, why in self.host_reasons.items())


def place(
    model: ir.Model,
    profile: ProfileLike | None,
    backend: BackendLike | None,
    *,
    block_list: Iterable[str] = (),
    keep_fp32: Iterable[str] = (),
    as_stored: bool = False,
) -> Placement:
    """With `as_stored`, an offloaded model keeps its host nodes, and whatever is not given here."""
    chosen_profile = None if profile is None else get_profile(profile)
    chosen_backend = None if backend is None else get_backend(backend)
    blocked = _names(model.graph, block_list, "block_list")
    kept = _names(model.graph, keep_fp32, "keep_fp32")
    left_outside = onnxifi.stored_host_reasons(model) if as_stored else None
    default = onnxifi.Stored(get_profile(DEFAULT_PROFILE), "native", keep_fp32=False)
    mark_shape_arithmetic(model.graph)

    @cache
    def target_for(profile: Profile, backend_name: str) -> Target:
        return Target(profile, chosen_backend or get_backend(backend_name))

    placement = Placement()
    for node in _live_nodes(model.graph):
        stored = onnxifi.stored_for(node) if as_stored else None
        settings, labels = stored or default, {node.name, node.op_type}
        target = target_for(
            chosen_profile or settings.profile, "" if chosen_backend else settings.backend
        )
        keep = bool(labels & kept) if kept else settings.keep_fp32
        if left_outside is not None and stored is None:
            reason: str | None = left_outside.get(node.name or "", "it is outside every Onnxifi")
        else:
            reason = _BLOCKED if labels & blocked else _objection(node, target, keep)
        placement.targets[node] = None if reason else target
        if reason:
            placement.host_reasons[node] = reason
        elif keep:
            placement.keep_fp32.add(node)
    return placement


def _objection(node: ir.Node, target: Target, keep_fp32: bool) -> str | None:
    if isinstance(target.backend, KernelBackend):
        return operator_objection(node)
    if keep_fp32:  # compile() takes a single profile.
        return _KEPT
    supported = target.backend.supports(ir.to_proto(node), target.profile)
    return None if supported else f"the backend {target.backend.name!r} does not support it"


def _live_nodes(graph: ir.Graph) -> list[ir.Node]:
    needed, live = set(graph.outputs), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(reads(node))
    return live[::-1]


def _names(graph: ir.Graph, names: Iterable[str], argument: str) -> set[str]:
    wanted = {names} if isinstance(names, str) else set(names)
    present = {label: None for node in graph for label in (node.op_type, node.name or "")}
    constants = {value.metadata_props.get(CONSTANT_NODE) for value in graph.initializers.values()}
    for name in wanted - present.keys() - constants:
        if not isinstance(name, str) or not (onnx.defs.has(name) or find_operator(DOMAIN, name)):
            raise unknown(f"node name or operator type in {argument}:", name, present)
    return wanted


def announce(placement: Placement, strict: bool) -> HostFallbackWarning | None:
    """Refuses host nodes if `strict`; otherwise returns a warning for those not asked for."""
    nodes = placement.host_nodes
    if strict and nodes:
        raise Unsupported(
            f"strict=True, but these would run on the host: {listing(list(map(str, nodes)))}"
        )
    surprises = [str(node) for node in nodes if node.reason not in (_BLOCKED, _KEPT)]
    if not surprises:
        return None
    return HostFallbackWarning(f"running on the host in float32: {listing(surprises)}")
