"""The arguments that diff and tune share."""

from collections.abc import Iterable

from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.debug.comparison_run import Settings
from fakelowp.graph import onnxifi
from fakelowp.graph.backends import BackendLike, KernelBackend, get_backend
from fakelowp.graph.loading import ModelLike, load_model
from fakelowp.testing.trials import ignores_profile


def settings_for(
    model: ModelLike,
    profile: ProfileLike | None,
    against: ProfileLike | None,
    backend: BackendLike = "native",
    keep_fp32: Iterable[str] = (),
) -> Settings:
    if profile is None:
        stored = filter(None, map(onnxifi.stored_for, load_model(model).graph))
        profile = next((s.profile for s in stored), DEFAULT_PROFILE)
    profile, backend = get_profile(profile), get_backend(backend)
    if ignores_profile(backend):
        raise ValueError(
            f"{backend.name} ignores the profile, so there is nothing to diff; use verify"
        )
    if against is None:
        against = "fp32" if isinstance(backend, KernelBackend) else "reference"
    baseline = profile if against == "reference" else get_profile(against)
    return Settings(
        model,
        profile,
        backend,
        baseline,
        (keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32),
    )
