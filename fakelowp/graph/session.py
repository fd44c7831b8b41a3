"""Runs a model: its regions on their backends, the rest on the host."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from fakelowp._messages import unknown
from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.graph.backends import BackendLike, KernelBackend, Runner, get_backend
from fakelowp.graph.compiler import compile_nodes
from fakelowp.graph.feeds import checked_feeds, describe_input
from fakelowp.graph.host import host_step
from fakelowp.graph.loading import load_model
from fakelowp.graph.model_files import ModelLike
from fakelowp.graph.nodes import constant_of, name_of
from fakelowp.graph.partition import Region, partition
from fakelowp.graph.placement import Placement, announce, place
from fakelowp.graph.program import Program, Step
from fakelowp.kernels import get_kernels
from fakelowp.kernels.protocol import Array
from fakelowp.ops.arrays import ArrayLike, to_numpy


class Session:
    """A compiled model. A plain model is offloaded first.

    For `profile` and `backend`, None means what an Onnxifi node stores, else the default; any other
    value overrides that, as does a non-empty `keep_fp32`. `host_nodes` lists what is not emulated,
    and `fp32_nodes` what is kept in float32 inside a region. `offloaded` says whether
    any node runs on a backend. Threads may share a Session.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        profile: ProfileLike | None = None,
        backend: BackendLike | None = None,
        keep_fp32: Iterable[str] = (),
        strict: bool = False,
    ) -> None:
        loaded = load_model(model)
        placement = place(loaded, profile, backend, keep_fp32=keep_fp32, as_stored=True)
        if warning := announce(placement, strict):
            warnings.warn(warning, stacklevel=2)
        self._inputs = [describe_input(value) for value in loaded.graph.inputs]
        self._program = build_program(loaded, placement, backend)
        self.input_names = tuple(map(name_of, loaded.graph.inputs))
        self.output_names = tuple(map(name_of, loaded.graph.outputs))
        self._positions = {name: index for index, name in enumerate(self.output_names)}
        self.offloaded = any(placement.targets.values())
        self.host_nodes = placement.host_nodes
        self.fp32_nodes = tuple(n.name or "" for n in placement.targets if n in placement.keep_fp32)

    def run(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, ArrayLike]
    ) -> list[Array]:
        """The named outputs, or all of them for None, as NumPy arrays."""
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list or None; write [{output_names!r}]")
        for name in output_names or ():
            if name not in self._positions:
                raise unknown("output", name, self.output_names)
        results = self._program(checked_feeds(self._inputs, feeds))
        if not output_names:
            return results
        return [results[self._positions[name]] for name in output_names]


def build_program(
    model: ir.Model, placement: Placement, backend: BackendLike | None = None
) -> Program:
    regions = partition(placement.targets)
    backends = {region.target.backend.name for region in regions if region.target}
    backends |= set() if backend is None else {get_backend(backend).name}
    # The reference has to run without the extension, host nodes included.
    host_kernels = "reference" if backends == {"reference"} else "native"
    steps = [region_step(region, model, placement, host_kernels) for region in regions]
    outputs = [name_of(v) if v.const_value is None else constant_of(v) for v in model.graph.outputs]
    return Program(steps, outputs)


def region_step(region: Region, model: ir.Model, placement: Placement, host_kernels: str) -> Step:
    if (target := region.target) is None:
        return host_step(region, model.opset_imports, get_kernels(host_kernels))
    inputs, outputs = list(map(name_of, region.feeds)), list(map(name_of, region.outputs))
    if isinstance(target.backend, KernelBackend):
        # What its compile() does, without copying every weight into a ModelProto and back.
        kernels = get_kernels(target.backend.name)
        runner: Runner = compile_nodes(
            region.nodes, region.outputs, kernels, target.profile, placement.keep_fp32
        ).views
    else:
        compiled = target.backend.compile(region.to_model(model.opset_imports), target.profile)
        runner = partial(_run_foreign, target.backend.name, compiled, region.outputs)
    return Step(lambda *values: runner(dict(zip(inputs, values, strict=True))), inputs, outputs)


def _run_foreign(
    backend: str, compiled: Runner, outputs: Sequence[ir.Value], feeds: Mapping[str, Array]
) -> list[Array]:
    """Another's backend gets contiguous arrays, and keeps none of the memory that it returns."""
    results = compiled(
        {
            name: np.require(x, requirements="C") if isinstance(x, np.ndarray) else x
            for name, x in feeds.items()
        }
    )
    is_list = isinstance(results, list | tuple)
    if not is_list or len(results) != len(outputs):
        found = f"{len(results)} values" if is_list else type(results).__name__
        raise TypeError(
            f"the backend {backend!r} returned {found};"
            f" it must return a list for {list(map(name_of, outputs))}"
        )
    return [
        x
        if isinstance(v.type, ir.SequenceType | ir.OptionalType)
        else np.require(to_numpy(x, name_of(v)), requirements="O")
        for x, v in zip(results, outputs, strict=True)
    ]
