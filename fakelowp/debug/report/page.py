"""Puts the report together. It loads nothing from elsewhere, and reads without its script."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import PurePath

from fakelowp._messages import counted
from fakelowp.debug.analysis.survey import NodeFigures
from fakelowp.debug.diff.findings import Diff, Finding
from fakelowp.debug.diff.roll_up import ModuleFinding
from fakelowp.debug.report import modules, overview
from fakelowp.debug.report.markup import ERROR_STEPS, folded, shade, table, text
from fakelowp.debug.report.ranges import Axis, describe_range, scale, strip

_CARDS = 5
_LONGEST_NOTEBOOK_TABLE = 50


def to_html(diff: Diff) -> str:
    headings = "#", "node", "type", "module", "accumulated", "own", "smallest", "largest"
    nodes = [(index, *row[:3], *map(float, row[3:7])) for index, row in enumerate(diff.nodes)]
    body = [
        _summary(diff),
        folded(counted(len(diff.notes), "note"), _findings_table(diff.notes)),
        _modules(diff),
        _losses(diff),
        folded(f"All {counted(len(nodes), 'node')}, to sort", table(headings, nodes)),
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><title>fakelowp diff</title>'
        f'<style>{_resource("style.css")}</style><body class="fakelowp page">{"".join(body)}'
        f"<script>{_resource('sorting.js')}</script></body></html>"
    )


def to_notebook(diff: Diff) -> str:
    """The report without what grows with the model, since a notebook saves all that it shows."""
    small = _modules(diff) if len(diff.nodes) <= _LONGEST_NOTEBOOK_TABLE else ""
    style = f"<style>{_resource('style.css')}</style>"
    return (
        f'<div class="fakelowp tex2jax_ignore mathjax_ignore">{style}{_summary(diff)}{small}</div>'
    )


def _resource(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _section(title: str, about: str, content: str) -> str:
    return content and f'<h2>{title}</h2><p class="about">{about}</p>{content}'


def _summary(diff: Diff) -> str:
    remarks = "".join(f"<p>{text(remark)}</p>" for remark in diff.remarks)
    header = f'<header class="{diff.status}"><h1>{text(diff.verdict)}</h1>{remarks}</header>'
    groups, rows = diff.by_module, {row.node: row for row in diff.nodes}
    cards = "".join(_card(rank, group, rows) for rank, group in enumerate(groups[:_CARDS], 1))
    if len(diff.findings) > min(len(groups), _CARDS):
        cards += folded(f"All {len(diff.findings):,} findings", _findings_table(diff.findings))
    return header + (cards and f"<h2>What to do</h2>{cards}") + _overview(diff)


def _card(rank: int, group: ModuleFinding, rows: Mapping[str, NodeFigures]) -> str:
    worst = group.findings[0]
    where = worst.op_type if group.pattern else f"({worst.op_type})"
    where += f", {len(group.findings):,} times" if len(group.findings) > 1 else ""
    where += ", in the backward pass" if group.phase != "forward" else ""
    lines = [
        f'<h3>{rank}. <span class="cause">{text(group.cause)}</span>'
        f" <code>{text(group.pattern or worst.node)}</code> <small>{text(where)}</small></h3>",
        f"<p>{text(worst.values)}</p>",
    ]
    if source := group.source:
        place = f"{PurePath(source.file).name}:{source.line}"
        lines.append(
            f'<p class="source"><span title="{text(source.file)}">{text(place)}</span>'
            f" <code>{text(source.text)}</code></p>"
        )
    lines.append(f'<p class="advice">{text(worst.advice)}</p>')
    figure = ""
    if (row := rows.get(worst.node)) and row.format and row.exponents.counts:
        axis = Axis.covering([row.exponents], row.format)
        caption = f"<figcaption>Its magnitudes; {describe_range(row.format)}</figcaption>"
        figure = f"<figure>{strip(row.exponents, row.format, axis)}{scale(axis)}{caption}</figure>"
    return f'<div class="card"><div>{"".join(lines)}</div>{figure}</div>'


def _findings_table(findings: Sequence[Finding]) -> str:
    rows = [(f.node, f.module or f.op_type, f.cause, f.values, f.advice) for f in findings]
    return table(["node", "in", "cause", "values", "what to try"], rows)


def _axis(diff: Diff) -> Axis:
    histograms = [row.exponents for row in diff.nodes if row.format]
    return Axis.covering(histograms, modules.narrowest(diff.nodes) or diff.storage)


def _overview(diff: Diff) -> str:
    if not diff.nodes:
        return ""
    rows, blamed = diff.nodes, {finding.node for finding in diff.findings}
    keys = [(shade(step, False), f"{step:.0e}".replace("e-0", "e-")) for step in ERROR_STEPS]
    legend = " ".join(
        f'<b class="swatch {style}"></b>{label}'
        for style, label in [*keys, (shade(0, True), "a finding")]
    )
    errors = _section(
        "Where the error arises",
        "Nodes run from left to right. Colours and bars are the error that a node makes itself,"
        " and the line is what has built up, both relative to the node's largest value."
        f' <span class="legend">From {legend}</span>',
        overview.modules_chart(rows, blamed) + overview.errors_chart(rows, blamed),
    )
    if (format := modules.narrowest(rows)) is None:
        return errors
    return errors + _section(
        "Magnitudes against the range",
        f"Each tensor's values in the baseline; {describe_range(format)}."
        ' <span class="legend"><b class="swatch subnormal"></b>subnormal'
        ' <b class="swatch lost"></b>out of range <b class="swatch overflows"></b>overflows</span>',
        overview.magnitudes_chart(rows, _axis(diff)),
    )


def _modules(diff: Diff) -> str:
    blamed = [finding.node for finding in diff.findings]
    tree = modules.tree(diff.nodes, blamed, _axis(diff)) if diff.nodes else ""
    title = "Modules" if any(row.module for row in diff.nodes) else "Nodes"
    return _section(title, "A row has the worst figures of all that is in it.", tree)


def _losses(diff: Diff) -> str:
    headings = "node", "module", "tensor", "count", "saturated", "flushed", "SNR in dB"
    about = "What each layer loses on the baseline's inputs. A bit is worth 6 dB."
    return _section("Quantisation", about, table(headings, [(*x[:6], x.snr) for x in diff.losses]))
