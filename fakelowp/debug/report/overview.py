"""The whole model at a glance: its modules, its errors and its magnitudes, one above the other.

All three have the nodes along x, in the order in which they run. Where there are more nodes than
columns, a column shows the worst of its nodes, so that nothing alarming is averaged away.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, pairwise

from fakelowp.debug.analysis.survey import NodeFigures
from fakelowp.debug.report.markup import number, shade, text
from fakelowp.debug.report.modules import narrowest, path_of
from fakelowp.debug.report.ranges import Axis, Limits

_LEFT, _WIDTH = 46, 1054
_COLUMNS = 350
_LEVELS, _LEVEL_HEIGHT = 5, 19
_NARROWEST_FRAMED = 4  # A frame would hide a narrower box.
_CHARACTER_WIDTH = 6.2
_ERRORS_HEIGHT, _MAGNITUDES_HEIGHT = 110, 160
_LEAST_POWER, _GREATEST_POWER = -6, 1  # Of ten, for errors.
_DENSITIES = 0.02, 0.08, 0.2  # The least share of a column's values for each darker cell.


def _x(share: float) -> float:
    return round(_LEFT + share * _WIDTH, 1)


def _svg(label: str, height: float, parts: Sequence[str]) -> str:
    box = f'viewBox="0 0 {_LEFT + _WIDTH} {height}"'
    return f'<svg class="chart" {box} role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _grid_line(y: float, label: str) -> str:
    line = f'<path class="grid" d="M{_LEFT} {y:.1f}h{_WIDTH}"/>'
    return f'{line}<text class="tick" x="{_LEFT - 6}" y="{y + 4:.1f}">{label}</text>'


def _columns(rows: Sequence[NodeFigures]) -> Iterator[tuple[float, float, Sequence[NodeFigures]]]:
    """The left edge, the width and the nodes of each."""
    count = min(len(rows), _COLUMNS)
    for start, end in pairwise(index * len(rows) // count for index in range(count + 1)):
        left, right = _x(start / len(rows)), _x(end / len(rows))
        yield left, round(right - left, 1), rows[start:end]


def modules_chart(rows: Sequence[NodeFigures], blamed: Collection[str]) -> str:
    """Each module lies under its parent, and spans its nodes."""
    paths, parts = list(map(path_of, rows)), []
    levels = min(_LEVELS, max(map(len, paths)))
    for level in range(levels):
        prefixes = [path[: level + 1] if len(path) > level else [] for path in paths]
        for path, run in groupby(range(len(rows)), prefixes.__getitem__):
            members = list(run)
            if not path:
                continue
            left, y = _x(members[0] / len(rows)), level * _LEVEL_HEIGHT
            width = max(len(members) / len(rows) * _WIDTH, 1)
            own = max(rows[index].own for index in members)
            style = shade(own, any(rows[index].node in blamed for index in members))
            box = f'x="{left}" y="{y}" width="{width:.1f}" height="{_LEVEL_HEIGHT - 1}"'
            tip = f"<title>{text('.'.join(path))}: own error {number(float(own))}</title>"
            style += " framed" if width > _NARROWEST_FRAMED else ""
            parts.append(f'<rect class="{style}" {box}>{tip}</rect>')
            fitting = (
                name
                for name in (path[-1], path[-1].rpartition(".")[2])
                if len(name) * _CHARACTER_WIDTH + 4 < width
            )
            if name := next(fitting, ""):
                place = f'x="{left + width / 2:.1f}" y="{y + 13}"'
                parts.append(f'<text class="label on-{style}" {place}>{text(name)}</text>')
    return _svg("modules by their error", levels * _LEVEL_HEIGHT, parts) if levels else ""


def errors_chart(rows: Sequence[NodeFigures], blamed: Collection[str]) -> str:
    def y(error: float) -> float:
        power = math.log10(error) if error else _LEAST_POWER
        share = (min(_GREATEST_POWER, power) - _LEAST_POWER) / (_GREATEST_POWER - _LEAST_POWER)
        return round(_ERRORS_HEIGHT - 6 - max(share, 0) * (_ERRORS_HEIGHT - 14), 1)

    powers = range(_LEAST_POWER, _GREATEST_POWER + 1, 2)
    parts, points = [_grid_line(y(10.0**n), f"1e{n}" if n else "1") for n in powers], []
    bars: dict[str, str] = defaultdict(str)
    for left, width, members in _columns(rows):
        own = max(row.own for row in members)
        if (has_finding := any(row.node in blamed for row in members)) or own:
            height = max(y(0) - y(own), 3)
            bars[shade(own, has_finding)] += f"M{left} {y(0)}v-{height:.1f}h{width}v{height:.1f}z"
        if accumulated := max(row.accumulated for row in members):
            points.append(f"{left},{y(accumulated)} {left + width:.1f},{y(accumulated)}")
    parts += [f'<path class="{style}" d="{path}"/>' for style, path in sorted(bars.items())]
    parts.append(f'<polyline class="accumulated" points="{" ".join(points)}"/>')
    return _svg("error along the graph", _ERRORS_HEIGHT, parts)


def magnitudes_chart(rows: Sequence[NodeFigures], axis: Axis) -> str:
    step = (_MAGNITUDES_HEIGHT - 8) / axis.length

    def box(left: float, width: float, start: float, end: float) -> str:
        bottom, height = _MAGNITUDES_HEIGHT - 4 - start * step, (end - start) * step
        return f"M{left} {bottom:.1f}v-{height:.1f}h{width}v{height:.1f}z"

    zones: dict[str, str] = defaultdict(str)
    cells: dict[str, str] = defaultdict(str)
    for left, width, members in _columns(rows):
        format = narrowest(members)
        for style, start, end in axis.zones(format) if format else ():
            zones[style] += box(left, width, start, end)
        bins, beyond = Counter[int](), set()
        for row in members:
            if row.format:
                bins += (own := axis.bins(row.exponents))
                beyond |= {at for at in own if axis.low + at >= Limits.of(row.format).overflow}
        for position, count in bins.items():
            density = sum(count >= share * bins.total() for share in _DENSITIES)
            style = "overflows" if position in beyond else f"density{density}"
            cells[style] += box(left, width, position, position + 1)
    parts = [f'<path class="{style}" d="{path}"/>' for style, path in (zones | cells).items()]
    for level, label in axis.decades(6):
        parts.append(_grid_line(_MAGNITUDES_HEIGHT - 4 - level * step, label))
    return _svg("magnitudes against the range of the format", _MAGNITUDES_HEIGHT, parts)
