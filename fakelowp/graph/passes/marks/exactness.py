"""Marks every node that a profile does not round, although the graph does not say so."""

from collections.abc import Iterable

import onnx_ir as ir

from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.passes.marks.integer_epilogue import mark_integer_epilogues
from fakelowp.graph.passes.marks.shape_arithmetic import mark_shape_arithmetic


def mark_exact_nodes(graph: ir.Graph, profiles: Iterable[Profile]) -> None:
    legacy = any(profile.legacy for profile in profiles)
    mark_shape_arithmetic(graph, enters_bodies=not legacy)
    if not legacy:
        mark_integer_epilogues(graph)
