"""The one language that selects nodes, on every route."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from fakelowp.arithmetic.fields import check_choice, settle

Phase = Literal["forward", "backward"]
Patterns: TypeAlias = str | Sequence[str]

_PATTERN_FIELDS = "any", "op", "name", "module"
_CONDITION = re.compile(r"(?:^|,)\s*(any|op|name|module|phase)\s*=")


class NodeLabels(NamedTuple):
    """What a selector sees of a node. `aten` is the PyTorch operator that it came from, such as
    "aten.pow.Tensor_Scalar", and `module` a path of `named_modules()`."""

    op_type: str = ""
    name: str = ""
    module: str = ""
    aten: str = ""
    phase: Phase = "forward"

    @property
    def operators(self) -> list[str]:
        """Its operator's names. PyTorch's users know `_softmax` and `native_layer_norm` without
        their prefixes."""
        if not self.aten:
            return [self.op_type]
        short = self.aten.partition(".")[2].partition(".")[0]
        familiar = short.lstrip("_").removeprefix("native_")
        return [self.op_type, *_with_parents(self.aten), short, familiar]

    @property
    def modules(self) -> list[str]:
        return _with_parents(self.module) if self.module else []


def _with_parents(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


class _Matcher:
    """`tune` gives thousands of plain names, so those are looked up and not tried in turn."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._plain = frozenset(patterns)
        globs = [".*".join(map(re.escape, p.split("*"))) for p in patterns if "*" in p]
        self._glob = re.compile("|".join(globs), re.DOTALL) if globs else None

    def matches(self, labels: list[str]) -> bool:
        if not self._plain.isdisjoint(labels):
            return True
        return self._glob is not None and any(map(self._glob.fullmatch, labels))


@dataclass(frozen=True)
class Select:
    """The nodes that meet every condition given. Each is a pattern, or a list of patterns of which
    one must match; `*` stands for any run of characters.

    Args:
        any: An operator, a node's name or a module, whichever matches.
        op: An ONNX operator type ("MatMul") or an ATen operator ("mm", "aten.mm").
        name: The name of an ONNX node.
        module: A path of `named_modules()`. It includes the module's children.
        phase: "forward" or "backward".

    Wherever a Select is taken, text will do: "*.mlp" is `Select("*.mlp")`, and
    "op=MatMul,module=*.mlp" is `Select(op="MatMul", module="*.mlp")`.
    """

    any: Patterns = ()
    _: KW_ONLY
    op: Patterns = ()
    name: Patterns = ()
    module: Patterns = ()
    phase: Phase | None = None

    def __post_init__(self) -> None:
        for field in _PATTERN_FIELDS:
            given = getattr(self, field)
            patterns = tuple(given) if isinstance(given, list | tuple) else (given,)
            if not all(isinstance(pattern, str) for pattern in patterns):
                raise TypeError(f"{field} must be a pattern or a list of patterns, not {given!r}")
            if isinstance(given, list) and not given:
                raise ValueError(f"{field} is an empty list; leave it out to select every node")
            settle(self, field, patterns)
        if self.phase is not None:
            check_choice(self, "phase", get_args(Phase))

    @cached_property
    def _matchers(self) -> dict[str, _Matcher]:
        return {f: _Matcher(getattr(self, f)) for f in _PATTERN_FIELDS if getattr(self, f)}

    def matches(self, node: NodeLabels) -> bool:
        if self.phase not in (None, node.phase):
            return False
        # The root module's path is "", and every node lies within it.
        labels = {"op": node.operators, "name": [node.name], "module": ["", *node.modules]}
        labels["any"] = [*node.operators, node.name, *node.modules]
        return all(matcher.matches(labels[field]) for field, matcher in self._matchers.items())

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_matchers"}

    @property
    def may_name_modules(self) -> bool:
        return bool(self.any or self.module)

    def __str__(self) -> str:
        conditions = [f"{f}={p}" for f in _PATTERN_FIELDS for p in getattr(self, f)]
        if self.phase:
            conditions.append(f"phase={self.phase}")
        if len(conditions) == 1 and self.any:
            return conditions[0].removeprefix("any=")
        return ",".join(conditions) or "*"


SelectLike: TypeAlias = Select | str
Selectors: TypeAlias = SelectLike | Iterable[SelectLike]


def get_select(selector: SelectLike) -> Select:
    if isinstance(selector, Select):
        return selector
    if not isinstance(selector, str):
        raise TypeError(f"a selector is text or an fl.Select, not {selector!r}")
    if not _CONDITION.match(selector):
        return Select(selector)
    _, *parts = _CONDITION.split(selector)
    conditions: dict[str, Any] = {}
    for field, value in zip(parts[::2], parts[1::2], strict=True):
        conditions.setdefault(field, []).append(value.strip())
    phases = conditions.pop("phase", [None])
    if len(phases) > 1:
        raise ValueError(f"{selector!r} names two phases; leave phase out to select both")
    return Select(**conditions, phase=phases[0])


def get_selects(selectors: Selectors) -> list[Select]:
    """For arguments that take one selector or several."""
    several = [selectors] if isinstance(selectors, str | Select) else selectors
    return [get_select(selector) for selector in several]
