"""The tree of a model's modules, each coloured by the worst error that arises in it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fakelowp._messages import counted
from fakelowp.arithmetic.formats import Format
from fakelowp.debug.analysis.magnitudes import Histogram, summed
from fakelowp.debug.analysis.survey import NodeFigures
from fakelowp.debug.report.markup import number, shade, text
from fakelowp.debug.report.ranges import Axis, scale, strip

_LONGEST_LIST = 100  # Of a module's own nodes. More are cut into groups of this size.
_DEEPEST = 24
_OPENED_FINDINGS = 3


@dataclass
class Module:
    """`rows` are all the nodes in it, and `entries` its children and own nodes, as they ran."""

    name: str
    rows: list[NodeFigures] = field(default_factory=list)
    entries: list["Module | NodeFigures"] = field(default_factory=list)
    children: dict[str, "Module"] = field(default_factory=dict)

    @cached_property
    def exponents(self) -> Histogram:
        return summed(entry.exponents for entry in self.entries if entry.format)

    @cached_property
    def format(self) -> Format | None:
        return narrowest(self.rows)


def narrowest(rows: Sequence[NodeFigures]) -> Format | None:
    """The format that overflows first, among those that the nodes round to."""
    return min({row.format for row in rows if row.format}, key=lambda f: f.max, default=None)


def path_of(row: NodeFigures) -> list[str]:
    """A number stays with the list that it indexes, as in "block.3"."""
    path: list[str] = []
    for part in filter(None, row.module.split(".", _DEEPEST)):
        if part.isdecimal() and path:
            path[-1] += f".{part}"
        else:
            path.append(part)
    return path


def tree_of(rows: Sequence[NodeFigures]) -> Module:
    root = Module("")
    for row in rows:
        module = root
        for name in path_of(row):
            module.rows.append(row)
            if name not in module.children:
                module.children[name] = Module(name)
                module.entries.append(module.children[name])
            module = module.children[name]
        module.rows.append(row)
        module.entries.append(row)
    return root


def tree(rows: Sequence[NodeFigures], blamed: Sequence[str], axis: Axis) -> str:
    """The modules that hold the first findings start open."""
    heading = (
        '<div class="row heading"><span></span><span class="number">own error</span>'
        f'<span class="number">accumulated</span><span class="number">largest</span>{scale(axis)}'
        "</div>"
    )
    entries = _entries(tree_of(rows), set(blamed), set(blamed[:_OPENED_FINDINGS]), axis)
    return f'<div class="tree">{heading}{entries}</div>'


def _grouped(entries: Sequence[Module | NodeFigures]) -> Sequence[Module | NodeFigures]:
    if len(entries) <= _LONGEST_LIST:
        return entries
    groups = []
    for start in range(0, len(entries), _LONGEST_LIST):
        part = list(entries[start : start + _LONGEST_LIST])
        rows = [row for e in part for row in (e.rows if isinstance(e, Module) else [e])]
        groups.append(Module(f"{rows[0].node} … {rows[-1].node}", rows, part))
    return groups


def _entries(module: Module, blamed: Collection[str], opened: Collection[str], axis: Axis) -> str:
    parts = []
    for entry in _grouped(module.entries):
        if isinstance(entry, Module):
            about = counted(len(entry.rows), "node")
            row = _row(entry.name, about, entry.rows, entry, blamed, axis)
            state = " open" * any(row.node in opened for row in entry.rows)
            inside = _entries(entry, blamed, opened, axis)
            parts.append(f'<details{state}><summary class="row">{row}</summary>{inside}</details>')
        else:
            name = entry.node.removeprefix(f"{entry.module}/")
            about = "" if name.endswith(entry.op_type) else entry.op_type
            parts.append(
                f'<div class="row">{_row(name, about, [entry], entry, blamed, axis)}</div>'
            )
    return "".join(parts)


def _row(
    name: str,
    about: str,
    rows: Sequence[NodeFigures],
    entry: Module | NodeFigures,
    blamed: Collection[str],
    axis: Axis,
) -> str:
    own = max(row.own for row in rows)
    style = shade(own, any(row.node in blamed for row in rows))
    largest = max((row.largest for row in rows if row.format), default=0)
    figures = own, max(row.accumulated for row in rows), largest
    cells = "".join(f'<span class="number">{number(float(x)) if x else ""}</span>' for x in figures)
    label = f'<b class="swatch {style}"></b>{text(name)} <small>{text(about)}</small>'
    return f'<span class="name">{label}</span>{cells}{strip(entry.exponents, entry.format, axis)}'
