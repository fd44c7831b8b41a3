"""Workspaces, and the nets created in them."""

from dataclasses import dataclass, field

from fakelowp._messages import unknown
from fakelowp.caffe2._engine.blobs import Blob, Message
from fakelowp.caffe2._engine.errors import NetError
from fakelowp.caffe2._engine.offload.onnxifi_operator import OffloadedGroup
from fakelowp.caffe2._engine.operators.factory import Runnable, instantiate
from fakelowp.caffe2.proto import caffe2_pb2


@dataclass
class Workspace:
    blobs: dict[str, Blob] = field(default_factory=dict)
    nets: dict[str, list[tuple[Message, Runnable]]] = field(default_factory=dict)

    def fetch(self, name: str) -> Blob:
        if name not in self.blobs:
            raise NetError(str(unknown("blob", name, self.blobs)))
        return self.blobs[name]

    def create(self, net: Message) -> list[tuple[Message, Runnable]]:
        """Checks a snapshot of the net, and creates its outputs as empty blobs."""
        snapshot = caffe2_pb2.NetDef()
        snapshot.CopyFrom(net)
        declared, produced = set(net.external_input), set[str]()
        steps = []
        for op in snapshot.op:
            for name in op.input:
                if name not in produced and name not in self.blobs:
                    raise NetError(
                        f"operator {op.type} reads the blob {name!r}, which does not exist;"
                        " feed it first"
                    )
                if name not in produced and declared and name not in declared:
                    raise NetError(
                        f"operator {op.type} reads the blob {name!r},"
                        " which is not in external_input"
                    )
            run = OffloadedGroup(op, self.blobs) if op.type == "Onnxifi" else instantiate(op)
            steps.append((op, run))
            produced.update(op.output)
        for name in net.external_output:
            if name not in produced and name not in declared:
                raise NetError(
                    f"no operator of the net {net.name!r} writes its external output {name!r}"
                )
        self.blobs.update(dict.fromkeys(produced - self.blobs.keys()))
        return steps

    def run(self, steps: list[tuple[Message, Runnable]]) -> None:
        for op, run in steps:
            results = run([self.fetch(name) for name in op.input])
            self.blobs.update(zip(op.output, results, strict=True))
