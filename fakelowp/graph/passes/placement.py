"""Decides where each node runs, and in which arithmetic.

A node gets a `Target`, which is a backend and a profile, or else goes to the host with a reason.
Targets are compared by identity, and the partitioner joins only nodes that share one. So:

- fakelowp's own kernels apply rules node by node. Their nodes share one target, and `keep_fp32`
  becomes one more rule of its profile.
- Another's backend knows nothing of rules. They are applied here, and each resulting profile is a
  target of its own. A kept node goes to the host, as does a node that only moves its widened
  result.

Control flow goes to a target whole if every node inside can follow. Otherwise it is opened, and its
bodies are placed in the same way. An offloaded model's stored settings fill in whatever the caller
leaves out.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from fakelowp.arithmetic.catalog import (
    DEFAULT_PROFILE,
    PROFILES,
    ProfileLike,
    get_profile,
    in_float32,
)
from fakelowp.arithmetic.per_node.rules import Rule, describe_unmatched
from fakelowp.arithmetic.per_node.selectors import Select, Selectors
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import HostFallbackWarning, UnmatchedRuleWarning, Unsupported
from fakelowp.graph.backends import Backend, BackendLike, get_backend, is_built_in
from fakelowp.graph.foreign import is_supported
from fakelowp.graph.io import onnxifi
from fakelowp.graph.io.recorded import host_call_of
from fakelowp.graph.nodes import (
    declares_16_bits,
    is_16_bits,
    is_control_flow,
    live_inside,
    live_nodes,
    moves_data,
    operator_objection,
    subgraphs,
    with_nested,
)
from fakelowp.graph.passes.first_release import LEGACY_OBJECTION, legacy_emulates
from fakelowp.graph.passes.marks.exactness import mark_exact_nodes
from fakelowp.graph.passes.marks.weights import mark_weights
from fakelowp.graph.passes.selection import (
    labels_of,
    mark_enclosing,
    original_name,
    profile_for,
    selected,
    unmatched,
)
from fakelowp.ops.core.implementations.checks import check_names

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
    """`profile` is what the backend gets: the one that was `asked` for, settled for this graph."""

    profile: Profile
    backend: Backend
    asked: Profile


Targets: TypeAlias = dict[ir.Node, Target | None]


@dataclass
class Placement:
    """The nodes that the outputs depend on, in order, each with its target or None for the host.

    Control flow goes to a target whole if it can. Otherwise it is `opened`: the executor steers it,
    which counts as no host node, and the nodes inside have targets of their own in `bodies`.
    """

    targets: Targets = field(default_factory=dict)
    opened: dict[ir.Node, Target] = field(default_factory=dict)
    bodies: dict[ir.Graph, Targets] = field(default_factory=dict)
    host_reasons: dict[ir.Node, str] = field(default_factory=dict)
    keep_fp32: set[ir.Node] = field(default_factory=set)
    host_profile: Profile = PROFILES["fp32"]
    unmatched_rules: list[Rule] = field(default_factory=list)
    legacy: bool = False

    @property
    def all_targets(self) -> Targets:
        """The targets of the main graph's nodes, and of those in `bodies`."""
        parts = self.targets, *self.bodies.values()
        return {node: target for part in parts for node, target in part.items()}

    @property
    def host_nodes(self) -> tuple[HostNode, ...]:
        return tuple(HostNode(n.name or "", n.op_type, why) for n, why in self.host_reasons.items())

    def retargeted(self, new: Callable[[ir.Node, Target], Target | None]) -> "Placement":
        """The placement with a new target for each node that has one, also in control flow."""

        def moved(targets: Targets) -> Targets:
            return {node: target and new(node, target) for node, target in targets.items()}

        bodies = {body: moved(targets) for body, targets in self.bodies.items()}
        return replace(self, targets=moved(self.targets), bodies=bodies)

    def widens_on_host(self, node: ir.Node) -> bool:
        """Whether it is kept in float32 beside another's backend, among declared dtypes."""
        kept = self.host_reasons.get(node) == _KEPT and self.host_profile.dtypes == "declared"
        return kept and not operator_objection(node)

    @property
    def may_widen(self) -> bool:
        """Whether a value that is declared in 16 bits may pass between two nodes in float32."""
        profiles = [target.profile for target in set(self.all_targets.values()) if target]
        by_profile = any(profile.rules or profile.widens for profile in profiles)
        return by_profile or any(map(self.widens_on_host, self.host_reasons))


