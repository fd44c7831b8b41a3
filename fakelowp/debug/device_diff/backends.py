"""The verdict on a backend, from its comparison with the reference on each batch."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial

from fakelowp._batches import Feeds, Progress, each
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, get_profile
from fakelowp.debug.analysis.magnitudes import summed
from fakelowp.debug.analysis.measures import Tolerance
from fakelowp.debug.analysis.survey import NodeFigures
from fakelowp.debug.device_diff import differences
from fakelowp.debug.device_diff.backend_runs import BackendComparison, Batch, Sides
from fakelowp.debug.device_diff.differences import Difference, named
from fakelowp.debug.diff.findings import SAME_BITS, Diff
from fakelowp.testing.compare.reach import NEVER_REACHED


def _check_afresh(sides: Sides, tolerance: Tolerance | None, feeds: Feeds) -> Batch:
    return BackendComparison(sides, tolerance).check(feeds)


def diff_backend(
    sides: Sides,
    batches: Sequence[Feeds],
    tolerance: Tolerance | None,
    executor: Executor | None,
    progress: Progress | None,
) -> Diff:
    """Without a `tolerance` for the model's outputs, every difference is a finding."""
    comparison = BackendComparison(sides, tolerance)
    if executor:
        work = partial(_check_afresh, sides, tolerance)
        checked = list(each(work, batches, executor, progress, "comparing"))
        for feeds, batch in zip(batches, checked, strict=True):
            if batch.differing - comparison.differences.keys():  # A finding holds on to its nodes.
                comparison.check(feeds)
    else:
        checked = [comparison.check(feeds, progress) for feeds in batches]

    found, harmless = list(comparison.differences.values()), list[Difference]()
    excess, effect = math.inf if found else 0, None if tolerance else math.inf
    if tolerance:
        excess = max(batch.excess for batch in checked)
        found.sort(key=lambda difference: -difference.error)
        grave = [x for x in found if x.error > tolerance.rtol] or found if excess > 1 else []
        found, harmless = grave, [x for x in found if x not in grave]
    charged = {x.node.name: x.error for x in comparison.differences.values()}
    rows = [_worst(rows, charged) for rows in zip(*(batch.rows for batch in checked), strict=True)]
    remarks = [*comparison.depths.remarks(), *comparison.remarks]
    doubt = _doubt(comparison, checked)
    if doubt and found:
        remarks.append(doubt)
    asked = [target.asked for target in comparison.placement.all_targets.values() if target]
    profile = asked[0] if asked else get_profile(sides.profile or DEFAULT_PROFILE)
    return Diff(
        f"{sides.backend.name} against {sides.against} under {profile}",
        str(tolerance or SAME_BITS),
        excess,
        differences.usual_format(rows),
        [x.as_finding(effect, sides.reference) for x in found],
        [x.as_finding(None, sides.reference) for x in harmless],
        rows,
        list(dict.fromkeys(remarks)),
        doubt=doubt,
    )


def _doubt(comparison: BackendComparison, checked: Sequence[Batch]) -> str:
    if not any(comparison.placement.all_targets.values()):
        return "no node is offloaded, so nothing was compared"
    if comparison.unjudged:
        return (
            f"not compared, as they are random or one side lacks them: {named(comparison.unjudged)}"
        )
    if not any(batch.has_run for batch in checked):
        return NEVER_REACHED
    if not any(batch.has_numbers for batch in checked):
        return "the results are all NaN or empty, which proves nothing"
    if any(batch.excess > 1 for batch in checked) and not comparison.differences:
        return "the outputs miss the tolerance, although no node or region differs by itself"
    return ""


def _worst(rows: Sequence[NodeFigures], charged: dict[str | None, float]) -> NodeFigures:
    """One node's row for all the batches. A group's error is charged to its last node."""
    return rows[0]._replace(
        accumulated=max(row.accumulated for row in rows),
        own=max(charged.get(rows[0].node, 0), *(row.own for row in rows)),
        smallest=min((row.smallest for row in rows if row.smallest), default=0),
        largest=max(row.largest for row in rows),
        exponents=summed(row.exponents for row in rows),
    )
