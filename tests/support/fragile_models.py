"""Models that go wrong in fp16, alone or buried in a larger one."""

from typing import NamedTuple

import numpy as np

from support.models import f32, normal, parse


class Failure(NamedTuple):
    body: str  # From x to y.
    x: np.ndarray
    culprits: str
    cause: str
    profile: str = "fp16-acc32"
    constants: dict | None = None

    def model(self, buried=False):
        """Buried, it lies between harmless layers, and beside a branch with harmless overflow."""
        shape, constants = list(self.x.shape), self.constants or {}
        if not buried:
            return parse(f"(float{shape} x) => (y) {{ {self.body} }}", **constants)
        before = " ".join(f"p{i + 1} = Neg(p{i})" for i in range(20))
        after = " ".join(
            f"q{i + 1} = {'Mul' if i % 2 else 'Add'}(q{i}, {'gain' if i % 2 else 'shift'})"
            for i in range(30)
        )
        beside = (
            "big = Mul(shift, large) huge = Mul(big, large) flat = Tanh(huge) out = Mul(q30, flat)"
        )
        extra = {"gain": f32(1.01), "shift": f32(0.003), "large": f32(30000)}
        nodes = f"{before} x = Identity(p20) {self.body} q0 = Identity(y) {after} {beside}"
        text = f"(float{shape} p0) => (out) {{ {nodes} }}"
        return parse(text, **constants, **extra)

    def feeds(self, buried=False):
        return {"p0" if buried else "x": self.x}


WARP = """
    turned = Mul(line, x) grid = Add(turned, offset)
    shifted = Add(grid, one) at = Mul(shifted, half_width)
    left = Floor(at) right = Add(left, one) to_right = Sub(at, left) to_left = Sub(right, at)
    i = Cast<to = 7>(left) j = Cast<to = 7>(right) a = Gather(image, i) b = Gather(image, j)
    from_a = Mul(a, to_left) from_b = Mul(b, to_right) y = Add(from_a, from_b)
"""
WARP_CONSTANTS = {
    "line": np.linspace(-1, 1, 456, dtype=np.float32),
    "offset": f32(0.031),
    "one": f32(1),
    "half_width": f32(227.5),
    "image": np.random.default_rng(0).integers(0, 256, 456).astype(np.float32),
}

FAILURES = {
    "rms": Failure(
        "square = Mul(x, x) mean = ReduceMean(square) root = Sqrt(mean) y = Div(x, root)",
        f32(512, -512, 512, -512),
        "square",
        "overflow",
    ),
    "epsilon": Failure(
        "tiny = Constant<value_float = 1e-12>() norm = ReduceL2(x) floor = Max(norm,"
        " tiny) y = Div(x, floor)",
        f32(0, 0, 0),
        "tiny",
        "underflow",
    ),
    "ones": Failure(
        "y = MatMul(x, w)",
        np.ones((1, 4096), np.float32),
        "y",
        "accumulation",
        "fp16-acc16",
        {"w": np.ones((4096, 1), np.float32)},
    ),
    "variance": Failure(
        "s = Mul(x, x) ms = ReduceMean(s) m = ReduceMean(x) mm = Mul(m, m) y = Sub(ms, mm)",
        100 + normal(64),
        "y",
        "cancellation",
    ),
    "warp": Failure(
        WARP, f32(0.913), "turned grid shifted at", "rounding", constants=WARP_CONSTANTS
    ),
}
