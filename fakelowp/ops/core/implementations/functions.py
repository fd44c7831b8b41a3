"""Elementary functions that are written in Python."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fakelowp.ops.core.implementations.names import Decorated, look_up

if TYPE_CHECKING:
    from fakelowp.ops.core.formulas import Term

_functions: dict[str, Callable[["Term"], "Term"]] = {}


def function(name: str) -> Callable[[Decorated], Decorated]:
    """Registers an elementary function, from a `Term` to a `Term`, for a profile's `functions`.

    Args:
        name: The package's name, a dot, and the function's own.

    Example:
        @fl.ops.function("acme.exp")
        def exp(x):
            return (x * 1.442695).accurate("exp2")
    """
    if not isinstance(name, str) or "." not in name:
        raise ValueError(f"a function's name has a dot, as in 'acme.exp'; not {name!r}")

    def register(definition: Decorated) -> Decorated:
        _functions[name.lower()] = definition
        return definition

    return register


def registered_function(name: str) -> Callable[["Term"], "Term"]:
    definition: Callable[[Term], Term] = look_up("function", name, _functions)
    return definition
