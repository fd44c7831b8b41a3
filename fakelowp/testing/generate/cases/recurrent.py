"""Cases for the recurrent layers."""

from typing import Any

import numpy as np

from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ACTIVATIONS = {"RNN": ["Affine"], "GRU": ["HardSigmoid", "Softsign"]}
_ACTIVATIONS["LSTM"] = [*_ACTIVATIONS["GRU"], "Tanh"]
_FLAGS = {"RNN": [], "GRU": ["linear_before_reset"], "LSTM": ["input_forget"]}


@recipe("RNN", "GRU", "LSTM")
def recurrent_layer(draw: CaseDrawer) -> Case:
    """The length is that of the input's sums. Steps are few: each is slow in the reference."""
    kind, steps = draw.op_type, draw.choice(2, 1, 3)
    batch, inputs, hidden = draw.size(3), draw.length(20), draw.choice(3, 1, 9)
    options: dict[str, Any] = draw.attributes("direction", *_FLAGS[kind])
    options["layout"] = int(draw.rare())  # onnxruntime has only the usual one.
    directions = 2 if options["direction"] == "bidirectional" else 1
    rows, states = _GATES[kind] * hidden, 2 if kind == "LSTM" else 1
    x_shape = (batch, steps) if options["layout"] else (steps, batch)
    state_shape = (batch, directions) if options["layout"] else (directions, batch)
    x, w = draw.operands((*x_shape, inputs), (directions, rows, inputs), (-1, -1))
    r = draw.floats((directions, rows, hidden))
    bias = draw.maybe(draw.floats((directions, 2 * rows)))
    lengths = draw.maybe(draw.integers((batch,), 1, steps, np.int32))
    initial = [draw.maybe(draw.floats((*state_shape, hidden))) for _ in range(states)]
    if kind == "LSTM":
        initial.append(draw.maybe(draw.floats((directions, 3 * hidden))))
    if draw.choice(False, False, True):
        options["activations"] = _ACTIVATIONS[kind] * directions
        options["activation_alpha"] = [draw.choice(0.3, 0.7)] * directions
        options["activation_beta"] = [draw.choice(0.4, 0.1)] * directions
    options |= {"clip": draw.choice(None, None, 0.7, 2.0)}
    options["hidden_size"] = None if draw.rare() else hidden
    return draw.node(x, w, r, bias, lengths, *initial, outputs=1 + states, **options)
