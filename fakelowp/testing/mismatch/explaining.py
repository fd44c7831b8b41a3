"""Explains a whole model's mismatch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from fakelowp._batches import Feeds
from fakelowp._messages import unknown
from fakelowp._types import ArrayLike
from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.arithmetic.fields import real_number
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.per_node.selectors import Selectors
from fakelowp.errors import FakelowpError, InputError, InputTypeError
from fakelowp.graph.backends import Backend, BackendLike, get_backend, ignores_profile
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import name_of
from fakelowp.graph.passes.placement import place
from fakelowp.graph.runtime.feeds import checked_feeds, describe_input
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.testing.mismatch.parts import NATIVE, Part
from fakelowp.testing.mismatch.search import DEFAULT_SECONDS, Explainer, MismatchExplanation

_SECONDS_IN_A_CHECK = 3.0
_OF_EXPECTED = "the expected outputs are not the profile's"


def explain_mismatch(
    model: ModelLike,
    feeds: Feeds,
    outputs: Mapping[str, ArrayLike] | Sequence[ArrayLike] | None = None,
    *,
    profile: ProfileLike | None = None,
    backend: BackendLike | None = None,
    keep_fp32: Selectors = (),
    seconds: float = DEFAULT_SECONDS,
) -> MismatchExplanation:
    """Tries the profiles near `profile`, and says which gives exactly a device's bits.

    Args:
        model: An ONNX model. The fewer nodes it has, the more is tried.
        feeds: Its inputs, by name.
        outputs: What the device gave: some or all outputs by name, or all of them in a list.
        profile: What the device should follow; by default as for a Session.
        backend: The device, to run in place of giving `outputs`; it then also runs shorter sums.
            Beside `outputs`, it only says which nodes ran on the host.
        keep_fp32: Selectors of the nodes that the device keeps in float32.
        seconds: The most CPU time to search for.

    Returns:
        The `.fits`, each with a `.description` and a `.profile`, and other `.patterns`.

    Example: `print(fl.explain_mismatch(model, feeds, [y], profile="h100-fp16"))` may print
    "equal with split_k = 2".
    """
    if outputs is None and backend is None:
        raise ValueError("give the device's outputs, or a backend that computes them")
    if not real_number("seconds", seconds) > 0:
        raise ValueError(f"seconds must be more than 0, not {seconds}")
    loaded, device = load_model(model), None if backend is None else get_backend(backend)
    placement = place(
        loaded, profile, "native" if device is None else device, keep_fp32=keep_fp32, as_stored=True
    )
    values = checked_feeds([describe_input(value) for value in loaded.graph.inputs], feeds)
    by_name = {name_of(value): value for value in loaded.graph.outputs}
    if outputs is not None and not isinstance(outputs, Mapping):
        if not isinstance(outputs, list | tuple) or len(outputs) != len(loaded.graph.outputs):
            raise InputError(f"outputs must be a list for {list(by_name)}, or a mapping by name")
        outputs = dict(zip(map(name_of, loaded.graph.outputs), outputs, strict=True))
    for name in outputs or ():
        if name not in by_name:
            raise unknown("output", name, by_name)
    computed = [
        by_name[n] for n in (by_name if outputs is None else outputs) if by_name[n].producer()
    ]
    if not computed:
        raise InputError("no node computes any of these outputs, so there is nothing to explain")
    part = Part(loaded, placement, list(placement.targets), computed)
    experiments_on = device if outputs is None else None
    if outputs is None:
        outputs = part.execute(values)
    found = {name: to_numpy(outputs[name], f"output {name!r}") for name in part.results}
    for name, wanted in part.on(NATIVE).execute(values).items():
        x = found[name]
        if x.shape != wanted.shape:
            raise InputError(f"output {name!r} has shape {x.shape}, not {wanted.shape}")
        if is_float(x.dtype) != is_float(wanted.dtype) or x.itemsize < wanted.itemsize < 4:
            raise InputTypeError(f"output {name!r} has dtype {x.dtype}, not {wanted.dtype}")
    return Explainer(seconds).explain(part, values, found, experiments_on)


def explanation_of_failure(
    model: ModelLike,
    feeds: Feeds,
    profile: ProfileLike | None,
    backend: BackendLike,
    expected: Mapping[str, ArrayLike] | Backend | None = None,
    keep_fp32: Selectors = (),
) -> list[str]:
    """Lines for the report of a check that has failed, if there is anything to say.

    `expected` is what the backend was held to, unless that was the profile itself. It may be the
    side that departs from the profile.
    """
    explain = partial(
        explain_mismatch,
        model,
        feeds,
        profile=profile,
        keep_fp32=keep_fp32,
        seconds=_SECONDS_IN_A_CHECK,
    )
    sides = {"explanation": partial(explain, backend=backend)}
    if isinstance(expected, Mapping):
        sides[_OF_EXPECTED] = partial(explain, expected, backend=backend)
    elif expected is not None and not ignores_profile(expected):
        sides[_OF_EXPECTED] = partial(explain, backend=expected)
    lines = []
    for heading, side in () if ignores_profile(get_backend(backend)) else sides.items():
        with suppress(FakelowpError):  # The report already says what is wrong with the results.
            if (found := side()).mismatches and str(found):
                lines.append(f"{heading}: {found}")
    return lines