def place(
    model: ir.Model,
    profile: ProfileLike | None,
    backend: BackendLike | None,
    *,
    block_list: Selectors = (),
    keep_fp32: Selectors | None = (),
    as_stored: bool = False,
) -> Placement:
    """Gives each live node a target, or the host.

    With `as_stored`, an offloaded model keeps its host nodes, and whatever is not given here.
    A `keep_fp32` of None keeps nothing, whatever the model stores.
    """
    graph = model.graph
    mark_enclosing(graph)
    stored = {
        inner: onnxifi.stored_for(inner) if as_stored else None
        for node in live_nodes(graph)
        for inner in (node, *live_inside(node))
    }
    blocked = dict.fromkeys(selected(graph, block_list, "block_list"), _BLOCKED)
    if as_stored and (left_outside := onnxifi.stored_host_reasons(model)) is not None:
        for node, settings in stored.items():
            if settings is None or original_name(node) in left_outside:
                blocked[node] = left_outside.get(original_name(node), "it is outside every Onnxifi")
    given = keep_fp32 if isinstance(keep_fp32, str | Select) else list(keep_fp32 or ())
    if given or keep_fp32 is None:
        kept = selected(graph, given, "keep_fp32")
    else:
        kept = {node for node, settings in stored.items() if settings and settings.keep_fp32}

    targets = _Targets(graph, profile, backend, kept)
    placer = _Placer(lambda node: targets.of(node, stored[node]), blocked, kept)
    placement = placer.placement
    placement.targets = placer.place(graph)

    settled = targets.settled or [targets.settle(get_profile(profile or DEFAULT_PROFILE))]
    if settled[0].dtypes == "declared":
        placement.host_profile = in_float32(settled[0])
    placement.legacy = settled[0].legacy
    required = [rule for rule in dict.fromkeys(targets.rules) if not rule.optional]
    placement.unmatched_rules = unmatched(required, stored)
    mark_exact_nodes(graph, settled)
    return placement


@dataclass
class _Placer:
    """`blocked` has the nodes that go to the host in any case, each with the reason."""

    target_of: Callable[[ir.Node], Target]
    blocked: Mapping[ir.Node, str]
    kept: set[ir.Node]
    placement: Placement = field(default_factory=Placement)

    def place(self, graph: ir.Graph) -> Targets:
        targets: Targets = dict.fromkeys(live_nodes(graph))
        widened: set[ir.Value] = set()  # On the host. Another's backend could not even move them.
        for node in targets:
            if reason := self.blocked.get(node):
                self._on_host(node, reason)
                continue
            target = self.target_of(node)
            follows = not widened.isdisjoint(node.inputs) and moves_data(node)
            reason = _objection(node, target, follows or node in self.kept)
            as_declared = target.profile.dtypes == "declared"
            if reason == _KEPT and as_declared and (follows or not moves_data(node)):
                widened.update(filter(is_16_bits, node.outputs))
            may_open = is_control_flow(node) and reason not in (_KEPT, LEGACY_OBJECTION)
            if may_open and (reason or not self._inside_can_follow(node, target)):
                self.placement.opened[node] = target
                self.placement.bodies |= {body: self.place(body) for body in subgraphs(node)}
            elif reason:
                self._on_host(node, reason)
            else:
                targets[node] = target
                self.placement.keep_fp32 |= self.kept.intersection([node, *live_inside(node)])
        return targets

    def _on_host(self, node: ir.Node, reason: str) -> None:
        self.placement.host_reasons[node] = reason
        for body in (body for inner in with_nested([node]) for body in subgraphs(inner)):
            self.placement.bodies[body] = dict.fromkeys(live_nodes(body))

    def _inside_can_follow(self, node: ir.Node, target: Target) -> bool:
        """Another's backend has been asked about the whole node, but knows nothing of selectors."""
        for inner in live_inside(node):
            if inner in self.blocked or self.target_of(inner) is not target:
                return False
            is_ours = is_built_in(target.backend)
            if _objection(inner, target, False) if is_ours else inner in self.kept:
                return False
        return True


