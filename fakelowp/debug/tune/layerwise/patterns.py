"""Short selectors for sets of layers, and the families of layers that play one role."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from fakelowp.arithmetic.per_node.selectors import (
    ANY_INDEX,
    ROOT_MODULE,
    NodeLabels,
    Select,
    without_indices,
)

_TELLING_PARTS = 2  # "*.mlp.down_proj" says more than "*.down_proj", and is still short.


class Pattern(NamedTuple):
    field: Literal["module", "own", "name"]
    text: str

    def select(self, **conditions: Any) -> Select:
        conditions[self.field] = self.text
        return Select(**conditions)


def _spellings(path: str) -> Iterator[tuple[str, int]]:
    """The patterns that match the path, each with a rank: the lower, the plainer."""
    yield path, 0
    for form in dict.fromkeys([path, without_indices(path)]):
        parts = form.split(".")
        for length in range(1, len(parts)):
            if without_indices(parts[-length]) != ANY_INDEX:
                yield "*." + ".".join(parts[-length:]), 1 + abs(length - _TELLING_PARTS)
    yield without_indices(path), 1 + _TELLING_PARTS


class ModulePatterns:
    """Selects among `layers`, the paths of the modules that have operators of their own."""

    def __init__(self, layers: Iterable[str], with_children: bool = True) -> None:
        self._covered: dict[Pattern, set[str]] = defaultdict(set)
        self._ranks: dict[Pattern, tuple[int, ...]] = {}
        for layer in layers:
            parts = layer.split(".") if layer and with_children else []
            for up in range(len(parts)):
                for text, rank in _spellings(".".join(parts[: len(parts) - up])):
                    self._add(Pattern("module", text), layer, (0, up, rank))
            for text, rank in _spellings(layer) if layer else [(ROOT_MODULE, 0)]:
                self._add(Pattern("own", text), layer, (1, 0, rank))
            if with_children:
                self._add(Pattern("module", "*"), layer, (2, 0, 0))

    def _add(self, pattern: Pattern, layer: str, rank: tuple[int, ...]) -> None:
        self._covered[pattern].add(layer)
        self._ranks[pattern] = min(rank, self._ranks.get(pattern, rank))

    def cover(self, chosen: Collection[str]) -> list[Pattern]:
        """Few patterns that select these layers and no other, the widest first."""
        left, patterns = set(chosen), []
        fitting = {p: layers for p, layers in self._covered.items() if layers <= left}
        while left:
            best = min(fitting, key=lambda p: (-len(fitting[p] & left), self._ranks[p]))
            patterns.append(best)
            left -= fitting[best]
        return sorted(patterns, key=lambda pattern: pattern.field)


class NodePatterns:
    def __init__(self, layers: Iterable[str], with_children: bool = True) -> None:
        self._names = list(dict.fromkeys(layers))

    def cover(self, chosen: Collection[str]) -> list[Pattern]:
        return [Pattern("name", name) for name in self._names if name in chosen]


def as_text(pattern: Pattern, operators: Iterable[str]) -> str:
    """A bare pattern also selects operators, so a module that is named like one keeps `module=`."""
    bare = Select(pattern.text)
    labels = (NodeLabels(op, aten=f"aten.{op}.default") for op in operators)
    is_ambiguous = pattern.text != "*" and any(map(bare.matches, labels))
    return str(pattern.select() if pattern.field == "own" or is_ambiguous else bare)


def families(layers: Collection[str], everything: Iterable[str]) -> list[list[str]]:
    """Groups layers whose paths agree from the last index on, in whatever stack they are.

    The index of a leaf, as in an `nn.Sequential`, names a role rather than a repetition.
    """
    parents = {path[:i] for path in everything for i, c in enumerate(path) if c == "."}
    groups = defaultdict(list)
    for layer in layers:
        parts = without_indices(layer).split(".")
        if layer not in parents:
            parts[-1] = layer.rpartition(".")[2]
        indices = [i for i, part in enumerate(parts) if part == ANY_INDEX]
        first = max(min(indices[-1], len(parts) - 2), 0) if indices else 0
        groups[tuple(parts[first:])].append(layer)
    return list(groups.values())
