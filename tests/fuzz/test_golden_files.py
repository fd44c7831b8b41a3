"""Damaged golden files and recordings of devices work or are refused."""

import hashlib
import json
from dataclasses import replace

import pytest
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.errors import FakelowpError
from fakelowp.testing import Golden
from fakelowp.testing.capture.recording import RecordedCase, Recording
from fakelowp.testing.capture.replay import replay
from fakelowp.testing.golden import GoldenFileError

from support.fuzzing import (
    FEEDS,
    MODEL,
    damaged,
    ignoring_expected_warnings,
    may_refuse,
    with_one_field_changed,
    with_one_value_changed,
)
from support.models import parse

pytestmark = ignoring_expected_warnings


def with_its_manifest_changed(data, content):
    """A golden file, whose checksum is still right."""
    magic, manifest, _, payload = content.split(b"\n", 3)
    line = json.dumps(with_one_value_changed(data, json.loads(manifest))).encode()
    return b"\n".join([magic, line, hashlib.sha256(line + b"\n").hexdigest().encode(), payload])


def test_recordings_of_devices(fuzz, tmp_path):
    model, path = parse("(float[n, 3] x) => (y) { y = Add(x, x) }"), tmp_path / "chip.golden"
    case = RecordedCase("add", "float32", model.SerializeToString(), FEEDS, 2 * FEEDS["x"])
    original = Recording({"device": "Chip"}, "ieee", [case], omissions=["div"])
    original.save(path)
    content = path.read_bytes()
    assert replay(Recording.load(path)).ok

    @fuzz
    def _(data):
        if data.draw(st.booleans()):
            path.write_bytes(with_its_manifest_changed(data, content))
        else:
            program = with_one_field_changed(data, model).SerializeToString()
            replace(original, cases=[replace(case, program=program)]).save(path)
        with may_refuse(FakelowpError):
            assert "profile: " in str(recording := Recording.load(path))
            assert "against" in str(replay(recording))


def test_golden_manifests_whose_checksum_is_right(fuzz, tmp_path, cli):
    case, path = Golden.record(MODEL, FEEDS, keep_fp32=["h"]), tmp_path / "case.golden"
    content = case.to_bytes()

    @fuzz
    def _(data):
        path.write_bytes(with_its_manifest_changed(data, content))
        try:
            loaded = Golden.load(path)
        except GoldenFileError:
            assert cli("golden", "show", path)[0] == 2
            return
        assert cli("golden", "show", path)[0] in (0, 2)
        with may_refuse(FakelowpError):
            loaded.check()


@pytest.mark.parametrize("offloaded", [False, True])
def test_the_models_in_golden_files(fuzz, offloaded):
    model = fl.offload(MODEL, block_list=["Atan"]) if offloaded else MODEL
    case, program = Golden.record(model, FEEDS), model.SerializeToString()

    assert replace(case, program=program).check().ok

    @fuzz
    def _(data):
        with may_refuse(FakelowpError):
            replace(case, program=damaged(data, program)).check()
