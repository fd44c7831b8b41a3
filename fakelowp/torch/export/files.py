"""PyTorch's .pt and .pt2 files, and what they say about their inputs."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from fakelowp._files import checked_input
from fakelowp._messages import one_line
from fakelowp.errors import ModelError
from fakelowp.graph.runtime.feeds import Input
from fakelowp.torch.tensors import numpy_dtype


def load_program(path: Path) -> Any:
    # From the open file, since PyTorch is particular about a path's suffix.
    with checked_input(path, ModelError).open("rb") as file:
        try:
            members = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
            file.seek(0)
            with warnings.catch_warnings(action="ignore"):
                if any(name.endswith("/constants.pkl") for name in members):
                    return torch.jit.load(file, "cpu")  # type: ignore[no-untyped-call]
                if any(name.endswith("/archive_format") for name in members):
                    return torch.export.load(file)
        except Exception as error:  # On a damaged file, PyTorch's readers raise anything.
            raise ModelError(f"{path} cannot be loaded: {one_line(error)[:300]}") from error
    raise ModelError(
        f"{path} is truncated or holds no program;"
        " write it with torch.jit.save or torch.export.save, not torch.save"
    )


def inputs_of(program: Any) -> list[Input]:
    """TorchScript does not store their dtypes."""
    if not isinstance(program, ExportedProgram):
        arguments = program.forward.schema.arguments[1:]
        return [Input(a.name, None, None) for a in arguments if "Tensor" in str(a.type)]
    return [
        Input(node.name, numpy_dtype(node.meta["val"].dtype), None)
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in program.graph_signature.user_inputs
        if isinstance(node.meta.get("val"), torch.Tensor)
    ]


def float_dtype_of(program: Any) -> np.dtype[Any]:
    """The dtype of the program's first floating-point parameter."""
    dtypes = (p.dtype for p in program.parameters() if p.is_floating_point())
    return numpy_dtype(next(dtypes, torch.float32))
