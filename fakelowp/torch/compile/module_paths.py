"""Gives the nodes that Dynamo captured the paths of `named_modules()`.

Dynamo names a module by the expression through which the traced function reached it, such as
`L['args'][0].layers[slice(None, 2)].0`. That depends on decorators and on graph breaks,
so the module itself is looked up in the model that is running.
"""

from torch.fx import GraphModule
from torch.nn import Module

from fakelowp.torch._private import dynamo
from fakelowp.torch.aten.translation import PATH_IN_TRACE
from fakelowp.torch.modules import path_of, running_modules


def resolve_module_paths(graph: GraphModule, per_instance: bool) -> None:
    """With `per_instance`, layers that run the same code do not share what it is compiled to."""
    frame = dynamo.TracedFrame()
    owner = frame.owner()
    around = [owner, *running_modules()] if isinstance(owner, Module) else running_modules()
    if per_instance and isinstance(owner, Module) and path_of(around):
        frame.guard_on_owner()

    # Each entry has a module's id for its key, and the expression for its value, outermost first.
    parts = [part for part in graph.modules() if isinstance(part, GraphModule)]  # Checkpoints too.
    nodes = [node for part in parts for node in part.graph.nodes]
    stacks = {node: node.meta.get("nn_module_stack") or {} for node in nodes}
    outermost = {next(iter(stack.values()))[0] for stack in stacks.values() if stack}
    reached = {source: _module_at(frame, source) for source in outermost}
    roots = {id(root): root for root in (*around, *reached.values()) if root is not None}
    by_id = {str(id(module)): module for root in roots.values() for module in root.modules()}
    for node, stack in stacks.items():
        inner = [by_id.get(key.partition("@")[0]) for key in reversed(stack)]
        inner += [reached[source] for source, _ in list(stack.values())[:1]]
        path = path_of([*(module for module in inner if module is not None), *around])
        node.meta["nn_module_stack"] = {path: (path, Module)}
        node.meta["stack_trace"] = f"{node.meta.get('stack_trace') or ''}{PATH_IN_TRACE}{path}\n"


def _module_at(frame: dynamo.TracedFrame, source: str) -> Module | None:
    """The module there, or the nearest that holds it: Dynamo's `layers.0` is not Python."""
    while source and not isinstance(found := frame.evaluate(source), Module):
        source = source.rpartition(".")[0]
    return found if source else None
