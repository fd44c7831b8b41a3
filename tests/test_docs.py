"""The code in the README and the docs runs, and prints what they say."""

import re
import runpy
from pathlib import Path

import pytest

import fakelowp as fl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "python" in dict(blocks(p))], ids=lambda p: p.name
)
def test_examples_print_what_is_shown(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, found = {}, blocks(page)
    for (language, code), (next_language, shown) in zip(found, [*found[1:], ("", "")], strict=True):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            assert capsys.readouterr().out == (shown if next_language == "text" else "")


def test_toml_examples_are_profiles(tmp_path):
    examples = [code for page in PAGES for language, code in blocks(page) if language == "toml"]
    assert examples
    for code in examples:
        (tmp_path / "p.toml").write_text(code)
        assert f'"{fl.get_profile(tmp_path / "p.toml").name}"' in code


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_operator_table_is_current():
    script = runpy.run_path(str(ROOT / "docs/operator_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()
