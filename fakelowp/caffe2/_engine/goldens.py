"""A single Caffe2 operator as a golden case."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fakelowp._messages import unknown
from fakelowp._types import Array
from fakelowp.caffe2._engine.blobs import Message, tensor_of
from fakelowp.caffe2._engine.flags import FLAGS
from fakelowp.caffe2._engine.runtime import Workspace
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.testing.golden import Golden, GoldenFileError, Replay

_FLAGS_THAT_MATTER = "caffe2_fbgemm_fake_fp16_clamp", "caffe2_fbgemm_fake_fp16_clamp_denorms"
_ENGINES = {"native": "NATIVE", "reference": ""}


def run_alone(op: Message, inputs: Sequence[Any]) -> list[Array]:
    """Runs an operator in a workspace of its own. An int8 output gives its codes."""
    space = Workspace(dict(zip(op.input, map(np.array, inputs), strict=True)))
    space.run(space.create(caffe2_pb2.NetDef(op=[op])))
    return [np.array(tensor_of(space.blobs[name])) for name in op.output]


def record_operator(op: Message, inputs: Sequence[Any]) -> Golden:
    return Golden(
        op.SerializeToString(deterministic=True),
        None,
        dict(zip(op.input, map(np.asarray, inputs), strict=True)),
        dict(zip(op.output, run_alone(op, inputs), strict=True)),
        "caffe2",
        {name: FLAGS[name] for name in _FLAGS_THAT_MATTER},
    )


def stored_operator(case: Golden) -> Message:
    try:
        return caffe2_pb2.OperatorDef.FromString(case.program)
    except DecodeError:
        raise GoldenFileError("its operator is damaged") from None


def rerun(case: Golden, engine: str | None = None) -> list[Array]:
    """Runs the stored operator on the stored inputs, under the stored flags."""
    op, flags = stored_operator(case), dict(FLAGS)
    if engine is not None and op.engine in _ENGINES.values():
        op.engine = engine
    FLAGS.update({name: bool(case.settings.get(name, True)) for name in _FLAGS_THAT_MATTER})
    try:
        return run_alone(op, [case.inputs.get(name) for name in op.input])
    finally:
        FLAGS.update(flags)


def replay_operator(case: Golden, backend: str) -> Replay:
    if backend not in _ENGINES:
        raise unknown("backend for a Caffe2 operator:", backend, _ENGINES)
    return case.compare(rerun(case, _ENGINES[backend]))
