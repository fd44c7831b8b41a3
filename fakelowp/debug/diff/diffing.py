"""Names the operator that spoils a model, and the cause."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from fakelowp._batches import Feeds, Progress, each, is_module
from fakelowp._messages import listing
from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.arithmetic.formats import FormatLike
from fakelowp.arithmetic.per_node.selectors import Selectors
from fakelowp.debug.analysis.dtype_code import DtypeCode, check_dtype_code
from fakelowp.debug.analysis.losses import Loss, merged
from fakelowp.debug.analysis.measures import numbers_of
from fakelowp.debug.analysis.outputs.choices import changed_choices
from fakelowp.debug.analysis.paired_run import PairedRun, open_run
from fakelowp.debug.analysis.survey import NodeFigures, Survey, survey, worse
from fakelowp.debug.device_diff.dump_files import DumpsLike
from fakelowp.debug.device_diff.dumps import saved_tensors
from fakelowp.debug.device_diff.routes import routed
from fakelowp.debug.diff.control_flow import has_inside, rolled_together, unrolled_run
from fakelowp.debug.diff.explanation import FindingWriter
from fakelowp.debug.diff.findings import Diff
from fakelowp.debug.diff.module_batches import worst_batch
from fakelowp.debug.diff.ranking import rank
from fakelowp.debug.subject import Backward, Subject, open_subjects
from fakelowp.graph.backends import BackendLike
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.testing.compare.comparison import proves_nothing


@ieee_defaults
def diff(
    model: Any,
    feeds: Any = None,
    *,
    profile: ProfileLike | None = None,
    against: ProfileLike | BackendLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    backend: BackendLike = "native",
    keep_fp32: Selectors = (),
    backward: Backward = False,
    dumps: DumpsLike | None = None,
    dump_names: DumpsLike | None = None,
    dump_dtype: FormatLike | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compares a model under `profile` with the same under `against`, node by node.

    Args:
        model: An ONNX model or its path, or a `torch.nn.Module`.
        feeds: One batch, or a list of which the worst is explained. For ONNX a batch maps input
            names to arrays. For a module it is a tensor, a tuple of arguments or a mapping of
            keyword arguments. Inputs that are among the `dumps` need none.
        profile: The arithmetic under test.
        against: A profile, by default fp32. Or a backend, such as a C model, whose very bits
            `backend` must then give; "reference" is the default for a backend of your own.
        rtol: The outputs' relative tolerance; by default eight steps of the format.
        atol: Their absolute tolerance; by default `rtol` times the largest output.
        backend: What runs the model under test: a name or a backend object.
        keep_fp32: Selectors of nodes to compute in float32.
        backward: True, or a function from what the module returns to a loss, compares the
            gradients too.
        dumps: A device's saved tensors, to be held to the profile's bits: a folder, a file, or a
            mapping from the names of values to arrays or files.
        dump_names: Maps the names of values to those of dumps.
        dump_dtype: That of floats whose files hold only bits.
        executor: A `concurrent.futures.Executor` that runs the batches.
        progress: Called with a label, the work done and its total.

    Returns:
        The findings, worst first, with each node's error.

    Examples:
        >>> result = fl.diff(square, {"x": np.float32([3, 300])}, profile="fp16-acc32")
        >>> [(finding.op_type, finding.cause) for finding in result.findings]
        [('Mul', 'overflow')]
    """
    saved = saved_tensors(dumps, dump_names, dump_dtype)
    if feeds is None and not is_module(model):
        if not saved:
            raise TypeError("diff needs the model's feeds, or dumps that have its inputs")
        feeds = {}
    subjects = open_subjects(model, feeds, profile, backward)
    if saved and subjects[1:]:
        raise ValueError("dumps come from one run, so give the module one batch")
    options: dict[str, Any] = {"profile": profile, "against": against, "rtol": rtol, "atol": atol}
    options |= {"backend": backend, "executor": executor, "progress": progress}

    def of_subject(subject: Subject, kept: Selectors) -> Diff:
        given: dict[str, Any] = options | {"keep_fp32": kept}
        against_profile = partial(_against_profile, subject, **given)
        return routed(against_profile, subject.model, subject.batches, saved, **given)

    if subjects[1:]:
        return worst_batch(subjects, keep_fp32, of_subject)
    return of_subject(subjects[0], keep_fp32)


