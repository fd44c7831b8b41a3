"""One golden case."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from fakelowp._files import checked_suffix, write_atomically, write_folder
from fakelowp._messages import ShownAsText, lines_of, listing, printable_lines
from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.per_node.selectors import Select, Selectors, get_selects
from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import HostFallbackWarning, ModelError
from fakelowp.graph.backends import BackendLike, get_backend, ignores_profile
from fakelowp.graph.control_flow.steps import recording_decisions
from fakelowp.graph.io import onnxifi
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike, as_one_file
from fakelowp.graph.passes.placement import place
from fakelowp.graph.session import Session
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.testing.compare.comparison import proves_nothing
from fakelowp.testing.golden import container
from fakelowp.testing.golden.evidence import NO_NUMBERS, doubt_about
from fakelowp.testing.mismatch.explaining import explanation_of_failure
from fakelowp.testing.verify.trials import (
    NATIVE_RUNS,
    check_comparable,
    comparison_format,
    difference,
    makes_plans,
)

TOO_LARGE = (
    "a golden file holds at most 2 GiB, and the model with its weights is larger;"
    " cut out the part that matters, as with onnx.utils.extract_model, and record that"
)
_DATA_SET = "test_data_set_0"
_EXPORTED_TENSOR = re.compile(rf"{_DATA_SET}/(input|output)_\d+\.pb")


@dataclass(frozen=True)
class Replay(ShownAsText):
    """The result of `Golden.check`. `ok` means that `status` is "passed".

    Args:
        problems: What differed from the stored outputs.
        notes: What else a reader should know, such as the nodes that ran on the host.
        doubt: Why a match proves nothing, which makes it "inconclusive".

    Examples:
        >>> fl.testing.Golden.record(square, {"x": np.float32([3, 4])}).check().status
        'passed'
    """

    problems: Sequence[str]
    notes: Sequence[str] = ()
    doubt: str | None = None

    @property
    def status(self) -> Literal["passed", "failed", "inconclusive"]:
        """It fails if an output differs, and is inconclusive if the backend showed nothing."""
        if self.problems:
            return "failed"
        return "inconclusive" if self.doubt else "passed"

    @property
    def ok(self) -> bool:
        """Whether it passed. An inconclusive result is not ok."""
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = f"inconclusive: {self.doubt}" if self.doubt else "the outputs match"
        return printable_lines(lines_of(*(self.problems or [verdict]), *self.notes))


@dataclass(frozen=True, eq=False)
class Golden:
    """A graph with its profile, inputs and exact outputs. Get one from `record` or `load`.

    Attributes:
        program: A serialised ONNX model, or for the kind "caffe2" an OperatorDef.
        profile: The arithmetic; None for "caffe2".
        inputs: The arrays, by name.
        outputs: Likewise.
        kind: "onnx" or "caffe2".
        settings: `keep_fp32`, or Caffe2's two clamp flags.

    Examples:
        >>> fl.testing.Golden.record(square, {"x": np.float32([3, 4])}).save("square.golden")
        >>> print(fl.testing.Golden.load("square.golden").check("reference"))
        the outputs match
    """

    program: bytes = field(repr=False)
    profile: Profile | None
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    kind: Literal["onnx", "caffe2"] = "onnx"
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def record(
        cls,
        model: ModelLike,
        feeds: Mapping[str, ArrayLike],
        *,
        profile: ProfileLike | None = None,
        backend: BackendLike = "native",
        keep_fp32: Selectors = (),
    ) -> "Golden":
        """Runs the model, and keeps it with its inputs and outputs.

        Args:
            model: An ONNX model, or its path.
            feeds: Arrays or tensors by input name.
            profile: By default what an offloaded model stores, else fp16-acc32.
            backend: What computes the outputs: a name or a backend object.
            keep_fp32: Selectors of nodes to compute in float32.
        """
        case, _ = record_case(model, feeds, profile=profile, backend=backend, keep_fp32=keep_fp32)
        return cls(case.program, case.profile, case.inputs, case.outputs, settings=case.settings)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Golden":
        """Reads a file. A damaged one raises `GoldenFileError`."""
        with container.naming(Path(path)):
            manifest, arrays = container.decode(Path(path))
            if manifest["kind"] == container.RECORDING_KIND:
                raise ValueError(
                    "it is a device's recording, not one case; `fakelowp golden check` replays it"
                )
            profile = manifest["profile"] and profile_from_toml(manifest["profile"])
            if manifest["kind"] not in ("onnx", "caffe2") or not arrays.get("output"):
                raise ValueError("it has an unknown kind, or no outputs")
            program, settings = arrays["program"][""].tobytes(), dict(manifest["settings"])
            return cls(
                program,
                profile,
                arrays.get("input", {}),
                arrays["output"],
                manifest["kind"],
                settings,
            )

    def to_bytes(self) -> bytes:
        """The content of its file."""
        # Rewording a profile's evidence must not change anybody's files.
        profile = self.profile and profile_to_toml(replace(self.profile, evidence=""))
        arrays = {
            "program": {"": np.frombuffer(self.program, np.uint8)},
            "input": self.inputs,
            "output": self.outputs,
        }
        return container.encode(
            {"kind": self.kind, "profile": profile, "settings": self.settings}, arrays
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically, making folders as needed. A file with the same content is not touched."""
        path, content = checked_suffix(Path(path), container.SUFFIX), self.to_bytes()
        if not (
            path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)

    @property
    def model(self) -> onnx.ModelProto:
        """The stored ONNX model."""
        if self.kind != "onnx":
            raise ValueError("this case holds a Caffe2 operator, not an ONNX model")
        try:
            return onnx.ModelProto.FromString(self.program)
        except DecodeError:
            raise container.GoldenFileError("its model is damaged") from None

    def check(self, backend: BackendLike = "native") -> Replay:
        """Runs the stored case on `backend`, and compares bits with the stored outputs."""
        backend = get_backend(backend)
        with warnings.catch_warnings(action="ignore", category=HostFallbackWarning):
            session = Session(
                self.model,
                profile=self.profile,
                backend=backend,
                keep_fp32=self.settings.get("keep_fp32", ()),
            )
        for when in NATIVE_RUNS if makes_plans(backend) else [""]:
            with recording_decisions() as decisions:
                results = session.run(
                    list(self.outputs), {name: x.copy() for name, x in self.inputs.items()}
                )
            if not (replay := self.compare(results, ignores_profile(backend), when)):
                break
        notes = []
        if on_host := list(map(str, session.host_nodes)):
            notes.append(f"on the host, not on {backend.name}: {listing(on_host)}")
        if replay.problems and session.offloaded:
            kept = self.settings.get("keep_fp32", ())
            case = self.model, self.inputs, self.profile
            notes += explanation_of_failure(*case, backend, self.outputs, kept)
        doubt = doubt_about(self.model, session, self.outputs, backend.name, decisions)
        # What the host computes in float32 is no fault of a backend that ran nothing.
        return Replay(replay.problems if session.offloaded else [], notes, doubt)

    def compare(
        self, results: Sequence[Array], approximate: bool = False, when: str = ""
    ) -> Replay:
        """Compares `results`, in the order of `outputs`, with those."""
        format = comparison_format(self.profile)
        problems = [
            f"output {name!r}{when}: {problem}"
            for (name, stored), found in zip(self.outputs.items(), results, strict=True)
            if (problem := difference(found, stored, format, approximate))
        ]
        return Replay(problems, doubt=NO_NUMBERS if proves_nothing(self.outputs.values()) else None)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes model.onnx and test_data_set_0, as in ONNX's own tests, and profile.toml.

        The tensors of an earlier export to the same folder are removed.
        """
        model = load_model(self.model)  # Without Onnxifi, which no vendor knows.
        files = {}
        if self.profile:
            profile = self.profile.keeping_fp32(self._kept_in_float32(model))
            files["profile.toml"] = profile_to_toml(profile).encode()
        model.metadata_props.pop(onnxifi.HOST_NODES, None)  # It would send every node to the host.
        files["model.onnx"] = ir.to_proto(model).SerializeToString()
        for side, arrays in ("input", self.inputs), ("output", self.outputs):
            for index, (name, x) in enumerate(arrays.items()):
                tensor = onnx.numpy_helper.from_array(x, name)
                files[f"{_DATA_SET}/{side}_{index}.pb"] = tensor.SerializeToString()
        write_folder(Path(folder), files, _EXPORTED_TENSOR)

    def _kept_in_float32(self, model: ir.Model) -> list[Select]:
        """The case's own selectors, and what only the Onnxifi nodes of an offloaded model say."""
        selects = get_selects(self.settings.get("keep_fp32", ()))
        if onnxifi.stored_host_reasons(model) is None:
            return selects
        placement = place(model, self.profile, "reference", keep_fp32=selects, as_stored=True)
        names = sorted(node.name or "" for node in (*placement.keep_fp32, *placement.host_reasons))
        return [Select(name=names)] if names else []


