import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import onnx
import pytest

from support.failures import FAILURES
from support.models import parse

BROWSER = shutil.which("chromium")
NAME = "</td><img src=x onerror=alert(1)>$verdict"

# Runs after the page's own script: sorts the nodes by their own error, and reports what it sees.
PROBE = """<script>
  const table = [...document.querySelectorAll("table")].at(-1);
  table.tHead.rows[0].cells[5].click();
  document.title = encodeURIComponent(JSON.stringify({
    first: document.body.firstElementChild.className,
    rows: table.tBodies[0].rows.length,
    top: table.tBodies[0].rows[0].cells[1].textContent,
    foreign: document.querySelectorAll("img, link, [src]").length,
    charts: [...document.querySelectorAll("svg")].filter((svg) => svg.getBBox().height > 50).length,
  }));
</script>"""


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_a_large_report_in_a_browser(cli, tmp_path):
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(2495))
    model = parse(f"(float[4] v0) => (y) {{ {chain} x = Neg(v2495) {FAILURES['rms'].body} }}")
    model.graph.node[2496].name = NAME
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
        [BROWSER, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=60
    ).stdout
    seen = json.loads(unquote(re.search("<title>(.*?)</title>", dom)[1]))
    assert seen == {"first": "failed", "rows": 2500, "top": NAME, "foreign": 0, "charts": 2}
