"""Cases for the random operators.

ONNX leaves the generator open, so each case has a result that every generator must give.
"""

from typing import Any

import numpy as np
from onnx import TensorProto

from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe

_NEGLIGIBLE = 1e-30, 1e-20


@recipe("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def without_spread(draw: CaseDrawer) -> Case:
    shape, value = draw.shape(1), draw.choice(0.1, -2049.0, 3e-6)
    options: dict[str, Any] = {"seed": draw.choice(None, 1.0, 0.5)}
    if "Normal" in draw.op_type:
        options |= {"mean": value, "scale": draw.choice(*_NEGLIGIBLE)}
    else:
        options |= {"low": value, "high": value}
    options["dtype"] = TensorProto.DOUBLE if draw.rare() else draw.maybe(TensorProto.FLOAT)
    if draw.op_type.endswith("Like"):
        return draw.node(draw.floats(shape), **options)
    return draw.node(shape=list(shape), **options)


@recipe("Bernoulli")
def certain_events(draw: CaseDrawer) -> Case:
    p = draw.booleans(draw.shape()).astype(np.float32)
    dtype = draw.choice(None, TensorProto.INT64, TensorProto.BOOL)
    return draw.node(p, dtype=dtype, seed=draw.choice(None, 1.0, 0.5))


@recipe("Multinomial")
def certain_classes(draw: CaseDrawer) -> Case:
    batch, classes = draw.size(), draw.length()
    chosen = draw.integers((batch, 1), 0, classes - 1)
    logits = np.where(np.arange(classes) == chosen, 3, -400).astype(np.float32)
    samples, seed = draw.choice(1, 3), draw.choice(None, 1.0, 0.5)
    return draw.node(logits, sample_size=samples, seed=seed, **draw.attributes("dtype"))
