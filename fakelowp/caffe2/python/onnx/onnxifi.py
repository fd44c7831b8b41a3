"""Offloading a net."""

from collections.abc import Iterable, Mapping, Sequence

from fakelowp.caffe2._engine.blobs import DATA_TYPES, Message
from fakelowp.caffe2._engine.offload.shape_inference import Bounds
from fakelowp.caffe2._engine.offload.transform import Transform, number_operators, rename_writes
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python import workspace

_options: dict[str, str] = {}


def onnxifi_set_option(option_name: str, option_value: str) -> bool:
    """The option is remembered; fakelowp's device reads none."""
    _options[option_name] = option_value
    return True


def onnxifi_get_option(option_name: str) -> str:
    return _options.get(option_name, "")


def onnxifi_caffe2_net(
    pred_net: Message,
    input_shapes: Mapping[str, Sequence[int]] | Message,
    max_batch_size: int = 1,
    max_seq_size: int = 1,
    debug: bool = False,
    use_onnx: bool = True,
    merge_fp32_inputs_into_fp16: bool = False,
    adjust_batch: bool = True,
    block_list: Iterable[int] | None = None,
    weight_names: Iterable[str] | None = None,
    net_ssa_rewritten: bool = False,
    timeout: int = 0,
) -> Message:
    """A new net in which each run of offloadable operators is one Onnxifi operator.

    Without `weight_names`, every blob now in the workspace counts as a weight.
    """
    net = caffe2_pb2.NetDef()
    net.CopyFrom(pred_net)
    if not net_ssa_rewritten:
        rename_writes(net)
    positions, blocked = number_operators(net), set(() if block_list is None else block_list)

    blobs, written, inputs = workspace._current_workspace().blobs, set[str](), set[str]()
    for op in net.op:
        inputs.update(set(op.input) - written)
        written.update(op.output)
    bounds = Bounds(int(max_batch_size), int(max_seq_size))
    for name in sorted(inputs & blobs.keys()):
        bounds.observe(name, blobs[name])
    if isinstance(input_shapes, caffe2_pb2.TensorBoundShapes):
        for hint in input_shapes.shapes:
            batched = hint.dim_type[:1] == [caffe2_pb2.TensorBoundShape.BATCH]
            bounds.assume(hint.name, hint.shape.dims, DATA_TYPES[hint.shape.data_type][0], batched)
    else:
        bounds.hint(net.op, input_shapes or {})
    bounds.infer(net.op)

    settings = {
        "adjust_output_batch": int(adjust_batch),
        "max_batch_size": int(max_batch_size),
        "max_seq_size": int(max_seq_size),
        "merge_fp32_inputs_into_fp16": int(merge_fp32_inputs_into_fp16),
        "timeout": int(timeout),
        "use_onnx": int(use_onnx),
    }
    named = set(map(str, () if weight_names is None else weight_names))
    weights = (named or {name for name, blob in blobs.items() if blob is not None}) & inputs
    return Transform(net, bounds, weights, settings).result([p in blocked for p in positions])
