import html
import json
import re
import shutil
import subprocess
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.graph.passes.selection import MODULE_PATH
from fakelowp.graph.passes.sources import Source

from support.fragile_models import FAILURES
from support.models import f32, parse

BROWSER = shutil.which("chromium")
NAME = "</td></title><img src=x onerror=alert(1)>$verdict"

# Runs after the page's own script: sorts the nodes by their own error, and reports what it sees.
PROBE = """<script>
  const table = [...document.querySelectorAll("table")].at(-1);
  table.tHead.rows[0].cells[5].click();
  const all = (selector) => [...document.querySelectorAll(selector)];
  const visible = (selector) => all(selector).filter((element) => element.checkVisibility());
  document.title = encodeURIComponent(JSON.stringify({
    first: document.body.firstElementChild.className,
    rows: table.tBodies[0].rows.length,
    top: table.tBodies[0].rows[0].cells[1].textContent,
    foreign: all("img, link, [src]").length,
    charts: all(".chart").filter((svg) => svg.getBBox().height > 10).length,
    blamed: visible(".name:has(.shade6)").slice(1).map((name) => name.childNodes[1].data.trim()),
    short: visible(".tree .row").length < 200,
    overflowing: visible(".card .beyond").length,
    fits: document.documentElement.scrollWidth <= innerWidth,
  }));
</script>"""


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_a_large_report_in_a_browser(cli, tmp_path):
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(4995))
    model = parse(f"(float[4] v0) => (y) {{ {chain} x = Neg(v4995) {FAILURES['rms'].body} }}")
    for index, node in enumerate(model.graph.node):
        node.metadata_props.add(key=MODULE_PATH, value=f"layers.{index // 10}.{NAME}")
    model.graph.node[4996].name = NAME
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", v0=FAILURES["rms"].x)
    page = tmp_path / "report.html"
    assert cli("diff", tmp_path / "m.onnx", "--inputs", tmp_path / "in.npz", "--html", page)[0] == 1
    page.write_text(page.read_text() + PROBE)
    flags = (
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}/profile",
    )
    dom = subprocess.run(
        [BROWSER, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert json.loads(unquote(re.search("<title>(.*?)</title>", dom)[1])) == {
        "first": "failed",
        "rows": 5000,
        "top": NAME,
        "foreign": 0,
        "charts": 3,
        "blamed": ["layers.499", NAME, NAME],
        "short": True,
        "overflowing": 1,
        "fits": True,
    }


def test_a_notebook_gets_a_fragment_that_styles_only_itself():
    result = fl.diff(parse("(float[1] x) => (y) { y = Mul(x, x) }"), {"x": f32(300)})
    finding = replace(result.findings[0], source=Source(f"/a/{NAME}", 7, NAME))
    shown = replace(result, findings=[finding], remarks=[NAME])._repr_html_()
    assert not re.search("<(script|img|html|body)", shown)
    assert "overflow" in shown
    style = re.sub(r"/\*.*?\*/", "", re.search("<style>(.*?)</style>", shown, re.DOTALL)[1])
    selectors = [s.strip() for rule in re.findall("([^{}]*){", style) for s in rule.split(",")]
    assert all(selector.startswith(".fakelowp") for selector in selectors)


@pytest.mark.parametrize("profile", ["fp16-acc32", "bf16-acc32", "fp32", "h100+fp8-tensor"])
@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("(int64[1] x) => (y) { y = Neg(x) }", np.array([1])),
        ("(float[n] x) => (x) { }", f32(1)),
        ("(float[n] x) => (y) { y = Neg(x) }", f32()),
        ("(float[n] x) => (y) { y = Neg(x) }", f32(0, np.nan, np.inf)),
        ("(float[n] x) => (y) { y = Neg(x) }", f32(1e-45)),
        ("(float[n] x) => (y) { y = Neg(x) }", f32(3e38)),
    ],
)
@pytest.mark.filterwarnings("ignore::fakelowp.UnmatchedRuleWarning")
def test_odd_tensors_have_a_report(text, x, profile):
    result = fl.diff(parse(text), {"x": x}, profile=profile)
    page = result.to_html()
    assert f'<header class="{result.status}">' in page
    assert not re.search(r'="[^"]*\b(nan|inf)\b', page)


def test_other_results_show_in_a_notebook_as_they_print():
    model = parse("(float[1] x) => (float[1] y) { s = Mul(x, x) y = Sqrt(s) }")
    model.graph.node[0].name = "<img>"
    feeds = {"x": f32(300)}
    results = fl.tune(model, feeds), fl.verify(model, feeds), fl.compare(f32(1), f32(2))
    for result in results:
        shown = re.fullmatch("<pre [^>]*>([^<]*)</pre>", result._repr_html_())
        assert html.unescape(shown[1]) == str(result)
    assert "<img>" in str(results[0])
