"""Several batches of a module. Each has a graph of its own, and only one is compiled at a time."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from fakelowp.arithmetic.per_node.selectors import Select, Selectors, get_selects
from fakelowp.debug.diff.control_flow import badness, rolled_together
from fakelowp.debug.diff.findings import Diff
from fakelowp.debug.subject import Subject
from fakelowp.graph.io.recorded import RecordedModel
from fakelowp.graph.passes.selection import labels_of


def worst_batch(
    subjects: Sequence[Subject], keep_fp32: Selectors, diff: Callable[[Subject, Selectors], Diff]
) -> Diff:
    graphs = [s.model.graph for s in subjects if isinstance(s.model, RecordedModel)]
    selects = get_selects(keep_fp32)
    matching = [_matching(selects, graph) for graph in graphs]
    # A batch may miss a branch. Only a selector that no batch has is the user's mistake.
    mistaken = [select for select in selects if not any(select in found for found in matching)]
    diffs = [diff(s, found + mistaken) for s, found in zip(subjects, matching, strict=True)]
    worst = max(range(len(diffs)), key=lambda i: badness(diffs[i]))
    remark = f"of {len(diffs)} batches, the one at index {worst} is the worst"
    return rolled_together(list(zip(diffs, graphs, strict=True)), remark)


def _matching(selects: Sequence[Select], graph: ir.Graph) -> list[Select]:
    labels = list(map(labels_of, graph)) if selects else []
    return [select for select in selects if any(map(select.matches, labels))]
