"""Replaces each run of offloadable operators in a net by one Onnxifi operator."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from fakelowp.caffe2._engine.arguments import arguments_by_name, make_argument
from fakelowp.caffe2._engine.blobs import DATA_TYPE_OF, Message, Wrapped, tensor_of
from fakelowp.caffe2._engine.offload.onnxifi_operator import FORMAT_VERSION
from fakelowp.caffe2._engine.offload.shape_inference import Bounds, unpadded
from fakelowp.caffe2._engine.operators.definitions import DEFINITIONS
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.graph.passes.scheduling import waves

_Kind = caffe2_pb2.TensorBoundShape
_unnamed_models = itertools.count()


def rename_writes(net: Message) -> None:
    """The k-th write to H becomes H_k. The last write to an external output keeps its name."""
    remaining, written = Counter(name for op in net.op for name in op.output), Counter[str]()
    taken = {*remaining, *net.external_input, *(name for op in net.op for name in op.input)}
    outputs, current = set(net.external_output), dict[str, str]()
    for op in net.op:
        op.input[:] = [current.get(name, name) for name in op.input]
        for position, name in enumerate(op.output):
            remaining[name] -= 1
            new = name
            if remaining[name] or name not in outputs:
                new = f"{name}_{written[name]}"
                while new in taken:
                    new += "_"
            written[name] += 1
            taken.add(new)
            current[name] = op.output[position] = new


def number_operators(net: Message) -> list[int]:
    stored = [arguments_by_name(op).get("net_pos") for op in net.op]
    numbers = [
        argument.i if argument is not None and argument.HasField("i") else None
        for argument in stored
    ]
    fresh = itertools.count(max((n for n in numbers if n is not None), default=-1) + 1)
    positions = [next(fresh) if n is None else n for n in numbers]
    for op, argument, position in zip(net.op, stored, positions, strict=True):
        if argument is None:
            op.arg.append(make_argument("net_pos", position))
    return positions


def _needs(ops: Sequence[Message]) -> list[set[int]]:
    """An operator waits for what it reads, and for whoever still reads what it overwrites."""
    writer: dict[str, int] = {}
    readers: dict[str, list[int]] = {}
    needs = []
    for index, op in enumerate(ops):
        earlier = {writer[name] for name in (*op.input, *op.output) if name in writer}
        needs.append(earlier.union(*(readers.pop(name, ()) for name in op.output)))
        for name in op.input:
            readers.setdefault(name, []).append(index)
        writer.update(dict.fromkeys(op.output, index))
    return needs


@dataclass
class Transform:
    net: Message
    bounds: Bounds
    weights: Collection[str]
    settings: dict[str, int]

    def result(self, blocked: Sequence[bool]) -> Message:
        ops = list(self.net.op)
        places = [
            "device" if not block and self._offloadable(op) else None
            for op, block in zip(ops, blocked, strict=True)
        ]
        result = caffe2_pb2.NetDef()
        result.CopyFrom(self.net)
        result.name += "_opt"
        del result.op[:]
        groups = itertools.count()
        readers = Counter(name for op in ops for name in op.input)
        for place, members in waves(places, _needs(ops)):
            inside = [ops[i] for i in members]
            result.op.extend([self._onnxifi(inside, readers, next(groups))] if place else inside)

        read = {name for op in result.op for name in op.input}
        written = {name for op in result.op for name in op.output}
        dropped = {name for op in ops for name in op.output} - written
        outputs = [name for name in self.net.external_output if name not in dropped]
        result.external_output[:] = outputs
        read |= set(result.external_output) - written
        result.external_input[:] = [name for name in self.net.external_input if name in read]
        result.arg.extend(self._shape_info("", self.bounds.blobs))
        return result

    def _offloadable(self, op: Message) -> bool:
        known = all(name in self.bounds.blobs for name in (*op.input, *op.output))
        return known and op.type in DEFINITIONS and not DEFINITIONS[op.type].eager

    def _onnxifi(self, ops: Sequence[Message], readers: Counter[str], index: int) -> Message:
        needed, produced = set[str](), dict[str, bool]()
        for op in ops:
            needed.update(name for name in op.input if name not in produced)
            produced |= {
                name: i > 0 and DEFINITIONS[op.type].drops_extras
                for i, name in enumerate(op.output)
            }
        read_inside = Counter(name for op in ops for name in op.input)
        outputs = [
            name
            for name, is_extra in produced.items()
            if readers[name] > read_inside[name]
            or (not is_extra and (name in self.net.external_output or name not in read_inside))
        ]
        weights = sorted(name for name in needed if name in self.weights)
        inputs = sorted(needed.difference(weights))

        group = caffe2_pb2.NetDef(
            name=f"{self.net.name}_{index}",
            op=ops,
            external_input=[*inputs, *weights],
            external_output=outputs,
        )
        group.arg.extend(self._shape_info("input_", group.external_input))
        group.arg.append(make_argument("initializers", weights))
        batches = self.bounds.batched - unpadded(ops)
        nominal = (
            i
            for i, name in enumerate(inputs)
            if name in batches and self.bounds.shape(name)[:1] == (self.bounds.batch_size,)
        )
        model_id = arguments_by_name(self.net).get("model_id")
        arguments = {
            "format_version": FORMAT_VERSION,
            "onnx_model": group.SerializeToString(),
            "initializers": weights,
            "input_names": inputs,
            "output_names": outputs,
            **self.settings,
            "nominal_batch_idx": next(nominal, 0),
            "backend_id": 0,
            "use_passed_output_shapes": 0,
            "use_onnxifi_batch_size": 0,
            "model_id": f"unnamed_{next(_unnamed_models)}" if model_id is None else model_id.s,
            "net_pos": str(index),
        }
        encoded = [
            *itertools.starmap(make_argument, arguments.items()),
            *self._shape_info("output_", outputs),
        ]
        return caffe2_pb2.OperatorDef(type="Onnxifi", input=inputs, output=outputs, arg=encoded)

    def _shape_info(self, prefix: str, names: Iterable[str]) -> list[Message]:
        plain, quantized = (caffe2_pb2.Argument(name=f"{prefix}{q}shape_info") for q in ("", "q"))
        for name in names:
            blob = self.bounds.blobs[name]
            tensor = tensor_of(blob)
            kinds = [
                _Kind.BATCH if axis == 0 and name in self.bounds.batched else _Kind.CONSTANT
                for axis in range(tensor.ndim)
            ]
            common = {"name": name, "dims": tensor.shape, "data_type": DATA_TYPE_OF[tensor.dtype]}
            if isinstance(blob, Wrapped) and blob.kind == "int8 tensor":
                scales, biases = blob.scale.ravel().tolist(), blob.zero_point.ravel().tolist()
                quantized.qtensors.add(
                    **common,
                    data=kinds,
                    scales=scales,
                    biases=biases,
                    scale=scales[0],
                    bias=biases[0],
                    precision=8,
                    is_signed=False,
                )
            else:
                plain.tensors.add(**common, int32_data=kinds)
        return [plain, quantized]
