"""From an FX graph of ATen operators, with concrete shapes, to ONNX nodes."""

import operator
import re
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fakelowp._messages import one_line
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.graph.builders import Builder, Eager, Recorder, Symbol, Value
from fakelowp.graph.passes.selection import MODULE_PATH
from fakelowp.kernels import get_kernels
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.torch._private import tree_leaves
from fakelowp.torch.aten import lower

ATEN_OPERATOR = "fakelowp.aten"


def module_path(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = str(list(stack.values())[-1][0]) if stack else ""
    # Dynamo spells it as an expression, such as L['self']._modules['fc'].
    path = re.sub(r"\._modules\['(.*?)'\]", r".\1", path)
    return re.sub(r"^L\['\w+'\]\.?", "", path)


def example_of(node: Node) -> Any:
    """What the node returns, with None for each result after the first that nothing uses."""
    example = node.meta.get("val")
    if not isinstance(example, list | tuple) or any(
        user.target is not operator.getitem for user in node.users
    ):
        return example
    used = {user.args[1] for user in node.users if user.users}
    return [value if index == 0 or index in used else None for index, value in enumerate(example)]


def constant_of(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


@ieee_defaults
def translate(recorder: Recorder, node: Node, values: dict[Node, Value]) -> Value:
    """What depends on no input is computed now, in float32: it comes from shapes and literals.

    Raises NotImplementedError if the node has no translation.
    """
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return args[0][args[1]]  # type: ignore[index]
    if "as_strided" in str(node.target):
        base = node.all_input_nodes[0].meta["val"]
        if base.storage_offset() or not base.is_contiguous():
            raise NotImplementedError("it depends on how its input lies in memory")
    builder: Builder = recorder
    if not any(isinstance(leaf, Symbol) for leaf in tree_leaves([list(args), dict(kwargs)])):
        builder = Eager(get_kernels("native"), PROFILES["fp32"])
    path = module_path(node)
    recorder.scope = f"{path}/{node.name}" if path else node.name
    recorder.metadata = {ATEN_OPERATOR: str(node.target)} | ({MODULE_PATH: path} if path else {})
    try:
        return lower(builder, node.target, args, kwargs, example_of(node))
    except (ValueError, TypeError) as error:
        raise NotImplementedError(one_line(error)) from error
