"""Infers each blob's bound (largest) shape, forwards and backwards until nothing changes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fakelowp.caffe2._engine.blobs import Blob, Message, int8_tensor, tensor_of, with_tensor
from fakelowp.caffe2._engine.errors import NetError
from fakelowp.caffe2._engine.offload.translation import translate
from fakelowp.caffe2._engine.operators.definitions import DEFINITIONS
from fakelowp.caffe2._engine.operators.factory import definition_of, instantiate
from fakelowp.graph.builders import Extents, Recorder, Symbol

_SAME_SHAPE = {
    "Clip",
    "Int8Quantize",
    "Logit",
    "Relu",
    "Sigmoid",
    "Softmax",
    "Sqr",
    "Swish",
    "Tanh",
}
_ROLE_DTYPES = {"indices": np.int64, "lengths": np.int32, "q": np.uint8}


def roles(op: Message) -> dict[str, str]:
    """The blob that plays each role in the operator's definition."""
    parameters = DEFINITIONS[op.type].inputs if op.type in DEFINITIONS else []
    return {p.name: name for p, name in zip(parameters, op.input, strict=False)}


def _is_fc(op: Message) -> bool:
    return "FC" in op.type and len(op.input) == 3


def _weight_roles(op: Message) -> list[str]:
    """The inputs whose shapes cannot be inferred from any other."""
    if "lengths" in roles(op):
        return ["data"]
    return ["w", "b"] if _is_fc(op) else []


def unpadded(ops: Iterable[Message]) -> set[str]:
    """Names the embedding indices and weights, whose length has nothing to do with the batch."""
    return {
        name
        for op in ops
        if "lengths" in roles(op)
        for role, name in roles(op).items()
        if role in ("indices", "weights")
    }


@dataclass
class Bounds:
    """A bound is a blob whose tensor is a Symbol. None for a size means that it has no limit."""

    batch_size: int | None
    sequence_size: int | None
    blobs: dict[str, Blob] = field(default_factory=dict)
    batched: set[str] = field(default_factory=set)  # Their first axis is the batch.

    def shape(self, name: str) -> Extents:
        return tuple(tensor_of(self.blobs[name]).shape)

    def assume(
        self,
        name: str,
        shape: Iterable[int | None],
        dtype: Any = np.float32,
        batched: bool = True,
        quantized: bool = False,
    ) -> None:
        if name not in self.blobs:
            symbol = Symbol(name, np.dtype(dtype), tuple(shape))
            self.blobs[name] = int8_tensor(symbol, 1, 0) if quantized else symbol
            if batched:
                self.batched.add(name)

    def observe(self, name: str, blob: Blob) -> None:
        if (tensor := tensor_of(blob)) is not None:
            self.blobs[name] = with_tensor(blob, Symbol(name, tensor.dtype, tuple(tensor.shape)))

    def hint(self, ops: Sequence[Message], shapes: Mapping[str, Sequence[int]]) -> None:
        """A hint is float32, unless what reads it wants integers."""
        dtypes = {
            name: _ROLE_DTYPES.get(role)
            for op in ops
            for role, name in roles(op).items()
            if role in _ROLE_DTYPES
        }
        for name, shape in shapes.items():
            dtype = dtypes.get(str(name), np.float32)
            self.assume(str(name), map(int, shape), dtype, quantized=dtype is np.uint8)

    def infer(self, ops: Sequence[Message]) -> None:
        """Operators of unknown types, and those that need their outputs, get no bounds."""
        pending = [op for op in ops if op.type in DEFINITIONS]
        while pending:
            waiting = [op for op in pending if not self._forwards(op)]
            # One guess at a time, earliest first, so that none overrides a shape that would follow.
            if len(waiting) == len(pending) and not any(map(self._backwards, waiting)):
                break
            pending = waiting
        available = {*self.blobs, *(name for op in ops for name in op.output)}
        for op in pending:
            role = roles(op)
            for needed in _weight_roles(op):
                if role[needed] not in available:
                    raise NetError(
                        f"operator {op.type} needs the shape of {role[needed]!r}; feed it, or give"
                        " it in input_shapes"
                    )

    def _forwards(self, op: Message) -> bool:
        definition = definition_of(op)
        if not all(name in self.blobs for name in op.input):
            return False
        inputs = [self.blobs[name] for name in op.input]
        if op.type == "Int8Relu":  # It would check parameters that are only guesses so far.
            self.observe(op.output[0], inputs[0])
            return True
        results = _on_zeros(op, inputs) if definition.eager else translate(Recorder(), op, inputs)
        for name, blob in zip(op.output, results, strict=False):
            self.observe(name, blob)
        if op.input and roles(op).get("lengths", op.input[0]) in self.batched:
            self.batched.update(op.output[:1])
        return True

    def _backwards(self, op: Message) -> bool:
        before, role = len(self.blobs), roles(op)
        if "lengths" in role and role["data"] in self.blobs:
            count = self.batch_size and self.sequence_size and self.batch_size * self.sequence_size
            self.assume(role["lengths"], [self.batch_size], np.int32)
            self.assume(role["indices"], [count], np.int64, batched=False)
            if "weights" in role:
                self.assume(role["weights"], [count], batched=False)
        elif _is_fc(op) and role["w"] in self.blobs:
            shape = self.batch_size, math.prod(tensor_of(self.blobs[role["w"]]).shape[1:])
            dtype = np.uint8 if "q" in role else np.float32
            self.assume(op.input[0], shape, dtype, quantized="q" in role)
        elif op.type == "Conv" and self.batch_size is None and role["w"] in self.blobs:
            _, per_group, *kernel = self.shape(role["w"])
            channels = per_group and per_group * definition_of(op).arguments(op).get("group", 1)
            self.assume(op.input[0], [None, channels, *[None] * len(kernel)])
        elif op.type in _SAME_SHAPE and op.output[0] in self.blobs:
            self.assume(op.input[0], self.shape(op.output[0]))
        return len(self.blobs) > before


def _on_zeros(op: Message, inputs: Sequence[Blob]) -> Sequence[Blob]:
    """An operator that cannot be recorded shows its shapes by running."""
    native = type(op)()
    native.CopyFrom(op)
    native.engine = op.engine or "NATIVE"
    arrays = {
        name: with_tensor(blob, np.zeros(tensor_of(blob).shape, tensor_of(blob).dtype))
        for name, blob in zip(op.input, inputs, strict=True)
    }
    if lengths := roles(op).get("lengths"):
        arrays[lengths][:1] = arrays[roles(op)["indices"]].size
    return instantiate(native)([arrays[name] for name in op.input])