def record_case(
    model: ModelLike,
    feeds: Mapping[str, ArrayLike],
    *,
    profile: ProfileLike | None,
    backend: BackendLike,
    keep_fp32: Selectors,
) -> tuple[Golden, str | None]:
    """What `Golden.record` returns, and why it proves nothing about the backend, if that is so."""
    stored = {s.profile for s in map(onnxifi.stored_for, load_model(model).graph) if s}
    if profile is None and len(stored) > 1:
        raise ValueError("the model stores several profiles; give the one to record with")
    chosen = get_profile(profile or next(iter(stored), DEFAULT_PROFILE))
    backend = get_backend(backend)
    if ignores_profile(backend):
        raise ValueError(
            "this backend ignores the profile, so its outputs are no profile's bits;"
            " record on native"
        )
    if (program := as_one_file(model)) is None:
        raise ModelError(TOO_LARGE)
    kept = sorted(map(str, get_selects(keep_fp32)))
    session = Session(model, profile=chosen, backend=backend, keep_fp32=kept)
    with recording_decisions() as decisions:
        outputs = dict(zip(session.output_names, session.run(None, feeds), strict=True))
    check_comparable(outputs, outputs.values())
    inputs = {name: to_numpy(feeds[name], name).copy() for name in session.input_names}
    case = Golden(program, chosen, inputs, outputs, settings={"keep_fp32": kept} if kept else {})
    return case, doubt_about(model, session, outputs, backend.name, decisions)
