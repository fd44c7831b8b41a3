"""Decides whether `diff` compares two arithmetics, or a device with its reference."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace

from fakelowp._batches import Feeds, Progress
from fakelowp._messages import listing
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, PROFILES, ProfileLike, get_profile
from fakelowp.arithmetic.per_node.selectors import Selectors, get_selects
from fakelowp.arithmetic.profiles import Profile
from fakelowp.debug.analysis.measures import tolerance_for
from fakelowp.debug.device_diff.backend_runs import Sides
from fakelowp.debug.device_diff.backends import diff_backend
from fakelowp.debug.device_diff.dumps import Saved, diff_dumps
from fakelowp.debug.diff.findings import Diff
from fakelowp.graph.backends import (
    Backend,
    BackendLike,
    get_backend,
    ignores_profile,
    is_backend_name,
    is_built_in,
)
from fakelowp.graph.io import onnxifi
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.testing.mismatch.parts import NATIVE


def routed(
    against_profile: Callable[[], Diff],
    model: ModelLike,
    batches: Sequence[Feeds],
    saved: Saved | None,
    *,
    profile: ProfileLike | None,
    against: ProfileLike | BackendLike | None,
    rtol: float | None,
    atol: float | None,
    backend: BackendLike,
    keep_fp32: Selectors,
    executor: Executor | None,
    progress: Progress | None,
) -> Diff:
    """`against_profile` does the work if the baseline is another arithmetic."""
    tolerance = None if rtol is None and atol is None else tolerance_for(0, rtol, atol)
    device = get_backend(backend)
    if saved:
        if against not in (None, "reference") or not is_built_in(device):
            raise ValueError("dumps are compared with the profile; leave out backend and against")
        return diff_dumps(model, batches, saved, profile, keep_fp32, tolerance, progress)
    reference = _reference(model, device, profile, against)
    if reference is None and is_built_in(device):
        return against_profile()
    if reference is device and is_built_in(device):
        raise ValueError(f"{device.name} against itself proves nothing; give another backend")
    kept = tuple(get_selects(keep_fp32))
    sides = Sides(model, profile, device, NATIVE if reference is None else reference, kept)
    if ignores_profile(device) and is_built_in(sides.reference):
        raise ValueError(
            f"{device.name} ignores the profile, so there is nothing to diff; use verify"
        )
    if reference is not None:
        return diff_backend(sides, batches, tolerance, executor, progress)
    by_bits = diff_backend(sides, batches, None, executor, progress)
    return _with_doubts(against_profile(), by_bits)


def _reference(
    model: ModelLike,
    device: Backend,
    profile: ProfileLike | None,
    against: ProfileLike | BackendLike | None,
) -> Backend | None:
    """Our two sets of kernels give the same bits, so the quick one stands in where it can."""
    if against is None:
        return None if is_built_in(device) else NATIVE
    if against == "reference":
        return get_backend("reference") if device is NATIVE else NATIVE
    if not isinstance(against, Profile | str | os.PathLike):
        return get_backend(against)
    if isinstance(against, str) and against not in PROFILES and is_backend_name(against):
        return get_backend(against)
    if is_built_in(device):
        return None
    if profile is None:
        stored = filter(None, map(onnxifi.stored_for, load_model(model).graph))
        profile = next((settings.profile for settings in stored), DEFAULT_PROFILE)
    return NATIVE if get_profile(against) == get_profile(profile) else None


def _with_doubts(weighed: Diff, by_bits: Diff) -> Diff:
    """Two arithmetics are compared a node at a time and by value, which misses some faults."""
    unseen = [f for f in by_bits.findings if f.group or f.explanation is None]
    doubt = weighed.doubt or by_bits.doubt
    if unseen and not doubt:
        doubt = (
            f"the backend departs from its profile at {listing([repr(f.node) for f in unseen])} in"
            " a way that this comparison cannot weigh; leave out against to see it"
        )
    return replace(weighed, doubt=doubt)
