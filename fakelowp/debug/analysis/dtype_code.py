"""Notices a baseline that is wrong too, since the model's own code acts on its 16-bit dtype.

T5 in float16 clamps what overflows. The baseline runs the same graph in float32, clamp and all, so
the two runs agree on an answer that the float32 model does not give.
"""

from typing import NamedTuple

from fakelowp._messages import counted, listing
from fakelowp.arithmetic.formats import FP32
from fakelowp.debug.analysis.measures import Expected, Tolerance, is_numeric
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.survey import Survey
from fakelowp.debug.subject import Subject
from fakelowp.errors import Unsupported
from fakelowp.graph.nodes import declares_16_bits


class DtypeCode(NamedTuple):
    """Attributes:
    harm: How such code spoils the baseline, in words; "" if it does not.
    excess: If there is harm, the error of the run under test against real float32, as a multiple
        of the tolerance; 0 where that is unknown.
    remarks: Why this could not be checked, if so.
    """

    harm: str = ""
    excess: float = 0
    remarks: tuple[str, ...] = ()


def check_dtype_code(
    run: PairedRun, subject: Subject, survey: Survey, tolerance: Tolerance
) -> DtypeCode:
    """A module is run in real float32. Of a graph, only clamps at the end of the range show."""
    if not (
        run.baseline.widens and run.baseline.storage == FP32 and declares_16_bits(run.model.graph)
    ):
        return DtypeCode()
    if subject.recording is None:
        return _of_graph(survey)
    from fakelowp.torch.recording.in_float32 import outputs_in_float32

    try:
        outputs = {
            returned.names[path]: x
            for batch, returned in zip(
                subject.module_inputs, subject.recording.returned, strict=True
            )
            for path, x in outputs_in_float32(subject.module, batch).items()
            if path in returned.names
        }
    except Unsupported as error:
        remark = f"code that acts on its dtype is judged only if it is a clamp, since {error}"
        return _of_graph(survey)._replace(remarks=(remark,))
    baseline = survey.baseline
    spoilt = {
        name: x
        for name, x in outputs.items()
        if is_numeric(x)
        if tolerance.excess(baseline, Expected({name: x}, baseline.meanings)) > 1
    }
    if not spoilt:
        return DtypeCode()
    first, *others = spoilt
    more = f" and {counted(len(others), 'other output')}" if others else ""
    harm = (
        "the module's code does something else in 16 bits than in float32, such as clamping, and"
        f" that alone spoils {first!r}{more}"
    )
    excess = survey.excess(tolerance, Expected(spoilt, baseline.meanings))
    return DtypeCode(harm, excess) if excess > 1 else DtypeCode()


def _of_graph(survey: Survey) -> DtypeCode:
    if not survey.clamps or all(suspect.cause != "overflow" for suspect in survey.suspects):
        return DtypeCode()
    return DtypeCode(
        f"the model clamps what overflows, at {listing(list(map(repr, survey.clamps)))}, and the"
        " baseline does so too; start from the float32 model to see what that costs"
    )
