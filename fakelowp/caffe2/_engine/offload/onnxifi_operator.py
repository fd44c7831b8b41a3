"""The Onnxifi operator: its group becomes an ONNX model, which a Session runs natively."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fakelowp.arithmetic.formats import FP16
from fakelowp.caffe2._engine.arguments import arguments_by_name
from fakelowp.caffe2._engine.blobs import Blob, Message, Wrapped, describe, tensor_of, with_tensor
from fakelowp.caffe2._engine.flags import FLAGS
from fakelowp.caffe2._engine.fusions import FUSED_STOCK_PAIRS
from fakelowp.caffe2._engine.offload.shape_inference import unpadded
from fakelowp.caffe2._engine.offload.translation import translate
from fakelowp.caffe2._engine.operators.definitions import blamed_on
from fakelowp.caffe2._engine.operators.factory import clamping, definition_of
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.graph.builders import Recorder, Spec, Symbol
from fakelowp.graph.session import Session
from fakelowp.ops import round

FORMAT_VERSION = 1


class OffloadedGroup:
    """Captures the weights and the flags when it is made. It is compiled on its first run, and
    again if the kind of an input changes, since hints do not tell dtypes or int8 parameters."""

    def __init__(self, op: Message, blobs: Mapping[str, Blob]) -> None:
        self._op = op
        with blamed_on(op):
            arguments = arguments_by_name(op)
            stored = arguments.get("format_version")
            version = FORMAT_VERSION if stored is None else stored.i
            if version != FORMAT_VERSION:
                raise ValueError(
                    f"it has format_version {version}; this release reads {FORMAT_VERSION}"
                )
            try:
                self._read(arguments)
            except (KeyError, DecodeError) as error:
                raise ValueError(f"an argument is missing or damaged ({error})") from None
            self._weights = {name: blobs.get(name) for name in self._weight_names}
            for name, blob in self._weights.items():
                if tensor_of(blob) is None:
                    raise ValueError(f"the weight {name!r} is not in the workspace; feed it first")
        self._fp16 = bool(FLAGS["glow_global_fp16"])
        self._clip = self._fp16 and bool(FLAGS["glow_clip_fp16"])
        self._profile = clamping("nnpi", self._clip or bool(FLAGS["caffe2_fbgemm_fake_fp16_clamp"]))
        self._compiled: tuple[list[Any], Session, list[Blob]] | None = None

    def _read(self, arguments: Mapping[str, Message]) -> None:
        self._group = caffe2_pb2.NetDef.FromString(arguments["onnx_model"].s)
        self._weight_names = [name.decode() for name in arguments["initializers"].strings]
        info = arguments_by_name(self._group)
        described = [*info["input_shape_info"].tensors, *info["input_qshape_info"].qtensors]
        shapes = {tensor.name: tuple(tensor.dims) for tensor in described}
        padded = set(self._op.input) - unpadded(self._group.op)
        self._bounds = {name: shapes[name] for name in padded}
        self._adjusts = arguments["adjust_output_batch"].i
        self._batch_size = arguments["max_batch_size"].i
        self._nominal = arguments["nominal_batch_idx"].i
        merge = arguments.get("merge_fp32_inputs_into_fp16")
        self._merged = merge is not None and merge.i

    def __call__(self, blobs: Sequence[Blob]) -> list[Blob]:
        with blamed_on(self._op, blobs):
            for name, blob in zip(self._op.input, blobs, strict=True):
                if tensor_of(blob) is None:
                    raise ValueError(f"{name!r} must hold a tensor, but is {describe(blob)}")
            as_fed = False
            if blobs and self._adjusts:
                as_fed = tensor_of(blobs[self._nominal]).shape[:1] != (self._batch_size,)
            inputs = {
                name: self._fitted(name, blob, as_fed)
                for name, blob in zip(self._op.input, blobs, strict=True)
            }
            signature = list(map(_signature, inputs.values()))
            if self._compiled is None or self._compiled[0] != signature:
                self._compiled = signature, *self._compile(inputs)
            _, session, outputs = self._compiled
            feeds = dict(zip(session.input_names, map(tensor_of, inputs.values()), strict=True))
            results = session.run(None, feeds)
        return list(map(with_tensor, outputs, results))

    def _fitted(self, name: str, blob: Blob, as_fed: bool) -> Blob:
        if name not in self._bounds:
            return blob
        x, bound = tensor_of(blob), self._bounds[name]
        if x.size > math.prod(bound):
            raise ValueError(f"{name!r} has more elements than its bound shape, {list(bound)}")
        is_float_matrix = x is blob and x.dtype == np.float32 and bound[:-1] == (self._batch_size,)
        if self._merged and is_float_matrix:
            x = round(x, FP16, saturate=True)
        if not as_fed and x.shape != bound:
            x = np.pad(x.ravel(), (0, math.prod(bound) - x.size)).reshape(bound)
        return with_tensor(blob, x)

    def _compile(self, inputs: Mapping[str, Blob]) -> tuple[Session, list[Blob]]:
        recorder, values, keep_fp32 = Recorder(), {}, []
        for name, blob in inputs.items():
            x = tensor_of(blob)
            spec = Spec(x.dtype, (None, *x.shape[1:])[: x.ndim])
            values[name] = with_tensor(blob, recorder.input(name, spec, [None] * x.ndim))
        for name, blob in self._weights.items():
            values[name] = with_tensor(blob, recorder.constant(tensor_of(blob), name))
        for op in self._group.op:
            with recorder.watching() as nodes:
                results = translate(recorder, op, [values[name] for name in op.input])
            if not self._fp16 and not definition_of(op).always_lowered:
                keep_fp32 += nodes
            if self._clips(op, results[0]):
                limits = np.float32(-FP16.max), np.float32(FP16.max)
                with recorder.watching() as nodes:
                    results[0] = recorder.op("Clip", results[0], *limits)
                keep_fp32 += nodes
            values.update(zip(op.output, results, strict=True))
        outputs = [values[name] for name in self._op.output]
        tensors = dict(zip(self._op.output, map(tensor_of, outputs), strict=True))
        model = recorder.finish(self._group.name, tensors)
        session = Session(
            model, profile=self._profile, backend="native", keep_fp32=keep_fp32, strict=True
        )
        return session, outputs

    def _clips(self, op: Message, result: Blob) -> bool:
        if not self._clip or not isinstance(result, Symbol) or result.dtype != np.float32:
            return False
        readers = [(op.type, other.type) for other in self._group.op if op.output[0] in other.input]
        # Clipping would undo a fusion, and the quantiser that ends one saturates anyway.
        is_fused = len(readers) == 1 and readers[0] in FUSED_STOCK_PAIRS
        return op.output[0] in self._op.output or not is_fused


def _signature(blob: Blob) -> tuple[Any, ...]:
    x = tensor_of(blob)
    signature = x.dtype, x.shape[1:], x.ndim
    if isinstance(blob, Wrapped):
        return *signature, blob.kind, blob.scale.tolist(), blob.zero_point.tolist()
    return signature
