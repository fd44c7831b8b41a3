"""How the MUFU table is found, checked and downloaded. Downloads come from a local server."""

import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fakelowp.arithmetic.devices.mufu import download, files
from fakelowp.errors import MufuTableError

from support.mufu import synthetic_table

HOW = "fakelowp mufu download.*fakelowp capture cuda.*FAKELOWP_MUFU"
TEXT = json.dumps(synthetic_table().as_lists())


def changed(op, row, value):
    rows = synthetic_table().as_lists()
    rows[op][row : row + 1] = [] if value is None else [value(rows[op][row])]
    return rows


def test_the_variable_goes_before_the_cache_and_both_are_watched(mufu_cache, monkeypatch, tmp_path):
    with pytest.raises(MufuTableError, match=f"not part of fakelowp.*{HOW}"):
        files.current_table()
    files.write_table(synthetic_table(), mufu_cache)
    assert files.current_table().digest == synthetic_table().digest

    monkeypatch.setenv("FAKELOWP_MUFU", str(tmp_path / "mine.json"))
    with pytest.raises(MufuTableError, match=r"mine.json, which FAKELOWP_MUFU names.*No such file"):
        files.current_table()
    for step in 1, 2:
        rows = changed("ex2", 3, lambda row, step=step: [row[0] + step, *row[1:]])
        (tmp_path / "draft").write_text(json.dumps(rows))
        (tmp_path / "draft").replace(tmp_path / "mine.json")
        assert files.current_table().as_lists() == rows


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_have_been_through_an_editor(mufu_cache, encoding):
    mufu_cache.parent.mkdir()
    mufu_cache.write_text(json.dumps(json.loads(TEXT), indent=1), encoding, newline="\r\n")
    assert files.current_table().digest == synthetic_table().digest


DAMAGED = {
    "it is empty": "",
    "not JSON, or is cut short": TEXT[:5000],
    "more than 1,048,576 bytes": TEXT + " " * 2**20,
    "a list of rows for each of ex2, rcp": "[1, 2]",
    "no rows for rsq": TEXT.replace('"rsq"', '"rsqrt"'),
    "rcp must have a list of 128 rows, not 127": changed("rcp", 5, None),
    "row 5 of lg2 is not three integers": changed("lg2", 5, lambda row: row[:2]),
    "row 6 of lg2 is not three integers": changed("lg2", 6, lambda row: [*row[:2], "7"]),
    "c1 in row 7 of sin is not from 0": changed("sin", 7, lambda row: [row[0], -row[1], row[2]]),
    "c0 in row 8 of sin is not from 0": changed("sin", 8, lambda row: [10**30, *row[1:]]),
    "row 9 of sqrt is off the function": changed("sqrt", 9, lambda row: [row[0] + 999, *row[1:]]),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_refused_with_the_cause(cli, mufu_cache, cause):
    content = DAMAGED[cause]
    mufu_cache.parent.mkdir()
    mufu_cache.write_text(content if isinstance(content, str) else json.dumps(content))
    status, _, errors = cli("mufu", "show")
    assert (status, errors.count("\n")) == (2, 1)
    assert f"{mufu_cache}, in the cache, is not usable" in errors
    assert cause in errors


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder, and its URL on this machine, which also stands in for the table's home."""
    folder = tmp_path / "served"
    folder.mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "HOME", url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder, url
        server.shutdown()


def publish(folder, rows):
    folder.mkdir(exist_ok=True)
    for op, its in rows.items():
        name = f"{'rsqrt' if op == 'rsq' else op}_table"
        lines = "".join(f"    {{0x{c0:07x}, 0x{c1:05X}u,0x{c2:x} }},\n" for c0, c1, c2 in its)
        source = f'#include "{name}.h"\nconst uint32_t {name}[0x80][3] = {{\n{lines}}};\n'
        (folder / f"{name}.c").write_text(source)


@pytest.fixture
def pinned_to_synthetic(monkeypatch):
    monkeypatch.setattr(download, "PUBLISHED_DIGEST", synthetic_table().digest)


def test_the_pinned_digest_is_that_of_nvidias_table(cli, served, mufu_cache, real_mufu):
    publish(served[0], real_mufu.as_lists())
    assert cli("mufu", "download")[0] == 0
    assert json.loads(mufu_cache.read_text()) == real_mufu.as_lists()


@pytest.mark.usefixtures("pinned_to_synthetic")
def test_a_download_fills_the_cache(cli, served, mufu_cache):
    assert cli("mufu", "show")[0] == 2
    publish(served[0], synthetic_table().as_lists())
    assert cli("mufu", "download") == (0, f"wrote the MUFU table to {mufu_cache}\n", "")
    assert files.current_table().as_lists() == synthetic_table().as_lists()
    assert ", equal to the published table" in cli("mufu", "show")[1]


@pytest.mark.usefixtures("pinned_to_synthetic")
def test_a_download_from_a_mirror_to_a_file(cli, served, mufu_cache, tmp_path):
    folder, url = served
    publish(folder / "copy", synthetic_table().as_lists())
    status, output, _ = cli("mufu", "download", "--mirror", f"{url}/copy/", "-o", tmp_path / "t")
    assert (status, (tmp_path / "t").read_text(), mufu_cache.exists()) == (0, TEXT, False)
    assert "set FAKELOWP_MUFU" in output


@pytest.mark.usefixtures("pinned_to_synthetic")
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({}, "ex2_table.c: File not found"),
        (changed("sin", 63, None), "sin must have a list of 64 rows, not 63"),
        (changed("rcp", 9, lambda row: [row[0] + 1, *row[1:]]), "not the published MUFU table"),
    ],
    ids=["missing", "short", "altered"],
)
def test_a_bad_download_leaves_the_cache_alone(cli, served, mufu_cache, rows, message):
    files.write_table(synthetic_table(), mufu_cache)
    publish(served[0], rows)
    status, _, errors = cli("mufu", "download")
    assert (status, errors.count("\n"), mufu_cache.read_text()) == (2, 1, TEXT)
    assert message in errors


def test_a_mirror_must_be_a_url(cli, mufu_cache):
    status, _, errors = cli("mufu", "download", "--mirror", "tables")
    assert (status, mufu_cache.exists()) == (2, False)
    assert "cannot download tables/ex2_table.c: unknown url type" in errors
