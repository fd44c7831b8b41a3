"""A Griffe extension, for what the API pages cannot read from the source as it stands."""

import inspect
import re
import textwrap
from typing import Any

import griffe

# "Example:" above indented code. Griffe would take the code for prose.
_EXAMPLE = re.compile(r"^Example:\n((?:(?:    .*)?(?:\n|\Z))+)", re.MULTILINE)
_MAKERS = "_unary(", "_binary("
# These classes also serve fakelowp's own operators and compiler. A user needs only these members.
_USERS_MEMBERS = {
    "Context": {"read", "float32", "write", "load", "store", "matmul", "undescribed"},
    "Emulation": {"coverage", "host_shares", "unmatched_rules"},
    "Profile": {"quantized", "resolve", "with_rules"},
    **{name: set() for name in ("BackendError", "Order", "Recipe", "Scaling", "Select", "Steps")},
}


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(_fenced, obj.docstring.value)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """The pages leave out a member that has no docstring."""
        for name, member in cls.members.items():
            if name not in _USERS_MEMBERS.get(cls.name, cls.members):
                member.docstring = None

    def on_module_members(
        self, *, mod: griffe.Module, agent: griffe.Visitor | griffe.Inspector, **_: Any
    ) -> None:
        """`ops.relu` and its like are made at run time, with their signatures and docstrings."""
        if mod.path != "fakelowp.ops.api.layers":
            return
        for name, member in list(mod.members.items()):
            if isinstance(member, griffe.Attribute) and str(member.value).startswith(_MAKERS):
                mod.set_member(name, _described(griffe.dynamic_import(member.path), agent))

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """`fl.verify` passes its keywords on, and borrows its docstring."""
        wrapper = pkg["debug.verification.verify"]
        wrapped = pkg["testing.verify.verification.verify"]
        wrapper.docstring, wrapper.parameters = wrapped.docstring, wrapped.parameters


def _described(function: Any, agent: griffe.Visitor | griffe.Inspector) -> griffe.Function:
    parameters = (
        griffe.Parameter(
            p.name,
            kind=griffe.ParameterKind[p.kind.name.lower()],
            default=None if p.default is p.empty else repr(p.default),
        )
        for p in inspect.signature(function).parameters.values()
    )
    return griffe.Function(
        function.__name__,
        parameters=griffe.Parameters(*parameters),
        returns="ArrayLike",
        docstring=griffe.Docstring(
            function.__doc__, parser=agent.docstring_parser, parser_options=agent.docstring_options
        ),
    )


def _fenced(example: re.Match[str]) -> str:
    return f"Example:\n\n```python\n{textwrap.dedent(example[1]).strip()}\n```\n\n"
