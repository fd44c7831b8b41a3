"""The committed golden files, so that no tuning moves a bit unnoticed."""

import pytest
from recorded.add_missing import FOLDER, wanted

from fakelowp.testing import Golden


def test_every_operator_has_its_files_and_they_are_small():
    assert [str(path) for _, _, path in wanted() if not path.exists()] == []
    assert sum(path.stat().st_size for path in FOLDER.rglob("*.golden")) < 1_000_000


def replay_all(backend):
    replays = {path: Golden.load(path).check(backend) for path in FOLDER.rglob("*.golden")}
    assert replays
    assert {
        path: str(replay) for path, replay in replays.items() if not replay.ok or replay.notes
    } == {}


def test_reference():
    replay_all("reference")


@pytest.mark.usefixtures("isa")
def test_native():
    replay_all("native")
