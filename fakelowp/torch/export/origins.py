"""Gives the nodes of an exported program the paths of `named_modules()`, and their lines.

PyTorch names a module by the way in which the code reached it, as in `layers.slice(1, None,
None).0`, and misses one whose method is called directly. While we export a module ourselves,
Python's stack tells better. For a finished program, the slices can still be worked out.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.traceback import annotate, preserve_node_meta
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from fakelowp.graph.passes.sources import Source, source_in_trace
from fakelowp.torch._private import fx
from fakelowp.torch.aten.control_flow import bodies_of
from fakelowp.torch.aten.translation import module_path
from fakelowp.torch.modules import running_modules
from fakelowp.torch.sources import running_line

_PATH, _SOURCE = "fakelowp.path", "fakelowp.source"
_GENERATED_CODE = 'File "<eval_with_key>'
_SLICE = re.compile(r"slice\((-?\d+|None), (-?\d+|None), (-?\d+|None)\)")


class PacksSequences(Exception):
    """The module calls `pack_padded_sequence`, which torch.export cannot follow."""


class NotingOrigins(TorchFunctionMode):
    """To be on while `root` is exported by a function of the Python module `caller`."""

    def __init__(self, root: Module, caller: str) -> None:
        super().__init__()
        self._caller = caller
        # The exporter may put proxies in the modules' place, which share their attributes.
        self._paths = {id(vars(module)): path for path, module in root.named_modules()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is fx.pack_sequences:
            raise PacksSequences
        paths = (self._paths.get(id(vars(module))) for module in running_modules())
        path = next((path for path in paths if path is not None), None)
        if path is None:
            return func(*args, **kwargs or {})
        origin = {_PATH: path.replace("_orig_mod.", ""), _SOURCE: running_line(self._caller)}
        with preserve_node_meta(), annotate(origin):
            return func(*args, **kwargs or {})


def resolve_origins(program: ExportedProgram) -> None:
    children: dict[str, list[str]] = defaultdict(list)
    for entry in program.module_call_graph:
        parent, _, name = entry.fqn.rpartition(".")
        children[parent] += [name] if name else []
    for node in program.graph.nodes:
        path = node.meta.get("custom", {}).get(_PATH)
        _set_path(node, _without_slices(module_path(node), children) if path is None else path)
    signature = program.graph_signature
    weights = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    held = (node for node in program.graph.find_nodes(op="placeholder") if node.name in weights)
    owners = {node: weights[node.name].rpartition(".")[0] for node in held}
    for node in program.graph.nodes:
        _resolve_inside(node, owners)


def _set_path(node: Node, path: str) -> None:
    node.meta["nn_module_stack"] = {path: (path, Module)}


def _resolve_inside(outer: Node, owners: dict[Node, str]) -> None:
    """PyTorch notes no module and no line inside control flow. Unless we have, an operator belongs
    to the module whose weights it reads, or else to that of `outer`.

    `owners` has the module of each weight, and of what is computed from weights alone.
    """
    for body in bodies_of(outer).values():
        further: Any = outer.args[-1]
        inputs = reversed(body.graph.find_nodes(op="placeholder"))
        pairs = zip(inputs, reversed(further), strict=False)
        owners |= {inner: owners[given] for inner, given in pairs if given in owners}
        for node in body.graph.nodes:
            found = [owners[source] for source in node.all_input_nodes if source in owners]
            if found and len(found) == len(node.all_input_nodes):
                owners[node] = found[0]
            guess = found[0] if found and not bodies_of(node) else module_path(outer)
            _set_path(node, node.meta.get("custom", {}).get(_PATH, guess))
            node.meta["stack_trace"] = outer.meta.get("stack_trace")
            _resolve_inside(node, owners)


def line_of(node: Node) -> Source | None:
    trace = (node.meta.get("stack_trace") or "").partition(_GENERATED_CODE)[0]
    noted: Source | None = node.meta.get("custom", {}).get(_SOURCE)
    return noted or source_in_trace(trace)


def _without_slices(path: str, children: Mapping[str, Sequence[str]]) -> str:
    parts: list[str] = []
    chosen: Sequence[str] = ()  # The children within the slice that came last.
    for part in path.split("."):
        if bounds := _SLICE.fullmatch(part):
            cut = slice(*(None if n == "None" else int(n) for n in bounds.groups()))
            chosen = (chosen or children.get(".".join(parts), ()))[cut]
            continue
        # The layers in the slice of a list are numbered afresh.
        is_renumbered = part.isdecimal() and int(part) < len(chosen)
        parts.append(chosen[int(part)] if is_renumbered else part)
        chosen = ()
    return ".".join(parts)
