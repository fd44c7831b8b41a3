"""A third-party accelerator for `fp16-acc32` MatMul, with a planted bug: its ties round up."""

import numpy as np
from onnx import numpy_helper


def to_half(x):
    nearest = x.astype(np.float16)
    beyond = np.nextafter(nearest, np.copysign(np.inf, x).astype(np.float16))
    is_tie = x == (nearest.astype(np.float32) + beyond) / 2
    rounded = np.where(is_tie, beyond, nearest)  # The bug: `nearest` is right.
    return rounded.astype(np.float32)


class ToyChip:
    name = "toy-chip"

    def supports(self, node, profile):
        return node.op_type == "MatMul" and profile.name == "fp16-acc32"

    def compile(self, model, profile):
        weights = {}
        for tensor in model.graph.initializer:
            x = numpy_helper.to_array(tensor)
            weights[tensor.name] = np.where(np.isinf(x), x, x.clip(-65504, 65504))

        @np.errstate(all="ignore")
        def run(feeds):
            values = weights | dict(feeds)
            for node in model.graph.node:
                a, b = (to_half(values[name]) for name in node.input)
                total = np.float32(0)
                for k in range(a.shape[-1]):
                    total = total + a[..., :, k, None] * b[..., None, k, :]
                values[node.output[0]] = to_half(total)
            return [values[output.name] for output in model.graph.output]

        return run
