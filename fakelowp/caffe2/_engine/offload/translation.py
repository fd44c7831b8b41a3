"""Records Caffe2 operators as ONNX nodes."""

from collections.abc import Sequence

from fakelowp.caffe2._engine.blobs import Blob, Message
from fakelowp.caffe2._engine.operators.definitions import blamed_on
from fakelowp.caffe2._engine.operators.factory import definition_of
from fakelowp.graph.builders import Recorder


def translate(recorder: Recorder, op: Message, inputs: Sequence[Blob]) -> list[Blob]:
    definition = definition_of(op)
    with blamed_on(op, inputs):
        if definition.eager:
            raise ValueError("it has no ONNX form; only stock operators that compute have one")
        arguments = definition.arguments(op)
    recorder.scope = op.name or op.output[0]
    return definition.apply(recorder, op, inputs, arguments)
