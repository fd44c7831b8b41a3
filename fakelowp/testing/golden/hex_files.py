"""A golden case as files for Verilog's $readmemh.

A device that runs a float32 model in bf16 never sees float32: its testbench wants the inputs and
weights as bf16 codes. But a node that is kept in float32 does see them, and so does an input such
as Resize's scales. Whether a tensor may be rounded is therefore tried, not argued: the case is run
again on the rounded tensors, and must give the same bits. So the files are always a true case.
"""

import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from fakelowp._files import write_folder
from fakelowp._messages import unknown
from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import DTYPE_FORMATS, Format, get_format, is_float
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.unit_text import value_to_text
from fakelowp.errors import HostFallbackWarning, InputError
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.nodes import declares_16_bits
from fakelowp.graph.session import Session
from fakelowp.kernels import get_kernels
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.bits import get_encoding, to_bits, width_of
from fakelowp.testing.compare.comparison import bits_differ
from fakelowp.testing.golden.record import Golden

INDEX = "tensors.json"
_HEX_FILE = re.compile(r"(input|weight|output)_\d+\.hex")
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_LINES_AT_ONCE = 1 << 18
_FLOAT64_NAN = 0x7FF8 << 48

Role = Literal["input", "weight", "output"]


@dataclass(frozen=True, eq=False)
class HexFile:
    """One tensor. Its `format` is None where that is the dtype of its `values`."""

    file: str
    role: Role
    name: str
    values: Array
    format: Format | None = None

    @property
    def format_name(self) -> str:
        format = self.format or DTYPE_FORMATS.get(self.values.dtype)
        return value_to_text(format) if format else self.values.dtype.name

    @property
    def bits(self) -> int:
        dtype = self.values.dtype
        if not self.format and (dtype == np.bool or dtype.itemsize == 8):
            return 1 if dtype == np.bool else 64
        return width_of(get_encoding(self.format or dtype))

    def codes(self) -> Array:
        flat = self.values.ravel()
        if self.bits == 64:
            return np.where(flat != flat, np.uint64(_FLOAT64_NAN), flat.view(np.uint64))
        if flat.dtype == np.bool:
            return flat.astype(np.uint8)
        return np.asarray(to_bits(flat, self.format or flat.dtype))


@ieee_defaults
def export_hex(case: Golden, folder: Path, formats: Mapping[str, str]) -> list[HexFile]:
    """Writes each input, weight and output, one code a line, and an index of them.

    `formats` has the format that some tensors must be written in, by their names. The hex files of
    an earlier export to the same folder are removed.
    """
    files = _Exporter(case).files({name: get_format(format) for name, format in formats.items()})
    index = [
        {
            "file": x.file,
            "role": x.role,
            "name": x.name,
            "shape": x.values.shape,
            "format": x.format_name,
            "bits": x.bits,
        }
        for x in files
    ]
    contents = {x.file: _lines(x) for x in files}
    write_folder(
        folder, {**contents, INDEX: f"{json.dumps(index, indent=2)}\n".encode()}, _HEX_FILE
    )
    return files


def _lines(x: HexFile) -> Iterator[bytes]:
    codes = x.codes()
    shifts = np.arange(0, x.bits, 4, dtype=codes.dtype)[::-1]
    for start in range(0, codes.size, _LINES_AT_ONCE):
        digits = _DIGITS[codes[start : start + _LINES_AT_ONCE, None] >> shifts & 0xF]
        yield np.pad(digits, [(0, 0), (0, 1)], constant_values=ord("\n")).tobytes()


