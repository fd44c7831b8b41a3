"""torch.compile: Dynamo's frames and AOTAutograd, and the patches that they need."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from inspect import isfunction
from typing import Any

import torch

from fakelowp.torch._private import extension


def aot_backend(**compilers: Any) -> Any:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**compilers)


def boxed(function: Callable[..., Any]) -> Any:
    from torch._functorch._aot_autograd.utils import make_boxed_func

    return make_boxed_func(function)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo will compile neither it nor what it calls. This costs nothing per call."""
    frames = extension._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# What `torch.cond` and its kin have Dynamo compile, even in eager code.
_CONTROL_FLOW_WRAPPERS = {
    "_cond_op_wrapper",
    "_while_loop_op_wrapper",
    "run_flattened_map",
    "run_flattened_scan",
}


def intercept_control_flow(
    ops: Iterable[Any], stand_in: Callable[[Sequence[Any]], Callable[..., Any] | None]
) -> None:
    """Wherever `stand_in(arguments)` gives a function, that is called with the operator and its
    arguments, and Dynamo is left out. Elsewhere nothing changes."""
    from torch._higher_order_ops import utils

    compile_and_call: Any = utils._hop_compile_and_call

    def call_wrapper(function: Any, args: Any, kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _CONTROL_FLOW_WRAPPERS and stand_in(args):
            return function(*args, **kwargs or {})
        return compile_and_call(function, args, kwargs)

    def intercepted(original: Any) -> Any:
        @wraps(original)
        def call(op: Any, *args: Any, **kwargs: Any) -> Any:
            if (function := stand_in(args)) is None:
                return original(op, *args, **kwargs)
            lists = [x for name, x in kwargs.items() if name != "mutated_arg_indices"]
            return function(op, *args, *lists)

        return call

    utils._hop_compile_and_call = call_wrapper
    for kind in map(type, ops):
        kind.__call__ = intercepted(kind.__call__)  # type: ignore[method-assign]


def partition(joint: Any, *args: Any, **kwargs: Any) -> Any:
    from torch._functorch.partitioners import default_partition

    return default_partition(joint, *args, **kwargs)


class TracedFrame:
    """The Python frame whose graph Dynamo is now handing to a backend."""

    def __init__(self) -> None:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        self._output = InstructionTranslator.current_tx().output

    def evaluate(self, source: str) -> Any:
        """What one of Dynamo's own expressions stands for; None if it cannot be told."""
        from torch._dynamo.guards import _get_closure_vars

        names = {"L": self._output.local_scope, "G": self._output.global_scope}
        try:
            return eval(source, _get_closure_vars() | names)
        except (NameError, LookupError, AttributeError, SyntaxError, TypeError):
            return None

    def _owner_source(self) -> Any:
        from torch._dynamo.source import GetItemSource, LocalSource

        local = self._output.local_scope
        if "self" in local:
            return LocalSource("self")
        is_decorator = isinstance(local.get("args"), tuple) and local["args"]
        return GetItemSource(LocalSource("args"), 0) if is_decorator else None

    def owner(self) -> Any:
        """The object whose method the frame runs."""
        source = self._owner_source()
        return source and self.evaluate(source.name)

    def guard_on_owner(self) -> None:
        from torch._dynamo.guards import GuardBuilder, install_guard

        install_guard(self._owner_source().make_guard(GuardBuilder.ID_MATCH))


def keeping_operators_whole() -> AbstractContextManager[Any]:
    """Dynamo would take `addcdiv` and the like apart, into steps that each round."""
    _make_addcdiv_obey()
    config: Any = torch._dynamo.config
    patch: AbstractContextManager[Any] = config.patch(enable_dynamo_decompositions=False)
    return patch


@cache
def _make_addcdiv_obey() -> None:
    """Dynamo's other decompositions look at that setting, but this one does not."""
    from torch._dynamo import config
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    handlers = TorchInGraphFunctionVariable._get_handlers()
    decompose = handlers[torch.addcdiv]
    handlers[torch.addcdiv] = lambda *args, **kwargs: (
        decompose(*args, **kwargs) if config.enable_dynamo_decompositions else None
    )


_notes_methods: ContextVar[bool] = ContextVar("notes_methods", default=False)


@contextmanager
def noting_methods() -> Iterator[None]:
    """Dynamo puts a module on a node's `nn_module_stack` only if it was called. Here it also does
    for one whose method was, as in `self.vae.encode(x)`."""
    _make_inlining_note_methods()
    token = _notes_methods.set(True)
    try:
        yield
    finally:
        _notes_methods.reset(token)


@cache
def _make_inlining_note_methods() -> None:
    from torch._dynamo.symbolic_convert import InliningInstructionTranslator

    translator: Any = InliningInstructionTranslator
    original = translator.__init__

    @wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not _notes_methods.get() or self.f_code.co_varnames[:1] != ("self",):
            return
        owner = self.symbolic_locals.get("self")
        module = getattr(owner, "value", None)
        if isinstance(module, torch.nn.Module) and owner.source:
            self.nn_module_stack[f"{id(module)}@method"] = owner.source.name, type(module)

    translator.__init__ = initialise


def around_compiled_calls(backend: Any, prepare: Callable[..., Callable[..., Any]]) -> None:
    """Each `torch.compile(f, backend=backend, **settings)` asks `prepare(**settings)` for the
    function that is to call `f`. PyTorch has no such hook, so this wraps what makes compiled
    functions. Those of other backends stay as they are."""
    from torch._dynamo import eval_frame

    context_type: Any = eval_frame.OptimizeContext
    original = context_type.__call__

    def compile_function(self: Any, function: Any) -> Any:
        compiled, wrapper = original(self, function), eval_frame.innermost_backend(self.callback)
        # A module or a class comes here again with its methods.
        if getattr(wrapper, "compiler_fn", None) is not backend or not isfunction(compiled):
            return compiled
        caller = prepare(**wrapper.kwargs)  # type: ignore[attr-defined]

        @wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            return caller(partial(compiled, *args, **kwargs))

        call._torchdynamo_wrapper_id = id(call)  # type: ignore[attr-defined]
        return call

    context_type.__call__ = compile_function
