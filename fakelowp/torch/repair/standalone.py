"""Casts a module to 16 bits, but for some parts that stay in float32. It needs only PyTorch.

A plan names the parameters and buffers that stay in float32, and the modules whose inputs or
outputs a hook has to cast.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_HALVES = torch.float16, torch.bfloat16
_REBUILD = "exec(SOURCE, globals()) or globals()[kind](*state)"


class _Portable:
    """Where this file was run from text, a pickle carries that text, and so loads anywhere."""

    def __init__(self, *state: Any) -> None:
        self._state = state

    def __deepcopy__(self, memo: Any) -> "_Portable":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if "SOURCE" not in globals():
            return type(self), self._state
        names = {"SOURCE": globals()["SOURCE"], "kind": type(self).__name__, "state": self._state}
        return eval, (_REBUILD, names)


class _Cast(_Portable):
    """Between float32 and 16 bits. What has a position or a name in `skip` is left as it is."""

    def __init__(self, dtype: str, skip: Sequence[int | str]) -> None:
        super().__init__(dtype, skip)
        self.dtype, self.skip = getattr(torch, dtype), tuple(skip)
        self.sources = _HALVES if self.dtype == torch.float32 else (torch.float32,)

    def cast(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self.dtype) if x.dtype in self.sources else x


class CastInputs(_Cast):
    def __call__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        return mapped(self.cast, args, self.skip), mapped(self.cast, kwargs, self.skip)


class CastOutputs(_Cast):
    def __call__(self, module: torch.nn.Module, args: Any, outputs: Any) -> Any:
        return mapped(self.cast, outputs, self.skip)


class WithoutAutocast(_Portable):
    def __call__(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        with torch.autocast(tensors[0].device.type if tensors else "cpu", enabled=False):
            return type(module).forward(module, *args, **kwargs)


def mapped(function: Callable[[Any], Any], x: Any, skip: Sequence[int | str] = ()) -> Any:
    """Applies it to each tensor. A container in which nothing changes is not copied, since it may
    be a cache."""
    if isinstance(x, torch.Tensor):
        return function(x)
    if not isinstance(x, (tuple, list, dict)):
        return x
    old = dict(x.items()) if isinstance(x, dict) else dict(enumerate(x))
    new = {key: y if key in skip else mapped(function, y) for key, y in old.items()}
    if all(new[key] is y for key, y in old.items()):
        return x
    if isinstance(x, dict):
        x = copy.copy(x)
        for key, y in new.items():
            x[key] = y
        return x
    return type(x)(*new.values()) if hasattr(x, "_fields") else type(x)(list(new.values()))


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A shared tensor is there under each of its names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def repair(module: torch.nn.Module, plan: Mapping[str, Any]) -> torch.nn.Module:
    """Changes the module in place, as `half()` does, and returns it."""
    tensors, layers = tensors_of(module), dict(module.named_modules())
    paths = [*(path for path, *_ in (*plan["inputs"], *plan["outputs"])), *plan["no_autocast"]]
    missing = [name for name in plan["float32"] if name not in tensors]
    missing += [path for path in paths if path not in layers]
    if missing:
        raise ValueError(f"this is not the model that was tuned: it has no {missing[0]!r}")

    wide = {id(tensors[name]) for name in plan["float32"]}
    for tensor in tensors.values():
        if id(tensor) in wide:
            _retype(tensor, torch.float32)
        elif tensor.dtype == torch.float32:
            _retype(tensor, getattr(torch, plan["dtype"]))
    for path, dtype, skip in plan["inputs"]:
        hook = CastInputs(dtype, skip)
        layers[path].register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    for path, dtype, skip in plan["outputs"]:
        layers[path].register_forward_hook(CastOutputs(dtype, skip))
    for path in plan["no_autocast"]:
        layers[path].forward = functools.partial(WithoutAutocast(), layers[path])
    return module


def _retype(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """Changes a tensor's dtype in place. It stays the same object, so tied weights stay tied."""
    tensor.data = tensor.data.to(dtype)
    if tensor.is_leaf and tensor.grad is not None:
        tensor.grad.data = tensor.grad.data.to(dtype)
