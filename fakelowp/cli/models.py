"""What the commands that take a model have in common."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from fakelowp._messages import printable
from fakelowp.arithmetic.formats import is_float
from fakelowp.cli.display import print_table
from fakelowp.cli.inputs import read_batches
from fakelowp.cli.options import GENERATED, parse_dims
from fakelowp.graph.backends import Backend, BackendLike, instantiate
from fakelowp.graph.feeds import describe_input
from fakelowp.graph.loading import load_model
from fakelowp.graph.model_files import ModelLike
from fakelowp.graph.placement import HostFallbackWarning
from fakelowp.graph.session import Session
from fakelowp.kernels.protocol import Array
from fakelowp.testing.generated_feeds import generate_feeds


class Renamed:
    """A backend under the name by which the command line found it, for lines that replay it."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self._backend = name, backend

    def __getattr__(self, member: str) -> Any:
        return getattr(self._backend, member)


def find_backend(name: str) -> BackendLike:
    """Only the command line imports `module:object`; a name stored in a model must not."""
    if ":" not in name:
        return name
    return Renamed(name, instantiate(_imported(name)))


def _imported(name: str) -> Any:
    sys.path.append(os.getcwd())
    try:
        return resolve_name(name)
    except AttributeError as error:
        raise ValueError(f"{name}: {error}") from None


def find_black_box(name: str) -> Any:
    if not name.partition(":")[2].replace(".", "_").isidentifier():  # Not cuda:0, say.
        return name
    found = _imported(name)
    return instantiate(found) if hasattr(found, "compile") else found


def open_session(
    model: ModelLike,
    profile: str | None,
    backend: str | None,
    keep_fp32: Iterable[str],
    strict: bool,
) -> Session:
    chosen = None if backend is None else find_backend(backend)
    with warnings.catch_warnings(action="ignore", category=HostFallbackWarning):
        return Session(model, profile=profile, backend=chosen, keep_fp32=keep_fp32, strict=strict)


def open_model(path: Path, inputs: Sequence[str] | None) -> ModelLike:
    """A PyTorch file is converted, for the shapes of the inputs."""
    if path.suffix.lower() not in (".pt", ".pth", ".pt2"):
        return path
    from fakelowp.torch import files, to_onnx

    program = files.load_program(path)
    if not inputs:
        return to_onnx(program)
    return to_onnx(
        program, read_batches(inputs, files.inputs_of(program), files.float_dtype_of(program))[0]
    )


def open_with_batches(
    path: Path, inputs: Sequence[str] | None, dims: list[str] | None, seed: int
) -> tuple[ModelLike, list[dict[str, Array]]]:
    if inputs and dims:
        raise ValueError("--dim is for generated inputs; give either --inputs or --dim")
    sizes, model = parse_dims(dims), open_model(path, inputs)
    graph = load_model(model).graph
    if inputs:
        return model, read_batches(inputs, [describe_input(value) for value in graph.inputs])
    return model, [generate_feeds(graph, sizes, np.random.default_rng([seed, 0]))]


def open_with_feeds(
    path: Path, inputs: Sequence[str] | None, dims: list[str] | None, seed: int
) -> tuple[ModelLike, dict[str, Array]]:
    model, batches = open_with_batches(path, inputs, dims, seed)
    if len(batches) > 1:
        twice = next(name for name in batches[1] if name in batches[0])
        raise ValueError(f"the input {twice!r} is given twice; this command takes one batch")
    return model, batches[0]


@contextmanager
def noting_generated(inputs: Sequence[str] | None) -> Iterator[None]:
    """A node may fail only because its inputs were made up."""
    try:
        yield
    except ValueError as error:
        if inputs or " on inputs " not in str(error):
            raise
        raise ValueError(f"{error} ({GENERATED})") from error


def print_run(session: Session, results: Mapping[str, Array]) -> None:
    for node in session.host_nodes:
        print(printable(f"on the host, in float32: {node}"))
    headings = "output", "dtype", "shape", "min", "max", "NaN", "infinite"
    print_table(headings, [(name, *_summary(np.asarray(x))) for name, x in results.items()])


def _summary(x: Array) -> tuple[object, ...]:
    values = x.astype(np.float64) if is_float(x.dtype) or x.dtype.kind in "biu" else np.zeros(0)
    finite = values[np.isfinite(values)]
    extremes = (float(finite.min()), float(finite.max())) if finite.size else ("", "")
    return (
        x.dtype,
        list(x.shape),
        *extremes,
        int(np.isnan(values).sum()),
        int(np.isinf(values).sum()),
    )