class _Exporter:
    """Chooses each tensor's format."""

    def __init__(self, case: Golden) -> None:
        self._case = case
        stored = _stored_tensors(case.model) if case.kind == "onnx" else {}
        weights = {
            name: onnx.numpy_helper.to_array(tensor)
            for name, tensor in stored.items()
            if name not in case.inputs
        }
        roles: dict[Role, Mapping[str, Array]] = {
            "input": case.inputs,
            "weight": weights,
            "output": case.outputs,
        }
        self._originals = {
            (file := f"{role}_{index}.hex"): HexFile(file, role, name, x)
            for role, arrays in roles.items()
            for index, (name, x) in enumerate(arrays.items())
        }
        for x in self._originals.values():
            if x.values.dtype.kind in "OSUc":
                raise InputError(
                    f"the {x.role} {x.name!r} holds no real numbers, so it has no codes"
                )

    def files(self, formats: Mapping[str, Format]) -> list[HexFile]:
        originals = self._originals.values()
        for name in formats.keys() - {x.name for x in originals}:
            raise unknown("tensor", name, [x.name for x in originals])

        chosen = self._accepted(
            [], [self._asked(x, formats[x.name]) for x in originals if x.name in formats]
        )
        for x in originals:
            if x.name in formats and x.file not in {y.file for y in chosen}:
                raise InputError(
                    f"the {x.role} {x.name!r} cannot be written in {formats[x.name]}: rounding it"
                    " to that changes the case's outputs"
                )
        if self._case.profile:
            storage = self._numerics(np.dtype(np.float32)).storage.format
            others = [
                x for x in originals if x.name not in formats and x.values.dtype == np.float32
            ]
            chosen = self._accepted(chosen, [self._rounded(x, storage) for x in others])
        return list((self._originals | {x.file: x for x in chosen}).values())

    def _asked(self, x: HexFile, format: Format) -> HexFile:
        if not is_float(x.values.dtype):
            raise InputError(f"the {x.role} {x.name!r} is {x.values.dtype}, not a float to format")
        return self._rounded(x, format)

    def _rounded(self, x: HexFile, format: Format) -> HexFile:
        """Rounds a tensor as the profile does on its way into a node or into a unit, if it does."""
        values = x.values if x.values.dtype == np.float64 else x.values.astype(np.float32)
        to = Conversion(format)
        if (profile := self._case.profile) and x.role != "output":
            numerics = self._numerics(x.values.dtype)
            to = next(
                (how for how in (numerics.load, *numerics.operands) if how.format == format), to
            )
            if x.role == "weight" and profile.saturate_constants:
                values = np.where(np.isfinite(values), values.clip(-format.max, format.max), values)
        return replace(x, format=format, values=get_kernels("native").round(values, to))

    def _accepted(self, kept: list[HexFile], candidates: Sequence[HexFile]) -> list[HexFile]:
        """`kept`, and those of the candidates that leave the case as it is. Found by halving."""
        changed = [x for x in candidates if not _same(x.values, self._originals[x.file].values)]
        kept = [*kept, *(x for x in candidates if x not in changed)]
        changed = [x for x in changed if x.role != "output" and self._case.profile]
        if not changed or all(map(_same, self._run([*kept, *changed]), self._results)):
            return [*kept, *changed]
        if (half := len(changed) // 2) == 0:
            return kept
        return self._accepted(self._accepted(kept, changed[:half]), changed[half:])

    def _numerics(self, dtype: np.dtype[np.generic]) -> Numerics:
        assert self._case.profile
        return self._case.profile.for_graph(self._declares_16_bits).resolve(dtypes=[dtype])

    @cached_property
    def _declares_16_bits(self) -> bool:
        return declares_16_bits(load_model(self._case.model).graph)

    @cached_property
    def _results(self) -> list[Array]:
        """The profile's results. The stored outputs may be those of a device that differs."""
        return self._run([])

    def _run(self, replacements: Sequence[HexFile]) -> list[Array]:
        case, model, feeds = self._case, self._case.model, dict(self._case.inputs)
        stored = _stored_tensors(model)
        for x in replacements:
            values = x.values.astype(self._originals[x.file].values.dtype)
            if x.role == "input":
                feeds[x.name] = values
            elif x.role == "weight":
                stored[x.name].CopyFrom(onnx.numpy_helper.from_array(values, x.name))
        with warnings.catch_warnings(action="ignore", category=HostFallbackWarning):
            kept = case.settings.get("keep_fp32", ())
            session = Session(model, profile=case.profile, backend="native", keep_fp32=kept)
        return session.run(list(case.outputs), feeds)


def _stored_tensors(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The initializers, and the tensors of Constant nodes."""
    return {tensor.name: tensor for tensor in model.graph.initializer} | {
        node.output[0]: attribute.t
        for node in model.graph.node
        if node.op_type == "Constant"
        for attribute in node.attribute
        if attribute.name == "value"
    }


def _same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and not (bits_differ(a, b) if is_float(a.dtype) else a != b).any()