def _against_profile(
    subject: Subject,
    profile: ProfileLike | None,
    against: ProfileLike | None,
    rtol: float | None,
    atol: float | None,
    backend: BackendLike,
    keep_fp32: Selectors,
    executor: Executor | None,
    progress: Progress | None,
) -> Diff:
    batches = subject.batches
    run = open_run(subject.model, profile, against, backend, keep_fp32, judging=True)
    if not has_inside(run):
        return _of_run(run, batches, subject, rtol, atol, executor, progress)
    flat_runs = ((unrolled_run(run, batch), batch) for batch in batches)
    return rolled_together(
        [
            (_of_run(flat, [batch], subject, rtol, atol, None, progress), flat.model.graph)
            for flat, batch in flat_runs
        ]
    )


def _of_run(
    run: PairedRun,
    batches: Sequence[Feeds],
    subject: Subject,
    rtol: float | None,
    atol: float | None,
    executor: Executor | None,
    progress: Progress | None,
) -> Diff:
    settings = run.settings
    tolerance = run.tolerance(rtol, atol)
    surveys = each(
        partial(survey, run, last=len(batches) == 1), batches, executor, progress, "surveying"
    )
    excess, worst, batch = -1.0, Survey(), batches[0]
    nodes: list[NodeFigures] = []
    losses: list[Loss] = []
    has_numbers, dtype_code = False, DtypeCode()
    for given, result in zip(batches, surveys, strict=True):
        nodes = list(map(worse, nodes, result.nodes)) if nodes else result.nodes
        losses = merged(losses + result.losses)
        has_numbers |= not proves_nothing(numbers_of(result.baseline))
        if not dtype_code.harm:
            dtype_code = check_dtype_code(run, subject, result, tolerance)
        if (found := result.excess(tolerance)) > excess:
            excess, worst, batch = found, result, given

    if excess > 1 and progress:
        progress("ranking the suspects", 0, 1)
    ranking = rank(run, batch, tolerance) if excess > 1 else None
    writer = FindingWriter(run, batch, worst.suspects, ranking, dtype_code.excess > 1)
    findings, notes = writer.findings, writer.notes
    if ranking:  # It has rerun each node whole.
        thorough = ranking.survey.nodes
        nodes = [a._replace(own=max(a.own, b.own)) for a, b in zip(nodes, thorough, strict=True)]
    remarks = [*worst.remarks, *changed_choices(worst.tested, worst.baseline), *writer.remarks]
    if hosts := run.placement.host_nodes:
        remarks.append(f"on the host: {listing(list(map(str, hosts)))}")
    doubt = ""
    if proves_nothing(numbers_of(worst.baseline)):
        remarks.append("the baseline's outputs are all NaN too, so this comparison proves nothing")
        doubt = "" if has_numbers else "no output has a number to compare"
    if dtype_code.harm and (findings or doubt):
        remarks.append(dtype_code.harm)
    else:
        doubt = doubt or dtype_code.harm
    remarks += [*dtype_code.remarks, *run.doubts_about_profile, *run.remarks, *subject.remarks]
    title = (
        f"{settings.backend.name} against the reference under {settings.profile}"
        if run.same_arithmetic
        else f"{settings.profile} against {settings.baseline}"
    )
    return Diff(
        title,
        str(tolerance),
        max(excess, dtype_code.excess),
        run.format,
        findings,
        notes,
        nodes,
        remarks,
        losses,
        doubt=doubt,
    )
