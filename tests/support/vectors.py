"""Recordings made elsewhere, which are not part of the project."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ["FAKELOWP_VECTORS"]) if os.environ.get("FAKELOWP_VECTORS") else None

needs_vectors = pytest.mark.skipif(
    ROOT is None, reason="FAKELOWP_VECTORS does not name the folder of recorded vectors"
)


def recorded(pattern):
    """Parameters for a test; one that is skipped if there is no folder."""
    if ROOT is None:
        return [pytest.param(None, marks=needs_vectors)]
    paths = sorted(ROOT.glob(pattern))
    assert paths, f"{ROOT} has no {pattern}"
    return [pytest.param(path, id=str(path.relative_to(ROOT))) for path in paths]
