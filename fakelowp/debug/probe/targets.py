"""Things to probe, as functions a @ b + c or as devices that run cases."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np
from onnx import helper, shape_inference

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.formats import Format
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import Chain
from fakelowp.errors import BackendError, Unsupported
from fakelowp.graph.backends import Backend, get_backend
from fakelowp.graph.foreign import is_supported
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.session import Session
from fakelowp.testing.generate.drawing.case import Case

BlackBox: TypeAlias = Callable[[Floats, Floats, Floats], Any]


_TORCH_DEVICES = "cpu", "cuda", "fakelowp", "mps", "xpu"


def black_box(target: Any, input: Format, output: Format) -> BlackBox:
    """Wraps a torch device, a backend or a backend's name as a function to probe."""
    if str(target).partition(":")[0] not in _TORCH_DEVICES:
        return _backend_box(get_backend(target), input, output)
    from fakelowp.torch.probe_target import device_box

    return device_box(str(target), input, output)


class Device:
    """A backend that runs one-node cases, under the plainest profile with these formats."""

    def __init__(self, backend: Backend, input: Format, output: Format) -> None:
        same = (p for p in PROFILES.values() if (p.storage, p.unit) == (output, Chain(input)))
        self.plain = next(same, Profile(f"{input}-to-{output}", output, Chain(input)))
        self.backend = backend
        self._key: Hashable = None  # Of the case that was compiled last.

    def supports(self, case: Case) -> bool:
        return is_supported(self.backend, load_model(case.model).graph[0], self.plain)

    def run(self, case: Case) -> Array:
        """Compiling can be slow, and a probe asks about one shape many times in a row."""
        tensors = (
            (x.shape, x.tobytes() if name in case.constants else None)
            for name, x in case.tensors.items()
        )
        key = case.nodes[0].SerializeToString(), *tensors
        if key != self._key:
            session = Session(case.model, profile=self.plain, backend=self.backend, strict=True)
            (output,) = shape_inference.infer_shapes(case.model).graph.output
            self._shape = tuple(axis.dim_value for axis in output.type.tensor_type.shape.dim)
            self._key, self._session = key, session
        result = self._session.run(None, case.feeds)[0]
        if result.shape != self._shape:
            raise BackendError(
                f"the backend {self.backend.name!r} returned the shape {result.shape} from"
                f" {case.nodes[0].op_type}, not {self._shape}"
            )
        return result.astype(np.float32, copy=False)


def _backend_box(backend: Backend, input: Format, output: Format) -> BlackBox:
    device, gemm = Device(backend, input, output), helper.make_node("Gemm", ["a", "b", "c"], ["y"])

    def case(a: Floats, b: Floats, c: Floats) -> Case:
        return Case([gemm], {"a": a, "b": b, "c": c}, ["y"], 21)

    if not device.supports(case(*np.zeros((3, 1, 1), np.float32))):
        raise Unsupported(
            f"probe needs Gemm under {device.plain}, which the backend {backend.name!r} does not"
            " support; probe a function of (a, b, c) instead, or use probe_device"
        )
    return lambda a, b, c: device.run(case(a, b, c))