class _Targets:
    """Makes each target once, since the nodes that share one can form a region."""

    def __init__(
        self,
        graph: ir.Graph,
        profile: ProfileLike | None,
        backend: BackendLike | None,
        kept: set[ir.Node],
    ) -> None:
        self._profile = None if profile is None else get_profile(profile)
        self._backend = None if backend is None else get_backend(backend)
        self._graph = graph
        self._declares_16_bits = declares_16_bits(graph)
        names = sorted(set(map(original_name, kept)))
        self._keeping = [Rule.keep_fp32(Select(name=names))] if names else []
        self._whole: dict[tuple[Profile, bool, str], Target] = {}
        self._by_rules: dict[tuple[Target, Profile], Target] = {}

    @property
    def settled(self) -> list[Profile]:
        return [target.profile for target in self._whole.values()]

    @property
    def rules(self) -> list[Rule]:
        return [rule for target in self._whole.values() for rule in target.asked.rules]

    def settle(self, profile: Profile) -> Profile:
        return profile.for_graph(self._declares_16_bits)

    def of(self, node: ir.Node, stored: onnxifi.Stored | None) -> Target:
        asked = self._profile or (stored.profile if stored else PROFILES[DEFAULT_PROFILE])
        name = stored.backend if stored and not self._backend else "native"
        key = asked, asked.legacy, name
        if key not in self._whole:
            backend, profile = self._backend or get_backend(name), self.settle(asked)
            if asked.selects_weights:
                mark_weights(self._graph)
            if is_built_in(backend):
                check_names(profile)
                profile = profile.with_rules(*self._keeping)
            self._whole[key] = Target(profile, backend, asked)
        target = self._whole[key]
        if is_built_in(target.backend) or not asked.rules:
            return target
        # Another's backend need not know of rules: each set of them makes regions of its own.
        plain = target.profile.for_node(labels_of(node))
        return self._by_rules.setdefault((target, plain), replace(target, profile=plain))


def _objection(node: ir.Node, target: Target, keep_fp32: bool) -> str | None:
    if is_built_in(target.backend) or host_call_of(node):
        objection = operator_objection(node, profile_for(node, target.profile))
        is_too_new = target.profile.legacy and not legacy_emulates(node)
        return objection or (LEGACY_OBJECTION if is_too_new else None)
    if keep_fp32:
        return _KEPT
    supported = is_supported(target.backend, node, target.profile)
    return None if supported else f"the backend {target.backend.name!r} does not support it"


def summarize(nodes: Iterable[HostNode]) -> str:
    """Names every operator and reason, however many nodes there are."""
    groups: dict[tuple[str, str], list[HostNode]] = {}
    for node in nodes:
        groups.setdefault((node.op_type, node.reason), []).append(node)
    return ", ".join(
        f"{first}, like {len(others):,} more" if others else str(first)
        for first, *others in groups.values()
    )


def announce(placement: Placement, strict: bool) -> None:
    """Refuses host nodes if `strict`. Otherwise warns the caller's caller of those that nobody
    asked for; and in any case of rules that select nothing."""
    nodes = placement.host_nodes
    if strict and nodes:
        raise Unsupported(f"strict=True, but these would run on the host: {summarize(nodes)}")
    if surprises := [node for node in nodes if node.reason not in (_BLOCKED, _KEPT)]:
        message = f"running on the host in float32: {summarize(surprises)}"
        warnings.warn(HostFallbackWarning(message), stacklevel=3)
    if placement.unmatched_rules:
        warnings.warn(
            UnmatchedRuleWarning(describe_unmatched(placement.unmatched_rules)), stacklevel=3
        )
