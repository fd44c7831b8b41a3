"""Delayed scaling: a tensor's scale comes from the magnitudes that it had in earlier steps."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.quantization.scalings import Scaling
from fakelowp.ops.core.training import delayed_amax

if TYPE_CHECKING:
    from fakelowp.ops.core.context import Context


def in_this_step(ctx: "Context", x: Array, scaling: Scaling, operand: str) -> Scaling:
    """A delayed scaling as the static one that holds now."""
    if not scaling.history:
        return scaling
    own = float(np.abs(ctx.load(x)).max())
    amax = delayed_amax(ctx.node, operand, own, scaling.history)
    return scaling if amax is None else replace(scaling, amax=amax, history=0)
