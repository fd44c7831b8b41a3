"""What quantisation costs each layer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.quantization.scalings import Scaling
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.graph.passes.selection import module_of
from fakelowp.kernels import get_kernels
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.quantization.operands import fake_quantize, quantize
from fakelowp.ops.core.quantization.watching import Role, watching

# An error of half a step is plain rounding; this leaves room for the scale's own.
_BEYOND_ROUNDING = 0.505


class Loss(NamedTuple):
    """Of one tensor of a quantised layer, on the baseline's inputs.

    Attributes:
        tensor: "weights", "activations", or the layer's "output".
        values: How many it has.
        saturated: How many lay beyond what their scale reaches, by more than rounding explains.
        flushed: How many became zero.
        signal, noise: The sums of the squares of its values, and of their errors.
    """

    node: str
    module: str
    tensor: str
    values: int
    saturated: int
    flushed: int
    signal: float
    noise: float

    @property
    def snr(self) -> float:
        """The signal-to-noise ratio in decibels; each bit is worth 6."""
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def merged(losses: list[Loss]) -> list[Loss]:
    """One for each tensor of each layer, over all its batches and tiles."""
    totals: dict[tuple[str, str, str], list[float]] = {}
    for loss in losses:
        before = totals.get(loss[:3], [0] * len(loss[3:]))
        totals[loss[:3]] = [a + b for a, b in zip(before, loss[3:], strict=True)]
    return [Loss._make([*labels, *figures]) for labels, figures in totals.items()]


def _energies(x: Array, y: Array) -> tuple[float, float]:
    wide = x.astype(np.float64)
    return float(np.square(wide).sum()), float(np.square(y.astype(np.float64) - wide).sum())


def _saturated(ctx: Context, x: Array, y: Array, scaling: Scaling, read: Conversion) -> int:
    elements, scales, _, tensor_scale = quantize(ctx, x, scaling, read)[:4]
    facts = scaling.facts
    at_limit = (elements >= facts["largest"]) | (elements <= facts["lowest"])
    if scales.shape[-1] > 1:
        scales = scales.repeat(scaling.along_k, -1)[..., : x.shape[-1]]
    top_step = 1 if scaling.is_integer else facts["eps"] * 2 ** facts["emax"]
    step = top_step * scales * (1 if tensor_scale is None else tensor_scale)
    return int((at_limit & (np.abs(x - y) > _BEYOND_ROUNDING * step)).sum())


def losses_of(stage: Stage, inputs: Values, wanted: Values) -> Iterator[Loss]:
    """Nothing, unless the stage is a product under a recipe."""
    if not (stage.multiplies and stage.profile.recipe and stage.emulated):
        return
    ctx, labels = (
        Context(get_kernels("native"), stage.numerics),
        (stage.name, module_of(stage.node)),
    )
    found = []

    def measure(role: Role, given: Array, scaling: Scaling, read: Conversion) -> None:
        x = ctx.float32(given).convert(read)
        y = fake_quantize(ctx, x, scaling, read)
        counts = x.size, _saturated(ctx, x, y, scaling, read), int(((x != 0) & (y == 0)).sum())
        found.append(Loss(*labels, role, *counts, *_energies(x, y)))

    with watching(measure):
        step = stage.natively(stage.profile)
        results = step.execute(inputs) if step else {}
    yield from found
    if found and (name := next(iter(wanted), None)) in results:
        yield Loss(
            *labels, "output", wanted[name].size, 0, 0, *_energies(wanted[name], results[name])
        )
